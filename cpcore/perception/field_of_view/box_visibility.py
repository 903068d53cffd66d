"""The exact fraction of each box's outline that a sensor sees, on the CPU or the GPU.

The outline is taken at half the box's height, or on the ground if the height is unknown.
"""

import math
from collections.abc import Sequence

import numpy as np

from cpcore.datatypes.layouts import Box, SensorSpec, read_box, read_height
from cpcore.datatypes.sensor import Sensor
from cpcore.perception.raster.geometry import (
    Region,
    compute_blind_wedges,
    compute_box_region,
    compute_shadow_region,
    compute_shadow_scales,
    is_outside_sector,
    transform_point,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

MIN_FRACTION = 1e-6  # A smaller fraction results from GEOMETRY_EPSILON alone.

# The workspace has three rows more than there are occluders. Its columns hold three lists.
WORKSPACE_WIDTH = 31
# 1. Shadows and blind wedges: the (a, b, c) of four half-planes and of the occluder's four faces.
SHADOW_PLANES, FACE_PLANES, OCCLUDER_HEIGHT, OCCLUDER_INDEX = 0, 12, 24, 25
# 2. The shadows that may reach the current target, each with its `compute_shadow_scales`.
CANDIDATE_ROW, MIN_SCALE, MAX_SCALE = 26, 27, 28
# 3. The occluded intervals of the current edge, sorted by their start.
GAP_START, GAP_STOP = 29, 30


def compute_visible_fractions(
    pose: FloatArray,
    sensors: Sequence[Sensor],
    boxes: FloatArray,
    obstacles: FloatArray,
    own: int = -1,
    heights: FloatArray | None = None,
) -> FloatArray:
    """Return the (n,) fraction of each box's outline that the best of `sensors` sees.

    The other boxes and the obstacles occlude it. Row `own` is the observer, which occludes nothing.
    The (n,) `heights`, or a sixth column of `boxes`, apply to sensors that have a mount height.
    """
    fractions = np.zeros(len(boxes))
    if heights is not None and any(sensor.height for sensor in sensors):
        boxes = np.column_stack([boxes, heights])
    x, y, yaw = pose[:3].tolist()
    for sensor in sensors:
        _update_for_sensor(fractions, (x, y, yaw), sensor.packed, boxes, obstacles, own)
    return fractions


@kernel
def _update_for_sensor(
    fractions: FloatArray,
    pose: tuple[float, float, float],
    sensor: tuple[float, ...],
    boxes: FloatArray,
    obstacles: FloatArray,
    own: int,
) -> None:
    workspace = np.empty((len(boxes) + len(obstacles) + 3, WORKSPACE_WIDTH))
    spec = SensorSpec(*sensor)
    update_visible_fractions(fractions, pose, spec, boxes, boxes, obstacles, own, workspace)


@shared
def update_visible_fractions(
    fractions: FloatArray,
    pose: tuple[float, float, float],
    sensor: SensorSpec,
    targets: FloatArray,
    occluders: FloatArray,
    obstacles: FloatArray,
    own: int,
    workspace: FloatArray,
) -> None:
    """Raise `fractions[i]` to the fraction of `targets[i]` that `sensor` sees from `pose`.

    `occluders[i]` does not occlude `targets[i]`. Row `own` of both is ignored.
    """
    x, y, yaw = pose
    mount_x, mount_y = transform_point(0.0, 0.0, yaw, sensor.forward, sensor.left)
    wedges = compute_blind_wedges(yaw + sensor.yaw, sensor.fov)
    shadow_count = wedges.region_count
    for row in range(shadow_count):
        _write_planes(workspace, row, SHADOW_PLANES, wedges.second if row else wedges.first)
        workspace[row, OCCLUDER_HEIGHT], workspace[row, OCCLUDER_INDEX] = math.inf, -1
    for i in range(-len(obstacles), len(occluders)):
        box = read_box(occluders, i) if i >= 0 else read_box(obstacles, ~i)
        box = Box(box.x - x - mount_x, box.y - y - mount_y, box.yaw, box.length, box.width)
        if 0 <= i == own or is_outside_sector(box, sensor.range, wedges):
            continue
        casts_shadow, region = compute_shadow_region(box)
        _write_planes(workspace, shadow_count, SHADOW_PLANES, region)
        if sensor.height:
            _write_planes(workspace, shadow_count, FACE_PLANES, compute_box_region(box))
        height = read_height(occluders, i) if i >= 0 else read_height(obstacles, ~i)
        workspace[shadow_count, OCCLUDER_HEIGHT] = height
        workspace[shadow_count, OCCLUDER_INDEX] = i
        shadow_count += casts_shadow

    for i in range(len(targets)):
        box = read_box(targets, i)
        length, width = max(box.length, MIN_FRACTION), max(box.width, MIN_FRACTION)
        box = Box(box.x - x - mount_x, box.y - y - mount_y, box.yaw, length, width)
        if i == own or is_outside_sector(box, sensor.range, wedges):
            continue
        height = read_height(targets, i)
        outline_height = height / 2 if height < math.inf else 0.0
        count = _select_candidates(workspace, shadow_count, sensor, box, i, outline_height)
        cos, sin = math.cos(box.yaw), math.sin(box.yaw)
        corner_x = box.x - (length * cos - width * sin) / 2
        corner_y = box.y - (length * sin + width * cos) / 2
        visible_length = 0.0
        for edge in range(4):
            edge_length = width if edge % 2 else length
            visible_length += _compute_visible_length(
                workspace, count, sensor, corner_x, corner_y, cos, sin, edge_length
            )
            corner_x, corner_y = corner_x + edge_length * cos, corner_y + edge_length * sin
            cos, sin = -sin, cos
        fraction = visible_length / (2 * (length + width))
        if fraction > MIN_FRACTION:
            fractions[i] = max(fractions[i], min(fraction, 1.0))


@shared
def _write_planes(workspace: FloatArray, row: int, column: int, region: Region) -> None:
    for plane in range(4):
        for k in range(3):
            workspace[row, column + 3 * plane + k] = region[plane][k]


@shared
def _select_candidates(
    workspace: FloatArray,
    shadow_count: int,
    sensor: SensorSpec,
    target: Box,
    target_index: int,
    outline_height: float,
) -> int:
    """List the shadows that may reach `target`, and return their number."""
    count = 0
    for row in range(shadow_count):
        depth = math.inf
        for column in range(SHADOW_PLANES, FACE_PLANES, 3):
            value = workspace[row, column] * target.x + workspace[row, column + 1] * target.y
            depth = min(depth, value + workspace[row, column + 2])
        is_own_shadow = workspace[row, OCCLUDER_INDEX] == target_index
        if not is_own_shadow and depth >= -(target.length + target.width) / 2:
            height = workspace[row, OCCLUDER_HEIGHT]
            min_scale, max_scale = compute_shadow_scales(sensor.height, height, outline_height)
            workspace[count, CANDIDATE_ROW] = row
            workspace[count, MIN_SCALE], workspace[count, MAX_SCALE] = min_scale, max_scale
            count += min_scale <= max_scale
    return count


@shared
def _compute_visible_length(
    workspace: FloatArray,
    candidate_count: int,
    sensor: SensorSpec,
    x: float,
    y: float,
    dx: float,
    dy: float,
    length: float,
) -> float:
    """Return the visible length of the edge from (`x`, `y`) along the unit vector (`dx`, `dy`)."""
    nearest, distance_squared = -(x * dx + y * dy), (x * dy - y * dx) * (x * dy - y * dx)
    half_chord = math.sqrt(max(sensor.range * sensor.range - distance_squared, 0.0))
    start, stop = max(nearest - half_chord, 0.0), min(nearest + half_chord, length)
    half_chord = math.sqrt(max(sensor.min_range * sensor.min_range - distance_squared, 0.0))
    workspace[0, GAP_START], workspace[0, GAP_STOP] = nearest - half_chord, nearest + half_chord
    gap_count = 1
    for candidate in range(candidate_count):
        row, max_scale = int(workspace[candidate, CANDIDATE_ROW]), workspace[candidate, MAX_SCALE]
        low, high = start, stop
        # The near faces scaled by MIN_SCALE start the shadow. The far faces by MAX_SCALE end it.
        for column in range(0, FACE_PLANES if max_scale == math.inf else OCCLUDER_HEIGHT, 3):
            a, b, c = workspace[row, column], workspace[row, column + 1], workspace[row, column + 2]
            c *= max_scale if column >= FACE_PLANES and c > 0 else workspace[candidate, MIN_SCALE]
            value, rate = a * x + b * y + c, a * dx + b * dy
            if rate > 0:
                low = max(low, -value / rate)
            elif rate < 0:
                high = min(high, -value / rate)
            elif value < 0:
                high = low
        if low < high:
            gap = gap_count
            while gap and workspace[gap - 1, GAP_START] > low:
                workspace[gap, GAP_START] = workspace[gap - 1, GAP_START]
                workspace[gap, GAP_STOP] = workspace[gap - 1, GAP_STOP]
                gap -= 1
            workspace[gap, GAP_START], workspace[gap, GAP_STOP] = low, high
            gap_count += 1
    visible_length = 0.0
    for gap in range(gap_count):
        visible_length += max(min(workspace[gap, GAP_START], stop) - start, 0.0)
        start = max(start, workspace[gap, GAP_STOP])
    return visible_length + max(stop - start, 0.0)
