"""Measure how often and how soon the flags identify a faulty agent, and their false alarm rate."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr

from cpcore.datatypes.method import Method
from cpcore.study.loop import Outcome
from cpcore.study.metrics.cells import COUNTS, compute_metrics
from cpcore.study.settings import Settings
from cpcore.world.faults import FAULT_KINDS, PHANTOM_ID, Fault
from cpcore.world.timeline import FRAME_RATE
from experiments.case_study import CaseStudy

# Each peer's pose has a small error, which its covariance includes.
DEFAULT_WORLD = Settings(pose_error=(0.3, math.radians(0.3)))
# The settings and the GNSS σ (m) of each world in which false alarms are counted.
WORLDS = {
    "default": (DEFAULT_WORLD, 0.0),
    "1 false positive": (replace(DEFAULT_WORLD, false_positives=1), 0.0),
    "3 false positives": (replace(DEFAULT_WORLD, false_positives=3), 0.0),
    "realistic, 0.5 m": (Settings.realistic(), 0.5),
    "realistic, 2 m": (Settings.realistic(), 2.0),
}
METHODS = {"robust": Method.robust(), "no trust": Method.robust(trust=False)}
EPISODE_FRAMES = 30
COUNT_NAMES = "faulty", "detected", "fault_free", "false_alarms"


def count_flags(outcome: Outcome, fault: Fault | None) -> np.ndarray:
    """Return one frame's COUNT_NAMES: the faulty and the fault-free agents, and those flagged."""
    flagged_agents = {flag.agent for flag in outcome.fused.flags}
    counts = np.zeros(len(COUNT_NAMES), int)
    for slot, report in enumerate(outcome.reports):
        offset = 0 if fault is not None and slot == fault.slot else 2
        counts[offset : offset + 2] += 1, report.agent in flagged_agents
    return counts


def evaluate_single_frames(case: CaseStudy, seed: int, frames: int) -> xr.Dataset:
    """Return the COUNT_NAMES of frames with an invented car, each fused without history."""
    fault = Fault("invent")
    settings = replace(DEFAULT_WORLD, faults=(fault,), frames=frames, window=1, run_in=0.0)
    counts = np.zeros(len(COUNT_NAMES), int)
    for outcome in case.iterate_outcomes(settings, seed, fusion="robust"):
        id_arrays = [report.object_ids for report in outcome.reports]
        if any(ids is not None and PHANTOM_ID in ids for ids in id_arrays):
            counts += count_flags(outcome, fault)
    return xr.Dataset(dict(zip(COUNT_NAMES, counts, strict=True)))


def evaluate_false_alarms(case: CaseStudy, seed: int, episodes: int) -> xr.Dataset:
    """Return the COUNT_NAMES of each of WORLDS without a fault."""
    counts = np.zeros((len(COUNT_NAMES), len(WORLDS)), int)
    for index, world in enumerate(WORLDS):
        for episode in _iterate_episodes(case, seed, episodes, world, None, "robust"):
            counts[:, index] += sum(count_flags(outcome, None) for (outcome,) in episode)
    variables = {name: ("world", row) for name, row in zip(COUNT_NAMES, counts, strict=True)}
    return xr.Dataset(variables, {"world": list(WORLDS)})


def evaluate_faults(
    case: CaseStudy, seed: int, episodes: int, world: str = "default"
) -> xr.Dataset:
    """Return the robust method's COUNT_NAMES over the `delay` since a fault started, and grid F1.

    `first_detections` counts the episodes by the delay of their first flag.
    """
    counts = np.zeros((len(COUNT_NAMES) + 1, len(FAULT_KINDS), EPISODE_FRAMES), int)
    cell_counts = np.zeros((len(FAULT_KINDS), len(METHODS), len(COUNTS)))
    for index, kind in enumerate(FAULT_KINDS):
        fault = Fault(kind)
        for episode in _iterate_episodes(case, seed, episodes, world, fault, METHODS):
            was_detected = False
            for step, outcomes in enumerate(episode):
                frame_counts = count_flags(outcomes[0], fault)
                is_detected = frame_counts[COUNT_NAMES.index("detected")] > 0
                counts[:, index, step] += *frame_counts, is_detected and not was_detected
                was_detected |= is_detected
                cell_counts[index] += [outcome.compute_counts() for outcome in outcomes]
    names = *COUNT_NAMES, "first_detections"
    variables = {name: (("fault", "delay"), row) for name, row in zip(names, counts, strict=True)}
    grid_f1 = ("fault", "fusion"), compute_metrics(cell_counts)["grid_f1"]
    delays = np.arange(EPISODE_FRAMES) / FRAME_RATE
    coordinates = {"fault": list(FAULT_KINDS), "fusion": list(METHODS), "delay": delays}
    return xr.Dataset(variables | {"grid_f1": grid_f1}, coordinates)


def _iterate_episodes(
    case: CaseStudy,
    seed: int,
    episodes: int,
    world: str,
    fault: Fault | None,
    fusion: str | dict[str, Method],
) -> Iterator[Iterator[list[Outcome]]]:
    """Yield the steps of each window. `fault` starts with the window, after a fault-free run-in."""
    settings, noise = WORLDS[world]
    settings = replace(settings, frames=episodes * EPISODE_FRAMES, window=EPISODE_FRAMES)
    scenario, agent_count = case.scenario, case.max_agent_count
    for times in scenario.sample_windows(agent_count, seed, settings):
        start = float(times[0])
        faults = () if fault is None else (replace(fault, start=start),)
        options = {"agents": agent_count, "noise": noise, "fusion": fusion}
        loop = scenario.start_loop(start, replace(settings, faults=faults), seed, **options)
        yield map(loop.step, map(scenario.timeline.frame, times.tolist()))
