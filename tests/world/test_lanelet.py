import numpy as np
import pyproj
import pytest
import xarray as xr
from traffic import make_circular_tracks

from cpcore.world.readers import read_scene
from cpcore.world.road_surface import compute_road_mask, get_road_polygons
from cpcore.world.scene import get_lane_centerlines, make_scene, roundabout, scene_hash, write_scene

CENTER = 1000 + 1000j
INNER_RADIUS, OUTER_RADIUS = 18, 22  # m; the tracks have a radius of 20 m
UTM_31, UTM_32 = (pyproj.Proj(proj="utm", zone=zone, ellps="WGS84") for zone in (31, 32))
LOCAL = pyproj.Proj(proj="tmerc", lon_0=11, lat_0=48, ellps="WGS84")
FRAMES = {  # name: (scene attributes, projection, the scene's origin in the projection)
    "INTERACTION": ({}, UTM_31, complex(*UTM_31(0, 0))),
    "levelX": ({"origin_easting": 3e5, "origin_northing": 5.6e6}, UTM_32, 3e5 + 5.6e6j),
    "geographic": ({"origin_longitude": 11.0, "origin_latitude": 48.0}, LOCAL, 0),
    "Autoware": ({}, None, 0),
}


def make_ring_map(projection, origin, center=CENTER):
    """Return four road lanelets and a walkway. Each right boundary is two ways, one reversed."""
    elements = []

    def add_way(radius, angles):
        ids = [f"{radius}{angle:03}" for angle in angles]
        way_id = len(elements)
        elements.append(
            f'<way id="{way_id}">' + "".join(f'<nd ref="{n}"/>' for n in ids) + "</way>"
        )
        return way_id

    for radius in (INNER_RADIUS, OUTER_RADIUS, 25):
        for angle in range(0, 361, 3):
            point = origin + center + radius * np.exp(1j * np.radians(angle))
            lon, lat = projection(point.real, point.imag, inverse=True) if projection else ("", "")
            tags = f'<tag k="local_x" v="{point.real}"/><tag k="local_y" v="{point.imag}"/>'
            tags *= projection is None
            elements.append(f'<node id="{radius}{angle:03}" lon="{lon}" lat="{lat}">{tags}</node>')
    lanelets = [("road", INNER_RADIUS, OUTER_RADIUS, start) for start in range(0, 360, 90)]
    for subtype, left, right, start in [*lanelets, ("walkway", OUTER_RADIUS, 25, 0)]:
        angles = range(start, start + 91, 3)
        ways = [
            ("left", add_way(left, angles)),
            ("right", add_way(right, angles[:9:-1])),
            ("right", add_way(right, angles[:11])),
        ]
        members = "".join(f'<member type="way" ref="{way}" role="{role}"/>' for role, way in ways)
        tags = f'<tag k="type" v="lanelet"/><tag k="subtype" v="{subtype}"/>'
        elements.append(f'<relation id="{len(elements)}">{members}{tags}</relation>')
    return "\n".join(["<osm>", *elements, "</osm>"])


@pytest.fixture
def read_with_map(tmp_path):
    def read_with_map(text, attributes=()):
        scene = make_scene(make_circular_tracks(center=(CENTER.real, CENTER.imag)))
        write_scene(scene.assign_attrs(attributes), tmp_path / "scene.nc")
        (tmp_path / "site.osm").write_text(text)
        return read_scene(tmp_path / "scene.nc", lanelet_map=tmp_path / "site.osm")

    return read_with_map


@pytest.mark.parametrize("frame", FRAMES)
def test_road_surface_and_centerlines_match_the_ring(read_with_map, frame):
    attributes, projection, origin = FRAMES[frame]
    scene = read_with_map(make_ring_map(projection, origin), attributes)
    axis = np.linspace(970, 1030, 121)
    distance = np.abs(np.abs(axis + 1j * axis[:, None] - CENTER) - 20)
    # A chord of 3° lies 8 mm inside its circle.
    is_correct = compute_road_mask(scene, axis, axis[:, None]) == (distance < 2)
    assert is_correct[np.abs(distance - 2) > 0.01].all()
    radii = np.abs(get_lane_centerlines(scene) @ (1, 1j) - CENTER)
    assert np.isnan(radii).sum() == 4 and np.nanmax(np.abs(radii - 20)) < 0.01


def test_map_is_stored_and_changes_the_hash(read_with_map, tmp_path):
    scene = read_with_map(make_ring_map(None, 0))
    assert scene_hash(scene) != scene_hash(read_scene(tmp_path / "scene.nc"))
    write_scene(scene, tmp_path / "mapped.nc")
    xr.testing.assert_identical(read_scene(tmp_path / "mapped.nc"), scene)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_ring_map(None, 0, CENTER + 8), "another site"),
        (make_ring_map(UTM_32, 3e5 + 5.6e6j), "only 0% .* another coordinate frame"),
        (make_ring_map(None, 0).replace('node id="18000"', 'node id="1"'), "18000.* is missing"),
        (make_ring_map(None, 0)[:-200], "truncated"),
        ('<osm><node id="1" lat="1" lon="2"/></osm>', "no road lanelet"),
        ("<OpenDRIVE/>", "must be <osm>, got <OpenDRIVE>"),
    ],
    ids=["shifted", "distant", "incomplete", "truncated", "OpenStreetMap", "OpenDRIVE"],
)
def test_invalid_map_is_rejected_with_its_name(read_with_map, text, message):
    with pytest.raises(ValueError, match=rf"site\.osm: .*{message}"):
        read_with_map(text)


def test_lane_centerlines_define_a_road_surface_without_a_map():
    mask = compute_road_mask(roundabout(), [0, 17.5, 19.9, 23.4, 50, 50], [0, 0, 0, 0, 5.25, 9])
    assert mask.tolist() == [False, False, True, True, True, False]
    scene = make_scene(make_circular_tracks())
    assert get_road_polygons(scene) == []
    with pytest.raises(ValueError, match="lanelet_map="):
        compute_road_mask(scene, 0, 0)


def test_real_map_contains_the_real_traffic(real_data):
    directory = real_data / "interaction"
    scene = read_scene(
        directory / "vehicle_tracks_000.csv", lanelet_map=directory / "DR_USA_Roundabout_FT.osm"
    )
    assert len(get_road_polygons(scene)) == 48 and not compute_road_mask(scene, 1018, 999)
    is_on_road = compute_road_mask(scene, scene.x, scene.y)[scene.kind == "car"]
    assert is_on_road.mean() == pytest.approx(0.992, abs=0.001)
