"""A program as JSON that names none of our classes: the form that is pickled, hashed and kept in compiled files.

It is a stored format. Version 1 is one object:

    version   1
    types     a table. A row is ["tensor", dtype, shape] or ["array", dtype, shape], or ["array", dtype] for an empty
              list. A dtype is spelt as in text IR. A shape has null for a dynamic size, and is null if unranked.
    places    a table of [file, line, column, node, the source line]
    program   an op

    op        [name, operands, settings, place, blocks, results]
    block     [arguments, ops]
    value     [type, name hint or null], for each argument and each result

Types and places are rows of their tables. An operand is the number of its value, in order of definition: a block's
arguments, then for each op its blocks and then its results. Settings are an object with all of them, defaults too. There
a float is a string, so that it may be infinite, and bytes are little-endian, in base64. Weights are not part of it.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.dialects.base import OPS, Op, ops_of
from pir.dialects.control import ProgramOp
from pir.dialects.names import set_name
from pir.dialects.types import DTYPE_NAMES, DTYPES, ArrayType, TensorType, Type, type_of
from pir.dialects.verify import verify
from pir.errors import LoadError, Place

VERSION = 1


def dumps(op: ProgramOp) -> bytes:
    """Equal programs give equal bytes."""
    writer = _Writer()
    program = writer.op(op)
    document = {
        "version": VERSION,
        "types": [*map(_type_row, writer.types)],
        "places": [*writer.places],
        "program": program,
    }
    return json.dumps(document, separators=(",", ":"), check_circular=False).encode()


def loads(data: bytes) -> ProgramOp:
    """A verified program."""
    try:
        document = json.loads(data)
        if (version := document["version"]) > VERSION:
            raise LoadError(f"the stored program has version {version}, but this pir reads up to {VERSION}: upgrade it")
        op = _Reader(document).op(document["program"])
        if not isinstance(op, ProgramOp):
            raise ValueError(op.name)
        verify(op)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise LoadError(f"the stored program is damaged ({error!r})") from None
    return op


def _type_row(type_: Type) -> list[Any]:
    if isinstance(type_, TensorType):
        return ["tensor", DTYPE_NAMES[type_.dtype], [n and int(n) for n in type_.shape] if type_.ranked else None]
    return ["array", DTYPE_NAMES[type_.dtype]] if type_.empty else ["array", *_type_row(type_.element)[1:]]


def _row_type(kind: str, dtype: str, *shape: Any) -> Type:
    element = TensorType(DTYPES[dtype], *shape) if shape else DTYPES[dtype]
    return element if kind == "tensor" and isinstance(element, TensorType) else ArrayType(element)


def _tuples(item: Any) -> Any:
    return tuple(map(_tuples, item)) if isinstance(item, list) else item


class _Writer:
    def __init__(self) -> None:
        self.types: dict[Type, int] = {}
        self.places: dict[tuple[Any, ...], int] = {}
        self.numbers: dict[SSAValue, int] = {}

    def op(self, op: Op) -> list[Any]:
        at = op.place
        return [
            op.name,
            [self.numbers[value] for value in op.operands],
            {key: self.setting(getattr(op, key)) for key in sorted(op.SETTINGS)},
            self.places.setdefault((at.file, at.line, at.column, at.node, at.text), len(self.places)),
            [[self.define(block.args), [*map(self.op, ops_of(block))]] for block in op.blocks],
            self.define(op.results),
        ]

    def define(self, values: Sequence[SSAValue]) -> list[Any]:
        rows = []
        for value in values:
            self.numbers[value] = len(self.numbers)
            rows.append((self.types.setdefault(type_of(value), len(self.types)), value.name_hint))
        return rows

    def setting(self, value: Any) -> Any:
        if isinstance(value, int | tuple | str):
            return value
        if isinstance(value, float):
            return repr(float(value))
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        if isinstance(value, np.dtype):
            return DTYPE_NAMES[value]
        return self.types.setdefault(value, len(self.types))


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self.types = [_row_type(*row) for row in document["types"]]
        self.places = [Place(*row) for row in document["places"]]
        self.values: list[SSAValue] = []

    def op(self, row: list[Any]) -> Op:
        name, operands, settings, place, blocks, results = row
        if (cls := OPS.get(name)) is None:
            raise LoadError(f"the stored program has the op {name}, which this pir lacks: upgrade it")
        for key in settings.keys() - cls.SETTINGS.keys():
            raise LoadError(f"the stored program gives {name} the attribute {key!r}, which this pir lacks: upgrade it")
        settings = {key: self.setting(cls.SETTINGS[key].kind, value) for key, value in settings.items()}
        operands, types = [self.values[i] for i in operands], [self.types[type_] for type_, _ in results]
        op = cls.make(operands, settings, self.places[place], [*map(self.block, blocks)], types)
        self.define(op.results, results)
        return op

    def block(self, row: list[Any]) -> Block:
        arguments, ops = row
        block = Block(arg_types=[self.types[type_].attribute for type_, _ in arguments])
        self.define(block.args, arguments)
        block.add_ops(map(self.op, ops))
        return block

    def define(self, values: Sequence[SSAValue], rows: list[Any]) -> None:
        for value, (_, hint) in zip(values, rows, strict=True):
            set_name(value, hint)
        self.values += values

    def setting(self, kind: Any, value: Any) -> Any:
        if kind is float:
            return float(value)
        if kind is bytes:
            return base64.b64decode(value, validate=True)
        if kind is np.dtype:
            return DTYPES[value]
        return self.types[value] if kind in (TensorType, ArrayType) else _tuples(value)
