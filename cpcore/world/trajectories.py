"""A scene's rows per actor: validation, track segmentation and motion estimation."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.utils.angles import wrap_angle
from cpcore.utils.validation import FloatArray

SCENE_FORMAT = 1
COLUMNS = ("time", "actor", "kind", "x", "y", "yaw", "length", "width", "vx", "vy")
NUMERIC_COLUMNS = tuple(name for name in COLUMNS if name not in ("actor", "kind"))

MAX_DROPOUT = 0.5  # s; shorter gaps in an actor's rows are interpolated
MAX_RECORDING_PAUSE = 2.0  # s; the same limit for a gap in all actors' rows
MAX_GAP_STEPS = 2.5  # the same limit in multiples of the actor's sampling interval

JUMP_TOLERANCE = 5.0  # m; exceeds SUMO's instantaneous lane changes
MAX_ACCELERATION = 8.0  # m/s²
MAX_ROAD_SPEED = 100.0  # m/s
MAX_LENGTH_RATIO = 1.5  # between two measurements of one road user's length

MIN_HEADING_SPEED = 0.3  # m/s; below this the direction of travel is noise
MIN_COURSE_WINDOW = 0.45  # s; differentiation window for smooth positions
MAX_COURSE_WINDOW = 2.0  # s; differentiation window for the noisiest positions
JITTER_THRESHOLD = 0.1  # m/s of velocity noise above which the window is widened
BLOCK_SIZE = 1 << 14  # rows


class VelocityEstimate(NamedTuple):
    """Velocities (vx + i vy, m/s) derived from positions."""

    velocity: np.ndarray
    smoothed_velocity: np.ndarray
    is_moving: np.ndarray  # whether `smoothed_velocity` exceeds the noise


def check_scene(scene: xr.Dataset) -> None:
    """Raise a ValueError unless `scene` has the variables, units and row order of a scene."""
    if not isinstance(scene, xr.Dataset):
        raise ValueError(
            f"scene must be an xarray Dataset, got {type(scene).__name__}: "
            "use read_scene for a file and make_scene for a table"
        )
    version = scene.attrs.get("scene_format", SCENE_FORMAT)
    if not isinstance(version, int | np.integer) or version > SCENE_FORMAT:
        raise ValueError(
            f"scene has format {version}, but this cpcore reads up to format {SCENE_FORMAT}: "
            "upgrade cpcore"
        )
    columns = scene.variables
    names = get_column_names(scene)
    if missing := [n for n in names if n not in columns or columns[n].dims != ("state",)]:
        raise ValueError(f"scene lacks {', '.join(missing)} along the dimension 'state'")
    if not scene.sizes["state"]:
        raise ValueError("scene has no rows")
    for name in (name for name in names if name not in ("actor", "kind")):
        values = columns[name].values
        if values.dtype.kind not in "fiu":
            raise ValueError(f"scene's {name} must be numeric, got {values.dtype}")
        if (is_invalid := np.isinf(values) if name == "height" else ~np.isfinite(values)).any():
            raise ValueError(f"scene's {name} is NaN or infinite in row {is_invalid.argmax()}")
        if name in ("length", "width", "height") and (is_negative := values < 0).any():
            raise ValueError(f"scene's {name} is negative in row {is_negative.argmax()}")
    unit = str(columns["time"].attrs.get("units", "s"))
    if unit.partition(" ")[0] not in ("s", "sec", "second", "seconds"):
        raise ValueError(f"scene's time must be in seconds, got {unit!r}")
    time = columns["time"].values
    if (time[1:] < time[:-1]).any():
        raise ValueError("scene must be sorted by time: use scene.sortby('time')")


def get_column_names(scene: xr.Dataset) -> tuple[str, ...]:
    """Return the required columns, plus the optional `height` if `scene` has it."""
    return (*COLUMNS, "height") if "height" in scene.variables else COLUMNS


def encode_labels(labels: np.ndarray | pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return an index per label and the sorted distinct labels as strings ("" if missing)."""
    codes, distinct = pd.factorize(labels)
    texts = [_format_label(label) for label in distinct] + [""] * bool((codes < 0).any())
    names, ranks = np.unique(np.array(texts, dtype=object), return_inverse=True)
    return ranks[codes], names


