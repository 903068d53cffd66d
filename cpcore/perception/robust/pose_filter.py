"""Estimate all agents' pose errors over time, with one joint Kalman filter.

Each error is a Gauss-Markov process whose stationary covariance is the reported one. Shared objects
measure differences between errors. A surveyed roadside unit, whose covariance is zero, makes them
absolute; without one, the result is as accurate as the weighted mean of the agents' poses.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from cpcore.datatypes.detections import Detections
from cpcore.datatypes.report import Agent, Report
from cpcore.perception.robust.landmarks import (
    LEVER_ARM,
    MODEL_VARIANCE,
    SHIFT,
    associate_detections,
)
from cpcore.perception.robust.pose_graph import (
    POSE_CHI2_GATE,
    SOLVED,
    UNIT_DISPLACEMENT,
    UNSOLVED,
    Solution,
    build_normal_equations,
    get_diagonal_blocks,
    solve_with_outliers,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

GROUP_SIZE = 32  # Agents per joint covariance. Groups keep the cost linear in the agent count.
STRIDE = 3 * GROUP_SIZE  # Unknowns per group.
MIN_POSE_SIGMAS = 0.01, 0.01, math.radians(0.01)
MAX_POSE_SIGMAS = 100.0, 100.0, math.pi
RANK_VARIANCE_FACTOR = 1e-4  # See `_get_claimed_variance`.
MAX_LINEARIZATION_ERROR = 0.015  # rad; a larger change of a heading repeats the solution once

# The process model. These values are assumed, and were checked in simulation only.
CORRELATION_TIMES = 60.0, 60.0, 3.0  # s, of the error in x, y and yaw
DEFAULT_STEP_RATE = 0.03  # m²/s per axis, the random walk of a pose between distant reports
MIN_STEP_RATE = 0.01  # m²/s; with it, a persistent detector error cannot move an exact pose
RESIDUAL_GAIN, RESIDUAL_TIME = 0.5, 10.0  # The rise per step and the decay (s) of a disagreement.
MIN_WHITE_VARIANCE = 0.1  # m²; smaller dead-reckoning residuals do not imply a white heading error
JITTER_GAIN = 0.3  # Of the moving average over squared dead-reckoning residuals.

# A pose jumps if it departs from dead reckoning by more than this distance and this χ².
MIN_JUMP_DISTANCE = 1.5  # m
SPEED_MARGIN = 0.15  # Of the distance travelled, in addition.
JUMP_CHI2 = 20.0
MAX_JUMP_INTERVAL = 0.55  # s between the two reports
MIN_OUTLIER_DISPLACEMENT = 1.0  # m; a smaller correction is applied, but is no fault
RECOVERY_CHI2 = 6.0  # A faulty pose has recovered once its error is within this χ² again.
MIN_JUMP_FLAG_TIME = 3.0  # s, also for a jump that the reported covariance could explain
FAULT_TIMEOUT = 5.0  # s after which a jump that no other agent has measured is accepted

POSE_ERROR = np.dtype(
    [
        *((name, np.float64) for name in ("time", "x", "y", "vx", "vy")),  # As reported.
        ("jitter", np.float64),  # m² per axis, the mean squared dead-reckoning residual
        ("step_variance", np.float64),  # m² per axis, the same mean, but starting from 0
        ("residual_variance", np.float64),  # m² per axis, of an uncorrected disagreement
        ("jump_time", np.float64),  # s
        ("fault_variance", np.float64),  # m² per axis, in addition to the reported covariance
        ("verified_time", np.float64),  # s, when its error last had about the reported variance
        ("variances", np.float64, 3),  # The reported ones.
        ("shift", np.float64, 3),
        ("rank", np.int64),  # Its group is rank // GROUP_SIZE, and its slot the remainder.
    ]
)
NO_VELOCITY = [math.nan, math.nan]


@dataclass(frozen=True)
class AlignmentState:
    """The filter after one step. It holds the agents of that step only."""

    time: float = -math.inf
    rows: dict[Agent, int] = field(default_factory=dict)
    errors: np.ndarray = field(default_factory=lambda: np.empty(0, POSE_ERROR))
    covariances: FloatArray = field(default_factory=lambda: np.empty((0, 0, 0)))  # Per group.
    frozen_agents: Collection[Agent] = ()


@dataclass(frozen=True)
class Alignment:
    """The pose corrections of `a` agents."""

    poses: FloatArray  # (a, 3), as reported
    shifts: FloatArray  # (a, 3) to add to `poses`; detections rotate about the reported pose
    covariances: FloatArray  # (a, 3, 3) of the corrected poses in the world frame
    relative_covariances: FloatArray  # (a, 3, 3) given the poses of all other agents
    labels: np.ndarray  # (n,) the landmark of each detection, or -1
    state: AlignmentState

    @property
    def fault_displacements(self) -> FloatArray:
        """The error (a,) in metres of each pose that contradicts its covariance, else 0."""
        displacements = np.sqrt(self.state.errors["fault_variance"])
        return displacements * (displacements > MIN_OUTLIER_DISPLACEMENT)


def align_poses(
    reports: Sequence[Report],
    detections: Detections,
    starts: np.ndarray,
    time: float,
    state: AlignmentState,
    frozen_agents: Collection[Agent] = (),
) -> Alignment:
    """Advance the filter to `time`, and update it with `detections`, which have one common time.

    `detections` and `starts` are as from `tabulate_detections`. The objects of `frozen_agents` are
    ignored. `state` is not modified.
    """
    count = len(reports)
    poses = np.array([report.pose for report in reports]).reshape(count, 3)
    stated = clamp_pose_covariances(
        np.array([report.covariance for report in reports]).reshape(count, 3, 3)
    )
    motions = [
        [r.time, *(NO_VELOCITY if r.velocity is None else r.velocity.tolist())] for r in reports
    ]
    sources = np.array([state.rows.get(report.agent, -1) for report in reports], np.int64)
    is_frozen = np.array([report.agent in frozen_agents for report in reports], bool)
    if frozen_agents:  # Until it was detected, a frozen sensor has corrupted its agent's estimate.
        sources[is_frozen & [r.agent not in state.frozen_agents for r in reports]] = -1
    order = _sort_spatially(poses)
    elapsed = time - state.time if time >= state.time else math.inf
    errors, joints, predictions, marginals = _predict_errors(
        poses, stated, np.array(motions).reshape(count, 3), order, sources, state.errors,
        state.covariances, elapsed,
    )  # fmt: skip
    labels, _, registrations = associate_detections(
        detections, starts, poses, predictions, marginals, is_frozen
    )

    shifts, relative = registrations[:, SHIFT].copy(), np.empty((count, 3, 3))
    variances = np.array([_get_claimed_variance(report) for report in reports])
    slots, means = np.full(count, UNSOLVED), errors["shift"]
    groups = list(enumerate(order[i : i + GROUP_SIZE] for i in range(0, count, GROUP_SIZE)))
    if len(groups) > 1:  # Each group is anchored by those before it, so the most accurate leads.
        groups.sort(key=lambda group: marginals[group[1], 0, 0].min())
    for group, members in groups:
        selection = members if len(groups) > 1 else slice(None)  # A slice is faster.
        size, slots[selection] = 3 * len(members), np.arange(len(members))
        mean = np.ascontiguousarray(means[selection])
        prior = np.ascontiguousarray(joints[group, :size, :size])
        for _ in range(2):
            matrix, vector = build_normal_equations(
                detections, labels, poses, shifts, marginals, slots, size
            )
            solution, outliers, unattributed = solve_with_outliers(
                matrix, vector, mean, prior, variances[selection]
            )
            yaw_changes = solution.shifts[:, 2] - shifts[selection, 2]
            shifts[selection] = solution.shifts
            if max(map(abs, yaw_changes.tolist())) < MAX_LINEARIZATION_ERROR:
                break
        joints[group, :size, :size], slots[selection] = solution.joint_covariance, SOLVED
        marginals[selection] = get_diagonal_blocks(solution.joint_covariance)
        relative[selection] = solution.relative_covariances
        for slot, variance in unattributed.items():
            error = errors[members[slot]]
            increase = max(variance - error["residual_variance"], 0.0)
            error["residual_variance"] += RESIDUAL_GAIN * increase
        if outliers or any(errors["fault_variance"][selection].tolist()):
            _update_faults(errors, members, outliers, solution)
    errors["shift"] = shifts
    relative.reshape(count, 9)[:, :5:4] += errors["residual_variance"][:, None]
    rows = {report.agent: row for row, report in enumerate(reports)}
    state = AlignmentState(time, rows, errors, joints, frozen_agents)
    return Alignment(poses, shifts, marginals, relative, labels, state)


def _get_claimed_variance(report: Report) -> float:
    """Return the variance in x of a pose, with a floor that ranks the agents that state none.

    A sensor at the origin defines the frame, and a roadside unit is surveyed.
    """
    defines_frame = report.sensors and not any(report.pose.tolist())
    rank = 2 * bool(defines_frame) + (report.size is None)
    return report.covariance.item(0) + MIN_POSE_SIGMAS[0] ** 2 * RANK_VARIANCE_FACTOR**rank


def _sort_spatially(poses: FloatArray) -> np.ndarray:
    """Return an order of the agents in which each run of `GROUP_SIZE` is spatially compact."""
    if len(poses) <= GROUP_SIZE:
        return np.arange(len(poses))
    from scipy.spatial import cKDTree

    return cKDTree(poses[:, :2], leafsize=4).indices


@kernel
def clamp_pose_covariances(covariances: FloatArray) -> FloatArray:
    """Return positive definite copies of (a, 3, 3) covariances, within the limits on their σ."""
    clamped = covariances.copy()
    for a in range(len(clamped)):
        for u in range(3):
            scale = min(MAX_POSE_SIGMAS[u] / math.sqrt(max(clamped[a, u, u], 1e-30)), 1.0)
            for v in range(3):
                clamped[a, u, v] *= scale
                clamped[a, v, u] *= scale
            # The factor covers matrices that are slightly indefinite through rounding.
            clamped[a, u, u] = 1.0001 * clamped[a, u, u] + MIN_POSE_SIGMAS[u] * MIN_POSE_SIGMAS[u]
    return clamped


@kernel
def _predict_errors(
    poses: FloatArray,
    stated: FloatArray,
    motions: FloatArray,
    order: np.ndarray,
    sources: np.ndarray,
    previous: np.ndarray,
    previous_joints: FloatArray,
    elapsed: float,
) -> tuple[np.ndarray, FloatArray, FloatArray, FloatArray]:
    """Return the predicted POSE_ERROR rows, each group's joint covariance, and two search priors.

    `motions` (a, 3) are the reports' times and velocities, and `sources` their rows of `previous`.
    The priors are the registrations (a, 4, 3) relative to the most accurate agent of each group,
    and the stationary covariances (a, 3, 3).
    """
    count = len(poses)
    size = 3 * min(count, GROUP_SIZE)
    errors, stationary = np.empty(count, previous.dtype), stated.copy()
    joints = np.zeros((-(-count // GROUP_SIZE), size, size))
    transitions, noise_scales = np.zeros((count, 3)), np.empty(3)
    old_indices = np.empty(count, np.int64)
    for rank in range(count):
        a = order[rank]
        error, variance = errors[a], (stated[a, 0, 0] + stated[a, 1, 1]) / 2
        error.time, error.x, error.y = motions[a, 0], poses[a, 0], poses[a, 1]
        error.vx, error.vy, error.rank = motions[a, 1], motions[a, 2], rank
        # Until measured, the jitter is that of a white error, as in unfiltered GNSS fixes.
        error.jitter, error.fault_variance = 2 * variance, 0.0
        error.verified_time, error.jump_time = error.time, -np.inf
        error.residual_variance = error.step_variance = step_variance = 0.0
        is_continued = sources[a] >= 0 and elapsed < np.inf
        old = previous[sources[a]] if is_continued else error
        old_indices[a] = 3 * old.rank
        if is_continued and old.fault_variance:
            is_continued = error.time - old.verified_time < FAULT_TIMEOUT
            error.verified_time = old.verified_time if is_continued else error.time
        if is_continued:
            error.jitter = old.jitter
            error.fault_variance, error.jump_time = old.fault_variance, old.jump_time
            error.step_variance = old.step_variance
            error.residual_variance = math.exp(-elapsed / RESIDUAL_TIME) * old.residual_variance
            step_variance = max(DEFAULT_STEP_RATE * elapsed, old.step_variance)
            if 0 < error.time - old.time < MAX_JUMP_INTERVAL:
                step_variance = _compare_with_dead_reckoning(error, old, variance)
        for u in range(3):
            scale = 1.0 if u < 2 else 1 / (LEVER_ARM * LEVER_ARM)
            error.variances[u] = stated[a, u, u]
            stationary[a, u, u] += scale * error.fault_variance
            correlation = 0.0
            if is_continued:
                # A change of the reported variance, by prediction or by a fix, also decorrelates.
                total = stationary[a, u, u]
                ratio = total / (old.variances[u] + scale * old.fault_variance)
                noise = 2 * elapsed / CORRELATION_TIMES[u] * stated[a, u, u]
                white_fraction = step_variance / (variance + MIN_WHITE_VARIANCE)
                noise += step_variance if u < 2 else white_fraction * stated[a, u, u]
                noise = max(noise, scale * MIN_STEP_RATE * elapsed)
                correlation = max(1 - noise / total, 0.0) * min(ratio, 1 / ratio)
                transitions[a, u] = math.sqrt(correlation * ratio)
            noise_scales[u] = math.sqrt(1 - correlation)
            error.shift[u] = transitions[a, u] * old.shift[u] if is_continued else 0.0
        joint, row = joints[rank // GROUP_SIZE], 3 * (rank % GROUP_SIZE)
        for u in range(3):
            for v in range(3):
                joint[row + u, row + v] = noise_scales[u] * noise_scales[v] * stationary[a, u, v]

    predictions = np.empty((count, 4, 3))
    for group in range(len(joints)):
        joint, members = joints[group], order[group * GROUP_SIZE : (group + 1) * GROUP_SIZE]
        reference = 0
        for i in range(3 * len(members)):
            a = members[i // 3]
            if stationary[a, 0, 0] < stationary[members[reference // 3], 0, 0]:
                reference = i
            for j in range(3 * len(members)):
                b = members[j // 3]
                old_i, old_j = old_indices[a] + i % 3, old_indices[b] + j % 3
                transition = transitions[a, i % 3] * transitions[b, j % 3]
                if transition > 0 and old_i // STRIDE == old_j // STRIDE:
                    old_joint = previous_joints[old_i // STRIDE]
                    joint[i, j] += transition * old_joint[old_i % STRIDE, old_j % STRIDE]
        for i in range(3 * len(members)):
            a, u = members[i // 3], i % 3
            predictions[a, SHIFT, u] = errors[a].shift[u]
            for v in range(3):
                j, k, m = i - u + v, reference + u, reference + v
                predictions[a, u, v] = joint[i, j] - joint[i, m] - joint[k, j] + joint[k, m]
            predictions[a, u, u] += errors[a].residual_variance * (u < 2)
    return errors, joints, predictions, stationary


@shared
def _compare_with_dead_reckoning(error: np.record, old: np.record, variance: float) -> float:
    """Return the variance per axis by which a pose's error has changed, and record a jump.

    `error` and `old` are consecutive POSE_ERROR rows; `variance` (m²) is the reported one.
    """
    dt, dx, dy = error.time - old.time, error.x - old.x, error.y - old.y
    has_velocity = not math.isnan(error.vx)
    if not has_velocity:
        error.vx, error.vy = dx / dt, dy / dt
    travel_x, travel_y = dt * (error.vx + old.vx) / 2, dt * (error.vy + old.vy) / 2
    residual = math.hypot(dx - travel_x, dy - travel_y)
    if math.isnan(residual):
        return 2 * variance
    change = abs(variance - (old.variances[0] + old.variances[1]) / 2)
    margin = MIN_JUMP_DISTANCE + SPEED_MARGIN * math.hypot(travel_x, travel_y)
    if has_velocity and residual * residual > margin * margin + JUMP_CHI2 * (old.jitter + change):
        error.fault_variance += residual * residual
        error.jump_time = error.time
        return np.inf
    step_variance = residual * residual / 2
    # It rises faster than it falls, because an underestimate causes false jumps.
    error.jitter += JITTER_GAIN * (1 + (step_variance > old.jitter)) * (step_variance - old.jitter)
    error.step_variance += JITTER_GAIN * (step_variance - old.step_variance)
    return max(step_variance, error.step_variance)


def _update_faults(
    errors: np.ndarray,
    members: np.ndarray,
    outliers: list[int],
    solution: Solution,
) -> None:
    """Re-estimate the errors of a group's new `outliers` and of its earlier ones, in `errors`."""
    group = errors[members]
    is_suspect = group["fault_variance"] > 0
    # The expected squared error is that of the shift, and its variance beyond the reported one.
    variances = solution.joint_covariance.diagonal().reshape(-1, 3)
    excess = np.maximum(variances - group["variances"], 0.0) / UNIT_DISPLACEMENT**2 / 3
    squares = (solution.shifts / UNIT_DISPLACEMENT) ** 2 + excess
    chi2 = (squares / (group["variances"] / UNIT_DISPLACEMENT**2 + MODEL_VARIANCE)).sum(axis=1)
    is_suspect[outliers] |= chi2[outliers] > POSE_CHI2_GATE
    is_recent = group["time"] - group["jump_time"] < MIN_JUMP_FLAG_TIME
    is_large = squares.sum(axis=1) > MIN_OUTLIER_DISPLACEMENT**2
    is_suspect &= (chi2 > RECOVERY_CHI2) | (is_recent & is_large)
    group["fault_variance"] = is_suspect * squares.sum(axis=1)
    is_measured = excess.sum(axis=1) < MIN_OUTLIER_DISPLACEMENT**2
    group["verified_time"][is_measured] = group["time"][is_measured]
    errors[members] = group
