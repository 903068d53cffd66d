import dataclasses
import math

import asn1tools
import numpy as np
import pyproj
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpcore as cp
from cpcore import cpm
from cpcore.cpm import wire
from cpcore.datatypes.report import DEFAULT_HEIGHTS, KINDS

ORIGIN = 52.37, 9.73
DECIDEGREE = math.radians(0.1)
SENSORS = (
    cp.Sensor(54.0, math.pi, mount=(1.2, 0.0, 0.0)),
    cp.Sensor(30.0, 1.0, mount=(-2.0, 0.7, 2.9), min_range=4.0, height=1.85),
    cp.Sensor(15.0, mount=(0.3, -0.2, 0.0), min_range=1.5, height=6.0),
    cp.Sensor(20.0, 2.0, mount=(0.0, 14.0, -1.0), p_free=0.45),
    cp.Sensor(20.0, 2.0, height=12.0),  # above the range of a mount
)


def round_trip(report, origin=ORIGIN, **options):
    return cpm.decode(cpm.encode(report, origin=origin), origin=origin, **options)


def compute_angle_difference(a, b):
    return np.abs(np.angle(np.exp(1j * (np.asarray(a) - b))))


def create_report(seed=0, object_count=6, center=(0.0, 0.0), **changes):
    rng = np.random.default_rng(seed)
    roots = rng.normal(0, 0.3, (object_count + 1, 2, 2))
    covariances = roots @ roots.swapaxes(1, 2)
    covariance = np.diag([0, 0, rng.uniform(0, 0.05) ** 2])
    covariance[:2, :2] = covariances[-1]
    positions = rng.uniform(-40, 40, (object_count + 1, 2)) + center
    boxes = np.c_[
        positions[:object_count],
        rng.uniform(-7, 7, object_count),
        rng.uniform(0.3, 18, object_count),
        rng.uniform(0.3, 3, object_count),
    ]
    fields = {
        "agent": int(rng.integers(2**32)),
        "time": rng.uniform(0, 2e9),
        "pose": (*positions[-1], rng.uniform(-7, 7)),
        "covariance": covariance,
        "sensors": SENSORS,
        "objects": boxes,
        "size": (rng.uniform(2, 18), rng.uniform(0.8, 2.6)),
        "velocity": rng.normal(0, 8, 2),
        "object_velocities": rng.normal(0, 8, (object_count, 2)),
        "object_covariances": covariances[:object_count],
        "object_ages": rng.uniform(0, 0.2, object_count),
        "object_kinds": rng.choice(KINDS, object_count),
        "object_ids": rng.choice(65536, object_count, replace=False),
        "object_scores": rng.uniform(0.04, 1, object_count),
        "object_elevations": rng.uniform(-2, 3, object_count),
        "object_heights": rng.uniform(0.3, 4, object_count),
    }
    return cp.Report(**fields | changes)


def compute_sensor_poses(report):
    """Return each sensor's position and direction in the world."""
    x, y, yaw = report.pose
    mounts = np.array([sensor.mount for sensor in report.sensors])
    return x + 1j * y + (mounts[:, 0] + 1j * mounts[:, 1]) * np.exp(1j * yaw), mounts[:, 2] + yaw


