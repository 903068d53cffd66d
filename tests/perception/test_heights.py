"""Occlusion by boxes of finite height, against a ray test in three dimensions."""

import geometry_oracle
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import cpcore as cp
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions

GRID = cp.Grid(60.0, 121)


def trace_rays(points, z, pose, sensor, boxes):
    """Return which (n, 2) points at height `z` are visible, by the slab test on each cuboid."""
    mount = complex(*pose[:2]) + complex(*sensor.mount[:2]) * np.exp(1j * pose[2])
    is_visible = geometry_oracle.trace_lines_of_sight(points, pose, sensor, [])
    for x, y, yaw, length, width, height in boxes:
        start = (mount - complex(x, y)) * np.exp(-1j * yaw)
        ends = (points @ [1, 1j] - complex(x, y)) * np.exp(-1j * yaw)
        if abs(start.real) <= length / 2 and abs(start.imag) <= width / 2:
            continue
        origin = np.array([start.real, start.imag, sensor.height])
        directions = np.column_stack([ends.real, ends.imag, np.full(len(ends), z)]) - origin
        corners = np.array([[-length / 2, -width / 2, -1], [length / 2, width / 2, height]])
        crossings = (corners[:, None] - origin) / directions
        entry, departure = crossings.min(axis=0).max(axis=1), crossings.max(axis=0).min(axis=1)
        is_visible &= np.maximum(entry, 0) > np.minimum(departure, 1)
    return is_visible


def create_case(seed):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack([geometry_oracle.create_random_boxes(rng, 8), rng.uniform(0.3, 5, 8)])
    boxes[-1, 5] = np.inf
    fov, height = rng.choice([2.0, 4.0, 2 * np.pi]), rng.choice([0.7, 1.6, 6.0])
    return rng.uniform(-3, 3, 3), cp.Sensor(28, fov, rng.uniform(-1, 1, 3), height=height), boxes


@given(st.integers(0, 10**6))
def test_visible_cells_match_rays_to_the_ground(seed):
    pose, sensor, boxes = create_case(seed)
    expected = trace_rays(
        geometry_oracle.get_cell_centers(GRID).reshape(-1, 2), 0.0, pose, sensor, boxes
    )
    np.testing.assert_array_equal(cp.field_of_view(GRID, pose, sensor, boxes).ravel(), expected)


@given(st.integers(0, 10**6))
def test_visible_fractions_match_rays_to_each_outline_at_half_its_height(seed):
    pose, sensor, boxes = create_case(seed)
    fractions = compute_visible_fractions(
        pose, [sensor], boxes[:6, :5], boxes[6:], -1, boxes[:6, 5]
    )
    for i, fraction in enumerate(fractions):
        outline = geometry_oracle.create_polygon(boxes[i, :5]).exterior
        samples = shapely.line_interpolate_point(
            outline, np.arange(0.5, 200) / 200, normalized=True
        )
        points, others = shapely.get_coordinates(samples), np.delete(boxes, i, 0)
        expected = trace_rays(points, boxes[i, 5] / 2, pose, sensor, others).mean()
        assert fraction == pytest.approx(expected, abs=0.02)  # Half a sample per end of a gap.


@pytest.mark.parametrize(
    ("sensor_height", "occluder_height", "expected"),
    [(6.0, 1.5, True), (1.6, 0.5, True), (1.6, 3.2, False), (1.6, 1.6, False), (None, 0.5, False)],
)
def test_sensor_sees_over_lower_occluders_only(sensor_height, occluder_height, expected):
    sensor, box, cell = cp.Sensor(height=sensor_height), (10, 0, 0, 2, 8), GRID.index(20, 0)
    assert cp.field_of_view(GRID, (0, 0, 0), sensor, [(*box, occluder_height)])[cell] == expected
    report = cp.Report(0, 0.0, (0, 0, 0), sensors=[sensor])
    assert cp.evidence(GRID, report, [(*box, occluder_height)])[1][cell] == expected
    options = {"sensors": [sensor], "objects": [box], "object_heights": [occluder_height]}
    assert cp.evidence(GRID, cp.Report(0, 0.0, (0, 0, 0), **options))[1][cell] == expected


def test_heights_have_no_effect_unless_both_sensor_and_boxes_have_them():
    pose, _, boxes = create_case(0)
    expected = cp.field_of_view(GRID, pose, cp.Sensor(), boxes[:, :5])
    for sensor, occluders in ((cp.Sensor(), boxes), (cp.Sensor(height=6), boxes[:, :5])):
        np.testing.assert_array_equal(cp.field_of_view(GRID, pose, sensor, occluders), expected)


def test_invalid_heights_are_rejected():
    with pytest.raises(ValueError, match="height must be above 0"):
        cp.Sensor(height=0)
    for height in (-1, np.nan):
        with pytest.raises(ValueError, match="boxes must have heights of at least 0"):
            cp.field_of_view(GRID, (0, 0, 0), cp.Sensor(), [(5, 0, 0, 1, 1, height)])


@pytest.mark.parametrize(("occluder_height", "flag_kinds"), [(1.5, []), (7.0, ["outside_fov"])])
def test_object_seen_over_a_lower_one_is_not_flagged(occluder_height, flag_kinds):
    report = cp.Report(
        "roadside",
        0.0,
        (0, 0, 0),
        sensors=[cp.Sensor(height=8.0)],
        objects=[(8, 0, 0, 4.5, 2.5), (18, 0, 0, 4.5, 1.8)],
        object_heights=[occluder_height, 1.5],
    )
    assert [flag.kind for flag in cp.fuse(GRID, [report]).flags] == flag_kinds
