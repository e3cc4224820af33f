"""A module to text IR, which docs/ir.md describes. `pir.formats.text` reads it."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from xdsl.ir import Block

from pir.base.dtypes import as_pairs, is_complex, kind_of
from pir.dialects.base import Op, ops_of
from pir.dialects.building.graph import INLINE_ELEMENTS
from pir.dialects.constant import ConstantOp, WeightOp, looks_anonymous
from pir.dialects.control import FunctionOp, IfOp, RegionOp, ReturnOp, WhileOp
from pir.dialects.names import Names
from pir.dialects.program import Module
from pir.dialects.types import DTYPE_NAMES, type_of
from pir.weights.held import Held, HeldWeights

FORMAT_VERSION = 1

IMPLIED_SETTINGS = ("type", "data", "names")
"""The attributes that have a syntax of their own, and never stand in braces."""


def print_module(module: Module, locations: bool = False, whole: bool = False) -> str:
    """The text. Ops from a model always show their node; with `locations`, all show their place.

    With `whole`, a table of the large weights follows the program, so that it needs no file beside it.
    """
    lines = list(_Printer(module, locations).program())
    if whole and (weights := large_weights(module)):
        rows = (f'  {quote(key)} = "{base64.b64encode(array.tobytes()).decode()}",' for key, array in weights.items())
        lines += ["weights {", *rows, "}"]
    return "\n".join([*lines, ""])


def is_inline(weight: Held) -> bool:
    """Whether a weight's elements go on its op's line."""
    return weight.size <= INLINE_ELEMENTS


def large_weights(module: Module) -> HeldWeights:
    """The weights that the text names, and does not spell out."""
    keys = dict.fromkeys(op.key for op in module.op.walk() if isinstance(op, WeightOp))
    entries = {key: module.weights.entries.get(key) for key in keys}
    return HeldWeights({key: entry for key, entry in entries.items() if entry is not None and not is_inline(entry)})


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def format_array(array: np.ndarray) -> str:
    if is_complex(array.dtype):
        return format_array(as_pairs(array))
    if not array.size:
        return "[]"
    if array.ndim:
        return f"[{', '.join(format_array(array[i, ...]) for i in range(len(array)))}]"
    if array.dtype.kind == "b":
        return "true" if array else "false"
    if array != array and array.tobytes() != np.array(np.nan, array.dtype).tobytes():
        return f"0x{int(array.view(f'u{array.itemsize}')):X}"
    text = str(array[()])
    # The shortest digits are read as a double first, and rounding twice could land on a neighbour.
    return text if kind_of(array.dtype) != "f" or np.array(float(text), array.dtype) == array else repr(float(array))


def format_setting(value: Any) -> str:
    if isinstance(value, np.dtype):
        return DTYPE_NAMES[value]
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple) and value and isinstance(value[0], str):
        return f"[{', '.join(map(quote, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


class _Printer:
    def __init__(self, module: Module, locations: bool) -> None:
        self.module, self.locations, self.name = module, locations, Names()

    def program(self) -> Iterator[str]:
        op, inputs = self.module.op, []
        for value, name, dims in zip(op.body.args, op.names, op.dims, strict=True):
            text = f"{self.name(value)}: {type_of(value)}"
            text += f" as {quote(name)}" * (self.name(value) != f"%{name}")
            inputs.append(text + f" dims [{', '.join(map(quote, dims))}]" * bool(dims))
        yield f"pir.program version {FORMAT_VERSION} ({', '.join(inputs)}) {{"
        yield from self.block(op.body, "  ")
        yield "}"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in ops_of(block):
            if isinstance(op, FunctionOp):
                yield from self.function(op, indent)
                continue
            head = indent + f"{', '.join(map(self.name, op.results))} = " * bool(op.results) + op.name
            if not isinstance(op, RegionOp):
                yield " ".join(filter(None, (head, self.operands(op), self.settings(op)))) + self.ending(op)
                continue
            operands = [self.name(value) for value in op.operands]
            if isinstance(op, IfOp | WhileOp):
                head += f" {operands.pop(0)}"
            if not isinstance(op, IfOp):
                pairs = zip(op.blocks[0].args, operands, strict=True)
                head += f" ({', '.join(f'{self.name(inner)} = {outer} : {type_of(inner)}' for inner, outer in pairs)})"
            for index, inner in enumerate(op.blocks):
                yield f"{indent}}} else {{" if index else f"{head} {{"
                yield from self.block(inner, indent + "  ")
            yield f"{indent}}}{self.ending(op)}"

    def function(self, op: FunctionOp, indent: str) -> Iterator[str]:
        parameters = ", ".join(f"{self.name(value)}: {type_of(value)}" for value in op.body.args)
        yield f"{indent}{op.name} {quote(op.key)} ({parameters}){self.ending(op)} {{"
        yield from self.block(op.body, indent + "  ")
        yield f"{indent}}}"

    def operands(self, op: Op) -> str:
        if isinstance(op, ConstantOp):
            return format_array(op.array)
        if isinstance(op, WeightOp):
            weight = self.module.weights.get(op.key) if (op.type.size or 0) <= INLINE_ELEMENTS else None
            return "" if weight is None else format_array(weight)
        names = [self.name(value) for value in op.operands]
        if isinstance(op, ReturnOp):
            names = [text + f" as {quote(op.names[i])}" * (op.names[i] != f"out{i}") for i, text in enumerate(names)]
        return ", ".join(names)

    def settings(self, op: Op) -> str:
        defaults = {key: setting.default for key, setting in op.SETTINGS.items()}
        if isinstance(op, WeightOp):
            defaults["anonymous"] = looks_anonymous(op.key)
        shown = [
            f"{key} = {format_setting(value)}"
            for key, value in op.settings.items()
            if key not in IMPLIED_SETTINGS and (isinstance(value, np.dtype) or value != defaults[key])
        ]
        return f"{{{', '.join(shown)}}}" if shown else ""

    def ending(self, op: Op) -> str:
        types = [op.settings["type"]] if "type" in op.SETTINGS else [*map(type_of, op.results)]
        text, place = f" : {', '.join(map(str, types))}" * bool(types), op.place
        if place.node or (self.locations and place):
            text += f" loc({quote(PurePath(place.file).name)}" + f":{place.line}:{place.column}" * bool(place.line)
            text += f" node {quote(place.node)}" * bool(place.node) + ")"
        return text
