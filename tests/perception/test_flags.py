import numpy as np
import pytest
from agent_ring import CAR_SIZE, CARS, GRID, POSES, create_report, fuse_steps, list_flags

import cpcore as cp

EXTRA_CAR = [1.0, -11.0, 0.5, 4.5, 1.9]  # Every agent sees this position, and it occludes nothing.


def report_scene(agent, step=0, boxes=CARS, agent_count=3, **fields):
    """Return an agent's report of `boxes` and of the other agents."""
    bodies = [[*POSES[other], *CAR_SIZE] for other in range(agent_count) if other != agent]
    return create_report(agent, [*boxes, *bodies], time=step / 10, **fields)


def get_cell(layer, box):
    return float(layer[GRID.index(*box[:2])])


def list_flagged_steps(results):
    return [step for step, fused in enumerate(results) if fused.flags]


@pytest.mark.parametrize("method", ["robust", "paper"])
def test_static_noise_free_scene_has_no_flags(method):
    steps = [[report_scene(a, step, velocity=(0, 0)) for a in range(3)] for step in range(20)]
    assert not list_flagged_steps(fuse_steps(steps, method))


@pytest.mark.parametrize("method", ["robust", "paper"])
@pytest.mark.parametrize("faulty", range(3))
def test_invented_car_flags_only_its_reporter(method, faulty):
    reports = [report_scene(a, 0, [*CARS, EXTRA_CAR] if a == faulty else CARS) for a in range(3)]
    fused = cp.fuse(GRID, reports, method)
    assert list_flags(fused) == [(faulty, "conflict")]
    assert "(1.0, -11.0)" in fused.flags[0].reason
    assert get_cell(fused.probability, EXTRA_CAR) < 0.5


def test_neither_of_two_agents_in_conflict_is_flagged():
    steps = [
        [report_scene(0, step, CARS, 2), report_scene(1, step, [*CARS, EXTRA_CAR], 2)]
        for step in range(20)
    ]
    assert not list_flagged_steps(fuse_steps(steps))


@pytest.mark.parametrize("score, expected", [(0.25, []), (0.9, [(0, "conflict")])])
def test_omission_of_a_moving_object_counts_only_if_it_probably_exists(score, expected):
    def create_step(step):
        moving_car = [-6 + 0.15 * step, 2.0, 0.0, *CAR_SIZE]
        scores = [0.9] * len(CARS) + [score, 0.9]
        return [
            report_scene(0, step, CARS, 2, object_scores=[0.9] * (len(CARS) + 1)),
            report_scene(1, step, [*CARS, moving_car], 2, object_scores=scores),
        ]

    assert list_flags(fuse_steps(map(create_step, range(70)))[-1]) == expected


def fuse_omissions(omitting_steps, step_count):
    """Agent 2 omits a car in its clear view in `omitting_steps`."""
    return fuse_steps(
        [
            report_scene(a, step, CARS if a == 2 and step in omitting_steps else [*CARS, EXTRA_CAR])
            for a in range(3)
        ]
        for step in range(step_count)
    )


def test_isolated_misses_are_not_flagged():
    assert not list_flagged_steps(fuse_omissions([3, 9, 10], 15))


def test_omission_is_flagged_until_its_evidence_clears():
    results = fuse_omissions(range(5, 15), 40)
    steps = list_flagged_steps(results)
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert 6 < steps[0] <= 10
    assert 20 < steps[-1] < 39
    assert list_flags(results[14]) == [(2, "conflict")]
    assert get_cell(results[14].probability, EXTRA_CAR) > 0.5
    assert results[14].weights == {0: 1.0, 1: 1.0, 2: 0.25}
    assert results[-1].weights[2] == 1.0


def test_weights_stay_one_without_trust():
    reports = [report_scene(a, 0, [*CARS, EXTRA_CAR] if a == 0 else CARS) for a in range(3)]
    fused = cp.fuse(GRID, reports, cp.Method.robust(trust=False))
    assert list_flags(fused) == [(0, "conflict")]
    assert set(fused.weights.values()) == {1.0}


def test_repeated_report_adds_no_evidence():
    stale = report_scene(2)
    steps = [[*(report_scene(a, 0, [*CARS, EXTRA_CAR]) for a in (0, 1)), stale]] * 10
    assert not list_flagged_steps(fuse_steps(steps))


def test_flag_survives_a_lost_report():
    results = fuse_omissions(range(15), 15)
    partial = cp.fuse(GRID, [report_scene(a, 15) for a in (0, 1)], "robust", results[-1])
    fused = cp.fuse(GRID, [report_scene(a, 16) for a in range(3)], "robust", partial)
    assert list_flags(fused) == [(2, "conflict")]


