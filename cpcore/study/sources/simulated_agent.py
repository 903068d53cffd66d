"""One simulated agent: the detector and GNSS models that the settings name, and its filters."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpcore.datatypes.report import PER_OBJECT_FIELDS, Report
from cpcore.study.settings import Settings
from cpcore.utils.random_streams import create_rng
from cpcore.utils.validation import FloatArray
from cpcore.world.clutter import Clutter, ClutterStatistics
from cpcore.world.detector import ROADSIDE, AgentVisibility, Detector
from cpcore.world.gnss import Navigator, PoseEstimate, PoseHistory, StreamKey, create_warm_up_states
from cpcore.world.gnss_drift import GaussMarkovGnss, GnssModel
from cpcore.world.realistic_detector import V2V4REAL_STATISTICS, DetectorModel, RealisticDetector
from cpcore.world.report_edits import move_report
from cpcore.world.timeline import Frame


class ModelNavigator(Navigator):
    """A `Navigator` whose fixes come from a copy of `model` per noise level, on equal draws.

    Its filters know the total σ, but not how the error is correlated.
    """

    def __init__(
        self,
        model: GnssModel,
        key: StreamKey,
        length: float,
        noise: Sequence[float],
        particles: int,
        speed_sigma: float,
        steering_sigma: float,
    ) -> None:
        super().__init__(key, length, noise, particles, speed_sigma, steering_sigma, None)
        self._models = [(copy.deepcopy(model), sigma, create_rng(*key, "gnss")) for sigma in noise]
        if not isinstance(model, GaussMarkovGnss):
            self._exact_levels = []  # A custom model may have errors or outages at a σ of 0.

    def _measure_states(self, states: FloatArray) -> FloatArray:
        rows = super()._measure_states(states)
        for level_rows, (model, sigma, rng) in zip(rows, self._models, strict=True):
            fixes = np.asarray(model(states[1:, 0].copy(), states[1:, 1:].copy(), sigma, rng))
            if fixes.shape != (expected_shape := (len(level_rows), 2)):
                raise ValueError(
                    f"gnss_model must return fixes of shape {expected_shape}, got {fixes.shape}"
                )
            level_rows[:, 1:3] = fixes
        return rows


class SimulatedAgent:
    """One agent's detector and filters, from the frame in which it joins."""

    def __init__(
        self, key: StreamKey, settings: Settings, noise: Sequence[float], obstacles: FloatArray
    ) -> None:
        self._key, self._settings, self._noise = key, settings, noise
        self.navigator: Navigator | None = None
        self.pose_error: PoseEstimate | None = None
        if any(settings.pose_error):
            sigmas = np.array(settings.pose_error)[[0, 0, 1]]
            offset = sigmas * create_rng(*key, "pose error").standard_normal(3)
            self.pose_error = offset, np.diag(sigmas**2)

        position_error, velocity_error = settings.position_error, settings.velocity_error
        errors = position_error, settings.heading_error, settings.size_error, velocity_error
        parameters = settings.min_visible, settings.miss_rate, errors
        clutter_statistics = ClutterStatistics()
        self._detector: Detector | DetectorModel
        if callable(settings.detector):
            self._detector = copy.deepcopy(settings.detector)
        elif settings.detector == "realistic":
            self._detector = RealisticDetector(*parameters)
            clutter_statistics = V2V4REAL_STATISTICS.clutter
        else:
            self._detector = Detector(key, *parameters)
        if not isinstance(self._detector, Detector):
            self._detector_rng = create_rng(*key, "detection")
            self._empty_report = Report(key[1], 0.0, np.zeros(3))
        self._clutter = None
        mean_count = settings.false_positives
        if clutter_statistics.density if mean_count is None else mean_count:
            rng = create_rng(*key, "clutter")
            self._clutter = Clutter(
                clutter_statistics, mean_count, position_error, velocity_error, obstacles, rng
            )

    def localize(
        self, frame: Frame, row: int, gnss_model: GnssModel | None, history: PoseHistory | None
    ) -> tuple[list[PoseEstimate], float]:
        """Return the pose estimate at each noise level, and the measured speed."""
        pose, settings = frame.boxes[row, :3], self._settings
        if self.navigator is not None:
            return self.navigator.step(frame.time, pose), self.navigator.speed
        odometry_sigmas = settings.speed_sigma, settings.steering_sigma
        args = self._key, frame.boxes[row, 3], self._noise, settings.particles, *odometry_sigmas
        self.navigator = ModelNavigator(gnss_model, *args) if gnss_model else Navigator(*args)
        speed = math.hypot(*frame.velocities[row])
        states = create_warm_up_states(
            self._key[1], frame.time, pose, speed, settings.warm_up, history
        )
        return self.navigator.start(states), self.navigator.speed

    def create_reports(
        self,
        frame: Frame,
        visibility: AgentVisibility,
        estimates: Sequence[PoseEstimate],
        speed: float,
    ) -> list[Report]:
        """Detect once, and return the detections as placed by each pose estimate."""
        if not isinstance(self._detector, Detector):
            report = self._run_detector_model(self._detector, frame, visibility)
        elif self._clutter is None:
            return self._detector.create_reports(frame, visibility, estimates, speed)
        else:
            true_estimate = visibility.pose, np.zeros((3, 3))
            (report,) = self._detector.create_reports(frame, visibility, [true_estimate], speed)
        if self._clutter is not None:
            report = self._clutter.add_to_report(report, frame, visibility)
        return [
            move_report(report, pose.copy()).replace_unchecked(
                covariance=covariance,
                velocity=np.array([speed * math.cos(pose[2]), speed * math.sin(pose[2])]),
            )
            for pose, covariance in estimates
        ]

    def _run_detector_model(
        self, model: DetectorModel, frame: Frame, visibility: AgentVisibility
    ) -> Report:
        """Return the report from the agent's true pose."""
        size = (
            None if visibility.row == ROADSIDE else tuple(frame.boxes[visibility.row, 3:].tolist())
        )
        report = self._empty_report.replace_unchecked(
            time=frame.time, pose=visibility.pose.copy(), sensors=visibility.sensors, size=size
        )
        if isinstance(model, RealisticDetector):
            return report.replace_unchecked(**model(frame, visibility, self._detector_rng))
        # A custom model gets copies, so that it cannot change the ground truth.
        result = model(*copy.deepcopy((frame, visibility)), self._detector_rng)
        columns: Any = result if isinstance(result, Mapping) else {"objects": result}
        if "objects" not in columns or not set(columns) <= set(PER_OBJECT_FIELDS):
            raise ValueError(
                "detector must return (n, 5) boxes, or a dict with 'objects' and any of "
                f"{', '.join(PER_OBJECT_FIELDS[1:])}; got the keys {list(columns)}"
            )
        try:
            return replace(report, **columns)
        except ValueError as error:
            raise ValueError(f"detector returned an invalid result: {error}") from error
