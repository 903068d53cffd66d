"""The realistic detector, false positives, GNSS drift, and custom models of both."""

import math
import tarfile
from dataclasses import asdict
from itertools import pairwise

import numpy as np
import pytest

import cpcore as cp
from cpcore.world.detector import AgentVisibility
from cpcore.world.gnss_drift import GaussMarkovGnss
from cpcore.world.realistic_detector import V2V4REAL_STATISTICS, RealisticDetector
from cpcore.world.timeline import Frame
from experiments.detector_fit import fit_detector

SWEEP_OPTIONS = {"agents": 3, "seeds": 1, "frames": 10, "progress": False, "workers": 1}


@pytest.fixture(scope="module")
def scene():
    return cp.roundabout()


def create_frame(time, boxes):
    names = tuple(f"car{row:04d}" for row in range(len(boxes)))
    return Frame(time, names, np.full(len(boxes), "car"), boxes, np.zeros((len(boxes), 2)))


def detect_static_cars(distance, yaw=0.0, count=4000, frame_count=11):
    """Return the scores and x errors (frames, cars), NaN if missed, and the last headings."""
    statistics = V2V4REAL_STATISTICS
    errors = statistics.position_error, statistics.heading_error, statistics.size_error, 0.3
    detector, rng = RealisticDetector(0.4, statistics.miss_rate, errors), np.random.default_rng(0)
    boxes = np.tile([distance, 0, yaw, 4.5, 1.8], (count, 1))
    visibility = AgentVisibility("ego", -1, np.zeros(3), [cp.Sensor(100)], np.ones(count))
    scores, x_errors = np.full((2, frame_count, count), np.nan)
    for step in range(frame_count):
        result = detector(create_frame(step / 10, boxes), visibility, rng)
        scores[step, result["object_ids"]] = result["object_scores"]
        x_errors[step, result["object_ids"]] = result["objects"][:, 0] - distance
    return scores, x_errors, result["objects"][:, 2]


def test_detector_reproduces_its_miss_rate_and_position_error():
    scores, x_errors, _ = detect_static_cars(30.0)
    statistics = V2V4REAL_STATISTICS
    expected = statistics.position_error * math.sqrt(2 * statistics.longitudinal_variance_fraction)
    # 4,000 independent cars give standard errors of 0.004 and 2%.
    assert np.isnan(scores).mean() == pytest.approx(statistics.miss_rate, abs=0.015)
    assert np.nanstd(x_errors) == pytest.approx(expected, rel=0.06)


def test_misses_and_errors_persist():
    scores, x_errors, _ = detect_static_cars(30.0)
    is_missed = np.isnan(scores)
    assert is_missed[-1, is_missed[-2]].mean() > 0.5 > 0.1 > is_missed[-1, ~is_missed[-2]].mean()
    always_detected = x_errors[:, ~is_missed.any(axis=0)]
    correlations = np.corrcoef(always_detected)[0]
    assert correlations[1] > 0.7 > correlations[10] > 0.35


def test_distant_cars_have_more_misses_larger_errors_and_lower_scores():
    near_scores, near_errors, _ = detect_static_cars(10.0, count=500, frame_count=1)
    far_scores, far_errors, _ = detect_static_cars(55.0, count=500, frame_count=1)
    assert np.isnan(far_scores).mean() > np.isnan(near_scores).mean() + 0.2
    assert np.nanstd(far_errors) > 1.8 * np.nanstd(near_errors)
    assert np.nanmedian(far_scores) < np.nanmedian(near_scores) - 0.2


def test_oncoming_cars_are_flipped():
    _, _, headings = detect_static_cars(30.0, yaw=math.pi, count=200, frame_count=1)
    assert (np.cos(headings) > 0.8).all()


def collect_false_positives(settings, frame_count=600):
    """Return the reports of a single car, in front of a wall that hides x > 10."""
    rows = {"time": np.arange(frame_count) / 10, "actor": "ego", "x": 0.0, "y": 0.0, "yaw": 0.0}
    scene = cp.make_scene(rows, [(11, 0, 0, 2, 200)])
    outcomes = cp.play(scene, 0.0, frame_count, agents=1, settings=settings)
    return [outcome.reports[0] for outcome in outcomes]


def compute_recurrence(reports):
    ids = [set(report.object_ids.tolist()) for report in reports]
    return sum(len(a & b) for a, b in pairwise(ids)) / sum(map(len, ids[1:]))


def test_plain_false_positives_are_unscored_independent_and_in_view():
    reports = collect_false_positives(cp.Settings(false_positives=2, position_error=0))
    positions = np.concatenate([report.objects[:, :2] for report in reports])
    assert len(positions) / len(reports) == pytest.approx(2, abs=0.2)  # Standard error: 0.06.
    assert positions[:, 0].max() < 10.5
    assert 2 < np.hypot(*positions.T).min() < np.hypot(*positions.T).max() < 44.1
    assert reports[0].object_scores is None
    assert compute_recurrence(reports) == 0


def test_realistic_false_positives_recur_with_low_scores():
    reports = collect_false_positives(cp.Settings.realistic())
    scores = np.concatenate([report.object_scores for report in reports])
    expected_count = V2V4REAL_STATISTICS.clutter.density * math.radians(190) / 2 * 44**2
    assert len(scores) / len(reports) == pytest.approx(expected_count, rel=0.25)
    assert np.median(scores) == pytest.approx(0.28, abs=0.04)
    assert compute_recurrence(reports) == pytest.approx(0.58, abs=0.1)


