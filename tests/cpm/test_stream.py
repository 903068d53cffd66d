"""Sender and Receiver."""

import numpy as np
import pytest

import cpcore as cp
from cpcore import cpm
from cpcore.cpm import wire
from cpcore.world.channel import Channel

ORIGIN = 52.37, 9.73
GRID = cp.Grid(100, 200)
PARKED = 20.0, 5.0, 0.0, 0.0


def create_report(step, states, kinds=None, **changes):
    """`states` maps ids to x, y, vx, vy."""
    rows = np.array(list(states.values())).reshape(-1, 4)
    fields = {
        "sensors": [cp.Sensor(48.0)],
        "objects": np.c_[rows[:, :2], np.tile([0, 2.0, 1.0], (len(rows), 1))],
        "size": (4.5, 1.9),
        "object_velocities": rows[:, 2:],
        "object_ids": np.array(list(states), dtype=int),
        "object_kinds": kinds,
    }
    return cp.Report("car", step / 10, (0, 0, 0), **fields | changes)


def get_inclusion_steps(reports, **options):
    """Return the steps at which each id is sent."""
    sender, steps = cpm.Sender(origin=ORIGIN, **options), {}
    for step, each in enumerate(reports):
        for data in sender.send(each):
            for object_id in cpm.decode(data, origin=ORIGIN).object_ids.tolist():
                steps.setdefault(object_id, []).append(step)
    return steps


def compute_probability(reports, x, y):
    return cp.fuse(GRID, reports).probability[GRID.index(x, y)]


def remove_regions(data):
    """Return the same message from a sender that writes no perception regions."""
    station_id, management, containers = wire.unpack_message(data)
    del containers["Regions"]
    return wire.pack_message(station_id, management, containers, "extbit")


def test_vehicles_are_included_by_the_four_rules():
    def get_states(step):
        direction = np.radians(2.1 * step)
        return {
            1: PARKED,
            2: (-20 + 1.5 * step, 9, 15, 0),  # 4 m take three steps
            3: (9, -9, 0.13 * step, 0),  # 0.5 m/s take four
            4: (-9, -9, 3 * np.cos(direction), 3 * np.sin(direction)),  # 4° take two
        }

    steps = get_inclusion_steps(create_report(step, get_states(step)) for step in range(13))
    assert steps == {1: [0, 10], 2: [0, 3, 6, 9, 12], 3: [0, 4, 8, 12], 4: list(range(0, 13, 2))}


def test_vulnerable_road_users_are_included_together_every_half_second():
    first, both = {1: PARKED}, {1: PARKED, 2: (9, 9, 1, 0)}
    reports = [create_report(step, first, ["pedestrian"]) for step in range(3)]
    reports += [create_report(step, both, ["pedestrian", "bicycle"]) for step in range(3, 12)]
    assert get_inclusion_steps(reports) == {1: [0, 5, 10], 2: [3, 5, 10]}


def test_messages_keep_their_interval_and_sensors_are_sent_once_a_second():
    sender = cpm.Sender(origin=ORIGIN, interval=0.2)
    sent = {step: sender.send(create_report(step, {1: PARKED})) for step in range(21)}
    assert [step for step in sent if sent[step]] == list(range(0, 21, 2))
    sensor_steps = [
        step for step in sent for data in sent[step] if "Sensors" in wire.unpack_message(data)[2]
    ]
    assert sensor_steps == [0, 10, 20]


@pytest.mark.parametrize(("changes", "rules"), [({"object_ids": None}, True), ({}, False)])
def test_without_ids_or_rules_everything_is_sent(changes, rules):
    steps = get_inclusion_steps(
        (create_report(step, {0: PARKED}, **changes) for step in range(4)), rules=rules
    )
    assert steps == {0: [0, 1, 2, 3]}


def test_single_message_that_omits_a_car_gives_no_free_space():
    sender = cpm.Sender(origin=ORIGIN)
    [first], [second] = (sender.send(create_report(step, {1: PARKED})) for step in range(2))
    assert compute_probability([cpm.decode(first, origin=ORIGIN)], 10, -10) < 0.5
    for data in (second, remove_regions(second)):
        alone = cpm.decode(data, origin=ORIGIN, trust_count=True)
        assert len(alone.objects) == 0
        assert cp.fuse(GRID, [alone]).probability.min() == 0.5


@pytest.mark.parametrize(("rewrite", "road_probability"), [(bytes, 0.3), (remove_regions, 0.5)])
def test_parked_car_is_occupied_in_every_step(rewrite, road_probability):
    sender, receiver = cpm.Sender(origin=ORIGIN), cpm.Receiver(origin=ORIGIN)
    for step in range(35):
        [data] = sender.send(create_report(step, {1: PARKED}))
        receiver.receive(rewrite(data), step / 10)
        received = receiver.reports(step / 10)
        assert [sensor.range for sensor in received[0].sensors] == [48.0]
        assert compute_probability(received, 20, 5) == pytest.approx(0.7)
        assert compute_probability(received, 10, -10) == pytest.approx(road_probability)


