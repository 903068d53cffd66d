"""Compensate for a moving reference frame: a rigid motion that all tracks share.

The frame moves if it is attached to a vehicle, or if it follows drifting pose estimates. Steady
motion becomes part of each track's velocity. What remains is an innovation common to all tracks,
which is estimated here by weighted least squares. Its prior variance is learned, so it is near 0
in a fixed frame.
"""

import math

import numpy as np

from cpcore.datatypes.detections import Detections, Tracks
from cpcore.perception.tracking.motion_model import VX, VY, YAW, X, Y
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

FRAME_ADAPTATION_TIME = 1.0  # s in which the statistics decay to 1/e
MIN_FRAME_DETECTIONS = 4
# A track takes part after this many updates, if its latest detection is this recent (s).
MIN_HIT_COUNT = 3
MAX_TRACK_AGE = 0.25
FRAME_OUTLIER_GATE = 9.0  # A detection whose innovation exceeds this many variances counts less.
TRANSLATION, ROTATION = range(2)  # Rows of the statistics, whose columns are a sum and a count.


@kernel
def compensate_frame_motion(
    tracks: Tracks, detections: Detections, labels: np.ndarray, statistics: FloatArray
) -> None:
    """Move the filters of `tracks` by their common innovation.

    `statistics` (2, 2) accumulates the variance of that motion.
    """
    rows = np.empty((len(detections), 5))  # Weight, position and innovation.
    count, total, center_x, center_y, shift_x, shift_y = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(len(detections)):
        d, track = detections[i], tracks[labels[i]]
        age, state = d.time - track.time, track.state
        if d.is_new and track.hit_count >= MIN_HIT_COUNT and abs(age) <= MAX_TRACK_AGE:
            dx, dy = d.x - state[X] - age * state[VX], d.y - state[Y] - age * state[VY]
            variance = d.noise_variance + track.detection_count * track.noise_variance
            weight = 1 / max(variance, (dx * dx + dy * dy) / FRAME_OUTLIER_GATE)
            rows[count, 0], rows[count, 1], rows[count, 2] = weight, d.x, d.y
            rows[count, 3], rows[count, 4] = dx, dy
            center_x, center_y = center_x + weight * d.x, center_y + weight * d.y
            shift_x, shift_y = shift_x + weight * dx, shift_y + weight * dy
            count, total = count + 1, total + weight
    if count < MIN_FRAME_DETECTIONS:
        return
    # About the weighted centroid, the translation and the rotation are independent.
    center_x, center_y = center_x / total, center_y / total
    shift_x, shift_y = shift_x / total, shift_y / total
    moment, inertia = 0.0, 1e-9
    for n in range(count):
        arm_x, arm_y = rows[n, 1] - center_x, rows[n, 2] - center_y
        moment += rows[n, 0] * (arm_x * rows[n, 4] - arm_y * rows[n, 3])
        inertia += rows[n, 0] * (arm_x * arm_x + arm_y * arm_y)
    gain = _update_gain(statistics[TRANSLATION], (shift_x**2 + shift_y**2) / 2, total)
    shift_x, shift_y, angle = gain * shift_x, gain * shift_y, moment / inertia
    angle *= _update_gain(statistics[ROTATION], angle * angle, inertia)

    cos, sin = math.cos(angle), math.sin(angle)
    for row in range(len(tracks)):
        state = tracks[row].state
        arm_x, arm_y = state[X] - center_x, state[Y] - center_y
        dx = shift_x + (cos - 1) * arm_x - sin * arm_y
        dy = shift_y + sin * arm_x + (cos - 1) * arm_y
        state[X], state[Y], state[YAW] = state[X] + dx, state[Y] + dy, state[YAW] + angle
        vx, vy = state[VX], state[VY]
        state[VX], state[VY] = cos * vx - sin * vy, sin * vx + cos * vy


@shared
def _update_gain(statistics: FloatArray, square: float, precision: float) -> float:
    """Return the Wiener gain of an estimate, after adding its `square` to the prior variance.

    The variance is the weighted mean of what the squares exceed their own noise by.
    """
    statistics[0] += precision * square - 1
    statistics[1] += precision
    prior_variance = max(statistics[0], 0.0) / statistics[1]
    return prior_variance * precision / (1 + prior_variance * precision)
