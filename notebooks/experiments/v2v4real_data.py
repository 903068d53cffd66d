"""V2V4Real's detections and labels, from a clone of DMSTrack, as reports and object lists.

Every box is in the LiDAR frame of vehicle 0 at that instant, so vehicle 0's pose is always zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import cpcore as cp
from cpcore.datatypes.objects import BOX_COLUMNS
from cpcore.world.readers.kitti import read_kitti_table

DETECTION_DIRECTORY = "AB3DMOT/data/v2v4real/detection"
VEHICLE_DIRECTORY = DETECTION_DIRECTORY + "/multi_sensor_differentiable_kalman_filter_Car_{}/{}"
LABEL_DIRECTORY = "AB3DMOT/scripts/KITTI/v2v4real_{}_label"
SPLIT_NAMES = {"train": "train", "test": "val"}  # DMSTrack calls the test split "val".
LEAKED_SEQUENCE = "0000"  # This training sequence has the labels of test sequence 0000.

FRAME_RATE = 10.0  # Hz
GRID = cp.Grid(size=200.0, cells=800)  # Labels lie within ±100 m by ±40 m.
SENSOR = cp.Sensor(range=81.0)  # The detector covers ±70.4 m by ±40 m.
POSE_SIGMAS = 0.03, 0.0003  # m and rad, of vehicle 1's pose; fitted on the training split
# Medians of the training split's labels of vehicle 0, in metres.
VEHICLE_SIZE = 4.47, 2.01
VEHICLE_ELEVATION = -0.96
VEHICLE_HEIGHT = 2.15


@dataclass(frozen=True)
class Sequence:
    """One drive. Each list has one entry per frame."""

    name: str
    labels: list[cp.ObjectList]
    detections: tuple[list[cp.ObjectList], list[cp.ObjectList]]  # of vehicles 0 and 1
    poses: np.ndarray | None = None  # (frames, 3) vehicle 1's x, y and yaw


def read_frames(path: Path, frame_count: int | None = None) -> list[cp.ObjectList]:
    """Return one list per frame of a label, detection or track file."""
    table = read_kitti_table(path, axes="lidar").sort_values("frame", kind="stable")
    objects = cp.ObjectList(
        table[list(BOX_COLUMNS)],
        table.score.fillna(1.0),
        kinds=table.kind,
        elevations=table.z,
        heights=table.height,
    ).replace_unchecked(ids=table.id.to_numpy())
    frame_count = frame_count or table.frame.max() + 1
    starts = table.frame.searchsorted(np.arange(frame_count + 1))
    return [objects.select(slice(*starts[frame : frame + 2])) for frame in range(frame_count)]


def load_split(root: str | Path, split: str, poses: str | Path | None = None) -> list[Sequence]:
    """Return the sequences of the "train" or "test" split.

    `poses` names a CSV of vehicle 1's poses, with the columns sequence, frame, x, y and yaw.
    """
    root, split_name = Path(root).expanduser(), SPLIT_NAMES[split]
    label_directory = root / LABEL_DIRECTORY.format(split_name)
    if not (paths := sorted(label_directory.glob("[0-9]*.txt"))):
        raise FileNotFoundError(f"{label_directory} has no labels: is {root} a clone of DMSTrack?")
    pose_table = None if poses is None else pd.read_csv(poses, index_col=["sequence", "frame"])
    sequences = []
    for path in paths:
        if split == "train" and path.stem == LEAKED_SEQUENCE:
            continue
        labels = read_frames(path)
        ego, other = (
            read_frames(root / VEHICLE_DIRECTORY.format(split_name, name) / path.name, len(labels))
            for name in ("ego", "1")
        )
        sequence_poses = None
        if pose_table is not None:
            rows = pose_table.loc[int(path.stem)].loc[range(len(labels))]
            sequence_poses = rows[["x", "y", "yaw"]].to_numpy()
        sequences.append(Sequence(path.stem, labels, (ego, other), sequence_poses))
    return sequences


def load_outputs(directory: str | Path, sequences: list[Sequence]) -> list[list[cp.ObjectList]]:
    """Return another method's detections or tracks, from a directory with a file per sequence."""
    directory = Path(directory).expanduser()
    return [read_frames(directory / f"{each.name}.txt", len(each.labels)) for each in sequences]


def build_reports(
    sequence: Sequence,
    *,
    use_poses: bool = False,
    own_boxes: bool = False,
    use_scores: bool = True,
    min_score: float = 0.0,
    pose_sigmas: tuple[float, float] = POSE_SIGMAS,
    pose_noise: tuple[float, float] = (0.0, 0.0),
    seed: int = 0,
) -> list[list[cp.Report]]:
    """Return the reports of vehicles 0 and 1 for each frame.

    Without `use_poses`, vehicle 1 has no pose and so no sensor. `own_boxes` gives a size to each
    vehicle that has a pose. `pose_noise` (m per axis, rad) is the σ of white noise that moves
    vehicle 1's pose and boxes together; its stated covariance includes it.
    """
    if use_poses and sequence.poses is None:
        raise ValueError("use_poses needs a sequence that was loaded with poses")
    if any(pose_noise) and not use_poses:
        raise ValueError("pose_noise needs use_poses=True")
    rng = np.random.default_rng([seed, int(sequence.name)])
    covariance = np.diag(np.hypot(pose_sigmas, pose_noise)[[0, 0, 1]] ** 2)
    frames = []
    for frame, pair in enumerate(zip(*sequence.detections, strict=True)):
        reports = []
        for agent, objects in enumerate(pair):
            objects = objects.select(objects.scores >= min_score)
            pose, boxes, has_pose = np.zeros(3), objects.boxes, agent == 0 or use_poses
            if agent == 1 and use_poses and sequence.poses is not None:
                error = rng.normal(size=3) * np.take(pose_noise, [0, 0, 1])
                pose, boxes = _move_rigidly(sequence.poses[frame], boxes, error)
            reports.append(
                cp.Report(
                    agent,
                    frame / FRAME_RATE,
                    pose,
                    covariance=covariance * agent,
                    sensors=[SENSOR] * has_pose,
                    size=VEHICLE_SIZE if own_boxes and has_pose else None,
                    objects=boxes,
                    object_kinds=objects.kinds,
                    object_scores=objects.scores if use_scores else None,
                    object_elevations=objects.elevations,
                    object_heights=objects.heights,
                )
            )
        frames.append(reports)
    return frames


def _move_rigidly(
    pose: np.ndarray, boxes: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `pose` and `boxes` after rotating about the pose and translating, by `error`."""
    cos, sin = np.cos(error[2]), np.sin(error[2])
    moved = boxes.copy()
    moved[:, :2] = (boxes[:, :2] - pose[:2]) @ [[cos, sin], [-sin, cos]] + pose[:2]
    moved[:, :3] += error
    return pose + error, moved


def fuse_sequence(
    frames: list[list[cp.Report]],
    method: str | cp.Method | Callable,
    on_result: Callable[[cp.Fused], None] = lambda fused: None,
) -> list[cp.ObjectList]:
    """Fuse the frames in order, pass each result to `on_result`, and return the objects."""
    fused, objects = None, []
    for reports in frames:
        fused = cp.fuse(GRID, reports, method, previous=fused)
        objects.append(fused.objects)
        on_result(fused)
    return objects
