"""The stages of a batch, from localization to scoring, for one CPU thread or one GPU warp."""

from typing import Any, NamedTuple

import numpy as np

from cpcore.datatypes.layouts import (
    HEIGHT_COLUMN,
    OBJECT_COUNT_COLUMN,
    OWN_INDEX_COLUMN,
    ROW_WIDTH,
    GridSpec,
    ModelSpec,
    read_box,
    read_header,
    read_sensor,
    write_row,
)
from cpcore.perception.field_of_view.box_visibility import WORKSPACE_WIDTH, update_visible_fractions
from cpcore.perception.localization.filter_step import step_filter, write_estimate
from cpcore.perception.localization.particles import Float32Array
from cpcore.perception.raster.layers import add_report, count_report_rows
from cpcore.perception.raster.scanline import WordArray
from cpcore.perception.raster.shape_table import COLUMN_COUNT
from cpcore.study.batch.arrays import NO_OUTPUT, Batch, Experiment, Frames, Paths
from cpcore.study.batch.plane_fusion import fuse_planes
from cpcore.study.metrics.cell_kernels import count_words
from cpcore.utils.jit import shared
from cpcore.utils.lanes import get_lane_range, synchronize_lanes
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import (
    DetectorSpec,
    get_detection_key,
    is_detected,
    measure_box,
    transform_measurement,
)
from cpcore.world.gnss import MIN_GNSS_SIGMA, measure_state


class Buffers(NamedTuple):
    """The intermediate results and scratch space of the stages, each with a first axis over frames.

    A condition is a pair of noise level and method.
    """

    visible_fractions: Any  # (observers, road users)
    tables: Any  # (conditions, rows, COLUMN_COUNT) the layers of all observers' reports
    table_ends: Any  # (conditions, observers + 1) the rows used by the first n reports
    report_rows: Any  # (conditions, rows, ROW_WIDTH) scratch space for one packed report
    workspaces: Any  # (observers, rows, WORKSPACE_WIDTH)
    planes: Any  # (conditions, layers, words, cells) the cells of each layer
    weights: Any  # (conditions, layers)
    predicted: Any  # (conditions, words, cells) the cells with p > 0.5
    undecided: Any  # (conditions, words, cells) the cells with p == 0.5
    road_user_statuses: Any  # (conditions, road users)


