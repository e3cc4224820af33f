"""A module to MLIR's generic form."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import PurePath

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.printer import Printer

from pir.dialects.base import Op
from pir.dialects.constant import WeightOp
from pir.dialects.locations import location_of
from pir.dialects.names import Names
from pir.dialects.printer import is_inline
from pir.dialects.program import Module, copied
from pir.errors import Place


def print_generic(module: Module, whole: bool = False) -> str:
    """The text. Small weights are spelt out, and with `whole` the large ones too."""
    program, name = copied(module.op), Names()
    for op in program.walk():
        assert isinstance(op, Op)
        for value in _defined(op):
            if value.name_hint:  # xDSL reads %x_1 as another %x, but keeps %x.1 apart
                value.name_hint = re.sub(r"_(\d+)$", r".\1", name(value)[1:])
        if isinstance(op, WeightOp) and (is_inline(array := module.weights[op.key]) or whole):
            op.elements = array
        for key, definition in op.get_irdl_definition().properties.items():
            if definition.default_value is not None and op.properties[key] == definition.default_value:
                del op.properties[key]
        at = op.place
        op.location = location_of(Place(_printable(PurePath(at.file).name), at.line, at.column, _printable(at.node)))
    printer = _Printer(stream := io.StringIO(), print_generic_format=True, print_debuginfo=True)
    printer.print_op(ModuleOp([program]))
    return stream.getvalue().removesuffix(" loc(unknown)") + "\n"


def _defined(op: Op) -> Iterator[SSAValue]:
    yield from op.results
    for block in op.blocks:
        yield from block.args


def _printable(text: str) -> str:
    """xDSL cannot read a location whose string has both an escape and a character outside ASCII."""
    return text if text.isascii() else "".join(c if c.isprintable() and c not in '"\\' else "?" for c in text)


class _Printer(Printer):
    def print_string_literal(self, string: str) -> None:
        if string.isascii() or _printable(string) != string:
            super().print_string_literal(string)
        else:
            self.print_string(f'"{string}"')

    def print_bytes_literal(self, bytestring: bytes) -> None:
        if bytestring.isalnum():  # a weight's digits, which xDSL would print one by one
            self.print_string(f'"{bytestring.decode()}"')
        else:
            super().print_bytes_literal(bytestring)

    def print_block_argument(self, arg: BlockArgument, print_type: bool = True) -> None:
        self.print_ssa_value(arg)  # with no location, which only ops have
        if print_type:
            self.print_string(": ")
            self.print_attribute(arg.type)
