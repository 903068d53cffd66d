"""Detect a frozen sensor from one agent's own reports: its objects repeat in the agent's frame.

A static scene also repeats, if the detector has no noise. So a repetition is a fault only if the
reported velocities imply motion, or if the detector's sizes varied in almost every earlier report.
"""

import math

import numpy as np

from cpcore.datatypes.detections import UNKNOWN_SPEED_VARIANCE, Detections
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

MIN_REPEAT_COUNT = 3
# Positions repeat if they agree within the quantization of a CPM.
POSITION_TOLERANCE = 0.015  # m
BEARING_TOLERANCE = 0.002  # rad
SPEED_TOLERANCE = 0.25  # m/s; a lower relative speed may be the noise of an odometer
MIN_IMPLIED_MOTION = 0.5  # m, summed over the objects
MIN_JITTER_RATE = 0.75
JITTER_GAIN = 0.4  # Of the moving average `jitter_rate`.

SENSOR_HISTORY = np.dtype(
    [
        ("time", np.float64),  # s, of the newest object; CPMs repeat objects with a growing age
        ("yaw", np.float64),
        # Of the first report of a repetition: the count, and the sums of x, y, range and size.
        ("signature", np.float64, 5),
        ("repeat_count", np.float64),
        ("implied_motion", np.float64),  # m, since that report
        ("jitter_rate", np.float64),  # The fraction of recent reports in which the sizes changed.
    ]
)


@shared
def update_sensor_history(history: np.record, own: Detections, pose: FloatArray) -> bool:
    """Add one agent's unmodified detections to its SENSOR_HISTORY; return whether it is frozen."""
    time, count, vx, vy = -np.inf, 0.0, 0.0, 0.0
    for d in own:
        if d.body:
            vx, vy = d.vx, d.vy
        else:
            time, count = max(time, d.time), count + 1
    if count and time < history.time + 1e-3 and history.signature[0]:
        return _is_frozen(history)  # The same measurement as before.

    dt = min(time - history.time, 1.0)
    rotation = (pose[2] - history.yaw + math.pi) % math.tau - math.pi
    cos, sin = math.cos(pose[2]), math.sin(pose[2])
    sum_x = sum_y = sum_range = sum_size = motion = 0.0
    for d in own:
        if not d.body:
            dx, dy = d.x - pose[0], d.y - pose[1]
            sum_x, sum_y = sum_x + cos * dx + sin * dy, sum_y + cos * dy - sin * dx
            sum_range += math.hypot(dx, dy)
            sum_size += d.length + math.pi * d.width
            if d.speed_variance < UNKNOWN_SPEED_VARIANCE:
                # Vehicles that follow each other, straight or on a circle, do not move relatively.
                step_x, step_y = (d.vx - vx) * dt, (d.vy - vy) * dt
                turning = math.hypot(step_x + rotation * dy, step_y - rotation * dx)
                motion += max(min(math.hypot(step_x, step_y), turning) - SPEED_TOLERANCE * dt, 0.0)

    signature, tolerance = history.signature, POSITION_TOLERANCE * count
    is_same_count = count > 0 and count == signature[0]
    is_same_size = abs(sum_size - signature[4]) < 1e-5
    offset = math.hypot(sum_x - signature[1], sum_y - signature[2])
    is_same_position = (
        abs(sum_range - signature[3]) < tolerance
        and offset < tolerance + BEARING_TOLERANCE * sum_range
    )
    if is_same_count and is_same_size and is_same_position:
        history.repeat_count += 1
        history.implied_motion += motion
    else:
        if is_same_count:
            history.jitter_rate += JITTER_GAIN * ((not is_same_size) - history.jitter_rate)
        history.repeat_count = history.implied_motion = 0.0
        signature[0], signature[1], signature[2] = count, sum_x, sum_y
        signature[3], signature[4] = sum_range, sum_size
    history.time, history.yaw = max(time, history.time), pose[2]
    return _is_frozen(history)


@shared
def _is_frozen(history: np.record) -> bool:
    return history.repeat_count >= MIN_REPEAT_COUNT and (
        history.implied_motion > MIN_IMPLIED_MOTION or history.jitter_rate > MIN_JITTER_RATE
    )
