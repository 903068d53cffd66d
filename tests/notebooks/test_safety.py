"""The bus stop: its geometry, and what counts as a warning."""

import numpy as np
import pytest
import xarray as xr
from shapely import LineString, box

import cpcore as cp
from cpcore.world.scene import Timeline
from experiments import safety
from experiments.safety import Encounter, can_stop_in_time, debounce_alarms, measure_warning_times

PERFECT_DETECTOR = cp.Settings(
    miss_rate=0, position_error=0, size_error=0, min_visible=0.4, particles=100
)


@pytest.mark.parametrize("seed", range(3))
def test_without_braking_the_bumper_meets_the_pedestrian(seed):
    encounter = Encounter.sample(seed)
    _, car, pedestrian = Timeline(encounter.create_scene()).frame(encounter.impact_time).boxes
    assert car[0] + car[3] / 2 == pytest.approx(pedestrian[0] - pedestrian[4] / 2)
    assert abs(pedestrian[1] - car[1]) <= car[4] / 2


def test_warning_starts_at_line_of_sight_without_a_unit_and_immediately_with_one():
    table = measure_warning_times(4, "paper", 0, PERFECT_DETECTOR).squeeze()
    for seed in range(4):
        encounter = Encounter.sample(seed)
        timeline = Timeline(encounter.create_scene())
        for time in np.arange(0, encounter.impact_time, 0.02):
            (x, y, _, length, width), car, pedestrian = timeline.frame(time).boxes
            bus = box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
            if not LineString([car[:2], pedestrian[:2]]).intersects(bus):
                break
        without_unit, with_unit = table.warning.sel(seed=seed).values
        # Confirming takes two more frames; the outline appears slightly before or after its centre.
        assert without_unit == pytest.approx(encounter.impact_time - time - 0.25, abs=0.15)
        assert with_unit == pytest.approx(encounter.impact_time - 0.2)
    assert not table.spurious.any()


def test_a_unit_that_the_bus_blocks_gains_nothing():
    occluded_unit = cp.Settings(roadside=[(-20, safety.BUS_Y, 0)], roadside_sensors=[cp.Sensor(10)])
    without_unit, with_unit = (
        measure_warning_times(2, "paper", 0, occluded_unit).warning.squeeze().values
    )
    np.testing.assert_array_equal(without_unit, with_unit)


def test_constant_alarm_and_no_alarm_are_never_in_time():
    methods = {
        name: lambda grid, reports, *, obstacles, time, previous, p=p: np.full(grid.shape, p)
        for name, p in (("always", 1.0), ("never", 0.0))
    }
    table = measure_warning_times(1, methods, 0, PERFECT_DETECTOR)
    assert table.spurious.sel(fusion="always").all() and not table.warning.sel(fusion="never").any()
    assert not can_stop_in_time(table).any()


def test_alarm_needs_three_detections_and_survives_two_misses():
    detections = np.array([int(c) for c in "11011100100011"], dtype=bool)
    assert "".join(map(str, debounce_alarms(detections).astype(int))) == "00000111111000"


def test_in_time_means_the_stopping_distance_is_left():
    # At 12 m/s: 6 m while reacting and 12 m while braking, which take 1.5 s at full speed.
    table = xr.Dataset({"warning": ("seed", [1.49, 1.51]), "speed": 12.0, "spurious": False})
    assert can_stop_in_time(table).values.tolist() == [False, True]
    with pytest.raises(ValueError, match="braking must be above 0"):
        can_stop_in_time(table, braking=-6)
