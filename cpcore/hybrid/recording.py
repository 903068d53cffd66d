"""A run's files: their paths, saving, loading and replay."""

import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import chain, count, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.sensor import Sensor
from cpcore.hybrid.drive import INPUTS
from cpcore.hybrid.journal import read_journal
from cpcore.hybrid.results import FORMAT_VERSION, STATE_COLUMNS, Step, build_datasets, build_result
from cpcore.hybrid.step import HybridStepper, Setup, WatchCallback
from cpcore.hybrid.vehicle import Vehicle
from cpcore.study.arguments import FusionSpec
from cpcore.study.settings import Settings
from cpcore.utils.files import PathLike, write_atomically
from cpcore.world.readers.source import attribute_errors
from cpcore.world.scene import load_netcdf, load_scene, obstacles_of, scene_hash, write_scene
from cpcore.world.timeline import Frame

# Variables that describe the drive itself, and that a replay therefore copies.
DRIVE_VARIABLES = ("latency", "paced", "missed", "fix_age", "stalled", "faults")


class RecordingPaths(NamedTuple):
    scene: Path
    result: Path
    journal: Path  # Exists until the two files above are complete.
    stream: Path  # The same: a copy of the vehicle's stream.


def get_paths(out: Path) -> RecordingPaths:
    """Return the files of the recording `out`, which is a directory or a .nc file."""
    names = "scene.nc", "result.nc", "journal.jsonl", "stream.nmea"
    if out.suffix != ".nc" or out.name == "result.nc":
        directory = out.parent if out.suffix == ".nc" else out
        return RecordingPaths._make(directory / name for name in names)
    return RecordingPaths._make(out.with_suffix(f".{name}") for name in names)._replace(result=out)


def _has_datasets(out: Path) -> bool:
    return any(path.exists() for path in get_paths(out)[:2])


def _find_unused_path(out: Path) -> Path:
    candidates = chain([out], (out.with_stem(f"{out.stem}-{number}") for number in count(2)))
    return next(
        path for path in candidates if not any(each.exists() for each in (path, *get_paths(path)))
    )


def check_output_path(out: PathLike | None, overwrite: bool) -> Path:
    """Return the recording's absolute path. Raise before the drive if it cannot be written."""
    if out is None:
        out = _find_unused_path(Path(time.strftime("runs/hybrid-%Y%m%d-%H%M%S")))
    if not isinstance(out, str | os.PathLike):
        raise ValueError(f"out must be the path of a directory or of a .nc file, got {out!r}")
    path = Path(out).expanduser().absolute()
    if (_has_datasets(path) or get_paths(path).journal.exists()) and not overwrite:
        raise FileExistsError(
            f"{out} holds a recording: choose another out, or pass overwrite=True"
        )
    directory = next(each for each in get_paths(path).result.parents if each.exists())
    TemporaryFile(dir=directory).close()
    return path


def save_recording(out: Path, scene: xr.Dataset, result: xr.Dataset, overwrite: bool) -> None:
    """Write both files, replacing neither until both are complete."""
    if not overwrite and _has_datasets(out):
        out = _find_unused_path(out)
        warnings.warn(f"out was written to during the run, so the recording is {out}", stacklevel=4)
    encoding = {name: {"zlib": True} for name, values in result.items() if values.size > 1000}
    paths = get_paths(out)
    with write_atomically(paths.result) as temporary_path:
        result.to_netcdf(temporary_path, engine="h5netcdf", encoding=encoding)
        write_scene(scene, paths.scene)
    result.encoding["source"] = str(paths.result)


