"""Rebuilds the programs that release 266d435 pickled, as nested lists of ops, types and places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.dialects.base import OPS
from pir.dialects.constant import WeightOp, looks_anonymous
from pir.dialects.control import ProgramOp
from pir.dialects.names import set_name
from pir.errors import Place


def unflatten(settings: dict[str, Any], place: Place, body: tuple[Any, ...]) -> ProgramOp:
    return ProgramOp.make([], settings, place, [_block(body, [])])


def _block(flat: tuple[Any, ...], values: list[SSAValue]) -> Block:
    def define(new: Sequence[SSAValue], facts: list[tuple[Any, str | None]]) -> None:
        for value, (_, hint) in zip(new, facts, strict=True):
            set_name(value, hint)
        values.extend(new)

    arguments, ops = flat
    block = Block(arg_types=[type_.attribute for type_, _ in arguments])
    define(block.args, arguments)
    for name, operands, settings, place, blocks, results in ops:
        if name == WeightOp.name:
            settings = settings | {"anonymous": looks_anonymous(settings["key"])}
        inner, types = [_block(item, values) for item in blocks], [type_ for type_, _ in results]
        block.add_op(op := OPS[name].make([values[i] for i in operands], settings, place, inner, types))
        define(op.results, results)
    return block
