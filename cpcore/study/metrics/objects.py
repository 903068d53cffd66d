"""Detection and tracking metrics: AP, HOTA, CLEAR MOT and GOSPA, as additive counts.

`ObjectEvaluator` reduces one sequence to a vector of counts. Vectors add up over sequences and
seeds, and `compute_object_metrics` turns a sum into scores. IoU is that of the bird's-eye view.
"""

from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.objects import NO_ID, ObjectList
from cpcore.study.metrics.object_matching import (
    Mask,
    concatenate_frames,
    find_frame_overlaps,
    match_by_score,
    match_continuously,
    match_optimally,
)
from cpcore.utils import validation
from cpcore.utils.box_overlap import IndexArray, Overlaps, find_overlaps
from cpcore.utils.validation import FloatArray

AP_IOUS = {"ap_50": 0.5, "ap_70": 0.7}
HOTA_IOUS = np.arange(1, 20) / 20
CLEAR_IOU = 0.5
IOU_EPSILON = 1e-12  # An IoU that equals a threshold up to rounding passes it.
GOSPA_CUTOFF = 2.0  # m; the order p and the parameter alpha are both 2
# AP is additive as histograms of scores. Bins are uniform in log odds, since scores crowd near 1.
SCORE_BIN_EDGES = 1 / (1 + np.exp(-np.linspace(-8, 12, 399)))
SCORE_BIN_COUNT = len(SCORE_BIN_EDGES) + 1

# The layout of a vector of counts, as a record. Histograms run from the highest score down.
OBJECT_COUNTS = np.dtype(
    [
        ("frames", float),
        ("labels", float),
        ("objects", float),  # with a score above the threshold
        ("clear_matches", float),
        ("id_switches", float),
        ("gospa_squares", float),  # m²
        ("hota_matches", float, HOTA_IOUS.shape),
        ("hota_association", float, HOTA_IOUS.shape),
        ("score_histogram", float, (SCORE_BIN_COUNT,)),
        *[(f"{name}_histogram", float, (SCORE_BIN_COUNT,)) for name in AP_IOUS],  # true positives
    ]
)
OBJECT_COUNT_SIZE = OBJECT_COUNTS.itemsize // 8


class ObjectEvaluator:
    """Collects the frames of one sequence, in time order, and counts the matches.

    AP uses every object. The other metrics use those with a score above `score_threshold`.
    """

    def __init__(self, score_threshold: float = 0.5) -> None:
        self._score_threshold = validation.check_number("score_threshold", score_threshold, 0, 1)
        self._objects: list[ObjectList] = []
        self._labels: list[ObjectList] = []
        self._label_ids: dict[Any, int] = {}

    def add_frame(
        self,
        objects: ObjectList,
        label_boxes: FloatArray,
        label_ids: ArrayLike,
        ignored: Mask | None = None,
        grid: Grid | None = None,
    ) -> None:
        """Add the estimated `objects` and the (m, 5) `label_boxes`, with any hashable ids.

        Labels that are `ignored`, or whose centre is outside `grid`, are not scored. Nor is an
        object that overlaps such a label most, or that is outside `grid` and overlaps no label.
        """
        ids = [self._label_ids.setdefault(i, len(self._label_ids)) for i in np.asarray(label_ids)]
        labels = ObjectList(label_boxes).replace_unchecked(ids=np.array(ids, np.int64))
        if ignored is not None or grid is not None:
            is_label_scored = np.ones(len(labels), bool) if ignored is None else ~ignored
            is_object_scored = np.ones(len(objects), bool)
            if grid is not None:
                is_label_scored &= grid.contains(labels.boxes)
                is_object_scored = grid.contains(objects.boxes)
            rows, columns, _, ious = find_overlaps(objects.boxes, labels.boxes)
            order = np.argsort(-ious)
            best = order[np.unique(rows[order], return_index=True)[1]]
            is_object_scored[rows[best]] = is_label_scored[columns[best]]
            objects, labels = objects.select(is_object_scored), labels.select(is_label_scored)
        self._objects.append(objects)
        self._labels.append(labels)

    def compute_counts(self) -> FloatArray:
        """Return the `OBJECT_COUNT_SIZE` counts of the frames so far."""
        objects, frames = concatenate_frames(self._objects)
        labels, label_frames = concatenate_frames(self._labels)
        overlaps = find_frame_overlaps(objects.boxes, frames, labels.boxes, label_frames)
        counts: dict[str, Any] = {"frames": len(self._objects), "labels": len(labels)}

        bins = SCORE_BIN_COUNT - 1 - SCORE_BIN_EDGES.searchsorted(objects.scores)
        counts["score_histogram"] = np.bincount(bins, minlength=SCORE_BIN_COUNT)
        for name, iou in AP_IOUS.items():
            is_true_positive = match_by_score(overlaps, objects.scores, iou - IOU_EPSILON)
            counts[f"{name}_histogram"] = np.bincount(bins, is_true_positive, SCORE_BIN_COUNT)

        is_kept = objects.scores > self._score_threshold
        overlaps = overlaps.select(is_kept[overlaps.rows])
        overlaps = overlaps._replace(rows=is_kept.cumsum()[overlaps.rows] - 1)
        objects, frames = objects.select(is_kept), frames[is_kept]
        # An object without an id is a track of one frame.
        ids = np.where(
            objects.ids == NO_ID,
            objects.ids.max(initial=0) + 1 + np.arange(len(objects)),
            objects.ids,
        )
        ids = np.unique(ids, return_inverse=True)[1]
        # CLEAR MOT skips frames without objects or without labels, so matches persist across them.
        pair_frames = np.intersect1d(frames, label_frames).searchsorted(frames[overlaps.rows])
        counts["objects"] = len(objects)
        counts |= _count_hota(overlaps, ids, labels.ids)
        counts |= _count_clear(overlaps, pair_frames, ids, labels.ids)
        counts["gospa_squares"] = _sum_gospa_squares(objects, frames, labels, label_frames)
        return np.hstack([counts[name] for name in OBJECT_COUNTS.names or ()]).astype(float)


