"""Execute notebooks with papermill, concurrently and in the order of their dependencies."""

import os
import re
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import nbformat
import papermill
import psutil

from parameters import ROOT, RunError, RunPlan, read_dependencies

TERMINATION_SIGNALS = signal.SIGHUP, signal.SIGTERM  # Handled like SIGINT.


def install_signal_handlers() -> None:
    signal.signal(signal.SIGINT, forward_interrupt)
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) is signal.SIG_DFL:  # nohup ignores SIGHUP.
            signal.signal(signal_number, forward_interrupt)


def forward_interrupt(*_: object) -> None:
    """Send SIGINT to the kernels, which may have a recording to save. A second SIGINT exits."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signal_number in TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    for kernel in psutil.Process().children():
        kernel.send_signal(signal.SIGINT)


def is_interrupted() -> bool:
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def normalize_notebook(notebook: nbformat.NotebookNode, staging_directory: Path) -> None:
    """Remove what differs between runs of the same code: timings, widget ids and local paths."""
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        for key in ("papermill", "execution", *([] if cell.metadata.get("tags") else ["tags"])):
            cell.metadata.pop(key, None)
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
            for directory in (staging_directory, ROOT) if "text" in output else ():
                output.text = output.text.replace(f"{directory}{os.sep}", "")


def remove_injected_parameters(path: Path) -> None:
    """Delete the cell that papermill adds, which may hold a local path or address."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "injected-parameters" not in cell.metadata.get("tags", ())
    ]
    nbformat.write(notebook, path)


def get_summary_lines(notebook: nbformat.NotebookNode) -> list[str]:
    """Return the Markdown output of the last code cell as plain text, and all warnings."""
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    markdown = "\n".join(o.get("data", {}).get("text/markdown", "") for o in code_cells[-1].outputs)
    streams = "".join(output.get("text", "") for cell in code_cells for output in cell.outputs)
    warnings = dict.fromkeys(re.findall(r"UserWarning: (.*)", streams))
    plain_text = re.sub(r"\*\*|\\(\W|_)", r"\1", markdown).strip()
    return [*plain_text.splitlines(), *(f"Warning: {warning}" for warning in warnings)]


def execute_notebook(path: Path, parameters: dict[str, Any], staging_directory: Path) -> None:
    """Execute one notebook with its outputs under `staging_directory`, and print its summary."""
    start_time, output_path = time.monotonic(), staging_directory / path
    output_path.parent.mkdir(parents=True, exist_ok=True)
    os.environ["CPCORE_OUT"] = str(staging_directory)
    try:
        notebook = papermill.execute_notebook(
            path,
            output_path.relative_to(ROOT),
            {name: list(v) if isinstance(v, tuple) else v for name, v in parameters.items()},
            kernel_name="python3",
            progress_bar=False,
            request_save_on_cell_execute=False,
            coalesce_streams=True,
            # A kernel may log the interrupt that comes with every shutdown as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        raise RunError(
            "interrupted" if is_interrupted() else f"{path}: {error.ename}: {error.evalue}"
        ) from None
    except RuntimeError as error:  # The kernel died, for example by running out of memory.
        raise RunError("interrupted" if is_interrupted() else f"{path}: {error}") from None
    normalize_notebook(notebook, staging_directory)
    nbformat.write(nbformat.from_dict(notebook), output_path)
    heading = f"{path} ({time.monotonic() - start_time:.0f} s)"
    print("\n    ".join([heading, *get_summary_lines(notebook)]), end="\n\n", flush=True)


def execute_notebooks(plan: RunPlan, staging_directory: Path, concurrency: int) -> None:
    """Execute up to `concurrency` notebooks at a time. None is started after a failure."""
    errors: list[Exception] = []

    def execute_after(prerequisites: list[Future[None]], path: Path) -> None:
        wait(prerequisites)
        try:
            if not errors and not is_interrupted():
                execute_notebook(path, plan[path], staging_directory)
        except Exception as error:
            errors.append(error)

    dependencies = {path: [p for p in read_dependencies(path) if p in plan] for path in plan}
    futures: dict[Path, Future[None]] = {}
    with ThreadPoolExecutor(concurrency) as executor:
        # A waiting notebook occupies a thread, so those with dependencies are submitted last.
        for path in sorted(plan, key=lambda path: bool(dependencies[path])):
            prerequisites = [futures[dependency] for dependency in dependencies[path]]
            futures[path] = executor.submit(execute_after, prerequisites, path)
    if errors or is_interrupted():
        raise errors[0] if errors else RunError("interrupted")
