import pytest
import xarray as xr

from cpcore.study.published import compute_verdicts


@pytest.fixture
def table():
    """The paper's own figures, as three nearly equal seeds."""
    values = {
        "coverage": [[0.23, 0.23], [0.86, 0.86]],
        "occupied_recall": [[0.82, 0.72], [0.94, 0.80]],
        "occupied_precision": [[0.7, 0.6], [0.68, 0.58]],
        "free_recall": [[0.99, 0.99], [0.99, 0.985]],
        "free_precision": [[0.995, 0.995], [0.995, 0.995]],
    }
    exact = xr.Dataset(
        {name: (("agents", "noise"), value) for name, value in values.items()},
        {"agents": [1, 6], "noise": [0.0, 2.0]},
    )
    return (exact + xr.DataArray([-1e-3, 0, 1e-3], dims="seed")).expand_dims(fusion=["paper"])


def get_verdict(table, prefix):
    rows = compute_verdicts(table)
    (row,) = rows[rows["Figure or claim"].str.startswith(prefix)].itertuples()
    return row.Ours, row.Verdict


def test_published_values_satisfy_every_claim_except_degradation(table):
    matched, consistent = ["matched by construction"], ["consistent"]
    assert compute_verdicts(
        table
    ).Verdict.tolist() == 4 * matched + 4 * consistent + matched + consistent + ["not consistent"]
    assert get_verdict(table, "Recall lost")[0] == "-0.040 ± 0.000"  # Paired, so the seeds cancel.
    assert get_verdict(table, "Growth")[0].startswith("273.9")


def test_lower_bound_is_evaluated_at_worst_configuration(table):
    table["free_recall"] = table.free_recall - 0.01 * (table.agents == 6) * (table.noise == 2)
    assert get_verdict(table, "Free recall") == ("0.975 ± 0.002", "not consistent")


def test_interval_across_limit_or_single_seed_is_undecided(table):
    assert get_verdict(table - 0.005, "Free recall")[1] == "undecided"
    assert get_verdict(table.isel(seed=[0]), "Recall lost") == ("-0.040", "undecided")


def test_fitted_value_outside_tolerance_is_not_matched(table):
    table["coverage"] = table.coverage + 0.04
    assert (
        get_verdict(table, "Coverage, ego")[1]
        == get_verdict(table, "Growth")[1]
        == "missed by the fit"
    )


def test_table_of_another_experiment_is_rejected(table):
    with pytest.raises(ValueError, match="with 1 and 6"):
        compute_verdicts(table.sel(agents=[1]))
