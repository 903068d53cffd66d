"""The objects of one frame, as a fusion method estimates them."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from cpcore.utils import validation
from cpcore.utils.validation import FloatArray

BOX_COLUMNS = "x", "y", "yaw", "length", "width"
NO_ID = -1  # The id of an object that belongs to no track.


@dataclass(frozen=True, eq=False, init=False)
class ObjectList:
    """n boxes in the frame of the reports, with existence probabilities and track ids.

    Only `boxes` is required. Scores default to 1, ids to `NO_ID`, kinds to "unknown", and the other
    fields to NaN, which means unknown. Arrays are copied and read-only.
    """

    boxes: FloatArray  # (n, 5) x, y, yaw, length, width
    scores: FloatArray  # (n,) probability that the object exists
    ids: NDArray[np.int64]  # (n,) unique within a frame, and constant along a track
    velocities: FloatArray  # (n, 2) m/s
    covariances: FloatArray  # (n, 2, 2) m², of the position
    kinds: np.ndarray  # (n,) strings, usually from KINDS
    elevations: FloatArray  # (n,) m, z of the box's centre
    heights: FloatArray  # (n,) m

    def __init__(
        self,
        boxes: ArrayLike = (),
        scores: ArrayLike | None = None,
        ids: ArrayLike | None = None,
        velocities: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
        kinds: ArrayLike | None = None,
        elevations: ArrayLike | None = None,
        heights: ArrayLike | None = None,
    ) -> None:
        boxes = validation.check_boxes("boxes", boxes)
        n = len(boxes)
        arrays = {
            "boxes": boxes,
            "scores": np.ones(n) if scores is None else check_scores("scores", scores, (n,)),
            "ids": _check_ids(ids, n),
            "velocities": _fill_field("velocities", velocities, (n, 2), np.nan),
            "covariances": _fill_field("covariances", covariances, (n, 2, 2), np.nan),
            "kinds": _fill_field("kinds", kinds, (n,), "unknown"),
            "elevations": _fill_field("elevations", elevations, (n,), np.nan),
            "heights": _fill_field("heights", heights, (n,), np.nan),
        }
        self.__setstate__(arrays)

    def __setstate__(self, arrays: dict[str, np.ndarray]) -> None:
        for array in arrays.values():
            array.setflags(write=False)
        vars(self).update(arrays)

    @classmethod
    def from_arrays(cls, **arrays: np.ndarray) -> "ObjectList":
        """Build a list from all eight fields, without validating or copying them."""
        objects = object.__new__(cls)
        objects.__setstate__(arrays)
        return objects

    def replace_unchecked(self, **arrays: np.ndarray) -> "ObjectList":
        """Return a copy with the given fields replaced, without validating or copying them."""
        return self.from_arrays(**vars(self) | arrays)

    def select(self, index: Any) -> "ObjectList":
        """Return the objects that a mask, a slice or an index array selects."""
        return self.from_arrays(**{name: array[index] for name, array in vars(self).items()})

    def __len__(self) -> int:
        return len(self.boxes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectList) and all(
            np.array_equal(getattr(self, f.name), getattr(other, f.name), f.name != "kinds")
            for f in fields(self)
        )

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row per object, in SI units."""
        return pd.DataFrame(
            {
                "id": self.ids,
                "kind": self.kinds,
                "score": self.scores,
                **dict(zip(BOX_COLUMNS, self.boxes.T, strict=True)),
                "z": self.elevations,
                "height": self.heights,
                "vx": self.velocities[:, 0],
                "vy": self.velocities[:, 1],
                "covariance_xx": self.covariances[:, 0, 0],
                "covariance_xy": self.covariances[:, 0, 1],
                "covariance_yy": self.covariances[:, 1, 1],
            }
        )

    def _repr_html_(self) -> str:
        return self.to_dataframe().to_html(max_rows=30, float_format="{:.2f}".format, index=False)


def check_scores(name: str, value: ArrayLike, shape: tuple[int, ...]) -> FloatArray:
    """Return a float64 copy of `value`, whose elements must be in [0, 1]."""
    scores = validation.check_array(name, value, shape)
    if len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {scores.min():g} to {scores.max():g}")
    return scores


def _fill_field(name: str, value: Any, shape: tuple[int, ...], default: Any) -> np.ndarray:
    """Return a copy of `value` in the type of `default`, which fills the field if it is None."""
    if value is None:
        return np.full(shape, default)
    try:
        array = np.array(value, dtype=type(default))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if array.shape != shape and (array.size or shape[0]):
        raise ValueError(f"{name} must have shape {shape}, one row per box, got {array.shape}")
    return array.reshape(shape)


def _check_ids(value: ArrayLike | None, count: int) -> NDArray[np.int64]:
    ids = _fill_field("ids", value, (count,), NO_ID)
    if value is not None and count and not np.array_equal(ids, np.asarray(value)):
        raise ValueError(f"ids must be integers, got {np.asarray(value)[:5]}")
    values, counts = np.unique(ids[ids != NO_ID], return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"ids must be unique within a frame, got {values[counts > 1][0]} twice")
    return ids
