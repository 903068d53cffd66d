"""A generic CSV file of tracks, with the column names in common use."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import VEHICLE_KINDS, classify_label
from cpcore.world.readers import geographic
from cpcore.world.readers.motion_check import MotionSample
from cpcore.world.readers.source import warn_about_file
from cpcore.world.readers.table import Table
from cpcore.world.scene import make_scene

POSITION_NAMES = (
    "{0} pos{0} {0}pos position{0} {0}position {0}center {0}centre center{0} centre{0} "
    "location{0} loc{0} world{0} {0}world global{0} utm{0} {0}utm "
)
VELOCITY_NAMES = "v{0} vel{0} {0}vel velocity{0} {0}velocity speed{0} {0}speed"
COLUMNS = {
    "time": ("time", "time t timestamp simtime elapsed elapsedtime stamp datetime seconds"),
    "actor": (
        "text",
        "actor trackid actorid vehicleid objectid agentid vehid objid track id vehicle agent "
        "object name",
    ),
    "kind": (
        "text",
        "kind agenttype objecttype vehicletype actortype type class objectclass vehicleclass "
        "classification category label typeid",
    ),
    "x": ("length", POSITION_NAMES.format("x") + "easting east"),
    "y": ("length", POSITION_NAMES.format("y") + "northing north"),
    "longitude": ("number", "longitude lon long lng longitudedeg londeg"),
    "latitude": ("number", "latitude lat latitudedeg latdeg"),
    "yaw": ("angle", "yaw psi heading yawangle headingangle theta orientation angle"),
    "length": ("length", "length len l vehiclelength objectlength"),
    "width": ("length", "width w vehiclewidth objectwidth"),
    "height": ("length", "vehicleheight objectheight height h"),
    "vx": ("speed", VELOCITY_NAMES.format("x")),
    "vy": ("speed", VELOCITY_NAMES.format("y")),
    "speed": ("speed", "speed v velocity vel"),
    "case": ("text", "caseid"),
}
MAX_MEDIAN_SIZES = {"length": 30.0, "width": 4.5, "height": 5.0}  # m
MIN_VEHICLE_LENGTH = 2.6  # m; classifies rows without a kind
MIN_TRAVEL_SPEED = 0.3  # m/s
# Travel speeds (m/s) below which integer times are frame numbers, and above which nothing travels.
VEHICLE_SPEED_RANGE = (4.0, 90.0)
NON_MOTORIZED_SPEED_RANGE = (0.7, 30.0)


def read_plain(path: Path) -> xr.Dataset:
    """Read a table with one row per road user and time."""
    columns, attributes = read_columns(Table(path, COLUMNS, required=("time", "actor")))
    return make_scene(columns, rename_tracks=True).assign_attrs(attributes)


def read_columns(table: Table) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return a scene's columns and attributes, after checking the units against the motion."""
    if not len(table):
        raise ValueError("there are no rows below the header")
    actor, time = table.read_ids("actor"), table.read_numbers("time", required=True)
    if "case" in table:
        actor, time = _concatenate_cases(table.read_ids("case"), actor, time)
    if len(table) >= 10 and len(actor.unique()) == len(table) and len(np.unique(time)) > 2:
        raise ValueError(
            f"{table.get_title('actor')} differs in every row, so it is not a track id: "
            "name the column that identifies the road users track_id"
        )
    x, y, attributes = read_positions(table)
    motion = MotionSample(actor.codes, time, x, y)
    _check_magnitudes(table, motion, time, x, y)
    columns: dict[str, Any] = {"time": time, "actor": actor, "x": x, "y": y}
    columns |= {"kind": read_kinds(table)} | read_sizes(table)
    velocity, confirms_time = _read_velocity(table, motion)
    if not confirms_time:
        _check_travel_speed(table, motion, columns)
    columns["yaw"] = read_yaw(table, motion)
    if not np.iscomplexobj(velocity):
        velocity = velocity * np.exp(1j * columns["yaw"])
    columns |= {"vx": velocity.real, "vy": velocity.imag}
    return pd.DataFrame(columns, copy=False), attributes


