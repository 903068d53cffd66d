"""Other senders' sensor shapes, against shapely."""

import math
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import affinity

import cpcore as cp
from cpcore import cpm
from cpcore.cpm import wire

ORIGIN = 52.37, 9.73
GRID = cp.Grid(160, 200, center=(0.013, 0.027))
CELLS = np.meshgrid(GRID.x, GRID.y)


def encode_point(x, y):
    return {"x": round(100 * x), "y": round(100 * y)}


def compute_free_mask(shape, yaw=0.7, regions=(), **sensor):
    """Return the cells classified as free by a vehicle whose bumper is at the origin."""
    pose = -2.25 * math.cos(yaw), -2.25 * math.sin(yaw), yaw
    data = cpm.encode(cp.Report(1, 0.0, pose, size=(4.5, 1.9)), origin=ORIGIN, body=False)
    station_id, management, containers = wire.unpack_message(data)
    containers["Sensors"] = [{"id": 1, "type": 2, "shape": shape, "shadowing": True} | sensor]
    containers |= {"Regions": list(regions)} if regions else {}
    data = wire.pack_message(station_id, management, containers, "plain")
    return cp.fuse(GRID, [cpm.decode(data, origin=ORIGIN, trust_count=True)]).probability < 0.5


def create_wedge(center, radius, start, end):
    angles = np.radians(np.linspace(start, end, 200))
    return shapely.Polygon([center, *(center + radius * np.c_[np.cos(angles), np.sin(angles)])])


def transform_shape(shape, x, y, degrees):
    return affinity.translate(affinity.rotate(shape, degrees, origin=(0, 0)), x, y)


NOTCHED = [(-30, -20), (40, -20), (40, 30), (20, 30), (20, -5), (5, -5), (5, 30), (-30, 30)]
FAN = [(0, 0), (40, -15), (60, 0), (40, 20)]
MOUNTED = [{"radius": 300, "start": 3300, "end": 300}, {"radius": 200, "start": 900, "end": 1200}]


@pytest.mark.parametrize(
    ("shape", "truth", "min_fraction"),
    [
        (
            ("circle", {"center": encode_point(9, -4), "radius": 300}),
            shapely.Point(9, -4).buffer(30, 99),
            0.99,
        ),
        (
            ("sector", {"center": encode_point(2, 1), "radius": 500, "start": 3000, "end": 450}),
            create_wedge((2, 1), 50, -60, 45),
            0.99,
        ),
        (
            ("mounted", encode_point(-1, 0.5) | {"trailer": 0, "sectors": MOUNTED}),
            transform_shape(
                create_wedge((-1, 0.5), 30, -30, 30) | create_wedge((-1, 0.5), 20, 90, 120),
                0,
                0,
                40.1,
            ),
            0.98,
        ),
        (
            (
                "rectangle",
                {"center": encode_point(-20, 13), "along": 150, "across": 40, "angle": 100},
            ),
            transform_shape(shapely.box(-15, -4, 15, 4), -20, 13, 10),
            0.85,
        ),
        (
            (
                "ellipse",
                {"center": encode_point(10, 0), "along": 450, "across": 150, "angle": 1200},
            ),
            transform_shape(affinity.scale(shapely.Point(0, 0).buffer(1, 99), 45, 15), 10, 0, 120),
            0.88,
        ),
        (
            ("polygon", {"vertices": [encode_point(*v) for v in NOTCHED]}),
            shapely.Polygon(NOTCHED),
            0.88,
        ),
        (("polygon", {"vertices": [encode_point(*v) for v in FAN]}), shapely.Polygon(FAN), 0.9),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_sectors_are_inscribed_in_every_shape(shape, truth, min_fraction):
    free_mask = compute_free_mask(shape)
    assert shapely.contains_xy(truth.buffer(0.03), *CELLS)[free_mask].all()
    assert free_mask[shapely.contains_xy(truth, *CELLS)].mean() > min_fraction


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(-6, 6), st.integers(-6, 6)), min_size=3, max_size=9))
def test_no_polygon_gives_free_space_outside_itself(corners):
    """Integer coordinates put the sender on vertices and edges, and give self-intersections."""
    corners = 10 * np.array(corners)
    free_mask = compute_free_mask(
        ("polygon", {"vertices": [encode_point(*corner) for corner in corners.tolist()]})
    )
    # The even-odd interior is the symmetric difference of a fan of triangles.
    triangles = [shapely.MultiPoint([corners[0], *edge]).convex_hull for edge in pairwise(corners)]
    truth = reduce(shapely.symmetric_difference, [each.buffer(0) for each in triangles]).buffer(
        0.03
    )
    assert shapely.contains_xy(truth, *CELLS)[free_mask].all()


@pytest.mark.parametrize(
    "shape",
    [
        ("sector", {"radius": 500, "start": 300, "end": 300}),
        ("sector", {"radius": 500, "start": 3601, "end": 300}),
        ("circle", {"radius": 0}),
        ("circle", {"center": {"x": 32767, "y": 0}, "radius": 4000}),
        ("rectangle", {"along": 150, "across": 40, "angle": 3601}),
        ("mounted", encode_point(0, 0) | {"trailer": 1, "sectors": MOUNTED}),
    ],
)
def test_unlocatable_shape_gives_no_free_space(shape):
    assert not compute_free_mask(shape).any()


def test_nothing_is_free_where_the_sender_has_no_confidence():
    disc = "circle", {"radius": 500}
    assert not compute_free_mask(disc, confidence=20).any()
    blind_zone = "rectangle", {"center": encode_point(12, 5), "along": 60, "across": 40}
    free_mask = compute_free_mask(
        disc, regions=[{"delay": 0, "confidence": 5, "shape": blind_zone, "shadowing": False}]
    )
    assert not free_mask[shapely.contains_xy(shapely.box(6, 1, 18, 9), *CELLS)].any()
    assert free_mask[GRID.index(30, 10)]


@pytest.mark.parametrize(("end", "expected_fov"), [(900, math.pi / 2), (3600, math.tau)])
def test_roadside_radial_shapes_use_east_and_north(end, expected_fov):
    station_id, management, containers = wire.unpack_message(
        cpm.encode(cp.Report(1, 0.0, (0, 0, 1.0)), origin=ORIGIN)
    )
    sectors = [{"radius": 500, "start": 0, "end": end}]
    shape = "mounted", {"trailer": 0, "x": 200, "y": -100, "z": 600, "sectors": sectors}
    containers["Sensors"] = [{"id": 0, "type": 2, "shape": shape, "shadowing": True}]
    report = cpm.decode(
        wire.pack_message(station_id, management, containers, "plain"), origin=ORIGIN
    )
    [sensor] = report.sensors
    assert report.pose == pytest.approx([0, 0, 0], abs=1e-6)
    assert (sensor.range, sensor.fov, sensor.height) == pytest.approx((50, expected_fov, 6))
    assert sensor.mount == pytest.approx((2, -1, expected_fov / 2))
