"""The V2V4Real loader and scorer, on constructed frames and against the baselines' known rows."""

import tarfile

import numpy as np
import pytest

import cpcore as cp
from experiments import v2v4real_data as dataset
from experiments import v2v4real_scoring as scoring
from experiments.v2v4real_benchmark import PUBLISHED


def make_cars(xs, scores=None, ids=None):
    boxes = [(x, 0, 0, 4, 2) for x in xs]
    return cp.ObjectList(boxes, scores, ids, elevations=[-1] * len(xs), heights=[1.5] * len(xs))


@pytest.fixture(scope="module")
def data_directory(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("v2v4real")
    for name in "DMSTrack", "baseline_tracks":
        with tarfile.open(real_data / "v2v4real" / f"{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def sequences(data_directory):
    return dataset.load_split(data_directory / "DMSTrack", "test")


def test_frame_order_penalizes_an_early_false_positive_with_a_low_score():
    outputs = [[make_cars([50], [0.1]), make_cars([0], [0.9])]]
    scores = scoring.score_detection(outputs, [[make_cars([]), make_cars([0])]])
    assert (scores["ap_50"], scores["ap_50_frame_order"]) == (100, 50)


def test_only_one_amota_counts_false_positives():
    labels = [[make_cars([0, 10], ids=[0, 1])] * 40]
    outputs = [[make_cars([0, 10, 50], [0.5, 0.5, 0.75], [0, 1, 2])] * 40]
    scores = scoring.score_tracking(outputs, labels)
    assert (scores["amota"], scores["amota_dmstrack"]) == (50, 100)


def test_grid_f1_of_a_box_shifted_by_a_quarter_of_its_length():
    cells, label_cells = (scoring.find_box_cells(make_cars([x]).boxes) for x in (1, 0))
    assert scoring.compute_grid_f1([cells], [label_cells]) == 0.75


def test_pose_noise_moves_vehicle_1_and_its_boxes_rigidly():
    frames = [make_cars([10, 30])]
    sequence = dataset.Sequence("0000", frames, (frames, frames), np.array([[20.0, 0, 0]]))
    ((ego, other),) = dataset.build_reports(sequence, use_poses=True, pose_noise=(2, 0.3))
    np.testing.assert_array_equal(ego.objects, frames[0].boxes)
    offsets = (other.objects[:, :2] - other.pose[:2]) @ [1, 1j] * np.exp(-1j * other.pose[2])
    assert offsets == pytest.approx([-10, 10]) and abs(other.pose[2]) > 0.01
    assert other.objects[:, 2] == pytest.approx(other.pose[2]) and other.covariance[0, 0] > 4


def test_training_split_excludes_the_copy_of_a_test_sequence(tmp_path):
    directories = [dataset.VEHICLE_DIRECTORY.format("train", name) for name in ("ego", 1)]
    for directory in *directories, dataset.LABEL_DIRECTORY.format("train"):
        for name in "0000", "0002":
            cp.write_kitti(tmp_path / directory / f"{name}.txt", [make_cars([5])], "lidar")
    assert [sequence.name for sequence in dataset.load_split(tmp_path, "train")] == ["0002"]


def test_scorer_reproduces_cobevts_published_rows(data_directory, sequences):
    labels = [sequence.labels for sequence in sequences]
    directory = data_directory / "DMSTrack" / dataset.DETECTION_DIRECTORY / "cobevt_Car_val"
    scores = scoring.score_detection(dataset.load_outputs(directory, sequences), labels)
    tracks = dataset.load_outputs(data_directory / "baseline_tracks" / "cobevt", sequences)
    scores |= scoring.score_tracking(tracks, labels)
    for name, expected in PUBLISHED.loc["CoBEVT"].items():
        # Tracking agrees to the published digits. V2V4Real's own AP is up to 0.3 points higher.
        assert scores[name] == pytest.approx(expected, abs=0.35 if "ap_" in name else 0.005), name


def test_late_fusion_reproduces_the_published_row(sequences):
    outputs = [dataset.fuse_sequence(dataset.build_reports(s), "late_fusion") for s in sequences]
    scores = scoring.score_detection(outputs, [sequence.labels for sequence in sequences])
    for name, expected in PUBLISHED.loc["Late fusion"].dropna().items():
        assert scores[name] == pytest.approx(expected, abs=0.1)