def test_gnss_error_has_the_stated_variance_and_autocorrelation():
    rng, times, poses = np.random.default_rng(0), np.array([0, 0.001, 10]), np.zeros((3, 3))
    errors = np.array(
        [
            [GaussMarkovGnss(10, 0.25, 0.2, shared)(times, poses, 2.0, rng) for _ in range(2)]
            for shared in rng.standard_normal((3000, 2))
        ]
    )
    first = errors[:, :1, :1]
    covariances = (first * errors).mean(axis=(0, 3))
    expected = 4 * np.array([[1, 0.2 + 0.6, 0.2 + 0.6 / math.e], [0.2, 0.2, 0.2]])
    np.testing.assert_allclose(covariances, expected, atol=0.25)  # Standard error: 0.07.


def test_shared_bias_moves_all_vehicles_alike_and_no_roadside_unit(scene):
    settings = cp.Settings(gnss_shared_fraction=1, roadside=[(0, 12, 0)])
    exact = cp.observe(scene, 100.0, 3, noise=0, settings=settings)
    biased = cp.observe(scene, 100.0, 3, noise=2, settings=settings)
    *offsets, unit_offset = (b.pose[:2] - a.pose[:2] for a, b in zip(exact, biased, strict=True))
    assert np.hypot(*offsets[0]) > 0.7 > np.ptp(offsets, axis=0).max()
    assert not unit_offset.any()


def test_noise_level_does_not_depend_on_the_other_levels(scene):
    settings = cp.Settings.realistic()
    both = cp.sweep(scene, noise=(0, 2), settings=settings, **SWEEP_OPTIONS)
    alone = cp.sweep(scene, noise=2, settings=settings, **SWEEP_OPTIONS)
    assert alone.grid_f1.item() == both.grid_f1.sel(noise=2).item() < both.grid_f1[0, 0, 0].item()


class FrameCountingDetector:
    """Detects everything in view, and reports its own call count as the score."""

    call_count = 0

    def __call__(self, frame, visibility, rng):
        self.call_count += 1
        boxes = frame.boxes[visibility.visible_fractions > 0]
        return {"objects": boxes, "object_scores": np.full(len(boxes), self.call_count / 100)}


def add_eastward_bias(times, poses, sigma, rng):
    return poses[:, :2] + (5, 0)


def test_custom_models_compose_with_faults_and_the_channel(scene):
    detector = FrameCountingDetector()
    options = {"detector": detector, "gnss_model": add_eastward_bias, "run_in": 0.2}
    settings = cp.Settings(**options, latency=0.1, faults=[cp.Fault("omit", count=100)])
    (outcome,) = cp.play(scene, 100.0, agents=3, noise=0.5, settings=settings)
    ego, faulty, _ = outcome.reports
    view = outcome.truth.visibilities[0]
    np.testing.assert_allclose(ego.pose[:2] - view.pose[:2], (5, 0), atol=0.5)
    true_positions = outcome.frame.boxes[view.visible_fractions > 0, :2]
    true_ranges = np.hypot(*(true_positions - view.pose[:2]).T)
    np.testing.assert_allclose(np.hypot(*(ego.objects[:, :2] - ego.pose[:2]).T), true_ranges)
    assert set(ego.object_scores) == {0.03}  # Each agent has its own copy.
    assert detector.call_count == len(faulty.objects) == 0
    assert faulty.time == pytest.approx(99.9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"detector": FrameCountingDetector}, "detector must be .* got <class"),
        ({"detector": "real"}, "detector must be 'paper', 'realistic' or a function"),
        ({"detector": lambda *_: np.ones((2, 4))}, r"detector returned .* shape \(n, 5\)"),
        ({"detector": lambda *_: {"boxes": []}}, r"detector must return .* keys \['boxes'\]"),
        ({"gnss_model": lambda *_: np.ones(2)}, "gnss_model must return fixes of shape"),
    ],
)
def test_invalid_model_is_refused_by_name(scene, changes, message):
    with pytest.raises(ValueError, match=message):
        cp.observe(scene, 100.0, settings=cp.Settings(**changes))


def test_stored_statistics_are_the_fit_to_the_training_split(real_data, tmp_path):
    with tarfile.open(real_data / "v2v4real" / "DMSTrack.tar.xz") as archive:
        members = [member for member in archive if "_train" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    fitted, stored = asdict(fit_detector(tmp_path / "DMSTrack")), asdict(V2V4REAL_STATISTICS)
    fitted, stored = (each.pop("clutter") | each for each in (fitted, stored))
    for name, value in stored.items():
        assert fitted[name] == pytest.approx(value, rel=0.01), name


def test_pose_covariance_is_consistent_under_drift(scene):
    settings, squares = cp.Settings.realistic(particles=300, run_in=0), []
    for seed in range(25):
        (outcome,) = cp.play(scene, 10.0 + 10 * seed, noise=2, seed=seed, settings=settings)
        for report, view in zip(outcome.reports, outcome.truth.visibilities, strict=True):
            error = (report.pose - view.pose)[:2]
            squares.append(error @ np.linalg.solve(report.covariance[:2, :2], error))
    assert np.mean(squares) == pytest.approx(2, abs=0.6)  # χ² with 2 degrees; 3 standard errors.
