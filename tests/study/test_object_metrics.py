"""The object metrics against TrackEval, Stone Soup and a direct computation of AP."""

import datetime

import numpy as np
import pytest
import shapely
from stonesoup.metricgenerator.ospametric import GOSPAMetric
from stonesoup.types.state import State
from trackeval.metrics import CLEAR, HOTA

import cpcore as cp
from cpcore.study.metrics.objects import (
    GOSPA_CUTOFF,
    OBJECT_COUNT_SIZE,
    ObjectEvaluator,
    compute_object_metrics,
)

SCORE_NAMES = "ap_50", "ap_70", "hota", "detection_accuracy", "association_accuracy", "mota"
SCORE_NAMES += "object_recall", "object_precision"
CAR = np.array([0.0, 0.0, 0.0, 4.0, 2.0])


def simulate_sequence(seed, frame_count=40):
    """Return (objects, labels) per frame: a crowd with misses, duplicates and identity swaps."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform((-6, -6, -0.5, 3.5, 1.6), (6, 6, 0.5, 5, 2.2), (8, 5))
    track_ids, frames = np.arange(16), []
    for frame in range(frame_count):
        boxes[:, :2] += rng.normal(0, 0.2, (8, 2))
        if rng.random() < 0.2:
            swapped = rng.choice(16, 2, replace=False)
            track_ids[swapped] = track_ids[swapped[::-1]]
        estimates = np.tile(boxes, (2, 1)) + rng.normal(0, (0.4, 0.25, 0.05, 0.1, 0.1), (16, 5))
        objects = cp.ObjectList(estimates, rng.uniform(0.3, 1, 16), track_ids)
        is_detected = (rng.random(16) < np.repeat([0.9, 0.4], 8)) & (frame % 13 != 5)
        is_labelled = (rng.random(8) < 0.9) & (frame % 17 != 9)
        labels = cp.ObjectList(boxes, ids=np.arange(8)).select(is_labelled)
        frames.append((objects.select(is_detected), labels))
    return frames


def count_sequence(frames, score_threshold=0.5):
    evaluator = ObjectEvaluator(score_threshold)
    for objects, labels in frames:
        evaluator.add_frame(objects, labels.boxes, labels.ids)
    return evaluator.compute_counts()


def compute_ious(first, second):
    def make_polygons(boxes):
        corners = boxes[:, 3:4] * [1, 1, -1, -1] + 1j * boxes[:, 4:5] * [1, -1, -1, 1]
        points = boxes[:, :1] + 1j * boxes[:, 1:2] + corners / 2 * np.exp(1j * boxes[:, 2:3])
        return shapely.polygons(np.stack((points.real, points.imag), axis=-1))

    first, second = make_polygons(first.boxes)[:, None], make_polygons(second.boxes)
    areas = shapely.area(shapely.intersection(first, second))
    return areas / (shapely.area(first) + shapely.area(second) - areas)


def convert_for_trackeval(frames):
    frames = [(objects.select(objects.scores > 0.5), labels) for objects, labels in frames]
    return {
        "num_timesteps": len(frames),
        "num_tracker_ids": 16,
        "num_gt_ids": 8,
        "num_tracker_dets": sum(len(objects) for objects, _ in frames),
        "num_gt_dets": sum(len(labels) for _, labels in frames),
        "tracker_ids": [objects.ids for objects, _ in frames],
        "gt_ids": [labels.ids for _, labels in frames],
        "similarity_scores": [compute_ious(labels, objects) for objects, labels in frames],
    }


def test_hota_and_clear_match_trackeval_over_several_sequences():
    sequences = [simulate_sequence(seed) for seed in range(3)]
    inputs = [convert_for_trackeval(frames) for frames in sequences]
    expected = {}
    for metric in HOTA(), CLEAR({"PRINT_CONFIG": False}):
        expected |= metric.combine_sequences(dict(enumerate(map(metric.eval_sequence, inputs))))
    actual = compute_object_metrics(sum(map(count_sequence, sequences)))
    assert expected["IDSW"] > 20
    for name, reference_name in {
        "hota": "HOTA",
        "detection_accuracy": "DetA",
        "association_accuracy": "AssA",
        "mota": "MOTA",
        "id_switches": "IDSW",
        "object_recall": "CLR_Re",
        "object_precision": "CLR_Pr",
    }.items():
        assert actual[name] == pytest.approx(np.mean(expected[reference_name]), abs=1e-9), name


def test_gospa_matches_stone_soup():
    metric, time = GOSPAMetric(c=GOSPA_CUTOFF, p=2), datetime.datetime(2026, 1, 1)
    frames, squares = simulate_sequence(3, 12), []
    for frame in frames:
        states = [[State(box[:2], timestamp=time) for box in each.boxes] for each in frame]
        squares.append(metric.compute_gospa_metric(*states)[0].value["distance"] ** 2)
    actual = compute_object_metrics(count_sequence(frames, score_threshold=0))["gospa"]
    assert actual == pytest.approx(np.sqrt(np.mean(squares)))


@pytest.mark.parametrize(("name", "min_iou"), [("ap_50", 0.5), ("ap_70", 0.7)])
def test_binned_average_precision_is_close_to_the_exact_one(name, min_iou):
    frames, outcomes = simulate_sequence(4, 150), []
    for objects, labels in frames:
        ious = compute_ious(objects, labels)
        for row in np.argsort(-objects.scores):
            is_match = ious[row].max(initial=0) >= min_iou
            outcomes.append((objects.scores[row], is_match))
            if is_match:
                ious[:, ious[row].argmax()] = 0
    hits = np.array([is_match for _, is_match in sorted(outcomes, reverse=True)])
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    expected = sum(precision[rank:].max() for rank in np.flatnonzero(hits))
    expected /= sum(len(labels) for _, labels in frames)
    # Scores in one bin count as equal, which lowers AP by the precision's change within a bin.
    assert compute_object_metrics(count_sequence(frames))[name] == pytest.approx(expected, abs=4e-3)


def test_perfect_tracks_have_perfect_scores():
    frames = [(labels, labels) for _, labels in simulate_sequence(5)]
    expected = dict.fromkeys(SCORE_NAMES, 1) | {"id_switches": 0, "gospa": 0}
    assert compute_object_metrics(count_sequence(frames)) == pytest.approx(expected)


def test_objects_without_ids_switch_in_every_frame():
    frames = [(cp.ObjectList([CAR]), cp.ObjectList([CAR], ids=[7]))] * 4
    assert compute_object_metrics(count_sequence(frames))["id_switches"] == 3


def test_ignored_labels_and_objects_outside_the_grid_are_not_scored():
    def place_cars(*xs):
        return np.array([(x, 0, 0, 4, 2) for x in xs], float)

    evaluator = ObjectEvaluator()
    objects = cp.ObjectList(place_cars(0, 20.2, -40, 10))
    ignored = np.array([True, True, False, False])
    evaluator.add_frame(objects, place_cars(0, -9, 19.9, 30), list("abcd"), ignored, cp.Grid(40.0))
    scores = compute_object_metrics(evaluator.compute_counts())
    assert (scores["object_recall"], scores["object_precision"]) == (1, 0.5)


def test_undefined_scores_are_nan_and_leading_axes_are_kept():
    empty, car = cp.ObjectList(), cp.ObjectList([CAR], ids=[0])
    counts = np.array([count_sequence(frames) for frames in ([], [(car, empty)], [(empty, car)])])
    assert counts.shape == (3, OBJECT_COUNT_SIZE)
    scores = compute_object_metrics(counts)
    for name in "ap_50", "hota", "mota":
        np.testing.assert_array_equal(scores[name], [np.nan, np.nan, 0])
    np.testing.assert_allclose(scores["gospa"], [np.nan, 2**0.5, 2**0.5])
