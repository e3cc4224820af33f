"""MLIR's generic form to a verified module."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.exceptions import ParseError

from pir.dialects.base import OPS, Op
from pir.dialects.context import new_context
from pir.dialects.control import ProgramOp
from pir.dialects.locations import location_of, place_of
from pir.dialects.names import name_from_xdsl
from pir.dialects.program import Module
from pir.dialects.types import MAX_RANK, TensorType, plain_type
from pir.dialects.verify import MAX_OPS, check_count, check_depth, only_program, take_weights, verify_foreign
from pir.errors import LoadError, PirError, Place, VerifyError, suggestion
from pir.formats.text import MAX_LISTED
from pir.formats.text.literals import element_bytes, literal_bytes
from pir.formats.text.scanner import Bits, Scanner
from pir.formats.text.weights import read_beside

_OP_NAME = re.compile(r'(?:%[^="{}\n]*+=)?\s*+(?P<quote>"?)(?P<name>[\w.$]+)')
_OP = re.compile(r'"pir\.\w++"\s*+\(')
_LOCATION_ALIAS = re.compile(r"(?m)^(#[\w.$]+) = (loc\(.*)$")


def parse_generic(text: str, path: Path | None, first_line: int = 1) -> Module:
    source = Scanner(text, str(path or "<stdin>"), first_line)
    if text.count("pir.") > MAX_OPS:  # counting takes a moment, where parsing up to the limit would take minutes
        check_count(len(_OP.findall(text)) - 1, Place(source.file))
    parser = _Parser(source)
    try:
        program = only_program(parser.module())
    except PirError as error:
        raise error.at(Place(source.file)) from None
    program.detach()
    verify_foreign(program)
    weights, wanted = take_weights(program)
    if wanted:
        weights |= read_beside(path, wanted.values())
    for op in program.walk():
        op.location = parser.given.get(op, op.location)
    name_from_xdsl(program)
    return Module(program, weights)


class _Parser(Parser):
    """Places each op in the text, so that errors point there. `given` has the locations that take over afterwards."""

    def __init__(self, source: Scanner) -> None:
        self.source, self.depth = source, 0
        self.given: dict[Operation, Any] = {}
        # mlir-opt defines its aliases of locations at the end, but xDSL needs each before its use.
        text = _LOCATION_ALIAS.sub(lambda alias: " " * len(alias[0]), source.text)
        self.text = " " * source.position + text[source.position :]

    def module(self) -> ModuleOp:
        try:
            super().__init__(new_context(), self.text, self.source.file)
            for alias in _LOCATION_ALIAS.finditer(self.source.text):
                self.attribute_aliases[alias[1]] = self.location(alias[2], alias.start())
            return self.parse_module()
        except ParseError as error:
            raise LoadError(error.msg[:1].lower() + error.msg[1:], self.source.place(error.span.start)) from None
        except PirError:
            raise
        except Exception as error:  # xDSL's attributes refuse what they cannot hold in many ways
            raise LoadError(f"cannot read this: {error}", self.source.place(self.pos)) from None

    def location(self, text: str, position: int) -> Attribute:
        try:
            parser = _Parser(Scanner(text, ""))
            Parser.__init__(parser, self.ctx, text)
            parser.attribute_aliases = self.attribute_aliases
            return parser.parse_attribute()
        except ParseError as error:
            raise LoadError(error.msg, self.source.place(position)) from None

    def parse_operation(self) -> Operation:
        head = _OP_NAME.match(self.text, self.pos)
        place = self.source.place(head.start("quote") if head else self.pos)
        if head and (name := head["name"]) not in OPS and name not in ("module", ModuleOp.name):
            advice = (
                suggestion(name, OPS) if name.startswith("pir.") else f"; pir reads one {ProgramOp.name} of its own ops"
            )
            raise LoadError(f"unknown op {name!r}{advice}", place)
        if head and name in OPS and not head["quote"]:
            raise LoadError(f'in the generic form an op is written "{name}"(...)', place)
        check_depth(self.depth - 3, place)  # apart from the module, the program and a fused kernel
        self.depth += 1
        try:
            op = super().parse_operation()
        except PirError as error:
            raise error.at(place) from None
        self.depth -= 1
        for key in op.attributes:  # a discardable attribute is ignored, unless it looks like a misspelt setting
            if isinstance(op, Op) and "." not in key and (advice := suggestion(key, op.SETTINGS)):
                raise LoadError(f"{op.name}: there is no attribute {key!r}{advice}", place)
        if place_of(op.location):
            self.given[op] = op.location
        op.location = location_of(place)
        return op

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> SSAValue[Any]:
        if (name := operand.operand_name) not in self.ssa_values:
            advice = suggestion(f"%{name}", (f"%{other}" for other in self.ssa_values))
            problem = f"%{name} is not defined before this use, in this region or one around it{advice}"
            raise VerifyError(problem, self.source.place(operand.span.start))
        return super().resolve_operand(operand, type)

    def parse_optional_str_literal(self) -> str | None:
        """xDSL takes a string for bytes if it has escapes of what is not ASCII, as it prints them itself."""
        if (text := super().parse_optional_str_literal()) is not None:
            return text
        data = self.parse_optional_bytes_literal()
        return None if data is None else data.decode(errors="surrogatepass")

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr[Any]:
        """As xDSL's own, but a float in hexadecimal is its bits, as in MLIR, and sizes and ranges are checked."""
        with self.in_angle_brackets():
            empty = self.text.startswith(">", self.pos)
            literal = [] if empty else self.parse_optional_str_literal() or self.elements()
        if type is None:
            self.parse_punctuation(":")
            type = self.parse_type()
        tensor = plain_type(type)
        if not isinstance(tensor, TensorType) or tensor.size is None:
            raise LoadError(f"dense elements need a static shape, found {tensor}")
        return DenseIntOrFPElementsAttr(type, BytesAttr(_dense_bytes(literal, tensor)))

    def elements(self, depth: int = 0) -> Any:
        if depth > MAX_RANK:
            raise LoadError(f"lists are nested more than {MAX_RANK} deep")
        if self.text.startswith("[", self.pos):
            return self.parse_comma_separated_list(self.Delimiter.SQUARE, lambda: self.elements(depth + 1))
        if self.text.startswith("0x", self.pos):
            return Bits(self.parse_integer())
        truth = self.parse_optional_boolean()
        return self.parse_number() if truth is None else truth


def _dense_bytes(literal: Any, type_: TensorType) -> bytes:
    if isinstance(literal, list):
        return literal_bytes(literal, type_)
    data = (
        bytes.fromhex(literal.removeprefix("0x")) if isinstance(literal, str) else element_bytes(literal, type_.dtype)
    )
    if len(data) != type_.dtype.itemsize:
        return data
    if (type_.size or 0) > MAX_LISTED:
        raise LoadError(f"one number may stand for at most {MAX_LISTED:,} elements: make this a pir.broadcast")
    return data * (type_.size or 0)
