"""Fit the realistic detector to V2V4Real's training split.

Only vehicle 0 is used, since the training split has no pose, and so no ranges, for vehicle 1.
Run `python -m experiments.detector_fit path/to/DMSTrack` in `notebooks/` to print the result.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from pprint import pprint
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq, linear_sum_assignment, minimize
from scipy.spatial.distance import cdist
from scipy.special import expit, log_expit, ndtri, owens_t

import cpcore as cp
from cpcore.perception.field_of_view.box_visibility import compute_visible_fractions
from cpcore.world.clutter import ClutterStatistics
from cpcore.world.realistic_detector import (
    LATENT_NAMES,
    REFERENCE_RANGE,
    REFERENCE_SIZE,
    DetectorStatistics,
    fold_headings,
)
from cpcore.world.timeline import FRAME_RATE

LABEL_DIRECTORY = "AB3DMOT/scripts/KITTI/v2v4real_train_label"
DETECTION_DIRECTORY = (
    "AB3DMOT/data/v2v4real/detection/multi_sensor_differentiable_kalman_filter_Car_train/ego"
)
EXCLUDED_SEQUENCES = {"0000"}  # Its labels are a copy of those of test sequence 0000.
BOX_COLUMNS = ["height", "width", "length", "x", "z", "y", "yaw"]
DETECTION_HALF_EXTENT = 70.4, 40.0  # m along x and y
EGO_RADIUS = 2.5  # m; a label this close is vehicle 0, which does not detect itself
MATCH_GATE = 2.0  # m
MIN_SCORE = 0.2
LAGS = 1, 10  # frames between which correlations are matched


def match_positions(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of the optimal assignment of (n, 2) points within `MATCH_GATE`."""
    distances = cdist(first, second)
    rows, columns = linear_sum_assignment(np.minimum(distances, MATCH_GATE))
    is_match = distances[rows, columns] < MATCH_GATE
    return rows[is_match], columns[is_match]


