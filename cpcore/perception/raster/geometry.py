"""Line of sight as half-planes, in scalar code that the CPU and the GPU share.

A box, the shadow behind it and a sensor's blind wedge are each convex: the points that satisfy at
most four inequalities a·x + b·y + c ≥ 0. So each intersects a grid row, or any other line, in one
span. The sensor is at the origin.
"""

import math
from typing import NamedTuple

from cpcore.datatypes.layouts import Box
from cpcore.utils.jit import shared

# A point on a boundary belongs to the box, to the shadow and to the sensor's sector. This margin,
# far above rounding error and far below any measurement, ensures that on every machine.
GEOMETRY_EPSILON = 1e-9


class HalfPlane(NamedTuple):
    """The points with a·x + b·y + c ≥ 0, where (a, b) has unit length."""

    a: float
    b: float
    c: float


Region = tuple[HalfPlane, HalfPlane, HalfPlane, HalfPlane]


class BlindWedges(NamedTuple):
    """The directions that a sensor does not cover, as `region_count` convex regions."""

    region_count: int
    first: Region
    second: Region


@shared
def transform_point(
    x: float, y: float, yaw: float, forward: float, left: float
) -> tuple[float, float]:
    """Transform (`forward`, `left`) from the body frame at (`x`, `y`, `yaw`) to its parent."""
    cos, sin = math.cos(yaw), math.sin(yaw)
    return x + forward * cos - left * sin, y + forward * sin + left * cos


@shared
def compute_box_region(box: Box) -> Region:
    """Return the interior of `box`, bounded by its front, back, left and right faces."""
    cos, sin = math.cos(box.yaw), math.sin(box.yaw)
    along, across = cos * box.x + sin * box.y, cos * box.y - sin * box.x
    return (
        HalfPlane(-cos, -sin, box.length / 2 + along + GEOMETRY_EPSILON),
        HalfPlane(cos, sin, box.length / 2 - along + GEOMETRY_EPSILON),
        HalfPlane(sin, -cos, box.width / 2 + across + GEOMETRY_EPSILON),
        HalfPlane(-sin, cos, box.width / 2 - across + GEOMETRY_EPSILON),
    )


@shared
def compute_shadow_region(box: Box) -> tuple[bool, Region]:
    """Return whether `box` casts a shadow, and the region of the box and all that it occludes.

    A box that contains the origin casts none. The first two half-planes are the rays past the
    box's right and left corners, and the other two are its near faces.
    """
    x, y, _, length, width = box
    front, back, left, right = compute_box_region(box)
    cos, sin = back.a, back.b
    # A face is near if the origin lies outside it, that is, if its c is negative.
    end = 1.0 if front.c < 0 else -1.0 if back.c < 0 else 0.0
    side = 1.0 if left.c < 0 else -1.0 if right.c < 0 else 0.0
    if end == 0 and side == 0:
        return False, (front, back, left, right)
    end_face = front if end > 0 else back
    side_face = left if side > 0 else right
    # Seen from the origin, the two corners that end the near faces lie right and left.
    right_u, right_v = (-side if side else end), (end if end else side)
    left_u, left_v = (side if side else end), (-end if end else side)
    right_x = x + (right_u * length * cos - right_v * width * sin) / 2
    right_y = y + (right_u * length * sin + right_v * width * cos) / 2
    left_x = x + (left_u * length * cos - left_v * width * sin) / 2
    left_y = y + (left_u * length * sin + left_v * width * cos) / 2
    right_scale = 1 / math.sqrt(right_x * right_x + right_y * right_y)
    left_scale = 1 / math.sqrt(left_x * left_x + left_y * left_y)
    return True, (
        HalfPlane(-right_y * right_scale, right_x * right_scale, GEOMETRY_EPSILON),
        HalfPlane(left_y * left_scale, -left_x * left_scale, GEOMETRY_EPSILON),
        end_face if end else side_face,
        side_face if side else end_face,
    )


@shared
def compute_shadow_scales(
    sensor_height: float, occluder_height: float, target_height: float
) -> tuple[float, float]:
    """Return the range of k for which the occluder's footprint, scaled by k, is in its shadow.

    The ray to a point at `target_height` passes over the footprint at 1/k of its length, where it
    is at `sensor_height + (target_height - sensor_height) / k`. It is blocked if that is at most
    `occluder_height`. The range may be empty. With a `sensor_height` of 0, heights are ignored.
    """
    if sensor_height == 0 or occluder_height >= max(sensor_height, target_height):
        return 1.0, math.inf
    if occluder_height < sensor_height:
        return 1.0, (sensor_height - target_height) / (sensor_height - occluder_height)
    if occluder_height == sensor_height:
        return 1.0, 0.0
    return (target_height - sensor_height) / (occluder_height - sensor_height), math.inf


@shared
def compute_face_shadow(box: Box, face: int, scale: float) -> tuple[bool, Region]:
    """Return whether `face` (0 to 3) of `box` is near, and the area between it and its image.

    The image is the face scaled by `scale` about the origin. These areas and the scaled box
    together are the ground shadow of a box that is lower than the sensor.
    """
    yaw = box.yaw + face * (math.pi / 2)
    depth, breadth = (box.width, box.length) if face % 2 else (box.length, box.width)
    x, y = transform_point(box.x, box.y, yaw, depth / 2, 0.0)
    is_near = x * math.cos(yaw) + y * math.sin(yaw) < -GEOMETRY_EPSILON
    right, left, near, _ = compute_shadow_region(Box(x, y, yaw, 0.0, breadth))[1]
    far = HalfPlane(-near.a, -near.b, scale * (GEOMETRY_EPSILON - near.c) + GEOMETRY_EPSILON)
    return is_near, (right, left, near, far)


@shared
def compute_blind_wedges(yaw: float, fov: float) -> BlindWedges:
    left = HalfPlane(-math.sin(yaw + fov / 2), math.cos(yaw + fov / 2), -GEOMETRY_EPSILON)
    right = HalfPlane(math.sin(yaw - fov / 2), -math.cos(yaw - fov / 2), -GEOMETRY_EPSILON)
    if fov < math.pi:
        return BlindWedges(2, (left, left, left, left), (right, right, right, right))
    behind = (left, right, left, right)
    return BlindWedges(1 if fov < math.tau else 0, behind, behind)


@shared
def compute_half_plane_depth(plane: HalfPlane, box: Box) -> float:
    """Return a lower bound on the distance by which all of `box` lies inside `plane`."""
    return plane.a * box.x + plane.b * box.y + plane.c - (box.length + box.width) / 2


@shared
def is_outside_sector(box: Box, radius: float, wedges: BlindWedges) -> bool:
    """Return whether `box` certainly lies beyond `radius` or within a blind wedge."""
    max_distance = radius + (box.length + box.width) / 2
    if box.x * box.x + box.y * box.y > max_distance * max_distance:
        return True
    is_left_blind = compute_half_plane_depth(wedges.first[0], box) > 0
    is_right_blind = compute_half_plane_depth(wedges.second[1], box) > 0
    if wedges.region_count == 2:
        return is_left_blind or is_right_blind
    return wedges.region_count == 1 and is_left_blind and is_right_blind


@shared
def compute_wedge_extent(right: HalfPlane, left: HalfPlane, dx: float, dy: float) -> float:
    """Return the largest projection on (`dx`, `dy`) of a unit vector between two rays."""
    if right.a * dx + right.b * dy >= 0 and left.a * dx + left.b * dy >= 0:
        return 1.0
    return max(right.b * dx - right.a * dy, left.a * dy - left.b * dx)
