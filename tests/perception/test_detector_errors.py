"""The robust method under false positives, scores, and detectors of unknown accuracy."""

import numpy as np
import pytest
from agent_ring import CARS, create_report
from street import GRID, compute_recall, find_nearest_object, fuse_sequence

import cpcore as cp

FALSE_BOX = [0.0, 0.0, 0.0, 4.5, 1.9]  # Every agent has a clear view of it.


def get_score(fused, box):
    return fused.objects.scores[find_nearest_object(fused, box)]


def create_noisy_steps(sigmas, step_count, correlation=0.0, **fields):
    """Return reports of `CARS` with an unstated position error of `sigmas` (m) per agent."""
    rng = np.random.default_rng(0)
    errors, steps = rng.normal(size=(len(sigmas), len(CARS), 2)), []
    for k in range(step_count):
        errors = correlation * errors + np.sqrt(1 - correlation**2) * rng.normal(size=errors.shape)
        offsets = np.pad(errors * np.reshape(sigmas, (-1, 1, 1)), ((0, 0), (0, 0), (0, 3)))
        steps.append(
            [create_report(a, CARS + each, time=k / 10, **fields) for a, each in enumerate(offsets)]
        )
    return steps


def compute_errors(results):
    """Return the position errors (n, 2) of the tracks of `CARS`, and their covariances."""
    selections = [(f.objects, [find_nearest_object(f, car) for car in CARS]) for f in results]
    errors = [objects.boxes[rows, :2] - CARS[:, :2] for objects, rows in selections]
    covariances = [objects.covariances[rows] for objects, rows in selections]
    return np.concatenate(errors), np.concatenate(covariances)


def test_clear_miss_by_another_agent_refutes_a_new_detection():
    reports = [create_report(0, [FALSE_BOX]), create_report(1, ())]
    fused = cp.fuse(GRID, reports, "robust")
    assert compute_recall(fused, FALSE_BOX) == 0 and 0 < get_score(fused, FALSE_BOX) < 0.5
    assert compute_recall(cp.fuse(GRID, reports[:1], "robust"), FALSE_BOX) == 1


def test_single_detection_does_not_outlast_its_frame():
    steps = [[create_report(0, [FALSE_BOX] * (k == 5), time=k / 10)] for k in range(7)]
    assert compute_recall(fuse_sequence(steps)[6], FALSE_BOX) == 0


def test_learned_clutter_rate_delays_confirmation():
    rng = np.random.default_rng(0)
    steps, new_car = [], [-12.0, 10.0, 0.0, 4.5, 1.9]
    for k in range(26):
        clutter = [[*rng.uniform((-35, -38), (10, -15)), 0, 1, 1] for _ in range(2)]
        steps.append([create_report(0, clutter + [new_car] * (k >= 20), time=k / 10)])
    results = fuse_sequence(steps)
    assert all((fused.objects.scores > 0.5).sum() == 1 for fused in results[5:21])  # The agent.
    assert get_score(results[25], new_car) > 0.5


def test_existence_rises_with_the_score_and_with_a_second_agent():
    def fuse_once(score, agent_count):
        reports = [create_report(a, [FALSE_BOX], object_scores=[score]) for a in range(agent_count)]
        return cp.fuse(GRID, reports, "robust")

    scores = [[get_score(fuse_once(s, n), FALSE_BOX) for s in (0, 0.3, 0.6, 1)] for n in (1, 2)]
    assert (np.diff(scores, axis=0) >= 0).all() and (np.diff(scores, axis=1) > 0).all()
    assert scores[1][2] > scores[0][2]
    assert compute_recall(fuse_once(0.3, 1), FALSE_BOX) == 0


def compute_existence(distance, length=4.5, score=0.5, **fields):
    """Return the existence probability of one detection at `distance` (m) from its agent."""
    box, scores = [distance, 0.0, 0.0, length, 1.9], None if score is None else [score]
    report = create_report(0, [box], pose=(0, 0, 0), object_scores=scores, **fields)
    return get_score(cp.fuse(GRID, [report], "robust"), box)


def test_existence_falls_with_the_range_of_a_scored_detection():
    near, middle, far = (compute_existence(distance) for distance in (10, 30, 55))
    assert near > middle > far
    assert compute_existence(100) == pytest.approx(compute_existence(150))
    assert compute_existence(150, score=0.9) > 0.8


@pytest.mark.parametrize("fields", [{"score": None}, {"sensors": []}], ids=["score", "sensors"])
def test_existence_ignores_the_range_without(fields):
    assert compute_existence(10, **fields) == pytest.approx(compute_existence(55, **fields))


def test_long_box_is_confirmed_at_a_lower_score():
    pedestrian, car, bus = (compute_existence(30, length, 0.4) for length in (1.5, 4.5, 12))
    assert pedestrian == pytest.approx(car) and car < 0.5 < bus


def test_persistent_low_score_is_never_confirmed():
    steps = [[create_report(0, [FALSE_BOX], time=k / 10, object_scores=[0.25])] for k in range(50)]
    assert get_score(fuse_sequence(steps)[-1], FALSE_BOX) < 0.2


def test_agent_without_a_size_does_not_refute_its_own_vehicle():
    ego = create_report(0, (), size=None)
    ego_box = [*ego.pose, 4.5, 1.9]
    assert get_score(cp.fuse(GRID, [ego, create_report(1, [ego_box])], "robust"), ego_box) > 0.9


def test_inaccurate_agent_is_identified_and_downweighted():
    alone, joint = (
        compute_errors(fuse_sequence(create_noisy_steps(sigmas, 60))[30:])[0].std()
        for sigmas in ([0.1], [0.1, 0.6])
    )
    assert joint < 1.4 * alone  # Equal weights would triple the error.


@pytest.mark.parametrize("correlation", [0.0, 0.9], ids=["white", "persistent"])
def test_covariances_are_consistent(correlation):
    results = fuse_sequence(create_noisy_steps([0.35] * 3, 120, correlation))
    errors, covariances = compute_errors(results[20:])
    chi2 = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(covariances), errors)
    assert np.mean(chi2 < 5.99) > 0.88 and np.mean(chi2) > 0.5  # Expected: 0.95 and 2.


def test_good_poses_stay_as_reported_under_persistent_detection_errors():
    steps = create_noisy_steps([0.4] * 3, 40, 0.95, sigma=(0.1, 0.1, 0.002))
    fused = fuse_sequence(steps)[-1]
    for report in steps[-1]:
        np.testing.assert_array_equal(fused.poses[report.agent], report.pose)


def test_sweep_with_false_positives_and_no_scores_keeps_its_f1():
    options = {"agents": 6, "noise": 0, "seeds": 1, "frames": 40, "progress": False}
    table = cp.sweep(cp.roundabout(), fusion="robust", false_positives=[0, 3], **options)
    clean, cluttered = table.grid_f1.values.ravel()
    assert cluttered > clean - 0.03 > 0.85
