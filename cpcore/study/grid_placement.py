"""Centre a study's grid on the traffic."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.study.settings import Settings, resolve_settings
from cpcore.utils import validation
from cpcore.world.trajectories import check_scene

MAX_SAMPLE_COUNT = 5_000  # rows of the scene
MEAN_SHIFT_ITERATIONS = 10
# An actor is parked in a square in which it spends this much time and this fraction of its rows.
PARKING_SQUARE_SIZE = 4.0  # m
MIN_PARKING_DURATION = 90.0  # s, or half of the recorded time if that is less
MIN_PARKING_FRACTION = 0.2


def grid_for(scene: xr.Dataset, settings: Settings | None = None, near: Iterable[str] = ()) -> Grid:
    """Return a grid centred on the densest moving traffic, or on that around the actors `near`."""
    settings = resolve_settings(settings)
    size, center = settings.grid_size, settings.grid_center
    if center is None:
        check_scene(scene)
        actors, times = scene.variables["actor"].values, scene.variables["time"].values
        points = scene.variables["x"].values + 1j * scene.variables["y"].values
        sample = slice(None, None, 1 + len(points) // MAX_SAMPLE_COUNT)
        is_parked = _find_parked_rows(actors[sample], times[sample], points[sample])
        traffic = points[sample] if is_parked.all() else points[sample][~is_parked]
        names = list(map(str, validation.to_tuple(near)))
        named = points[pd.Series(actors).isin(names).to_numpy()] if names else points[:0]
        starts = named if len(named) else traffic
        center = _find_density_mode(traffic, starts, size)
        if not (abs(starts - complex(*center)) < size / 2).any():
            center = _find_density_mode(starts, starts, size)
    return Grid(size, max(round(size / settings.cell_size), 1), center)


def _find_parked_rows(actors: np.ndarray, times: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of parked actors. Unlike a speed, it is insensitive to jitter."""
    squares, actor_indices = np.round(points / PARKING_SQUARE_SIZE), pd.factorize(actors)[0]
    visits = pd.factorize(pd.factorize(squares)[0] * len(actors) + actor_indices)[0]
    first_times, last_times = np.full(len(visits), np.inf), np.full(len(visits), -np.inf)
    np.minimum.at(first_times, visits, times)
    np.maximum.at(last_times, visits, times)
    durations = last_times[visits] - first_times[visits]
    fractions = np.bincount(visits)[visits] / np.bincount(actor_indices)[actor_indices]
    min_duration = min(MIN_PARKING_DURATION, len(np.unique(times.round())) / 2)
    return (durations > min_duration) & (fractions > MIN_PARKING_FRACTION)


def _find_density_mode(points: np.ndarray, starts: np.ndarray, size: float) -> tuple[float, float]:
    """Run Gaussian mean shift on complex `points` from the densest square of `starts`; round."""
    squares, counts = np.unique(np.round(starts / (size / 2)), return_counts=True)
    center = squares[counts.argmax()] * size / 2
    for _ in range(MEAN_SHIFT_ITERATIONS):
        exponents = (abs(points - center) / (size / 2)) ** 2 / 2
        center = np.average(points, weights=np.exp(exponents.min() - exponents))
    return round(center.real) + 0.0, round(center.imag) + 0.0
