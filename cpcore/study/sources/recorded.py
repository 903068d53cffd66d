"""`read_reports`: recorded detections and poses, or a CPM capture, as a list of reports."""

import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy

from cpcore import cpm
from cpcore.datatypes.objects import BOX_COLUMNS, NO_ID
from cpcore.datatypes.report import Agent, Report
from cpcore.datatypes.sensor import Sensor
from cpcore.study.sources import ExternalEstimates, ReportSet
from cpcore.study.sources.frame_times import add_empty_frames, group_frames
from cpcore.utils import validation
from cpcore.utils.angles import wrap_angle
from cpcore.utils.files import PathLike
from cpcore.world.readers.detections import read_detection_csv, read_kitti_detections
from cpcore.world.readers.formats import reject_unsupported_format
from cpcore.world.readers.kitti import is_kitti_file
from cpcore.world.readers.poses import PoseTrack, read_poses
from cpcore.world.readers.source import attribute_errors, check_input_path, open_bytes
from cpcore.world.timeline import Frame

CAPTURE_MAGIC = rb"\xd4\xc3\xb2\xa1|\xa1\xb2[\xc3\x3c]|\x4d\x3c\xb2\xa1|\n\r\r\n"
MAX_DETECTION_RANGE = 200.0  # m; a larger median distance from the agent is implausible
AGREEMENT_RADIUS = 2.0  # m within which two agents' detections are taken as one object
OPTIONAL_FIELDS = {
    "object_scores": "score",
    "object_elevations": "z",
    "object_heights": "height",
    "object_velocities": ["vx", "vy"],
    "object_ages": "age",
}


@dataclass(frozen=True)
class RecordedSource:
    """A `ReportSource` with one condition: the recorded reports of each frame time."""

    frames: Mapping[float, list[Report]]

    def step(self, frame: Frame, external_estimates: ExternalEstimates) -> list[ReportSet]:
        return [ReportSet(0, 0.0, self.frames[frame.time], ())]


def read_reports(
    path: PathLike | Mapping[Agent, PathLike],
    poses: PathLike | pd.DataFrame | None = None,
    *,
    coordinates: str | None = None,
    sensors: Sensor | Sequence[Sensor] = (),
    frame_rate: float = 10.0,
    axes: str | None = None,
    origin: tuple[float, float] | None = None,
) -> list[Report]:
    """Read a CSV of detections, a KITTI tracking file or a CPM capture as reports, sorted by time.

    `path` may map agents to their files. `poses` is a table of the agents' poses. `coordinates`
    is the frame of the detections, "world" or "agent"; it is inferred by default.
    `sensors` apply to agents for which `poses` gives no range; without any, a report has no
    evidence of free space. `frame_rate` (Hz) converts frame numbers, `axes` is "camera" or "lidar"
    for KITTI files, and `origin` is the latitude and longitude of (0, 0) for a capture.
    """
    frame_rate = validation.check_number("frame_rate", frame_rate, 0, strict=True)
    if coordinates is not None:
        validation.check_choice("coordinates", coordinates, ("world", "agent"))
    sensors = list(sensors) if isinstance(sensors, Sequence) else [sensors]
    for sensor in sensors:
        validation.check_instance("each of sensors", sensor, Sensor)
    files = path if isinstance(path, Mapping) and path else {0: path}
    paths = {
        agent: check_input_path("path", file, "a dict from agents to file names")
        for agent, file in files.items()
    }
    formats = {agent: _detect_format(file) for agent, file in paths.items()}
    for name, value, required_format in ("axes", axes, "kitti"), ("origin", origin, "capture"):
        if value is not None and required_format not in formats.values():
            raise ValueError(f"{name} has no effect, because path is not a {required_format} file")
    if "capture" in formats.values():
        if isinstance(path, Mapping) or poses is not None or sensors or coordinates:
            raise ValueError(
                "a CPM capture has its own agents, poses and sensors: pass only its path and origin"
            )
        return cpm.decode_capture(paths[0], origin=origin)

    tables = [
        read_kitti_detections(file, agent, frame_rate, axes)
        if formats[agent] == "kitti"
        else read_detection_csv(file, agent, frame_rate)
        for agent, file in paths.items()
    ]
    if isinstance(path, Mapping):
        tables = [_assign_agent(*each) for each in zip(tables, paths.items(), strict=True)]
    with attribute_errors(next(iter(paths.values()))):
        detections = group_frames(pd.concat(tables, ignore_index=True))
        if poses is None and detections.x.isna().all():
            raise ValueError("the file has no detections")
    tracks = {}
    if poses is not None:
        tracks = _read_pose_tracks(poses, detections.agent.unique().tolist(), frame_rate)
        default = "agent" if "kitti" in formats.values() else "world"
        detections = _convert_to_world(detections, tracks, coordinates, default)
    elif sensors and (detections.agent.nunique() > 1 or _is_far_from_origin(detections)):
        raise ValueError("sensors need poses, unless a single agent is at the origin")
    elif coordinates == "agent" and detections.agent.nunique() > 1:
        raise ValueError("coordinates='agent' needs poses, since there are several agents")

    groups = dict(list(detections.groupby("agent", sort=False)))
    reports = [
        report
        for agent in groups | tracks
        for report in _build_reports(agent, groups.get(agent, detections[:0]), tracks, sensors)
    ]
    return sorted(reports, key=lambda report: report.time)


