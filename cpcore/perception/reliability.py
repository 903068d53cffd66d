"""The paper's reliability indicators. None of them uses the ground truth."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpcore.datatypes.flag import Flag
from cpcore.datatypes.report import Report
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions
from cpcore.utils.validation import FloatArray

CHI2_95 = -2 * math.log(0.05)  # The 95% quantile of χ² with two degrees of freedom.
MAX_SEMI_MAJOR_AXIS = 2.0  # m; with a larger 95% ellipse, the agent may be in another lane
AGREEMENT_CLASSES = "no evidence", "one agent", "agents agree", "agents disagree"


def compute_error_ellipse(covariance: ArrayLike) -> tuple[float, float, float]:
    """Return a position's 95% ellipse: both semi-axes (m), major first, and the major's yaw."""
    (xx, xy), (_, yy) = np.asarray(covariance)[:2, :2].tolist()
    mean, half_range = (xx + yy) / 2, math.hypot((xx - yy) / 2, xy)
    semi_major_axis = math.sqrt(CHI2_95 * max(mean + half_range, 0.0))
    semi_minor_axis = math.sqrt(CHI2_95 * max(mean - half_range, 0.0))
    return semi_major_axis, semi_minor_axis, math.atan2(2 * xy, xx - yy) / 2


def classify_agreement(occupied_votes: Any, free_votes: Any) -> Any:
    """Return each cell's index into `AGREEMENT_CLASSES`."""
    is_conflict = (occupied_votes > 0) & (free_votes > 0)
    return np.maximum((occupied_votes + free_votes).clip(0, 2), 3 * is_conflict).astype(int)


def flag_pose_uncertainty(report: Report, limit: float = MAX_SEMI_MAJOR_AXIS) -> Iterator[Flag]:
    """Yield a flag if the 95% ellipse of `report.covariance` has a semi-axis above `limit` (m)."""
    semi_major_axis, _, _ = compute_error_ellipse(report.covariance)
    if semi_major_axis > limit:
        reason = f"its 95% error ellipse has a semi-major axis of {semi_major_axis:.1f} m"
        yield Flag(report.agent, "localization", reason)


def flag_objects_outside_fov(
    report: Report, obstacles: FloatArray, tolerance: float
) -> Iterator[Flag]:
    """Yield a flag for each object that is invisible even with `tolerance` (m) added to each side.

    The other objects shrink by `tolerance`, as a small error in a near box moves its shadow far.
    """
    if not report.sensors or not len(report.objects):
        return

    def find_invisible(boxes: FloatArray) -> np.ndarray:
        fractions = compute_visible_fractions(
            report.pose, report.sensors, boxes, obstacles, heights=report.object_heights
        )
        return fractions == 0

    is_invisible = find_invisible(report.objects)
    if report.object_ages is not None:
        is_invisible &= report.object_ages <= 0  # It may have been visible when it was measured.
    for row in is_invisible.nonzero()[0].tolist():
        boxes = report.objects.copy()
        boxes[:, 3:] = np.maximum(boxes[:, 3:] - 2 * tolerance, boxes[:, 3:] / 2)
        boxes[row, 3:] = report.objects[row, 3:] + 2 * tolerance
        if find_invisible(boxes)[row]:
            x, y = boxes[row, :2]
            reason = f"it reports an object at ({x:.1f}, {y:.1f}), outside its field of view"
            yield Flag(report.agent, "outside_fov", reason)
