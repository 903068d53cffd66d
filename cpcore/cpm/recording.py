"""Decode a packet capture to reports on one clock and in one frame."""

import warnings
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from os import PathLike
from typing import Any

from cpcore.cpm.capture import read_capture
from cpcore.cpm.codec import Message, position
from cpcore.cpm.receiver import Receiver
from cpcore.cpm.station import Origin
from cpcore.cpm.wire import MessageError
from cpcore.datatypes.report import Report

MAX_CLOCK_OFFSET = 1.0  # s between a message's timestamp and its capture time


def decode_capture(
    path: str | PathLike[str], *, origin: Origin | None = None, **options: Any
) -> list[Report]:
    """Return one report per station and timestamp of a pcap or pcapng file, sorted by time.

    `origin` defaults to the first sender's position. `options` are those of `Receiver`, which
    merges segments and retains sensors and omitted objects. A station whose clock differs from the
    capture's by more than `MAX_CLOCK_OFFSET` gets the capture times instead, with a warning.
    Undecodable messages are skipped with a warning; if no message decodes, it raises `ValueError`.
    """
    packets = list(read_capture(path))
    receiver = Receiver(origin=_find_origin(packets) if origin is None else origin, **options)
    streams: dict[int, list[tuple[float, Message]]] = {}
    for capture_time, data in packets:
        if message := receiver.decode_message(data):
            stream = streams.setdefault(message.station_id, [])
            stream.append((capture_time - receiver.epoch, message))
    if not streams:
        raise ValueError(f"{path}: {receiver.error or 'the capture contains no CPM'}")
    if count := receiver.counts["rejected"]:
        warnings.warn(f"{path}: skipped {count} CPMs; last error: {receiver.error}", stacklevel=2)

    reports, retimed_ids, get_time = [], [], attrgetter("time")
    for station_id, stream in streams.items():
        messages = [message for _, message in stream]
        if any(abs(time - message.time) > MAX_CLOCK_OFFSET for time, message in stream):
            messages = _apply_capture_times(stream)
            retimed_ids.append(station_id)
        for time, segments in groupby(sorted(messages, key=get_time), key=get_time):
            for segment in segments:
                receiver.add_message(segment, time)
            reports.append(receiver.get_report(station_id))
    if retimed_ids:
        warnings.warn(
            f"{path}: the clocks of stations {retimed_ids} differ from the capture's by more than "
            f"{MAX_CLOCK_OFFSET:g} s, so their reports have the capture times",
            stacklevel=2,
        )
    return sorted(reports, key=get_time)


def _find_origin(packets: list[tuple[float, bytes]]) -> Origin:
    for _, data in packets:
        with suppress(MessageError):
            return position(data)
    return 0.0, 0.0  # Every message will be rejected.


def _apply_capture_times(stream: list[tuple[float, Message]]) -> list[Message]:
    """Return the messages with their capture times; segments get the time of the first one."""
    messages = []
    for _, group in groupby(stream, key=lambda packet: packet[1].time):
        first_time, numbers = 0.0, set[int]()
        for capture_time, message in group:
            if not numbers or message.segment_number in numbers:  # The clock may be constant.
                first_time, numbers = capture_time, set()
            numbers.add(message.segment_number)
            messages.append(message._replace(time=first_time))
    return messages