def _concatenate_cases(
    case: pd.Categorical, actor: pd.Categorical, time: FloatArray
) -> tuple[pd.Categorical, FloatArray]:
    """Give clips that share a clock and track ids consecutive times and distinct ids."""
    codes, pairs = pd.MultiIndex.from_arrays([case, actor]).factorize()
    names = pd.Categorical([f"{case_id}/{track_id}" for case_id, track_id in pairs])[codes]
    return names, time + pd.factorize(case)[0] * (np.ceil(np.ptp(time)) + 1)


def read_positions(table: Table) -> tuple[FloatArray, FloatArray, dict[str, float]]:
    if "x" in table and "y" in table:
        return table.read_numbers("x", required=True), table.read_numbers("y", required=True), {}
    if "longitude" in table and "latitude" in table:
        degrees = (table.read_numbers(key, required=True) for key in ("longitude", "latitude"))
        x, y, origin = geographic.project_coordinates(*degrees)
        if (is_far := ~(np.hypot(x, y) < geographic.MAX_PROJECTION_RADIUS)).any():
            table.reject_cell(
                "latitude",
                is_far,
                f"which with its longitude is over {geographic.MAX_PROJECTION_RADIUS / 1000:g} km "
                "from the other rows; remove invalid fixes",
            )
        return x, y, origin
    missing = " or ".join(key for key in "xy" if key not in table)
    raise ValueError(
        f"the header has no column for {missing}: positions need x and y in metres, "
        "or longitude and latitude"
    )


def _check_magnitudes(
    table: Table, motion: MotionSample, time: FloatArray, x: FloatArray, y: FloatArray
) -> None:
    """Reject times that cannot be seconds and positions that cannot be metres."""
    if not table.get_unit("time") and (motion.interval > 10 or np.abs(time).max() > 1e11):
        raise ValueError(
            f"{table.get_title('time')} reaches {time.max():.6g} in steps of "
            f"{motion.interval:.3g}, which does not look like seconds: state its unit by naming "
            "it time_s, time_ms, time_us or time_ns"
        )
    is_unitless = "x" in table and "y" in table and not table.get_unit("x")
    if is_unitless and geographic.is_geographic(x, y, motion.speeds):
        raise ValueError(
            f"{table.get_title('x')} and {table.get_title('y')} look like degrees, around "
            f"({x[0]:.4f}, {y[0]:.4f}): name them longitude and latitude, or x_m and y_m if they "
            "are metres"
        )


def _check_travel_speed(table: Table, motion: MotionSample, columns: dict[str, Any]) -> None:
    """Reject a time or length unit under which the road users travel at implausible speeds."""
    labels, title = columns["kind"], table.get_title("time")
    is_vehicle = np.array([classify_label(k) in VEHICLE_KINDS for k in labels.categories])
    is_large = ~np.less(columns.get("length", np.nan), MIN_VEHICLE_LENGTH)
    is_vehicle = np.where(labels == "", is_large, is_vehicle[labels.codes])
    speed, (min_speed, max_speed) = motion.estimate_travel_speed(is_vehicle), VEHICLE_SPEED_RANGE
    if speed is None:
        speed = motion.estimate_travel_speed(~is_vehicle)
        min_speed, max_speed = NON_MOTORIZED_SPEED_RANGE
    if speed is None:
        return
    time = columns["time"]
    if speed < min_speed and not table.get_unit("time") and (time == time.round()).all():
        raise ValueError(
            f"{title} has only integers, and as seconds they give a travel speed of {speed:.3g} "
            "m/s: divide frame numbers by the frame rate, or state the unit by naming the column "
            "time_s or time_ms"
        )
    if not MIN_TRAVEL_SPEED < speed < max_speed:
        raise ValueError(
            f"road users would typically move at {speed:.3g} m/s, so the unit of {title} or of "
            "the positions is wrong: state the units in the column names, like time_ms or x_cm"
        )


