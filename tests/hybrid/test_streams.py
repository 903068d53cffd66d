"""Live streams, over loopback sockets and a pseudo-terminal."""

import os
import socket

import pytest
from listeners import find_free_udp_port, serve_tcp

from cpcore import hybrid
from cpcore.hybrid.gnss_simulation import broadcast, format_gga, simulate_log
from cpcore.hybrid.streams import Stream, parse_address

LINES = [format_gga(100 + second, 48, 11).encode() for second in range(6)]


def wait_for_seconds(stream, fix_count):
    for _ in range(400):
        if len(stream.fixes) < fix_count:
            stream.poll(0.05)
    return [fix.time - 100 for fix in stream.fixes]


@pytest.mark.parametrize("url", ["udp://:10110", "udp://10110", "tcp://:10110"])
def test_no_host_means_loopback(url):
    assert parse_address(url) == ("127.0.0.1", 10110)


def test_udp_sentences_may_be_split_or_joined_across_datagrams():
    port = find_free_udp_port()
    with Stream(f"udp://:{port}") as stream, socket.socket(type=socket.SOCK_DGRAM) as sender:
        unterminated, split = LINES[0].strip(), (LINES[3][:30], LINES[3][30:])
        for datagram in unterminated, LINES[1] + LINES[2], *split, LINES[4].strip():
            sender.sendto(datagram, ("127.0.0.1", port))
        assert wait_for_seconds(stream, 5) == [0, 1, 2, 3, 4] and not stream.faults
        with pytest.raises(ConnectionError, match=f"cannot open udp://:{port}"):
            Stream(f"udp://:{port}").__enter__()
    with Stream(f"udp://:{port}"):  # The port is free again.
        pass


def test_tcp_reconnects_after_a_drop_in_mid_sentence():
    with (
        serve_tcp(b"".join(LINES[:3]) + LINES[3][:20], b"".join(LINES[4:])) as url,
        Stream(url) as stream,
    ):
        assert wait_for_seconds(stream, 5) == [0, 1, 2, 4, 5]
    assert stream.count_faults()["disconnected"] >= 1 and stream.count_faults()["bad_checksum"] == 1


def test_a_long_line_of_noise_does_not_hide_the_next_fix():
    with serve_tcp(b"\xff" * 1_000_000 + b"\n" + b"".join(LINES)) as url, Stream(url) as stream:
        assert len(wait_for_seconds(stream, 6)) == 6 and stream.count_faults()["malformed"]


def test_a_serial_port_is_read():
    controller, device = pytest.importorskip("pty").openpty()
    with Stream(f"serial://{os.ttyname(device)}?baud=115200") as stream:
        os.write(controller, b"".join(LINES)[10:])  # A port is opened in mid sentence.
        assert wait_for_seconds(stream, 5) == [1, 2, 3, 4, 5]
    os.close(controller)
    os.close(device)


def test_a_broadcast_log_arrives_completely(tmp_path):
    url = f"udp://:{find_free_udp_port()}"
    with Stream(url) as stream, broadcast(simulate_log(tmp_path / "a", 1, rate=10), url, wait=0):
        assert len(wait_for_seconds(stream, 11)) == 11


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("udp://127.0.0.1", "needs a port"),
        ("udp://:99999", "needs a port"),
        ("udp://:0", "needs a port"),
        ("gps://:1", "must be udp://"),
        ("serial://?baud=9600", "must look like"),
        ("serial:///absent?speed=9600", "must look like"),
    ],
)
def test_a_bad_address_is_refused_before_anything_is_opened(url, message):
    with pytest.raises(ValueError, match=message):
        Stream(url).__enter__()


def test_simulated_log_may_be_under_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert hybrid.simulate_log("~/drive.nmea", 2).is_file()
    with hybrid.broadcast("~/drive.nmea", f"udp://:{find_free_udp_port()}", wait=60):
        pass
