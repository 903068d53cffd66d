"""KITTI tracking files, and AB3DMOT's detection files, which hold the same boxes.

A box is height, width, length, three coordinates and a rotation, on one of two sets of `axes`:

- "camera", KITTI's own: right, down and forward to the bottom face, and clockwise from the right.
- "lidar", as in V2V4Real: forward, up and left to the centre, and anticlockwise from forward.

Both become x forward, y left and z up to the centre, with yaw anticlockwise from x.
"""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from cpcore.datatypes.objects import NO_ID, ObjectList
from cpcore.utils import validation
from cpcore.utils.files import PathLike, write_atomically
from cpcore.world.kinds import classify_label, get_default_heights
from cpcore.world.readers.source import attribute_errors, open_bytes, warn_about_file

AXES = "camera", "lidar"
IMAGE_BOX = ["left", "top", "right", "bottom"]
BOX = ["height", "width", "length", "location_x", "location_y", "location_z", "rotation"]
LABEL_FIELDS = ["frame", "id", "type", "truncated", "occluded", "alpha", *IMAGE_BOX, *BOX]
FIELDS_BY_COUNT = {
    15: ["frame", "type", *IMAGE_BOX, "score", *BOX, "alpha"],  # AB3DMOT's detections
    17: LABEL_FIELDS,
    18: [*LABEL_FIELDS, "score"],
}
AB3DMOT_TYPES = {"1": "Pedestrian", "2": "Car", "3": "Cyclist"}
KITTI_TYPES = {
    "car": "Car",
    "truck": "Truck",
    "bus": "Truck",
    "motorcycle": "Cyclist",
    "bicycle": "Cyclist",
    "pedestrian": "Pedestrian",
}
SEPARATORS = str.maketrans(",;", "  ")


def is_kitti_file(head: bytes) -> bool:
    """Return whether the first data line has two leading numbers and a KITTI field count."""
    lines = head.decode("utf-8-sig", "replace").splitlines()
    fields = next(filter(None, map(_split_fields, lines)), [])
    return len(fields) in FIELDS_BY_COUNT and all(re.fullmatch(r"[-\d.e+]+", f) for f in fields[:2])


def _split_fields(line: str) -> list[str]:
    """Return the fields of `line`, or none for a comment, such as numpy.savetxt's header."""
    return line.partition("#")[0].translate(SEPARATORS).split()


def read_kitti_table(path: PathLike, axes: str | None = None) -> pd.DataFrame:
    """Return the columns frame, id, kind, score, x, y, yaw, length, width, z and height.

    The index is the line number. Without ids they are `NO_ID`, and without scores NaN. `DontCare`
    rows are omitted. `axes` defaults to "camera", unless the boxes cannot be in a camera's view.
    """
    path = Path(path).expanduser()
    if axes is not None:
        validation.check_choice("axes", axes, AXES)
    with attribute_errors(path):
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as text:
            fields = _parse_lines(text)
        fields = fields[fields["type"].str.lower() != "dontcare"]
        _validate_fields(fields)
    first, vertical, third, rotation = (fields[name] for name in BOX[3:])
    if (axes or _infer_axes(path, fields)) == "camera":
        yaw = (np.pi / 2 - rotation) % (2 * np.pi) - np.pi
        pose = {"x": third, "y": -first, "yaw": yaw, "z": fields["height"] / 2 - vertical}
    else:
        pose = {"x": first, "y": third, "yaw": rotation, "z": vertical}
    kinds = {each: classify_label(AB3DMOT_TYPES.get(each, each)) for each in set(fields["type"])}
    table = fields.assign(
        id=fields.get("id", NO_ID),
        kind=fields["type"].map(kinds),
        score=fields.get("score", np.nan),
        **pose,
    ).astype({"frame": np.int64, "id": np.int64})
    return table[
        ["frame", "id", "kind", "score", "x", "y", "yaw", "length", "width", "z", "height"]
    ]


