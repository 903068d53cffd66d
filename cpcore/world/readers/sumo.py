"""SUMO's floating car data (FCD), as XML or CSV."""

import math
import re
from array import array
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.world.actor_geometry import get_person_body
from cpcore.world.readers import geographic
from cpcore.world.readers.header import Header
from cpcore.world.readers.motion_check import MotionSample
from cpcore.world.readers.source import parse_xml, warn_about_file
from cpcore.world.readers.sumo_types import BUILT_IN_TYPES, VehicleTypes, infer_body
from cpcore.world.readers.table import Table
from cpcore.world.readers.timestamps import parse_clock_time
from cpcore.world.readers.units import normalize_name
from cpcore.world.scene import make_scene

NUMERIC_FIELDS = ("x", "y", "angle", "speed")
TEXT_FIELDS = ("id", "type", "lane", "edge")
ELEMENTS = ("vehicle", "person", "container")
COLUMNS = {"time": ("time", "timesteptime time")} | {
    f"{element}_{field}": (
        "text" if field in TEXT_FIELDS else "number",
        f"{element}{field} timestep{element}{field} {field if element == 'vehicle' else ''}",
    )
    for element in ELEMENTS
    for field in NUMERIC_FIELDS + TEXT_FIELDS
}
MAX_WALKING_SPEED = 4.0  # m/s; SUMO's pedestrians walk at 1.4 m/s
STANDSTILL_SPEED = 0.1  # m/s


def read_fcd_xml(path: Path, type_files: list[Path] | None) -> xr.Dataset:
    """Read `--fcd-output` in XML, with sizes from the files that its header names."""
    numbers, actor_indices = array("d"), array("q")
    comments: list[str] = []
    open_tags: list[str] = []
    actors: dict[tuple[str, str, bool], int] = {}
    time = math.nan

    def handle_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal time
        get = attributes.get
        if tag == "timestep":
            text = attributes["time"]
            time = parse_clock_time(text) if ":" in text else float(text)
        # A passenger is nested in its vehicle's element, or names its vehicle.
        elif tag in ("vehicle", "person") and open_tags[-1] == "timestep" and not get("vehicle"):
            x, y = float(attributes["x"]), float(attributes["y"])
            if not math.isfinite(time + x + y):
                raise ValueError(f"time, x and y must be finite, got {time}, {x}, {y}")
            numbers.extend((time, x, y, float(get("angle", "nan")), float(get("speed", "nan"))))
            actor = attributes["id"], get("type", ""), tag == "person"
            actor_indices.append(actors.setdefault(actor, len(actors)))
        open_tags.append(tag)

    parse_xml(path, handle_element, lambda _: open_tags.pop(), comments.append, "fcd-export")
    rows = pd.DataFrame(list(actors), columns=["id", "type", "is_person"])
    rows = rows.astype({"id": "category", "type": "category"}).take(np.asarray(actor_indices))
    rows = rows.reset_index(drop=True)
    rows[["time", *NUMERIC_FIELDS]] = np.asarray(numbers).reshape(-1, 5)
    header_files = re.findall(r'<(?:route|additional)-files value="([^"]*)"', "".join(comments[:1]))
    return _build_scene(path, rows, VehicleTypes(path, type_files, ",".join(header_files)))


