"""The road surface of a scene, from its Lanelet2 map or its lane centre lines."""

from collections.abc import Iterable

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from cpcore.utils.validation import FloatArray
from cpcore.world.scene import get_lane_centerlines, get_static_variable

DEFAULT_LANE_WIDTH = 3.6  # m; above the usual 3.5 m, so that adjacent lanes leave no gap


def join_polylines(polylines: Iterable[ArrayLike]) -> FloatArray:
    """Concatenate (k, 2) polylines with a NaN row after each."""
    parts = [part for polyline in polylines for part in (polyline, [np.nan, np.nan])]
    return np.vstack([np.zeros((0, 2)), *parts])


def split_polylines(points: FloatArray) -> list[FloatArray]:
    """Invert `join_polylines`."""
    parts = np.split(points, np.flatnonzero(np.isnan(points[:, 0])))
    return [line for part in parts if len(line := part[~np.isnan(part[:, 0])])]


def get_road_polygons(scene: xr.Dataset) -> list[FloatArray]:
    """Return (k, 2) polygons whose union is the road surface, or [] if `scene` has no map.

    A scene that has only lane centre lines gets lanes of DEFAULT_LANE_WIDTH around them.
    """
    if polygons := split_polylines(get_static_variable(scene, "road_surface")):
        return polygons
    for line in split_polylines(get_lane_centerlines(scene)):
        if len(line) > 1:
            heading = np.angle(np.gradient(line @ (1, 1j)))
            offset = DEFAULT_LANE_WIDTH / 2 * np.column_stack([-np.sin(heading), np.cos(heading)])
            polygons.append(np.vstack([line + offset, (line - offset)[::-1]]))
    return polygons


def compute_road_mask(scene: xr.Dataset, x: ArrayLike, y: ArrayLike) -> np.ndarray:
    """Return whether each point is on the road. `x` and `y` (m) are broadcast together.

    For a grid, `compute_road_mask(scene, grid.x, grid.y[:, None])` has the grid's shape.
    """
    from matplotlib.path import Path

    if not (polygons := get_road_polygons(scene)):
        raise ValueError("scene has no road surface: load a map with read_scene(lanelet_map=...)")
    # The offset moves points off the edges between polygons, where containment is undefined.
    x, y = np.broadcast_arrays(np.add(x, 1e-6), np.add(y, 2.718e-6))
    order = np.argsort(x, axis=None)
    sorted_x, sorted_y = x.ravel()[order], y.ravel()[order]
    mask = np.zeros(x.size, dtype=bool)
    for polygon in polygons:
        (west, south), (east, north) = polygon.min(axis=0), polygon.max(axis=0)
        candidates = np.arange(*sorted_x.searchsorted([west, east]))
        candidates = candidates[(south <= sorted_y[candidates]) & (sorted_y[candidates] <= north)]
        points = np.column_stack([sorted_x[candidates], sorted_y[candidates]])
        mask[order[candidates]] |= Path(polygon).contains_points(points)
    return mask.reshape(x.shape)
