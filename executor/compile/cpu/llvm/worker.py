"""LLVM IR to machine code. It imports nothing of pir, so that it starts quickly as a process of its own.

As a script it answers each pickled tuple of arguments on standard input with the pickled result.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import signal
import sys

import llvmlite.binding as llvm


def _is_this_architecture(triple: str) -> bool:
    return triple.startswith("x86_64") == llvm.get_process_triple().startswith("x86_64")


@functools.cache
def _machine(triple: str, features: str, optimise: bool) -> llvm.TargetMachine:
    """It has only `features` beyond the base of the architecture, so that it is known exactly what the code needs."""
    if _is_this_architecture(triple):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    cpu = "x86-64" if triple.startswith("x86_64") else "generic"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2 * optimise, "pic", "small")


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """No instruction has a fast-math flag, so no result changes, and a sum of floats stays in order."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = True
    with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)


def translate(text: str, triple: str, features: str, optimise: bool, assembly: bool = False) -> bytes:
    machine = _machine(triple, features, optimise)
    cpu = llvm.get_host_cpu_name() if _is_this_architecture(triple) else "generic"
    tuned = text.replace(" nounwind {", f' nounwind "tune-cpu"="{cpu}" {{')
    with llvm.create_context() as context, llvm.parse_assembly(tuned, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if optimise and '"pir-optimise"' in text:
            _run_passes(module, machine)
        return str(machine.emit_assembly(module)).encode() if assembly else bytes(machine.emit_object(module))


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(translate(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
