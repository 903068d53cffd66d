"""Penetration rates, zero vehicles, and which frames are scored."""

import numpy as np
import pytest

import cpcore as cp

OPTIONS = {"noise": 0, "frames": 1000, "particles": 10, "warm_up": 0, "progress": False}
BLIND = {"sensor_range": 0.01, "cell_size": 0.5, "grid_center": (0, 0), "workers": 1}


def create_scene(car_count, frame_counts):
    """Return stationary cars on a lattice, each present for the first of `frame_counts` frames."""
    frame_counts = np.broadcast_to(frame_counts, car_count)
    index = np.arange(car_count).repeat(frame_counts)
    times = np.concatenate([np.arange(count) / 10 for count in frame_counts])
    rows = {"time": times, "actor": index, "x": index % 5 * 10.0 - 20, "y": index // 5 * 6.0 - 20}
    return cp.make_scene(rows | {"yaw": 0.0, "kind": "car"})


def test_awareness_of_vehicles_without_sensors_is_the_penetration_rate():
    rates = [0, 0.05, 0.5, 1]
    table = cp.sweep(create_scene(10, 1), seeds=100, penetration_rate=rates, **OPTIONS, **BLIND)
    assert table.awareness.dims == ("fusion", "penetration_rate", "noise", "seed")
    assert (table.frames == 1).all() and table.dropped_frames == 0
    assert (table.awareness.diff("penetration_rate") >= 0).all()
    assert (table.awareness.sel(penetration_rate=0.05) == 0).any()  # Frames without an agent count.
    standard_errors = np.sqrt(np.multiply(rates, np.subtract(1, rates)) / 1000)
    assert (abs(table.awareness.mean("seed").values.ravel() - rates) <= 3 * standard_errors).all()


def test_connected_vehicles_are_nested_and_persistent():
    settings = cp.Settings(sensors=[[cp.Sensor(20)], [cp.Sensor(30)]], particles=10)
    outcomes = list(cp.play(cp.roundabout(), 50, 60, penetration_rate=(0.4, 1), settings=settings))
    states = set()
    for partial_rate, full_rate in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert partial_rate.reports == full_rate.reports[: len(partial_rate.reports)]
        states |= {
            (r.agent, r.sensors[0].range, r in partial_rate.reports) for r in full_rate.reports
        }
    agents, ranges, is_connected = zip(*states, strict=True)
    assert len(set(agents)) == len(states)
    assert set(ranges) == {20, 30} and set(is_connected) == {False, True}


@pytest.mark.parametrize("no_vehicles", [{"agents": 0}, {"penetration_rate": 0}])
def test_roadside_unit_works_without_vehicles(no_vehicles):
    options = OPTIONS | no_vehicles | {"seeds": 1, "fusion": ("paper", "robust"), "workers": 1}
    units = {"none": [], "one": [(-15, -10, 0)]}
    table = cp.sweep(create_scene(2, 5), roadside=units, miss_rate=0, loss=0.5, **options)
    assert (table.awareness.sel(roadside="none") == 0).all()
    assert (table.awareness.sel(roadside="one") == 1).all()


def test_connected_drops_no_frame():
    table = cp.sweep(create_scene(2, [10, 30]), 1, seeds=1, connected=[0], **OPTIONS, **BLIND)
    assert table.frames == 30 and table.dropped_frames == 0
    assert table.awareness == 10 / 40


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"agents": 2}, "2 candidate agents"), ({"ego": 0, "penetration_rate": 0.5}, "ego '0'")],
)
def test_dropped_frames_are_reported(options, cause):
    with pytest.warns(UserWarning, match=rf"20 of 30 frames \(67%\) are dropped.* with {cause} on"):
        table = cp.sweep(create_scene(2, [10, 30]), seeds=1, **options, **OPTIONS)
    assert table.frames == 10


def test_empty_time_is_skipped(monkeypatch):
    times = np.r_[np.arange(10) / 10, 86400 + np.arange(10) / 10]
    scene = cp.make_scene({"time": times, "actor": np.repeat(["a", "b"], 10), "x": 0.0, "y": 0.0})
    timeline_type, frame_times = cp.world.timeline.Timeline, []
    get_frame = timeline_type.frame

    def record_frame(timeline, time):
        frame_times.append(time)
        return get_frame(timeline, time)

    monkeypatch.setattr(timeline_type, "frame", record_frame)
    assert cp.sweep(scene, 1, seeds=1, **OPTIONS).frames == 20
    assert len(frame_times) < 100


@pytest.mark.parametrize("departure_time", [20.0, 1000.0])
def test_parked_cars_do_not_move_the_grid(departure_time):
    scene = cp.roundabout()
    rows = scene[["time", "actor", "x", "y"]].to_dataframe().to_dict("list")
    times, rng = np.unique(rows["time"]), np.random.default_rng(0)
    for index in range(20):  # With jitter; each car may drive off for the last seconds.
        distances = 5 * np.maximum(times - (times[-1] - 20 + departure_time - 15), 0)
        rows["time"] += times.tolist()
        rows["actor"] += [f"parked{index}"] * len(times)
        rows["x"] += rng.normal(90 + 3 * index + distances, 0.1).tolist()
        rows["y"] += rng.normal(60, 0.1, len(times)).tolist()
    offset = np.subtract(cp.grid_for(cp.make_scene(rows)).center, cp.grid_for(scene).center)
    assert np.hypot(*offset) < 3
