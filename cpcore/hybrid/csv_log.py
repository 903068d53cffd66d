"""One CSV log of GNSS fixes, odometry, or both."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from cpcore.hybrid.fix_quality import SIMULATED, UNMEASURED, estimate_sigma
from cpcore.hybrid.measurement_buffer import DAY, Fix, MeasurementBuffer
from cpcore.hybrid.odometry import MAX_ODOMETER_SPEED, MAX_STEERING_ANGLE
from cpcore.utils.validation import FloatArray
from cpcore.world.readers.geographic import is_geographic
from cpcore.world.readers.source import warn_about_file
from cpcore.world.readers.table import Table
from cpcore.world.readers.timestamps import parse_dates

MAX_HOLD_DURATION = 1.5  # s; a position that repeats for less is a logger's copy of the last fix
MAX_PLACEHOLDER_COUNT = 3  # distinct out-of-range values; more indicate a wrong unit
MIN_UNIX_TIME = 3e8  # s; a larger timestamp includes the date
GPS_EPOCH = 315964800.0  # Unix time
NO_FIX_LABELS = ("none", "nofix", "no fix", "no_fix", "invalid", "false", "v", "n", "e", "dr")


def _add_prefixes(names: str) -> str:
    prefixes = "", "gps", "gnss", "field", "vehicle", "can", "header", "headerstamp", "stamp"
    return " ".join(prefix + name for prefix in prefixes for name in names.split())


COLUMNS = {
    key: (quantity, _add_prefixes(names))
    for key, (quantity, names) in {
        "time": (
            "time",
            "time t timestamp stamp datetime seconds elapsed utc utctime unixtime utcunix sec secs "
            "tow timeofweek",
        ),
        "nanoseconds": ("number", "nanosec nsec nsecs nanoseconds"),
        "milliseconds": ("number", "milliseconds millis msec ms"),
        "date": ("text", "date utcdate"),
        "week": ("number", "week"),
        "latitude": ("angle", "latitude lat"),
        "longitude": ("angle", "longitude lon long lng"),
        "x": ("length", "x east easting utmx utmeasting"),
        "y": ("length", "y north northing utmy utmnorthing"),
        "speed": ("speed", "speed wheelspeed groundspeed velocity v"),
        "steering": ("angle", "steering steer steeringangle steerangle roadwheelangle"),
        "wheel": ("angle", "steeringwheel steeringwheelangle swa"),
        "quality": ("text", "fixquality quality fix"),
        "fix_type": ("text", "fixtype"),
        "hdop": ("number", "hdop"),
        "sigma": ("length", "sigma positionsigma"),
        "accuracy": ("length", "horizontalaccuracy accuracy hacc eph"),
    }.items()
}


class CsvLog(NamedTuple):
    """A file's rows, in the order in which they were measured. What was not measured is NaN."""

    path: Path
    times: FloatArray  # s
    positions: FloatArray  # (n, 2)
    odometry: FloatArray  # (n, 2) speed (m/s) and road-wheel angle (rad)
    sigmas: FloatArray  # m per axis
    is_lost: np.ndarray  # The receiver reports no fix.
    is_reordered: np.ndarray  # The row came after a later one in the file.
    is_geographic: bool
    is_simulated: bool
    has_time_unit: bool

    @property
    def has_fix(self) -> np.ndarray:
        return ~np.isnan(self.positions).any(axis=1)


def read_csv_log(path: Path, steering_ratio: float | None) -> CsvLog:
    table = Table(path, COLUMNS, required=("time",))
    if not len(table):
        raise ValueError("the table has a header but no rows")
    has_degrees = "latitude" in table and "longitude" in table
    if not has_degrees and not ("x" in table and "y" in table):
        if any(key in table for key in ("latitude", "longitude", "x", "y")):
            raise ValueError("positions need both latitude and longitude, or both x and y")
        if not any(key in table for key in ("speed", "steering", "wheel")):
            raise ValueError("the header names no latitude, longitude, x, y, speed or steering")
    times, (quality, is_lost) = _read_times(table), _read_quality(table)
    positions = np.column_stack(
        _read_degrees(table, is_lost) if has_degrees else [table.read_numbers(k) for k in "xy"]
    )
    is_lost |= has_degrees & (positions == 0).all(axis=1)
    positions[is_lost] = np.nan
    speed = table.read_numbers("speed")
    _check_range(table, "speed", speed, MAX_ODOMETER_SPEED, "too fast for m/s: name it speed_kmh")
    odometry = np.column_stack([speed, _read_steering(table, steering_ratio)])

    has_fix = ~np.isnan(positions).any(axis=1)
    if not has_degrees and not table.get_unit("x") and has_fix.any():
        intervals, (x, y) = np.diff(times[has_fix]), positions[has_fix].T
        steps = np.hypot(np.diff(x), np.diff(y))
        if is_geographic(x, y, np.abs(steps[intervals != 0] / intervals[intervals != 0])):
            raise ValueError("x and y look like degrees: name them longitude and latitude")
    order, is_reordered = _order_rows(times, positions)
    columns = times, positions, odometry, _read_sigmas(table, quality), is_lost, is_reordered
    flags = has_degrees, bool((quality == SIMULATED).any()), bool(table.get_unit("time"))
    return CsvLog._make([path, *(column[order] for column in columns), *flags])


