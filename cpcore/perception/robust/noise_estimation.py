"""Learn the detectors' noise online, as factors on the stated or assumed variances.

The scatter between agents that detect one track gives the total error. The change of each agent's
residual from one report to the next gives its white part, the jitter. The rest persists over time.
"""

import math

import numpy as np

from cpcore.datatypes.detections import (
    LINK_SLOTS,
    MIN_POSITION_SIGMA,
    MISS_COUNT,
    RESIDUAL_X,
    RESIDUAL_Y,
    SERIAL,
    UNKNOWN_SPEED_VARIANCE,
    Agents,
    Detection,
    Detections,
    Track,
    Tracks,
    compute_axis_difference,
    compute_point_variance,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.timestamps import TIME_EPSILON
from cpcore.utils.validation import FloatArray

NOISE_STATISTICS_SHAPE = 5, 2
POSITION, HEADING, SIZE, SPEED, JITTER = range(5)
SUM, COUNT = range(2)  # Of squared residuals in units of the stated variance; degrees of freedom.

PRIOR_COUNT = 4.0  # The weight of a stated variance, until there are many more residuals.
AGENT_PRIOR_COUNT = 20.0  # The weight of all agents' jitter in the estimate for one.
MAX_RESIDUAL = 9.0  # A residual counts as at most this many variances.
MIN_FREEDOM = 0.1  # A detection with fewer degrees of freedom defines its track.
MIN_JITTER_FRACTION = 0.06  # Of the persistent variance. Fitted on V2V4Real's training split.
TYPICAL_RANGE = 20.0  # m; converts a heading error into a displacement
# The following three are fitted on V2V4Real's training split. In one agent's own frame, most of the
# disagreement is the others' pose error, and that agent's persistent variance is this fraction:
REFERENCE_BIAS_FRACTION = 0.25
# A pose is corrected if its stated variance, or its squared correction, exceeds these multiples of
# the persistent variance; fully at twice as much.
MIN_POSE_VARIANCE_RATIO = 2.0
MIN_CORRECTION_RATIO = 40.0


@shared
def _estimate_factor(statistics: FloatArray, row: int, assumed: float) -> float:
    """Return the ratio of the observed variance to the stated one."""
    count = statistics[row, COUNT]
    prior = PRIOR_COUNT * math.exp(-count / (2 * PRIOR_COUNT))
    return min(max((prior * assumed + statistics[row, SUM]) / (prior + count), 0.01), 25.0)


@kernel
def apply_noise_model(stated: Detections, agents: Agents, statistics: FloatArray) -> Detections:
    """Return the detections with the learned variances and `is_new`; advance `measurement_time`."""
    position = _estimate_factor(statistics, POSITION, 1.0)
    heading = _estimate_factor(statistics, HEADING, 1.0)
    size, speed = _estimate_factor(statistics, SIZE, 1.0), _estimate_factor(statistics, SPEED, 1.0)
    jitter = _estimate_factor(statistics, JITTER, position)
    bias = max(position - jitter, 0.0)
    detections = np.empty(len(stated), stated.dtype)
    for i in range(len(stated)):
        detections[i] = stated[i]
        d, agent = detections[i], agents[stated[i].agent]
        last_time = agent.previous_time if d.body else agent.measurement_time
        d.is_new = d.time > last_time + TIME_EPSILON
        if d.body:
            continue
        white = agent.jitter_sum + AGENT_PRIOR_COUNT * jitter
        white = max(white / (agent.jitter_count + AGENT_PRIOR_COUNT), MIN_JITTER_FRACTION * bias)
        d.noise_variance = max(white * d.variance, MIN_POSITION_SIGMA**2)
        d.bias_variance = bias * d.variance
        if agent.is_reference and len(agents) > 1:
            d.bias_variance *= REFERENCE_BIAS_FRACTION
        d.variance = d.noise_variance + d.bias_variance
        # An agent whose positions jitter more than the others' is less accurate in every respect.
        scale = (white + bias) / (jitter + bias)
        d.yaw_variance *= heading * scale
        d.size_variance *= size * scale
        if d.speed_variance < UNKNOWN_SPEED_VARIANCE:
            d.speed_variance = min(d.speed_variance * speed * scale, UNKNOWN_SPEED_VARIANCE / 2)
    for i in range(len(stated)):
        if not stated[i].body:
            agent = agents[stated[i].agent]
            agent.measurement_time = max(agent.measurement_time, stated[i].time)
    return detections


@kernel
def update_noise_model(
    stated: Detections,
    detections: Detections,
    labels: np.ndarray,
    tracks: Tracks,
    agents: Agents,
    statistics: FloatArray,
) -> None:
    """Add the residuals of the new `detections`, at the step's time, about their updated tracks."""
    for i in range(len(detections)):
        d, track, agent = detections[i], tracks[labels[i]], agents[detections[i].agent]
        if d.body or not d.is_new:
            continue
        if track.detection_count > 1:
            _add_residuals(statistics, stated[i], d, track)
        link, dx, dy = track.links[int(agent.serial) % LINK_SLOTS], d.x - track.x, d.y - track.y
        freedom = 1 - track.noise_variance / d.noise_variance
        if link[SERIAL] == agent.serial and link[MISS_COUNT] == 0 and freedom > MIN_FREEDOM:
            change = ((dx - link[RESIDUAL_X]) ** 2 + (dy - link[RESIDUAL_Y]) ** 2) / 4
            square = min(change, MAX_RESIDUAL * d.noise_variance) / stated[i].variance
            agent.jitter_sum += square
            agent.jitter_count += freedom
            statistics[JITTER, SUM] += square
            statistics[JITTER, COUNT] += freedom
        link[SERIAL], link[MISS_COUNT] = agent.serial, 0.0
        link[RESIDUAL_X], link[RESIDUAL_Y] = dx, dy


@shared
def _add_residuals(statistics: FloatArray, stated: Detection, d: Detection, track: Track) -> None:
    squares = (
        ((d.x - track.x) ** 2 + (d.y - track.y) ** 2) / 2,
        compute_axis_difference(d.yaw, track.yaw) ** 2,
        ((d.length - track.length) ** 2 + (d.width - track.width) ** 2) / 2,
        ((d.vx - track.vx) ** 2 + (d.vy - track.vy) ** 2) / 2,
    )
    units = stated.variance, stated.yaw_variance, stated.size_variance, stated.speed_variance
    own = d.variance, d.yaw_variance, d.size_variance, d.speed_variance
    fitted = track.variance, track.yaw_variance, track.size_variance, track.speed_variance
    for row in range(SPEED + 1):
        freedom = 1 - fitted[row] / own[row]
        if freedom > MIN_FREEDOM and units[row] < UNKNOWN_SPEED_VARIANCE:
            square = min(squares[row], MAX_RESIDUAL * freedom * own[row])
            statistics[row, SUM] += square / units[row]
            statistics[row, COUNT] += freedom


@kernel
def compute_correction_gains(
    covariances: FloatArray, shifts: FloatArray, stated: Detections, statistics: FloatArray
) -> FloatArray:
    """Return the fraction (a,) of each of `shifts` to apply, given the reported `covariances`.

    Alignment cannot tell a pose error from persistent detection errors. So a pose stays as reported
    while both its stated error and its correction are small compared with those. The jitter counts
    twice here, so that the estimate's own error never disables alignment under white noise.
    """
    position = _estimate_factor(statistics, POSITION, 1.0)
    factor = max(position - 2 * _estimate_factor(statistics, JITTER, position), 0.0)
    bias, gains = 1e-12, np.empty(len(shifts))
    for i in range(len(stated)):
        bias += factor * stated[i].variance / len(stated)
    for a in range(len(shifts)):
        variance = compute_point_variance(covariances[a], TYPICAL_RANGE, 0.0)
        square = shifts[a, 0] ** 2 + shifts[a, 1] ** 2 + (TYPICAL_RANGE * shifts[a, 2]) ** 2
        ratio = max(variance / MIN_POSE_VARIANCE_RATIO, square / MIN_CORRECTION_RATIO) / bias
        gains[a] = min(max(ratio - 1, 0.0), 1.0)
    return gains