def read_kinds(table: Table) -> pd.Categorical:
    """Return the class labels. Unrecognized labels cause a warning, or an error if all are."""
    labels = table.read_labels("kind").remove_unused_categories()
    names = [label for label in labels.categories if label]
    unrecognized = [
        name
        for name in names
        if classify_label(name) == "unknown" and name.lower() not in ("unknown", "other")
    ]
    if unrecognized:
        problem = "none of car, truck, bus, motorcycle, bicycle, pedestrian and their synonyms"
        if unrecognized == names:
            table.reject_cell("kind", labels != "", f"{problem}: use those, or remove the column")
        examples = ", ".join(repr(label[:30]) for label in unrecognized[:5])
        warn_about_file(table.path, f"{examples}: {problem}, so their kind is 'unknown'")
    return labels


def read_yaw(table: Table, motion: MotionSample) -> FloatArray:
    angle = table.read_numbers("yaw")
    try:
        yaw, convention = motion.convert_heading(angle, has_unit=bool(table.get_unit("yaw")))
    except ValueError as error:
        raise ValueError(
            f"{table.get_title('yaw')} {error}: give it anticlockwise from x as yaw_rad or "
            "yaw_deg, or remove the column to use the direction of travel"
        ) from None
    if convention:
        message = f"{table.get_title('yaw')} is read as {convention}, which fits the motion"
        warn_about_file(table.path, message)
    return yaw


def read_sizes(table: Table) -> dict[str, FloatArray]:
    if "width" in table and "length" not in table and table.get_title("width").lower() == "w":
        return {}  # Without a length, w is a quaternion component or a turn rate.
    sizes = {key: table.read_numbers(key) for key in ("length", "width")}
    length, width = sizes.values()
    if (is_swapped := (width > 3) & (width > length) & (length > 0)).mean() > 0.5:
        problem = f"more than {table.get_title('length')}: are the two swapped?"
        table.reject_cell("width", is_swapped, problem)
    for key, size in sizes.items():
        if (is_negative := size < 0).any():
            table.reject_cell(key, is_negative, "but a size cannot be negative")
        limit = MAX_MEDIAN_SIZES[key]
        if not table.get_unit(key) and (size > limit).sum() > (size > 0).sum() / 2:
            problem = f"which does not look like metres: state the unit, like {key}_cm or {key}_m"
            table.reject_cell(key, size > limit, problem)
    if "height" in table and "length" in table:  # Without a length, a height is an altitude.
        height = table.read_numbers("height")
        if (height < 0).any() or (height > MAX_MEDIAN_SIZES["height"]).mean() > 0.5:
            message = "is not a road user's height in metres, so heights follow from the kinds"
            warn_about_file(table.path, f"{table.get_title('height')} {message}")
        else:
            sizes["height"] = height
    return sizes


def _read_velocity(table: Table, motion: MotionSample) -> tuple[np.ndarray, bool]:
    """Return vx + i vy or else the speed, and whether the positions and times confirm it."""
    key = "vx" if "vx" in table and "vy" in table else "speed"
    velocity = table.read_numbers(key) + (1j * table.read_numbers("vy") if key == "vx" else 0)
    if not np.nan_to_num(velocity).any():  # A column of zeros is a placeholder.
        return np.full(len(table), np.nan), False
    if (ratio := motion.compare_velocities(velocity)) is None:
        return velocity, False
    if not 0.7 < abs(ratio) < 1.4:
        raise ValueError(
            f"{table.get_title(key)} gives {abs(ratio):.3g} times the speed at which the positions "
            "change: state the units in the column names, like speed_kmh, x_ft or time_ms, divide "
            "frame numbers by the frame rate, or remove the column"
        )
    if np.angle(ratio) > 0.5:
        raise ValueError(
            f"{table.get_title('vx')} and {table.get_title('vy')} point "
            f"{np.angle(ratio, deg=True):.0f}° off the direction of travel: give them along x and "
            "y, or remove them"
        )
    return velocity, True
