"""Expand swept settings into variants, and reject the settings that would have no effect."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Real
from typing import Any

import numpy as np

from cpcore.datatypes.grid import Grid
from cpcore.study.arguments import validate_axis_values
from cpcore.study.settings import Settings
from cpcore.utils import validation

SETTING_FIELDS = {each.name: each for each in fields(Settings)}
SEQUENCE_SETTINGS = "grid_center", "sensors", "roadside", "roadside_sensors", "faults"
PRESETS = Settings(), Settings.realistic()

SweptSettings = dict[str, dict[Any, Any]]  # By setting, each value under its label.


def expand_variants(
    settings: Settings, changes: dict[str, Any]
) -> tuple[SweptSettings, list[Settings]]:
    """Return the `changes` that add a dimension, and the `Settings` of each combination."""
    swept, changes = {}, changes.copy()
    for name, value in changes.items():
        if name not in SETTING_FIELDS:
            hint = {"method": "fusion", "seed": "seeds"}.get(name) or ", ".join(SETTING_FIELDS)
            raise ValueError(f"{name} is no argument of sweep and no setting; did you mean {hint}?")
        if isinstance(value, Iterator):
            changes[name] = list(value)
        if _is_swept(name, changes[name]):
            swept[name] = _label_values(name, changes[name])
    variants = [
        replace(settings, **changes | dict(zip(swept, values, strict=True)))
        for values in itertools.product(*(each.values() for each in swept.values()))
    ]
    for name, requirement in (
        ("roadside_sensors", "roadside"),
        ("gnss_white_fraction", "gnss_correlation_time"),
    ):
        if name in swept and not any(getattr(each, requirement) for each in variants):
            raise ValueError(f"sweeping {name} has no effect unless {requirement} is set")
    return swept, variants


def _validate_setting(name: str, value: Any) -> Any:
    return SETTING_FIELDS[name].metadata["check"](name, value)


def _is_valid_setting(name: str, value: Any) -> bool:
    try:
        _validate_setting(name, value)
    except ValueError:
        return False
    return True


def _is_swept(name: str, value: Any) -> bool:
    """Return whether `value` is several values of the setting `name`."""
    if isinstance(value, str) or callable(value) or not np.iterable(value):
        return False
    if isinstance(value, Mapping):
        return True
    # Of pose_error, only a tuple is the pair (m, rad); a list is several σ of position.
    if name in SEQUENCE_SETTINGS or (name == "pose_error" and isinstance(value, tuple)):
        has_sequences = all(item is None or np.iterable(item) for item in value)
        has_valid_items = has_sequences and all(_is_valid_setting(name, item) for item in value)
        return has_valid_items and not _is_valid_setting(name, value)
    return True


def _label_values(name: str, values: Iterable[Any]) -> dict[Any, Any]:
    """Label each value by its key, by itself, by its function's name, or else by its index."""
    items = list(values.values() if isinstance(values, Mapping) else values)
    checked = [_validate_setting(name, item) for item in items]
    labels: list[Any]
    if isinstance(values, Mapping):
        labels = list(values)
    elif name == "pose_error" and all(isinstance(item, Real) for item in items):
        labels = [position_sigma for position_sigma, _ in checked]
    elif name in ("detector", "gnss_model"):
        labels = [
            getattr(item, "__name__", f"model {index + 1}")
            if callable(item)
            else item or "built-in"
            for index, item in enumerate(checked)
        ]
    elif name in (*SEQUENCE_SETTINGS, "pose_error"):
        labels = list(range(len(items)))
    else:
        none_label = math.inf if name == "radio_range" else math.nan
        labels = [none_label if item is None else item for item in checked]
    validate_axis_values(name, labels, lambda _, label: label)
    return dict(zip(labels, checked, strict=True))


def reject_ignored_settings(
    variants: Sequence[Settings], grid: Grid | None = None, has_placement: bool = True
) -> None:
    """Raise for an overridden setting, unless it has the value of a preset in all `variants`."""
    overrides = [_find_overrides(settings, has_placement) for settings in variants]
    causes = {
        name: cause
        for name, cause in overrides[0].items()
        if all(name in each for each in overrides)
    }
    if grid is not None:
        validation.check_instance("grid", grid, Grid)
        for settings in variants:
            is_consistent = {
                "grid_size": grid.size == settings.grid_size,
                "cell_size": grid.cells == round(grid.size / settings.cell_size),
                "grid_center": grid.center == settings.grid_center,
            }
            causes |= {name: "grid" for name in is_consistent if not is_consistent[name]}
    for name, cause in causes.items():
        values = {getattr(settings, name) for settings in variants}
        if not any(values == {getattr(preset, name)} for preset in PRESETS):
            raise ValueError(f"{name} has no effect, because {cause} overrides it: remove one")


def _find_overrides(settings: Settings, has_placement: bool) -> dict[str, str]:
    """Return the overriding argument of each setting that has no effect."""
    overrides = {} if has_placement else {"placement": "connected or penetration_rate"}
    if settings.sensors:
        overrides |= dict.fromkeys(("sensor_range", "sensor_fov"), "sensors")
    if callable(settings.detector):
        names = ["min_visible", "miss_rate", "heading_error", "size_error"]
        names += [] if settings.false_positives else ["position_error", "velocity_error"]
        overrides |= dict.fromkeys(names, "the custom detector")
    if settings.gnss_model is not None:
        names = ["gnss_correlation_time", "gnss_white_fraction", "gnss_shared_fraction"]
        overrides |= dict.fromkeys(names, "gnss_model")
    return overrides
