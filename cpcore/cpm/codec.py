"""One `Report` to one message, and back."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cpcore.cpm import objects, regions, station, units, wire
from cpcore.cpm.objects import PerceivedObject
from cpcore.cpm.station import Origin
from cpcore.cpm.wire import Fields
from cpcore.datatypes.report import DEFAULT_SIZES, Agent, Report
from cpcore.datatypes.sensor import Sensor
from cpcore.utils import validation

Size = tuple[float, float]

DEFAULT_SENDER_SIZE = DEFAULT_SIZES["car"]
EMPTY_REPORT = Report(0, 0.0, np.zeros(3))


def encode(
    report: Report,
    *,
    origin: Origin,
    epoch: float = 0.0,
    form: str = "plain",
    dictionary: str = "2.4.1",
    body: bool = True,
) -> bytes:
    """Return the whole report as one CPM. `Sender` applies the generation rules and segments.

    `origin` is the (latitude, longitude) of the world's (0, 0) in degrees, or (latitude, longitude,
    x, y) of any other point. `epoch` is the Unix time of the report's time 0. `form` is "plain"
    (Vanetza, Artery, ROS) or "extbit" (VaN3Twin). `dictionary` is the version of the common data
    dictionary: "2.4.1" (Vanetza) or "2.1.1" (ROS `etsi_its_messages`). With `body`, a vehicle lists
    itself as the last object, which carries its size and velocity.
    """
    builder = MessageBuilder(report, check_encoding(origin, epoch, form, dictionary, body))
    return builder.pack_message(
        builder.encode_objects(range(len(builder.ids))), builder.sensor_containers
    )


def decode(
    data: bytes,
    *,
    origin: Origin,
    epoch: float = 0.0,
    agents: Iterable[Agent] = (),
    size: Size = DEFAULT_SENDER_SIZE,
    trust_count: bool = False,
    dictionary: str | None = None,
) -> Report:
    """Return the `Report` in one message or segment, or raise `MessageError`.

    The form and dictionary version are detected. `dictionary` is used only for a message that is
    valid in both versions with different values, which is otherwise refused.

    The agent is the station id, or the element of `agents` with that id. `size` is assumed for a
    vehicle that does not list itself. The report is `complete`, and so shows free space, only if
    its perception regions prove that no object is omitted. `trust_count` also accepts the sender's
    object count as proof, although some senders count only what they list.
    """
    origin, epoch = station.check_origin(origin), validation.check_number("epoch", epoch)
    size = size if size is DEFAULT_SENDER_SIZE else check_size("size", size)
    dictionary = check_dictionary(dictionary)
    message = decode_message(wire.unpack_message(data, lambda _: dictionary), origin, epoch, size)
    items = message.objects
    has_all_objects = (
        message.segment_count == 1
        and message.all_objects_valid
        and len(items) >= (message.object_count or 0)
        and message.region_object_ids <= {item.id for item in items}
        and not any(item.has_default_box for item in items)
    )
    complete_sensors = message.complete_sensors if has_all_objects else ()
    is_count_proof = has_all_objects and trust_count and message.object_count is not None
    return EMPTY_REPORT.replace_unchecked(
        agent=units.index_by_station_id(agents).get(message.station_id, message.station_id),
        time=message.time,
        sensors=complete_sensors or message.sensors or (),
        complete=bool(complete_sensors) or is_count_proof,
        **message.sender_fields,
        **objects.create_report_arrays(items),
    )


def position(data: bytes) -> Origin:
    """Return the sender's (latitude, longitude), which can be the `origin` of a recording."""
    _, management, _ = wire.unpack_message(
        data, lambda _: wire.DICTIONARIES[0]
    )  # Objects are not used.
    return units.decode_position(management["latitude"], management["longitude"])


class Encoding(NamedTuple):
    """The validated options of `encode`."""

    origin: Origin
    epoch: float
    form: str
    dictionary: str
    body: bool


def check_encoding(
    origin: Origin, epoch: float, form: str, dictionary: str, body: bool
) -> Encoding:
    return Encoding(
        station.check_origin(origin),
        validation.check_number("epoch", epoch),
        validation.check_choice("form", form, wire.FORMS),
        validation.check_choice("dictionary", dictionary, wire.DICTIONARIES),
        body,
    )


def check_dictionary(dictionary: str | None) -> str | None:
    if dictionary is None:
        return None
    return validation.check_choice("dictionary", dictionary, wire.DICTIONARIES)


