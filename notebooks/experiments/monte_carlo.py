"""Repeat a measurement over seeds, on every core."""

from collections.abc import Callable
from functools import partial
from typing import Any

import xarray as xr

from cpcore.utils import validation
from cpcore.utils.parallel import map_on_processes
from experiments.case_study import CaseStudy

FIRST_SEED = 1000  # The methods were developed on seeds below this.


def get_evaluation_seeds(seeds: int) -> list[int]:
    """Return `seeds` seeds on which no method was tuned."""
    return list(range(FIRST_SEED, FIRST_SEED + validation.check_integer("seeds", seeds, 1)))


def measure_over_seeds(
    measure: Callable[..., xr.Dataset],
    case: CaseStudy,
    seeds: int,
    workers: int | None = None,
    **options: Any,
) -> xr.Dataset:
    """Stack `measure(case, seed, **options)` along a `seed` dimension."""
    keys = get_evaluation_seeds(seeds)
    results = dict(map_on_processes(partial(measure, **options), case, keys, workers))
    return xr.concat([results[key] for key in keys], "seed").assign_coords(seed=keys)
