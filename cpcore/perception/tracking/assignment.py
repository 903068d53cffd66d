"""Data association: a spatial index, the likelihood ratio of a pair, and the best assignment."""

import math

import numpy as np

from cpcore.datatypes.detections import (
    UNKNOWN_SPEED_VARIANCE,
    Detection,
    Detections,
    compute_axis_difference,
)
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

# The index is a hash grid, because kernels insert between queries, which a k-d tree does not allow.
# It is one array: the first entry of each bucket, then the successor of each entry.
BUCKET_SIZE = 16.0  # m
BUCKETS_PER_SIDE = 32  # Coordinates wrap around; the distance test rejects aliased entries.
BUCKET_COUNT = BUCKETS_PER_SIDE**2

MAX_GATE_RADIUS = 30.0  # m
AREA_PER_NEW_OBJECT = 300.0  # m², the inverse density of new objects and clutter
OUTLIER_FRACTION = 0.1  # Of detections, whose position error is proportional to their size:
OUTLIER_LENGTH_FRACTION, OUTLIER_WIDTH_FRACTION = 0.35, 0.45


@shared
def create_spatial_index(capacity: int) -> np.ndarray:
    index = np.empty(BUCKET_COUNT + capacity, np.int64)
    for bucket in range(BUCKET_COUNT):
        index[bucket] = -1
    return index


@shared
def _get_bucket_coordinate(position: float) -> int:
    return math.floor(position / BUCKET_SIZE) % BUCKETS_PER_SIDE


@shared
def insert_into_index(index: np.ndarray, i: int, x: float, y: float) -> None:
    bucket = _get_bucket_coordinate(y) * BUCKETS_PER_SIDE + _get_bucket_coordinate(x)
    index[BUCKET_COUNT + i], index[bucket] = index[bucket], i


@shared
def build_spatial_index(boxes: Detections) -> np.ndarray:
    index = create_spatial_index(len(boxes))
    for i in range(len(boxes)):
        insert_into_index(index, i, boxes[i].x, boxes[i].y)
    return index


@shared
def find_neighbors(
    index: np.ndarray, boxes: Detections, x: float, y: float, radius: float, found: np.ndarray
) -> int:
    """Write into `found` the indexed boxes whose centre is within `radius`; return their count."""
    left, bottom = _get_bucket_coordinate(x - radius), _get_bucket_coordinate(y - radius)
    span, count = int(min(2 * radius / BUCKET_SIZE + 2, BUCKETS_PER_SIDE)), 0
    for row in range(bottom, bottom + span):
        for column in range(left, left + span):
            i = index[row % BUCKETS_PER_SIDE * BUCKETS_PER_SIDE + column % BUCKETS_PER_SIDE]
            while i >= 0:
                dx, dy = boxes[i].x - x, boxes[i].y - y
                if dx * dx + dy * dy <= radius * radius:
                    found[count] = i
                    count += 1
                i = index[BUCKET_COUNT + i]
    return count


@shared
def is_overlapping(a: Detection, b: Detection, margin: float) -> bool:
    """Return whether two boxes, enlarged by `margin` (m), overlap too much to be two objects."""
    dx, dy = a.x - b.x, a.y - b.y
    along, across = (a.length + b.length) / 4 + margin, (a.width + b.width) / 4 + margin
    if dx * dx + dy * dy > along * along + across * across:
        return False
    cos, sin = math.cos(b.yaw), math.sin(b.yaw)
    return abs(cos * dx + sin * dy) < along and abs(cos * dy - sin * dx) < across


@shared
def compute_feature_log_odds(a: Detection, b: Detection) -> float:
    """Return the log odds, from heading, size and velocity, that two boxes are the same object.

    Each term is bounded, so that one outlying feature cannot prevent a match.
    """
    if a.body and b.body:
        return -np.inf  # Two agents are two vehicles.
    angle = compute_axis_difference(a.yaw, b.yaw)
    heading = angle * angle / (a.yaw_variance + b.yaw_variance + 0.02**2)
    size = (a.length - b.length) ** 2 + (a.width - b.width) ** 2
    size /= a.size_variance + b.size_variance + 0.1**2
    speed = (a.vx - b.vx) ** 2 + (a.vy - b.vy) ** 2
    speed /= a.speed_variance + b.speed_variance + 0.3**2
    if max(a.speed_variance, b.speed_variance) >= UNKNOWN_SPEED_VARIANCE:
        speed = 0.0  # An unknown velocity is stored as 0, which must not penalize a fast track.
    kind = 4.0 if max(a.width, b.width) > 2 * min(a.width, b.width) + 0.3 else 0.0
    return 2.5 - min(heading / 2, 4.0) - min(size / 2, 2.5) - min(speed / 2, 4.0) - kind


