import copy
import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest
import shapely
from shapely import affinity

import cpcore as cp
from cpcore.perception.fusion.object_history import MAX_PENDING_FRAMES, ObjectHistory
from cpcore.utils.box_overlap import find_overlaps

GRID = cp.Grid(size=60.0, cells=120)
CAR = np.array([8.0, 0.0, 0.0, 4.0, 2.0])
CELL_METHODS = "paper", "overwrite", "dempster_shafer"
LATE_FUSION = "late_fusion"


def make_report(agent=1, time=0.0, pose=(0, 0, 0), **fields):
    return cp.Report(agent, time, pose, **{"sensors": [cp.Sensor(40)]} | fields)


def make_polygon(box):
    polygon = shapely.box(-box[3] / 2, -box[4] / 2, box[3] / 2, box[4] / 2)
    return affinity.translate(affinity.rotate(polygon, box[2], use_radians=True), *box[:2])


def fuse_sequence(method, frame_count):
    """Two cars pass each other at 10 m/s. The first is missed in every fifth frame."""
    results = [None]
    for frame in range(frame_count):
        boxes = [(frame - 10, 3, 0, 4, 2), (10 - frame, -3, 0, 4, 2)][frame % 5 == 4 :]
        report = make_report(time=frame / 10, objects=boxes)
        results.append(cp.fuse(GRID, [report], method, results[-1]))
    return results[1:]


@pytest.mark.parametrize("offset", [0.0, 5e6])
def test_overlaps_match_shapely(offset):
    rng = np.random.default_rng(0)
    boxes = rng.uniform((-8, -8, -4, 0.2, 0.2), (8, 8, 4, 9, 3), (40, 5))
    boxes[:10] = boxes[:10].round()  # Shared edges, and boxes without area.
    boxes[:10, 2] = 0
    polygons = np.array([make_polygon(box) for box in boxes])
    expected = shapely.area(shapely.intersection(polygons[:, None], polygons[:30]))
    boxes[:, :2] += offset
    overlaps, actual = find_overlaps(boxes, boxes[:30]), np.zeros((40, 30))
    actual[overlaps.rows, overlaps.columns] = overlaps.areas
    np.testing.assert_allclose(actual, expected, atol=1e-7)
    assert overlaps.ious[overlaps.rows == overlaps.columns] == pytest.approx(1)


def test_late_fusion_keeps_the_highest_score_and_fills_unknown_fields():
    shifted, far = (8.4, 0.1, 0, 4, 2), (8, 9, 0, 4, 2)
    reports = [
        make_report(1, objects=[CAR], object_scores=[0.6], object_kinds=["bus"], size=(4, 2)),
        make_report(2, pose=(20, 0, 0), objects=[shifted, far], object_scores=[0.9, 0.2]),
    ]
    fused = cp.fuse(GRID, reports, LATE_FUSION)
    np.testing.assert_array_equal(fused.objects.boxes, [(0, 0, 0, 4, 2), shifted, far])
    assert fused.objects.scores.tolist() == [1.0, 0.9, 0.2]
    assert fused.objects.kinds.tolist() == ["unknown", "bus", "unknown"]
    assert fused.objects == cp.fuse(GRID, reports[::-1], LATE_FUSION).objects
    probabilities = [fused.probability[GRID.index(*box[:2])] for box in fused.objects.boxes]
    assert probabilities == pytest.approx([1.0, 0.9, 0.2])
    assert fused.probability[GRID.index(0, -10)] == pytest.approx(0.3)


def test_suppressed_box_does_not_suppress_others():
    boxes = [(8 + 2.5 * index, 0, 0, 4, 2) for index in range(3)]
    report = make_report(objects=boxes, object_scores=[0.9, 0.8, 0.7])
    assert cp.fuse(GRID, [report], LATE_FUSION).objects.scores.tolist() == [0.9, 0.7]


def test_object_covariance_includes_the_pose_error_at_range():
    report = make_report(objects=[CAR], covariance=np.diag([1.0, 2.0, 0.01]))
    expected = np.diag([1.0 + 0.04, 2.0 + 0.04 + 0.01 * 8**2])
    np.testing.assert_allclose(cp.fuse(GRID, [report]).objects.covariances[0], expected)


@pytest.mark.parametrize("method", CELL_METHODS)
def test_scores_equal_the_grid_at_each_centre_without_rasterizing_it(method):
    reports = [
        make_report(1, objects=[CAR, (-9, 9, 1, 4, 2)]),
        make_report(2, pose=(0, -9, 0), objects=[CAR], size=(4, 2)),
        make_report(3, pose=(9, 9, 0), objects=[CAR]),
    ]
    fused = cp.fuse(GRID, reports, method)
    objects = fused.objects
    assert len(objects) == 3 and "probability" not in vars(fused)
    expected = [fused.probability[GRID.index(*box[:2])] for box in objects.boxes]
    assert objects.scores == pytest.approx(expected)


@pytest.mark.parametrize("method", [*CELL_METHODS, LATE_FUSION, "robust"])
def test_every_method_lists_no_objects_without_reports(method):
    fused = cp.fuse(GRID, [], method, time=1.0)
    assert fused.objects.boxes.shape == (0, 5) and fused.objects.to_dataframe().empty
    assert (fused.probability == 0.5).all()


