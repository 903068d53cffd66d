"""A sweep's object metrics, awareness by kind, and coverage of the road."""

import numpy as np
import pytest
import xarray as xr

import cpcore as cp
from cpcore.study.metrics.cells import COUNTS, compute_metrics
from cpcore.world.road_surface import join_polylines
from cpcore.world.scene import replace_static_variables

OPTIONS = {"seeds": 1, "particles": 100, "workers": 1, "progress": False}
EXACT = {"position_error": 0, "heading_error": 0, "size_error": 0, "miss_rate": 0, "noise": 0}


@pytest.fixture(scope="module")
def scene():
    """A unit at the origin sees a car and a pedestrian; a bus hides a second pedestrian."""
    actors = {
        "actor": ["car", "bus", "visible", "hidden"],
        "kind": ["car", "bus", "pedestrian", "pedestrian"],
        "x": [-10, 10, 0, 20],
        "y": [0, 0, 10, 0],
    }
    rows = {name: np.tile(values, 5) for name, values in actors.items()}
    return cp.make_scene(rows | {"time": np.arange(5).repeat(4) / 10, "yaw": 0.0})


def test_metrics_of_an_exact_detector_that_sees_three_of_four(scene):
    options = OPTIONS | EXACT | {"roadside": [(0, 0, 0)], "fusion": ("paper", "late_fusion")}
    table = cp.sweep(scene, 0, metrics=("kinds", "objects"), **options)
    expected = {"ap_50": 0.75, "ap_70": 0.75, "mota": 0.75, "hota": 0.75**0.5, "id_switches": 0}
    expected |= {"gospa": 2**0.5, "vehicle_awareness": 1, "pedestrian_awareness": 0.5}
    for name, value in (expected | {"cyclist_awareness": np.nan}).items():
        np.testing.assert_allclose(table[name], value, err_msg=name)
    default = cp.sweep(scene, 0, **options)
    assert not {"ap_50", "hota", "vehicle_awareness"} & set(default)
    xr.testing.assert_equal(table[list(default)], default)


def test_coverage_of_the_road_counts_only_its_cells(scene):
    options = OPTIONS | {"noise": 0, "roadside": [(0, -20, 0)], "coverage_region": "road"}
    options |= {"roadside_sensors": [cp.Sensor(10)], "grid_center": (0, 0)}
    with pytest.raises(ValueError, match="scene has no road surface"):
        cp.sweep(scene, 0, **options)
    square = join_polylines([[(0, -20), (20, -20), (20, -10), (0, -10)]])
    table = cp.sweep(replace_static_variables(scene, road_surface=square), 0, **options)
    assert table.coverage.item() == pytest.approx(np.pi * 10**2 / 4 / 200, abs=0.005)


def fuse_wrapped(grid, reports, *, obstacles, time, previous):
    state = None if previous is None else previous.state
    fused = cp.fuse(grid, reports, "robust", state, obstacles, time)
    return cp.FusionResult(fused.probability, fused.objects, fused.poses, fused.flags, fused)


def test_custom_method_scores_like_the_built_in_one_that_it_wraps():
    settings = cp.Settings.realistic(frame="ego", frames=10, window=5, latency=0.1)
    fusion = "robust", fuse_wrapped
    table = cp.sweep(
        cp.roundabout(), 3, 1, fusion=fusion, settings=settings, metrics="objects", **OPTIONS
    )
    xr.testing.assert_equal(table.isel(fusion=0, drop=True), table.isel(fusion=1, drop=True))
    assert (table.ap_50 > 0.1).all()


def test_counts_are_read_by_label():
    counts = np.random.default_rng(0).uniform(1, 2, len(COUNTS))
    reordered = compute_metrics(np.append(counts[::-1], 7), (*COUNTS[::-1], "additional"))
    assert reordered == compute_metrics(counts)


@pytest.mark.parametrize("detector", ["paper", "realistic"])
@pytest.mark.parametrize(("wall_height", "expected"), [(1.0, 1), (8.0, 0)])
def test_elevated_sensor_sees_over_a_car_and_a_low_wall(detector, wall_height, expected):
    rows = {"time": 0.0, "actor": ["car", "walker"], "kind": ["car", "pedestrian"], "x": [8, 20]}
    scene = cp.make_scene(rows | {"y": 0.0, "yaw": 0.0}, [(14, 0, 0, 0.5, 10, wall_height)])
    sensors = {"ground": [cp.Sensor()], "pole": [cp.Sensor(height=6)]}
    options = OPTIONS | EXACT | {"roadside": [(0, 0, 0)], "roadside_sensors": sensors}
    fusion = "paper", "robust"
    table = cp.sweep(
        scene, 0, fusion=fusion, metrics="kinds", detector=detector, false_positives=0, **options
    )
    assert (table.pedestrian_awareness.sel(roadside_sensors="ground") == 0).all()
    assert table.pedestrian_awareness.sel(roadside_sensors="pole", fusion="paper") == expected
    assert (table.coverage.diff("roadside_sensors") > 0).all()
