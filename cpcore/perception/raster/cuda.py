"""Rasterize layers on the GPU: one thread draws one word of 64 cells."""

import numpy as np
from numba import cuda
from numba.extending import overload
from numpy.typing import NDArray

from cpcore.perception.raster.intrinsics import count_bits
from cpcore.perception.raster.scanline import WordArray
from cpcore.perception.raster.shape_table import compute_layer_word
from cpcore.utils.cuda import launch_kernel
from cpcore.utils.jit import cuda_kernel, shared
from cpcore.utils.lanes import get_lane_range
from cpcore.utils.validation import FloatArray

overload(count_bits, strict=False, target="cuda")(lambda _: lambda word: cuda.popc(word))


@shared
def draw_plane_on_warp(table: FloatArray, head: int, plane: WordArray) -> None:
    """Add the cells of one layer to `plane`, which is indexed [word, row]."""
    word_count, cells = plane.shape
    for word in range(word_count):
        for row in get_lane_range(cells):
            plane[word, row] |= compute_layer_word(table, head, row, word, cells)


@cuda_kernel
def draw_view_words(table: FloatArray, bits: WordArray) -> None:
    """Draw one layer as [row, word]. A warp has adjacent rows, which cross the same shapes."""
    cells, thread = bits.shape[0], cuda.grid(1)
    word, row = thread // cells, thread % cells
    if word < bits.shape[1]:
        bits[row, word] = compute_layer_word(table, 0, row, word, cells)


def draw_view_on_device(table: FloatArray, cells: int) -> NDArray[np.bool_]:
    if not len(table):
        return np.zeros((cells, cells), bool)
    bits = cuda.device_array((cells, (cells + 63) // 64), np.int64)
    launch_kernel(draw_view_words, bits.size, cuda.to_device(table), bits)
    return np.unpackbits(bits.copy_to_host().view(np.uint8), 1, cells, "little").view(bool)
