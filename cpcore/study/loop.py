"""The one step loop: get a frame's reports from a source, transmit them, fuse them and score."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from numpy.typing import ArrayLike

from cpcore.datatypes.grid import Grid
from cpcore.datatypes.method import NAMED_METHODS, CustomMethod, Method
from cpcore.datatypes.report import Report
from cpcore.perception.pipeline import fuse
from cpcore.perception.result import Fused
from cpcore.study.arguments import FusionSpec, resolve_methods
from cpcore.study.link import Link, create_link
from cpcore.study.metrics.cells import GroundTruth
from cpcore.study.settings import Settings, resolve_settings
from cpcore.study.sources import ExternalEstimates, ReportSource
from cpcore.utils import validation
from cpcore.utils.validation import FloatArray
from cpcore.world.timeline import Frame


@dataclass(eq=False)
class Outcome:
    """One frame for one method, agent set and noise level. It is fused on first use."""

    fusion: str
    agents: float  # The agent count, or the penetration rate.
    noise: float
    frame: Frame
    reports: list[Report]  # As received by the ego.
    method: Method | CustomMethod
    world_truth: GroundTruth  # In the world frame, whatever `Settings.frame` is.
    _is_ego_frame: bool
    _previous: Fused | None

    @cached_property
    def fused(self) -> Fused:
        previous, self._previous, truth = self._previous, None, self.world_truth
        return fuse(
            truth.grid, self.reports, self.method, previous, truth.obstacles, self.frame.time
        )

    @cached_property
    def truth(self) -> GroundTruth:
        """The ground truth in the frame in which the result is scored."""
        truth = self.world_truth
        return truth.align_to_ego(self.fused.poses) if self._is_ego_frame else truth

    def compute_counts(self) -> FloatArray:
        """Return the `cells.COUNTS`, which `cells.compute_metrics` turns into scores."""
        return self.truth.compute_counts(self.fused.probability, self.fused.poses)


class Loop:
    """Steps through frames in time order, for every method and every condition of `source`.

    `link` is applied to the reports that the channel of `settings` delivers. Without
    `persistent_ids`, a method that needs no previous result is fused only if it is read.
    """

    def __init__(
        self,
        grid: Grid,
        obstacles: ArrayLike,
        source: ReportSource,
        *,
        fusion: FusionSpec = "paper",
        seed: int = 0,
        settings: Settings | None = None,
        link: Link | None = None,
        persistent_ids: bool = True,
    ) -> None:
        self.settings = resolve_settings(settings)
        validation.check_instance("grid", grid, Grid)
        self.grid, self.obstacles = grid, validation.check_obstacles("obstacles", obstacles)
        self.source, self.methods = source, resolve_methods(fusion)
        self._seed, self._custom_link, self.persistent_ids = seed, link, persistent_ids
        self._links: dict[tuple[float, float], Link | None] = {}
        self._previous: dict[tuple[str, float, float], Fused] = {}

    def step(
        self, frame: Frame, external_estimates: ExternalEstimates | None = None
    ) -> list[Outcome]:
        """Advance by one frame. The outcomes are ordered by agent set, noise level and method."""
        outcomes, is_ego_frame = [], self.settings.frame == "ego"
        truth = None
        for agents, noise, sent, visibilities in self.source.step(frame, external_estimates or {}):
            if (
                truth is None or truth.visibilities is not visibilities
            ):  # Noise levels share one truth.
                truth = GroundTruth(
                    self.grid, frame.boxes, self.obstacles, visibilities, frame.heights
                )
            link = self._get_link(agents, noise)
            reports = link(sent, frame.time) if link is not None and sent else sent
            for name, method in self.methods.items():
                key = name, agents, noise
                previous = self._previous.get(key)
                outcome = Outcome(*key, frame, reports, method, truth, is_ego_frame, previous)
                if self.persistent_ids or not is_plain_method(method):
                    self._previous[key] = outcome.fused
                outcomes.append(outcome)
        return outcomes

    def _get_link(self, agents: float, noise: float) -> Link | None:
        if (agents, noise) not in self._links:
            max_age = max(
                (method if isinstance(method, Method) else NAMED_METHODS["paper"]).max_age
                for method in self.methods.values()
            )
            link = create_link(self.settings, self._seed, max_age, self._custom_link)
            self._links[agents, noise] = link
        return self._links[agents, noise]

    def get_link_counts(self, agents: float, noise: float) -> Counter[str]:
        """Return the running totals of the link of one agent set and noise level."""
        return Counter(getattr(self._get_link(agents, noise), "counts", {}))


def is_plain_method(method: Method | CustomMethod) -> bool:
    return isinstance(method, Method) and method.is_plain
