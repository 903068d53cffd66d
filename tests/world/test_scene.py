from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from traffic import assert_scene_equals, get_rows, make_circular_tracks

from cpcore.utils.files import write_atomically
from cpcore.world.kinds import classify_blueprint, classify_label
from cpcore.world.readers import read_scene
from cpcore.world.scene import (
    Timeline,
    check_scene,
    make_scene,
    obstacles_of,
    scene_hash,
    write_scene,
)

WALL = [(1.0, 2.0, 0.5, 10.0, 0.3)]
SINGLE_TRACK = {"time": [0.0, 1.0], "actor": "a", "x": [0.0, 5.0], "y": 0.0}


def test_unordered_and_duplicate_rows_give_a_sorted_scene():
    truth = make_circular_tracks()
    scene = make_scene(pd.concat([truth, truth[:7]]).sample(frac=1, random_state=0))
    assert (np.diff(scene.time) >= 0).all()
    assert_scene_equals(scene, truth, atol=0)
    assert scene_hash(scene) == scene_hash(make_scene(truth))


def test_velocity_and_heading_follow_from_positions():
    truth = make_circular_tracks()
    scene = make_scene(truth.drop(columns=["yaw", "vx", "vy"]))
    # One-sided differences at a track's ends lag by half a step of 0.1 s at 1.8 m/s².
    assert_scene_equals(scene, truth, atol=0.091)


def test_position_noise_does_not_rotate_a_stationary_car():
    time = np.arange(250) / 25
    x, y = np.random.default_rng(0).normal(0, 0.02, (2, 250))
    scene = make_scene({"time": time, "actor": 1, "x": x, "y": y + 5 * np.clip(time, 3, 6)})
    assert np.abs(scene.yaw - np.pi / 2).max() < 0.2


def test_missing_kinds_and_sizes_get_their_defaults():
    table = {"time": 0, "actor": list("abcde"), "x": np.arange(5) * 20, "y": 0}
    table |= {"kind": ["Cyclist", "Bus", None, None, ""], "length": [0, 9, 0.5, 10, None]}
    scene = make_scene(table)
    assert scene.kind.values.tolist() == ["bicycle", "bus", "pedestrian", "truck", "car"]
    assert scene.length.values.tolist() == [1.8, 9, 0.5, 10, 4.5]
    assert scene.width.values.tolist() == [0.6, 2.5, 0.6, 2.5, 1.8]


def test_size_in_one_row_fills_the_track():
    assert make_scene(SINGLE_TRACK | {"length": [None, 3.9]}).length.values.tolist() == [3.9, 3.9]


def test_input_table_is_not_modified():
    table = make_circular_tracks().assign(yaw=np.nan, vx=np.nan)
    make_scene(table)
    assert table.yaw.isna().all() and table.vx.isna().all()


@pytest.mark.parametrize("zone", [None, "Europe/Athens"])
def test_dates_become_unix_time(zone):
    dates = pd.to_datetime([1.7e9, 1.7e9 + 1], unit="s", utc=True).tz_convert(zone)
    assert make_scene(SINGLE_TRACK | {"time": dates}).time.values.tolist() == [1.7e9, 1.7e9 + 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [0, np.nan]}, "x must be finite, got nan in row 1"),
        ({"yaw": [np.inf, 0]}, "yaw must be finite"),
        ({"width": [1, -1]}, "width must not be negative"),
        ({"y": ["north", "south"]}, "y must be numeric"),
        ({"actor": ["a", None]}, "actor is missing in row 1"),
        ({"time": [0, 0]}, "'a' has two positions at time 0"),
        ({"x": [0, 1, 2]}, "columns of equal length"),
        ({"time": [], "x": []}, "no rows"),
    ],
)
def test_invalid_table_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        make_scene(SINGLE_TRACK | change)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda scene: "tracks.csv", "use read_scene"),
        (lambda scene: scene.drop_vars("vx"), "lacks vx"),
        (lambda scene: scene.isel(state=[1, 0]), "sorted by time"),
        (lambda scene: scene.isel(state=[]), "no rows"),
        (lambda scene: scene.where(scene.time < 1), "NaN or infinite in row 1"),
        (lambda scene: scene.assign(time=scene.time.assign_attrs(units="ms")), "in seconds"),
    ],
)
def test_invalid_scene_is_rejected(corrupt, message):
    with pytest.raises(ValueError, match=message):
        check_scene(corrupt(make_scene(SINGLE_TRACK)))


def test_obstacles_survive_selecting_rows_with_where():
    scene = make_scene(make_circular_tracks(), WALL)
    assert obstacles_of(scene.where(scene.time > 1, drop=True)).tolist() == [list(WALL[0])]


