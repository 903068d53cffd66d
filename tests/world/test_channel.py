import numpy as np
import pytest

import cpcore as cp
from cpcore.world.channel import Channel, ReportBuffer


def simulate_deliveries(steps=2000, senders=("a",), **options):
    """(step sent, step delivered) for each message of sender "a"."""
    channel, result = Channel(**options), []
    for step in range(steps + 20):
        for sender in senders * (step < steps):
            channel.send(sender, [(sender, step)], step * 0.1)
        result += [(sent, step) for source, sent in channel.deliver(step * 0.1) if source == "a"]
    return np.array(result).reshape(-1, 2), channel.counts


@pytest.mark.parametrize(("latency", "steps"), [(0.0, 0), (0.05, 1), (0.3, 3)])
def test_latency_delays_every_message_alike(latency, steps):
    result, _ = simulate_deliveries(latency=latency)
    assert result.tolist() == [[sent, sent + steps] for sent in range(2000)]


def test_jitter_is_uniform_and_reorders():
    sent, delivered = simulate_deliveries(latency=0.1, jitter=0.4)[0].T
    fractions = np.bincount(delivered - sent) / 2000
    assert fractions == pytest.approx([0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.03)  # three sigma
    assert (np.diff(sent) < 0).any()


def test_loss_has_its_rate_and_lost_sets_are_nested():
    (low_loss, counts), (high_loss, _) = (
        simulate_deliveries(loss=0.3),
        simulate_deliveries(loss=0.6),
    )
    assert counts["lost"] == 2000 - len(low_loss) == pytest.approx(600, abs=62)  # three sigma
    assert set(high_loss[:, 0]) < set(low_loss[:, 0])
    assert len(simulate_deliveries(loss=1.0)[0]) == 0


def test_messages_are_duplicated_at_the_given_rate():
    assert len(simulate_deliveries(duplication=0.2)[0]) == pytest.approx(2400, abs=54)


def test_delivery_depends_on_the_seed_and_not_on_other_senders():
    options = {"steps": 100, "loss": 0.3, "jitter": 0.3}
    alone = simulate_deliveries(**options)[0].tolist()
    assert simulate_deliveries(senders=("b", "a", 7), **options)[0].tolist() == alone
    assert simulate_deliveries(seed=1, **options)[0].tolist() != alone


def test_nothing_arrives_from_beyond_the_radio_range():
    channel = Channel(radio_range=50)
    channel.send("near", ["x"], 0.0, distance=50)
    channel.send("far", ["y", "z"], 0.0, distance=50.1)
    assert channel.deliver(0.0) == ["x"]
    assert channel.counts == {"sent": 3, "lost": 0, "out_of_range": 2}


@pytest.mark.parametrize(
    "options", [{"loss": 30}, {"latency": -1}, {"jitter": np.nan}, {"seed": 0.5}]
)
def test_invalid_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Channel(**options)


def test_buffer_keeps_the_latest_report_until_it_is_stale():
    buffer = ReportBuffer()
    for time in (2.0, 2.0, 1.8, 0.5, 9.0):
        buffer.receive(cp.Report("a", time, (0, 0, 0)), 2.0)
    assert buffer.counts == {"received": 5, "duplicates": 1, "late": 1, "stale": 1, "future": 1}
    assert [report.time for report in buffer.reports(3.0)] == [2.0]
    assert buffer.reports(3.1) == []
