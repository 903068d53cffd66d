import pickle
from dataclasses import replace

import geometry_oracle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpcore as cp

GRID = cp.Grid(size=40.0, cells=70)
CAR = (8.0, 0.0, 0.0, 4.0, 2.0)


def create_report(agent=1, time=0.0, pose=(0, 0, 0), **changes):
    return cp.Report(
        agent, time, pose, **{"sensors": [cp.Sensor(30)], "size": (4.5, 1.9)} | changes
    )


def create_mixed_fleet(rng, count):
    """Return reports that differ in sensors, size and completeness."""
    sensors = [
        cp.Sensor(25),
        cp.Sensor(35, 1.2, (2.5, 0, 0), p_occupied=0.9, p_free=0.15),
        cp.Sensor(12, 4.0, (-1, 0.5, 3), min_range=2, p_occupied=0.6, p_free=0.4),
    ]
    return [
        create_report(
            agent,
            pose=rng.uniform(-18, 18, 3),
            sensors=[sensors[i] for i in rng.permutation(3)[: rng.integers(4)]],
            objects=geometry_oracle.create_random_boxes(rng, rng.integers(5), 17),
            size=(4.5, 1.9) if rng.random() < 0.8 else None,
            complete=rng.random() < 0.8,
        )
        for agent in range(count)
    ]


def apply_bayes_rule(grid, reports, obstacles, dilation):
    """Apply Bayes' rule to each cell, one agent after another."""
    probability = np.full(grid.shape, 0.5)
    for r in reports:
        likelihood = np.full(grid.shape, 0.5)
        for sensor in r.sensors if r.complete else ():
            seen = geometry_oracle.compute_field_of_view(
                grid, r.pose, sensor, [*r.objects, *obstacles]
            )
            likelihood[seen] = np.minimum(likelihood[seen], sensor.p_free or 0.3)
        body = geometry_oracle.rasterize_boxes(grid, [(*r.pose, *r.size)] if r.size else [])
        p_occupied = max((s.p_occupied or 0.7 for s in r.sensors), default=0.7)
        likelihood[body | geometry_oracle.rasterize_boxes(grid, r.objects, dilation)] = p_occupied
        probability = (
            likelihood
            * probability
            / (likelihood * probability + (1 - likelihood) * (1 - probability))
        )
    return probability


@given(st.integers(0, 10**6), st.sampled_from([0, 0.25, 1.0]), st.sampled_from([50, 64, 70]))
def test_fusion_is_bayes_rule_on_each_cell(seed, dilation, cells):
    rng = np.random.default_rng(seed)
    grid, reports, obstacles = (
        cp.Grid(40.0, cells),
        create_mixed_fleet(rng, 3),
        geometry_oracle.create_random_boxes(rng, 2),
    )
    fused = cp.fuse(grid, reports, cp.Method(dilation=dilation), obstacles=obstacles)
    expected = apply_bayes_rule(grid, reports, obstacles, dilation)
    np.testing.assert_allclose(fused.probability, expected, atol=1e-6)  # float32
    expected_conflict = (fused.occupied_votes > 0) & (fused.free_votes > 0)
    np.testing.assert_array_equal(fused.conflict, expected_conflict)


@given(st.integers(0, 10**6))
def test_result_is_independent_of_order_and_duplicates(seed):
    rng = np.random.default_rng(seed)
    reports = create_mixed_fleet(rng, 8)
    shuffled = [reports[i % 8] for i in rng.permutation(20)]
    assert (cp.fuse(GRID, reports).probability == cp.fuse(GRID, shuffled).probability).all()


def test_no_reports_give_one_half_everywhere():
    assert (cp.fuse(GRID, []).probability == 0.5).all()
    assert (cp.fuse(GRID, [create_report(pose=(1e9, 1e200, 0))]).probability == 0.5).all()


def test_a_tie_is_exactly_one_half():
    strong, weak = [cp.Sensor(p_occupied=0.8)], [cp.Sensor(p_free=1 / 3)]  # Odds of 4, 1/2 and 1/2.
    reports = [
        create_report(1, objects=[CAR], sensors=strong),
        *(create_report(a, sensors=weak) for a in (2, 3)),
    ]
    fused, cell = cp.fuse(GRID, reports), GRID.index(8, 0)
    assert fused.probability[cell] == 0.5
    assert fused.conflict[cell] and fused.uncertain[cell] and not fused.unseen[cell]


