"""Split a receiver's total error into white noise and a slow bias, online.

A bias cannot be observed, but white noise can: it is the residual of three consecutive fixes
against the shape of the path that odometry measured. The rest of the total variance is the bias.
The filter then tracks position + bias, and the bias variance is added to its covariance.
"""

import cmath
import math
from typing import Any

import numpy as np

from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

ERROR_STATE = np.dtype(
    [
        ("default_sigma", np.float64),  # m per axis, for a fix without its own standard deviation
        ("correlation_time", np.float64),  # s; 0 is white noise, NaN is unknown
        ("wheelbase", np.float64),  # m
        ("time", np.float64),  # s, of the last row
        ("sample_count", np.float64),  # of independent residuals in `white_fraction`
        ("white_fraction", np.float64),  # mean squared residual over the total variance
        ("bias_variance", np.float64),  # m² per axis, at the last fix
        ("fix_count", np.float64),
        ("is_fix_new", np.float64),
        ("is_converged", np.float64),  # 1 while the filter's own residuals are used
        # The last two fixes, oldest first: s, m as x + iy, and m² per axis.
        ("fix_times", np.float64, 2),
        ("fixes", np.complex128, 2),
        ("variances", np.float64, 2),
        # Dead reckoning between those fixes and since the last, in m. NaN without a speed.
        ("displacements", np.complex128, 2),
        ("heading", np.float64),  # rad, in the arbitrary frame of `displacements`
    ]
)

DEFAULT_CORRELATION_TIME = 15.0  # s; at the short end of real receivers' 10 to 120 s
MAX_SAMPLE_COUNT = 1000.0  # older residuals are forgotten exponentially
SAMPLES_PER_DEGREE = 35 / 18  # overlapping second differences per independent sample
MAX_RESIDUAL = 12.0  # squared and normalized; white noise exceeds it 6 times in a million
MAX_STRAIGHT_INTERVAL = 0.3  # s between fixes, up to which a turn adds little to the residual
MAX_CONVERGED_FRACTION = 0.15  # of the filter's variance to the total one
MIN_WHITE_FRACTION = 1e-3
WHITE_PRIOR_ODDS = 1.0  # of purely white noise against a bias of any size
MIN_HELD_SPEED = 1.0  # m/s; above it, a repeated fix is a logger's copy of the last one


@shared
def integrate_odometry(state: Any, time: float, speed: float, steering: float) -> None:
    """Advance the dead reckoning to `time`. An unmeasured `steering` counts as straight."""
    distance = speed * (time - state.time)
    turn = distance * math.tan(steering) / state.wheelbase
    turn = 0.0 if math.isnan(turn) else turn
    state.displacements[1] += distance * cmath.rect(1.0, state.heading + turn / 2)
    state.heading += turn
    state.time = time


@shared
def update_white_fraction(state: Any, fix: complex, variance: float, has_steering: bool) -> None:
    """Add the residual of `fix` and the two before it. Heading and speed scale cancel in it."""
    first, second = state.displacements[0], state.displacements[1]
    if not abs(first) + abs(second) > 0:  # Without odometry, assume a constant velocity.
        first = complex(state.fix_times[1] - state.fix_times[0])
        second = complex(state.time - state.fix_times[1])
    residual = first * (fix - state.fixes[1]) - second * (state.fixes[1] - state.fixes[0])
    expected = abs(first) ** 2 * variance + abs(second) ** 2 * state.variances[0]
    expected += abs(first + second) ** 2 * state.variances[1]
    square, weight = abs(residual) ** 2, 1.0
    direction = (fix - state.fixes[0]) * (first + second)
    if not has_steering and state.time - state.fix_times[1] > MAX_STRAIGHT_INTERVAL and direction:
        # An unmeasured turn adds to the lateral residual, so only the longitudinal one is used.
        square, weight = (residual * direction.conjugate()).real ** 2 / abs(direction) ** 2, 0.5
    add_sample(state, square / (2 * weight * expected + 1e-300), weight / SAMPLES_PER_DEGREE)


