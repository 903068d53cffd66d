"""One step of the particle filter: predict from odometry, then gate and apply a fix.

Given a particle's headings, its position is linear and Gaussian. So each particle holds the mean of
a Kalman filter, and all share that filter's variance (Rao-Blackwellization). The additive position
noise is thereby integrated exactly instead of sampled, and the filter works down to exact fixes.

The batched sweep also compiles this module for CUDA, so it must not allocate arrays.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpcore.perception.localization.particles import (
    CURVATURE,
    NEGATIVE_LOG_WEIGHT,
    OFFSET,
    SCALE,
    SCRATCH_ROW,
    SPEED,
    STATE_SIZE,
    WEIGHT,
    Float32Array,
    compute_effective_sample_size,
    compute_pose_moments,
    compute_position_moments,
    compute_weighted_mean,
    copy_row,
    diffuse_row,
    fill_constant,
    fill_normal,
    initialize_particles,
    move_particles,
    recenter_particles,
    resample_particles,
    update_weights,
)
from cpcore.utils.jit import shared
from cpcore.utils.random_streams import derive_key, hash_counter
from cpcore.utils.validation import FloatArray

PARAMETERS = ("gnss_sigma", "wheelbase", "speed_sigma", "steering_sigma", "offset", "offset_sigma")
VARIABLES = (
    "time",  # s, of the last step
    "x",  # m, the origin of the particles' positions
    "y",
    "variance",  # m², per axis, of each particle's own position
    "speed",  # m/s, as last measured
    "curvature",  # 1/m, as last measured
    "is_speed_missing",  # 1 while each particle has its own speed
    "is_steering_missing",
    "last_fix_time",  # s, of the last accepted fix
    "odometer",  # m since the start
    "odometer_variance",  # m²; 0 once motion has been detected
    "time_since_scale_diffusion",  # s
    "accepted_count",  # fixes since the start; 0 means that the position is unknown
    "rejected_count",  # consecutive outliers
    "first_rejection_time",  # s
    "rejected_innovation_x",  # m, added to the reported uncertainty while fixes are rejected
    "rejected_innovation_y",
    "inflation_level",  # a decaying count of the inflations of the uncertainty
    "distance_since_inflation",  # m
)
# All that a filter keeps between steps, beside its particles.
FILTER_STATE = np.dtype(
    (
        np.record,
        [
            ("random_key", np.int64),
            ("random_counter", np.int64),
            *((name, np.float64) for name in PARAMETERS + VARIABLES),
            # Exponential moving averages of the innovations, as x + iy in standard deviations.
            ("fast_innovation_mean", np.complex128),
            ("slow_innovation_mean", np.complex128),
            ("resampling_scratch", np.float64, (STATE_SIZE, STATE_SIZE + 1)),
        ],
    ),
    align=True,
)

# Process noise beyond that of the odometry.
SCALE_SIGMA = 0.01  # of the speedometer's scale at the start
SCALE_RANDOM_WALK = 2e-4  # per √s
SLIP_PER_DISTANCE = 0.007  # m of position noise per √m driven
SLIP_PER_TURN = 0.1  # m of position noise per √rad turned
CURVATURE_NOISE_PER_INFLATION = 0.006  # 1/m
INFLATION_DECAY_TIME = 20.0  # s
POSITION_RANDOM_WALK = 0.003  # m per √s

# The motion model when speed or steering is not measured.
MAX_MODEL_SPEED = 70.0  # m/s
MIN_MODEL_SPEED = -2.0  # m/s; negative speeds mean standstill, which gives it a finite probability
INITIAL_SPEED_SIGMA = 15.0  # m/s
SPEED_RANDOM_WALK = 1.5  # m/s per √s
MAX_CURVATURE = 0.25  # 1/m
CURVATURE_RANDOM_WALK = 0.04  # 1/m per √s, at low speed
LATERAL_RANDOM_WALK = 2.0  # m/s² per √s, which limits the curvature's at high speed

# Outlier rejection.
OUTLIER_GATE = 25.0  # squared Mahalanobis distance; a valid fix exceeds it with probability 4e-6
GATE_MARGIN_SIGMA = 0.3  # m per axis; innovations of this order are attributed to the odometry
OUTLIER_TIMEOUT = 2.0  # s for which outliers are rejected before the jump is accepted
FAST_RATE, SLOW_RATE = 0.1, 0.015  # weights of the latest innovation in the moving averages
MAX_STEP_DURATION = 3600.0  # s; after a longer step the filter restarts
UNKNOWN_VARIANCE = 1e14  # m², the variance of a position anywhere on Earth


def create_filter_states(seeds: Sequence[Sequence[int]], **parameters: Any) -> np.ndarray:
    """Return one initial `FILTER_STATE` per seed. Each of `PARAMETERS` is one value or an array."""
    states = np.zeros(len(seeds), FILTER_STATE)
    states["random_key"] = [derive_key(*seed) for seed in seeds]
    for name in PARAMETERS:
        states[name] = parameters[name]
    return states


@shared
def step_filter(
    particles: Float32Array,
    state: Any,
    time: float,
    x: float,
    y: float,
    speed: float,
    steering: float,
) -> None:
    """Advance `particles` and the `FILTER_STATE` record `state` to `time`. NaN is not measured."""
    duration, state.time = time - state.time, time
    if duration > MAX_STEP_DURATION:
        state.accepted_count = 0
    if state.accepted_count:
        predict_motion(particles, state, duration, speed, steering)
        # A fix that a log repeats, at the same time or while driving, is no new measurement.
        is_repeated = x == state.x and y == state.y and (duration == 0 or abs(speed) > 1.0)
        if not math.isnan(x + y) and not (is_repeated and state.gnss_sigma):
            process_fix(particles, state, x, y)
    elif not math.isnan(x + y):
        restart_filter(particles, state, x, y)
    else:
        initialize_particles(particles)
        state.variance = UNKNOWN_VARIANCE


@shared
def write_estimate(
    particles: Float32Array, state: Any, pose: FloatArray, covariance: FloatArray
) -> None:
    """Write the current estimate to `pose` (3,) and `covariance` (3, 3)."""
    moments = compute_pose_moments(particles)
    rejected_x, rejected_y = state.rejected_innovation_x, state.rejected_innovation_y
    pose[0], pose[1], pose[2] = moments.x + state.x, moments.y + state.y, moments.yaw
    covariance[0, 0] = moments.xx + (state.variance + rejected_x**2)
    covariance[1, 1] = moments.yy + (state.variance + rejected_y**2)
    covariance[2, 2] = moments.yaw_variance
    covariance[0, 1] = covariance[1, 0] = moments.xy + rejected_x * rejected_y
    covariance[0, 2] = covariance[2, 0] = moments.x_yaw
    covariance[1, 2] = covariance[2, 1] = moments.y_yaw


@shared
def next_random_key(state: Any) -> int:
    """Return the next 32-bit key of the filter's random stream."""
    state.random_counter += 1
    return hash_counter(state.random_key, state.random_counter) & 0xFFFFFFFF


