"""Fusion on bit planes, one per layer, for one CPU thread or one GPU warp.

Scoring needs only the sign of each cell's log odds. Nested agent sets share the planes, which are
indexed [layer, word, row].
"""

from cpcore.perception.raster.scanline import WordArray
from cpcore.perception.raster.shape_table import BOXES, ROLE, TIE_THRESHOLD, WEIGHT, get_layer_end
from cpcore.utils.jit import shared
from cpcore.utils.lanes import get_lane_range
from cpcore.utils.validation import FloatArray


@shared
def clear_plane(plane: WordArray) -> None:
    for word in range(len(plane)):
        for row in get_lane_range(plane.shape[1]):
            plane[word, row] = 0


@shared
def claim_cells(
    table: FloatArray, planes: WordArray, weights: WordArray, claimed: WordArray
) -> None:
    """Keep each cell in the first layer of a report that has it, and write the layers' `weights`.

    `claimed` is scratch space for one plane.
    """
    head = layer = 0
    while head < len(table):
        weights[layer], keep_mask = (
            int(table[head, WEIGHT]),
            0 if table[head, ROLE] == BOXES else -1,
        )
        for word in range(planes.shape[1]):
            for row in get_lane_range(planes.shape[2]):
                earlier, bits = claimed[word, row] & keep_mask, planes[layer, word, row]
                planes[layer, word, row], claimed[word, row] = bits & ~earlier, bits | earlier
        head, layer = get_layer_end(table, head), layer + 1


@shared
def fuse_planes(
    table: FloatArray,
    planes: WordArray,
    weights: WordArray,
    predicted: WordArray,
    undecided: WordArray,
) -> None:
    """Mark the cells where the log odds of the layers in `table` are positive, and are zero."""
    head = layer_count = 0
    while head < len(table):
        head, layer_count = get_layer_end(table, head), layer_count + 1
    for word in range(planes.shape[1]):
        for row in get_lane_range(planes.shape[2]):
            predicted[word, row], undecided[word, row] = 0, -1
        for layer in range(layer_count):
            positive_mask, nonzero_mask = -int(weights[layer] > 0), -int(weights[layer] != 0)
            for row in get_lane_range(planes.shape[2]):
                predicted[word, row] |= planes[layer, word, row] & positive_mask
                undecided[word, row] &= ~(planes[layer, word, row] & nonzero_mask)
        # Only cells with a positive term need a sum, and those in the same layers share it.
        for row in get_lane_range(planes.shape[2]):
            remaining = predicted[word, row]
            while remaining:
                cell, group, total = remaining & -remaining, remaining, 0
                for layer in range(layer_count):
                    bits = planes[layer, word, row]
                    member_mask = -int(bits & cell != 0)
                    group &= ~(bits ^ member_mask)
                    total += weights[layer] & member_mask
                remaining &= ~group
                predicted[word, row] &= ~group if total < TIE_THRESHOLD else -1
                undecided[word, row] |= group if abs(total) < TIE_THRESHOLD else 0
