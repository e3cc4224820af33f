"""C as a host: the functions that a library exports, and the code that it has beside its program's."""

from __future__ import annotations

import functools
from typing import NamedTuple

from pir.base.ownership import ALIGNMENT
from pir.errors import InputError
from pir.executor.compile.cpu.hosts import (
    c_cpu,
    c_errors,
    c_model,
    c_records,
    c_runner,
    c_system,
    c_tensors,
    c_text,
    c_weights,
    c_windows,
)
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.llvm.code import PTR, SHARED, Function, Unit, Val
from pir.executor.compile.cpu.llvm.machine_code import define_as_bytes
from pir.executor.compile.cpu.llvm.routine import Import, define_all
from pir.executor.compile.cpu.support import whole
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.targets import CpuTarget


class Export(NamedTuple):
    """The texts are for the header, with `pir_` and `PIR_` for the prefix."""

    name: str
    routine: Import
    returns: str
    parameters: str
    meaning: str


_RUNNER, _INPUTS = "pir_runner *runner", "const DLTensor *inputs, size_t input_count"
EXPORTS = (
    Export(
        "open",
        c_model.open_,
        "int ",
        "const pir_options *options, pir_model **model",
        "Checks the CPU and maps the weights. The options may be NULL. Threads may share a model.",
    ),
    Export("close", c_model.close, "void ", "pir_model *model", "The model lasts until its runners are freed too."),
    Export(
        "signature",
        c_model.signature,
        "const char *",
        "const pir_model *model",
        "The names, dtypes and shapes of the inputs, the outputs, the items and their replies, and the sizes of the files,\n"
        "as JSON. The model may be NULL.",
    ),
    Export(
        "metadata",
        c_model.metadata,
        "const char *",
        "const pir_model *model",
        "The metadata that the program was saved with, as a JSON object. It is valid as long as the model.",
    ),
    Export(
        "file",
        c_model.file,
        "const void *",
        "const pir_model *model, const char *name, size_t *size",
        "The bytes of a file that the program was saved with, or NULL if none has this name, which is in UTF-8. A zero\n"
        "follows them, and they are valid as long as the model. The size may be NULL.",
    ),
    Export(
        "runner_new",
        c_runner.new,
        "int ",
        "pir_model *model, pir_runner **runner",
        "A runner has a pool of memory and the program's state, and serves one thread at a time.",
    ),
    Export("runner_free", c_runner.free, "void ", _RUNNER, "Frees its outputs and its state too."),
    Export(
        "run",
        c_runner.run,
        "int ",
        f"{_RUNNER}, {_INPUTS}, DLTensor *outputs, size_t output_count",
        "Inputs are borrowed, and null strides mean row-major. Outputs are filled in, row-major. They are valid until\n"
        "the runner's next run or item, and may be that run's inputs. After an error, none is valid.",
    ),
    Export(
        "start",
        c_runner.start,
        "int ",
        f"{_RUNNER}, {_INPUTS}",
        "Starts a stream, and drops any that is open. The inputs' elements must stay as they are until it ends.",
    ),
    Export(
        "next",
        c_runner.next_,
        "int ",
        f"{_RUNNER}, DLTensor *item, size_t count",
        "Runs to the next item, and gives PIR_OK, PIR_DONE or an error. The count is PIR_ITEM_COUNT.",
    ),
    Export(
        "send",
        c_runner.send,
        "int ",
        f"{_RUNNER}, const DLTensor *reply, size_t reply_count, DLTensor *item, size_t count",
        "As pir_next, with a reply to the last item, which is copied. A reply_count of 0 sends none. A reply that does\n"
        "not fit gives PIR_INPUT_ERROR, and leaves the stream and its last item as they were.",
    ),
    Export(
        "item_kind",
        c_runner.item_kind,
        "int ",
        f"const {_RUNNER}",
        "Which of the signature's items the last one was, or -1. The tensors that it lacks are all zeros.",
    ),
    Export(
        "results",
        c_runner.results,
        "int ",
        f"{_RUNNER}, DLTensor *outputs, size_t output_count",
        "The outputs of a stream that has given PIR_DONE.",
    ),
    Export(
        "cancel", c_runner.cancel, "void ", _RUNNER, "Stops the run or the stream that is under way, from any thread."
    ),
    Export("release", c_runner.release, "void ", _RUNNER, "Gives up the outputs and any open stream. The state stays."),
    Export(
        "error",
        c_errors.message,
        "const char *",
        f"const {_RUNNER}",
        "Why the runner's last call failed, in UTF-8, with the place in the source. With NULL, why this thread's last\n"
        "call without a runner did, such as pir_open.",
    ),
    Export(
        "memory",
        c_runner.memory,
        "void ",
        f"const {_RUNNER}, size_t *live, size_t *peak",
        "The bytes that are held now, the outputs included, and the most that the last run held. Either may be NULL.",
    ),
    Export("reserved", c_runner.reserved, "size_t ", f"const {_RUNNER}", "The bytes that the pool has, live or idle."),
    Export("shrink", c_runner.shrink, "size_t ", _RUNNER, "Frees the idle bytes, and gives their number."),
)


@functools.cache
def _host_text(target: CpuTarget) -> str:
    unit = Unit()
    with compiling_for(target):
        define_all(unit, c_text, c_system, c_errors, c_weights, c_model, c_tensors, c_runner)
        if target.is_x86:
            define_all(unit, c_cpu)
    if target.system == "windows":
        define_as_bytes(unit, "___chkstk_ms", c_windows.STACK_PROBE)
    return SHARED + unit.text()


def check_prefix(prefix: str, target: CpuTarget) -> None:
    code = whole.text(target.baseline) + _host_text(target.baseline)
    for export in EXPORTS:
        if f"@{prefix}_{export.name}(" in code:
            raise InputError(f"the prefix {prefix!r} is taken: the library has a {prefix}_{export.name} of its own")


def _define_data(unit: Unit, getter: Import, content: bytes) -> None:
    name, digits = f"{getter.name}.bytes", "\\" + content.hex("\\")
    unit.globals[name] = f'@{name} = private constant [{len(content)} x i8] c"{digits}", align {ALIGNMENT}'
    f = Function(unit, getter.name, (), getter.returns)
    f.leave(Val(f, f"@{name}", PTR))


def object_files(target: CpuTarget, prefix: str, description: bytes, weights: bytes) -> list[bytes]:
    """They run on any CPU of the target's architecture. `weights` are those that the library itself holds."""
    baseline, own = target.baseline, Unit()
    _define_data(own, c_records.description, description)
    _define_data(own, c_records.embedded_weights, weights or b"\0")
    for export in EXPORTS:
        f = Function(own, f"{prefix}_{export.name}", export.routine.parameters, export.routine.returns)
        f.visibility = "dllexport" if target.system == "windows" else "default"
        f.leave(export.routine(f, *f.arguments))
    with compiling_for(baseline):
        texts = [whole.text(baseline), _host_text(baseline), own.text()]
        return objects.compile_all([(text, True) for text in texts], for_linker=True)
