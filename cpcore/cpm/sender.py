"""The generation rules: when a station sends, which objects it includes, and segmentation."""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

from cpcore.cpm import wire
from cpcore.cpm.codec import MessageBuilder, check_encoding
from cpcore.cpm.station import Origin
from cpcore.cpm.wire import Fields
from cpcore.datatypes.report import Report
from cpcore.utils import validation

# Changes since an object was last included that trigger its inclusion.
POSITION_THRESHOLD = 4.0  # m
SPEED_THRESHOLD = 0.5  # m/s
DIRECTION_THRESHOLD = math.radians(4)
REPEAT_INTERVAL = 1.0  # s, for objects and for the sensor container
VULNERABLE_REPEAT_INTERVAL = 0.5  # s
VULNERABLE_KINDS = ("pedestrian", "bicycle")
SEND_TIME_TOLERANCE = 0.02  # s by which a report may be early without waiting for the next step
MAX_SEGMENT_COUNT = 8
# Bytes for the second byte of the container's length, and for `mark_dictionary_version`.
SEGMENT_RESERVE = 4


class ObjectState(NamedTuple):
    """The quantities that the inclusion rules compare."""

    time: float
    center: complex
    velocity: complex
    is_vulnerable: bool


class Sender:
    """Converts one agent's reports to messages of at most `mtu` bytes.

    With `rules`, it sends every `interval` seconds, repeats its sensors once a second, and includes
    an object only when the standard requires it. That needs `object_ids`: a report without them is
    sent whole, as every report is without `rules`. The other arguments are those of `encode`.
    """

    def __init__(
        self,
        *,
        origin: Origin,
        epoch: float = 0.0,
        form: str = "plain",
        dictionary: str = "2.4.1",
        body: bool = True,
        rules: bool = True,
        interval: float = 0.1,
        mtu: int = 1200,
    ) -> None:
        self.encoding, self.rules = check_encoding(origin, epoch, form, dictionary, body), rules
        self.interval = validation.check_number("interval", interval, 0.1, 1.0)
        self.mtu = validation.check_integer("mtu", mtu, 1, wire.MAX_MESSAGE_SIZE)
        self._last_report: Report | None = None
        self._sensors_sent_time = -math.inf
        self._sent_states: dict[int, ObjectState] = {}

    def send(self, report: Report) -> list[bytes]:
        """Return the messages to broadcast now: none, one, or up to eight segments."""
        builder = MessageBuilder(report, self.encoding)
        ids, containers = builder.ids, builder.sensor_containers
        if not self.rules:
            return self._pack_segments(builder, range(len(ids)), containers)
        last, time = self._last_report, report.time
        if last is None or last.agent != report.agent or time < last.time:  # A new stream.
            self._sensors_sent_time, self._sent_states = -math.inf, {}
        elif time - last.time < self.interval - SEND_TIME_TOLERANCE:
            return []
        states = _get_object_states(report)
        rows = range(len(ids)) if report.object_ids is None else self._select_due_rows(ids, states)
        sensors_due = time - self._sensors_sent_time > REPEAT_INTERVAL - SEND_TIME_TOLERANCE
        include_sensors = sensors_due or last is None or last.sensors != report.sensors
        containers = {k: v for k, v in containers.items() if include_sensors or k != "Sensors"}
        messages = self._pack_segments(builder, rows, containers)

        # An undetected object is discarded, so that it counts as new when it is detected again.
        self._sent_states = {i: self._sent_states[i] for i in ids if i in self._sent_states}
        self._sent_states.update((ids[row], states[row]) for row in rows)
        self._sensors_sent_time = time if include_sensors else self._sensors_sent_time
        self._last_report = report
        return messages

    def _select_due_rows(self, ids: list[int], states: list[ObjectState]) -> list[int]:
        pairs = list(zip(map(self._sent_states.get, ids), states, strict=True))
        vulnerable_due = any(
            current.time - sent.time > VULNERABLE_REPEAT_INTERVAL - SEND_TIME_TOLERANCE
            for sent, current in pairs
            if sent and current.is_vulnerable
        )
        return [
            row
            for row, (sent, current) in enumerate(pairs)
            if sent is None or (vulnerable_due if current.is_vulnerable else _is_due(sent, current))
        ]

    def _pack_segments(
        self, builder: MessageBuilder, rows: Sequence[int], sensor_containers: Fields
    ) -> list[bytes]:
        entries = builder.encode_objects(rows)
        unsegmented = builder.pack_message(entries, sensor_containers)
        if len(unsegmented) <= self.mtu:
            return [unsegmented]
        # Each segment decodes independently. Only the first has the sensors and regions.
        remaining_size, segment_capacity = (
            self.mtu
            - SEGMENT_RESERVE
            - len(builder.pack_message([], each, {"total": 1, "number": 1}))
            for each in (sensor_containers, {})
        )
        encode_object = wire.get_encoder("Object", self.encoding.dictionary)
        groups: list[list[Fields]] = [[]]
        fits = remaining_size >= 0
        for entry in entries:
            size = len(encode_object(entry))
            if size > remaining_size:
                groups.append([])
                remaining_size = segment_capacity
            groups[-1].append(entry)
            remaining_size -= size
            fits = fits and remaining_size >= 0
        if not fits or len(groups) > MAX_SEGMENT_COUNT:
            raise ValueError(
                f"mtu={self.mtu} is too small: a message of {len(unsegmented)} bytes does not "
                f"split into {MAX_SEGMENT_COUNT} such segments"
            )
        return [
            builder.pack_message(
                group,
                sensor_containers if number == 1 else {},
                {"total": len(groups), "number": number},
            )
            for number, group in enumerate(groups, 1)
        ]


def _get_object_states(report: Report) -> list[ObjectState]:
    count, velocities, kinds = len(report.objects), report.object_velocities, report.object_kinds
    return [
        ObjectState(report.time, complex(*box[:2]), complex(*velocity), kind in VULNERABLE_KINDS)
        for box, velocity, kind in zip(
            report.objects.tolist(),
            [()] * count if velocities is None else velocities.tolist(),
            [""] * count if kinds is None else kinds.tolist(),
            strict=True,
        )
    ]


def _is_due(sent: ObjectState, current: ObjectState) -> bool:
    # The direction of a stationary object's velocity is noise.
    is_moving = min(abs(sent.velocity), abs(current.velocity)) > SPEED_THRESHOLD
    return (
        current.time - sent.time > REPEAT_INTERVAL - SEND_TIME_TOLERANCE
        or abs(current.center - sent.center) > POSITION_THRESHOLD
        or abs(abs(current.velocity) - abs(sent.velocity)) > SPEED_THRESHOLD
        or (is_moving and abs(cmath.phase(current.velocity / sent.velocity)) >= DIRECTION_THRESHOLD)
    )
