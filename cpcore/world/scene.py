"""A scene: the true states of road users over time, and the static map, as an xarray Dataset."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from cpcore.datatypes.report import DEFAULT_SIZES, KINDS
from cpcore.utils import validation
from cpcore.utils.files import PathLike, write_atomically
from cpcore.utils.validation import FloatArray
from cpcore.world import trajectories
from cpcore.world.kinds import classify_label, classify_size, get_default_heights
from cpcore.world.timeline import Frame, Timeline
from cpcore.world.trajectories import COLUMNS, NUMERIC_COLUMNS, SCENE_FORMAT, check_scene

__all__ = [
    "Frame",
    "Timeline",
    "check_scene",
    "get_lane_centerlines",
    "load_scene",
    "make_scene",
    "obstacles_of",
    "roundabout",
    "scene_hash",
    "write_scene",
]

DEFAULT_SCENE = Path(__file__).parent / "data" / "roundabout.nc"
SIZE_COLUMNS = ("length", "width", "height")
UNITS = {"time": "s", "yaw": "rad", "vx": "m/s", "vy": "m/s"}
UNITS |= dict.fromkeys(("x", "y", *SIZE_COLUMNS), "m")
STATIC_DIMENSIONS = {
    "obstacles": ("obstacle", "box"),
    "obstacle_height": ("obstacle",),
    "lanes": ("lane_point", "xy"),
    "road_surface": ("road_point", "xy"),
}


def make_scene(
    table: pd.DataFrame | Mapping[str, Any],
    obstacles: ArrayLike = (),
    name: str = "scene",
    *,
    rename_tracks: bool = False,
) -> xr.Dataset:
    """Build a scene from columns in SI units, with one row per actor and time in any order.

    `time`, `actor`, `x` and `y` are required. Other columns, or single values, may be missing:
    `kind` follows from the size, `length`, `width` and `height` (also if 0) from the kind, and
    `vx`, `vy` and `yaw` from the positions. `obstacles` is (m, 5), or (m, 6) with heights.
    With `rename_tracks`, each track of a teleported or reused actor id gets a unique name.
    """
    obstacles = validation.check_obstacles("obstacles", obstacles)
    table = _convert_table(table)
    actor, names = trajectories.encode_labels(table["actor"])
    if names[0] == "":
        raise ValueError(f"actor is missing in row {actor.argmin()}")
    columns: dict[str, Any] = {key: _get_numeric_column(table, key) for key in UNITS}
    order = _sort_unique_rows(actor, names, columns)
    actor, kind = actor[order], _encode_kinds(table)[order]
    for key in columns:
        is_absent_size = key in SIZE_COLUMNS and key not in table
        columns[key] = columns[key][: len(order)] if is_absent_size else columns[key][order]
    position = columns["x"] + 1j * columns["y"]
    track = trajectories.index_tracks(actor, columns["time"], position, columns["length"], kind)
    _fill_motion(columns, track, position)
    _fill_kinds_and_sizes(columns, track, kind)
    del order, position, kind  # Lowers the peak memory.
    columns["actor"] = (
        trajectories.name_tracks(track, actor, names)[track] if rename_tracks else names[actor]
    )
    by_time = np.argsort(columns["time"], kind="stable")
    variables = {
        # With fastpath, xarray does not convert the strings through pandas.
        key: xr.Variable(
            "state",
            columns.pop(key)[by_time],
            {"units": UNITS[key]} if key in UNITS else {},
            fastpath=True,
        )
        for key in (*COLUMNS, "height")
        if key in columns
    }
    scene = xr.Dataset(variables, attrs={"name": str(name), "scene_format": SCENE_FORMAT})
    return replace_obstacles(scene, obstacles)


def _convert_table(table: pd.DataFrame | Mapping[str, Any]) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame | Mapping):
        raise ValueError(f"table must be a DataFrame or a dict of columns, got {type(table)}")
    if missing := [key for key in ("time", "actor", "x", "y") if key not in table]:
        raise ValueError(f"table lacks {', '.join(missing)}; it has {list(table)}")
    if not isinstance(table, pd.DataFrame):
        columns = {key: table[key] for key in (*COLUMNS, "height") if key in table}
        try:
            table = pd.DataFrame(columns, copy=False)
        except ValueError as error:
            raise ValueError(f"table must have columns of equal length: {error}") from error
    if table.empty:
        raise ValueError("table has no rows")
    return table


def _get_numeric_column(table: pd.DataFrame, key: str) -> FloatArray:
    """Return column `key` as floats, with NaN for missing values and for sizes of 0."""
    if key not in table:
        return np.broadcast_to(np.nan, len(table))
    column = table[key]
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz and "UTC")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(seconds=1)
    try:
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} must be numeric: {error}") from error
    is_invalid = ~np.isfinite(values) if key in ("time", "x", "y") else np.isinf(values)
    requirement = "be finite"
    if key in SIZE_COLUMNS and not is_invalid.any():
        is_invalid, requirement = values < 0, "not be negative"
    if is_invalid.any():
        row = is_invalid.argmax()
        raise ValueError(f"{key} must {requirement}, got {values[row]} in row {row}")
    return np.where(values > 0, values, np.nan) if key in SIZE_COLUMNS else values


def _sort_unique_rows(
    actor: np.ndarray, names: np.ndarray, columns: dict[str, FloatArray]
) -> np.ndarray:
    """Return the row indices sorted by (actor, time), without duplicate rows."""
    time, x, y = columns["time"], columns["x"], columns["y"]
    order = np.lexsort((time, actor))
    duplicates = np.flatnonzero((np.diff(actor[order]) == 0) & (np.diff(time[order]) == 0))
    first, second = order[duplicates], order[duplicates + 1]
    if (is_conflict := (x[first] != x[second]) | (y[first] != y[second])).any():
        row = first[is_conflict][0]
        raise ValueError(
            f"actor {names[actor[row]]!r} has two positions at time {time[row]}: either two road "
            "users share that id, or the time was rounded and needs more decimals"
        )
    return np.delete(order, duplicates + 1)


def _encode_kinds(table: pd.DataFrame) -> FloatArray:
    """Return each row's index in KINDS, or NaN if its kind is missing."""
    if "kind" not in table:
        return np.full(len(table), np.nan)
    codes, labels = trajectories.encode_labels(table["kind"])
    kinds = [KINDS.index(classify_label(label)) if label else np.nan for label in labels]
    return np.array(kinds, dtype=float)[codes]


