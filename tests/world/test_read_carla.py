import struct

import numpy as np
import pytest
from traffic import assert_scene_equals, compute_slip_angles, get_rows, make_circular_tracks

from cpcore.world.readers import carla, read_scene
from cpcore.world.scene import Timeline

TRUTH = make_circular_tracks(center=(150.0, -80.0))
OFFSET = 0.2 + 0.1j  # m, from an actor's origin to its box's centre: ahead and to the left
BLUEPRINTS = {1: "vehicle.audi.tt", 2: "vehicle.mitsubishi.fusorosa", 3: "vehicle.seat.leon"}


def pack_string(value):
    return struct.pack("<H", len(value)) + value.encode()


def pack_packet(number, records):
    payload = struct.pack("<H", len(records)) + b"".join(records)
    return struct.pack("<BI", number, len(payload)) + payload


def make_recording(float_code="f", extra=True, underground_frames=(), walker=False, physics=True):
    """Return TRUTH as a recorder file, with a prop that is listed twice and unused packets."""

    def pack_record(actor, *values):
        return struct.pack(f"<I6{float_code}", actor, *values)

    def pack_event(actor, actor_type, blueprint):
        role = pack_string("role_name") + pack_string("hero" if actor == 3 else "autopilot")
        prefix = struct.pack(f"<IB6{float_code}I", actor, actor_type, *[0] * 7)
        return prefix + pack_string(blueprint) + struct.pack("<HB", 1, 3) + role

    data = (
        struct.pack("<H", 1)
        + pack_string("CARLA_RECORDER")
        + struct.pack("<q", 0)
        + pack_string("Town03")
    )
    for frame, (time, actors) in enumerate(TRUTH.groupby("time")):
        positions, speeds, boxes = (
            [pack_record(9, *[1] * 6)] * 2,
            [],
            [pack_record(9, *[np.nan] * 6)],
        )
        for row in actors.itertuples():
            actor = int(row.actor)
            origin = 100 * (row.x + 1j * row.y - extra * OFFSET * np.exp(1j * row.yaw))
            z = -50000 if actor == 2 and frame in underground_frames else -4
            positions += [
                pack_record(actor, origin.real, -origin.imag, z, 1, 2, -np.degrees(row.yaw))
            ]
            speeds += [pack_record(actor, physics * row.vx, physics * -row.vy, 0, 0, 0, -17)]
            boxes += [pack_record(actor, 20, -10, 70, 50 * row.length, 50 * row.width, 70)]
        events = [pack_event(9, 0, "static.prop.bench")] + [
            pack_event(a, 1, b) for a, b in BLUEPRINTS.items()
        ]
        data += struct.pack("<BIQdd", 0, 24, frame + 1, 0.1, time)
        data += pack_packet(2, events if frame == 0 else [])
        if walker and frame >= 30:
            data += pack_packet(2, [pack_event(4, 2, "walker.pedestrian.0001")] * (frame == 30))
            positions += [pack_record(4, 0, 1000 * time / 10, 90, 0, 0, 90)] * 2
        data += pack_packet(6, positions) + pack_packet(21, [b"later addition"])
        if extra:
            data += pack_packet(12, speeds) * (frame != 20) + pack_packet(13, boxes) * (frame == 0)
        data += struct.pack("<BI", 1, 0)
    return data


@pytest.fixture
def read_bytes(tmp_path):
    def read_bytes(data):
        (tmp_path / "drive.log").write_bytes(data)
        return read_scene(tmp_path / "drive.log")

    return read_bytes


@pytest.mark.parametrize("float_code", ["f", "d"])
def test_frames_units_and_box_centres_are_converted(read_bytes, float_code, monkeypatch):
    monkeypatch.setattr(carla, "BATCH_SIZE", 1000)
    scene = read_bytes(make_recording(float_code))
    # One frame lacks velocities, and a central difference falls 0.9 mm/s short on this circle.
    assert_scene_equals(scene, TRUTH, atol=1.1e-3)
    assert (scene.attrs["map"], scene.attrs["ego"]) == ("Town03", "3")


def test_without_additional_data_sizes_and_velocities_get_defaults(read_bytes):
    bus = TRUTH.kind == "bus"
    expected = TRUTH.assign(length=np.where(bus, 12, 4.5), width=np.where(bus, 2.5, 1.8))
    assert_scene_equals(read_bytes(make_recording(extra=False)), expected, atol=0.091)


def test_actors_moved_without_physics_get_their_velocity(read_bytes):
    assert_scene_equals(read_bytes(make_recording(physics=False)), TRUTH, atol=0.091)


def test_spawned_walker_is_present_and_underground_actor_is_absent(read_bytes):
    timeline = Timeline(read_bytes(make_recording(underground_frames=range(10, 25), walker=True)))
    assert [timeline.frame(t).actors for t in (0.9, 1.7)] == [("1", "2", "3"), ("1", "3")]
    frame = timeline.frame(3.5)
    assert frame.kinds[-1] == "pedestrian"
    np.testing.assert_allclose(frame.boxes[-1], [0, -3.5, -np.pi / 2, 0.6, 0.6], atol=1e-5)
    np.testing.assert_allclose(frame.velocities[-1], [0, -1], atol=1e-5)


