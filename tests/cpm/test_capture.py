"""Captures are built here byte by byte, from the specifications of the formats."""

import gzip
import struct

import pytest

import cpcore as cp
from cpcore import cpm

ORIGIN = 52.37, 9.73
START_TIME = 1_740_830_400
SHORT_CPM, LONG_CPM = (
    cpm.encode(cp.Report(7, 0.0, (0, 0, 0), objects=[(9, 9, 0, 4, 2)] * count), origin=ORIGIN)
    for count in (1, 20)
)
CAM = b"\x02\x02" + bytes(40)
ETHERNET_HEADER = b"\xff" * 6 + b"\x02\x89\x47\x11\x00\x01" + b"\x89\x47"  # EtherType in the MAC
WIFI_HEADER = b"\x88\x00" + bytes(24) + b"\xaa\xaa\x03\x00\x00\x00\x89\x47"
UDP_HEADER = bytes(12) + b"\x08\x00\x45" + bytes(8) + b"\x11" + bytes(18)


def build_packet(message, port=2009, header_type=0x50, extended_header_size=28, signed=False):
    payload = struct.pack(">HH", port, 0) + message
    body = struct.pack(">BBBBHBB", 0x20, header_type, 2, 0x80, len(payload), 1, 0)
    body += bytes(extended_header_size) + payload
    if not signed:
        return b"\x11\x00\x1a\x01" + body
    length = bytes([len(body)]) if len(body) < 128 else b"\x82" + len(body).to_bytes(2)
    return b"\x12\x00\x1a\x01\x03\x81\x00\x40\x03\x80" + length + body + b"\x55" * 90


def build_pcap(frames, link_type=1, byte_order="<", nanoseconds=False):
    magic, fraction = (0xA1B23C4D, 250_000_000) if nanoseconds else (0xA1B2C3D4, 250_000)
    content = struct.pack(f"{byte_order}IHHIIII", magic, 2, 4, 0, 0, 65535, link_type)
    for index, frame in enumerate(frames):
        content += struct.pack(f"{byte_order}4I", START_TIME + index, fraction, *[len(frame)] * 2)
        content += frame
    return content


def build_block(block_type, body):
    body += bytes(-len(body) % 4)
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", block_type) + length + body + length


def build_pcapng_blocks(interfaces):
    """Return the blocks of a file with one frame per (link type, time exponent, frame)."""
    blocks = [build_block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))]
    for index, (link_type, exponent, frame) in enumerate(interfaces):
        blocks.append(build_block(1, struct.pack("<HHIHHB7x", link_type, 0, 0, 9, 1, exponent)))
        ticks = divmod((START_TIME + index) * 10**exponent, 2**32)
        blocks.append(build_block(6, struct.pack("<5I", index, *ticks, *[len(frame)] * 2) + frame))
    return blocks


@pytest.fixture
def capture_path(tmp_path):
    return tmp_path / "drive.pcap"


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("header_type", "size"), [(0x20, 48), (0x30, 44), (0x41, 44), (0x50, 28), (0x51, 28)]
)
def test_cpms_are_extracted_from_every_packet_type(capture_path, header_type, size, signed):
    packets = [
        build_packet(message, port, header_type, size, signed)
        for message, port in ((SHORT_CPM, 2009), (CAM, 2001), (LONG_CPM, 2009))
    ]
    capture_path.write_bytes(build_pcap([ETHERNET_HEADER + packet for packet in packets]))
    expected = [(START_TIME + 0.25, SHORT_CPM), (START_TIME + 2.25, LONG_CPM)]
    assert list(cpm.read_capture(capture_path)) == expected


