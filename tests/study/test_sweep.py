import json
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cpcore as cp

IGNORE_DROPPED_FRAMES = pytest.mark.filterwarnings("ignore:.* are dropped")
SMALL = {"frames": 6, "window": 3, "noise": (0, 2), "seeds": 3, "particles": 100, "progress": False}


@pytest.fixture(scope="module")
def scene():
    return cp.roundabout()


@pytest.fixture(scope="module")
def table(scene):
    return cp.sweep(scene, workers=1, **SMALL)


def test_table_is_complete_and_survives_a_netcdf_round_trip(table, tmp_path):
    assert table.coverage.dims == ("fusion", "agents", "noise", "seed")
    assert (table.frames == 6).all()
    assert (table.coverage.diff("agents") > 0).all()
    assert (table.pose_rmse.sel(noise=0) < 1e-6).all() and (
        table.pose_rmse.sel(noise=2) > 0.05
    ).all()
    assert json.loads(table.settings)["fusion"]["paper"]["dilation"] == 0.25
    table.to_netcdf(tmp_path / "table.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "table.nc"), table)


def test_result_is_independent_of_the_other_swept_values(scene, table):
    fusion = {"wide": cp.Method(dilation=1), "paper": "paper"}
    other = cp.sweep(scene, (6, 3), fusion=fusion, **SMALL | {"noise": 2, "seeds": [2, 1]})
    selection = {"fusion": "paper", "agents": [3, 6], "noise": 2, "seed": [1, 2]}
    xr.testing.assert_equal(other.sel(selection), table.sel(selection))
    assert (other.grid_recall.diff("fusion") < 0).all()


def test_list_of_values_becomes_a_dimension(scene, table):
    swept = cp.sweep(scene, miss_rate=(cp.Settings().miss_rate, 1), workers=1, **SMALL)
    assert swept.coverage.dims == ("fusion", "agents", "noise", "miss_rate", "seed")
    xr.testing.assert_equal(swept.isel(miss_rate=0, drop=True), table)
    assert (swept.others_recall.sel(miss_rate=1).fillna(0) < 0.01).all()


def test_custom_link_determines_the_received_reports(scene):
    ego_only = cp.sweep(scene, link=lambda reports, time: reports[:1], **SMALL)
    assert (ego_only.grid_recall == ego_only.grid_recall.sel(agents=1)).all()


@IGNORE_DROPPED_FRAMES
def test_utm_coordinates_and_unix_times_give_the_same_coverage(scene, table):
    east, north = 691_000.0, 5_334_000.0
    translated_scene = scene.assign(x=scene.x + east, y=scene.y + north, time=scene.time + 1.7e9)
    translated_scene["obstacles"] = scene.obstacles + np.array([east, north, 0, 0, 0])
    ego = cp.observe(scene, 50.0)[0].agent
    original, translated = (
        cp.sweep(s, ego=ego, workers=1, **SMALL) for s in (scene, translated_scene)
    )
    xr.testing.assert_allclose(original.coverage, translated.coverage, atol=1e-4)


@IGNORE_DROPPED_FRAMES
def test_only_default_agent_counts_are_limited_to_a_small_scene():
    times = np.arange(40) / 10
    rows = {"time": [*times, *times[:10]], "actor": ["a"] * 40 + ["b"] * 10, "y": 0.0}
    scene = cp.make_scene(rows | {"x": [*5 * times, *(10 + 5 * times[:10])]})
    with pytest.warns(UserWarning, match=r"agents is \(1, 2\)"):
        table = cp.sweep(scene, seeds=1, progress=False)
    assert table.dropped_frames == 0.75 and (table.frames == 10).all()
    with pytest.raises(ValueError, match="agents must be at most 2"):
        cp.sweep(scene, agents=(1, 3))


@IGNORE_DROPPED_FRAMES
def test_f1_increases_with_the_agent_count_on_recorded_traffic(real_data):
    scene = cp.read_scene(real_data / "interaction/vehicle_tracks_000.csv")
    table = cp.sweep(scene, noise=2, seeds=2, frames=60, window=5, workers=1, progress=False)
    assert (table.grid_f1.diff("agents") > 0).all()
    assert (table.pose_rmse < 0.7).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": (0, -1)}, "noise must be at least 0"),
        ({"agents": (1, 1)}, "agents .* no duplicate"),
        ({"seeds": []}, "seeds must hold"),
        ({"fusion": "bayes"}, "method must be one of"),
        ({"method": "paper"}, "did you mean fusion"),
        ({"sensor_fov": 180}, "radians"),
        ({"cell_size": 0.001}, "cells must be"),
        ({"frame": "map"}, "frame must be one of"),
        ({"grid_center": (1e4, 0)}, "no frame of the scene has a vehicle"),
    ],
)
def test_invalid_argument_is_named(scene, options, message):
    with pytest.raises(ValueError, match=message):
        cp.sweep(scene, **options)


def test_worker_processes_give_the_same_results(scene, table):
    xr.testing.assert_equal(cp.sweep(scene, workers=2, **SMALL), table)


def test_cluster_gives_the_same_results(scene, table):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1"}
    options |= {"protocol": "tcp", "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        xr.testing.assert_equal(cp.sweep(scene, client=client, **SMALL), table)
        with pytest.raises(ValueError, match="workers has no effect with client"):
            cp.sweep(scene, client=client, workers=2, **SMALL)


def test_interrupted_sweep_resumes(scene, table, tmp_path, monkeypatch):
    module, computed_seeds = sys.modules["cpcore.study.sweep"], []
    score_run = module.score_batched_run

    def record_run(plan, run):
        computed_seeds.append(run[1])
        if computed_seeds == [0, 1]:
            raise KeyboardInterrupt
        return score_run(plan, run)

    monkeypatch.setattr(module, "score_batched_run", record_run)
    options = SMALL | {"workers": 1, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        cp.sweep(scene, **options)
    xr.testing.assert_identical(cp.sweep(scene, **options), table)
    assert computed_seeds == [0, 1, 1, 2]
    for other in ({"miss_rate": 0.5}, {"fusion": {"paper": cp.Method(dilation=0)}}, {"agents": 2}):
        computed_seeds[:] = [None]
        cp.sweep(scene, **options | other)
        assert len(computed_seeds) == 4
    computed_seeds[:] = [None]
    cp.sweep(scene.assign(length=scene.length + 0.1), **options)
    assert len(computed_seeds) == 4


def test_stored_result_of_format_1_loads():
    stored = xr.load_dataset(Path(__file__).parent / "result-format-1.nc")
    assert stored.result_format == 1 and json.loads(stored.settings)["frames"] == 6
    assert stored.grid_f1.dims == ("fusion", "agents", "noise", "seed")
    assert cp.plot.metric(stored, "grid_f1").lines
