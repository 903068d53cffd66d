"""cpcore and a peer on the same inputs: their times, and the agreement of their results."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from timing import describe_machine, time_alternately

import cpcore as cp
from cpcore.perception.reliability import CHI2_95

# Cells a side, metres a side, vehicles, agents, sensor range in metres. In the last, each sensor
# reaches far across the grid, so that skipping what is out of range saves nothing.
WORLDS = [(180, 90, 20, 3, 40), (512, 128, 40, 6, 40), (2000, 500, 400, 60, 40)]
LONG_RANGE_WORLD = (2000, 500, 400, 6, 250)
PARTICLE_COUNTS = [1000, 10_000]
LAYOUT_COUNT = 5  # Each timing is the mean over this many random layouts or drives.
MIN_AGREEMENT = 0.9  # Below 1, because the peers round every edge to whole cells.
TARGETS = {("field_of_view", "OpenCV"): 4, ("field_of_view", "tcod"): 10}
TARGETS |= {("fuse", "OpenCV"): 5, ("localize", "particles"): 20}


def create_traffic(size, vehicles, seed):
    """Return cars and a tenth of buses, none overlapping, nearest the centre first."""
    rng, lattice_size = np.random.default_rng(seed), int(size // 14)
    lattice_indices = np.column_stack(
        np.divmod(rng.choice(lattice_size**2, vehicles, replace=False), lattice_size)
    )
    shape = np.where(np.arange(vehicles)[:, None] % 10 == 9, (10.0, 2.5), (4.5, 1.9))
    positions = (
        lattice_indices + 0.5 + rng.uniform(-0.12, 0.12, lattice_indices.shape)
    ) * size / lattice_size - size / 2
    boxes = np.column_stack([positions, rng.uniform(-np.pi, np.pi, vehicles), shape])
    return boxes[np.argsort(np.hypot(*positions.T))]


def create_view_inputs(world, seed):
    """Return the inputs for the view of the vehicle nearest the centre."""
    cells, size, vehicles, _, sensor_range = world
    boxes = create_traffic(size, vehicles + 1, seed)
    return cp.Grid(size, cells), boxes[0, :3], cp.Sensor(sensor_range), boxes[1:]


def create_fusion_inputs(world, seed):
    """Return a grid, and reports of random vehicles that list all vehicles in range."""
    cells, size, vehicles, agents, sensor_range = world
    boxes, reports = create_traffic(size, vehicles, seed), []
    for agent in np.random.default_rng(seed).choice(vehicles, agents, replace=False):
        own, others = boxes[agent], np.delete(boxes, agent, axis=0)
        near = others[np.hypot(*(others[:, :2] - own[:2]).T) < sensor_range]
        sensors = [cp.Sensor(sensor_range)]
        reports.append(cp.Report(agent, 0.0, own[:3], sensors=sensors, objects=near, size=own[3:]))
    return cp.Grid(size, cells), reports


def simulate_drive(seed, steps=200):
    """Return the true positions of a drive, and its 10 Hz fixes (σ = 2 m) and odometry."""
    rng, time = np.random.default_rng([seed, 1]), np.arange(steps) / 10
    curvature = 0.05 * np.sin(time / 3)
    turn = 0.8 * curvature
    yaw = rng.uniform(-np.pi, np.pi) + np.cumsum(turn) - turn / 2
    truth = np.cumsum(0.8 * np.column_stack([np.cos(yaw), np.sin(yaw)]), axis=0)
    steering = rng.normal(np.arctan(2.7 * curvature), 0.005)
    return truth, (time, rng.normal(truth, 2), rng.normal(8, 0.1, steps), steering)


def compute_agreement(ours, theirs, unobserved):
    """Return the fraction of equal cells among those that either result observes."""
    is_observed = (ours != unobserved) | (theirs != unobserved)
    return np.mean(np.abs(ours[is_observed].astype(float) - theirs[is_observed]) < 1e-4)


def compute_accuracy(truths, tracks):
    """Return the position RMSE and the coverage of the 95% ellipse, after the first 10 s."""
    pose, covariance = (np.array(part)[:, 100:] for part in zip(*tracks, strict=True))
    error = pose[..., :2] - np.array(truths)[:, 100:]
    squared = np.einsum("sti,stij,stj->st", error, np.linalg.inv(covariance[..., :2, :2]), error)
    return np.sqrt(np.mean(np.sum(error**2, axis=-1))), np.mean(squared < CHI2_95)


def create_row(work, peer, size, rounds, agreement):
    if not agreement >= MIN_AGREEMENT:
        raise AssertionError(f"{work} and {peer} agree on only {agreement:.1%} at {size}")
    ours, theirs = rounds.min(axis=0)
    low, high = np.percentile(rounds[:, 1] / rounds[:, 0], [25, 75])
    return {
        "work": work,
        "peer": peer,
        "size": size,
        "ours": ours,
        "theirs": theirs,
        "speedup": theirs / ours,
        "speedup_low": low,
        "speedup_high": high,
        "target": TARGETS[work, peer],
        "agreement": agreement,
    }


def compute_example_views():
    """Return one small view by each implementation."""
    from peers import compute_view_with_opencv, compute_view_with_tcod

    inputs = create_view_inputs(WORLDS[0], seed=0)
    calls = {
        "cpcore": cp.field_of_view,
        "OpenCV": compute_view_with_opencv,
        "tcod": compute_view_with_tcod,
    }
    seen = {name: (("y", "x"), call(*inputs)) for name, call in calls.items()}
    return xr.Dataset(seen, attrs={"extent": inputs[0].extent})


def compare_views(world, seconds):
    from peers import compute_view_with_opencv, compute_view_with_tcod

    inputs = [create_view_inputs(world, seed) for seed in range(LAYOUT_COUNT)]
    size = f"{world[0]}², {world[2]} vehicles, {world[4]} m"
    for name, peer in (("OpenCV", compute_view_with_opencv), ("tcod", compute_view_with_tcod)):
        agreement = np.mean(
            [compute_agreement(cp.field_of_view(*i), peer(*i), False) for i in inputs]
        )
        rounds = time_alternately([cp.field_of_view, peer], lambda: inputs, seconds)
        yield create_row("field_of_view", name, size, rounds, agreement)


def fuse_reports(grid, reports):
    return cp.fuse(grid, reports).probability


def compare_fusion(world, seconds):
    from peers import fuse_with_opencv

    inputs = [create_fusion_inputs(world, seed) for seed in range(LAYOUT_COUNT)]
    agreement = np.mean(
        [compute_agreement(fuse_reports(*i), fuse_with_opencv(*i), 0.5) for i in inputs]
    )

    def copy_inputs():  # A report caches its packed form, which a new report does not have.
        return [(grid, [replace(report) for report in reports]) for grid, reports in inputs]

    rounds = time_alternately([fuse_reports, fuse_with_opencv], copy_inputs, seconds)
    size = f"{world[0]}², {world[3]} agents, {world[4]} m"
    return create_row("fuse", "OpenCV", size, rounds, agreement)


def compare_filters(particles, seconds, seeds=20):
    from peer_filter import localize_with_particles

    functions = partial(cp.localize, gnss_correlation_time=0), localize_with_particles
    calls = [partial(function, particles=particles, seed=0) for function in functions]
    truths, inputs = zip(*map(simulate_drive, range(seeds)), strict=True)
    ours, theirs = ([call(*i, seed=s) for s, i in enumerate(inputs)] for call in calls)
    distances = [np.hypot(*(a[0] - b[0])[100:, :2].T) for a, b in zip(ours, theirs, strict=True)]
    rounds = time_alternately(calls, lambda: inputs[:LAYOUT_COUNT], seconds)
    agreement = np.mean(np.less(distances, 0.2))  # Metres: less than half of either filter's error.
    result = create_row("localize", "particles", f"{particles:,} particles", rounds, agreement)
    for side, tracks in (("our", ours), ("their", theirs)):
        result[f"{side}_rmse"], result[f"{side}_inside"] = compute_accuracy(truths, tracks)
    return result


def compare_all(seconds):
    """Return all comparisons, each timed for at least `seconds`, as a dataset."""
    rows = [row for world in (*WORLDS, LONG_RANGE_WORLD) for row in compare_views(world, seconds)]
    rows.sort(key=lambda row: row["peer"])
    rows += [compare_fusion(world, seconds) for world in (*WORLDS, LONG_RANGE_WORLD)]
    rows += [compare_filters(count, seconds) for count in PARTICLE_COUNTS]
    table = pd.DataFrame(rows).rename_axis("row").to_xarray()
    return table.assign_attrs(
        machine=describe_machine("opencv-python-headless", "tcod", "particles")
    )
