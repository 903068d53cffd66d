"""A table's metrics against one of its dimensions."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from cpcore.plot.theme import (
    BLACK,
    GREY,
    LINE_STYLES,
    escape_label,
    get_axes,
    get_line_style,
    get_line_styles,
)
from cpcore.study.published import PUBLISHED_LOWER_BOUNDS, PUBLISHED_VALUES
from cpcore.study.tables import (
    compute_confidence_interval,
    format_agent_count,
    format_value,
    get_label,
    get_variable,
)

MARKERS = "os^Dv<>PX"
MAX_LINE_COUNT = 60
PUBLISHED_STYLE: dict[str, Any] = {"ms": 7, "mfc": "none", "mec": BLACK, "ls": "none", "zorder": 5}

Style = dict[str, Any]


def metric(
    table: xr.Dataset,
    name: str,
    ax: Axes | None = None,
    *,
    x: str | None = None,
    hue: str | None = None,
    published: bool = False,
    legend: bool = True,
) -> Axes:
    """Draw the mean of one score over seeds, with its 95% band.

    `table` comes from `sweep` or `evaluate_reports`. `x` is a dimension that varies: by default
    the penetration rate, noise, or else the first. `hue`, by default the method, sets the colours.
    Any other varying dimension gives a line per value, with its own shade and marker. `published`
    adds the paper's values, which apply to the default scene.
    """
    import seaborn as sns

    values = get_variable(table, name)
    if published and "penetration_rate" in values.coords:
        raise ValueError("published needs a table over agents: the paper has no penetration rate")
    dims = [str(dim) for dim in values.dims if dim != "seed"]
    varying_dims = [dim for dim in dims if values.sizes[dim] > 1]
    x = x or _select_x_dimension(values, varying_dims or dims)
    for argument, dim in ("x", x), ("hue", hue):
        if dim is not None and (dim not in dims or (argument, dim) == ("hue", x)):
            raise ValueError(f"{argument} must be a different one of {dims} each, got {dim!r}")
    hue = hue or ("fusion" if "fusion" in varying_dims and x != "fusion" else None)
    shade_dims = [dim for dim in varying_dims if dim not in (x, hue)]
    if (
        line_count := int(np.prod([values.sizes[d] for d in varying_dims if d != x]))
    ) > MAX_LINE_COUNT:
        raise ValueError(
            f"table gives {line_count} lines, over {MAX_LINE_COUNT}: use table.sel(...)"
        )

    # An infinite value, such as an unlimited radio range, cannot be drawn on a numeric axis.
    is_numeric = values[x].dtype.kind in "iuf" and bool(np.isfinite(values[x]).all())
    values = values.sortby(x) if is_numeric and x in values.coords else values
    positions = values[x].values if is_numeric else np.arange(values.sizes[x])
    bands = xr.concat(compute_confidence_interval(values), "bound")
    color_styles, shade_selections = (
        _list_color_styles(values, hue),
        _list_index_combinations(values, shade_dims),
    )
    constant_selection = {dim: 0 for dim in dims if dim not in (*varying_dims, x)}
    with get_axes(ax) as ax:
        for line_index, ((color_selection, base), (rank, shade_selection)) in enumerate(
            product(color_styles, enumerate(shade_selections))
        ):
            line = bands.isel(constant_selection | color_selection | shade_selection)
            mean, low, high = line.transpose("bound", x).values
            style = _apply_shade(base, rank, len(shade_selections), dashed=hue is None)
            label = _format_label(values, color_selection | shade_selection)
            if is_numeric:
                sns.lineplot(
                    x=positions,
                    y=mean,
                    ax=ax,
                    label=label,
                    legend=False,
                    errorbar=None,
                    mec="none",
                    **style,
                )
                ax.fill_between(positions, low, high, color=style["color"], alpha=0.2, linewidth=0)
            else:
                offset = 0.5 * ((line_index + 0.5) / line_count - 0.5)
                style["linestyle"] = "none"
                ax.errorbar(positions + offset, mean, high - mean, label=label, capsize=2, **style)
            if published:
                _draw_published_values(ax, name, line, x, style["marker"])
        ax.set(xlabel=escape_label(get_label(values[x])), ylabel=escape_label(get_label(values)))
        if not is_numeric:
            ax.set_xticks(
                positions, [escape_label(format_value(value)) for value in values[x].values]
            )
        elif len(positions) <= 8 and (np.diff(positions) > np.ptp(positions) / 9).all():
            ax.set_xticks(positions)
        if x == "penetration_rate":
            ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.ticklabel_format(axis="y", useOffset=False)
        handles = _list_line_handles(values, color_styles, shade_selections, hue is None)
        handles += _list_published_handles(ax, name) if published else []
        if legend and len(handles) > 4:  # Too many to fit between the lines.
            ax.legend(handles=handles, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
        elif legend and handles:
            ax.legend(handles=handles)
    return ax


def _list_line_handles(
    values: xr.DataArray,
    color_styles: list[tuple[dict[str, int], Style]],
    shade_selections: list[dict[str, int]],
    is_single_color: bool,
) -> list[Line2D]:
    """Return a legend entry for each colour and for each shade."""
    base = color_styles[0][1] if is_single_color else {"color": GREY, "linestyle": "none"}
    shade_styles = [
        (selection, _apply_shade(base, rank, len(shade_selections), dashed=is_single_color))
        for rank, selection in enumerate(shade_selections)
    ]
    return [
        Line2D([], [], label=_format_label(values, selection), **style)
        for selection, style in color_styles + shade_styles
        if selection
    ]


def _list_published_handles(ax: Axes, name: str) -> list[Line2D]:
    """Return the legend entry of the published values. A lower bound is drawn here."""
    if name in PUBLISHED_LOWER_BOUNDS:
        bound = PUBLISHED_LOWER_BOUNDS[name]
        return [ax.axhline(bound, c=BLACK, lw=0.8, ls=":", label="published lower bound")]
    if any(published_value.metric == name for published_value in PUBLISHED_VALUES):
        return [Line2D([], [], marker="o", label="published", **PUBLISHED_STYLE)]
    return []


def _select_x_dimension(values: xr.DataArray, dims: list[str]) -> str:
    if not dims:
        raise ValueError(f"{values.name} has no dimension to draw along, only {values.dims}")
    return min(
        dims,
        key=lambda dim: (
            dim != "penetration_rate",
            dim != "noise",
            dim == "fusion",
            dim == "agents",
        ),
    )


def _list_color_styles(values: xr.DataArray, hue: str | None) -> list[tuple[dict[str, int], Style]]:
    """Return the selection and style of each colour. A single method keeps its own colour."""
    if hue not in (None, "fusion"):
        return [({hue: index}, get_line_style(index)) for index in range(values.sizes[hue])]
    methods = [str(m) for m in np.ravel(values.coords.get("fusion", "paper"))]
    styles = get_line_styles(methods)
    if hue is None:
        return [({}, styles[methods[0]] if len(methods) == 1 else get_line_style(0))]
    return [({hue: index}, styles[method]) for index, method in enumerate(methods)]


def _list_index_combinations(values: xr.DataArray, dims: list[str]) -> list[dict[str, int]]:
    indices = product(*(range(values.sizes[dim]) for dim in dims))
    return [dict(zip(dims, index, strict=True)) for index in indices]


def _apply_shade(base: Style, rank: int, count: int, dashed: bool) -> Style:
    """Return `base` in shade `rank` of `count`, from light to dark, with its own marker."""
    color, lightness = np.array(to_rgb(base["color"])), 0.5 - (rank + 0.5) / count
    color = color + 1.2 * (lightness * (1 - color) if lightness > 0 else lightness * color)
    style = base | {"color": tuple(color), "marker": MARKERS[rank % len(MARKERS)]}
    if dashed and count > 1:
        style["linestyle"] = LINE_STYLES[(count - 1 - rank) % len(LINE_STYLES)]
    return style


def _format_label(values: xr.DataArray, selection: dict[str, int]) -> str:
    def format_coordinate(dim: str, value: Any) -> str:
        if dim == "agents":
            return format_agent_count(value)
        if dim == "penetration_rate":
            return f"{100 * value:.4g}% connected"
        if dim == "noise":
            return f"σ = {format_value(value)} m"
        return (
            format_value(value)
            if isinstance(value, str) and (dim == "fusion" or not value.isdigit())
            else f"{dim.replace('_', ' ')} {format_value(value)}"
        )

    return escape_label(
        ", ".join(format_coordinate(dim, values[dim].values[i]) for dim, i in selection.items())
    )


def _draw_published_values(ax: Axes, name: str, line: xr.DataArray, x: str, marker: str) -> None:
    """Draw the published values whose conditions match `line`."""
    for published_value in PUBLISHED_VALUES:
        conditions = {"agents": published_value.agents, "noise": published_value.noise}
        if published_value.metric == "coverage" and x != "noise":
            del conditions["noise"]  # Coverage is that of the true poses, at any noise.
        is_on_line = all(
            value in line.coords.get(dim, [value]) for dim, value in conditions.items()
        )
        if published_value.metric == name and x in conditions and is_on_line:
            ax.plot(conditions[x], published_value.value, marker=marker, **PUBLISHED_STYLE)