@given(
    st.integers(0, 2**32),
    st.integers(0, 12),
    st.sampled_from([ORIGIN, (-33.86, -70.65), (0.0, 180.0), (78.2, -179.9999)]),
    st.sampled_from([(0.0, 0.0), (4e4, -3e4), (5e5, 5e6)]),
    st.booleans(),
)
def test_round_trip_is_exact_within_the_resolution(seed, object_count, origin, center, roadside):
    sent = create_report(seed, object_count, center, **({"size": None} if roadside else {}))
    decoded = round_trip(sent, origin)
    assert (decoded.agent, decoded.complete) == (sent.agent, True)
    assert -1e-6 <= sent.time - decoded.time < 1e-3
    assert decoded.pose[:2] == pytest.approx(sent.pose[:2], abs=0.016)  # 1e-7° and 0.05° over 9 m
    assert decoded.objects[:, :2] == pytest.approx(sent.objects[:, :2], abs=0.0071)
    assert (
        compute_angle_difference(decoded.objects[:, 2], sent.objects[:, 2]) <= DECIDEGREE / 2 + 1e-9
    ).all()
    assert decoded.objects[:, 3:] == pytest.approx(sent.objects[:, 3:], abs=0.05)
    assert decoded.object_velocities == pytest.approx(sent.object_velocities, abs=0.0071)
    assert decoded.object_covariances == pytest.approx(sent.object_covariances, abs=0.016)
    assert decoded.object_ages == pytest.approx(sent.object_ages, abs=5e-4)
    assert decoded.object_kinds.tolist() == sent.object_kinds.tolist()
    assert decoded.object_ids.tolist() == sent.object_ids.tolist()
    assert decoded.covariance[:2, :2] == pytest.approx(sent.covariance[:2, :2], abs=0.014)
    if object_count:
        assert decoded.object_scores == pytest.approx(sent.object_scores, abs=1 / 30)
        assert decoded.object_elevations == pytest.approx(sent.object_elevations, abs=0.005)
        assert decoded.object_heights == pytest.approx(sent.object_heights, abs=0.05)
    if roadside:
        assert decoded.size is None
    else:
        assert compute_angle_difference(decoded.pose[2], sent.pose[2]) <= DECIDEGREE / 2 + 1e-9
        assert 0 <= decoded.covariance[2, 2] ** 0.5 - sent.covariance[2, 2] ** 0.5 < DECIDEGREE
        assert decoded.size == pytest.approx(sent.size, abs=0.05)
        assert decoded.velocity == pytest.approx(sent.velocity, abs=0.0071)
    for actual, expected in zip(decoded.sensors, sent.sensors, strict=True):
        assert (actual.range, actual.min_range, actual.p_free) == (
            expected.range,
            expected.min_range,
            expected.p_free,
        )
        assert actual.height == expected.height
        assert actual.fov == pytest.approx(expected.fov, abs=DECIDEGREE / 2)
    (positions, axes), (expected_positions, expected_axes) = (
        compute_sensor_poses(decoded),
        compute_sensor_poses(sent),
    )
    assert np.abs(positions - expected_positions).max() < 0.03
    assert (
        compute_angle_difference(axes, expected_axes)[[0, 1, 3]].max() <= DECIDEGREE
    )  # The third covers 360°.
    assert dataclasses.replace(decoded) == decoded  # It passes the checks of a Report.


@pytest.mark.parametrize("yaw", [0.0, math.pi, -math.pi, math.pi / 2 + 1e-5, -1e-9, math.tau])
def test_angles_wrap_without_the_forbidden_value(yaw):
    report = cp.Report(1, 0.0, (1, 2, yaw), objects=[(9, 9, yaw, 4, 2)], size=(4.5, 1.9))
    _, _, containers = wire.unpack_message(cpm.encode(report, origin=ORIGIN))
    assert containers["Vehicle"]["heading"] < 3600
    assert containers["Objects"]["objects"][0]["angles"]["yaw"] < 3600
    decoded = round_trip(report)
    assert (
        compute_angle_difference([decoded.pose[2], decoded.objects[0, 2]], yaw).max()
        < DECIDEGREE / 2
    )


