"""Sources of the reports that the step loop fuses."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from cpcore.datatypes.report import Report
from cpcore.utils.validation import FloatArray
from cpcore.world.detector import AgentVisibility
from cpcore.world.timeline import Frame

# By actor: the pose, its covariance and the speed of a vehicle that localizes itself.
ExternalEstimates = Mapping[str, tuple[FloatArray, FloatArray, float]]


class ReportSet(NamedTuple):
    """One frame's reports for one experimental condition, which `agents` and `noise` label."""

    agents: float  # The agent count, or the penetration rate.
    noise: float
    reports: list[Report]  # As sent, the ego's first.
    visibilities: Sequence[AgentVisibility]  # The agents' true views, for scoring only.


class ReportSource(Protocol):
    def step(self, frame: Frame, external_estimates: ExternalEstimates) -> list[ReportSet]:
        """Advance to the true `frame`, and return the same conditions in the same order."""
