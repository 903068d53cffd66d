"""Simulate the agents' reports of a true frame."""

from collections.abc import Sequence

import numpy as np

from cpcore.datatypes.report import Report
from cpcore.study.agent_selection import PenetrationSelector, Selector
from cpcore.study.settings import Settings
from cpcore.study.sources import ExternalEstimates, ReportSet
from cpcore.study.sources.simulated_agent import SimulatedAgent
from cpcore.utils import validation
from cpcore.utils.random_streams import create_rng
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import ROADSIDE, AgentVisibility, compute_visibility
from cpcore.world.gnss import PoseEstimate, PoseHistory
from cpcore.world.gnss_drift import GaussMarkovGnss
from cpcore.world.timeline import Frame


class SimulatedSource:
    """Selects the agents, localizes them, detects objects and injects faults.

    All agent sets and `noise` levels use the same random draws. `agent_sets` are agent counts, or
    the rates of a `PenetrationSelector`. `history` gives true past poses for warming up a filter.
    """

    def __init__(
        self,
        obstacles: FloatArray,
        selector: Selector,
        agent_sets: Sequence[float],
        noise: Sequence[float],
        seed: int,
        settings: Settings,
        history: PoseHistory | None = None,
    ) -> None:
        self._obstacles, self._selector, self._agent_sets = obstacles, selector, agent_sets
        self.noise, self._seed, self._settings, self._history = noise, seed, settings, history
        self._agents: dict[str, SimulatedAgent] = {}
        self._gnss_model = settings.gnss_model
        self._injectors = [
            [fault.create_injector(seed, obstacles) for fault in settings.faults] for _ in noise
        ]

    def step(self, frame: Frame, external_estimates: ExternalEstimates) -> list[ReportSet]:
        visibilities = self._compute_visibilities(frame)
        vehicle_count = len(visibilities) - len(self._settings.roadside)
        levels = self._create_reports(frame, visibilities, external_estimates)
        for level, injectors in enumerate(self._injectors):
            for inject in injectors:
                levels[level] = inject(levels[level], frame)
        report_sets = []
        for label in self._agent_sets:
            if isinstance(self._selector, PenetrationSelector):
                size = self._selector.count_connected(label)
            else:
                size = min(int(label), vehicle_count)
            selected = visibilities[:size] + visibilities[vehicle_count:]
            report_sets += [
                ReportSet(label, sigma, reports[:size] + reports[vehicle_count:], selected)
                for sigma, reports in zip(self.noise, levels, strict=True)
            ]
        return report_sets

    def _compute_visibilities(self, frame: Frame) -> list[AgentVisibility]:
        """Return the true views of the connected vehicles, followed by the roadside units'."""
        settings, selector, observers = self._settings, self._selector, []
        for slot, (name, row) in enumerate(selector.update(frame)):
            sensors = settings.get_slot_sensors(
                selector.get_sensor_slot(name)
                if isinstance(selector, PenetrationSelector)
                else slot
            )
            observers.append((name, row, frame.boxes[row, :3].copy(), sensors))
        for index, pose in enumerate(settings.roadside):
            name = f"roadside{index + 1}"
            observers.append((name, ROADSIDE, np.array(pose), settings.roadside_sensors))
        return [compute_visibility(*observer, frame, self._obstacles) for observer in observers]

    def _create_reports(
        self, frame: Frame, visibilities: list[AgentVisibility], external: ExternalEstimates
    ) -> list[list[Report]]:
        """Return the fault-free reports, indexed [noise level][slot]."""
        settings, time = self._settings, round(frame.time, 3)
        if self._gnss_model is None and not settings.has_white_gnss:
            self._gnss_model = GaussMarkovGnss(
                settings.gnss_correlation_time,
                settings.gnss_white_fraction,
                settings.gnss_shared_fraction,
                create_rng(self._seed, time, "shared bias").standard_normal(2),
            )
        self._agents = {
            name: self._agents.get(name)
            or SimulatedAgent((self._seed, name, time), settings, self.noise, self._obstacles)
            for name in (visibility.agent for visibility in visibilities)
        }
        reports = []
        for slot, visibility in enumerate(visibilities):
            agent = self._agents[visibility.agent]
            estimates, speed = self._localize_agent(agent, frame, visibility, external)
            if agent.pose_error is not None and slot and visibility.row != ROADSIDE:
                offset, added_covariance = agent.pose_error
                estimates = [(pose + offset, cov + added_covariance) for pose, cov in estimates]
            reports.append(agent.create_reports(frame, visibility, estimates, speed))
        return [[each[level] for each in reports] for level in range(len(self.noise))]

    def _localize_agent(
        self,
        agent: SimulatedAgent,
        frame: Frame,
        visibility: AgentVisibility,
        external: ExternalEstimates,
    ) -> tuple[list[PoseEstimate], float]:
        """Return an agent's pose estimate at each noise level, and its measured speed."""
        if visibility.row == ROADSIDE:  # Its pose is surveyed.
            return [(visibility.pose, np.zeros((3, 3)))] * len(self.noise), 0.0
        if visibility.agent not in external:
            return agent.localize(frame, visibility.row, self._gnss_model, self._history)
        agent.navigator = None
        pose, covariance, speed = external[visibility.agent]
        pose = validation.check_array("estimated pose", pose, (3,))
        covariance = validation.check_covariance("estimated covariance", covariance, (3, 3))
        speed = validation.check_number("estimated speed", speed)
        return [(pose, covariance)] * len(self.noise), speed
