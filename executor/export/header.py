"""The text of a library's header."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from pir.base.ports import Port, show_shape
from pir.executor.compile.cpu.hosts.c_library import EXPORTS
from pir.executor.compile.cpu.hosts.c_records import DL_CODES, DL_CPU, OPTIONS, Status
from pir.executor.export.signature import Signature
from pir.executor.targets import CpuTarget

BANNER = "A program that pir has compiled"
"""How a header's first comment starts."""
_MEANINGS = {
    Status.OK: "",
    Status.DONE: "The stream has no more items.",
    Status.LOAD_ERROR: "The CPU lacks a feature, or the weights cannot be used.",
    Status.INPUT_ERROR: "The arguments do not fit the program.",
    Status.RUN_ERROR: "An op failed on the values of this run.",
    Status.MEMORY_ERROR: "The run needs more memory than its limit, or than the system gives.",
    Status.TIMEOUT_ERROR: "The run was stopped at its time limit.",
    Status.CANCELLED: "The run was stopped by pir_cancel.",
    Status.LEAK_ERROR: "A buffer outlived its run.",
}
_CODES = ", ".join(f"kDL{name.title().replace('Ui', 'UI')} = {code}" for name, code in DL_CODES.items())

_DLPACK = f"""\
/* What this library uses of DLPack. To have all of it, include dlpack.h first. */
#if !defined(DLPACK_DLPACK_H_) && !defined(PIR_HAS_DLTENSOR)
#define PIR_HAS_DLTENSOR
typedef enum {{ kDLCPU = {DL_CPU} }} DLDeviceType;
typedef enum {{ {_CODES} }} DLDataTypeCode;
typedef struct {{ DLDeviceType device_type; int32_t device_id; }} DLDevice;
typedef struct {{ uint8_t code; uint8_t bits; uint16_t lanes; }} DLDataType;
typedef struct {{
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements */
    uint64_t byte_offset;
}} DLTensor;
#endif
"""


def _quoted(text: str) -> str:
    """A user's text, such that it can neither end a comment nor form a trigraph."""
    return re.sub(r"[*?]", lambda found: f"\\x{ord(found[0]):02x}", json.dumps(text))


def _tensor(port: Port) -> str:
    shape = port.shape and [_quoted(size) if isinstance(size, str) else size for size in port.shape]
    return f"{port.dtype.name} {show_shape(shape)}"


def _summary(signature: Signature, target: CpuTarget) -> Iterator[str]:
    yield f"{BANNER} for {target.machine}-{target.system}."
    if target.features:
        yield f"The CPU must have {', '.join(sorted(target.features))}."
    yield ""
    for number, port in enumerate(signature.inputs):
        written = f", written in place as output {signature.written[number]}" if number in signature.written else ""
        yield f"input {number}, {_quoted(port.name)}: {_tensor(port)}{written}"
    for number, item in enumerate(signature.items):
        yield f"item of kind {number}: {', '.join(map(_tensor, item.parts)) or 'no tensors'}"
        if item.reply:
            yield f"  its reply: {', '.join(map(_tensor, item.reply.ports))}"
    for number, port in enumerate(signature.outputs):
        yield f"output {number}, {_quoted(port.name)}: {_tensor(port)}"
    for name, size in signature.files.items():
        yield f"file {_quoted(name)}: {size:,} bytes"


def _with_comment(code: str, comment: str) -> str:
    return f"    {code:<28} /* {comment} */" if comment else f"    {code}"


def _declarations(signature: Signature) -> Iterator[str]:
    yield "enum {"
    for status in Status:
        yield _with_comment(f"PIR_{status.name} = {status.value},", _MEANINGS[status])
    yield "    PIR_STATUS_COUNT\n};\n"
    counts = {"INPUT": len(signature.inputs), "OUTPUT": len(signature.outputs), "ITEM": signature.item_parts}
    yield f"enum {{ {', '.join(f'PIR_{name}_COUNT = {count}' for name, count in counts.items())} }};\n"
    yield "/* Set the size. Any other member that is 0 has its default. */\ntypedef struct pir_options {"
    for member in OPTIONS:
        yield _with_comment(f"{member.declaration.format(member.name)};", member.meaning)
    yield "} pir_options;\n\ntypedef struct pir_model pir_model;\ntypedef struct pir_runner pir_runner;\n"
    for export in EXPORTS:
        meaning = export.meaning.replace("\n", "\n   ")
        yield f"/* {meaning} */\n{export.returns}pir_{export.name}({export.parameters});\n"


def header(signature: Signature, target: CpuTarget, prefix: str) -> str:
    summary = "\n".join(f" * {line}".rstrip() for line in _summary(signature, target))
    prefixes = {"pir_": f"{prefix}_", "PIR_": f"{prefix.upper()}_"}
    declarations = re.sub(r"\b(pir|PIR)_", lambda found: prefixes[found[0]], "\n".join(_declarations(signature)))
    guard = f"PIR_LIBRARY_{prefix}_H"
    return f"""\
/*
{summary}
 */
#ifndef {guard}
#define {guard}

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{_DLPACK}
{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""
