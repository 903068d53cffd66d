"""Versions 2.1.1 and 2.4.1 of the common data dictionary."""

import numpy as np
import pytest

import cpcore as cp
from cpcore import cpm
from cpcore.cpm import wire

ORIGIN = 52.37, 9.73
KINDS = "car", "pedestrian", "motorcycle", "bicycle", "unknown"
# The asn1c codec of etsi_its_messages (dictionary v2.1.1) re-encodes these byte for byte.
HEADER = "020e00000007024804ab0e22a6df810388b40100008009c26ddd0fb1010020a006000403e9ad85c192031"
PEDESTRIAN_AND_CARS = bytes.fromhex(
    HEADER + "e00bc0064403e9ad85c10000030180000000800124000040015ad85c100004530180da31000040020"
    "9c402780fa009e8257fa031fe02b3f097cb3e08191a310000c00209c40278177009e8257fa031fe02b3f097cb3e0"
    "2e468c400050008271009e07d0027a095fe80c7f80acfc25f2cf80b900"
)
CAR_WITH_CORRELATION = bytes.fromhex(
    HEADER + "a00bc0064403e9ad85c100000100800024000040015ad85c1000042200805ab10000400209c403a80"
    "fa009e8257fa031fe02b3f0c00002584be59f0172000"
)


def create_report(rng, size=None):
    count = rng.integers(1, 4)
    roots = rng.normal(0, 0.5, (count, 2, 2))
    return cp.Report(
        7,
        0.0,
        (0, 0, 0),
        objects=np.c_[rng.uniform(-50, 50, (count, 3)), rng.uniform(0.5, 9, (count, 2))],
        size=size,
        object_covariances=roots @ roots.swapaxes(1, 2) if rng.random() < 0.5 else None,
        object_kinds=rng.choice(KINDS, count),
        object_scores=rng.random(count) if rng.random() < 0.5 else None,
    )


def remove_version_marker(data, dictionary):
    """Return the message as a sender would write it that has only 2 × 2 correlation matrices."""
    station_id, management, containers = wire.unpack_message(data)
    for entry in containers["Objects"]["objects"]:
        for matrix in entry.get("correlations", ()):
            matrix |= {"components": (b"\xc0\x00", 13), "columns": [matrix["columns"][0][:1]]}
    return wire.pack_message(station_id, management, containers, "plain", dictionary)


@pytest.mark.parametrize(
    ("data", "expected_positions", "expected_kinds"),
    [
        (PEDESTRIAN_AND_CARS, [(25, 10), (25, 15), (25, 20)], ["pedestrian", "car", "car"]),
        (CAR_WITH_CORRELATION, [(25, 10)], ["car"]),
    ],
    ids=["pedestrian", "correlation"],
)
def test_v211_vectors_decode_and_encode_identically(data, expected_positions, expected_kinds):
    report = cpm.decode(data, origin=ORIGIN)
    np.testing.assert_allclose(report.objects[:, :2], expected_positions, atol=0.05)
    assert report.object_kinds.tolist() == expected_kinds
    assert wire.pack_message(*wire.unpack_message(data), "plain", "2.1.1") == data
    assert wire.pack_message(*wire.unpack_message(data), "plain", "2.4.1") != data


@pytest.mark.parametrize("size", [None, (4.5, 1.9)])
def test_own_messages_decode_identically_in_both_versions(size):
    rng = np.random.default_rng(0)
    for _ in range(300):
        sent = create_report(rng, size)
        first, second = (
            cpm.decode(cpm.encode(sent, origin=ORIGIN, dictionary=dictionary), origin=ORIGIN)
            for dictionary in wire.DICTIONARIES
        )
        assert first == second
        assert first.objects[:, 3:] == pytest.approx(sent.objects[:, 3:], abs=0.05)
        assert first.object_kinds.tolist() == sent.object_kinds.tolist()


@pytest.mark.parametrize("dictionary", wire.DICTIONARIES)
def test_ambiguous_message_is_refused_unless_the_version_is_known(dictionary):
    rng, ambiguous_count = np.random.default_rng(1), 0
    receiver = cpm.Receiver(origin=ORIGIN)
    for _ in range(300):
        marked = cpm.encode(create_report(rng), origin=ORIGIN, dictionary=dictionary)
        data, expected = (
            remove_version_marker(marked, dictionary),
            cpm.decode(marked, origin=ORIGIN),
        )
        receiver.receive(marked, 0.0)
        try:
            assert cpm.decode(data, origin=ORIGIN) == expected
        except cpm.MessageError as error:
            ambiguous_count += 1
            assert "dictionary='2.1.1'" in str(error)
            assert cpm.decode(data, origin=ORIGIN, dictionary=dictionary) == expected
            sizes = [[item.length, item.width] for item in receiver.decode_message(data).objects]
            assert sizes == expected.objects[:, 3:].tolist()
    assert ambiguous_count < 100
    assert ambiguous_count or dictionary != "2.1.1"  # Otherwise the refusal is untested.


def test_sender_uses_the_requested_version():
    report = cp.Report(7, 0.0, (0, 0, 0), objects=[(9, 9, 0, 1, 1)] * 2, object_kinds=KINDS[1:3])
    [data] = cpm.Sender(origin=ORIGIN, dictionary="2.1.1").send(report)
    assert wire.unpack_message(data)[2]["Objects"]["dictionary"] == "2.1.1"
