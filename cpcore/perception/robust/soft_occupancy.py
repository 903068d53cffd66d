"""Rasterize tracks as soft boxes over the evidence of free space.

The probability that a box with position error σ covers a cell falls as the normal distribution
across each edge. Only the cells near a box are visited.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cpcore.datatypes.detections import Track, Tracks
from cpcore.datatypes.layouts import GridSpec, PackedGrid
from cpcore.perception.raster.shape_table import clip_index
from cpcore.utils.jit import kernel, shared

Cells = NDArray[np.float32]

TAIL_SIGMAS = 3.5  # The extent of a box's edge that is rasterized.
MAX_DETECTED_SIGMA = 1.5  # m; a detected box is spread no further, so that it stays visible
UNLOCALIZED_SIGMA = 30.0  # m; a box with a larger error is not rasterized
COASTING_SPREAD = 0.65  # The fraction of its error by which an undetected box is spread.
MARGIN_SIGMAS = 0.4  # The dilation of a box, up to `Method.dilation`.
MAX_MARGIN_SIGMA = 0.25  # m, the largest error of a detected box that counts towards it
CORE_PROBABILITY = 0.55  # The least that a detected box has, however it is spread,
CORE_FRACTION = 0.85  # within this fraction of its length and width.
CLEARANCE = 1.0  # m around an object that other road users keep free
MIN_PEAK_PROBABILITY = 0.03  # A track that raises no cell this far is not rasterized.
# The normal distribution function from -4 to 4, in steps of 1/16, with one entry of padding.
_NORMAL_CDF = np.array([0, *((1 + math.erf(z / 16 / 2**0.5)) / 2 for z in range(-63, 64)), 1, 1])


@kernel
def rasterize_tracks(
    cells: Cells,
    packed_grid: PackedGrid,
    tracks: Tracks,
    dilation: float,
    is_calibrated: bool,
) -> None:
    """Raise each cell to the probability that a track covers it.

    With `is_calibrated` that is the exact probability in the world frame. Otherwise the boxes are
    biased towards safety: they grow by at most `dilation` (m), an error common to all agents does
    not spread them, and a detected object that probably exists stays above 0.5 in its core.
    """
    grid = GridSpec(*packed_grid)
    for i in range(len(tracks)):
        track = tracks[i]
        existence = 1 / (1 + math.exp(-track.log_odds))
        along, across, turning = _compute_edge_sigmas(track, is_calibrated)
        if max(along, across) > UNLOCALIZED_SIGMA:
            continue
        sigma = math.sqrt(track.variance + track.frame_variance)
        sigma = min(sigma, MAX_MARGIN_SIGMA) if track.detection_count else sigma
        margin = min(MARGIN_SIGMAS * sigma, dilation)
        half_length, half_width = track.length / 2 + margin, track.width / 2 + margin
        is_confirmed, scale = not is_calibrated and existence > 0.5, 1.0
        if not is_calibrated and track.detection_count:
            along, across = min(along, MAX_DETECTED_SIGMA), min(across, MAX_DETECTED_SIGMA)
        elif not is_calibrated:
            along, across = COASTING_SPREAD * along, COASTING_SPREAD * across
            turning *= COASTING_SPREAD
        peak = _compute_coverage(0.0, half_length, 1 / along)
        peak *= _compute_coverage(0.0, half_width, 1 / across)
        if is_confirmed and track.detection_count:
            core = _compute_coverage(CORE_FRACTION * track.length / 2, half_length, 1 / along)
            core *= _compute_coverage(CORE_FRACTION * track.width / 2, half_width, 1 / across)
            scale = min(max(CORE_PROBABILITY / max(core, 1e-9), 1.0), 1 / max(peak, 1e-9))
        if existence * scale * peak < MIN_PEAK_PROBABILITY:
            continue
        # A confirmed track maps a coverage of 0.5 to 0.5, and one of 1 to its existence.
        lower_slope = 1.0 if is_confirmed else existence
        upper_slope = 2 * existence - 1 if is_confirmed else existence

        cos, sin = math.cos(track.yaw), math.sin(track.yaw)
        length = half_length + TAIL_SIGMAS * along
        width = half_width + TAIL_SIGMAS * math.hypot(across, half_length * turning)
        for row in range(*_get_row_span(grid, track.y, cos, sin, length, width)):
            dy = grid.y - track.y + (row - grid.center_index) / grid.scale
            for column in range(*_get_column_span(grid, track.x, dy, cos, sin, length, width)):
                dx = grid.x - track.x + (column - grid.center_index) / grid.scale
                u, v = cos * dx + sin * dy, cos * dy - sin * dx
                precision = 1 / math.sqrt(across * across + (u * turning) ** 2)
                coverage = scale * _compute_coverage(u, half_length, 1 / along)
                coverage *= _compute_coverage(v, half_width, precision)
                value = lower_slope * min(coverage, 0.5) + upper_slope * max(coverage - 0.5, 0.0)
                cells[row, column] = max(cells[row, column], value)

        # A box smaller than a cell occupies the cell under its centre.
        x, y = (track.x - grid.x) * grid.scale, (track.y - grid.y) * grid.scale
        if is_confirmed and scale * peak > 0.5 and max(abs(x), abs(y)) < len(cells) / 2:
            row, column = int(y + len(cells) / 2), int(x + len(cells) / 2)
            row, column = min(row, len(cells) - 1), min(column, len(cells) - 1)
            cells[row, column] = max(cells[row, column], 0.5 + upper_slope * (scale * peak - 0.5))


@kernel
def clear_surroundings(
    cells: Cells, packed_grid: PackedGrid, tracks: Tracks, rows: np.ndarray, p_free: float
) -> None:
    """Lower the cells in and near the confirmed tracks among `rows` towards `p_free`."""
    grid, is_cleared = GridSpec(*packed_grid), np.zeros(len(tracks), np.bool_)
    for i in rows:
        track = tracks[i]
        if is_cleared[i] or track.log_odds <= 0 or track.variance > CLEARANCE**2:
            continue
        is_cleared[i] = True
        cos, sin = math.cos(track.yaw), math.sin(track.yaw)
        length, width = track.length / 2 + CLEARANCE, track.width / 2 + CLEARANCE
        for row in range(*_get_row_span(grid, track.y, cos, sin, length, width)):
            dy = grid.y - track.y + (row - grid.center_index) / grid.scale
            for column in range(*_get_column_span(grid, track.x, dy, cos, sin, length, width)):
                dx = grid.x - track.x + (column - grid.center_index) / grid.scale
                depth = min(length - abs(cos * dx + sin * dy), width - abs(cos * dy - sin * dx))
                ceiling = 0.5 + (p_free - 0.5) * min(2 * depth / CLEARANCE, 1.0)
                cells[row, column] = min(cells[row, column], ceiling)


@shared
def _compute_edge_sigmas(track: Track, with_frame: bool) -> tuple[float, float, float]:
    """Return the standard deviations of a box's ends (m), its sides (m) and its heading (rad)."""
    cos, sin, covariance = math.cos(track.yaw), math.sin(track.yaw), track.position_covariance
    along = cos * cos * covariance[0, 0] + sin * sin * covariance[1, 1]
    along += 2 * cos * sin * covariance[0, 1]
    across = covariance[0, 0] + covariance[1, 1] - along
    edge = track.size_variance / 4 + 1e-4 - (0.0 if with_frame else track.frame_variance)
    return (
        math.sqrt(along + edge),
        math.sqrt(across + edge),
        min(math.sqrt(track.yaw_variance), 0.5),
    )


