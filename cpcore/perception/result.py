"""The result of `fuse`. Every grid, and the list of objects, is computed on first use."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cpcore.datatypes.flag import Flag
from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import ObjectList
from cpcore.datatypes.report import Agent, Report
from cpcore.perception.fusion.evidence import evidence, rasterize_reports
from cpcore.perception.fusion.late_fusion import rasterize_objects
from cpcore.perception.fusion.object_history import ObjectHistory
from cpcore.perception.fusion.rules import combine_evidence
from cpcore.perception.raster.scanline import CONFLICT, FREE_VOTES, OCCUPIED_VOTES
from cpcore.perception.reliability import flag_objects_outside_fov, flag_pose_uncertainty
from cpcore.perception.robust.fault_detection import flag_conflicts
from cpcore.utils.display import render_html
from cpcore.utils.validation import FloatArray

UNCERTAINTY_MARGIN = 0.1  # A cell whose probability is this close to 0.5 is uncertain.


@dataclass(eq=False)
class Fused:
    """An occupancy grid, its objects and its evidence. Grids are (cells, cells), indexed [y, x]."""

    grid: Grid
    time: float
    given_probability: NDArray[np.floating] | None = field(repr=False)  # From a custom method.
    reports: list[Report] = field(repr=False)  # One per agent, as the method used them.
    obstacles: FloatArray = field(repr=False)
    method: Method
    dropped: int = 0  # The number of reports that were too old or dated in the future.
    _: KW_ONLY
    history: ObjectHistory | None = field(default=None, repr=False)
    given_objects: ObjectList | None = field(default=None, repr=False)  # From a custom method.
    state: Any = field(default=None, repr=False)  # A custom method's private state.

    def _repr_html_(self) -> str:
        return render_html("render_fused", self)

    @cached_property
    def probability(self) -> NDArray[np.floating]:
        """The probability that each cell is occupied; 0.5 is unknown."""
        if self.given_probability is not None:
            return self.given_probability
        return self._compute_probability()

    def _compute_probability(self) -> NDArray[np.floating]:
        if self.given_objects is not None or self.method.rule == "late_fusion":
            return rasterize_objects(
                self.grid, self.objects, self.reports, self.obstacles, self.method
            )
        return combine_evidence(self.grid, self.reports, self.obstacles, self.method)

    @cached_property
    def objects(self) -> ObjectList:
        """The objects, tentative ones included. Ids persist if `fuse` was given `previous`.

        A method that fuses cells lists the reported boxes without duplicates, each with the
        probability at its centre as its score.
        """
        if self.given_objects is not None:
            return self.given_objects
        history = self.history or ObjectHistory(self.time, self.reports, self.method, None)
        objects = history.get_objects()
        if self.method.rule == "late_fusion":
            return objects
        return objects.replace_unchecked(scores=self._sample_probability(objects))

    def _sample_probability(self, objects: ObjectList) -> FloatArray:
        """Return the probability at each object's centre, from a grid of that one cell."""
        scores, centers = objects.scores.copy(), objects.boxes[:, :2]
        if self.given_probability is not None:
            for index in np.flatnonzero(self.grid.contains(centers)).tolist():
                scores[index] = self.given_probability[self.grid.index(*centers[index].tolist())]
            return scores
        positions = np.array([report.pose[:2] for report in self.reports])
        radii = np.array([_compute_evidence_radius(report) for report in self.reports])
        for index, center in enumerate(centers):
            in_range = np.hypot(*(positions - center).T) <= radii + 2 * self.method.dilation
            reports = [self.reports[i] for i in np.flatnonzero(in_range)]
            cell = Grid(self.grid.resolution, 1, center)
            scores[index] = combine_evidence(cell, reports, self.obstacles, self.method)[0, 0]
        return scores

    @cached_property
    def poses(self) -> dict[Agent, FloatArray]:
        """Each agent's (x, y, yaw) as the method used it."""
        return {report.agent: report.pose for report in self.reports}

    @cached_property
    def weights(self) -> dict[Agent, float]:
        """The factor, from 0 to 1, by which the method scaled each agent's evidence."""
        return {report.agent: 1.0 for report in self.reports}

    @cached_property
    def occupied_votes(self) -> NDArray[np.float32]:
        """The number of agents that classify each cell as occupied."""
        return self._count_votes(OCCUPIED_VOTES)

    @cached_property
    def free_votes(self) -> NDArray[np.float32]:
        """The number of agents that classify each cell as free."""
        return self._count_votes(FREE_VOTES)

    def _count_votes(self, output: int) -> NDArray[np.float32]:
        return rasterize_reports(self.grid, self.reports, self.obstacles, self.method.model, output)

    @property
    def unseen(self) -> NDArray[np.bool_]:
        """The cells that no agent observes."""
        return self.occupied_votes + self.free_votes == 0

    @property
    def conflict(self) -> NDArray[np.bool_]:
        """The cells that one agent classifies as occupied and another as free."""
        return self._count_votes(CONFLICT) > 0

    @property
    def uncertain(self) -> NDArray[np.bool_]:
        """The cells near 0.5, for lack of evidence or through conflict."""
        return np.abs(self.probability - 0.5) < UNCERTAINTY_MARGIN

    @cached_property
    def reliability(self) -> NDArray[np.floating]:
        """The method's own estimate of the probability that each cell is classified correctly."""
        return np.maximum(self.probability, 1 - self.probability)

    @cached_property
    def flags(self) -> list[Flag]:
        """The agents that may be faulty, with reasons."""
        flags: list[Flag] = []
        for report in self.reports:
            flags += flag_pose_uncertainty(report)
            flags += flag_objects_outside_fov(report, self.obstacles, self.method.dilation)
        return flags + flag_conflicts(self.reports, self.obstacles, self.time, self.method)

    def explain(self, x: float, y: float, labels: Mapping[Agent, str] | None = None) -> str:
        """Describe the cell at (x, y): its classification, each agent's evidence, and the flags.

        `labels` gives display names, which replace "Agent <id>".
        """
        cell = self.grid.index(x, y)

        def get_label(agent: Agent) -> str:
            return (labels or {}).get(agent, f"Agent {agent}")

        lines = [f"({x:.2f}, {y:.2f}) is {self._classify_cell(x, y)}."]
        if self.unseen[cell]:
            lines.append("No agent observes this cell.")
        elif self.conflict[cell]:
            lines.append("The agents disagree.")
        for report in self.reports:
            occupied, free = evidence(self.grid, report, self.obstacles, self.method.dilation)
            vote = "classifies it as free" if free[cell] else "does not observe it"
            vote = "classifies it as occupied" if occupied[cell] else vote
            weight = self.weights[report.agent]
            lines.append(f"{get_label(report.agent)} {vote} (weight {weight:.2f}).")
        lines += self._describe_objects(*cell)
        lines += [f"{get_label(f.agent)} is flagged ({f.kind}): {f.reason}." for f in self.flags]
        return "\n".join(lines)

    def _classify_cell(self, x: float, y: float) -> str:
        cell = self.grid.index(x, y)
        probability = self.probability[cell]
        center_x, center_y, yaw, length, width = self.obstacles[:, :5].T
        offsets = (x - center_x + 1j * (y - center_y)) * np.exp(-1j * yaw)
        is_inside = (np.abs(offsets.real) <= length / 2) & (np.abs(offsets.imag) <= width / 2)
        if probability <= 0.5 and is_inside.any():
            return "inside a static obstacle of the map"
        if probability == 0.5:
            return "unknown: probability 0.500"
        return (
            f"classified as {'occupied' if probability > 0.5 else 'free'}: "
            f"probability {probability:.3f}, reliability {self.reliability[cell]:.3f}"
        )

    def _describe_objects(self, row: int, column: int) -> Iterator[str]:
        """Yield the lines of `explain` about tracks near a cell. Only a tracker has any."""
        yield from ()

    def to_xarray(self) -> xr.Dataset:
        """Return the grids over (y, x) in metres, ready for `to_netcdf`."""
        names = "probability", "reliability", "occupied_votes", "free_votes", "conflict"
        return xr.Dataset(
            {name: (("y", "x"), getattr(self, name)) for name in names},
            {"x": ("x", self.grid.x, {"units": "m"}), "y": ("y", self.grid.y, {"units": "m"})},
            {"time": self.time, "dropped": self.dropped},
        )


def _compute_evidence_radius(report: Report) -> float:
    """Return a distance from the pose (m) beyond which the report has no evidence."""
    boxes = report.objects
    radii = np.hypot(*(boxes[:, :2] - report.pose[:2]).T) + boxes[:, 3:].sum(axis=1)
    sensor_radii = [sensor.range + np.hypot(*sensor.mount[:2]) for sensor in report.sensors]
    return max([radii.max(initial=0.0), sum(report.size or ()), *sensor_radii]) + 1e-6