def _format_label(label: object) -> str:
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return label.decode() if isinstance(label, bytes) else str(label).strip()


# In the functions below, rows are sorted by (actor, time) and a position is x + iy in metres.


def find_jumps(actor: np.ndarray, time: FloatArray, position: np.ndarray) -> np.ndarray:
    """Return a mask of the steps between consecutive rows that the actor cannot have travelled.

    A step is compared with the speed before and after it, and with the actor's position noise.
    """
    interval, distance = np.diff(time), np.abs(np.diff(position))
    is_step = (actor[1:] == actor[:-1]) & (interval > 0)
    if not (is_step & (distance > JUMP_TOLERANCE)).any():
        return np.zeros_like(is_step)
    steps = pd.Series(distance[is_step] / interval[is_step]).groupby(actor[1:][is_step])
    # Two steps on each side, so that both steps of a single outlying row are jumps.
    speed_before, speed_after = (np.fmin(steps.shift(n), steps.shift(2 * n)) for n in (1, -1))
    speed = np.fmax(speed_before, speed_after).to_numpy()
    interval, distance = interval[is_step], distance[is_step]
    max_distance = np.fmin(speed + MAX_ACCELERATION * interval, MAX_ROAD_SPEED) * interval
    excess = pd.Series(np.maximum(distance - max_distance, 0.0))
    by_actor = excess.groupby(actor[1:][is_step])
    noise = by_actor.transform("quantile", 0.95, interpolation="lower") * ~np.isnan(speed)
    is_step[is_step] = excess > JUMP_TOLERANCE + 2 * noise
    return is_step


def find_absences(actor: np.ndarray, time: FloatArray) -> np.ndarray:
    """Return a mask of the steps between consecutive rows that are too long to interpolate."""
    interval, is_step = np.diff(time), actor[1:] == actor[:-1]
    if (is_duplicate := is_step & (interval == 0)).any():
        raise ValueError(f"scene lists one actor twice at time {time[is_duplicate.argmax()]}")
    is_absence = is_step & (interval > MAX_DROPOUT + 1e-6)
    if len(gaps := np.flatnonzero(is_absence)):
        intervals = pd.Series(interval[is_step]).groupby(actor[1:][is_step])
        # A single step does not determine an actor's sampling interval, so use the scene's.
        typical = intervals.quantile(0.5, interpolation="lower").where(
            intervals.size() > 1, np.median(interval[is_step])
        )
        is_regular = interval[gaps] <= MAX_GAP_STEPS * typical.loc[actor[gaps]].to_numpy()
        timestamps = np.unique(time)
        is_pause = timestamps[timestamps.searchsorted(time[gaps]) + 1] == time[gaps + 1]
        is_absence[gaps] = ~(is_regular | (is_pause & (interval[gaps] <= MAX_RECORDING_PAUSE)))
    return is_absence


def find_segments(actor: np.ndarray, time: FloatArray, position: np.ndarray) -> np.ndarray:
    """Return the first row of each segment of continuous motion, then the row count."""
    is_boundary = find_absences(actor, time) | find_jumps(actor, time, position)
    return np.r_[0, np.flatnonzero(is_boundary | (actor[1:] != actor[:-1])) + 1, len(time)]


def index_tracks(
    actor: np.ndarray, time: FloatArray, position: np.ndarray, length: FloatArray, kind: FloatArray
) -> np.ndarray:
    """Return a track index per row. `length` and `kind` are NaN where unknown.

    An actor id starts a new track after a jump, and after an absence if its kind or length changes.
    """
    is_boundary = find_jumps(actor, time, position)
    gaps = np.flatnonzero(find_absences(actor, time))
    is_other_size = np.abs(np.log(length[gaps + 1] / length[gaps])) > np.log(MAX_LENGTH_RATIO)
    is_boundary[gaps] |= is_other_size | (np.abs(kind[gaps + 1] - kind[gaps]) > 0)
    return np.r_[0, np.cumsum(is_boundary | (actor[1:] != actor[:-1]))]


