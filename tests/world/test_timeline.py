import weakref

import numpy as np
import pytest
import xarray as xr
from traffic import make_circular_tracks

from cpcore.world.scene import Timeline, make_scene
from cpcore.world.timeline import get_timeline


def make_straight_track(times, actor="a"):
    times = np.array(times, dtype=float)
    return make_scene({"time": times, "actor": actor, "x": 5 * times, "y": 0.0})


def merge_into_timeline(*scenes):
    return Timeline(xr.concat(scenes, "state", data_vars="minimal").sortby("time"))


@pytest.mark.parametrize("epoch", [0.0, 1.7e9 + 0.03])
@pytest.mark.parametrize("center", [(0.0, 0.0), (712345.678, 5641501.234)])
def test_frames_between_rows_lie_on_the_true_circle(epoch, center):
    recorded = make_circular_tracks(rate=25, center=center)
    timeline = Timeline(make_scene(recorded.assign(time=recorded.time + epoch)))
    assert len(timeline.times) == 40
    for tick, (_, truth) in zip(
        timeline.times, make_circular_tracks(center=center).groupby("time"), strict=True
    ):
        frame = timeline.frame(tick)
        assert frame.actors == ("1", "2", "3") and frame.kinds.tolist() == ["car", "bus", "car"]
        expected = truth[["x", "y", "yaw", "length", "width", "vx", "vy"]]
        # A chord of 0.24 m lies 0.36 mm inside a 20 m circle.
        np.testing.assert_allclose(np.hstack([frame.boxes, frame.velocities]), expected, 0, 4e-4)


def test_yaw_is_interpolated_along_the_shorter_arc():
    scene = make_scene({"time": [0, 0.1], "actor": "a", "x": 0, "y": 0, "yaw": [3.0, -3.0]})
    yaws = Timeline(scene).get_poses("a", [0.025, 0.075])[:, 2]
    np.testing.assert_allclose(yaws, np.array([1, -1]) * (3 + (2 * np.pi - 6) / 4))


def test_every_tick_of_a_unix_time_scene_gives_its_row_exactly():
    truth = make_circular_tracks().query("actor == '2'")
    timeline = Timeline(make_scene(truth.assign(time=truth.time + 1.7e9 + 0.07)))
    assert np.array_equal(timeline.get_poses(2, timeline.times), truth[["x", "y", "yaw"]])


def test_dropouts_are_interpolated_but_absences_are_not():
    ticks = np.arange(60) / 10
    timeline = merge_into_timeline(
        make_straight_track(np.delete(ticks, [5, 6, *range(20, 40)])),
        make_straight_track(ticks, "b"),
    )
    present = ["a" in timeline.frame(time).actors for time in ticks]
    assert present == [not 20 <= tick < 40 for tick in range(60)]
    x = timeline.get_poses("a", [-0.1, 0.55, 1.9, 1.95, 3.95, 4.0, 6.0])[:, 0]
    np.testing.assert_allclose(x, [np.nan, 2.75, 9.5, np.nan, np.nan, 20, np.nan])


def test_velocity_is_not_differentiated_across_an_absence():
    scene = make_scene({"time": [0, 0.1, 9, 9.1], "actor": 1, "x": [0, 1, -70, -69], "y": 0})
    np.testing.assert_allclose(scene.vx, 10)


def test_sampling_rate_is_estimated_per_actor():
    timeline = merge_into_timeline(
        make_straight_track(np.arange(6)), make_straight_track(np.arange(51) / 10, "b")
    )
    assert all(timeline.frame(time).actors == ("a", "b") for time in timeline.times)


def test_only_short_recording_pauses_are_interpolated():
    timeline = Timeline(make_straight_track([0, 0.1, 0.2, 1.5, 1.6, 1.7, 60, 60.1]))
    assert timeline.frame(1.0).actors == ("a",) and timeline.frame(30.0).actors == ()


def test_scene_of_one_frame():
    timeline = Timeline(make_scene({"time": 3, "actor": ["b", "a"], "x": [1, 9], "y": 0}))
    assert timeline.times.tolist() == [3.0]
    assert timeline.frame(3).boxes[:, 0].tolist() == [9, 1]
    assert timeline.frame(3.1).boxes.shape == (0, 5)


def test_invalid_queries_are_rejected():
    with pytest.raises(ValueError, match="time must be a finite number"):
        Timeline(make_straight_track([0, 1])).frame(np.nan)
    with pytest.raises(ValueError, match="actor 'z' is not in the scene, which has 'a'"):
        Timeline(make_straight_track([0, 1])).get_poses("z", [0])
    with pytest.raises(ValueError, match="twice at time 1"):
        merge_into_timeline(make_straight_track([0, 1]), make_straight_track([1, 2]))
    with pytest.raises(ValueError, match="check that its time is in seconds"):
        len(Timeline(make_straight_track([0, 1e12])).times)


def test_timeline_is_cached_until_the_scene_is_modified_or_deleted():
    scene = make_straight_track([0, 0.1, 0.2])
    assert get_timeline(scene) is get_timeline(scene)
    scene.x.values[1] = 7.0
    assert get_timeline(scene).frame(0.1).boxes[0, 0] == 7.0
    scene.actor.values[:] = "b"
    assert get_timeline(scene).frame(0.1).actors == ("b",)
    index = weakref.ref(get_timeline(scene))
    del scene
    assert index() is None


@pytest.mark.parametrize("rate", [1, 10, 25])
def test_teleport_is_neither_interpolated_nor_differentiated(rate):
    time = np.arange(12) / rate
    scene = make_scene({"time": time, "actor": "a", "x": 5 * time + 40 * (time > time[5]), "y": 0})
    np.testing.assert_allclose(scene.vx, 5)
    x = Timeline(scene).get_poses("a", (time[1:] + time[:-1]) / 2)[:, 0]
    assert np.flatnonzero(np.isnan(x)).tolist() == [5]


STEPS = np.arange(200)
CONTINUOUS_TRACKS = {  # name: (sampling interval, x + iy)
    "position noise": (0.1, STEPS + np.random.default_rng(0).normal(0, 3, (200, 2)) @ (1, 1j)),
    "1 Hz fixes at 10 Hz": (0.1, 30.0 * (STEPS // 10)),
    "instantaneous stop": (1.0, 30.0 * np.minimum(STEPS, 100)),
    "instantaneous lane change": (0.1, 0.1 * STEPS + 3.5j * (STEPS > 100)),
    "high-speed train": (1.0, 90.0 * STEPS),
}


@pytest.mark.parametrize("name", CONTINUOUS_TRACKS)
def test_continuous_motion_is_not_split(name):
    interval, position = CONTINUOUS_TRACKS[name]
    table = {"time": STEPS * interval, "actor": "a", "x": position.real, "y": position.imag}
    assert Timeline(make_scene(table, rename_tracks=True)).actors == ("a",)


def test_occupied_ticks_are_the_nonempty_frames():
    spans = [(0, 3), (1, 1.52), (2.55, 4.07), (9.01, 9.04), (20, 21)]
    timeline = merge_into_timeline(
        *(make_straight_track(np.linspace(*span, 20), str(span)) for span in spans)
    )
    expected = [tick for tick, time in enumerate(timeline.times) if timeline.frame(time).actors]
    assert timeline.occupied_ticks.tolist() == expected and len(expected) == 41 + 11
