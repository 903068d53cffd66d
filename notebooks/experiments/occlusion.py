"""Measure how long a method retains a road user that the ego can no longer detect."""

from typing import Any

import numpy as np
import xarray as xr

from cpcore.datatypes.report import Report
from cpcore.perception.fusion.evidence import evidence
from cpcore.study.arguments import FusionSpec, resolve_methods
from cpcore.study.settings import Settings
from cpcore.world.timeline import FRAME_RATE
from experiments.case_study import CaseStudy

MAX_DURATION = 2.0  # s
WINDOW_FRAME_COUNT = 100  # frames


def count_occluded_cells(
    case: CaseStudy, seed: int, frames: int, fusion: FusionSpec = "robust"
) -> xr.Dataset:
    """Count the cells of undetectable road users and those `found`, by time since detectable.

    The ego is the only agent, and has no GNSS noise. A road user is undetectable when it is
    occluded, outside the opening angle or out of range.
    """
    settings = Settings(frames=frames, window=WINDOW_FRAME_COUNT)
    method_names = list(resolve_methods(fusion))
    step_count = round(MAX_DURATION * FRAME_RATE)
    counts = np.zeros((2, len(method_names), step_count), int)
    options: dict[str, Any] = {"agents": 1, "fusion": fusion}
    for _, steps in case.scenario.iterate_windows(case.max_agent_count, seed, settings, **options):
        last_visible_steps: dict[tuple[str, str], int] = {}
        for step, outcomes in enumerate(steps):
            frame = outcomes[0].frame
            ego = outcomes[0].truth.visibilities[0]
            for actor, box, fraction in zip(
                frame.actors, frame.boxes, ego.visible_fractions, strict=True
            ):
                age = step - last_visible_steps.get((ego.agent, actor), -step_count - 1)
                if fraction > settings.min_visible:
                    last_visible_steps[ego.agent, actor] = step
                elif age <= step_count:
                    box_report = Report(actor, frame.time, box[:3], size=box[3:])
                    cells = np.flatnonzero(evidence(case.grid, box_report, dilation=0.0)[0])
                    counts[0, :, age - 1] += len(cells)
                    counts[1, :, age - 1] += [
                        (outcome.fused.probability.ravel()[cells] > 0.5).sum()
                        for outcome in outcomes
                    ]
    dims = "fusion", "hidden"
    seconds = xr.Variable("hidden", np.arange(1, step_count + 1) / FRAME_RATE, {"units": "s"})
    return xr.Dataset(
        {"cells": (dims, counts[0]), "found": (dims, counts[1])},
        {"fusion": method_names, "hidden": seconds},
    )
