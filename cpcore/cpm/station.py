"""The sender's reference position and heading, with their confidences.

Points and directions are complex numbers, x + iy, so that multiplication rotates them.
"""

import cmath
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cpcore.cpm import units
from cpcore.cpm.units import DECIDEGREE, ELLIPSE_95, FULL_ANGLE, INTERVAL_95, UNAVAILABLE_ANGLE
from cpcore.cpm.wire import Fields, MessageError
from cpcore.datatypes.report import Report
from cpcore.utils import validation
from cpcore.utils.extras import import_optional
from cpcore.utils.validation import FloatArray

Origin = tuple[float, ...]  # latitude, longitude, and optionally the world's x and y there

NORTH = FULL_ANGLE // 4
UNAVAILABLE_ALTITUDE = {"altitude": 800001, "altitudeConfidence": 15}
DEFAULT_YAW_SIGMA = math.radians(15)  # the heading's confidence is unavailable or out of range
UNIFORM_YAW_SIGMA = math.pi / math.sqrt(3)  # the heading itself is unavailable


class StationFrame(NamedTuple):
    """The axes of one message. Encoder and decoder derive them from the same rounded fields."""

    reference: complex  # in the world: a vehicle's front bumper, or a roadside unit itself
    east: complex  # unit vector of true east at `reference`, in the world
    yaw: int | None  # decidegrees anticlockwise from east; None if a vehicle's is unavailable
    bumper_offset: float = 0.0  # m from the centre to the reference position
    is_roadside: bool = False

    @property
    def forward(self) -> complex:
        """The body's x axis in east and north coordinates; east for a roadside unit."""
        return cmath.rect(1, (self.yaw or 0) * DECIDEGREE)

    @property
    def pose(self) -> tuple[float, float, float]:
        forward = self.east * self.forward
        center = self.reference - self.bumper_offset * forward
        return center.real, center.imag, cmath.phase(forward)


def check_origin(origin: Any) -> Origin:
    """Return `origin` as (latitude, longitude, x, y)."""
    if type(origin) is not tuple or not all(type(value) is float for value in origin):
        origin = tuple(validation.check_array("origin", origin, (-1,)).tolist())
    if len(origin) not in (2, 4) or not math.isfinite(sum(origin)):
        raise ValueError(f"origin must be 2 or 4 finite numbers, got {origin}")
    latitude, longitude, *point = origin
    if abs(latitude) > 90 or abs(longitude) > 180:
        raise ValueError(f"origin must be (latitude, longitude) in degrees, got {origin}")
    return latitude, longitude, *(point or (0.0, 0.0))


@lru_cache(maxsize=16)
def _create_projection(origin: Origin) -> Any:
    pyproj = import_optional("pyproj", "cpm")
    return pyproj.Transformer.from_pipeline(
        "+proj=tmerc +ellps=WGS84 +lat_0={} +lon_0={} +x_0={} +y_0={}".format(*origin)
    )


def _project_to_world(origin: Origin, latitude: float, longitude: float) -> tuple[complex, complex]:
    """Return a position in the world, and the unit vector of true east there."""
    point = complex(*_create_projection(origin).transform(longitude, latitude))
    if not cmath.isfinite(point):
        raise MessageError(f"the sender, at {latitude}, {longitude}, is too far from the origin")
    # The sphere's meridian convergence is within 1e-5 rad of the ellipsoid's up to 500 km away.
    offset = math.radians(longitude - origin[1])
    east = complex(math.cos(offset), math.sin(offset) * math.sin(math.radians(latitude)))
    return point, east / abs(east)


def _project_to_geographic(origin: Origin, point: complex) -> tuple[float, float]:
    if not abs(point.real - origin[2]) < 5e6 or not abs(point.imag - origin[3]) < 1.5e7:
        raise ValueError(f"pose is too far from the origin: {point.real, point.imag}")
    transform = _create_projection(origin).transform
    longitude, latitude = transform(point.real, point.imag, direction="INVERSE")
    return latitude, longitude


def encode_station(
    report: Report, origin: Origin, length: float
) -> tuple[StationFrame, Fields, Fields]:
    """Return the sender's frame, its management fields, and its originating station container."""
    x, y, yaw = report.pose.tolist()
    bumper = complex(x, y) + cmath.rect(length / 2, yaw)
    latitude, longitude = _project_to_geographic(origin, bumper)
    position = {"latitude": round(latitude * 1e7), "longitude": round(longitude * 1e7)}
    if position["longitude"] == -1_800_000_000:  # The standard forbids this value.
        position["longitude"] *= -1
    reference, east = _project_to_world(origin, *units.decode_position(**position))

    # The eigenvalues are mean ± |anisotropy|; the major axis lies at half its phase.
    (xx, xy, _), (_, yy, _), (_, _, yaw_variance) = report.covariance.tolist()
    mean, anisotropy = (xx + yy) / 2, complex((xx - yy) / 2, xy) / east**2
    ellipse = {
        "major": units.encode_confidence(mean + abs(anisotropy), 100 * ELLIPSE_95, 4094),
        "minor": units.encode_confidence(mean - abs(anisotropy), 100 * ELLIPSE_95, 4094),
        "bearing": (NORTH - units.encode_angle(cmath.phase(anisotropy) / 2)) % FULL_ANGLE,
    }
    management = position | ellipse | UNAVAILABLE_ALTITUDE
    if report.size is None:
        return StationFrame(reference, east, 0, is_roadside=True), management, {"Roadside": {}}
    angle = units.encode_angle(yaw - cmath.phase(east))
    confidence = units.encode_confidence(yaw_variance, INTERVAL_95 / DECIDEGREE, 126)
    vehicle = {"heading": (NORTH - angle) % FULL_ANGLE, "confidence": confidence}
    return StationFrame(reference, east, angle, length / 2), management, {"Vehicle": vehicle}


def decode_station(
    management: Fields, containers: Fields, origin: Origin
) -> tuple[StationFrame, FloatArray]:
    """Return the sender's frame, without its `bumper_offset`, and the covariance of its pose."""
    position = units.decode_position(management["latitude"], management["longitude"])
    reference, east = _project_to_world(origin, *position)
    major = units.decode_confidence(management["major"], 100 * ELLIPSE_95, 4094) ** 2
    minor = units.decode_confidence(management["minor"], 100 * ELLIPSE_95, 4094) ** 2
    if management["bearing"] == UNAVAILABLE_ANGLE:
        major = minor = max(major, minor)
    axis = cmath.rect(1, (NORTH - management["bearing"]) * DECIDEGREE) * east
    mean, anisotropy = (major + minor) / 2, (major - minor) / 2 * axis**2

    is_roadside, vehicle = "Roadside" in containers, containers.get("Vehicle")
    if vehicle is None:  # The axes are east and north, so there is no heading error.
        yaw, sigma = 0 if is_roadside else None, DECIDEGREE / INTERVAL_95
    elif vehicle["heading"] == UNAVAILABLE_ANGLE:
        yaw, sigma = None, UNIFORM_YAW_SIGMA
    else:
        yaw, confidence = (NORTH - vehicle["heading"]) % FULL_ANGLE, vehicle["confidence"]
        sigma = confidence * DECIDEGREE / INTERVAL_95 if confidence < 126 else DEFAULT_YAW_SIGMA
    xx, xy, yy = mean + anisotropy.real, anisotropy.imag, mean - anisotropy.real
    covariance = np.array(((xx, xy, 0.0), (xy, yy, 0.0), (0.0, 0.0, sigma**2)))
    return StationFrame(reference, east, yaw, 0.0, is_roadside), covariance
