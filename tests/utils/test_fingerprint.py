import os
import subprocess
import sys
import threading

import pytest

from cpcore.utils.fingerprint import FingerprintError, compute_fingerprint

SCRIPT = """
import abc, dataclasses, functools
import numba
import numpy as np
import user_helper, user_package.helper
from cpcore.utils.fingerprint import compute_fingerprint
LEVEL = 0.6
def get_gain(): return get_gain.value
get_gain.value = 11
@numba.njit
def get_bias(): return 13
@dataclasses.dataclass
class Rule(abc.ABC):
    delay: float = 17.0
    @staticmethod
    def get_scale(): return 1.0
    @property
    def floor(self): return 0.1
    @functools.cached_property
    def ceiling(self): return 19
    def __call__(self, grid, reports, kind="a", **_):
        import math
        if kind in {"a", "b", "c", "d"}:
            level = [user_helper.shift(LEVEL) for _ in "x"][0] + get_gain() + get_bias()
            return np.full(grid.shape, level * user_package.helper.get_weight())
print(compute_fingerprint(Rule()))
"""
MODULES = {
    "user_helper.py": "STEP = 0.2\ndef shift(p): return p + STEP\n",
    "user_package/helper.py": "def get_weight(): return 23\n",  # A namespace package.
}


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """A function that replaces `old` by `new` in all sources, and returns the fingerprint."""
    (tmp_path / "user_package").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_edited_script(old="", new=""):
        for name, source in MODULES.items():
            (tmp_path / name).write_text(source.replace(old, new))
        output = []
        try:
            exec(SCRIPT.replace(old, new), {"__name__": "__main__", "print": output.append})
        finally:
            for name in "user_helper", "user_package", "user_package.helper":
                sys.modules.pop(name, None)
        return output[0]

    return run_edited_script


def test_every_edit_of_code_or_data_changes_fingerprint(run_script):
    numbers = "0.6", "1.0", "0.1", "0.2", "11", "13", "17", "19", "23"
    edits = [(number, "7") for number in numbers] + [("p +", "p -"), ('kind="a"', 'kind="e"')]
    assert len({run_script(), *(run_script(*edit) for edit in edits)}) == len(edits) + 1


def test_line_numbers_and_comments_do_not_change_fingerprint(run_script):
    assert run_script("LEVEL = ", "\n\n# A comment.\nLEVEL = ") == run_script()


def test_fingerprint_is_equal_across_processes(run_script, tmp_path):
    expected = run_script()
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment)
    assert output.decode().strip() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def get_weight", "import functools\n@functools.cache\ndef get_weight", "cached"),
        ("import math", "from user_helper import shift", "imports 'user_helper' when called"),
        ("import math", "np.load('weights.npy')", "Rule.__call__ uses load"),
        ("p + STEP", "float(open('step.txt').read())", "shift uses open"),
    ],
)
def test_untraceable_dependency_is_rejected(run_script, old, new, message):
    with pytest.raises(FingerprintError, match=message):
        run_script(old, new)


def test_unserializable_value_is_rejected():
    with pytest.raises(FingerprintError, match="cannot be serialized"):
        compute_fingerprint(threading.Lock())
