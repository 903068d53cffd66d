from dataclasses import replace

import geometry_oracle
import numpy as np
import pytest
import shapely

import cpcore as cp
from cpcore.world.timeline import Timeline

SETTINGS = cp.Settings(grid_size=70, cell_size=0.7, sensor_range=35, sensor_fov=3.5)


@pytest.fixture(scope="module")
def scene():
    return cp.roundabout()


def compute_reference_scores(fused, scene, time):
    """Return the scores from boolean arrays that shapely rasterizes."""
    frame, grid, obstacles = Timeline(scene).frame(time), fused.grid, cp.obstacles_of(scene)
    rows = [frame.actors.index(report.agent) for report in fused.reports]
    seen, visible = np.zeros(grid.shape, bool), set(rows)
    for row, report in zip(rows, fused.reports, strict=True):
        pose, (sensor,) = frame.boxes[row, :3], report.sensors
        seen |= geometry_oracle.compute_field_of_view(
            grid, pose, sensor, [*frame.boxes, *obstacles]
        )
        for i, box in enumerate(frame.boxes):
            outline = shapely.get_coordinates(
                geometry_oracle.create_polygon(box).exterior.segmentize(0.05)
            )
            if geometry_oracle.trace_lines_of_sight(
                outline, pose, sensor, [*np.delete(frame.boxes, i, 0), *obstacles]
            ).any():
                visible.add(i)
    mask = seen | geometry_oracle.rasterize_boxes(grid, frame.boxes[list(visible)])
    truth, own = (
        geometry_oracle.rasterize_boxes(grid, frame.boxes),
        geometry_oracle.rasterize_boxes(grid, frame.boxes[rows]),
    )
    predicted = (fused.probability > 0.5) & (
        truth | ~geometry_oracle.rasterize_boxes(grid, obstacles)
    )
    return {
        "coverage": seen.mean(),
        "occupied_recall": predicted[mask & truth].mean(),
        "occupied_precision": truth[mask & predicted].mean(),
        "free_recall": (~predicted[mask & ~truth]).mean(),
        "free_precision": (~truth[mask & ~predicted]).mean(),
        "others_recall": predicted[mask & truth & ~own].mean(),
        "undecided": (fused.probability[mask] == 0.5).mean(),
        "grid_recall": predicted[truth].mean(),
        "grid_f1": 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()),
    }


@pytest.mark.parametrize(("time", "agents"), [(20.0, 2), (77.7, 3), (150.0, 6)])
def test_scores_follow_their_definitions(scene, time, agents):
    reports = cp.observe(scene, time, agents, settings=SETTINGS)
    fused = cp.fuse(cp.grid_for(scene, SETTINGS), reports, obstacles=cp.obstacles_of(scene))
    scores = cp.score(fused, scene, time)
    for name, expected in compute_reference_scores(fused, scene, time).items():
        assert scores[name].item() == pytest.approx(expected, abs=1e-12), name


def create_street_scene(**options):
    """Return an ego, a car 10 m ahead, a pedestrian hidden behind that car, and a car far away."""
    rows = {"time": 0.0, "actor": ["ego", "car", "walker", "far"], "x": [0, 10, 15, 900], "y": 0.0}
    rows |= {"yaw": 0.0, "length": [4, 4, 0.2, 4], "width": [2, 2, 0.2, 2]}
    return cp.make_scene(rows | {"kind": ["car", "car", "pedestrian", "car"]}, **options)


GRID = cp.Grid(40, 80)
EGO = cp.Report("ego", 0, (0, 0, 0), sensors=[cp.Sensor()], objects=[(10, 0, 0, 4, 2)], size=(4, 2))


def test_awareness_counts_road_users_smaller_than_a_cell():
    assert cp.score(cp.fuse(GRID, [EGO]), create_street_scene()).awareness == 2 / 3
    complete_report = replace(EGO, objects=[*EGO.objects, (15, 0, 0, 0.2, 0.2)])
    assert cp.score(cp.fuse(GRID, [complete_report]), create_street_scene()).awareness == 1


def test_scored_mask_is_independent_of_the_method():
    uninformed = cp.score(
        cp.fuse(GRID, [EGO], lambda grid, *_, **__: np.full(grid.shape, 0.5)), create_street_scene()
    )
    assert (uninformed.occupied_recall, uninformed.undecided) == (0, 1)
    assert np.isnan(uninformed.occupied_precision)
    assert uninformed.coverage == cp.score(cp.fuse(GRID, [EGO]), create_street_scene()).coverage


def test_obstacles_are_not_scored():
    building = (-10, 10, 0, 6, 6)
    fused = cp.fuse(GRID, [replace(EGO, objects=[*EGO.objects, building])], cp.Method(dilation=0))
    assert cp.score(fused, create_street_scene(obstacles=[building])).grid_precision == 1


def test_ego_frame_cancels_the_pose_error_of_the_ego():
    car = (1 + 10 * np.cos(0.2), 2 + 10 * np.sin(0.2), 0.2, 4, 2)
    fused = cp.fuse(GRID, [replace(EGO, pose=(1, 2, 0.2), objects=[car])], cp.Method(dilation=0))
    world, ego = (cp.score(fused, create_street_scene(), frame=frame) for frame in ("world", "ego"))
    assert world.occupied_recall < 0.2 and world.pose_rmse == pytest.approx(5**0.5)
    assert ego.occupied_recall == 1 and ego.occupied_precision == 1


def test_unknown_agent_and_time_are_refused():
    with pytest.raises(ValueError, match="agent 7 is not an actor"):
        cp.score(cp.fuse(GRID, [replace(EGO, agent=7)]), create_street_scene())
    with pytest.raises(ValueError, match="time must be"):
        cp.score(cp.fuse(GRID, [EGO]), create_street_scene(), 5.0)
