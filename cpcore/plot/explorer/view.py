"""The state of the explorer's controls."""

import dataclasses
from typing import Any

from cpcore.utils import validation
from cpcore.world.faults import FAULT_KINDS

Point = tuple[float, float]

LAYERS = "probability", "reliability", "conflicts", "errors", "agent"
OVERLAYS = "truth", "objects", "tracks", "ellipses", "names"
MAX_ZOOM = 16


@dataclasses.dataclass(frozen=True)
class View:
    """The simulated experiment, and how it is drawn. Agents are numbered from 1, the ego."""

    time: float  # s
    fusion: tuple[str, ...]  # one method, or two side by side
    agents: int = 6
    noise: float = 2.0  # m, the GNSS σ per axis
    latency: float = 0.0  # s
    loss: float = 0.0
    realistic: bool = False  # the detector and GNSS drift of `Settings.realistic`
    fault: str | None = None
    faulty: int = 2  # the agent that has the fault

    layer: str = "probability"
    viewer: int = 1  # the agent whose evidence the layer "agent" shows
    truth: bool = True
    objects: bool = False
    tracks: bool = True
    ellipses: bool = True
    names: bool = True
    zoom: int = 1
    cell: Point | None = None  # the point to explain and to zoom in on

    def __post_init__(self) -> None:
        vars(self).update(
            time=validation.check_number("time", self.time),
            agents=validation.check_integer("agents", self.agents, 1, 1000),
            noise=validation.check_number("noise", self.noise, 0, 1e4),
            latency=validation.check_number("latency", self.latency, 0, 60),
            loss=validation.check_number("loss", self.loss, 0, 1),
            faulty=validation.check_integer("faulty", self.faulty, 1, 1000),
            layer=validation.check_choice("layer", self.layer, LAYERS),
            viewer=validation.check_integer("viewer", self.viewer, 1, 1000),
            zoom=validation.check_integer("zoom", self.zoom, 1, MAX_ZOOM),
        )
        if self.fault is not None:
            validation.check_choice("fault", self.fault, FAULT_KINDS)
        if self.cell is not None:
            vars(self)["cell"] = tuple(validation.check_array("cell", self.cell, (2,)).tolist())
        for name in "realistic", *OVERLAYS:
            vars(self)[name] = validation.check_bool(name, getattr(self, name))

    def replace(self, **changes: Any) -> "View":
        """Return a copy with `changes`."""
        if unknown := sorted(changes.keys() - vars(self)):
            raise ValueError(f"there is no control {unknown[0]!r}, only {', '.join(vars(self))}")
        return dataclasses.replace(self, **changes)

    @property
    def experiment(self) -> tuple[Any, ...]:
        """The values on which the step loop depends, except the time."""
        fault = self.fault and (self.fault, self.faulty)
        return self.fusion, self.agents, self.noise, self.latency, self.loss, self.realistic, fault