def read_sequence(root: Path, sequence: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the labels, each with its `detected_*` columns, and the false positives."""
    labels = pd.read_csv(root / LABEL_DIRECTORY / f"{sequence}.txt", sep=" ", header=None)
    labels = labels[[0, 1, *range(10, 17)]].set_axis(["frame", "id", *BOX_COLUMNS], axis=1)
    detections = pd.read_csv(root / DETECTION_DIRECTORY / f"{sequence}.txt", header=None)
    detections = detections[[0, *range(6, 14)]].set_axis(["frame", "score", *BOX_COLUMNS], axis=1)
    is_inside = (labels[["x", "y"]].abs() < np.array(DETECTION_HALF_EXTENT)).all(axis=1)
    labels = labels[is_inside & (np.hypot(labels.x, labels.y) > EGO_RADIUS)].reset_index(drop=True)

    boxes = labels[["x", "y", "yaw", "length", "width"]].to_numpy()
    positions, detection_rows = detections[["x", "y"]].to_numpy(), detections.frame.to_numpy()
    matches, visible_fractions = np.full(len(labels), -1), np.zeros(len(labels))
    for frame, rows in labels.groupby("frame").indices.items():
        visible_fractions[rows] = compute_visible_fractions(
            np.zeros(3), [cp.Sensor(100.0)], boxes[rows], np.zeros((0, 5))
        )
        candidates = np.flatnonzero(detection_rows == frame)
        label_indices, candidate_indices = match_positions(boxes[rows, :2], positions[candidates])
        matches[rows[label_indices]] = candidates[candidate_indices]
    matched = detections.reindex(matches).reset_index(drop=True).add_prefix("detected_")
    labels = labels.join(matched).assign(sequence=sequence, visible_fraction=visible_fractions)
    false_positives = detections[~detections.index.isin(matches)].reset_index(drop=True)
    return labels, link_false_positives(false_positives)


def link_false_positives(false_positives: pd.DataFrame) -> pd.DataFrame:
    """Add whether each false positive continues one of the previous frame, and is continued."""
    positions = false_positives[["x", "y"]].to_numpy()
    rows_by_frame = false_positives.groupby("frame").indices
    has_predecessor, has_successor = np.zeros((2, len(false_positives)), bool)
    for frame, rows in rows_by_frame.items():
        if (next_rows := rows_by_frame.get(frame + 1)) is not None:
            earlier, later = match_positions(positions[rows], positions[next_rows])
            has_successor[rows[earlier]] = has_predecessor[next_rows[later]] = True
    return false_positives.assign(has_predecessor=has_predecessor, has_successor=has_successor)


def pair_frames(table: pd.DataFrame, lag: int) -> pd.DataFrame:
    """Join each row with the same object's row `lag` frames later, suffixed `_later`."""
    later = table.assign(frame=table.frame - lag)
    return table.merge(later, on=["sequence", "id", "frame"], suffixes=("", "_later"))


def fit_line(
    negative_log_likelihood: Callable[[np.ndarray], Any], *predictors: pd.Series
) -> np.ndarray:
    """Return the intercept and slopes that minimize a loss of the linear predictor."""
    design = np.column_stack((np.ones(len(predictors[0])), *predictors))
    initial = np.zeros(design.shape[1])
    return minimize(lambda weights: negative_log_likelihood(design @ weights).mean(), initial).x


def estimate_confidence_correlation(labels: pd.DataFrame, lag: int) -> float:
    """Return the latent correlation that gives the observed rate of two misses `lag` apart."""
    pairs = pair_frames(labels[["sequence", "id", "frame", "is_missed", "miss_probability"]], lag)
    probabilities = (pairs.miss_probability + pairs.miss_probability_later).to_numpy() / 2
    observed = (pairs.is_missed & pairs.is_missed_later).mean()

    def compute_residual(correlation: float) -> float:
        slope = math.sqrt((1 - correlation) / (1 + correlation))
        return (probabilities - 2 * owens_t(ndtri(probabilities), slope)).mean() - observed

    return brentq(compute_residual, 0, 1, xtol=1e-5)


def fit_misses_and_errors(labels: pd.DataFrame) -> dict:
    """Return the `DetectorStatistics` fields that describe true objects."""
    # The simulator computes occlusion itself, so occluded labels must not lower its recall again.
    labels = labels[labels.visible_fraction > cp.Settings().min_visible].copy()
    labels["range_offset"] = np.hypot(labels.x, labels.y) - REFERENCE_RANGE
    labels["is_missed"] = labels.detected_score.isna()
    signs = np.where(labels.is_missed, 1, -1)
    miss_log_odds, miss_slope = fit_line(lambda z: -log_expit(signs * z), labels.range_offset)
    labels["miss_probability"] = expit(miss_log_odds + miss_slope * labels.range_offset)

    hits = labels[~labels.is_missed].copy()
    max_score = hits.detected_score.quantile(0.99)
    scores = ((hits.detected_score - MIN_SCORE) / (max_score - MIN_SCORE)).clip(0, 1).to_numpy()
    # The mean of a uniform quantile to the power exp(z) is expit(-z).
    exponent, exponent_slope = fit_line(lambda z: (expit(-z) - scores) ** 2, hits.range_offset)
    quantiles = scores ** np.exp(-exponent - exponent_slope * hits.range_offset)

    offsets = (hits.detected_x - hits.x + 1j * (hits.detected_y - hits.y)).to_numpy()
    offsets = offsets * np.exp(-1j * hits.yaw.to_numpy())
    variances = np.abs(offsets) ** 2 / 2
    log_error, error_slope, gain = fit_line(
        lambda z: 2 * z + variances * np.exp(-2 * z), hits.range_offset, quantiles - 0.5
    )
    scales = np.exp(error_slope * hits.range_offset + gain * (quantiles - 0.5))
    scales /= math.sqrt(math.sinh(gain) / gain)
    hits["longitudinal"], hits["lateral"] = offsets.real / scales, offsets.imag / scales
    hits["heading"] = fold_headings(hits.detected_yaw - hits.yaw, -math.pi / 2) / scales
    for side in ("length", "width", "height"):
        hits[side] = REFERENCE_SIZE * (hits[f"detected_{side}"] / hits[side] - 1)

    correlations = np.empty((len(LAGS), len(LATENT_NAMES)))
    for row, lag in zip(correlations, LAGS, strict=True):
        pairs = pair_frames(hits[["sequence", "id", "frame", *LATENT_NAMES[1:]]], lag)
        row[0] = estimate_confidence_correlation(labels, lag)
        row[1:] = [pairs[name].corr(pairs[f"{name}_later"]) for name in LATENT_NAMES[1:]]
    times = (LAGS[1] - LAGS[0]) / FRAME_RATE / np.log(correlations[0] / correlations[1])

    def count_unexplained_headings(min_heading: float) -> int:
        return ((hits.detected_yaw - min_heading) % math.tau >= math.pi).sum()

    return {
        "miss_rate": expit(miss_log_odds),
        "miss_log_odds_slope": miss_slope,
        "position_error": math.exp(log_error) * math.sqrt(math.sinh(gain) / gain),
        "longitudinal_variance_fraction": (hits.longitudinal**2).sum()
        / (hits.longitudinal**2 + hits.lateral**2).sum(),
        # Heading errors have heavy tails, so this is the σ of a normal with the same median.
        "heading_error": hits.heading.abs().median() / ndtri(0.75),
        "size_error": math.sqrt((hits[["length", "width"]] ** 2).mean(axis=None)),
        "log_error_slope": error_slope,
        "log_error_confidence_gain": gain,
        "min_heading": min(np.radians(np.arange(-180, 180, 5)), key=count_unexplained_headings),
        "score_bounds": (MIN_SCORE, max_score),
        "log_score_exponent": exponent,
        "log_score_exponent_slope": exponent_slope,
        "correlated_fractions": tuple(correlations[0] * np.exp(LAGS[0] / FRAME_RATE / times)),
        "correlation_times": tuple(times),
    }


def fit_false_positives(false_positives: pd.DataFrame, frame_count: int) -> dict:
    """Return the fields of `ClutterStatistics`."""
    half_length, half_width = DETECTION_HALF_EXTENT
    # The largest circle within the detection area, so that no range is cropped.
    ranges = np.hypot(false_positives.x, false_positives.y) / half_width
    survival = false_positives.groupby("has_predecessor").has_successor.mean()
    return {
        "density": len(ranges) / frame_count / (4 * half_length * half_width),
        "range_exponent": -1 / np.log(ranges[ranges < 1]).mean(),
        "survival": tuple(survival),
        "size": tuple(false_positives[["length", "width", "height"]].median()),
        "min_score": MIN_SCORE,
        "mean_score": false_positives.score.mean(),
    }


def round_values(values: Any) -> Any:
    """Round a number, or those in a tuple or a dict, to 3 significant digits."""
    if isinstance(values, dict):
        return {name: round_values(value) for name, value in values.items()}
    return tuple(map(round_values, values)) if isinstance(values, tuple) else float(f"{values:.3g}")


def fit_detector(root: Path) -> DetectorStatistics:
    """Fit to the training sequences in the DMSTrack clone at `root`, to 3 significant digits."""
    sequences = {path.stem for path in (root / LABEL_DIRECTORY).glob("*.txt")} - EXCLUDED_SEQUENCES
    if not sequences:
        raise FileNotFoundError(f"{root / LABEL_DIRECTORY} has no training labels")
    tables = [read_sequence(root, sequence) for sequence in sorted(sequences)]
    labels, false_positives = (
        pd.concat(each, ignore_index=True) for each in zip(*tables, strict=True)
    )
    frame_count = (labels.groupby("sequence").frame.max() + 1).sum()
    clutter = ClutterStatistics(**round_values(fit_false_positives(false_positives, frame_count)))
    return DetectorStatistics(**round_values(fit_misses_and_errors(labels)), clutter=clutter)


if __name__ == "__main__":
    pprint(asdict(fit_detector(Path(sys.argv[1]))), sort_dicts=False, width=100)
