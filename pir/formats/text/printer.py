"""A module to text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from xdsl.ir import Block

from pir.dialects.base import Op, ops_of
from pir.dialects.constant import ConstantOp, WeightOp, looks_anonymous
from pir.dialects.control import IfOp, RegionOp, ReturnOp, WhileOp
from pir.dialects.names import Names
from pir.dialects.program import Module
from pir.dialects.types import DTYPE_NAMES
from pir.formats.text import FORMAT_VERSION, IMPLIED_SETTINGS
from pir.formats.text.literals import format_array, quote
from pir.formats.text.weights import is_inline


def print_module(module: Module, locations: bool = False) -> str:
    """The text. Ops from a model always show their node; with `locations`, all show their place."""
    return "".join(f"{line}\n" for line in _Printer(module, locations).program())


def large_weights(module: Module) -> dict[str, np.ndarray]:
    """The weights that the text names, and does not spell out."""
    keys = dict.fromkeys(op.key for op in module.op.walk() if isinstance(op, WeightOp))
    return {key: module.weights[key] for key in keys if not is_inline(module.weights[key])}


def format_setting(value: Any) -> str:
    if isinstance(value, np.dtype):
        return DTYPE_NAMES[value]
    if isinstance(value, str):
        return quote(value)
    return repr(value) if isinstance(value, float) else json.dumps(value)


class _Printer:
    def __init__(self, module: Module, locations: bool) -> None:
        self.module, self.locations, self.name = module, locations, Names()

    def program(self) -> Iterator[str]:
        op, inputs = self.module.op, []
        for value, name, dims in zip(op.body.args, op.names, op.dims, strict=True):
            text = f"{self.name(value)}: {value.type}"
            text += f" as {quote(name)}" * (self.name(value) != f"%{name}")
            inputs.append(text + f" dims [{', '.join(map(quote, dims))}]" * bool(dims))
        yield f"pir.program version {FORMAT_VERSION} ({', '.join(inputs)}) {{"
        yield from self.block(op.body, "  ")
        yield "}"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in ops_of(block):
            head = indent + f"{', '.join(map(self.name, op.results))} = " * bool(op.results) + op.name
            if not isinstance(op, RegionOp):
                yield " ".join(filter(None, (head, self.operands(op), self.settings(op)))) + self.ending(op)
                continue
            operands = [self.name(value) for value in op.operands]
            if isinstance(op, IfOp | WhileOp):
                head += f" {operands.pop(0)}"
            if not isinstance(op, IfOp):
                pairs = zip(op.blocks[0].args, operands, strict=True)
                head += f" ({', '.join(f'{self.name(inner)} = {outer} : {inner.type}' for inner, outer in pairs)})"
            for index, inner in enumerate(op.blocks):
                yield f"{indent}}} else {{" if index else f"{head} {{"
                yield from self.block(inner, indent + "  ")
            yield f"{indent}}}{self.ending(op)}"

    def operands(self, op: Op) -> str:
        if isinstance(op, ConstantOp):
            return format_array(op.array)
        if isinstance(op, WeightOp):
            weight = self.module.weights[op.key]
            return format_array(weight) if is_inline(weight) else ""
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
        types = [op.settings["type"]] if "type" in op.SETTINGS else op.result_types
        text, place = f" : {', '.join(map(str, types))}" * bool(types), op.place
        if place.node or (self.locations and place):
            text += f" loc({quote(PurePath(place.file).name)}" + f":{place.line}:{place.column}" * bool(place.line)
            text += f" node {quote(place.node)}" * bool(place.node) + ")"
        return text
