"""cpcore as a wheel, used from an empty directory without any extra."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import xarray as xr
from packaging.requirements import Requirement

import cpcore as cp
from cpcore.utils import extras

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SWEEP_OPTIONS = {"agents": (1, 3), "noise": 0, "seeds": [0], "workers": 1}


def iterate_dependencies(lines, extra=""):
    """Yield the installed distributions that these requirements depend on, transitively."""
    for requirement in map(Requirement, lines):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            yield (distribution := metadata.distribution(requirement.name))
            for each in requirement.extras or [""]:
                yield from iterate_dependencies(distribution.requires or (), each)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A site-packages directory with the wheel, and links to its required dependencies only."""
    site, dist = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={dist}"]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    for distribution in {
        each.name: each for each in iterate_dependencies(PROJECT["dependencies"])
    }.values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return site


def run_isolated(site, directory, code):
    """Run code in a Python that finds packages in `site` alone."""
    environment = os.environ | {"PYTHONPATH": str(site)}
    arguments = [sys.executable, "-S", "-c", f"import cpcore as cp\n{code}"]
    return subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, text=True)


def test_wheel_contains_every_package_file(site):
    def list_files(directory):
        return {
            p.relative_to(directory) for p in directory.rglob("*.*") if "__pycache__" not in p.parts
        }

    assert list_files(site / "cpcore") == list_files(ROOT / "cpcore")


def test_install_without_extras_sweeps_saves_and_plots(site, tmp_path):
    expected = cp.sweep(cp.roundabout(), **SWEEP_OPTIONS).coverage
    # Copy numba's cache from that sweep. It is valid for sources with equal modification times.
    for source in (ROOT / "cpcore").rglob("*.py"):
        copy = site / source.relative_to(ROOT)
        shutil.copystat(source, copy)
        (copy.parent / "__pycache__").mkdir(exist_ok=True)
        for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.nb[ic]"):
            shutil.copy(compiled, copy.parent / "__pycache__")
    code = f"""
table = cp.sweep(cp.roundabout(), **{SWEEP_OPTIONS})
table.to_netcdf("table.nc")
cp.plot.metric(table, "coverage").figure.savefig("coverage.pdf")
print(cp.__file__, cp.animate)
"""
    process = run_isolated(site, tmp_path, code)
    assert process.stdout.startswith(str(site)), process.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"table.nc", "coverage.pdf"}
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "table.nc").coverage, expected)


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("explore", "cp.explore(cp.roundabout())"),
        ("cpm", "cp.cpm.encode(cp.Report(1, 0.0, (0, 0, 0)), origin=(52, 9))"),
    ],
)
def test_missing_extra_error_ends_with_install_command(site, tmp_path, extra, code):
    pip, install, *packages = shlex.split(
        run_isolated(site, tmp_path, code).stderr.splitlines()[-1]
    )
    assert (pip, install) == ("pip", "install")
    assert sorted(packages) == sorted(PROJECT["optional-dependencies"][extra])


def test_install_command_of_source_tree_names_its_path(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    assert extras.format_install_command("sumo") == f'pip install "{ROOT}[sumo]"'


def test_citation_has_current_version():
    assert f"\nversion: {cp.__version__}\n" in (ROOT / "CITATION.cff").read_text()
