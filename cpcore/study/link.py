"""Transmission of the agents' reports to the ego over a channel, as objects or as CPM bytes."""

import copy
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from cpcore import cpm
from cpcore.datatypes.report import Agent, Report
from cpcore.study.settings import Settings
from cpcore.world.channel import Channel, ReportBuffer

Link = Callable[[list[Report], float], list[Report]]

LINK_COUNTS = (
    *("offered", "sent", "bytes", "lost", "out_of_range"),
    *("received", "duplicates", "late", "stale", "future", "rejected"),
)
IMPAIRMENTS = ("latency", "jitter", "loss", "duplication", "radio_range")
DEFAULT_ORIGIN = 48.0, 11.0  # Scenes are not georeferenced, so the value is arbitrary.


class RadioLink:
    """Sends every report except the first, the ego's own, through `channel` to `receiver`."""

    def __init__(self, channel: Channel, receiver: ReportBuffer | cpm.Receiver) -> None:
        self.channel, self.receiver = channel, receiver
        self._counts = Counter(dict.fromkeys(LINK_COUNTS, 0))

    def __call__(self, reports: list[Report], time: float) -> list[Report]:
        ego, *peers = reports
        for report in peers:
            distance = math.dist(report.pose[:2], ego.pose[:2])
            self.channel.send(report.agent, self._create_messages(report), time, distance)
        self._counts["offered"] += len(peers)
        for message in self.channel.deliver(time):
            self.receiver.receive(message, time)
        # The ego may have been a sender in an earlier frame.
        return [ego, *(each for each in self.receiver.reports(time) if each.agent != ego.agent)]

    @property
    def counts(self) -> dict[str, int]:
        """The running totals of `LINK_COUNTS`."""
        return {**self._counts, **self.channel.counts, **self.receiver.counts}

    def _create_messages(self, report: Report) -> list[Any]:
        return [report]


class CpmLink(RadioLink):
    """A `RadioLink` that sends CPM bytes: whole reports, or what the generation `rules` select."""

    receiver: cpm.Receiver

    def __init__(self, channel: Channel, max_age: float, rules: bool) -> None:
        super().__init__(channel, cpm.Receiver(origin=DEFAULT_ORIGIN, max_age=max_age))
        self.rules = rules
        self._senders: dict[Agent, cpm.Sender] = {}

    def __call__(self, reports: list[Report], time: float) -> list[Report]:
        if not self._counts["offered"]:
            # Centre the projection on the traffic, whose coordinates may be arbitrarily large.
            self.receiver.origin = (*DEFAULT_ORIGIN, *reports[0].pose[:2].round(-2).tolist())
        self._senders = {
            peer.agent: self._senders.get(peer.agent) or self._create_sender(peer.agent)
            for peer in reports[1:]
        }
        return super().__call__(reports, time)

    def _create_sender(self, agent: Agent) -> cpm.Sender:
        self.receiver.register_agent(agent)
        return cpm.Sender(origin=self.receiver.origin, rules=self.rules)

    def _create_messages(self, report: Report) -> list[Any]:
        messages = self._senders[report.agent].send(report)
        self._counts["bytes"] += sum(map(len, messages))
        return messages


class ChainedLink:
    """Applies a user's link to the reports that a `RadioLink` delivers."""

    def __init__(self, radio_link: RadioLink, custom_link: Link) -> None:
        self.radio_link, self.custom_link = radio_link, custom_link

    def __call__(self, reports: list[Report], time: float) -> list[Report]:
        return self.custom_link(self.radio_link(reports, time), time)

    @property
    def counts(self) -> dict[str, int]:
        """The running totals of both links; the user's take precedence."""
        return self.radio_link.counts | dict(getattr(self.custom_link, "counts", {}))


def create_link(
    settings: Settings, seed: int, max_age: float = 1.0, custom_link: Link | None = None
) -> Link | None:
    """Return the channel of `settings` followed by a copy of `custom_link`, or None if neither.

    The ego keeps each agent's latest report for `max_age` seconds, which must be at least that of
    every fusion method.
    """
    impairments = {name: getattr(settings, name) for name in IMPAIRMENTS}
    channel, custom_link = Channel(**impairments, seed=seed), copy.deepcopy(custom_link)
    if settings.messages != "reports":
        link: RadioLink = CpmLink(channel, max_age, rules=settings.messages == "cpm_rules")
    elif any(impairments.values()) or settings.radio_range == 0:
        link = RadioLink(channel, ReportBuffer(max_age))
    else:
        return custom_link
    return link if custom_link is None else ChainedLink(link, custom_link)
