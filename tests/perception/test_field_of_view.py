import geometry_oracle
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import cpcore as cp
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions

ANGLES = st.sampled_from([1, 90, 179, 180, 181, 270, 359, 360]) | st.floats(0.5, 360)
CENTERS = st.sampled_from([(0.0, 0.0), (691_234.5, 5_334_567.25)])
UNIT_GRID = cp.Grid(size=21, cells=21)  # Cell centres at whole metres.


def create_random_sensor(rng, degrees):
    mount = rng.uniform(-2, 2, 3) * rng.integers(2)
    return cp.Sensor(rng.uniform(8, 50), np.radians(degrees), mount, rng.choice([0, 3.0]))


@given(st.integers(0, 10**6), ANGLES, CENTERS, st.sampled_from([1, 7, 33, 64, 65, 97]))
def test_field_of_view_equals_shapely_line_of_sight(seed, degrees, center, cells):
    rng = np.random.default_rng(seed)
    grid, sensor = cp.Grid(36.0, cells, center), create_random_sensor(rng, degrees)
    pose = (*(rng.uniform(-25, 25, 2) + center), rng.uniform(-7, 7))  # Often off the grid.
    boxes = geometry_oracle.create_random_boxes(rng, rng.integers(12), 22, center)
    seen = cp.field_of_view(grid, pose, sensor, boxes)
    assert seen.dtype == bool
    np.testing.assert_array_equal(
        seen, geometry_oracle.compute_field_of_view(grid, pose, sensor, boxes)
    )


@given(st.integers(0, 10**6))
def test_rays_that_graze_corners_and_edges_are_blocked(seed):
    rng = np.random.default_rng(seed)
    boxes = np.column_stack(
        [rng.integers(-8, 9, (5, 2)), np.zeros(5), 2 * rng.integers(1, 3, (5, 2))]
    )
    pose, sensor = (*rng.integers(-5, 6, 2), 0), cp.Sensor(10.0)
    expected = geometry_oracle.compute_field_of_view(UNIT_GRID, pose, sensor, boxes)
    np.testing.assert_array_equal(cp.field_of_view(UNIT_GRID, pose, sensor, boxes), expected)
    rotated = boxes[:, [0, 1, 2, 4, 3]] + [0, 0, np.pi / 2, 0, 0]
    np.testing.assert_array_equal(cp.field_of_view(UNIT_GRID, pose, sensor, rotated), expected)


def test_no_ray_passes_between_touching_boxes():
    seen = cp.field_of_view(UNIT_GRID, (0, 0, 0), cp.Sensor(), [(4, 1, 0, 2, 2), (4, -1, 0, 2, 2)])
    assert seen[10, 10:13].all()
    assert not seen[10, 13:].any()


@pytest.mark.parametrize("quarter", range(4))
def test_cells_on_the_edge_of_the_sector_are_visible(quarter):
    x, y = np.meshgrid(UNIT_GRID.x, UNIT_GRID.y)
    ahead = [x, y, -x, -y][quarter]
    seen = cp.field_of_view(UNIT_GRID, (0, 0, quarter * np.pi / 2), cp.Sensor(5, np.pi))
    np.testing.assert_array_equal(seen, (ahead >= 0) & (x**2 + y**2 <= 25))


@pytest.mark.parametrize("distance", [1e3, 1e18, 1e300])
def test_extreme_distances_do_not_overflow(distance):
    assert not cp.field_of_view(UNIT_GRID, (distance, -distance, 0), cp.Sensor()).any()
    assert cp.field_of_view(
        UNIT_GRID, (0, 0, 0), cp.Sensor(distance), [(distance, 0, 1, 4, 2)]
    ).all()


@given(st.integers(0, 10**6), ANGLES)
def test_visible_fractions_match_points_sampled_on_each_outline(seed, degrees):
    rng = np.random.default_rng(seed)
    boxes, pose, sensor = (
        geometry_oracle.create_random_boxes(rng, 7),
        rng.uniform(-3, 3, 3),
        create_random_sensor(rng, degrees),
    )
    fractions = compute_visible_fractions(pose, [sensor], boxes[:5], boxes[5:])
    for i, fraction in enumerate(fractions):
        along = (np.arange(200) + 0.5) / 200
        points = shapely.line_interpolate_point(
            geometry_oracle.create_polygon(boxes[i]).exterior, along, normalized=True
        )
        seen = geometry_oracle.trace_lines_of_sight(
            shapely.get_coordinates(points), pose, sensor, np.delete(boxes, i, 0)
        )
        assert fraction == pytest.approx(seen.mean(), abs=0.02)  # Half a sample per end of a gap.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.Sensor(fov=180), "radians"),
        (lambda: cp.Sensor(range=-1), "range must be above 0"),
        (lambda: cp.Sensor(p_occupied=1.0), "p_occupied"),
        (lambda: cp.Grid(cells=8193), "cells must be .* at most 8192"),
        (lambda: cp.Grid(size=np.nan), "size"),
        (lambda: cp.field_of_view(UNIT_GRID, (0, np.nan, 0), cp.Sensor()), "pose must be finite"),
        (lambda: cp.field_of_view(UNIT_GRID, (0, 0), cp.Sensor()), r"pose must have shape \(3,\)"),
        (lambda: cp.field_of_view(UNIT_GRID, (0, 0, 0), 40), "sensor must be a Sensor"),
        (lambda: cp.field_of_view(UNIT_GRID, (0, 0, 0), cp.Sensor(), [(1, 2)]), "boxes must have"),
        (
            lambda: cp.field_of_view(UNIT_GRID, (0, 0, 0), cp.Sensor(), [(5, 0, 0, -1, 1)]),
            "negative",
        ),
        (lambda: cp.field_of_view(UNIT_GRID, (0, 0, 0), cp.Sensor(), backend="gpu"), "backend"),
    ],
)
def test_invalid_input_is_rejected_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