def _detect_format(path: Path) -> str:
    """Return "capture", "kitti" or "csv". An empty file is a KITTI file without detections."""
    with attribute_errors(path), open_bytes(path) as file:
        head = file.read(4096)
        if re.match(CAPTURE_MAGIC, head):
            return "capture"
        reject_unsupported_format(head)
    is_empty = not head.decode("utf-8-sig", "replace").strip()
    return "kitti" if is_empty or is_kitti_file(head) else "csv"


def _assign_agent(table: pd.DataFrame, entry: tuple[Agent, Path]) -> pd.DataFrame:
    agent, path = entry
    if (count := table.agent.nunique()) > 1:
        raise ValueError(f"{path} is given for agent {agent!r}, but has {count} agents")
    return table.assign(agent=agent)


def _read_pose_tracks(
    poses: PathLike | pd.DataFrame, agents: list[Agent], frame_rate: float
) -> dict[Agent, PoseTrack]:
    if not isinstance(poses, pd.DataFrame):
        _detect_format(path := check_input_path("poses", poses, "a DataFrame"))
        return read_poses(path, agents, frame_rate)
    with tempfile.TemporaryDirectory() as directory:
        poses.to_csv(path := Path(directory, "poses"), index=any(poses.index.names))
        try:
            tracks = read_poses(path, agents, frame_rate)
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), "poses, written as CSV")) from None
    return {agent: replace(track, path=Path("poses")) for agent, track in tracks.items()}


def _is_far_from_origin(detections: pd.DataFrame) -> bool:
    return bool(np.hypot(detections.x, detections.y).median() > MAX_DETECTION_RANGE)


def _convert_to_world(
    detections: pd.DataFrame, tracks: dict[Agent, PoseTrack], coordinates: str | None, default: str
) -> pd.DataFrame:
    """Return the detections in world coordinates, after inferring `coordinates` if it is None."""
    poses = np.empty((len(detections), 3))
    for agent, rows in detections.groupby("agent", sort=False).indices.items():
        times = (detections.time - detections.age.fillna(0)).to_numpy()[rows]
        poses[rows] = tracks[agent].interpolate(times)[["x", "y", "yaw"]]
    origins, rotations = poses[:, 0] + 1j * poses[:, 1], np.exp(1j * poses[:, 2])
    given = (detections.x + 1j * detections.y).to_numpy()
    positions = {"world": given, "agent": origins + given * rotations}
    coordinates = coordinates or _infer_coordinates(detections, positions, origins, default)
    if coordinates == "world":
        return detections
    velocities = (detections.vx + 1j * detections.vy).to_numpy() * rotations
    return detections.assign(
        x=positions["agent"].real,
        y=positions["agent"].imag,
        yaw=wrap_angle(detections.yaw.to_numpy() + poses[:, 2]),
        vx=velocities.real,
        vy=velocities.imag,
    )


