"""Reassembly of whole reports from a stream of partial messages."""

import math
from collections import Counter
from collections.abc import Iterable

from cpcore.cpm import codec, objects, station, units, wire
from cpcore.cpm.codec import DEFAULT_SENDER_SIZE, EMPTY_REPORT, Message, Size
from cpcore.cpm.objects import MIN_MOVING_SPEED, PerceivedObject
from cpcore.cpm.sender import REPEAT_INTERVAL
from cpcore.cpm.station import Origin
from cpcore.datatypes.report import Agent, Report
from cpcore.datatypes.sensor import Sensor
from cpcore.utils import validation
from cpcore.utils.timestamps import MAX_CLOCK_SKEW, TIME_EPSILON, is_fresh

COUNT_NAMES = ("received", "duplicates", "late", "stale", "future", "rejected")
REPEAT_TIMEOUT = REPEAT_INTERVAL + 0.15  # s after which an object's repetition must have been lost
STATION_TIMEOUT = 10.0  # s without a message after which a station's state is discarded
# Growth in m/s of the position σ of an extrapolated, moving object. It is large because a tracker
# receives the same measurement again at every step.
SIGMA_GROWTH_RATE = 2.0


class Receiver:
    """Keeps each station's sensors and objects between messages, and merges segments.

    An omitted object is extrapolated at its velocity for `hold` seconds. A report shows free space
    only while every object in the sender's regions is known and up to date. A station has a report
    until its latest message is `max_age` seconds old. `sizes` gives the length and width of
    vehicles that do not list themselves. An ambiguous message is decoded with the dictionary
    version of the station's earlier messages, or else `dictionary`. The other arguments are those
    of `decode`.

    `counts` has the delivery status of the messages: `rejected` ones could not be decoded (`error`
    has the last reason); `duplicates`, `stale` and `future` ones were dropped; `late` ones arrived
    after a newer one, and only filled gaps.
    """

    def __init__(
        self,
        *,
        origin: Origin,
        epoch: float = 0.0,
        agents: Iterable[Agent] = (),
        sizes: dict[Agent, Size] | None = None,
        max_age: float = 1.0,
        hold: float = 1.5,
        trust_count: bool = False,
        dictionary: str | None = None,
    ) -> None:
        self.origin = station.check_origin(origin)
        self.epoch = validation.check_number("epoch", epoch)
        self.agents = units.index_by_station_id(agents)
        self.sizes = {
            units.station_id(agent): codec.check_size("sizes", size)
            for agent, size in (sizes or {}).items()
        }
        self.max_age = validation.check_number("max_age", max_age, 0)
        self.hold = validation.check_number("hold", hold, 0)
        self.trust_count, self.dictionary = trust_count, codec.check_dictionary(dictionary)
        self.counts = Counter(dict.fromkeys(COUNT_NAMES, 0))
        self.error: wire.MessageError | None = None
        self._stations: dict[int, StationState] = {}
        self._dictionaries: dict[int, str] = {}

    def register_agent(self, agent: Agent) -> None:
        """Add `agent` to `agents`, so that its reports carry its name."""
        registered = self.agents.get(units.station_id(agent), agent)
        self.agents |= units.index_by_station_id([registered, agent])

    def receive(self, data: bytes, time: float) -> None:
        """Process a message that arrived at `time`. Invalid bytes are counted, not raised."""
        time = validation.check_number("time", time)
        if message := self.decode_message(data):
            self.add_message(message, time)

    def reports(self, time: float) -> list[Report]:
        """Return the latest report of each station that is not stale at `time`, for `fuse`."""
        time = validation.check_number("time", time)
        timeout = max(STATION_TIMEOUT, self.max_age)
        for station_id in [i for i, each in self._stations.items() if time - each.time > timeout]:
            del self._stations[station_id]
            self._dictionaries.pop(station_id, None)
        return [
            self.get_report(station_id)
            for station_id, state in sorted(self._stations.items())
            if is_fresh(time - state.time, self.max_age)
        ]

    def decode_message(self, data: bytes) -> Message | None:
        """Count and decode a message, or return None if it is rejected."""
        self.counts["received"] += 1
        try:
            fields = wire.unpack_message(data, lambda i: self._dictionaries.get(i, self.dictionary))
            station_id, _, containers = fields
            if dictionary := containers.get("Objects", {}).get("dictionary"):
                self._dictionaries[station_id] = dictionary
            size = self.sizes.get(station_id, DEFAULT_SENDER_SIZE)
            return codec.decode_message(fields, self.origin, self.epoch, size)
        except wire.MessageError as error:
            self.counts["rejected"] += 1
            self.error = error
            return None

    def add_message(self, message: Message, time: float) -> None:
        """Merge a decoded message that arrived at `time` into the state of its station."""
        if not is_fresh(age := time - message.time, self.max_age):
            self.counts["future" if age < 0 else "stale"] += 1
            return
        state = self._stations.get(message.station_id)
        # Start again after a long gap, or if the receiver's clock was set back.
        if state is None or not is_fresh(time - state.time, max(STATION_TIMEOUT, self.max_age)):
            state = StationState(self.hold, self.max_age, self.trust_count)
            self._stations[message.station_id] = state
        if status := state.add_message(message):
            self.counts[status] += 1

    def get_report(self, station_id: int) -> Report:
        """Return the latest report of a station, regardless of its age."""
        report = self._stations[station_id].get_report()
        return report.replace_unchecked(agent=self.agents.get(station_id, station_id))


