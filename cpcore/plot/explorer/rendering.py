"""One outcome as a map image with its labels and legend, for the page and for saved images."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.objects import NO_ID, ObjectList
from cpcore.datatypes.report import Report
from cpcore.perception.fusion.evidence import evidence
from cpcore.perception.reliability import classify_agreement
from cpcore.plot import canvas
from cpcore.plot.canvas import FOREGROUND_COLOR, OBSERVED_COLOR, UNKNOWN_COLOR, RasterCanvas
from cpcore.plot.explorer import captions
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.view import Point, View
from cpcore.plot.theme import AGREEMENT_COLORS, GREEN, PURPLE, VERMILION
from cpcore.study.loop import Outcome

LANE_COLOR, FLAG_COLOR, REPORTED_COLOR = "#B4C2CE", "#C4006B", "#FF5FD2"
TRACK_COLOR, TENTATIVE_TRACK_COLOR = "#5E17EB", "#8A7BB0"
RELIABILITY_COLORS = "#4A3B78", "#8F84B8", "#D0CAE4", "#FBFAFF"
LINE_HEIGHT = 0.045  # of a label, as a fraction of the map
MIN_TRACK_SCORE = 0.1  # Tracks below this existence probability are not drawn.
LAYER_COLORS = {
    "probability": dict(
        zip(("free (0)", "unknown (0.5)", "occupied (1)"), canvas.OCCUPANCY_COLORS, strict=True)
    ),
    "reliability": dict(
        zip(("reliability 0.5", "0.67", "0.83", "1"), RELIABILITY_COLORS, strict=True)
    ),
    "conflicts": AGREEMENT_COLORS,
    "errors": {
        "not scored": UNKNOWN_COLOR,
        "true negative": OBSERVED_COLOR,
        "true positive": GREEN,
        "false negative": VERMILION,
        "false positive": PURPLE,
    },
    "agent": {"unknown": UNKNOWN_COLOR, "free": OBSERVED_COLOR, "occupied": canvas.OCCUPIED_COLOR},
}


class Label(NamedTuple):
    text: str
    color: str
    kind: str  # "name" is drawn above the anchor, and "track" below it
    x: float  # of the anchor, as fractions of the map from its top left corner
    y: float
    alignment: float  # the fraction of the label's width that lies left of the anchor


class LegendEntry(NamedTuple):
    text: str
    color: str
    style: str  # "fill", "outline", "line" or "text"


def compute_window(grid: Grid, zoom: int, center: Point | None, pixel_count: int) -> Grid:
    """Return the displayed part of `grid`, as near `center` as it fits, with a cell per pixel."""
    max_offset = (grid.size - grid.size / zoom) / 2
    offset = np.subtract(center or grid.center, grid.center).clip(-max_offset, max_offset)
    return Grid(grid.size / zoom, pixel_count, offset + grid.center)


def render_map(player: Player, view: View, outcome: Outcome, window: Grid) -> Image.Image:
    """Return the map of one outcome over `window`, without text."""
    fused, colors = outcome.fused, tuple(LAYER_COLORS[view.layer].values())
    if view.layer == "probability":
        raster = RasterCanvas.from_gradient(window, fused.grid, fused.probability, colors)
    elif view.layer == "reliability":
        raster = RasterCanvas.from_gradient(window, fused.grid, fused.reliability, colors, low=0.5)
    else:
        raster = RasterCanvas(window, fused.grid, _classify_cells(player, view, outcome), colors)
    raster.draw_polylines(player.lanes, LANE_COLOR, 1)
    raster.draw_obstacles(fused.obstacles)
    if view.objects:
        for report in _select_reports(player, view, outcome):
            raster.draw_boxes(report.objects, REPORTED_COLOR)
    raster.draw_agents(fused.reports)
    if view.tracks:
        for color, tracks in _group_tracks(fused.objects).items():
            raster.draw_boxes(tracks.boxes, color)
    if view.truth:
        raster.draw_boxes(outcome.truth.boxes, FOREGROUND_COLOR)
        raster.draw_boxes(captions.get_phantom_boxes(outcome), FLAG_COLOR)
    if view.ellipses:
        for report in fused.reports:
            raster.draw_ellipse(report)
    if view.cell is not None:
        center = raster.to_pixels(np.array(complex(*view.cell))).tolist()
        radius = fused.grid.resolution / window.resolution / 2 + 14
        raster.draw.circle(center, radius + 3, None, canvas.BACKGROUND_COLOR, 9)
        raster.draw.circle(center, radius, None, FOREGROUND_COLOR, 3)
    raster.draw_border_and_scale()
    return raster.image


def list_labels(player: Player, view: View, outcome: Outcome, window: Grid) -> list[Label]:
    """Return the labels of the tracks, agents and invented cars within `window`."""
    fused, labels, anchor_counts = outcome.fused, [], Counter[Point]()
    west, _, _, north = window.extent

    def add_label(text: str, color: str, kind: str, box: ArrayLike) -> None:
        x, y, yaw, length, width = np.asarray(box).tolist()
        half_height = (abs(math.sin(yaw)) * length + abs(math.cos(yaw)) * width) / 2 / window.size
        x, y = (x - west) / window.size, (north - y) / window.size
        if 0 <= x <= 1 and 0 <= y <= 1:
            y = max(y - half_height, 0.05) if kind == "name" else min(y + half_height, 0.965)
            if kind == "name":  # Recorded agents without poses are all at the origin.
                anchor_counts[x, y] += 1
                y -= LINE_HEIGHT * (anchor_counts[x, y] - 1)
            alignment = min(2.5 * x, 0.5) + max(2.5 * x - 2, 0)  # centred, except near an edge
            labels.append(Label(text, color, kind, x, y, alignment))

    for color, tracks in _group_tracks(fused.objects).items() if view.tracks else ():
        if color == TENTATIVE_TRACK_COLOR and view.zoom == 1:  # There are too many to read.
            continue
        for box, track_id, score in zip(tracks.boxes, tracks.ids, tracks.scores, strict=True):
            add_label(
                f"#{track_id} " * int(track_id != NO_ID) + f"{score:.2f}", color, "track", box
            )
    flagged = {flag.agent for flag in fused.flags}
    for report in fused.reports if view.names else ():
        text = captions.format_agent_label(player, view, report.agent)
        color = FLAG_COLOR if report.agent in flagged else FOREGROUND_COLOR
        add_label(text, color, "name", canvas.get_agent_box(report))
    for box in captions.get_phantom_boxes(outcome) if view.truth else ():
        add_label("invented", FLAG_COLOR, "name", box)
    return labels


def list_legend_entries(player: Player, view: View, outcome: Outcome) -> list[LegendEntry]:
    """Return the colours of the layer, and then those of everything drawn over it."""
    entries = [LegendEntry(text, color, "fill") for text, color in LAYER_COLORS[view.layer].items()]
    overlays = (
        ("obstacle", canvas.OBSTACLE_COLOR, "fill", len(outcome.fused.obstacles)),
        ("lane or path", LANE_COLOR, "line", len(player.lanes)),
        ("agent", canvas.AGENT_COLOR, "outline", True),
        ("truth", FOREGROUND_COLOR, "outline", view.truth and player.has_ground_truth),
        ("reported object", REPORTED_COLOR, "outline", view.objects),
        ("track: #id score", TRACK_COLOR, "outline", view.tracks),
        ("tentative", TENTATIVE_TRACK_COLOR, "outline", view.tracks),
        ("95% ellipse", canvas.ELLIPSE_COLOR, "outline", view.ellipses),
        ("flagged agent", FLAG_COLOR, "text", view.names),
    )
    return entries + [LegendEntry(text, color, style) for text, color, style, on in overlays if on]


def _group_tracks(objects: ObjectList) -> dict[str, ObjectList]:
    """Return the tentative and the confirmed tracks by colour."""
    is_confirmed = objects.scores > 0.5
    tentative = objects.select(~is_confirmed & (objects.scores >= MIN_TRACK_SCORE))
    return {TENTATIVE_TRACK_COLOR: tentative, TRACK_COLOR: objects.select(is_confirmed)}


def _classify_cells(player: Player, view: View, outcome: Outcome) -> np.ndarray:
    """Return each cell's index into the layer's `LAYER_COLORS`."""
    fused, truth = outcome.fused, outcome.truth
    if view.layer == "conflicts":
        return classify_agreement(fused.occupied_votes, fused.free_votes)
    if view.layer == "errors":
        cases = truth.occupied + np.uint8(2) * (fused.probability > 0.5)
        is_scored = truth.mask if player.is_simulated else player.has_ground_truth
        return np.array([1, 3, 4, 2], np.uint8).take(cases) * is_scored
    for report in _select_reports(player, view, outcome):
        occupied, free = evidence(fused.grid, report, fused.obstacles, fused.method.dilation)
        return free + np.uint8(2) * occupied
    return np.zeros(fused.grid.shape, np.uint8)


def _select_reports(player: Player, view: View, outcome: Outcome) -> list[Report]:
    """Return the reports that the layer shows: all, or the viewer's if it was received."""
    viewer = player.agents[view.viewer - 1 : view.viewer]
    return [r for r in outcome.fused.reports if view.layer != "agent" or r.agent in viewer]
