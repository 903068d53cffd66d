"""The Makefile, the runner and the nbval check, on a repository with one small notebook."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
import xarray as xr
from nbformat.v4 import new_code_cell, new_notebook

import parameters
import run
from compare import compare_run

ROOT = Path(__file__).parents[2]
NOTEBOOK = "notebooks/01_hybrid.ipynb"
SHELL_METACHARACTERS = """my "own" file's $HOME $(shell touch hit) `touch hit` {x} \\n.csv"""
PARAMETER_CELL = """seeds = 10
scene: str | None = None
data: str | None = None
noise = (0, 0.5)
realtime: bool | None = None
delay = 0.0"""
WORK_CELL = """import os, pathlib, time
from IPython.display import Markdown
path = pathlib.Path(os.environ["CPCORE_OUT"], "answer.txt")
try:
    path.write_text("started")
    time.sleep(delay)
finally:
    path.write_text(f"{seeds} {scene}")"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    repository = tmp_path_factory.mktemp("a repository")
    (repository / "notebooks").mkdir()
    names = "Makefile", ".python-version", ".gitignore", "requirements.lock", "notebooks/*.py"
    for path in (path for name in names for path in ROOT.glob(name)):
        shutil.copy(path, repository / path.relative_to(ROOT))
    cells = [
        new_code_cell(PARAMETER_CELL, metadata={"tags": ["parameters"]}),
        new_code_cell(WORK_CELL),
        new_code_cell(
            'Markdown(f"Recall is **{0.862:.3f}** over {seeds} seeds.")',
            metadata={"tags": ["nbval-check-output"]},
        ),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, repository / NOTEBOOK)
    output, _ = start_runner(repository, "paper", "UPDATE=1", "DATA=/local/path").communicate()
    assert "Recall is 0.862 over 10 seeds." in output
    assert "/local/path" not in (repository / NOTEBOOK).read_text()
    return repository


@pytest.fixture
def repository(template, tmp_path, monkeypatch):
    repository = shutil.copytree(template, tmp_path / "a repository")
    for module in parameters, run:
        monkeypatch.setattr(module, "ROOT", repository)
    return repository


def start_runner(repository, *arguments):
    command = [sys.executable, "notebooks/run.py", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=repository, text=True, **pipes)


def read_stored_files(repository):
    return [(repository / name).read_text() for name in (NOTEBOOK, "answer.txt")]


def get_make_commands(repository, *arguments, **variables):
    prefixes = "CONDA", "MAKE", "CPCORE"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(prefixes)} | variables
    command = ["make", "--dry-run", *arguments]
    return subprocess.check_output(command, cwd=repository, env=environment, text=True)


def add_notebook(repository, name, code, tags=()):
    notebook = nbformat.read(repository / NOTEBOOK, as_version=4)
    notebook.cells[1].source = f"import os, pathlib, warnings\n{code}"
    notebook.cells[1].metadata["tags"] = list(tags)
    notebook.cells[2].source = "None"
    nbformat.write(notebook, repository / "notebooks" / name)


def write_result(directory, recall, seconds=1.0):
    directory.mkdir(exist_ok=True)
    timing = xr.DataArray(seconds, attrs={"varies": 1})
    table = xr.Dataset({"recall": ("agents", recall), "step": timing})
    table.assign_coords(agents=[1, 6][: len(recall)]).to_netcdf(directory / "paper.nc")


def commit_all(repository):
    identity = "git -c user.name=test -c user.email=test@example.org -c commit.gpgsign=false"
    command = f"git init -q && git add . && {identity} commit -qm Add"
    subprocess.run(command, shell=True, cwd=repository, check=True)


def test_other_values_are_passed_as_text_and_get_separate_directory(repository):
    expected = read_stored_files(repository)
    commands = get_make_commands(repository, "paper", f"SCENE={SHELL_METACHARACTERS}", "SEEDS=3")
    recipe = commands.splitlines()[-1].replace(".venv/bin/python", '"$0"')
    subprocess.check_output(["sh", "-c", recipe, sys.executable], cwd=repository)
    (answer_path,) = repository.glob("runs/*/answer.txt")
    assert answer_path.read_text() == f"3 {SHELL_METACHARACTERS}"
    assert read_stored_files(repository) == expected
    assert not (repository / "hit").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_reaches_notebook_and_keeps_old_results(repository, signal_number):
    notebook = repository / NOTEBOOK
    notebook.write_text(notebook.read_text().replace("delay = 0.0", "delay = 60.0"))
    (repository / "answer.txt").write_text("old")
    expected = read_stored_files(repository)
    process = start_runner(repository, "paper")
    pattern = "runs/unfinished-*/answer.txt"
    while process.poll() is None and not any(p.read_text() for p in repository.glob(pattern)):
        time.sleep(0.05)
    process.send_signal(signal_number)
    output, _ = process.communicate()
    assert process.returncode == 1
    assert "interrupted\nEarlier results are unchanged" in output
    assert read_stored_files(repository) == expected
    assert next(repository.glob(pattern)).read_text() == "10 None"


def test_notebook_runs_after_its_dependency_and_its_warning_is_printed(repository):
    code = 'warnings.warn(pathlib.Path(os.environ["CPCORE_OUT"], "answer.txt").read_text())'
    add_notebook(repository, "00_reader.ipynb", code, ["requires:01_hybrid"])
    assert "Warning: 10 None" in start_runner(repository, "paper", "DELAY=1").communicate()[0]


def test_failure_names_notebook_and_keeps_old_results(repository):
    add_notebook(repository, "02_broken.ipynb", "raise ValueError(7)")
    (repository / "answer.txt").write_text("old")
    output, _ = start_runner(repository, "paper").communicate()
    assert "02_broken.ipynb: ValueError: 7" in output
    assert (repository / "answer.txt").read_text() == "old"


@pytest.mark.parametrize(
    ("recall", "update", "is_deleted", "is_replaced", "message"),
    [
        (0.801, False, False, False, "were reproduced to within 0.001"),
        (0.801, True, False, True, "were reproduced"),
        (0.801, False, True, True, "were reproduced"),
        (0.9, False, False, True, "recall moved from 0.8 to 0.9 at agents=6 (1 of 2 values"),
    ],
)
def test_only_reproduced_run_leaves_git_status_clean(
    repository, monkeypatch, capsys, recall, update, is_deleted, is_replaced, message
):
    write_result(repository, [0.5, 0.8])
    commit_all(repository)
    if is_deleted:
        (repository / "paper.nc").unlink()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(
        run, "execute_notebooks", lambda _, directory, __: write_result(directory, [0.5, recall], 2)
    )
    run.run_section("paper", {Path(NOTEBOOK): {}}, redraw=False, update=update)
    assert message in capsys.readouterr().out
    status = subprocess.check_output(["git", "status", "--porcelain"], cwd=repository, text=True)
    assert status == (" M paper.nc\n" if is_replaced else "")
    directory = repository if is_replaced else repository / "runs/reproduced"
    assert xr.load_dataset(directory / "paper.nc").recall[1] == recall


def test_update_rejects_non_default_parameters(repository):
    with pytest.raises(run.RunError, match="UPDATE requires default parameters, got SEEDS"):
        run.run_section("paper", {Path(NOTEBOOK): {"seeds": 3}}, redraw=False, update=True)


def test_run_is_compared_with_git_and_not_with_working_tree(tmp_path):
    repository, run_directory = tmp_path / "repository", tmp_path / "run"
    write_result(repository, [0.8, np.nan])
    commit_all(repository)
    write_result(repository, [0.9, np.nan])
    for recall, is_reproduced, message in [
        ([0.8, np.nan], True, "committed numbers were reproduced exactly"),
        ([0.9, np.nan], False, "paper.nc: recall moved from 0.8 to 0.9 at agents=1"),
        ([0.8, 0.8], False, "recall moved from nan to 0.8 at agents=6"),
        ([0.8], False, "recall had sizes {'agents': 2} and has {'agents': 1}"),
    ]:
        write_result(run_directory, recall, seconds=2.0)
        comparison = compare_run(run_directory, repository)
        assert comparison.is_reproduced == is_reproduced
        assert message in comparison.message


def test_nbval_fails_on_changed_headline_but_not_on_last_digit(repository):
    text = (repository / NOTEBOOK).read_text()
    for name, number in ("rounded", "0.863"), ("changed", "0.864"):
        path = repository / f"notebooks/{name}.ipynb"
        path.write_text(text.replace("**0.862**", f"**{number}**"))
    unexecuted = nbformat.reads(text, as_version=4)
    unexecuted.cells[-1].outputs = []
    nbformat.write(unexecuted, repository / NOTEBOOK)
    options = "-rA", "--nbval-lax", "--nbval-current-env", "--continue-on-collection-errors"
    command = [sys.executable, "-m", "pytest", *options, "notebooks"]
    output = subprocess.run(command, cwd=repository, capture_output=True, text=True).stdout
    assert "PASSED notebooks/rounded.ipynb::Cell 2" in output
    assert "FAILED notebooks/changed.ipynb::Cell 2" in output
    assert "no cell tagged nbval-check-output has a stored output" in output


def test_values_take_type_of_their_default(repository):
    arguments = {"seeds": "3", "noise": "1,2.5", "realtime": "No", "scene": "007", "delay": ""}
    expected = {"seeds": 3, "noise": (1.0, 2.5), "realtime": False, "scene": "007"}
    assert parameters.plan_runs(["paper"], arguments) == [{Path(NOTEBOOK): expected}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": "3"}, "no selected notebook has the parameter SEED. Did you mean SEEDS?"),
        ({"seeds": "many"}, "SEEDS must be an integer, got 'many'"),
        ({"realtime": "maybe"}, "REALTIME must be true or false"),
        ({"only": "77"}, "ONLY=77 matches none of the notebooks 01_hybrid"),
    ],
)
def test_invalid_parameter_is_rejected(repository, arguments, message):
    with pytest.raises(parameters.RunError, match=message):
        parameters.plan_runs(["paper"], arguments)


def test_equal_file_names_in_two_directories_get_separate_runs(repository):
    first, second = (parameters.get_output_directory({"scene": f"../{d}/a.csv"}) for d in "ab")
    assert first != second
    assert first.parent == second.parent == repository / "runs"


def test_make_installs_only_what_target_needs(repository):
    assert "'.[paper]'" in get_make_commands(repository, "paper", "SEEDS=3")
    commands = get_make_commands(repository, "paper", "BACKEND=cuda", "SCHEDULER=tcp://127.0.0.1:1")
    assert "'.[paper,cuda,dask]'" in commands
    for simulator in "sumo", "my network.sumocfg":
        commands = get_make_commands(repository, "hybrid", f"SIMULATOR={simulator}")
        assert "'.[paper,sumo]'" in commands
        assert "carla" not in commands


def test_make_sets_up_carla_client_unless_interpreter_is_given(repository):
    arguments = repository, "hybrid", "SIMULATOR=carla://127.0.0.1:1", "CARLA_CLIENT=carla==0.9.15"
    is_supported = (os.uname().sysname, os.uname().machine) == ("Linux", "x86_64")
    assert ("'carla==0.9.15'" in get_make_commands(*arguments)) == is_supported
    assert ".venv-carla" not in get_make_commands(*arguments, CPCORE_CARLA_PYTHON="python")


@pytest.mark.parametrize(("version", "is_rebuilt"), [("3.11.7", True), ("3.14.0", False)])
def test_make_rebuilds_venv_of_another_python_version(repository, version, is_rebuilt):
    for name, command in (".venv", f"echo Python {version}"), (".tools", 'echo "$@" > uv.log'):
        interpreter = repository / name / "bin/python"
        interpreter.parent.mkdir(parents=True)
        interpreter.write_text(f"#!/bin/sh\n{command}\n")
        interpreter.chmod(0o755)
    (repository / ".tools/bin/uv").touch()
    subprocess.run(get_make_commands(repository, "venv"), shell=True, cwd=repository, check=True)
    assert (repository / "uv.log").exists() == is_rebuilt


def test_make_uses_only_conda_environment_of_this_repository(repository, tmp_path):
    def uses_conda():
        return ".venv" not in get_make_commands(repository, "paper", CONDA_PREFIX=str(prefix))

    prefix = tmp_path / "an environment"
    link = prefix / "lib/python3.14/site-packages/_editable_impl_cpcore.pth"
    for path in link, prefix / "conda-meta/nbval-1.json":
        path.parent.mkdir(parents=True)
        path.write_text("/another/repository")
    assert not uses_conda()
    link.write_text(str(repository.resolve()))
    assert uses_conda()
    (prefix / "condabin").mkdir()  # Only a base environment has this.
    assert not uses_conda()


def test_lock_contains_no_url():
    assert "://" not in (ROOT / "requirements.lock").read_text()
