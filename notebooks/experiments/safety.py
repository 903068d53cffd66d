"""A pedestrian steps out from behind a bus: how early does an approaching car detect them?

The car drives east along y = 0 at a steady speed, past a bus that stands at the kerb. At time 0 the
pedestrian leaves the kerb, just beyond the bus, and walks north along x = 0 into the car's path.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import Method
from cpcore.datatypes.report import DEFAULT_SIZES
from cpcore.study.arguments import FusionSpec, resolve_methods, validate_noise_levels
from cpcore.study.loop import Outcome
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.sweep import serialize_for_json
from cpcore.utils import validation
from cpcore.utils.parallel import map_on_processes
from cpcore.utils.random_streams import create_rng
from cpcore.utils.validation import FloatArray
from cpcore.version import __version__
from cpcore.world.scene import make_scene
from cpcore.world.timeline import FRAME_RATE

KERB_Y = -4.6  # m, the y at which the pedestrian starts
BUS_Y = -3.25  # m, the y of the bus's centre
ROADSIDE_POSE = (6.0, 6.0, 0.0)  # the roadside unit's pose, across the street
GRID = Grid(16.0, 64)  # Only the crossing is evaluated.
DETECTION_RADIUS = 1.0  # m from the pedestrian within which an occupied cell counts
CONFIRMATION_FRAME_COUNT = 3  # consecutive frames that switch the alarm on or off
LEAD_TIME = 2.0  # s of scene before time 0


@dataclass(frozen=True)
class Encounter:
    """One approach, timed so that without braking the car hits the pedestrian."""

    speed: float  # m/s of the car
    walking_speed: float  # m/s of the pedestrian
    gap: float  # m from the front of the bus to the pedestrian's path
    impact_offset: float  # m left of the middle of the car's bumper

    @classmethod
    def sample(cls, seed: int) -> "Encounter":
        """Sample 30 to 50 km/h, 1 to 2.5 m/s, a gap of 2 to 3 m, and any point of the bumper."""
        low, high = (30 / 3.6, 1.0, 2.0, -0.9), (50 / 3.6, 2.5, 3.0, 0.9)
        return cls(*create_rng(seed, "encounter").uniform(low, high).tolist())

    @property
    def impact_time(self) -> float:
        """The seconds from leaving the kerb to the collision."""
        return (self.impact_offset - KERB_Y) / self.walking_speed

    def create_scene(self, has_pedestrian: bool = True) -> xr.Dataset:
        """Return the actors "bus", "ego" and "pedestrian", up to the collision."""
        time = (
            np.arange(-LEAD_TIME * FRAME_RATE, math.ceil(self.impact_time * FRAME_RATE) + 1)
            / FRAME_RATE
        )
        contact_x = -(DEFAULT_SIZES["car"][0] + DEFAULT_SIZES["pedestrian"][1]) / 2
        motions = {  # kind, x and y at time 0, yaw, vx, vy
            "bus": ("bus", -self.gap - DEFAULT_SIZES["bus"][0] / 2, BUS_Y, 0.0, 0.0, 0.0),
            "ego": ("car", contact_x - self.speed * self.impact_time, 0.0, 0.0, self.speed, 0.0),
            "pedestrian": ("pedestrian", 0.0, KERB_Y, math.pi / 2, 0.0, self.walking_speed),
        }
        rows = [
            (t, actor, kind, x + vx * t, y + vy * t, yaw, vx, vy)
            for actor, (kind, x, y, yaw, vx, vy) in list(motions.items())[: 2 + has_pedestrian]
            for t in time.tolist()
        ]
        names = "time", "actor", "kind", "x", "y", "yaw", "vx", "vy"
        return make_scene(dict(zip(names, zip(*rows, strict=True), strict=True)), name="bus stop")

    def is_detected(self, outcome: Outcome) -> bool:
        """Return whether a cell near the pedestrian, in the car's frame, is occupied."""
        # The bus is also in the control scene, and gives the transform into the car's frame.
        x, y, yaw, length, _ = outcome.truth.boxes[outcome.frame.actors.index("bus")].tolist()
        offset = complex(
            length / 2 + self.gap, KERB_Y + self.walking_speed * outcome.frame.time - BUS_Y
        )
        position = complex(x, y) + offset * complex(math.cos(yaw), math.sin(yaw))
        grid = outcome.fused.grid
        rows, columns = np.nonzero(outcome.fused.probability > 0.5)
        return bool((abs(grid.x[columns] + 1j * grid.y[rows] - position) <= DETECTION_RADIUS).any())


