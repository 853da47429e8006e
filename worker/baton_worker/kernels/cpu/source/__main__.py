"""Compile a bundle into a file that needs nothing but the C library."""

import sys
from pathlib import Path

from llvmlite import binding as llvm

from baton_worker.kernels.cpu.source import numba_private, schedule
from baton_worker.kernels.cpu.source.language import BUNDLE, INLINED


def main(path: Path) -> None:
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
    path.write_bytes(machine.emit_assembly(module).encode() if path.suffix == ".s" else machine.emit_object(module))


main(Path(sys.argv[2]))
