from pathlib import Path

import matplotlib as mpl
import nbformat
import numpy as np
import pytest

import cpcore as cp
from cpcore.study.metrics.cells import COUNTS
from experiments import case_study
from experiments.case_study import CaseStudy
from experiments.outputs import Outputs


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Two cars in line for 3 s, in a file whose name is also Markdown."""
    time = np.repeat(np.arange(31) / 10, 2)
    rows = {
        "time": time,
        "actor": [*"ab"] * 31,
        "x": 5 * time + np.tile([0, 12], 31),
        "y": 0 * time,
    }
    path = tmp_path_factory.mktemp("case") / "my_$cars$.nc"
    cp.write_scene(cp.make_scene(rows), path)
    return CaseStudy(str(path))


def test_small_scene_limits_agent_counts_and_states_provenance(case):
    assert case.agent_counts == (1, 2)
    assert (
        r"my\_\$cars\$.nc; sensing, GNSS and odometry are simulated. At most 2"
        in case.provenance_note
    )


def test_example_time_has_enough_agents(case):
    reports = cp.observe(case.scene, case.example_time, agents=case.max_agent_count)
    assert sorted(report.agent for report in reports) == ["a", "b"]


def test_localization_error_agrees_with_sweep(case, tmp_path):
    with case_study.prepare_sweep(tmp_path, scheduler=None, key=0) as options:
        table = cp.sweep(case.scene, 2, 2, seeds=2, frames=10, window=5, workers=1, **options)
        assert any(tmp_path.iterdir())
    errors = case_study.measure_localization(case, (2.0,), seeds=2, frames=10)
    np.testing.assert_allclose(errors.pose_rmse.squeeze(), table.pose_rmse.squeeze())
    assert not any(tmp_path.iterdir())  # A finished sweep leaves no checkpoint.


def test_misclassified_cell_counts_agree_with_sweep_counts(case):
    counts = case_study.count_misclassified_cells(case, 2.0, seeds=1, frames=4).sum()
    total = sum(
        o.compute_counts()
        for o in case.iterate_outcomes(cp.Settings(frames=4, window=2), noise=2.0)
    )
    n = dict(zip(COUNTS, total, strict=True))
    assert counts.cells == n["mask"]
    assert counts.misclassified == n["mask_occupied"] + n["mask_called"] - 2 * n["mask_hit"] > 0


def test_verdict_is_withheld_for_table_of_another_scene(case, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CPCORE_OUT", str(tmp_path))
    monkeypatch.setattr(cp.plot, "show_figure", lambda figure, _: mpl.pyplot.close(figure))
    table = cp.sweep(case.scene, (1, 2), (0, 2), seeds=2, frames=2, workers=1, progress=False)
    Outputs().get_result("paper", lambda: table)
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/07_verdict.ipynb", 4)
    namespace = {}
    with mpl.rc_context():
        exec("\n".join(c.source for c in notebook.cells if c.cell_type == "code"), namespace)
    assert "nothing is compared" in namespace["answer"]
    assert f"Read {tmp_path}/data/results/paper.nc" in capsys.readouterr().out
    assert not list(tmp_path.rglob("verdict.*"))
