"""What pir-run --info prints of a program."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pir.base.ports import Port, show_shape
from pir.base.units import format_bytes
from pir.dialects.base import LiteralOp
from pir.dialects.control import TerminatorOp, walk
from pir.dialects.program import Module
from pir.errors import UnsupportedError
from pir.executor import pirc
from pir.executor.attachments import Attachments
from pir.formats.load import load_module


def info_lines(source: str) -> Iterator[str]:
    """The inputs, the outputs and the ops. A model with unsupported ops still gets the first two."""
    try:
        module = _module(source)
    except UnsupportedError as error:
        yield from _ports("inputs", error.inputs)
        yield from _ports("outputs", error.outputs)
        yield "unsupported ops:\n  " + error.message.replace("\n", "\n  ")
        return
    yield from _ports("inputs", module.program().inputs)
    yield from _ports("outputs", module.program().outputs)
    ops = Counter(op.name[4:] for op in walk(module.body) if not isinstance(op, LiteralOp | TerminatorOp))
    yield f"ops: {ops.total()}" + f" ({', '.join(f'{n} {name}' for name, n in ops.most_common())})" * bool(ops)
    yield f"weights: {len(module.weights)} ({format_bytes(sum(array.nbytes for array in module.weights.entries.values()))})"
    yield "unsupported ops: none"
    if pirc.is_compiled_file(source):
        yield from _attached(pirc.attachments_of(Path(source)))


def _attached(attachments: Attachments) -> Iterator[str]:
    keys = json.loads(attachments.json())
    if keys:
        yield f"metadata: {', '.join(keys)}"
    if attachments:
        yield "files:"
        for name, size in attachments.sizes().items():
            yield f"  {name}  {format_bytes(size)}"


def _module(source: str) -> Module:
    if pirc.is_compiled_file(source):
        return Module.view(pirc.load(Path(source)).source.program())
    return load_module(source)


def _ports(title: str, ports: Sequence[Port]) -> Iterator[str]:
    yield f"{title}:" if ports else f"{title}: none"
    width = max((len(port.name) for port in ports), default=0)
    for port in ports:
        yield f"  {port.name:{width}}  {'sequence of ' * port.is_array}{port.dtype} {show_shape(port.shape)}"
