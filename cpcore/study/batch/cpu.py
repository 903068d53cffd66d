"""Score a batch on one CPU core, one frame at a time, so that all buffers stay in the cache."""

from typing import Any

import numpy as np

from cpcore.perception.localization.particles import ROW_COUNT, Float32Array
from cpcore.perception.raster.scanline import WordArray, draw_plane
from cpcore.perception.raster.shape_table import get_layer_end
from cpcore.study.batch.arrays import Batch, Experiment, Frames, Paths
from cpcore.study.batch.plane_fusion import claim_cells, clear_plane
from cpcore.study.batch.simulation import (
    Buffers,
    get_buffer_layouts,
    localize_path,
    score_agent_set,
    simulate_frame,
)
from cpcore.study.metrics.cell_kernels import CELL_COUNTS, draw_truth
from cpcore.utils.jit import kernel
from cpcore.utils.validation import FloatArray

MIN_BATCH_FRAMES = 100


def score_batch(batch: Batch) -> tuple[np.ndarray, FloatArray]:
    """Return the (frames, agent sets, conditions, CELL_COUNTS) counts and the estimated poses."""
    experiment, paths, frames = batch.experiment, batch.paths, batch.frames
    poses, particles = batch.create_poses(), np.empty((ROW_COUNT, batch.particle_count), np.float32)
    _localize_paths(paths, particles, paths.filter_states[:1].copy(), np.empty((3, 3)), poses)

    out = Buffers(*(np.empty((1, *shape), dtype) for shape, dtype in get_buffer_layouts(batch)))
    fractions, grid, cells = out.visible_fractions[0], experiment.grid, experiment.cells
    shape = len(frames.road_users), len(experiment.set_sizes), out.tables.shape[1], len(CELL_COUNTS)
    counts = np.empty(shape, np.int64)
    for frame, frame_counts in enumerate(counts):
        _simulate_frame(experiment, frames, frame, poses, out)
        _draw_reports(out, frames.observer_counts[frame])
        road_users = frames.road_users[frame, : frames.road_user_counts[frame]]
        sizes = np.minimum(experiment.set_sizes, frames.observer_counts[frame]).tolist()
        for size, set_counts in zip(sizes, frame_counts, strict=True):
            observers = frames.observers[frame, : experiment.header_rows[size]]
            truth = draw_truth(
                grid, cells, road_users, experiment.obstacles, observers, fractions[:size]
            )
            _score_agent_set(out, size, *truth, set_counts)
    return counts, poses


@kernel(_nrt=False)
def _localize_paths(
    paths: Paths, particles: Float32Array, states: Any, covariance: FloatArray, poses: FloatArray
) -> None:
    for index in range(len(paths.keys) * len(paths.noise)):
        localize_path(paths, index, particles, states, covariance, poses)


@kernel(_nrt=False)
def _simulate_frame(
    experiment: Experiment, frames: Frames, frame: int, poses: FloatArray, out: Buffers
) -> None:
    simulate_frame(experiment, frames, frame, poses, out, 0)


@kernel
def _draw_reports(out: Buffers, observer_count: int) -> None:
    for condition in range(out.tables.shape[1]):
        table = out.tables[0, condition][: out.table_ends[0, condition, observer_count]]
        planes, head, layer = out.planes[0, condition], 0, 0
        while head < len(table):
            clear_plane(planes[layer])
            draw_plane(table, head, planes[layer])
            head, layer = get_layer_end(table, head), layer + 1
        claim_cells(table, planes, out.weights[0, condition], out.predicted[0, condition])


@kernel(_nrt=False)
def _score_agent_set(
    out: Buffers, size: int, truth_table: FloatArray, truth_planes: WordArray, counts: WordArray
) -> None:
    for condition in range(len(counts)):
        score_agent_set(out, 0, condition, size, truth_table, truth_planes, counts[condition])
