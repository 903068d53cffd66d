"""The paper's simulated detector: limited by occlusion, with misses and Gaussian errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpcore.datatypes.layouts import Box, read_box, write_row
from cpcore.datatypes.report import Report
from cpcore.datatypes.sensor import Sensor
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions
from cpcore.utils.angles import wrap_angle
from cpcore.utils.jit import kernel, shared
from cpcore.utils.random_streams import derive_key, hash_counter, sample_normal, sample_uniform
from cpcore.utils.validation import FloatArray
from cpcore.world.gnss import PoseEstimate, StreamKey
from cpcore.world.timeline import Frame

ROADSIDE = -1  # The row in a frame of an agent that is no road user.
MIN_DETECTED_SIZE = 0.1  # m, the minimum measured length or width

# The counters of the random samples of one detection.
MISS, X_ERROR, Y_ERROR, YAW_ERROR, LENGTH_ERROR, WIDTH_ERROR, VX_ERROR, VY_ERROR = range(8)


class DetectorSpec(NamedTuple):
    """The fields of `Settings` that describe the detector."""

    min_visible: float
    miss_rate: float
    position_error: float
    heading_error: float
    size_error: float
    velocity_error: float


@dataclass(frozen=True, eq=False)
class AgentVisibility:
    """What one agent can see in one frame, from its true pose."""

    agent: str
    row: int  # The agent's own row in the frame, or ROADSIDE.
    pose: FloatArray
    sensors: Sequence[Sensor]
    visible_fractions: FloatArray  # (n,) of the outline of each road user


def compute_visibility(
    agent: str,
    row: int,
    pose: FloatArray,
    sensors: Sequence[Sensor],
    frame: Frame,
    obstacles: FloatArray,
) -> AgentVisibility:
    fractions = compute_visible_fractions(pose, sensors, frame.boxes, obstacles, row, frame.heights)
    return AgentVisibility(agent, row, pose, sensors, fractions)


class Detector:
    """One agent's detector. It measures in the body frame, and assigns its own object ids.

    `errors` are the σ of position (m per axis), heading (rad), size (m) and velocity (m/s).
    """

    def __init__(
        self,
        stream: StreamKey,
        min_visible: float,
        miss_rate: float,
        errors: tuple[float, float, float, float],
    ) -> None:
        self._key, self._step = derive_detector_key(stream), 0
        self._spec = min_visible, miss_rate, *errors
        self._covariance = errors[0] ** 2 * np.eye(2)[None]
        self._empty_report = Report(stream[1], 0.0, np.zeros(3))
        self._ids: dict[str, int] = {}
        self._next_id = 0

    def create_reports(
        self,
        frame: Frame,
        visibility: AgentVisibility,
        estimates: Sequence[PoseEstimate],
        speed: float,
    ) -> list[Report]:
        """Detect once, and return the detections as placed in the world by each pose estimate."""
        poses, own_row = np.array([pose for pose, _ in estimates]), visibility.row
        rows, boxes, velocities = _detect_objects(
            self._key,
            self._step,
            self._spec,
            frame.boxes,
            frame.velocities,
            visibility.visible_fractions,
            visibility.pose,
            poses,
        )
        self._step += 1
        has_mount_height = any(sensor.height for sensor in visibility.sensors)
        common = self._empty_report.replace_unchecked(
            time=frame.time,
            sensors=visibility.sensors,
            size=None if own_row == ROADSIDE else tuple(frame.boxes[own_row, 3:].tolist()),
            object_covariances=self._covariance.repeat(len(rows), axis=0),
            object_kinds=frame.kinds[rows],
            object_ids=self._assign_ids(frame, rows),
            object_heights=frame.heights[rows] if has_mount_height else None,
        )
        return [
            common.replace_unchecked(
                pose=poses[i],
                covariance=covariance,
                velocity=np.array((speed * math.cos(pose[2]), speed * math.sin(pose[2]))),
                objects=boxes[i],
                object_velocities=velocities[i],
            )
            for i, (pose, covariance) in enumerate(estimates)
        ]

    def _assign_ids(self, frame: Frame, rows: np.ndarray) -> np.ndarray:
        if len(self._ids) > 2 * len(frame.actors):
            self._ids = {name: self._ids[name] for name in frame.actors if name in self._ids}
        names = [frame.actors[row] for row in rows.tolist()]
        for name in names:
            if name not in self._ids:
                self._ids[name], self._next_id = self._next_id, self._next_id + 1
        return np.array([self._ids[name] for name in names], np.int64)


def derive_detector_key(stream: StreamKey) -> int:
    return derive_key(*stream, "detection")


@shared
def get_detection_key(detector_key: int, step: int, row: int) -> int:
    """Return the key of the samples for the road user in `row`, in the detector's frame `step`."""
    return hash_counter(hash_counter(detector_key, step), row)