@shared
def restart_filter(particles: Float32Array, state: Any, x: float, y: float) -> None:
    """Start at the fix (`x`, `y`), with an unknown heading and speed."""
    initialize_particles(particles)
    fill_normal(particles[SCALE], 1.0, SCALE_SIGMA, next_random_key(state))
    fill_normal(particles[OFFSET], state.offset, state.offset_sigma, next_random_key(state))
    fill_constant(particles[SPEED], 0.0)
    diffuse_speed(particles, state, INITIAL_SPEED_SIGMA)
    fill_normal(particles[CURVATURE], 0.0, CURVATURE_RANDOM_WALK, next_random_key(state))
    state.x, state.y, state.variance = x, y, state.gnss_sigma**2
    state.accepted_count, state.rejected_count, state.last_fix_time = 1, 0, state.time
    state.rejected_innovation_x = state.rejected_innovation_y = 0
    state.fast_innovation_mean = state.slow_innovation_mean = 0
    state.inflation_level = state.distance_since_inflation = 0
    state.odometer, state.odometer_variance = 0, 1e-12


@shared
def diffuse_speed(particles: Float32Array, state: Any, sigma: float) -> None:
    diffuse_row(particles[SPEED], sigma, MIN_MODEL_SPEED, MAX_MODEL_SPEED, next_random_key(state))


@shared
def diffuse_scale(particles: Float32Array, state: Any, sigma: float) -> None:
    diffuse_row(particles[SCALE], sigma, 0.5, 2.0, next_random_key(state))


