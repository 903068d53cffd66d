"""Calling a user's fusion method, and validating what it returns."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpcore.datatypes.flag import Flag
from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import CustomMethod
from cpcore.datatypes.objects import NO_ID, ObjectList
from cpcore.datatypes.report import Agent
from cpcore.perception.fusion.object_history import ObjectHistory
from cpcore.perception.result import Fused
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray


@dataclass(frozen=True, eq=False)
class FusionResult:
    """What a custom method may return instead of an array. It needs `probability` or `objects`."""

    probability: ArrayLike | None = None  # (cells, cells); by default `objects` are rasterized
    objects: ObjectList | None = None  # By default the reported boxes, scored by `probability`.
    poses: Mapping[Agent, ArrayLike] | None = None  # The corrected (x, y, yaw) of any agents.
    flags: Sequence[Flag] | None = None  # By default the paper's indicators.
    state: Any = None  # The next call receives it as `previous.state`.


def call_custom_method(method: CustomMethod, inputs: Fused, previous: Fused | None) -> Fused:
    """Call `method` on the reports of the unevaluated result `inputs`, and return its result."""
    returned = method(
        inputs.grid,
        list(inputs.reports),
        obstacles=inputs.obstacles.copy(),
        time=inputs.time,
        previous=previous,
    )
    try:
        if isinstance(returned, Fused):
            return _adopt_fused(returned, inputs)
        result = returned if isinstance(returned, FusionResult) else FusionResult(returned)
        if isinstance(returned, ObjectList):
            result = FusionResult(objects=returned)
        return _apply_result(result, inputs, previous)
    except ValueError as error:
        name = getattr(method, "__name__", repr(method))
        raise ValueError(f"method {name} {error}") from error


def _adopt_fused(fused: Fused, inputs: Fused) -> Fused:
    if fused.grid != inputs.grid:
        raise ValueError(f"must return a result on {inputs.grid}, got one on {fused.grid}")
    if inputs.dropped:
        fused = copy.copy(fused)
        fused.dropped += inputs.dropped
    return fused


def _apply_result(result: FusionResult, inputs: Fused, previous: Fused | None) -> Fused:
    if result.probability is None and result.objects is None:
        raise ValueError("must return probabilities or objects, got neither")
    probability = result.probability
    if probability is not None:
        probability = _validate_probability(probability, inputs.grid)
    fused = replace(inputs, given_probability=probability, state=result.state)
    if (objects := result.objects) is not None:
        validation.check_instance("returned objects that", objects, ObjectList)
        if (objects.ids == NO_ID).all():
            last = None if previous is None else previous.history
            fused.history = ObjectHistory(fused.time, objects, fused.method, last)
            objects = fused.history.get_objects()
        fused.given_objects = objects
    for agent, pose in dict(result.poses or {}).items():
        if agent not in fused.poses:
            raise ValueError(f"returned a pose for {agent!r}, which is not in {list(fused.poses)}")
        fused.poses[agent] = validation.check_array(f"returned poses[{agent!r}] that", pose, (3,))
    if result.flags is not None:
        fused.flags = list(result.flags)
        for flag in fused.flags:
            validation.check_instance("returned a flag that", flag, Flag)
    return fused


def _validate_probability(value: ArrayLike, grid: Grid) -> FloatArray:
    try:
        probability = np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"must return an array of probabilities, a FusionResult or a Fused: {error}"
        ) from error
    if probability.shape != grid.shape:
        raise ValueError(f"must return shape {grid.shape}, got {probability.shape}")
    low, high = probability.min(), probability.max()
    if np.isnan(low):
        raise ValueError("returned NaN")
    if low < 0 or high > 1:
        raise ValueError(f"must return values in [0, 1], got {low:g} to {high:g}")
    return probability