def test_fields_hold_the_bumper_a_compass_heading_and_east_north_offsets():
    yaw = math.radians(30)
    bus = cp.Report(7, 1167609600.0, (0, 0, yaw), objects=[(20, 10, 0, 4, 2)], size=(12, 2.5))
    station_id, management, containers = wire.unpack_message(cpm.encode(bus, origin=ORIGIN))
    bearing, _, distance = pyproj.Geod(ellps="WGS84").inv(
        *ORIGIN[::-1], management["longitude"] / 1e7, management["latitude"] / 1e7
    )
    assert (bearing, distance) == (pytest.approx(60, abs=0.1), pytest.approx(6, abs=0.01))
    assert (station_id, containers["Vehicle"]["heading"]) == (7, 600)
    assert management["time"] == 94694401000  # the data dictionary's own value for 2007-01-01
    position = containers["Objects"]["objects"][0]["position"]
    assert (position["x"], position["y"]) == pytest.approx(
        (2000 - 600 * math.cos(yaw), 700), abs=1.1
    )


def test_a_receiver_with_another_origin_sees_the_same_geometry():
    sent = create_report()
    decoded = cpm.decode(cpm.encode(sent, origin=ORIGIN), origin=(52.5, 10.2))

    def compute_relative_positions(report):
        x, y, yaw = report.pose
        return (report.objects[:, :2] @ [1, 1j] - complex(x, y)) * np.exp(-1j * yaw)

    assert (
        np.abs(compute_relative_positions(decoded) - compute_relative_positions(sent)).max() < 0.1
    )  # 0.05° over 110 m


def test_an_origin_may_lie_anywhere_on_the_map():
    near, far = (create_report(center=center) for center in ((0, 0), (32.5e6, 5.8e6)))
    assert cpm.encode(far, origin=(*ORIGIN, 32.5e6, 5.8e6)) == cpm.encode(near, origin=ORIGIN)


@pytest.mark.parametrize("time", [0.0, 0.3, -10.0, 1072915199.9, 1483228799.9, 1483228800.0, 2e9])
def test_simulated_and_unix_times_round_trip_exactly(time):
    assert round_trip(cp.Report(1, time, (0, 0, 0))).time == time


def test_epoch_offsets_simulated_time():
    data = cpm.encode(cp.Report(1, 0.5, (0, 0, 0)), origin=ORIGIN, epoch=1740830400)
    assert wire.unpack_message(data)[1]["time"] == 667915205500
    assert cpm.decode(data, origin=ORIGIN, epoch=1740830400).time == 0.5


@pytest.mark.parametrize("agent", ["car007", "", "Straße 7", -1, 2**40])
def test_station_id_is_stable_and_maps_back_to_a_known_agent(agent):
    report = cp.Report(agent, 0.0, (0, 0, 0))
    assert round_trip(report).agent == cpm.station_id(agent)
    assert round_trip(report, agents=["other", agent]).agent == agent


def test_agents_that_share_a_station_id_are_refused():
    with pytest.raises(ValueError, match="share a station id"):
        cpm.Receiver(origin=ORIGIN, agents=["plumless", "buckeroo"])


@pytest.mark.parametrize("ids", [["a", "b", "c"], [5, 5, 65541], [65535, -2, 0], [0.5, 1.5, 2.5]])
def test_object_ids_that_do_not_fit_stay_distinct(ids):
    decoded = round_trip(create_report(object_count=3, object_ids=ids))
    assert len(set(decoded.object_ids)) == 3
    assert decoded.complete


def test_decoded_covariance_is_never_zero():
    exact = round_trip(
        create_report(covariance=np.zeros((3, 3)), object_covariances=np.zeros((6, 2, 2)))
    )
    assert 0 < np.linalg.eigvalsh(exact.covariance).min() < 1e-4
    assert 0 < np.linalg.eigvalsh(exact.object_covariances).min() < 1e-4
    unlocalized = round_trip(create_report(covariance=np.diag([1e14, 1e14, 3.0])))
    assert np.diag(unlocalized.covariance)[:2].min() > 1e3


def test_round_trip_preserves_the_fused_grid():
    grid, report = cp.Grid(160, 400), create_report(sensors=SENSORS[:3])
    direct, transmitted = (cp.fuse(grid, [r]).probability for r in (report, round_trip(report)))
    assert (direct < 0.5).mean() > 0.1
    assert (direct != transmitted).mean() < 0.002


