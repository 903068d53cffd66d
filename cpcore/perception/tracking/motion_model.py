"""One track's extended Kalman filter, with a turn rate and an acceleration that decay."""

import math

import numpy as np

from cpcore.datatypes.detections import (
    MIN_SPEED_SIGMA,
    STATE_SIZE,
    UNKNOWN_SPEED_VARIANCE,
    Detection,
    Track,
    compute_axis_difference,
)
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

X, Y, VX, VY, YAW, TURN_RATE, ACCELERATION, CENTER_OFFSET = range(STATE_SIZE)
# CENTER_OFFSET is the distance by which a box's centre leads the point that has the reported
# velocity. Many sources report the rear axle's, and then the centre moves sideways in a turn.
INITIAL_CENTER_OFFSET = 0.6  # m; also its standard deviation
INITIAL_SPEED_SIGMA = 25.0  # m/s; in a moving frame, oncoming traffic has twice its speed
INITIAL_PEDESTRIAN_SPEED_SIGMA = 10.0  # m/s
INITIAL_TURN_RATE_SIGMA = 0.3  # rad/s
INITIAL_ACCELERATION_SIGMA = 1.2  # m/s²

MANEUVER_TIME = 4.0  # s in which a turn rate or an acceleration decays to 1/e
MAX_STEP = 0.25  # s, of a prediction
MAX_PEDESTRIAN_LENGTH = 1.2  # m; a shorter object may move in any direction, whatever its heading
OUTLIER_GATE = 16.0  # An innovation counts as at most this many variances.
# Process noise, as the standard deviation that one second adds.
POSITION_NOISE = 0.03  # m
SPEED_NOISE = 0.1  # m/s
PEDESTRIAN_SPEED_NOISE = 0.5  # m/s
YAW_NOISE = 0.01  # rad
PEDESTRIAN_YAW_NOISE = 0.5  # rad
TURN_RATE_NOISE = 0.3  # rad/s at REFERENCE_SPEED; a slower vehicle turns more slowly
REFERENCE_SPEED = 8.0  # m/s
ACCELERATION_NOISE = 0.8  # m/s²
# The error of retrodicting a state by one second, to the time of a late detection.
RETRODICTION_POSITION_SIGMA = 0.1  # m
RETRODICTION_SPEED_SIGMA = 0.25  # m/s
RETRODICTION_YAW_SIGMA = 0.03  # rad
# Detections without velocities may be in a moving frame, where objects also accelerate sideways.
# Their persistent error drifts, and the filter follows it. Fitted on V2V4Real's training split.
APPARENT_SPEED_NOISE = 0.5  # m/s
BIAS_DRIFT_RATE = 5.0  # 1/s, the variance that one second adds, relative to the persistent one


@shared
def initialize_filter(state: FloatArray, covariance: FloatArray, d: Detection) -> None:
    """Set a diffuse prior around detection `d`, to which `update_filter` must still apply `d`."""
    for i in range(STATE_SIZE):
        state[i] = 0.0
        for j in range(STATE_SIZE):
            covariance[i, j] = 0.0
    state[X], state[Y], state[VX], state[VY], state[YAW] = d.x, d.y, d.vx, d.vy, d.yaw
    covariance[X, X] = covariance[Y, Y] = 100.0**2
    covariance[VX, VX] = covariance[VY, VY] = INITIAL_PEDESTRIAN_SPEED_SIGMA**2
    covariance[YAW, YAW] = math.pi**2
    if d.length > MAX_PEDESTRIAN_LENGTH:
        covariance[VX, VX] = covariance[VY, VY] = INITIAL_SPEED_SIGMA**2
        state[CENTER_OFFSET] = INITIAL_CENTER_OFFSET
        covariance[CENTER_OFFSET, CENTER_OFFSET] = INITIAL_CENTER_OFFSET**2
        covariance[TURN_RATE, TURN_RATE] = INITIAL_TURN_RATE_SIGMA**2
        covariance[ACCELERATION, ACCELERATION] = INITIAL_ACCELERATION_SIGMA**2


