import ast
import graphlib
import pkgutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import cpcore

ROOT = Path(cpcore.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("cpcore/**/*.py")
}
# What each package may import, besides itself, `utils` and `version`. The longest prefix applies.
ALLOWED_IMPORTS = {
    "utils": [],
    "version": [],
    "datatypes": [],
    "perception.raster": ["datatypes"],
    "perception.localization": ["datatypes"],
    "perception.tracking": ["datatypes"],
    "perception.field_of_view": ["datatypes", "perception.raster"],
    "perception.fusion": ["datatypes", "perception.raster"],
    "perception.reliability": ["datatypes", "perception.field_of_view"],
    "perception": ["datatypes"],
    "cpm": ["datatypes"],
    "world": ["datatypes", "perception.field_of_view", "perception.localization"],
    "study": ["datatypes", "perception", "cpm", "world"],
    "hybrid": ["datatypes", "perception", "world", "study"],
    "plot": ["datatypes", "perception", "world", "study"],
}


@cache
def find_imports(module):
    """Return the cpcore modules that `module` imports, also inside functions."""
    imports = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            # The digest of the numba cache finds only `from cpcore... import ...`.
            assert not any(alias.name.startswith("cpcore") for alias in node.names), module
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in MODULES else node.module for name in names}
    return imports & MODULES.keys()


def is_within(module, package):
    return f"{module}.".startswith(f"cpcore.{package}.")


def test_each_package_imports_only_the_allowed_packages():
    violations = []
    for module in MODULES.keys() - {"cpcore"}:
        package = max((name for name in ALLOWED_IMPORTS if is_within(module, name)), key=len)
        allowed = package, "utils", "version", *ALLOWED_IMPORTS[package]
        violations += [
            (module, imported)
            for imported in find_imports(module)
            if not any(is_within(imported, name) for name in allowed)
        ]
    assert violations == []


def test_modules_have_no_import_cycle():
    order = graphlib.TopologicalSorter({module: find_imports(module) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)  # A cycle raises CycleError.


def test_importing_loads_no_optional_library():
    code = "import sys, cpcore; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    optional = {"matplotlib", "seaborn", "asn1tools", "pyproj", "distributed", "loky", "h5py"}
    assert not loaded & {*optional, "ipywidgets", "libsumo", "carla", "cloudpickle", "scapy"}


def test_documented_names_resolve():
    """The names that the manual of release 0.1 shows must keep working."""
    for name in Path(__file__).with_name("documented_names.txt").read_text().split():
        parent, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(parent)
        assert attribute in getattr(owner, "__dataclass_fields__", ()) or hasattr(
            owner, attribute
        ), name
