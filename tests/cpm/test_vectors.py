"""Messages that other encoders wrote."""

import json

import numpy as np
import pytest

import cpcore as cp
from cpcore import cpm
from cpcore.cpm import wire

NAMES = ("sensor-areas", "velocities", "sentinels", "two-segments", "perception-region")
KINDS = {"passengerCar": "car", "bicyclistAndLightVruVehicle": "bicycle"}


def read_messages(data_directory, name):
    return [
        bytes.fromhex(line) for line in (data_directory / "cpm" / f"{name}.hex").read_text().split()
    ]


def is_available(value):
    return value is not None and not any(isinstance(v, str) for v in np.array(value, object).flat)


def compute_angle_difference(a, b):
    return abs(np.angle(np.exp(1j * (a - b))))


@pytest.mark.parametrize("form", ["", ".extbit"])
@pytest.mark.parametrize("name", NAMES)
def test_every_vector_gives_its_expected_values(real_data, name, form):
    vectors = json.loads((real_data / "cpm" / f"{name}.json").read_text())
    for data, expected in zip(read_messages(real_data, name + form), vectors, strict=True):
        origin = expected["latitude_deg"], expected["longitude_deg"]
        if not is_available(origin):
            with pytest.raises(cpm.MessageError, match="position is unavailable"):
                cpm.decode(data, origin=(52.37, 9.73))
            continue
        report = cpm.decode(data, origin=origin)
        assert cpm.position(data) == pytest.approx(origin, abs=1e-9)
        assert (report.agent, report.time) == (expected["station_id"], expected["unix_time_s"])
        check_sender(report, expected)
        located = [item for item in expected["objects"] if is_available(item["east_north_m"])]
        assert report.object_ids.tolist() == [item["id"] for item in located]
        for row, item in enumerate(located):
            check_object(report, row, item)


def check_sender(report, expected):
    yaw, ellipse = expected["yaw_ccw_from_east_rad"], expected["ellipse_95"]
    if not is_available(yaw):
        assert np.diag(report.covariance).min() > 3
        assert report.pose[:2] == pytest.approx([0, 0], abs=1e-6)
        return
    assert compute_angle_difference(report.pose[2], yaw) < 1e-6
    assert report.pose[:2] == pytest.approx(-2.25 * np.array([np.cos(yaw), np.sin(yaw)]), abs=1e-5)
    assert 1.96 * report.covariance[2, 2] ** 0.5 == pytest.approx(expected["heading_95_rad"])
    bearing = ellipse["major_cw_from_north_rad"]
    axes = np.array([[np.sin(bearing), np.cos(bearing)], [np.cos(bearing), -np.sin(bearing)]])
    sigmas = np.array([ellipse["semi_major_m"], ellipse["semi_minor_m"]]) / 2.4477
    assert axes @ report.covariance[:2, :2] @ axes.T == pytest.approx(np.diag(sigmas**2), abs=1e-6)


def check_object(report, row, item):
    box, sigmas = report.objects[row], np.diag(report.object_covariances[row]) ** 0.5
    assert box[:2] == pytest.approx(item["east_north_m"], abs=1e-5)
    if is_available(item["east_north_95_m"]):
        assert 1.96 * sigmas == pytest.approx(item["east_north_95_m"])
    else:
        assert sigmas.min() >= 9.99
    if is_available(item["time_offset_s"]):
        assert report.object_ages[row] == -item["time_offset_s"]
    if is_available(item.get("yaw_ccw_from_east_rad")):
        assert compute_angle_difference(box[2], item["yaw_ccw_from_east_rad"]) < 1e-6
    if is_available(item.get("length_width_m")):
        assert box[3:].tolist() == item["length_width_m"]
    if is_available(item.get("velocity_east_north_mps")):
        velocity = report.object_velocities[row]
        assert velocity == pytest.approx(item["velocity_east_north_mps"], abs=1e-5)
    kind = item.get("class", "unknown")
    assert report.object_kinds[row] == KINDS.get(kind, kind)


@pytest.mark.parametrize("name", NAMES)
def test_our_schema_writes_the_bytes_of_the_official_one(real_data, name):
    plain, extbit = read_messages(real_data, name), read_messages(real_data, f"{name}.extbit")
    for one, other in zip(plain, extbit, strict=True):
        assert wire.pack_message(*wire.unpack_message(other), "plain") == one
        assert wire.pack_message(*wire.unpack_message(one), "extbit") == other


def test_only_regions_that_list_their_objects_show_free_space(real_data):
    grid = cp.Grid(140, 280)

    def fuse_vector(name, **options):
        [data] = read_messages(real_data, name)
        return cp.fuse(grid, [cpm.decode(data, origin=(52.37, 9.73), **options)]).probability

    assert fuse_vector("sensor-areas").min() == 0.5
    assert fuse_vector("sensor-areas", trust_count=True)[grid.index(30, -5)] < 0.5
    probability = fuse_vector("perception-region")
    assert probability[grid.index(18, 2)] > 0.5
    assert probability[grid.index(20, -5)] < 0.5
    assert probability[grid.index(-15, 0)] < 0.5
    assert probability[grid.index(30, 3.3)] == 0.5  # behind the car
    assert probability[grid.index(20, -11)] == 0.5  # beside the region


def test_receiver_merges_the_two_segments(real_data):
    receiver = cpm.Receiver(origin=(52.37, 9.73))
    for data in reversed(read_messages(real_data, "two-segments")):
        receiver.receive(data, 1740830400.5)
    [report] = receiver.reports(1740830400.5)
    assert sorted(report.object_ids) == [11, 12, 13]


def test_the_whole_van3twin_capture_decodes_and_fuses(real_data):
    capture = read_messages(real_data, "van3twin")
    reports = [cpm.decode(data, origin=cpm.position(data)) for data in capture]
    boxes = np.concatenate([report.objects for report in reports])
    assert (len(reports), len(boxes)) == (562, 686)
    assert boxes[:, :2].sum(axis=0) == pytest.approx([-9673.74, 4441.08], abs=0.01)
    assert [s.range for report in reports for s in report.sensors] == [5.0] * 140
    grid, receiver = cp.Grid(200, 100), cpm.Receiver(origin=cpm.position(capture[0]))
    for data, report in zip(capture, reports, strict=True):
        probability = cp.fuse(grid, [report]).probability
        assert probability.min() == 0.5 < probability.max()
        receiver.receive(data, report.time)  # Its clock wraps twice.
        [received] = receiver.reports(report.time)
        assert set(report.object_ids) <= set(received.object_ids)
    assert receiver.counts["rejected"] == 0


def test_the_older_format_is_refused_by_name(real_data):
    with pytest.raises(cpm.MessageError, match="TR 103 562"):
        cpm.decode(*read_messages(real_data, "old-format-tr103562"), origin=(53.55, 9.93))
