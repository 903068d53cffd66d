"""Random access to the step loop: it continues where it can, and otherwise restarts."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import NAMED_METHODS
from cpcore.datatypes.report import Agent
from cpcore.plot.explorer.view import View
from cpcore.study.arguments import FusionSpec, resolve_methods
from cpcore.study.loop import Loop, Outcome
from cpcore.study.settings import Settings, resolve_settings
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import VEHICLE_KINDS
from cpcore.world.scene import get_lane_centerlines

MAX_PATH_COUNT = 40  # vehicle paths that are drawn for a scene without lanes


class Player(ABC):
    """Computes the outcomes for any view. A subclass supplies the frames and the reports."""

    is_simulated = has_ground_truth = True
    disabled_controls: tuple[str, ...] = ()
    initial_view: View
    times: FloatArray  # of the frames, which are indexed by tick
    period: float  # s between frames
    lanes: np.ndarray  # complex points, with NaN between polylines

    def __init__(self, fusion: FusionSpec, seed: int, settings: Settings | None) -> None:
        self.settings = resolve_settings(settings)
        self.seed = validation.check_integer("seed", seed, 0)
        given = resolve_methods(fusion)
        self.methods = given | {k: v for k, v in NAMED_METHODS.items() if k not in given}
        self._default_view = View(
            0.0, tuple(given)[:2], latency=self.settings.latency, loss=self.settings.loss
        )
        self._loop: Loop | None = None
        self._last_result: tuple[Any, int, list[Outcome]] = None, 0, []

    @property
    @abstractmethod
    def agents(self) -> list[Agent]:
        """The agents of the last outcomes, the ego first."""

    @abstractmethod
    def get_grid(self, tick: int) -> Grid: ...

    @abstractmethod
    def _create_loop(self, view: View, settings: Settings) -> Loop: ...

    @abstractmethod
    def _step_loop(self, loop: Loop, view: View, tick: int, is_run_in: bool) -> list[Outcome]: ...

    def update_view(self, view: View, **changes: Any) -> View:
        """Return `view` with validated `changes`, at the time of the nearest frame."""
        if "fusion" in changes:
            names = changes["fusion"]
            names = tuple(names) if isinstance(names, list | tuple) else (names,)
            if not 1 <= len(names) <= 2:
                raise ValueError(f"fusion must name one method or two, got {len(names)}")
            changes["fusion"] = tuple(
                validation.check_choice("fusion", name, tuple(self.methods)) for name in names
            )
        for name in self.disabled_controls:
            if changes.get(name):
                raise ValueError(f"{name} applies only to a simulated scene, got {changes[name]!r}")
        view = view.replace(**changes)
        if not self.times[0] - 1e-4 <= view.time < self.times[-1] + self.period:
            start, end = self.times[[0, -1]]
            raise ValueError(f"time must be from {start:.1f} to {end:.1f} s, got {view.time}")
        tick = self.find_tick(view.time)
        if view.cell is not None and "cell" in changes:
            self.get_grid(tick).index(*view.cell)
        return view.replace(time=float(self.times[tick]))

    def copy(self) -> Self:
        """Return a player with the same agents that steps independently of this one."""
        other = copy.copy(self)
        other._loop = None
        return other

    def find_tick(self, time: float) -> int:
        return min(int(self.times.searchsorted(time - self.period / 2)), len(self.times) - 1)

    def compute_outcomes(self, view: View) -> list[Outcome]:
        """Return one outcome for each method of `view`."""
        tick, settings = self.find_tick(view.time), self.get_settings(view)
        experiment, last_tick, outcomes = self._last_result
        run_in = round(max(settings.run_in, settings.latency + settings.jitter) / self.period)
        # If a method raises, its loop is left in the middle of a step and must not continue.
        loop, self._loop = self._loop, None
        is_restart = experiment != view.experiment or not 0 <= tick - last_tick <= max(run_in, 1)
        if loop is None or is_restart:
            loop, is_restart = self._create_loop(view, settings), True
            last_tick = max(tick - run_in, 0) - 1
        for next_tick in range(last_tick + 1, tick + 1):
            loop.persistent_ids = not is_restart or next_tick == tick  # Run-in ids are not shown.
            by_name = {o.fusion: o for o in self._step_loop(loop, view, next_tick, is_restart)}
            outcomes = [by_name[name] for name in view.fusion]
        self._loop, self._last_result = loop, (view.experiment, tick, outcomes)
        return outcomes

    def get_settings(self, view: View) -> Settings:
        return replace(self.settings, latency=view.latency, loss=view.loss)


def get_lanes_or_paths(scene: xr.Dataset) -> np.ndarray:
    """Return the lanes, or else the first vehicles' paths, as complex points with NaN between."""
    if len(lanes := get_lane_centerlines(scene)):
        return lanes @ np.array([1, 1j])
    table = scene[["actor", "kind", "x", "y"]].to_dataframe()
    vehicles = table[table.kind.isin(VEHICLE_KINDS)]
    points = (vehicles.x + 1j * vehicles.y).groupby(vehicles.actor, sort=False)
    paths = (path.to_numpy()[:: 1 + len(path) // 60] for _, path in islice(points, MAX_PATH_COUNT))
    return np.array([point for path in paths for point in (*path, np.nan)], complex)