def _fill_kinds_and_sizes(columns: dict[str, Any], track: np.ndarray, kind: FloatArray) -> None:
    sizes = {key: trajectories.fill_missing_values(columns.pop(key), track) for key in SIZE_COLUMNS}
    kind = trajectories.fill_missing_values(kind, track)
    if np.isnan(kind).any():
        first_row = np.searchsorted(track, track)
        inferred_kind = classify_size(sizes["length"], sizes["width"])[first_row]
        kind = np.where(np.isnan(kind), inferred_kind, kind)
    kind_index = kind.astype(int)
    columns["kind"] = np.array(KINDS, dtype=object)[kind_index]
    defaults = [*np.array(list(DEFAULT_SIZES.values())).T, get_default_heights(KINDS)]
    for (key, size), default in zip(sizes.items(), defaults, strict=True):
        if key != "height" or not np.isnan(size).all():
            columns[key] = np.where(np.isnan(size), default[kind_index], size)


def _fill_motion(columns: dict[str, FloatArray], track: np.ndarray, position: np.ndarray) -> None:
    yaw, vx, vy = columns["yaw"], columns["vx"], columns["vy"]
    lacks_yaw, lacks_velocity = np.isnan(yaw), np.isnan(vx) | np.isnan(vy)
    if lacks_yaw.any():
        is_moving = lacks_yaw & (np.hypot(vx, vy) > trajectories.MIN_HEADING_SPEED)
        np.arctan2(vy, vx, out=yaw, where=is_moving)
    if lacks_velocity.any():
        for rows, estimate in trajectories.estimate_velocities(track, columns["time"], position):
            np.copyto(vx[rows], estimate.velocity.real, where=lacks_velocity[rows])
            np.copyto(vy[rows], estimate.velocity.imag, where=lacks_velocity[rows])
            is_moving = lacks_yaw[rows] & lacks_velocity[rows] & estimate.is_moving
            yaw[rows][is_moving] = np.angle(estimate.smoothed_velocity[is_moving])
    if lacks_yaw.any():
        yaw = np.nan_to_num(trajectories.fill_missing_values(yaw, track))
    columns["yaw"] = trajectories.wrap_yaw(yaw)


def get_static_variable(scene: xr.Dataset, name: str, column_count: int = 2) -> FloatArray:
    """Return the map variable `name`, or an empty (0, `column_count`) array if it is absent."""
    if name not in scene.variables:
        return np.zeros((0, column_count))
    # `scene.where(..., drop=True)` broadcasts every variable along `state`.
    return scene.variables[name].isel(state=0, missing_dims="ignore").values


def replace_static_variables(scene: xr.Dataset, **values: FloatArray) -> xr.Dataset:
    """Return `scene` with the given variables of STATIC_DIMENSIONS replaced."""
    scene = scene.drop_dims({STATIC_DIMENSIONS[name][0] for name in values}, errors="ignore")
    return scene.assign({name: (STATIC_DIMENSIONS[name], values[name]) for name in values})


