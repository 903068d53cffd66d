"""The record tables that the compiled stages of tracking share."""

import math
from collections.abc import Sequence

import numpy as np

from cpcore.datatypes.report import Report
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

_FLOAT_FIELDS = (
    *("x", "y", "yaw", "length", "width", "vx", "vy"),
    "time",  # s, of the measurement
    "variance",  # m² per axis, of the position; the following three are also per axis
    "score",  # The detector's confidence. This and the following two are NaN if unknown.
    "elevation",
    "height",
    "kind",  # An index into a list of kinds, or NO_KIND.
    *("yaw_variance", "size_variance", "speed_variance"),
    "noise_variance",  # m², the position error that the Kalman filter treats as white
    "bias_variance",  # m², the position error that persists over time
    "frame_variance",  # m², the position error that is common to all agents; not in `variance`
    "detection_log_odds",  # That the object exists, from this detection alone.
)
_INTEGER_FIELDS = (
    "agent",  # The index of the report.
    "body",  # 1 for an agent's own box.
    "is_new",  # 0 if an earlier step has used this measurement.
)
DETECTION = np.dtype(
    [(name, np.float64) for name in _FLOAT_FIELDS] + [(name, np.int64) for name in _INTEGER_FIELDS]
)
COLUMN_COUNT = len(_FLOAT_FIELDS) + len(_INTEGER_FIELDS)
BOX, VELOCITY = slice(0, 5), slice(5, 7)
TIME, VARIANCE, SCORE, ELEVATION, HEIGHT, KIND = range(7, 13)
NO_KIND = -1.0

STATE_SIZE = 8  # See tracking/motion_model.py.
# What a track stores about each agent that detected it, in the slot `serial % LINK_SLOTS`.
LINK_SLOTS = 8
SERIAL, RESIDUAL_X, RESIDUAL_Y, MISS_COUNT = range(4)
# A track's DETECTION fields hold its estimate at the time of the step. `time` is the time of its
# latest measurement, at which its Kalman filter stays, so that late reports apply in order.
TRACK = np.dtype(
    [
        *DETECTION.descr,
        ("id", np.int64),
        ("first_time", np.float64),  # s, of its first detection
        ("log_odds", np.float64),  # of its existence
        ("hit_count", np.float64),  # The number of steps with a new detection.
        ("miss_log_odds", np.float64),  # The sum over misses later than its latest detection,
        ("miss_time", np.float64),  # and the time of the last of them.
        ("detection_count", np.int64),  # The number of reports of this step that contain it.
        ("kind_votes", np.float64),
        ("has_velocity", np.int64),  # 1 if its latest detections state a velocity.
        ("min_bias_variance", np.float64),  # m², of its most accurate recent detection
        ("position_covariance", np.float64, (2, 2)),  # At the time of the step, with all errors.
        ("state", np.float64, (STATE_SIZE,)),
        ("covariance", np.float64, (STATE_SIZE, STATE_SIZE)),
        ("links", np.float64, (LINK_SLOTS, 4)),
    ]
)
# One row for each track that an agent detects or has in range, except its own box.
OBSERVATION = np.dtype(
    [
        ("agent", np.int64),
        ("track", np.int64),
        ("detection", np.int64),  # -1 for a miss.
        ("visible_fraction", np.float64),  # Of the track's outline; NaN without sensors.
        ("range", np.float64),  # m, from the agent's pose to the track
        ("relative_range", np.float64),  # The same, as a fraction of the sensors' range.
        ("visibility", np.float64),  # From 0, if a miss is no evidence, to 1 for a clear view.
        ("detection_probability", np.float64),  # Of a fault-free agent, `visibility` included.
    ]
)

# One row for each report: what the tracker knows and has learned about its agent.
AGENT = np.dtype(
    [
        (name, np.float64)
        for name in (
            "time",  # s, of the report
            "is_complete",
            "is_reference",  # 1 if the reports are in this agent's own frame.
            "occupied_log_odds",  # The inverse sensor model of its best sensor.
            "free_log_odds",
            "serial",  # A positive number that identifies the agent in every step.
            "previous_time",  # s, of its previous report
            "measurement_time",  # s, of the latest object in its earlier reports
            *("jitter_sum", "jitter_count"),  # See robust/noise_estimation.py.
            *("clutter_count", "report_count"),  # See robust/detection_rates.py.
        )
    ]
)

Agents = np.ndarray  # (a,) of AGENT
Detections = np.ndarray  # (n,) of DETECTION
Tracks = np.ndarray  # (n,) of TRACK
Observations = np.ndarray  # (n,) of OBSERVATION
Detection = np.record  # One detection, or one track, in compiled code.
Track = np.record

