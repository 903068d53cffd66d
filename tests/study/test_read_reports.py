import gzip
import struct

import numpy as np
import pandas as pd
import pytest

import cpcore as cp

DETECTIONS = """time,agent,x,y,yaw,length,width,score,class,track_id
0.0,1,10,2,0.5,4.2,1.9,0.9,Car,7
0.0,1,20,-3,0,0.6,0.6,0.4,Pedestrian,8
0.0,rsu,10.2,2,0.5,4.4,1.8,0.8,Car,1
0.1,1,,,,,,,,
0.1,rsu,11,2.5,0.5,4.4,1.8,0.7,Car,1
"""
KITTI_LINE = "{} 3 Car 0 0 -1.5 100 120 200 180 1.5 1.8 4.2 2.0 1.65 30.0 -1.570796 0.75\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="detections.csv"):
        (path := tmp_path / name).write_text(text)
        return path

    return write_text


def make_poses(times, **columns):
    """One agent that drives north at 10 m/s, in UTM coordinates."""
    times = np.asarray(times)
    return pd.DataFrame(
        {"time": times, "x": 5e5, "y": 5e6 + 10 * times, "yaw": np.pi / 2} | columns
    )


def test_csv_gives_one_report_per_agent_and_frame(write_file):
    reports = cp.read_reports(write_file(DETECTIONS))
    summary = [(report.time, report.agent, len(report.objects)) for report in reports]
    assert summary == [(0, 1, 2), (0, "rsu", 1), (0.1, 1, 0), (0.1, "rsu", 1)]
    first = reports[0]
    assert first.objects.tolist() == [[10, 2, 0.5, 4.2, 1.9], [20, -3, 0, 0.6, 0.6]]
    assert first.object_scores.tolist() == [0.9, 0.4] and first.object_ids.tolist() == [7, 8]
    assert first.object_kinds.tolist() == ["car", "pedestrian"]
    assert first.sensors == () and first.object_heights is first.object_velocities is None


