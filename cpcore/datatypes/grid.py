"""The square of cells on which everything is fused and scored."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cpcore.utils import validation
from cpcore.utils.display import render_html
from cpcore.utils.validation import FloatArray

MAX_CELLS = 8192


@dataclass(frozen=True)
class Grid:
    """`cells` × `cells` over `size` metres. Arrays on it are indexed [y, x], y rising north."""

    size: float = 100.0
    cells: int = 400
    center: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        vars(self).update(
            size=validation.check_number("size", self.size, 0, strict=True),
            cells=validation.check_integer("cells", self.cells, 1, MAX_CELLS),
            center=tuple(validation.check_array("center", self.center, (2,)).tolist()),
        )

    def _repr_html_(self) -> str:
        return render_html("render_grid", self)

    @property
    def resolution(self) -> float:
        """The side of a cell, in metres."""
        return self.size / self.cells

    @property
    def shape(self) -> tuple[int, int]:
        return self.cells, self.cells

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """West, east, south and north edges, as `imshow` takes them."""
        (x, y), half = self.center, self.size / 2
        return x - half, x + half, y - half, y + half

    @property
    def x(self) -> FloatArray:
        """The x of each column's centre."""
        return self.center[0] + (np.arange(self.cells) - (self.cells - 1) / 2) * self.resolution

    @property
    def y(self) -> FloatArray:
        """The y of each row's centre."""
        return self.center[1] + (np.arange(self.cells) - (self.cells - 1) / 2) * self.resolution

    @cached_property
    def packed(self) -> tuple[float, float, float, float]:
        """The fields of a `layouts.GridSpec`."""
        return *self.center, self.cells / self.size, (self.cells - 1) / 2

    def contains(self, points: FloatArray) -> np.ndarray:
        """Return a mask of the rows of `points` (n, 2 or more) whose x and y lie on the grid."""
        (x, y), half = self.center, self.size / 2
        return np.maximum(abs(points[:, 0] - x), abs(points[:, 1] - y)) <= half

    def index(self, x: float, y: float) -> tuple[int, int]:
        """Return the (row, column) of the cell that contains a point."""
        west, east, south, north = self.extent
        column = math.floor((validation.check_number("x", x, west, east) - west) / self.resolution)
        row = math.floor((validation.check_number("y", y, south, north) - south) / self.resolution)
        return min(row, self.cells - 1), min(column, self.cells - 1)
