"""Decorators for compiled code, with a disk cache that is keyed by all source it can depend on."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from numba import config, njit
from numba.extending import overload, register_jitable

from cpcore.utils.callee_compiler import CalleeCompiler

SOURCE_ROOT = Path(__file__).parents[2]
# tests/test_layout.py checks that cpcore imports its own modules in this form only.
IMPORT_PATTERN = re.compile(r"^ *from (cpcore[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """Return the source of module `name` ("" if there is none) and the names that it imports."""
    stem = SOURCE_ROOT.joinpath(*name.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.is_file() else ""
    imported = []
    for module, members in IMPORT_PATTERN.findall(source):
        imported.append(module)
        if SOURCE_ROOT.joinpath(*module.split(".")).is_dir():
            imported += [f"{module}.{member}" for member in re.findall(r"\w+", members)]
    return source, imported


@cache
def compute_source_digest(module: str) -> str:
    """Hash `module` and every cpcore module that it imports, directly or transitively."""
    sources: dict[str, str] = {}
    pending = [module]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name], imported = _read_module(name)
            pending += imported
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def compile_cached(jit: Any, function: Callable[..., Any], **options: Any) -> Any:
    """Apply the numba decorator `jit` with a disk cache."""
    # numba invalidates its cache by the function's own file only, but names it after the function.
    function.__qualname__ += f"_{compute_source_digest(function.__module__)}"
    try:
        return jit(function, cache=True, **options)
    except RuntimeError:  # Neither the package directory nor the user's cache is writable.
        return jit(function, **options)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile for the CPU: cached, without the GIL, and with NumPy's division semantics."""
    if function is None:
        return partial(kernel, **options)
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return compile_cached(njit, function, **defaults | options)


def cuda_kernel(function: Callable[..., None]) -> Any:
    """Compile for the GPU, with the same cache. `utils.cuda.launch_kernel` runs the result."""
    from numba import cuda

    # Without link-time optimization, the GPU runs the PTX that the tests inspect.
    return compile_cached(cuda.jit, function, **{} if config.ENABLE_CUDASIM else {"lto": False})


def shared[Function: Callable[..., Any]](function: Function, **cpu_options: Any) -> Function:
    """Mark scalar code that Python, CPU kernels and CUDA kernels may all call."""
    options = {"pipeline_class": CalleeCompiler, "no_cfunc_wrapper": True} | cpu_options
    overload(function, options, strict=False, target="cpu")(lambda *_, **__: function)
    register_jitable(function)
    return function
