"""HTML representations of `Grid`, `Report` and `Fused`: a small map beside a table."""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape

import numpy as np

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Report
from cpcore.perception.fusion.evidence import evidence
from cpcore.perception.reliability import compute_error_ellipse
from cpcore.perception.result import Fused
from cpcore.plot import canvas
from cpcore.plot.canvas import RasterCanvas

MAP_SIZE = 640  # px; displayed at half that
MAX_LIST_LENGTH = 8


def render_grid(grid: Grid) -> str:
    west, east, south, north = grid.extent
    rows = {
        "cells": f"{grid.cells} × {grid.cells} of {grid.resolution:g} m, indexed [y, x]",
        "x east": f"{west:.10g} to {east:.10g} m",
        "y north": f"{south:.10g} to {north:.10g} m",
    }
    return _render_card("Grid", rows)


def render_report(report: Report) -> str:
    x, y, yaw = report.pose
    major, minor, _ = compute_error_ellipse(report.covariance)
    ranges = [s.range + math.hypot(*s.mount[:2]) for s in report.sensors]
    ranges += (np.hypot(*(report.objects[:, :2] - (x, y)).T) + report.objects[:, 3] / 2).tolist()
    window = Grid(2.1 * max([10.0, *ranges]), MAP_SIZE, (x, y))
    _, free = evidence(window, report)
    raster = RasterCanvas(window, window, free, (canvas.UNKNOWN_COLOR, canvas.OBSERVED_COLOR))
    raster.draw_boxes(report.objects, canvas.FOREGROUND_COLOR, canvas.OCCUPIED_COLOR)
    raster.draw_agents([report])
    raster.draw_ellipse(report)
    kinds = Counter(() if report.object_kinds is None else report.object_kinds.tolist())
    counts = [f"{kind}: {count}" for kind, count in kinds.most_common()]
    sensors = [f"{s.range:g} m over {math.degrees(s.fov):.0f}°" for s in report.sensors]
    rows = {
        "time": f"{report.time:.2f} s",
        "pose": f"x {x:.2f} m, y {y:.2f} m, yaw {yaw:.3f} rad",
        "95% ellipse": f"semi-axes {major:.2f} and {minor:.2f} m",
        "size": "{:g} × {:g} m".format(*report.size) if report.size else "none: a roadside unit",
        "sensors": _format_list(sensors),
        "objects": f"{len(report.objects)}" + f" ({_format_list(counts, ', ')})" * bool(counts),
        "free space": "light blue, without static obstacles"
        if report.complete
        else "none, since objects may be omitted",
    }
    return _render_card(f"Report of agent {report.agent}", rows, raster)


def render_fused(fused: Fused) -> str:
    grid, probability = fused.grid, fused.probability
    window = Grid(grid.size, MAP_SIZE, grid.center)
    raster = RasterCanvas.from_gradient(window, grid, probability, canvas.OCCUPANCY_COLORS)
    raster.draw_obstacles(fused.obstacles)
    raster.draw_agents(fused.reports)
    scores = fused.objects.scores
    rows = {
        "time": f"{fused.time:.2f} s",
        "grid": f"{grid.cells} × {grid.cells} cells of {grid.resolution:g} m",
        "agents (amber)": _format_list((str(report.agent) for report in fused.reports), ", "),
        "occupied (red)": f"{np.mean(probability > 0.5):.1%} of cells",
        "free (blue)": f"{np.mean(probability < 0.5):.1%}",
        "unknown": f"{np.mean(probability == 0.5):.1%}",
        "in conflict": f"{fused.conflict.mean():.1%}",
        "objects": f"{len(scores)}, of which {np.sum(scores > 0.5)} have a score above 0.5",
        "flags": _format_list(f"{flag.agent} ({flag.kind}): {flag.reason}" for flag in fused.flags),
    }
    if fused.dropped:
        rows["reports dropped"] = f"{fused.dropped}, too old or dated in the future"
    return _render_card("Fused grid", rows, raster)


def render_image(png: bytes, width: int, alt: str, css_class: str = "") -> str:
    """Return an `<img>` element that embeds `png` as a data URL."""
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img class="{css_class}" width="{width}" alt="{escape(alt)}" src="{source}">'


def _format_list(entries: Iterable[str], separator: str = "\n") -> str:
    items = list(entries) or ["none"]
    if len(items) > MAX_LIST_LENGTH:
        items[MAX_LIST_LENGTH:] = [f"and {len(items) - MAX_LIST_LENGTH} more"]
    return separator.join(items)


def _render_card(title: str, rows: Mapping[str, str], raster: RasterCanvas | None = None) -> str:
    image = ""
    if raster is not None:
        raster.draw_border_and_scale()
        image = render_image(canvas.encode_png(raster.image), MAP_SIZE // 2, f"{title}, from above")
    cell = '<td style="text-align:left;vertical-align:top;white-space:pre-line">{}</td>'.format
    body = "".join(f"<tr>{cell(key)}{cell(escape(value))}</tr>" for key, value in rows.items())
    # MathJax pairs dollar signs only within one element, so a span keeps each from starting maths.
    text = f"<div><b>{escape(title)}</b><table>{body}</table></div>".replace("$", "<span>$</span>")
    return f'<div style="display:flex;flex-wrap:wrap;gap:1em;align-items:start">{image}{text}</div>'
