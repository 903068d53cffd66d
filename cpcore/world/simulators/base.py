"""The interface between the hybrid loop and a traffic simulator."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import get_default_heights
from cpcore.world.timeline import FRAME_RATE, Frame
from cpcore.world.trajectories import wrap_yaw

STEP_LENGTH = 1 / FRAME_RATE  # s
SITE_RADIUS = 120.0  # m from the site's centre within which road users and obstacles are read
Row = tuple[str, str, Any, Any]  # actor, kind, box, velocity


@dataclass(frozen=True, eq=False)
class Site:
    """The simulated location. `radii` are those of its roundabout's lanes, if it has one."""

    center: tuple[float, float]
    radii: tuple[float, ...] = ()  # m
    clockwise: bool = False
    obstacles: FloatArray = field(default_factory=lambda: np.zeros((0, 5)))
    lanes: FloatArray = field(default_factory=lambda: np.zeros((0, 2)))  # centre lines


class Simulator(ABC):
    """Simulated traffic around one externally controlled vehicle, the twin."""

    name = "custom"
    own_clock = False  # Whether another client advances it, which forces real-time pacing.

    @abstractmethod
    def open(self, seed: int = 0) -> AbstractContextManager[Site]:
        """Start the simulation, and release its resources on exit, also after an error."""

    @abstractmethod
    def step(self, twin: Frame) -> Frame:
        """Move the single actor of `twin`, advance 0.1 s, and return all actors with the twin."""


def with_twin(twin: Frame, others: Iterable[Row]) -> Frame:
    """Return a frame of the unchanged `twin` and of (actor, kind, box, velocity) rows.

    A box may have the height as a sixth value; otherwise the height follows from the kind.
    """
    name = twin.actors[0]
    rows = [(f"{row[0]} (virtual)", *row[1:]) if row[0] == name else row for row in others]
    rows.append((name, twin.kinds[0], (*twin.boxes[0], twin.heights[0]), twin.velocities[0]))
    actors, kinds, boxes, velocities = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
    heights = get_default_heights(kinds)
    heights[[len(box) > 5 for box in boxes]] = [box[5] for box in boxes if len(box) > 5]
    footprints = np.array([box[:5] for box in boxes], dtype=float)
    footprints[:, 2] = wrap_yaw(footprints[:, 2])
    return Frame(
        twin.time, actors, np.array(kinds), footprints, np.array(velocities, float), heights
    )


def fit_circle(points: FloatArray) -> tuple[FloatArray, float]:
    """Return the centre and mean radius of the algebraic least-squares fit to (n, 2) points."""
    mean = points.mean(axis=0)
    local = points - mean
    design = np.column_stack([2 * local, np.ones(len(local))])
    center = np.linalg.lstsq(design, (local**2).sum(axis=1))[0][:2]
    return mean + center, float(np.hypot(*(local - center).T).mean())
