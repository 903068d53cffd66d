"""Lanelet2 maps in OSM XML: lane centre lines and the road surface."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from cpcore.utils.validation import FloatArray
from cpcore.world.kinds import VEHICLE_KINDS
from cpcore.world.readers import geographic
from cpcore.world.readers.source import parse_xml
from cpcore.world.road_surface import compute_road_mask, join_polylines
from cpcore.world.scene import replace_static_variables

NON_ROAD_SUBTYPES = ("walkway", "shared_walkway", "stairs", "crosswalk", "rail")
MIN_ON_ROAD_FRACTION = 0.7  # of the moving vehicles' positions within the map's bounding box
MIN_DRIVING_SPEED = 1.0  # m/s; parked vehicles are often outside the lanelets
MAX_SAMPLE_SIZE = 5000  # positions used to check the map's coordinate frame


class Element(NamedTuple):
    """An OSM node, way or relation."""

    attributes: dict[str, str]  # XML attributes and OSM tags
    references: dict[str, list[str]]  # node or way ids by role; a way's nodes have the role ""


def add_lanelet_map(scene: xr.Dataset, path: Path) -> xr.Dataset:
    """Return `scene` with the `lanes` and `road_surface` of the map at `path`.

    A map does not state its projection, so the one that puts the traffic on the road is used.
    """
    nodes, boundaries = _read_boundaries(path)
    is_driving = np.isin(scene["kind"].values, VEHICLE_KINDS)
    is_driving &= np.hypot(scene["vx"].values, scene["vy"].values) > MIN_DRIVING_SPEED
    rows = np.flatnonzero(is_driving) if is_driving.any() else np.arange(len(is_driving))
    rows = rows[:: len(rows) // MAX_SAMPLE_SIZE + 1]
    positions = np.column_stack([scene["x"].values[rows], scene["y"].values[rows]])
    best_fraction = 0.0
    for points in _project_nodes(nodes, scene):
        is_in_bounds = ((points.min(axis=0) <= positions) & (positions <= points.max(axis=0))).all(
            1
        )
        if not is_in_bounds.any():
            continue
        lanelets = [_align_boundaries(points[left], points[right]) for left, right in boundaries]
        result = replace_static_variables(
            scene,
            lanes=join_polylines(_compute_centerline(*lanelet) for lanelet in lanelets),
            road_surface=join_polylines(np.vstack([left, right[::-1]]) for left, right in lanelets),
        )
        fraction = compute_road_mask(result, *positions[is_in_bounds].T).mean()
        if fraction >= MIN_ON_ROAD_FRACTION or not is_driving.any():
            return result
        best_fraction = max(best_fraction, fraction)
    raise ValueError(
        f"only {best_fraction:.0%} of the scene's vehicle positions are on this map's lanelets: "
        "the map is of another site, or the scene is in another coordinate frame"
    )


def _read_boundaries(path: Path) -> tuple[list[dict[str, str]], list[list[list[int]]]]:
    """Return the boundary nodes, and the node indices of each lanelet's left and right boundary."""
    elements: dict[tuple[str, str], Element] = {}
    current = Element({}, {})

    def handle_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal current
        if tag in ("node", "way", "relation"):
            current = Element(attributes, {})
            if attributes.get("action") != "delete":  # JOSM keeps deleted elements in the file.
                elements[tag, attributes["id"]] = current
        elif tag == "tag":
            current.attributes[attributes["k"]] = attributes["v"]
        elif tag in ("nd", "member"):
            current.references.setdefault(attributes.get("role", ""), []).append(attributes["ref"])

    parse_xml(path, handle_element, root="osm")
    node_indices: dict[str, int] = {}
    boundaries = []
    try:
        for (tag, _), (attributes, references) in elements.items():
            is_lanelet = tag == "relation" and attributes.get("type") == "lanelet"
            if is_lanelet and attributes.get("subtype") not in NON_ROAD_SUBTYPES:
                sides = [
                    _join_ways([elements["way", way].references[""] for way in references[role]])
                    for role in ("left", "right")
                ]
                boundaries.append(
                    [
                        [node_indices.setdefault(n, len(node_indices)) for n in side]
                        for side in sides
                    ]
                )
        nodes = [elements["node", node].attributes for node in node_indices]
    except KeyError as error:
        raise ValueError(f"a lanelet's boundary is incomplete: {error} is missing") from None
    if not boundaries:
        raise ValueError("the map has no road lanelet (a relation with type=lanelet)")
    return nodes, boundaries


def _join_ways(ways: list[list[str]]) -> list[str]:
    """Chain the ways of one boundary at their shared end nodes."""
    chain = ways.pop(0)
    while ways:
        way = next((w for w in ways if {w[0], w[-1]} & {chain[0], chain[-1]}), ways[0])
        ways.remove(way)
        chain = chain[::-1] if chain[0] in (way[0], way[-1]) else chain
        chain = chain + (way[::-1] if way[-1] == chain[-1] else way)
    return chain


def _project_nodes(nodes: list[dict[str, str]], scene: xr.Dataset) -> Iterator[FloatArray]:
    """Yield the (n, 2) node positions in each frame that the scene may use."""
    if all("local_x" in node and "local_y" in node for node in nodes):  # Autoware
        yield np.array([(node["local_x"], node["local_y"]) for node in nodes], dtype=float)
    if not all(node.get("lon") and node.get("lat") for node in nodes):
        return
    longitude, latitude = np.array([(node["lon"], node["lat"]) for node in nodes], dtype=float).T
    if "origin_latitude" in scene.attrs:
        projection = geographic.create_local_projection(
            scene.origin_longitude, scene.origin_latitude
        )
        yield np.column_stack(projection(longitude, latitude))
        return
    projection = geographic.create_utm_projection(longitude[0], latitude[0])
    utm = np.column_stack(projection(longitude, latitude))
    yield utm - [scene.attrs.get(key, 0.0) for key in ("origin_easting", "origin_northing")]
    projection = geographic.create_utm_projection(0.0, 0.0)  # INTERACTION's origin
    yield np.column_stack(projection(longitude, latitude)) - projection(0.0, 0.0)


def _align_boundaries(left: FloatArray, right: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Reverse `right` if it runs against `left`, which Lanelet2 allows."""
    distances = [
        np.linalg.norm(left[[0, -1]] - right[ends], axis=1).sum() for ends in ([0, -1], [-1, 0])
    ]
    return left, right[::-1] if distances[1] < distances[0] else right


def _compute_centerline(left: FloatArray, right: FloatArray) -> FloatArray:
    """Average the two boundaries at equal fractions of their arc length."""
    boundaries = [left @ (1, 1j), right @ (1, 1j)]
    arcs = [np.r_[0, np.abs(np.diff(boundary)).cumsum()] for boundary in boundaries]
    fractions = [arc / (arc[-1] or 1.0) for arc in arcs]
    samples = np.union1d(*fractions)
    center = np.mean(list(map(np.interp, (samples, samples), fractions, boundaries)), axis=0)
    return np.column_stack([center.real, center.imag])
