"""One hybrid step: the real vehicle's filter, then the study's loop. Replays use it too."""

import cmath
import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from cpcore.datatypes.grid import Grid
from cpcore.hybrid.drive import EGO_ID
from cpcore.hybrid.pose_estimator import PoseEstimator
from cpcore.hybrid.vehicle import Vehicle
from cpcore.study.agent_selection import AgentSelector, CandidateAgents
from cpcore.study.arguments import resolve_methods, validate_agent_counts
from cpcore.study.grid_placement import grid_for
from cpcore.study.loop import Loop, Outcome
from cpcore.study.metrics.objects import ObjectEvaluator, compute_object_metrics
from cpcore.study.metrics.scorer import (
    WindowScorer,
    get_count_dtype,
    validate_metrics,
)
from cpcore.study.settings import Settings
from cpcore.study.sources.simulated import SimulatedSource
from cpcore.study.sweep import serialize_for_json
from cpcore.utils import validation
from cpcore.utils.box_overlap import find_overlaps
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import ROADSIDE
from cpcore.world.simulators.base import STEP_LENGTH, with_twin
from cpcore.world.timeline import Frame

WatchCallback = Callable[[Outcome], object]


@dataclass(eq=False)
class Setup:
    """The validated arguments that determine the scores, besides the frames and the inputs."""

    vehicle: Vehicle
    methods: Any  # Any `FusionSpec`, which becomes a dict by name.
    agents: Any  # One or several counts, which become a tuple.
    noise: float
    seed: int
    settings: Settings
    metrics: Any  # One or several of OPTIONAL_METRICS, which become a tuple.

    def __post_init__(self) -> None:
        self.methods = resolve_methods(self.methods)
        self.agents = validate_agent_counts(self.agents)
        self.noise = validation.check_number("noise", self.noise, 0, 100)
        self.seed = validation.check_integer("seed", self.seed, 0)
        validation.check_instance("settings", self.settings, Settings)
        self.metrics = validate_metrics(self.metrics)

    def create_grid(self, center: tuple[float, float]) -> Grid:
        """Return the settings' grid, centred on `center` unless they have a `grid_center`."""
        grid_center = self.settings.grid_center or center
        return grid_for(xr.Dataset(), replace(self.settings, grid_center=grid_center))


