"""Detection of a CUDA device, and the launch of kernels on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from cpcore.utils.extras import format_install_command

BACKENDS = ("auto", "cpu", "cuda")
BLOCK_SIZE = 128  # threads


@cache
def has_gpu() -> bool:
    """Return whether numba finds a CUDA device, or simulates one."""
    try:
        from numba import cuda
    except ImportError:
        return False
    return bool(cuda.is_available())


def require_gpu() -> None:
    if not has_gpu():
        raise RuntimeError(
            'backend="cuda" found no CUDA device; use backend="cpu". It needs an NVIDIA GPU, its '
            f"driver and the [cuda] extra: {format_install_command('cuda')}"
        )


@contextmanager
def configure_compiler() -> Iterator[None]:
    """Adapt numba-cuda while it compiles or launches one of cpcore's kernels."""
    from unittest.mock import patch

    from numba.cuda.cudadrv import nvvm

    compile_ir = nvvm.compile_ir
    with (
        # The CPU rounds each product. A fused multiply-add does not, and a particle filter
        # amplifies the difference. numba-cuda has no option that turns it off.
        patch.object(nvvm, "compile_ir", lambda ir, **flags: compile_ir(ir, fma=False, **flags)),
        # numba-cuda 0.30 refers to np.row_stack, which NumPy 2.5 removed.
        patch.object(np, "row_stack", np.vstack, create=True),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "(?s).*Grid size")  # Small launches are intended.
        yield


def launch_kernel(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Start `kernel` on at least `thread_count` threads, without waiting for it."""
    if thread_count:
        with configure_compiler():
            kernel[-(-thread_count // BLOCK_SIZE), BLOCK_SIZE](*arguments)
