"""Drone recordings: INTERACTION, and levelX's rounD and inD."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.world.readers import plain
from cpcore.world.readers.source import attribute_errors, find_sibling_file, get_stem
from cpcore.world.readers.table import Table
from cpcore.world.scene import make_scene

TRACKS = {
    "actor": ("text", "trackid"),
    "frame": ("number", "frame"),
    "x": ("length", "xcenter"),
    "y": ("length", "ycenter"),
    "heading": ("number", "heading"),
    "length": ("length", "length"),
    "width": ("length", "width"),
    "vx": ("speed", "xvelocity"),
    "vy": ("speed", "yvelocity"),
}
TRACKS_META = {
    "actor": ("text", "trackid"),
    "kind": ("text", "class"),
}
RECORDING_META = {
    "rate": ("number", "framerate"),
    "origin_easting": ("length", "xutmorigin"),
    "origin_northing": ("length", "yutmorigin"),
}


def read_interaction(path: Path) -> xr.Dataset:
    """Read `vehicle_tracks_NNN.csv` and `pedestrian_tracks_NNN.csv`, or the one that exists."""
    name = f"{get_stem(path).lower()}.csv"
    pedestrian_path = None
    if "vehicle_tracks" in name:
        pedestrian_path = find_sibling_file(
            path, name.replace("vehicle_tracks", "pedestrian_tracks")
        )
    elif "pedestrian_tracks" in name and (
        vehicles := find_sibling_file(path, name.replace("pedestrian_tracks", "vehicle_tracks"))
    ):
        path, pedestrian_path = vehicles, path
    required = ("time", "actor", "x", "y")
    with attribute_errors(path):
        columns, _ = plain.read_columns(Table(path, plain.COLUMNS, required))
    if pedestrian_path and len(table := Table(pedestrian_path, plain.COLUMNS, required)):
        with attribute_errors(pedestrian_path):
            pedestrians, _ = plain.read_columns(table)
        if set(pedestrians.actor.unique()) & set(columns.actor.unique()):
            pedestrians["actor"] = pedestrians.actor.cat.rename_categories("P{}".format)
        columns = pd.concat([columns, pedestrians], ignore_index=True)
    return make_scene(columns, rename_tracks=True)


def read_levelx(path: Path) -> xr.Dataset:
    """Read `NN_tracks.csv` and its two metadata files. `path` may be any of the three."""
    name = re.fullmatch(r"(?i)(.*?)(tracksMeta|recordingMeta|tracks)?", get_stem(path))
    assert name
    files = {}
    for part in ("tracks", "tracksMeta", "recordingMeta"):
        is_named_file = part.lower() == (name[2] or "tracks").lower()
        if not (
            part_path := path if is_named_file else find_sibling_file(path, f"{name[1]}{part}.csv")
        ):
            raise ValueError(
                f"a levelX recording is three files, and {name[1]}{part}.csv is missing"
            )
        files[part] = part_path
    tracks = Table(files["tracks"], TRACKS, required=("actor", "frame", "x", "y"))
    meta = Table(files["tracksMeta"], TRACKS_META, required=("actor", "kind"))
    recording = Table(files["recordingMeta"], RECORDING_META, required=("rate",))
    if not len(tracks):
        raise ValueError(f"{tracks.path.name} has no rows below the header")
    rate = recording.read_numbers("rate", required=True)
    if len(rate) != 1 or rate[0] <= 0:
        raise ValueError(f"{recording.path.name} must hold one positive frameRate, got {rate[:3]}")
    actor, meta_actor = tracks.read_ids("actor"), meta.read_ids("actor")
    if (is_duplicate := pd.Index(meta_actor).duplicated()).any():
        meta.reject_cell("actor", is_duplicate, "which is a duplicate")
    row = pd.Index(meta_actor.tolist()).get_indexer(actor.categories)[actor.codes]
    if (row < 0).any():
        tracks.reject_cell("actor", row < 0, f"which {meta.path.name} does not list")
    columns = {key: tracks.read_numbers(key) for key in ("length", "width", "vx", "vy")}
    columns |= {key: tracks.read_numbers(key, required=True) for key in ("x", "y")}
    columns["time"] = tracks.read_numbers("frame", required=True) / rate[0]
    columns["yaw"] = np.radians(tracks.read_numbers("heading"))
    origin = {
        key: float(recording.read_numbers(key)[0])
        for key in ("origin_easting", "origin_northing")
        if key in recording
    }
    columns |= {"actor": actor, "kind": plain.read_kinds(meta)[row]}
    return make_scene(columns, rename_tracks=True).assign_attrs(origin)
