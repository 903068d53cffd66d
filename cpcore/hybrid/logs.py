"""A recorded drive: an NMEA log, or CSV files of GNSS and odometry on one clock."""

import math
import os
import re
from pathlib import Path

import numpy as np

from cpcore.hybrid.csv_log import CsvLog, create_buffer, read_csv_log
from cpcore.hybrid.geodesy import compute_displacement
from cpcore.hybrid.measurement_buffer import DAY, MAX_SPEED, MeasurementBuffer
from cpcore.hybrid.nmea import MAX_DATE_STEP, NmeaFeed
from cpcore.hybrid.odometry import MAX_ODOMETER_SPEED
from cpcore.hybrid.vehicle import Source
from cpcore.perception.localization.input_checks import SPEED_RATIO_RANGE
from cpcore.utils.validation import FloatArray
from cpcore.world.readers.formats import NMEA_SENTENCE, reject_unsupported_format
from cpcore.world.readers.header import HEAD_SIZE
from cpcore.world.readers.source import FileError, attribute_errors, open_bytes

MIN_EXTENT = 10.0  # m; a smaller drive does not constrain its time unit
CHORD_RANGE = (3.0, 20.0)  # m; a chord spans one second, within these limits
MIN_DRIVING_SPEED = 0.5  # m/s; a drive that is never faster has a wrong time unit
MIN_FRAME_SPEED = 2.5  # m/s; the same, where the timestamps are consecutive integers
TIME_UNIT_HINT = "convert frame numbers to seconds, or name the unit, like time_s or time_ms"


def read_log(source: Source, steering_ratio: float | None = None) -> MeasurementBuffer:
    """Read one log, or a list of logs of which one has the fixes and the others odometry."""
    sources: list | tuple = source if isinstance(source, list | tuple) else [source]
    if not sources or not all(isinstance(path, str | os.PathLike) for path in sources):
        raise ValueError(f"a drive must be a URL, a log's path or a list of paths, got {source!r}")
    paths = [Path(path).expanduser() for path in sources]
    logs = [_read_file(path, steering_ratio) for path in paths]
    buffers = [create_buffer(log) if isinstance(log, CsvLog) else log for log in logs]
    names = ", ".join(map(str, paths))
    located = [buffer for buffer in buffers if buffer.fixes]
    if len(located) > 1:
        raise FileError(f"{names}: only one of these may hold positions; the others add odometry")
    if not located:
        for log in logs:
            _check_time_unit(log, np.zeros((0, 3)), names)
        reason = f" ({buffers[0].describe_faults()})" if buffers[0].faults else ""
        raise FileError(f"{names}: a drive needs two consecutive valid fixes{reason}")

    (buffer,) = located
    for path, other in zip(paths, buffers, strict=True):
        if other is not buffer and len(other.odometry):
            other.shift_clock(compute_day_offset(buffer, other, other.odometry[0, 0]))
            start, end, times = buffer.fixes[0].time, buffer.fixes[-1].time, other.odometry[:, 0]
            if not ((start <= times) & (times <= end)).any():
                raise FileError(
                    f"{path}: no odometry falls between {start} and {end} s, as the fixes do"
                )
            odometry = np.concatenate([buffer.odometry, other.odometry])
            buffer.odometry = odometry[np.argsort(odometry[:, 0], kind="stable")]
    log = logs[buffers.index(buffer)]
    if isinstance(log, CsvLog) and any(fix.clock_correction for fix in buffer.fixes):
        # Across a step of the clock, the file's timestamps would interleave distant positions.
        log = log._replace(
            times=np.array([fix.time for fix in buffer.fixes]),
            positions=np.array([fix.position for fix in buffer.fixes]),
        )
    _check_time_unit(log, buffer.odometry, names)
    return buffer


def compute_day_offset(
    buffer: MeasurementBuffer, other: MeasurementBuffer, other_start: float
) -> float:
    """Return the whole days, in seconds, that move `other` to the clock of `buffer`."""
    if not isinstance(buffer, NmeaFeed) and not isinstance(other, NmeaFeed):
        return 0.0
    nearest = DAY * round((buffer.fixes[0].time - other_start) / DAY)
    dated = other.unix_origin - buffer.unix_origin
    return DAY * round(dated / DAY) if abs(dated - nearest) < MAX_DATE_STEP else nearest


def _read_file(path: Path, steering_ratio: float | None) -> CsvLog | NmeaFeed:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; a stream is udp://, tcp:// or serial://")
    with attribute_errors(path), open_bytes(path) as file:
        if not (head := file.read(HEAD_SIZE)).strip():
            raise ValueError("the file is empty")
        if not re.search(NMEA_SENTENCE, head):
            reject_unsupported_format(head)
            return read_csv_log(path, steering_ratio)
        feed = NmeaFeed(path.name)
        file.seek(0)
        for line in file:
            feed.read(line)
        feed.finish()
        return feed


def _check_time_unit(log: CsvLog | NmeaFeed, odometry: FloatArray, names: str) -> None:
    """Refuse a CSV log whose motion contradicts its time unit or its speed unit."""
    if not isinstance(log, CsvLog) or len(np.unique(log.times[log.has_fix])) < 4:
        return
    times, indices = np.unique(log.times[log.has_fix], return_index=True)
    positions = log.positions[log.has_fix][indices].tolist()
    points = [compute_displacement(positions[0], each, log.is_geographic) for each in positions]
    chords, start = [], 0
    for end in range(1, len(times)):
        chord = abs(points[end] - points[start])
        if chord >= CHORD_RANGE[0 if times[end] - times[start] >= 1 else 1]:
            chords.append((times[start], times[end], chord))
            start = end
    starts, ends, lengths = np.array(chords).reshape(-1, 3).T
    if max(map(abs, points)) < MIN_EXTENT or len(lengths) < 3:
        return
    speeds = lengths / (ends - starts)
    measured = odometry[np.abs(odometry[:, 1]) <= MAX_ODOMETER_SPEED]
    ratio = math.nan
    if len(measured):
        odometer = np.interp((starts + ends) / 2, measured[:, 0], np.abs(measured[:, 1]))
        if (is_moving := odometer > 1).sum() > len(speeds) / 2:
            ratio = float(np.median((odometer / speeds)[is_moving]))
    if ratio < SPEED_RATIO_RANGE[0] or ratio > SPEED_RATIO_RANGE[1]:
        raise FileError(
            f"{names}: the speed is {ratio:.2f} times that at which the positions change: name "
            f"the speed's unit, like speed_kmh, or {TIME_UNIT_HINT}"
        )
    are_frames = (times % 1 == 0).all() and np.median(np.diff(np.unique(log.times))) == 1
    min_speed = MIN_FRAME_SPEED if are_frames and times[0] < 1e6 else MIN_DRIVING_SPEED
    is_too_slow = math.isnan(ratio) and not log.has_time_unit and speeds.max() < min_speed
    if is_too_slow or np.median(speeds) > MAX_SPEED:
        raise FileError(
            f"{names}: the positions change at {np.median(speeds):.3g} m/s, which contradicts "
            f"the time column: {TIME_UNIT_HINT}"
        )