def is_fcd_csv(path: Path, header: Header, type_files: list[Path] | None) -> bool:
    """Return whether a CSV file is FCD.

    With `--output.column-header plain`, the titles are also those of a generic table. Such a file
    is FCD if it has SUMO's vehicle types, or SUMO's number format and bearings.
    """
    titles = list(map(normalize_name, header.titles))
    if "timesteptime" in titles or (
        {"angle", "pos", "slope"} <= {*titles} and {"lane", "edge"} & {*titles}
    ):
        return True
    recognized_titles = {titles[index] for index in header.index.values()}
    if not {"time", "id", "x", "y"} <= recognized_titles <= {"time", *NUMERIC_FIELDS, *TEXT_FIELDS}:
        return False
    rows = [dict(zip(titles, row, strict=False)) for row in header.sample[:-1] if any(row[1:])]
    type_names = {row.get("type", "").strip() for row in rows}
    if type_files or type_names & BUILT_IN_TYPES.keys():
        return True
    cells = [row.get(field, "") for row in rows for field in ("x", "y")]
    if not rows or not all(re.fullmatch(r"-?\d+\.\d\d+", cell) for cell in cells):
        return False
    if "type" in titles and any(map(VehicleTypes(path, None).resolve_type, type_names)):
        return True
    if header.separator != ";" or "angle" not in titles:
        return False
    table = _read_element_rows(Table(path, COLUMNS), ["vehicle"])
    sample = MotionSample(table.id.cat.codes.to_numpy(), *table[["time", "x", "y"]].to_numpy().T)
    errors = sample.compute_heading_errors(np.radians(90 - table.angle.to_numpy()))
    return bool(len(errors) and np.median(np.abs(errors)) < 0.35)


def read_fcd_csv(path: Path, type_files: list[Path] | None) -> xr.Dataset:
    """Read FCD in CSV, as written by SUMO or by its xml2csv tool."""
    table, types = Table(path, COLUMNS, required=("time",)), VehicleTypes(path, type_files)
    elements = [element for element in ELEMENTS if f"{element}_id" in table]
    if len(elements) > 1:  # xml2csv gives each element its own columns.
        parts = [
            _read_element_rows(table, [element]).assign(is_person=element == "person")
            for element in elements
            if element != "container"
        ]
        return _build_scene(path, pd.concat(parts, ignore_index=True), types)
    # SUMO writes all elements to the same columns, which it names after the first element.
    rows = _read_element_rows(table, list(ELEMENTS))
    resolved_types = [types.resolve_type(n.partition("@")[0]) for n in rows.type.cat.categories]
    classes = np.array([found[0] if found else "" for found in resolved_types])
    vehicle_class = pd.Categorical(classes)[rows.type.cat.codes.to_numpy()]
    has_lane = rows.lane != ""
    if has_lane.any():
        is_person = ~has_lane
    else:  # The lane is not written, the simulation is mesoscopic, or there are only persons.
        is_person = vehicle_class.isin(["pedestrian", "wheelchair"])
        is_person |= (vehicle_class == "") & (
            rows.duplicated(["time", "x", "y"]) | (elements == ["person"])
        )
    rows = rows.assign(is_person=is_person)[has_lane | (vehicle_class != "container")]
    return _build_scene(path, rows, types)


def _read_element_rows(table: Table, elements: list[str]) -> pd.DataFrame:
    """Return the rows that have an id, taking each field from the first of `elements` with it."""
    keys = {
        field: next((key for e in elements if (key := f"{e}_{field}") in table), "")
        for field in NUMERIC_FIELDS + TEXT_FIELDS
    }
    if missing := [field for field in ("id", "x", "y") if not keys[field]]:
        raise ValueError(f"the header has no column {elements[0]}_{missing[0]}")
    columns = {field: table.read_labels(keys[field]) for field in ("id", "type", "lane")}
    columns |= {field: table.read_numbers(keys[field]) for field in NUMERIC_FIELDS}
    has_id = columns["id"] != ""
    for field in "xy":
        if (is_missing := has_id & np.isnan(columns[field])).any():
            table.reject_cell(keys[field], is_missing, "but every road user needs a position")
    return pd.DataFrame(columns | {"time": table.read_numbers("time", required=True)})[has_id]


