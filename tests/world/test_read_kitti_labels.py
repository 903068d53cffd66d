import gzip

import numpy as np
import pytest

import cpcore as cp

# A car that is 2 m right of the camera and drives straight ahead, by 1 m per frame from 10 m.
LABELS = "".join(
    f"{frame} 7 Car 0 0 -1.5 100 120 200 180 1.4 1.7 4.2 2.0 1.6 {10 + frame} {-np.pi / 2}\n"
    f"{frame} -1 DontCare -1 -1 -10 5 5 9 9 -1000 -1000 -1000 -10 -1 -1 -1\n"
    for frame in range(3, 9)
)


@pytest.fixture
def label_path(tmp_path):
    (path := tmp_path / "0000.txt").write_text(LABELS)
    return path


def test_camera_labels_become_a_scene_with_x_forward_and_y_left(label_path):
    scene = cp.read_scene(label_path)
    assert scene.name == "0000" and set(scene.actor.values) == {"7"}
    np.testing.assert_allclose(scene.time, np.arange(3, 9) / 10)
    np.testing.assert_allclose(scene.x, np.arange(13, 19))
    expected = {"y": -2, "yaw": 0, "length": 4.2, "width": 1.7, "height": 1.4, "vx": 10}
    for name, value in expected.items():
        np.testing.assert_allclose(scene[name], value, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"axes": "lidar"}, {"frame_rate": 20}])
def test_labels_and_reports_of_one_file_match_exactly(label_path, options):
    reports, labels = cp.read_reports(label_path, **options), cp.read_scene(label_path, **options)
    table = cp.evaluate_reports(reports, labels, "late_fusion")
    assert table.ap_70.item() == pytest.approx(1) and table.frames == 6


def test_gzip_a_byte_order_mark_and_windows_line_ends_give_the_same_scene(label_path):
    path = label_path.with_suffix(".txt.gz")
    path.write_bytes(gzip.compress(("\n" + LABELS).replace("\n", "\r\n").encode("utf-8-sig")))
    assert cp.read_scene(path).identical(cp.read_scene(label_path))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0,2,1,1,9,9,0.9,1.4,1.7,4.2,2,1.6,10,0,0\n", {}, "line 1 has no track id"),
        (LABELS.splitlines()[1], {}, "only DontCare"),
        (LABELS, {"frame_rate": 0}, "frame_rate must be above 0"),
        (LABELS, {"vtypes": "types.xml"}, "vtypes applies only to SUMO"),
        ("time,id,x,y\n0,1,2,3\n", {"frame_rate": 25}, "frame_rate applies only to KITTI"),
        ("time,id,x,y\n0,1,2,3\n", {"axes": "lidar"}, "axes applies only to KITTI"),
    ],
)
def test_errors_name_the_file_and_the_cause(label_path, text, options, message):
    label_path.write_text(text)
    with pytest.raises(ValueError, match=message) as error:
        cp.read_scene(label_path, **options)
    assert label_path.name in str(error.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_and_any_newline_are_accepted(tmp_path, newline):
    rows = [f"{t} 4 Car 0 0 0 1 1 9 9 1.5 1.8 4.4 0 1.8 {10 + t} -1.57" for t in range(2)]
    path = tmp_path / "labels.txt"
    path.write_text(newline.join(["# frame id type ...", *rows]), newline="")
    assert cp.read_scene(path).x.values.tolist() == [10, 11]
    assert [report.objects[0, 0] for report in cp.read_reports(path)] == [10, 11]