def test_flagged_agent_does_not_count_against_another():
    def report_step(step):
        # Agent 2 has omitted everything. From step 10, agent 0 reports a car that agent 1 misses.
        boxes = [*CARS, EXTRA_CAR] if step >= 10 else CARS
        blind = create_report(2, [], time=step / 10)
        return [report_scene(0, step, boxes), report_scene(1, step), blind]

    for fused in fuse_steps(map(report_step, range(20)))[9:]:
        assert list_flags(fused) == [(2, "conflict")]


def test_clutter_raises_the_threshold_but_a_lasting_phantom_is_flagged():
    rng = np.random.default_rng(0)

    def report_step(step):
        clutter = rng.uniform((-8, -4, -3, 0.6, 0.6), (8, 8, 3, 0.8, 0.8), (3, 2, 5))
        phantoms = [[EXTRA_CAR] if a == 1 and step >= 20 else [] for a in range(3)]
        return [report_scene(a, step, [*CARS, *clutter[a], *phantoms[a]]) for a in range(3)]

    results = fuse_steps(map(report_step, range(30)))
    assert not list_flagged_steps(results[:20])
    assert list_flags(results[-1]) == [(1, "conflict")]


def drive_east(step, boxes, **fields):
    """Return the report of a lone agent that drives at 10 m/s."""
    return create_report(0, boxes, time=step / 10, pose=(step, 0, 0), velocity=(10, 0), **fields)


@pytest.mark.parametrize(("speed", "expected"), [(0.0, [(0, "frozen")]), (10.0, [])])
def test_frozen_sensor_is_found_without_an_observer_but_a_platoon_is_not(speed, expected):
    steps = [
        [drive_east(step, [(step + 20, 5, 0, 4.5, 1.9)], object_velocities=[(speed, 0)])]
        for step in range(6)
    ]
    assert list_flags(fuse_steps(steps)[-1]) == expected


def test_noisy_detector_without_velocities_is_frozen_only_while_it_repeats():
    noise = np.random.default_rng(0).normal(0, 0.05, (20, *CARS.shape))
    noise[8:14] = noise[7]
    results = fuse_steps([create_report(0, CARS + noise[k], time=k / 10)] for k in range(20))
    assert list_flagged_steps(results) == [10, 11, 12, 13]
    assert results[10].weights[0] < 0.1


def test_objects_repeated_with_a_growing_age_are_not_frozen():
    fields = {"object_velocities": [(5, 0)], "velocity": (0, 0)}
    steps = [
        [create_report(0, CARS[:1], time=k / 10, object_ages=[k / 10], **fields)] for k in range(9)
    ]
    assert not list_flagged_steps(fuse_steps(steps))


def test_jump_is_flagged_without_an_observer_until_the_timeout():
    results = fuse_steps([drive_east(k, [], error=(0, 5 * (k >= 5), 0))] for k in range(70))
    steps = list_flagged_steps(results)
    assert steps[0] == 5
    assert len(steps) == pytest.approx(50, abs=2)
    assert results[-1].reports[0].covariance[1, 1] < 0.01


def test_jump_of_one_of_two_agents_is_corrected_until_it_ends():
    def report_step(step):
        errors = (0, 0, 0), (0, 5 * (5 <= step < 15), 0)
        fields = {"velocity": (0, 0), "sigma": (0.2, 0.2, 0.003)}
        return [report_scene(a, step, CARS, 2, error=errors[a], **fields) for a in range(2)]

    results = fuse_steps(map(report_step, range(20)))
    assert list_flagged_steps(results) == list(range(5, 15))
    assert list_flags(results[10]) == [(1, "localization")]
    np.testing.assert_allclose([fused.poses[1] - POSES[1] for fused in results], 0, atol=0.1)


@pytest.mark.parametrize(("peer_sigma", "expected"), [(0.1, [(0, "localization")]), (2.0, [])])
def test_wide_ellipse_is_flagged_only_if_it_stands_out(peer_sigma, expected):
    sigmas = 2.0, peer_sigma, peer_sigma
    reports = [create_report(a, [], sigma=(s, s, 0), sensors=[]) for a, s in enumerate(sigmas)]
    assert list_flags(cp.fuse(GRID, reports, "robust")) == expected


@pytest.mark.parametrize("method", ["robust", "paper"])
def test_error_of_a_near_box_does_not_flag_a_far_object(method):
    # The near box is 0.3 m off, so that its edge crosses the line of sight.
    boxes = [[30.0, 0.0, 0.0, 0.6, 0.6], [4.0, 0.8, 0.0, 4.5, 1.9]]
    assert not cp.fuse(GRID, [create_report(0, boxes, pose=(0, 0, 0))], method).flags


@pytest.mark.parametrize("method", ["robust", "paper"])
def test_object_behind_a_bus_is_flagged(method):
    boxes = [[30.0, 0.0, 0.0, 4.5, 1.9], [10.0, 0.0, np.pi / 2, 12.0, 2.5]]
    fused = cp.fuse(GRID, [create_report(0, boxes, pose=(0, 0, 0))], method)
    assert list_flags(fused) == [(0, "outside_fov")]
