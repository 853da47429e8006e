"""Compile a bundle into a file that needs nothing but the C library."""

import sys
from pathlib import Path
from typing import Any, cast

from llvmlite import binding as llvm
from numba import types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from baton_worker.kernels.cpu.source import schedule
from baton_worker.kernels.cpu.source.language import BUNDLE, INLINED

# From the signature that torch's threads call to numba's, which has places for a result and an exception.
_ENTRY_POINT = """
declare i32 @"{name}"(ptr, ptr, ptr)

define void @run(i64 %first_thread, i64 %stop_thread, ptr %program) {{
    %result = alloca ptr
    %exception = alloca ptr
    call i32 @"{name}"(ptr %result, ptr %exception, ptr %program)
    ret void
}}
"""

# numba only has to translate. Left alone, it optimises and assembles each function with all that it calls, for the
# host, at every level of calls. That takes minutes, where doing it once for the whole takes seconds.
_SKIPPED_STAGES = [
    (JITCodeLibrary, "_optimize_functions"),
    (JITCodeLibrary, "_optimize_final_module"),
    (JITCodeLibrary, "_finalize_specific"),
    (JITCPUCodegen, "set_env"),
]


def main(path: Path) -> None:
    for owner, stage in _SKIPPED_STAGES:
        setattr(owner, stage, lambda *_: 0)
    dispatcher = cast(Any, schedule.run)
    dispatcher.compile((types.CPointer(types.int64),))
    (compiled,) = dispatcher.overloads.values()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.link_in(llvm.parse_assembly(_ENTRY_POINT.format(name=compiled.fndesc.mangled_name)))
    inlined = {result.fndesc.mangled_name for each in INLINED for result in each.overloads.values()}
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name in inlined:
            symbol.add_function_attribute("alwaysinline")
        if not symbol.is_declaration and symbol.name != "run":
            symbol.linkage = "internal"

    llvm.set_option("", "--unroll-runtime=false")  # a tile's step is long enough as it is
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = BUNDLE.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=3, codemodel="jitdefault", jit=True
    )
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    path.write_bytes(machine.emit_assembly(module).encode() if path.suffix == ".s" else machine.emit_object(module))


main(Path(sys.argv[2]))