@shared
def is_detected(key: int, spec: DetectorSpec, visible_fraction: float) -> bool:
    return visible_fraction > spec.min_visible and sample_uniform(key, MISS) >= spec.miss_rate


@shared
def measure_box(key: int, spec: DetectorSpec, box: Box, true_x: float, true_y: float) -> Box:
    """Return `box` with measurement errors, relative to the agent's true position."""
    return Box(
        box.x - true_x + spec.position_error * sample_normal(key, X_ERROR),
        box.y - true_y + spec.position_error * sample_normal(key, Y_ERROR),
        box.yaw + spec.heading_error * sample_normal(key, YAW_ERROR),
        max(box.length + spec.size_error * sample_normal(key, LENGTH_ERROR), MIN_DETECTED_SIZE),
        max(box.width + spec.size_error * sample_normal(key, WIDTH_ERROR), MIN_DETECTED_SIZE),
    )


@shared
def transform_measurement(box: Box, pose: FloatArray, true_yaw: float) -> Box:
    """Return the world coordinates that an agent at the estimated `pose` gives a measured box."""
    yaw_error = pose[2] - true_yaw
    cos, sin = math.cos(yaw_error), math.sin(yaw_error)
    x, y = pose[0] + cos * box.x - sin * box.y, pose[1] + sin * box.x + cos * box.y
    return Box(x, y, wrap_angle(box.yaw + yaw_error), box.length, box.width)


@kernel
def _detect_objects(
    detector_key: int,
    step: int,
    parameters: tuple[float, ...],
    true_boxes: FloatArray,
    true_velocities: FloatArray,
    visible_fractions: FloatArray,
    true_pose: FloatArray,
    poses: FloatArray,
) -> tuple[np.ndarray, FloatArray, FloatArray]:
    """Return the detected rows, and their boxes and velocities under each of `poses`."""
    spec, count = DetectorSpec(*parameters), 0
    rows, keys = np.empty(len(true_boxes), np.int64), np.empty(len(true_boxes), np.int64)
    for row in range(len(true_boxes)):
        key = get_detection_key(detector_key, step, row)
        if is_detected(key, spec, visible_fractions[row]):
            # Shuffle (Fisher-Yates): the order of the frame would be an id that all agents share.
            index = (key & 0xFFFFFFFF) % (count + 1)
            rows[count], keys[count] = rows[index], keys[index]
            rows[index], keys[index] = row, key
            count += 1
    boxes, velocities = np.empty((len(poses), count, 5)), np.empty((len(poses), count, 2))
    for i in range(count):
        key, row = keys[i], rows[i]
        box = measure_box(key, spec, read_box(true_boxes, row), true_pose[0], true_pose[1])
        vx = true_velocities[row, 0] + spec.velocity_error * sample_normal(key, VX_ERROR)
        vy = true_velocities[row, 1] + spec.velocity_error * sample_normal(key, VY_ERROR)
        for p in range(len(poses)):
            write_row(boxes[p], i, transform_measurement(box, poses[p], true_pose[2]))
            cos, sin = math.cos(poses[p, 2] - true_pose[2]), math.sin(poses[p, 2] - true_pose[2])
            velocities[p, i, 0], velocities[p, i, 1] = cos * vx - sin * vy, sin * vx + cos * vy
    return rows[:count], boxes, velocities
