"""Validate the arguments that label a result's dimensions: methods, agents and noise levels."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from cpcore.datatypes.method import CustomMethod, Method, resolve_method
from cpcore.study.settings import validate_fraction
from cpcore.utils import validation

MethodSpec = str | Method | CustomMethod
FusionSpec = MethodSpec | Iterable[MethodSpec] | Mapping[str, MethodSpec]


def validate_axis_values[Value](
    name: str, values: Any, check: Callable[[str, Any], Value]
) -> tuple[Value, ...]:
    """Validate one value or several as the labels of a dimension."""
    result = tuple(check(name, value) for value in validation.to_tuple(values))
    if not result or len(set(result)) < len(result):
        raise ValueError(
            f"{name} must hold at least one value and no duplicate, got {list(result)}"
        )
    return result


def validate_agent_counts(agents: Any, min_count: int = 1) -> tuple[int, ...]:
    check = partial(validation.check_integer, low=min_count, high=10_000)
    return validate_axis_values("agents", agents, check)


def validate_penetration_rates(rates: Any, agents: Any) -> tuple[float, ...]:
    if agents is not None:
        raise ValueError(
            f"penetration_rate replaces agents, so agents must be None, got {agents!r}"
        )
    return validate_axis_values("penetration_rate", rates, validate_fraction)


def validate_noise_levels(noise: Any) -> tuple[float, ...]:
    return validate_axis_values("noise", noise, partial(validation.check_number, low=0, high=1e4))


def resolve_methods(fusion: FusionSpec) -> dict[str, Method | CustomMethod]:
    """Label each method by its key, its name, or its index in the list."""
    if isinstance(fusion, Mapping):
        pairs = [(str(name), method) for name, method in fusion.items()]
    else:
        is_single = isinstance(fusion, str) or not isinstance(fusion, Iterable)
        methods: Any = [fusion] if is_single else fusion
        pairs = [
            (each if isinstance(each, str) else getattr(each, "__name__", f"method {i + 1}"), each)
            for i, each in enumerate(methods)
        ]
    validate_axis_values("fusion", [name for name, _ in pairs], lambda _, name: name)
    return {name: resolve_method(method) for name, method in pairs}
