"""What pir-run prints of a program and of its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pir.dialects.base import LiteralOp
from pir.dialects.control import TerminatorOp, walk
from pir.dialects.program import Port
from pir.errors import UnsupportedError
from pir.formats.load import load_module
from pir.ports import show_shape
from pir.units import format_bytes


def output_lines(outputs: Sequence[Any], ports: Sequence[Port]) -> Iterator[str]:
    for output, port in zip(outputs, ports, strict=True):
        if not port.is_array:
            yield _tensor(port.name, output)
            continue
        yield f"{port.name}: sequence of {len(output)}"
        yield from (_tensor(f"{port.name}[{i}]", item) for i, item in enumerate(output))


def _tensor(name: str, array: np.ndarray) -> str:
    text = np.array2string(array, max_line_width=100, separator=", ")
    return f"{name}: {array.dtype} {show_shape(array.shape)} =" + ("\n" if "\n" in text else " ") + text


def info_lines(source: str) -> Iterator[str]:
    """The inputs, the outputs and the ops. A model with unsupported ops still gets the first two."""
    try:
        module = load_module(source)
    except UnsupportedError as error:
        yield from _ports("inputs", error.inputs)
        yield from _ports("outputs", error.outputs)
        yield "unsupported ops:\n  " + error.message.replace("\n", "\n  ")
        return
    yield from _ports("inputs", module.program().inputs)
    yield from _ports("outputs", module.program().outputs)
    ops = Counter(op.name[4:] for op in walk(module.body) if not isinstance(op, LiteralOp | TerminatorOp))
    yield f"ops: {ops.total()}" + f" ({', '.join(f'{n} {name}' for name, n in ops.most_common())})" * bool(ops)
    yield f"weights: {len(module.weights)} ({format_bytes(sum(array.nbytes for array in module.weights.values()))})"
    yield "unsupported ops: none"


def _ports(title: str, ports: Sequence[Port]) -> Iterator[str]:
    yield f"{title}:" if ports else f"{title}: none"
    width = max((len(port.name) for port in ports), default=0)
    for port in ports:
        yield f"  {port.name:{width}}  {'sequence of ' * port.is_array}{port.dtype} {show_shape(port.shape)}"
