"""Local displacements between positions in degrees or in metres."""

import cmath
import math
from functools import cache
from typing import Any

from cpcore.utils.extras import import_optional

Point = tuple[float, float]  # (latitude, longitude) in degrees, or (x, y) in metres


@cache
def get_ellipsoid() -> Any:
    return import_optional("pyproj", "hybrid").Geod(ellps="WGS84")


def compute_displacement(origin: Point, point: Point, is_geographic: bool) -> complex:
    """Return the metres from `origin` to `point`, as east + i north."""
    if not is_geographic:
        return complex(point[0] - origin[0], point[1] - origin[1])
    azimuth, _, distance = get_ellipsoid().inv(origin[1], origin[0], point[1], point[0])
    return cmath.rect(distance, math.radians(90 - azimuth))


def displace_point(origin: Point, displacement: complex, is_geographic: bool) -> Point:
    """Return the point at `displacement` from `origin`: the inverse of `compute_displacement`."""
    if not is_geographic:
        return origin[0] + displacement.real, origin[1] + displacement.imag
    azimuth = 90 - math.degrees(cmath.phase(displacement))
    longitude, latitude, _ = get_ellipsoid().fwd(origin[1], origin[0], azimuth, abs(displacement))
    return latitude, longitude
