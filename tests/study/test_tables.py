import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from cpcore.study import tables


def test_interval_matches_t_test_and_skips_missing_seeds():
    values = [0.8, 0.9, 0.85, 0.7]
    rows = xr.DataArray([[*values, np.nan], [0.5] + [np.nan] * 4, [np.nan] * 5], dims=("a", "seed"))
    mean, low, high = tables.compute_confidence_interval(rows)
    assert (low[0], high[0]) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    np.testing.assert_allclose(mean, [0.8125, 0.5, np.nan])
    assert np.isnan(low[1:]).all()


@pytest.fixture
def table():
    recall = xr.DataArray([[0.8, 0.9], [0.5, 0.5]], dims=("fusion", "seed"))
    return xr.Dataset({"grid_f1": recall}, {"fusion": ["=1+1", "a_b & 5% | $x$"]})


@pytest.mark.parametrize("tabulate", [tables.summary, tables.readable])
def test_one_name_needs_no_list(table, tabulate):
    pd.testing.assert_frame_equal(tabulate(table, "grid_f1"), tabulate(table, ["grid_f1"]))


def test_csv_contains_numbers_and_no_formula(table, tmp_path):
    tables.export(tables.summary(table), tmp_path / "table.csv")
    rows = pd.read_csv(tmp_path / "table.csv")
    assert rows.fusion.tolist() == ["'=1+1", "a_b & 5% | $x$"]
    assert rows.grid_f1.tolist() == [0.85, 0.5]
    assert rows.grid_f1_ci95.tolist() == pytest.approx([12.7062 * 0.05, 0], abs=1e-5)  # t(1)


def test_labels_are_escaped_in_latex_and_markdown(table, tmp_path):
    rows = tables.readable(table, ["grid_f1"])
    tables.export(rows, tmp_path / "table.tex")
    expected = r"a\_b \& 5\% \textbar{} \$x\$ & 0.500 $\pm$ 0.000 \\"
    assert expected in (tmp_path / "table.tex").read_text().splitlines()
    assert tables.format_markdown(rows).endswith(r"| a\_b & 5% \| \$x\$ | 0.500 ± 0.000 |")


def test_one_configuration_and_one_seed_give_one_row_without_an_interval(table):
    assert tables.readable(table.isel(fusion=0, seed=0), ["grid_f1"]).values.tolist() == [["0.800"]]


def test_invalid_names_are_rejected(table, tmp_path):
    with pytest.raises(ValueError, match="no 'recall' here, only grid_f1"):
        tables.summary(table, ["recall"])
    with pytest.raises(ValueError, match=r"path must end in \.csv or \.tex"):
        tables.export(tables.summary(table), tmp_path / "table.xlsx")
