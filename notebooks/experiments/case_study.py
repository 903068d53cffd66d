"""The scene that the paper's notebooks study, and the measurements that illustrate each step."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from cpcore.perception.pipeline import fuse
from cpcore.perception.reliability import AGREEMENT_CLASSES, CHI2_95, classify_agreement
from cpcore.study.loop import Outcome
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.sweep import DEFAULT_AGENT_COUNTS
from cpcore.study.tables import escape_markdown
from cpcore.utils import validation
from cpcore.utils.extras import import_optional
from cpcore.utils.fingerprint import compute_fingerprint
from cpcore.world.readers import read_scene
from cpcore.world.scene import roundabout


class CaseStudy:
    """The default roundabout, or the scene in a file, with the agent counts that it can supply."""

    def __init__(self, path: str | None = None) -> None:
        self.path, self.is_default = path, path is None
        self.scene = roundabout() if path is None else read_scene(path)
        self.scenario = Scenario(self.scene, Settings())
        self.grid = self.scenario.grid
        if not (available_count := int(self.scenario.available_agent_counts.max())):
            raise ValueError(f"scene has no vehicle on {self.grid} that could be an agent")
        self.agent_counts = tuple(
            sorted({min(count, available_count) for count in DEFAULT_AGENT_COUNTS})
        )
        self.max_agent_count = self.agent_counts[-1]

    @property
    def provenance_note(self) -> str:
        """A Markdown sentence on which inputs are recorded and which are simulated."""
        if self.path is None:
            return "The traffic is SUMO's, and sensing is simulated in two dimensions."
        file_name = escape_markdown(Path(self.path).name)
        note = f"The traffic is from {file_name}; sensing, GNSS and odometry are simulated."
        if self.agent_counts != DEFAULT_AGENT_COUNTS:
            note += f" At most {self.max_agent_count} vehicles can be agents at once."
        return note

    def iterate_outcomes(
        self, settings: Settings, seed: int = 0, **options: Any
    ) -> Iterator[Outcome]:
        """Yield the frames that a sweep scores for one seed. `options` are those of `Loop`."""
        options = {"agents": self.max_agent_count} | options
        windows = self.scenario.iterate_windows(self.max_agent_count, seed, settings, **options)
        for _, steps in windows:
            yield from chain.from_iterable(steps)

    def get_example_outcomes(
        self, settings: Settings | None = None, **options: Any
    ) -> list[Outcome]:
        """Return the outcome at `example_time` for each agent count."""
        settings = resolve_settings(settings)
        options.setdefault("agents", self.agent_counts)
        loop = self.scenario.start_loop(self.example_time, settings, **options)
        return loop.step(self.scenario.timeline.frame(self.example_time))

    @cached_property
    def example_time(self) -> float:
        """The time of a frame whose coverage is typical, and whose ego is far from the edge."""
        settings = Settings(frames=40, window=1, run_in=0.0)  # Selects agents as `observe` does.
        outcomes = list(self.iterate_outcomes(settings, agents=self.agent_counts))
        coverage = np.reshape([o.truth.seen.mean() for o in outcomes], (-1, len(self.agent_counts)))
        ego_outcomes = outcomes[:: len(self.agent_counts)]
        ego_positions = np.array([outcome.reports[0].pose[:2] for outcome in ego_outcomes])
        is_near_edge = abs(ego_positions - self.grid.center).max(axis=1) > 0.3 * self.grid.size
        costs = np.linalg.norm(coverage - coverage.mean(axis=0), axis=1) + is_near_edge
        return ego_outcomes[costs.argmin()].frame.time


@contextmanager
def prepare_sweep(runs: Path, scheduler: str | None, key: Any) -> Iterator[dict[str, Any]]:
    """Yield the `client` and `checkpoint` arguments of a sweep that `key` identifies.

    The checkpoint is a directory under `runs`, which is deleted when the sweep completes.
    """
    directory = runs / f"unfinished-sweep-{compute_fingerprint(key)}"
    connect = import_optional("distributed", "dask").Client if scheduler else nullcontext
    with connect(scheduler) as client:
        yield {"client": client, "checkpoint": directory}
    shutil.rmtree(directory, ignore_errors=True)


def measure_localization(
    case: CaseStudy, noise: tuple[float, ...], seeds: int, frames: int
) -> xr.Dataset:
    """Return the agents' position RMSE and the coverage of the 95% ellipse, per seed."""
    sums = np.zeros((3, len(noise), validation.check_integer("seeds", seeds, 1)))
    for seed in range(seeds):
        for outcome in case.iterate_outcomes(Settings(frames=frames, window=5), seed, noise=noise):
            pairs = zip(outcome.reports, outcome.truth.visibilities, strict=True)
            error = np.array(
                [report.pose[:2] - visibility.pose[:2] for report, visibility in pairs]
            )
            covariances = [r.covariance[:2, :2] + 1e-12 * np.eye(2) for r in outcome.reports]
            distance = np.einsum("ni,nij,nj->n", error, np.linalg.inv(covariances), error)
            counts = len(error), (error**2).sum(), (distance <= CHI2_95).sum()
            sums[:, noise.index(outcome.noise), seed] += counts
    dims = "noise", "seed"
    scores = {"pose_rmse": (dims, np.sqrt(sums[1] / sums[0])), "inside": (dims, sums[2] / sums[0])}
    return xr.Dataset(scores, {"noise": list(noise)})


def count_misclassified_cells(case: CaseStudy, noise: float, seeds: int, frames: int) -> xr.Dataset:
    """Count the scored cells and the misclassified ones in each of `AGREEMENT_CLASSES`."""
    counts = np.zeros((2, len(AGREEMENT_CLASSES), validation.check_integer("seeds", seeds, 1)), int)
    for seed in range(seeds):
        for outcome in case.iterate_outcomes(Settings(frames=frames, window=2), seed, noise=noise):
            fused, mask = outcome.fused, outcome.truth.mask
            classes = classify_agreement(fused.occupied_votes[mask], fused.free_votes[mask])
            is_misclassified = ((fused.probability > 0.5) != outcome.truth.occupied)[mask]
            counts[..., seed] += [
                np.bincount(k, minlength=len(AGREEMENT_CLASSES))
                for k in (classes, classes[is_misclassified])
            ]
    dims = "evidence", "seed"
    return xr.Dataset(
        {"cells": (dims, counts[0]), "misclassified": (dims, counts[1])},
        {dims[0]: [*AGREEMENT_CLASSES]},
    )


def measure_fusion_time(case: CaseStudy, noise: float = 2.0) -> xr.Dataset:
    """Return the median seconds that `fuse` takes to compute one grid, for each agent count."""
    seconds: dict[float, list[float]] = {count: [] for count in case.agent_counts}
    for outcome in case.iterate_outcomes(
        Settings(frames=60), agents=case.agent_counts, noise=noise
    ):
        start_time = time.perf_counter()
        _ = fuse(case.grid, outcome.reports, obstacles=case.scenario.obstacles).probability
        seconds[outcome.agents].append(time.perf_counter() - start_time)
    medians = [np.median(durations) for durations in seconds.values()]
    return xr.Dataset({"seconds": ("agents", medians)}, {"agents": list(seconds)})
