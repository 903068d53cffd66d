"""Late fusion: non-maximum suppression over the boxes of all agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import NO_ID, ObjectList
from cpcore.datatypes.report import Report
from cpcore.perception.fusion.evidence import rasterize_reports
from cpcore.perception.raster.scanline import FREE_VOTES, OCCUPIED_VOTES
from cpcore.utils.box_overlap import find_overlaps
from cpcore.utils.validation import FloatArray

SUPPRESSION_IOU = 0.15  # A box that overlaps a higher-ranked box by more than this is a duplicate.


def suppress_duplicates(reports: Sequence[Report], method: Method) -> ObjectList:
    """Return the highest-scoring box of each group of overlapping boxes, without ids.

    An agent's own box has score 1, and a detection without a score has `method.p_occupied`. Among
    equal scores the box nearest to its agent is kept. It takes unknown fields from its duplicates.
    """
    if not reports:
        return ObjectList()
    tables = [_tabulate_boxes(report, method) for report in reports]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    order = np.lexsort((*columns["boxes"].T, columns.pop("ranges"), -columns["scores"]))
    columns = {name: column[order] for name, column in columns.items()}

    overlaps = find_overlaps(columns["boxes"], columns["boxes"])
    is_duplicate = (overlaps.ious > SUPPRESSION_IOU) & (overlaps.rows < overlaps.columns)
    groups = list(range(len(order)))  # For each box, the index of the box that represents it.
    pairs = overlaps.rows[is_duplicate].tolist(), overlaps.columns[is_duplicate].tolist()
    for higher, lower in zip(*pairs, strict=True):
        if groups[higher] == higher and groups[lower] == lower:
            groups[lower] = higher

    kept, group_index = np.unique(np.array(groups, np.int64), return_inverse=True)
    arrays = {name: column[kept] for name, column in columns.items()}
    for name, is_known in (
        ("kinds", columns["kinds"] != "unknown"),
        ("velocities", ~np.isnan(columns["velocities"][:, 0])),
        ("elevations", ~np.isnan(columns["elevations"])),
        ("heights", ~np.isnan(columns["heights"])),
    ):
        filled, first = np.unique(group_index[is_known], return_index=True)
        arrays[name][filled] = columns[name][is_known][first]
    return ObjectList.from_arrays(ids=np.full(len(kept), NO_ID), **arrays)


def _tabulate_boxes(report: Report, method: Method) -> dict[str, np.ndarray]:
    """Return the `ObjectList` fields, and the ranges, of the agent's own box and its objects."""
    own_count = int(report.size is not None)
    count = own_count + len(report.objects)

    def build_column(own: Any, values: np.ndarray | None, default: Any, *shape: int) -> np.ndarray:
        column = np.empty((count, *shape))
        column[:own_count], column[own_count:] = own, default if values is None else values
        return column

    boxes = build_column((*report.pose, *(report.size or (0, 0))), report.objects, 0, 5)
    offsets = boxes[:, :2] - report.pose[:2]
    # The derivative of each box's position by the agent's (x, y, yaw).
    jacobians = np.zeros((count, 2, 3))
    jacobians[:, :, :2], jacobians[:, :, 2] = np.eye(2), offsets[:, ::-1] * (-1, 1)
    covariances = build_column(
        0, report.object_covariances, method.detection_sigma**2 * np.eye(2), 2, 2
    )
    own_velocity = np.nan if report.velocity is None else report.velocity
    kinds = (
        ["unknown"] * len(report.objects) if report.object_kinds is None else report.object_kinds
    )
    return {
        "boxes": boxes,
        "ranges": np.hypot(*offsets.T),
        "scores": build_column(1, report.object_scores, method.p_occupied),
        "velocities": build_column(own_velocity, report.object_velocities, np.nan, 2),
        "covariances": covariances + jacobians @ report.covariance @ jacobians.swapaxes(1, 2),
        "kinds": np.array(["unknown"] * own_count + list(kinds), dtype=str),
        "elevations": build_column(np.nan, report.object_elevations, np.nan),
        "heights": build_column(np.nan, report.object_heights, np.nan),
    }


def rasterize_objects(
    grid: Grid, objects: ObjectList, reports: list[Report], obstacles: FloatArray, method: Method
) -> NDArray[np.float32]:
    """Return a grid with the score of each object in its box, and `p_free` in other observed cells.

    Where boxes overlap, those with a score above 0.5 take precedence.
    """
    votes = rasterize_reports(grid, reports, obstacles, method.model, FREE_VOTES)
    votes += rasterize_reports(grid, reports, obstacles, method.model, OCCUPIED_VOTES)
    probability = np.where(votes > 0, np.float32(method.p_free), np.float32(0.5))
    template = Report("object", 0.0, np.zeros(3))
    for mask in objects.scores <= 0.5, objects.scores > 0.5:
        if mask.any():
            layers = [template.replace_unchecked(objects=box[None]) for box in objects.boxes[mask]]
            arguments = grid, layers, obstacles, method.model, OCCUPIED_VOTES
            counts = rasterize_reports(*arguments)
            sums = rasterize_reports(*arguments, objects.scores[mask])
            np.divide(sums, counts, out=probability, where=counts > 0)
    return probability.clip(0, 1, out=probability)