@shared
def predict_motion(
    particles: Float32Array, state: Any, duration: float, speed: float, steering: float
) -> None:
    """Move the particles by `duration` seconds. `speed` and `steering` are NaN if not measured."""
    is_speed_missing, is_steering_missing = math.isnan(speed), math.isnan(steering)
    state.is_speed_missing, state.is_steering_missing = is_speed_missing, is_steering_missing
    if is_speed_missing:
        mean_speed = max(compute_weighted_mean(particles[SPEED], particles[WEIGHT]), 0.0)
    else:
        state.speed, mean_speed = speed, abs(speed)
        fill_constant(particles[SPEED], mean_speed)
    # Fixes do not distinguish forward from reverse: without a speed, keep the last direction.
    direction = -1.0 if state.speed < (-4 * state.speed_sigma if is_speed_missing else 0.0) else 1.0
    curvature = 0.0
    if not is_steering_missing:
        state.curvature = math.tan(steering) / state.wheelbase
        curvature = abs(state.curvature)
        fill_constant(particles[CURVATURE], state.curvature)
    distance, distance_sigma = mean_speed * duration, state.speed_sigma * duration
    curvature_sigma = state.steering_sigma * (1 / state.wheelbase + state.wheelbase * curvature**2)
    curvature_sigma += state.inflation_level * CURVATURE_NOISE_PER_INFLATION
    turn_sigma = math.hypot(distance * curvature_sigma, distance_sigma * curvature)
    state.variance += distance_sigma**2 + POSITION_RANDOM_WALK**2 * duration
    if state.odometer_variance and not is_speed_missing:
        # The speedometer noise of a parked vehicle holds no information on its heading.
        state.odometer += speed * duration
        state.odometer_variance += distance_sigma**2
        if state.odometer**2 < OUTLIER_GATE * state.odometer_variance:
            return
        state.variance += (state.odometer - speed * duration) ** 2
    state.odometer_variance = 0

    # `move_particles` needs turns below one radian, and unmeasured inputs vary within a long step.
    min_count = max(distance * curvature, duration * 4 * (is_speed_missing or is_steering_missing))
    substep_count = int(math.ceil(min(max(min_count, 1.0), 1000.0)))  # noqa: RUF046  (CUDA: float)
    substep = duration / substep_count
    for _ in range(substep_count):
        if is_speed_missing:
            diffuse_speed(particles, state, SPEED_RANDOM_WALK * math.sqrt(substep))
        if is_steering_missing:
            rate = min(CURVATURE_RANDOM_WALK, LATERAL_RANDOM_WALK / (mean_speed**2 + 1e-9))
            sigma, key = rate * math.sqrt(substep), next_random_key(state)
            diffuse_row(particles[CURVATURE], sigma, -MAX_CURVATURE, MAX_CURVATURE, key)
        sigma = turn_sigma / math.sqrt(float(substep_count))
        move_particles(particles, direction * substep, sigma, next_random_key(state))
    state.time_since_scale_diffusion += duration
    if state.time_since_scale_diffusion > 0.95:  # The drift is slow enough for a 1 Hz update.
        sigma = SCALE_RANDOM_WALK * math.sqrt(state.time_since_scale_diffusion)
        diffuse_scale(particles, state, sigma)
        state.time_since_scale_diffusion = 0
    state.variance += distance * (SLIP_PER_DISTANCE**2 + SLIP_PER_TURN**2 * curvature)
    state.distance_since_inflation += distance
    state.inflation_level *= math.exp(-duration / INFLATION_DECAY_TIME)


