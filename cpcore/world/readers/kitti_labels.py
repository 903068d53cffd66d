"""KITTI tracking labels as a scene, the ground truth for `evaluate_reports`."""

from pathlib import Path

import xarray as xr

from cpcore.datatypes.objects import NO_ID
from cpcore.utils import validation
from cpcore.world.readers.kitti import read_kitti_table
from cpcore.world.scene import make_scene


def read_kitti_labels(path: Path, axes: str | None = None, frame_rate: float = 10.0) -> xr.Dataset:
    """Read a label or result file with the clock and coordinates that `read_reports` gives it."""
    frame_rate = validation.check_number("frame_rate", frame_rate, 0, strict=True)
    table = read_kitti_table(path, axes)
    if table.empty:
        raise ValueError("the file has only DontCare rows")
    if (has_no_id := table.id == NO_ID).any():
        raise ValueError(
            f"line {has_no_id.idxmax()} has no track id: read KITTI detections with read_reports"
        )
    return make_scene(table.assign(time=table.frame / frame_rate, actor=table.id))