@pytest.mark.parametrize(
    "changes",
    [
        {"complete": False},
        {"objects": [(0, 30, 0, 40, 3)]},  # longer than the field's range
        {"objects": [(2000, 0, 0, 4, 2)]},  # further than the field's range
    ],
)
@pytest.mark.parametrize("trust_count", [False, True])
def test_report_that_may_omit_an_object_is_incomplete(changes, trust_count):
    decoded = round_trip(create_report(object_count=1, **changes), trust_count=trust_count)
    assert not decoded.complete
    assert [sensor.min_range for sensor in decoded.sensors] == [s.min_range for s in SENSORS]


def test_a_sender_cannot_raise_its_own_weight():
    [sensor] = round_trip(create_report(sensors=[cp.Sensor(p_occupied=0.99, p_free=0.01)])).sensors
    assert (sensor.p_occupied, sensor.p_free) == (None, None)


def test_vehicle_without_its_body_is_located_by_the_given_size():
    bus = create_report(size=(12.0, 2.5))
    data = cpm.encode(bus, origin=ORIGIN, body=False)
    assert len(wire.unpack_message(data)[2]["Objects"]["objects"]) == 6
    decoded = cpm.decode(data, origin=ORIGIN, size=(12.0, 2.5))
    assert decoded.pose[:2] == pytest.approx(bus.pose[:2], abs=0.016)
    assert decoded.velocity is None


@given(st.integers(0, 2**32), st.integers(0, 9))
def test_both_forms_decode_identically(seed, object_count):
    plain, extbit = (
        cpm.encode(create_report(seed, object_count), origin=ORIGIN, form=f) for f in wire.FORMS
    )
    assert plain != extbit
    assert cpm.decode(plain, origin=ORIGIN) == cpm.decode(extbit, origin=ORIGIN)


def test_extensions_and_containers_of_a_later_edition_are_skipped():
    text = wire.files("cpcore.cpm").joinpath("schema.asn").read_text()
    later = asn1tools.compile_string(
        text.replace("Wrapped, ... }", "Wrapped, ..., x Word }"), "uper"
    )
    data = cpm.encode(create_report(), origin=ORIGIN)
    message = later.decode("Plain", data)
    message["payload"]["x"] = 12345
    message["payload"]["containers"].insert(1, {"id": 9, "data": b"new"})
    for form in ("Plain", "Extbit"):
        assert cpm.decode(later.encode(form, message), origin=ORIGIN) == round_trip(create_report())


@pytest.mark.parametrize("form", wire.FORMS)
def test_every_truncation_is_reported(form):
    data = cpm.encode(create_report(object_count=2), origin=ORIGIN, form=form)
    for length in range(len(data)):
        with pytest.raises(cpm.MessageError, match="truncated"):
            cpm.decode(data[:length], origin=ORIGIN)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"\x02\x02" + data[2:], r"not a CPM.*CAM"),
        (lambda data: b"\x01" + data[1:], "TR 103 562"),
        (lambda data: b"\x03" + data[1:], "protocol version 3"),
        (lambda data: data + b"\x00\x00", "2 bytes follow"),
        (lambda data: data * 1000, "at most 65535 bytes"),
        (lambda data: data.hex(), "bytes.fromhex"),
    ],
)
def test_other_input_is_refused_with_its_cause(damage, message):
    with pytest.raises(ValueError, match=message):
        cpm.decode(damage(cpm.encode(create_report(), origin=ORIGIN)), origin=ORIGIN)


VALID_MESSAGES = [
    cpm.encode(create_report(object_count=3), origin=ORIGIN, form=form) for form in wire.FORMS
]


