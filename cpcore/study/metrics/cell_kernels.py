"""Count cells against the ground truth, 64 at a time, in code that the CPU and the GPU share."""

import math

import numpy as np
from numpy.typing import NDArray

from cpcore.datatypes.layouts import (
    GridSpec,
    PackedGrid,
    get_agent_end,
    read_box,
    read_header,
    read_sensor,
)
from cpcore.perception.raster.intrinsics import compare_with_half, count_bits
from cpcore.perception.raster.layers import add_box, add_view, count_view_rows, start_box_layer
from cpcore.perception.raster.scanline import WordArray, draw_plane
from cpcore.perception.raster.shape_table import (
    COLUMN_COUNT,
    NORTH,
    SHAPE_COUNT,
    SOUTH,
    WEIGHT,
    clip_index,
    compute_shape_span,
    compute_span_mask,
    get_layer_end,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.lanes import get_lane_range, synchronize_lanes
from cpcore.utils.validation import FloatArray

# The bit planes of the ground truth: the agents' joint field of view, and the boxes of agents,
# of visible and of hidden road users, and of obstacles. A layer's weight is the index of its plane.
SEEN, AGENT, VISIBLE, HIDDEN, STATIC = range(5)
PLANE_COUNT = 5
OFF_GRID, MISSED, FOUND = -1, 0, 1  # The status of a road user.

# Stored labels: the masks of `compute_count_masks`, then the road users on the grid and found.
CELL_COUNTS = (
    *("seen", "mask", "mask_occupied", "mask_called", "mask_hit", "mask_undecided"),
    *("own", "own_hit", "occupied", "called", "hit", "users", "users_found"),
)
MASK_COUNT = ROAD_USERS = CELL_COUNTS.index("users")
FOUND_ROAD_USERS = CELL_COUNTS.index("users_found")


@shared
def compute_count_masks(
    predicted: int, undecided: int, planes: WordArray, word: int, row: int
) -> tuple[int, ...]:
    """Return one word for each count. `predicted` marks p > 0.5, and `undecided` p == 0.5."""
    seen, agent = planes[SEEN, word, row], planes[AGENT, word, row]
    observed_boxes = agent | planes[VISIBLE, word, row]
    occupied, mask = observed_boxes | planes[HIDDEN, word, row], seen | observed_boxes
    predicted &= occupied | ~planes[STATIC, word, row]  # Obstacles are not scored.
    hit = predicted & occupied
    return (
        seen,
        mask,
        mask & occupied,
        mask & predicted,
        mask & hit,
        mask & undecided,
        agent,
        agent & hit,
        occupied,
        predicted,
        hit,
    )


@shared
def count_truth_rows(observers: FloatArray, road_user_count: int, obstacle_count: int) -> int:
    """Return the maximum number of rows that `add_truth` writes."""
    row_count, index = PLANE_COUNT + 2 * road_user_count + obstacle_count, 0
    while index < len(observers):
        end = get_agent_end(observers, index)
        for row in range(index + 1, end):
            row_count += count_view_rows(
                read_sensor(observers, row), road_user_count + obstacle_count
            )
        index = end
    return row_count


@shared
def add_truth(
    table: FloatArray,
    grid: GridSpec,
    road_users: FloatArray,
    obstacles: FloatArray,
    observers: FloatArray,
    visible_fractions: FloatArray,
) -> int:
    """Write the ground truth to `table`, and return the number of rows.

    `observers` are packed agents at their true poses, with one row of `visible_fractions` each.
    The first layer belongs to no plane: `get_road_user_status` reads its shape of each road user.
    """
    half_size = (grid.center_index + 0.5) / grid.scale
    start_box_layer(table, 0, PLANE_COUNT)
    for i in range(len(road_users)):
        box = read_box(road_users, i)
        table[i + 1, SOUTH] = math.inf
        if max(abs(box.x - grid.x), abs(box.y - grid.y)) <= half_size:
            add_box(table, 0, grid, box, 0.0, True)
        table[0, SHAPE_COUNT] = i + 1
    head = get_layer_end(table, 0)
    for plane in range(AGENT, PLANE_COUNT):
        start_box_layer(table, head, plane)
        for i in range(len(obstacles) if plane == STATIC else len(road_users)):
            if plane == STATIC or plane == _classify_road_user(i, observers, visible_fractions):
                box = read_box(obstacles, i) if plane == STATIC else read_box(road_users, i)
                add_box(table, head, grid, box, 0.0, False)
        head = get_layer_end(table, head)
    index = 0
    while index < len(observers):
        agent, end = read_header(observers, index), get_agent_end(observers, index)
        for row in range(index + 1, end):
            sensor = read_sensor(observers, row)
            head = add_view(table, head, grid, agent, sensor, road_users, obstacles, float(SEEN))
        index = end
    return head


@shared
def _classify_road_user(
    road_user: int, observers: FloatArray, visible_fractions: FloatArray
) -> int:
    plane, index = HIDDEN, 0
    for observer in range(len(visible_fractions)):
        if read_header(observers, index).own_index == road_user:
            return AGENT
        plane = VISIBLE if visible_fractions[observer, road_user] > 0 else plane
        index = get_agent_end(observers, index)
    return plane


@shared
def get_road_user_status(table: FloatArray, road_user: int, predicted: WordArray) -> int:
    """Return FOUND if a cell of `road_user` is among the `predicted` words [word, row]."""
    shape, size = road_user + 1, float(predicted.shape[1])
    if table[shape, SOUTH] == math.inf:
        return OFF_GRID
    for row in range(clip_index(table[shape, SOUTH], size), clip_index(table[shape, NORTH], size)):
        start, stop = compute_shape_span(table, shape, float(row), size)
        for word in range(start >> 6, (stop + 63) >> 6):
            if predicted[word, row] & compute_span_mask(start, stop, word):
                return FOUND
    return MISSED


@kernel
def draw_truth(
    grid: PackedGrid,
    cells: int,
    road_users: FloatArray,
    obstacles: FloatArray,
    observers: FloatArray,
    visible_fractions: FloatArray,
) -> tuple[FloatArray, WordArray]:
    """Return the table of `add_truth`, and its planes as [plane, word, row]."""
    table = np.empty((count_truth_rows(observers, len(road_users), len(obstacles)), COLUMN_COUNT))
    row_count = add_truth(
        table, GridSpec(*grid), road_users, obstacles, observers, visible_fractions
    )
    planes, head = np.zeros((PLANE_COUNT, (cells + 63) >> 6, cells), np.int64), len(road_users) + 1
    while head < row_count:
        draw_plane(table, head, planes[int(table[head, WEIGHT])])
        head = get_layer_end(table, head)
    return table, planes


@kernel
def count_cells(
    probability: NDArray[np.floating],
    cells: int,
    table: FloatArray,
    planes: WordArray,
    counts: FloatArray,
    statuses: NDArray[np.int8],
) -> None:
    """Add the `CELL_COUNTS` of flat probabilities to `counts`, and write `statuses`."""
    word_count = (cells + 63) >> 6
    predicted = np.empty((word_count, cells), np.int64)
    undecided = np.empty((word_count, cells), np.int64)
    for row in range(cells):
        for word in range(word_count):
            index, above, equal = row * cells + 64 * word, 0, 0
            if index + 64 <= len(probability):
                above, equal = compare_with_half(probability, index)
            else:
                for bit in range(len(probability) - index):
                    above |= (probability[index + bit] > 0.5) << bit
                    equal |= (probability[index + bit] == 0.5) << bit
            predicted[word, row] = above & compute_span_mask(0, cells, word)
            undecided[word, row] = equal
    totals = np.empty(len(counts), np.int64)
    count_words(predicted, undecided, table, planes, totals, statuses)
    for i in range(FOUND_ROAD_USERS + 1):
        counts[i] += totals[i]


@shared
def count_words(
    predicted: WordArray,
    undecided: WordArray,
    table: FloatArray,
    planes: WordArray,
    totals: WordArray,
    statuses: NDArray[np.int8],
) -> None:
    """Write this lane's part of the `CELL_COUNTS` to `totals`, and each road user's status."""
    for i in range(len(totals)):
        totals[i] = 0
    for word in range(len(predicted)):
        for row in get_lane_range(predicted.shape[1]):
            masks = compute_count_masks(
                predicted[word, row], undecided[word, row], planes, word, row
            )
            for i in range(MASK_COUNT):
                totals[i] += count_bits(masks[i])
    synchronize_lanes()
    for road_user in get_lane_range(int(table[0, SHAPE_COUNT])):
        statuses[road_user] = status = get_road_user_status(table, road_user, predicted)
        totals[ROAD_USERS] += status != OFF_GRID
        totals[FOUND_ROAD_USERS] += status == FOUND
    synchronize_lanes()