@pytest.mark.parametrize("seed", range(3))
def test_lossy_channel_never_clears_a_parked_car(seed):
    sender, receiver = cpm.Sender(origin=ORIGIN), cpm.Receiver(origin=ORIGIN)
    channel = Channel(latency=0.1, jitter=0.3, loss=0.4, duplication=0.3, seed=seed)
    probabilities = []
    for step in range(80):
        channel.send("car", sender.send(create_report(step, {1: PARKED})), step / 10)
        for data in channel.deliver(step / 10):
            receiver.receive(data, step / 10)
        probabilities.append(compute_probability(receiver.reports(step / 10), 20, 5))
    assert probabilities == sorted(probabilities)
    assert (probabilities[0], probabilities[-1]) == (0.5, pytest.approx(0.7))
    assert min(receiver.counts["late"], receiver.counts["duplicates"]) > 0


def test_omitted_car_is_extrapolated_with_a_growing_covariance():
    sender, receiver = cpm.Sender(origin=ORIGIN), cpm.Receiver(origin=ORIGIN, agents=["car"])
    variances = []
    for step in range(6):
        sent = create_report(
            step, {1: (0.7 * step, 9, 7, 0)}, object_covariances=[0.04 * np.eye(2)]
        )
        receiver.receive(*sender.send(sent), sent.time)
        [received] = receiver.reports(sent.time)
        assert (received.agent, received.complete) == ("car", True)
        assert received.objects == pytest.approx(sent.objects, abs=0.01)
        variances.append(received.object_covariances[0, 0, 0])
    assert (np.diff(variances) > 0).all()


@pytest.mark.parametrize(("rewrite", "last_step"), [(bytes, 2), (remove_regions, 15)])
def test_object_is_removed_by_the_regions_or_after_hold(rewrite, last_step):
    sender, receiver = cpm.Sender(origin=ORIGIN), cpm.Receiver(origin=ORIGIN)
    present = []
    for step in range(20):
        [data] = sender.send(create_report(step, {1: PARKED} if step < 3 else {}))
        receiver.receive(rewrite(data), step / 10)
        present += [step] * len(receiver.reports(step / 10)[0].objects)
    assert present == list(range(last_step + 1))


def test_a_new_object_whose_message_was_lost_is_not_free():
    sender, receiver = cpm.Sender(origin=ORIGIN), cpm.Receiver(origin=ORIGIN)
    probabilities = []
    for step in range(13):
        [data] = sender.send(create_report(step, {1: PARKED} if step else {}))
        if step != 1:
            receiver.receive(data, step / 10)
            probabilities.append(compute_probability(receiver.reports(step / 10), 20, 5))
    assert probabilities == pytest.approx([0.3] + [0.5] * 9 + [0.7] * 2)


RING = {n: (40 * np.cos(n / 10), 40 * np.sin(n / 10), 0, 0) for n in range(60)}


@pytest.mark.parametrize("mtu", [400, 555, 1200])
def test_segments_fit_and_merge_in_any_order(mtu):
    covariances = [[[1, 0.5], [0.5, 1]]] * len(RING)
    segments = cpm.Sender(origin=ORIGIN, mtu=mtu).send(
        create_report(0, RING, object_covariances=covariances)
    )
    assert len(segments) > 1
    assert max(map(len, segments)) <= mtu
    assert not any(cpm.decode(data, origin=ORIGIN, trust_count=True).complete for data in segments)
    receiver = cpm.Receiver(origin=ORIGIN)
    for data in reversed(segments):
        receiver.receive(data, 0.0)
    [received] = receiver.reports(0.0)
    assert received.complete
    assert sorted(received.object_ids) == list(RING)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_lost_segment_erases_nothing(lost, known):
    sender, receiver = cpm.Sender(origin=ORIGIN, rules=False, mtu=700), cpm.Receiver(origin=ORIGIN)
    for data in sender.send(create_report(0, RING)) * known:
        receiver.receive(data, 0.0)
    segments = sender.send(create_report(1, RING))
    del segments[lost]
    for data in segments:
        receiver.receive(data, 0.1)
    probability = cp.fuse(GRID, receiver.reports(0.1)).probability
    cars = [probability[GRID.index(x, y)] for x, y, _, _ in RING.values()]
    assert min(cars) == pytest.approx(0.7 if known else 0.5)


def test_too_small_an_mtu_is_refused_and_nothing_counts_as_sent():
    sender = cpm.Sender(origin=ORIGIN, mtu=200)
    with pytest.raises(ValueError, match="mtu=200 is too small"):
        sender.send(create_report(0, RING))
    [data] = sender.send(create_report(1, {0: RING[0]}))
    assert cpm.decode(data, origin=ORIGIN).object_ids.tolist() == [0]


def test_delivery_status_of_every_message_is_counted():
    receiver = cpm.Receiver(origin=ORIGIN)
    messages = {
        s: cpm.encode(create_report(s, {1: (s, 9, 10, 0)}), origin=ORIGIN) for s in (0, 18, 20, 90)
    }
    for data in (messages[20], messages[20], messages[18], messages[0], messages[90], b"\x02\x02"):
        receiver.receive(data, 2.0)
    assert receiver.counts == {"received": 6} | dict.fromkeys(
        ("duplicates", "late", "stale", "future", "rejected"), 1
    )
    assert "CAM" in str(receiver.error)
    [received] = receiver.reports(3.0)
    assert (received.time, received.objects[0, 0]) == (2.0, pytest.approx(20, abs=0.01))
    assert receiver.reports(3.1) == []
