"""Configure nbval: each notebook must reproduce its stored headline numbers.

The paper's notebooks simulate again. The others take too long, so they redraw stored results.
"""

import re
from pathlib import Path

import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

NOTEBOOK_DIRECTORY = Path(__file__).parent
DECIMAL_PATTERN = re.compile(r"(\d+\.\d+)")


def is_close_text(actual, expected):
    """Compare texts, allowing one unit in each last decimal place for the processor's rounding."""
    actual, expected = DECIMAL_PATTERN.split(actual), DECIMAL_PATTERN.split(expected)
    return actual[::2] == expected[::2] and all(
        abs(float(a) - float(b)) < 1.5 * 10 ** -len(b.partition(".")[2])
        for a, b in zip(actual[1::2], expected[1::2], strict=True)
    )


class TolerantCell(IPyNbCell):
    def compare_outputs(self, test, ref, skip_compare=None):
        for actual, expected in zip(test, ref, strict=False):
            actual, expected = actual.get("data", actual), expected.get("data", expected)
            for key in ("text", "text/markdown", "text/plain"):
                if key in actual and key in expected and is_close_text(actual[key], expected[key]):
                    actual[key] = expected[key]
        return super().compare_outputs(test, ref, skip_compare)


class CheckedNotebook(IPyNbFile):
    def collect(self):
        cells = [
            TolerantCell.from_parent(
                self, name=item.name, cell_num=item.cell_num, cell=item.cell, options=item.options
            )
            for item in super().collect()
        ]
        # nbval passes any notebook that was saved without its outputs.
        if not any(cell.options["check"] and cell.cell.outputs for cell in cells):
            raise self.CollectError("no cell tagged nbval-check-output has a stored output")
        return cells

    def setup(self):
        is_simulated = self.path.parent == NOTEBOOK_DIRECTORY
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CPCORE_OUT", str(self.config._tmp_path_factory.mktemp("notebook")))
            patch.setenv("CPCORE_REDRAW", "" if is_simulated else str(NOTEBOOK_DIRECTORY.parent))
            patch.setenv("TQDM_DISABLE", "1")
            patch.delenv("MPLBACKEND", raising=False)
            super().setup()


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path, parent):
    collectors = yield
    return [
        CheckedNotebook.from_parent(parent, path=file_path) if isinstance(c, IPyNbFile) else c
        for c in collectors
    ]
