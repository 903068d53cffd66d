import pandas as pd
import pytest

import cpcore as cp


def make_labels(speed=10.0, frame_count=20):
    """Two cars in parallel lanes."""
    rows = [
        (frame / 10, actor, speed * frame / 10, y)
        for frame in range(frame_count)
        for actor, y in (("a", 0.0), ("b", 6.0))
    ]
    table = pd.DataFrame(rows, columns=["time", "actor", "x", "y"])
    return cp.make_scene(table.assign(yaw=0.0, length=4.0, width=2.0))


def make_report(agent, time, lanes=(0, 6), speed=10.0, score=0.9):
    boxes = [(speed * time, y, 0, 4, 2) for y in lanes]
    return cp.Report(agent, time, (0, 0, 0), objects=boxes, object_scores=[score] * len(boxes))


def test_exact_detections_score_perfectly():
    reports = [make_report(1, frame / 10) for frame in range(20)]
    table = cp.evaluate_reports(reports[::-1], make_labels())
    assert table.fusion.values.tolist() == ["late_fusion", "paper", "robust"]
    assert table.frames == 20 and (table.id_switches == 0).all()
    for name in "ap_50", "ap_70", "hota", "mota":
        assert table[name].values[:2] == pytest.approx(1)
    assert table.ap_50.sel(fusion="robust") > 0.9 and (table.grid_f1 > 0.7).all()


def test_omitted_frames_count_as_misses():
    reports = [make_report(1, frame / 10) for frame in range(20) if not 5 <= frame < 10]
    table = cp.evaluate_reports(reports, make_labels(), "late_fusion")
    assert (table.frames, table.object_recall.item(), table.object_precision.item()) == (
        20,
        0.75,
        1,
    )


def test_slower_and_unsynchronized_agents_contribute_to_every_frame():
    reports = [make_report(1, frame / 10, [0], speed=0) for frame in range(20)]
    reports += [make_report(2, frame / 2 - 0.04, [6], speed=0) for frame in range(5)]
    table = cp.evaluate_reports(reports, make_labels(speed=0), "late_fusion")
    assert (table.frames, table.mota.item()) == (20, 1)


def test_reports_at_a_variable_rate_last_until_the_next_one():
    reports = [make_report(1, frame / 10, speed=0) for frame in (0, 1, 2, 6, 7, 17, 19)]
    table = cp.evaluate_reports(reports, make_labels(speed=0), "late_fusion")
    assert (table.frames, table.mota.item()) == (20, 1)


def test_default_grid_follows_a_long_drive_and_a_given_grid_limits_the_scores():
    reports = [make_report(1, frame / 10, speed=30) for frame in range(0, 120, 10)]
    labels = make_labels(speed=30, frame_count=111)
    assert cp.evaluate_reports(reports, labels, "late_fusion").grid_recall == 1
    reports[-1] = make_report(1, 11.0, [40], speed=30)
    assert cp.evaluate_reports(reports, labels, "late_fusion").ap_50 < 1
    assert cp.evaluate_reports(reports, labels, "late_fusion", grid=cp.Grid()).ap_50 == 1


def test_score_threshold_may_differ_between_methods():
    reports = [make_report(1, frame / 10, score=0.4) for frame in range(3)]
    fusion = {"strict": "late_fusion", "lenient": "late_fusion"}
    table = cp.evaluate_reports(reports, make_labels(), fusion, score_threshold={"lenient": 0.3})
    assert table.mota.values.tolist() == [0, 1] and table.ap_50.values.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("reports", "message"),
    [
        ([], "at least one Report"),
        ("detections.csv", "must be a list of Report"),
        ([make_report(1, 1.7e9)], "must overlap in time"),
    ],
)
def test_bad_reports_are_rejected(reports, message):
    with pytest.raises(ValueError, match=message):
        cp.evaluate_reports(reports, make_labels())
