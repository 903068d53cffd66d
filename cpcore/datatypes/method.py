"""The settings of a fusion method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.layouts import PackedModel
from cpcore.datatypes.report import Report
from cpcore.datatypes.sensor import Sensor, check_sensor_model
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray

RULES = "log_odds", "overwrite", "dempster_shafer", "late_fusion"
ROBUST_COMPONENTS = "align", "soft", "track", "trust"


@dataclass(frozen=True)
class Method:
    """How reports are fused. The defaults are the paper's method."""

    dilation: float = 0.25  # m added to each side of a reported object; with `soft`, at most this
    p_occupied: float = 0.7  # The inverse sensor model of sensors that state none.
    p_free: float = 0.3
    max_age: float = 1.0  # s; older reports are dropped
    rule: str = "log_odds"  # How the evidence on a cell combines: one of RULES.

    # Beyond the paper. Each component works alone; `Method.robust()` has all four.
    align: bool = False  # Correct the poses with the objects that agents have in common.
    soft: bool = False  # Rasterize each object once, spread by its uncertainty.
    track: bool = False  # Track objects from step to step, and move reports to one time.
    trust: bool = False  # Lower the weight of flagged agents.
    memory: float = 2.0  # s for which an undetected track is kept
    detection_sigma: float = 0.2  # m per axis, for objects that state no covariance
    miss_rate: float = 0.02  # The prior probability of missing an unoccluded object.

    def __post_init__(self) -> None:
        vars(self).update(
            dilation=validation.check_number("dilation", self.dilation, 0),
            p_occupied=check_sensor_model("p_occupied", self.p_occupied, 0.5, 1),
            p_free=check_sensor_model("p_free", self.p_free, 0, 0.5),
            max_age=validation.check_number("max_age", self.max_age, 0),
            rule=validation.check_choice("rule", self.rule, RULES),
            memory=validation.check_number("memory", self.memory, 0, 60, strict=True),
            detection_sigma=validation.check_number(
                "detection_sigma", self.detection_sigma, 0, 1e3
            ),
            miss_rate=validation.check_number("miss_rate", self.miss_rate, 0, 1),
        )
        for name in ROBUST_COMPONENTS:
            vars(self)[name] = validation.check_bool(name, getattr(self, name))
        if self.soft and self.rule != "log_odds":
            raise ValueError(f"rule {self.rule!r} combines votes per cell, so it needs soft=False")
        if self.rule == "late_fusion" and self.is_extended:
            raise ValueError("rule 'late_fusion' needs align, soft, track and trust to be False")

    @classmethod
    def robust(cls, **changes: Any) -> "Method":
        """Return the method with all four components and a sharp inverse sensor model."""
        method = cls(align=True, soft=True, track=True, trust=True, p_occupied=0.99, p_free=0.03)
        return replace(method, **changes)

    @property
    def model(self) -> PackedModel:
        """The fields that the rasterizer reads."""
        return self.dilation, self.p_occupied, self.p_free

    @property
    def is_extended(self) -> bool:
        """Whether any component beyond the paper is enabled."""
        return self.align or self.soft or self.track or self.trust

    @property
    def is_plain(self) -> bool:
        """Whether this sums log odds over the unmodified reports, which a sweep can batch."""
        return self.rule == "log_odds" and not self.is_extended

    def get_inverse_sensor_model(self, sensors: Sequence[Sensor]) -> tuple[float, float]:
        """Return the highest `p_occupied` and the lowest `p_free` of `sensors`."""
        occupied = [sensor.p_occupied or self.p_occupied for sensor in sensors]
        free = [sensor.p_free or self.p_free for sensor in sensors]
        return max(occupied or [self.p_occupied]), min(free or [self.p_free])

    def get_inverse_sensor_models(self, reports: Sequence[Report]) -> FloatArray:
        """Return the `p_occupied` and `p_free` (2, reports) of each agent's best sensor."""
        models = [self.get_inverse_sensor_model(report.sensors) for report in reports]
        return np.array(models).reshape(-1, 2).T

    def get_log_odds(self, sensors: Sequence[Sensor]) -> tuple[float, float]:
        """Return `get_inverse_sensor_model` as log odds."""
        occupied, free = self.get_inverse_sensor_model(sensors)
        return math.log(occupied / (1 - occupied)), math.log(free / (1 - free))


class CustomMethod(Protocol):
    """A user's method. It returns probabilities, an `ObjectList`, a `FusionResult` or a `Fused`."""

    def __call__(
        self,
        grid: Grid,
        reports: list[Report],
        *,
        obstacles: FloatArray,
        time: float,
        previous: Any,
    ) -> Any: ...


NAMED_METHODS = {
    "paper": Method(),
    "robust": Method.robust(),
    "overwrite": Method(rule="overwrite"),
    "dempster_shafer": Method(rule="dempster_shafer"),
    "late_fusion": Method(rule="late_fusion"),
}


def resolve_method(method: str | Method | CustomMethod) -> Method | CustomMethod:
    """Return the method that a name denotes, or `method` itself if it is valid."""
    if isinstance(method, str):
        return (
            NAMED_METHODS.get(method)
            or NAMED_METHODS[validation.check_choice("method", method, tuple(NAMED_METHODS))]
        )
    if isinstance(method, Method) or callable(method):
        return method
    raise ValueError(f"method must be a name, a Method or a function, got {method!r}")
