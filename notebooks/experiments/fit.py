"""Fit the properties of the world that the paper leaves open to four of its figures.

Four figures underdetermine seven parameters, so many settings fit. The search keeps a diverse set
and, among those that tie, selects the one nearest the centre of the plausible ranges. Neither step
uses any other figure, and the filter and the fusion are never changed.
"""

import math
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.datatypes.method import Method
from cpcore.study.published import FITTED_TOLERANCE, PUBLISHED_VALUES
from cpcore.study.settings import Settings
from cpcore.study.sweep import sweep
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray


class ParameterRange(NamedTuple):
    """The plausible values of a setting, as multiples of `step`."""

    low: float
    high: float
    step: float
    logarithmic: bool = False

    def interpolate(self, fraction: FloatArray) -> FloatArray:
        low, high = self.low, self.high
        value = (
            low * (high / low) ** fraction if self.logarithmic else low + (high - low) * fraction
        )
        return np.round(np.round(value / self.step) * self.step, 12)


RANGES = {
    "grid_size": ParameterRange(60, 100, 5),
    "sensor_range": ParameterRange(30, 80, 1),
    "sensor_fov": ParameterRange(math.radians(60), math.radians(300), math.radians(10)),
    "min_visible": ParameterRange(0, 0.7, 0.05),
    "miss_rate": ParameterRange(0.005, 0.3, 0.005, logarithmic=True),
    "position_error": ParameterRange(0.05, 0.35, 0.05),
}
PLACEMENTS = "spread", "random"
TARGETS = [published for published in PUBLISHED_VALUES if published.fitted]

# A single agent classifies cells identically under these, so the fit cannot select one.
SENSOR_MODELS = {
    "0.7/0.3": Method(),
    "0.8/0.3": Method(p_occupied=0.8),
    "0.7/0.2": Method(p_free=0.2),
}

FIRST_SEED = 1000  # The reproduction counts from 0, so it runs on held-out seeds.
POOL_SIZE = 200_000
# After each round, settings remain if their predicted RMS error is this close to the minimum.
ROUND_TOLERANCES = 0.04, 0.02, 0.005
TIE_TOLERANCE = 0.003  # RMS errors this close are within the sampling error of a finalist's run.
TRIAL_FRAMES, FINAL_FRAMES = 400, 800  # per seed


