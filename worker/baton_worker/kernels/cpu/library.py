"""Loads the machine code of a bundle of kernels.

The code is compiled once, in a child process, and cached on disk. The worker itself never imports numba.
"""

import functools
import hashlib
import logging
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import msgspec
from llvmlite import binding as llvm

from baton_shared.errors import StartupError
from baton_worker.kernels.cpu.disk import cached_bytes
from baton_worker.kernels.cpu.target import Bundle

log = logging.getLogger(__name__)


def entry_point(bundle: Bundle) -> int:
    """The address of the C function `run(first_thread, stop_thread, program)`."""
    address: int = _engine(bundle).get_function_address("run")
    return address


def compile_bundle(bundle: Bundle, form: Literal["object", "assembly"] = "object") -> bytes:
    log.info("Compiling the %s kernels for this processor. Later starts reuse them.", bundle.kernels)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", "-m", f"{__package__}.source", msgspec.json.encode(bundle).decode(), form]
    result = subprocess.run(command, env=environment, capture_output=True)
    if result.returncode:
        log.error("%s", result.stderr.decode(errors="replace"))
        raise StartupError(f"The CPU kernels did not compile for {bundle.target.cpu}; the compiler's output is above.")
    return result.stdout


@functools.cache
def _engine(bundle: Bundle) -> llvm.ExecutionEngine:
    """Load the bundle. The engine is cached for the life of the process, because the code is freed with it."""
    folder = Path(__file__).parent
    digest = hashlib.sha256(msgspec.json.encode([bundle, version("numba"), version("llvmlite")]))
    for source in [folder / "target.py", *sorted([*folder.glob("ops/*.py"), *folder.glob("source/**/*.py")])]:
        digest.update(source.read_bytes())
    name = f"kernels/{digest.hexdigest()[:32]}"
    code = bytes(cached_bytes(name, functools.partial(compile_bundle, bundle)))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(bundle.target.triple).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