@pytest.mark.parametrize(
    ("link_type", "header"),
    [
        pytest.param(1, bytes(12) + b"\x81\x00\x00\x05\x89\x47", id="VLAN"),
        pytest.param(1, UDP_HEADER, id="UDP"),
        pytest.param(1, UDP_HEADER + ETHERNET_HEADER, id="Ethernet in UDP"),
        pytest.param(105, WIFI_HEADER, id="802.11"),
        pytest.param(127, b"\x00\x00\x08\x00" + bytes(4) + WIFI_HEADER, id="radiotap"),
        pytest.param(113, bytes(14) + b"\x89\x47", id="SLL"),
        pytest.param(276, b"\x89\x47" + bytes(18), id="SLL2"),
    ],
)
def test_link_layer_header_and_checksum_are_removed(capture_path, link_type, header):
    capture_path.write_bytes(build_pcap([header + build_packet(LONG_CPM) + b"FCS!"], link_type))
    assert [message for _, message in cpm.read_capture(capture_path)] == [LONG_CPM]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("options", [{"byte_order": ">"}, {"nanoseconds": True}])
def test_pcap_variants_give_the_same_timestamp(capture_path, options, compress):
    frames = [ETHERNET_HEADER + build_packet(SHORT_CPM)]
    capture_path.write_bytes(compress(build_pcap(frames, **options)))
    assert list(cpm.read_capture(str(capture_path))) == [(START_TIME + 0.25, SHORT_CPM)]


def test_each_pcapng_interface_has_its_own_link_type_and_resolution(capture_path):
    packet = build_packet(SHORT_CPM)
    interfaces = (1, 6, ETHERNET_HEADER + packet), (276, 9, b"\x89\x47" + bytes(18) + packet)
    capture_path.write_bytes(b"".join(build_pcapng_blocks(interfaces)))
    expected = [(START_TIME, SHORT_CPM), (START_TIME + 1, SHORT_CPM)]
    assert list(cpm.read_capture(capture_path)) == expected


@pytest.mark.parametrize("signed", [False, True])
def test_truncated_cpm_is_skipped_with_a_warning(capture_path, signed):
    frame = ETHERNET_HEADER + build_packet(SHORT_CPM, signed=signed)
    message_end = frame.index(SHORT_CPM) + len(SHORT_CPM)
    capture_path.write_bytes(build_pcap([frame[:length] for length in range(message_end + 1)]))
    with pytest.warns(UserWarning, match=r"drive\.pcap: skipped \d+ CPMs truncated"):
        assert [message for _, message in cpm.read_capture(capture_path)] == [SHORT_CPM]


def test_encrypted_packet_is_skipped_with_a_warning(capture_path):
    capture_path.write_bytes(build_pcap([ETHERNET_HEADER + b"\x12\x00\x1a\x01\x03\x82" + CAM]))
    with pytest.warns(UserWarning, match="skipped 1 encrypted"):
        assert list(cpm.read_capture(capture_path)) == []


def test_corrupt_file_is_not_mistaken_for_a_shorter_one(capture_path):
    frame = ETHERNET_HEADER + build_packet(SHORT_CPM)
    blocks = build_pcapng_blocks([(1, 6, frame)] * 3)
    blocks[4] = blocks[4][:-4] + bytes(4)
    capture_path.write_bytes(b"".join(blocks))
    with pytest.raises(ValueError, match=r"drive\.pcap: the block after packet 1 is corrupt"):
        list(cpm.read_capture(capture_path))
    content = bytearray(build_pcap([frame] * 3))
    content[24 + 16 + len(frame) + 11] = 0x7F  # the captured length of the second packet
    capture_path.write_bytes(content)
    with pytest.raises(ValueError, match=r"drive\.pcap: the header of packet 2 is corrupt"):
        list(cpm.read_capture(capture_path))


@pytest.mark.parametrize("content", [b"", b"time,x,y\n", SHORT_CPM, build_pcap([])[:10]])
def test_other_file_is_refused_by_name(capture_path, content):
    capture_path.write_bytes(content)
    with pytest.raises(ValueError, match=r"drive\.pcap is not a pcap or pcapng file"):
        list(cpm.read_capture(capture_path))


def test_van3twin_capture_gives_its_cpms(real_data):
    capture = real_data / "its_pcap" / "van3twin_sample_trace.pcapng"
    times, messages = zip(*cpm.read_capture(capture), strict=True)
    expected = (real_data / "cpm" / "van3twin.hex").read_text().lower().split()
    assert [message.hex() for message in messages] == expected
    assert max(times) - min(times) == pytest.approx(141.9, abs=0.5)


