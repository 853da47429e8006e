"""Every use of numba's and llvmlite's private interfaces. Check them before raising the bounds in pyproject.toml."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.registry import CPUDispatcher

unpack_tuple: Callable[..., Any] = cgutils.unpack_tuple
declare_function: Callable[..., Any] = cgutils.get_or_insert_function
is_not_null: Callable[..., Any] = cgutils.is_not_null

# The compiled code runs without Python and without numba's runtime.
_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_rewrites": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

# By default numba optimises and assembles each function, together with all that it calls, at every level of calls.
# That takes minutes. We skip these stages and optimise the whole module once, which takes seconds.
_SKIPPED_STAGES = [
    (JITCodeLibrary, "_optimize_functions"),
    (JITCodeLibrary, "_optimize_final_module"),
    (JITCodeLibrary, "_finalize_specific"),
    (JITCPUCodegen, "set_env"),
]

# This calls a function with numba's signature, which has extra places for a result and an exception, from the
# signature that torch's threads call.
_ENTRY_POINT = """
declare i32 @"{name}"(ptr, ptr, ptr)

define void @run(i64 %first_thread, i64 %stop_thread, ptr %program) {{
    %result = alloca ptr
    %exception = alloca ptr
    call i32 @"{name}"(ptr %result, ptr %exception, ptr %program)
    ret void
}}
"""


class BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat16, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


class _Dispatcher(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Translate a function once for all values of its constant arguments. numba would do it once for each value."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def jit(body: Callable[..., Any]) -> Any:
    return _Dispatcher(body, targetoptions=dict(_OPTIONS))


def translate(run: Any) -> tuple[str, str]:
    """Two modules of unoptimised LLVM IR: the function `run(program)` with all that it calls, and a C entry point."""
    for owner, stage in _SKIPPED_STAGES:
        setattr(owner, stage, lambda *_: 0)
    run.compile((types.CPointer(types.int64),))
    (compiled,) = run.overloads.values()
    return compiled.library.get_llvm_str(), _ENTRY_POINT.format(name=compiled.fndesc.mangled_name)


def symbol_names(function: Any) -> list[str]:
    """The names that the function's translations have in the LLVM IR."""
    return [compiled.fndesc.mangled_name for compiled in function.overloads.values()]