@shared
def propagate_state(state: FloatArray, dt: float, jacobian: FloatArray) -> None:
    """Advance `state` by `dt` seconds, which may be negative, and write that step's Jacobian."""
    for i in range(STATE_SIZE):
        for j in range(STATE_SIZE):
            jacobian[i, j] = 1.0 if i == j else 0.0
    if dt == 0:
        return
    decay = math.exp(-max(dt, 0.0) / MANEUVER_TIME)
    span = MANEUVER_TIME * (1 - decay) if dt > 0 else dt
    cos, sin = math.cos(state[YAW]), math.sin(state[YAW])
    speed, gain = cos * state[VX] + sin * state[VY], state[ACCELERATION] * span
    if speed * (speed + gain) < 0:
        gain = -speed  # Braking stops a vehicle; it does not reverse it.
    angle = state[TURN_RATE] * span
    half_cos, half_sin = math.cos(angle / 2), math.sin(angle / 2)
    full_cos, full_sin = 1 - 2 * half_sin * half_sin, 2 * half_sin * half_cos
    vx, vy = state[VX] + gain / 2 * cos, state[VY] + gain / 2 * sin
    dx, dy = dt * (half_cos * vx - half_sin * vy), dt * (half_sin * vx + half_cos * vy)
    vx, vy = state[VX] + gain * cos, state[VY] + gain * sin
    vx, vy = full_cos * vx - full_sin * vy, full_sin * vx + full_cos * vy
    new_cos, new_sin = cos * full_cos - sin * full_sin, sin * full_cos + cos * full_sin
    offset, swing_x, swing_y = state[CENTER_OFFSET], new_cos - cos, new_sin - sin
    state[X] += dx + offset * swing_x
    state[Y] += dy + offset * swing_y
    state[VX], state[VY], state[YAW] = vx, vy, state[YAW] + angle
    state[TURN_RATE] *= decay
    state[ACCELERATION] *= decay

    jacobian[X, VX] = jacobian[Y, VY] = dt * half_cos
    jacobian[X, VY], jacobian[Y, VX] = -dt * half_sin, dt * half_sin
    jacobian[X, YAW], jacobian[Y, YAW] = -offset * swing_y, offset * swing_x
    jacobian[X, TURN_RATE] = -span * (dy / 2 + offset * new_sin)
    jacobian[Y, TURN_RATE] = span * (dx / 2 + offset * new_cos)
    jacobian[X, ACCELERATION], jacobian[Y, ACCELERATION] = dt * span / 2 * cos, dt * span / 2 * sin
    jacobian[X, CENTER_OFFSET], jacobian[Y, CENTER_OFFSET] = swing_x, swing_y
    jacobian[VX, VX] = jacobian[VY, VY] = full_cos
    jacobian[VX, VY], jacobian[VY, VX] = -full_sin, full_sin
    jacobian[VX, TURN_RATE], jacobian[VY, TURN_RATE] = -vy * span, vx * span
    jacobian[VX, ACCELERATION], jacobian[VY, ACCELERATION] = span * cos, span * sin
    jacobian[YAW, TURN_RATE] = span
    jacobian[TURN_RATE, TURN_RATE] = jacobian[ACCELERATION, ACCELERATION] = decay


@shared
def predict_filter(track: Track, dt: float) -> None:
    """Advance the `state` and the `covariance` of `track` by `dt` seconds."""
    state, covariance = track.state, track.covariance
    if dt == 0:
        return
    step_count = math.ceil(abs(dt) / MAX_STEP)
    jacobian, product = np.empty((STATE_SIZE, STATE_SIZE)), np.empty((STATE_SIZE, STATE_SIZE))
    for _ in range(step_count):
        _add_process_noise(track, abs(dt) / step_count / 2)
        propagate_state(state, dt / step_count, jacobian)
        _multiply_transposed(jacobian, covariance, product)
        _multiply_transposed(jacobian, product, covariance)
        _add_process_noise(track, abs(dt) / step_count / 2)


