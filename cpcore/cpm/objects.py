"""Perceived objects to and from the fields of the object container."""

import cmath
import math
import zlib
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from cpcore.cpm.station import StationFrame
from cpcore.cpm.units import (
    DECIDEGREE,
    INTERVAL_95,
    UNAVAILABLE_ANGLE,
    decode_confidence,
    encode_angle,
    encode_confidence,
    quantize_value,
)
from cpcore.cpm.wire import Fields, get_most_confident_class
from cpcore.datatypes.report import DEFAULT_HEIGHTS, DEFAULT_SIZES, Report

MAX_OBJECT_COUNT = 254  # The 255th is the sender itself.
ID_COUNT = 65536
MIN_COORDINATE, MAX_COORDINATE = -131072, 131071  # cm; both mean "out of range"
OUT_OF_RANGE_DIMENSION, UNAVAILABLE_DIMENSION = 255, 256  # dm
UNAVAILABLE_CONFIDENCE = 127  # of an angle or a speed; a Report has neither
POSITION_CONFIDENCE_SCALE = 100 * INTERVAL_95  # cm at 95%, per metre of standard deviation
MAX_QUALITY = 15  # objectPerceptionQuality of a score of 1; 0 also means "not computed"
MIN_MOVING_SPEED = 0.5  # m/s above which the direction of travel replaces a missing yaw
XY_COMPONENTS, XY_YAW_COMPONENTS = (b"\xc0\x00", 13), (b"\xc0\x40", 13)  # of a correlation matrix
UNAVAILABLE_PERCENT = 101

CLASSES = {"car": ("vehicle", 5), "bus": ("vehicle", 6), "truck": ("vehicle", 8)} | {
    kind: ("vulnerable", (kind, 0)) for kind in ("pedestrian", "bicycle", "motorcycle")
}
VEHICLE_KINDS = {3: "motorcycle", 4: "motorcycle", 5: "car", 6: "bus", 11: "bus"}
VEHICLE_KINDS |= dict.fromkeys((7, 8, 9, 10, 14), "truck")


class PerceivedObject(NamedTuple):
    """One decoded object in the world frame. None marks a value that was not sent."""

    id: int
    center: complex
    yaw: float
    length: float
    width: float
    velocity: complex | None
    covariance: tuple[float, float, float, float]
    age: float
    kind: str
    quality: int | None
    elevation: float | None
    height: float | None
    has_default_box: bool  # Its size or yaw is a default, so the true box may extend further.


def assign_object_ids(report: Report) -> list[int]:
    """Return distinct 16-bit ids: the report's own where they fit, or else the row indices."""
    if (count := len(report.objects)) > MAX_OBJECT_COUNT:
        raise ValueError(f"a CPM holds at most {MAX_OBJECT_COUNT} objects, got {count}")
    if report.object_ids is None:
        return list(range(count))
    ids: dict[int, None] = {}
    for label in report.object_ids.tolist():
        value = label if isinstance(label, int) else zlib.crc32(str(label).encode())
        while value % ID_COUNT in ids:
            value += 1
        ids[value % ID_COUNT] = None
    return list(ids)


def encode_dimension(metres: float) -> Fields:
    return {"value": quantize_value(10 * metres, 1, OUT_OF_RANGE_DIMENSION), "confidence": 32}


def encode_objects(
    report: Report, frame: StationFrame, ids: list[int], rows: Sequence[int]
) -> list[Fields]:
    """Return the fields of the objects in `rows`."""
    columns = (
        [None] * len(ids) if column is None else column.tolist()
        for column in (
            report.objects,
            report.object_velocities,
            report.object_covariances,
            report.object_ages,
            report.object_kinds,
            report.object_scores,
            report.object_elevations,
            report.object_heights,
        )
    )
    table = list(zip(ids, *columns, strict=True))
    return [_encode_object(frame, *table[row]) for row in rows]


def encode_body(report: Report, frame: StationFrame, ids: list[int]) -> Fields:
    """Return the sender as an object, since no other field can carry its size and velocity."""
    body_id = ID_COUNT - 1
    while body_id in ids:
        body_id -= 1
    velocity = None if report.velocity is None else report.velocity.tolist()
    return _encode_object(frame, body_id, (*frame.pose, *(report.size or ())), velocity)


def mark_dictionary_version(entries: list[Fields]) -> list[Fields]:
    """Return `entries` with the first correlation matrix extended by the yaw, as unavailable.

    A 2 × 2 matrix can be valid in both dictionary versions with different values. The column count
    of a 3 × 3 matrix is consistent in only one.
    """
    for index, entry in enumerate(entries):
        if "correlations" in entry:
            [[correlation]] = entry["correlations"][0]["columns"]
            columns = [[correlation, UNAVAILABLE_PERCENT], [UNAVAILABLE_PERCENT]]
            matrix = {"components": XY_YAW_COMPONENTS, "columns": columns}
            return [*entries[:index], entry | {"correlations": [matrix]}, *entries[index + 1 :]]
    return entries