class HybridStepper:
    """Steps a loop whose ego is the real vehicle. `scale` is that of its anchor."""

    def __init__(self, setup: Setup, grid: Grid, obstacles: FloatArray, scale: float) -> None:
        settings, seed = setup.settings, setup.seed
        self._setup, self._grid = setup, grid
        self._estimator = PoseEstimator(setup.vehicle, scale, setup.noise, seed, settings.particles)
        candidates = CandidateAgents(EGO_ID)
        selector = AgentSelector(grid, max(setup.agents), candidates, settings.placement, seed)
        source = SimulatedSource(obstacles, selector, setup.agents, [setup.noise], seed, settings)
        self._loop = Loop(
            grid, obstacles, source, fusion=setup.methods, seed=seed, settings=settings
        )
        self._cell_metrics = [name for name in setup.metrics if name != "objects"]
        # The objects of each method and agent count, until it is known which steps are scored.
        self._object_frames: dict[tuple[str, float], list[tuple]] = defaultdict(list)

    def describe(self) -> dict[str, Any]:
        """Return the result's coordinates and attributes, as values that JSON can store."""
        setup = self._setup
        stored = asdict(setup.settings) | {"fusion": setup.methods, "grid": self._grid}
        stored |= {"vehicle": setup.vehicle.get_options(), "metrics": setup.metrics}
        return {
            "coordinates": {
                "fusion": list(setup.methods),
                "agents": list(setup.agents),
                "counted": list(get_count_dtype(self._cell_metrics).names or ()),
            },
            "attributes": {
                "noise": setup.noise,
                "seed": setup.seed,
                "settings": json.dumps(stored, default=serialize_for_json),
            },
        }

    def step(
        self, frame: Frame, inputs: FloatArray, watch: WatchCallback | None = None
    ) -> dict[str, Any]:
        """Localize, sense, transmit, fuse and score. Return the values that are recorded."""
        if EGO_ID not in frame.actors:
            raise ValueError(
                "simulator.step must return the twin among its actors: use hybrid.with_twin"
            )
        setup, row = self._setup, frame.actors.index(EGO_ID)
        pose, covariance, speed = self._estimator.step(frame.time, inputs)
        outcomes = self._loop.step(frame, {EGO_ID: (pose, covariance, speed)})
        counts = {(each.fusion, each.agents): self._score_outcome(each) for each in outcomes}
        if watch:
            for outcome in outcomes:
                watch(outcome)
        ego, *peers = max(outcomes, key=lambda outcome: outcome.agents).world_truth.visibilities
        min_visible = setup.settings.min_visible
        is_detectable = ego.visible_fractions[: len(frame.actors)] > min_visible
        x, y, yaw = frame.boxes[row, :3].tolist()
        antenna = complex(x, y) + cmath.rect(setup.vehicle.antenna, yaw)
        overlaps = find_overlaps(frame.boxes[row : row + 1], frame.boxes)
        return {
            "counts": np.array([[counts[name, n] for n in setup.agents] for name in setup.methods]),
            "pose": pose,
            "covariance": covariance,
            "pose_error": math.dist(pose[:2], (x, y)),
            "last_fix_error": abs(complex(*self._estimator.last_fix) - antenna),
            "on_grid": self._grid.contains(frame.boxes)[row],
            "connected": 1 + sum(peer.row != ROADSIDE for peer in peers),
            "sees": np.count_nonzero(is_detectable) - int(is_detectable[row]),
            "seen_by": sum(peer.visible_fractions[row] > min_visible for peer in peers),
            "overlaps": np.count_nonzero(overlaps.columns != row),
        }

    def _score_outcome(self, outcome: Outcome) -> FloatArray:
        if "objects" in self._setup.metrics:
            frames = self._object_frames[outcome.fusion, outcome.agents]
            frames.append((outcome.fused.objects, outcome.truth.boxes, outcome.frame.actors))
        scorer = WindowScorer(self._cell_metrics, None)
        scorer.add_outcome(outcome)
        return scorer.compute_counts()

    def score_objects(self, is_scored: np.ndarray) -> dict[str, Any]:
        """Return the object metrics over the steps of the mask `is_scored`, if they are enabled."""
        if "objects" not in self._setup.metrics:
            return {}

        def count_matches(frames: list[tuple]) -> FloatArray:
            evaluator = ObjectEvaluator()
            for index in np.flatnonzero(is_scored):
                objects, label_boxes, label_ids = frames[index]
                evaluator.add_frame(objects, label_boxes, label_ids, grid=self._grid)
            return evaluator.compute_counts()

        counts = [
            [count_matches(self._object_frames[name, count]) for count in self._setup.agents]
            for name in self._setup.methods
        ]
        scores = compute_object_metrics(np.array(counts))
        return {name: (("fusion", "agents"), values) for name, values in scores.items()}


def warm_up_kernels(setup: Setup, grid: Grid, obstacles: FloatArray) -> None:
    """Compile or load every kernel by running a temporary stepper on synthetic traffic."""
    stepper = HybridStepper(setup, grid, obstacles, 1.0)
    (x, y), size = grid.center, setup.vehicle.size
    for step in range(15):
        radials = np.exp(1j * (np.arange(8) * math.tau / 8 + step / 40))
        boxes = [(x + 15 * r.real, y + 15 * r.imag, np.angle(1j * r), *size) for r in radials]
        rows = [(str(i), "car", boxes[i], (-4 * r.imag, 4 * r.real)) for i, r in enumerate(radials)]
        twin = Frame(
            step * STEP_LENGTH, (EGO_ID,), np.array(["car"]), np.array(boxes[:1]), np.zeros((1, 2))
        )
        inputs = np.array([[twin.time, *boxes[0][:2], math.nan, math.nan, math.nan]])
        stepper.step(with_twin(twin, rows[1:]), inputs)
    stepper.score_objects(np.ones(15, bool))