class StationState:
    """The accumulated sensors and objects of one station."""

    def __init__(self, hold: float, max_age: float, trust_count: bool) -> None:
        self.hold, self.max_age, self.trust_count = hold, max_age, trust_count
        self.time = self.sensors_time = -math.inf
        self.segments: list[Message] = []  # those whose timestamp is `time`
        self.sensors: tuple[Sensor, ...] = ()
        self.objects: dict[int, tuple[float, PerceivedObject]] = {}  # with the message's timestamp
        self.received_keys: set[tuple[float, int]] = set()  # timestamp and segment number
        self._report: Report | None = None

    def add_message(self, message: Message) -> str | None:
        """Merge `message`, and return "duplicates" or "late" if it counts as one."""
        time = message.time
        if (time, message.segment_number) in self.received_keys:
            return "duplicates"
        min_time = time - self.max_age - 2 * MAX_CLOCK_SKEW
        self.received_keys = {key for key in self.received_keys if key[0] >= min_time}
        self.received_keys.add((time, message.segment_number))
        if time > self.time:
            self.time, self.segments = time, []
        if time == self.time:
            self.segments.append(message)
        if message.sensors is not None and time >= self.sensors_time:
            other_segments_sensors = self.sensors if time == self.sensors_time else ()
            self.sensors, self.sensors_time = other_segments_sensors + message.sensors, time
        for item in message.objects:
            if item.id not in self.objects or self.objects[item.id][0] <= time:
                self.objects[item.id] = time, item
        self._remove_expired_objects()
        self._report = None
        return "late" if time < self.time else None

    def get_report(self) -> Report:
        if self._report is None:
            self._report = self._create_report()
        return self._report

    def _remove_expired_objects(self) -> None:
        """Remove the objects that the sender no longer perceives, or has omitted for `hold` s."""
        region_ids = set().union(*(segment.region_object_ids for segment in self.segments))
        current_ids = region_ids | {i.id for segment in self.segments for i in segment.objects}
        # An object has disappeared only if the current ids account for the sender's own count.
        is_count_reliable = self.trust_count or any(s.complete_sensors for s in self.segments)
        count = self._get_object_count()
        has_all_ids = is_count_reliable and count is not None and len(current_ids) >= count
        self.objects = {
            object_id: (time, item)
            for object_id, (time, item) in self.objects.items()
            if (object_id in current_ids or not has_all_ids)
            and (
                self.time - time <= self.hold + TIME_EPSILON
                or (object_id in region_ids and item.velocity is not None and not _is_moving(item))
            )
        }

    def _get_object_count(self) -> int | None:
        """Return the sender's object count, or None if a segment or an object is missing."""
        segments = self.segments
        if any(len(segments) < s.segment_count or not s.all_objects_valid for s in segments):
            return None
        return max((s.object_count for s in segments if s.object_count is not None), default=None)

    def _create_report(self) -> Report:
        fresh_ids = {
            object_id
            for object_id, (time, item) in self.objects.items()
            if self.time - time <= REPEAT_TIMEOUT and not item.has_default_box
        }
        count = self._get_object_count()
        has_all_objects = (
            count is not None
            and len(fresh_ids) >= count
            and all(segment.region_object_ids <= fresh_ids for segment in self.segments)
        )
        sensors = sum((s.complete_sensors for s in self.segments), ()) if has_all_objects else ()
        items = [
            _extrapolate_object(item, self.time - time) for time, item in self.objects.values()
        ]
        return EMPTY_REPORT.replace_unchecked(
            time=self.time,
            sensors=sensors or self.sensors,
            complete=bool(sensors) or (has_all_objects and self.trust_count),
            **self.segments[0].sender_fields,
            **objects.create_report_arrays(items),
        )


def _is_moving(item: PerceivedObject) -> bool:
    return item.velocity is not None and abs(item.velocity) >= MIN_MOVING_SPEED


def _extrapolate_object(item: PerceivedObject, elapsed_time: float) -> PerceivedObject:
    """Return `item` after `elapsed_time` seconds at constant velocity, with a larger covariance."""
    if not elapsed_time:
        return item
    # A stationary object's velocity is noise, and integrating it would move a parked car.
    is_moving = _is_moving(item)
    center = item.center + (item.velocity or 0j) * elapsed_time * is_moving
    xx, xy, _, yy = item.covariance
    variance = ((SIGMA_GROWTH_RATE if is_moving else MIN_MOVING_SPEED / 2) * elapsed_time) ** 2
    return item._replace(center=center, covariance=(xx + variance, xy, xy, yy + variance))
