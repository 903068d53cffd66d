"""The inverse sensor model: the evidence that reports give about each cell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.layouts import (
    GridSpec,
    ModelSpec,
    PackedGrid,
    PackedModel,
    get_agent_end,
    join_rows,
)
from cpcore.datatypes.report import Report
from cpcore.perception.raster.layers import add_report, count_report_rows
from cpcore.perception.raster.scanline import (
    CONFLICT,
    CONFLICT_BOX_WEIGHT,
    FREE_VOTES,
    OCCUPIED_VOTES,
    OUTPUT_PADDING,
    sum_layers,
)
from cpcore.perception.raster.shape_table import (
    BOXES,
    COLUMN_COUNT,
    LOG_ODDS_SCALE,
    ROLE,
    WEIGHT,
    get_layer_end,
)
from cpcore.utils import validation
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

UNIT_WEIGHTS = np.empty(0)  # An empty array of weights gives every report the weight 1.


def evidence(
    grid: Grid, report: Report, obstacles: ArrayLike = (), dilation: float = 0.25
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the (cells, cells) masks that one report classifies as occupied and as free.

    Occupied are the agent's own box and its objects, enlarged by `dilation` metres on each side.
    Free is the rest of what its sensors see past those objects and the static `obstacles`.
    """
    validation.check_instance("grid", grid, Grid)
    validation.check_instance("report", report, Report)
    dilation = validation.check_number("dilation", dilation, 0)
    model = dilation, 0.7, 0.3  # Votes are independent of these two probabilities.
    obstacles = validation.check_obstacles("obstacles", obstacles)
    occupied = rasterize_reports(grid, [report], obstacles, model, OCCUPIED_VOTES) > 0
    return occupied, rasterize_reports(grid, [report], obstacles, model, FREE_VOTES) > 0


def rasterize_reports(
    grid: Grid,
    reports: Sequence[Report],
    obstacles: FloatArray,
    model: PackedModel,
    output: int,
    weights: FloatArray = UNIT_WEIGHTS,
) -> NDArray[np.float32]:
    """Sum the evidence of validated `reports` per cell, each scaled by its entry of `weights`.

    `output` is PROBABILITY, LOG_ODDS, OCCUPIED_VOTES, FREE_VOTES or CONFLICT.
    """
    rows = join_rows([report.packed for report in reports])
    return rasterize_rows(grid, rows, obstacles, model, output, weights)


def rasterize_rows(
    grid: Grid,
    rows: FloatArray,
    obstacles: FloatArray,
    model: PackedModel,
    output: int,
    weights: FloatArray,
) -> NDArray[np.float32]:
    """Like `rasterize_reports`, for the `rows` of packed reports."""
    table = _build_report_table(grid.packed, rows, obstacles, model, weights, output)
    output_buffer = np.empty(grid.cells**2 + OUTPUT_PADDING, np.float32)
    start = sum_layers(table, grid.cells, output, output_buffer)
    return output_buffer[start : start - OUTPUT_PADDING].reshape(grid.shape)


@kernel
def _build_report_table(
    grid: PackedGrid,
    rows: FloatArray,
    obstacles: FloatArray,
    model: PackedModel,
    weights: FloatArray,
    output: int,
) -> FloatArray:
    """Return the shape table of the packed reports in `rows`, with each layer's weight.

    The weight is what the layer adds to each of its cells: log odds, or a vote if `output` counts.
    """
    capacity = header_row = 0
    while header_row < len(rows):
        capacity += count_report_rows(rows, header_row, len(obstacles))
        header_row = get_agent_end(rows, header_row)
    table = np.empty((capacity, COLUMN_COUNT))
    grid_spec, model_spec = GridSpec(*grid), ModelSpec(*model)
    head = header_row = report_index = 0
    while header_row < len(rows):
        end = add_report(table, head, grid_spec, rows, header_row, obstacles, model_spec)
        while head < end:  # `add_report` has set the weights to log odds.
            if output == CONFLICT:
                table[head, WEIGHT] = CONFLICT_BOX_WEIGHT if table[head, ROLE] == BOXES else 1
            elif output in (OCCUPIED_VOTES, FREE_VOTES):
                is_counted = (table[head, ROLE] == BOXES) == (output == OCCUPIED_VOTES)
                table[head, WEIGHT] = LOG_ODDS_SCALE * is_counted
            if len(weights):
                table[head, WEIGHT] *= weights[report_index]
            head = get_layer_end(table, head)
        header_row, report_index = get_agent_end(rows, header_row), report_index + 1
    return table[:head]
