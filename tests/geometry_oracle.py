"""Line of sight computed by shapely: an oracle that shares no code with the kernels."""

import numpy as np
import shapely
import shapely.affinity


def create_polygon(box, dilation=0.0):
    x, y, yaw, length, width = box
    body = shapely.box(
        -length / 2 - dilation, -width / 2 - dilation, length / 2 + dilation, width / 2 + dilation
    )
    return shapely.affinity.translate(shapely.affinity.rotate(body, yaw, (0, 0), True), x, y)


def get_cell_centers(grid):
    return np.stack(np.meshgrid(grid.x, grid.y), axis=-1)


def rasterize_boxes(grid, boxes, dilation=0.0):
    """Return a mask of the cells whose centre lies in one of the boxes."""
    is_inside = np.zeros(grid.shape, bool)
    for box in boxes:
        is_inside |= shapely.intersects_xy(
            create_polygon(box, dilation), *np.meshgrid(grid.x, grid.y)
        )
    return is_inside


def trace_lines_of_sight(points, pose, sensor, boxes):
    """Return which of the (..., 2) points the sensor sees."""
    mount = complex(*pose[:2]) + complex(*sensor.mount[:2]) * np.exp(1j * pose[2])
    origin = np.array([mount.real, mount.imag])
    offset = (points - origin) @ [1, 1j]
    bearing = np.angle(offset * np.exp(-1j * (pose[2] + sensor.mount[2])))
    is_visible = (abs(offset) <= sensor.range) & (abs(offset) >= sensor.min_range)
    is_visible &= abs(bearing) <= sensor.fov / 2
    rays = shapely.linestrings(np.stack(np.broadcast_arrays(origin, points[is_visible]), axis=1))
    is_occluded = np.zeros(len(rays), bool)
    for body in map(create_polygon, boxes):
        if not body.intersects(shapely.Point(origin)):
            shapely.prepare(body)
            is_occluded |= shapely.intersects(body, rays)
    is_visible[is_visible] = ~is_occluded
    return is_visible


def compute_field_of_view(grid, pose, sensor, boxes):
    return trace_lines_of_sight(get_cell_centers(grid), pose, sensor, boxes)


def create_random_boxes(rng, count, extent=15.0, center=(0.0, 0.0)):
    return np.column_stack(
        [
            rng.uniform(-extent, extent, (count, 2)) + center,
            rng.uniform(-np.pi, np.pi, count),
            rng.uniform(1.5, 6, count),
            rng.uniform(1.2, 2.5, count),
        ]
    )
