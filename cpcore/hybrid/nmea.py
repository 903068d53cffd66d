"""NMEA 0183 sentences to fixes. GGA is sufficient; RMC, VTG, GST and ZDA add to it."""

import datetime
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import xor

from cpcore.hybrid.fix_quality import SIMULATED, UNMEASURED, estimate_sigma
from cpcore.hybrid.measurement_buffer import DAY, TIME_TOLERANCE, Fix, MeasurementBuffer

KNOT = 1852 / 3600  # m/s
# The fields of each sentence that is used. "position" spans four.
FIELDS = {
    "GGA": "time position _ _ _ quality _ hdop",
    "RMC": "time status position _ _ _ knots _ date _ _ mode",
    "GLL": "position _ _ _ time status mode",
    "GNS": "time position _ _ _ mode _ hdop",
    "VTG": "_ _ _ _ knots _ kmh _ mode",
    "GST": "time _ _ _ _ north_sigma east_sigma",
    "ZDA": "time day month year",
}
QUALITY_BY_MODE = {"R": 4, "F": 5, "D": 2, "P": 3, "A": 1, "S": SIMULATED, "E": 6, "M": 7, "N": 0}
MAX_GST_AGE = 5.0  # s; receivers may send GST less often than fixes
MAX_DATE_STEP = 365 * DAY  # s; a larger one is a week rollover, or an unset clock

# Loggers put timestamps around a sentence, and receivers interleave binary messages.
SENTENCE = re.compile(rb"\$([A-Z]{2}[A-Z0-9]{2,8},[^$*\r\n]*)(?:\*([0-9A-Fa-f]{2}))?")
OTHER_RECORD = re.compile(rb"\s*([#!%{]|[A-Za-z]+,|$)")  # comments, AIS, JSON, other sensors
BINARY_PREAMBLE = re.compile(rb"\xb5\x62|\xd3[\x00-\x03]|\xaa\x44[\x12\x13]")  # UBX, RTCM, NovAtel
TIME_OF_DAY = re.compile(r"([01]\d|2[0-3])([0-5]\d)((?:[0-5]\d|60)(?:\.(\d*))?)")
POSITION = re.compile(r"(\d{0,2})([0-6]\d(?:\.\d*)?),([NS]),(\d{0,3})([0-6]\d(?:\.\d*)?),([EW])")


@dataclass
class Epoch:
    """The sentences of one instant."""

    time: float = math.nan  # s, as the receiver gave it
    resolution: float = 0.0  # s, of that timestamp
    sentence_ids: set[str] = field(default_factory=set)
    fix: Fix | None = None
    position_digits: int = 0
    quality: float = math.nan
    hdop: float = math.nan
    speed: float = math.nan
    fault_index: int | None = None  # of this epoch's no_fix fault


