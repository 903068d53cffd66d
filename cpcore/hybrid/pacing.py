"""When each step runs, and when the run ends."""

import gc
import math
from collections.abc import Iterator
from itertools import count
from time import monotonic, sleep
from typing import Self

from cpcore.hybrid.geodesy import compute_displacement
from cpcore.hybrid.measurement_buffer import TIME_TOLERANCE, MeasurementBuffer
from cpcore.hybrid.streams import POLL_INTERVAL, Stream
from cpcore.world.simulators.base import STEP_LENGTH
from cpcore.world.timeline import FRAME_RATE

STREAM_TIMEOUT = 20.0  # s without a message from the receiver, after which a stream has ended
LEAD_IN_DISTANCE = 60.0  # m of driving to which a stream's anchor is fitted
MIN_DISPLACEMENT = 3.0  # m; a shorter one may be noise
JITTER_MARGIN = 0.2  # s by which a fix may be late and still be in time for the twin
MAX_SLEW = 0.001  # s per step by which the schedule follows the receiver's clock
MAX_DURATION = 4 * 3600.0  # s; the datasets of a recording are held in memory


def wait_for_fixes(stream: Stream, distance: float, duration: float | None, timeout: float) -> None:
    """Wait for two fixes, then until the vehicle has driven `distance` (m) or the stream ends."""
    driven_distance, last_position, fix_count = 0.0, None, 0
    while True:
        stream.poll(POLL_INTERVAL)
        for fix in stream.fixes[fix_count:]:
            last_position = last_position or fix.position
            step = abs(compute_displacement(last_position, fix.position, stream.is_geographic))
            if step > MIN_DISPLACEMENT:
                driven_distance, last_position = driven_distance + step, fix.position
        fix_count, has_timed_out = len(stream.fixes), stream.has_timed_out(monotonic(), timeout)
        if fix_count:
            elapsed = stream.fixes[-1].time - stream.fixes[0].time
            if (
                has_timed_out
                or driven_distance >= distance
                or elapsed >= (duration or MAX_DURATION)
            ):
                return
        elif has_timed_out:
            raise TimeoutError(
                f"{stream.name} gave fewer than two fixes in {timeout:g} s "
                f"({stream.sentence_count} sentences received; {stream.describe_faults()}). Check "
                "the sender and the baud rate; udp://:PORT listens on loopback only, "
                "udp://0.0.0.0:PORT on every interface"
            )


class Pacer:
    """Schedules 10 Hz steps from the receiver's `start_time`. `end_reason` is why they stopped.

    In real time the steps run `delay` behind a stream, so that the twin knows its next fix. Steps
    that were due before the run began are computed without pacing.

    As a context manager it hides the existing objects from the garbage collector, which would
    otherwise scan them in the middle of a step.
    """

    def __init__(
        self,
        buffers: list[MeasurementBuffer],
        start_time: float,
        realtime: bool,
        duration: float | None,
        delay: float | None,
        timeout: float | None,
    ) -> None:
        self._streams = [each for each in buffers if isinstance(each, Stream) and each.is_live]
        self._start_time, self._realtime = start_time, realtime
        log_ends = [each.fixes[-1].time - start_time for each in buffers if not each.is_live]
        self.end_time = min([*log_ends, duration or math.inf])
        if MAX_DURATION < self.end_time < math.inf:
            raise ValueError(
                f"the drive lasts {self.end_time:.0f} s, and the limit is {MAX_DURATION:.0f} s: "
                "give a shorter duration, or split the log"
            )
        self.delay = 0.0
        if realtime and self._streams:
            fix_interval = max(stream.compute_interval() for stream in self._streams)
            self.delay = fix_interval + JITTER_MARGIN if delay is None else delay
        self._timeout = timeout or (math.inf if duration and realtime else STREAM_TIMEOUT)
        self.end_reason = "log ended" if log_ends else "limit"
        if self.end_time == duration:
            self.end_reason = "duration"

    def __enter__(self) -> Self:
        self._was_frozen = gc.get_freeze_count() > 0
        gc.freeze()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_frozen:
            gc.unfreeze()

    def iterate_steps(self, catch_up: bool = True) -> Iterator[tuple[float, float | None]]:
        """Yield each step's time, and its due time on `time.monotonic` if it is paced."""
        self._poll(0)
        start = monotonic()
        origin = self._estimate_origin() if self._streams else start
        backlog = max(start - origin, 0.0) if self._realtime else 0.0
        is_catching_up = catch_up and backlog > 0
        for step in count(0 if catch_up else math.ceil(backlog * FRAME_RATE)):
            time = step / FRAME_RATE
            if time > min(self.end_time, MAX_DURATION) + TIME_TOLERANCE:
                return
            if self._realtime and self._streams:
                origin += max(-MAX_SLEW, min(self._estimate_origin() - origin, MAX_SLEW))
            due_time = origin + time
            # Steps that were due after the start have deadlines, even if the backlog remains.
            is_catching_up &= due_time < min(monotonic(), start + backlog + STEP_LENGTH)
            self._poll(0)
            while not self._has_timed_out(time) and not self._is_ready(time, due_time):
                self._poll(due_time - monotonic() if self._realtime else POLL_INTERVAL / 10)
            if self._has_timed_out(time):
                self.end_reason = "silence"
                return
            yield time, due_time if self._realtime and not is_catching_up else None

    def _estimate_origin(self) -> float:
        """Return the due time of step 0, from the recent fix with the shortest transit time."""
        offsets = (min(f.arrival_time - f.time for f in s.fixes[-20:]) for s in self._streams)
        return self._start_time + max(offsets) + self.delay

    def _find_lagging_streams(self, time: float) -> list[Stream]:
        receiver_time = self._start_time + time - TIME_TOLERANCE
        return [stream for stream in self._streams if stream.fixes[-1].time < receiver_time]

    def _is_ready(self, time: float, due_time: float) -> bool:
        return monotonic() >= due_time if self._realtime else not self._find_lagging_streams(time)

    def _has_timed_out(self, time: float) -> bool:
        streams = self._find_lagging_streams(time)
        return any(stream.has_timed_out(monotonic(), self._timeout) for stream in streams)

    def _poll(self, wait_duration: float) -> None:
        if wait_duration > 0:
            sleep(min(wait_duration, POLL_INTERVAL))
        for stream in self._streams:
            stream.poll(0)
