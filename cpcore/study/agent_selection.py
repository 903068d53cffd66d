"""Select the vehicles that are agents: a fixed number, or each with a probability."""

from collections.abc import Iterable
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd

from cpcore.datatypes.grid import Grid
from cpcore.utils.random_streams import create_rng
from cpcore.world.kinds import VEHICLE_KINDS
from cpcore.world.timeline import Frame, Timeline

Actor = str | int


class CandidateAgents:
    """The actors that may be agents: `ego` and those in `connected`, or else every vehicle."""

    def __init__(self, ego: Actor | None = None, connected: Iterable[Actor] | None = None) -> None:
        if connected is not None and (isinstance(connected, str) or not np.iterable(connected)):
            raise ValueError(f"connected must be a list of actors, got {connected!r}")
        self.ego = None if ego is None else str(ego)
        self.is_closed = connected is not None
        named = [*([] if ego is None else [ego]), *(() if connected is None else connected)]
        self.ranks = {name: rank for rank, name in enumerate(dict.fromkeys(map(str, named)))}

    def find_rows(self, frame: Frame, grid: Grid) -> dict[str, int]:
        """Return the row in `frame` of each candidate on `grid`."""
        is_inside = grid.contains(frame.boxes).tolist()
        return {
            name: row
            for row, (name, kind) in enumerate(zip(frame.actors, frame.kinds.tolist(), strict=True))
            if is_inside[row]
            and (name in self.ranks or (not self.is_closed and kind in VEHICLE_KINDS))
        }

    def count_agents(self, frame: Frame, grid: Grid) -> int:
        """Return the number of candidates on `grid`, or 0 if the named ego is not among them."""
        rows = self.find_rows(frame, grid)
        return len(rows) if self.ego is None or self.ego in rows else 0

    def count_agents_per_tick(self, timeline: Timeline, grid: Grid) -> np.ndarray:
        """Return `count_agents` for each of `timeline.times`."""
        ticks, actors, kinds, positions = timeline.tabulate_ticks()
        is_named = pd.Index(actors, object).isin(self.ranks) if self.ranks else False
        is_vehicle = np.isin(kinds, [] if self.is_closed else list(VEHICLE_KINDS))
        is_candidate = grid.contains(positions) & (is_named | is_vehicle)
        count_ticks = partial(np.bincount, minlength=len(timeline.times))
        has_ego = self.ego is None or count_ticks(ticks[is_candidate & (actors == self.ego)]) > 0
        return count_ticks(ticks[is_candidate]) * has_ego


class Selector(Protocol):
    def update(self, frame: Frame) -> list[tuple[str, int]]:
        """Return each agent's name and row, the ego's first. A smaller agent set is a prefix."""


class AgentSelector:
    """Fills `slot_count` slots, or as many as there are candidates.

    An agent keeps its slot until it leaves the grid. Named actors fill a vacant slot in order.
    Otherwise "spread" selects the vehicle farthest from all agents, and "random" any.
    """

    def __init__(
        self, grid: Grid, slot_count: int, candidates: CandidateAgents, placement: str, seed: int
    ) -> None:
        self._grid, self._candidates = grid, candidates
        self._placement, self._seed = placement, seed
        self._slots: list[str | None] = [None] * slot_count

    def update(self, frame: Frame) -> list[tuple[str, int]]:
        rows, slots = self._candidates.find_rows(frame, self._grid), self._slots
        if (ego := self._candidates.ego) is not None and ego in frame.actors and slots:
            rows[ego] = frame.actors.index(ego)  # A named ego remains an agent off the grid.
            slots = [ego, *(None if name == ego else name for name in slots[1:])]
        slots = [name if name in rows else None for name in slots]
        for slot, name in enumerate(slots):
            if name is None:
                slots[slot] = self._select_vehicle(frame, rows, slots)
        agents = [name for name in slots if name is not None]
        self._slots = [*agents, *[None] * (len(slots) - len(agents))]
        return [(name, rows[name]) for name in agents]

    def _select_vehicle(
        self, frame: Frame, rows: dict[str, int], slots: list[str | None]
    ) -> str | None:
        selected = {name: rows[name] for name in slots if name is not None}
        available = [name for name in rows if name not in selected]
        if not available:
            return None
        if self._candidates.is_closed:
            return min(available, key=self._candidates.ranks.__getitem__)
        if self._placement == "random" or not selected:
            rng = create_rng(self._seed, "placement", round(frame.time, 3), len(selected))
            return available[rng.integers(len(available))]
        positions = frame.boxes[[rows[name] for name in available], None, :2]
        offsets = positions - frame.boxes[[*selected.values()], :2]
        return available[(offsets**2).sum(axis=2).min(axis=1).argmax()]


class PenetrationSelector:
    """Connects a candidate on the grid at every rate above its threshold.

    Thresholds are uniform in [0, 1) and depend only on the seed and the actor, so the agent sets
    are nested across rates. A named ego is connected at every rate.
    """

    def __init__(self, grid: Grid, max_rate: float, candidates: CandidateAgents, seed: int) -> None:
        self._grid, self._max_rate, self._candidates, self._seed = grid, max_rate, candidates, seed
        self._thresholds: dict[str, float] = {}

    def update(self, frame: Frame) -> list[tuple[str, int]]:
        rows, known = self._candidates.find_rows(frame, self._grid), self._thresholds
        self._thresholds = thresholds = {
            name: known.get(name) or create_rng(self._seed, name, "penetration").random()
            for name in rows
        }
        if (ego := self._candidates.ego) in rows:
            thresholds[ego] = -1.0
        names = sorted(thresholds, key=thresholds.__getitem__)
        return [(name, rows[name]) for name in names[: self.count_connected(self._max_rate)]]

    def count_connected(self, rate: float) -> int:
        """Return the number of agents at `rate` in the last frame."""
        return sum(threshold < rate for threshold in self._thresholds.values())

    def get_sensor_slot(self, name: str) -> int:
        """Return an index into `Settings.sensors` that is random, and constant for an agent."""
        return max(int(self._thresholds[name] * 2**40), 0)
