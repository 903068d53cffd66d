"""Fast top-down raster images, for the explorer and for notebook representations.

A canvas is a palette image that is displayed at about half its size. Downscaling antialiases its
lines, and it still encodes faster than an RGB image of the final size.
"""

import io
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_hex
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.report import Report
from cpcore.perception.reliability import compute_error_ellipse
from cpcore.utils.validation import FloatArray

FOREGROUND_COLOR, BACKGROUND_COLOR = "#111111", "#FFFFFF"
OBSTACLE_COLOR, AGENT_COLOR, ELLIPSE_COLOR = "#9A9A9A", "#FFB000", "#00D084"
OCCUPANCY_COLORS = FREE_COLOR, UNKNOWN_COLOR, OCCUPIED_COLOR = "#2166AC", "#F2F2F2", "#B2182B"
OBSERVED_COLOR, CONFLICT_COLOR = "#C6E4F5", "#7A1F00"
GRADIENT_LEVEL_COUNT = 129  # odd, so that 0.5 has its own level
MAX_PIXEL_COORDINATE = 1e5  # Pillow's integers overflow on much larger values.
ROADSIDE_UNIT_SIZE = 1.5, 1.5  # m, the size at which a roadside unit is drawn
UNIT_CIRCLE = np.exp(1j * np.linspace(0, math.tau, 41))


class RasterCanvas:
    """An image of the square `window` of the world, with one pixel per cell of `window`.

    It starts with the cells of `grid`. `to_index` maps their `values` to indices into `colors`.
    """

    def __init__(
        self,
        window: Grid,
        grid: Grid,
        values: np.ndarray,
        colors: Sequence[str],
        to_index: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self.window, self.size = window, window.cells
        west, _, south, _ = grid.extent
        (rows, row_indices), (columns, column_indices) = (
            np.unique((each // grid.resolution).astype(int).clip(0, grid.cells - 1), False, True)
            for each in (window.y[::-1] - south, window.x - west)
        )
        indices = to_index(values.take(rows, 0).take(columns, 1)).astype(np.uint8)
        self.image = Image.fromarray(indices.take(column_indices, 1).take(row_indices, 0)).copy()
        self.image.putpalette(bytes.fromhex("".join(colors).replace("#", "")))
        self.draw = ImageDraw.Draw(self.image)

    @classmethod
    def from_gradient(
        cls, window: Grid, grid: Grid, values: np.ndarray, stops: tuple[str, ...], low: float = 0.0
    ) -> "RasterCanvas":
        """Return a canvas of `values` from `low` to 1, on a gradient through `stops`."""
        scale, colors = (GRADIENT_LEVEL_COUNT - 1) / (1 - low), _create_gradient(stops)
        return cls(window, grid, values, colors, lambda each: ((each - low) * scale + 0.5).clip(0))

    def to_pixels(self, points: np.ndarray) -> FloatArray:
        """Convert complex world points to pixel coordinates, along a new last axis."""
        west, _, _, north = self.window.extent
        offsets = np.stack([points.real - west, north - points.imag], axis=-1)
        return (offsets / self.window.resolution).clip(-MAX_PIXEL_COORDINATE, MAX_PIXEL_COORDINATE)

    def draw_polylines(self, points: np.ndarray, color: str, width: int = 2) -> None:
        """Connect complex points. A NaN separates polylines."""
        coordinates, start = self.to_pixels(points).ravel().tolist(), 0
        for end in [*np.flatnonzero(np.isnan(points)).tolist(), len(points)]:
            if end > start:
                self.draw.line(coordinates[2 * start : 2 * end], color, width)
            start = end + 1

    def draw_boxes(
        self, boxes: ArrayLike, color: str, fill: str | None = None, width: int = 2
    ) -> None:
        """Outline (n, 5) boxes with lines of `width` pixels, pointed at the front."""
        for outline in self._find_visible_outlines(boxes, nose=True):
            if fill:
                self.draw.polygon(outline, fill)
            self.draw.line(outline, color, width)

    def draw_obstacles(self, obstacles: FloatArray) -> None:
        for outline in self._find_visible_outlines(obstacles[:, :5], nose=False):
            self.draw.polygon(outline, OBSTACLE_COLOR)
            self.draw.line(outline, OBSTACLE_COLOR, 2)

    def draw_agents(self, reports: Sequence[Report]) -> None:
        """Outline each agent's own box at its reported pose."""
        self.draw_boxes([get_agent_box(report) for report in reports], AGENT_COLOR, width=6)

    def draw_ellipse(self, report: Report) -> None:
        """Draw the 95% error ellipse of an agent's position."""
        major, minor, yaw = compute_error_ellipse(report.covariance)
        outline = (major * UNIT_CIRCLE.real + 1j * minor * UNIT_CIRCLE.imag) * np.exp(1j * yaw)
        self.draw_polylines(complex(*report.pose[:2]) + outline, ELLIPSE_COLOR, 3)

    def draw_border_and_scale(self) -> None:
        size, window = self.size, self.window
        self.draw.rectangle((0, 0, size - 1, size - 1), outline=OBSTACLE_COLOR, width=2)
        decade = 10.0 ** math.floor(math.log10(window.size / 5))
        metres = max(step * decade for step in (1, 2, 5) if step * decade <= window.size / 4.9)
        text, end = render_text(f"{metres:g} m", 22), 14 + round(metres / window.resolution)
        self.draw.rectangle((6, size - 36, end + 16 + text.width, size - 7), BACKGROUND_COLOR)
        self.draw.rectangle((14, size - 23, end, size - 20), FOREGROUND_COLOR)
        self.draw.bitmap((end + 8, size - 35), text, FOREGROUND_COLOR)

    def _find_visible_outlines(self, boxes: ArrayLike, nose: bool) -> list[list[float]]:
        corners = self.to_pixels(compute_outlines(boxes, nose))
        is_visible = ((corners.max(axis=1) >= 0) & (corners.min(axis=1) <= self.size)).all(axis=1)
        return corners[is_visible].reshape(-1, 12).tolist()


def compute_outlines(boxes: ArrayLike, nose: bool) -> np.ndarray:
    """Return (n, 6) closed complex outlines of (n, 5) boxes, pointed at the front if `nose`."""
    x, y, yaw, length, width = np.reshape(boxes, (-1, 5)).T[..., None]
    tip = np.minimum(width, length / 2) / 3 * nose
    along = length / 2 * np.array([-1, 1, 1, 1, -1, -1]) - tip * np.array([0, 1, 0, 1, 0, 0])
    across = width / 2 * np.array([-1, -1, 0, 1, 1, -1])
    return x + 1j * y + (along + 1j * across) * np.exp(1j * yaw)


def get_agent_box(report: Report) -> FloatArray:
    """Return the box at which an agent is drawn."""
    return np.array([*report.pose, *(report.size or ROADSIDE_UNIT_SIZE)])


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


@lru_cache(maxsize=512)
def render_text(text: str, size: int) -> Image.Image:
    """Return a one-bit mask of a line of text, for `ImageDraw.bitmap`. `size` is in pixels."""
    text, font = " ".join(text.split())[:120], _load_font(size)
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, round(1.2 * size)))
    ImageDraw.Draw(mask).text((0, 0), text, 255, font)
    return mask.point(lambda level: 255 * (level > 100), "1")


@cache
def _create_gradient(stops: tuple[str, ...]) -> tuple[str, ...]:
    colormap = LinearSegmentedColormap.from_list("gradient", stops, GRADIENT_LEVEL_COUNT)
    return tuple(map(to_hex, colormap(np.arange(GRADIENT_LEVEL_COUNT))))


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
