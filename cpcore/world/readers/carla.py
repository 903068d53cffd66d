"""CARLA recorder files: little-endian packets in centimetres and degrees, with left-handed axes."""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.datatypes.report import KINDS
from cpcore.utils.validation import FloatArray
from cpcore.world.actor_geometry import (
    CARLA_MIN_ELEVATION,
    convert_carla_poses,
    sanitize_carla_boxes,
)
from cpcore.world.kinds import classify_blueprint
from cpcore.world.readers.source import open_bytes
from cpcore.world.scene import SIZE_COLUMNS, make_scene

MAGIC = b"\x0e\x00CARLA_RECORDER"  # follows the two-byte version
VERSIONS = (1, 2)  # Version 2 (CARLA 0.9.16) changes only attribute type codes, which are unused.
HEADER_SIZE = 28  # bytes before the map name
FRAME_START, FRAME_END, EVENT_ADD, POSITION, KINEMATICS, BOUNDING_BOX = 0, 1, 2, 6, 12, 13
VEHICLE, WALKER = 1, 2
EGO_ROLES = ("hero", "ego", "ego_vehicle")
PACKET_HEADER = struct.Struct("<BI")
MAX_PACKET_SIZE = 1 << 28  # bytes
BATCH_SIZE = 1 << 20  # bytes of records to buffer before dropping those of props and sensors
MIN_FRAME_LAG_STEPS = 10  # steps of a moving actor that are needed to detect the frame lag


