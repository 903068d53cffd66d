"""A simulated detector with the error statistics of a LiDAR network on real roads.

Each road user has seven latent variables per agent, standard normal and correlated over time. The
first is the detector's confidence, which decides both the miss and the score, so that scores fall
before an object is lost. The others are the errors of its box.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpcore.utils.validation import FloatArray
from cpcore.world.clutter import ClutterStatistics
from cpcore.world.detector import MIN_DETECTED_SIZE, AgentVisibility
from cpcore.world.timeline import Frame

REFERENCE_RANGE = 30.0  # m at which `miss_rate`, `position_error` and `heading_error` hold
REFERENCE_SIZE = 4.5  # m, the side length for which `size_error` holds
MAX_FITTED_RANGE = 80.0  # m; errors, misses and scores stay constant beyond it
LATENT_NAMES = "confidence", "longitudinal", "lateral", "heading", "length", "width", "height"

# From the true frame, an agent's true view of it and a generator to (n, 5) boxes in the world
# frame, or to a mapping of `Report`'s per-object fields.
DetectorModel = Callable[
    [Frame, AgentVisibility, np.random.Generator], ArrayLike | Mapping[str, Any]
]


@dataclass(frozen=True)
class DetectorStatistics:
    """A detector's errors. Each `*_slope` is a change per metre beyond `REFERENCE_RANGE`."""

    miss_rate: float
    miss_log_odds_slope: float
    position_error: float  # m, RMS per axis
    longitudinal_variance_fraction: float  # Of the position variance; the rest is lateral.
    heading_error: float  # rad, modulo π
    size_error: float  # m
    log_error_slope: float
    log_error_confidence_gain: float  # From the lowest confidence quantile to the highest.
    min_heading: float  # rad from the agent's heading; headings lie within π above it
    score_bounds: tuple[float, float]
    log_score_exponent: float  # Between its bounds, a score is this power of the quantile.
    log_score_exponent_slope: float
    correlated_fractions: tuple[float, ...]  # Of each latent variance; the rest is white.
    correlation_times: tuple[float, ...]  # s, in the order of `LATENT_NAMES`
    clutter: ClutterStatistics


# Fitted to the PointPillar detections of vehicle 0 in V2V4Real's training split, by
# notebooks/experiments/detector_fit.py.
V2V4REAL_STATISTICS = DetectorStatistics(
    miss_rate=0.0814,
    miss_log_odds_slope=0.0754,
    position_error=0.325,
    longitudinal_variance_fraction=0.743,
    heading_error=0.0926,
    size_error=0.468,
    log_error_slope=0.0186,
    log_error_confidence_gain=-0.97,
    min_heading=-0.873,
    score_bounds=(0.2, 0.862),
    log_score_exponent=-0.183,
    log_score_exponent_slope=0.0295,
    correlated_fractions=(0.948, 0.801, 0.811, 0.589, 0.897, 0.95, 0.922),
    correlation_times=(3.14, 2.08, 2.82, 1.81, 6.7, 7.83, 7.31),
    clutter=ClutterStatistics(
        density=0.000429,
        range_exponent=3.22,
        survival=(0.327, 0.768),
        size=(4.54, 1.99, 1.72),
        min_score=0.2,
        mean_score=0.32,
    ),
)


