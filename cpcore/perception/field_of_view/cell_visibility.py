"""Step 2 of the paper: the cells that a sensor sees."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.layouts import AgentHeader, GridSpec, PackedGrid, SensorSpec
from cpcore.datatypes.sensor import Sensor
from cpcore.perception.raster.layers import add_view, count_view_rows
from cpcore.perception.raster.scanline import OUTPUT_PADDING, draw_view
from cpcore.perception.raster.shape_table import COLUMN_COUNT
from cpcore.utils import validation
from cpcore.utils.cuda import BACKENDS, has_gpu, require_gpu
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

# Cells per side from which a GPU is faster, transfers included: see docs/performance.md.
MIN_GPU_CELLS = 4000


def field_of_view(
    grid: Grid, pose: ArrayLike, sensor: Sensor, boxes: ArrayLike = (), backend: str = "auto"
) -> NDArray[np.bool_]:
    """Return the (cells, cells) mask, indexed [y, x], of what `sensor` sees from `pose`.

    A cell is visible if its centre is within the sensor's range and angle, and the segment to it
    intersects none of the (n, 5) `boxes`. A box whose footprint contains the sensor is ignored. If
    the sensor has a `height` and `boxes` has a sixth column of heights, the segment descends from
    the sensor to the ground and may pass over a box. `backend` is "cpu", "cuda", or "auto" for the
    faster one at this size.
    """
    validation.check_instance("grid", grid, Grid)
    validation.check_instance("sensor", sensor, Sensor)
    validation.check_choice("backend", backend, BACKENDS)
    occluders, cells = validation.check_obstacles("boxes", boxes), grid.cells
    table = _build_view_table(grid.packed, *_check_pose(pose), sensor.packed, occluders)
    if backend == "cuda" or (backend == "auto" and cells >= MIN_GPU_CELLS and has_gpu()):
        require_gpu()
        from cpcore.perception.raster.cuda import draw_view_on_device

        return draw_view_on_device(table, cells)
    output_buffer = np.zeros(cells * cells + OUTPUT_PADDING, np.bool_)
    draw_view(table, cells, output_buffer)
    return output_buffer[:-OUTPUT_PADDING].reshape(cells, cells)


@kernel
def _build_view_table(
    grid: PackedGrid, x: float, y: float, yaw: float, sensor: tuple[float, ...], boxes: FloatArray
) -> FloatArray:
    agent, spec = AgentHeader(x, y, yaw, 0.0, 0.0, 1, 0, True, -1), SensorSpec(*sensor)
    table = np.empty((count_view_rows(spec, len(boxes)), COLUMN_COUNT))
    return table[: add_view(table, 0, GridSpec(*grid), agent, spec, boxes, boxes[:0], 0.0)]


def _check_pose(pose: Any) -> tuple[float, ...]:
    """Check x, y and yaw, in a fraction of the time that NumPy takes for three numbers."""
    try:
        x, y, yaw = map(float, pose.tolist() if hasattr(pose, "tolist") else pose)
        if math.isfinite(x + y + yaw):
            return x, y, yaw
    except (TypeError, ValueError):
        pass
    return tuple(validation.check_array("pose", pose, (3,)).tolist())
