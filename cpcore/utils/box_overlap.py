"""Intersection areas of oriented boxes (x, y, yaw, length, width), as sparse pairs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpcore.utils.jit import kernel, shared

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]


class Overlaps(NamedTuple):
    """The pairs of boxes that intersect, in ascending order of `rows`."""

    rows: IndexArray  # into the first array of boxes
    columns: IndexArray  # into the second
    areas: FloatArray  # m², of the intersection
    ious: FloatArray  # intersection over union

    def select(self, index: NDArray) -> "Overlaps":
        """Return the pairs that a mask or an index array selects."""
        return Overlaps(self.rows[index], self.columns[index], self.areas[index], self.ious[index])


def find_overlaps(boxes: FloatArray, other_boxes: FloatArray) -> Overlaps:
    """Return all intersecting pairs between (n, 5) `boxes` and (m, 5) `other_boxes`."""
    # Copies give the kernel one array type, whether or not the inputs are read-only.
    order = other_boxes[:, 0].argsort()
    pairs = _sweep_boxes(np.array(boxes, order="C"), other_boxes.take(order, axis=0))
    rows, columns = pairs[:, 0].astype(np.int64), pairs[:, 1].astype(np.int64)
    return Overlaps(rows, order[columns], pairs[:, 2], pairs[:, 3])


@kernel
def _sweep_boxes(boxes: FloatArray, others: FloatArray) -> FloatArray:
    """Return rows of (row, column, area, IoU). `others` is sorted by x."""
    max_radius = 0.0
    for j in range(len(others)):
        max_radius = max(max_radius, math.hypot(others[j, 3], others[j, 4]) / 2)
    pairs, count = np.empty((len(boxes) + len(others), 4)), 0
    vertices = np.empty((2, 16, 2))
    for i in range(len(boxes)):
        x, y, radius = boxes[i, 0], boxes[i, 1], math.hypot(boxes[i, 3], boxes[i, 4]) / 2
        low, high = 0, len(others)
        while low < high:
            middle = (low + high) // 2
            if others[middle, 0] < x - radius - max_radius:
                low = middle + 1
            else:
                high = middle
        for j in range(low, len(others)):
            if others[j, 0] > x + radius + max_radius:
                break
            if abs(others[j, 1] - y) > radius + max_radius:
                continue
            area = _compute_intersection_area(boxes[i], others[j], vertices)
            if area > 1e-12:
                if count == len(pairs):
                    enlarged = np.empty((2 * count, 4))
                    for k in range(4 * count):
                        enlarged[k // 4, k % 4] = pairs[k // 4, k % 4]
                    pairs = enlarged
                union = boxes[i, 3] * boxes[i, 4] + others[j, 3] * others[j, 4] - area
                pairs[count, 0], pairs[count, 1] = i, j
                pairs[count, 2], pairs[count, 3] = area, min(area / union, 1.0)
                count += 1
    return pairs[:count]


@shared
def _compute_intersection_area(box: FloatArray, other: FloatArray, vertices: FloatArray) -> float:
    """Clip `other` by the four sides of `box`, in the frame of `box` (Sutherland-Hodgman)."""
    cos, sin = math.cos(box[2]), math.sin(box[2])
    dx, dy = other[0] - box[0], other[1] - box[1]
    x, y = cos * dx + sin * dy, cos * dy - sin * dx
    cos, sin = math.cos(other[2] - box[2]), math.sin(other[2] - box[2])
    for k in range(4):
        along = other[3] * (0.5 if k == 0 or k == 3 else -0.5)
        across = other[4] * (0.5 if k < 2 else -0.5)
        vertices[0, k, 0] = x + cos * along - sin * across
        vertices[0, k, 1] = y + sin * along + cos * across
    count = 4
    for side in range(4):
        axis, sign = side % 2, 1.0 if side < 2 else -1.0
        source, target, clipped_count = side % 2, 1 - side % 2, 0
        for k in range(count):
            start, end = vertices[source, k], vertices[source, (k + 1) % count]
            start_depth = box[3 + axis] / 2 - sign * start[axis]
            end_depth = box[3 + axis] / 2 - sign * end[axis]
            if start_depth >= 0:
                vertices[target, clipped_count, 0] = start[0]
                vertices[target, clipped_count, 1] = start[1]
                clipped_count += 1
            if start_depth * end_depth < 0:
                fraction = start_depth / (start_depth - end_depth)
                vertices[target, clipped_count, 0] = start[0] + fraction * (end[0] - start[0])
                vertices[target, clipped_count, 1] = start[1] + fraction * (end[1] - start[1])
                clipped_count += 1
        count = clipped_count
    area = 0.0
    for k in range(count):
        start, end = vertices[0, k], vertices[0, (k + 1) % count]
        area += start[0] * end[1] - start[1] * end[0]
    return abs(area) / 2
