"""The calls that have no peer, each on a usual input and on one about ten times as large.

A workload takes `is_large` and yields (name, description of the input, call, work units per call).
"""

import io
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import recordings
from comparisons import simulate_drive
from timing import measure_fastest, time_alternately

import cpcore as cp

FRAME_COUNT = 20  # Consecutive frames over which a step is averaged.
START_TIME = 100.0  # s into the scene
SETTINGS = cp.Settings(sensors=[cp.Sensor(40.0)], grid_size=100.0, grid_center=(0, 0))
ORIGIN = (48.0, 11.0)


@cache
def create_town():
    """Return one minute of nine time-shifted copies of the default roundabout, 105 m apart."""
    scene = cp.roundabout()
    rows, site_obstacles = (
        scene[[n for n in scene if scene[n].dims == ("state",)]],
        cp.obstacles_of(scene),
    )
    rows = rows.to_dataframe().query("abs(x) < 50 and abs(y) < 50")
    parts, obstacles = [], []
    for index in range(9):
        east, north = 105.0 * (index % 3 - 1), 105.0 * (index // 3 - 1)
        part = rows.assign(time=(rows.time + 80 - 25 * index).round(1)).query("80 <= time <= 140")
        parts.append(part.assign(actor=part.actor + f"-{index}", x=part.x + east, y=part.y + north))
        obstacles.append(np.add(site_obstacles, (east, north, 0, 0, 0)))
    return cp.make_scene(pd.concat(parts), obstacles=np.vstack(obstacles))


def get_world(is_large):
    """Return a scene, its settings, a number of agents, and their description."""
    if is_large:
        return create_town(), replace(SETTINGS, grid_size=316.0), 60, "60 agents, 1264²"
    return cp.roundabout(), SETTINGS, 6, "6 agents, 400²"


def play_frames(is_large):
    scene, settings, agents, _ = get_world(is_large)
    return cp.play(scene, START_TIME, FRAME_COUNT + 1, settings=settings, agents=agents, noise=2.0)


def create_fusion_workloads(is_large):
    scene, settings, _, description = get_world(is_large)
    grid, obstacles = cp.grid_for(scene, settings), cp.obstacles_of(scene)
    frames = [outcome.reports for outcome in play_frames(is_large)]

    def fuse_frames(method, *layers):
        fused = None
        for reports in frames:
            fused = cp.fuse(
                grid, [r.replace_unchecked() for r in reports], method, fused, obstacles
            )
            for layer in layers:
                getattr(fused, layer)

    for name, *arguments in (
        ("Paper step", "paper", "probability"),
        ("Paper step with its indicators", "paper", "reliability", "conflict", "flags"),
        ("Robust step", "robust", "probability"),
        ("Robust step with reliability", "robust", "probability", "reliability", "flags"),
    ):
        yield name, description, partial(fuse_frames, *arguments), len(frames)


def create_frame_workloads(is_large):
    scene, settings, agents, description = get_world(is_large)
    observe = partial(cp.observe, scene, START_TIME, agents, settings=settings)
    fused = cp.fuse(cp.grid_for(scene, settings), observe(), obstacles=cp.obstacles_of(scene))

    def draw_figure():
        figure = cp.plot.grid(fused).figure
        figure.savefig(io.BytesIO(), format="png")
        plt.close(figure)

    yield "observe, warming up the filters", description, observe, 1
    yield "score", description, partial(cp.score, fused, scene), 1
    yield "plot.grid to PNG", description, draw_figure, 1


def create_filter_workloads(is_large):
    _, inputs = simulate_drive(seed=0, steps=6000 if is_large else 600)
    rows = list(zip(*inputs, strict=True))

    def step_filter():
        vehicle = cp.ParticleFilter()
        for row in rows:
            vehicle.step(*row)

    yield "localize", f"{len(rows):,} rows", partial(cp.localize, *inputs), 1
    yield "ParticleFilter.step", f"{len(rows):,} rows", step_filter, 1


def create_reader_workloads(is_large):
    rows = recordings.create_circular_tracks(30_000 if is_large else 3000)
    for name, write in recordings.WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            read = partial(cp.read_scene, write(rows, Path(directory)))
            yield f"read_scene, {name}", f"{len(rows):,} rows", read, 1
    with tempfile.TemporaryDirectory() as directory:
        read = partial(cp.read_reports, recordings.write_detections(rows, Path(directory)))
        yield "read_reports, CSV", f"{len(rows):,} rows", read, 1


def create_evaluation_workloads(is_large):
    rows = recordings.create_circular_tracks(3000 if is_large else 300)
    scene, description = cp.make_scene(rows), f"{rows.time.nunique():,} frames"
    with tempfile.TemporaryDirectory() as directory:
        reports = cp.read_reports(recordings.write_detections(rows, Path(directory)))
    evaluate = partial(cp.evaluate_reports, reports, scene, "late_fusion")
    yield "evaluate_reports, late fusion", description, evaluate, 1

    scene = cp.roundabout()
    scene = scene if is_large else scene.isel(state=scene.time <= scene.time.max() / 10)
    description = f"{scene.time.max().item():.0f} s of traffic"
    yield (
        "select_roadside_poses",
        description,
        partial(cp.select_roadside_poses, scene, verbose=False),
        1,
    )


def create_message_workloads(is_large):
    rng, sender_count = np.random.default_rng(0), 1000 if is_large else 100
    reports = [
        cp.Report(
            agent,
            0.0,
            rng.uniform(-3, 3, 3),
            np.diag([0.2, 0.2, 1e-4]),
            [cp.Sensor()],
            np.column_stack([rng.uniform(-25, 25, (10, 3)), np.tile((4.5, 1.9), (10, 1))]),
            size=(4.5, 1.9),
            velocity=(5, 0),
            object_velocities=rng.normal(0, 5, (10, 2)),
            object_covariances=np.tile(0.04 * np.eye(2), (10, 1, 1)),
        )
        for agent in range(sender_count)
    ]
    messages, description = (
        [cp.cpm.encode(r, origin=ORIGIN) for r in reports],
        f"{sender_count:,} senders",
    )

    def receive_messages():
        receiver = cp.cpm.Receiver(origin=ORIGIN)
        for data in messages:
            receiver.receive(data, 0.0)
        assert len(receiver.reports(0.0)) == sender_count

    yield "cpm.encode", description, lambda: [cp.cpm.encode(r, origin=ORIGIN) for r in reports], 1
    yield (
        "cpm.decode",
        description,
        lambda: [cp.cpm.decode(data, origin=ORIGIN) for data in messages],
        1,
    )
    yield "cpm.Receiver", description, receive_messages, 1
    with tempfile.TemporaryDirectory() as directory:
        path = recordings.write_capture(10 * messages, Path(directory))
        assert len(list(cp.cpm.read_capture(path))) == 10 * sender_count
        description = f"{10 * sender_count:,} packets"
        yield "cpm.read_capture", description, lambda: list(cp.cpm.read_capture(path)), 1


def time_step_loop(is_large, seconds):
    """Yield the seconds per frame in the two parts of the step loop that surround fusion."""

    def start_outcomes():  # The first frame includes warming up the filters.
        next(outcomes := play_frames(is_large))
        return [(outcomes,)]

    def list_fused_outcomes():
        outcomes = list(play_frames(is_large))  # Reading `probability` computes it.
        return [(outcome,) for outcome in outcomes if outcome.fused.probability.size]

    description = get_world(is_large)[-1]
    yield (
        "Sensing and localizing a frame",
        description,
        time_alternately([list], start_outcomes, seconds).min() / FRAME_COUNT,
    )
    yield (
        "Scoring a frame",
        description,
        time_alternately([lambda o: o.compute_counts()], list_fused_outcomes, seconds).min(),
    )


def time_workloads(seconds):
    """Return the seconds for each workload at both sizes, as a dataset over (work, scale)."""
    rows = []
    for is_large, scale in enumerate(("usual", "large")):
        rows += [(scale, *row) for row in time_step_loop(is_large, seconds)]
        for workload in (
            create_fusion_workloads,
            create_frame_workloads,
            create_filter_workloads,
            create_reader_workloads,
            create_message_workloads,
            create_evaluation_workloads,
        ):
            for name, description, call, units in workload(is_large):
                rows.append((scale, name, description, measure_fastest(call, seconds) / units))
    table = pd.DataFrame(rows, columns=["scale", "work", "input", "seconds"])
    return table.set_index(["work", "scale"]).to_xarray().sel(work=table.work.unique())