@shared
def compute_position_log_odds(a: Detection, b: Detection) -> float:
    """Return the log odds, from position, that two boxes are the same object.

    The heavy tail matches boxes that overlap too much to be two objects.
    """
    dx, dy, variance = a.x - b.x, a.y - b.y, a.variance + b.variance
    core = math.exp(-(dx * dx + dy * dy) / (2 * variance)) / variance
    cos, sin = math.cos(b.yaw), math.sin(b.yaw)
    along = variance + (OUTLIER_LENGTH_FRACTION * min(a.length, b.length)) ** 2
    across = variance + (OUTLIER_WIDTH_FRACTION * min(a.width, b.width)) ** 2
    distance = (cos * dx + sin * dy) ** 2 / along + (cos * dy - sin * dx) ** 2 / across
    tail = math.exp(-distance / 2) / math.sqrt(along * across)
    density = ((1 - OUTLIER_FRACTION) * core + OUTLIER_FRACTION * tail) / (2 * math.pi)
    return math.log(density * AREA_PER_NEW_OBJECT + 1e-300)


@shared
def solve_assignment(candidates: np.ndarray, log_odds: FloatArray) -> np.ndarray:
    """Return the column of each row, or -1, in the matching with the greatest sum of `log_odds`.

    `candidates` (n, k) lists the columns that each row may take, padded with -1. This is the
    shortest augmenting path algorithm on a sparse graph, where an unmatched row gains 0.
    """
    row_count, column_count = len(candidates), 0
    for column in candidates.flat:
        column_count = max(column_count, column + 1)
    chosen, gains = np.empty(row_count, np.int64), np.empty(row_count)
    owners, predecessors = np.empty(column_count, np.int64), np.empty(column_count, np.int64)
    prices, costs, edge_gains = (
        np.empty(column_count),
        np.empty(column_count),
        np.empty(column_count),
    )
    reached = np.empty(column_count, np.int64)  # The scanned columns, then the frontier.
    for column in range(column_count):
        owners[column], prices[column], costs[column] = -1, 0.0, np.inf
    for new_row in range(row_count):
        chosen[new_row] = -1
        # A path ends at a free column, or at `last_row`, which then becomes unmatched.
        row, cost, best_cost, last_row, last_column = new_row, 0.0, 0.0, new_row, -1
        scanned_count = reached_count = 0
        while True:
            for k in range(candidates.shape[1]):
                column = candidates[row, k]
                # The tolerance keeps rounding errors from reopening a scanned column.
                if column >= 0 and cost - log_odds[row, k] + prices[column] < costs[column] - 1e-9:
                    if costs[column] == np.inf:
                        reached[reached_count] = column
                        reached_count += 1
                    costs[column] = cost - log_odds[row, k] + prices[column]
                    predecessors[column], edge_gains[column] = row, log_odds[row, k]
            for n in range(scanned_count + 1, reached_count):
                if costs[reached[n]] < costs[reached[scanned_count]]:
                    reached[n], reached[scanned_count] = reached[scanned_count], reached[n]
            if scanned_count == reached_count or costs[reached[scanned_count]] >= best_cost:
                break
            column = reached[scanned_count]
            row = owners[column]
            if row < 0:
                best_cost, last_row, last_column = costs[column], -1, column
                break
            scanned_count += 1
            cost = costs[column] + gains[row] - prices[column]
            if cost < best_cost:
                best_cost, last_row, last_column = cost, row, column
        for n in range(reached_count):
            prices[reached[n]] += max(best_cost - costs[reached[n]], 0.0)
            costs[reached[n]] = np.inf
        if last_row >= 0:
            chosen[last_row] = -1
        column = last_column
        while column >= 0:
            row = predecessors[column]
            owners[column], gains[row] = row, edge_gains[column]
            chosen[row], column = column, chosen[row]
    return chosen