def test_truncation_error_gives_the_size_of_the_complete_frames(read_bytes):
    data = make_recording()
    for removed_bytes in (1, 5, 30, 150):
        with pytest.raises(ValueError, match=r"drive\.log: .*byte \d+, in frame 40") as error:
            read_bytes(data[:-removed_bytes])
        complete_size = int(str(error.value).split("first ")[1].split()[0])
        assert read_bytes(data[:complete_size]).time.max() == 3.8
    with pytest.raises(ValueError, match="byte 20, in its header"):
        read_bytes(data[:20])
    with pytest.raises(ValueError, match="no vehicle or walker"):
        read_bytes(data[:34])


def test_corrupt_bytes_give_a_scene_or_a_value_error(read_bytes):
    data, rng, error_count = make_recording(), np.random.default_rng(0), 0
    for at in rng.integers(18, 1000, 80):
        try:
            read_bytes(data[:at] + b"\xff" + data[at + 1 :])
        except ValueError as error:
            assert "drive.log" in str(error)
            error_count += 1
    assert error_count > 5


@pytest.mark.parametrize(
    ("name", "count", "actor", "time", "pose"),
    [
        ("DistanceBetweenVehicles.log", 846 + 841 - 89, 174, 12.2671, (196.526, -133.01, 0)),
        ("DistanceToLaneCenter.log", 431, 234, 11.2458, (392.79, -264.343, -1.4394)),
        # CARLA 0.9.6: frame 100 (6.344 s) holds the positions at the time of frame 99.
        ("2762.rec", 8 * 236, 2762, 6.244, (37.485, -130.033, -3.1271)),
    ],
)
def test_real_recordings(real_data, name, count, actor, time, pose):
    scene = read_scene(real_data / "carla" / name)
    assert len(get_rows(scene)) == count and scene.attrs["ego"] == str(actor)
    # The reference is the actor's origin, which lies up to 6 cm from its box's centre.
    np.testing.assert_allclose(Timeline(scene).get_poses(actor, [time])[0], pose, atol=0.06)
    assert np.median(compute_slip_angles(scene)) < 0.02


def test_version_2_gives_the_same_scene(read_bytes):
    data = make_recording()
    assert read_bytes(b"\2" + data[1:]).equals(read_bytes(data))
    with pytest.raises(ValueError, match=r"recorder version.*got 3"):
        read_bytes(b"\3" + data[1:])


def make_bicycle_recording(times, positions, box=(0, 0, 60, 90, 30, 80)):
    """Return a recording of one bicycle at x = `positions` (m). `box` is in centimetres."""
    data = struct.pack("<H", 1) + pack_string("CARLA_RECORDER") + bytes(8) + pack_string("Town01")
    event = struct.pack("<IB28x", 7, 1) + pack_string("vehicle.gazelle.omafiets") + bytes(2)
    for frame, (time, x) in enumerate(zip(times, positions, strict=True)):
        data += struct.pack("<BIQdd", 0, 24, frame + 1, 0.1, time)
        data += pack_packet(2, [event] * (frame == 0))
        data += pack_packet(6, [struct.pack("<I6f", 7, 100 * x, 0, 0, 0, 0, 0)])
        data += pack_packet(13, [struct.pack("<I6f", 7, *box)] * (frame == 0))
        data += struct.pack("<BI", 1, 0)
    return data


@pytest.mark.parametrize("lag", [0, 1])
def test_positions_get_the_time_at_which_they_were_sampled(read_bytes, lag):
    times = np.r_[0, np.random.default_rng(0).uniform(0.02, 0.12, 60).cumsum()]
    sample_times = np.r_[[0] * lag, times][: len(times)]
    scene = read_bytes(make_bicycle_recording(times, 5 * sample_times + sample_times**2))
    np.testing.assert_allclose(scene.x, 5 * scene.time + scene.time**2, atol=1e-4)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((10, 0, 60, 100, 35, 80), (5.1, 2.0, 0.7, 1.6)),
        ((0, 16000, 60, 100, 0, 80), (5.0, 2.0, 0.6, 1.6)),
        ((40, 30, 25000, 0, 0, 25000), (5.0, 1.8, 0.6, 1.7)),
        ((0, 16000, 60, 100, 16000, 80), (5.0, 2.0, 0.6, 1.6)),
        ((np.nan, np.inf, 0, np.nan, -np.inf, 0), (5.0, 1.8, 0.6, 1.7)),
    ],
)
def test_degenerate_box_does_not_displace_the_actor(read_bytes, box, expected):
    frame = Timeline(read_bytes(make_bicycle_recording([0, 0.1], [5, 5], box))).frame(0)
    x, y, _, length, width = frame.boxes[0]
    np.testing.assert_allclose((x, length, width, frame.heights[0], y), (*expected, 0), atol=1e-6)
