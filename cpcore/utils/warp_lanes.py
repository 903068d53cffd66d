"""The CUDA overloads of `lanes`: the 32 threads of a warp divide each loop."""

from typing import Any

from numba import config, cuda
from numba.extending import overload

from cpcore.utils.lanes import get_lane_range, min_lanes, sum_lanes, synchronize_lanes

# numba's simulator runs the Python definitions, which are those of a single lane.
LANE_COUNT = 1 if config.ENABLE_CUDASIM else 32
FULL_MASK = 0xFFFFFFFF


def _get_warp_range(count: int) -> range:
    return range(cuda.laneid, count, LANE_COUNT)


def _sum_warp(value: float) -> float:
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(FULL_MASK, value, distance)
    return value


def _min_warp(value: Any) -> Any:
    for distance in (16, 8, 4, 2, 1):
        value = min(value, cuda.shfl_xor_sync(FULL_MASK, value, distance))
    return value


def _synchronize_warp() -> None:
    cuda.syncwarp(FULL_MASK)


def _register_overload(function: Any, implementation: Any) -> None:
    overload(function, strict=False, target="cuda")(lambda *_: implementation)


_register_overload(get_lane_range, _get_warp_range)
_register_overload(sum_lanes, _sum_warp)
_register_overload(min_lanes, _min_warp)
_register_overload(synchronize_lanes, _synchronize_warp)