def load(out: PathLike) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the scene and the result of a run, including one that was killed or is in progress."""
    paths = get_paths(Path(out).expanduser())
    if paths.journal.is_file() and (
        not paths.result.is_file() or paths.result.stat().st_mtime < paths.journal.stat().st_mtime
    ):
        with attribute_errors(paths.journal), paths.journal.open("rb") as file:
            return build_datasets(*read_journal(file), ended="killed")
    if missing := [path for path in (paths.result, paths.scene) if not path.is_file()]:
        raise FileNotFoundError(f"{out} holds no recording: {missing[0]} is missing")
    result = load_netcdf(paths.result)
    if result.attrs.get("hybrid_format") != FORMAT_VERSION:
        raise ValueError(f"{paths.result} is not a hybrid result of format {FORMAT_VERSION}")
    if scene_hash(scene := load_scene(paths.scene)) != result.attrs["scene_hash"]:
        raise ValueError(f"{paths.scene} is not the scene that {paths.result} was recorded in")
    return scene, result


def replay(
    out: PathLike,
    *,
    fusion: FusionSpec | None = None,
    agents: int | Iterable[int] | None = None,
    noise: float | None = None,
    seed: int | None = None,
    settings: Settings | None = None,
    metrics: str | Iterable[str] | None = None,
    watch: WatchCallback | None = None,
) -> xr.Dataset:
    """Filter, sense, fuse and score a recording again, without the vehicle or the simulator.

    An argument that is None keeps its recorded value. Timings and faults stay those of the drive.
    """
    scene, recorded = load(out)
    attributes, stored = recorded.attrs, json.loads(recorded.attrs["settings"])
    setup = Setup(
        Vehicle(attributes["vehicle"], **stored["vehicle"]),
        _restore_methods(stored["fusion"]) if fusion is None else fusion,
        recorded.agents.values.tolist() if agents is None else agents,
        attributes["noise"] if noise is None else noise,
        attributes["seed"] if seed is None else seed,
        _restore_settings(stored) if settings is None else settings,
        stored.get("metrics", ()) if metrics is None else metrics,
    )
    grid, anchor = setup.create_grid(Grid(**stored["grid"]).center), attributes["anchor"]
    stepper = HybridStepper(setup, grid, obstacles_of(scene), json.loads(anchor)["scale"])
    sigmas = recorded.get("input_sigma", np.full(recorded.sizes["measurement"], np.nan))
    rows = np.column_stack([recorded.inputs.sel(input=list(INPUTS)), sigmas])
    step_inputs = np.split(rows, recorded.input_rows.values.cumsum()[:-1])
    steps = [
        Step(frame, inputs, stepper.step(frame, inputs, watch) | {"guessed": is_in_gap})
        for frame, inputs, is_in_gap in zip(
            _iterate_frames(scene), step_inputs, recorded.guessed.values, strict=True
        )
    ]
    result = build_result(stepper.describe(), steps)
    result = result.assign({name: recorded[name] for name in DRIVE_VARIABLES})
    result = result.assign(stepper.score_objects(result.scored.values))
    return result.assign_attrs(attributes | result.attrs)


def _iterate_frames(scene: xr.Dataset) -> Iterator[Frame]:
    """Yield the frames as recorded. A `Timeline` would interpolate over an actor's absence."""
    times, actors, kinds = (scene[key].values for key in ("time", "actor", "kind"))
    states = np.column_stack([scene[key] for key in STATE_COLUMNS if key in scene])
    for start, stop in pairwise([*np.unique(times, return_index=True)[1], len(times)]):
        boxes, velocities, heights = (part.copy() for part in np.hsplit(states[start:stop], [5, 7]))
        names = tuple(actors[start:stop]), kinds[start:stop].astype(str)
        yield Frame(float(times[start]), *names, boxes, velocities, heights.ravel())


def _restore_methods(stored: dict[str, Any]) -> dict[str, Method]:
    if custom := [name for name, method in stored.items() if not isinstance(method, dict)]:
        raise ValueError(f"fusion must be given again: {custom[0]!r} is a custom method")
    return {name: Method(**method) for name, method in stored.items()}


def _restore_settings(stored: dict[str, Any]) -> Settings:
    """Return the recorded settings. Those that a recording predates take their defaults."""
    values = {k: v for k, v in stored.items() if k not in ("fusion", "grid", "vehicle", "metrics")}
    if unknown := sorted(values.keys() - {field.name for field in fields(Settings)}):
        raise ValueError(f"settings must be given again: this version has no {unknown[0]!r}")
    has_custom_detector = values.get("detector", "paper") not in ("paper", "realistic")
    if values["faults"] or values.get("gnss_model") or has_custom_detector:
        raise ValueError("settings must be given again: they have faults or a custom model")
    values["sensors"] = [[Sensor(**sensor) for sensor in slot] for slot in values["sensors"]]
    values["roadside_sensors"] = [Sensor(**sensor) for sensor in values["roadside_sensors"]]
    return Settings(**values)