UNKNOWN_SPEED_VARIANCE = 10.0**2  # (m/s)², of a velocity that was not reported
MIN_POSITION_SIGMA = 0.02  # m; also the error of an agent's own box relative to its pose
MAX_POSITION_SIGMA = 1.5  # m; a larger stated error means that the sender does not know it
# The position error is inversely proportional to the score, and equals `detection_sigma` at this
# score. Fitted on V2V4Real's training split.
REFERENCE_SCORE = 0.7
MIN_SCORE = 0.1
WHITE_POSE_FRACTION = 0.1  # Of a pose's variance; the rest persists from report to report.
# Reports state only the error of the position. The others are assumed proportional to it.
SIZE_PER_POSITION = 0.5
SPEED_PER_POSITION = 1.0  # 1/s
MIN_SPEED_SIGMA = 0.1  # m/s
SLIP_ANGLE = 0.06  # rad, between a vehicle's reported velocity and that of its centre in a turn
MAX_HEADING_BASELINE = 4.5  # m, the longest side of a box that improves its heading


def tabulate_detections(
    reports: Sequence[Report], sigma: float, kinds: dict[str, int] | None = None
) -> tuple[Detections, np.ndarray]:
    """List each report's own box, then its objects. Report i has rows starts[i] to starts[i + 1].

    `sigma` is the position error (m per axis) of objects without a covariance. `kinds` maps each
    kind to its index, and receives new kinds; without it, kinds are not tabulated.
    """
    starts = [0]
    for report in reports:
        starts.append(starts[-1] + len(report.objects) + (report.size is not None))
    columns = np.empty((starts[-1], COLUMN_COUNT))
    columns.fill(np.nan)
    for report, start, end in zip(reports, starts, starts[1:], strict=False):
        rows = columns[start:end]
        rows[:, TIME] = report.time
        if report.size is not None:
            rows[0, BOX] = *report.pose.tolist(), *report.size
            if report.velocity is not None:
                rows[0, VELOCITY] = report.velocity
            rows = rows[1:]
        rows[:, BOX] = report.objects
        if report.object_velocities is not None:
            rows[:, VELOCITY] = report.object_velocities
        if report.object_ages is not None:
            rows[:, TIME] -= report.object_ages
        if (stated := report.object_covariances) is not None:
            rows[:, VARIANCE] = stated[:, 0, 0] + stated[:, 1, 1]
        if report.object_scores is not None:
            rows[:, SCORE] = report.object_scores
        if report.object_elevations is not None:
            rows[:, ELEVATION] = report.object_elevations
        if report.object_heights is not None:
            rows[:, HEIGHT] = report.object_heights
        if report.object_kinds is not None and kinds is not None:
            rows[:, KIND] = [
                kinds.setdefault(kind, len(kinds)) for kind in report.object_kinds.tolist()
            ]
    detections, offsets = columns.ravel().view(DETECTION), np.array(starts)
    has_body = np.array([report.size is not None for report in reports], dtype=bool)
    _fill_defaults(detections, offsets, has_body, sigma)
    return detections, offsets


@kernel
def _fill_defaults(
    detections: Detections, starts: np.ndarray, has_body: np.ndarray, sigma: float
) -> None:
    """Fill the fields that are NaN. On entry, `variance` is the trace of the covariance."""
    for agent in range(len(has_body)):
        for i in range(starts[agent], starts[agent + 1]):
            d = detections[i]
            d.agent, d.body = agent, has_body[agent] and i == starts[agent]
            if d.width > 1.5 * d.length:  # The same box, with a heading along its long side.
                d.yaw, d.length, d.width = d.yaw + math.pi / 2, d.width, d.length
            if d.body:
                d.variance = 0.0
            elif not math.isnan(d.variance):
                d.variance /= 2
            elif math.isnan(d.score):
                d.variance = sigma * sigma
            else:
                d.variance = (sigma * REFERENCE_SCORE / max(d.score, MIN_SCORE)) ** 2
            d.variance = min(max(d.variance, MIN_POSITION_SIGMA**2), MAX_POSITION_SIGMA**2)
            baseline = min(max(d.length, 0.1), MAX_HEADING_BASELINE)
            d.yaw_variance = min(d.variance / baseline**2, 1.0)
            d.size_variance = min(SIZE_PER_POSITION**2 * d.variance, 0.25)
            d.speed_variance = min(SPEED_PER_POSITION**2 * d.variance + MIN_SPEED_SIGMA**2, 1.0)
            d.is_new, d.detection_log_odds = 1, 0.0
            d.noise_variance, d.bias_variance, d.frame_variance = d.variance, 0.0, 0.0
            if d.body:
                d.speed_variance += SLIP_ANGLE**2 * (d.vx**2 + d.vy**2)
            if math.isnan(d.vx):
                d.vx, d.vy, d.speed_variance = 0.0, 0.0, UNKNOWN_SPEED_VARIANCE
            if math.isnan(d.kind):
                d.kind = NO_KIND


