"""The paper's figures and claims, and a verdict on each."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.study.tables import compute_confidence_interval, estimate, format_agent_count


class PublishedValue(NamedTuple):
    """One published number. `fitted` marks those that the world's settings were fitted to."""

    metric: str
    agents: int
    noise: float  # m
    value: float
    fitted: bool

    @property
    def name(self) -> str:
        if self.metric == "coverage":
            return f"Coverage, {format_agent_count(self.agents)}"
        return f"Occupied recall, {format_agent_count(self.agents)}, {self.noise:g} m"

    def select(self, table: xr.Dataset) -> xr.DataArray:
        """Select the same quantity from a sweep result."""
        return table[self.metric].sel(agents=self.agents, noise=self.noise, drop=True)


PUBLISHED_VALUES = (
    PublishedValue("coverage", 1, 0.0, 0.23, True),
    PublishedValue("coverage", 6, 0.0, 0.86, True),
    PublishedValue("occupied_recall", 1, 0.0, 0.82, True),
    PublishedValue("occupied_recall", 1, 2.0, 0.72, True),
    PublishedValue("occupied_recall", 6, 0.0, 0.94, False),
    PublishedValue("occupied_recall", 6, 2.0, 0.80, False),
)
# Published as holding in every configuration.
PUBLISHED_LOWER_BOUNDS = {"free_recall": 0.98, "free_precision": 0.99}
AGENT_COUNTS, NOISE_LEVELS = (1, 3, 6), (0.0, 0.5, 1.0, 1.5, 2.0)
COVERAGE_GROWTH = 2.6  # "Coverage grows by about 260%."

# The maximum absolute difference from a published value that counts as agreement.
FITTED_TOLERANCE, UNFITTED_TOLERANCE = 0.03, 0.05
MAX_PRECISION_LOSS = 0.05  # Our interpretation of the paper's "slight" loss of precision.

MATCHED, MISSED = "matched by construction", "missed by the fit"
CONSISTENT, INCONSISTENT, UNDECIDED = "consistent", "not consistent", "undecided"

VerdictRow = tuple[str, str, str, str]


def compute_verdicts(table: xr.Dataset) -> pd.DataFrame:
    """Compare each published value and claim with a sweep of the paper's experiment.

    A verdict on what was not fitted needs the whole 95% interval on one side of the limit.
    Differences are taken seed by seed, since all configurations share their random draws.
    """
    if "fusion" in table.dims and "paper" in table.fusion:
        table = table.sel(fusion="paper", drop=True)
    if set(table.occupied_recall.dims) != {"agents", "noise", "seed"} or not (
        {1, 6} <= set(table.agents.values) and {0, 2} <= set(table.noise.values)
    ):
        raise ValueError(
            'table must be a sweep of fusion "paper" over agents (with 1 and 6), noise (with 0 '
            f"and 2) and seed, and nothing else; got {dict(table.sizes)}"
        )
    rows = [_evaluate_value(published, table) for published in PUBLISHED_VALUES]
    rows += [
        _evaluate_lower_bound(name, lower_bound, table)
        for name, lower_bound in PUBLISHED_LOWER_BOUNDS.items()
    ]
    rows += [
        _evaluate_coverage_growth(table),
        _evaluate_precision_loss(table),
        _evaluate_recall_loss(table),
    ]
    return pd.DataFrame(rows, columns=["Figure or claim", "Published", "Ours", "Verdict"])


def _evaluate_interval(
    values: xr.DataArray, lower_bound: float, upper_bound: float
) -> tuple[str, str]:
    """Return the formatted estimate, and a verdict on whether its interval is within the bounds."""
    _, low, high = map(float, compute_confidence_interval(values))
    is_inside, is_outside = (
        lower_bound <= low and high <= upper_bound,
        high < lower_bound or low > upper_bound,
    )
    verdict = CONSISTENT if is_inside else INCONSISTENT if is_outside else UNDECIDED
    return estimate(values), verdict


def _is_matched(published: PublishedValue, table: xr.Dataset) -> bool:
    return abs(float(published.select(table).mean()) - published.value) <= FITTED_TOLERANCE


def _evaluate_value(published: PublishedValue, table: xr.Dataset) -> VerdictRow:
    estimate_text, verdict = _evaluate_interval(
        published.select(table),
        published.value - UNFITTED_TOLERANCE,
        published.value + UNFITTED_TOLERANCE,
    )
    if published.fitted:
        verdict = MATCHED if _is_matched(published, table) else MISSED
    return published.name, f"{published.value:.2f}", estimate_text, verdict


def _evaluate_lower_bound(name: str, lower_bound: float, table: xr.Dataset) -> VerdictRow:
    values = table[name].sel(agents=table.agents.isin(AGENT_COUNTS))
    worst_index = values.mean("seed").argmin(["agents", "noise"])
    estimate_text, verdict = _evaluate_interval(values.isel(worst_index), lower_bound, np.inf)
    return (
        f"Free {name.removeprefix('free_')}, worst setting",
        f"above {lower_bound}",
        estimate_text,
        verdict,
    )


def _evaluate_coverage_growth(table: xr.Dataset) -> VerdictRow:
    ego_coverage, joint_coverage = (published.select(table) for published in PUBLISHED_VALUES[:2])
    verdict = (
        MATCHED
        if all(_is_matched(published, table) for published in PUBLISHED_VALUES[:2])
        else MISSED
    )
    estimate_text = estimate(100 * (joint_coverage / ego_coverage - 1), digits=1)
    return (
        "Growth of coverage, 1 to 6 agents (%)",
        f"about {100 * COVERAGE_GROWTH:.0f}",
        estimate_text,
        verdict,
    )


def _evaluate_precision_loss(table: xr.Dataset) -> VerdictRow:
    precision = table.occupied_precision.mean("noise")
    estimate_text, verdict = _evaluate_interval(
        precision.sel(agents=1) - precision.sel(agents=6), 0, MAX_PRECISION_LOSS
    )
    name = "Occupied precision lost, 1 to 6 agents"
    return name, f"slight (0 to {MAX_PRECISION_LOSS})", estimate_text, verdict


def _evaluate_recall_loss(table: xr.Dataset) -> VerdictRow:
    recall_loss = table.occupied_recall.sel(noise=0) - table.occupied_recall.sel(noise=2)
    estimate_text, verdict = _evaluate_interval(
        recall_loss.sel(agents=1) - recall_loss.sel(agents=6), 0, np.inf
    )
    name = "Recall lost at 2 m, ego's minus 6 agents'"
    return name, "above 0", estimate_text, verdict
