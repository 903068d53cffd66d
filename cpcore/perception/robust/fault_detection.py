"""Flag faulty agents, and lower the weight of their evidence."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cpcore.datatypes.detections import (
    BOX,
    COLUMN_COUNT,
    TRACK,
    VELOCITY,
    Detections,
    Observations,
    Tracks,
    get_columns,
    rebuild_report,
    tabulate_detections,
)
from cpcore.datatypes.flag import Flag
from cpcore.datatypes.method import Method
from cpcore.datatypes.report import Agent, Report
from cpcore.perception.reliability import (
    MAX_SEMI_MAJOR_AXIS,
    compute_error_ellipse,
    flag_objects_outside_fov,
    flag_pose_uncertainty,
)
from cpcore.perception.robust.discrepancies import (
    DISCREPANCY_HISTORY,
    INVENTED,
    KIND_COUNT,
    MIN_REFUTING_VISIBILITY,
    OMITTED,
    OMITTED_NEAR,
    OUTSIDE_FOV,
    update_discrepancies,
)
from cpcore.perception.robust.frozen_sensor import SENSOR_HISTORY, update_sensor_history
from cpcore.perception.robust.landmarks import SHIFT, associate_detections
from cpcore.perception.robust.missed_detections import observe_tracks
from cpcore.perception.robust.pose_filter import Alignment, clamp_pose_covariances
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

FLAGGED_AGENT_WEIGHT = 0.25
FROZEN_AGENT_WEIGHT = 0.01  # All of a frozen sensor's objects and free space are out of date.
HISTORY_TIMEOUT = 5.0  # s without a report, after which an agent's history is discarded
FOV_TOLERANCE_SIGMAS = 3.0
# An error ellipse is no fault of one agent while it is within this factor of the others' median.
MAX_ELLIPSE_RATIO = 2.0


@dataclass(frozen=True)
class TrustState:
    """The histories of the agents of one step, followed by those of recently absent agents."""

    time: float = -math.inf
    rows: dict[Agent, int] = field(default_factory=dict)
    sensors: np.ndarray = field(default_factory=lambda: np.empty(0, SENSOR_HISTORY))
    discrepancies: np.ndarray = field(default_factory=lambda: np.empty(0, DISCREPANCY_HISTORY))
    frozen_agents: frozenset[Agent] = frozenset()


@dataclass(frozen=True)
class Assessment:
    """The trust in each report of one step."""

    weights: FloatArray  # (a,), all 1 unless `Method.trust` is set
    state: TrustState
    faults: list[Flag]  # The flags that lower a weight.
    reports: Sequence[Report]
    alignment: Alignment | None

    @cached_property
    def flags(self) -> list[Flag]:
        """The faults, and the agents whose pose is uncertain relative to the others."""
        stated = [compute_error_ellipse(report.covariance)[0] for report in self.reports]
        flags: list[Flag] = []
        for a, report in enumerate(self.reports):
            if stated[a] > MAX_SEMI_MAJOR_AXIS:
                typical = statistics.median(stated[:a] + stated[a + 1 :] or [0.0])
                if self.alignment is not None:
                    covariance = self.alignment.relative_covariances[a]
                    report = report.replace_unchecked(covariance=covariance)
                limit = max(MAX_SEMI_MAJOR_AXIS, MAX_ELLIPSE_RATIO * typical)
                flags += flag_pose_uncertainty(report, limit)
        return flags + self.faults


def assess_agents(
    reports: Sequence[Report],
    raw: Detections,
    detections: Detections,
    labels: np.ndarray,
    tracks: Tracks,
    observations: Observations,
    alignment: Alignment | None,
    obstacles: FloatArray,
    time: float,
    method: Method,
    state: TrustState,
) -> Assessment:
    """Add this step's evidence to `state`, which is not modified, and flag the faulty agents.

    `raw` is the table of `tabulate_detections`, and `detections` the same rows after `alignment`.
    `labels` gives the row of `tracks` of each.
    """
    count = len(reports)
    if not 0 <= time - state.time <= HISTORY_TIMEOUT:
        state = TrustState()
    rows = {report.agent: row for row, report in enumerate(reports)}
    for agent, row in state.rows.items():
        if agent not in rows and time - state.discrepancies["time"][row] < HISTORY_TIMEOUT:
            rows[agent] = len(rows)
    if alignment is None:
        poses = np.array([report.pose for report in reports]).reshape(count, 3)
        displacements = np.zeros(count)
    else:
        poses, displacements = alignment.poses, alignment.fault_displacements
    sensors, discrepancies, is_frozen, is_suspect = _update_histories(
        state.sensors, state.discrepancies, np.array([state.rows.get(a, -1) for a in rows], int),
        np.array([report.time for report in reports], float), poses, displacements, raw, labels,
        tracks, observations, method.miss_rate,
    )  # fmt: skip

    weights, faults, frozen_agents = np.ones(count), [], set()
    for a in is_suspect.nonzero()[0].tolist():
        report, history = reports[a], discrepancies[a]
        if is_frozen[a]:
            reason = f"its sensor has repeated its objects {sensors['repeat_count'][a]:.0f} times"
            flags = [Flag(report.agent, "frozen", reason)]
            frozen_agents.add(report.agent)
        else:
            flags = list(_flag_conflicts(report.agent, history))
            if history["is_significant"][OUTSIDE_FOV]:
                flags += _confirm_outside_fov(report, a, detections, alignment, obstacles)
        if displacements[a]:
            reason = f"its pose is off by about {displacements[a]:.1f} m, beyond its covariance"
            flags.append(Flag(report.agent, "localization", reason))
        if flags and method.trust:
            weights[a] = FROZEN_AGENT_WEIGHT if is_frozen[a] else FLAGGED_AGENT_WEIGHT
        faults += flags
    state = TrustState(time, rows, sensors, discrepancies, frozenset(frozen_agents))
    return Assessment(weights, state, faults, reports, alignment)


def flag_conflicts(
    reports: Sequence[Report], obstacles: FloatArray, time: float, method: Method
) -> list[Flag]:
    """Flag invented objects from one step alone, for a method that keeps no state."""
    if (count := len(reports)) < 3:
        return []
    raw, starts = tabulate_detections(reports, method.detection_sigma)
    if (ages := time - raw["time"]).any():
        get_columns(raw)[:, BOX][:, :2] += get_columns(raw)[:, VELOCITY] * ages[:, None]
        raw["variance"] += raw["speed_variance"] * ages**2 + ages**4
    poses = np.array([report.pose for report in reports])
    covariances = clamp_pose_covariances(np.array([report.covariance for report in reports]))
    predictions = np.zeros((count, 4, 3))
    predictions[:, :SHIFT] = covariances
    labels, landmarks, registrations = associate_detections(
        raw, starts, poses, predictions, covariances, np.zeros(count, bool)
    )
    tracks = np.zeros(len(landmarks), TRACK)
    get_columns(tracks)[:, :COLUMN_COUNT] = get_columns(landmarks)
    tracks["id"], tracks["first_time"] = np.arange(len(tracks)), -math.inf
    tracks["detection_count"] = 1
    observations = observe_tracks(
        reports, poses + registrations[:, SHIFT], registrations[:, :SHIFT].copy(), tracks, raw,
        labels, obstacles, time, method.miss_rate,
    )  # fmt: skip
    miss_visibilities = observations["visibility"] * (observations["detection"] < 0)
    refutations = np.bincount(observations["track"], miss_visibilities).tolist()
    if max(refutations, default=0.0) < MIN_REFUTING_VISIBILITY:
        return []
    faults = assess_agents(
        reports, raw, raw, labels, tracks, observations, None, obstacles, time, method, TrustState()
    ).faults
    return [flag for flag in faults if flag.kind == "conflict"]


def _flag_conflicts(agent: Agent, history: np.void) -> Iterator[Flag]:
    is_significant, positions = history["is_significant"].tolist(), history["positions"].tolist()
    if is_significant[INVENTED]:
        x, y = positions[INVENTED]
        reason = f"it reported an object at ({x:.1f}, {y:.1f}), where other agents see free space"
        yield Flag(agent, "conflict", reason)
    if is_significant[OMITTED] or is_significant[OMITTED_NEAR]:
        x, y = positions[OMITTED if is_significant[OMITTED] else OMITTED_NEAR]
        reason = f"it repeatedly omitted an object in its clear view, last at ({x:.1f}, {y:.1f})"
        yield Flag(agent, "conflict", reason)


def _confirm_outside_fov(
    report: Report,
    index: int,
    detections: Detections,
    alignment: Alignment | None,
    obstacles: FloatArray,
) -> Iterator[Flag]:
    """Repeat the visibility test on the agent's own objects, with every error in its favour."""
    own = detections[detections["agent"] == index]
    if alignment is not None:
        pose = alignment.poses[index] + alignment.shifts[index]
        report = rebuild_report(report, own, pose, alignment.covariances[index])
    variance = own["variance"].max(initial=0.0) + np.trace(report.covariance[:2, :2]) / 2
    return flag_objects_outside_fov(report, obstacles, FOV_TOLERANCE_SIGMAS * math.sqrt(variance))


