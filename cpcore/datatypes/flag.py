"""A warning about the reports of one agent."""

from dataclasses import dataclass

from cpcore.datatypes.report import Agent


@dataclass(frozen=True)
class Flag:
    """A likely fault of `agent`. `kind` is "localization", "frozen", "outside_fov" or "conflict".

    `reason` is a clause in English. It names no agent, so a display may relabel the agents.
    """

    agent: Agent
    kind: str
    reason: str
