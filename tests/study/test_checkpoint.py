import numpy as np
import pytest
import xarray as xr

import cpcore as cp
from cpcore.study.checkpoint import Checkpoint

OPTIONS = {"agents": 2, "noise": 0, "seeds": 3, "frames": 2, "workers": 1, "progress": False}


@pytest.fixture(scope="module")
def scene():
    return cp.roundabout()


@pytest.fixture
def saved_seeds(monkeypatch):
    """The seeds of the runs that were computed and saved, in order."""
    seeds, save = [], Checkpoint.save

    def record_and_save(checkpoint, run, totals):
        seeds.append(run[1])
        save(checkpoint, run, totals)

    monkeypatch.setattr(Checkpoint, "save", record_and_save)
    return seeds


def test_only_missing_and_damaged_runs_are_computed(scene, saved_seeds, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cp.sweep(scene, checkpoint="~/runs", **OPTIONS | {"seeds": 2})
    (path,) = tmp_path.glob("runs/*-seed0.json")
    path.write_text("[[")
    resumed = cp.sweep(scene, checkpoint="~/runs", **OPTIONS)
    assert saved_seeds == [0, 1, 0, 2]
    xr.testing.assert_identical(resumed, cp.sweep(scene, **OPTIONS))


def test_changed_input_is_recomputed(scene, saved_seeds, tmp_path):
    options = OPTIONS | {"seeds": 1, "checkpoint": tmp_path}
    changes = [{}, {"miss_rate": 0.5}, {"fusion": {"paper": cp.Method(dilation=0)}}, {"agents": 1}]
    for change in changes:
        cp.sweep(scene, **options | change)
    cp.sweep(scene.assign(length=scene.length + 0.1), **options)
    assert len(saved_seeds) == len(changes) + 1


def test_rule_that_reads_file_is_recomputed_with_warning(scene, tmp_path):
    def fuse_constant(grid, reports, **_):
        return np.full(grid.shape, float((tmp_path / "level.txt").read_text()))

    for level, expected_recall in (0.1, 0), (0.9, 1):
        (tmp_path / "level.txt").write_text(str(level))
        with pytest.warns(UserWarning, match="every run is computed.*uses read_text"):
            table = cp.sweep(scene, fusion=fuse_constant, checkpoint=tmp_path, **OPTIONS)
        assert (table.grid_recall == expected_recall).all()
