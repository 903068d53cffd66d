"""Detection of a CSV file's header, separator and columns."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from cpcore.world.readers.source import attribute_errors, open_bytes
from cpcore.world.readers.units import UNITS, parse_title

# key: (quantity, its space-separated names as `normalize_name` returns them, in order of
# preference). A quantity is a key of UNITS, "number", "text", or "fraction" for a number that
# may be a percentage.
Columns = Mapping[str, tuple[str, str]]

HEAD_SIZE = 1 << 16  # characters that are searched for the header


class Header:
    """The line of a CSV file that has the most names from `columns`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        with (
            attribute_errors(path),
            io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as text,
        ):
            lines = text.read(HEAD_SIZE).split("\n")
        self._names = {
            name: (key, rank, quantity)
            for key, (quantity, names) in columns.items()
            for rank, name in enumerate(names.split())
        }
        _, _, self.row, self.separator = max(
            (
                len({match[0] for match in map(self._match_title, cells) if match}),
                -row,
                row,
                separator,
            )
            for row, line in enumerate(lines[:100])
            for separator in ",;\t| "
            if len(cells := split_cells(line, separator)) > 1 or separator == ","
            if row == 0 or re.search(r"[^\W\d_]", line)
        )
        self.titles = split_cells(lines[self.row], self.separator)
        self.sample = [split_cells(line, self.separator) for line in lines[self.row + 1 :][:200]]
        self.index: dict[str, int] = {}
        self.units: dict[str, str] = {}
        self.duplicate_titles: list[str] = []
        ranks: dict[str, int] = {}
        for index, match in enumerate(map(self._match_title, self.titles)):
            if match and match[1] < ranks.get(match[0], len(self._names)):
                key, ranks[key], self.units[key] = match
                self.index[key] = index
            elif match and match[1:] == (ranks[match[0]], self.units[match[0]]):
                self.duplicate_titles.append(self.titles[index])

    def _match_title(self, title: str) -> tuple[str, int, str] | None:
        for name, unit, is_bracketed in parse_title(title[:100]):
            if name in self._names:
                key, rank, quantity = self._names[name]
                if is_bracketed or not unit or unit in UNITS.get(quantity, ()):
                    return key, rank, unit
        return None


def split_cells(line: str, separator: str) -> list[str]:
    """Split a line into cells. Spaces are separators only in a line that has no others."""
    if separator == " ":
        return line.split() if "\t" not in line and not re.search("[,;|]", line) else []
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
