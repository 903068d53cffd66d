"""Measure the calibration of cell probabilities, reliability and existence probabilities.

Cells are scored only if they are *near*: within 2 m of a true or a reported road user. The rest of
the mask is open road, on which any method is accurate.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from cpcore.perception.fusion.evidence import rasterize_reports
from cpcore.perception.pipeline import fuse
from cpcore.perception.raster.scanline import OCCUPIED_VOTES
from cpcore.study.loop import Outcome
from cpcore.study.metrics.object_matching import match_by_score
from cpcore.study.settings import Settings
from cpcore.utils.box_overlap import find_overlaps
from cpcore.utils.validation import FloatArray
from experiments.case_study import CaseStudy

Mask = NDArray[np.bool_]

NEAR_DISTANCE = 2.0  # m
FRAME_STRIDE = 4  # Consecutive frames are correlated, so one in this many is scored.
MIN_IOU = 0.25  # Of an object that counts as real.
BIN_EDGES = np.linspace(0, 1, 11)
SUMS = "count", "forecast", "observed"
FORECASTS = "paper", "paper, recalibrated", "robust"
DETECTORS = "reliability", "distance from 0.5", "distance to an edge", "paper's reliability"


def compute_distance_map(cells: Mask, resolution: float) -> FloatArray:
    """Return the distance (m) from each cell to the nearest of `cells`; inf if there is none."""
    from scipy.ndimage import distance_transform_edt

    if not cells.any():
        return np.full(cells.shape, np.inf)
    return distance_transform_edt(~cells, resolution)


def find_near_cells(outcome: Outcome) -> Mask:
    """Return the near cells of one frame, which depend on the reports but not on the method."""
    truth, grid, model = outcome.truth, outcome.truth.grid, (0.0, 0.7, 0.3)
    votes = rasterize_reports(grid, outcome.reports, truth.obstacles, model, OCCUPIED_VOTES)
    distances = compute_distance_map(truth.occupied | (votes > 0), grid.resolution)
    return truth.mask & (distances <= NEAR_DISTANCE)


def compute_edge_distance(is_occupied: Mask, resolution: float) -> FloatArray:
    """Return the distance (m) from each cell to the nearest one of the other class."""
    to_occupied = compute_distance_map(is_occupied, resolution)
    return to_occupied + compute_distance_map(~is_occupied, resolution)


def recalibrate_by_group(groups: np.ndarray, is_occupied: Mask) -> FloatArray:
    """Return the best forecast from each cell's group alone: the group's occupied fraction."""
    index = np.unique(groups, return_inverse=True)[1]
    return (np.bincount(index, is_occupied) / np.bincount(index))[index]


def compute_auroc(uncertainty: FloatArray, is_error: Mask) -> float:
    """Return the probability that an error ranks above a correct cell; a tie counts half."""
    if is_error.all() or not is_error.any():
        return np.nan
    correct = np.sort(uncertainty[~is_error])
    ranks = sum(np.searchsorted(correct, uncertainty[is_error], side) for side in ("left", "right"))
    return float(np.mean(ranks) / 2 / len(correct))


def compute_roc(uncertainty: FloatArray, is_error: Mask, rates: FloatArray) -> FloatArray:
    """Return the fraction of errors that is detected at each of the false alarm `rates`."""
    ranks = np.unique(-uncertainty, return_inverse=True)[1]
    false, true = (np.append(0, np.bincount(ranks, w).cumsum()) for w in (~is_error, is_error))
    with np.errstate(invalid="ignore"):
        return np.interp(rates, false / false[-1], true / true[-1])


def measure_calibration(case: CaseStudy, seed: int, frames: int, noise: float = 2.0) -> xr.Dataset:
    """Return Brier scores, reliability diagrams and ROC curves over one seed's near cells."""
    outcomes = case.iterate_outcomes(Settings(frames=frames), seed, noise=noise, fusion="robust")
    columns = zip(*map(_sample_near_cells, islice(outcomes, 0, None, FRAME_STRIDE)), strict=True)
    occupied, votes, paper, robust, reliability, edge = map(np.concatenate, columns)
    forecasts = paper, recalibrate_by_group(votes, occupied), robust
    is_error = (robust > 0.5) != occupied
    detectors = [(-confidence, is_error) for confidence in (reliability, abs(robust - 0.5), edge)]
    detectors.append((-abs(paper - 0.5), (paper > 0.5) != occupied))
    rates = np.linspace(0, 1, 101) ** 2
    curves = [compute_roc(*each, rates) for each in detectors]
    return xr.Dataset(
        {
            "brier": ("forecast", [np.mean((p - occupied) ** 2.0) for p in forecasts]),
            "occupancy": (("forecast", "sum", "bin"), [_sum_bins(p, occupied) for p in forecasts]),
            "correctness": (("sum", "bin"), _sum_bins(reliability, ~is_error)),
            "auroc": ("detector", [compute_auroc(*each) for each in detectors]),
            "detection_rate": (("detector", "false_alarm_rate"), curves),
        },
        {
            "forecast": list(FORECASTS),
            "detector": list(DETECTORS),
            "sum": list(SUMS),
            "false_alarm_rate": rates,
        },
    )


def measure_existence_calibration(
    case: CaseStudy, seed: int, frames: int, worlds: Mapping[str, Settings]
) -> xr.Dataset:
    """Return the reliability diagram of the robust method's objects on the grid, in each world."""
    sums = np.zeros((len(worlds), len(SUMS), len(BIN_EDGES) - 1))
    for world, settings in enumerate(worlds.values()):
        for outcome in case.iterate_outcomes(
            replace(settings, frames=frames), seed, fusion="robust"
        ):
            objects = outcome.fused.objects
            objects = objects.select(outcome.fused.grid.contains(objects.boxes))
            overlaps = find_overlaps(objects.boxes, outcome.frame.boxes)
            is_real = match_by_score(overlaps, objects.scores, MIN_IOU)
            sums[world] += _sum_bins(objects.scores, is_real)
    coordinates = {"world": list(worlds), "sum": list(SUMS)}
    return xr.Dataset({"existence": (("world", "sum", "bin"), sums)}, coordinates)


def _sample_near_cells(outcome: Outcome) -> list[np.ndarray]:
    robust, grid = outcome.fused, outcome.fused.grid
    paper = fuse(grid, outcome.reports, obstacles=robust.obstacles, time=robust.time)
    maps = (
        outcome.truth.occupied,
        paper.occupied_votes * (len(outcome.reports) + 1) + paper.free_votes,
        paper.probability,
        robust.probability,
        robust.reliability,
        compute_edge_distance(robust.probability > 0.5, grid.resolution),
    )
    is_near = find_near_cells(outcome)
    return [each[is_near] for each in maps]


def _sum_bins(forecasts: FloatArray, observed: Mask) -> FloatArray:
    """Return the `SUMS` of each bin of `forecasts`."""
    bins = np.digitize(forecasts, BIN_EDGES[1:-1])
    return np.array([np.bincount(bins, w, len(BIN_EDGES) - 1) for w in (None, forecasts, observed)])
