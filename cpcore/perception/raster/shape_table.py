"""The table of convex shapes that the CPU and the GPU rasterize. Its unit of length is the cell.

A layer is a set of cells with one weight, such as a report's occupied cells and their log odds. It
is stored as a head row, whose index is called `head`, and one row per shape. A layer of the role

- BOXES is the union of its shapes;
- VIEW is the ring between a sensor's two ranges, less its shapes (blind wedges and shadows).

Cell centres have integer coordinates. A row of cells is drawn as 64-bit words, lowest bit west.
"""

import math
from typing import NamedTuple

from cpcore.perception.raster.geometry import Region
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

COLUMN_COUNT = 16
SOUTH, NORTH, WEST, EAST = range(4)  # Every row starts with its Bounds.
SLOPE, LOW, HIGH = 4, 8, 12  # A shape has four of each: slope·y + low ≤ x ≤ slope·y + high.
ROLE, SHAPE_COUNT, WEIGHT, X, Y, OUTER, INNER = range(4, 11)  # A head; the radii are squared.
BOXES, VIEW = 0, 1

# Log odds are summed as integer multiples of 1 / LOG_ODDS_SCALE: exactly, and so in any order.
LOG_ODDS_SCALE = 2**32
TIE_THRESHOLD = 2**12  # A sum of smaller magnitude is rounding error, and counts as zero.


class Bounds(NamedTuple):
    south: float
    north: float
    west: float
    east: float


@shared
def quantize_log_odds(probability: float) -> float:
    """Return the log odds of `probability`, in integer multiples of 1 / LOG_ODDS_SCALE."""
    weight = math.floor(math.log(probability / (1 - probability)) * LOG_ODDS_SCALE + 0.5)
    return float(weight) if abs(weight) >= TIE_THRESHOLD else 0.0


@shared
def get_layer_end(table: FloatArray, head: int) -> int:
    """Return the index of the row that follows a layer."""
    return head + 1 + int(table[head, SHAPE_COUNT])


@shared
def write_bounds(table: FloatArray, row: int, bounds: Bounds) -> None:
    table[row, SOUTH], table[row, NORTH], table[row, WEST], table[row, EAST] = bounds


@shared
def write_shape(
    table: FloatArray, row: int, region: Region, x: float, y: float, bounds: Bounds
) -> None:
    """Write `region`, whose origin is at (`x`, `y`), as limits on the columns of each grid row."""
    write_bounds(table, row, bounds)
    for i in range(4):
        a, b, c = region[i]
        # A horizontal edge becomes a very steep limit, which includes or excludes a whole row.
        inverse = -1 / a if abs(a) > 1e-18 else -1e18
        offset = (c - b * y) * inverse + x
        table[row, SLOPE + i] = b * inverse
        table[row, LOW + i] = offset if inverse < 0 else -math.inf
        table[row, HIGH + i] = offset if inverse > 0 else math.inf


@shared
def clip_index(x: float, cells: float) -> int:
    """Return the first column at or east of `x`, from 0 to `cells`."""
    x = x if x > 0.0 else 0.0
    return int(math.ceil(x if x < cells else cells))  # noqa: RUF046  (a float on CUDA)


@shared
def compute_shape_span(table: FloatArray, shape: int, y: float, cells: float) -> tuple[int, int]:
    """Return the columns [start, stop) that a shape covers in the grid row `y`."""
    west, east = -1.0, cells
    for i in range(4):
        low = table[shape, SLOPE + i] * y + table[shape, LOW + i]
        high = table[shape, SLOPE + i] * y + table[shape, HIGH + i]
        west = low if low > west else west
        east = high if high < east else east
    return clip_index(west, cells), clip_index(east, cells)


@shared
def compute_circle_span(
    table: FloatArray, head: int, radius_column: int, y: float, cells: float
) -> tuple[int, int]:
    """Return the columns [start, stop) that a view's OUTER or INNER disc covers in row `y`."""
    squared = table[head, radius_column] - (y - table[head, Y]) * (y - table[head, Y])
    half = math.sqrt(squared if squared > 0.0 else 0.0)
    return clip_index(table[head, X] - half, cells), clip_index(table[head, X] + half, cells)


@shared
def compute_span_mask(start: int, stop: int, word: int) -> int:
    """Return the bits of `word` that lie in the columns [`start`, `stop`)."""
    start, stop = start - 64 * word, stop - 64 * word
    start, stop = start if start > 0 else 0, stop if stop > 0 else 0
    return (-1 << start if start < 64 else 0) & ~(-1 << stop if stop < 64 else 0)


@shared
def _overlaps_word(table: FloatArray, row: int, y: float, west: float) -> bool:
    is_in_rows = table[row, SOUTH] <= y <= table[row, NORTH]
    return is_in_rows and table[row, WEST] <= west + 63 and table[row, EAST] >= west


@shared
def compute_layer_word(table: FloatArray, head: int, row: int, word: int, cells: int) -> int:
    """Return one word of a layer, which is the work of one GPU thread."""
    y, west, size = float(row), 64.0 * word, float(cells)
    if not _overlaps_word(table, head, y, west):
        return 0
    is_view, bits = table[head, ROLE] == VIEW, 0
    if is_view:
        start, stop = compute_circle_span(table, head, OUTER, y, size)
        bits = compute_span_mask(start, stop, word)
        if table[head, INNER] > 0:
            start, stop = compute_circle_span(table, head, INNER, y, size)
            bits &= ~compute_span_mask(start, stop, word)
    for shape in range(head + 1, get_layer_end(table, head)):
        if is_view and not bits:
            break
        if _overlaps_word(table, shape, y, west):
            start, stop = compute_shape_span(table, shape, y, size)
            mask = compute_span_mask(start, stop, word)
            bits = bits & ~mask if is_view else bits | mask
    return bits
