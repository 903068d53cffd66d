"""Run a section's notebooks: python notebooks/run.py paper SEEDS=50 ONLY=06,07

A run writes to a staging directory, and its files are moved only when every notebook has finished.
With default parameters they replace the repository's files, unless they reproduce them. With other
parameters they go to a directory under runs/. UPDATE=1 always replaces the repository's files.
"""

import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from compare import compare_run, is_unmodified
from execution import (
    execute_notebook,
    execute_notebooks,
    install_signal_handlers,
    remove_injected_parameters,
)
from parameters import (
    ROOT,
    SECTIONS,
    RunError,
    RunPlan,
    get_output_directory,
    merge_overrides,
    parse_value,
    plan_runs,
)

# These select the hardware or the location of a public data set, and do not affect the results.
ENVIRONMENT_PARAMETERS = {"backend", "data", "poses", "scheduler", "tracks", "workers"}
CONCURRENCY = 2  # Sweeps use every core, but imports, compilation and plotting use one.


def list_files(directory: Path) -> list[Path]:
    return sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())


def move_files(staging_directory: Path, output_directory: Path) -> None:
    for path in list_files(staging_directory):
        if path.suffix == ".ipynb" and output_directory == ROOT:
            remove_injected_parameters(staging_directory / path)
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / path).replace(output_directory / path)
    shutil.rmtree(staging_directory)


def create_run_directory(prefix: str) -> Path:
    (ROOT / "runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=ROOT / "runs"))


def run_section(section: str, plan: RunPlan, redraw: bool, update: bool) -> None:
    """Execute the notebooks of `plan`, compare their results and store their files."""
    overrides = merge_overrides(plan)
    custom_names = sorted(map(str.upper, overrides.keys() - ENVIRONMENT_PARAMETERS))
    if update and custom_names:
        raise RunError(f"UPDATE requires default parameters, got {', '.join(custom_names)}")
    output_directory = ROOT if update else get_output_directory(overrides)
    staging_directory = create_run_directory("unfinished-")
    os.environ["CPCORE_PREVIOUS"] = str(output_directory)
    os.environ["CPCORE_REDRAW"] = str(output_directory) if redraw else ""
    print(f"Running {', '.join(path.stem for path in plan)}\n", flush=True)
    try:
        execute_notebooks(plan, staging_directory, 1 if section == "benchmarks" else CONCURRENCY)
    except RunError as error:
        raise RunError(
            f"{error}\nEarlier results are unchanged. This run's files are in "
            f"{staging_directory.relative_to(ROOT)}."
        ) from None

    if redraw:
        message = "Redrawn from the stored results."
    elif section == "benchmarks" or custom_names:
        message = "This run's numbers are not compared with the committed ones."
    else:
        is_reproduced, message = compare_run(staging_directory, ROOT)
        is_clean = all(is_unmodified(ROOT, path) for path in list_files(staging_directory))
        if output_directory == ROOT and is_reproduced and is_clean and not update:
            output_directory = ROOT / "runs" / "reproduced"
            message += "\nThe repository's files are unchanged. UPDATE=1 replaces them."
    move_files(staging_directory, output_directory)
    for label, name in ("Results", "data/results"), ("Figures", "figures"):
        print(f"{label}: {output_directory.relative_to(ROOT) / name / SECTIONS[section]}")
    print(message)


def record_drive(arguments: dict[str, str]) -> None:
    """Run the hybrid notebook in a new directory, because a drive cannot be repeated."""
    (plan,) = plan_runs(["paper"], arguments | {"only": "hybrid"})
    directory = create_run_directory(time.strftime("hybrid-%Y%m%d-%H%M%S-"))
    print(f"Recording to {directory.relative_to(ROOT)}. Ctrl-C ends the drive and saves it.")
    for path, parameters in plan.items():
        execute_notebook(path, parameters, directory)


def select_finished_notebooks(plan: RunPlan) -> RunPlan:
    """Return the notebooks that an earlier run executed with the same non-default parameters."""
    directory = get_output_directory(merge_overrides(plan))
    return {path: plan[path] for path in plan if directory != ROOT and (directory / path).exists()}


def main(target: str = "", *assignments: str) -> None:
    targets = *SECTIONS, "hybrid", "figures"
    if target not in targets:
        raise RunError(f"the first argument must be one of {', '.join(targets)}, got {target!r}")
    arguments = {name.lower(): text for name, _, text in (a.partition("=") for a in assignments)}
    os.chdir(ROOT)
    os.environ.update(JUPYTER_PREFER_ENV_PATH="1", TQDM_DISABLE="1", CPCORE_REDRAW="")
    os.environ.pop("MPLBACKEND", None)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    install_signal_handlers()
    if target == "hybrid":
        return record_drive(arguments)
    update = parse_value("update", arguments.pop("update", "") or "0", False)
    redraw = target == "figures"
    sections = list(SECTIONS) if redraw else [target]
    plans = plan_runs(sections, arguments)
    if redraw and any(map(merge_overrides, plans)):
        plans = list(map(select_finished_notebooks, plans))
    if not any(plans):
        raise RunError("no finished run has these parameters" if redraw else "no notebooks found")
    for section, plan in zip(sections, plans, strict=True):
        if plan:
            run_section(section, plan, redraw, update)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(f"error: {str(error) or 'interrupted'}")
