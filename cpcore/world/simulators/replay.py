"""A recorded scene as a simulator. Its traffic cannot react to the twin."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xarray as xr

from cpcore.utils import validation
from cpcore.utils.files import PathLike
from cpcore.world import trajectories
from cpcore.world.kinds import VEHICLE_KINDS
from cpcore.world.readers import read_scene
from cpcore.world.scene import get_lane_centerlines, obstacles_of, roundabout
from cpcore.world.simulators.base import Simulator, Site, fit_circle, with_twin
from cpcore.world.timeline import FRAME_RATE, Frame, get_timeline

MIN_RADIUS, MAX_RADIUS = 5.0, 60.0  # m
LANE_HALF_WIDTH = 1.5  # m


class Replay(Simulator):
    """Play `scene` (a dataset or a file; the default roundabout) from `start` seconds into it.

    A scene shorter than the drive repeats, with new names for its actors. In the scene of
    an earlier hybrid run, the new twin replaces the old one.
    """

    name = "replay"

    def __init__(self, scene: xr.Dataset | PathLike | None = None, start: float = 0.0) -> None:
        if isinstance(scene, str | os.PathLike):
            scene = read_scene(scene)
        self.scene = roundabout() if scene is None else scene
        self._timeline = get_timeline(self.scene)
        self.start = validation.check_number(
            "start", start, 0, self._timeline.end - self._timeline.start
        )

    @contextmanager
    def open(self, seed: int = 0) -> Iterator[Site]:
        yield find_site(self.scene)

    def step(self, twin: Frame) -> Frame:
        lap, tick = divmod(round((self.start + twin.time) * FRAME_RATE), len(self._timeline.times))
        frame = self._timeline.frame(float(self._timeline.times[tick]))
        suffix = f" (lap {lap + 1})" if lap else ""
        boxes = np.column_stack([frame.boxes, frame.heights])
        rows = zip(frame.actors, frame.kinds, boxes, frame.velocities, strict=True)
        return with_twin(
            twin, ((row[0] + suffix, *row[1:]) for row in rows if row[0] not in twin.actors)
        )


def find_site(scene: xr.Dataset) -> Site:
    """Estimate a roundabout's centre (the modal centre of curvature) and its busiest lane."""
    static_map: dict = {"obstacles": obstacles_of(scene), "lanes": get_lane_centerlines(scene)}
    if "site" in scene.attrs:  # A hybrid run recorded it.
        center, radii, clockwise = json.loads(scene.attrs["site"])
        return Site(tuple(center), tuple(radii), clockwise, **static_map)
    order = np.argsort(actor := trajectories.encode_labels(scene["actor"].values)[0], kind="stable")
    time, x, y, vx, vy = (scene[key].values[order] for key in ("time", "x", "y", "vx", "vy"))
    points, speed, actor = np.column_stack([x, y]), np.hypot(vx, vy), actor[order]
    course = np.arctan2(vy, vx)
    turn_rate = trajectories.differentiate_segments(
        np.unwrap(course), time, trajectories.find_segments(actor, time, x + 1j * y)
    )
    is_driving = np.isin(scene["kind"].values[order], VEHICLE_KINDS) & (speed > 2)
    is_turning = (
        is_driving
        & (np.abs(turn_rate) * MIN_RADIUS < speed)
        & (speed < np.abs(turn_rate) * MAX_RADIUS)
    )
    if is_turning.sum() >= 20:
        centers = (
            points[is_turning]
            + np.column_stack([-vy, vx])[is_turning] / turn_rate[is_turning, None]
        )
        cells, votes = np.unique(np.round(centers / 4), axis=0, return_counts=True)
        is_near_mode = np.hypot(*(centers - 4 * cells[votes.argmax()]).T) < 5
        center, clockwise = (
            np.median(centers[is_near_mode], axis=0),
            np.median(turn_rate[is_turning][is_near_mode]) < 0,
        )
        ring = points[is_turning][is_near_mode]
        for _ in range(3):
            radii = np.hypot(*(ring - center).T)
            lane = ring[np.abs(radii - np.quantile(radii, 0.5, method="lower")) < LANE_HALF_WIDTH]
            center, radius = fit_circle(lane)
        sectors = np.unique(np.arctan2(*(lane - center).T) // (np.pi / 6))
        if len(sectors) >= 9 and MIN_RADIUS < radius < MAX_RADIUS:  # A curve covers fewer sectors.
            return Site(
                (float(center[0]), float(center[1])), (radius,), bool(clockwise), **static_map
            )
    median = np.median(points, axis=0)
    return Site((float(median[0]), float(median[1])), **static_map)