def create_buffer(log: CsvLog) -> MeasurementBuffer:
    """Validate the fixes of `log`. Its odometry follows any correction of their clock."""
    buffer, has_fix = MeasurementBuffer(log.path.name, log.is_geographic), log.has_fix
    has_odometry = ~np.isnan(log.odometry).all(axis=1)
    indices = np.flatnonzero(has_fix)
    indices = indices[~_find_held_fixes(log, indices)]
    rows = (
        log.times[indices].tolist(),
        log.positions[indices].tolist(),
        log.sigmas[indices].tolist(),
    )
    fixes = [Fix(time, (a, b), sigma=sigma) for time, (a, b), sigma in zip(*rows, strict=True)]
    for fix in fixes:
        buffer.add(fix)
    buffer.finish()

    corrections = np.array([0.0] + [fix.clock_correction for fix in fixes])
    times = log.times + corrections[indices.searchsorted(np.arange(len(log.times)), "right")]
    odometry = np.column_stack([times, log.odometry])[has_odometry]
    buffer.odometry = odometry[np.argsort(odometry[:, 0], kind="stable")]
    buffer.faults += [(time, "reordered") for time in times[log.is_reordered].tolist()]
    is_empty = log.is_lost | ~(has_fix | has_odometry)
    buffer.faults += [(t, "no_fix") for t in _find_missed_epochs(times[is_empty], times[indices])]
    buffer.is_simulated = log.is_simulated
    buffer.unix_origin = 0.0 if np.median(times) > MIN_UNIX_TIME else math.nan
    return buffer


def _find_missed_epochs(times: FloatArray, fix_times: FloatArray) -> list[float]:
    """Return those `times` of rows without a fix at which one was due, once per fix interval."""
    if len(fix_times := np.unique(fix_times)) < 2:
        return times.tolist()
    interval = np.median(np.diff(fix_times))
    following = fix_times.searchsorted(times).clip(1, len(fix_times) - 1)
    elapsed, remaining = times - fix_times[following - 1], fix_times[following] - times
    is_due = np.minimum(np.abs(elapsed), np.abs(remaining)) > 0.75 * interval
    epochs = np.column_stack([following, np.round(elapsed / interval)])[is_due]
    return times[is_due][np.unique(epochs, axis=0, return_index=True)[1]].tolist()


def _find_held_fixes(log: CsvLog, indices: np.ndarray) -> np.ndarray:
    """Return a mask of the positions that repeat the last fix, unless the vehicle is stationary."""
    times, positions = log.times[indices], log.positions[indices]
    is_repeated = (np.diff(positions, axis=0, prepend=np.nan) == 0).all(axis=1)
    starts = np.flatnonzero(~is_repeated)
    ends = np.append(starts[1:] - 1, len(times) - 1)[: len(starts)]
    is_brief = (times[ends] - times[starts] < MAX_HOLD_DURATION)[np.cumsum(~is_repeated) - 1]
    is_later = np.diff(times, prepend=np.nan) != 0  # The buffer counts duplicate rows.
    return is_repeated & is_later & (is_brief | (np.abs(log.odometry[indices, 0]) > 1))