@shared
def _compute_normal_cdf(z: float) -> float:
    position = 16 * min(max(z + 4, 0.0), 8.0)
    i = np.uint64(position)
    return _NORMAL_CDF[i] + (position - i) * (_NORMAL_CDF[i + np.uint64(1)] - _NORMAL_CDF[i])


@shared
def _compute_coverage(offset: float, half_size: float, precision: float) -> float:
    """Return the probability that an interval covers a point `offset` from its expected centre."""
    upper = _compute_normal_cdf((half_size - offset) * precision)
    return upper + _compute_normal_cdf((half_size + offset) * precision) - 1


@shared
def _get_row_span(
    grid: GridSpec, y: float, cos: float, sin: float, half_length: float, half_width: float
) -> tuple[int, int]:
    cell_count, center = 2 * grid.center_index + 1, (y - grid.y) * grid.scale + grid.center_index
    half = (half_length * abs(sin) + half_width * abs(cos)) * grid.scale
    return clip_index(center - half, cell_count), clip_index(center + half, cell_count)


@shared
def _get_column_span(
    grid: GridSpec,
    x: float,
    dy: float,
    cos: float,
    sin: float,
    half_length: float,
    half_width: float,
) -> tuple[int, int]:
    """Return the columns [start, stop) of a box in the row `dy` (m) north of its centre."""
    a, b = (-half_length - dy * sin) / (cos + 1e-30), (half_length - dy * sin) / (cos + 1e-30)
    c, d = (dy * cos - half_width) / (sin + 1e-30), (dy * cos + half_width) / (sin + 1e-30)
    west, east = max(min(a, b), min(c, d)) * grid.scale, min(max(a, b), max(c, d)) * grid.scale
    cell_count, center = 2 * grid.center_index + 1, (x - grid.x) * grid.scale + grid.center_index
    return clip_index(center + west, cell_count), clip_index(center + east, cell_count)
