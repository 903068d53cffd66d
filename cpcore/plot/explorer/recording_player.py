"""The explorer's player for recorded reports."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Agent, Report
from cpcore.plot.explorer.player import Player, get_lanes_or_paths
from cpcore.plot.explorer.view import View
from cpcore.study.arguments import FusionSpec
from cpcore.study.loop import Loop, Outcome
from cpcore.study.settings import Settings
from cpcore.study.sources import ExternalEstimates, ReportSet
from cpcore.study.sources.frame_times import estimate_period, group_reports_by_frame
from cpcore.study.variants import reject_ignored_settings
from cpcore.utils import validation
from cpcore.world.scene import obstacles_of
from cpcore.world.timeline import FRAME_RATE, Frame, get_timeline

MIN_GRID_SIZE, MAX_GRID_SIZE = 40.0, 160.0  # m; on a longer drive the grid follows the ego
GRID_MARGIN = 5.0  # m


class RecordingPlayer(Player):
    """Plays recorded reports, and is the loop's source. The arguments are those of `explore`."""

    is_simulated = False
    disabled_controls = "noise", "realistic", "fault"

    def __init__(
        self,
        reports: Iterable[Report],
        fusion: FusionSpec,
        *,
        labels: xr.Dataset | None = None,
        seed: int = 0,
        settings: Settings | None = None,
        grid: Grid | None = None,
        ego: Agent | None = None,
        **controls: Any,
    ) -> None:
        super().__init__(fusion, seed, settings)
        reject_ignored_settings([self.settings], grid)
        self._timeline = None if labels is None else get_timeline(labels)
        span = () if self._timeline is None else (self._timeline.start, self._timeline.end)
        self._frames = dict(group_reports_by_frame(reports, *span))
        self.times = np.array(list(self._frames))
        self.period = estimate_period(self.times) if len(self.times) > 1 else 1 / FRAME_RATE
        self.has_ground_truth = labels is not None
        self.lanes = np.zeros(0, complex) if labels is None else get_lanes_or_paths(labels)
        self._obstacles = np.zeros((0, 5)) if labels is None else obstacles_of(labels)

        # Agents are numbered in order of appearance, after the ego.
        agents = {str(r.agent): r.agent for frame in self._frames.values() for r in frame}
        first = [] if ego is None else [validation.check_choice("ego", str(ego), tuple(agents))]
        self._all_agents = self._agents = [
            agents[name] for name in dict.fromkeys([*first, *agents])
        ]
        self._grid, self._is_grid_moving = self._fit_grid() if grid is None else (grid, False)
        if controls.get("time") is None:
            controls["time"] = min(self.times[0] + self.settings.run_in, self.times[-1])
        view = self._default_view.replace(agents=int(np.clip(len(agents), 1, 1000)), noise=0.0)
        self.initial_view = self.update_view(view, **controls)

    @property
    def agents(self) -> list[Agent]:
        return self._agents

    def get_grid(self, tick: int) -> Grid:
        if not self._is_grid_moving:
            return self._grid
        frames = (self._frames[time] for time in self.times[tick::-1])
        if (reports := next(filter(None, frames), None)) is None:
            return self._grid
        x, y = self._sort_reports(reports)[0].pose[:2].round()
        return Grid(self._grid.size, self._grid.cells, (x, y))

    def step(self, frame: Frame, external_estimates: ExternalEstimates) -> list[ReportSet]:
        """Return the reports of the selected agents, as a `ReportSource`."""
        reports = [r for r in self._frames[frame.time] if r.agent in self._agents]
        return [ReportSet(len(self._agents), 0.0, self._sort_reports(reports), ())]

    def _create_loop(self, view: View, settings: Settings) -> Loop:
        self._agents = self._all_agents[: view.agents]
        methods = {name: self.methods[name] for name in view.fusion}
        return Loop(
            self._grid, self._obstacles, self, fusion=methods, seed=self.seed, settings=settings
        )

    def _step_loop(self, loop: Loop, view: View, tick: int, is_run_in: bool) -> list[Outcome]:
        loop.grid, time = self.get_grid(tick), float(self.times[tick])
        if self._timeline is not None:
            return loop.step(self._timeline.frame(time))
        return loop.step(Frame(time, (), np.zeros(0, str), np.zeros((0, 5)), np.zeros((0, 2))))

    def _sort_reports(self, reports: list[Report]) -> list[Report]:
        return sorted(reports, key=lambda report: self._all_agents.index(report.agent))

    def _fit_grid(self) -> tuple[Grid, bool]:
        """Return a grid around the agents and their objects, and whether it must follow the ego.

        A `grid_size` or `grid_center` that differs from its default takes precedence.
        """
        frames = [frame for frame in self._frames.values() if frame]
        point_sets = [
            np.vstack([(report.pose[:2], *report.objects[:, :2]) for report in frame])
            for frame in frames[:: 1 + len(frames) // 200]
        ]
        low, high = np.quantile(np.vstack(point_sets or [np.zeros(2)]), (0.005, 0.995), axis=0)
        extent = np.ceil((high - low).max() + 2 * GRID_MARGIN)
        size, center = self.settings.grid_size, self.settings.grid_center
        if size == Settings.grid_size:
            size = np.clip(extent, MIN_GRID_SIZE, MAX_GRID_SIZE)
        cell_count = max(round(size / self.settings.cell_size), 1)
        grid = Grid(size, cell_count, center or ((low + high) / 2).round())
        return grid, center is None and bool(extent > size)