@settings(max_examples=400)
@given(
    st.sampled_from(VALID_MESSAGES),
    st.lists(st.integers(16, 8 * len(VALID_MESSAGES[0]) - 1), max_size=6),
)
def test_a_damaged_message_gives_a_valid_report_or_a_message_error(data, bits):
    damaged = bytearray(data)
    for bit in bits:
        damaged[bit // 8] ^= 1 << bit % 8
    try:
        report = cpm.decode(damaged, origin=ORIGIN)
    except cpm.MessageError:
        assert damaged != data
    else:
        assert dataclasses.replace(report) == report
        assert np.isfinite(cp.fuse(cp.Grid(100, 32), [report]).probability).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"origin": (120.0, 9.0)}, "origin must be"),
        ({}, {"form": "xml"}, "form must be"),
        ({}, {"dictionary": "1.3.1"}, "dictionary must be"),
        ({"time": 1.7e12}, {}, "time must be in seconds"),
        ({"pose": (1e9, 0, 0)}, {}, "pose is too far"),
        ({"object_count": 255}, {}, "at most 254 objects"),
        ({"sensors": [cp.Sensor()] * 129}, {}, "at most 128 sensors"),
        ({"sensors": [cp.Sensor(mount=(500, 0))]}, {}, "mount must be within"),
    ],
)
def test_unencodable_report_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        cpm.encode(create_report(**changes), **{"origin": ORIGIN} | options)


@pytest.mark.parametrize(
    "damage",
    [
        {"angles": {"yaw": 4000, "confidence": 1}},
        {
            "velocity": (
                "polar",
                {"speed": 9, "speedConfidence": 1, "direction": 4000, "directionConfidence": 1},
            )
        },
    ],
)
def test_angle_above_360_degrees_is_rejected(damage):
    station_id, management, containers = wire.unpack_message(
        cpm.encode(create_report(), origin=ORIGIN)
    )
    containers["Objects"]["objects"][0] |= damage
    with pytest.raises(cpm.MessageError, match="damaged"):
        cpm.decode(wire.pack_message(station_id, management, containers, "plain"), origin=ORIGIN)


def test_missing_scores_and_heights_are_filled_only_if_another_object_has_them():
    sent = create_report(
        object_count=3, object_scores=[0.0, 0.6, 1.0], object_kinds=["car", "car", "bus"]
    )
    station_id, management, containers = wire.unpack_message(
        cpm.encode(sent, origin=ORIGIN, body=False)
    )
    entries = containers["Objects"]["objects"]

    def decode_containers():
        return cpm.decode(
            wire.pack_message(station_id, management, containers, "plain"), origin=ORIGIN
        )

    del entries[2]["quality"], entries[2]["height"], entries[2]["position"]["z"]
    decoded = decode_containers()
    assert 15 * decoded.object_scores == pytest.approx([1, 9, 5])
    assert decoded.object_heights[2] == 2 * decoded.object_elevations[2] == DEFAULT_HEIGHTS["bus"]
    for entry in entries[:2]:
        entry["quality"], entry["height"]["value"] = 0, 256  # not computed; unavailable
        del entry["position"]["z"]
    decoded = decode_containers()
    assert decoded.object_scores is decoded.object_heights is decoded.object_elevations is None


@pytest.mark.parametrize("latitude", [-70.0, -20.0, 0.0, 35.0, 52.37])
def test_object_due_north_of_a_distant_sender_has_no_east_offset(latitude):
    projection = pyproj.Proj(proj="tmerc", ellps="WGS84", lat_0=latitude, lon_0=10)
    sender, target = projection(14, latitude), projection(14, latitude + 0.009)  # 1 km apart
    report = cp.Report(1, 0.0, (*sender, 0), objects=[(*target, 0, 4, 2)])
    [entry] = wire.unpack_message(cpm.encode(report, origin=(latitude, 10)))[2]["Objects"][
        "objects"
    ]
    assert abs(entry["position"]["x"]) <= 1  # cm
