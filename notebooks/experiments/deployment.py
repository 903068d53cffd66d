"""Measurements for the deployment notebook: unobserved road users and channel load."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from cpcore import cpm
from cpcore.datatypes.report import Agent
from cpcore.study.link import DEFAULT_ORIGIN
from cpcore.study.loop import Outcome
from cpcore.study.scenario import Scenario
from cpcore.study.settings import Settings
from cpcore.world.timeline import FRAME_RATE

BIN_SIZE = 2.0  # m, of the map of unobserved road users


def count_unobserved_road_users(
    scenario: Scenario, settings: Settings, penetration_rate: float, seed: int
) -> xr.Dataset:
    """Count the road users per map bin, and those that are neither connected nor detectable."""
    settings = replace(settings, window=1, run_in=0.0, warm_up=0.0)  # Visibility has no state.
    positions, is_unobserved = [], []
    for _, steps in scenario.iterate_windows(0, seed, settings, penetration_rate=penetration_rate):
        ((outcome,),) = steps
        is_observed = np.isin(
            outcome.frame.actors, [view.agent for view in outcome.truth.visibilities]
        )
        for view in outcome.truth.visibilities:
            is_observed |= view.visible_fractions > settings.min_visible
        positions.append(outcome.frame.boxes[:, :2])
        is_unobserved.append(~is_observed)
    grid, (x, y) = scenario.grid, np.concatenate(positions).T
    bin_count, extent = round(grid.size / BIN_SIZE), (grid.extent[2:], grid.extent[:2])
    counts = {
        name: (("y", "x"), np.histogram2d(y, x, bin_count, extent, weights=weights)[0])
        for name, weights in (("present", None), ("unobserved", np.concatenate(is_unobserved)))
    }
    bins = replace(grid, cells=bin_count)
    return xr.Dataset(counts, {"y": bins.y, "x": bins.x})


def measure_channel_load(
    scenario: Scenario, settings: Settings, penetration_rates: Sequence[float], seed: int
) -> xr.Dataset:
    """Return the CPM payload that all stations send under the ETSI generation rules, per rate."""
    settings = replace(settings, run_in=0.0)
    windows = scenario.iterate_windows(0, seed, settings, penetration_rate=penetration_rates)
    origin = (*DEFAULT_ORIGIN, *scenario.grid.center)
    totals = [counts for _, steps in windows for counts in _count_messages(steps, origin)]
    messages, byte_counts = FRAME_RATE * np.mean(totals, axis=0).T
    variables = {
        "channel_load": ("penetration_rate", byte_counts * 8 / 1000, {"units": "kbit/s"}),
        "message_rate": ("penetration_rate", messages, {"units": "1/s"}),
    }
    return xr.Dataset(variables, {"penetration_rate": list(penetration_rates)})


def _count_messages(steps: Iterator[list[Outcome]], origin: tuple) -> Iterator[np.ndarray]:
    """Yield the (messages, bytes) of each frame and rate, after the senders' first messages."""
    senders: dict[Agent, cpm.Sender] = {}
    for step, outcomes in enumerate(steps):
        sizes = {}
        for agent, report in {r.agent: r for outcome in outcomes for r in outcome.reports}.items():
            senders[agent] = senders.get(agent) or cpm.Sender(origin=origin)
            messages = senders[agent].send(report)
            sizes[agent] = np.array([len(messages), sum(map(len, messages))])
        if step:  # A sender's first message has every object, which overstates the load.
            yield np.array(
                [sum((sizes[r.agent] for r in o.reports), np.zeros(2)) for o in outcomes]
            )


def find_required_rate(awareness: xr.DataArray, target: float) -> float:
    """Return the lowest rate at which the interpolated `awareness` reaches `target`, or NaN."""
    awareness = awareness.sortby("penetration_rate")
    rates, values = awareness.penetration_rate.values, awareness.values
    if not (values >= target).any():
        return np.nan
    index = int((values >= target).argmax())
    segment = slice(max(index - 1, 0), index + 1)
    return float(np.interp(target, values[segment], rates[segment]))
