"""Rasterize layers on the CPU, one band of rows at a time, and sum their weights.

A band's words are stored as [word, row], so that the loops over its rows are vectorized and all
working memory stays in the cache. No step processes single cells.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cpcore.perception.raster.intrinsics import fill_vector, find_lowest_bit, unpack_bits
from cpcore.perception.raster.shape_table import (
    BOXES,
    EAST,
    INNER,
    LOG_ODDS_SCALE,
    NORTH,
    OUTER,
    ROLE,
    SOUTH,
    TIE_THRESHOLD,
    VIEW,
    WEIGHT,
    WEST,
    Y,
    clip_index,
    compute_circle_span,
    compute_shape_span,
    compute_span_mask,
    get_layer_end,
)
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

WordArray = NDArray[np.int64]

BAND_HEIGHT = 64  # rows, so that one word can hold a flag for each
OUTPUT_PADDING = 144  # extra cells of an output buffer, for alignment and for whole-word stores
MAX_LOG_ODDS = 15.0  # Larger log odds would round to certainty in float32.
PROBABILITY, LOG_ODDS, OCCUPIED_VOTES, FREE_VOTES, CONFLICT = range(5)  # Outputs of `sum_layers`.
CONFLICT_BOX_WEIGHT = 2**32  # With a weight of 1 for views, one sum holds both counts of votes.

inlined = partial(shared, forceinline=True)  # A call passes every field of each array.


@inlined
def _create_band(word_count: int) -> WordArray:
    return np.empty((word_count, BAND_HEIGHT), np.int64)


@inlined
def draw_layer(
    table: FloatArray, head: int, south: int, cells: int, bits: WordArray, spans: WordArray
) -> tuple[int, int]:
    """Draw a layer's band from row `south` into `bits`; return the words [first, last) written.

    `spans` is scratch space for two words per row.
    """
    north, size = south + BAND_HEIGHT - 1, float(cells)
    if table[head, SOUTH] > north or table[head, NORTH] < south:
        return 0, 0
    west, east = _compute_band_extent(table, head, south, north, size)
    if west > east:
        return 0, 0
    first, last = clip_index(west, size) >> 6, (clip_index(east + 1, size) + 63) >> 6
    for word in range(first, last):
        for row in range(BAND_HEIGHT):
            bits[word, row] = 0
    is_view = table[head, ROLE] == VIEW
    # The two indices before the first shape stand for a view's outer and inner disc.
    for shape in range(head - 1 if is_view else head + 1, get_layer_end(table, head)):
        if shape <= head:
            radius_column = INNER if shape == head else OUTER
            if not table[head, radius_column] > 0:
                continue
            for row in range(BAND_HEIGHT):
                y = float(south + row)
                spans[0, row], spans[1, row] = compute_circle_span(
                    table, head, radius_column, y, size
                )
        elif table[shape, SOUTH] <= north and table[shape, NORTH] >= south:
            for row in range(BAND_HEIGHT):
                y = float(south + row)
                spans[0, row], spans[1, row] = compute_shape_span(table, shape, y, size)
        else:
            continue
        _draw_spans(bits, spans, first, last, is_view and shape >= head)
    return first, last


@inlined
def _compute_band_extent(
    table: FloatArray, head: int, south: int, north: int, size: float
) -> tuple[float, float]:
    """Return the western and eastern bounds of a layer in the rows from `south` to `north`."""
    if table[head, ROLE] == VIEW:
        y = min(max(table[head, Y], float(south)), float(north))
        start, stop = compute_circle_span(table, head, OUTER, y, size)
        return float(start), float(stop)
    west, east = math.inf, -math.inf
    for shape in range(head + 1, get_layer_end(table, head)):
        if table[shape, SOUTH] <= north and table[shape, NORTH] >= south:
            west, east = min(west, table[shape, WEST]), max(east, table[shape, EAST])
    return west, east


@inlined
def _draw_spans(bits: WordArray, spans: WordArray, first: int, last: int, erase: bool) -> None:
    """Set or erase one span per row, within the words [`first`, `last`)."""
    west, east = 64 * last, 0
    for row in range(BAND_HEIGHT):
        is_nonempty = spans[0, row] < spans[1, row]
        west = min(west, spans[0, row] if is_nonempty else 64 * last)
        east = max(east, spans[1, row] if is_nonempty else 0)
    for word in range(max(west >> 6, first), min((east + 63) >> 6, last)):
        line = bits[word]
        for row in range(BAND_HEIGHT):
            mask = compute_span_mask(spans[0, row], spans[1, row], word)
            line[row] = line[row] & ~mask if erase else line[row] | mask


@shared
def draw_plane(table: FloatArray, head: int, plane: WordArray) -> None:
    """Add the cells of one layer to `plane`, which is indexed [word, row]."""
    word_count, cells = plane.shape
    bits, spans = _create_band(word_count), _create_band(2)
    for south in range(0, cells, BAND_HEIGHT):
        first, last = draw_layer(table, head, south, cells, bits, spans)
        for word in range(first, last):
            line = plane[word, south:]
            for row in range(min(BAND_HEIGHT, cells - south)):
                line[row] |= bits[word, row]


@kernel
def draw_view(table: FloatArray, cells: int, output_buffer: NDArray[np.bool_]) -> None:
    """Draw a table of at most one layer into flat cells, all False, with `OUTPUT_PADDING`."""
    bits, spans = _create_band((cells + 63) >> 6), _create_band(2)
    for south in range(0, cells if len(table) else 0, BAND_HEIGHT):
        first, last = draw_layer(table, 0, south, cells, bits, spans)
        for row in range(min(BAND_HEIGHT, cells - south)):
            for word in range(first, last):
                unpack_bits(output_buffer, (south + row) * cells + 64 * word, bits[word, row])


@kernel
def sum_layers(
    table: FloatArray, cells: int, output: int, output_buffer: NDArray[np.float32]
) -> int:
    """Sum the reports' layers into flat cells, and return their start index in `output_buffer`.

    A cell counts in only the first layer of each report that contains it (`_claim_cells`).
    A layer adds its weight to `deltas` where a run of its cells starts, and subtracts it where the
    run ends. `edge_flags` has one bit per such edge. One pass over the edges then fills the band.
    """
    start = -np.int64(output_buffer.ctypes.data) % 64 // 4  # Align the stores to cache lines.
    word_count = (cells + 63) >> 6
    bits, claimed = _create_band(word_count + 1), _create_band(word_count)
    spans, deltas = _create_band(2), np.zeros(BAND_HEIGHT * cells + 1, np.int64)
    edge_flags = np.zeros((BAND_HEIGHT * cells >> 6) + 1, np.int64)
    # Few distinct sums occur, so a hash table caches their output values.
    cached_totals, cached_values = np.zeros(256, np.int64), np.empty(256, np.float32)
    prior = np.float32(_convert_total(0, output))
    for slot in range(256):
        cached_values[slot] = prior
    for south in range(0, cells, BAND_HEIGHT):
        row_count, head, claimed_words = min(BAND_HEIGHT, cells - south), 0, (0, 0)
        while head < len(table):
            if table[head, ROLE] == BOXES:  # The first layer of the next report.
                claimed_words = 0, 0
            words = draw_layer(table, head, south, cells, bits, spans)
            weight, head = np.int64(table[head, WEIGHT]), get_layer_end(table, head)
            if words[0] < words[1]:
                claimed_words = _claim_cells(bits, words, claimed, claimed_words)
                _add_edges(bits, words, row_count, cells, weight, spans, deltas, edge_flags)

        total, value, origin = 0, prior, start + south * cells
        for word in range((row_count * cells >> 6) + 1):
            fill_vector(output_buffer, origin + 64 * word, value)
            edges, edge_flags[word] = edge_flags[word], 0
            while edges:
                edge = np.uint64(64 * word + find_lowest_bit(edges))
                edges &= edges - 1
                total, deltas[edge] = total + deltas[edge], 0
                key = np.uint64(total * 0x2545F4914F6CDD1D) >> np.uint64(56)
                if cached_totals[key] != total:
                    cached_totals[key], cached_values[key] = total, _convert_total(total, output)
                value = cached_values[key]
                fill_vector(output_buffer, origin + np.int64(edge), value)  # Later runs overwrite.
    return int(start)


@inlined
def _convert_total(total: int, output: int) -> float:
    """Return a cell's `output` from its sum of weights. A probability is its logistic function."""
    if output == CONFLICT:
        return 1.0 if total > CONFLICT_BOX_WEIGHT and total % CONFLICT_BOX_WEIGHT else 0.0
    log_odds = total / LOG_ODDS_SCALE if abs(total) >= TIE_THRESHOLD else 0.0
    if output != PROBABILITY:
        return log_odds
    return 1 / (1 + math.exp(-min(max(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS)))


@inlined
def _claim_cells(
    bits: WordArray, words: tuple[int, int], claimed: WordArray, claimed_words: tuple[int, int]
) -> tuple[int, int]:
    """Clear in `bits` the cells of the report's earlier layers; return the words now claimed."""
    first, last = words
    if claimed_words[0] < claimed_words[1]:
        first, last = min(first, claimed_words[0]), max(last, claimed_words[1])
    for word in range(first, last):
        new_mask = -(words[0] <= word < words[1])
        old_mask = -(claimed_words[0] <= word < claimed_words[1])
        for row in range(BAND_HEIGHT):
            earlier = claimed[word, row] & old_mask
            remaining = bits[word, row] & ~earlier & new_mask
            bits[word, row], claimed[word, row] = remaining, earlier | remaining
    return first, last


@inlined
def _add_edges(
    bits: WordArray,
    words: tuple[int, int],
    row_count: int,
    cells: int,
    weight: np.int64,
    scratch: WordArray,
    deltas: WordArray,
    edge_flags: WordArray,
) -> None:
    """Record where a layer's runs start and end, at flat indices into the band's cells."""
    carry, changes = scratch[0], scratch[1]
    for row in range(BAND_HEIGHT):
        carry[row] = bits[words[1], row] = 0
    for word in range(words[0], words[1] + 1):
        line, changed_rows = bits[word], np.int64(0)
        for row in range(BAND_HEIGHT):
            changes[row] = line[row] ^ (line[row] << 1 | carry[row])
            carry[row] = (line[row] >> 63) & 1
            changed_rows |= np.int64(changes[row] != 0) << row
        changed_rows &= compute_span_mask(0, row_count, 0)
        while changed_rows:
            row = find_lowest_bit(changed_rows)
            changed_rows &= changed_rows - 1
            edges, origin = changes[np.uint64(row)], row * cells + 64 * word
            while edges:
                bit = find_lowest_bit(edges)
                edges &= edges - 1
                edge = np.uint64(origin + bit)
                deltas[edge] += weight if line[np.uint64(row)] >> bit & 1 else -weight
                edge_flags[edge >> np.uint64(6)] |= 1 << (origin + bit & 63)