def measure_warning_times(
    encounters: int = 100,
    fusion: FusionSpec = ("paper", "robust"),
    noise: float | Iterable[float] = (0.0, 1.0, 2.0),
    settings: Settings | None = None,
) -> xr.Dataset:
    """Simulate random encounters with and without a roadside unit. Each is one `seed`.

    `warning` is the time from the onset of the last, uninterrupted alarm to the collision, or 0
    without one. `spurious` marks alarms that also occur without the pedestrian.
    """
    settings = resolve_settings(settings)
    methods, noise = resolve_methods(fusion), validate_noise_levels(noise)
    samples = [
        Encounter.sample(seed)
        for seed in range(validation.check_integer("encounters", encounters, 1))
    ]
    # As in a sweep, custom methods run in this process.
    workers = None if all(isinstance(each, Method) for each in methods.values()) else 1
    options = {"settings": settings, "fusion": methods, "noise": noise}
    results = dict(
        map_on_processes(_simulate_encounter, options, list(range(len(samples))), workers)
    )
    warning, spurious = map(
        np.array, zip(*(results[seed] for seed in sorted(results)), strict=True)
    )
    coords: dict[str, Any] = {"seed": range(len(samples)), "roadside": [False, True]}
    coords |= {"fusion": list(methods), "noise": list(noise)}
    seconds = {"units": "s"}
    table = xr.Dataset(
        {
            "warning": (tuple(coords), warning, seconds),
            "spurious": (tuple(coords), spurious),
            "available": ("seed", [each.impact_time for each in samples], seconds),
            "speed": ("seed", [each.speed for each in samples], {"units": "m/s"}),
        },
        coords,
        {
            "settings": json.dumps(asdict(settings), default=serialize_for_json),
            "cpcore_version": __version__,
        },
    )
    table["noise"].attrs["units"] = "m"
    return table.transpose("fusion", "roadside", "noise", "seed")


def _simulate_encounter(
    shared_options: dict[str, Any], seed: int
) -> tuple[list[FloatArray], list[np.ndarray]]:
    """Return warning times and spurious masks without and with the unit, by method and noise."""
    encounter, settings = Encounter.sample(seed), shared_options["settings"]
    scenario, control_scenario = (
        Scenario(encounter.create_scene(has_pedestrian), settings, GRID, "ego", [])
        for has_pedestrian in (True, False)
    )
    frame_count, warning, spurious = int(encounter.impact_time * FRAME_RATE) + 1, [], []
    for units in (), settings.roadside or (ROADSIDE_POSE,):
        options = shared_options | {"seed": seed}
        options["settings"] = replace(settings, roadside=units, frame="ego")
        alarms = _compute_alarms(encounter, scenario, frame_count, options)
        onset_frames = frame_count - alarms[..., ::-1].cumprod(axis=-1).sum(axis=-1)
        warning.append(np.maximum(encounter.impact_time - onset_frames / FRAME_RATE, 0))
        control = _compute_alarms(encounter, control_scenario, onset_frames.max() + 1, options)
        is_false_alarm = np.take_along_axis(control, onset_frames[..., None], axis=-1)[..., 0]
        spurious.append(is_false_alarm & (onset_frames < frame_count))
    return warning, spurious


def _compute_alarms(
    encounter: Encounter, scenario: Scenario, frame_count: int, options: dict[str, Any]
) -> np.ndarray:
    """Return whether the pedestrian alarm is on, by method, noise level and frame from time 0."""
    loop = scenario.start_loop(0.0, agents=1, **options)
    frames = (scenario.timeline.frame(index / FRAME_RATE) for index in range(frame_count))
    detections = [list(map(encounter.is_detected, loop.step(frame))) for frame in frames]
    return debounce_alarms(np.reshape(detections, (frame_count, -1, len(loop.methods))).T)


def debounce_alarms(detections: np.ndarray) -> np.ndarray:
    """Along the last axis, change state after `CONFIRMATION_FRAME_COUNT` equal detections."""
    alarms = np.zeros_like(detections)
    for frame in range(CONFIRMATION_FRAME_COUNT - 1, detections.shape[-1]):
        recent = detections[..., frame + 1 - CONFIRMATION_FRAME_COUNT : frame + 1]
        alarms[..., frame] = recent.all(axis=-1) | (alarms[..., frame - 1] & recent.any(axis=-1))
    return alarms


def can_stop_in_time(
    table: xr.Dataset, reaction: float = 0.5, braking: float = 6.0
) -> xr.DataArray:
    """Return whether the car can stop at `braking` m/s², after `reaction` seconds.

    A spurious warning does not count.
    """
    reaction = validation.check_number("reaction", reaction, 0)
    braking = validation.check_number("braking", braking, 0, strict=True)
    return (table.warning >= reaction + table.speed / (2 * braking)) & ~table.spurious