class FieldReader:
    """Reads consecutive fields from bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_values(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return values

    def read_string(self) -> str:
        return self.read_values(f"{self.read_values('H')[0]}s")[0].decode(errors="replace")


class RecordBuffer:
    """Collects the records (an actor id and two vectors) of one packet type, for road users."""

    def __init__(self, kinds: dict[int, str]) -> None:
        self._kinds = kinds
        self._pending, self._frames, self._counts = bytearray(), array("q"), array("q")
        self._batches = [(np.zeros(0, np.int64), np.zeros((0, 6), np.float32))]

    def append(self, frame: int, count: int, records: bytes) -> None:
        self._pending += records
        self._frames.append(frame)
        self._counts.append(count)
        if len(self._pending) > BATCH_SIZE:
            self._decode_pending_records()

    def _decode_pending_records(self) -> None:
        if not self._counts:
            return
        float_size = (len(self._pending) // sum(self._counts) - 4) // 6
        records = np.frombuffer(self._pending, [("id", "<u4"), ("values", f"<f{float_size}", 6)])
        keys = np.repeat(self._frames, self._counts) << 32 | records["id"]
        ids, id_index = np.unique(records["id"], return_inverse=True)
        is_road_user = np.array([actor in self._kinds for actor in ids.tolist()])[id_index]
        # Some versions list an actor twice in a packet.
        keys, rows = np.unique(keys[is_road_user], return_index=True)
        self._batches.append((keys, records["values"][is_road_user][rows]))
        self._pending, self._frames, self._counts = bytearray(), array("q"), array("q")

    def pop_records(self) -> tuple[np.ndarray, np.ndarray]:
        """Remove and return the sorted keys (frame << 32 | actor id) and their (n, 6) values."""
        self._decode_pending_records()
        keys, values = map(np.concatenate, zip(*self._batches, strict=True))
        self._batches.clear()
        return keys, values


def read_carla(path: Path) -> xr.Dataset:
    """Read the vehicles and walkers of a recording made with `client.start_recorder`."""
    kinds: dict[int, str] = {}
    buffers = {packet_id: RecordBuffer(kinds) for packet_id in (POSITION, KINEMATICS, BOUNDING_BOX)}
    attributes: dict[str, str] = {}
    pending_events: list[tuple[int, bytes]] = []
    frame_times, float_size = array("d", [np.nan]), 0
    with open_bytes(path) as file:
        attributes["map"], header_size = _read_header(file)
        for offset, packet_id, payload in _read_packets(file, header_size):
            try:
                if packet_id == FRAME_START:
                    frame_times.append(struct.unpack("<Qdd", payload)[2])
                elif not (count := struct.unpack_from("<H", payload)[0]):
                    continue
                elif packet_id == EVENT_ADD:
                    pending_events.append((offset, payload))
                else:
                    # Only a record's size distinguishes float32 from Unreal Engine 5's float64,
                    # so events are parsed once the first record has arrived.
                    float_size = float_size or (8 if len(payload) == 2 + 52 * count else 4)
                    if len(payload) != 2 + (4 + 6 * float_size) * count:
                        raise struct.error(f"{len(payload)} bytes cannot hold {count} records")
                    while pending_events:
                        offset, event = pending_events.pop()
                        _register_actors(FieldReader(event), float_size, kinds, attributes)
                    buffers[packet_id].append(len(frame_times) - 1, count, payload[2:])
            except struct.error as error:
                raise ValueError(f"the packet at byte {offset} is corrupt: {error}") from None
    with np.errstate(invalid="ignore"):  # make_scene rejects non-finite positions
        columns = _build_columns(buffers, np.array(frame_times), kinds)
    return make_scene(columns, rename_tracks=True).assign_attrs(attributes)


def _read_header(file: BinaryIO) -> tuple[str, int]:
    """Return the map's name and the header's size in bytes."""
    header = file.read(HEADER_SIZE)
    name = file.read(name_size := int.from_bytes(header[HEADER_SIZE - 2 :], "little"))
    if (size := len(header) + len(name)) < HEADER_SIZE + name_size:
        raise ValueError(f"the file is truncated at byte {size}, in its header")
    if (version := int.from_bytes(header[:2], "little")) not in VERSIONS:
        raise ValueError(f"the recorder version must be one of {VERSIONS}, got {version}")
    return name.decode(errors="replace"), size


def _read_packets(file: BinaryIO, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield the byte offset, id and payload of each packet that a scene needs."""
    complete_size, frame_count = offset, 0
    while header := file.read(PACKET_HEADER.size):
        if len(header) < PACKET_HEADER.size:
            break
        packet_id, size = PACKET_HEADER.unpack(header)
        if size > MAX_PACKET_SIZE or len(payload := file.read(size)) < size:
            break
        is_between_frames = offset == complete_size and packet_id != FRAME_START
        if packet_id in (FRAME_START, EVENT_ADD, POSITION, KINEMATICS, BOUNDING_BOX):
            yield offset, packet_id, payload
        offset += PACKET_HEADER.size + size
        if packet_id == FRAME_END or is_between_frames:
            complete_size, frame_count = offset, frame_count + (not is_between_frames)
    if header or offset != complete_size:
        raise ValueError(
            f"the file is truncated or corrupt at byte {offset}, in frame {frame_count + 1}; "
            f"a copy of its first {complete_size} bytes keeps the {frame_count} complete frames"
        )


def _register_actors(
    event: FieldReader, float_size: int, kinds: dict[int, str], scene_attributes: dict[str, str]
) -> None:
    for _ in range(event.read_values("H")[0]):
        actor, actor_type = event.read_values(f"IB{6 * float_size + 4}x")
        blueprint, attributes = event.read_string(), {}
        for _ in range(event.read_values("H")[0]):
            event.read_values("x")
            key = event.read_string()
            attributes[key] = event.read_string()
        if actor_type in (VEHICLE, WALKER):
            is_walker = actor_type == WALKER
            kinds[actor] = "pedestrian" if is_walker else classify_blueprint(blueprint, attributes)
            if attributes.get("role_name") in EGO_ROLES:
                scene_attributes.setdefault("ego", str(actor))