def _number_id_pairs(overlaps: Overlaps, ids: IndexArray, label_ids: IndexArray) -> IndexArray:
    """Return, for each pair, a number that identifies its track and its label's trajectory."""
    keys = ids[overlaps.rows] * (label_ids.max(initial=0) + 1) + label_ids[overlaps.columns]
    return np.unique(keys, return_inverse=True)[1]


def _count_hota(overlaps: Overlaps, ids: IndexArray, label_ids: IndexArray) -> dict[str, Any]:
    """Count matches and sum association scores at each of `HOTA_IOUS` (Luiten et al., 2021)."""
    rows, columns, _, ious = overlaps
    id_pairs = _number_id_pairs(overlaps, ids, label_ids)
    lengths = np.bincount(ids)[ids[rows]] + np.bincount(label_ids)[label_ids[columns]]

    def compute_jaccard_indices(weights: np.ndarray) -> FloatArray:
        shared_lengths = np.bincount(id_pairs, weights)[id_pairs]
        return shared_lengths / (lengths - shared_lengths)

    iou_sums = np.bincount(rows, ious)[rows] + np.bincount(columns, ious)[columns]
    alignments = compute_jaccard_indices(ious / (iou_sums - ious))
    is_matched = match_optimally(rows, columns, alignments * ious)
    masks = [is_matched & (ious >= iou - IOU_EPSILON) for iou in HOTA_IOUS]
    return {
        "hota_matches": [mask.sum() for mask in masks],
        "hota_association": [compute_jaccard_indices(mask)[mask].sum() for mask in masks],
    }


def _count_clear(
    overlaps: Overlaps, pair_frames: IndexArray, ids: IndexArray, label_ids: IndexArray
) -> dict[str, Any]:
    """Count the matches, and the labels whose track differs from their last matched track."""
    id_pairs = _number_id_pairs(overlaps, ids, label_ids)
    is_matched = match_continuously(overlaps, pair_frames, id_pairs, CLEAR_IOU - IOU_EPSILON)
    matched_labels = label_ids[overlaps.columns[is_matched]]
    order = matched_labels.argsort(kind="stable")
    is_switch = (np.diff(matched_labels[order]) == 0) & (np.diff(id_pairs[is_matched][order]) != 0)
    return {"clear_matches": is_matched.sum(), "id_switches": is_switch.sum()}


def _sum_gospa_squares(
    objects: ObjectList, frames: IndexArray, labels: ObjectList, label_frames: IndexArray
) -> float:
    """Return the sum over frames of the squared GOSPA distance (Rahmathullah et al., 2017)."""
    # The third coordinate keeps different frames beyond the cutoff.
    tree, label_tree = (
        scipy.spatial.KDTree(np.column_stack((each.boxes[:, :2], 2 * GOSPA_CUTOFF * index)))
        for each, index in ((objects, frames), (labels, label_frames))
    )
    pairs = tree.sparse_distance_matrix(label_tree, GOSPA_CUTOFF, output_type="ndarray")
    savings = GOSPA_CUTOFF**2 - pairs["v"] ** 2
    unmatched_cost = GOSPA_CUTOFF**2 / 2 * (len(objects) + len(labels))
    return max(unmatched_cost - savings[match_optimally(pairs["i"], pairs["j"], savings)].sum(), 0)


def compute_average_precision(
    true_positives: np.ndarray, detections: np.ndarray, label_count: ArrayLike
) -> Any:
    """Return all-point interpolated AP from counts per score, descending along the last axis."""
    precision = true_positives.cumsum(-1) / np.maximum(detections.cumsum(-1), 1)
    envelope = np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
    return (envelope * true_positives).sum(-1) / label_count


def compute_object_metrics(counts: FloatArray) -> dict[str, Any]:
    """Return the metrics of counts along the last axis. They are NaN if undefined."""
    n = np.ascontiguousarray(counts, float).view(OBJECT_COUNTS)[..., 0]
    labels = np.where(n["labels"] > 0, n["labels"], np.nan)
    matches = n["hota_matches"]
    detection = matches / ((labels + n["objects"])[..., None] - matches)
    association = n["hota_association"] / np.maximum(matches, 1)
    error_count = labels + n["objects"] - 2 * n["clear_matches"] + n["id_switches"]
    with np.errstate(invalid="ignore"):
        return {
            name: compute_average_precision(n[f"{name}_histogram"], n["score_histogram"], labels)
            for name in AP_IOUS
        } | {
            "hota": np.sqrt(detection * association).mean(-1),
            "detection_accuracy": detection.mean(-1),
            "association_accuracy": association.mean(-1),
            "mota": 1 - error_count / labels,
            "id_switches": n["id_switches"].copy(),
            "gospa": np.sqrt(n["gospa_squares"] / n["frames"]),
            "object_recall": n["clear_matches"] / labels,
            "object_precision": n["clear_matches"] / n["objects"],
        }