def test_segments_of_the_latest_time_are_merged():
    other = (-8.0, 3.0, 1.0, 4.0, 2.0)
    segments = [
        create_report(objects=[CAR]),
        create_report(objects=[other]),
        create_report(time=-0.1, pose=(5, 5, 0)),
    ]
    merged = cp.fuse(GRID, [create_report(objects=[CAR, other])])
    np.testing.assert_array_equal(cp.fuse(GRID, segments).probability, merged.probability)


@pytest.mark.parametrize("faulty_time", [-500.0, 1e9])
def test_one_faulty_clock_does_not_expire_other_reports(faulty_time):
    valid = [create_report(1, 10.0), create_report(2, 9.9, (5, 5, 0))]
    fused = cp.fuse(GRID, [create_report(3, faulty_time, objects=[CAR]), *valid])
    assert (fused.time, fused.dropped) == (10.0, 1)
    np.testing.assert_array_equal(fused.probability, cp.fuse(GRID, valid).probability)
    assert cp.fuse(GRID, [valid[0], create_report(3, faulty_time)], previous=fused).time == 10.0


def test_own_box_does_not_occlude_the_sensor():
    occupied, free = cp.evidence(GRID, create_report(sensors=[cp.Sensor(mount=(2.5, 0, 0))]))
    assert occupied[GRID.index(0, 0)] and free[GRID.index(-10, 0)]
    assert (occupied ^ free).all()


@pytest.mark.parametrize(
    "box",
    [
        (1, 0, 0, 2, 2),
        (0, 0, 0, 3, 3),
        (6.01, 4.02, 1, 0.05, 0.05),
        (20, 20, 0, 0, 0),
        (-20, 3, 0, 4, 2),
    ],
)
def test_degenerate_and_boundary_objects_are_occupied(box):
    fused = cp.fuse(GRID, [create_report(objects=[box], size=None)], cp.Method(dilation=0))
    assert fused.probability[GRID.index(*box[:2])] == pytest.approx(0.7)


def test_hundreds_of_agents_neither_overflow_nor_saturate():
    detecting = [create_report(a, objects=[CAR]) for a in range(400)]
    missing = [create_report(-a - 1) for a in range(399)]
    p = cp.fuse(GRID, detecting + missing).probability
    assert p[GRID.index(8, 0)] == pytest.approx(0.7)
    assert 0 < p.min() < 1e-6 and 1 - 1e-6 < p.max() < 1


def test_custom_method_receives_the_latest_reports():
    def compute_union(grid, reports, *, obstacles, time, previous):
        return np.any([cp.evidence(grid, r, obstacles)[0] for r in reports], axis=0)

    fused = cp.fuse(
        GRID, [create_report(1, objects=[CAR]), create_report(2), create_report(3)], compute_union
    )
    assert fused.probability[GRID.index(8, 0)] == 1


@pytest.mark.parametrize(
    "result", [np.zeros(3), np.full((70, 70), np.nan), np.full((70, 70), 2), "x"]
)
def test_invalid_result_of_a_custom_method_names_the_function(result):
    def invalid_rule(grid, reports, **_):
        return result

    with pytest.raises(ValueError, match="invalid_rule"):
        cp.fuse(GRID, [create_report()], invalid_rule)


def test_the_papers_indicators_flag_a_wide_ellipse_and_an_impossible_object():
    forward_sensors = [cp.Sensor(30, np.pi / 2)]
    reports = [
        create_report("uncertain", pose=(0, 60, 0), covariance=np.diag([4.0, 1.0, 0.01])),
        create_report(
            "implausible", pose=(0, -60, 0), sensors=forward_sensors, objects=[(-10, -60, 0, 4, 2)]
        ),
        create_report("valid", sensors=forward_sensors, objects=[CAR]),
    ]
    flags = {(flag.agent, flag.kind) for flag in cp.fuse(GRID, reports).flags}
    assert flags == {("uncertain", "localization"), ("implausible", "outside_fov")}


def test_report_copies_its_arrays():
    boxes = np.array([CAR])
    original = create_report(objects=boxes)
    boxes[0, 0] = 99
    for copy in (original, pickle.loads(pickle.dumps(original)), replace(original)):
        assert copy == original and copy.objects[0, 0] == 8
        assert not copy.objects.flags.writeable


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"covariance": np.diag([1, -1, 1])}, "covariance must be positive semi-definite"),
        ({"objects": [(0, 0, 0, np.inf, 1)]}, "objects must be finite"),
        ({"size": (-1, 2)}, "size must be at least 0"),
        ({"objects": [CAR], "object_velocities": []}, "object_velocities must have shape"),
        ({"time": np.nan}, "time"),
        ({"agent": 1.5}, "agent"),
    ],
)
def test_invalid_report_is_rejected_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        create_report(**changes)