def search_settings(
    scene: xr.Dataset, trials: int = 80, finalists: int = 20, seeds: int = 10, **options: Any
) -> xr.Dataset:
    """Find settings that give the four fitted figures. `options` are passed to `sweep`.

    Each of three rounds runs `trials` random settings on one seed, fits a quadratic surface to the
    four figures, and narrows the pool. Then `finalists` from the pool are run on `seeds` seeds.
    Returns their settings and mean scores, over (candidate, fusion, agents, noise).
    """
    for name, count in ("trials", trials), ("finalists", finalists), ("seeds", seeds):
        validation.check_integer(name, count, 1)
    rng = np.random.default_rng(0)
    fractions = rng.random((POOL_SIZE, len(RANGES)))
    columns = [
        parameter_range.interpolate(fraction)
        for parameter_range, fraction in zip(RANGES.values(), fractions.T, strict=True)
    ]
    pool = np.column_stack([*columns, rng.integers(len(PLACEMENTS), size=POOL_SIZE)])

    def evaluate_candidate(
        index: int, seeds: range, frames: int, fusion: Any = "paper"
    ) -> xr.Dataset:
        sweep_options: dict[str, Any] = {"frames": frames, "progress": False} | options
        table = sweep(
            scene, (1, 6), (0, 2), seeds, fusion, _create_settings(pool[index]), **sweep_options
        )
        return table.mean("seed")

    features, remaining_indices = _compute_quadratic_features(pool), np.arange(POOL_SIZE)
    trial_indices: list[int] = []
    errors = []
    for tolerance in ROUND_TOLERANCES:
        for index in rng.choice(remaining_indices, trials):
            seed = FIRST_SEED + seeds + len(trial_indices)
            scores = evaluate_candidate(index, range(seed, seed + 1), TRIAL_FRAMES)
            errors.append(_compute_errors(scores).values.ravel())
            trial_indices.append(index)
        # Trials with small errors get more weight.
        weight = 1 / (2 * FITTED_TOLERANCE + np.abs(errors).max(axis=1, keepdims=True))
        coefficients = np.linalg.lstsq(weight * features[trial_indices], weight * errors)[0]
        predicted = np.sqrt(((features @ coefficients) ** 2).mean(axis=1))
        remaining_count = np.count_nonzero(predicted <= predicted.min() + tolerance)
        remaining_indices = np.argsort(predicted)[: max(remaining_count, finalists)]

    selected_indices = remaining_indices[_select_finalists(fractions[remaining_indices], finalists)]
    final_seeds = range(FIRST_SEED, FIRST_SEED + seeds)
    candidates = xr.concat(
        [
            evaluate_candidate(index, final_seeds, FINAL_FRAMES, SENSOR_MODELS)
            for index in selected_indices
        ],
        "candidate",
    )
    for name in *RANGES, "placement":
        candidates[name] = (
            "candidate",
            [getattr(_create_settings(row), name) for row in pool[selected_indices]],
        )
    error = _compute_errors(candidates.isel(fusion=0, drop=True))
    candidates["worst_error"] = abs(error).max("figure")
    candidates["rms_error"] = (error**2).mean("figure") ** 0.5
    candidates["center_distance"] = (
        "candidate",
        np.linalg.norm(fractions[selected_indices] - 0.5, axis=1),
    )
    candidates.attrs = {"trials": len(trial_indices), "seeds": seeds, "first_seed": FIRST_SEED}
    return candidates


def tabulate_candidates(candidates: xr.Dataset) -> pd.DataFrame:
    """Return one row of settings and errors per candidate."""
    names = [*RANGES, "placement", "rms_error", "worst_error"]
    rows = candidates[names].to_dataframe().reset_index(drop=True).round(3)
    rows["sensor_fov"] = [f"{math.degrees(fov):.0f}°" for fov in rows.sensor_fov]
    return rows


def select_candidate(candidates: xr.Dataset) -> xr.Dataset:
    """Among the candidates that tie for the least error, select the most central one."""
    is_tied = candidates.rms_error <= candidates.rms_error.min() + TIE_TOLERANCE
    return candidates.isel(
        candidate=int(candidates.center_distance.where(is_tied).argmin("candidate"))
    )


def _create_settings(row: FloatArray) -> Settings:
    values: dict[str, Any] = dict(zip(RANGES, row[:-1].tolist(), strict=True))
    return replace(Settings(), placement=PLACEMENTS[int(row[-1])], **values)


def _compute_errors(table: xr.Dataset) -> xr.DataArray:
    return xr.concat([published.select(table) - published.value for published in TARGETS], "figure")


def _compute_quadratic_features(pool: FloatArray) -> FloatArray:
    """Return every product of up to two standardised columns."""
    linear = [np.ones(len(pool)), *((pool - pool.mean(axis=0)) / pool.std(axis=0)).T]
    return np.column_stack([a * b for a, b in combinations_with_replacement(linear, 2)])


def _select_finalists(fractions: FloatArray, count: int) -> list[int]:
    """Select half nearest the centre of the ranges, and the rest by farthest-point sampling."""
    center_distances = np.linalg.norm(fractions - 0.5, axis=1)
    selected_indices = center_distances.argsort()[: math.ceil(count / 2)].tolist()
    while len(selected_indices) < count:
        distances = np.linalg.norm(fractions[:, None] - fractions[selected_indices], axis=2)
        selected_indices.append(int(distances.min(axis=1).argmax()))
    return selected_indices
