"""Step 4 of the paper, on objects: predict the tracks, then update them with their detections.

One step calls `predict_tracks`, `data_association.assign_detections`, `update_tracks` and
`existence.update_existence`. The first returns a copy, so the previous step's table never changes.
"""

import math

import numpy as np

from cpcore.datatypes.detections import (
    NO_KIND,
    STATE_SIZE,
    UNKNOWN_SPEED_VARIANCE,
    Detection,
    Detections,
    Track,
    Tracks,
    compute_axis_difference,
    merge_detection,
)
from cpcore.perception.tracking.existence import DELETION_LOG_ODDS
from cpcore.perception.tracking.motion_model import (
    TURN_RATE,
    VX,
    VY,
    YAW,
    X,
    Y,
    initialize_filter,
    predict_filter,
    update_filter,
)
from cpcore.utils.angles import wrap_angle
from cpcore.utils.jit import kernel, shared

RESET_GATE = 16.0  # Detections that differ by this many variances replace the estimate.
SIMULTANEITY_TOLERANCE = 0.01  # s
SIZE_NOISE = 0.1  # m, the standard deviation that one second adds to a size
MAX_KIND_VOTES = 10.0
MAX_REVERSING_SPEED = 2.0  # m/s; a faster object faces the way it moves
# Persistent errors do not average out, so a detection counts less by as much as its persistent
# variance exceeds the least among the track's recent detections. That minimum grows by the first
# factor in each update. The others convert the excess. Fitted on V2V4Real's training split.
BIAS_GROWTH = 2.0
EXCESS_SIZE_VARIANCE = 0.1
EXCESS_YAW_VARIANCE = 0.05  # rad²/m²
MIN_BIAS_GROWTH = 1e-3  # m²
# The agents' pitch errors are not in their position variances. So the elevation moves towards the
# unweighted mean of the agents' values, with each residual clipped to this. Also fitted.
MAX_ELEVATION_RESIDUAL = 0.8  # m


@kernel
def predict_tracks(tracks: Tracks, time: float, memory: float) -> Tracks:
    """Return the tracks with their boxes at `time`, without the deleted ones.

    A track is deleted `memory` seconds after its latest detection, or below `DELETION_LOG_ODDS`.
    One with a single detection is deleted as soon as it is undetected and improbable.
    """
    predicted, count = np.empty(len(tracks), tracks.dtype), 0
    scratch = np.empty(1, tracks.dtype)
    for i in range(len(tracks)):
        track = tracks[i]
        min_log_odds = DELETION_LOG_ODDS if track.hit_count > 1 or track.detection_count else 0.0
        if track.time >= time - memory and track.log_odds >= min_log_odds:
            predicted[count] = scratch[0] = track
            predicted[count].detection_count = predicted[count].body = 0
            _predict_box(predicted[count], scratch[0], time)
            count += 1
    return predicted[:count]


@shared
def _predict_box(track: Track, scratch: Track, time: float) -> None:
    """Set the box of `track` by advancing the filter of `scratch`, its copy, to `time`."""
    state, covariance = scratch.state, scratch.covariance
    predict_filter(scratch, time - track.time)
    track.x, track.y, track.vx, track.vy = state[X], state[Y], state[VX], state[VY]
    yaw, track.yaw_variance = state[YAW], covariance[YAW, YAW]
    speed = track.vx * math.cos(yaw) + track.vy * math.sin(yaw)
    is_reversed = track.has_velocity and speed < -MAX_REVERSING_SPEED
    track.yaw = wrap_angle(yaw + math.pi if is_reversed else yaw)
    track.speed_variance = (covariance[VX, VX] + covariance[VY, VY]) / 2
    track.noise_variance = (covariance[X, X] + covariance[Y, Y]) / 2
    track.variance = track.noise_variance + track.bias_variance
    position = track.position_covariance
    position[0, 1] = position[1, 0] = covariance[X, Y]
    position[0, 0] = covariance[X, X] + track.bias_variance + track.frame_variance
    position[1, 1] = covariance[Y, Y] + track.bias_variance + track.frame_variance


