"""Changes to a report that keep its per-object fields consistent."""

import math
from collections.abc import Mapping

import numpy as np

from cpcore.datatypes.report import PER_OBJECT_FIELDS, Report
from cpcore.utils.angles import wrap_angle
from cpcore.utils.validation import FloatArray


def move_report(report: Report, pose: FloatArray) -> Report:
    """Return `report` at `pose`, with its objects unchanged in the agent's frame."""
    angle = pose[2] - report.pose[2]
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = np.array([[cos, -sin], [sin, cos]])
    objects = report.objects.copy()
    objects[:, :2] = (objects[:, :2] - report.pose[:2]) @ rotation.T + pose[:2]
    objects[:, 2] = wrap_angle(objects[:, 2] + angle)
    changes = {"pose": pose, "objects": objects}
    if report.object_velocities is not None:
        changes["object_velocities"] = report.object_velocities @ rotation.T
    if report.object_covariances is not None:
        changes["object_covariances"] = rotation @ report.object_covariances @ rotation.T
    return report.replace_unchecked(**changes)


def append_objects(report: Report, columns: Mapping[str, np.ndarray]) -> Report:
    """Extend each per-object field that `report` has by the rows of `columns[field]`."""
    changes = {
        name: np.concatenate((existing, columns[name]))
        for name in PER_OBJECT_FIELDS
        if (existing := getattr(report, name)) is not None
    }
    return report.replace_unchecked(**changes)