def get_buffer_layouts(batch: Batch) -> list[tuple[tuple[int, ...], type]]:
    """Return the shape for one frame, and the dtype, of each field of `Buffers`."""
    experiment, road_user_count = batch.experiment, batch.frames.road_users.shape[1]
    headers, obstacle_count = experiment.header_rows[:-1], len(experiment.obstacles)
    largest_reports = batch.frames.observers[0].copy()
    largest_reports[headers, OBJECT_COUNT_COLUMN] = road_user_count
    row_count = sum(count_report_rows(largest_reports, i, obstacle_count) for i in headers)
    condition_count = len(batch.paths.noise) * len(experiment.models)
    layer_count, plane_shape = (
        len(largest_reports),
        ((experiment.cells + 63) // 64, experiment.cells),
    )
    return [
        ((len(headers), road_user_count), np.float64),
        ((condition_count, row_count, COLUMN_COUNT), np.float64),
        ((condition_count, len(headers) + 1), np.int64),
        ((condition_count, len(largest_reports) + road_user_count, ROW_WIDTH), np.float64),
        ((len(headers), road_user_count + obstacle_count + 3, WORKSPACE_WIDTH), np.float64),
        ((condition_count, layer_count, *plane_shape), np.int64),
        ((condition_count, layer_count), np.int64),
        ((condition_count, *plane_shape), np.int64),
        ((condition_count, *plane_shape), np.int64),
        ((condition_count, road_user_count), np.int8),
    ]


@shared
def localize_path(
    paths: Paths,
    index: int,
    particles: Float32Array,
    states: Any,
    covariance: FloatArray,
    poses: FloatArray,
) -> None:
    """Run filter `index` of (path, noise level), and write to `poses[output index, level]`.

    `particles`, the (1,) FILTER_STATE `states` and `covariance` are scratch space.
    """
    path, level = index // len(paths.noise), index % len(paths.noise)
    states[0] = paths.filter_states[path]
    state, sigma, start = states[0], paths.noise[level], paths.bounds[path] + 1
    state.gnss_sigma = max(sigma, MIN_GNSS_SIGMA)
    odometry = state.wheelbase, state.speed_sigma, state.steering_sigma
    for i in range(start, paths.bounds[path + 1]):
        measurement = measure_state(paths.keys[path], i - start, paths.states, i, sigma, odometry)
        time, x, y, speed, steering = measurement
        step_filter(particles, state, time, x, y, speed, steering)
        if paths.output_indices[i] != NO_OUTPUT:
            pose = poses[paths.output_indices[i], level]
            write_estimate(particles, state, pose, covariance)
            if sigma == 0:
                pose[0], pose[1] = x, y


@shared
def simulate_frame(
    experiment: Experiment, frames: Frames, frame: int, poses: FloatArray, out: Buffers, index: int
) -> None:
    """Write the visibility and the reports of `frame` to element `index` of each of `out`."""
    road_users, observers = (
        frames.road_users[frame][: frames.road_user_counts[frame]],
        frames.observers[frame],
    )
    header_rows, obstacles = experiment.header_rows, experiment.obstacles
    for observer in get_lane_range(frames.observer_counts[frame]):
        fractions = out.visible_fractions[index, observer]
        for road_user in range(len(road_users)):
            fractions[road_user] = 0
        agent, workspace = (
            read_header(observers, header_rows[observer]),
            out.workspaces[index, observer],
        )
        for row in range(header_rows[observer] + 1, header_rows[observer + 1]):
            pose, sensor = (agent.x, agent.y, agent.yaw), read_sensor(observers, row)
            update_visible_fractions(
                fractions,
                pose,
                sensor,
                road_users,
                road_users,
                obstacles,
                agent.own_index,
                workspace,
            )
    synchronize_lanes()

    grid, models = GridSpec(*experiment.grid), experiment.models
    for condition in get_lane_range(out.tables.shape[1]):
        level, method = condition // len(models), condition % len(models)
        model = ModelSpec(models[method, 0], models[method, 1], models[method, 2])
        table, rows = out.tables[index, condition], out.report_rows[index, condition]
        out.table_ends[index, condition, 0] = head = 0
        for observer in range(frames.observer_counts[frame]):
            pose = poses[frame * (len(header_rows) - 1) + observer, level]
            fractions = out.visible_fractions[index, observer]
            _write_report(rows, experiment, frames, frame, observer, fractions, pose)
            head = add_report(table, head, grid, rows, 0, obstacles, model)
            out.table_ends[index, condition, observer + 1] = head


@shared
def _write_report(
    rows: FloatArray,
    experiment: Experiment,
    frames: Frames,
    frame: int,
    observer: int,
    visible_fractions: FloatArray,
    pose: FloatArray,
) -> None:
    """Write to `rows` the packed report of `observer` at its estimated `pose`."""
    road_users, observers = frames.road_users[frame], frames.observers[frame]
    header, spec = experiment.header_rows[observer], DetectorSpec(*experiment.detector)
    agent = read_header(observers, header)
    for row in range(1 + agent.sensor_count):
        for column in range(ROW_WIDTH):
            rows[row, column] = observers[header + row, column]
    rows[0, 0], rows[0, 1], rows[0, 2], rows[0, OWN_INDEX_COLUMN] = pose[0], pose[1], pose[2], -1
    detector_key, step = (
        frames.detector_keys[frame, observer],
        frames.detector_steps[frame, observer],
    )
    row = 1 + agent.sensor_count
    for road_user in range(frames.road_user_counts[frame]):
        key = get_detection_key(detector_key, step, road_user)
        if is_detected(key, spec, visible_fractions[road_user]):
            box = measure_box(key, spec, read_box(road_users, road_user), agent.x, agent.y)
            write_row(rows, row, transform_measurement(box, pose, agent.yaw))
            rows[row, HEIGHT_COLUMN] = road_users[road_user, HEIGHT_COLUMN]
            row += 1
    rows[0, OBJECT_COUNT_COLUMN] = row - 1 - agent.sensor_count


@shared
def score_agent_set(
    out: Buffers,
    index: int,
    condition: int,
    size: int,
    truth_table: FloatArray,
    truth_planes: WordArray,
    totals: WordArray,
) -> None:
    """Fuse the planes of the first `size` observers, and write this lane's counts to `totals`."""
    table = out.tables[index, condition][: out.table_ends[index, condition, size]]
    planes, weights = out.planes[index, condition], out.weights[index, condition]
    predicted, undecided = out.predicted[index, condition], out.undecided[index, condition]
    fuse_planes(table, planes, weights, predicted, undecided)
    statuses = out.road_user_statuses[index, condition]
    count_words(predicted, undecided, truth_table, truth_planes, totals, statuses)
