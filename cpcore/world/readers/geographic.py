"""Positions in degrees of longitude and latitude."""

from typing import Any

import numpy as np

from cpcore.utils.extras import import_optional
from cpcore.utils.validation import FloatArray

MAX_PROJECTION_RADIUS = 200e3  # m from the origin; the scale error stays below 0.05%


def is_geographic(x: FloatArray, y: FloatArray, speeds: FloatArray) -> bool:
    """Return whether `x` and `y` must be degrees, given the `speeds` between an actor's rows.

    Read as metres, all traffic would fit in one square metre and move by millimetres per second.
    """
    return bool(
        max(np.abs(x).max(), np.abs(y).max()) <= 360
        and 0 < max(np.ptp(x), np.ptp(y)) < 1
        and (not len(speeds) or np.quantile(speeds, 0.9) < 0.005)
    )


def create_local_projection(longitude: float, latitude: float) -> Any:
    """Return a pyproj transverse Mercator projection with the given origin (degrees)."""
    pyproj = import_optional("pyproj", "hybrid")
    return pyproj.Proj(proj="tmerc", lon_0=longitude, lat_0=latitude, ellps="WGS84")


def create_utm_projection(longitude: float, latitude: float) -> Any:
    """Return the pyproj projection of the UTM zone that contains the given point (degrees)."""
    zone = int((longitude + 180) % 360 // 6) + 1
    pyproj = import_optional("pyproj", "hybrid")
    return pyproj.Proj(proj="utm", zone=zone, south=bool(latitude < 0), ellps="WGS84")


def project_coordinates(
    longitude: FloatArray, latitude: FloatArray
) -> tuple[FloatArray, FloatArray, dict[str, float]]:
    """Return metres east and north of the median position, and that origin as scene attributes."""
    if np.abs(latitude).max() > 90 or np.abs(longitude).max() > 360:
        raise ValueError("latitude must be within ±90 degrees and longitude within ±360")
    origin = [float(np.quantile(values, 0.5, method="lower")) for values in (longitude, latitude)]
    x, y = create_local_projection(*origin)(longitude, latitude)
    return x, y, {"origin_longitude": origin[0], "origin_latitude": origin[1]}
