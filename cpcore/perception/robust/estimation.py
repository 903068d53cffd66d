"""From reports to tracked objects: align the poses, track, assess the agents, update existence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from cpcore.datatypes.detections import (
    BOX,
    ELEVATION,
    HEIGHT,
    KIND,
    TRACK,
    VELOCITY,
    Detections,
    Tracks,
    apply_pose_shifts,
    get_columns,
    rebuild_report,
    tabulate_detections,
)
from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import ObjectList
from cpcore.datatypes.report import Report
from cpcore.perception.robust.agent_table import ADAPTATION_TIME, AgentHistory
from cpcore.perception.robust.detection_rates import (
    RATE_STATISTICS_SHAPE,
    set_detection_log_odds,
    update_detection_rates,
)
from cpcore.perception.robust.fault_detection import Assessment, TrustState, assess_agents
from cpcore.perception.robust.missed_detections import observe_tracks
from cpcore.perception.robust.noise_estimation import (
    NOISE_STATISTICS_SHAPE,
    apply_noise_model,
    compute_correction_gains,
    update_noise_model,
)
from cpcore.perception.robust.pose_filter import (
    Alignment,
    AlignmentState,
    align_poses,
    clamp_pose_covariances,
)
from cpcore.perception.tracking.data_association import advance_detections, assign_detections
from cpcore.perception.tracking.existence import update_existence
from cpcore.perception.tracking.frame_motion import FRAME_ADAPTATION_TIME, compensate_frame_motion
from cpcore.perception.tracking.tracks import predict_tracks, update_tracks
from cpcore.utils.validation import FloatArray

# An undetected track below this is kept, but is not listed. Fitted on V2V4Real's training split.
MIN_LISTED_LOG_ODDS = -1.5


@dataclass(frozen=True)
class TrackerState:
    """All that one step passes to the next. No step modifies its input."""

    time: float = -math.inf
    next_id: int = 0
    tracks: Tracks = field(default_factory=lambda: np.empty(0, TRACK))
    kinds: dict[str, int] = field(default_factory=dict)  # The index of each kind seen so far.
    agents: AgentHistory = field(default_factory=AgentHistory)
    noise: FloatArray = field(default_factory=lambda: np.zeros(NOISE_STATISTICS_SHAPE))
    rates: FloatArray = field(default_factory=lambda: np.zeros(RATE_STATISTICS_SHAPE))
    frame_motion: FloatArray = field(default_factory=lambda: np.zeros((2, 2)))
    alignment: AlignmentState = field(default_factory=AlignmentState)
    trust: TrustState = field(default_factory=TrustState)


@dataclass(frozen=True)
class Estimate:
    """The result of one step on `a` reports with `n` detections."""

    received: list[Report]  # In an order that depends on their content alone.
    poses: FloatArray  # (a, 3) corrected, at the step's time
    covariances: FloatArray  # (a, 3, 3) of those
    detections: Detections  # (n,) corrected, at the step's time
    starts: np.ndarray  # Report i has the detections starts[i] to starts[i + 1].
    labels: np.ndarray  # (n,) the row of `tracks` of each detection
    assessment: Assessment  # The weight of each report, and the flags.
    state: TrackerState

    @property
    def tracks(self) -> Tracks:
        return self.state.tracks

    @cached_property
    def reports(self) -> list[Report]:
        """The received reports with their corrected poses and boxes."""
        spans = pairwise(self.starts.tolist())
        rows = zip(self.received, spans, self.poses, self.covariances, strict=True)
        return [
            rebuild_report(report, self.detections[start:end], pose, covariance)
            for report, (start, end), pose, covariance in rows
        ]

    @cached_property
    def objects(self) -> ObjectList:
        """The detected tracks, tentative ones included, and the undetected ones that may exist."""
        tracks, log_odds = self.tracks, self.tracks["log_odds"]
        (rows,) = np.nonzero((tracks["detection_count"] > 0) | (log_odds > MIN_LISTED_LOG_ODDS))
        columns = get_columns(tracks)[rows, : KIND + 1]
        return ObjectList.from_arrays(
            boxes=columns[:, BOX].copy(),
            scores=1 / (1 + np.exp(-log_odds[rows])),
            ids=tracks["id"][rows],
            velocities=columns[:, VELOCITY],
            covariances=tracks["position_covariance"][rows],
            kinds=np.array([*self.state.kinds, "unknown"])[columns[:, KIND].astype(np.int64)],
            elevations=columns[:, ELEVATION],
            heights=columns[:, HEIGHT],
        )


def estimate_objects(
    reports: Sequence[Report],
    obstacles: FloatArray,
    time: float,
    method: Method,
    state: TrackerState,
) -> Estimate:
    """Run one step on one report per agent. `state` is that of the previous `Estimate`."""
    reports = sorted(reports, key=lambda r: (r.pose.tolist(), r.packed, repr(r.agent)))
    if not (method.track and 0 <= time - state.time <= method.memory):
        state = TrackerState(time, state.next_id)
        if method.align and len(reports) > 1:
            # Nothing is known about the detectors' noise yet, so a first pass measures it.
            noise = _run_step(reports, obstacles, time, method, state).state.noise
            state = TrackerState(time, state.next_id, noise=noise)
    return _run_step(reports, obstacles, time, method, state)


def _run_step(
    reports: list[Report], obstacles: FloatArray, time: float, method: Method, state: TrackerState
) -> Estimate:
    dt, kinds = time - state.time, dict(state.kinds)
    decay = math.exp(-dt / ADAPTATION_TIME)
    noise, rates = decay * state.noise, decay * state.rates
    frame_motion = math.exp(-dt / FRAME_ADAPTATION_TIME) * state.frame_motion

    # 1. Tabulate the detections, with the noise and the clutter that earlier steps have learned.
    agents = state.agents.build_table(reports, method)
    stated, starts = tabulate_detections(reports, method.detection_sigma, kinds)
    if not method.track:
        stated["time"] = time
    measured = apply_noise_model(stated, agents, noise)
    set_detection_log_odds(measured, agents, rates)

    # 2. Predict, and move all boxes to one time. Only the filters use them at their own times.
    predicted = predict_tracks(state.tracks, time, method.memory)
    current = common = measured
    if not (is_synchronous := set(stated["time"].tolist()) <= {time}):
        current = advance_detections(measured, predicted, time, time)
        median_time = np.sort(stated["time"])[len(stated) // 2]  # It needs least extrapolation.
        common = advance_detections(measured, predicted, time, median_time)

    # 3. Correct the poses.
    alignment = None
    if method.align:
        frozen_agents = state.trust.frozen_agents
        alignment = align_poses(reports, common, starts, time, state.alignment, frozen_agents)
    poses, shifts, covariances, relative = _select_corrections(reports, alignment, stated, noise)
    correction = poses, shifts, covariances, relative
    measured = apply_pose_shifts(measured, *correction)
    current = measured if is_synchronous else apply_pose_shifts(current, *correction)
    poses = poses + shifts

    # 4. Assign the detections to tracks, and update those.
    tracks, labels, next_id = assign_detections(predicted, current, starts, state.next_id)
    compensate_frame_motion(tracks, measured, labels, frame_motion)
    update_tracks(tracks, measured, labels, time)

    # 5. Find the misses, learn from the step, assess the agents, and update existence.
    observations = observe_tracks(
        reports, poses, relative, tracks, current, labels, obstacles, time, method.miss_rate
    )
    update_detection_rates(observations, current, tracks, agents, rates, method.miss_rate)
    update_noise_model(stated, current, labels, tracks, agents, noise)
    evidence = stated, measured, labels, tracks, observations, alignment
    assessment = assess_agents(reports, *evidence, obstacles, time, method, state.trust)
    update_existence(
        tracks, current, labels, observations, agents, assessment.weights, dt / method.memory
    )

    if not is_synchronous:  # An agent moves with its own box.
        (rows,) = np.nonzero(stated["body"])
        travel = get_columns(current)[rows, :3] - get_columns(measured)[rows, :3]
        poses[stated["agent"][rows]] += travel
    history = state.agents.store_table(reports, agents, time - method.memory - method.max_age)
    state = TrackerState(
        time, next_id, tracks, kinds, history, noise, rates, frame_motion,
        state.alignment if alignment is None else alignment.state, assessment.state,
    )  # fmt: skip
    return Estimate(reports, poses, covariances, current, starts, labels, assessment, state)


def _select_corrections(
    reports: list[Report], alignment: Alignment | None, stated: Detections, noise: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the reported poses, their shifts, and their absolute and relative covariances."""
    covariances = np.array([report.covariance for report in reports]).reshape(-1, 3, 3)
    covariances = clamp_pose_covariances(covariances)
    if alignment is None:
        poses = np.array([report.pose for report in reports]).reshape(-1, 3)
        return poses, np.zeros(poses.shape), covariances, covariances
    shifts = alignment.shifts
    absolute, relative = alignment.covariances, alignment.relative_covariances
    gains = compute_correction_gains(covariances, shifts, stated, noise)
    if min(gains.tolist(), default=1.0) < 1:
        shifts, gains = gains[:, None] * shifts, gains[:, None, None]
        absolute = covariances + gains * (absolute - covariances)
        relative = covariances + gains * (relative - covariances)
    return alignment.poses, shifts, absolute, relative
