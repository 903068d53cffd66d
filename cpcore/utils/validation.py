"""Argument checks. Each error names the argument, the expected value and the actual one."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpcore.utils.jit import kernel

FloatArray = NDArray[np.float64]


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False
) -> float:
    """Return a finite float from `low` to `high`; `strict` excludes the bounds themselves."""
    if type(value) is float and low < value < high:
        return value
    if isinstance(value, np.ndarray) or hasattr(value, "dims"):
        value = value.item() if value.ndim == 0 else value
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    result = float(value)
    if not low <= result <= high or (strict and result in (low, high)):
        above, below = ("above", "below") if strict else ("at least", "at most")
        limits = (above, low), (below, high)
        bounds = [f"{relation} {bound:g}" for relation, bound in limits if math.isfinite(bound)]
        raise ValueError(f"{name} must be {' and '.join(bounds)}, got {value}")
    return result


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Return an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    check_number(name, value, low, high)
    return int(value)


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_instance(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise ValueError(f"{name} must be a {expected.__name__}, got {type(value).__name__}")


def check_choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def to_tuple(value: Any) -> tuple[Any, ...]:
    """Return the elements of an argument that is one value or several. A string is one value."""
    if hasattr(value, "dims"):  # An xarray coordinate, whose elements would be arrays.
        value = value.to_numpy().tolist()
    return tuple(value) if np.iterable(value) and not isinstance(value, str) else (value,)


def check_array(name: str, value: ArrayLike, shape: tuple[int, ...]) -> FloatArray:
    """Return a finite float64 copy of `value`. A leading -1 in `shape` allows any length."""
    result = _convert_array(name, value)
    if result.shape == (0,) and shape[0] <= 0:
        result = result.reshape(0, *shape[1:])
    if result.shape != shape and not (
        shape[0] == -1 and result.ndim == len(shape) and result.shape[1:] == shape[1:]
    ):
        expected = str(shape).replace("-1", "n")
        raise ValueError(f"{name} must have shape {expected}, got {result.shape}")
    if result.size and not _is_finite(result.ravel()):
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return result


def check_boxes(name: str, value: ArrayLike) -> FloatArray:
    """Return (n, 5) boxes: x, y, yaw, length, width."""
    result = check_array(name, value, (-1, 5))
    if len(result) and _has_negative_size(result):
        raise ValueError(f"{name} has a negative length or width: {result[:, 3:].min()}")
    return result


def check_obstacles(name: str, value: ArrayLike) -> FloatArray:
    """Return (n, 5) boxes, or (n, 6) boxes with their heights. An unknown height is infinity."""
    result = _convert_array(name, value)
    if result.shape[1:] != (6,):
        return check_boxes(name, result)
    check_boxes(name, result[:, :5])
    if not (result[:, 5] >= 0).all():
        raise ValueError(f"{name} must have heights of at least 0, got {result[:, 5].min():g}")
    return result


def check_covariance(name: str, value: ArrayLike, shape: tuple[int, ...]) -> FloatArray:
    """Return one symmetric, positive semi-definite matrix, or a stack of them."""
    result = check_array(name, value, shape)
    if result.any():
        tolerance = 1e-6 * np.abs(result).max()  # Accepts values rounded to float32.
        if np.abs(result - result.swapaxes(-1, -2)).max() > tolerance:
            raise ValueError(f"{name} must be symmetric and positive semi-definite")
        if (lowest := np.linalg.eigvalsh(result).min()) < -tolerance:
            raise ValueError(f"{name} must be positive semi-definite, has eigenvalue {lowest:g}")
    return result


def _convert_array(name: str, value: ArrayLike) -> FloatArray:
    try:
        return np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error


# On small arrays, NumPy's reductions take longer than computing a field of view.
@kernel
def _is_finite(values: FloatArray) -> bool:
    finite = True
    for i in range(len(values)):
        finite &= abs(values[i]) < math.inf
    return finite


@kernel
def _has_negative_size(boxes: FloatArray) -> bool:
    negative = False
    for i in range(len(boxes)):
        negative |= min(boxes[i, 3], boxes[i, 4]) < 0
    return negative
