"""The measurements of the robust method, and its results on both roundabouts."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import cpcore as cp
from experiments import calibration, occlusion, single_frame
from experiments.case_study import CaseStudy
from experiments.monte_carlo import measure_over_seeds


@pytest.fixture(scope="module", params=["default", "real"])
def case(request):
    if request.param == "default":
        return CaseStudy()
    return CaseStudy(
        str(request.getfixturevalue("real_data") / "interaction/vehicle_tracks_000.csv")
    )


def test_auroc_is_the_mann_whitney_statistic_and_the_area_under_roc():
    rng = np.random.default_rng(0)
    is_error = rng.random(500) < 0.2
    uncertainty = np.round(rng.normal(is_error, 1), 1)  # With ties.
    expected = (
        mannwhitneyu(uncertainty[is_error], uncertainty[~is_error]).statistic
        / is_error.sum()
        / (~is_error).sum()
    )
    assert calibration.compute_auroc(uncertainty, is_error) == pytest.approx(expected)
    rates = np.linspace(0, 1, 4001)
    area = np.trapezoid(calibration.compute_roc(uncertainty, is_error, rates), rates)
    assert area == pytest.approx(expected, abs=1e-3)


def test_recalibration_gives_each_group_its_occupied_fraction():
    fractions = calibration.recalibrate_by_group(
        np.array([7, 2, 7, 7, 2]), np.array([1, 0, 1, 0, 0], bool)
    )
    np.testing.assert_allclose(fractions, [2 / 3, 0, 2 / 3, 2 / 3, 0])


def test_alignment_removes_most_of_the_loss_from_pose_error(case):
    f1 = measure_over_seeds(
        single_frame.measure_pose_error_effect, case, 2, 1, frames=30, fusion=("paper", "robust")
    ).grid_f1
    paper, robust = 1 - f1.sel(peers="off").mean("seed").values
    assert robust < paper / 4


def test_robust_grid_is_calibrated_and_reliability_detects_errors(case):
    result = measure_over_seeds(calibration.measure_calibration, case, 2, 1, frames=80).mean("seed")
    _, recalibrated, robust = result.brier.values
    auroc, *baselines, _ = result.auroc.values
    assert robust < recalibrated / 2
    assert auroc > max(0.9, *baselines)


def test_only_tracking_recalls_occluded_objects(case):
    hidden = measure_over_seeds(
        occlusion.count_occluded_cells, case, 2, 1, frames=300, fusion=("paper", "robust")
    )
    total = hidden.sel(hidden=slice(None, 1.0)).sum(["seed", "hidden"])
    paper, robust = (total.found / total.cells).values
    assert paper < 0.01 and robust > 0.85


def test_existence_probabilities_are_calibrated(case):
    worlds = {"scores": cp.Settings.realistic(), "no scores": cp.Settings(false_positives=2)}
    sums = calibration.measure_existence_calibration(case, 0, 60, worlds).existence
    count, forecast, observed = sums.transpose("sum", ...)
    assert (abs(forecast - observed).sum("bin") / count.sum("bin") < 0.06).all()
