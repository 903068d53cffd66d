"""Conversions to and from the standard's timestamps, station ids, angles and confidences."""

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterable

from cpcore.cpm.wire import MessageError
from cpcore.datatypes.report import Agent

DECIDEGREE = math.pi / 1800  # rad
FULL_ANGLE, UNAVAILABLE_ANGLE = 3600, 3601  # decidegrees
INTERVAL_95, ELLIPSE_95 = 1.96, 2.4477  # standard deviations

# Standard deviations that replace the sentinel values of a position confidence.
UNAVAILABLE_SIGMA = 10.0  # m; the position may still be accurate
OUT_OF_RANGE_SIGMA = 100.0  # m; the sender states that it is not

ITS_EPOCH = 1_072_915_200_000  # 2004-01-01 in Unix ms
LEAP_UNIX_TIMES = [1000 * s for s in (1136073600, 1230768000, 1341100800, 1435708800, 1483228800)]
LEAP_TIMESTAMPS = [time - ITS_EPOCH + 1000 * n for n, time in enumerate(LEAP_UNIX_TIMES, 1)]
TIMESTAMP_PERIOD = 2**42  # ms
MIN_TIMESTAMP = -TIMESTAMP_PERIOD // 4  # 1969. Times before 2004 wrap to values after 2108.


def encode_timestamp(time: float, epoch: float) -> int:
    """Return the ITS timestamp of `time` seconds after the Unix time `epoch`."""
    # Round down, so that no message is dated in the future.
    unix_time = math.floor(min(max(time, -1e12), 1e12) * 1000 + 1e-3) + round(epoch * 1000)
    timestamp = unix_time - ITS_EPOCH + 1000 * bisect_right(LEAP_UNIX_TIMES, unix_time)
    if not MIN_TIMESTAMP <= timestamp < MIN_TIMESTAMP + TIMESTAMP_PERIOD:
        raise ValueError(f"time must be in seconds and fall in 1970 to 2107, got {time + epoch:g}")
    return timestamp % TIMESTAMP_PERIOD


def decode_timestamp(timestamp: int, epoch: float) -> float:
    """Return the seconds from the Unix time `epoch` to an ITS timestamp."""
    timestamp = (timestamp - MIN_TIMESTAMP) % TIMESTAMP_PERIOD + MIN_TIMESTAMP
    unix_time = timestamp + ITS_EPOCH - 1000 * bisect_right(LEAP_TIMESTAMPS, timestamp)
    return (unix_time - round(epoch * 1000)) / 1000


def station_id(agent: Agent) -> int:
    """Return the 32-bit station id of `agent`: the integer itself if it fits, or its CRC-32."""
    if not isinstance(agent, str) and 0 <= agent < 2**32:
        return int(agent)
    return zlib.crc32(str(agent).encode())


def index_by_station_id(agents: Iterable[Agent]) -> dict[int, Agent]:
    """Return a mapping from station ids to `agents`."""
    index: dict[int, Agent] = {}
    for agent in [agents] if isinstance(agents, str | int) else agents:
        if (other := index.setdefault(station_id(agent), agent)) != agent:
            raise ValueError(f"agents {other!r} and {agent!r} share a station id: rename one")
    return index


def encode_angle(radians: float) -> int:
    return round(math.remainder(radians, math.tau) / DECIDEGREE) % FULL_ANGLE


def quantize_value(value: float, low: int, high: int) -> int:
    """Round `value` to the nearest integer from `low` to `high`."""
    return round(value) if low < value < high else low if value <= low else high


def encode_confidence(variance: float, scale: float, out_of_range: int) -> int:
    """Return the standard deviation times `scale`, rounded up, from 1 to `out_of_range`."""
    confidence = math.sqrt(variance) * scale if variance > 0 else 0.0
    return (int(confidence + 0.999999) or 1) if confidence < out_of_range else out_of_range


def decode_confidence(confidence: int, scale: float, out_of_range: int) -> float:
    """Return the standard deviation of a position. The forbidden value 0 counts as unavailable."""
    if 0 < confidence < out_of_range:
        return confidence / scale
    return OUT_OF_RANGE_SIGMA if confidence == out_of_range else UNAVAILABLE_SIGMA


def decode_position(latitude: int, longitude: int) -> tuple[float, float]:
    if latitude > 900_000_000 or longitude > 1_800_000_000:
        raise MessageError("the sender's position is unavailable, so its objects have no origin")
    return latitude / 1e7, longitude / 1e7
