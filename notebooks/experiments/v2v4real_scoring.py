"""V2V4Real's protocols: AP, AMOTA and grid F1.

Every function takes one list of frames per sequence, for the method's output and for the labels.
"""

from collections.abc import Iterable

import numpy as np

import cpcore as cp
from cpcore.datatypes.objects import NO_ID
from cpcore.perception.fusion.evidence import rasterize_reports
from cpcore.perception.raster.scanline import OCCUPIED_VOTES
from cpcore.study.metrics.object_matching import (
    concatenate_frames,
    find_frame_overlaps,
    match_by_score,
    match_optimally,
)
from cpcore.study.metrics.objects import (
    AP_IOUS,
    ObjectEvaluator,
    compute_average_precision,
    compute_object_metrics,
)
from experiments.v2v4real_data import GRID, VEHICLE_ELEVATION, VEHICLE_HEIGHT

Frames = list[list[cp.ObjectList]]

TRACKING_IOU = 0.25  # in 3D
RECALL_POINT_COUNT = 40


def _concatenate_sequences(sequences: Frames) -> tuple[cp.ObjectList, np.ndarray]:
    """Return all objects, with ids that are unique across sequences, and their frame indices."""
    objects, frames = concatenate_frames([frame for each in sequences for frame in each])
    sequence_indices = np.cumsum([len(each) for each in sequences]).searchsorted(frames, "right")
    ids = np.where(objects.ids == NO_ID, -1 - np.arange(len(objects)), objects.ids)
    ids = np.unique(ids * len(sequences) + sequence_indices, return_inverse=True)[1]
    return objects.replace_unchecked(ids=ids), frames


def score_detection(outputs: Frames, labels: Frames) -> dict[str, float]:
    """Return AP in percent: standard, and in frame order as V2V4Real's paper accumulates it."""
    (objects, frames), (truth, truth_frames) = map(_concatenate_sequences, (outputs, labels))
    overlaps = find_frame_overlaps(objects.boxes, frames, truth.boxes, truth_frames)
    ranks = {
        "": np.unique(-objects.scores, return_inverse=True)[1],  # Equal scores share a rank.
        "_frame_order": np.lexsort((-objects.scores, frames)).argsort(),
    }
    scores = {}
    for name, iou in AP_IOUS.items():
        is_true_positive = match_by_score(overlaps, objects.scores, iou)
        for suffix, rank in ranks.items():
            counts = np.bincount(rank, is_true_positive), np.bincount(rank)
            scores[name + suffix] = 100 * float(compute_average_precision(*counts, len(truth)))
    return scores


