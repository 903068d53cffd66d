"""Synthetic traffic of any length, written in every format that `read_scene` takes."""

import struct

import numpy as np
import pandas as pd

from cpcore.world.scene import make_scene, write_scene

LENGTH, WIDTH, SPEED = 4.5, 1.9, 8.0


def create_circular_tracks(frame_count, car_count=10, lifetime=200):
    """Return 10 Hz rows of `car_count` cars on circles, each present for `lifetime` frames."""
    frame, slot = np.divmod(np.arange(frame_count * car_count), car_count)
    ring, position = np.divmod(slot, 5)
    radius = 12 + 3.0 * ring
    angle = frame / 10 * SPEED / radius + position * 2 * np.pi / 5 + ring
    cos, sin = np.cos(angle), np.sin(angle)
    columns = {"time": frame / 10, "actor": frame // lifetime * car_count + slot, "kind": "car"}
    columns |= {"x": radius * cos, "y": radius * sin, "yaw": np.arctan2(cos, -sin)}
    columns |= {"length": LENGTH, "width": WIDTH, "vx": -SPEED * sin, "vy": SPEED * cos}
    return pd.DataFrame(columns).round(3)


def write_netcdf(rows, directory):
    write_scene(make_scene(rows), path := directory / "scene.nc")
    return path


def write_plain_csv(rows, directory):
    rows.to_csv(path := directory / "plain.csv", index=False)
    return path


def write_interaction(rows, directory):
    rows = rows.assign(timestamp_ms=np.rint(rows.time * 1000).astype(int)).drop(columns="time")
    rows = rows.rename(columns={"actor": "track_id", "kind": "agent_type", "yaw": "psi_rad"})
    rows.to_csv(path := directory / "vehicle_tracks_000.csv", index=False)
    return path


def write_levelx(rows, directory):
    names = {"actor": "trackId", "x": "xCenter", "y": "yCenter", "kind": "class"}
    tracks = rows.rename(columns=names | {"vx": "xVelocity", "vy": "yVelocity"})
    tracks["frame"] = np.rint(tracks.pop("time") * 10).astype(int)
    tracks["heading"] = np.degrees(tracks.pop("yaw")).round(2)
    tracks.drop(columns="class").to_csv(path := directory / "00_tracks.csv", index=False)
    meta = tracks[["trackId", "class"]].drop_duplicates()
    meta.to_csv(directory / "00_tracksMeta.csv", index=False)
    (directory / "00_recordingMeta.csv").write_text("recordingId,frameRate\n0,10\n")
    return path


def write_sumo_fcd(rows, directory):
    front = rows.x + LENGTH / 2 * np.cos(rows.yaw), rows.y + LENGTH / 2 * np.sin(rows.yaw)
    car_count = [
        f'<vehicle id="{actor}" x="{x:.2f}" y="{y:.2f}" angle="{angle:.2f}" '
        f'type="DEFAULT_VEHTYPE" speed="{SPEED}" pos="0.00" lane="ring_0" slope="0.00"/>\n'
        for actor, x, y, angle in zip(rows.actor, *front, 90 - np.degrees(rows.yaw), strict=True)
    ]
    steps = (
        f'<timestep time="{time:.2f}">\n{"".join(car_count[i] for i in index)}</timestep>\n'
        for time, index in rows.groupby("time").indices.items()
    )
    (path := directory / "fcd.xml").write_text(f"<fcd-export>\n{''.join(steps)}</fcd-export>\n")
    return path


def write_carla_recording(rows, directory):
    def pack_string(data):
        return struct.pack("<H", len(data)) + data

    def pack_packet(kind, payload):
        return struct.pack("<BI", kind, len(payload)) + payload

    records = np.zeros(len(rows), [("id", "<u4"), ("values", "<f4", 6)])
    records["id"] = rows.actor
    records["values"][:, [0, 1, 5]] = rows[["x", "y", "yaw"]] * (100, -100, -180 / np.pi)
    is_first_row = ~rows.actor.duplicated().to_numpy()
    parts = [b"\1\0", pack_string(b"CARLA_RECORDER"), bytes(8), pack_string(b"Town03")]
    for frame, (time, index) in enumerate(rows.groupby("time").indices.items()):
        added = [
            struct.pack("<IB28x", actor, 1) + pack_string(b"vehicle.audi.tt") + bytes(2)
            for actor in records["id"][index[is_first_row[index]]]
        ]
        parts.append(pack_packet(0, struct.pack("<Qdd", frame + 1, 0.1, time)))
        parts.append(pack_packet(2, struct.pack("<H", len(added)) + b"".join(added)))
        parts.append(pack_packet(6, struct.pack("<H", len(index)) + records[index].tobytes()))
        parts.append(pack_packet(1, b""))
    (path := directory / "recording.log").write_bytes(b"".join(parts))
    return path


def write_detections(rows, directory):
    """Write each row as a detection of one of two agents."""
    detections = rows.assign(agent=rows.index % 2, score=0.8).drop(columns=["actor", "vx", "vy"])
    detections.to_csv(path := directory / "detections.csv", index=False)
    return path


def write_capture(messages, directory):
    """Write a pcap file of CPMs, each in Ethernet, GeoNetworking single-hop and BTP-B headers."""
    parts = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)]
    for index, message in enumerate(messages):
        headers = struct.pack(
            ">12xH4B4BHBx28xHH",
            0x8947,
            0x11,
            0,
            5,
            1,
            0x20,
            0x50,
            0,
            0,
            len(message) + 4,
            1,
            2009,
            0,
        )
        size = len(headers) + len(message)
        parts.append(struct.pack("<4I", index, 0, size, size) + headers + message)
    (path := directory / "capture.pcap").write_bytes(b"".join(parts))
    return path


WRITERS = {
    "netCDF": write_netcdf,
    "plain CSV": write_plain_csv,
    "INTERACTION": write_interaction,
    "levelX": write_levelx,
    "SUMO FCD": write_sumo_fcd,
    "CARLA": write_carla_recording,
}
