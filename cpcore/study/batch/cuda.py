"""Score a batch on the GPU. Each warp runs one filter, one frame, or one condition of a frame.

Only the counts and the estimated poses return to the host.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from cpcore.datatypes.layouts import GridSpec
from cpcore.perception.localization.filter_step import FILTER_STATE
from cpcore.perception.localization.particles import ROW_COUNT
from cpcore.perception.raster.cuda import draw_plane_on_warp
from cpcore.perception.raster.shape_table import COLUMN_COUNT, WEIGHT, get_layer_end
from cpcore.study.batch.arrays import Batch, Experiment, Frames, Paths
from cpcore.study.batch.plane_fusion import claim_cells, clear_plane
from cpcore.study.batch.simulation import (
    Buffers,
    get_buffer_layouts,
    localize_path,
    score_agent_set,
    simulate_frame,
)
from cpcore.study.metrics.cell_kernels import (
    CELL_COUNTS,
    PLANE_COUNT,
    add_truth,
    count_truth_rows,
)
from cpcore.utils.cuda import launch_kernel
from cpcore.utils.jit import cuda_kernel
from cpcore.utils.lanes import get_lane_range, sum_lanes, synchronize_lanes
from cpcore.utils.validation import FloatArray
from cpcore.utils.warp_lanes import LANE_COUNT

MIN_BATCH_FRAMES = 500
BUFFER_BYTES = 2**29  # The limit of the particles, and that of the frames' buffers, per launch.
COUNT_SIZE = len(CELL_COUNTS)


def start_batch(batch: Batch) -> Callable[[], tuple[np.ndarray, FloatArray]]:
    """Launch the kernels, and return a function that waits for the result of `cpu.score_batch`."""
    experiment, paths, frames = map(_copy_to_device, (batch.experiment, batch.paths, batch.frames))
    poses = cuda.to_device(batch.create_poses())
    filter_count = len(batch.paths.keys) * len(batch.paths.noise)
    (particles,) = _allocate_buffers(
        [((ROW_COUNT, batch.particle_count), np.float32)], filter_count
    )
    for first in range(0, filter_count, len(particles)):
        launch_kernel(localize_paths, len(particles) * LANE_COUNT, paths, first, particles, poses)

    layouts, (frame_count, road_user_count, _) = (
        get_buffer_layouts(batch),
        batch.frames.road_users.shape,
    )
    truth_rows = count_truth_rows(
        batch.frames.observers[0], road_user_count, len(experiment.obstacles)
    )
    set_count, condition_count = len(experiment.set_sizes), layouts[1][0][0]
    grid_shape = (experiment.cells + 63) // 64, experiment.cells
    layouts += [
        ((set_count, truth_rows, COLUMN_COUNT), np.float64),
        ((set_count, PLANE_COUNT, *grid_shape), np.int64),
    ]
    buffers = _allocate_buffers(layouts, frame_count)
    out, (truth_tables, planes) = Buffers(*buffers[:-2]), buffers[-2:]
    counts = cuda.device_array((frame_count, set_count, condition_count, COUNT_SIZE), np.int32)
    for first in range(0, frame_count, len(planes)):
        threads, inputs = len(planes) * LANE_COUNT, (experiment, frames, first, out)
        launch_kernel(simulate_frames, threads, *inputs, poses)
        launch_kernel(draw_truths, threads * set_count, *inputs, truth_tables, planes)
        launch_kernel(
            score_reports, threads * condition_count, *inputs, truth_tables, planes, counts
        )

    # Freeing device memory would wait for the kernels, so the result keeps references to all of it.
    arrays = counts, poses, particles, buffers, experiment, paths, frames
    return lambda: (arrays[0].copy_to_host(), arrays[1].copy_to_host())


def _copy_to_device(fields: Any) -> Any:
    copies = (cuda.to_device(each) if isinstance(each, np.ndarray) else each for each in fields)
    return type(fields)(*copies)


def _allocate_buffers(layouts: list[tuple[tuple[int, ...], type]], count: int) -> list[Any]:
    """Return one array per layout, with a first axis of `count` or as many as fit BUFFER_BYTES."""
    size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts)
    count = max(min(count, BUFFER_BYTES // size), 1)
    return [cuda.device_array((count, *shape), dtype) for shape, dtype in layouts]


@cuda_kernel
def localize_paths(paths: Paths, first: int, particles: Any, poses: FloatArray) -> None:
    warp = cuda.grid(1) // LANE_COUNT
    states, covariance = cuda.local.array(1, FILTER_STATE), cuda.local.array((3, 3), np.float64)
    if warp < len(particles) and first + warp < len(paths.keys) * len(paths.noise):
        localize_path(paths, first + warp, particles[warp], states, covariance, poses)


@cuda_kernel
def simulate_frames(
    experiment: Experiment, frames: Frames, first: int, out: Buffers, poses: FloatArray
) -> None:
    warp = cuda.grid(1) // LANE_COUNT
    if warp < len(out.tables) and first + warp < len(frames.road_users):
        simulate_frame(experiment, frames, first + warp, poses, out, warp)


@cuda_kernel
def draw_truths(
    experiment: Experiment, frames: Frames, first: int, out: Buffers, tables: Any, planes: Any
) -> None:
    warp, set_count = cuda.grid(1) // LANE_COUNT, len(experiment.set_sizes)
    index, agent_set = warp // set_count, warp % set_count
    frame = first + index
    if index < len(planes) and frame < len(frames.road_users):
        size = min(experiment.set_sizes[agent_set], frames.observer_counts[frame])
        road_users = frames.road_users[frame][: frames.road_user_counts[frame]]
        observers = frames.observers[frame][: experiment.header_rows[size]]
        table, fractions = tables[index, agent_set], out.visible_fractions[index][:size]
        grid, row_count = GridSpec(*experiment.grid), 0
        for _ in get_lane_range(1):
            row_count = add_truth(
                table, grid, road_users, experiment.obstacles, observers, fractions
            )
        synchronize_lanes()
        for plane in range(PLANE_COUNT):
            clear_plane(planes[index, agent_set, plane])
        head, end = get_layer_end(table, 0), sum_lanes(float(row_count))
        while head < end:
            draw_plane_on_warp(table, head, planes[index, agent_set, int(table[head, WEIGHT])])
            head = get_layer_end(table, head)


@cuda_kernel
def score_reports(
    experiment: Experiment,
    frames: Frames,
    first: int,
    out: Buffers,
    truth_tables: Any,
    truth_planes: Any,
    counts: Any,
) -> None:
    warp, (_, set_count, condition_count, _) = cuda.grid(1) // LANE_COUNT, counts.shape
    index, condition = warp // condition_count, warp % condition_count
    frame, totals = first + index, cuda.local.array(COUNT_SIZE, np.int64)
    if index < len(truth_planes) and frame < len(frames.road_users):
        observer_count, head, layer = frames.observer_counts[frame], 0, 0
        table = out.tables[index, condition][: out.table_ends[index, condition, observer_count]]
        planes = out.planes[index, condition]
        while head < len(table):
            clear_plane(planes[layer])
            draw_plane_on_warp(table, head, planes[layer])
            head, layer = get_layer_end(table, head), layer + 1
        claim_cells(table, planes, out.weights[index, condition], out.predicted[index, condition])
        for agent_set in range(set_count):
            size = min(experiment.set_sizes[agent_set], observer_count)
            truth = truth_tables[index, agent_set], truth_planes[index, agent_set]
            score_agent_set(out, index, condition, size, truth[0], truth[1], totals)
            for i in range(COUNT_SIZE):
                counts[frame, agent_set, condition, i] = sum_lanes(float(totals[i]))
