"""Generate the default scene with SUMO. `make scenes` runs this module."""

import math
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.datatypes.objects import BOX_COLUMNS
from cpcore.utils.box_overlap import find_overlaps
from cpcore.utils.files import PathLike
from cpcore.utils.validation import FloatArray
from cpcore.world import road_network
from cpcore.world.kinds import classify_label
from cpcore.world.scene import DEFAULT_SCENE, make_scene, scene_hash, write_scene

SEED = 3  # Of the first six seeds, the one that is busy throughout without long queues.
WARM_UP = 100.0  # s
MAX_RADIUS = 65.0  # m; road users further out are excluded
MIN_GAP = 0.02  # m between two boxes; of a closer pair, the shorter road user is excluded
SMOOTHING_SIGMA = 0.5  # s, the σ of a Gaussian over each track
# Multiples of a power of two compress well.
QUANTIZATION_STEPS = {"x": 2**-10, "y": 2**-10, "yaw": 2**-12, "vx": 2**-5, "vy": 2**-5}


def generate_scene(seed: int = SEED, duration: float = 300.0) -> xr.Dataset:
    """Simulate `duration` seconds of traffic at 10 Hz. Needs the [sumo] extra."""
    end = WARM_UP + duration + 5
    with TemporaryDirectory() as directory:
        fcd_path = Path(directory) / "fcd.csv"
        command = [
            *road_network.write_scenario(directory, seed, end),
            f"--end={end}",
            f"--fcd-output={fcd_path}",
        ]
        subprocess.run(command, check=True)
        fcd, lanes = (
            pd.read_csv(fcd_path, sep=";").dropna(subset="vehicle_id"),
            road_network.read_lane_centerlines(directory),
        )
    table = pd.concat(_build_track(rows) for _, rows in fcd.groupby("vehicle_id", sort=False))
    table = table[table.time.between(0, duration) & (np.hypot(table.x, table.y) <= MAX_RADIUS)]
    table = table[~table.actor.isin(_find_colliding_actors(table))].sort_values(
        "time", kind="stable"
    )
    first_rows = table.drop_duplicates("actor")
    numbers = (first_rows.groupby("kind").cumcount() + 1).astype(str).str.zfill(3)
    table["actor"] = table.actor.map(
        dict(zip(first_rows.actor, first_rows.kind + numbers, strict=True))
    )
    for key, step in QUANTIZATION_STEPS.items():
        table[key] = np.trunc(table[key] / step) * step + 0.0
    scene = make_scene(table, road_network.OBSTACLES, name="roundabout")
    scene["lanes"] = ("lane_point", "xy"), lanes
    return scene.assign_attrs(source=f"simulated with SUMO, seed {seed}")


def _build_track(rows: pd.DataFrame) -> pd.DataFrame:
    """Convert SUMO's front bumper positions to the smoothed track of a box."""
    from scipy.ndimage import gaussian_filter1d

    name = rows.vehicle_type.iloc[0]
    length, width = (
        road_network.VEHICLE_TYPES[name][1:3]
        if name in road_network.VEHICLE_TYPES
        else road_network.PEDESTRIAN_SIZE
    )
    front = rows[["vehicle_x", "vehicle_y"]].to_numpy()
    front = gaussian_filter1d(
        front, SMOOTHING_SIGMA / road_network.STEP_LENGTH, axis=0, mode="nearest"
    )
    yaw = _compute_trailing_yaw(front, math.radians(90 - rows.vehicle_angle.iloc[0]), length / 2)
    center = front - length / 2 * np.column_stack([np.cos(yaw), np.sin(yaw)])
    velocity = (
        np.gradient(center, road_network.STEP_LENGTH, axis=0) if len(rows) > 1 else 0 * center
    )
    time = np.round(rows.timestep_time.to_numpy() - WARM_UP, 1)
    table = pd.DataFrame(
        np.column_stack([time, center, yaw, velocity]), columns=["time", *QUANTIZATION_STEPS]
    )
    return table.assign(
        actor=rows.vehicle_id.iloc[0], kind=classify_label(name), length=length, width=width
    )


def _compute_trailing_yaw(front: FloatArray, yaw: float, lever_arm: float) -> FloatArray:
    """Return the yaw of a body whose centre trails `front` by `lever_arm` (m) without slip."""
    yaws = [yaw]
    for dx, dy in np.diff(front, axis=0).tolist():
        course = math.atan2(dy, dx)
        # The tractrix: along a straight step, tan(half the angle to it) decays exponentially.
        tangent = math.tan((yaws[-1] - course) / 2) * math.exp(-math.hypot(dx, dy) / lever_arm)
        yaws.append(math.remainder(course + 2 * math.atan(tangent), math.tau))
    return np.array(yaws)


def _find_colliding_actors(table: pd.DataFrame) -> set[str]:
    """Return the actors to exclude so that no boxes overlap. SUMO checks only within lanes."""
    excluded: set[str] = set()
    for _, rows in table.groupby("time"):
        boxes = rows[list(BOX_COLUMNS)].to_numpy() + np.array([0, 0, 0, MIN_GAP, MIN_GAP])
        overlaps = find_overlaps(boxes, boxes)
        pairs = zip(overlaps.rows, overlaps.columns, strict=True)
        for i, j in sorted(pair for pair in pairs if pair[0] < pair[1]):
            pair = rows.actor.iloc[[i, j] if boxes[i, 3] <= boxes[j, 3] else [j, i]].tolist()
            if excluded.isdisjoint(pair):
                excluded.add(pair[0])
    return excluded


def main(path: PathLike = DEFAULT_SCENE) -> None:
    """Write the default scene."""
    scene = generate_scene()
    write_scene(scene, path)
    print(f"{Path(path).name}: {scene.sizes['state']} rows, hash {scene_hash(scene)}")


if __name__ == "__main__":
    main()
