"""The standard's six shapes to and from sectors in the sender's body frame.

The ASN.1 leaves the axes of shapes to the standard's prose. This file holds the interpretation: a
list of radial shapes ("mounted") uses a vehicle's body axes, and all others use east and north.
"""

import cmath
import math

from cpcore.cpm import units
from cpcore.cpm.polygon_fill import Sector, inscribe_sectors
from cpcore.cpm.station import StationFrame
from cpcore.cpm.units import DECIDEGREE, FULL_ANGLE, UNAVAILABLE_ANGLE
from cpcore.cpm.wire import Fields

Shape = tuple[str, Fields]

# Valid coordinates in cm. The adjacent values mean "out of range".
MOUNT_RANGE, OFFSET_RANGE = range(-3093, 1001), range(-32767, 32767)
MAX_VERTEX_COUNT = 64  # The standard allows 16, with an extension marker.
UNIT_CIRCLE = [cmath.rect(1, math.tau * n / 24) for n in range(24)]
UNIT_SQUARE = [1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]


def encode_sector(
    frame: StationFrame,
    center: complex,
    height: float | None,
    axis: float,
    opening: float,
    radius: int,
) -> Shape:
    """Return a sector's shape. `center` and `axis` are relative to the pose; `radius` is in dm."""
    width = units.quantize_value(opening / DECIDEGREE, 1, FULL_ANGLE)
    start = units.encode_angle(axis - width * DECIDEGREE / 2)
    if width < FULL_ANGLE and not frame.is_roadside:
        mount = _encode_point(center - frame.bumper_offset, height)
        if all(coordinate in MOUNT_RANGE for coordinate in mount.values()):
            sector = {"radius": radius, "start": start, "end": (start + width) % FULL_ANGLE}
            return "mounted", mount | {"trailer": 0, "sectors": [sector]}
    point = _encode_point((center - frame.bumper_offset) * frame.forward, height)
    if not all(coordinate in OFFSET_RANGE for coordinate in point.values()):
        raise ValueError(
            "a sensor's mount must be within 327 m, "
            f"got {center.real, center.imag} and height {height}"
        )
    fields = {"radius": radius} | ({"center": point} if any(point.values()) else {})
    if width == FULL_ANGLE:
        return "circle", fields
    start += frame.yaw or 0
    return "sector", fields | {"start": start % FULL_ANGLE, "end": (start + width) % FULL_ANGLE}


def decode_shape(frame: StationFrame, shape: Shape) -> list[Sector]:
    """Return sectors inside `shape`, relative to the pose; none if it cannot be located."""
    kind, fields = shape
    center = _decode_center(frame, shape)
    if center is None:
        return []
    yaw = (frame.yaw or 0) * DECIDEGREE
    if kind == "mounted":
        return [each for part in fields["sectors"] for each in _decode_sector(center, part, 0.0)]
    if kind == "sector":
        return _decode_sector(center, fields, yaw)
    if kind == "circle":
        return [Sector(center, 0.0, fields["radius"] / 10, 0.0, math.tau)]
    # These shapes do not locate the sensor, so shadows are cast from the reference position.
    outline = _decode_outline(shape)
    sectors = inscribe_sectors(outline) if outline else []
    return [each._replace(center=frame.bumper_offset, axis=each.axis - yaw) for each in sectors]


def decode_mount_height(shape: Shape) -> float | None:
    """Return the height (m) above the reference position of the origin of a radial shape."""
    kind, fields = shape
    if kind == "mounted":
        z, valid = fields.get("z", 0), MOUNT_RANGE
    elif kind in ("sector", "circle"):
        z, valid = fields.get("center", {}).get("z", 0), OFFSET_RANGE
    else:
        return None
    return z / 100 if z > 0 and z in valid else None


def compute_max_distance(frame: StationFrame, shape: Shape, point: complex) -> float:
    """Return an upper bound on the distance of `shape` from `point`, relative to the pose."""
    kind, fields = shape
    center = _decode_center(frame, shape)
    if center is None:
        return math.inf
    if kind in ("polygon", "rectangle"):
        vertices = [each / frame.forward + frame.bumper_offset for each in _decode_outline(shape)]
        return max((abs(vertex - point) for vertex in vertices), default=math.inf)
    parts = fields.get("sectors", [fields])
    radius = max((p.get(key, 0) for p in parts for key in ("radius", "along", "across")), default=0)
    return abs(center - point) + radius / 10


def _decode_center(frame: StationFrame, shape: Shape) -> complex | None:
    kind, fields = shape
    if kind is None:  # A shape from a later version of the standard.
        return None
    if kind == "mounted":
        mount = _decode_point(fields, MOUNT_RANGE)
        if mount is None or frame.yaw is None or fields["trailer"]:
            return None
        return mount + frame.bumper_offset
    point = _decode_point(fields.get("center"), OFFSET_RANGE)
    return None if point is None else point / frame.forward + frame.bumper_offset


def _decode_sector(center: complex, fields: Fields, yaw: float) -> list[Sector]:
    start, end = fields["start"], fields["end"]
    width = FULL_ANGLE if end - start == FULL_ANGLE else (end - start) % FULL_ANGLE
    if UNAVAILABLE_ANGLE in (start, end) or not width:  # Equal angles may mean 0° or 360°.
        return []
    axis = (start + width / 2) * DECIDEGREE - yaw
    return [Sector(center, 0.0, fields["radius"] / 10, axis, width * DECIDEGREE)]


def _decode_outline(shape: Shape) -> list[complex]:
    """Return a polygon on or inside `shape`, in east and north from the reference position."""
    kind, fields = shape
    center = _decode_point(fields.get("center"), OFFSET_RANGE) or 0j
    if kind == "polygon":
        points = [_decode_point(vertex, OFFSET_RANGE) for vertex in fields["vertices"]]
        outline = [center + point for point in points if point is not None]
        return outline if 3 <= len(outline) == len(points) <= MAX_VERTEX_COUNT else []
    if fields.get("angle") == UNAVAILABLE_ANGLE:
        return []
    rotation = cmath.rect(0.1, fields.get("angle", 0) * DECIDEGREE)  # Also converts dm to m.
    return [
        center + rotation * complex(fields["along"] * point.real, fields["across"] * point.imag)
        for point in (UNIT_SQUARE if kind == "rectangle" else UNIT_CIRCLE)
    ]


def _encode_point(point: complex, height: float | None) -> Fields:
    fields = {"x": round(100 * point.real), "y": round(100 * point.imag)}
    return fields if height is None else fields | {"z": round(100 * height)}


def _decode_point(fields: Fields | None, valid: range) -> complex | None:
    if fields is None:
        return 0j
    x, y = fields["x"], fields["y"]
    return complex(x, y) / 100 if x in valid and y in valid else None
