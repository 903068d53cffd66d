"""Files of recorded detections, as a DataFrame with one row per detection, in SI units.

Its columns are `DETECTION_COLUMNS`. NaN is unknown, and a row without x marks an empty frame.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from cpcore.datatypes.objects import NO_ID
from cpcore.datatypes.report import DEFAULT_SIZES, KINDS, Agent
from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import classify_label, classify_size
from cpcore.world.readers import geographic, plain
from cpcore.world.readers.header import Header
from cpcore.world.readers.kitti import read_kitti_table
from cpcore.world.readers.source import attribute_errors, warn_about_file
from cpcore.world.readers.table import Table
from cpcore.world.readers.units import normalize_name

MEASURED_COLUMNS = "kind", "x", "y", "yaw", "length", "width", "height", "vx", "vy"
DETECTION_COLUMNS = ["time", "agent", "frame", "id", "score", "z", *MEASURED_COLUMNS]
SOURCE_COLUMNS = {  # Shared with tables of poses.
    "time": plain.COLUMNS["time"],
    "frame": ("number", "frame frameid frameindex frameidx framenumber frameno"),
    "agent": (
        "text",
        "agent agentid sender senderid station stationid observer observerid source sourceid "
        "sensor sensorid ego egoid cav cavid",
    ),
}
DETECTOR_NAMES = {  # These follow the names of a table of tracks.
    "kind": "classname labelname",
    "x": "cx",
    "y": "cy",
    "yaw": "rotz rotationz rz",
    "length": "sizex xsize dimx",
    "width": "sizey ysize dimy",
    "height": "sizez zsize dimz",
}
COLUMNS = (
    {
        key: (quantity, f"{names} {DETECTOR_NAMES.get(key, '')}")
        for key, (quantity, names) in plain.COLUMNS.items()
        if key in MEASURED_COLUMNS
    }
    | SOURCE_COLUMNS
    | {
        "id": ("text", "objectid trackid objid track id object"),
        "vehicle": ("text", "vehicleid vehicle"),
        "score": ("fraction", "score confidence conf probability prob detectionscore existence"),
        "z": ("length", plain.COLUMNS["x"][1].replace("x", "z") + " elevation cz"),
    }
)
# OpenPCDet's sizes. Without dz, dx and dy are more likely offsets.
SIZE_COLUMNS = {
    key: ("length", f"{COLUMNS[key][1]} d{axis}")
    for key, axis in (("length", "x"), ("width", "y"), ("height", "z"))
}
MAX_TIMESTAMP = 1e11  # s; a larger Unix time is in milliseconds or smaller units
MAX_FRAME_PERIOD = 10.0  # s; likewise for a longer typical interval between frames


def read_detection_csv(path: Path, agent: Agent, frame_rate: float) -> pd.DataFrame:
    """Read a CSV of detections. `agent` is used if there is no such column."""
    with attribute_errors(path):
        has_dz = "dz" in map(normalize_name, Header(path, COLUMNS).titles)
        table = Table(path, COLUMNS | SIZE_COLUMNS if has_dz else COLUMNS, required=("x", "y"))
        agent_key = "agent" if "agent" in table else "vehicle"
        if "vehicle" in table and "agent" not in table and "id" not in table:
            raise ValueError(
                f"{table.get_title('vehicle')} may be the observer or the object: "
                "name the column agent or object_id"
            )
        columns = {key: table.read_numbers(key) for key in ("frame", "x", "y", "z", "vx", "vy")}
        columns["time"] = read_times(table, frame_rate)
        columns["agent"] = read_agents(table, agent_key, agent)
        columns |= {"yaw": read_angles(table, "yaw"), "score": _read_scores(table)}
        columns |= dict.fromkeys(("length", "width", "height"), np.full(len(table), np.nan))
        columns |= plain.read_sizes(table) if len(table) else {}
        labels = plain.read_kinds(table)
        kinds = np.array([label and classify_label(label) for label in labels.categories], object)
        detections = pd.DataFrame(columns).assign(kind=kinds[labels.codes], id=_read_ids(table))
        _validate_positions(table, detections)
    return _fill_sizes(detections)[DETECTION_COLUMNS]


def read_kitti_detections(
    path: Path, agent: Agent, frame_rate: float, axes: str | None
) -> pd.DataFrame:
    """Read a KITTI tracking file, which holds the frames of one agent from frame 0."""
    table = read_kitti_table(path, axes)
    if ((table.score < 0) | (table.score > 1)).any():
        warn_about_file(path, "scores lie outside [0, 1], so they are read as log odds")
        table["score"] = scipy.special.expit(table.score)
    table = pd.concat([pd.DataFrame({"frame": [0], "id": NO_ID, "kind": ""}), table])
    table = table.assign(time=table.frame / frame_rate, agent=agent)
    return table.reindex(columns=DETECTION_COLUMNS)


def read_times(table: Table, frame_rate: float) -> FloatArray:
    """Return the time column in seconds, or else the frame column divided by `frame_rate`."""
    if "time" not in table:
        if "frame" not in table:
            raise ValueError("the header has no column for time, such as time, timestamp or frame")
        return table.read_numbers("frame", required=True) / frame_rate
    times = table.read_numbers("time", required=True)
    intervals = np.diff(np.unique(times))
    is_coarse = len(intervals) > 0 and intervals.min() >= MAX_FRAME_PERIOD
    if not table.get_unit("time") and (is_coarse or np.abs(times).max(initial=0) > MAX_TIMESTAMP):
        raise ValueError(
            f"{table.get_title('time')} runs from {times.min():.6g} to {times.max():.6g}, which "
            "does not look like seconds: name it time_s, time_ms, time_us or time_ns"
        )
    return times


def read_agents(table: Table, key: str, default: Agent) -> np.ndarray:
    """Return the agent of each row, or `default` if there is no column `key`."""
    if key not in table:
        return np.full(len(table), default, object)
    labels = table.read_ids(key)
    return np.array([_parse_agent(name) for name in labels.categories], object)[labels.codes]


def _parse_agent(name: str) -> Agent:
    """Return `name` as an integer if it is one without leading zeros."""
    return int(name) if name.isdecimal() and str(int(name)) == name else name


def read_angles(table: Table, key: str) -> FloatArray:
    """Return a column in radians. Without a stated unit, values beyond 2π mean degrees."""
    angles = table.read_numbers(key)
    if not table.get_unit(key) and (np.abs(angles) > 2 * np.pi + 0.01).any():
        warn_about_file(table.path, f"{table.get_title(key)} exceeds 2π, so it is read as degrees")
        return np.radians(angles)
    return angles


def _read_scores(table: Table) -> FloatArray:
    scores = table.read_numbers("score")
    if (is_invalid := (scores < 0) | (scores > 1)).any():
        advice = "convert log odds, and title a column of percentages 'score (%)'"
        table.reject_cell("score", is_invalid, f"but must be in [0, 1]: {advice}")
    return scores


def _read_ids(table: Table) -> np.ndarray:
    """Return integer ids unchanged, and otherwise number the distinct ones."""
    labels = table.read_labels("id")
    names = pd.Series(labels.categories, dtype=str).str.replace(r"\.0+$", "", regex=True)
    is_given = (names != "").to_numpy()
    ids = np.full(len(names), NO_ID)
    is_integer = names[is_given].str.fullmatch(r"-?\d{1,18}").all()
    ids[is_given] = names[is_given].astype(np.int64) if is_integer else np.arange(is_given.sum())
    return ids[labels.codes]


def _validate_positions(table: Table, detections: pd.DataFrame) -> None:
    """Reject incomplete detections, and positions in degrees."""
    is_detection = (detections[["x", "y"]].notna().any(axis=1) | (detections.score > 0)).to_numpy()
    for key in "x", "y", "score":
        is_missing = is_detection & detections[key].isna().to_numpy()
        if is_missing.any() and (key != "score" or is_missing.sum() < is_detection.sum()):
            table.reject_cell(key, is_missing, "but every detection needs one")
    x, y = detections.x[is_detection].to_numpy(), detections.y[is_detection].to_numpy()
    is_clustered = len(x) > 20 and max(np.ptp(x), np.ptp(y)) < 0.05
    if is_clustered and not table.get_unit("x") and geographic.is_geographic(x, y, np.zeros(0)):
        raise ValueError("x and y look like degrees: project them, or name them x_m and y_m")


def _fill_sizes(detections: pd.DataFrame) -> pd.DataFrame:
    """Complete each kind from the size, each size from the kind, and yaw from the velocity."""
    inferred = np.array(KINDS)[classify_size(detections.length.values, detections.width.values)]
    detections["kind"] = detections.kind.where(detections.kind != "", inferred)
    for index, key in enumerate(("length", "width")):
        defaults = detections.kind.map({kind: size[index] for kind, size in DEFAULT_SIZES.items()})
        detections[key] = detections[key].where(detections[key] > 0, defaults)
    course = np.arctan2(detections.vy, detections.vx)
    detections["yaw"] = detections.yaw.fillna(course).fillna(0.0)
    return detections
