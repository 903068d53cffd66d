import numpy as np
import pytest

import cpcore as cp
from cpcore.study.link import LINK_COUNTS, create_link

MESSAGES = "reports", "cpm", "cpm_rules"


def create_reports(step, agents=("ego", "a", 7), x_offset=0.0):
    return [
        cp.Report(
            agent,
            step / 10,
            (x_offset + 30 * slot, 0, 0),
            sensors=[cp.Sensor()],
            objects=[(x_offset + 5, 9, 0, 4, 2)],
            size=(4.5, 1.9),
            object_ids=[1],
        )
        for slot, agent in enumerate(agents)
    ]


def receive_timestamps(link, step, *args):
    return {report.agent: report.time for report in link(create_reports(step, *args), step / 10)}


def test_perfect_channel_needs_no_link():
    assert create_link(cp.Settings(), 0) is None


@pytest.mark.parametrize("messages", MESSAGES)
def test_peers_are_late_and_the_ego_is_not(messages):
    link = create_link(cp.Settings(messages=messages, latency=0.2), 0)
    assert [receive_timestamps(link, step) for step in range(4)] == [
        {"ego": 0.0},
        {"ego": 0.1},
        {"ego": 0.2, "a": 0.0, 7: 0.0},
        {"ego": 0.3, "a": 0.1, 7: 0.1},
    ]


@pytest.mark.parametrize("messages", MESSAGES)
def test_a_peer_may_become_the_ego_and_report_of_an_inactive_peer_expires(messages):
    link = create_link(cp.Settings(messages=messages, radio_range=500), 0)
    receive_timestamps(link, 0)
    sent = create_reports(1, ("a", "b"))
    ego, *peers = link(sent, 0.1)
    assert ego is sent[0]
    assert {report.agent: report.time for report in peers} == {"b": 0.1, 7: 0.0}
    assert receive_timestamps(link, 11, ("a", "b")) == {"a": 1.1, "b": 1.1}


@pytest.mark.parametrize(("radio_range", "expected_agents"), [(0, {"ego"}), (45, {"ego", "a"})])
def test_radio_range_is_measured_from_the_ego(radio_range, expected_agents):
    assert (
        set(receive_timestamps(create_link(cp.Settings(radio_range=radio_range), 0), 0))
        == expected_agents
    )


def test_bytes_work_at_any_map_coordinates():
    sent = create_reports(0, x_offset=32.5e6)
    poses = {r.agent: r.pose for r in create_link(cp.Settings(messages="cpm"), 0)(sent, 0.0)}
    assert np.abs([poses[report.agent] - report.pose for report in sent]).max() < 0.01


def test_losses_and_counts_do_not_depend_on_the_message_type():
    totals = []
    for messages in MESSAGES:
        impairments = {
            "loss": 0.3,
            "latency": 0.5,
            "jitter": 0.8,
            "duplication": 0.2,
            "radio_range": 45,
        }
        link = create_link(cp.Settings(messages=messages, **impairments), 3)
        for step in range(100):
            receive_timestamps(link, step)
        totals.append(link.counts)
    plain, whole, with_rules = totals
    assert tuple(plain) == LINK_COUNTS
    assert (plain["offered"], plain["sent"], plain["out_of_range"]) == (200, 200, 100)
    assert min(plain[name] for name in ("lost", "duplicates", "late", "stale")) > 0
    assert plain == whole | {"bytes": 0} == with_rules | {"bytes": 0}
    assert 0 < with_rules["bytes"] < whole["bytes"]


def test_a_sweep_through_bytes_scores_like_one_without():
    table = cp.sweep(
        cp.roundabout(), 3, 1.0, 1, frames=20, messages=MESSAGES[:2], workers=1, progress=False
    ).squeeze()
    for name in ("occupied_recall", "occupied_precision", "grid_f1"):
        assert abs(table[name].diff("messages").item()) < 0.01
    assert table.link_sent.sel(messages="cpm") == 2 * 20


@pytest.mark.parametrize("messages", MESSAGES)
@pytest.mark.parametrize(("max_age", "expected"), [(1.0, {"ego"}), (5.0, {"ego", "a", 7})])
def test_max_age_decides_whether_delayed_reports_are_kept(messages, max_age, expected):
    link = create_link(cp.Settings(messages=messages, latency=1.5), 0, max_age)
    timestamps = [receive_timestamps(link, step) for step in range(20)]
    assert set(timestamps[-1]) == expected


@pytest.mark.parametrize(("loss", "expected"), [(0, {"ego", "a"}), (1, {"ego"})])
def test_custom_link_receives_what_the_channel_delivers(loss, expected):
    def drop_agent_7(reports, time):
        return [report for report in reports if report.agent != 7]

    link = create_link(cp.Settings(loss=loss), 0, custom_link=drop_agent_7)
    assert set(receive_timestamps(link, 0)) == expected
