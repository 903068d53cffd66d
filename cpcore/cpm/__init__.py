"""ETSI Collective Perception Messages (TS 103 324 v2.1.1, UPER) to and from `Report`."""

from cpcore.cpm.capture import read_capture
from cpcore.cpm.codec import decode, encode, position
from cpcore.cpm.receiver import Receiver
from cpcore.cpm.recording import decode_capture
from cpcore.cpm.sender import Sender
from cpcore.cpm.units import station_id
from cpcore.cpm.wire import MessageError

__all__ = [
    "MessageError",
    "Receiver",
    "Sender",
    "decode",
    "decode_capture",
    "encode",
    "position",
    "read_capture",
    "station_id",
]