def _build_scene(path: Path, rows: pd.DataFrame, types: VehicleTypes) -> xr.Dataset:
    if not rows.empty and rows.is_person.any():
        rows = _drop_passengers(path, rows, types)
    if rows.empty:
        raise ValueError("the FCD has no vehicle or person")
    is_person = rows.is_person.to_numpy()
    id_index, ids = pd.factorize(rows.id)
    is_vehicle_id = np.bincount(id_index[~is_person], minlength=len(ids)) > 0
    actor, used = pd.factorize(2 * id_index + (is_person & is_vehicle_id[id_index]))
    names = pd.Categorical([f"{'person ' * (code % 2)}{ids[code // 2]}" for code in used])

    type_index, type_names = pd.factorize(rows.type)
    body_index, used = pd.factorize(2 * type_index + is_person)
    bodies, undefined_types = [], set()
    for code in used:
        name = type_names[code // 2].partition("@")[0]  # TraCI appends @id to a modified type.
        if not (resolved := types.resolve_type(name)) and (name or not code % 2):
            undefined_types.add(name)
        body = resolved[1] if resolved else infer_body(name)
        bodies.append(get_person_body(body) if code % 2 else body)
    if undefined_types:
        warn_about_file(
            path,
            f"no definition was found for the vehicle types {sorted(undefined_types)[:5]}, so "
            "they get SUMO's default sizes; name the route file with read_scene(path, vtypes=file)",
        )

    time, x, y, speed = (rows[key].to_numpy() for key in ("time", "x", "y", "speed"))
    yaw = np.radians(90 - rows.angle.to_numpy())
    attributes: dict[str, float] = {}
    if max(np.ptp(x), np.ptp(y)) < 1 and geographic.is_geographic(
        x, y, MotionSample(actor, time, x, y).speeds
    ):
        x, y, attributes = geographic.project_coordinates(x, y)
        # The angle refers to the north of the network's projection, which FCD does not name.
        yaw -= MotionSample(actor, time, x, y).estimate_heading_offset(yaw)
    columns = {"time": time, "actor": names[actor], "x": x, "y": y, "yaw": yaw}
    columns |= {"vx": speed * np.cos(yaw), "vy": speed * np.sin(yaw)}
    body_table = pd.DataFrame(bodies).astype({"kind": "category"})
    columns |= {key: values.array[body_index] for key, values in body_table.items()}
    scene = make_scene(columns, rename_tracks=True)
    # SUMO's position is the centre of the front bumper.
    scene.x.values[:] -= scene.length.values / 2 * np.cos(scene.yaw.values)
    scene.y.values[:] -= scene.length.values / 2 * np.sin(scene.yaw.values)
    return scene.assign_attrs(attributes)


def _drop_passengers(path: Path, rows: pd.DataFrame, types: VehicleTypes) -> pd.DataFrame:
    """Drop the rows of persons who are at a vehicle's position, or move at a vehicle's speed."""
    rows = rows.reset_index(drop=True)
    persons = rows[rows.is_person]
    vehicles = rows[~rows.is_person & rows.x.isin(persons.x) & rows.y.isin(persons.y)]
    keys = ["time", "x", "y"]
    is_in_vehicle = persons.set_index(keys).index.isin(vehicles.set_index(keys).index)
    passenger_rows = persons.index[is_in_vehicle]
    cycling_types = [
        name
        for name in persons.type.unique()
        if (resolved := types.resolve_type(name)) and resolved[1].kind == "bicycle"
    ]
    persons = persons[~is_in_vehicle & ~persons.type.isin(cycling_types)]
    persons = persons.sort_values(["id", "time"])
    # A ride lasts from the standstill before the first fast row to the one after the last.
    is_first_row = persons.id != persons.id.shift()
    movement = (is_first_row | (persons.speed < STANDSTILL_SPEED)).cumsum()
    is_ride = (persons.speed > MAX_WALKING_SPEED).groupby(movement).transform("any")
    person = is_first_row.cumsum()
    is_ride = is_ride.groupby(person).cummax() & is_ride[::-1].groupby(person).cummax()[::-1]
    if is_ride.any():
        warn_about_file(
            path,
            f"{person[is_ride].nunique()} persons exceed {MAX_WALKING_SPEED:g} m/s, so they are "
            "left out as passengers of vehicles that the FCD lacks",
        )
    return rows.drop(passenger_rows.union(persons.index[is_ride]))
