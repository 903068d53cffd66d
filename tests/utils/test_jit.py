import shutil
import subprocess
import sys
from pathlib import Path

import cpcore

KERNEL = """
from cpcore.example import callee
from cpcore.example.layout import Pair
from cpcore.utils.jit import kernel

@kernel
def compute_value():
    return callee.scale_value(Pair(1, 2).first)
"""
SOURCES = {
    "__init__": "",
    "caller": KERNEL,
    "callee": "from cpcore.example.constants import FACTOR\nfrom cpcore.utils.jit import shared\n"
    "@shared\ndef scale_value(value):\n    return FACTOR * value\n",
    "constants": "FACTOR = 10\n",
    "layout": "import collections\nPair = collections.namedtuple('Pair', 'first second')\n",
}


def test_cached_kernel_follows_edits_to_constants_callees_and_field_order(tmp_path):
    package = tmp_path / "cpcore"
    for directory in ("example", "utils"):
        (package / directory).mkdir(parents=True)
    (package / "__init__.py").touch()
    for name in ("jit.py", "callee_compiler.py"):
        shutil.copy(Path(cpcore.__file__).parent / "utils" / name, package / "utils")
    for name, source in SOURCES.items():
        (package / f"example/{name}.py").write_text(source)

    def run_kernel():
        code = "from cpcore.example.caller import compute_value as f\n"
        code += "print(f(), len(f.stats.cache_hits))"
        output = subprocess.check_output([sys.executable, "-Bc", code], cwd=tmp_path, text=True)
        return tuple(map(int, output.split()))

    assert run_kernel()[0] == 10
    assert run_kernel() == (10, 1)
    for name, old, new, expected in [
        ("constants", "10", "20", 20),
        ("callee", "FACTOR * value", "FACTOR * value + 1", 21),
        ("layout", "first second", "second first", 41),
    ]:
        (package / f"example/{name}.py").write_text(SOURCES[name].replace(old, new))
        assert run_kernel() == (expected, 0)
