"""Fault injection into one agent's reports, through `Settings(faults=[Fault("invent")])`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cpcore.datatypes.report import PER_OBJECT_FIELDS, Agent, Report
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions
from cpcore.utils import validation
from cpcore.utils.random_streams import create_rng
from cpcore.utils.validation import FloatArray
from cpcore.world.report_edits import append_objects, move_report
from cpcore.world.timeline import Frame

FAULT_KINDS = "invent", "omit", "jump", "freeze"
PHANTOM_SIZE = 4.5, 1.9  # m, the length and width of an invented car
PHANTOM_HEIGHT = 1.5  # m
PHANTOM_SCORE = 0.9
PHANTOM_SIGMA = 0.2  # m per axis, if the report has no object to take a covariance from
PHANTOM_ID = 65535  # The sender-local id, by which a study recognizes the phantom.
MIN_VISIBLE_FRACTION = 0.75  # Of the phantom's outline, for the faulty agent and each observer.
MAX_PLACEMENT_ATTEMPTS = 200
CHI2_99 = 9.2  # The 99% quantile of χ² with two degrees of freedom.
MATCH_DISTANCE = 3.0  # m within which `explain_undetected_fault` takes two boxes for one object


@dataclass(frozen=True)
class Fault:
    """A fault of the agent in `slot` (the ego's is 0), from the scene time `start` (s).

    - "invent": it reports a parked car on free ground visible to it and to `witnesses` others;
    - "omit": it omits its `count` nearest objects;
    - "jump": its position is off by `distance` metres, with an unchanged covariance;
    - "freeze": its sensor repeats the same objects, in the vehicle's frame, with new timestamps.
    """

    kind: str
    slot: int = 1
    start: float | None = None  # None is the first frame.
    witnesses: int = 2
    count: int = 1
    distance: float = 5.0

    def __post_init__(self) -> None:
        vars(self).update(
            kind=validation.check_choice("kind", self.kind, FAULT_KINDS),
            slot=validation.check_integer("slot", self.slot, 0),
            start=None if self.start is None else validation.check_number("start", self.start),
            witnesses=validation.check_integer("witnesses", self.witnesses, 0),
            count=validation.check_integer("count", self.count, 1),
            distance=validation.check_number("distance", self.distance, 0),
        )

    def create_injector(
        self, seed: int, obstacles: ArrayLike = ()
    ) -> Callable[[list[Report], Frame], list[Report]]:
        """Return a function from a step's fault-free reports, in slot order, to the sent ones."""
        return _Injector(self, seed, validation.check_obstacles("obstacles", obstacles)[:, :5])


def explain_undetected_fault(fault: Fault, agent: Agent, reports: Sequence[Report]) -> str:
    """Return the reason why the received `reports` give no flag for `fault` in `agent`."""
    faulty = next((report for report in reports if report.agent == agent), None)
    if faulty is None:
        return "no report of the faulty agent has been received"
    if fault.kind == "freeze" and len(faulty.objects):
        return "its objects have not yet repeated while they should have moved"
    if not (others := [report for report in reports if report is not faulty]):
        return "no other agent has been received for comparison"
    if fault.kind == "invent":
        if faulty.object_ids is None or PHANTOM_ID not in faulty.object_ids:
            return f"no free ground is visible to the faulty agent and {fault.witnesses} others"
        return "two other agents have not yet seen that ground for longer than clutter lasts"
    other_boxes = np.concatenate([_list_boxes(report) for report in others])
    distances = np.linalg.norm(other_boxes[:, None, :2] - _list_boxes(faulty)[:, :2], axis=2)
    if fault.kind == "jump":
        if fault.distance**2 < CHI2_99 * np.trace(faulty.covariance[:2, :2]) / 2:
            return "the jump is within the agent's reported covariance"
        return "it shares too few objects with a majority of the other agents"
    unreported = other_boxes[(distances > MATCH_DISTANCE).all(axis=1)]
    boxes = np.concatenate((unreported, faulty.objects))
    # Several agents' boxes of one object would occlude each other.
    is_duplicate = np.tril(np.linalg.norm(boxes[:, None, :2] - boxes[:, :2], axis=2) < 1.5, -1)
    is_distinct = ~is_duplicate.any(axis=1)
    fractions = compute_visible_fractions(
        faulty.pose, faulty.sensors, boxes[is_distinct], np.zeros((0, 5))
    )
    if not (fractions[: is_distinct[: len(unreported)].sum()] > 0.5).any():
        return "no other agent reports an object that is missing from the faulty agent's view"
    return "two other agents have not yet confirmed the missing object for long enough"


def _list_boxes(report: Report) -> FloatArray:
    """Return the objects of `report` and its own box."""
    body = [] if report.size is None else [(*report.pose, *report.size)]
    return np.vstack((report.objects, *body))


class _Injector:
    def __init__(self, fault: Fault, seed: int, obstacles: FloatArray) -> None:
        self._fault, self._seed, self._obstacles = fault, seed, obstacles
        self._onset_report: Report | None = None  # The agent's report when its fault started.
        self._phantom: FloatArray | None = None

    def __call__(self, reports: list[Report], frame: Frame) -> list[Report]:
        fault, slot = self._fault, self._fault.slot
        if slot >= len(reports) or (fault.start is not None and frame.time < fault.start - 1e-6):
            return reports
        report, others = reports[slot], reports[:slot] + reports[slot + 1 :]
        if self._onset_report is None or self._onset_report.agent != report.agent:
            self._onset_report, self._phantom = report, None
        if fault.kind == "invent":
            report = self._invent_object(report, others, frame)
        elif fault.kind == "omit":
            ranges = np.hypot(*(report.objects[:, :2] - report.pose[:2]).T)
            report = report.select(np.sort(ranges.argsort()[fault.count :]))
        elif fault.kind == "jump":
            angle = create_rng(self._seed, report.agent, "jump").uniform(0, math.tau)
            offset = fault.distance * np.array([math.cos(angle), math.sin(angle), 0.0])
            report = move_report(report, report.pose + offset)
        else:
            frozen = move_report(self._onset_report, report.pose)
            report = report.replace_unchecked(**{n: getattr(frozen, n) for n in PER_OBJECT_FIELDS})
        return [*others[:slot], report, *others[slot:]]

    def _invent_object(self, report: Report, others: list[Report], frame: Frame) -> Report:
        """Keep the phantom while it is visible, and otherwise sample a new position."""
        rng = create_rng(self._seed, report.agent, round(frame.time, 3), "invent")
        max_range = max((sensor.range for sensor in report.sensors), default=0.0)
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            if self._phantom is not None and self._is_valid(self._phantom, report, others, frame):
                return _append_phantom(report, self._phantom)
            x, y = report.pose[:2] + rng.uniform(-max_range, max_range, 2)
            self._phantom = np.array([x, y, rng.uniform(-math.pi, math.pi), *PHANTOM_SIZE])
        return report

    def _is_valid(
        self, phantom: FloatArray, report: Report, others: list[Report], frame: Frame
    ) -> bool:
        """Whether `phantom` is on free ground and visible to enough agents."""
        radii = np.hypot(*frame.boxes[:, 3:].T) / 2
        clearances = np.hypot(*(frame.boxes[:, :2] - phantom[:2]).T) - radii
        if clearances.min(initial=np.inf) < math.hypot(*PHANTOM_SIZE) / 2:
            return False
        all_boxes = np.concatenate((frame.boxes, self._obstacles))

        def is_visible(observer: Report) -> bool:
            pose, occluders = observer.pose, all_boxes
            if (name := str(observer.agent)) in frame.actors:
                row = frame.actors.index(name)
                pose, occluders = frame.boxes[row], np.delete(all_boxes, row, axis=0)
            fractions = compute_visible_fractions(pose, observer.sensors, phantom[None], occluders)
            return fractions[0] >= MIN_VISIBLE_FRACTION

        return is_visible(report) and sum(map(is_visible, others)) >= self._fault.witnesses


def _append_phantom(report: Report, phantom: FloatArray) -> Report:
    """Append the box `phantom`, with a value in each per-object field that `report` has."""
    covariance = PHANTOM_SIGMA**2 * np.eye(2)
    if report.object_covariances is not None and len(report.objects):
        covariance = report.object_covariances[0]
    values: dict[str, ArrayLike] = {
        "objects": phantom,
        "object_velocities": np.zeros(2),
        "object_covariances": covariance,
        "object_ages": 0.0,
        "object_kinds": "car",
        "object_ids": PHANTOM_ID,
        "object_scores": PHANTOM_SCORE,
        "object_elevations": PHANTOM_HEIGHT / 2,
        "object_heights": PHANTOM_HEIGHT,
    }
    return append_objects(report, {name: np.array([value]) for name, value in values.items()})