def _order_rows(times: FloatArray, positions: FloatArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of measurement, and a mask of the rows that the file has out of order.

    Timestamps and file order can each be wrong. The one that gives the shorter path is used.
    """

    def measure_path(order: np.ndarray) -> float:
        points = positions[order] @ (1, 1j)
        return np.abs(np.diff(points[~np.isnan(points)])).sum()

    direction = -1 if np.sign(np.diff(times)).sum() < 0 else 1  # The newest row may be first.
    file_order = np.arange(len(times))[::direction]
    time_order = file_order[np.argsort(times[file_order], kind="stable")]
    is_reordered = np.diff(times, prepend=np.nan) * direction < 0
    if is_reordered.any() and measure_path(file_order) < measure_path(time_order):
        return file_order, np.zeros(len(times), bool)
    return time_order, is_reordered


def _read_times(table: Table) -> FloatArray:
    """Return seconds, from the time column and any fraction, date or week column beside it."""
    times, title = table.read_numbers("time", required=True), table.get_title("time")
    distinct = np.unique(times)
    steps = np.diff(distinct)
    if len(steps) and not table.get_unit("time") and (np.median(steps) > 9 or distinct[-1] > 1e11):
        raise ValueError(
            f"{title} advances by {np.median(steps):.3g} a row, which does not look like seconds: "
            "give its unit by naming it time_s, time_ms, time_us or time_ns"
        )
    skips_minutes = (steps > 40) & (distinct[1:] % 100 <= steps - 40)
    if (distinct % 100 < 60).all() and skips_minutes.any() and distinct[0] >= 100:
        raise ValueError(f"{title} looks like hhmmss: write it as HH:MM:SS, or in seconds")
    for key, scale in ("nanoseconds", 1e9), ("milliseconds", 1e3):
        fractions = table.read_numbers(key) / scale
        if not (times % 1).any() and ((fractions >= 0) & (fractions < 1)).all():
            times = times + fractions
    weeks = table.read_numbers("week")
    if (weeks >= 0).all() and distinct[-1] <= 7 * DAY:
        return GPS_EPOCH + 7 * DAY * weeks + times
    if "date" not in table or distinct[-1] >= 2 * DAY:
        return times
    labels = table.read_labels("date").remove_unused_categories()
    dates = parse_dates(list(labels.categories))[labels.codes]
    if (is_invalid := np.isnan(dates)).any():
        warn_about_file(
            table.path,
            f"{table.get_title('date')} is not used, since {labels[is_invalid.argmax()]!r} is not "
            "an unambiguous date like 2024-01-31",
        )
        return times
    return dates // DAY * DAY + times % DAY


def _read_quality(table: Table) -> tuple[FloatArray, np.ndarray]:
    """Return each row's GGA quality code or NaN, and a mask of the rows without a valid fix."""
    labels = {key: pd.Series(table.read_labels(key)).str.lower() for key in ("quality", "fix_type")}
    quality, fix_type = (
        pd.to_numeric(column.str.replace(",", "."), errors="coerce").to_numpy(float)
        for column in labels.values()
    )
    # Where fix types count dimensions (2D, 3D), 1 is no fix or dead reckoning.
    is_lost = np.isin(quality, UNMEASURED) | (fix_type <= (1 if 3 in fix_type else 0))
    for column in labels.values():
        is_lost |= column.isin(NO_FIX_LABELS).to_numpy()
    return quality, is_lost


def _read_sigmas(table: Table, quality: FloatArray) -> FloatArray:
    """Return the receiver's error per axis: stated, or from HDOP and quality, or else NaN."""
    hdops = table.read_numbers("hdop").tolist()
    sigmas = np.fromiter(map(estimate_sigma, quality.tolist(), hdops), float)
    for stated in table.read_numbers("accuracy") / math.sqrt(2), table.read_numbers("sigma"):
        sigmas = np.where((stated > 0) & (stated < 100), stated, sigmas)
    return sigmas


def _read_degrees(table: Table, is_lost: np.ndarray) -> list[FloatArray]:
    columns = []
    for key, limit in ("latitude", 90), ("longitude", 360):
        values = table.read_numbers(key)
        values = np.degrees(values) if table.get_unit(key) else values
        if (is_beyond := (np.abs(values) > limit) & ~is_lost).any():
            table.reject_cell(key, is_beyond, f"but must be decimal degrees within ±{limit}")
        columns.append(values)
    return columns


def _read_steering(table: Table, steering_ratio: float | None) -> FloatArray:
    """Return the road-wheel angle. A steering wheel's angle needs `steering_ratio`."""
    key = "steering" if "steering" in table or "wheel" not in table else "wheel"
    angles = table.read_numbers(key)
    if key == "wheel":
        if steering_ratio is None:
            message = f"{table.get_title(key)} is not used without Vehicle(steering_ratio=...)"
            warn_about_file(table.path, message)
        angles = angles / (steering_ratio or math.nan)
    advice = "too large for road wheels: name it steering_deg or steering_wheel_deg"
    _check_range(table, key, angles, MAX_STEERING_ANGLE, advice)
    return angles


def _check_range(table: Table, key: str, values: FloatArray, limit: float, problem: str) -> None:
    """Refuse a column in the wrong unit. `validate_motion` removes placeholders such as -999."""
    is_beyond = np.abs(values) > limit
    if len(np.unique(values[is_beyond])) > MAX_PLACEHOLDER_COUNT:
        table.reject_cell(key, is_beyond, problem)
