"""The arrays that describe a batch of windows, and their construction from a scenario."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cpcore.datatypes.layouts import (
    HEIGHT_COLUMN,
    OWN_INDEX_COLUMN,
    PackedGrid,
    join_rows,
    pack_agent,
)
from cpcore.datatypes.method import Method
from cpcore.perception.localization.filter_step import create_filter_states
from cpcore.study.agent_selection import AgentSelector
from cpcore.study.run import SweepPlan
from cpcore.utils.validation import FloatArray
from cpcore.world import gnss
from cpcore.world.detector import ROADSIDE, DetectorSpec, derive_detector_key
from cpcore.world.timeline import Frame

NO_OUTPUT = -1


class Experiment(NamedTuple):
    """What all frames share. The observers are the roadside units, then the vehicles by slot."""

    grid: PackedGrid
    cells: int
    detector: tuple[float, ...]  # The fields of a DetectorSpec.
    obstacles: FloatArray
    header_rows: np.ndarray  # (observers + 1,) where each packed observer starts
    set_sizes: np.ndarray  # (agent sets,) the number of observers in each
    models: FloatArray  # (methods, 3) the fields of a ModelSpec


class Paths(NamedTuple):
    """The true path of each agent in each window, from the start of its warm-up."""

    noise: FloatArray  # (levels,) m
    states: FloatArray  # (states, 4) time, x, y, yaw
    output_indices: np.ndarray  # (states,) frame * observers + observer, or NO_OUTPUT
    bounds: np.ndarray  # (paths + 1,) into `states`
    keys: np.ndarray  # (paths,) of the measurement errors
    filter_states: np.ndarray  # (paths,) initial FILTER_STATE records


class Frames(NamedTuple):
    """The scored frames, padded to the maximum numbers of road users and observers."""

    road_users: FloatArray  # (frames, road users, 6) boxes with heights
    road_user_counts: np.ndarray  # (frames,)
    observers: FloatArray  # (frames, rows, ROW_WIDTH) packed agents at their true poses
    observer_counts: np.ndarray  # (frames,)
    detector_keys: np.ndarray  # (frames, observers)
    detector_steps: np.ndarray  # (frames, observers) frames since the observer joined


class Batch(NamedTuple):
    experiment: Experiment
    paths: Paths
    frames: Frames
    particle_count: int
    seeds: list[int]  # Of each frame.

    @property
    def true_poses(self) -> FloatArray:
        """The (frames, observers, 3) poses."""
        return self.frames.observers[:, self.experiment.header_rows[:-1], :3]

    def create_poses(self) -> FloatArray:
        """Return (frames * observers, levels, 3) poses. Filters overwrite those of the vehicles."""
        return self.true_poses.reshape(-1, 1, 3).repeat(len(self.paths.noise), axis=1)


@dataclass
class _Path:
    stream: gnss.StreamKey
    warm_up_states: FloatArray
    wheelbase: float
    detector_key: int
    # The frame's index in the batch (run-in frames included), the row and the output index.
    steps: list[tuple[int, int, int]] = field(default_factory=list)


class BatchBuilder:
    """Selects the agents of windows as the loop does, and collects their frames and paths."""

    def __init__(self, plan: SweepPlan, variant: int) -> None:
        self._plan, self._settings = plan, plan.variants[variant]
        settings, self._scenario = self._settings, plan.scenarios[variant]
        self._unit_count, self._slot_count = len(settings.roadside), plan.min_agent_count
        units = [(np.array(pose), settings.roadside_sensors) for pose in settings.roadside]
        slots = [(np.zeros(3), settings.get_slot_sensors(i)) for i in range(self._slot_count)]
        self._observers = join_rows(pack_agent(pose, None, each) for pose, each in units + slots)
        self.experiment = Experiment(
            self._scenario.grid.packed,
            self._scenario.grid.cells,
            tuple(getattr(settings, name) for name in DetectorSpec._fields),
            np.array(self._scenario.obstacles),
            np.array([0, *accumulate(1 + len(sensors) for _, sensors in units + slots)]),
            np.array(plan.agent_sets, np.int64) + self._unit_count,
            np.array([each.model for each in plan.methods.values() if isinstance(each, Method)]),
        )
        self._clear()

    def _clear(self) -> None:
        self._frames: list[Frame] = []
        self._paths: list[_Path] = []
        self._scored_indices: list[int] = []
        self._seeds: list[int] = []
        self._observations: list[int] = []  # Of each output: its index, row, key and step.

    def iterate_batches(self, seeds: list[int], min_frame_count: int) -> Iterator[Batch]:
        """Yield the windows of `seeds` in order, in batches of at least `min_frame_count`."""
        for seed in seeds:
            for times in self._scenario.sample_windows(self._slot_count, seed, self._settings):
                self._add_window(times.tolist(), seed)
                if len(self._seeds) >= min_frame_count:
                    yield self._build_batch()
        if self._seeds:
            yield self._build_batch()

    def _add_window(self, scored_times: list[float], seed: int) -> None:
        scenario, settings, unit_count = self._scenario, self._settings, self._unit_count
        times = scenario.get_run_in_times(scored_times[0], settings) + scored_times
        selector = AgentSelector(
            scenario.grid, self._slot_count, scenario.candidates, settings.placement, seed
        )
        unit_keys = [
            derive_detector_key((seed, f"roadside{i + 1}", round(times[0], 3)))
            for i in range(unit_count)
        ]
        paths: dict[str, _Path] = {}
        for step, frame in enumerate(map(scenario.timeline.frame, times)):
            previous, paths, index = paths, {}, len(self._frames)
            is_scored = step >= len(times) - len(scored_times)
            output = len(self._seeds) * (unit_count + self._slot_count)
            for unit, key in enumerate(unit_keys if is_scored else ()):
                self._observations += output + unit, ROADSIDE, key, step
            for slot, (name, row) in enumerate(selector.update(frame), output + unit_count):
                path = paths[name] = previous.get(name) or self._start_path(frame, row, seed)
                if is_scored:
                    self._observations += slot, row, path.detector_key, len(path.steps)
                path.steps.append((index, row, slot if is_scored else NO_OUTPUT))
            self._frames.append(frame)
            if is_scored:
                self._scored_indices.append(index)
                self._seeds.append(seed)

    def _start_path(self, frame: Frame, row: int, seed: int) -> _Path:
        name, box = frame.actors[row], frame.boxes[row]
        stream, speed = (seed, name, round(frame.time, 3)), math.hypot(*frame.velocities[row])
        states = gnss.create_warm_up_states(
            name,
            frame.time,
            box[:3],
            speed,
            self._settings.warm_up,
            self._scenario.timeline.get_poses,
        )
        wheelbase = gnss.estimate_wheelbase(box[3])
        self._paths.append(_Path(stream, states[:-1], wheelbase, derive_detector_key(stream)))
        return self._paths[-1]

    def _build_batch(self) -> Batch:
        road_user_counts = np.array([len(frame.boxes) for frame in self._frames])
        road_users = np.zeros((len(road_user_counts), road_user_counts.max(), HEIGHT_COLUMN + 1))
        road_users[np.arange(road_users.shape[1]) < road_user_counts[:, None]] = np.column_stack(
            [
                np.concatenate([frame.boxes for frame in self._frames]),
                np.concatenate([frame.heights for frame in self._frames]),
            ]
        )
        frames = self._build_frames(
            road_users[self._scored_indices], road_user_counts[self._scored_indices]
        )
        paths = self._build_paths(road_users)
        batch = Batch(self.experiment, paths, frames, self._settings.particles, self._seeds)
        self._clear()
        return batch

    def _build_frames(self, road_users: FloatArray, road_user_counts: np.ndarray) -> Frames:
        shape = len(road_users), self._unit_count + self._slot_count
        outputs, rows, keys, steps = np.array(self._observations, np.int64).reshape(-1, 4).T
        frame, observer = np.divmod(outputs, max(shape[1], 1))
        detector_keys, detector_steps = np.zeros((2, *shape), np.int64)
        detector_keys[frame, observer], detector_steps[frame, observer] = keys, steps
        observer_counts = np.bincount(frame, minlength=len(road_users))

        observers = np.tile(self._observers, (len(road_users), 1, 1))
        frame, observer, rows = (each[rows != ROADSIDE] for each in (frame, observer, rows))
        headers = self.experiment.header_rows[observer]
        observers[frame, headers, :HEIGHT_COLUMN] = road_users[frame, rows, :HEIGHT_COLUMN]
        observers[frame, headers, OWN_INDEX_COLUMN] = rows
        return Frames(
            road_users, road_user_counts, observers, observer_counts, detector_keys, detector_steps
        )

    def _build_paths(self, road_users: FloatArray) -> Paths:
        paths, settings = self._paths, self._settings
        steps = np.array([step for path in paths for step in path.steps], np.int64)
        frame, row, outputs = steps.reshape(-1, 3).T
        # Each path has its warm-up states, then one state per frame.
        lengths = np.array([(len(p.warm_up_states), len(p.steps)) for p in paths], np.int64)
        is_frame = np.repeat(np.tile([False, True], len(paths)), lengths.ravel())
        states, output_indices = np.empty((len(is_frame), 4)), np.full(len(is_frame), NO_OUTPUT)
        times = np.array([each.time for each in self._frames])
        states[is_frame] = np.column_stack([times[frame], road_users[frame, row, :3]])
        states[~is_frame] = np.concatenate([states[:0], *(p.warm_up_states for p in paths)])
        output_indices[is_frame] = outputs
        keys = [gnss.derive_navigation_keys(path.stream) for path in paths]
        filter_states = create_filter_states(
            [filter_seed for _, filter_seed in keys],
            gnss_sigma=0.0,  # Set for each noise level.
            wheelbase=[path.wheelbase for path in paths],
            speed_sigma=settings.speed_sigma,
            steering_sigma=settings.steering_sigma,
            **gnss.OFFSET_PRIOR,
        )
        return Paths(
            np.array(self._plan.noise),
            states,
            output_indices,
            np.append(0, lengths.reshape(-1, 2).sum(axis=1).cumsum()),
            np.array([key for key, _ in keys], np.int64),
            filter_states,
        )
