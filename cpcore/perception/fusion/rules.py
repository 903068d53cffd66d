"""Rules that combine the agents' evidence on a cell: the paper's log odds, and two baselines.

The baselines are the other two rules of Autoware's occupancy grid fusion. In them, each agent votes
with the inverse sensor model of its most reliable sensor.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.report import Report
from cpcore.perception.fusion.evidence import UNIT_WEIGHTS, rasterize_reports
from cpcore.perception.raster.scanline import FREE_VOTES, OCCUPIED_VOTES, PROBABILITY
from cpcore.utils.validation import FloatArray

CellArray = NDArray[np.float32]


def combine_evidence(
    grid: Grid,
    reports: Sequence[Report],
    obstacles: FloatArray,
    method: Method,
    weights: FloatArray = UNIT_WEIGHTS,
) -> CellArray:
    """Return each cell's probability by `method.rule`. `weights` scale the reports' evidence."""
    sum_evidence = partial(rasterize_reports, grid, reports, obstacles, method.model)
    if method.rule == "log_odds":
        return sum_evidence(PROBABILITY, weights)

    # The strength of each agent's vote, from 0 at a probability of 0.5 to 1 at certainty.
    strengths = np.abs(2 * method.get_inverse_sensor_models(reports) - 1)
    occupied, free = strengths * weights if len(weights) else strengths
    if method.rule == "overwrite":
        return _apply_overwrite_rule(
            sum_evidence(OCCUPIED_VOTES, occupied) / np.maximum(sum_evidence(OCCUPIED_VOTES), 1),
            sum_evidence(FREE_VOTES, free) / np.maximum(sum_evidence(FREE_VOTES), 1),
        )
    return _apply_dempster_rule(
        sum_evidence(OCCUPIED_VOTES, -np.log1p(-occupied)),
        sum_evidence(FREE_VOTES, -np.log1p(-free)),
    )


def _apply_overwrite_rule(occupied: np.ndarray, free: np.ndarray) -> CellArray:
    """Occupied overrides free, and free overrides unknown. The arguments are mean strengths."""
    return (1 + np.where(occupied > 0, occupied, -free)) / 2


def _apply_dempster_rule(occupied: CellArray, free: CellArray) -> CellArray:
    """Combine by Dempster's rule, and return the pignistic probability.

    A vote of strength m puts the mass m on its side and 1 − m on "either". Votes of one side leave
    a = ∏(1 − m) on "either", those of the other b; the arguments are −log a and −log b. Together
    they give (1 − a)·b to occupied, (1 − b)·a to free and a·b to either, and the rest is conflict.
    """
    common = np.minimum(occupied, free)  # Cancels, and would underflow among hundreds of agents.
    a, b = np.exp(common - occupied), np.exp(common - free)
    return np.clip((1 + (b - a) / (a + b - a * np.exp(-free))) / 2, 0, 1)