def name_tracks(track: np.ndarray, actor: np.ndarray, actor_names: np.ndarray) -> np.ndarray:
    """Return a unique name per track. An actor's longest track keeps the actor's name."""
    row_counts = np.bincount(track)
    original_names = actor_names[actor[np.cumsum(row_counts) - 1]]
    names, used_names, numbers = original_names.copy(), set(actor_names), {}
    for index in np.argsort(-row_counts, kind="stable"):
        name = original_names[index]
        if name not in numbers:
            numbers[name] = 1
            continue
        while names[index] in used_names:
            numbers[name] += 1
            names[index] = f"{name} ({numbers[name]})"
        used_names.add(names[index])
    return names


def differentiate_segments(
    values: np.ndarray, time: FloatArray, bounds: np.ndarray, window: float | FloatArray = 0.0
) -> np.ndarray:
    """Differentiate within each segment by central differences over about `window` seconds.

    `bounds` comes from `find_segments`. The derivative of a one-row segment is 0.
    """
    row, row_counts = np.arange(len(time)), np.diff(bounds)
    first, last = np.repeat(bounds[:-1], row_counts), np.repeat(bounds[1:] - 1, row_counts)
    duration = time[last] - time[first]
    radius = (window / 2 * (last - first) / np.where(duration > 0, duration, 1.0)).astype(int) + 1
    before, after = np.maximum(row - radius, first), np.minimum(row + radius, last)
    interval = time[after] - time[before]
    return (values[after] - values[before]) / np.where(interval > 0, interval, 1.0)


def estimate_velocities(
    actor: np.ndarray, time: FloatArray, position: np.ndarray
) -> Iterator[tuple[slice, VelocityEstimate]]:
    """Differentiate `position`. Position noise widens the window and the standstill threshold.

    Results come in blocks of whole actors, which keeps the temporary arrays in the CPU's cache.
    """
    all_bounds = find_segments(actor, time, position)
    for start, stop in pairwise([*np.unique(actor.searchsorted(actor[::BLOCK_SIZE])), len(actor)]):
        rows = slice(start, stop)
        bounds = all_bounds[slice(*all_bounds.searchsorted([start, stop + 1]))] - start
        differentiate = partial(differentiate_segments, position[rows], time[rows], bounds)
        velocity, smoothed = differentiate(), differentiate(MIN_COURSE_WINDOW)
        residuals = pd.Series(np.abs(velocity - smoothed))
        noise = residuals.groupby(actor[rows]).transform("median").to_numpy()
        if (is_noisy := noise > JITTER_THRESHOLD).any():
            window = MIN_COURSE_WINDOW * noise / JITTER_THRESHOLD
            smoothed = differentiate(np.clip(window, MIN_COURSE_WINDOW, MAX_COURSE_WINDOW))
            velocity[is_noisy] = smoothed[is_noisy]
        is_moving = np.abs(smoothed) > MIN_HEADING_SPEED + is_noisy * noise / 2
        yield rows, VelocityEstimate(velocity, smoothed, is_moving)


def fill_missing_values(values: FloatArray, group: np.ndarray) -> FloatArray:
    """Replace each NaN with the previous value of its group, or else the next one."""
    if not np.isnan(values).any() or np.isnan(values).all():
        return values
    return pd.Series(values).groupby(group).ffill().groupby(group).bfill().to_numpy()


def wrap_yaw(yaw: FloatArray) -> FloatArray:
    """Wrap angles to ±π. Values within that range are returned bit for bit."""
    is_in_range = np.abs(yaw) <= np.pi
    return yaw if is_in_range.all() else np.where(is_in_range, yaw, wrap_angle(yaw))
