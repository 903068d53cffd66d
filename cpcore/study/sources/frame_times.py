"""The times of a recording's frames, including those that have no row since they are empty."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cpcore.datatypes.report import Agent, Report
from cpcore.utils import validation
from cpcore.utils.timestamps import MAX_CLOCK_SKEW
from cpcore.utils.validation import FloatArray
from cpcore.world.timeline import TIME_TOLERANCE

MIN_FRAME_PERIOD = 0.005  # s; shorter intervals are between the detections of one frame
MAX_FRAME_DURATION = 0.5  # s over which the detections of one frame may be spread
MAX_REPORT_INTERVAL = 1.0  # s, as for CPMs
VARIABLE_RATE_FRACTION = 0.1  # With more long intervals than this, a rate is variable.
MAX_EMPTY_FRAME_COUNT = 10_000  # A longer run of missing frames is a pause in the recording.


def group_frames(detections: pd.DataFrame) -> pd.DataFrame:
    """Return the rows sorted by time, with their frame's latest time and their `age` before it."""
    detections = detections.sort_values("time", kind="stable", ignore_index=True)
    by_agent = detections.groupby("agent", sort=False)
    is_first = by_agent.time.diff().fillna(np.inf) >= MIN_FRAME_PERIOD
    is_first = is_first.where(detections.frame.isna(), by_agent.frame.diff() != 0)
    keys = [detections.agent, is_first.groupby(detections.agent, sort=False).cumsum()]
    times = detections.time.groupby(keys, sort=False).transform("max")
    ages = times - detections.time
    if ages.max() > MAX_FRAME_DURATION:
        raise ValueError(
            f"the detections of agent {detections.agent[ages.idxmax()]!r} from time "
            f"{detections.time[ages.idxmax()]:.3f} form one frame of {ages.max():.3g} s: give each "
            "frame one time, or its own number in a column named frame"
        )
    detections = detections.assign(time=times, age=ages if ages.any() else np.nan)
    return detections.sort_values("time", kind="stable", ignore_index=True)


def estimate_period(times: FloatArray) -> float:
    """Return the interval between sorted `times`, of which many may be missing, or infinity."""
    return float(np.quantile(np.diff(times), 0.25, method="lower")) if len(times) > 1 else np.inf


def fill_gaps(times: FloatArray, frame_numbers: FloatArray) -> FloatArray:
    """Return `times` with an interpolated time for each frame number that is missing."""
    steps = np.diff(frame_numbers)
    steps[~((steps >= 1) & (steps <= MAX_EMPTY_FRAME_COUNT))] = 1
    indices = np.append(0, steps.round().cumsum())
    return np.interp(np.arange(indices[-1] + 1), indices, times)


def add_empty_frames(detections: pd.DataFrame, pose_times: FloatArray | None) -> FloatArray:
    """Return the times of one agent's frames: those with rows, and the empty ones between them.

    A frame is empty if its number is missing, or if a pose falls where a frame is due.
    """
    frames = detections.drop_duplicates("time")
    times, numbers = frames.time.to_numpy(), frames.frame.to_numpy(float)
    if len(times) > 1 and not np.isnan(numbers).any():
        # A detector may have run on every n-th frame only.
        stride = np.gcd.reduce(np.diff(numbers).astype(np.int64)) if len(times) > 10 else 1
        times = fill_gaps(times, numbers / max(stride, 1))
    if pose_times is None or len(pose_times) < 2:
        return times
    pose_period, period = estimate_period(pose_times), estimate_period(times)
    if len(times) < 6:  # Too few to show the detector's rate.
        period = min(period, max(pose_period, 0.1))
    min_interval = max(0.75 * period, period - pose_period / 2)
    bounds = np.concatenate(([-np.inf], times, [np.inf]))
    added = [-np.inf]
    for time, index in zip(pose_times, bounds.searchsorted(pose_times, "right"), strict=True):
        is_due = time - max(bounds[index - 1], added[-1]) >= min_interval
        if is_due and bounds[index] - time >= 0.6 * period:
            added.append(time)
    return np.union1d(times, added[1:])


def _group_by_agent(reports: Iterable[Report]) -> list[list[Report]]:
    """Return the reports of each agent, sorted by time."""
    if not isinstance(reports, Iterable) or isinstance(reports, str):
        raise ValueError(f"reports must be a list of Report, got {type(reports).__name__}")
    groups: dict[Agent, list[Report]] = {}
    for report in reports:
        validation.check_instance("each report", report, Report)
        groups.setdefault(report.agent, []).append(report)
    if not groups:
        raise ValueError("reports must hold at least one Report")
    return [sorted(group, key=lambda report: report.time) for group in groups.values()]


def group_reports_by_frame(
    reports: Iterable[Report], start: float = -np.inf, end: float = np.inf
) -> list[tuple[float, list[Report]]]:
    """Return the time and the current reports of each frame from `start` to `end` (s).

    Frames follow the agent with the most reports, and continue through its gaps.
    """
    groups = _group_by_agent(reports)
    report_times = [np.array([report.time for report in group]) for group in groups]
    frame_times, period = _select_frame_times(report_times, start, end)
    frames: list[list[Report]] = [[] for _ in frame_times]
    tolerance = min(period / 4, MAX_CLOCK_SKEW)
    for group, times in zip(groups, report_times, strict=True):
        distinct = np.unique(times)
        lifetime = _estimate_lifetime(distinct) if len(distinct) > 1 else period
        starts = frame_times.searchsorted(distinct - tolerance)
        stops = frame_times.searchsorted(distinct + max(lifetime, period) - tolerance)
        stops = np.minimum(stops, [*starts[1:], len(frames)])
        for time, span in zip(distinct, map(slice, starts, stops), strict=True):
            for frame in frames[span]:
                frame += group[times.searchsorted(time) : times.searchsorted(time, "right")]
    return list(zip(frame_times.tolist(), frames, strict=True))


def _estimate_lifetime(times: FloatArray) -> float:
    """Return the time (s) for which a report is current, unless the agent's next one comes sooner.

    At a fixed rate it is the period, and a gap is a run of omitted empty frames. An agent with a
    variable rate, such as a CPM sender, reports changes, so its reports last longer.
    """
    period = estimate_period(times)
    is_variable = np.mean(np.diff(times) > 1.5 * period) > VARIABLE_RATE_FRACTION
    return MAX_REPORT_INTERVAL if is_variable else period


def _select_frame_times(
    report_times: list[FloatArray], start: float, end: float
) -> tuple[FloatArray, float]:
    """Return the frame times, and their period (s), which is that of the most frequent agent."""
    first, last = min(t[0] for t in report_times), max(t[-1] for t in report_times)
    times = max(map(np.unique, report_times), key=len)
    period = estimate_period(times) if len(times) > 1 else 0.1
    if max(first, start) > min(last, end) + TIME_TOLERANCE:
        raise ValueError(
            f"reports and labels must overlap in time, but reports run from {first:.3f} to "
            f"{last:.3f} s, and labels from {start:.3f} to {end:.3f} s"
        )
    start, end = max(first, start), min(last, end)
    times = times[(times >= start - TIME_TOLERANCE) & (times <= end + TIME_TOLERANCE)]
    if not len(times) or times[0] - start > 0.9 * period:
        times = np.append(start, times)
    if end - times[-1] > 0.9 * period:
        times = np.append(times, end)
    return fill_gaps(times, times / period), period
