import numpy as np
import pytest
import xarray as xr

import cpcore as cp
from cpcore import cpm
from cpcore.study.scenario import Scenario
from experiments import deployment

SETTINGS = cp.Settings(grid_center=(0, 0), frames=10, roadside=[(-20, 0, 0)])


@pytest.fixture(scope="module")
def scenario():
    """One parked car within the roadside unit's range, and one beyond it."""
    times = np.repeat(np.arange(10) / 10, 2)
    rows = {"time": times, "actor": [1, 2] * 10, "x": [-10, 30] * 10, "y": [10, -20] * 10}
    return Scenario(cp.make_scene(rows), SETTINGS)


@pytest.mark.parametrize(("rate", "expected_count"), [(0.0, 10), (1.0, 0)])
def test_only_unconnected_car_beyond_range_is_unobserved(scenario, rate, expected_count):
    counts = deployment.count_unobserved_road_users(scenario, SETTINGS, rate, seed=0)
    assert counts.present.sum() == 20
    assert counts.unobserved.sum() == expected_count
    assert counts.unobserved.sel(x=30, y=-20, method="nearest") == expected_count


def test_channel_load_counts_every_station(scenario, monkeypatch):
    monkeypatch.setattr(cpm.Sender, "send", lambda *_: [bytes(100)])
    load = deployment.measure_channel_load(scenario, SETTINGS, [0.0, 1.0], seed=0)
    assert load.message_rate.values.tolist() == [10, 30]
    assert load.channel_load.values.tolist() == [8, 24]


@pytest.mark.parametrize(("target", "expected"), [(0.1, 0), (0.5, 0.25), (0.9, np.nan)])
def test_required_rate_is_first_crossing(target, expected):
    awareness = xr.DataArray([0.2, 0.8, 0.4], {"penetration_rate": [0, 0.5, 1]})
    assert deployment.find_required_rate(awareness, target) == pytest.approx(expected, nan_ok=True)