class NmeaFeed(MeasurementBuffer):
    """A buffer whose time is seconds since the UTC midnight before the first sentence."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.sentence_count = 0
        self._epoch = Epoch()
        self._dated_time = self._first_midnight = math.nan  # s: of the last date, and Unix time
        self._gst = (math.nan, math.nan, math.nan)  # time, σ, and the fix quality at that time
        self._has_binary = False

    def read(self, line: bytes, arrival_time: float = math.nan) -> None:
        """Process one line of any content."""
        self.revision += 1
        self._has_binary = self._has_binary or bool(BINARY_PREAMBLE.search(line))
        sentences = SENTENCE.findall(line)
        if not (sentences or self._has_binary or OTHER_RECORD.match(line)):
            self.record_fault("malformed")
        for body, checksum in sentences:
            self.sentence_count += 1
            sentence_id, *values = body.decode("latin-1").split(",")
            if sentence_id[2:] not in FIELDS or sentence_id.startswith("P"):  # P is proprietary.
                continue
            if not checksum or int(checksum, 16) != compute_checksum(body):
                self.record_fault("bad_checksum")
                continue
            try:
                self._read_sentence(sentence_id, values, arrival_time)
            except ValueError:
                self.record_fault("malformed")

    def _read_sentence(self, sentence_id: str, values: list[str], arrival_time: float) -> None:
        names = FIELDS[sentence_id[2:]].split()
        fields = dict(zip(names, map(str.strip, values + [""] * len(names)), strict=False))
        coordinates = values[names.index("position") :][:4] if "position" in fields else None
        if coordinates is not None and len(coordinates) < 4:
            raise ValueError("the sentence ends before its position")
        if fields.get("time"):
            self._select_epoch(sentence_id, fields)
        elif coordinates is not None and sentence_id in self._epoch.sentence_ids:
            self._epoch = Epoch()
        epoch, quality = self._epoch, parse_quality(fields)
        epoch.sentence_ids.add(sentence_id)

        if quality not in UNMEASURED and math.isnan(epoch.speed):
            speed = parse_number(fields.get("knots")) * KNOT
            epoch.speed = parse_number(fields.get("kmh")) / 3.6 if math.isnan(speed) else speed
        if (variance := parse_gst_variance(fields)) > 0:
            self._gst = epoch.time, math.sqrt(variance), epoch.quality
        if coordinates is not None:
            self._read_position(coordinates, quality, "quality" in fields, arrival_time)
            epoch.hdop = parse_number(fields.get("hdop")) if math.isnan(epoch.hdop) else epoch.hdop
        if epoch.fix:
            gst_time, gst_sigma, gst_quality = self._gst
            is_current = gst_time == epoch.time or gst_quality == epoch.quality
            is_current &= 0 <= epoch.time - gst_time <= MAX_GST_AGE
            epoch.fix.sigma = gst_sigma if is_current else estimate_sigma(epoch.quality, epoch.hdop)
            epoch.fix.speed = epoch.speed

    def _select_epoch(self, sentence_id: str, fields: dict[str, str]) -> None:
        """Start a new epoch, unless the timestamp equals the current one within its precision."""
        time, resolution = self._parse_time(fields)
        epoch = self._epoch
        tolerance = max(resolution, epoch.resolution, TIME_TOLERANCE) - TIME_TOLERANCE / 100
        if sentence_id in epoch.sentence_ids or not abs(time - epoch.time) < tolerance:
            self._epoch = Epoch(time, resolution)
        elif resolution < epoch.resolution and time > epoch.time:  # The first one was truncated.
            if epoch.fix:
                epoch.fix.time += time - epoch.time
            epoch.time, epoch.resolution = time, resolution

    def _read_position(
        self, coordinates: list[str], quality: float, is_gga: bool, arrival_time: float
    ) -> None:
        """Merge one sentence's position into the epoch. GGA's quality overrides the others'."""
        epoch, text = self._epoch, ",".join(map(str.strip, coordinates))
        position = parse_position(text) if quality not in UNMEASURED else None
        is_invalidated = is_gga and quality in UNMEASURED and bool(re.search("[1-9]", text))
        if is_invalidated or (position and (is_gga or math.isnan(epoch.quality))):
            epoch.quality = epoch.quality if math.isnan(quality) else quality
        if is_invalidated and self.fixes[-1:] == [epoch.fix] and not self.is_live:
            self.fixes.pop()
            epoch.fix = None
        if not position or epoch.quality in UNMEASURED or math.isnan(epoch.time):
            if not epoch.fix and epoch.fault_index is None:
                epoch.fault_index = len(self.faults)
                self.record_fault("no_fix", epoch.time + self._clock_correction)
            return
        self.is_simulated |= quality == SIMULATED
        if not epoch.fix:
            if epoch.fault_index is not None:  # An earlier sentence only left its fields empty.
                del self.faults[epoch.fault_index]
            epoch.fix = Fix(epoch.time, position, arrival_time=arrival_time)
            self.add(epoch.fix)
        if len(text) > epoch.position_digits:
            epoch.fix.position, epoch.position_digits = position, len(text)

    def _parse_time(self, fields: dict[str, str]) -> tuple[float, float]:
        """Return a sentence's time and its resolution. Without a date, take the nearest day."""
        if not (match := TIME_OF_DAY.fullmatch(fields["time"])):
            raise ValueError(f"time must be hhmmss.ss, got {fields['time']!r}")
        time_of_day = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
        nearby_time = self._dated_time
        if math.isnan(nearby_time):
            newest = self.fixes[-1:] or self._candidates[-1:]
            nearby_time = newest[0].time - newest[0].clock_correction if newest else time_of_day
        day_start = DAY * round((nearby_time - time_of_day) / DAY)
        if not math.isnan(midnight := parse_date(fields)):
            if not abs(midnight - self._first_midnight - day_start) < MAX_DATE_STEP:
                self._first_midnight = midnight - day_start
                self.unix_origin = self._first_midnight - self._clock_correction
            day_start = midnight - self._first_midnight
            self._dated_time = day_start + time_of_day
        return day_start + time_of_day, 10.0 ** -len(match[4] or "")


def compute_checksum(body: bytes) -> int:
    return reduce(xor, body)


def parse_number(text: str | None) -> float:
    """Return the value of an optional field, or NaN if it is empty or not a number."""
    return float(text) if text and re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", text) else math.nan


def parse_gst_variance(fields: dict[str, str]) -> float:
    """Return the mean of a GST sentence's horizontal variances (m²), or else NaN."""
    sigmas = [parse_number(fields.get(name)) for name in ("north_sigma", "east_sigma")]
    return (sigmas[0] ** 2 + sigmas[1] ** 2) / 2 if max(sigmas) < 100 else math.nan


def parse_quality(fields: dict[str, str]) -> float:
    """Return the GGA quality code that a sentence's quality, status or mode implies, or NaN."""
    if fields.get("status") == "V":
        return 0
    modes = (code for mode, code in QUALITY_BY_MODE.items() if mode in fields.get("mode", ""))
    return next(modes, parse_number(fields.get("quality")))


def parse_position(text: str) -> tuple[float, float] | None:
    """Return the degrees in "ddmm.mm,N,dddmm.mm,E", or None if the fields are empty or zero."""
    if not re.search("[^0.,NSEW]", text):
        return None
    if match := POSITION.fullmatch(text):
        latitude = (int(match[1] or 0) + float(match[2]) / 60) * (1 if match[3] == "N" else -1)
        longitude = (int(match[4] or 0) + float(match[5]) / 60) * (1 if match[6] == "E" else -1)
        if abs(latitude) <= 90 and abs(longitude) <= 180:
            return latitude, longitude
    raise ValueError(f"position must be ddmm.mm,N,dddmm.mm,E, got {text!r}")


def parse_date(fields: dict[str, str]) -> float:
    """Return the Unix time of the midnight that begins an RMC's or ZDA's date, or else NaN."""
    date = fields.get("date") or "".join(fields.get(name, "") for name in ("day", "month", "year"))
    if len(date) in (6, 8):
        with suppress(ValueError):
            year = int(date[4:]) if len(date) == 8 else 1980 + (int(date[4:]) + 20) % 100
            return datetime.datetime(
                year, int(date[2:4]), int(date[:2]), tzinfo=datetime.UTC
            ).timestamp()
    return math.nan
