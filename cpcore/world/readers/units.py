"""Column names and the units written into them, such as "Speed (km/h)" or "timestamp_ms"."""

import math
import re
import unicodedata

UNIT_SPELLINGS = {  # quantity: {spellings: size in SI units}
    "length": {
        "m meter meters metre metres": 1.0,
        "cm": 0.01,
        "mm": 0.001,
        "km": 1000.0,
        "ft feet": 0.3048,
    },
    "time": {
        "s sec secs second seconds": 1.0,
        "ms msec millis milliseconds": 1e-3,
        "us μs usec micros microseconds": 1e-6,
        "ns nsec nanos nanoseconds": 1e-9,
        "min minutes": 60.0,
    },
    "angle": {"rad rads radian radians": 1.0, "deg degs degree degrees °": math.pi / 180},
    "speed": {
        "ms mps ms1 msec": 1.0,
        "kmh kph kmph": 1 / 3.6,
        "mph": 0.44704,
        "fts fps": 0.3048,
        "cms": 0.01,
        "kn kt knots": 1852 / 3600,
    },
}
UNITS = {
    quantity: {word: size for words, size in spellings.items() for word in words.split()}
    for quantity, spellings in UNIT_SPELLINGS.items()
}


def normalize_name(text: str) -> str:
    """Return the letters and digits in lower case, so that "Track ID" equals "track_id"."""
    return re.sub(r"[^\w°]|_", "", unicodedata.normalize("NFKC", text).casefold())


def parse_title(title: str) -> list[tuple[str, str, bool]]:
    """Return each split of a column's title into (name, unit, whether the unit is bracketed)."""
    if bracketed := re.fullmatch(r"(.+?)[(\[](.*)[)\]]\s*", title):
        return [
            (normalize_name(title), "", False),
            (normalize_name(bracketed[1]), normalize_name(bracketed[2]), True),
        ]
    split_indices = [match.start() for match in re.finditer(r"[\W_]|(?<=[a-z])[A-Z]", title)][-3:]
    split_indices += [
        index for index in (len(title) - 2, len(title) - 3) if index >= 3
    ]  # As in TIMEMS.
    return [
        (normalize_name(title[:index]), normalize_name(title[index:]), False)
        for index in (len(title), *split_indices)
    ]