def _build_columns(
    buffers: dict[int, RecordBuffer], frame_times: FloatArray, kinds: dict[int, str]
) -> dict[str, Any]:
    """Join positions, velocities and boxes, and convert them to right-handed SI units."""
    keys, poses = buffers[POSITION].pop_records()
    if (is_inactive := poses[:, 2] < 100 * CARLA_MIN_ELEVATION).any():
        keys, poses = keys[~is_inactive], poses[~is_inactive]
    if not len(keys):
        raise ValueError("the recording has no vehicle or walker")
    frame = keys >> 32
    actor, ids = pd.factorize(keys.astype(np.uint32), size_hint=len(kinds))
    columns: dict[str, Any] = {"actor": pd.Categorical.from_codes(actor, ids)}
    columns["kind"] = pd.Categorical([kinds[key] for key in ids.tolist()], KINDS)[actor]
    position = (poses[:, 0].astype(float) + 1j * poses[:, 1]) / 100
    lag = int(_has_frame_lag(columns["actor"].codes, frame, position, frame_times))
    columns["time"] = frame_times[frame - lag]

    box_keys, boxes = buffers[BOUNDING_BOX].pop_records()
    box_ids, rows = np.unique(box_keys.astype(np.uint32), return_index=True)
    boxes = _look_up_records(ids, box_ids, boxes[rows]) / 100
    offset, size = sanitize_carla_boxes(boxes[:, 0] + 1j * boxes[:, 1], boxes[:, 3:])
    pose = convert_carla_poses(position, poses[:, 5], offset[actor])
    columns |= dict(zip(("x", "y", "yaw"), pose, strict=True))
    if len(box_keys):
        columns |= {key: size[actor, index] for index, key in enumerate(SIZE_COLUMNS)}

    velocity_keys, kinematics = buffers[KINEMATICS].pop_records()
    if len(velocity_keys):
        vx, vy = _look_up_records(keys, velocity_keys, kinematics[:, :2]).T
        # Actors that are moved without physics report zero, so zero is derived from the positions.
        vx[((vx == 0) & (vy == 0)) | ~np.isfinite(vx + vy)] = np.nan
        columns |= {"vx": vx, "vy": np.where(np.isnan(vx), np.nan, -vy)}
    return {key: values[frame > 1] for key, values in columns.items()} if lag else columns


def _look_up_records(keys: np.ndarray, sorted_keys: np.ndarray, values: np.ndarray) -> FloatArray:
    """Return the row of `values` for each of `keys`, or NaN if `sorted_keys` lacks it."""
    result = np.full((len(keys), values.shape[1]), np.nan)
    if len(sorted_keys):
        rows = sorted_keys.searchsorted(keys).clip(max=len(sorted_keys) - 1)
        is_found = sorted_keys[rows] == keys
        result[is_found] = values[rows[is_found]]
    return result


def _has_frame_lag(
    actor: np.ndarray, frame: np.ndarray, position: np.ndarray, frame_times: FloatArray
) -> bool:
    """Return whether each frame holds the positions at the previous frame's time.

    CARLA 0.9.6 records before the physics step, and the header does not identify such versions.
    With a variable step, only the right timestamps give smooth speeds. With a fixed step the lag
    is a constant shift of the clock.
    """
    intervals = np.diff(frame_times)
    if len(intervals) < 2 or np.ptp(intervals[1:]) < 1e-4:
        return False
    order = np.argsort(actor, kind="stable")
    frame, distance = frame[order], np.abs(np.diff(position[order]))
    is_step = (np.diff(actor[order]) == 0) & (np.diff(frame) == 1) & (frame[:-1] > 1)
    is_step &= distance > 0.01
    pairs = np.flatnonzero(is_step[:-1] & is_step[1:])
    if len(pairs) < MIN_FRAME_LAG_STEPS:
        return False
    log_distance_ratio = np.log(distance[pairs + 1] / distance[pairs])
    log_interval_ratios = np.diff(np.log(intervals.clip(min=1e-9)))
    error, lagged_error = (
        np.minimum(np.abs(log_distance_ratio - log_interval_ratios[frame[pairs] - lag]), 1).mean()
        for lag in (0, 1)
    )
    return bool(lagged_error < error / 2 - 1e-3)
