"""A scene on a grid: the frames that can be scored, and the loop over windows of them."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Report
from cpcore.study.agent_selection import (
    Actor,
    AgentSelector,
    CandidateAgents,
    PenetrationSelector,
    Selector,
)
from cpcore.study.arguments import (
    validate_agent_counts,
    validate_noise_levels,
    validate_penetration_rates,
)
from cpcore.study.grid_placement import grid_for
from cpcore.study.loop import Loop, Outcome
from cpcore.study.metrics.cells import get_frame_at
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.sources.simulated import SimulatedSource
from cpcore.study.variants import reject_ignored_settings
from cpcore.utils import validation
from cpcore.utils.random_streams import create_rng
from cpcore.utils.validation import FloatArray
from cpcore.world.scene import obstacles_of
from cpcore.world.timeline import FRAME_RATE, get_timeline

DEFAULT_AGENT_COUNT = 6
PLAY_OPTIONS = "fusion", "agents", "penetration_rate", "noise", "seed", "link", "persistent_ids"


class Scenario:
    """A scene on a grid, with the actors that may be agents."""

    def __init__(
        self,
        scene: xr.Dataset,
        settings: Settings,
        grid: Grid | None = None,
        ego: Actor | None = None,
        connected: Iterable[Actor] | None = None,
    ) -> None:
        self.timeline, self.obstacles = get_timeline(scene), obstacles_of(scene)
        self.candidates = CandidateAgents(ego, connected)
        for name in self.candidates.ranks:
            self.timeline.get_poses(name, self.timeline.start)  # Raises for an unknown actor.
        self.grid = grid_for(scene, settings, list(self.candidates.ranks)) if grid is None else grid
        validation.check_instance("grid", self.grid, Grid)

    @cached_property
    def available_agent_counts(self) -> np.ndarray:
        """The number of candidate agents at each of `timeline.times`."""
        return self.candidates.count_agents_per_tick(self.timeline, self.grid)

    def find_usable_ticks(self, min_agent_count: int) -> np.ndarray:
        """Return the ticks that have a road user, the named ego, and enough candidate agents.

        `min_agent_count` does not apply to `connected` actors, whose number is part of the result.
        """
        ticks = self.timeline.occupied_ticks
        min_agent_count = 0 if self.candidates.is_closed else min_agent_count
        min_agent_count = max(min_agent_count, self.candidates.ego is not None)
        if not min_agent_count:
            return ticks
        return ticks[self.available_agent_counts[ticks] >= min_agent_count]

    def sample_windows(
        self, min_agent_count: int, seed: int, settings: Settings
    ) -> list[FloatArray]:
        """Return the times of the windows that one seed scores, spread over the usable ticks."""
        usable = self.find_usable_ticks(min_agent_count)
        frame_count = min(settings.frames, len(usable))
        sizes = np.diff([*range(0, frame_count, settings.window), frame_count])
        # Stratified sampling of the number of unscored frames before each window avoids overlaps.
        strata = np.arange(len(sizes)) + create_rng(seed, "windows").random(len(sizes))
        unscored_counts = (strata / len(sizes) * (len(usable) - frame_count + 1)).astype(int)
        starts = unscored_counts + np.cumsum(sizes) - sizes
        return [
            self.timeline.times[contiguous_ticks]
            for ticks in (usable[a : a + n] for a, n in zip(starts, sizes, strict=True))
            for contiguous_ticks in np.split(ticks, np.flatnonzero(np.diff(ticks) > 1) + 1)
        ]

    def create_source(
        self,
        settings: Settings,
        *,
        agents: int | Iterable[int] | None = None,
        penetration_rate: float | Iterable[float] | None = None,
        noise: float | Iterable[float] = 0.0,
        seed: int = 0,
        selector: Selector | None = None,
    ) -> SimulatedSource:
        """Return simulated agents: six by default. `selector` replaces the built-in selection."""
        seed, candidates = validation.check_integer("seed", seed, 0), self.candidates
        agent_sets: tuple[float, ...]
        if penetration_rate is not None:
            agent_sets = validate_penetration_rates(penetration_rate, agents)
            selector = selector or PenetrationSelector(self.grid, max(agent_sets), candidates, seed)
        else:
            agent_sets = validate_agent_counts(DEFAULT_AGENT_COUNT if agents is None else agents, 0)
            selector = selector or AgentSelector(
                self.grid, max(agent_sets), candidates, settings.placement, seed
            )
        levels, history = validate_noise_levels(noise), self.timeline.get_poses
        return SimulatedSource(
            self.obstacles, selector, agent_sets, levels, seed, settings, history
        )

    def start_loop(self, time: float, settings: Settings, seed: int = 0, **options: Any) -> Loop:
        """Return a `Loop` that has processed the run-in frames before `time`.

        `options` are those of `create_source`, and `fusion`, `link` and `persistent_ids` of `Loop`.
        """
        loop_options = {
            name: options.pop(name)
            for name in ("fusion", "link", "persistent_ids")
            if name in options
        }
        source = self.create_source(settings, seed=seed, **options)
        loop = Loop(self.grid, self.obstacles, source, settings=settings, seed=seed, **loop_options)
        for run_in_time in self.get_run_in_times(time, settings):
            loop.step(self.timeline.frame(run_in_time))
        return loop

    def reject_inactive_faults(self, settings: Settings, agent_count: float) -> None:
        """Raise for a fault in a slot that no agent occupies, or that starts after the scene."""
        slot_count, end = agent_count + len(settings.roadside), self.timeline.end
        for fault in settings.faults:
            if fault.slot >= slot_count:
                raise ValueError(
                    f"faults must have a slot below {slot_count} (the number of agents and "
                    f"roadside units; the ego's slot is 0), got {fault}"
                )
            if fault.start is not None and fault.start > end:
                raise ValueError(f"faults must start by the scene's end at {end:g} s, got {fault}")

    def get_run_in_times(self, time: float, settings: Settings) -> list[float]:
        """Return the times of the unscored frames before a window that starts at `time`."""
        # A run-in that is shorter than the channel's delay would score an empty channel.
        run_in = settings.run_in and max(settings.run_in, settings.latency + settings.jitter)
        step_count = min(round(run_in * FRAME_RATE), _count_steps(time - self.timeline.start))
        return [time - step / FRAME_RATE for step in range(step_count, 0, -1)]

    def iterate_windows(
        self, min_agent_count: int, seed: int, settings: Settings, **options: Any
    ) -> Iterator[tuple[Loop, Iterator[list[Outcome]]]]:
        """Yield each window's loop after its run-in, and an iterator that steps it frame by frame.

        `options` are those of `start_loop`.
        """
        for times in self.sample_windows(min_agent_count, seed, settings):
            loop = self.start_loop(float(times[0]), settings, seed, **options)
            yield loop, map(loop.step, map(self.timeline.frame, times.tolist()))


def _count_steps(duration: float) -> int:
    return math.floor(duration * FRAME_RATE + 1e-3)


def play(
    scene: xr.Dataset,
    start: float,
    frames: int = 1,
    *,
    settings: Settings | None = None,
    grid: Grid | None = None,
    ego: Actor | None = None,
    connected: Iterable[Actor] | None = None,
    **options: Any,
) -> Iterator[Outcome]:
    """Yield the outcomes of 10 Hz frames from `start`.

    `options` are `fusion`, `agents` or `penetration_rate`, `noise`, `seed` and `link`.
    """
    if unknown := sorted(options.keys() - set(PLAY_OPTIONS)):
        raise TypeError(f"options must be among {', '.join(PLAY_OPTIONS)}, got {unknown}")
    settings = resolve_settings(settings)
    has_placement = connected is None and options.get("penetration_rate") is None
    reject_ignored_settings([settings], grid, has_placement)
    scenario = Scenario(scene, settings, grid, ego, connected)
    start = get_frame_at(scenario.timeline, start).time
    frames = validation.check_integer("frames", frames, 1)
    if options.get("penetration_rate") is None:
        agents = DEFAULT_AGENT_COUNT if options.get("agents") is None else options["agents"]
        scenario.reject_inactive_faults(settings, max(validate_agent_counts(agents, 0)))
    loop = scenario.start_loop(start, settings, **options)
    for step in range(min(frames, _count_steps(scenario.timeline.end - start) + 1)):
        yield from loop.step(scenario.timeline.frame(start + step / FRAME_RATE))


def observe(
    scene: xr.Dataset,
    time: float,
    agents: int | None = None,
    noise: float = 2.0,
    seed: int = 0,
    *,
    settings: Settings | None = None,
    grid: Grid | None = None,
    ego: Actor | None = None,
    connected: Iterable[Actor] | None = None,
) -> list[Report]:
    """Return the agents' reports of one frame, the ego's first, each named after its actor.

    `agents` defaults to six, or as many as there are. `noise` is the GNSS σ per axis in metres,
    before the filter. The reports are as sent, before the channel.
    """
    settings = resolve_settings(settings)
    reject_ignored_settings([settings], grid, connected is None)
    scenario = Scenario(scene, settings, grid, ego, connected)
    frame = get_frame_at(scenario.timeline, time)
    available_count = scenario.candidates.count_agents(frame, scenario.grid)
    if agents is None:
        agents = min(DEFAULT_AGENT_COUNT, max(available_count, 1))
    if validation.check_integer("agents", agents, 0) > available_count:
        cause = "" if ego is None or available_count else f"; ego {ego!r} is not on the grid"
        raise ValueError(
            f"agents must be at most {available_count} (the number of candidate agents on the "
            f"grid at time {time:g}{cause}), got {agents}"
        )
    scenario.reject_inactive_faults(settings, agents)
    noise = validation.check_number("noise", noise, 0)
    source = scenario.create_source(settings, agents=agents, noise=noise, seed=seed)
    return source.step(frame, {})[0].reports
