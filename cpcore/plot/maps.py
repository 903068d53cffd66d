"""Top-down figures: scenes, fields of view, fused grids and ellipses. Axes are in metres."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.patches import Ellipse, Patch
from numpy.typing import ArrayLike

from cpcore.datatypes.grid import Grid
from cpcore.perception import reliability
from cpcore.perception.reliability import classify_agreement
from cpcore.perception.result import Fused
from cpcore.plot import canvas
from cpcore.plot.theme import (
    AGREEMENT_COLORS,
    BLACK,
    GREEN,
    GREY,
    OCCUPANCY_COLORMAP,
    ORANGE,
    SKY,
    escape_label,
    get_axes,
)
from cpcore.study.tables import get_label, get_variable
from cpcore.utils import validation
from cpcore.world.road_surface import split_polylines
from cpcore.world.scene import check_scene, get_lane_centerlines, get_static_variable, obstacles_of
from cpcore.world.timeline import get_timeline

MAX_IMAGE_SIZE = 2048  # px per side; a larger grid is subsampled
OBSTACLE_STYLE: dict[str, Any] = {"facecolor": "#BDBDBD", "edgecolor": GREY}
AGENT_STYLE: dict[str, Any] = {"facecolor": ORANGE, "edgecolor": BLACK}
LAYER_STYLES: dict[str, dict[str, Any]] = {
    "probability": {"cmap": OCCUPANCY_COLORMAP, "vmin": 0, "vmax": 1},
    "reliability": {"cmap": "cividis", "vmin": 0.5, "vmax": 1},
}
COLORBAR_LABELS = {"probability": "Occupancy probability", "reliability": "Reliability"}


def grid(
    fused: Fused | xr.Dataset,
    ax: Axes | None = None,
    *,
    layer: str = "probability",
    colorbar: bool = True,
) -> Axes:
    """Draw a fused grid, or its `to_xarray()`: free is blue, unknown neutral and occupied red.

    `layer` may name another of its maps, such as "reliability" or "conflict". The obstacles
    and agents of a `Fused` are drawn on top.
    """
    if isinstance(fused, Fused):
        values: Any = getattr(fused, layer, None)
        if np.shape(values) != fused.grid.shape:
            values = get_variable(fused.to_xarray(), layer)
        values, extent = xr.DataArray(values, name=layer), fused.grid.extent
    elif isinstance(fused, xr.Dataset):
        values, extent = _extract_map(get_variable(fused, layer))
    else:
        raise ValueError(f"fused must be a Fused or its to_xarray(), got {type(fused).__name__}")
    with get_axes(ax, height=2.9) as ax:
        if values.dtype == bool:
            _draw_image(
                ax,
                values.values,
                extent,
                cmap=ListedColormap([canvas.UNKNOWN_COLOR, BLACK]),
                vmin=0,
                vmax=1,
            )
        else:
            style = LAYER_STYLES.get(layer, {"cmap": "viridis"})
            if layer == "reliability" and values.min() < 0.5:
                style = style | {"vmin": 0}
            image = _draw_image(ax, values.values, extent, **style)
            if colorbar:
                colorbar_axes = ax.inset_axes((1.03, 0, 0.04, 1))
                ax.figure.colorbar(
                    image,
                    cax=colorbar_axes,
                    label=COLORBAR_LABELS.get(layer) or escape_label(get_label(values)),
                )
        if isinstance(fused, Fused):
            boxes(fused.obstacles, ax, **OBSTACLE_STYLE)
            boxes(
                [canvas.get_agent_box(report) for report in fused.reports],
                ax,
                nose=True,
                edgecolor=BLACK,
            )
    return ax


def reliability_map(
    fused: Fused | xr.Dataset, ax: Axes | None = None, *, legend: bool = True
) -> Axes:
    """Draw each cell's evidence: none, one agent, agents that agree, or agents that disagree."""
    maps = fused.to_xarray() if isinstance(fused, Fused) else fused
    occupied, free = get_variable(maps, "occupied_votes"), get_variable(maps, "free_votes")
    classes, extent = _extract_map(classify_agreement(occupied, free))
    with get_axes(ax, height=3.6) as ax:
        norm = BoundaryNorm(np.arange(5) - 0.5, 4)
        _draw_image(
            ax, classes.values, extent, cmap=ListedColormap([*AGREEMENT_COLORS.values()]), norm=norm
        )
        if legend:
            handles = [
                Patch(fc=color, ec=GREY, lw=0.4, label=name)
                for name, color in AGREEMENT_COLORS.items()
            ]
            ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def view(grid: Grid, seen: ArrayLike, ax: Axes | None = None, *, color: str = SKY) -> Axes:
    """Tint the cells of `grid` that `seen` marks."""
    validation.check_instance("grid", grid, Grid)
    if np.shape(seen) != grid.shape:
        raise ValueError(f"seen must have the grid's shape {grid.shape}, got {np.shape(seen)}")
    with get_axes(ax, height=3.4) as ax:
        colormap = ListedColormap([(1.0, 1.0, 1.0, 0.0), (color, 0.45)])
        _draw_image(ax, np.asarray(seen, dtype=bool), grid.extent, cmap=colormap, vmin=0, vmax=1)
    return ax


