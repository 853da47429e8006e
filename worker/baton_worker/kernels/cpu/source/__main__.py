"""Compile a bundle into code that needs nothing but the C library, and write that to standard output."""

import sys

from llvmlite import binding as llvm

from baton_worker.kernels.cpu.source import schedule
from baton_worker.kernels.cpu.source.language import numba_private
from baton_worker.kernels.cpu.source.language.scalars import BUNDLE, INLINED


def main(form: str) -> None:
    kernels, entry_point = numba_private.translate(schedule.run)
    module = llvm.parse_assembly(kernels)
    module.link_in(llvm.parse_assembly(entry_point))
    inlined = {name for function in INLINED for name in numba_private.symbol_names(function)}
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name in inlined:
            symbol.add_function_attribute("alwaysinline")
        if not symbol.is_declaration and symbol.name != "run":
            symbol.linkage = "internal"

    llvm.set_option("", "--unroll-runtime=false")  # one step of a tile's loop is long enough without unrolling
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = BUNDLE.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=3, codemodel="jitdefault", jit=True
    )
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    sys.stdout.buffer.write(
        machine.emit_assembly(module).encode() if form == "assembly" else machine.emit_object(module)
    )


main(sys.argv[2])
