"""Every setting of the simulated world and its scoring, declared once with unit and origin."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from cpcore.datatypes.sensor import Sensor
from cpcore.utils import validation
from cpcore.world.faults import Fault
from cpcore.world.gnss_drift import GnssModel
from cpcore.world.realistic_detector import V2V4REAL_STATISTICS, DetectorModel

Validator = Callable[[str, Any], Any]

validate_positive: Validator = partial(validation.check_number, low=0, strict=True)
validate_non_negative: Validator = partial(validation.check_number, low=0)
validate_fraction: Validator = partial(validation.check_number, low=0, high=1)
validate_count: Validator = partial(validation.check_integer, low=1)


def _allow_choices(*options: str) -> Validator:
    return partial(validation.check_choice, options=options)


def _allow_none(check: Validator) -> Validator:
    return lambda name, value: None if value is None else check(name, value)


def _validate_function(name: str, value: Any, expected: str) -> Any:
    if not callable(value) or isinstance(value, type):
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return value


def _validate_detector(name: str, value: Any) -> Any:
    if isinstance(value, str) and value in ("paper", "realistic"):
        return value
    expected = "'paper', 'realistic' or a function of (frame, visibility, rng)"
    return _validate_function(name, value, expected)


def _validate_gnss_model(name: str, value: Any) -> Any:
    return _validate_function(name, value, "a function of (times, poses, sigma, rng)")


def _validate_point(name: str, value: Any) -> tuple[float, ...]:
    return tuple(validation.check_array(name, value, (2,)).tolist())


def _validate_poses(name: str, value: Any) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, validation.check_array(name, value, (-1, 3)).tolist()))


def _validate_pose_error(name: str, value: Any) -> tuple[float, float]:
    position, heading = _validate_point(name, (value, 0.0) if np.ndim(value) == 0 else value)
    if heading >= 1:
        raise ValueError(f"{name} must be (metres, radians) with a heading below 1, got {value!r}")
    return validate_non_negative(name, position), validate_non_negative(name, heading)


def _validate_radio_range(name: str, value: Any) -> float | None:
    return None if value is None or value == math.inf else validate_non_negative(name, value)


def _validate_sensors(name: str, value: Any) -> tuple[Sensor, ...]:
    sensors = validation.to_tuple(value)
    for sensor in sensors:
        validation.check_instance(name, sensor, Sensor)
    return sensors


def _validate_slot_sensors(name: str, value: Any) -> tuple[tuple[Sensor, ...], ...]:
    return tuple(_validate_sensors(name, slot) for slot in validation.to_tuple(value))


def _validate_faults(name: str, value: Any) -> tuple[Fault, ...]:
    faults = validation.to_tuple(value)
    if not all(isinstance(fault, Fault) for fault in faults):
        raise ValueError(f"{name} must be a list of Fault, got {value!r}")
    return faults


def declare_setting(
    default: Any, check: Validator, unit: str, meaning: str, status: str = "assumed"
) -> Any:
    """Declare a field. Its `status` is "published", "assumed" or "fitted"."""
    metadata = {"check": check, "unit": unit, "meaning": meaning, "status": status}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """The simulated world and its scoring. The defaults are the paper's experiment."""

    grid_size: float = declare_setting(
        70.0, validate_positive, "m", "side length of the grid", "fitted"
    )
    cell_size: float = declare_setting(0.25, validate_positive, "m", "side length of a cell")
    grid_center: tuple[float, float] | None = declare_setting(
        None,
        _allow_none(_validate_point),
        "m",
        "centre of the grid; None is the densest moving traffic",
    )

    sensor_range: float = declare_setting(
        44.0, validate_positive, "m", "range of every agent's sensor", "fitted"
    )
    sensor_fov: float = declare_setting(
        math.radians(190), validate_positive, "rad", "full opening angle of that sensor", "fitted"
    )
    sensors: tuple[tuple[Sensor, ...], ...] = declare_setting(
        (), _validate_slot_sensors, "", "the sensors of each slot, cyclically; replaces that sensor"
    )
    placement: str = declare_setting(
        "spread",
        _allow_choices("spread", "random"),
        "",
        "how vehicles are selected as agents",
        "fitted",
    )
    roadside: tuple[tuple[float, float, float], ...] = declare_setting(
        (), _validate_poses, "m, m, rad", "poses of roadside units, which join every set of agents"
    )
    roadside_sensors: tuple[Sensor, ...] = declare_setting(
        (Sensor(),), _validate_sensors, "", "the sensors of each roadside unit"
    )

    detector: str | DetectorModel = declare_setting(  # noqa: RUF009
        "paper", _validate_detector, "", "the detector model: paper, realistic or a function"
    )
    false_positives: float | None = declare_setting(
        None,
        _allow_none(partial(validation.check_number, low=0, high=100)),
        "",
        "mean number of false positives per agent and frame; None is the detector's own",
    )
    min_visible: float = declare_setting(
        0.4,
        validate_fraction,
        "",
        "visible fraction of its outline above which an object is detected",
        "fitted",
    )
    miss_rate: float = declare_setting(
        0.015, validate_fraction, "", "probability of missing such an object", "fitted"
    )
    position_error: float = declare_setting(
        0.2, validate_non_negative, "m", "σ per axis of a detected position", "fitted"
    )
    heading_error: float = declare_setting(
        0.02, validate_non_negative, "rad", "σ of a detected heading"
    )
    size_error: float = declare_setting(
        0.05, validate_non_negative, "m", "σ of a detected length or width"
    )
    velocity_error: float = declare_setting(
        0.3, validate_non_negative, "m/s", "σ per axis of a detected velocity"
    )

    gnss_correlation_time: float = declare_setting(
        0.0,
        validate_non_negative,
        "s",
        "correlation time of the Gauss-Markov GNSS drift; 0 is white noise",
    )
    gnss_white_fraction: float = declare_setting(
        0.0, validate_fraction, "", "fraction of an agent's own GNSS variance that does not drift"
    )
    gnss_shared_fraction: float = declare_setting(
        0.0,
        validate_fraction,
        "",
        "fraction of the GNSS variance that is a bias shared by all agents",
    )
    gnss_model: GnssModel | None = declare_setting(  # noqa: RUF009
        None,
        _allow_none(_validate_gnss_model),
        "",
        "a function that replaces the built-in GNSS errors",
    )
    particles: int = declare_setting(
        1000, partial(validation.check_integer, low=10), "", "particles per filter"
    )
    speed_sigma: float = declare_setting(
        0.1, validate_non_negative, "m/s", "σ of the measured speed"
    )
    steering_sigma: float = declare_setting(
        0.005, validate_non_negative, "rad", "σ of the measured steering angle"
    )
    warm_up: float = declare_setting(
        10.0, validate_non_negative, "s", "driving that a filter processes before the agent joins"
    )
    pose_error: tuple[float, float] = declare_setting(
        (0.0, 0.0),
        _validate_pose_error,
        "m, rad",
        "σ of a constant error added to each peer's filtered pose and covariance",
    )
    faults: tuple[Fault, ...] = declare_setting(
        (), _validate_faults, "", "faults injected into agents' reports"
    )

    messages: str = declare_setting(
        "reports",
        _allow_choices("reports", "cpm", "cpm_rules"),
        "",
        "message format: reports, complete CPMs, or CPMs under the generation rules",
    )
    latency: float = declare_setting(
        0.0, validate_non_negative, "s", "delay of every message", "published"
    )
    jitter: float = declare_setting(
        0.0, validate_non_negative, "s", "maximum of a uniform additional delay", "published"
    )
    loss: float = declare_setting(
        0.0, validate_fraction, "", "probability that a message is lost", "published"
    )
    duplication: float = declare_setting(
        0.0, validate_fraction, "", "probability that it arrives twice", "published"
    )
    radio_range: float | None = declare_setting(
        None, _validate_radio_range, "m", "range of the radio; None is unlimited", "published"
    )

    frames: int = declare_setting(200, validate_count, "", "frames scored per seed")
    window: int = declare_setting(
        20, validate_count, "", "consecutive 10 Hz frames per scored window"
    )
    run_in: float = declare_setting(
        1.0, validate_non_negative, "s", "unscored start of a window, for links and trackers"
    )
    frame: str = declare_setting(
        "world", _allow_choices("world", "ego"), "", "score against the map, or relative to the ego"
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            vars(self)[each.name] = each.metadata["check"](each.name, getattr(self, each.name))
        Sensor(self.sensor_range, self.sensor_fov)  # Raises for an angle in degrees.

    @classmethod
    def realistic(cls, **changes: Any) -> "Settings":
        """Return the detector fitted to V2V4Real's training split, and assumed GNSS drift."""
        statistics = V2V4REAL_STATISTICS
        values: dict[str, Any] = {
            "detector": "realistic",
            "miss_rate": statistics.miss_rate,
            "position_error": statistics.position_error,
            "heading_error": statistics.heading_error,
            "size_error": statistics.size_error,
            "gnss_correlation_time": 30.0,
            "gnss_white_fraction": 0.05,
            "gnss_shared_fraction": 0.2,
        }
        return cls(**values | changes)

    @property
    def has_white_gnss(self) -> bool:
        """Whether GNSS errors are independent over time and between agents, as in the paper."""
        return not (self.gnss_model or self.gnss_correlation_time or self.gnss_shared_fraction)

    @property
    def is_paper_world(self) -> bool:
        """Whether the detector and the GNSS errors follow the paper's assumptions."""
        return self.detector == "paper" and not self.false_positives and self.has_white_gnss

    @property
    def has_custom_model(self) -> bool:
        return callable(self.detector) or self.gnss_model is not None

    def get_slot_sensors(self, slot: int) -> tuple[Sensor, ...]:
        """Return the sensors of the agent in `slot`; the ego's slot is 0."""
        return self._slot_sensors[slot % len(self._slot_sensors)]

    @cached_property
    def _slot_sensors(self) -> tuple[tuple[Sensor, ...], ...]:
        return self.sensors or ((Sensor(self.sensor_range, self.sensor_fov),),)


def resolve_settings(settings: Settings | None) -> Settings:
    """Return `settings` after validating its type, or the defaults for None."""
    if settings is None:
        return Settings()
    validation.check_instance("settings", settings, Settings)
    return settings
