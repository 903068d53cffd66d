"""A sensor's coverage and inverse sensor model."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cpcore.utils import validation


@dataclass(frozen=True)
class Sensor:
    """A sector from `min_range` to `range` metres, with the full opening angle `fov` in radians.

    `mount` is (forward, left, yaw) from the centre of the vehicle's box. `p_occupied` and `p_free`
    are the inverse sensor model: the occupancy probability of a cell that this sensor alone
    classifies as occupied or as free. None takes the fusion method's. With a `height` in metres
    above the ground, the sensor sees over lower occluders; with None, it sees over none.
    """

    range: float = 40.0
    fov: float = 2 * math.pi
    mount: tuple[float, float, float] = (0.0, 0.0, 0.0)
    min_range: float = 0.0
    p_occupied: float | None = None
    p_free: float | None = None
    height: float | None = None

    def __post_init__(self) -> None:
        max_range = validation.check_number("range", self.range, 0, strict=True)
        fov = validation.check_number("fov", self.fov, 0, strict=True)
        if fov > 2 * math.pi + 1e-6:
            raise ValueError(f"fov is in radians, at most 2π, got {fov:g}; use np.radians({fov:g})")
        mount = (*self.mount, 0.0) if np.shape(self.mount) == (2,) else self.mount
        vars(self).update(
            range=max_range,
            fov=min(fov, 2 * math.pi),
            mount=tuple(validation.check_array("mount", mount, (3,)).tolist()),
            min_range=validation.check_number("min_range", self.min_range, 0, max_range),
        )
        if self.p_occupied is not None:
            vars(self)["p_occupied"] = check_sensor_model("p_occupied", self.p_occupied, 0.5, 1)
        if self.p_free is not None:
            vars(self)["p_free"] = check_sensor_model("p_free", self.p_free, 0, 0.5)
        if self.height is not None:
            vars(self)["height"] = validation.check_number("height", self.height, 0, strict=True)

    @cached_property
    def packed(self) -> tuple[float, ...]:
        """The fields of a `layouts.SensorSpec`."""
        optional = self.p_occupied or 0.0, self.p_free or 0.0, self.height or 0.0
        return *self.mount, self.range, self.fov, self.min_range, *optional


def check_sensor_model(name: str, value: float, low: float, high: float) -> float:
    """Check a probability. It may be 0.5, but not 0 or 1, which no other agent could outweigh."""
    probability = validation.check_number(name, value, low, high)
    return validation.check_number(name, probability, 0, 1, strict=True)
