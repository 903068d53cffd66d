"""Pacing, on a fake clock."""

import numpy as np
import pytest

from cpcore.hybrid import pacing
from cpcore.hybrid.gnss_simulation import format_gga
from cpcore.hybrid.measurement_buffer import Fix, MeasurementBuffer
from cpcore.hybrid.pose_estimator import PoseEstimator
from cpcore.hybrid.streams import Stream
from cpcore.hybrid.vehicle import Vehicle


class FakeClock:
    now = 1000.0

    def sleep(self, seconds):
        self.now += seconds + 1e-9


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(pacing, "monotonic", lambda: clock.now)
    monkeypatch.setattr(pacing, "sleep", clock.sleep)
    return clock


class ScriptedStream(Stream):
    """A stream that is never opened: the fix of each second arrives at a given time."""

    def __init__(self, clock, arrivals):
        super().__init__("udp://:1")
        self.clock, self.script = clock, sorted(arrivals.items())
        self.poll(0)

    def poll(self, timeout):
        while self.script and self.script[0][1] <= self.clock.now:
            second, arrival = self.script.pop(0)
            self._process_chunk(arrival, format_gga(second, 48, 11).encode())


def test_a_slow_step_delays_the_next_ones_but_not_the_schedule(clock):
    log = MeasurementBuffer("log")
    log.fixes = [Fix(50, (0, 0)), Fix(51, (0, 0))]
    start_times = []
    for time, due_time in pacing.Pacer([log], 50, True, None, None, None).iterate_steps():
        assert due_time == pytest.approx(1000 + time)
        start_times.append(clock.now - 1000)
        clock.now += 0.25 if time == 0.2 else 0.01
    assert start_times == pytest.approx(
        [0, 0.1, 0.2, 0.45, 0.46, 0.5, 0.6, 0.7, 0.8, 0.9, 1], abs=1e-6
    )


@pytest.mark.parametrize("rate", [1.0, 1.005, 0.995])
def test_the_next_fix_is_always_buffered_despite_clock_drift(clock, rate):
    stream = ScriptedStream(clock, {s: 999 + s * rate + 0.05 * (s % 3 == 2) for s in range(201)})
    clock.now += 0.01
    stream.poll(0)
    pacer = pacing.Pacer([stream], 0, True, 200, None, None)
    leads = [stream.fixes[-1].time - time for time, due_time in pacer.iterate_steps() if due_time]
    assert len(leads) == 2001 and min(leads) >= 0 and max(leads) < 1.5
    assert (pacer.delay, pacer.end_reason) == (1.2, "duration")


def test_a_backlog_is_computed_without_pacing_or_skipped(clock):
    def list_steps(**options):
        stream = ScriptedStream(clock, {s: clock.now - 10 + s for s in range(20)})
        return list(pacing.Pacer([stream], 0, True, 15, 1.05, None).iterate_steps(**options))

    assert [time for time, due_time in list_steps() if due_time is None] == [
        step / 10 for step in range(90)
    ]
    remaining_steps = list_steps(catch_up=False)
    assert remaining_steps[0][0] == 9 and all(due_time for _, due_time in remaining_steps)


def test_a_stall_does_not_stop_the_steps_and_a_timeout_ends_them(clock):
    stream = ScriptedStream(clock, {s: 999 + s for s in (0, 1, 2, 15, 16)})
    pacer = pacing.Pacer([stream], 0, True, None, None, None)
    lateness = [clock.now - due_time for _, due_time in pacer.iterate_steps()]
    assert max(lateness) < 1e-6 and pacer.end_reason == "silence"
    assert clock.now == pytest.approx(1015 + pacing.STREAM_TIMEOUT, abs=0.1)


def test_a_late_fix_counts_as_if_it_had_been_on_time():
    fixes = np.array([[t, 5.0 * t, 0, np.nan, np.nan, np.nan] for t in range(6)])
    poses = []
    for lag in (0, 4):
        estimator = PoseEstimator(Vehicle("log"), 1.0, 0.5, 0, 500)
        for step in range(56):
            pose, _, speed = estimator.step(step / 10, fixes[fixes[:, 0] * 10 + lag == step])
        poses.append(pose)
    np.testing.assert_allclose(poses[0], poses[1], atol=0.1)  # Predictions differ in their draws.
    assert poses[1][0] == pytest.approx(27.5, abs=1.5) and speed == pytest.approx(5, abs=1.5)