@shared
def _multiply_transposed(a: FloatArray, b: FloatArray, product: FloatArray) -> None:
    """Write a @ b.T into `product`."""
    for i in range(STATE_SIZE):
        for j in range(STATE_SIZE):
            total = 0.0
            for k in range(STATE_SIZE):
                total += a[i, k] * b[j, k]
            product[i, j] = total


@shared
def _add_process_noise(track: Track, dt: float) -> None:
    state, covariance = track.state, track.covariance
    speed_noise, yaw_noise = PEDESTRIAN_SPEED_NOISE, PEDESTRIAN_YAW_NOISE
    if track.length > MAX_PEDESTRIAN_LENGTH:
        speed = math.sqrt(state[VX] ** 2 + state[VY] ** 2)
        scale = 0.15 + min(speed / REFERENCE_SPEED, 1.0)
        speed_noise, yaw_noise = scale * SPEED_NOISE, scale * YAW_NOISE
        covariance[TURN_RATE, TURN_RATE] += (scale * TURN_RATE_NOISE) ** 2 * dt
        covariance[ACCELERATION, ACCELERATION] += ACCELERATION_NOISE**2 * dt
    position_rate, speed_rate = POSITION_NOISE**2, speed_noise**2
    if not track.has_velocity:
        position_rate += BIAS_DRIFT_RATE * track.min_bias_variance
        speed_rate += APPARENT_SPEED_NOISE**2
    covariance[YAW, YAW] += yaw_noise**2 * dt
    for axis in range(2):
        covariance[X + axis, X + axis] += position_rate * dt
        covariance[VX + axis, VX + axis] += speed_rate * dt


@shared
def update_filter(
    state: FloatArray, covariance: FloatArray, d: Detection, age: float, scratch: FloatArray
) -> None:
    """Apply a detection made `age` seconds before the time of `state`, one component at a time.

    `scratch` is (STATE_SIZE + 3, STATE_SIZE).
    """
    jacobian, prior = scratch[:STATE_SIZE], scratch[STATE_SIZE]
    past, cross = scratch[STATE_SIZE + 1], scratch[STATE_SIZE + 2]
    for i in range(STATE_SIZE):
        prior[i] = past[i] = state[i]
    propagate_state(past, -age, jacobian)
    # Velocity is applied along and across the heading, since a vehicle measures only the former.
    cos, sin = math.cos(d.yaw), math.sin(d.yaw)
    for j in range(STATE_SIZE):
        east, north = jacobian[VX, j], jacobian[VY, j]
        jacobian[VX, j], jacobian[VY, j] = cos * east + sin * north, cos * north - sin * east
    east, north = d.vx - past[VX], d.vy - past[VY]
    innovations = (
        d.x - past[X],
        d.y - past[Y],
        cos * east + sin * north,
        cos * north - sin * east,
        compute_axis_difference(d.yaw, past[YAW]),
    )
    position = d.noise_variance + (RETRODICTION_POSITION_SIGMA * age * age) ** 2
    position += POSITION_NOISE**2 * age
    speed = (RETRODICTION_SPEED_SIGMA * age) ** 2
    noises = (
        position,
        position,
        speed + (MIN_SPEED_SIGMA**2 if d.body else d.speed_variance),
        speed + d.speed_variance,
        d.yaw_variance + (RETRODICTION_YAW_SIGMA * age) ** 2,
    )
    for row in range(YAW + 1):
        if VX <= row <= VY and d.speed_variance >= UNKNOWN_SPEED_VARIANCE:
            continue
        innovation, variance = innovations[row], noises[row]
        for i in range(STATE_SIZE):
            cross[i] = 0.0
        for j in range(STATE_SIZE):
            if jacobian[row, j] != 0:
                innovation -= jacobian[row, j] * (state[j] - prior[j])
                for i in range(STATE_SIZE):
                    cross[i] += covariance[j, i] * jacobian[row, j]
        for i in range(STATE_SIZE):
            variance += jacobian[row, i] * cross[i]
        precision = 1 / max(variance, innovation * innovation / OUTLIER_GATE)
        for i in range(STATE_SIZE):
            gain = cross[i] * precision
            state[i] += gain * innovation
            for j in range(STATE_SIZE):
                covariance[i, j] -= gain * cross[j]
