import gc
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import cpcore as cp
from cpcore.study.scenario import Scenario
from cpcore.world.gnss import create_warm_up_states
from cpcore.world.timeline import Timeline

EXACT = {"position_error": 0, "heading_error": 0, "size_error": 0, "miss_rate": 0}


@pytest.fixture(scope="module")
def scene():
    return cp.roundabout()


def get_agent_names(reports):
    return [report.agent for report in reports]


@pytest.mark.parametrize("placement", ["spread", "random"])
def test_agent_sets_are_nested_and_keep_their_slots(scene, placement):
    settings, grid = cp.Settings(placement=placement), cp.grid_for(scene)
    outcomes = list(cp.play(scene, 30.0, 100, agents=(1, 3, 6), settings=settings))
    largest_sets = outcomes[2::3]
    for single, medium, large in zip(outcomes[::3], outcomes[1::3], largest_sets, strict=True):
        assert single.reports == large.reports[:1] and medium.reports == large.reports[:3]
    replacement_count = 0
    for before, after in pairwise(largest_sets):
        on_grid = np.array(after.frame.actors)[grid.contains(after.frame.boxes)]
        for old, new in zip(
            get_agent_names(before.reports), get_agent_names(after.reports), strict=True
        ):
            assert (new == old) == (old in on_grid)
            replacement_count += new != old
    assert replacement_count


def test_named_actors_become_the_agents(scene):
    selected = get_agent_names(cp.observe(scene, 40.0, seed=3))[::-1]
    assert len(selected) == 6
    assert get_agent_names(cp.observe(scene, 40.0, connected=selected[1:3], ego=selected[4])) == [
        selected[4],
        *selected[1:3],
    ]
    with pytest.raises(ValueError, match="'missing' is not in the scene"):
        cp.observe(scene, 40.0, ego="missing")
    with pytest.raises(ValueError, match=r"agents must be at most \d+ .* got 99"):
        cp.observe(scene, 40.0, 99)


def test_objects_share_their_agents_pose_error(scene):
    settings = cp.Settings(**EXACT)
    exact, noisy = (cp.observe(scene, 60.0, noise=n, settings=settings) for n in (0, 2))
    frame = Timeline(scene).frame(60.0)

    def transform_to_body_frame(points, pose):
        return (points[:, :2] - pose[:2]) @ [1, 1j] * np.exp(-1j * pose[2])

    for a, b in zip(exact, noisy, strict=True):
        pose = frame.boxes[frame.actors.index(a.agent), :3]
        np.testing.assert_allclose(a.pose[:2], pose[:2], atol=1e-6)
        assert 0.01 < np.hypot(*(b.pose - pose)[:2]) < 2
        distances = abs(
            transform_to_body_frame(b.objects, b.pose)[:, None]
            - transform_to_body_frame(frame.boxes, pose)
        )
        assert (distances.min(axis=1) < 1e-9).all()


def test_detection_is_limited_by_occlusion_and_misses():
    rows = {"time": 0.0, "actor": ["ego", "bus", "hidden", "clear"], "x": [0, 10, 20, 10]}
    rows |= {"y": [0, 0, 0, 15], "yaw": 0.0, "kind": ["car", "bus", "car", "car"]}
    scene = cp.make_scene(rows)
    options = {"agents": 1, "noise": 0, "ego": "ego"}
    (report,) = cp.observe(scene, 0, settings=cp.Settings(**EXACT), **options)
    assert sorted(report.objects[:, :2].round().tolist()) == [[10, 0], [10, 15]]
    settings = cp.Settings(miss_rate=0.5, particles=10, warm_up=0)
    detection_counts = [
        len(cp.observe(scene, 0, seed=s, settings=settings, **options)[0].objects)
        for s in range(100)
    ]
    assert np.mean(detection_counts) == pytest.approx(1, abs=0.25)  # 3.5 standard errors.


def test_pose_error_excludes_the_ego_and_has_a_consistent_covariance(scene):
    settings = cp.Settings(pose_error=(2, np.radians(2)), particles=100)
    frame, mahalanobis_squares = Timeline(scene).frame(90.0), []
    for seed in range(20):
        ego, *peers = cp.observe(scene, 90.0, noise=0, seed=seed, settings=settings)
        assert ego.covariance[0, 0] < 1e-3
        for peer in peers:
            error = (peer.pose - frame.boxes[frame.actors.index(peer.agent), :3])[:2]
            mahalanobis_squares.append(error @ np.linalg.solve(peer.covariance[:2, :2], error))
    # χ² with 2 degrees of freedom; the tolerance is 3 standard errors.
    assert np.mean(mahalanobis_squares) == pytest.approx(2, abs=0.6)


def test_warm_up_path_is_extrapolated_behind_a_stationary_vehicle():
    history = np.full((101, 3), np.nan)
    history[-30:] = 5, 7, np.pi / 2
    path = create_warm_up_states("a", 0.0, history[-1], 0.0, 9.9, lambda *_: history.copy())[:, 1:]
    np.testing.assert_allclose(path[0], (5, 7 - 30, np.pi / 2))
    np.testing.assert_array_equal(path[-30:], history[-30:])


def test_windows_are_contiguous_and_never_overlap(scene):
    settings = cp.Settings(frames=2500, window=30)
    scenario = Scenario(scene, settings)
    windows = scenario.sample_windows(10, 1, settings)
    times = np.concatenate(windows)
    assert len(times) == min(2500, (scenario.available_agent_counts >= 10).sum())
    assert (np.diff(times) > 0.09).all()
    assert all(np.allclose(np.diff(window), 0.1) and len(window) <= 30 for window in windows)


@pytest.mark.parametrize("fusion", ["paper", "robust"])
def test_memory_does_not_grow_with_the_frame_count(scene, fusion):
    settings = cp.Settings.realistic(particles=10, warm_up=0, latency=0.1, cell_size=2)
    options = {"agents": 2, "fusion": fusion, "settings": settings, "persistent_ids": False}
    outcomes, sizes = cp.play(scene, 50.0, 80, **options), []
    next(outcomes).compute_counts()  # Loads the kernels.
    tracemalloc.start()
    try:
        for index, outcome in enumerate(outcomes):
            outcome.compute_counts()
            if index in (20, 75):
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000  # The reports of 55 frames would take over 200 kB.
