"""A table of the agents' poses, to go with recorded detections."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cpcore.datatypes.objects import BOX_COLUMNS
from cpcore.datatypes.report import Agent
from cpcore.utils.angles import wrap_angle
from cpcore.utils.validation import FloatArray
from cpcore.world.readers import plain
from cpcore.world.readers.detections import SOURCE_COLUMNS, read_agents, read_angles, read_times
from cpcore.world.readers.motion_check import MotionSample
from cpcore.world.readers.source import attribute_errors
from cpcore.world.readers.table import Table

COLUMNS = (
    {key: plain.COLUMNS[key] for key in (*BOX_COLUMNS, "longitude", "latitude")}
    | SOURCE_COLUMNS
    | {
        "agent": ("text", SOURCE_COLUMNS["agent"][1] + " vehicleid vehicle actor id name"),
        "position_sigma": ("length", "positionsigma sigma sigmaxy positionstd"),
        "yaw_sigma": ("angle", "yawsigma sigmayaw headingsigma yawstd"),
        "range": ("length", "range sensorrange"),
        "fov": ("angle", "fov sensorfov fieldofview"),
    }
)
MAX_POSE_DISTANCE = 0.5  # s from a frame to the nearest pose


@dataclass(frozen=True)
class PoseTrack:
    """The rows of one agent, sorted by time. A single row describes a stationary agent."""

    path: Path
    agent: Agent
    rows: pd.DataFrame  # time, x, y, yaw, and the optional `COLUMNS` with NaN where absent

    def interpolate(self, times: FloatArray) -> pd.DataFrame:
        """Return one row for each of `times` (s). The pose is interpolated linearly."""
        known = self.rows.time.to_numpy()
        nearest = np.rint(np.interp(times, known, np.arange(len(known)))).astype(int)
        is_far = np.abs(known[nearest] - times) > MAX_POSE_DISTANCE + 1e-6
        if len(known) > 1 and is_far.any():
            raise ValueError(
                f"{self.path}: agent {self.agent!r} has no pose within {MAX_POSE_DISTANCE} s of "
                f"its detections at time {times[is_far][0]:.3f}; "
                f"its poses run from {known[0]:.3f} to {known[-1]:.3f}"
            )
        if len(known) == 1:
            return self.rows.iloc[nearest]
        # Just outside the table, the first or the last interval is extrapolated.
        start = (known.searchsorted(times, "right") - 1).clip(0, len(known) - 2)
        poses = self.rows[["x", "y", "yaw"]].to_numpy()
        changes = np.diff(poses, axis=0)
        changes[:, 2] = wrap_angle(changes[:, 2])
        fractions = (times - known[start]) / np.diff(known)[start]
        x, y, yaw = (poses[start] + fractions[:, None] * changes[start]).T
        return self.rows.iloc[nearest].assign(x=x, y=y, yaw=yaw)


def read_poses(path: Path, agents: list[Agent], frame_rate: float) -> dict[Agent, PoseTrack]:
    """Read a CSV with a row per agent and time, which must include all of `agents`."""
    with attribute_errors(path):
        table = Table(path, COLUMNS, required=("yaw",) + ("agent",) * (len(agents) > 1))
        if not len(table):
            raise ValueError("there are no rows below the header")
        names = read_agents(table, "agent", agents[0] if agents else 0)
        codes = pd.factorize(names)[0]
        is_static = "time" not in table and "frame" not in table and len(set(codes)) == len(table)
        times = np.zeros(len(table)) if is_static else read_times(table, frame_rate)
        x, y, _ = plain.read_positions(table)
        yaw = table.read_numbers("yaw", required=True)
        if not (table.get_unit("yaw") and table.get_title("yaw").lower().startswith("yaw")):
            yaw = plain.read_yaw(table, MotionSample(codes, times, x, y))
        columns = {"agent": names, "time": times, "x": x, "y": y, "yaw": yaw}
        rows = pd.DataFrame(columns | _read_optional_columns(table))
        is_repeated = rows.duplicated()
        if (is_conflict := rows.duplicated(["agent", "time"]) & ~is_repeated).any():
            table.reject_cell("yaw", is_conflict.to_numpy(), "in a second pose for the same time")
        groups = rows[~is_repeated].sort_values("time").groupby("agent", sort=False)
        tracks = {agent: PoseTrack(path, agent, group) for agent, group in groups}
        if missing := [agent for agent in agents if agent not in tracks]:
            hint = ". Detections without an agent column belong to agent 0" * (agents == [0])
            raise ValueError(
                f"agent {missing[0]!r} has no pose; the table has {list(tracks)[:10]}{hint}"
            )
    return tracks


def _read_optional_columns(table: Table) -> dict[str, FloatArray]:
    keys = "length", "width", "position_sigma", "yaw_sigma", "range"
    columns = {key: table.read_numbers(key) for key in keys} | {"fov": read_angles(table, "fov")}
    for key, values in columns.items():
        if (values < 0).any():
            table.reject_cell(key, values < 0, "but must be at least 0")
    if (is_invalid := (columns["fov"] == 0) | (columns["fov"] > 2 * np.pi + 0.01)).any():
        table.reject_cell("fov", is_invalid, "but must be above 0 and at most a full circle")
    return columns
