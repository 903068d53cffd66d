"""The pose, sensors and detections of one agent at one time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from cpcore.datatypes.layouts import pack_agent, pack_objects
from cpcore.datatypes.objects import check_scores
from cpcore.datatypes.sensor import Sensor
from cpcore.utils import validation
from cpcore.utils.display import render_html
from cpcore.utils.validation import FloatArray

Agent = int | str

# The kinds of road user, with the length and width (m) to assume when none is known.
DEFAULT_SIZES = {
    "car": (4.5, 1.8),
    "truck": (8.0, 2.5),
    "bus": (12.0, 2.5),
    "motorcycle": (2.2, 0.8),
    "bicycle": (1.8, 0.6),
    "pedestrian": (0.6, 0.6),
    "unknown": (1.0, 1.0),
}
KINDS = tuple(DEFAULT_SIZES)
DEFAULT_HEIGHTS = dict(zip(KINDS, (1.5, 3.5, 3.2, 1.5, 1.7, 1.7, 1.5), strict=True))  # m
PER_OBJECT_FIELDS = (
    "objects",
    "object_velocities",
    "object_covariances",
    "object_ages",
    "object_kinds",
    "object_ids",
    "object_scores",
    "object_elevations",
    "object_heights",
)


@dataclass(frozen=True, eq=False)
class Report:
    """An agent's pose, sensors and objects in world coordinates, so all share its pose error.

    Arrays are copied and read-only. `complete=False` means that objects may be omitted, so the
    report gives no evidence of free space.
    """

    agent: Agent
    time: float  # s
    pose: FloatArray  # (3,) x, y, yaw of the centre of the agent's box
    covariance: FloatArray = field(default_factory=lambda: np.zeros((3, 3)))  # of the pose
    sensors: Sequence[Sensor] = ()
    objects: FloatArray = field(default_factory=lambda: np.zeros((0, 5)))  # (n, 5) boxes
    size: tuple[float, float] | None = None  # length, width; None is a roadside unit
    velocity: FloatArray | None = None  # (2,) m/s over ground
    object_velocities: FloatArray | None = None  # (n, 2) m/s over ground
    object_covariances: FloatArray | None = None  # (n, 2, 2) excluding the pose's error
    object_ages: FloatArray | None = None  # (n,) s by which each measurement precedes `time`
    object_kinds: np.ndarray | None = None  # (n,) strings, usually from KINDS
    object_ids: np.ndarray | None = None  # (n,) integers, local to this agent
    complete: bool = True
    object_scores: FloatArray | None = None  # (n,) the detector's confidence in [0, 1]
    object_elevations: FloatArray | None = None  # (n,) m, z of each box's centre
    object_heights: FloatArray | None = None  # (n,) m

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Integral | str):
            raise ValueError(f"agent must be an int or a string, got {self.agent!r}")
        sensors = validation.to_tuple(self.sensors)
        if not all(isinstance(sensor, Sensor) for sensor in sensors):
            raise ValueError(f"sensors must be a list of Sensor, got {self.sensors!r}")
        objects = validation.check_boxes("objects", self.objects)
        values: dict[str, Any] = {
            "agent": str(self.agent) if isinstance(self.agent, str) else int(self.agent),
            "time": validation.check_number("time", self.time),
            "pose": validation.check_array("pose", self.pose, (3,)),
            "covariance": validation.check_covariance("covariance", self.covariance, (3, 3)),
            "sensors": sensors,
            "objects": objects,
            "complete": bool(self.complete),
        }
        n = len(objects)
        for name, check, shape in (
            ("size", _validate_size, (2,)),
            ("velocity", validation.check_array, (2,)),
            ("object_velocities", validation.check_array, (n, 2)),
            ("object_covariances", validation.check_covariance, (n, 2, 2)),
            ("object_ages", validation.check_array, (n,)),
            ("object_kinds", _validate_labels, (n,)),
            ("object_ids", _validate_labels, (n,)),
            ("object_scores", check_scores, (n,)),
            ("object_elevations", validation.check_array, (n,)),
            ("object_heights", _validate_heights, (n,)),
        ):
            if (value := getattr(self, name)) is not None:
                values[name] = check(name, value, shape)
        self._set_fields(values)

    def _set_fields(self, values: dict[str, Any]) -> None:
        for value in values.values():
            if type(value) is np.ndarray:
                value.setflags(write=False)
        vars(self).update(values)

    def replace_unchecked(self, **changes: Any) -> "Report":
        """Return a copy with `changes`, which are neither validated nor copied, for inner loops.

        `dataclasses.replace` validates them.
        """
        report = object.__new__(Report)
        vars(report).update(vars(self))
        vars(report).pop("packed", None)
        report._set_fields(changes)
        return report

    def select(self, index: Any) -> "Report":
        """Return the same report with only the objects that a mask or an index array selects."""
        present = [name for name in PER_OBJECT_FIELDS if getattr(self, name) is not None]
        return self.replace_unchecked(**{name: getattr(self, name)[index] for name in present})

    def _repr_html_(self) -> str:
        return render_html("render_report", self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and all(
            np.array_equal(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)
        )

    def __hash__(self) -> int:
        return hash((self.agent, self.time))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_fields(state)

    @cached_property
    def packed(self) -> bytes:
        """The report in the layout of `datatypes.layouts`, for kernels and as a sort key."""
        agent = pack_agent(self.pose, self.size, self.sensors, len(self.objects), self.complete)
        return agent + pack_objects(self.objects, self.object_heights)


def _validate_size(name: str, value: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    return tuple(
        validation.check_number(name, side, 0)
        for side in validation.check_array(name, value, shape)
    )


def _validate_heights(name: str, value: Any, shape: tuple[int, ...]) -> FloatArray:
    heights = validation.check_array(name, value, shape)
    if len(heights) and heights.min() < 0:
        raise ValueError(f"{name} must be at least 0, got {heights.min():g}")
    return heights


def _validate_labels(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    labels = np.array(value)
    if labels.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, one per object, got {labels.shape}")
    return labels
