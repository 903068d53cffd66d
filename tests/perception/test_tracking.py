"""Step 4: motion, data association, late reports and the tracker's state."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from agent_ring import CARS, create_report
from scipy.optimize import linear_sum_assignment
from street import GRID, compute_recall, find_nearest_object, fuse_sequence, get_probability

import cpcore as cp
from cpcore.datatypes.detections import STATE_SIZE, tabulate_detections
from cpcore.perception.tracking.assignment import compute_feature_log_odds, solve_assignment
from cpcore.perception.tracking.motion_model import propagate_state

WALL = [[0.0, 5.0, 0.0, 8.0, 0.5]]  # From the origin it occludes |x| < 12 at y = 15.
PARKED_CAR = [0.0, 15.0, 0.0, 4.5, 1.9]
both_methods = pytest.mark.parametrize(
    "method", ["robust", cp.Method(track=True)], ids=["robust", "paper"]
)


def create_ego_report(time, boxes=(), velocities=None, **fields):
    return create_report(
        0, boxes, time=time, pose=(0, 0, 0), object_velocities=velocities, **fields
    )


def get_passing_car(time, speed=10.0):
    return [-22 + speed * time, 15.0, 0.0, 4.5, 1.9]


@both_methods
@pytest.mark.parametrize("velocities", [[[10.0, 0.0]], None], ids=["velocity", "positions only"])
@pytest.mark.parametrize("scores", [[0.8], None], ids=["score", "no score"])
def test_occluded_car_persists_for_a_second_and_leaves_no_trail(method, velocities, scores):
    steps = [
        [create_ego_report(time, [get_passing_car(time)], velocities, object_scores=scores)]
        if time <= 1
        else [create_ego_report(time)]
        for time in np.arange(21) / 10
    ]
    last = fuse_sequence(steps, method, obstacles=WALL)[-1]
    assert compute_recall(last, get_passing_car(2.0)) > 0.85
    assert compute_recall(last, get_passing_car(1.2)) == 0
    paper = fuse_sequence(steps, "paper", obstacles=WALL)[-1]
    assert compute_recall(paper, get_passing_car(2.0)) == 0


@both_methods
def test_occluded_track_decays_to_unknown(method):
    steps = [[create_ego_report(0.0, [PARKED_CAR], [[0, 0]])]]
    steps += [[create_ego_report(time)] for time in np.arange(1, 25) / 10]
    values = [get_probability(f, 0, 15) for f in fuse_sequence(steps, method, obstacles=WALL)]
    assert values[10] > 0.5 and values[-1] == 0.5
    assert np.all(np.diff(values) <= 0)


@both_methods
def test_two_clear_misses_refute_a_track(method):
    steps = [[create_ego_report(k / 10, [PARKED_CAR] if k < 10 else ())] for k in range(12)]
    results = fuse_sequence(steps, method)
    assert compute_recall(results[9], PARKED_CAR) == 1
    assert compute_recall(results[11], PARKED_CAR) == 0


def test_one_miss_is_bridged_and_keeps_the_id():
    steps = [[create_ego_report(k / 10, [get_passing_car(k / 10)] * (k != 5))] for k in range(7)]
    results = fuse_sequence(steps)
    assert compute_recall(results[5], get_passing_car(0.5)) > 0.9
    assert len({tuple(fused.objects.ids) for fused in results}) == 1


def test_turn_is_extrapolated():
    def get_turning_car(time):
        angle = 0.5 * time
        box = [16 * np.cos(angle), 16 * np.sin(angle), angle + np.pi / 2, 4.5, 1.9]
        return [box], [[-8 * np.sin(angle), 8 * np.cos(angle)]]

    steps = [[create_ego_report(k / 10, *get_turning_car(k / 10))] for k in range(15)]
    fused = cp.fuse(GRID, [], "robust", fuse_sequence(steps)[-1], time=2.4)
    expected = np.array(get_turning_car(2.4)[0][0])
    error = fused.objects.boxes[find_nearest_object(fused, expected), :2] - expected[:2]
    assert np.hypot(*error) < 0.6  # A straight line would be off by 2 m.


@pytest.mark.parametrize("speed, period", [(40.0, 0.1), (55.0, 0.1), (12.0, 0.5), (10.0, 1.0)])
def test_velocity_is_estimated_from_positions_alone(speed, period):
    steps = [
        [create_ego_report(time, [get_passing_car(time, speed)])] for time in period * np.arange(6)
    ]
    results = fuse_sequence(steps)
    assert len({int(each) for fused in results for each in fused.objects.ids}) == 2
    index = find_nearest_object(results[-1], get_passing_car(5 * period, speed))
    np.testing.assert_allclose(results[-1].objects.velocities[index], (speed, 0), atol=0.3)


def test_unknown_velocity_does_not_penalize_a_fast_track():
    detections, _ = tabulate_detections([create_ego_report(0.0, [PARKED_CAR] * 3, size=None)], 0.2)
    unknown, slow, fast = detections.view(np.recarray)
    slow.speed_variance, fast.speed_variance, fast.vx = 1.0, 1.0, 30.0
    assert compute_feature_log_odds(unknown, fast) == compute_feature_log_odds(unknown, slow)
    assert compute_feature_log_odds(slow, fast) < compute_feature_log_odds(slow, slow)


def test_headings_count_modulo_180_degrees():
    steps = [
        [
            create_ego_report(
                k / 10, [np.add(get_passing_car(k / 10), (0, 0, flip, 0, 0))], [[10, 0]]
            )
        ]
        for k, flip in enumerate(np.pi * np.array([1, 0, 1, 1, 0, 1]))
    ]
    fused = fuse_sequence(steps)[-1]
    assert len(fused.objects) == 2
    box = fused.objects.boxes[find_nearest_object(fused, get_passing_car(0.5))]
    np.testing.assert_allclose(box, get_passing_car(0.5), atol=0.02)  # It faces the way it moves.


def test_kind_height_and_elevation_follow_the_detections():
    steps = [
        [
            create_ego_report(
                k / 10, [PARKED_CAR], object_kinds=[kind], object_heights=[1.6],
                object_elevations=[0.8],
            )
        ]
        for k, kind in enumerate(["van", "van", "truck", "van", "truck"])
    ]  # fmt: skip
    table = fuse_sequence(steps)[-1].objects.to_dataframe().set_index("kind")
    assert sorted(table.index) == ["unknown", "van"]  # The ego's own box has no kind.
    assert table.loc["van", ["height", "z"]].tolist() == pytest.approx([1.6, 0.8])


def test_inaccurate_agent_has_a_bounded_effect_on_the_elevation():
    def fuse_elevation(outlier):
        reports = [
            create_report(
                agent,
                [PARKED_CAR],
                object_elevations=[z],
                object_covariances=[variance * np.eye(2)],
            )
            for agent, (z, variance) in enumerate([(0.0, 0.001), (outlier, 2.0)])
        ]
        fused = cp.fuse(GRID, reports, "robust")
        return fused.objects.elevations[find_nearest_object(fused, PARKED_CAR)]

    assert fuse_elevation(0.4) == pytest.approx(0.2, abs=0.11)  # About the unweighted mean.
    assert 0.2 < fuse_elevation(3.0) < 0.6


def test_tracks_follow_a_shaking_reference_frame():
    rng = np.random.default_rng(0)
    steps, errors = [], []
    for k, angle in enumerate(rng.normal(0, 0.02, 40)):  # Up to 1 m at the cars' range.
        report = create_report(0, CARS, (0, 0, angle), pose=(0, 0, 0), time=k / 10, size=None)
        steps.append([report.replace_unchecked(pose=np.zeros(3))])
    results = fuse_sequence(steps)
    for fused, (report,) in zip(results[10:], steps[10:], strict=True):
        errors.append(fused.objects.boxes[:, :2] - report.objects[:, :2])
    assert results[-1].objects.ids.tolist() == results[0].objects.ids.tolist()
    assert np.std(errors) < 0.05  # The boxes themselves move by 0.35 m per axis.


@both_methods
def test_reports_of_different_ages_are_moved_to_one_time(method):
    late = create_report(
        2, [get_passing_car(0.5)], time=0.5, object_velocities=[[10, 0]], velocity=(0, 8)
    )
    fused = cp.fuse(GRID, [late], method, time=1.0)
    assert compute_recall(fused, get_passing_car(1.0)) > 0.9
    assert compute_recall(fused, get_passing_car(0.4)) == 0
    for pose in fused.poses[2], fused.reports[0].pose:
        np.testing.assert_allclose(pose, late.pose + np.array([0, 4, 0]), atol=1e-9)


@both_methods
def test_object_is_moved_by_its_own_age(method):
    report = create_ego_report(1.0, [get_passing_car(0.5)], [[10, 0]], object_ages=[0.5])
    fused = cp.fuse(GRID, [report], method)
    assert compute_recall(fused, get_passing_car(1.0)) > 0.9
    assert compute_recall(fused, get_passing_car(0.4)) == 0


def test_old_misses_do_not_refute_a_new_object():
    box = [0.0, 3.0, 0.0, 4.5, 1.9]
    reports = [create_report(0, [box], time=1.0), *(create_report(a, (), time=0.4) for a in (1, 2))]
    fused = cp.fuse(GRID, reports, "robust")
    assert compute_recall(fused, box) > 0.9 and not fused.flags


def test_repeated_report_is_no_new_evidence():
    report, fused = create_ego_report(0.0, [get_passing_car(0.0)], [[10, 0]]), None
    for k in range(6):
        fused = cp.fuse(GRID, [report], "robust", fused, time=k / 10)
    once = cp.fuse(GRID, [report], "robust", time=0.5)
    np.testing.assert_allclose(fused.objects.covariances, once.objects.covariances)
    np.testing.assert_allclose(fused.objects.scores, once.objects.scores)


def test_grid_may_move_between_steps():
    first = cp.fuse(GRID, [create_ego_report(0.0, [get_passing_car(0.0)], [[10, 0]])], "robust")
    moved = cp.fuse(cp.Grid(30, 100, (-15, 12)), [], "robust", first, time=0.3)
    assert compute_recall(moved, get_passing_car(0.3)) > 0.9


@pytest.mark.parametrize("time", [-1.0, 60.0])
def test_previous_from_the_future_or_the_distant_past_is_ignored(time):
    first = cp.fuse(GRID, [create_ego_report(0.0, [PARKED_CAR], [[0, 0]])], "robust")
    assert (cp.fuse(GRID, [], "robust", first, time=time).probability == 0.5).all()
    later = cp.fuse(GRID, [create_ego_report(time, [PARKED_CAR])], "robust", first)
    assert not set(later.objects.ids) & set(first.objects.ids)


def test_ids_persist_without_the_track_component():
    steps = [[create_ego_report(k / 10, [PARKED_CAR])] for k in range(3)]
    results = fuse_sequence(steps, cp.Method.robust(track=False))
    assert len({tuple(sorted(fused.objects.ids)) for fused in results}) == 1


def test_previous_is_neither_modified_nor_referenced():
    steps = [[create_ego_report(k / 10, [get_passing_car(k / 10)])] for k in range(3)]
    previous = fuse_sequence(steps[:2])[-1]
    state, reference = pickle.dumps(previous.estimate.state), weakref.ref(previous)
    fused = cp.fuse(GRID, steps[2], "robust", previous)
    assert pickle.dumps(previous.estimate.state) == state
    del previous
    gc.collect()
    assert reference() is None and compute_recall(fused, get_passing_car(0.2)) > 0.9


def test_pickled_result_continues_identically():
    steps = [[create_ego_report(k / 10, [get_passing_car(k / 10)])] for k in range(3)]
    *_, previous, expected = fuse_sequence(steps)
    fused = cp.fuse(GRID, steps[2], "robust", pickle.loads(pickle.dumps(previous)))
    assert fused.objects == expected.objects


def test_state_does_not_grow_as_agents_come_and_go():
    steps = [[create_report(k, (), time=k / 10, pose=(20 * k, 0, 0))] for k in range(120)]
    results = fuse_sequence(steps, grid=cp.Grid(10, 10))
    sizes = [len(pickle.dumps(results[k].estimate.state)) for k in (60, 119)]
    assert sizes[1] <= sizes[0] * 1.01


def test_motion_model_follows_a_circle_and_its_jacobian_matches_finite_differences():
    start = np.array([0, 0, 8, 0, 0, 0.5, 0, 0])
    end, (jacobian, scratch) = start.copy(), np.empty((2, STATE_SIZE, STATE_SIZE))
    propagate_state(end, -0.2, jacobian)  # Backwards, the turn rate does not decay.
    np.testing.assert_allclose(end[:2], [16 * np.sin(-0.1), 16 * (1 - np.cos(0.1))], atol=1e-3)
    for column, offset in enumerate(1e-6 * np.eye(STATE_SIZE)):
        perturbed = start + offset
        propagate_state(perturbed, -0.2, scratch)
        # The acceleration's column neglects the turn within the step.
        np.testing.assert_allclose((perturbed - end) / 1e-6, jacobian[:, column], atol=0.025)


def test_assignment_matches_scipy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        row_count, column_count = rng.integers(1, 9), rng.integers(3, 9)
        candidates = np.array([rng.permutation(column_count)[:3] for _ in range(row_count)])
        log_odds = rng.normal(2, 2, candidates.shape).round(1)  # With ties and negative values.
        candidates[rng.random(candidates.shape) < 0.2] = -1
        gains = np.zeros((row_count, column_count + 1))
        np.put_along_axis(gains, candidates, log_odds, axis=1)
        gains[:, -1] = 0
        chosen = solve_assignment(candidates, log_odds)
        expected = gains.clip(0)[linear_sum_assignment(gains.clip(0), maximize=True)].sum()
        assert len(set(chosen[chosen >= 0])) == (chosen >= 0).sum()
        assert gains[range(row_count), chosen].sum() == pytest.approx(expected)