@shared
def process_fix(particles: Float32Array, state: Any, x: float, y: float) -> None:
    """Apply the fix (`x`, `y`), unless it is an outlier."""
    mean_x, mean_y, xx, xy, yy = compute_position_moments(particles)
    east, north = x - state.x, y - state.y
    innovation = complex(east - mean_x, north - mean_y)
    variance = state.variance + state.gnss_sigma**2 + 1e-8
    gap = state.time - state.last_fix_time
    speed_margin = state.is_speed_missing * SPEED_RANDOM_WALK * min(gap, OUTLIER_TIMEOUT) ** 2
    gate_variance = variance + (GATE_MARGIN_SIGMA + speed_margin) ** 2
    is_outlier = is_outside_gate(innovation, xx + gate_variance, xy, yy + gate_variance)
    if is_outlier and state.gnss_sigma > 0:
        if not state.rejected_count:
            state.first_rejection_time = state.time
        state.rejected_count += 1
        if state.rejected_count > state.accepted_count:  # The first fixes were the outliers.
            restart_filter(particles, state, x, y)
            return
        elapsed = state.time - state.first_rejection_time
        progress = min(elapsed / OUTLIER_TIMEOUT, (state.rejected_count - 1) / 2)
        if progress < 1:
            state.rejected_innovation_x = progress * innovation.real
            state.rejected_innovation_y = progress * innovation.imag
            return
    state.rejected_count = state.rejected_innovation_x = state.rejected_innovation_y = 0
    accepted_count = state.accepted_count + 1
    if is_outlier:  # A jump does not constrain the heading, so translate the particles to the fix.
        inflate_uncertainty(particles, state, abs(innovation))
        recenter_particles(particles, mean_x, mean_y, 0.0)
        east = north = 0.0
    elif not is_outside_gate(innovation, xx + 2 * variance, xy, yy + 2 * variance):
        monitor_innovations(particles, state, innovation, math.sqrt(variance + (xx + yy) / 2))
    elif state.is_speed_missing:  # The sampled motion was wrong: sample it again from the last fix.
        restart_filter(particles, state, state.x, state.y)
        predict_motion(particles, state, min(gap, MAX_STEP_DURATION), math.nan, math.nan)
    else:
        inflate_uncertainty(particles, state, abs(innovation))
    apply_fix(particles, state, east, north)
    state.x, state.y, state.accepted_count, state.last_fix_time = x, y, accepted_count, state.time


@shared
def is_outside_gate(innovation: complex, xx: float, xy: float, yy: float) -> bool:
    """Return whether the squared Mahalanobis length of `innovation` exceeds `OUTLIER_GATE`."""
    x, y = innovation.real, innovation.imag
    return (yy * x * x - 2 * xy * x * y + xx * y * y) / (xx * yy - xy * xy) > OUTLIER_GATE


@shared
def monitor_innovations(
    particles: Float32Array, state: Any, innovation: complex, sigma: float
) -> None:
    """Inflate the uncertainty if a moving average of the innovations is significantly non-zero."""
    state.fast_innovation_mean += FAST_RATE * (innovation / sigma - state.fast_innovation_mean)
    state.slow_innovation_mean += SLOW_RATE * (innovation / sigma - state.slow_innovation_mean)
    fast, slow = abs(state.fast_innovation_mean), abs(state.slow_innovation_mean)
    if fast**2 > OUTLIER_GATE * FAST_RATE / 2 or slow**2 > OUTLIER_GATE * SLOW_RATE / 2:
        inflate_uncertainty(particles, state, max(fast, slow) * sigma)


@shared
def inflate_uncertainty(particles: Float32Array, state: Any, error: float) -> None:
    """Allow for a position `error` (m). Repeated inflations also widen the heading and scale."""
    state.variance += error * error / 4
    angle = min(0.01 * 3.0**state.inflation_level, 2.0)
    angle *= min(state.distance_since_inflation / error, 1.0)
    move_particles(particles, 0.0, angle, next_random_key(state))
    diffuse_scale(particles, state, min(angle, 0.05))
    state.inflation_level = min(state.inflation_level + 1, 6.0)
    state.distance_since_inflation = 0
    state.fast_innovation_mean = state.slow_innovation_mean = 0


@shared
def apply_fix(particles: Float32Array, state: Any, east: float, north: float) -> None:
    """Weight the particles by the fix (`east`, `north`), then apply the Kalman update.

    If the full likelihood would leave too few effective particles, it is tempered: applied in
    fractions, with resampling in between.
    """
    count, gnss_variance = particles.shape[1], state.gnss_sigma**2
    variance = state.variance + gnss_variance + 1e-8
    row_count = STATE_SIZE if state.is_speed_missing or state.is_steering_missing else OFFSET + 1
    remaining = fraction = 1.0
    for _ in range(200):
        copy_row(particles[NEGATIVE_LOG_WEIGHT], particles[SCRATCH_ROW])
        update_weights(particles, east, north, fraction / variance)
        effective_size = compute_effective_sample_size(particles[WEIGHT])
        if effective_size < count / 5:
            copy_row(particles[SCRATCH_ROW], particles[NEGATIVE_LOG_WEIGHT])
            fraction /= 4
            continue
        if effective_size < count / 2:
            key = next_random_key(state)
            resample_particles(particles, row_count, key, state.resampling_scratch)
        remaining -= fraction
        fraction = min(4 * fraction, remaining)
        if remaining <= 0:
            break
    recenter_particles(particles, east, north, gnss_variance / variance)
    state.variance *= gnss_variance / variance
