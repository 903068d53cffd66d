"""Format detection for recordings of road users, and their conversion to scenes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from cpcore.utils import validation
from cpcore.utils.files import PathLike
from cpcore.world.readers import carla, drone, plain, sumo
from cpcore.world.readers.formats import reject_unsupported_format
from cpcore.world.readers.header import Header
from cpcore.world.readers.kitti import is_kitti_file
from cpcore.world.readers.kitti_labels import read_kitti_labels
from cpcore.world.readers.lanelet import add_lanelet_map
from cpcore.world.readers.source import attribute_errors, check_input_path, get_stem, open_bytes
from cpcore.world.readers.units import normalize_name
from cpcore.world.scene import load_scene, obstacles_of, replace_obstacles

FORMATS = (
    "a netCDF scene, a CARLA recording, SUMO FCD, levelX, INTERACTION, KITTI or a CSV of tracks"
)
SIGNATURE_SIZE = 4096  # bytes
LEVELX_TITLES = "trackid frame xcenter, trackid numframes, recordingid framerate"
UNSUPPORTED_TABLES = {  # characteristic column titles: description and advice
    "frame precedingid, id drivingdirection, id framerate upperlanemarkings": (
        "highD, which is not supported: convert it to a CSV of tracks with time = frame / "
        "frameRate, the box centre as x and -y, width as length and height as width"
    ),
    "vehicleid localx localy globaltime": (
        "NGSIM, which is not supported: convert it to a CSV of tracks with time_ms, and the box "
        "centre (not the front bumper) as x_ft and y_ft"
    ),
}
HEADER_COLUMNS = plain.COLUMNS | {
    f"other {name}": ("text", name)
    for name in (
        *("frame", "framerate", "recordingid", "localx", "localy"),
        *("timesteptime", "vehiclex", "personx"),
    )
}


def read_scene(
    path: PathLike,
    *,
    obstacles: ArrayLike = (),
    vtypes: PathLike | Sequence[PathLike] | None = None,
    lanelet_map: PathLike | None = None,
    axes: str | None = None,
    frame_rate: float | None = None,
) -> xr.Dataset:
    """Read a recording as a scene. The format is detected from the content.

    Supported are netCDF scenes, CARLA recorder files, SUMO FCD (XML or CSV), levelX rounD and inD,
    INTERACTION, KITTI tracking labels, and plain CSV tracks. `obstacles` adds (m, 5) static boxes,
    or (m, 6) with heights. `vtypes` names the files that define the vehicle types of FCD.
    `lanelet_map` names a Lanelet2 map, which gives the scene its lanes and road surface. `axes`
    and `frame_rate` (Hz) apply to KITTI labels, with the defaults of `read_reports`.
    """
    path = check_input_path("path", path)
    obstacles = validation.check_obstacles("obstacles", obstacles)
    map_path = None if lanelet_map is None else check_input_path("lanelet_map", lanelet_map)
    vtypes = [vtypes] if isinstance(vtypes, str | os.PathLike) else vtypes
    vtype_paths = None if vtypes is None else [check_input_path("vtypes", file) for file in vtypes]
    with attribute_errors(path), open_bytes(path) as file:
        head = file.read(SIGNATURE_SIZE)
    kitti_options: dict[str, Any] = {"axes": axes, "frame_rate": frame_rate}
    kitti_options = {name: value for name, value in kitti_options.items() if value is not None}
    if is_kitti_file(head):
        with attribute_errors(path):
            _reject_vtypes(vtype_paths)
            scene = read_kitti_labels(path, **kitti_options).assign_attrs(name=get_stem(path))
    elif kitti_options:
        name = next(iter(kitti_options))
        raise ValueError(f"{name} applies only to KITTI labels, and {path} has another format")
    elif head.startswith((b"\x89HDF", b"CDF\x01", b"CDF\x02")):
        _reject_vtypes(vtype_paths)
        scene = load_scene(path)
    else:
        with attribute_errors(path):
            scene = _read_recording(path, head, vtype_paths).assign_attrs(name=get_stem(path))
    if map_path:
        with attribute_errors(map_path):
            scene = add_lanelet_map(scene, map_path)
    return replace_obstacles(scene, obstacles_of(scene), obstacles)


def _read_recording(path: Path, head: bytes, vtypes: list[Path] | None) -> xr.Dataset:
    if head[2:].startswith(carla.MAGIC):
        _reject_vtypes(vtypes)
        return carla.read_carla(path)
    reject_unsupported_format(head)
    if not (text := head.removeprefix(b"\xef\xbb\xbf").lstrip()):
        raise ValueError("the file is empty")
    if b"\0" in head.partition(b"\n")[0] or head.startswith(b"\x89"):
        raise ValueError(f"the file begins with {head[:16]!r}, but must be {FORMATS}")
    return sumo.read_fcd_xml(path, vtypes) if text.startswith(b"<") else _read_table(path, vtypes)


def _read_table(path: Path, vtypes: list[Path] | None) -> xr.Dataset:
    header = Header(path, HEADER_COLUMNS)
    titles = set(map(normalize_name, header.titles))

    def match_titles(alternatives: str) -> bool:
        return any(set(required.split()) <= titles for required in alternatives.split(","))

    if sumo.is_fcd_csv(path, header, vtypes):
        return sumo.read_fcd_csv(path, vtypes)
    _reject_vtypes(vtypes)
    if "time" not in header.index:
        if match_titles(LEVELX_TITLES):
            return drone.read_levelx(path)
        for alternatives, description in UNSUPPORTED_TABLES.items():
            if match_titles(alternatives):
                raise ValueError(f"this is {description}")
    if match_titles("trackid timestampms x y"):
        return drone.read_interaction(path)
    if len(header.index) < 2:
        raise ValueError(
            f"line {header.row + 1} is {header.separator.join(header.titles)[:80]!r}, but a CSV "
            f"of tracks needs a header with time, id, x and y. The file must be {FORMATS}"
        )
    return plain.read_plain(path)


def _reject_vtypes(vtypes: list[Path] | None) -> None:
    if vtypes:
        raise ValueError("vtypes applies only to SUMO FCD, and this file has another format")
