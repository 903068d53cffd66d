from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import shapely
from shapely import affinity

import cpcore as cp
from cpcore.study import roadside_placement
from cpcore.study.roadside_placement import RoadsideSearch, select_roadside_poses
from cpcore.world.road_surface import get_road_polygons

EXACT_DETECTOR = {"miss_rate": 0, "position_error": 0, "heading_error": 0, "size_error": 0}
SETTINGS = cp.Settings(grid_center=(0, 0), roadside_sensors=[cp.Sensor(12)], **EXACT_DETECTOR)


def create_parked_scene(positions, frame_count=12, **options):
    times = np.repeat(np.arange(frame_count) / 10, len(positions))
    x, y = np.tile(np.transpose(positions), frame_count)
    actors = np.tile(np.arange(len(positions)), frame_count)
    return cp.make_scene({"time": times, "actor": actors, "x": x, "y": y}, **options)


def compute_awareness(scene, poses, settings):
    settings = replace(settings, roadside=poses)
    options = {"seeds": 1, "workers": 1, "progress": False}
    table = cp.sweep(scene, 0, 0, fusion="late_fusion", settings=settings, **options)
    return table.awareness.item()


@pytest.fixture
def coarse_lattice(monkeypatch):
    monkeypatch.setattr(roadside_placement, "OMNIDIRECTIONAL_LATTICE", (7, 1))
    monkeypatch.setattr(roadside_placement, "DIRECTIONAL_LATTICE", (7, 12))
    monkeypatch.setattr(roadside_placement, "MAX_FRAME_COUNT", 10)
    monkeypatch.setattr(roadside_placement, "MAX_FOOTPRINT_FRAME_COUNT", 100)


def test_best_pair_is_found_where_greedy_selection_fails():
    # One unit covers the four middle cars, but then no second unit covers both outer ones.
    scene = create_parked_scene([(-24, 0), (-6, -4), (-6, 4), (6, -4), (6, 4), (24, 0)])
    search = RoadsideSearch(scene, SETTINGS)
    for count, expected in (1, 4 / 6), (2, 1), (3, 1):
        poses = search.select_poses(count)
        assert len(np.unique(poses, axis=0)) == count
        assert compute_awareness(scene, poses, SETTINGS) == pytest.approx(expected)
        assert search.estimate_awareness(poses) == pytest.approx(expected)


def test_selection_equals_exhaustive_search(coarse_lattice):
    search = RoadsideSearch(cp.roundabout(), cp.Settings.realistic())
    search.candidates = search.candidates[::3]
    for count in 1, 2:
        expected = max(
            search.estimate_awareness(poses, search.selection_times)
            for poses in combinations(search.candidates, count)
        )
        actual = search.estimate_awareness(search.select_poses(count), search.selection_times)
        assert actual == pytest.approx(expected, abs=roadside_placement.TIE_TOLERANCE)


def test_existing_units_are_complemented(coarse_lattice):
    scene = create_parked_scene([(-20, 0), (-20, 4), (20, 0)])
    assert select_roadside_poses(scene, 1, SETTINGS)[0, 0] < 0
    assert select_roadside_poses(scene, 1, replace(SETTINGS, roadside=[(-26, 2, 0)]))[0, 0] > 0


def test_directional_sensor_faces_traffic(coarse_lattice):
    scene = create_parked_scene([(13, 14)])
    settings = replace(SETTINGS, roadside_sensors=[cp.Sensor(12, np.radians(40))])
    assert compute_awareness(scene, select_roadside_poses(scene, 1, settings), settings) == 1


def test_held_out_frames_are_reported_and_do_not_affect_selection(coarse_lattice, capsys):
    scene = create_parked_scene([(-20, 0), (20, 0), (20, 4)], frame_count=12)
    is_held_out, is_west = (10 * scene.time).round() % 2 == 1, scene.x < 0
    scene = scene.assign(y=scene.y + 100 * (is_held_out == is_west))  # Moves cars off the grid.
    assert select_roadside_poses(scene, 1, SETTINGS)[0, 0] < 0
    assert "held-out frames: 0.000" in capsys.readouterr().err


def test_candidates_are_clear_of_road_and_obstacles():
    scene = cp.roundabout()
    points = shapely.points(RoadsideSearch(scene).candidates[:, :2])
    shapes = [shapely.make_valid(shapely.Polygon(polygon)) for polygon in get_road_polygons(scene)]
    for x, y, yaw, length, width in cp.obstacles_of(scene)[:, :5]:
        box = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
        shapes.append(affinity.rotate(box, yaw, use_radians=True))
    assert len(points) > 300
    assert shapely.distance(points, shapely.union_all(shapes)).min() > 0.5


def test_candidates_without_map_are_clear_of_traffic():
    times = np.arange(71) / 10
    scene = cp.make_scene({"time": times, "actor": [1] * 71, "x": 10 * times - 35, "y": 0 * times})
    assert abs(RoadsideSearch(scene, SETTINGS).candidates[:, 1]).min() == 2


@pytest.mark.parametrize(
    ("count", "changes", "message"),
    [
        (-1, {}, "count must be"),
        (10**6, {}, "count must be"),
        (1, {"grid_center": (500, 0)}, "no selection frame has a road user"),
        (1, {"grid_size": 2}, "increase grid_size"),
    ],
)
def test_invalid_input_is_rejected(count, changes, message):
    with pytest.raises(ValueError, match=message):
        select_roadside_poses(create_parked_scene([(0, 0)]), count, replace(SETTINGS, **changes))


def test_best_unit_on_real_roundabout_is_on_central_island(real_data, monkeypatch):
    monkeypatch.setattr(roadside_placement, "MAX_FRAME_COUNT", 60)
    directory = real_data / "interaction"
    scene = cp.read_scene(
        directory / "vehicle_tracks_000.csv", lanelet_map=directory / "DR_USA_Roundabout_FT.osm"
    )
    (pose,) = select_roadside_poses(scene, 1)
    assert np.hypot(*(pose[:2] - (1018, 999))) < 10
