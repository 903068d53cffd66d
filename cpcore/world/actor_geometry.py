"""Kinds and sizes of SUMO's and CARLA's actors, shared by the readers and the live adapters."""

from typing import NamedTuple

import numpy as np

from cpcore.utils.validation import FloatArray

CARLA_MIN_ELEVATION = -100.0  # m; ScenarioRunner keeps inactive actors far below the map
CARLA_MIN_SIZE = 0.05  # m
CARLA_MAX_SIZE = np.array([30.0, 5.0, 6.0])  # m: length, width, height


class Body(NamedTuple):
    """The kind and size (m) of a road user."""

    kind: str
    length: float
    width: float
    height: float


SUMO_CLASSES = {  # vClass, deprecated names included: SUMO's default body
    name: Body(*body)
    for names, body in {
        "passenger private taxi hov vip army authority evehicle custom1 custom2 ignoring "
        "public_army public_authority": ("car", 5.0, 1.8, 1.5),
        "delivery emergency public_emergency": ("car", 6.5, 2.16, 2.86),
        "truck transport": ("truck", 7.1, 2.4, 2.4),
        "trailer": ("truck", 16.5, 2.55, 4.0),
        "bus public_transport": ("bus", 12.0, 2.5, 3.4),
        "coach": ("bus", 14.0, 2.6, 4.0),
        "tram lightrail": ("bus", 22.0, 2.4, 3.2),
        "motorcycle": ("motorcycle", 2.2, 0.9, 1.5),
        "moped": ("motorcycle", 2.1, 0.78, 1.7),
        "bicycle": ("bicycle", 1.6, 0.65, 1.7),
        "scooter": ("bicycle", 1.2, 0.5, 1.7),
        "pedestrian": ("pedestrian", 0.215, 0.478, 1.719),
        "wheelchair": ("pedestrian", 1.2, 0.72, 1.2),
        "rail rail_slow": ("unknown", 135.0, 2.84, 3.75),
        "rail_electric rail_fast": ("unknown", 200.0, 2.95, 3.89),
        "rail_urban subway cityrail": ("unknown", 109.5, 3.0, 3.6),
        "ship": ("unknown", 17.0, 4.0, 4.0),
        "container": ("unknown", 6.096, 2.438, 2.591),
        "cable_car": ("unknown", 5.0, 1.8, 1.5),
        "aircraft": ("unknown", 72.7, 79.8, 1.5),
        "drone": ("unknown", 0.5, 0.5, 1.5),
    }.items()
    for name in names.split()
}


def get_person_body(body: Body) -> Body:
    """Return the body of a SUMO person whose type has `body`. A type without vClass is a car."""
    return body if body.kind in ("pedestrian", "bicycle") else SUMO_CLASSES["pedestrian"]


def sanitize_carla_boxes(offset: np.ndarray, extent: FloatArray) -> tuple[np.ndarray, FloatArray]:
    """Return the valid offsets and the (n, 3) full sizes of CARLA's bounding boxes, in metres.

    `offset` is the box's centre in the actor's frame as x + iy, and `extent` the half sizes.
    Implausible sizes become NaN. CARLA before 0.9.15 gives two-wheelers a box of zero width far
    from the actor, so the offset of a degenerate box becomes 0.
    """
    size = 2 * np.abs(extent)
    size[~((size > CARLA_MIN_SIZE) & (size < CARLA_MAX_SIZE))] = np.nan
    return np.where(np.abs(offset) < np.maximum(size[:, 0], size[:, 1]), offset, 0), size


def convert_carla_poses(
    position: np.ndarray, yaw: FloatArray, offset: np.ndarray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the right-handed x, y and yaw (rad) of boxes at `offset` from CARLA's actors.

    `position` and `offset` are left-handed x + iy in metres, and `yaw` is in degrees.
    """
    yaw = np.radians(yaw, dtype=float)
    center = position + offset * np.exp(1j * yaw) if offset.any() else position
    return center.real, -center.imag, -yaw
