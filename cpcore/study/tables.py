"""Means and intervals over seeds, and tables for a spreadsheet or a manuscript."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from cpcore.utils import validation
from cpcore.utils.files import PathLike, write_atomically

LABELS = {
    "fusion": "Method",
    "agents": "Agents",
    "noise": "GNSS noise σ (m)",
    "latency": "Latency (s)",
    "jitter": "Jitter (s)",
    "gnss_correlation_time": "GNSS correlation time",
    "loss": "Message loss rate",
    "penetration_rate": "Penetration rate",
    "radio_range": "Radio range (m)",
    "occupied_recall": "Occupied-cell recall",
    "occupied_precision": "Occupied-cell precision",
    "free_recall": "Free-cell recall",
    "free_precision": "Free-cell precision",
    "grid_recall": "Whole-grid recall",
    "grid_f1": "Whole-grid F1",
    "others_recall": "Recall without the agents' own boxes",
    "undecided": "Fraction of cells at 0.5",
    "pose_rmse": "Position RMSE (m)",
    "ap_50": "AP at IoU 0.5",
    "ap_70": "AP at IoU 0.7",
    "hota": "HOTA",
    "mota": "MOTA",
    "gospa": "GOSPA (m)",
    "id_switches": "Identity switches",
}
_LATEX_ESCAPES = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, a bracket would be read as the last line break's option.
    "*": "{*}",
    "±": r"$\pm$",
    "σ": r"$\sigma$",
    "−": "$-$",
}


def get_label(values: xr.DataArray) -> str:
    """Return the display name of a variable or dimension, with its unit."""
    name, unit = str(values.name or "value"), values.attrs.get("units")
    label = name.replace("_", " ")
    return LABELS.get(name) or label[0].upper() + label[1:] + (f" ({unit})" if unit else "")


def get_variable(table: xr.Dataset, name: str) -> xr.DataArray:
    """Return one variable of a result, or raise an error that lists its variables."""
    if not isinstance(table, xr.Dataset):
        raise ValueError(f"table must be an xarray Dataset, got {type(table).__name__}")
    if name not in table.data_vars:
        raise ValueError(f"there is no {name!r} here, only {', '.join(map(str, table.data_vars))}")
    return table[name]


def compute_confidence_interval(
    values: xr.DataArray,
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """Return the mean over seeds and its 95% Student's t interval as (mean, low, high).

    Seeds that gave NaN are excluded, and fewer than two seeds give NaN bounds.
    """
    from scipy.special import stdtrit

    values = values if "seed" in values.dims else values.expand_dims("seed")
    seed_count = values.count("seed")
    mean = values.sum("seed") / seed_count.where(seed_count > 0)
    degrees_of_freedom = (seed_count - 1).where(seed_count > 1)
    half_width = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(
        ((values - mean) ** 2).sum("seed") / degrees_of_freedom / seed_count
    )
    return mean, mean - half_width, mean + half_width


def summary(table: xr.Dataset, names: str | Sequence[str] | None = None) -> pd.DataFrame:
    """Return one row per configuration: the means, and their intervals' half-widths as `_ci95`."""
    columns: dict[str, xr.DataArray] = {}
    for name in map(str, table.data_vars) if names is None else validation.to_tuple(names):
        mean, _, high = compute_confidence_interval(get_variable(table, name))
        columns |= {name: mean, f"{name}_ci95": high - mean}
    dataset = xr.Dataset(columns).reset_coords(drop=True)
    if not dataset.dims:
        return dataset.expand_dims("row").to_dataframe().reset_index(drop=True)
    return dataset.to_dataframe([d for d in table.dims if d in dataset.dims]).reset_index()


def readable(table: xr.Dataset, names: str | Sequence[str], digits: int = 3) -> pd.DataFrame:
    """Return `summary` as text, such as "0.862 ± 0.004", with display names as headings."""
    names = validation.to_tuple(names)
    rows = summary(table, names)
    swept_dimensions = [d for d in rows if d in table.dims and table.sizes[d] > 1]
    columns = {get_label(table[d]): rows[d].map(format_value) for d in swept_dimensions}
    for name in names:
        pairs = zip(rows[name], rows[f"{name}_ci95"], strict=True)
        columns[get_label(table[name])] = [format_plus_minus(*pair, digits) for pair in pairs]
    return pd.DataFrame(columns)


def format_value(value: object) -> str:
    """Format a coordinate value without floating-point rounding artifacts."""
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_agent_count(agents: int) -> str:
    """Format an agent count for a title or a legend."""
    return "ego only" if agents == 1 else f"{agents} agents"


def format_plus_minus(mean: float, half_width: float, digits: int = 3) -> str:
    """Format a mean and its interval's half-width, omitting what is NaN."""
    if np.isnan(mean):
        return "n/a"
    return f"{mean:.{digits}f}" + ("" if np.isnan(half_width) else f" ± {half_width:.{digits}f}")


def estimate(values: xr.DataArray, digits: int = 3) -> str:
    """Format the mean of `values` over seeds, with the half-width of its 95% interval."""
    mean, _, high = map(float, compute_confidence_interval(values))
    return format_plus_minus(mean, high - mean, digits)


def escape_markdown(value: object) -> str:
    """Escape `value` so that Markdown renders it literally."""
    return re.sub(r"[\\|*_$<`\[]", r"\\\g<0>", _format_single_line(value))


def format_markdown(rows: pd.DataFrame) -> str:
    """Format a Markdown table, padded so that it also aligns in a terminal."""
    columns = [
        [escape_markdown(name), "---", *map(escape_markdown, values)]
        for name, values in rows.items()
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def format_latex(rows: pd.DataFrame) -> str:
    """Format a `tabular` environment for the booktabs package."""
    header, *body = (
        " & ".join(
            _format_single_line(cell).translate(str.maketrans(_LATEX_ESCAPES)) for cell in line
        )
        + r" \\"
        for line in [rows.columns, *rows.values]
    )
    opening = rf"\begin{{tabular}}{{{'l' * rows.shape[1]}}}"
    lines = [opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def export(rows: pd.DataFrame, path: PathLike) -> None:
    """Write a table as `.csv` or `.tex`."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tex"):
        raise ValueError(f"path must end in .csv or .tex, got {str(path)!r}")
    with write_atomically(path) as temporary_path:
        if suffix == ".tex":
            temporary_path.write_text(format_latex(rows), encoding="utf-8")
        else:
            rows.map(_escape_formula).rename(columns=_escape_formula).to_csv(
                temporary_path, index=False, float_format="%.6g"
            )


def _format_single_line(cell: object) -> str:
    return " ".join(format_value(cell).split())


def _escape_formula(cell: object) -> object:
    """Prevent a spreadsheet from evaluating a label as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith((*"=+-@\t\r",)) else cell
