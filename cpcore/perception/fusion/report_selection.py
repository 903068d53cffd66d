"""Selection of the reports to fuse: the latest of each agent, if its timestamp is plausible."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

import numpy as np

from cpcore.datatypes.report import PER_OBJECT_FIELDS, Agent, Report
from cpcore.utils import validation
from cpcore.utils.timestamps import MAX_CLOCK_SKEW, TIME_EPSILON


def select_latest_reports(
    reports: Iterable[Report], time: float | None, max_age: float, expected: float | None = None
) -> tuple[list[Report], float, int]:
    """Return one report per agent in order of arrival, the time of fusion, and the dropped count.

    `time` defaults to the latest timestamp of the largest group of agents within `max_age` of each
    other, so that one faulty clock does not expire the other reports. Between groups of equal size
    the one nearest to `expected` is used, or else the latest.
    """
    if isinstance(reports, Report) or not isinstance(reports, Iterable):
        raise ValueError(f"reports must be a list of Report, got {type(reports).__name__}")
    reports = list(reports)
    for report in reports:
        if not isinstance(report, Report):
            raise ValueError(f"reports must all be Report, got {type(report).__name__}")
    if time is not None:
        time = validation.check_number("time", time)
    else:
        time = _find_consensus_time(reports, max_age, expected)

    segments: dict[Agent, list[Report]] = {}
    min_time, max_time, dropped_count = time - max_age - TIME_EPSILON, time + MAX_CLOCK_SKEW, 0
    for report in reports:
        if not min_time <= report.time <= max_time:
            dropped_count += 1
        elif (latest := segments.get(report.agent)) is None or latest[0].time < report.time:
            segments[report.agent] = [report]
        elif latest[0].time == report.time:
            latest.append(report)
    selected = [each[0] if len(each) == 1 else merge_segments(each) for each in segments.values()]
    return selected, time, dropped_count


def _find_consensus_time(reports: list[Report], max_age: float, expected: float | None) -> float:
    times = [report.time for report in reports] or [expected or 0.0]
    if max(times) - min(times) <= max_age:
        return max(times)
    ordered = sorted(reports, key=lambda report: report.time)
    times.sort()

    def rank_candidate(time: float) -> tuple[int, float]:
        fresh = ordered[bisect_left(times, time - max_age) : bisect_right(times, time)]
        deviation = 0.0 if expected is None else max(abs(time - expected), max_age)
        return len({report.agent for report in fresh}), -deviation

    latest_times = {report.agent: report.time for report in ordered}
    return max(sorted(set(latest_times.values()), reverse=True), key=rank_candidate)


def merge_segments(segments: list[Report]) -> Report:
    """Merge the duplicates and segments of one agent's report, independently of their order."""
    segments = sorted(segments, key=lambda segment: (segment.packed, segment.covariance.tobytes()))
    nonempty = [segment for segment in segments if len(segment.objects)] or segments[:1]
    arrays = dict.fromkeys(PER_OBJECT_FIELDS)
    for name in PER_OBJECT_FIELDS:
        if all(getattr(segment, name) is not None for segment in nonempty):
            arrays[name] = np.concatenate([getattr(segment, name) for segment in nonempty])
    merged = segments[0].replace_unchecked(
        sensors=tuple(dict.fromkeys(sensor for segment in segments for sensor in segment.sensors)),
        size=next((each.size for each in segments if each.size is not None), None),
        velocity=next((each.velocity for each in segments if each.velocity is not None), None),
        complete=any(segment.complete for segment in segments),
        **arrays,
    )
    return merged.select(np.sort(np.unique(merged.objects, axis=0, return_index=True)[1]))
