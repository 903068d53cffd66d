"""The real vehicle's estimate of its own pose, from the measurements so far."""

import math

import numpy as np

from cpcore.hybrid.drive import MAX_SAMPLE_GAP
from cpcore.hybrid.fix_quality import DEFAULT_GNSS_SIGMA
from cpcore.hybrid.vehicle import Vehicle
from cpcore.perception.localization.particle_filter import ParticleFilter
from cpcore.utils.validation import FloatArray
from cpcore.world.simulators.base import STEP_LENGTH

MAX_HOLD_DURATION = 0.25  # s for which a sample is extrapolated; then the filter estimates it
NOISE_STREAM, FILTER_STREAM = 1, 2  # keys of the random streams

# The filter has diverged if its residual exceeds this many GNSS σ throughout an interval, and has
# grown since the previous one. A jump of the fixes gives a constant residual. Assumed values.
DIVERGENCE_SIGMAS, DIVERGENCE_GROWTH = 4.0, 1.3
DIVERGENCE_INTERVAL = 0.9  # s
ODOMETRY_TIMEOUT = 4.0  # s for which odometry is then ignored


class OdometryChannel:
    """The last sample of the speed or of the steering angle."""

    def __init__(self) -> None:
        self.time, self.value = -math.inf, math.nan

    def get_value(self, time: float, max_age: float = MAX_HOLD_DURATION) -> float:
        """Return the last sample if it is at most `max_age` old at `time`, or else NaN."""
        return self.value if time - self.time <= max_age else math.nan

    def advance(self, start: float, end: float, sample: float) -> float:
        """Take the `sample` (or NaN) at time `end`; return the mean since `start`, or NaN."""
        if math.isnan(sample):
            return self.get_value(end)
        mean = sample if end - start <= MAX_HOLD_DURATION else math.nan
        if 0 < (gap := end - self.time) <= MAX_SAMPLE_GAP:
            mean = sample + (self.value - sample) * (end - start) / (2 * gap)
        self.time, self.value = end, sample
        return mean


class PoseEstimator:
    """The vehicle's particle filter, with `noise` metres per axis added to each fix.

    The filter advances only to measurements, and a copy predicts ahead of it. So a fix that
    arrives late is still used for its own time. A second filter runs without odometry, and
    replaces the first if wrong odometry, which noisy fixes hid from the checks, makes it diverge.
    """

    def __init__(
        self, vehicle: Vehicle, scale: float, noise: float, seed: int, particles: int
    ) -> None:
        self._filter = ParticleFilter(
            wheelbase=vehicle.wheelbase * scale,  # A scaled drive keeps its steering angles.
            speed_sigma=vehicle.speed_sigma * scale,
            steering_sigma=vehicle.steering_sigma,
            particles=particles,
            seed=(seed, FILTER_STREAM),
            gnss_correlation_time=vehicle.gnss_correlation_time,
        )
        self._fallback = self._filter.copy()
        self._residuals: list[complex] = []  # of the current interval
        self._last_residual, self._check_time, self._divergence_time = 0j, -math.inf, -math.inf
        self._vehicle, self._scale, self._noise = vehicle, scale, noise
        self._rng = np.random.default_rng((seed, NOISE_STREAM))
        self._predictor: ParticleFilter | None = None
        self._time = -math.inf
        self.last_fix = np.full(2, math.nan)  # with the added noise
        self._speed, self._steering = OdometryChannel(), OdometryChannel()

    def step(self, time: float, inputs: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        """Take rows of `Drive.take_inputs`; return the pose, covariance and speed at `time`."""
        for row in inputs.tolist():
            self._update(*row)
        time = max(time, self._time)
        self._predictor = self._predictor or self._filter.copy()
        pose, covariance = self._predictor.step(
            time, None, self._speed.get_value(time), self._steering.get_value(time)
        )
        if math.isnan(speed := self._speed.get_value(time, MAX_SAMPLE_GAP)):
            next_pose, _ = self._predictor.copy().step(time + STEP_LENGTH)
            dx, dy = next_pose[:2] - pose[:2]
            along = dx * math.cos(pose[2]) + dy * math.sin(pose[2])
            speed = math.copysign(math.hypot(dx, dy), along) / STEP_LENGTH
        dx, dy = (self._vehicle.antenna * f(pose[2]) for f in (math.cos, math.sin))
        jacobian = np.array([[1, 0, dy], [0, 1, -dx], [0, 0, 1]])
        return pose - (dx, dy, 0), jacobian @ covariance @ jacobian.T, speed

    def _update(
        self, time: float, x: float, y: float, speed: float, steering: float, sigma: float
    ) -> None:
        start, time = self._time, max(time, self._time)
        if self._vehicle.gnss_sigma is not None:
            sigma = self._vehicle.gnss_sigma * self._scale
        elif math.isnan(sigma):
            sigma = DEFAULT_GNSS_SIGMA * self._scale
        if time - self._divergence_time < ODOMETRY_TIMEOUT:
            speed = steering = math.nan
        fix, sigma = None, math.hypot(self._noise, sigma)
        if not math.isnan(x):
            fix = self.last_fix = self._rng.normal((x, y), self._noise)
        mean_speed = self._speed.advance(start, time, speed)
        mean_steering = self._steering.advance(start, time, steering)
        pose, _ = self._filter.step(time, fix, mean_speed, mean_steering, sigma)
        if time - start > MAX_HOLD_DURATION:  # Continue from the samples, not from their means.
            self._filter.step(time, None, speed, steering)
        if fix is not None:
            self._residuals.append(complex(*(fix - pose[:2])))
            if time - self._check_time > DIVERGENCE_INTERVAL:
                self._check_divergence(time, fix, sigma)
        self._time, self._predictor = time, None

    def _check_divergence(self, time: float, fix: FloatArray, sigma: float) -> None:
        """Update the fallback with `fix`, and switch to it if the filter has diverged."""
        fallback_pose, _ = self._fallback.step(time, fix, gnss_sigma=sigma)
        residual, limit = min(self._residuals, key=abs), DIVERGENCE_SIGMAS * sigma
        if (
            abs(residual) > limit
            and abs(self._last_residual) > limit / 2
            and (residual / self._last_residual).real > DIVERGENCE_GROWTH
            and math.dist(fix, fallback_pose[:2]) < limit / 2
        ):
            self._filter, self._divergence_time, residual = self._fallback.copy(), time, 0j
            self._speed, self._steering = OdometryChannel(), OdometryChannel()
        self._residuals, self._last_residual, self._check_time = [], residual, time