def _parse_lines(lines: Iterable[str]) -> pd.DataFrame:
    """Return the fields of the data lines, indexed by line number."""
    numbers: list[int] = []
    names, types, rows = LABEL_FIELDS, [], []
    for number, line in enumerate(lines, 1):
        if not (fields := _split_fields(line)):
            continue
        if not numbers:
            names = FIELDS_BY_COUNT.get(len(fields), [])
        if len(fields) != len(names):
            expected = len(names) or "15, 17 or 18"
            raise ValueError(f"line {number} has {len(fields)} fields, expected {expected}")
        types.append(fields.pop(names.index("type")))
        try:
            rows.append(np.array(fields, float))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        numbers.append(number)
    columns = [name for name in names if name != "type"]
    table = pd.DataFrame(np.reshape(rows, (-1, len(columns))), numbers, columns)
    return table.assign(type=pd.array(types, dtype="string"))


def _validate_fields(fields: pd.DataFrame) -> None:
    for name in fields.columns.intersection(["frame", "id", "score", *BOX]):
        values = fields[name]
        checks = {"finite": np.isfinite(values)}
        if name in ("frame", "id"):
            checks["an integer below 2**53"] = (values % 1 == 0) & (values.abs() < 2**53)
        if name in ("frame", "height", "width", "length"):
            checks["at least 0"] = values >= 0
        for requirement, is_valid in checks.items():
            if not is_valid.all():
                line = is_valid.idxmin()
                raise ValueError(f"line {line}: {name} must be {requirement}, got {values[line]:g}")


def _infer_axes(path: Path, fields: pd.DataFrame) -> str:
    """Return "lidar" for a file without image boxes in which most boxes are not below and ahead."""
    if fields.empty or fields[IMAGE_BOX].to_numpy().any():
        return "camera"
    is_in_view = (fields["location_y"] >= 0) & (fields["location_z"] >= 0)
    axes = "camera" if is_in_view.mean() > 0.9 else "lidar"
    warn_about_file(
        path,
        f"all image boxes are 0, so axes={axes!r} is inferred from the positions; "
        "pass axes='camera' (KITTI) or axes='lidar' (V2V4Real) to state it",
    )
    return axes


def write_kitti(path: PathLike, frames: Iterable[ObjectList], axes: str = "camera") -> None:
    """Write one `ObjectList` per frame as a KITTI tracking file with scores.

    An unknown kind is written as "Car", an unknown height as the kind's default, and a box with an
    unknown elevation stands on z = 0. There are no image boxes: -1 on camera axes, else 0.
    """
    validation.check_choice("axes", axes, AXES)
    if not isinstance(frames, Iterable):
        raise ValueError(f"frames must be a list of ObjectList, got {type(frames).__name__}")
    image_fields = "0 0 -10 -1 -1 -1 -1" if axes == "camera" else "0 0 0 0 0 0 0"
    with write_atomically(path) as temporary, temporary.open("w", encoding="ascii") as file:
        for frame, objects in enumerate(frames):
            validation.check_instance(f"frames[{frame}]", objects, ObjectList)
            x, y, yaw, length, width = objects.boxes.T
            defaults = get_default_heights(objects.kinds)
            height = np.where(np.isnan(objects.heights), defaults, objects.heights)
            z = np.where(np.isnan(objects.elevations), height / 2, objects.elevations)
            pose = x, z, y, yaw
            if axes == "camera":
                pose = -y, height / 2 - z, x, (np.pi / 2 - yaw) % (2 * np.pi) - np.pi
            boxes = np.column_stack((height, width, length, *pose)).tolist()
            rows = objects.ids.tolist(), objects.kinds.tolist(), boxes, objects.scores.tolist()
            for id_, kind, box, score in zip(*rows, strict=True):
                kitti_type, values = KITTI_TYPES.get(kind, "Car"), [f"{v:.6f}" for v in box]
                print(frame, id_, kitti_type, image_fields, *values, repr(score), file=file)