@shared
def add_sample(state: Any, sample: float, degrees: float) -> None:
    """Add a normalized squared residual that is worth `degrees` independent samples."""
    if sample < MAX_RESIDUAL:
        state.sample_count = min(state.sample_count + degrees, MAX_SAMPLE_COUNT)
        state.white_fraction += degrees * (sample - state.white_fraction) / state.sample_count


@shared
def finish_row(state: Any, pose: FloatArray, covariance: FloatArray) -> None:
    """Take the filter's estimate after a row, and add the bias variance to `covariance`.

    A filter that averages many fixes leaves independent residuals, which are twice as efficient.
    """
    if state.is_fix_new and state.variances[1] > 0:
        fraction = (covariance[0, 0] + covariance[1, 1]) / (2 * state.variances[1])
        if state.is_converged:
            residual = state.fixes[1] - complex(pose[0], pose[1])
            add_sample(state, abs(residual) ** 2 / (2 * state.variances[1]) + fraction, 1.0)
        state.is_converged = fraction < MAX_CONVERGED_FRACTION and state.white_fraction > 0.5
    state.is_fix_new = False
    covariance[0, 0] += state.bias_variance
    covariance[1, 1] += state.bias_variance


@shared
def estimate_bias_fraction(state: Any) -> float:
    """Return the fraction of the total variance that is bias, weighted by its probability."""
    if state.sample_count == 0:
        return 0.0
    white = min(max(state.white_fraction, MIN_WHITE_FRACTION), 1.0)
    if state.correlation_time > 0:
        return 1 - white
    # The mean squared residual is gamma distributed. Laplace's approximation gives the odds.
    degrees = state.sample_count
    likelihood_ratio = math.exp(-degrees * (white - 1 - math.log(white)))
    white_odds = WHITE_PRIOR_ODDS * likelihood_ratio * math.sqrt(degrees / math.tau) / white
    return (1 - white) / (1 + white_odds)


@shared
def split_error(
    state: Any, time: float, fix: complex, speed: float, steering: float, sigma: float
) -> tuple[float, float]:
    """Take one row; return the fix's white σ (m) and the bias's variance since the last fix (m²).

    `sigma` is the fix's total error per axis, or NaN for `state.default_sigma`.
    """
    sigma = state.default_sigma if math.isnan(sigma) else sigma
    if state.correlation_time == 0:
        return sigma, 0.0
    integrate_odometry(state, time, speed, steering)
    interval, variance = time - state.fix_times[1], sigma**2
    is_held = fix == state.fixes[1] and (interval == 0 or abs(speed) > MIN_HELD_SPEED)
    if cmath.isnan(fix) or (is_held and state.fix_count > 0):
        return sigma, 0.0
    if state.fix_count >= 2 and not state.is_converged and variance > 0:
        update_white_fraction(state, fix, variance, not math.isnan(speed + steering))
    bias_fraction = estimate_bias_fraction(state)
    state.bias_variance = bias_fraction * variance

    is_known = state.correlation_time > 0
    correlation_time = state.correlation_time if is_known else DEFAULT_CORRELATION_TIME
    drift = -2 * state.bias_variance * math.expm1(-max(interval, 0.0) / correlation_time)
    if not is_known:  # A random walk adds a third of its step's variance to the residuals.
        drift = min(drift, 3 * (1 - bias_fraction) * variance)
    drift += bias_fraction * (sigma - math.sqrt(state.variances[1])) ** 2  # The bias scales with σ.

    state.fix_count, state.is_fix_new = state.fix_count + 1, True
    state.fix_times[0], state.fix_times[1] = state.fix_times[1], time
    state.fixes[0], state.fixes[1] = state.fixes[1], fix
    state.variances[0], state.variances[1] = state.variances[1], variance
    state.displacements[0], state.displacements[1] = state.displacements[1], 0j
    return sigma * math.sqrt(1 - bias_fraction), drift