def test_spreadsheet_export_gives_the_same_reports(write_file, tmp_path):
    header, *rows = DETECTIONS.replace(",", ";").replace(".", ",").splitlines()
    text = "\ufeffDrive 3\r\n\r\n" + "\r\n".join([header.upper(), *rows[:2], "", *rows[2:]])
    (path := tmp_path / "export.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert cp.read_reports(path) == cp.read_reports(write_file(DETECTIONS))


def test_units_and_defaults(write_file):
    text = "time_ms,x_cm,y_cm,heading (deg),Score (%),type\n100,250,0,90,80,bus\n"
    (report,) = cp.read_reports(write_file(text))
    assert (report.time, report.agent, report.object_scores[0]) == (0.1, 0, 0.8)
    np.testing.assert_allclose(report.objects, [(2.5, 0, np.pi / 2, 12, 2.5)])


def test_missing_frame_numbers_are_empty_frames(write_file):
    reports = cp.read_reports(write_file("frame,x,y\n2,5,0\n5,6,0\n"), frame_rate=20)
    assert [len(report.objects) for report in reports] == [1, 0, 0, 1]
    assert [report.time for report in reports] == pytest.approx([0.1, 0.15, 0.2, 0.25])


def test_detections_of_one_frame_may_have_their_own_times(write_file):
    (report,) = cp.read_reports(write_file("frame,time,x,y\n1,0.02,5,0\n1,0.09,-5,0\n"))
    assert report.time == 0.09 and report.object_ages == pytest.approx([0.07, 0])


@pytest.mark.parametrize("pose_rate", [10, 100])
def test_poses_add_the_empty_frames_at_the_detectors_rate(write_file, pose_rate):
    rows = [f"{frame / 10},20,1" for frame in range(12) if frame not in (0, 4, 5, 11)]
    poses = make_poses(np.arange(1.1 * pose_rate + 0.5) / pose_rate)
    reports = cp.read_reports(write_file("\n".join(["time,x,y", *rows])), poses)
    assert [report.time for report in reports] == pytest.approx(np.arange(12) / 10)
    assert [len(report.objects) for report in reports] == [0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("row", ["20,1,0,3,0", "499999,5000020.5,1.5707963,0,3"])
def test_agent_and_world_coordinates_give_the_same_report(write_file, row):
    poses = make_poses([0, 0.1], length=4, width=2, position_sigma=0.5, range=60)
    reports = cp.read_reports(write_file(f"time,x,y,yaw,vx,vy\n0.05,{row}\n"), poses)
    (report,) = [report for report in reports if len(report.objects)]
    np.testing.assert_allclose(report.objects[0, :3], (499999, 5000020.5, np.pi / 2), 0, 1e-6)
    np.testing.assert_allclose(report.object_velocities, [(0, 3)], atol=1e-9)
    assert report.pose.tolist() == [5e5, 5000000.5, np.pi / 2] and report.size == (4, 2)
    assert report.covariance[0, 0] == 0.25 and report.sensors == (cp.Sensor(60),)


@pytest.mark.parametrize("second_x", [10, -20])
def test_agreement_between_agents_reveals_the_coordinates(write_file, second_x):
    rows = [f"{t / 10},{agent},{x},0" for t in range(4) for agent, x in ((1, 10), (2, second_x))]
    poses = write_file("agent,x,y,yaw\n1,0,0,0\n2,30,0,0\n", "poses.csv")
    reports = cp.read_reports(write_file("\n".join(["time,agent,x,y", *rows])), poses)
    assert {report.objects[0, 0] for report in reports} == {10}


def test_ambiguous_coordinates_cause_a_warning(write_file):
    path, poses = write_file("time,x,y\n0,10,0\n"), write_file("x,y,yaw\n5,0,0\n", "poses.csv")
    with pytest.warns(UserWarning, match="assumed to be in world coordinates"):
        assert cp.read_reports(path, poses)[0].objects[0, 0] == 10
    assert cp.read_reports(path, poses, coordinates="agent")[0].objects[0, 0] == 15


def test_pose_interpolation_takes_the_shorter_arc(write_file):
    poses = pd.DataFrame({"time": [0, 0.1], "x": 0, "y": 0, "yaw_deg": [179, -179]})
    reports = cp.read_reports(write_file("time,x,y\n0.05,10,0\n"), poses, coordinates="agent")
    assert np.vstack([report.objects for report in reports])[0, :2] == pytest.approx([-10, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,x,y\n0,1,2\n\n0.1,one,2\n", "line 4: x is 'one'"),
        ("time,x,y\n0,1,2\n0.1,3,\n", "line 3: y is empty"),
        ("time,x,y,score\n0,1,2,0.5\n0,3,4,\n", "line 3: score is empty"),
        ("time,x,y,score\n0,1,2,85\n", r"line 2: score .* \[0, 1\]"),
        ("time,x,y,length\n0,1,2,-4\n", "line 2: length"),
        ("time,x,y\n0,1,2\n100,1,2\n", "does not look like seconds"),
        ("time,vehicle_id,x,y\n0,1,2,3\n", "observer or the object"),
        ("x,y\n1,2\n", "no column for time"),
        ("time,lat,lon\n0,1,2\n", "no column for x"),
        ("time,x,y\n", "no detections"),
        ("", "no detections"),
        ('{"x": 1}', "JSON"),
        ("CDF\x01", "netCDF"),
        ("\x01\0\x0e\0CARLA_RECORDER", "CARLA recording"),
        ("$GPGGA,120000.00,,,,,0,00,,,M,,M,,*4B\n", "NMEA log"),
        (KITTI_LINE.format(0) + "1 3 Car 0\n", "line 2 has 4 fields, expected 18"),
        (KITTI_LINE.format(0) + KITTI_LINE.format("x"), "line 2: could not convert"),
        (KITTI_LINE.format(-1), "line 1: frame must be at least 0"),
    ],
)
def test_bad_file_names_the_file_and_the_cause(write_file, text, message):
    with pytest.raises(ValueError, match=f"detections.csv.*{message}"):
        cp.read_reports(write_file(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,agent,x,y,yaw\n0,1,0,0,0\n", "agent 'rsu' has no pose"),
        ("time,x,y,yaw\n0,0,0,0\n", "no column for agent"),
        ("time,agent,x,y,yaw\n0,1,0,0,0\n0,1,5,0,0\n", "line 3.*second pose"),
        ("time,agent,x,y,yaw\n7,1,0,0,0\n8,1,0,0,0\n0,rsu,0,0,0\n", "no pose within 0.5 s"),
    ],
)
def test_bad_poses_name_the_file_and_the_cause(write_file, text, message):
    with pytest.raises(ValueError, match=f"poses.csv.*{message}"):
        cp.read_reports(write_file(DETECTIONS), write_file(text, "poses.csv"))


@pytest.mark.parametrize(
    "header",
    [
        "time,x,y,z,dx,dy,dz,heading,class_name,score",
        "time,cx,cy,cz,size_x,size_y,size_z,rot_z,label,score (%)",
    ],
)
def test_detector_column_names_and_percentages_are_read(write_file, header):
    (report,) = cp.read_reports(write_file(f"{header}\n0,5,9,1,8,2.4,3,0.5,Truck,85%\n"))
    assert report.objects.tolist() == [[5, 9, 0.5, 8, 2.4]]
    assert (report.object_elevations[0], report.object_heights[0]) == (1, 3)
    assert (report.object_kinds[0], report.object_scores[0]) == ("truck", 0.85)


def test_offsets_without_dz_are_not_sizes(write_file):
    (report,) = cp.read_reports(write_file("time,x,y,dx,dy\n0,5,9,0.8,0.1\n"))
    assert report.objects[0, 3:].tolist() == [4.5, 1.8]


def test_kitti_camera_axes_become_forward_left_up(write_file):
    dont_care = "2 -1 DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10 0\n"
    reports = cp.read_reports(write_file(KITTI_LINE.format(2) + dont_care, "0000.txt"))
    assert [len(report.objects) for report in reports] == [0, 0, 1]
    report = reports[2]
    np.testing.assert_allclose(report.objects, [(30, -2, 0, 4.2, 1.8)], atol=1e-6)
    assert report.object_elevations == pytest.approx([-0.9]) and report.object_ids.tolist() == [3]
    assert (report.time, report.object_scores[0], report.object_kinds[0]) == (0.2, 0.75, "car")


def test_ab3dmot_detections_on_lidar_axes_are_recognized(write_file):
    path = write_file("0,2,0,0,0,0,0.7,1.6,2,4.5,-40,-0.5,3,0.25,0\n", "0000.txt")
    with pytest.warns(UserWarning, match="axes='lidar' is inferred"):
        reports = cp.read_reports({"ego": path, 1: write_file("", "empty.txt")})
    assert [report.agent for report in reports] == ["ego", 1] and not len(reports[1].objects)
    assert reports[0].objects.tolist() == [[-40, 3, 0.25, 4.5, 2]]


@pytest.mark.parametrize("axes", ["camera", "lidar"])
def test_written_kitti_file_reads_back(tmp_path, axes):
    boxes = [(-12, 3, 2.5, 4, 2), (9, -1, -0.4, 0.6, 0.5)]
    objects = cp.ObjectList(boxes, [1 - 1e-9, 0.2], [4, 0], kinds=["car", "pedestrian"])
    cp.write_kitti(path := tmp_path / "0000.txt", [cp.ObjectList(), objects], axes)
    _, report = cp.read_reports(path, axes=None if axes == "camera" else axes)
    np.testing.assert_allclose(report.objects, boxes, atol=1e-6)
    assert report.object_scores.tolist() == [1 - 1e-9, 0.2] and report.object_ids.tolist() == [4, 0]
    assert report.object_kinds.tolist() == ["car", "pedestrian"]
    assert report.object_elevations == pytest.approx([0.75, 0.85])


def test_failed_write_keeps_the_old_file(write_file):
    path = write_file("old")
    with pytest.raises(ValueError, match=r"frames\[1\] must be"):
        cp.write_kitti(path, [cp.ObjectList(), None])
    assert path.read_text() == "old"


def test_capture_gives_the_reports_of_its_cpms(tmp_path):
    origin, time = (52.37, 9.73), 1_740_830_400
    sent = cp.Report(7, time, (3, 4, 0), objects=[(9, 9, 0, 4, 2)], object_scores=[0.6])
    payload = struct.pack(">HH", 2009, 0) + cp.cpm.encode(sent, origin=origin)
    headers = struct.pack(">12x6s4BH2x28x", b"\x89\x47\x11\0\x1a\1", 32, 80, 2, 128, len(payload))
    content = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1)
    content += struct.pack("<4I", time, 0, *[len(headers + payload)] * 2) + headers + payload
    (path := tmp_path / "drive.pcap").write_bytes(content)
    (report,) = cp.read_reports(path, origin=origin)
    assert (report.agent, report.time) == (7, time)
    np.testing.assert_allclose(report.objects, sent.objects, atol=0.02)
    assert report.object_scores == pytest.approx([0.6])
    with pytest.raises(ValueError, match="its own agents, poses and sensors"):
        cp.read_reports(path, poses="poses.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"poses": make_poses([0], agent=1)}, "^poses, written as CSV: agent 'rsu' has no pose"),
        ({"poses": [1, 2]}, "poses must be a file name or a DataFrame"),
        ({"sensors": 40}, "sensors must be a Sensor"),
        ({"sensors": cp.Sensor(40)}, "sensors need poses"),
        ({"coordinates": "agent"}, "needs poses"),
        ({"origin": (48, 11)}, "origin has no effect, because path is not a capture"),
        ({"axes": "lidar"}, "axes has no effect, because path is not a kitti"),
    ],
)
def test_bad_argument_is_named(write_file, arguments, message):
    with pytest.raises(ValueError, match=message):
        cp.read_reports(write_file(DETECTIONS), **arguments)
