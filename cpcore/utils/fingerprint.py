"""Hash a value together with the user-defined code and data that it refers to."""

import dis
import hashlib
import io
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

# Members of these packages are identified by name and version. All other code is hashed.
VERSIONED_PACKAGES = sys.stdlib_module_names | {
    *("cloudpickle", "cpcore", "numba", "numpy", "pandas", "scipy", "xarray")
}
# Code that uses one of these names may read files, the environment or dynamically resolved code.
EXTERNAL_INPUT_PATTERN = re.compile(
    r"(open|load|read|import_|getenv).*|.*from(file|txt)|memmap|environ|argv|subprocess|socket"
    r"|urllib|sqlite3|ctypes|eval|exec|globals|modules|__import__|__main__"
)


class FingerprintError(ValueError):
    """The value depends on something that a fingerprint cannot cover."""


def compute_fingerprint(value: Any) -> str:
    """Return a hash that changes with `value` and with the functions and globals that it uses.

    File names, line numbers and comments do not affect the hash. Raises `FingerprintError` if a
    dependency cannot be followed, such as a file read or an import inside a function.
    """
    stream = io.BytesIO()
    try:
        _ContentPickler(stream).dump(value)
    except FingerprintError:
        raise
    except Exception as error:  # A custom __reduce__ may raise any exception type.
        raise FingerprintError(f"an object cannot be serialized ({error})") from error
    return hashlib.sha256(stream.getvalue()).hexdigest()[:24]


class _ContentPickler(cloudpickle.Pickler):
    """Serialize functions, classes and modules by content. The output cannot be unpickled."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._visited: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> list[str] | None:
        """Sort the elements of a set, whose iteration order differs between processes."""
        if isinstance(value, set | frozenset):
            return sorted(map(compute_fingerprint, value))
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or value is str:  # The constructors of the reductions below.
            return NotImplemented
        if isinstance(value, CodeType):
            _check_self_contained(value)
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            body = value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
            return tuple, ((signature, body),)
        if isinstance(value, staticmethod | classmethod):
            return tuple, ((type(value), value.__func__),)
        if isinstance(getattr(value, "py_func", None), FunctionType):  # A numba dispatcher.
            return tuple, ((value.py_func, getattr(value, "targetoptions", None)),)
        is_module = isinstance(value, ModuleType)
        module_name = value.__name__ if is_module else getattr(value, "__module__", None) or ""
        package = module_name.partition(".")[0]
        if not isinstance(value, FunctionType | ModuleType | type):
            is_custom = package and package not in VERSIONED_PACKAGES
            if is_custom and isinstance(value.__reduce_ex__(self.proto), str):
                raise FingerprintError(f"{value!r} is a cached or compiled function")
            return NotImplemented
        name = getattr(value, "__qualname__", "")
        if package in VERSIONED_PACKAGES:
            version = getattr(sys.modules.get(package), "__version__", "")
            # A library's closure may wrap user code.
            closure = _get_closure_values(value) if "<locals>" in name else []
            contents = [f"{module_name} {name} {version}", *closure]
        elif id(value) in self._visited:
            return str, (value.__name__,)
        else:
            filename = getattr(sys.modules.get(module_name), "__file__", None) or ""
            if filename.endswith((".so", ".pyd")):
                raise FingerprintError(f"{module_name} is a compiled extension module")
            self._visited[id(value)] = value
            contents = list(_iterate_contents(value))
        return tuple, (contents,)


def _check_self_contained(code: CodeType) -> None:
    for name in filter(EXTERNAL_INPUT_PATTERN.fullmatch, code.co_names):
        raise FingerprintError(f"{code.co_qualname} uses {name}, so it may read external input")
    for instruction in dis.get_instructions(code):
        is_import = instruction.opname == "IMPORT_NAME"
        if is_import and instruction.argval.partition(".")[0] not in VERSIONED_PACKAGES:
            raise FingerprintError(f"{code.co_qualname} imports {instruction.argval!r} when called")


def _get_closure_values(value: Any) -> list[Any]:
    return [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]


def _iterate_contents(value: FunctionType | ModuleType | type) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield value.__code__, value.__defaults__, value.__kwdefaults__, _get_closure_values(value)
        global_names = (name for name in _iterate_names(value.__code__) if name[:2] != "__")
        yield [value.__globals__[name] for name in global_names if name in value.__globals__]
    else:
        yield getattr(value, "__bases__", ())
    for name, member in vars(value).items():
        is_metadata = name.startswith(("__", "_abc_")) and not callable(member)
        if not is_metadata and not name.startswith("__annotate"):
            yield name, member


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