@kernel
def update_tracks(tracks: Tracks, detections: Detections, labels: np.ndarray, time: float) -> None:
    """Apply the new detections, each at its own time, and set the tracks' boxes at `time`.

    `labels` gives each detection's row of `tracks`. A new track takes old detections too.
    """
    means = np.empty(len(tracks), detections.dtype)  # Of each track's latest detections.
    for row in range(len(tracks)):
        tracks[row].is_new = 0
    for i in range(len(detections)):
        d, row, track = detections[i], labels[i], tracks[labels[i]]
        if not d.is_new and track.hit_count:
            continue
        if not track.is_new:
            track.min_bias_variance = BIAS_GROWTH * track.min_bias_variance + MIN_BIAS_GROWTH
        track.min_bias_variance = min(track.min_bias_variance, d.bias_variance)
        if not track.is_new or d.time > means[row].time + SIMULTANEITY_TOLERANCE:
            means[row], track.is_new = d, 1
        elif d.time > means[row].time - SIMULTANEITY_TOLERANCE:
            mean = means[row]
            mean.bias_variance *= d.bias_variance / (mean.bias_variance + d.bias_variance + 1e-12)
            mean.frame_variance = min(mean.frame_variance, d.frame_variance)
            merge_detection(mean, d)
    for row in range(len(tracks)):
        if tracks[row].is_new:
            _prepare_filter(tracks[row], means[row])

    scratch, weighted = np.empty((STATE_SIZE + 3, STATE_SIZE)), np.empty(1, detections.dtype)
    for i in range(len(detections)):
        weighted[0], track = detections[i], tracks[labels[i]]
        d = weighted[0]
        if d.is_new or not track.hit_count:
            excess = d.bias_variance - track.min_bias_variance
            d.noise_variance += excess
            d.size_variance += EXCESS_SIZE_VARIANCE * excess
            d.yaw_variance += EXCESS_YAW_VARIANCE * excess
            update_filter(track.state, track.covariance, d, track.time - d.time, scratch)
            _update_attributes(track, d)
    for i in range(len(detections)):
        d, track = detections[i], tracks[labels[i]]
        residual, limit = d.elevation - track.elevation, MAX_ELEVATION_RESIDUAL
        if d.is_new and track.detection_count > 1 and not math.isnan(residual):
            track.elevation += min(max(residual, -limit), limit) / track.detection_count
    copies = np.empty(1, tracks.dtype)
    for row in range(len(tracks)):
        copies[0] = tracks[row]
        _predict_box(tracks[row], copies[0], time)


@shared
def _prepare_filter(track: Track, mean: Detection) -> None:
    """Advance a filter to the `mean` of its latest detections, and widen it if they conflict."""
    state, covariance = track.state, track.covariance
    track.bias_variance, track.frame_variance = mean.bias_variance, mean.frame_variance
    track.has_velocity = mean.speed_variance < UNKNOWN_SPEED_VARIANCE
    if track.hit_count == 0:
        initialize_filter(state, covariance, mean)
        track.time, track.size_variance = mean.time, 1e4
        return
    dt = max(mean.time - track.time, 0.0)
    predict_filter(track, dt)
    track.time, track.size_variance = track.time + dt, track.size_variance + SIZE_NOISE**2 * dt
    age = track.time - mean.time
    error = (mean.x + age * state[VX] - state[X]) ** 2 + (mean.y + age * state[VY] - state[Y]) ** 2
    if error > RESET_GATE * (mean.variance + covariance[X, X]):
        covariance[X, X] += error
        covariance[Y, Y] += error
    error = compute_axis_difference(mean.yaw, state[YAW] - age * state[TURN_RATE]) ** 2
    if error > RESET_GATE * (mean.yaw_variance + covariance[YAW, YAW]):
        covariance[YAW, YAW] += error
    error = (mean.vx - state[VX]) ** 2 + (mean.vy - state[VY]) ** 2
    if track.has_velocity and error > RESET_GATE * (mean.speed_variance + covariance[VX, VX]):
        covariance[VX, VX] += error
        covariance[VY, VY] += error
    error = (mean.length - track.length) ** 2 + (mean.width - track.width) ** 2
    if error > RESET_GATE * (mean.size_variance + track.size_variance):
        track.size_variance += error


@shared
def _update_attributes(track: Track, d: Detection) -> None:
    """Average the size, height and elevation, and take a majority vote on the kind."""
    gain = track.size_variance / (track.size_variance + d.size_variance)
    track.size_variance *= 1 - gain
    track.length += gain * (d.length - track.length)
    track.width += gain * (d.width - track.width)
    track.height = _blend_values(track.height, d.height, gain)
    position_gain = min(track.covariance[X, X] / d.noise_variance, 1.0)
    track.elevation = _blend_values(track.elevation, d.elevation, position_gain)
    if d.kind != NO_KIND:
        if track.kind_votes == 0:
            track.kind = d.kind
        vote = 1 if d.kind == track.kind else -1
        track.kind_votes = min(track.kind_votes + vote, MAX_KIND_VOTES)


@shared
def _blend_values(mean: float, value: float, gain: float) -> float:
    """Return `mean` moved towards `value`. If one of them is NaN, return the other."""
    if math.isnan(value):
        return mean
    return value if math.isnan(mean) else mean + gain * (value - mean)
