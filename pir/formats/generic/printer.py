"""A module to MLIR's generic form."""

from __future__ import annotations

import io
from pathlib import PurePath

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument
from xdsl.printer import Printer

from pir.dialects.base import Op
from pir.dialects.constant import WeightOp
from pir.dialects.locations import location_of
from pir.dialects.names import name_for_xdsl
from pir.dialects.printer import is_inline
from pir.dialects.program import Module, copied
from pir.errors import Place


def print_generic(module: Module, whole: bool = False) -> str:
    """The text. Small weights are spelt out, and with `whole` the large ones too."""
    name_for_xdsl(program := copied(module.op))
    for op in program.walk():
        assert isinstance(op, Op)
        if isinstance(op, WeightOp) and (is_inline(module.weights.entries[op.key]) or whole):
            op.elements = module.weights[op.key]
        for key, definition in op.get_irdl_definition().properties.items():
            if definition.default_value is not None and op.properties[key] == definition.default_value:
                del op.properties[key]
        at = op.place
        op.location = location_of(Place(_printable(PurePath(at.file).name), at.line, at.column, _printable(at.node)))
    printer = _Printer(stream := io.StringIO(), print_generic_format=True, print_debuginfo=True)
    printer.print_op(ModuleOp([program]))
    return stream.getvalue().removesuffix(" loc(unknown)") + "\n"


def _printable(text: str) -> str:
    """xDSL cannot read a location whose string has both an escape and a character outside ASCII."""
    return text if text.isascii() else "".join(c if c.isprintable() and c not in '"\\' else "?" for c in text)


class _Printer(Printer):
    def print_bytes_literal(self, bytestring: bytes) -> None:
        """Text that needs no escapes is printed as it is. xDSL would escape all but ASCII, and go byte by byte."""
        text = bytestring.decode(errors="surrogatepass")
        if text.isprintable() and '"' not in text and "\\" not in text:
            self.print_string(f'"{text}"')
        else:
            super().print_bytes_literal(bytestring)

    def print_block_argument(self, arg: BlockArgument, print_type: bool = True) -> None:
        self.print_ssa_value(arg)  # with no location, which only ops have
        if print_type:
            self.print_string(": ")
            self.print_attribute(arg.type)