def _encode_object(
    frame: StationFrame,
    object_id: int,
    box: Sequence[float],
    velocity: Sequence[float] | None,
    covariance: Sequence[Sequence[float]] | None = None,
    age: float | None = None,
    kind: str | None = None,
    score: float | None = None,
    elevation: float | None = None,
    height: float | None = None,
) -> Fields:
    x, y, yaw, length, width = box
    east = frame.east
    offset = (complex(x, y) - frame.reference) / east * 100
    position: Fields = {
        "x": quantize_value(offset.real, MIN_COORDINATE, MAX_COORDINATE),
        "y": quantize_value(offset.imag, MIN_COORDINATE, MAX_COORDINATE),
        "xConfidence": 4096,
        "yConfidence": 4096,
    }
    entry = {
        "id": object_id,
        "delay": quantize_value(-1000 * age, -2048, 2047) if age else 0,
        "position": position,
        "angles": {
            "yaw": encode_angle(yaw - cmath.phase(east)),
            "confidence": UNAVAILABLE_CONFIDENCE,
        },
        "length": encode_dimension(length),
        "width": encode_dimension(width),
    }
    if velocity is not None:
        rotated = 100 * complex(*velocity) / east
        components = {
            "x": quantize_value(rotated.real, -16383, 16382),
            "y": quantize_value(rotated.imag, -16383, 16382),
            "xConfidence": UNAVAILABLE_CONFIDENCE,
            "yConfidence": UNAVAILABLE_CONFIDENCE,
        }
        entry["velocity"] = "cartesian", components
    if covariance is not None:
        (xx, xy), (_, yy) = covariance
        xx, xy, _, yy = _rotate_covariance(xx, xy, yy, east.conjugate())
        position["xConfidence"] = encode_confidence(xx, POSITION_CONFIDENCE_SCALE, 4095)
        position["yConfidence"] = encode_confidence(yy, POSITION_CONFIDENCE_SCALE, 4095)
        if xx * yy > 0 and (percent := quantize_value(100 * xy / math.sqrt(xx * yy), -100, 100)):
            entry["correlations"] = [{"components": XY_COMPONENTS, "columns": [[percent]]}]
    if kind in CLASSES:
        entry["classes"] = [{"class": CLASSES[kind], "confidence": UNAVAILABLE_PERCENT}]
    if score is not None:
        entry["quality"] = quantize_value(MAX_QUALITY * score, 1, MAX_QUALITY)
    if elevation is not None:
        z = quantize_value(100 * elevation, MIN_COORDINATE, MAX_COORDINATE)
        position["z"] = {"value": z, "confidence": 4096}
    if height is not None:
        entry["height"] = encode_dimension(height)
    return entry


def decode_object(frame: StationFrame, entry: Fields) -> PerceivedObject | None:
    """Return one object, or None if its position is out of range or it has no id."""
    position, east = entry["position"], frame.east
    x, y = position["x"], position["y"]
    in_range = MIN_COORDINATE < x < MAX_COORDINATE and MIN_COORDINATE < y < MAX_COORDINATE
    if not in_range or "id" not in entry:
        return None
    velocity = _decode_velocity(*entry["velocity"]) if "velocity" in entry else None
    kind = _decode_kind(*get_most_confident_class(entry)) if "classes" in entry else "unknown"

    length_code = entry["length"]["value"] if "length" in entry else UNAVAILABLE_DIMENSION
    width_code = entry["width"]["value"] if "width" in entry else UNAVAILABLE_DIMENSION
    height_code = entry["height"]["value"] if "height" in entry else UNAVAILABLE_DIMENSION
    length = DEFAULT_SIZES[kind][0] if length_code == UNAVAILABLE_DIMENSION else length_code / 10
    width = DEFAULT_SIZES[kind][1] if width_code == UNAVAILABLE_DIMENSION else width_code / 10
    has_default_box = length_code >= OUT_OF_RANGE_DIMENSION or width_code >= OUT_OF_RANGE_DIMENSION
    if "angles" in entry and (direction := _decode_direction(entry["angles"]["yaw"])):
        forward = direction
    elif velocity is not None and abs(velocity) > MIN_MOVING_SPEED:
        forward = velocity
    else:
        forward, has_default_box = 1, has_default_box or abs(length - width) > 0.5

    sigma_x = decode_confidence(position["xConfidence"], POSITION_CONFIDENCE_SCALE, 4095)
    sigma_y = decode_confidence(position["yConfidence"], POSITION_CONFIDENCE_SCALE, 4095)
    correlation = _decode_correlation(entry["correlations"]) if "correlations" in entry else 0.0
    z = position["z"]["value"] if "z" in position else MAX_COORDINATE
    return PerceivedObject(
        entry["id"],
        frame.reference + east * complex(x, y) / 100,
        cmath.phase(forward * east),
        length,
        width,
        None if velocity is None else velocity * east,
        _rotate_covariance(sigma_x**2, correlation * sigma_x * sigma_y, sigma_y**2, east),
        -entry["delay"] / 1000,
        kind,
        entry.get("quality"),
        z / 100 if MIN_COORDINATE < z < MAX_COORDINATE else None,
        None if height_code == UNAVAILABLE_DIMENSION else height_code / 10,
        has_default_box,
    )


