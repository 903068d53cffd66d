"""A numba pipeline for functions that only other compiled functions call.

By default numba optimizes each callee and generates its machine code, then links its LLVM IR into
the caller and repeats both, at every level of the call graph. This pipeline stops at the IR, so
that only the kernel is optimized. That about halves the compilation time.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class CalleeLibrary(JITCodeLibrary):
    """LLVM IR that can be linked into a caller, but not executed."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class CalleeCompiler(Compiler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        context = self.state.targetctx  # A copy that belongs to this compilation.
        self.state.library = CalleeLibrary(context.codegen(), "callee")
        context.get_executable = _finalize_library


def _finalize_library(library: CalleeLibrary, *_: Any) -> Any:
    library.finalize()
    # numba needs a unique built-in function as the entry point. It serves as a key only.
    return library.__sizeof__
