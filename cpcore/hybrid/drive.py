"""The real vehicle in the scene: its twin, which is ground truth, and its filter's inputs."""

import cmath
import math
from bisect import bisect_right

import numpy as np

from cpcore.hybrid.anchor import Anchor
from cpcore.hybrid.measurement_buffer import TIME_TOLERANCE, MeasurementBuffer, get_time
from cpcore.hybrid.odometry import Odometry, validate_motion
from cpcore.hybrid.twin import Twin
from cpcore.hybrid.vehicle import Vehicle
from cpcore.utils.validation import FloatArray
from cpcore.world.timeline import Frame

EGO_ID = "real"  # the twin's name among the actors
INPUTS = ("time", "x", "y", "speed", "steering")  # in the scene's frame; a sixth column is the σ
CUSP_SPEED = 0.5  # m/s; tells the filter of a gear change when no speed is measured
MAX_SAMPLE_GAP = 1.5  # s across which odometry is interpolated
ODOMETRY_FAULTS = ("bad_speed", "bad_steering")


class Drive:
    """Time 0 is `start_time` on the receiver's clock: the first with both a fix and a reference."""

    def __init__(
        self, vehicle: Vehicle, buffer: MeasurementBuffer, truth: MeasurementBuffer, anchor: Anchor
    ) -> None:
        self._vehicle, self._buffer, self._truth, self._anchor = vehicle, buffer, truth, anchor
        self._twin = Twin(truth, anchor)
        self.start_time = max(buffer.fixes[0].time, truth.fixes[0].time)
        self._consumed_time = -math.inf  # The filter has had all measurements up to this time.
        self._speed_time, self._is_reverse = -math.inf, False  # as last given to the filter
        self._revisions: dict[MeasurementBuffer, int] = {}
        self._odometry: Odometry
        self._validate_buffers()
        self._twin.add_new_fixes()  # A long log must not delay the first step.

    def get_twin(self, time: float) -> tuple[Frame, bool]:
        """Return the twin as a frame of one actor, and whether `time` is in a gap of its fixes."""
        self._validate_buffers()
        point, yaw, velocity, is_in_gap = self._twin.interpolate(self.start_time + time)
        center = point - cmath.rect(self._vehicle.antenna, yaw)
        box = np.array([[center.real, center.imag, yaw, *self._vehicle.size]])
        velocities = np.array([[velocity.real, velocity.imag]])
        return Frame(time, (EGO_ID,), np.array(["car"]), box, velocities), is_in_gap

    def take_inputs(self, time: float) -> FloatArray:
        """Return the (n, 6) measurements up to `time` that have not been returned before."""
        self._validate_buffers()
        buffer, anchor, odometry = self._buffer, self._anchor, self._odometry
        # A fix that arrives late is still used, for its own time.
        newest_time = buffer.fixes[-1].time if buffer.is_live else math.inf
        limits = self._consumed_time, min(self.start_time + time + TIME_TOLERANCE / 10, newest_time)
        self._consumed_time = limits[1]
        rows = []
        for index in range(*odometry.times.searchsorted(limits, "right")):
            sample_time, (speed, steering) = odometry.times[index], odometry.values[index].tolist()
            if sample_time >= self.start_time:
                for channel in np.flatnonzero(odometry.is_rejected[index]):
                    buffer.faults.append((float(sample_time), ODOMETRY_FAULTS[channel]))
            if not math.isnan(speed):
                self._speed_time, self._is_reverse = sample_time, speed < 0
            elif math.isnan(steering):
                continue
            steering = -steering if anchor.mirror else steering
            rows.append((sample_time, math.nan, math.nan, speed, steering, math.nan))
        start, stop = (bisect_right(buffer.fixes, limit, key=get_time) for limit in limits)
        for fix in buffer.fixes[start:stop]:
            point, speed = anchor.transform(fix.position, buffer.is_geographic), math.nan
            if fix.is_reverse != self._is_reverse and fix.time > self._speed_time + MAX_SAMPLE_GAP:
                self._is_reverse, speed = fix.is_reverse, (-1 if fix.is_reverse else 1) * CUSP_SPEED
            rows.append((fix.time, point.real, point.imag, speed, math.nan, fix.sigma))
        inputs = np.array(sorted(rows, key=lambda row: row[0])).reshape(-1, len(INPUTS) + 1)
        inputs[:, 0] = np.minimum(inputs[:, 0] - self.start_time, time)
        inputs[:, 3::2] *= anchor.scale
        return inputs

    def _validate_buffers(self) -> None:
        """Validate each log once, and a stream whenever it has grown."""
        for buffer in self._truth, self._buffer:
            if self._revisions.get(buffer) != buffer.revision:
                self._revisions[buffer] = buffer.revision
                odometry = validate_motion(buffer, self._vehicle.wheelbase, self._consumed_time)
                if buffer is self._buffer:
                    self._odometry = odometry