def label_true_positives(
    outputs: Frames, labels: Frames, iou: float = 0.25
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of all objects, and whether each matches a label, for calibration."""
    (objects, frames), (truth, truth_frames) = map(_concatenate_sequences, (outputs, labels))
    overlaps = find_frame_overlaps(objects.boxes, frames, truth.boxes, truth_frames)
    return objects.scores, match_by_score(overlaps, objects.scores, iou)


def score_tracking(outputs: Frames, labels: Frames) -> dict[str, float]:
    """Return AMOTA, sAMOTA and the best MOTA in percent, by AB3DMOT's protocol.

    Names that end in `_dmstrack` follow DMSTrack's evaluator. It counts an unmatched box as a false
    positive only if an earlier pass over the data, at another threshold, has matched that box.
    """
    (objects, frames), (truth, truth_frames) = map(_concatenate_sequences, (outputs, labels))
    rows, columns, ious = _find_tracking_pairs(objects, frames, truth, truth_frames)
    scores = _average_track_scores(objects.ids, objects.scores)
    label_order = truth.ids.argsort(kind="stable")
    is_same_trajectory = np.diff(truth.ids[label_order]) == 0

    def match_above(threshold: float) -> tuple[np.ndarray, int]:
        """Return the mask of matched objects, and the count of misses and identity switches."""
        pairs = np.flatnonzero(scores[rows] >= threshold)
        # The offset maximizes the number of matches first, and their IoU second.
        pairs = pairs[match_optimally(rows[pairs], columns[pairs], 1e3 + ious[pairs])]
        is_matched, track_ids = np.zeros(len(objects), bool), np.full(len(truth), -1)
        is_matched[rows[pairs]], track_ids[columns[pairs]] = True, objects.ids[rows[pairs]]
        before, after = track_ids[label_order[:-1]], track_ids[label_order[1:]]
        is_switch = is_same_trajectory & (before != after) & (before >= 0) & (after >= 0)
        return is_matched, len(truth) - len(pairs) + is_switch.sum()

    was_matched = match_above(-np.inf)[0]
    thresholds = _select_thresholds(scores[was_matched], len(truth))
    error_counts = np.zeros((2, len(thresholds)))
    for index, threshold in enumerate(thresholds):
        # The evaluator averages the averages again in every pass. Rounding can then drop the track
        # that set the threshold, and the published figures include that effect.
        scores = _average_track_scores(objects.ids, scores)
        is_matched, error_count = match_above(threshold)
        is_false = (scores >= threshold) & ~is_matched
        error_counts[:, index] = is_false.sum(), (is_false & was_matched).sum()
        error_counts[:, index] += error_count
        was_matched |= is_matched

    result, recalls = {}, np.arange(1, len(thresholds) + 1) / RECALL_POINT_COUNT
    for suffix, mota in zip(("", "_dmstrack"), 1 - error_counts / len(truth), strict=True):
        result[f"amota{suffix}"] = mota.sum() / RECALL_POINT_COUNT
        result[f"samota{suffix}"] = (mota / recalls).clip(0, 1).sum() / RECALL_POINT_COUNT
        result[f"best_mota{suffix}"] = mota.max(initial=0)
    return {name: 100 * float(value) for name, value in result.items()}


def _average_track_scores(ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return (np.bincount(ids, scores) / np.bincount(ids))[ids]


def _find_tracking_pairs(
    objects: cp.ObjectList, frames: np.ndarray, truth: cp.ObjectList, truth_frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs with a 3D IoU of at least `TRACKING_IOU`, as the evaluator computes it.

    It applies KITTI's camera convention to LiDAR axes, which mirrors yaw and makes z a box's top.
    """
    mirror = np.array([1, 1, -1, 1, 1])
    rows, columns, areas, _ = find_frame_overlaps(
        objects.boxes * mirror, frames, truth.boxes * mirror, truth_frames
    )
    # A vehicle's own box has no elevation or height.
    tops = np.nan_to_num(objects.elevations, nan=VEHICLE_ELEVATION)[rows], truth.elevations[columns]
    heights = np.nan_to_num(objects.heights, nan=VEHICLE_HEIGHT)[rows], truth.heights[columns]
    bottoms = np.subtract(tops, heights)
    intersections = areas * (np.minimum(*tops) - np.maximum(*bottoms)).clip(0)
    volumes = objects.boxes[rows, 3:].prod(1) * heights[0]
    volumes += truth.boxes[columns, 3:].prod(1) * heights[1]
    ious = intersections / (volumes - intersections)
    is_pair = ious >= TRACKING_IOU
    return rows[is_pair], columns[is_pair], ious[is_pair]


def _select_thresholds(matched_scores: np.ndarray, label_count: int) -> np.ndarray:
    """Return the score at each recall point. The last match stands for the first unreached one."""
    scores, indices = np.sort(matched_scores)[::-1], [-1]
    while indices[-1] < len(scores) - 1:
        recall = (len(indices) - 1) / RECALL_POINT_COUNT
        nearest = int(np.ceil(recall * label_count - 1.5))
        indices.append(min(max(nearest, indices[-1] + 1), len(scores) - 1))
    return scores[indices[2:]]


def score_library_metrics(outputs: Frames, labels: Frames) -> dict[str, float]:
    """Return the metrics of `cp.evaluate_reports`, such as HOTA and GOSPA, as it defines them."""
    counts = []
    for output, truth in zip(outputs, labels, strict=True):
        evaluator = ObjectEvaluator()
        for objects, label in zip(output, truth, strict=True):
            evaluator.add_frame(objects, label.boxes, label.ids)
        counts.append(evaluator.compute_counts())
    scores = compute_object_metrics(np.sum(counts, axis=0))
    return {name: float(value) for name, value in scores.items()}


def find_box_cells(boxes: np.ndarray, dilation: float = 0.0, grid: cp.Grid = GRID) -> np.ndarray:
    """Return the flat indices of the cells in `boxes`, grown by `dilation` (m) on each side."""
    report = cp.Report("boxes", 0.0, np.zeros(3), objects=boxes)
    model = cp.Method(dilation=dilation).model
    votes = rasterize_reports(grid, [report], np.zeros((0, 5)), model, OCCUPIED_VOTES)
    return np.flatnonzero(votes > 0).astype(np.int32)


def find_occupied_cells(fused: cp.Fused) -> np.ndarray:
    """Return the flat indices of the cells that a result classifies as occupied."""
    return np.flatnonzero(fused.probability > 0.5).astype(np.int32)


def compute_grid_f1(cells: Iterable[np.ndarray], label_cells: Iterable[np.ndarray]) -> float:
    """Return the F1 score of the occupied cells, pooled over frames."""
    hit_count = total_count = 0
    for occupied, expected in zip(cells, label_cells, strict=True):
        hit_count += int(np.isin(occupied, expected, kind="table").sum())
        total_count += len(occupied) + len(expected)
    return float(2 * hit_count / total_count)
