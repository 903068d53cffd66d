"""Store and load a notebook's results, and locate its figures."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import xarray as xr

from cpcore.utils.files import write_atomically

RESULTS_PATH = Path("data/results")
FIGURES_PATH = Path("figures")
MIN_COMPRESSED_SIZE = 1000  # elements


class Outputs:
    """The results and figures of one section: "" for the paper, or a directory in notebooks/.

    The notebook runner sets these environment variables:

    CPCORE_OUT: the directory to write under. The default is runs/scratch, so that a notebook that
        is run interactively changes no committed file.
    CPCORE_PREVIOUS: the directory of earlier runs with the same parameters.
    CPCORE_REDRAW: if not empty, the directory from which results are read instead of computed.
    """

    def __init__(self, section: str = "") -> None:
        directories = Path.cwd(), *Path.cwd().parents
        repository = next((d for d in directories if (d / "notebooks/run.py").exists()), Path.cwd())
        self.runs = repository / "runs"
        output_directory = Path(os.environ.get("CPCORE_OUT") or self.runs / "scratch")
        redraw_directory = os.environ.get("CPCORE_REDRAW")
        self.redraw = bool(redraw_directory)
        self.results = output_directory / RESULTS_PATH / section
        self.figures = output_directory / FIGURES_PATH / section
        roots = redraw_directory or output_directory, os.environ.get("CPCORE_PREVIOUS"), repository
        self._search_directories = [Path(root) / RESULTS_PATH / section for root in roots if root]

    def get_result(
        self, name: str, compute: Callable[[], xr.Dataset], varies: Iterable[str] = ()
    ) -> xr.Dataset:
        """Compute a dataset and store it as `name`.nc, or only read it when redrawing.

        `varies` names the variables, such as timings, that differ between runs. They are excluded
        from the comparison with the committed results.
        """
        if self.redraw:
            return _read_result(name, self._search_directories[:1])
        dataset = compute().copy()
        for variable in varies:
            dataset[variable] = dataset[variable].assign_attrs(varies=1)
        encoding = {
            key: {"zlib": True, "shuffle": True}
            for key, values in dataset.items()
            if values.size > MIN_COMPRESSED_SIZE and values.dtype.kind in "biuf"
        }
        with write_atomically(self.results / f"{name}.nc") as temporary_path:
            dataset.to_netcdf(temporary_path, engine="h5netcdf", encoding=encoding)
        # Reading it back gives the notebook the same types as it gets when redrawing.
        return _read_result(name, [self.results])

    def load_result(self, name: str) -> xr.Dataset:
        """Load another notebook's result: from this run, an earlier one, or the repository.

        `encoding["source"]` is its path. Tag the calling cell `requires:<notebook name>`, so that
        the runner executes that notebook first.
        """
        return _read_result(name, self._search_directories)


def _read_result(name: str, directories: list[Path]) -> xr.Dataset:
    for directory in directories:
        if (path := directory / f"{name}.nc").exists():
            return xr.load_dataset(path, engine="h5netcdf", decode_timedelta=False)
    raise FileNotFoundError(
        f"{name}.nc is not in {directories[0]}: run the notebook that computes it"
    )
