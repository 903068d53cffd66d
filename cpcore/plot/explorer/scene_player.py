"""The explorer's player for simulated agents in a scene."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Agent
from cpcore.plot.explorer.player import Player, get_lanes_or_paths
from cpcore.plot.explorer.view import View
from cpcore.study.agent_selection import Actor, AgentSelector
from cpcore.study.arguments import FusionSpec
from cpcore.study.loop import Loop, Outcome
from cpcore.study.scenario import DEFAULT_AGENT_COUNT, Scenario
from cpcore.study.settings import Settings
from cpcore.study.variants import reject_ignored_settings
from cpcore.world.faults import Fault
from cpcore.world.timeline import FRAME_RATE, Frame


class PersistentAgentSelector:
    """Outlives a loop, so that a change of settings keeps the same agents.

    The first `DEFAULT_AGENT_COUNT` are those of a sweep; the rest have been longest on the grid.
    """

    def __init__(self, scenario: Scenario, placement: str, seed: int) -> None:
        self._grid, self._candidates = scenario.grid, scenario.candidates
        self._selector = AgentSelector(
            scenario.grid, DEFAULT_AGENT_COUNT, scenario.candidates, placement, seed
        )
        self._other_names: list[str] = []
        self.names: list[str] = []

    def select_agents(self, frame: Frame, count: int) -> None:
        """Keep the agents that are still on the grid, and replace the others."""
        selected = [name for name, _ in self._selector.update(frame)]
        rows = self._candidates.find_rows(frame, self._grid)
        ordered = dict.fromkeys([*self._other_names, *self._candidates.ranks, *rows])
        self._other_names = [name for name in ordered if name in rows and name not in selected]
        self.names = [*selected, *self._other_names][:count]

    def update(self, frame: Frame) -> list[tuple[str, int]]:
        return [(name, frame.actors.index(name)) for name in self.names if name in frame.actors]


class ScenePlayer(Player):
    """Simulates agents in a scene. The arguments are those of `explore`."""

    def __init__(
        self,
        scene: xr.Dataset,
        fusion: FusionSpec,
        *,
        seed: int = 0,
        settings: Settings | None = None,
        grid: Grid | None = None,
        ego: Actor | None = None,
        connected: Iterable[Actor] | None = None,
        **controls: Any,
    ) -> None:
        super().__init__(fusion, seed, settings)
        reject_ignored_settings([self.settings], grid, connected is None)
        self.scenario = Scenario(scene, self.settings, grid, ego, connected)
        self.times, self.period = self.scenario.timeline.times, 1 / FRAME_RATE
        self.lanes = get_lanes_or_paths(scene)
        self._selector = PersistentAgentSelector(self.scenario, self.settings.placement, self.seed)

        # The switch changes only the settings in which the two worlds differ.
        is_realistic = self.settings.detector == "realistic"
        worlds = vars(Settings()), vars(Settings.realistic())
        changes = {
            k: v for k, v in worlds[not is_realistic].items() if v != worlds[is_realistic][k]
        }
        self._settings_by_realism = {
            is_realistic: self.settings,
            not is_realistic: replace(self.settings, **changes),
        }
        if controls.get("time") is None:
            controls["time"] = self._find_initial_time()
        view = self._default_view.replace(realistic=is_realistic)
        self.initial_view = self.update_view(view, **controls)

    @property
    def agents(self) -> list[Agent]:
        return list(self._selector.names)

    def get_grid(self, tick: int) -> Grid:
        return self.scenario.grid

    def copy(self) -> Self:
        other = super().copy()
        other._selector = copy.deepcopy(self._selector)
        return other

    def get_settings(self, view: View) -> Settings:
        settings = self._settings_by_realism[view.realistic]
        faults = settings.faults if view.fault is None else (*settings.faults, create_fault(view))
        return replace(settings, latency=view.latency, loss=view.loss, faults=faults)

    def _create_loop(self, view: View, settings: Settings) -> Loop:
        self._selector.select_agents(self.scenario.timeline.frame(view.time), view.agents)
        return self.scenario.start_loop(
            view.time,
            replace(settings, run_in=0.0),
            self.seed,
            fusion={name: self.methods[name] for name in view.fusion},
            agents=view.agents,
            noise=view.noise,
            selector=self._selector,
        )

    def _step_loop(self, loop: Loop, view: View, tick: int, is_run_in: bool) -> list[Outcome]:
        frame = self.scenario.timeline.frame(float(self.times[tick]))
        if not is_run_in:
            self._selector.select_agents(frame, view.agents)
        return loop.step(frame)

    def _find_initial_time(self) -> float:
        """Return an early time, after a full run-in, that has many candidate agents."""
        timeline, candidates = self.scenario.timeline, self.scenario.candidates
        start = min(round(self.settings.run_in * FRAME_RATE), len(self.times) - 1)
        times = self.times[start :: 1 + len(self.times) // 200].tolist()
        if candidates.ego is not None:  # It may be present only briefly.
            present = self.times[~np.isnan(timeline.get_poses(candidates.ego, self.times)[:, 0])]
            times = present[:: 1 + len(present) // 200].tolist() or [self.times[start]]
        counts = [candidates.count_agents(timeline.frame(t), self.scenario.grid) for t in times]
        return times[np.minimum(counts, 2 * DEFAULT_AGENT_COUNT).argmax()]


def create_fault(view: View) -> Fault:
    """Return the fault that the controls select, which must not be None."""
    return Fault(str(view.fault), view.faulty - 1, witnesses=min(view.agents - 1, 2))