@pytest.mark.parametrize("method", ["paper", LATE_FUSION])
def test_ids_persist_through_misses_in_any_reading_order(method):
    results = fuse_sequence(method, 2 * MAX_PENDING_FRAMES + 3)
    last = results[-1].objects
    ids = {
        (box[1], id_)
        for r in results[:20]
        for box, id_ in zip(r.objects.boxes, r.objects.ids, strict=True)
    }
    assert len(ids) == 2 and ids == set(zip(last.boxes[:, 1], last.ids, strict=True))
    np.testing.assert_allclose(last.velocities[:, 0], 10 * np.sign(last.boxes[:, 1]))


def test_unread_history_is_bounded_and_survives_pickling():
    def count_histories():
        return sum(isinstance(each, ObjectHistory) for each in gc.get_objects())

    gc.collect()
    initial_count = count_histories()
    fused = fuse_sequence("paper", 3 * MAX_PENDING_FRAMES)[-1]
    assert count_histories() - initial_count <= MAX_PENDING_FRAMES
    assert (
        pickle.loads(pickle.dumps(fused)).objects == copy.deepcopy(fused).objects == fused.objects
    )


def test_dataframe_has_one_row_per_object():
    report = make_report(objects=[CAR], object_elevations=[0.8], object_heights=[1.6])
    (row,) = cp.fuse(GRID, [report]).objects.to_dataframe().itertuples()
    assert (row.id, row.x, row.length, row.z, row.height) == (0, 8.0, 4.0, 0.8, 1.6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scores": [0.5, 1.5]}, r"scores must be in \[0, 1\]"),
        ({"ids": [3, 3]}, "ids must be unique"),
        ({"ids": [0.5, 2]}, "ids must be integers"),
        ({"velocities": [1, 2]}, "velocities must have shape"),
    ],
)
def test_invalid_object_list_names_the_field(fields, message):
    with pytest.raises(ValueError, match=message):
        cp.ObjectList([CAR, CAR], **fields)


def test_custom_method_returns_objects_poses_flags_and_state():
    flag = cp.Flag(1, "conflict", "test")

    def count_frames(grid, reports, *, obstacles, time, previous):
        return cp.FusionResult(
            objects=cp.ObjectList(reports[0].objects, scores=[0.8] * len(reports[0].objects)),
            poses={1: (1, 2, 3)},
            flags=[flag],
            state=1 if previous is None else previous.state + 1,
        )

    results = fuse_sequence(count_frames, 3)
    fused = results[-1]
    assert (fused.state, fused.flags, fused.poses[1].tolist()) == (3, [flag], [1, 2, 3])
    assert fused.objects.ids.tolist() == results[0].objects.ids.tolist() == [0, 1]
    assert fused.probability[GRID.index(8, -3)] == pytest.approx(0.8)


def test_custom_probabilities_score_the_reported_boxes():
    fused = cp.fuse(
        GRID, [make_report(objects=[CAR])], lambda grid, _, **__: np.full(grid.shape, 0.9)
    )
    assert fused.objects.scores.tolist() == [0.9]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "probabilities or objects"),
        (cp.FusionResult(objects=[CAR]), "must be a ObjectList"),
        (cp.FusionResult(objects=cp.ObjectList(), poses={7: (0, 0, 0)}), "pose for 7"),
        (cp.FusionResult(objects=cp.ObjectList(), poses={1: (0, 0)}), r"shape \(3,\)"),
        (cp.FusionResult(objects=cp.ObjectList(), flags=["x"]), "must be a Flag"),
    ],
)
def test_invalid_result_names_the_method(result, message):
    def my_method(grid, reports, **_):
        return result

    with pytest.raises(ValueError, match=f"my_method .*{message}"):
        cp.fuse(GRID, [make_report()], my_method)


def test_wrapped_robust_method_scores_identically():
    def wrap_robust(grid, reports, *, obstacles, time, previous):
        return cp.fuse(grid, reports, "robust", previous, obstacles, time)

    settings = cp.Settings(frame="ego", frames=3, run_in=0.3, pose_error=(1.0, 0.02))
    fusion = "robust", wrap_robust
    table = cp.sweep(cp.roundabout(), agents=3, noise=0, seeds=1, fusion=fusion, settings=settings)
    for name in "grid_f1", "pose_rmse", "awareness":
        np.testing.assert_array_equal(table[name].isel(fusion=0), table[name].isel(fusion=1))


def test_wrapped_method_counts_dropped_reports():
    report = make_report(time=5.0)
    reports = [report, replace(report, agent=2, time=0.0)]
    fused = cp.fuse(GRID, reports, lambda grid, fresh, **_: cp.fuse(grid, fresh), time=5.0)
    assert fused.dropped == 1


def test_explain_distinguishes_obstacles_unknown_cells_and_labels():
    fused = cp.fuse(GRID, [make_report(objects=[CAR])], obstacles=[(-10, 0, 0, 4, 4)])
    assert "static obstacle" in fused.explain(-10, 0).splitlines()[0]
    assert "is unknown" in fused.explain(20, 0).splitlines()[0]
    assert "as free" in fused.explain(0, 10).splitlines()[0]
    assert (
        fused.explain(8, 0, {1: "Ego"}).splitlines()[1]
        == "Ego classifies it as occupied (weight 1.00)."
    )