@pytest.mark.parametrize(
    ("name", "port", "count"), [("CAM_Recording", 2001, 9), ("etsi-its-denm-secured", 2002, 36)]
)
def test_real_signed_packets_are_unwrapped(real_data, monkeypatch, name, port, count):
    capture = real_data / "its_pcap" / f"{name}.pcapng"
    assert list(cpm.read_capture(capture)) == []
    monkeypatch.setattr("cpcore.cpm.capture.CPM_PORT", port.to_bytes(2))
    message_types = [message[1] for _, message in cpm.read_capture(capture)]
    assert message_types == [{2001: 2, 2002: 1}[port]] * count


def write_stream(path, clock_offset=0.0, mtu=1200, extra_messages=()):
    """Write three reports at 10 Hz from each of two stations, with eight parked cars."""
    senders = {agent: cpm.Sender(origin=ORIGIN, mtu=mtu) for agent in (1, 2)}
    records, objects = [], [(10 + 5 * index, 9, 0, 4, 2) for index in range(8)]
    for step in range(3):
        for agent, sender in senders.items():
            time = START_TIME + step / 10 + (clock_offset if agent == 2 else 0)
            report = cp.Report(
                agent,
                time,
                (30 * agent, 0, 0),
                sensors=cp.Sensor(),
                objects=objects,
                object_ids=range(8),
            )
            for index, message in enumerate([*sender.send(report), *extra_messages]):
                frame = ETHERNET_HEADER + build_packet(message)
                header = START_TIME, 100_000 * step + 2000 + index, len(frame), len(frame)
                records.append(struct.pack("<4I", *header) + frame)
    path.write_bytes(build_pcap([]) + b"".join(records))


@pytest.mark.parametrize("mtu", [150, 1200])
def test_decoded_capture_has_whole_reports_in_time_order(capture_path, mtu):
    write_stream(capture_path, mtu=mtu)
    reports = cpm.decode_capture(capture_path, epoch=START_TIME)
    assert [(r.time, r.agent) for r in reports] == [(t, a) for t in (0, 0.1, 0.2) for a in (1, 2)]
    assert all(len(r.objects) == 8 and len(r.sensors) == 1 and r.complete for r in reports)
    assert [r.pose[0] for r in reports[:2]] == pytest.approx([0, 30], abs=0.02)


def test_station_with_a_wrong_clock_gets_the_capture_times(capture_path):
    write_stream(capture_path, clock_offset=-5.0, mtu=150)  # It ignores the leap seconds.
    with pytest.warns(UserWarning, match=r"clocks of stations \[2\]"):
        reports = cpm.decode_capture(capture_path, origin=ORIGIN, epoch=START_TIME)
    expected = [0, 0.002, 0.1, 0.102, 0.2, 0.202]
    assert [report.time for report in reports] == pytest.approx(expected, abs=1e-6)
    assert all(report.complete for report in reports)


def test_undecodable_messages_are_reported(capture_path):
    old_format = b"\x01" + SHORT_CPM[1:]
    write_stream(capture_path, extra_messages=[old_format])
    with pytest.warns(UserWarning, match="skipped 6 CPMs.*TR 103 562"):
        assert len(cpm.decode_capture(capture_path)) == 6
    for frames, message in (([ETHERNET_HEADER + build_packet(old_format)], "TR"), ([], "no CPM")):
        capture_path.write_bytes(build_pcap(frames))
        with pytest.raises(ValueError, match=rf"drive\.pcap: .*{message}"):
            cpm.decode_capture(capture_path)


def test_van3twin_capture_decodes_despite_its_wrapping_clock(real_data):
    with pytest.warns(UserWarning, match="capture times"):
        reports = cpm.decode_capture(real_data / "its_pcap" / "van3twin_sample_trace.pcapng")
    assert len(reports) == 562
    assert reports[-1].time - reports[0].time == pytest.approx(141.9, abs=0.5)
