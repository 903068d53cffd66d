"""Measure pose alignment on single frames with known pose errors, without a tracker."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from cpcore.study.arguments import FusionSpec, resolve_methods
from cpcore.study.loop import Outcome
from cpcore.study.metrics.cells import compute_metrics
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings
from cpcore.world.timeline import Frame
from experiments.case_study import CaseStudy

WORLD = Settings(
    grid_size=100.0,
    sensor_range=40.0,
    sensor_fov=math.tau,
    position_error=0.1,
    pose_error=(2.0, math.radians(2.0)),
    window=1,
    run_in=0.0,
)
DETECTORS = {
    "position": replace(WORLD, heading_error=0.0, size_error=0.0, velocity_error=0.0),
    "position, heading, size and velocity": WORLD,
}


def step_with_exact_poses(
    scenario: Scenario, frame: Frame, settings: Settings, **options: Any
) -> list[Outcome]:
    """Run one frame with true poses, except for the peers' `pose_error`.

    The particle filter cannot give that: without GNSS noise it still has to estimate the heading.
    """
    pose_estimates = {
        actor: (box[:3], np.zeros((3, 3)), math.hypot(*velocity))
        for actor, box, velocity in zip(frame.actors, frame.boxes, frame.velocities, strict=True)
    }
    return scenario.start_loop(frame.time, settings, **options).step(frame, pose_estimates)


def measure_pose_error_effect(
    case: CaseStudy, seed: int, frames: int, fusion: FusionSpec, settings: Settings = WORLD
) -> xr.Dataset:
    """Return whole-grid F1 with and without the peers' `pose_error`, on the same detections."""
    settings = replace(settings, frames=frames)
    scenario = Scenario(case.scene, settings)
    options = {"agents": case.max_agent_count, "fusion": fusion}
    variants = {"exact": replace(settings, pose_error=(0.0, 0.0)), "off": settings}
    counts = [
        [
            [
                outcome.compute_counts()
                for outcome in step_with_exact_poses(scenario, frame, variant, seed=seed, **options)
            ]
            for variant in variants.values()
        ]
        for frame in map(
            scenario.timeline.frame,
            np.ravel(scenario.sample_windows(case.max_agent_count, seed, settings)),
        )
    ]
    return xr.Dataset(
        {"grid_f1": (("peers", "fusion"), compute_metrics(np.sum(counts, axis=0))["grid_f1"])},
        {"peers": list(variants), "fusion": list(resolve_methods(fusion))},
    )
