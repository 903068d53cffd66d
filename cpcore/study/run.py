"""One run of a sweep: the additive counts of one seed under one variant of the settings."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import CustomMethod, Method
from cpcore.study.link import Link
from cpcore.study.metrics.scorer import WindowScorer, get_count_dtype
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings
from cpcore.utils.validation import FloatArray

RunKey = tuple[int, int]  # The index of a variant, and the seed.


@dataclass(frozen=True)
class SweepPlan:
    """The inputs that all runs share. There is one scenario per variant of the settings."""

    variants: list[Settings]
    scenarios: list[Scenario]
    methods: dict[str, Method | CustomMethod]
    agent_dimension: str  # "agents" or "penetration_rate"
    agent_sets: tuple[float, ...]  # The labels of that dimension.
    noise: tuple[float, ...]
    link: Link | None
    backend: str
    metrics: tuple[str, ...] = ()  # Of `OPTIONAL_METRICS`.
    regions: Mapping[Grid, np.ndarray] = field(default_factory=dict)  # Masks for `coverage`.

    @property
    def has_default_counts(self) -> bool:
        """Whether a run needs only the `COUNTS` of the whole grid."""
        return not self.metrics and not self.regions

    @property
    def min_agent_count(self) -> int:
        """The number of candidate agents that a frame needs to be scored."""
        return int(max(self.agent_sets)) if self.agent_dimension == "agents" else 0


class RunTotals(NamedTuple):
    counts: FloatArray  # (fusion, agent set, noise, count), in the order of `get_count_dtype`
    links: list[dict[str, float]]  # The link's counts for each agent set and noise level.


def score_run(plan: SweepPlan, run: RunKey) -> RunTotals:
    """Step through a run's windows and sum their counts."""
    settings, scenario, seed = plan.variants[run[0]], plan.scenarios[run[0]], run[1]
    conditions = list(product(plan.agent_sets, plan.noise))
    count_size = get_count_dtype(plan.metrics).itemsize // np.dtype(float).itemsize
    counts = np.zeros((len(conditions) * len(plan.methods), count_size))
    link_totals: list[Counter[str]] = [Counter() for _ in conditions]
    options: dict[str, Any] = {
        plan.agent_dimension: plan.agent_sets,
        "noise": plan.noise,
        "fusion": plan.methods,
        "link": plan.link,
        "persistent_ids": "objects" in plan.metrics,
    }
    for loop, steps in scenario.iterate_windows(plan.min_agent_count, seed, settings, **options):
        scorers = [WindowScorer(plan.metrics, plan.regions.get(scenario.grid)) for _ in counts]
        for link_total, condition in zip(link_totals, conditions, strict=True):
            link_total.subtract(loop.get_link_counts(*condition))  # Excludes the run-in.
        for outcomes in steps:
            for scorer, outcome in zip(scorers, outcomes, strict=True):
                scorer.add_outcome(outcome)
        counts += [scorer.compute_counts() for scorer in scorers]
        for link_total, condition in zip(link_totals, conditions, strict=True):
            link_total.update(loop.get_link_counts(*condition))
    shape = len(plan.agent_sets), len(plan.noise), len(plan.methods), -1
    by_method = counts.reshape(shape).transpose(2, 0, 1, 3)
    return RunTotals(by_method, [dict(total) for total in link_totals])