def test_hash_depends_on_every_column_and_the_obstacles():
    truth = make_circular_tracks()
    changed = [truth.assign(**{key: truth[key] + 1e-9}) for key in truth.select_dtypes("number")]
    changed += [truth.assign(kind="truck"), truth.assign(actor=truth.actor + "b"), truth]
    hashes = {scene_hash(make_scene(table)) for table in changed}
    assert len(hashes | {scene_hash(make_scene(truth, WALL))}) == len(changed) + 1


@pytest.mark.parametrize("obstacles", [(), WALL])
@pytest.mark.parametrize("write", [write_scene, xr.Dataset.to_netcdf])
def test_netcdf_round_trip_is_lossless(tmp_path, write, obstacles):
    truth = make_circular_tracks(center=(712345.678, 5641501.234))
    scene = make_scene(truth.assign(time=truth.time + 1.7e9, actor="λ" + truth.actor), obstacles)
    write(scene, tmp_path / "scene.nc")
    xr.testing.assert_identical(read_scene(tmp_path / "scene.nc"), scene)
    assert xr.load_dataset(tmp_path / "scene.nc").actor.values[0] == "λ1"


def test_format_1_file_is_readable():
    scene = read_scene(Path(__file__).parent / "data" / "scene_format_1.nc")
    last = [0.1, "p1", "pedestrian", 712340.0, 5641500.125, 1.5, 0.6, 0.6, 0.0, 1.25]
    assert get_rows(scene).iloc[-1].tolist() == last
    assert obstacles_of(scene).tolist() == [[712350.0, 5641510.0, 0.5, 10.0, 4.0]]
    assert scene_hash(scene) == "0e4b32fe3b9e6f6e"
    assert Timeline(scene).frame(0.1).heights[-1] == 1.7


def test_netcdf_errors_name_the_file(tmp_path):
    make_scene(SINGLE_TRACK).assign_attrs(scene_format=2).to_netcdf(tmp_path / "new.nc")
    xr.Dataset({"coverage": ("seed", [0.5])}).to_netcdf(tmp_path / "table.nc")
    (tmp_path / "cut.nc").write_bytes((tmp_path / "new.nc").read_bytes()[:3000])
    for name, message in ("new", "format 2.*upgrade"), ("table", "lacks time"), ("cut", "3000 b"):
        with pytest.raises(ValueError, match=rf"{name}\.nc: .*{message}"):
            read_scene(tmp_path / f"{name}.nc")


def test_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "new" / "result.txt"
    with write_atomically(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_labels_and_blueprints_are_classified():
    labels = {
        "car": ["Passenger Car", "van", "CARS", "vehicle", "motor vehicle"],
        "truck": ["truck_bus", "trailer", "HeavyVehicle"],
        "motorcycle": ["motor bike", "Motorcyclist", "moped", "vehicle.yamaha.yzf"],
        "pedestrian": ["pedestrian/bicycle", "Person"],
        "unknown": ["cart", "7", "unknown"],
    }
    for kind, names in labels.items():
        assert {classify_label(name) for name in names} == {kind}
    assert classify_blueprint("vehicle.gazelle.omafiets", {"number_of_wheels": "2"}) == "bicycle"
    assert classify_blueprint("vehicle.new.model", {"base_type": "Bus"}) == "bus"
    assert classify_blueprint("vehicle.tesla.model3", {"base_type": ""}) == "car"


def test_heights_come_from_the_table_or_the_kind():
    table = {
        "time": 0,
        "actor": list("abc"),
        "x": [0, 20, 40],
        "y": 0,
        "kind": ["car", "bus", "bus"],
    }
    assert Timeline(make_scene(table)).frame(0).heights.tolist() == [1.5, 3.2, 3.2]
    scene = make_scene(table | {"height": [1.9, None, 4.4]})
    assert Timeline(scene).frame(0).heights.tolist() == [1.9, 3.2, 4.4]
    assert scene_hash(scene) != scene_hash(scene.assign(height=scene.height + 0.1))


def test_heights_of_road_users_and_obstacles_are_stored(tmp_path):
    scene = make_scene(SINGLE_TRACK | {"height": 2.1}, [(*WALL[0], 0.8)])
    write_scene(scene, tmp_path / "scene.nc")
    xr.testing.assert_identical(read_scene(tmp_path / "scene.nc"), scene)
    extended = read_scene(tmp_path / "scene.nc", obstacles=WALL)
    assert obstacles_of(extended).tolist() == [[*WALL[0], 0.8], [*WALL[0], np.inf]]
