"""Compare a run's datasets with the committed ones, and list the values that differ."""

import io
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

# Processors round differently, and one changed resampling step changes a particle filter's output.
TOLERANCE = 0.005
MAX_LISTED_VARIABLES = 8  # per dataset


class Difference(NamedTuple):
    size: float  # Absolute for values up to 1 and relative above; infinite if not comparable.
    description: str


class Comparison(NamedTuple):
    is_reproduced: bool
    message: str


def compare_variable(new: xr.DataArray, old: xr.DataArray) -> Difference:
    """Return the largest difference between two versions of a variable, with its coordinates."""
    if new.dims != old.dims or new.shape != old.shape:
        return Difference(np.inf, f"had sizes {dict(old.sizes)} and has {dict(new.sizes)}")
    if new.dtype.kind in "biuf" and old.dtype.kind in "biuf":
        new_values, old_values = new.values.astype(float), old.values.astype(float)
        with np.errstate(invalid="ignore"):
            errors = abs(new_values - old_values) / np.maximum(abs(old_values), 1)
        is_equal = np.isclose(new_values, old_values, rtol=0, atol=0, equal_nan=True)
        errors = np.where(is_equal, 0.0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))
    else:
        errors = np.where(new.values == old.values, 0.0, np.inf)
    if not errors.any():
        return Difference(0.0, "is equal")
    count_text = f"{np.count_nonzero(errors > TOLERANCE)} of {errors.size} values differ"
    if {"x", "y"} <= {*new.dims}:  # Rounding can flip a cell on the edge of a shadow.
        return Difference(errors.mean(), f"moved by {errors.mean():.3g} on average ({count_text})")
    index = np.unravel_index(errors.argmax(), errors.shape)
    location = ", ".join(f"{d}={new[d].values[i]}" for d, i in zip(new.dims, index, strict=True))
    before, after = (
        f"{value:.4g}" if isinstance(value, np.floating) else str(value)
        for value in (old.values[index], new.values[index])
    )
    suffix = f" at {location} ({count_text})" if location else ""
    return Difference(errors[index], f"moved from {before} to {after}{suffix}")


def compare_datasets(new: xr.Dataset, old: xr.Dataset) -> Iterator[Difference]:
    """Yield one difference per variable, except for those with the attribute `varies`."""
    for name in dict.fromkeys([*new.variables, *old.variables]):
        if name not in old.variables:
            yield Difference(np.inf, f"{name} is new")
        elif name not in new.variables:
            yield Difference(np.inf, f"{name} is missing")
        elif not new[name].attrs.get("varies"):
            size, description = compare_variable(new[name], old[name])
            yield Difference(size, f"{name} {description}")


def read_committed_file(repository: Path, path: Path) -> bytes:
    """Return the contents at git's HEAD, or on disk without git. A new file gives no bytes."""
    if (repository / ".git").exists():
        command = ["git", "show", f"HEAD:{path.as_posix()}"]
        return subprocess.run(command, cwd=repository, capture_output=True).stdout
    return (repository / path).read_bytes() if (repository / path).exists() else b""


def is_unmodified(repository: Path, path: Path) -> bool:
    """Return whether `path` exists in the working tree with its committed contents."""
    file = repository / path
    return file.exists() and file.read_bytes() == read_committed_file(repository, path)


def compare_run(run_directory: Path, repository: Path) -> Comparison:
    """Compare every netCDF file under `run_directory` with its version in `repository`."""
    reference = "committed" if (repository / ".git").exists() else "previously stored"
    paths = sorted(path.relative_to(run_directory) for path in run_directory.rglob("*.nc"))
    max_size, lines = 0.0, []
    for path in paths:
        if not (contents := read_committed_file(repository, path)):
            lines.append(f"{path} is new")
            continue
        sources = run_directory / path, io.BytesIO(contents)
        new, old = (xr.load_dataset(s, engine="h5netcdf", decode_timedelta=False) for s in sources)
        differences = sorted(compare_datasets(new, old), reverse=True)
        max_size = max([max_size, *(difference.size for difference in differences)])
        moved = [description for size, description in differences if size > TOLERANCE]
        lines += [f"{path}: {description}" for description in moved[:MAX_LISTED_VARIABLES]]
        if remaining := moved[MAX_LISTED_VARIABLES:]:
            lines.append(f"{path}: also {', '.join(text.split()[0] for text in remaining)}")
    if lines:
        heading = f"The {reference} numbers were NOT reproduced:"
        return Comparison(False, "\n    ".join([heading, *lines]))
    if not paths:
        return Comparison(True, "This run stored no dataset to compare.")
    accuracy = f"to within {max_size:.1g}" if max_size else "exactly"
    message = f"The {reference} numbers were reproduced {accuracy} ({len(paths)} datasets)."
    return Comparison(True, message)