@kernel
def _update_histories(
    old_sensors: np.ndarray,
    old_discrepancies: np.ndarray,
    sources: np.ndarray,
    times: FloatArray,
    poses: FloatArray,
    displacements: FloatArray,
    raw: Detections,
    labels: np.ndarray,
    tracks: Tracks,
    observations: Observations,
    miss_rate: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the histories that continue the rows `sources` (-1 is new), and two masks.

    The masks mark the reporting agents that are frozen, and those with any evidence of a fault.
    """
    sensors = np.zeros(len(sources), old_sensors.dtype)
    discrepancies = np.zeros(len(sources), old_discrepancies.dtype)
    for row in range(len(sources)):
        if sources[row] >= 0:
            sensors[row] = old_sensors[sources[row]]
            discrepancies[row] = old_discrepancies[sources[row]]
        else:
            sensors[row].time = discrepancies[row].time = -np.inf
    count, end = len(times), 0
    is_frozen, is_flagged = np.empty(count, np.bool_), np.empty(count, np.bool_)
    for a in range(count):
        start = end
        while end < len(raw) and raw[end].agent == a:
            end += 1
        is_frozen[a] = update_sensor_history(sensors[a], raw[start:end], poses[a])
        is_flagged[a] = is_frozen[a] | (displacements[a] > 0)
        for kind in range(OUTSIDE_FOV):  # That last kind needs a confirmation to be a flag.
            is_flagged[a] |= discrepancies[a].is_significant[kind] > 0
    update_discrepancies(
        discrepancies[:count], times, is_flagged, raw, labels, tracks, observations, miss_rate
    )
    for a in range(count):
        for kind in range(KIND_COUNT):
            is_flagged[a] |= discrepancies[a].is_significant[kind] > 0
    return sensors, discrepancies, is_frozen, is_flagged
