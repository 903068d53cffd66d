"""Persistent ids for methods without a tracker, by nearest-neighbour association on first use."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpcore.datatypes.method import Method
from cpcore.datatypes.objects import ObjectList
from cpcore.datatypes.report import Report
from cpcore.perception.fusion.late_fusion import suppress_duplicates

GATE_RADIUS = 2.0  # m about the predicted position
GATE_GROWTH = 5.0  # m/s, for a track with a velocity
INITIAL_GATE_GROWTH = 40.0  # m/s, for a track without one
TRACK_TIMEOUT = 1.0  # s without a detection after which a track is deleted
VELOCITY_GAIN = 0.4  # The weight of the latest position difference in the velocity.
MAX_PENDING_FRAMES = 200  # The number of unread frames that a result keeps in memory.
ID_BLOCK_SIZE = 1000  # Ids reserved for each frame that was released unread.

TRACK = np.dtype(
    [("id", np.int64), ("time", float), ("position", complex), ("velocity", complex)]
)  # Vectors are x + iy. The velocity is NaN until it is reported or measured.


@dataclass(frozen=True)
class LinkedFrame:
    """The objects of one frame, and the tracks that the next frame is associated with."""

    objects: ObjectList
    tracks: np.ndarray  # of TRACK
    next_id: int


class ObjectHistory:
    """A linked list of frames, evaluated only when the objects of one of them are read.

    After `MAX_PENDING_FRAMES` unread frames the link is weak. A loop that never reads objects then
    needs bounded memory, and a list that keeps every result still gets continuous ids.
    """

    __slots__ = ("__weakref__", "_frame", "_index", "_inputs", "_pending_count", "_previous")

    def __init__(
        self,
        time: float,
        source: list[Report] | ObjectList,
        method: Method,
        previous: "ObjectHistory | None",
    ) -> None:
        self._inputs = time, source, method
        self._frame: LinkedFrame | None = None
        self._previous: Any = previous
        self._index: int = 0 if previous is None else previous._index + 1
        self._pending_count: int = 1 if previous is None else previous._pending_count + 1
        if self._pending_count > MAX_PENDING_FRAMES:
            self._previous, self._pending_count = weakref.ref(previous), 1

    def get_objects(self) -> ObjectList:
        """Return this frame's objects, after evaluating the unread frames before it."""
        pending, node = [], self
        while node is not None and node._frame is None:
            pending.append(node)
            node = node._previous() if callable(node._previous) else node._previous
        if node is None:
            frame = LinkedFrame(
                ObjectList(), np.zeros(0, TRACK), pending[-1]._index * ID_BLOCK_SIZE
            )
        else:
            frame = node._frame
        for node in reversed(pending):
            time, source, method = node._inputs
            objects = suppress_duplicates(source, method) if isinstance(source, list) else source
            node._frame = frame = link_objects(objects, time, frame)
            node._previous, node._pending_count = None, 0
        return frame.objects

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        self.get_objects()  # Removes the links, which could be weak or exceed the recursion limit.
        return None, {name: getattr(self, name) for name in self.__slots__[1:]}


def link_objects(objects: ObjectList, time: float, previous: LinkedFrame) -> LinkedFrame:
    """Give each object the id of the nearest predicted track, and a velocity if it has none."""
    ages = time - previous.tracks["time"]
    is_alive = (ages >= 0) & (ages <= TRACK_TIMEOUT)
    tracks, ages = previous.tracks[is_alive], ages[is_alive]
    updated = np.empty(len(objects), TRACK)
    updated["time"] = time
    updated["position"] = objects.boxes[:, 0] + 1j * objects.boxes[:, 1]
    updated["velocity"] = objects.velocities[:, 0] + 1j * objects.velocities[:, 1]

    predicted = tracks["position"] + np.nan_to_num(tracks["velocity"]) * ages
    growth = np.where(np.isnan(tracks["velocity"]), INITIAL_GATE_GROWTH, GATE_GROWTH)
    distances = np.abs(updated["position"][:, None] - predicted)
    rows, columns = np.nonzero(distances <= GATE_RADIUS + growth * ages)
    order = distances[rows, columns].argsort(kind="stable")
    is_new, is_unmatched = np.ones(len(objects), bool), np.ones(len(tracks), bool)
    matches = []
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if is_new[row] and is_unmatched[column]:
            is_new[row] = is_unmatched[column] = False
            matches.append((row, column))
    rows, columns = np.array(matches, np.int64).reshape(-1, 2).T

    next_id = previous.next_id + int(is_new.sum())
    updated["id"][is_new] = np.arange(previous.next_id, next_id)
    updated["id"][rows] = tracks["id"][columns]
    prior, reported = tracks["velocity"][columns], updated["velocity"][rows]
    displacement = updated["position"][rows] - tracks["position"][columns]
    measured = np.divide(displacement, ages[columns], out=prior.copy(), where=ages[columns] > 0)
    filtered = np.where(np.isnan(prior), measured, prior + VELOCITY_GAIN * (measured - prior))
    updated["velocity"][rows] = np.where(np.isnan(reported), filtered, reported)

    velocities = np.nan_to_num(updated["velocity"]).view(float).reshape(-1, 2)
    linked = objects.replace_unchecked(ids=updated["id"].copy(), velocities=velocities)
    return LinkedFrame(linked, np.concatenate((updated, tracks[is_unmatched])), next_id)
