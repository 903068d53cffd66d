"""The counts of a sweep: those of cells, and the optional ones by kind and of objects."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpcore.study.loop import Outcome
from cpcore.study.metrics.cell_kernels import FOUND, OFF_GRID
from cpcore.study.metrics.cells import COUNTS, compute_metrics
from cpcore.study.metrics.objects import OBJECT_COUNT_SIZE, ObjectEvaluator, compute_object_metrics
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import VEHICLE_KINDS

OPTIONAL_METRICS = "kinds", "objects"
KIND_GROUPS = "vehicle", "cyclist", "pedestrian"
GROUP_OF_KIND = dict.fromkeys(VEHICLE_KINDS, "vehicle") | {
    "bicycle": "cyclist",
    "pedestrian": "pedestrian",
}
KIND_COUNTS = tuple(f"{group}s{suffix}" for group in KIND_GROUPS for suffix in ("", "_found"))


def validate_metrics(metrics: Any, needs_kinds: bool = False) -> tuple[str, ...]:
    """Return the distinct `OPTIONAL_METRICS` that one name or several select."""
    names = (*validation.to_tuple(metrics), *["kinds"] * needs_kinds)
    return tuple(sorted({validation.check_choice("metrics", n, OPTIONAL_METRICS) for n in names}))


def get_count_dtype(metrics: Collection[str]) -> np.dtype:
    """Return the labels of a vector of counts, as a record that begins with `COUNTS`."""
    labels = COUNTS + (KIND_COUNTS if "kinds" in metrics else ())
    objects = [("objects", float, (OBJECT_COUNT_SIZE,))] if "objects" in metrics else []
    return np.dtype([*((label, float) for label in labels), *objects])


class WindowScorer:
    """Sums the counts of one method, agent set and noise level over consecutive frames.

    `region` is a mask of the cells that count for `coverage`; None is the whole grid.
    """

    def __init__(self, metrics: Collection[str], region: NDArray[np.bool_] | None) -> None:
        self._region, self._has_kinds = region, "kinds" in metrics
        self._evaluator = ObjectEvaluator() if "objects" in metrics else None
        self._record = np.zeros(1, get_count_dtype(metrics))
        self._cell_counts = self._record.view(float)[: len(COUNTS)]

    def add_outcome(self, outcome: Outcome) -> None:
        truth, fused = outcome.truth, outcome.fused
        statuses = np.empty(len(truth.boxes), np.int8)
        counts = truth.compute_counts(fused.probability, fused.poses, statuses)
        if self._region is not None:  # The map does not move with the ego's pose error.
            counts[COUNTS.index("seen")] = np.count_nonzero(outcome.world_truth.seen & self._region)
            counts[COUNTS.index("cells")] = np.count_nonzero(self._region)
        self._cell_counts += counts
        if self._has_kinds:
            frequencies = Counter(zip(outcome.frame.kinds.tolist(), statuses.tolist(), strict=True))
            for (kind, status), count in frequencies.items():
                if status != OFF_GRID and kind in GROUP_OF_KIND:
                    self._record[f"{GROUP_OF_KIND[kind]}s"] += count
                    self._record[f"{GROUP_OF_KIND[kind]}s_found"] += count * (status == FOUND)
        if self._evaluator is not None:
            actors = outcome.frame.actors
            self._evaluator.add_frame(fused.objects, truth.boxes, actors, grid=truth.grid)

    def compute_counts(self) -> FloatArray:
        """Return the sums so far, in the order of `get_count_dtype`."""
        if self._evaluator is not None:
            self._record["objects"] = self._evaluator.compute_counts()
        return self._record.view(float)


def compute_scores(counts: FloatArray, metrics: Collection[str]) -> dict[str, Any]:
    """Return the scores of summed `WindowScorer` counts along the last axis. 0/0 is NaN."""
    records = np.ascontiguousarray(counts).view(get_count_dtype(metrics))[..., 0]
    scores = compute_metrics(counts[..., : len(COUNTS)]) | {"frames": records["frames"].astype(int)}
    if "kinds" in metrics:
        with np.errstate(invalid="ignore"):
            for group in KIND_GROUPS:
                scores[f"{group}_awareness"] = records[f"{group}s_found"] / records[f"{group}s"]
    if "objects" in metrics:
        scores |= compute_object_metrics(np.ascontiguousarray(records["objects"]))
    return scores
