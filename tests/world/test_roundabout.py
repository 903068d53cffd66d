import numpy as np
import pytest
import shapely
from traffic import assert_scene_equals, compute_slip_angles, get_rows

from cpcore.world.scene import get_lane_centerlines, obstacles_of, roundabout, scene_hash


@pytest.fixture(scope="module")
def table():
    return get_rows(roundabout())


def make_polygons(boxes):
    x, y, yaw, length, width = np.asarray(boxes).T[:, :, None]
    corners = (length * [1, -1, -1, 1] + 1j * width * [1, 1, -1, -1]) / 2
    corners = x + 1j * y + corners * np.exp(1j * yaw)
    return shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))


def test_default_scene_hash_is_stable():
    assert scene_hash(roundabout()) == "29b0c27b7e8c8559"


def test_default_scene_is_returned_as_a_copy():
    roundabout().x.values[:] = 0
    assert roundabout().x.any()


def test_ring_traffic_is_dense_moving_and_anticlockwise(table):
    assert set(table.kind) == {"car", "truck", "bus", "pedestrian"}
    near = table.query("kind != 'pedestrian' and x**2 + y**2 < 40**2")
    assert (near.groupby("time").size() >= 10).mean() > 0.99
    assert np.hypot(near.vx, near.vy).groupby(near.time // 10).mean().min() > 1.5
    ring = near.query("x**2 + y**2 < 24**2")
    assert (ring.x * np.sin(ring.yaw) - ring.y * np.cos(ring.yaw)).min() > 0


def test_vehicles_move_smoothly_along_their_heading(table):
    assert compute_slip_angles(roundabout()).max() < 0.01
    steps = table.query("kind != 'pedestrian'").groupby("actor")[["time", "yaw", "vx", "vy"]].diff()
    steps = steps.dropna()
    np.testing.assert_allclose(steps.time, 0.1)
    assert np.abs(np.angle(np.exp(1j * steps.yaw))).max() / 0.1 < 0.7  # rad/s
    assert np.hypot(steps.vx, steps.vy).max() / 0.1 < 6  # m/s²


def test_boxes_do_not_intersect(table):
    boxes = table[["x", "y", "yaw", "length", "width"]].to_numpy(copy=True)
    obstacles = shapely.union_all(make_polygons(obstacles_of(roundabout())))
    shapely.prepare(obstacles)
    assert not obstacles.intersects(make_polygons(boxes)).any()
    lanes = get_lane_centerlines(roundabout())
    assert obstacles.distance(shapely.multipoints(lanes[~np.isnan(lanes[:, 0])])) > 1.75 + 2
    boxes[:, 0] += 2000 * table.time  # Each frame gets 200 m of its own.
    bodies = make_polygons(boxes)
    first, second = shapely.STRtree(bodies).query(bodies, predicate="intersects")
    assert np.array_equal(first, second) and len(first) == len(table)


def test_generator_reproduces_the_stored_scene(table):
    pytest.importorskip("sumo", reason="needs the [sumo] extra")
    from cpcore.world.roundabout import generate_scene

    # Another platform's trigonometry may round differently, and velocities are kept to 1/32 m/s.
    assert_scene_equals(generate_scene(), table, atol=1 / 32)
