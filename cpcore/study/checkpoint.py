"""Store completed runs under keys that cover every input of their results."""

import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpcore.study.run import RunKey, RunTotals, SweepPlan
from cpcore.utils.files import PathLike, write_atomically
from cpcore.utils.fingerprint import FingerprintError, compute_fingerprint

PACKAGE_DIRECTORY = Path(__file__).parents[1]


class Checkpoint:
    """One JSON file per run. It stores and loads nothing if `plan` has no fingerprint."""

    def __init__(self, directory: PathLike, plan: SweepPlan, scene_hash: str) -> None:
        self._directory = Path(directory).expanduser()
        self._directory.mkdir(parents=True, exist_ok=True)
        sources = [path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
        shared_fields = replace(plan, variants=[], scenarios=[], backend="")
        try:
            shared_key = compute_fingerprint((sources, scene_hash, shared_fields))
            self._variant_keys = [
                compute_fingerprint((shared_key, settings, scenario.grid, scenario.candidates))
                for settings, scenario in zip(plan.variants, plan.scenarios, strict=True)
            ]
        except FingerprintError as error:
            self._variant_keys = []
            warnings.warn(
                f"checkpoint is not used and every run is computed, because changes to custom "
                f"code could go undetected: {error}",
                stacklevel=3,
            )

    def _get_path(self, run: RunKey) -> Path:
        variant_index, seed = run
        return self._directory / f"{self._variant_keys[variant_index]}-seed{seed}.json"

    def load(self, runs: Iterable[RunKey]) -> dict[RunKey, RunTotals]:
        """Return the totals of those `runs` that have an intact file."""
        totals = {}
        for run in runs if self._variant_keys else ():
            with suppress(FileNotFoundError, TypeError, ValueError):
                counts, *other_fields = json.loads(self._get_path(run).read_text())
                totals[run] = RunTotals(np.array(counts), *other_fields)
        return totals

    def save(self, run: RunKey, totals: RunTotals) -> None:
        if self._variant_keys:
            with write_atomically(self._get_path(run)) as temporary_path:
                temporary_path.write_text(json.dumps([totals.counts.tolist(), *totals[1:]]))
