"""The result of a method with `align`, `soft`, `track` or `trust`.

`estimation` turns the reports into tracks. With `soft` they are rasterized over the evidence of
free space. Without it, the paper's rule combines the corrected reports.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cpcore.datatypes.detections import BOX, Detections, compute_point_variance, get_columns
from cpcore.datatypes.flag import Flag
from cpcore.datatypes.grid import Grid
from cpcore.datatypes.layouts import SensorSpec, join_rows, read_header, read_sensor, write_row
from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import ObjectList
from cpcore.datatypes.report import Agent, Report
from cpcore.perception.fusion.evidence import rasterize_rows
from cpcore.perception.fusion.object_history import ObjectHistory
from cpcore.perception.fusion.rules import combine_evidence
from cpcore.perception.raster.scanline import PROBABILITY
from cpcore.perception.result import Fused
from cpcore.perception.robust.estimation import Estimate, TrackerState, estimate_objects
from cpcore.perception.robust.soft_occupancy import (
    CLEARANCE,
    Cells,
    clear_surroundings,
    rasterize_tracks,
)
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

HALVING_POSE_ERROR = 1.5  # m, at half the sensors' range, that halves the evidence of free space
REPORT_DECAY_TIME = 1.0  # s of age in which a report's evidence decays to 1/e
UNOBSERVED_OCCUPANCY = 0.1  # The probability that an unobserved cell is occupied.
FREE_OCCUPANCY_FACTOR = 0.1  # That of a free cell, as a fraction of its `probability`.
P_OCCUPIED = SensorSpec._fields.index("p_occupied")
_EMPTY_REPORT = Report("track", 0.0, np.zeros(3))


def fuse_robust(
    grid: Grid,
    reports: list[Report],
    obstacles: FloatArray,
    time: float,
    method: Method,
    previous: Fused | None,
    dropped: int,
) -> "RobustFused":
    """Fuse one validated report per agent."""
    state = previous.estimate.state if isinstance(previous, RobustFused) else TrackerState()
    estimate = estimate_objects(reports, obstacles, time, method, state)
    fused = RobustFused(grid, time, None, reports, obstacles, method, dropped, estimate=estimate)
    if not method.track:  # Ids then persist as in the paper's method.
        history = None if previous is None else previous.history
        fused.history = ObjectHistory(time, estimate.objects, method, history)
    return fused


@dataclass(eq=False)
class RobustFused(Fused):
    """A fused grid with tracks, corrected poses and a weight per agent."""

    estimate: Estimate = field(repr=False, kw_only=True)

    def __post_init__(self) -> None:
        # The corrected reports replace the received ones, on first use and in their order.
        rows = {report.agent: row for row, report in enumerate(self.estimate.received)}
        self._rows = {report.agent: rows[report.agent] for report in vars(self).pop("reports")}

    @cached_property  # type: ignore[misc]
    def reports(self) -> list[Report]:  # type: ignore[override]
        return [self.estimate.reports[row] for row in self._rows.values()]

    @cached_property
    def poses(self) -> dict[Agent, FloatArray]:
        poses = self.estimate.poses.copy()
        return {agent: poses[row] for agent, row in self._rows.items()}

    @cached_property
    def objects(self) -> ObjectList:
        """The tracks, tentative ones included. Each score is the probability of existence."""
        return self.estimate.objects if self.history is None else self.history.get_objects()

    @cached_property
    def weights(self) -> dict[Agent, float]:
        weights = self.estimate.assessment.weights.tolist()
        return {agent: weights[row] for agent, row in self._rows.items()}

    @cached_property
    def flags(self) -> list[Flag]:
        return self.estimate.assessment.flags

    @cached_property
    def reliability(self) -> Cells:
        """The probability that each cell is classified correctly."""
        cells, slope = self._rasterize_free_space(), 4 * UNOBSERVED_OCCUPANCY
        cells *= FREE_OCCUPANCY_FACTOR + (slope - 2 * FREE_OCCUPANCY_FACTOR) * cells
        rasterize_tracks(cells, self.grid.packed, self.estimate.tracks, 0.0, True)
        return np.abs((self.probability <= 0.5) - cells)

    def _compute_probability(self) -> Cells:
        if not self.method.soft:
            priors, prior_weights = self._build_track_reports()
            weights = np.append(self._compute_report_weights(), prior_weights)
            reports = self.estimate.reports + priors
            return combine_evidence(self.grid, reports, self.obstacles, self.method, weights)
        cells = self._rasterize_free_space()
        rasterize_tracks(cells, self.grid.packed, self.estimate.tracks, self.method.dilation, False)
        return cells

    def _compute_report_weights(self) -> list[float]:
        """Return the weight of each of `estimate.received`, from its trust and its age."""
        rate = self.method.track / REPORT_DECAY_TIME
        pairs = zip(self.estimate.received, self.estimate.assessment.weights.tolist(), strict=True)
        return [weight * math.exp(rate * min(r.time - self.time, 0.0)) for r, weight in pairs]

    def _build_track_reports(self) -> tuple[list[Report], FloatArray]:
        """Return one report per confirmed track, and weights below that of one free observation."""
        tracks = self.estimate.tracks
        is_prior = (tracks["log_odds"] > 0) & (
            (tracks["hit_count"] > 1) | (tracks["detection_count"] == 0)
        )
        occupied, free = self.method.get_log_odds(())
        max_weight = 0.9 * min(-free / occupied, 1.0) if occupied else 0.0
        boxes = get_columns(tracks)[is_prior, BOX]
        reports = [_EMPTY_REPORT.replace_unchecked(objects=box[None].copy()) for box in boxes]
        return reports, max_weight * np.tanh(tracks["log_odds"][is_prior])

    def _rasterize_free_space(self) -> Cells:
        estimate, grid, p_free = self.estimate, self.grid, self.method.p_free
        rows = join_rows([report.packed for report in estimate.received])
        weights = np.array(self._compute_report_weights(), dtype=float)
        arguments = estimate.poses, estimate.covariances, estimate.detections, estimate.labels
        complete_labels = _correct_rows(rows, weights, *arguments)
        # With a `p_occupied` of 0.5, a box casts its shadow but is no evidence.
        model = 0.0, 0.5, p_free
        cells = rasterize_rows(grid, rows, self.obstacles, model, PROBABILITY, weights)
        clear_surroundings(cells, grid.packed, estimate.tracks, complete_labels, p_free)
        return cells

    def _describe_objects(self, row: int, column: int) -> Iterator[str]:
        tracks = self.estimate.tracks
        offsets = complex(self.grid.x[column], self.grid.y[row]) - tracks["x"] - 1j * tracks["y"]
        offsets *= np.exp(-1j * tracks["yaw"])
        gaps = np.maximum(
            abs(offsets.real) - tracks["length"] / 2, abs(offsets.imag) - tracks["width"] / 2
        )
        is_listed = np.isin(tracks["id"], self.estimate.objects.ids)
        for i in np.flatnonzero((gaps < CLEARANCE) & is_listed):
            track = tracks[i]
            position = "here" if gaps[i] <= 0 else f"{gaps[i]:.1f} m away"
            age = f", last detected {self.time - track['time']:.1f} s ago,"
            sigma = math.sqrt(np.trace(track["position_covariance"]) / 2)
            yield (
                f"Track {track['id']}{'' if track['detection_count'] else age} is {position}: "
                f"existence {1 / (1 + math.exp(-track['log_odds'])):.2f}, position σ {sigma:.2f} m."
            )


@kernel
def _correct_rows(
    rows: FloatArray,
    weights: FloatArray,
    poses: FloatArray,
    covariances: FloatArray,
    detections: Detections,
    labels: np.ndarray,
) -> np.ndarray:
    """Write the corrected poses and boxes into packed reports, and lower `weights` by pose error.

    Return the `labels` of complete reports: only those show that the ground beside a box is free.
    """
    complete_labels, count, row, i = np.empty(len(labels), np.int64), 0, 0, 0
    for agent in range(len(poses)):
        header, max_range = read_header(rows, row), 0.0
        write_row(rows, row, (poses[agent, 0], poses[agent, 1], poses[agent, 2]))
        for _ in range(header.sensor_count):
            row += 1
            max_range, rows[row, P_OCCUPIED] = max(max_range, read_sensor(rows, row).range), 0.0
        while i < len(detections) and detections[i].agent == agent:
            d = detections[i]
            if not d.body:
                row += 1
                write_row(rows, row, (d.x, d.y, d.yaw, d.length, d.width))
            complete_labels[count] = labels[i]
            count, i = count + header.is_complete, i + 1
        variance = compute_point_variance(covariances[agent], max_range / 2, 0.0)
        weights[agent] /= 1 + variance / HALVING_POSE_ERROR**2
        row += 1
    return complete_labels[:count]