class RealisticDetector:
    """One agent's `DetectorModel`. `errors` are the σ of position, heading, size and velocity."""

    def __init__(
        self,
        min_visible: float,
        miss_rate: float,
        errors: tuple[float, float, float, float],
    ) -> None:
        self._min_visible, self._miss_rate, self._errors = min_visible, miss_rate, errors
        self._actors: tuple[str, ...] = ()
        self._correlated_latents = np.empty((0, len(LATENT_NAMES)))
        self._time = -math.inf
        self._id_counter = count()
        self._object_ids: dict[str, int] = defaultdict(self._id_counter.__next__)

    def __call__(
        self, frame: Frame, visibility: AgentVisibility, rng: np.random.Generator
    ) -> Mapping[str, Any]:
        """Return the per-object fields of a `Report` from the true pose, by descending score."""
        statistics = V2V4REAL_STATISTICS
        latents = self._advance_latents(frame, rng)
        range_offsets = compute_range_offsets(frame.boxes, visibility.pose)
        miss_probabilities = compute_miss_probabilities(self._miss_rate, range_offsets)
        confidences = np.array([math.erfc(-z / math.sqrt(2)) / 2 for z in latents[:, 0].tolist()])
        margins = confidences - miss_probabilities
        rows = np.flatnonzero((visibility.visible_fractions > self._min_visible) & (margins > 0))

        # Among the detections at one range, the quantiles are uniform from 0 to 1.
        quantiles = margins[rows] / (1 - miss_probabilities[rows])
        exponents = np.exp(
            statistics.log_score_exponent
            + statistics.log_score_exponent_slope * range_offsets[rows]
        )
        min_score, max_score = statistics.score_bounds
        scores = min_score + (max_score - min_score) * quantiles**exponents
        order = np.argsort(-scores)  # The frame's order would be an id that all agents share.
        rows, quantiles, scores = rows[order], quantiles[order], scores[order]

        range_scales = np.exp(statistics.log_error_slope * range_offsets[rows])
        gain = statistics.log_error_confidence_gain
        confidence_scales = np.exp(gain * (quantiles - 0.5)) / math.sqrt(math.sinh(gain) / gain)
        boxes, heights = self._measure_boxes(
            frame.boxes[rows],
            frame.heights[rows],
            latents[rows],
            range_scales * confidence_scales,
        )
        boxes[:, 2] = fold_headings(boxes[:, 2], visibility.pose[2] + statistics.min_heading)
        position_error, _, _, velocity_error = self._errors
        return {
            "objects": boxes,
            "object_velocities": rng.normal(frame.velocities[rows], velocity_error),
            "object_covariances": (position_error * range_scales)[:, None, None] ** 2 * np.eye(2),
            "object_kinds": frame.kinds[rows],
            "object_ids": np.array([self._object_ids[frame.actors[i]] for i in rows], np.int64),
            "object_scores": scores,
            "object_elevations": heights / 2,
            "object_heights": heights,
        }

    def _advance_latents(self, frame: Frame, rng: np.random.Generator) -> FloatArray:
        """Return the (n, 7) latent variables of the road users in `frame`."""
        shape = len(frame.actors), len(LATENT_NAMES)
        if frame.actors != self._actors:
            previous = dict(zip(self._actors, self._correlated_latents, strict=True))
            self._actors, self._correlated_latents = frame.actors, rng.standard_normal(shape)
            for row, actor in enumerate(frame.actors):
                if actor in previous:
                    self._correlated_latents[row] = previous.pop(actor)
            for departed_actor in previous:
                self._object_ids.pop(departed_actor, None)
        decay = np.exp(
            -abs(frame.time - self._time) / np.array(V2V4REAL_STATISTICS.correlation_times)
        )
        innovations, white_noise = rng.standard_normal((2, *shape))
        correlated = decay * self._correlated_latents + np.sqrt(1 - decay**2) * innovations
        self._time, self._correlated_latents = frame.time, correlated
        fractions = np.array(V2V4REAL_STATISTICS.correlated_fractions)
        return np.sqrt(fractions) * correlated + np.sqrt(1 - fractions) * white_noise

    def _measure_boxes(
        self, boxes: FloatArray, heights: FloatArray, latents: FloatArray, scales: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Add errors to true boxes and heights. `scales` multiply those of position and heading."""
        position_error, heading_error, size_error, _ = self._errors
        fraction = V2V4REAL_STATISTICS.longitudinal_variance_fraction
        local_errors = latents[:, 1:3] @ [math.sqrt(2 * fraction), 1j * math.sqrt(2 - 2 * fraction)]
        position_errors = position_error * scales * local_errors * np.exp(1j * boxes[:, 2])
        sizes = np.column_stack((boxes[:, 3:], heights))
        sizes *= 1 + size_error / REFERENCE_SIZE * latents[:, 4:]
        sizes = np.maximum(sizes, MIN_DETECTED_SIZE)
        measured = np.empty_like(boxes)
        measured[:, 0] = boxes[:, 0] + position_errors.real
        measured[:, 1] = boxes[:, 1] + position_errors.imag
        measured[:, 2] = boxes[:, 2] + heading_error * scales * latents[:, 3]
        measured[:, 3:] = sizes[:, :2]
        return measured, sizes[:, 2].copy()


def compute_range_offsets(boxes: FloatArray, pose: FloatArray) -> FloatArray:
    """Return each box's distance from `pose` minus `REFERENCE_RANGE`, within the fitted range."""
    ranges = np.hypot(boxes[:, 0] - pose[0], boxes[:, 1] - pose[1])
    return np.minimum(ranges, MAX_FITTED_RANGE) - REFERENCE_RANGE


def compute_miss_probabilities(miss_rate: float, range_offsets: FloatArray) -> FloatArray:
    """Return the probability of missing a visible object; its log odds are linear in range."""
    weights = miss_rate * np.exp(V2V4REAL_STATISTICS.miss_log_odds_slope * range_offsets)
    return weights / (weights + 1 - miss_rate)


def fold_headings(headings: FloatArray, min_heading: float) -> FloatArray:
    """Flip by π each heading that is not within π above `min_heading`."""
    return min_heading + (headings - min_heading) % math.pi
