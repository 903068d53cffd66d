"""Analytic circular tracks, the oracle for the readers."""

import numpy as np
import pandas as pd

COLUMNS = ["time", "actor", "kind", "x", "y", "yaw", "length", "width", "vx", "vy"]
BODIES = {"1": ("car", 4.6, 1.9), "2": ("bus", 11.0, 2.5), "3": ("car", 4.1, 1.7)}


def make_circular_tracks(rate=10, seconds=4, center=(1500.0, -5.0)):
    """Three vehicles at 6 m/s on a 20 m circle, track by track. The first passes a yaw of π."""
    time = np.arange(seconds * rate) / rate
    tracks = []
    for index, (actor, (kind, length, width)) in enumerate(BODIES.items()):
        position = 20 * np.exp(1j * (1 + 2 * index + 0.3 * time))
        velocity = 0.3j * position
        x, y = center[0] + position.real, center[1] + position.imag
        values = time, actor, kind, x, y, np.angle(velocity), length, width
        columns = zip(COLUMNS, (*values, velocity.real, velocity.imag), strict=True)
        tracks.append(pd.DataFrame(dict(columns)))
    return pd.concat(tracks, ignore_index=True)


def get_rows(scene):
    """Return a scene's rows sorted by actor and time."""
    table = pd.DataFrame({name: scene[name].values for name in COLUMNS})
    return table.sort_values(["actor", "time"], ignore_index=True)


def assert_scene_equals(scene, truth, atol=1e-6):
    actual = get_rows(scene)
    assert len(actual) == len(truth)
    for name in COLUMNS:
        if name in ("actor", "kind"):
            assert actual[name].tolist() == truth[name].tolist()
        else:
            error = actual[name].to_numpy() - truth[name].to_numpy()
            error = np.angle(np.exp(1j * error)) if name == "yaw" else error
            assert np.abs(error).max() <= atol, name


def compute_slip_angles(scene, min_speed=2.0):
    """Return the angle (rad) between each moving vehicle's heading and its displacement."""
    table = get_rows(scene).query("kind != 'pedestrian'")
    previous = table.groupby("actor").shift()
    step = (table.x - previous.x) + 1j * (table.y - previous.y)
    heading = np.exp(1j * table.yaw) + np.exp(1j * previous.yaw)
    is_moving = np.abs(step) / (table.time - previous.time) > min_speed
    return np.abs(np.angle((step * np.conj(heading))[is_moving]))
