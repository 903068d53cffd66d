from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import cpcore as cp
from cpcore.study.published import FITTED_TOLERANCE
from experiments import fit

RESULTS = Path(__file__).parents[2] / "data/results"


def create_fake_sweep(unfitted, used_seeds):
    """Return a fake sweep that matches the paper only at sensor_range 50 and min_visible 0.3."""

    def sweep(scene, agents, noise, seeds, fusion, settings, **options):
        used_seeds.extend(seeds)
        range_error, visibility_error = (
            (settings.sensor_range - 50) / 200,
            (settings.min_visible - 0.3) / 2,
        )
        values = {
            "coverage": np.array([[0.23, 0.23], [0.86, 0.86]]) + range_error,
            "occupied_recall": [
                [0.82 - visibility_error, 0.72 - visibility_error],
                [unfitted + range_error, unfitted],
            ],
        }
        variables = {name: (("agents", "noise"), value) for name, value in values.items()}
        table = xr.Dataset(variables, {"agents": list(agents), "noise": list(noise)})
        return table.expand_dims(fusion=["paper"], seed=list(seeds))

    return sweep


def test_search_recovers_known_settings_from_fitted_figures_only(monkeypatch):
    monkeypatch.setattr(fit, "POOL_SIZE", 5000)
    selections, used_seeds = [], []
    for unfitted in 0.94, 0.1:
        monkeypatch.setattr(fit, "sweep", create_fake_sweep(unfitted, used_seeds))
        best = fit.select_candidate(fit.search_settings(None, trials=20, finalists=8))
        selections.append([best[name].item() for name in fit.RANGES])
    assert selections[0] == selections[1]
    assert best.sensor_range == pytest.approx(50, abs=1)  # One metre is within a tie.
    assert best.min_visible == 0.3
    assert min(used_seeds) >= 1000


def test_search_varies_exactly_the_fitted_settings():
    for name, parameter_range in fit.RANGES.items():
        assert parameter_range.low <= getattr(cp.Settings(), name) <= parameter_range.high
    fields = cp.Settings.__dataclass_fields__.values()
    assert {f.name for f in fields if f.metadata["status"] == "fitted"} == {
        *fit.RANGES,
        "placement",
    }


def test_stored_table_matches_fitted_figures_on_held_out_seeds():
    table = xr.load_dataset(RESULTS / "paper.nc")
    assert table.seed.max() < fit.FIRST_SEED
    for figure in fit.TARGETS:
        assert figure.select(table).mean() == pytest.approx(figure.value, abs=FITTED_TOLERANCE)