def _infer_coordinates(
    detections: pd.DataFrame, positions: dict[str, np.ndarray], origins: np.ndarray, default: str
) -> str:
    """Return the hypothesis with plausible ranges, or else the one under which agents agree."""
    is_detection = detections.x.notna().to_numpy()
    world, agent = (positions[name][is_detection] for name in ("world", "agent"))
    if np.allclose(world, agent, rtol=0):
        return default
    ranges = [np.median(np.abs(each - origins[is_detection])) for each in (world, agent)]
    if min(ranges) < MAX_DETECTION_RANGE < max(ranges):
        return "world" if ranges[0] < ranges[1] else "agent"

    agents = pd.factorize(detections.agent)[0][is_detection]
    distances = 20 * detections.time.to_numpy()[is_detection]  # Time counts as travel at 20 m/s.
    counts = []
    for points in world, agent:
        tree = scipy.spatial.KDTree(np.column_stack((points.real, points.imag, distances)))
        first, second = tree.query_pairs(AGREEMENT_RADIUS, output_type="ndarray").T
        counts.append((agents[first] != agents[second]).sum())
    if max(counts) >= 3 * min(counts) + 3:
        return "world" if counts[0] > counts[1] else "agent"
    warnings.warn(
        f"the detections are assumed to be in {default} coordinates, which the data neither "
        "confirm nor refute: pass coordinates='world' or coordinates='agent'",
        stacklevel=4,
    )
    return default


def _build_reports(
    agent: Agent,
    detections: pd.DataFrame,
    tracks: dict[Agent, PoseTrack],
    sensors: Sequence[Sensor],
) -> Iterator[Report]:
    """Yield one report for each frame of an agent, whose `detections` are sorted by time."""
    track = tracks.get(agent)
    times = add_empty_frames(detections, None if track is None else track.rows.time.to_numpy())
    detections = detections[detections.x.notna()]
    arrays = {
        "objects": detections[list(BOX_COLUMNS)].to_numpy(float),
        "object_kinds": detections.kind.to_numpy(str),
        "object_ids": detections.id.to_numpy(np.int64),
    } | {name: detections[key].to_numpy(float) for name, key in OPTIONAL_FIELDS.items()}
    # A field is included in the frames in which every detection has it.
    is_unknown = {name: np.isnan(arrays[name]) for name in OPTIONAL_FIELDS}
    is_unknown["object_ids"] = arrays["object_ids"] == NO_ID
    for name in [name for name, mask in is_unknown.items() if mask.all()]:
        del arrays[name], is_unknown[name]
    is_unknown = {name: mask for name, mask in is_unknown.items() if mask.any()}

    states = _estimate_origins(detections, times) if track is None else track.interpolate(times)
    stops = detections.time.to_numpy().searchsorted(times, "right")
    starts = np.append(0, stops)[:-1]
    for time, start, stop, state in zip(times, starts, stops, states.itertuples(), strict=True):
        fields: dict[str, Any] = {"pose": (state.x, state.y, state.yaw), "sensors": sensors}
        fields |= {name: array[start:stop] for name, array in arrays.items()}
        fields |= {name: None for name, mask in is_unknown.items() if mask[start:stop].any()}
        if track is not None:
            sigmas = np.nan_to_num([state.position_sigma, state.position_sigma, state.yaw_sigma])
            fields["covariance"] = np.diag(sigmas**2)
            if state.length > 0 and state.width > 0:
                fields["size"] = state.length, state.width
            if state.range > 0:
                fields["sensors"] = [Sensor(state.range, float(np.fmin(state.fov, 2 * np.pi)))]
        yield Report(agent, time, **fields)


def _estimate_origins(detections: pd.DataFrame, times: np.ndarray) -> pd.DataFrame:
    """Return substitutes for unknown poses: (0, 0), or the median detection if that is far away.

    Pose corrections rotate about the pose, so it must be near the detections.
    """
    if not _is_far_from_origin(detections):
        return pd.DataFrame(0.0, times, ["x", "y", "yaw"])
    medians = detections.groupby("time")[["x", "y"]].median()
    return medians.reindex(times, method="nearest").assign(yaw=0.0)
