"""A radio channel that delays, reorders, duplicates and loses messages, and a receive buffer."""

import hashlib
import heapq
import struct
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from cpcore.datatypes.report import Agent, Report
from cpcore.utils import validation
from cpcore.utils.timestamps import TIME_EPSILON, is_fresh


class Channel:
    """Carries any messages from many senders to one receiver.

    A message from within `radio_range` metres (None: any distance) is lost with probability `loss`.
    Otherwise it arrives after `latency` plus a uniform 0 to `jitter` seconds, and with probability
    `duplication` a second time, with independent jitter. Its delivery status depends only on the
    seed, the sender and the time, so a higher `loss` loses a superset of the messages.
    """

    def __init__(
        self,
        *,
        latency: float = 0.0,
        jitter: float = 0.0,
        loss: float = 0.0,
        radio_range: float | None = None,
        duplication: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.latency = validation.check_number("latency", latency, 0)
        self.jitter = validation.check_number("jitter", jitter, 0)
        self.loss = validation.check_number("loss", loss, 0, 1)
        unlimited = radio_range is None or radio_range == float("inf")
        self.radio_range = (
            None if unlimited else validation.check_number("radio_range", radio_range, 0)
        )
        self.duplication = validation.check_number("duplication", duplication, 0, 1)
        self.seed = validation.check_integer("seed", seed)
        self.counts = Counter(sent=0, lost=0, out_of_range=0)
        self._in_flight: list[tuple[float, int, Any]] = []
        self._sequence_numbers = count()

    def send(self, sender: Agent, messages: Sequence, time: float, distance: float = 0.0) -> None:
        """Transmit the `messages` that `sender`, `distance` metres away, sends at `time`."""
        if not isinstance(messages, list | tuple):
            raise ValueError(f"messages must be a list, got {type(messages).__name__}")
        time = validation.check_number("time", time)
        distance = validation.check_number("distance", distance, 0)
        self.counts["sent"] += len(messages)
        if self.radio_range is not None and distance > self.radio_range:
            self.counts["out_of_range"] += len(messages)
            return
        for index, message in enumerate(messages):
            key = f"{self.seed}/{sender}/channel/{round(time * 1e6)}/{index}"
            loss_sample, duplication_sample, *jitter_samples = _draw_uniform_samples(key)
            if loss_sample < self.loss:
                self.counts["lost"] += 1
                continue
            for jitter_sample in jitter_samples[: 1 + (duplication_sample < self.duplication)]:
                arrival_time = time + self.latency + self.jitter * jitter_sample
                heapq.heappush(
                    self._in_flight, (arrival_time, next(self._sequence_numbers), message)
                )

    def deliver(self, time: float) -> list[Any]:
        """Return the messages that arrived by `time` since the last call, in order of arrival."""
        time, arrived = validation.check_number("time", time), []
        while self._in_flight and self._in_flight[0][0] <= time + TIME_EPSILON:
            arrived.append(heapq.heappop(self._in_flight)[2])
        return arrived


def _draw_uniform_samples(key: str) -> list[float]:
    """Return four independent samples in [0, 1) that depend on `key` alone."""
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    return [word / 2**32 for word in struct.unpack("<4I", digest)]


class ReportBuffer:
    """Keeps each sender's latest report for `max_age` seconds, as `cpm.Receiver` does for bytes."""

    def __init__(self, max_age: float = 1.0) -> None:
        self.max_age = validation.check_number("max_age", max_age, 0)
        self.counts = Counter(received=0, duplicates=0, late=0, stale=0, future=0)
        self._reports: dict[Agent, dict[float, Report]] = {}  # by agent, then by timestamp

    def receive(self, report: Report, time: float) -> None:
        """Store a report that arrived at `time`, and count its delivery status."""
        self.counts["received"] += 1
        if not is_fresh(time - report.time, self.max_age):
            self.counts["future" if report.time > time else "stale"] += 1
            return
        history = self._reports.setdefault(report.agent, {})
        if report.time in history:
            self.counts["duplicates"] += 1
        elif history and report.time < max(history):
            self.counts["late"] += 1
        history.setdefault(report.time, report)

    def reports(self, time: float) -> list[Report]:
        """Return the latest report of each agent that is not stale at `time`."""
        self._reports = {
            agent: fresh
            for agent, history in self._reports.items()
            if (fresh := {t: r for t, r in history.items() if is_fresh(time - t, self.max_age)})
        }
        return [history[max(history)] for history in self._reports.values()]