def check_size(name: str, size: Size) -> Size:
    length, width = validation.check_array(name, size, (2,)).tolist()
    return validation.check_number(name, length, 0), validation.check_number(name, width, 0)


class MessageBuilder:
    """The fields from which the messages of one report are assembled."""

    def __init__(self, report: Report, encoding: Encoding) -> None:
        validation.check_instance("report", report, Report)
        self.report, self.encoding = report, encoding
        # Use the quantized length, so that the decoder subtracts the same bumper offset.
        length = objects.encode_dimension(report.size[0])["value"] / 10 if report.size else 0.0
        self.frame, self.management, self.station_container = station.encode_station(
            report, encoding.origin, length
        )
        self.management["time"] = units.encode_timestamp(report.time, encoding.epoch)
        self.ids = objects.assign_object_ids(report)
        has_body = encoding.body and length
        self.body_entries = [objects.encode_body(report, self.frame, self.ids)] if has_body else []
        self.sensor_containers = regions.encode_sensors(report, self.frame, self.ids)

    def encode_objects(self, rows: Sequence[int]) -> list[Fields]:
        return objects.encode_objects(self.report, self.frame, self.ids, rows)

    def pack_message(
        self, entries: list[Fields], sensor_containers: Fields, segment: Fields | None = None
    ) -> bytes:
        """Return a message with the objects `entries` and with `sensor_containers`."""
        # The count covers all perceived objects. One more marks an incomplete report.
        count = min(len(self.ids) + len(self.body_entries) + (not self.report.complete), 255)
        entries = objects.mark_dictionary_version(entries) + self.body_entries
        return wire.pack_message(
            units.station_id(self.report.agent),
            self.management | ({"segment": segment} if segment else {}),
            {**self.station_container, **sensor_containers}
            | {"Objects": {"count": count, "objects": entries}},
            self.encoding.form,
            self.encoding.dictionary,
        )


class Message(NamedTuple):
    """The content of one message in the world's frame and units."""

    station_id: int
    time: float
    sender_fields: Fields  # pose, covariance, size and velocity, as in Report
    segment_number: int
    segment_count: int
    objects: list[PerceivedObject]
    all_objects_valid: bool  # Every listed object has an id and a position in range.
    object_count: int | None  # of all that the sender perceives, listed or not
    region_object_ids: set[int]
    complete_sensors: tuple[Sensor, ...]  # the regions that list all their objects
    sensors: tuple[Sensor, ...] | None  # the nominal sensors, or else the regions; None if not sent


def decode_message(
    fields: tuple[int, Fields, Fields], origin: Origin, epoch: float, size: Size
) -> Message:
    """Convert the result of `wire.unpack_message`. `size` applies if the sender is not listed."""
    station_id, management, containers = fields
    segment = management.get("segment", {"number": 1, "total": 1})
    if segment["number"] > segment["total"]:
        raise wire.MessageError("the CPM is damaged: segment {number} of {total}".format(**segment))
    frame, covariance = station.decode_station(management, containers, origin)
    container = containers.get("Objects", {"count": None, "objects": []})
    items = [item for each in container["objects"] if (item := objects.decode_object(frame, each))]
    all_objects_valid = len(items) == len(container["objects"])
    object_count, velocity = container["count"], None
    if items and objects.is_sender_body(frame, items[-1]):
        body = items.pop()
        size, object_count = (body.length, body.width), max(object_count - 1, 0)
        if body.velocity is not None:
            velocity = np.array([body.velocity.real, body.velocity.imag])
    is_vehicle = "Vehicle" in containers
    if is_vehicle and frame.yaw is not None:
        frame = frame._replace(bumper_offset=size[0] / 2)

    all_regions = containers.get("Regions", [])
    complete_regions = regions.find_complete_regions(all_regions)
    complete_sensors = regions.decode_sensors(frame, complete_regions, all_regions)
    sensors = regions.decode_sensors(frame, containers.get("Sensors", []), all_regions)
    if not sensors and complete_regions == all_regions:
        sensors = complete_sensors
    elif not sensors:
        sensors = regions.decode_sensors(frame, all_regions, all_regions)
    return Message(
        station_id,
        units.decode_timestamp(management["time"], epoch),
        {
            "pose": np.array(frame.pose),
            "covariance": covariance,
            "size": size if is_vehicle else None,
            "velocity": velocity,
        },
        segment["number"],
        segment["total"],
        items,
        all_objects_valid,
        object_count,
        {object_id for region in all_regions for object_id in region.get("ids", ())},
        complete_sensors,
        sensors if sensors or "Sensors" in containers else None,
    )
