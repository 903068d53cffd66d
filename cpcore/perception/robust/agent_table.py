"""What the tracker stores about each agent, and its table for the reports of one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cpcore.datatypes.detections import AGENT, Agents
from cpcore.datatypes.method import Method
from cpcore.datatypes.report import Agent, Report

ADAPTATION_TIME = 3.0  # s in which all learned sums decay to 1/e


@dataclass(frozen=True)
class AgentHistory:
    """The latest row of AGENT of each agent that reported recently."""

    rows: dict[Agent, tuple[float, ...]] = field(default_factory=dict)
    next_serial: int = 1

    def build_table(self, reports: Sequence[Report], method: Method) -> Agents:
        """Return one row of AGENT per report, with the stored sums decayed to its time."""
        values: list[float] = []
        next_serial = self.next_serial
        for report in reports:
            if (row := self.rows.get(report.agent)) is None:
                serial, time, measurement_time = float(next_serial), -math.inf, -math.inf
                sums, next_serial = [0.0] * 4, next_serial + 1
            else:
                time, _, _, _, _, serial, previous_time, measurement_time, *sums = row
                time = max(time, previous_time)
            decay = math.exp(min(time - report.time, 0.0) / ADAPTATION_TIME)
            is_reference = bool(report.sensors) and not any(report.pose.tolist())
            values += report.time, report.complete, is_reference
            values += *method.get_log_odds(report.sensors), serial, time, measurement_time
            values += [decay * value for value in sums]
        return np.array(values, dtype=float).view(AGENT)

    def store_table(
        self, reports: Sequence[Report], agents: Agents, min_time: float
    ) -> "AgentHistory":
        """Return the history with `agents`, and without those last heard before `min_time`."""
        rows = {agent: row for agent, row in self.rows.items() if row[0] > min_time}
        rows.update(zip([report.agent for report in reports], agents.tolist(), strict=True))
        serial = int(max(agents["serial"].tolist(), default=0))
        return AgentHistory(rows, max(self.next_serial, serial + 1))
