"""A CSV reader that tolerates any separator, letter case, title rows and decimal mark."""

import io
import re
import unicodedata
import warnings
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from cpcore.utils.files import PathLike
from cpcore.utils.validation import FloatArray
from cpcore.world.readers.header import HEAD_SIZE, Columns, Header, split_cells
from cpcore.world.readers.source import FileError, attribute_errors, open_bytes
from cpcore.world.readers.timestamps import parse_times
from cpcore.world.readers.units import UNITS, normalize_name

TOTAL_ROW_PATTERN = r"(?i)\n[ \t\",;|]*(grand total|total|sum|average|mean):?[ \t\",;|].*\W*$"
MISSING_VALUES = ("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "-")


class Table:
    """The requested `columns` of a CSV file, in SI units. Errors name the file, line and column."""

    def __init__(self, path: PathLike, columns: Columns, required: tuple[str, ...] = ()) -> None:
        self.path, self._columns = Path(path), columns
        header = self._header = Header(self.path, columns)
        for key in required:
            if key not in header.index:
                raise FileError(
                    f"{path}: line {header.row + 1} has no column for {key}, such as "
                    f"{', '.join(columns[key][1].split()[:4])}; "
                    f"it is {header.separator.join(header.titles)[:200]!r}"
                )
        if header.duplicate_titles:
            raise FileError(
                f"{path}: line {header.row + 1} has {header.duplicate_titles[0]!r} twice"
            )
        self._numeric_indices = {
            k: index for k, index in header.index.items() if columns[k][0] != "text"
        }
        self._skipped_lines = header.row + 1 + self._read_units_row()
        cells = "\n".join(
            row[index]
            for row in header.sample
            for index in self._numeric_indices.values()
            if index < len(row) and ":" not in row[index]
        )
        commas, points = (len(re.findall(rf"(?m)\d[{m}]\d+([eE]\S+)? *$", cells)) for m in ",.")
        has_decimal_comma = commas > points or (commas == points and header.separator == ";")
        if header.separator == ",":  # In quotes, "1,234" may still have a thousands separator.
            has_decimal_comma = not points and bool(re.search(r"(?m)\d,(\d\d?|\d{4,}) *$", cells))
        self._decimal = "," if has_decimal_comma else "."
        with attribute_errors(self.path):
            self._frame = self._read_frame()

    def _read_units_row(self) -> bool:
        """Read the units from the row below the header, and return whether it is a units row."""
        row = self._header.sample[0] if self._header.sample else []
        units = {
            key: normalize_name(row[index])
            for key, index in self._numeric_indices.items()
            if index < len(row)
        }
        known = {k: u for k, u in units.items() if u in UNITS.get(self._columns[k][0], ())}
        is_unitless = "-" in row and not any(map(normalize_name, row))
        if not (known or is_unitless) or any(unit[:1].isdigit() for unit in units.values()):
            return False
        self._header.units |= {key: unit for key, unit in units.items() if unit}
        return True

    def _read_frame(self) -> pd.DataFrame:
        header, count = self._header, len(self._header.titles)
        # Unused columns are read too (one byte each), so that rows with extra cells are detected.
        types = dict.fromkeys(range(count), "S1") | dict.fromkeys([count], "category")
        types |= dict.fromkeys(header.index.values(), "category")
        with warnings.catch_warnings(action="ignore"), open_bytes(self.path) as file:
            text = io.TextIOWrapper(file, encoding="utf-8-sig")
            for _ in range(self._skipped_lines):
                text.readline()
            rows = RowStream(text, self._skipped_lines)
            frame = pd.read_csv(
                rows,
                sep=r"\s+" if header.separator == " " else header.separator,
                decimal=self._decimal,
                names=range(count + 1),
                dtype={
                    index: kind
                    for index, kind in types.items()
                    if index not in self._numeric_indices.values()
                },
                keep_default_na=False,
                na_values={
                    index: MISSING_VALUES if index in self._numeric_indices.values() else [""]
                    for index in types
                },
                skiprows=self._skipped_lines,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
        if not isinstance(frame.index, pd.RangeIndex) or frame[count].notna().any():
            row = frame[count].notna().argmax() if isinstance(frame.index, pd.RangeIndex) else 0
            raise ValueError(
                f"line {self._skipped_lines + row + 1} has more cells than the header's {count}"
            )
        named_titles = "\n".join(header.titles).rstrip().split("\n")
        last_cells = split_cells(rows.tail.rpartition("\n")[2], header.separator)
        if any(map(str.strip, last_cells)) and len(last_cells) < len(named_titles):
            raise ValueError(
                f"the file is truncated: line {self._skipped_lines + len(frame)} ends after "
                f"{len(last_cells)} of {count} cells"
            )
        if total := re.search(TOTAL_ROW_PATTERN, rows.tail):
            raise ValueError(f"the table ends with a {total[1]!r} row: remove it")
        frame = frame[list(header.index.values())].set_axis(list(header.index), axis=1)
        return self._drop_repeated_headers(frame.dropna(how="all"))

    def _drop_repeated_headers(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Remove the copies of the header that concatenating files leaves."""
        if any(frame[key].dtype.kind in "fiu" for key in frame):
            return frame
        titles = [self._header.titles[index] for index in self._header.index.values()]
        frame = frame[~frame.eq(titles).all(axis=1)]
        return frame.assign(
            **{k: frame[k].cat.remove_unused_categories() for k in frame.select_dtypes("category")}
        )

    def __contains__(self, key: str) -> bool:
        return key in self._frame

    def __len__(self) -> int:
        return len(self._frame)

    def get_title(self, key: str) -> str:
        """Return the title of column `key` as spelled in the file."""
        return self._header.titles[self._header.index[key]].strip()

    def get_unit(self, key: str) -> str:
        """Return the unit that the file states for column `key`, or ""."""
        return self._header.units.get(key, "")

    def reject_cell(self, key: str, rows: np.ndarray, problem: str) -> NoReturn:
        """Raise a FileError about the first cell of column `key` in the mask `rows`."""
        row = int(rows.argmax())
        value, line = self._frame[key].iloc[row], self._frame.index[row] + self._skipped_lines + 1
        description = "empty or NaN" if pd.isna(value) else repr(str(value)[:60])
        raise FileError(
            f"{self.path}: line {line}: {self.get_title(key)} is {description}, {problem}"
        )

    def read_labels(self, key: str, required: bool = False) -> pd.Categorical:
        """Return a text column. Empty cells and an absent column give ""."""
        if key not in self:
            return pd.Categorical.from_codes(np.zeros(len(self), dtype=np.int8), [""])
        column = self._frame[key].array
        normalized = [
            " ".join(unicodedata.normalize("NFC", str(c)).replace("\0", " ").split())
            for c in column.categories
        ]
        codes, names = pd.factorize(np.array([*normalized, ""], dtype=object))
        labels = pd.Categorical.from_codes(codes[column.codes], names)
        if required and (is_empty := labels == "").any():
            self.reject_cell(key, is_empty, "but every row needs one")
        return labels

    def read_ids(self, key: str) -> pd.Categorical:
        """Return a required column of ids. If all are integers, 12.0 becomes 12."""
        labels = self.read_labels(key, required=True)
        if not all(re.fullmatch(r"(\d+(\.0+)?)?", name) for name in labels.categories):
            return labels
        codes, names = pd.factorize(labels.categories.str.replace(r"\.0+$", "", regex=True))
        return pd.Categorical.from_codes(codes[labels.codes], names)

    def read_numbers(self, key: str, required: bool = False) -> FloatArray:
        """Return a column in SI units. Empty cells and an absent column give NaN.

        A time may also be a date, which gives Unix time, or a clock time, HH:MM:SS.
        """
        if key not in self:
            return np.full(len(self), np.nan)
        column, quantity = self._frame[key], self._columns[key][0]
        is_percentage = np.full(len(self), quantity == "fraction" and "%" in self.get_title(key))
        if column.dtype.kind in "fiu":
            values = column.to_numpy(dtype=float, copy=True)
        else:
            codes, distinct = pd.factorize(column)
            cells = pd.Series([*map(self._normalize_cell, distinct), ""], dtype=object)
            is_present = ~cells.isin(MISSING_VALUES).to_numpy()
            if quantity == "time" and is_present.any() and ":" in str(cells[is_present].iloc[0]):
                values = np.full(len(cells), np.nan)
                values[is_present] = parse_times(list(map(str, cells[is_present])))
                problem = "not seconds, HH:MM:SS or an unambiguous date like 2024-01-31T12:00:00.1"
                quantity = "number"
            else:
                if quantity == "fraction":
                    is_percentage |= cells.astype(str).str.endswith("%").to_numpy(bool)[codes]
                    cells = cells.replace(r" *%$", "", regex=True)
                values = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float)
                problem = f"not a number like -1234{self._decimal}5, with no thousands separator"
            if (is_invalid := (np.isnan(values) & is_present)[codes]).any():
                self.reject_cell(key, is_invalid, problem)
            values = values[codes]
        if (is_invalid := ~np.isfinite(values) if required else np.isinf(values)).any():
            self.reject_cell(key, is_invalid, "but must be a finite number")
        values[is_percentage] /= 100
        if quantity in UNITS and (unit := self.get_unit(key)):
            if unit not in UNITS[quantity]:
                known = ", ".join(dict.fromkeys(UNITS[quantity]))
                raise FileError(
                    f"{self.path}: column {self.get_title(key)!r} is in {unit!r}, but a {quantity} "
                    f"must be in one of {known}"
                )
            size = UNITS[quantity][unit]
            values = values / (1 / size)  # 300 / 1000 is 0.3, unlike 300 * 0.001.
        return values

    def _normalize_cell(self, cell: object) -> object:
        if not isinstance(cell, str):
            return str(cell) if isinstance(cell, bool | np.bool_) else cell
        cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
        cell = re.sub(r"(?<=\d) (?=\d{3}\b)", "", cell)
        if self._decimal == ",":  # A point is then a thousands separator, or a typing error.
            return (cell if ":" in cell else cell.replace(".", "?")).replace(",", ".")
        return cell


class RowStream(io.TextIOBase):
    """A stream of `skipped_lines` empty lines, then `text`, so that pandas keeps line numbers.

    `tail` holds the last characters that were read.
    """

    def __init__(self, text: io.TextIOBase, skipped_lines: int) -> None:
        self._text, self._prefix, self.tail = text, "\n" * skipped_lines, ""

    def read(self, size: int | None = -1) -> str:
        chunk, self._prefix = self._prefix + self._text.read(-1 if size is None else size), ""
        self.tail = (self.tail + chunk[-HEAD_SIZE:])[-HEAD_SIZE:]
        return chunk