def scene(
    scene: xr.Dataset,
    time: float | None = None,
    ax: Axes | None = None,
    *,
    agents: str | Sequence[str] = (),
    grid: Grid | None = None,
) -> Axes:
    """Draw a scene's road users at `time`, by default half-way, over its lanes and obstacles.

    `agents` names the actors to highlight, and `grid` sets the window. A scene without lanes shows
    its road users' paths instead.
    """
    timeline = get_timeline(scene)
    middle_time = (timeline.start + timeline.end) / 2
    time = validation.check_number(
        "time", middle_time if time is None else time, timeline.start, timeline.end
    )
    frame = timeline.frame(time)
    is_agent = np.isin(frame.actors, [str(agent) for agent in validation.to_tuple(agents)])
    with get_axes(ax, height=3.4) as ax:
        if len(get_lane_centerlines(scene)):
            lanes(scene, ax)
        else:
            step = 1 + scene.sizes["state"] // 20_000
            x, y = scene.x.values[::step], scene.y.values[::step]
            ax.plot(x, y, ".", color="#D0D0D0", ms=0.8, mew=0, zorder=-1, rasterized=True)
        boxes(obstacles_of(scene), ax, **OBSTACLE_STYLE)
        boxes(frame.boxes[~is_agent], ax, nose=True, facecolor="white", edgecolor=BLACK)
        boxes(frame.boxes[is_agent], ax, nose=True, **AGENT_STYLE)
        if grid is not None:
            ax.set(xlim=grid.extent[:2], ylim=grid.extent[2:])
    return ax


def lanes(scene: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw a scene's lane centre lines, and below any grid the road surface of its Lanelet2 map."""
    check_scene(scene)
    polygons = split_polylines(get_static_variable(scene, "road_surface"))
    with get_axes(ax, height=3.4) as ax:
        ax.plot(*get_lane_centerlines(scene).T, color=BLACK, alpha=0.25, linewidth=0.4, zorder=1)
        if polygons:
            ax.add_collection(PolyCollection(polygons, color="#E8E8E8", linewidth=0.3, zorder=-1))
        _configure_axes(ax)
    return ax


def boxes(boxes: ArrayLike, ax: Axes | None = None, *, nose: bool = False, **style: Any) -> Axes:
    """Outline (n, 5) boxes. `nose` makes the front pointed; `style` goes to `PolyCollection`."""
    outlines = canvas.compute_outlines(validation.check_obstacles("boxes", boxes)[:, :5], nose)
    with get_axes(ax, height=3.4) as ax:
        collection = PolyCollection(list(np.stack([outlines.real, outlines.imag], axis=-1)))
        collection.set(facecolor="none", edgecolor=BLACK, linewidth=0.5, zorder=2)
        collection.set(**style)
        ax.add_collection(collection)
        _configure_axes(ax)
    return ax


def numbers(positions: ArrayLike, ax: Axes | None = None) -> Axes:
    """Number rows that start with x and y, such as the agents' boxes, from 1."""
    with get_axes(ax, height=3.4) as ax:
        for number, (x, y, *_) in enumerate(np.asarray(positions), 1):
            label = ax.annotate(str(number), (x, y), (5, 5), textcoords="offset points", size=6)
            label.set(bbox={"boxstyle": "circle,pad=0.15", "lw": 0, "fc": ORANGE}, in_layout=False)
    return ax


def ellipse(pose: ArrayLike, covariance: ArrayLike, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the 95% error ellipse of a position. `style` goes to `Ellipse`."""
    x, y, _ = validation.check_array("pose", pose, (3,))
    major, minor, yaw = reliability.compute_error_ellipse(
        validation.check_covariance("covariance", covariance, (3, 3))
    )
    with get_axes(ax, height=3.4) as ax:
        shape = Ellipse((x, y), 2 * major, 2 * minor, angle=np.degrees(yaw))
        shape.set(facecolor="none", edgecolor=GREEN, linewidth=0.8, zorder=3)
        shape.set(**style)
        ax.add_patch(shape)
        _configure_axes(ax)
    return ax


def _extract_map(values: xr.DataArray) -> tuple[xr.DataArray, tuple]:
    """Return the one (y, x) map of a stored result, and its extent."""
    other_dims = [str(dim) for dim in values.dims if dim not in ("y", "x")]
    if len(other_dims) + 2 != values.ndim or any(values.sizes[dim] > 1 for dim in other_dims):
        raise ValueError(f"fused must be one map over y and x, got {dict(values.sizes)}: use .sel")
    values = values.squeeze(other_dims).transpose("y", "x")
    edges: list[float] = []
    for centers in values.x.values, values.y.values:
        half_cell = (centers[-1] - centers[0]) / (len(centers) - 1) / 2 if len(centers) > 1 else 0.5
        edges += centers[0] - half_cell, centers[-1] + half_cell
    return values, tuple(edges)


def _draw_image(ax: Axes, values: np.ndarray, extent: Any, **style: Any) -> Any:
    step = -(-max(values.shape) // MAX_IMAGE_SIZE)
    sampled = values[step // 2 :: step, step // 2 :: step]
    image = ax.imshow(sampled, origin="lower", extent=extent, interpolation="none", **style)
    ax.set(xlim=extent[:2], ylim=extent[2:])
    _configure_axes(ax)
    return image


def _configure_axes(ax: Axes) -> None:
    ax.set(xlabel="x east (m)", ylabel="y north (m)", aspect="equal")
    ax.spines[:].set_visible(True)
    ax.ticklabel_format(style="plain", useOffset=False)
    ax.locator_params(nbins=4)
    ax.autoscale_view()