def replace_obstacles(scene: xr.Dataset, *obstacle_arrays: FloatArray) -> xr.Dataset:
    """Return `scene` with the concatenation of (m, 5) or (m, 6) arrays as its obstacles."""
    boxes = np.vstack([array[:, :5] for array in obstacle_arrays])
    heights = np.concatenate(
        [array[:, 5:].min(axis=1, initial=np.inf) for array in obstacle_arrays]
    )
    if np.isinf(heights).all():
        return replace_static_variables(scene, obstacles=boxes)
    return replace_static_variables(scene, obstacles=boxes, obstacle_height=heights)


def obstacles_of(scene: xr.Dataset) -> FloatArray:
    """Return the static occluders as (m, 5) boxes, or as (m, 6) if the scene has their heights."""
    obstacles = get_static_variable(scene, "obstacles", 5)
    if "obstacle_height" in scene.variables:
        obstacles = np.column_stack([obstacles, get_static_variable(scene, "obstacle_height")])
    return validation.check_obstacles("scene's obstacles", obstacles)


def get_lane_centerlines(scene: xr.Dataset) -> FloatArray:
    """Return the lanes' centre lines as (k, 2) points with a NaN row between lines. k may be 0."""
    return get_static_variable(scene, "lanes")


def scene_hash(scene: xr.Dataset) -> str:
    """Return 16 hex digits that identify the rows, obstacles and road surface, however stored."""
    check_scene(scene)
    digest = hashlib.sha256(obstacles_of(scene).astype("<f8").tobytes())
    for key in NUMERIC_COLUMNS:
        digest.update(scene.variables[key].values.astype("<f8") + 0.0)  # -0.0 becomes 0.0
    for key in ("actor", "kind"):
        codes, names = trajectories.encode_labels(scene.variables[key].values)
        digest.update(codes.astype("<i8").tobytes() + "\0".join(names).encode())
    if "height" in scene.variables:
        digest.update(np.nan_to_num(scene.variables["height"].values).astype("<f8").tobytes())
    digest.update(np.nan_to_num(get_static_variable(scene, "road_surface")).astype("<f8").tobytes())
    return digest.hexdigest()[:16]


def write_scene(scene: xr.Dataset, path: PathLike) -> None:
    """Store `scene` as compressed netCDF, atomically and without loss."""
    check_scene(scene)
    stored = scene.drop_encoding().assign_attrs(scene_format=SCENE_FORMAT)
    for name in STATIC_DIMENSIONS.keys() & stored.variables:
        stored[name] = STATIC_DIMENSIONS[name], get_static_variable(scene, name)
    for key in ("actor", "kind"):  # Fixed-width strings compress; variable-length ones do not.
        codes, names = trajectories.encode_labels(scene.variables[key].values)
        stored[key] = "state", np.array([name.encode() for name in names])[codes]
        stored[key].attrs["_Encoding"] = "utf-8"
    compression = {"zlib": True, "shuffle": True, "complevel": 4}
    encoding = {key: compression for key, values in stored.data_vars.items() if values.size > 1}
    with write_atomically(path) as temporary_path:
        stored.to_netcdf(temporary_path, engine="h5netcdf", encoding=encoding)


def load_netcdf(path: PathLike) -> xr.Dataset:
    """Load a netCDF file without decoding times. A damaged file raises a ValueError with `path`."""
    with Path(path).open("rb") as file:
        engine = "scipy" if file.read(3) == b"CDF" else "h5netcdf"
    try:
        return xr.load_dataset(path, engine=engine, decode_timedelta=False, decode_times=False)
    except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path}: the netCDF file ({Path(path).stat().st_size} bytes) is truncated or corrupt: "
            f"{error}"
        ) from None


def load_scene(path: PathLike) -> xr.Dataset:
    """Read a netCDF scene written by `write_scene` or `scene.to_netcdf`."""
    scene = load_netcdf(path).drop_encoding()
    try:
        check_scene(scene)
        obstacles_of(scene)
        for key in ("actor", "kind"):
            codes, names = trajectories.encode_labels(scene.variables[key].values)
            scene[key] = xr.Variable("state", names[codes], fastpath=True)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return scene


@cache
def _load_default_scene() -> xr.Dataset:
    return load_scene(DEFAULT_SCENE)


def roundabout() -> xr.Dataset:
    """Return the default scene: 300 s of SUMO traffic on a two-lane roundabout around (0, 0)."""
    scene = _load_default_scene()
    variables = {
        key: xr.Variable(variable.dims, variable.values.copy(), variable.attrs, fastpath=True)
        for key, variable in scene.variables.items()
    }
    return xr.Dataset(variables, attrs=scene.attrs)
