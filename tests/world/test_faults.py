from dataclasses import replace

import numpy as np
import pytest

import cpcore as cp
from cpcore.world.faults import FAULT_KINDS, PHANTOM_ID, explain_undetected_fault
from experiments import fault_detection
from experiments.case_study import CaseStudy


def play_reports(*faults):
    settings = replace(fault_detection.DEFAULT_WORLD, faults=faults, run_in=0.0)
    return [each.reports for each in cp.play(cp.roundabout(), 100.0, 5, settings=settings)]


def compute_ranges(report):
    return np.sort(np.hypot(*(report.objects[:, :2] - report.pose[:2]).T))


@pytest.mark.parametrize("kind", FAULT_KINDS)
def test_fault_changes_only_its_agent_as_documented(kind):
    fault_free, faulty = play_reports(), play_reports(cp.Fault(kind, slot=2))
    for slot in 0, 1, 3, 4, 5:
        assert faulty[-1][slot] == fault_free[-1][slot]
    before, after = fault_free[-1][2], faulty[-1][2]
    assert len(before.objects) > 1
    np.testing.assert_array_equal(after.covariance, before.covariance)
    if kind == "invent":
        np.testing.assert_array_equal(after.objects[after.object_ids != PHANTOM_ID], before.objects)
        assert len(after.objects) == len(before.objects) + 1
    elif kind == "omit":
        np.testing.assert_allclose(compute_ranges(after), compute_ranges(before)[1:])
    elif kind == "jump":
        assert np.linalg.norm(after.pose - before.pose) == pytest.approx(5.0)
        np.testing.assert_allclose(compute_ranges(after), compute_ranges(before))
    else:
        np.testing.assert_allclose(compute_ranges(after), compute_ranges(fault_free[0][2]))
        assert after.time == before.time


@pytest.mark.parametrize(
    ("kind", "agent", "expected"),
    [
        ("jump", "absent", "no report of the faulty agent"),
        ("invent", 0, "no free ground"),
        ("jump", 0, "too few objects"),
        ("omit", 0, "no other agent reports"),
        ("omit", 1, "not yet confirmed"),
        ("freeze", 0, "not yet repeated"),
    ],
)
def test_undetected_fault_is_explained(kind, agent, expected):
    sensors = [cp.Sensor(30.0)]
    reports = [
        cp.Report(0, 0.0, (0, 0, 0), sensors=sensors, objects=[(10, 0, 0, 4, 2)]),
        cp.Report(1, 0.0, (0, 10, 0), sensors=sensors),
    ]
    assert expected in explain_undetected_fault(cp.Fault(kind), agent, reports)


@pytest.fixture(scope="module", params=["default", "real"])
def case(request):
    if request.param == "default":
        return CaseStudy()
    data_directory = request.getfixturevalue("real_data")
    return CaseStudy(str(data_directory / "interaction/vehicle_tracks_000.csv"))


def test_each_fault_is_flagged_and_other_agents_are_not(case):
    counts = fault_detection.evaluate_faults(case, seed=0, episodes=5)
    settled = counts.sel(delay=slice(1.0, None)).sum("delay")
    # Five episodes give rough rates; notebook beyond/04 measures them.
    assert (settled.detected > 0.55 * settled.faulty).all()
    assert counts.false_alarms.sum() < 0.02 * counts.fault_free.sum()


def test_false_alarms_are_rare_in_every_world(case):
    counts = fault_detection.evaluate_false_alarms(case, seed=0, episodes=4)
    assert (counts.false_alarms <= 0.02 * counts.fault_free).all()


def test_invented_car_is_flagged_from_a_single_frame(case):
    counts = fault_detection.evaluate_single_frames(case, seed=0, frames=100)
    # The expected rate is 96%, with a standard error of 2.5% here.
    assert counts.detected >= 0.9 * counts.faulty > 40
    assert counts.false_alarms <= 0.02 * counts.fault_free
