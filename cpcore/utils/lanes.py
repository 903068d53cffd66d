"""Loops that one CPU thread runs alone, and that the threads (lanes) of a GPU warp divide.

These are the definitions for a single lane. `warp_lanes` overloads them for CUDA.
"""

from numba.extending import overload

from cpcore.utils.jit import shared


def get_lane_range(count: int) -> range:
    """Return the indices below `count` that this lane processes."""
    return range(count)


# Unless numba inlines the range, LLVM does not see its bounds and does not vectorize the loop.
overload(get_lane_range, strict=False, inline="always", target="cpu")(lambda _: get_lane_range)


@shared
def sum_lanes(value: float) -> float:
    """Return the sum of `value` over all lanes."""
    return value


@shared
def min_lanes[Number](value: Number) -> Number:
    """Return the minimum of `value` over all lanes."""
    return value


@shared
def synchronize_lanes() -> None:
    """Wait for all lanes, so that each can read what the others wrote."""