def is_sender_body(frame: StationFrame, item: PerceivedObject) -> bool:
    """Return whether an object has the sender's heading and front bumper, within rounding."""
    forward = cmath.rect(1, item.yaw)
    return (
        frame.yaw is not None
        and not frame.is_roadside
        and abs(forward - frame.east * frame.forward) < DECIDEGREE / 2
        and abs(item.center + forward * item.length / 2 - frame.reference) < 0.02
    )


def create_report_arrays(items: list[PerceivedObject]) -> Fields:
    """Return the per-object fields of a `Report`.

    A field that no object has is None. Otherwise a missing velocity is zero, a missing height is
    the default of the kind, a missing elevation is half the height, and a missing score is the
    mean of the others.
    """
    count = len(items)
    columns = zip(*items, strict=True) if items else [()] * len(PerceivedObject._fields)
    ids, centers, yaws, lengths, widths, velocities, covariances, ages, kinds, *optional = columns
    qualities, elevations, heights, _ = optional
    points = np.array(centers, dtype=complex)
    arrays = {
        "objects": np.array((points.real, points.imag, yaws, lengths, widths)).T.copy(),
        "object_covariances": np.fromiter(chain(*covariances), float).reshape(-1, 2, 2),
        "object_ages": np.array(ages, dtype=float),
        "object_kinds": np.array(kinds, dtype=str),
        "object_ids": np.array(ids, dtype=np.int64),
    }
    if not items or velocities.count(None) < count:
        vectors = np.array([velocity or 0j for velocity in velocities], dtype=complex)
        arrays["object_velocities"] = vectors.view(float).reshape(-1, 2)
    if any(qualities):
        mean = sum(filter(None, qualities)) / (count - qualities.count(None))
        filled_qualities = [mean if quality is None else quality for quality in qualities]
        arrays["object_scores"] = np.array(filled_qualities) / MAX_QUALITY
    if any(heights):
        arrays["object_heights"] = np.array([_get_height(item) for item in items])
    if elevations.count(None) < count:
        arrays["object_elevations"] = np.array(
            [_get_height(item) / 2 if item.elevation is None else item.elevation for item in items]
        )
    return arrays


def _get_height(item: PerceivedObject) -> float:
    return item.height or DEFAULT_HEIGHTS[item.kind]


def _rotate_covariance(
    xx: float, xy: float, yy: float, rotation: complex
) -> tuple[float, float, float, float]:
    mean, anisotropy = (xx + yy) / 2, complex((xx - yy) / 2, xy) * rotation * rotation
    return mean + anisotropy.real, anisotropy.imag, anisotropy.imag, mean - anisotropy.real


def _decode_velocity(form: str, fields: Fields) -> complex | None:
    if form == "cartesian":
        x, y = fields["x"], fields["y"]
        return complex(x, y) / 100 if -16383 < x < 16382 and -16383 < y < 16382 else None
    speed, direction = fields["speed"], _decode_direction(fields["direction"])
    return speed / 100 * direction if speed == 0 or (speed < 16382 and direction) else None


def _decode_direction(angle: int) -> complex:
    """Return the unit vector of `angle`, or 0 if it is unavailable."""
    return 0j if angle == UNAVAILABLE_ANGLE else cmath.rect(1, angle * DECIDEGREE)


def _decode_kind(group: str | None, subclass: int | str) -> str:
    if group == "vehicle":
        return VEHICLE_KINDS.get(int(subclass), "unknown")
    return str(subclass) if group == "vulnerable" and subclass in DEFAULT_SIZES else "unknown"


def _decode_correlation(matrices: list[Fields]) -> float:
    """Return the correlation of x and y, or 0 if no matrix has it."""
    for matrix in matrices:
        column = matrix["columns"][0] if matrix["columns"] else []
        if matrix["components"][0] >= XY_COMPONENTS[0] and column and column[0] <= 100:
            return column[0] / 100
    return 0.0
