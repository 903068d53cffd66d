"""Association of estimated objects with labels, over all frames of a sequence at once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import scipy
from numpy.typing import NDArray

from cpcore.datatypes.objects import ObjectList
from cpcore.utils.box_overlap import IndexArray, Overlaps, find_overlaps
from cpcore.utils.validation import FloatArray

Mask = NDArray[np.bool_]


def concatenate_frames(frames: Sequence[ObjectList]) -> tuple[ObjectList, IndexArray]:
    """Return the objects of all frames as one list, and the frame index of each object."""
    parts = [vars(objects) for objects in (ObjectList(), *frames)]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    counts = np.array([len(objects) for objects in frames], np.int64)
    return ObjectList.from_arrays(**arrays), np.repeat(np.arange(len(frames)), counts)


def find_frame_overlaps(
    boxes: FloatArray, frames: IndexArray, other_boxes: FloatArray, other_frames: IndexArray
) -> Overlaps:
    """Return the intersecting pairs of boxes that share a frame. Frame indices must ascend."""
    shared = np.intersect1d(frames, other_frames)
    bounds = [
        each.searchsorted(shared, side).tolist()
        for each in (frames, other_frames)
        for side in ("left", "right")
    ]
    parts = [find_overlaps(boxes[:0], other_boxes[:0])]
    for start, stop, other_start, other_stop in zip(*bounds, strict=True):
        rows, columns, *sizes = find_overlaps(
            boxes[start:stop], other_boxes[other_start:other_stop]
        )
        parts.append(Overlaps(rows + start, columns + other_start, *sizes))
    return Overlaps(*map(np.concatenate, zip(*parts, strict=True)))


def match_optimally(rows: IndexArray, columns: IndexArray, weights: FloatArray) -> Mask:
    """Return the mask of the pairs in the one-to-one matching of maximum total weight.

    Weights are positive. Each connected component of the pairs is solved separately, so the time
    is linear in the number of frames.
    """
    row_nodes, column_nodes = (np.unique(each, return_inverse=True)[1] for each in (rows, columns))
    row_count = row_nodes.max(initial=-1) + 1
    node_count = row_count + column_nodes.max(initial=-1) + 1
    if node_count == 2 * len(rows):
        return np.ones(len(rows), bool)
    graph = scipy.sparse.coo_array(
        (np.ones(len(rows)), (row_nodes, row_count + column_nodes)), [node_count] * 2
    )
    component_count, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    order = np.lexsort((-weights, components[row_nodes]))
    starts = components[row_nodes[order]].searchsorted(np.arange(component_count + 1))

    # A component with one row or one column is solved by its heaviest pair.
    is_star = np.bincount(components[:row_count]) == 1
    is_star |= np.bincount(components[row_count:]) == 1
    is_matched = np.zeros(len(rows), bool)
    is_matched[order[starts[:-1][is_star]]] = True
    for component in np.flatnonzero(~is_star):
        pairs = order[starts[component] : starts[component + 1]]
        i, j = _rank_values(rows[pairs]), _rank_values(columns[pairs])
        matrix = np.zeros((max(i) + 1, max(j) + 1))
        matrix[i, j] = weights[pairs]
        is_chosen = np.zeros(matrix.shape, bool)
        is_chosen[scipy.optimize.linear_sum_assignment(matrix, maximize=True)] = True
        is_matched[pairs] = is_chosen[i, j]
    return is_matched


def _rank_values(values: IndexArray) -> list[int]:
    """Number the distinct values from 0. On a few values this is faster than `np.unique`."""
    ranks: dict[int, int] = {}
    return [ranks.setdefault(value, len(ranks)) for value in values.tolist()]


def match_by_score(overlaps: Overlaps, scores: FloatArray, min_iou: float) -> Mask:
    """Return which objects (rows) are true positives for average precision.

    In descending order of `scores`, each object takes the unmatched label (column) with the
    highest IoU, if that is at least `min_iou`.
    """
    rows, columns, _, ious = overlaps.select(overlaps.ious >= min_iou)
    order = np.lexsort((-ious, rows, -scores[rows]))
    matched_rows, matched_columns = set(), set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matched_rows and column not in matched_columns:
            matched_rows.add(row)
            matched_columns.add(column)
    is_true_positive = np.zeros(len(scores), bool)
    is_true_positive[list(matched_rows)] = True
    return is_true_positive


def match_continuously(
    overlaps: Overlaps, frames: IndexArray, id_pairs: IndexArray, min_iou: float
) -> Mask:
    """Return the mask of the pairs that CLEAR MOT matches: the last frame's matches persist.

    For each pair, `frames` holds its ascending frame number and `id_pairs` identifies its two ids.
    """
    is_matched = overlaps.ious >= min_iou
    candidates = np.flatnonzero(is_matched)
    rows, columns, _, ious = overlaps.select(candidates)
    frames, id_pairs = frames[candidates], id_pairs[candidates]
    is_contested = (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)
    for frame in np.unique(frames[is_contested]):
        last, now = (
            slice(*each) for each in pairwise(frames.searchsorted(frame + np.arange(-1, 2)))
        )
        persists = np.isin(id_pairs[now], id_pairs[last][is_matched[candidates[last]]])
        weights = ious[now] + 1000 * persists
        is_matched[candidates[now]] = match_optimally(rows[now], columns[now], weights)
    return is_matched
