import numpy as np
import pytest
import xarray as xr

from experiments.outputs import Outputs


def create_constant_result(value):
    return lambda: xr.Dataset({"recall": ("seed", np.full(2000, value)), "step": 0.1})


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A repository with one committed result, and the working directory that JupyterLab sets."""
    (tmp_path / "notebooks/beyond").mkdir(parents=True)
    (tmp_path / "notebooks/run.py").touch()
    (tmp_path / "data/results").mkdir(parents=True)
    create_constant_result(0.5)().to_netcdf(tmp_path / "data/results/paper.nc")
    monkeypatch.chdir(tmp_path / "notebooks/beyond")
    monkeypatch.delenv("CPCORE_OUT", raising=False)
    monkeypatch.delenv("CPCORE_REDRAW", raising=False)
    return tmp_path


def test_interactive_run_does_not_modify_committed_results(repository):
    out = Outputs()
    assert out.load_result("paper").recall[0] == 0.5
    assert out.get_result("paper", create_constant_result(0.7), varies=["step"]).step.attrs[
        "varies"
    ]
    assert out.load_result("paper").recall[0] == 0.7
    assert xr.load_dataset(repository / "data/results/paper.nc").recall[0] == 0.5
    assert out.figures == repository / "runs/scratch/figures"


def test_redraw_reads_only_its_own_run(repository, monkeypatch):
    monkeypatch.setenv("CPCORE_REDRAW", str(repository))
    assert Outputs().get_result("paper", pytest.fail).recall[0] == 0.5
    monkeypatch.setenv("CPCORE_REDRAW", str(repository / "runs/other"))
    with pytest.raises(FileNotFoundError, match=r"paper\.nc is not in .*other"):
        Outputs().get_result("paper", pytest.fail)


def test_earlier_run_with_same_parameters_precedes_repository(repository, monkeypatch):
    monkeypatch.setenv("CPCORE_OUT", str(repository / "runs/earlier"))
    Outputs().get_result("paper", create_constant_result(0.7))
    monkeypatch.setenv("CPCORE_OUT", str(repository / "runs/current"))
    monkeypatch.setenv("CPCORE_PREVIOUS", str(repository / "runs/earlier"))
    table = Outputs().load_result("paper")
    assert table.recall[0] == 0.7
    assert table.encoding["source"] == str(repository / "runs/earlier/data/results/paper.nc")
