"""Extract CPMs from packet captures: link layer, GeoNetworking, IEEE 1609.2 envelope, BTP."""

import warnings
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from cpcore.utils.extras import import_optional

GEONETWORKING_ETHERTYPE = b"\x89\x47"
IPV4_ETHERTYPE, UDP_PROTOCOL = b"\x08\x00", b"\x11"
LINK_TYPE_ETHERNET, LINK_TYPE_LINUX_SLL2 = 1, 276

# EN 302 636-4-1. The first byte of the basic header is the version (0 or 1) and the next header.
UNSECURED_HEADERS, SECURED_HEADERS = (b"\x01", b"\x11"), (b"\x02", b"\x12")
BASIC_HEADER_SIZE, COMMON_HEADER_SIZE, BTP_HEADER_SIZE = 4, 8, 4
BTP_NEXT_HEADERS = 1, 2  # BTP-A and BTP-B; both start with the destination port
# By header type: GeoUnicast, GeoAnycast, GeoBroadcast, and topologically scoped broadcast.
EXTENDED_HEADER_SIZES = {2: 48, 3: 44, 4: 44, 5: 28}
CPM_PORT = (2009).to_bytes(2)
CPM_HEADER = b"\x02\x0e"  # protocol version and message id

# IEEE 1609.2 in canonical OER: protocol version 3, then the tag of the content.
UNSECURED_DATA, SIGNED_DATA, ENCRYPTED_DATA = b"\x03\x80", b"\x03\x81", b"\x03\x82"


class UnreadablePacketError(ValueError):
    """A GeoNetworking packet may contain a CPM that cannot be extracted."""


def read_capture(path: str | PathLike[str]) -> Iterator[tuple[float, bytes]]:
    """Yield the Unix time in seconds and the bytes of each CPM in a pcap or pcapng file.

    The file may be gzipped, and is read lazily in packet order. Other messages are skipped.
    Signatures are not verified. Encrypted packets and truncated CPMs are skipped with a warning.
    Raises `ValueError` if the file is not a capture, or on reaching a corrupt block.
    """
    path = Path(path).expanduser()
    skipped_counts: Counter[str] = Counter()
    for time, link_type, frame in _read_frames(path):
        for offset in _find_packet_offsets(link_type, frame):
            try:
                message = _extract_message(frame[offset:])
            except UnreadablePacketError as error:
                skipped_counts[str(error)] += 1
                break
            if message is not None:
                yield time, message
                break
    for reason, count in skipped_counts.items():
        warnings.warn(f"{path}: skipped {count} {reason}", stacklevel=2)


def _read_frames(path: Path) -> Iterator[tuple[float, int, bytes]]:
    """Yield the Unix time, link type and bytes of each captured frame."""
    scapy = import_optional("scapy.utils", "capture")
    with path.open("rb") as file:
        try:
            reader = scapy.RawPcapReader(file)
        except scapy.Scapy_Exception as error:
            raise ValueError(f"{path} is not a pcap or pcapng file: {error}") from error
        is_pcapng, frame_count = isinstance(reader, scapy.RawPcapNgReader), 0
        for frame, metadata in reader:
            frame_count += 1
            if not is_pcapng:
                if metadata.caplen > max(metadata.wirelen, reader.snaplen):
                    raise ValueError(f"{path}: the header of packet {frame_count} is corrupt")
                time = metadata.sec + metadata.usec / (1e9 if reader.nano else 1e6)
                yield time, reader.linktype, frame
            elif metadata.tshigh is None:
                raise ValueError(f"{path}: packet {frame_count} has no timestamp")
            else:
                ticks = metadata.tshigh << 32 | metadata.tslow
                yield ticks / metadata.tsresol, metadata.linktype, frame
        if file.read(1):  # Scapy stops at a corrupt block as it does at the end of the file.
            raise ValueError(f"{path}: the block after packet {frame_count} is corrupt")


def _find_packet_offsets(link_type: int, frame: bytes) -> Iterator[int]:
    """Yield the offsets in `frame` at which a GeoNetworking packet may start."""
    if link_type == LINK_TYPE_LINUX_SLL2 and frame.startswith(GEONETWORKING_ETHERTYPE):
        yield 20
    if link_type == LINK_TYPE_ETHERNET and frame[12:14] + frame[23:24] == (
        IPV4_ETHERTYPE + UDP_PROTOCOL
    ):
        yield 14 + 4 * (frame[14] & 0x0F) + 8  # Ethernet, IPv4 and UDP headers
    # The EtherType precedes the packet in Ethernet, VLAN, Linux SLL and 802.11 frames, including
    # those behind a radiotap header or in a tunnel. The packet's own headers confirm a match.
    offset = frame.find(GEONETWORKING_ETHERTYPE)
    while offset >= 0:
        yield offset + 2
        offset = frame.find(GEONETWORKING_ETHERTYPE, offset + 2)


def _extract_message(packet: bytes) -> bytes | None:
    """Return the CPM in a GeoNetworking packet, or None if `packet` is anything else."""
    if packet.startswith(SECURED_HEADERS):
        body = _extract_secured_payload(packet[BASIC_HEADER_SIZE:])
    elif packet.startswith(UNSECURED_HEADERS):
        body = packet[BASIC_HEADER_SIZE:]
    else:
        return None
    if len(body) < COMMON_HEADER_SIZE or body[0] >> 4 not in BTP_NEXT_HEADERS:
        return None
    if (extended_header_size := EXTENDED_HEADER_SIZES.get(body[1] >> 4)) is None:
        return None
    # The declared size excludes link-layer padding, checksums and the signature.
    start, payload_size = COMMON_HEADER_SIZE + extended_header_size, int.from_bytes(body[4:6])
    payload = body[start : start + payload_size]
    message = payload[BTP_HEADER_SIZE:]
    if not payload.startswith(CPM_PORT) and not message.startswith(CPM_HEADER):
        return None
    if len(payload) < payload_size:
        raise UnreadablePacketError("CPMs truncated by the snapshot length or the end of the file")
    return message


def _extract_secured_payload(envelope: bytes) -> bytes:
    """Return the start of the payload of an `Ieee1609Dot2Data` onwards, or b"" if it has none."""
    if envelope.startswith(SIGNED_DATA):
        envelope = envelope[4:]  # version, tag, hash algorithm, presence bits of the payload
    if envelope.startswith(ENCRYPTED_DATA):
        raise UnreadablePacketError("encrypted packets")
    if not envelope.startswith(UNSECURED_DATA) or len(envelope) < 3:
        return b""
    # An OER length is one byte below 128. Otherwise that byte counts the bytes of the length.
    return envelope[3 + max(envelope[2] - 128, 0) :]
