"""Every setting takes effect or is refused."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cpcore as cp

OPTIONS = {"agents": 3, "noise": 1, "seeds": 1, "workers": 1, "progress": False}
SMALL = {"frames": 4, "particles": 50, "warm_up": 2, "run_in": 0.3, "cell_size": 0.25}
UNIT = (0, 12, 0)


def add_constant_bias(times, poses, sigma, rng):
    return poses[:, :2] + 3


def detect_nothing(frame, visibility, rng):
    return np.zeros((0, 5))


# Two values of each setting, and any other arguments that it needs to have an effect.
SWEEPS = {
    "grid_size": ([50, 70], {}),
    "cell_size": ([0.25, 1], {}),
    "grid_center": ([None, (10, 0)], {}),
    "sensor_range": ([10, 80], {}),
    "sensor_fov": ([1, 6], {}),
    "sensors": ([[], [[cp.Sensor(10)]]], {}),
    "placement": (["spread", "random"], {}),
    "roadside": ([[], [UNIT]], {}),
    "roadside_sensors": ([[cp.Sensor(5)], [cp.Sensor(50)]], {"roadside": [UNIT]}),
    "detector": (["realistic", detect_nothing], {}),
    "false_positives": ([None, 3], {}),
    "min_visible": ([0, 0.99], {}),
    "miss_rate": ([0, 0.5], {}),
    "position_error": ([0, 1], {}),
    "heading_error": ([0, 0.5], {}),
    "size_error": ([0, 0.5], {}),
    "velocity_error": ([0, 5], {"fusion": "robust"}),
    "gnss_correlation_time": ([0, 30], {}),
    "gnss_white_fraction": ([0, 0.5], {"gnss_correlation_time": 30}),
    "gnss_shared_fraction": ([0, 0.5], {}),
    "gnss_model": ([None, add_constant_bias], {}),
    "particles": ([20, 50], {}),
    "speed_sigma": ([0.1, 1], {}),
    "steering_sigma": ([0.005, 0.1], {}),
    "warm_up": ([0, 2], {}),
    "pose_error": ([0, 1], {}),
    "faults": ([[], [cp.Fault("jump")]], {}),
    "messages": (["reports", "cpm"], {}),
    "latency": ([0, 0.2], {}),
    "jitter": ([0, 0.2], {}),
    "loss": ([0, 1], {"link": lambda reports, time: reports}),
    "duplication": ([0, 1], {}),
    "radio_range": ([None, 1], {}),
    "frames": ([2, 4], {}),
    "window": ([2, 4], {}),
    "run_in": ([0, 0.3], {"latency": 0.2}),
    "frame": (["world", "ego"], {}),
}


@pytest.fixture(scope="module")
def scene():
    scene = cp.roundabout()
    return scene.isel(state=((scene.time >= 60) & (scene.time < 66)).values)


def run_sweep(scene, **changes):
    return cp.sweep(scene, **OPTIONS | SMALL | changes)


@pytest.mark.parametrize("name", [field.name for field in fields(cp.Settings)])
def test_every_setting_becomes_a_dimension_that_changes_the_scores(scene, name, tmp_path):
    values, other_arguments = SWEEPS[name]
    table = run_sweep(scene, **other_arguments, **{name: values})
    first, second = (table.isel({name: index}, drop=True) for index in range(2))
    assert not first.equals(second)
    alone = run_sweep(scene, **other_arguments, **{name: values[1]})
    xr.testing.assert_equal(second.grid_f1, alone.grid_f1)
    assert len(json.loads(table.settings)[name]) == 2
    table.to_netcdf(tmp_path / "table.nc")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensor_range": [10, 80], "sensors": [[cp.Sensor()]]}, "sensor_range .* because sensors"),
        ({"sensor_fov": 1, "sensors": [[cp.Sensor()]]}, "sensor_fov .* because sensors"),
        ({"cell_size": [0.25, 2], "grid": cp.Grid(70, 280)}, "cell_size .* because grid"),
        ({"grid_size": 50, "grid": cp.Grid(70, 280)}, "grid_size .* because grid"),
        ({"grid_center": (1, 1), "grid": cp.Grid(70, 280)}, "grid_center .* because grid"),
        ({"miss_rate": 0.5, "detector": detect_nothing}, "miss_rate .* custom detector"),
        ({"gnss_correlation_time": 5, "gnss_model": add_constant_bias}, "because gnss_model"),
        ({"placement": "random", "agents": None, "penetration_rate": 1}, "placement has no"),
        ({"penetration_rate": 0.5}, "penetration_rate replaces agents"),
        ({"gnss_white_fraction": [0, 1]}, "unless gnss_correlation_time is set"),
        ({"roadside_sensors": SWEEPS["roadside_sensors"][0]}, "unless roadside is set"),
        ({"faults": [cp.Fault("jump", slot=3)]}, "faults must have a slot below 3"),
        ({"faults": [cp.Fault("jump", start=1e4)]}, "faults must start by the scene's end"),
        ({"roadside": [(0, 12)]}, r"roadside must have shape .* got \(1, 2\)"),
        ({"pose_error": (0, 1)}, "pose_error .* radians"),
    ],
)
def test_setting_without_effect_is_refused(scene, changes, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(scene, **changes)


def test_play_and_observe_reject_a_fault_in_an_unused_slot(scene):
    options = {"agents": 2, "settings": cp.Settings(faults=[cp.Fault("jump", slot=2)])}
    with pytest.raises(ValueError, match="faults must have a slot below 2"):
        next(cp.play(scene, scene.time[0], **options))
    with pytest.raises(ValueError, match="faults must have a slot below 2"):
        cp.observe(scene, scene.time[0], **options)


def test_play_names_an_unknown_option(scene):
    with pytest.raises(TypeError, match=r"options must be among .* got \['nois'\]"):
        next(cp.play(scene, scene.time[0], nois=1))


def test_coordinates_of_a_result_are_valid_arguments(scene):
    table = run_sweep(scene)
    assert run_sweep(scene, agents=table.agents, noise=table.noise).equals(table)


def test_grid_that_agrees_with_the_settings_is_accepted(scene):
    settings = cp.Settings(grid_size=60, cell_size=0.7, grid_center=(1, 2))
    assert cp.observe(scene, scene.time[0], settings=settings, grid=cp.grid_for(scene, settings))


def test_preset_accepts_custom_models(scene):
    settings = cp.Settings.realistic(detector=detect_nothing, gnss_model=add_constant_bias)
    assert run_sweep(scene, settings=settings).others_recall < 0.1


def test_max_age_applies_over_a_channel_whose_latency_exceeds_the_run_in():
    fusion = {"short": cp.Method(max_age=1), "long": cp.Method(max_age=5)}
    table = run_sweep(cp.roundabout(), fusion=fusion, latency=1.5, frames=1)
    assert table.undecided.sel(fusion="long") < table.undecided.sel(fusion="short") - 0.2


def test_settings_stored_in_format_1_load():
    stored = json.loads(xr.load_dataset(Path(__file__).parent / "result-format-1.nc").settings)
    values = {
        field.name: stored[field.name] for field in fields(cp.Settings) if field.name in stored
    }
    values["roadside_sensors"] = [cp.Sensor(**sensor) for sensor in stored["roadside_sensors"]]
    settings = cp.Settings(**values)
    assert settings.frames == 6 and settings.is_paper_world
