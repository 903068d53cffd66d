"""Dates and clock times in text, as loggers and spreadsheets write them."""

import re

import numpy as np
import pandas as pd

from cpcore.utils.validation import FloatArray

# Formats other than ISO 8601. The date has a four-digit year, and precedes any clock time.
LOCAL_DATE = re.compile(r"\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d{4}\b")
LOCAL_DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"),
)


def parse_clock_time(text: str) -> float:
    """Convert [days:]HH:MM:SS to seconds. Any other text gives NaN."""
    if not (parts := re.fullmatch(r"(?:(\d+):)?(\d+):(\d\d):(\d\d(?:\.\d*)?)", text)):
        return np.nan
    days, hours, minutes, seconds = map(float, parts.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def parse_times(texts: list[str]) -> FloatArray:
    """Convert a column of clock times to seconds, or one of dates as `parse_dates` does."""
    if np.isnan(parse_clock_time(texts[0])):
        return parse_dates(texts)
    hours = (values := np.array([parse_clock_time(text) for text in texts])) / 3600
    if hours.min() < 1 and 23 < hours.max() < 24 and not (np.abs(hours - 12) < 1).any():
        values[hours < 12] += 86400  # The recording runs past midnight.
    return values


def parse_dates(texts: list[str]) -> FloatArray:
    """Convert dates, with optional clock times, to Unix time. Without an offset they are UTC.

    Invalid text gives NaN, as do dates whose day and month could be swapped.
    """
    if texts and LOCAL_DATE.match(texts[0]):
        texts = _convert_to_iso(texts)
    dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    return np.array((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(seconds=1))


def _convert_to_iso(texts: list[str]) -> list[str]:
    """Rewrite the dates in `texts` as ISO 8601 if the column has exactly one interpretation."""
    distinct = sorted({match[0] for match in map(LOCAL_DATE.match, texts) if match})
    parsed = [pd.to_datetime(distinct, format=f, errors="coerce") for f in LOCAL_DATE_FORMATS]
    candidates = {tuple(dates.strftime("%Y-%m-%d")) for dates in parsed if dates.notna().all()}
    if len(candidates) != 1:
        return texts
    iso_dates = dict(zip(distinct, candidates.pop(), strict=True))
    return [LOCAL_DATE.sub(lambda m: iso_dates.get(m[0], m[0]), text, count=1) for text in texts]
