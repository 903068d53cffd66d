"""A receiver's fixes on one monotonic clock, with faults removed and counted."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from statistics import median, mode

import numpy as np

from cpcore.hybrid.geodesy import Point, compute_displacement

FAULTS = {
    "bad_checksum": "a sentence whose checksum is wrong or missing",
    "malformed": "a line or row that cannot be parsed",
    "no_fix": "the receiver reports that it has no fix",
    "repeated": "a duplicate of an earlier fix",
    "reordered": "a fix older than the newest one",
    "jump": "a position or timestamp that the neighbouring fixes contradict",
    "disconnected": "the TCP connection or serial port closed",
    "bad_speed": "a speed that the fixes contradict",
    "bad_steering": "a steering angle that the fixes contradict",
}
DAY = 86400.0  # s
MAX_SPEED = 70.0  # m/s
JUMP_TOLERANCE = 15.0  # m that consecutive fixes may be apart beyond MAX_SPEED
MAX_UNCONFIRMED_GAP = 5.0  # s; a fix after a longer gap is accepted once the next one agrees
MAX_FIX_INTERVAL = 60.0  # s
TIME_TOLERANCE = 1e-3  # s; closer timestamps are equal
CLOCK_STEP_FIXES, CLOCK_STEP_DURATION = 5, 2.0  # fixes and s that confirm a backward clock step
MAX_ISOLATED_DURATION = 30.0  # s of isolated fixes that are removed from either end of a log

get_time = attrgetter("time")


@dataclass(slots=True)
class Fix:
    """One GNSS position. What was not measured is NaN."""

    time: float  # s on the buffer's clock
    position: Point
    speed: float = math.nan  # m/s, unsigned, from the receiver
    sigma: float = math.nan  # m per axis, from the receiver
    arrival_time: float = math.nan  # s on time.monotonic, in a stream
    clock_correction: float = 0.0  # s that were added to the receiver's timestamp
    is_reverse: bool = False  # set by `validate_motion`

    def shift(self, seconds: float) -> None:
        self.time += seconds
        self.clock_correction += seconds


class MeasurementBuffer:
    """The accepted `fixes`, and the `odometry` that came separately, both in time order.

    A fix that does not continue the accepted ones starts a chain of candidates. A chain that stays
    consistent is accepted: after an outage as it is, and after a clock step on a corrected clock.
    """

    is_live = False

    def __init__(self, name: str, is_geographic: bool = True) -> None:
        self.name, self.is_geographic = name, is_geographic
        self.fixes: list[Fix] = []
        self.odometry = np.zeros((0, 3))  # time (s), speed (m/s), road-wheel angle (rad)
        self.faults: list[tuple[float, str]] = []  # time (-inf before any fix), kind
        self.is_simulated = False
        self.unix_origin = math.nan  # Unix time at time 0, if the source has dates
        self.revision = 0  # incremented whenever a stream's content may have changed
        self._candidates: list[Fix] = []
        self._clock_correction = 0.0  # s added to new timestamps
        self._last_clock_step = math.nan  # s

    def compute_interval(self) -> float:
        """Return the median time between fixes, in seconds."""
        return round(median(b.time - a.time for a, b in pairwise(self.fixes)), 3)

    def project_fixes(self, fixes: list[Fix], origin: Point) -> np.ndarray:
        """Return the metres from `origin` to each of `fixes`, as east + i north."""
        return np.array(
            [compute_displacement(origin, fix.position, self.is_geographic) for fix in fixes]
        )

    def record_fault(self, kind: str, time: float = -math.inf) -> None:
        """Count a fault at `time`, but no earlier than the newest fix."""
        self.faults.append((max(time, self.fixes[-1].time) if self.fixes else time, kind))

    def count_faults(self) -> dict[str, int]:
        """Return the number of faults of each kind that occurred."""
        counts = Counter(kind for _, kind in self.faults)
        return {kind: counts[kind] for kind in FAULTS if counts[kind]}

    def describe_faults(self) -> str:
        return ", ".join(f"{n} {kind}" for kind, n in self.count_faults().items()) or "no faults"

    def shift_clock(self, seconds: float) -> None:
        """Add `seconds` to every past and future timestamp."""
        for fix in self.fixes + self._candidates:
            fix.shift(seconds)
        self.odometry[:, 0] += seconds
        self.faults = [(time + seconds, kind) for time, kind in self.faults]
        self.unix_origin -= seconds
        self._clock_correction += seconds

    def add(self, fix: Fix) -> None:
        """Accept `fix`, reject it, or keep it as a candidate until later fixes decide."""
        fix.shift(self._clock_correction)
        candidates, last = self._candidates, self.fixes[-1] if self.fixes else None
        if last and self._is_successor(last, fix, MAX_UNCONFIRMED_GAP):
            self._reject_candidates()
            self.fixes.append(fix)
        elif self._is_repeated(fix):
            self.record_fault("repeated")
        elif candidates and self._is_successor(fix, candidates[-1], MAX_UNCONFIRMED_GAP):
            self.record_fault("reordered")
        else:
            if candidates and not (
                self._is_successor(candidates[-1], fix)
                and self._is_late(candidates[0]) == self._is_late(fix)
            ):
                self._reject_candidates()
            candidates.append(fix)
            if len(candidates) >= 2:
                self._resolve_candidates()

    def finish(self) -> None:
        """End a log: reject unconfirmed and isolated fixes, and adopt most fixes' clock."""
        self._reject_candidates()
        fixes = self.fixes
        breaks = [i + 1 for i, pair in enumerate(pairwise(fixes)) if not self._is_successor(*pair)]
        segments = [fixes[start:stop] for start, stop in pairwise([0, *breaks, len(fixes)])]
        longest = max(map(len, segments))
        for end in 0, -1:
            while (
                3 * len(segment := segments[end]) < longest
                and segment[-1].time - segment[0].time <= MAX_ISOLATED_DURATION
            ):
                self.faults += [(fix.time, "jump") for fix in segments.pop(end)]
        self.fixes = [fix for segment in segments for fix in segment]
        if self.fixes and (correction := mode(fix.clock_correction for fix in self.fixes)):
            unix_origin = self.unix_origin
            self.shift_clock(-correction)
            self.unix_origin = unix_origin

    def _resolve_candidates(self) -> None:
        """Accept the candidates if they are confirmed, and correct any clock step."""
        candidates, first = self._candidates, self._candidates[0]
        if self.fixes:
            last, interval = self.fixes[-1], candidates[1].time - first.time
            # In a stream that arrives in real time, the arrival times are a second clock.
            is_real_time = self._is_real_time()
            elapsed = first.arrival_time - last.arrival_time if is_real_time else 0.0
            clock_step = first.time - last.time - max(round(elapsed / interval), 1) * interval
            if self._is_late(first):
                if not self._correct_backward_step(clock_step, interval):
                    return
            elif abs(clock_step + self._last_clock_step) < interval:  # The last step is undone.
                self._correct_clock(-self._last_clock_step)
            elif is_real_time and clock_step > MAX_UNCONFIRMED_GAP:
                self._correct_clock(clock_step)
            elif first.time - last.time <= MAX_UNCONFIRMED_GAP:  # A burst of outliers, so far.
                self.record_fault("jump")
                del candidates[0]
                return
        self.fixes += candidates
        candidates.clear()

    def _correct_backward_step(self, clock_step: float, interval: float) -> bool:
        """Resolve candidates that are older than the last fix. Return True if confirmed."""
        fixes, candidates = self.fixes, self._candidates
        index = bisect_left(fixes, candidates[0].time - TIME_TOLERANCE, key=get_time)
        duration = candidates[-1].time - candidates[0].time
        is_confirmed = len(candidates) >= CLOCK_STEP_FIXES and duration >= CLOCK_STEP_DURATION
        if is_confirmed:  # Prefer a gap of the step's own size.
            gaps = ((i, fixes[i].time - fixes[i - 1].time) for i in range(index, 0, -1))
            index = next((i for i, gap in gaps if abs(gap + clock_step) < 1.5 * interval), index)
        has_gap = index > 0 and fixes[index].time - fixes[index - 1].time > 1.5 * interval
        if has_gap and not self.is_live and (is_confirmed or len(candidates) > len(fixes) - index):
            # The gap was a forward step of the clock, which the candidates undo.
            for fix in fixes[index:]:
                fix.shift(clock_step)
            earliest = fixes[index - 1].time + TIME_TOLERANCE
            fixes[index:] = [fix for fix in fixes[index:] if fix.time > earliest]
            self.record_fault("jump")
            return True
        if is_confirmed:
            self._correct_clock(clock_step)
        return is_confirmed

    def _correct_clock(self, clock_step: float) -> None:
        """Subtract `clock_step` from the candidates and from all later timestamps."""
        self._last_clock_step = clock_step
        self._clock_correction -= clock_step
        for fix in self._candidates:
            fix.shift(-clock_step)
        self.record_fault("jump")

    def _is_real_time(self) -> bool:
        first, last = self.fixes[-10:][0], self.fixes[-1]
        return last.arrival_time - first.arrival_time > (last.time - first.time) / 2

    def _reject_candidates(self) -> None:
        for fix in self._candidates:
            self.record_fault("reordered" if self._is_late(fix) else "jump")
        self._candidates.clear()

    def _is_late(self, fix: Fix) -> bool:
        return bool(self.fixes) and fix.time < self.fixes[-1].time + TIME_TOLERANCE

    def _is_repeated(self, fix: Fix) -> bool:
        """Return whether `fix` has the newest timestamp, or equals an earlier fix."""
        newest = self.fixes[-1:] + self._candidates[-1:]
        index = bisect_left(self.fixes, fix.time - TIME_TOLERANCE, key=get_time)
        earlier = [
            other for other in self.fixes[index : index + 1] if other.position == fix.position
        ]
        return any(abs(fix.time - other.time) < TIME_TOLERANCE for other in newest + earlier)

    def _is_successor(self, first: Fix, second: Fix, max_gap: float = MAX_FIX_INTERVAL) -> bool:
        elapsed = second.time - first.time
        if not TIME_TOLERANCE <= elapsed <= max_gap:
            return False
        distance = abs(compute_displacement(first.position, second.position, self.is_geographic))
        return distance <= MAX_SPEED * elapsed + JUMP_TOLERANCE
