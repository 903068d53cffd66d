"""The memory layouts that kernels read, with a name for every field.

Python passes plain tuples and float64 arrays, which numba dispatches fastest. Kernels convert them
to the named tuples below.

A packed agent is a block of rows, each `ROW_WIDTH` wide: an `AgentHeader`, one `SensorSpec` per
sensor, and one box per object. An array of boxes has the columns of `Box`, and optionally a height.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

ROW_WIDTH = 9
HEIGHT_COLUMN = 5  # of a box
OBJECT_COUNT_COLUMN, OWN_INDEX_COLUMN = 6, 8  # of a header
NO_BODY = -1.0, -1.0  # The length and width of a roadside unit.

PackedGrid = tuple[float, float, float, float]  # The fields of a GridSpec.
PackedModel = tuple[float, float, float]  # The fields of a ModelSpec.


class GridSpec(NamedTuple):
    x: float  # m, of the centre
    y: float
    scale: float  # cells per metre
    center_index: float  # (cells - 1) / 2


class ModelSpec(NamedTuple):
    dilation: float  # m
    p_occupied: float  # The inverse sensor model of sensors that have none.
    p_free: float


class Box(NamedTuple):
    x: float
    y: float
    yaw: float
    length: float
    width: float


class SensorSpec(NamedTuple):
    forward: float  # m, of the mount from the agent's pose
    left: float
    yaw: float
    range: float
    fov: float
    min_range: float
    p_occupied: float  # 0 if unset, as are the next two
    p_free: float
    height: float


class AgentHeader(NamedTuple):
    x: float
    y: float
    yaw: float
    length: float
    width: float
    sensor_count: int
    object_count: int
    is_complete: bool
    own_index: int  # In the ground truth, the agent's row among the road users; else -1.


def pack_agent(
    pose: FloatArray,
    size: tuple[float, ...] | None,
    sensors: Sequence[Any],
    object_count: int = 0,
    is_complete: bool = True,
    own_index: int = -1,
) -> bytes:
    """Return the header row and the sensor rows of an agent."""
    header = *pose.tolist(), *(size or NO_BODY), len(sensors), object_count, is_complete, own_index
    values = array("d", header)
    for sensor in sensors:
        values.extend(sensor.packed)
    return values.tobytes()


def pack_objects(boxes: FloatArray, heights: FloatArray | None) -> bytes:
    """Return the object rows of an agent. Without `heights`, each object is infinitely tall."""
    rows = np.empty((len(boxes), ROW_WIDTH))
    rows.fill(math.inf)
    rows[:, :HEIGHT_COLUMN] = boxes
    if heights is not None:
        rows[:, HEIGHT_COLUMN] = heights
    return rows.tobytes()


def join_rows(blocks: Iterable[bytes]) -> FloatArray:
    """Return the (n, ROW_WIDTH) rows of several packed agents."""
    return np.frombuffer(bytearray().join(blocks)).reshape(-1, ROW_WIDTH)


@shared
def read_box(rows: FloatArray, i: int) -> Box:
    return Box(rows[i, 0], rows[i, 1], rows[i, 2], rows[i, 3], rows[i, 4])


@shared
def read_height(rows: FloatArray, i: int) -> float:
    """Return the height of box `i`, which is infinity if unknown."""
    return rows[i, HEIGHT_COLUMN] if rows.shape[1] > HEIGHT_COLUMN else math.inf


@shared
def read_sensor(rows: FloatArray, i: int) -> SensorSpec:
    mount = rows[i, 0], rows[i, 1], rows[i, 2]
    return SensorSpec(
        *mount, rows[i, 3], rows[i, 4], rows[i, 5], rows[i, 6], rows[i, 7], rows[i, 8]
    )


@shared
def read_header(rows: FloatArray, i: int) -> AgentHeader:
    x, y, yaw, length, width = read_box(rows, i)
    sensor_count, object_count, own_index = int(rows[i, 5]), int(rows[i, 6]), int(rows[i, 8])
    return AgentHeader(
        x, y, yaw, length, width, sensor_count, object_count, rows[i, 7] != 0, own_index
    )


@shared
def write_row(rows: FloatArray, i: int, values: tuple[float, ...]) -> None:
    """Write `values` to the first columns of row `i`."""
    for column in range(len(values)):
        rows[i, column] = values[column]


@shared
def get_agent_end(rows: FloatArray, i: int) -> int:
    """Return the index of the row that follows the agent whose header is row `i`."""
    header = read_header(rows, i)
    return i + 1 + header.sensor_count + header.object_count