def get_columns(table: Detections | Tracks) -> FloatArray:
    """Return a 2-D view of a table, to be indexed by `BOX`, `VELOCITY` and the like."""
    return table.view(np.float64).reshape(len(table), table.dtype.itemsize // 8)


def rebuild_report(
    report: Report, detections: Detections, pose: FloatArray, covariance: FloatArray
) -> Report:
    """Return `report` with the boxes and velocities of its rows of a table.

    If the report has its own box, that row replaces `pose`.
    """
    columns = get_columns(detections)
    changes = {}
    if report.size is not None:
        is_rotated = columns[0, 3] != report.size[0]
        pose = columns[0, :3] - (0.0, 0.0, math.pi / 2) if is_rotated else columns[0, :3]
        if report.velocity is not None:
            changes["velocity"] = columns[0, VELOCITY]
        columns = columns[1:]
    if report.object_velocities is not None:
        changes["object_velocities"] = columns[:, VELOCITY]
    return report.replace_unchecked(
        pose=pose, covariance=covariance, objects=columns[:, BOX].copy(), **changes
    )


@shared
def compute_axis_difference(a: float, b: float) -> float:
    """Return the angle from heading b to heading a, modulo 180°."""
    return a - b - math.pi * np.rint((a - b) / math.pi)


@shared
def compute_point_variance(covariance: FloatArray, dx: float, dy: float) -> float:
    """Return the variance per axis that a pose's covariance gives a point (dx, dy) from it."""
    rotation = covariance[2, 2] * (dx * dx + dy * dy)
    coupling = 2 * (dx * covariance[1, 2] - dy * covariance[0, 2])
    return max(covariance[0, 0] + covariance[1, 1] + rotation + coupling, 0.0) / 2


@kernel
def apply_pose_shifts(
    detections: Detections,
    poses: FloatArray,
    shifts: FloatArray,
    covariances: FloatArray,
    relative_covariances: FloatArray,
) -> Detections:
    """Move detections with their agents' poses, and add the poses' errors to their variances.

    A shift is (dx, dy, dyaw), and rotates about the reported pose. `covariances` are in the world
    frame, and `relative_covariances` are relative to the other agents.
    """
    moved = np.empty(len(detections), detections.dtype)
    for i in range(len(moved)):
        moved[i] = detections[i]
        d = moved[i]
        a = d.agent
        cos, sin = math.cos(shifts[a, 2]), math.sin(shifts[a, 2])
        dx, dy = d.x - poses[a, 0], d.y - poses[a, 1]
        dx, dy = cos * dx - sin * dy, sin * dx + cos * dy
        d.x, d.y = poses[a, 0] + shifts[a, 0] + dx, poses[a, 1] + shifts[a, 1] + dy
        d.vx, d.vy = cos * d.vx - sin * d.vy, sin * d.vx + cos * d.vy
        d.yaw += shifts[a, 2]
        relative = compute_point_variance(relative_covariances[a], dx, dy)
        d.frame_variance = max(compute_point_variance(covariances[a], dx, dy) - relative, 0.0)
        d.variance += relative
        d.noise_variance += WHITE_POSE_FRACTION * relative
        d.bias_variance += relative
        d.yaw_variance += relative_covariances[a, 2, 2]
        d.speed_variance += relative_covariances[a, 2, 2] * (d.vx**2 + d.vy**2) / 2
    return moved


@shared
def merge_detection(mean: Detection, d: Detection) -> None:
    """Merge detection `d` into `mean`, each quantity weighted by its precision."""
    gain = mean.variance / (mean.variance + d.variance)
    mean.x += gain * (d.x - mean.x)
    mean.y += gain * (d.y - mean.y)
    mean.variance *= 1 - gain
    gain = mean.yaw_variance / (mean.yaw_variance + d.yaw_variance)
    mean.yaw += gain * compute_axis_difference(d.yaw, mean.yaw)
    mean.yaw_variance *= 1 - gain
    gain = mean.size_variance / (mean.size_variance + d.size_variance)
    mean.length += gain * (d.length - mean.length)
    mean.width += gain * (d.width - mean.width)
    mean.size_variance *= 1 - gain
    if d.speed_variance < UNKNOWN_SPEED_VARIANCE:
        gain = mean.speed_variance / (mean.speed_variance + d.speed_variance)
        mean.vx += gain * (d.vx - mean.vx)
        mean.vy += gain * (d.vy - mean.vy)
        mean.speed_variance *= 1 - gain
    mean.time, mean.body = max(mean.time, d.time), max(mean.body, d.body)
