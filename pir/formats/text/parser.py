"""Text to a verified module."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.base.units import format_bytes
from pir.dialects.array import ArrayAddOp, ArrayOp
from pir.dialects.base import OPS, Op, TensorOp, arity
from pir.dialects.building.graph import INLINE_ELEMENTS, set_hint
from pir.dialects.calls import CallOp, check_calls, mark_effects
from pir.dialects.constant import ConstantOp, WeightOp, is_literal, looks_anonymous
from pir.dialects.control import FunctionOp, IfOp, ProgramOp, RegionOp, ReturnOp, TerminatorOp, check_dims
from pir.dialects.index import IndexedOp, ScatterOp
from pir.dialects.internal import FusedOp
from pir.dialects.logic import SelectOp
from pir.dialects.maps import MapOp
from pir.dialects.printer import FORMAT_VERSION, IMPLIED_SETTINGS
from pir.dialects.program import Module
from pir.dialects.shape import BroadcastOp, RefineOp
from pir.dialects.types import BOOL, F32, I64, ArrayType, DType, TensorType, Type, accepts, retype, type_of
from pir.dialects.verify import MAX_OPS, check_count, check_depth, check_state_op, misplaced
from pir.errors import LoadError, PirError, Place, VerifyError, suggestion
from pir.formats.text import MAX_CONSTANT_BYTES
from pir.formats.text.literals import array_of, element_bytes, literal_bytes
from pir.formats.text.type_scanner import TypeScanner
from pir.formats.text.weights import read_beside, read_table

_OP_OR_SKIPPED = re.compile(r'(pir\.)|//[^\n]*|"(?:[^"\\\n]++|\\.)*+"?')


def parse(text: str, path: Path | None, first_line: int = 1) -> Module:
    file = str(path or "<stdin>")
    if text.count("pir.") > MAX_OPS:  # counting takes a moment, where parsing up to the limit would take minutes
        check_count(_OP_OR_SKIPPED.findall(text).count("pir.") - 1, Place(file))
    return _Parser(TypeScanner(text, file, first_line), path).program()


class _Parser:
    def __init__(self, scanner: TypeScanner, path: Path | None) -> None:
        self.s, self.path = scanner, path
        self.weights: dict[str, np.ndarray] = {}
        self.declared: dict[str, WeightOp] = {}
        """The first op with each key."""
        self.visible: dict[str, SSAValue] = {}
        self.ended: dict[str, int] = {}
        """The line of each name whose region has ended."""
        self.defined: list[tuple[str, int]] = []
        self.signatures: dict[str, tuple[list[Type], list[Type]]] = {}
        """The types of the parameters and of the results, for each function that has begun."""
        self.block = Block()
        self.depth = self.count = 0
        self.in_function = False
        self.home: Block | None = None
        """The block in which functions may stand: that of the program, or of a map."""

    def program(self) -> Module:
        s = self.s
        place = s.place()
        if not s.accept("pir.program"):
            raise s.expected(f"'pir.program version {FORMAT_VERSION} (...) {{'")
        s.expect("version")
        if (version := s.integer()) < 1:
            raise LoadError(f"there is no format version {version}", place)
        if version > FORMAT_VERSION:
            raise LoadError(
                f"the format version is {version}, but this pir reads up to {FORMAT_VERSION}: upgrade it", place
            )
        s.expect("(")
        inputs = s.items(")", self.input)
        self.region(self.block, ProgramOp)
        if s.accept("weights"):
            self.weights |= read_table(s, self.lacking())
        if not s.done:
            raise s.expected("the end of the file")
        if lacking := self.lacking():
            self.weights |= read_beside(self.path, lacking.values())
        mark_effects(self.block)
        check_calls(self.block)
        settings = {"names": tuple(name for name, _ in inputs), "dims": tuple(dims for _, dims in inputs)}
        return Module(ProgramOp.make([], settings, place, [self.block]), self.weights)

    def lacking(self) -> dict[str, WeightOp]:
        return {key: op for key, op in self.declared.items() if key not in self.weights}

    def input(self) -> tuple[str, tuple[str, ...]]:
        s = self.s
        place, name = s.place(), s.value_name()
        s.expect(":")
        type_ = s.type()
        self.define(name, self.block.insert_arg(type_.attribute, len(self.block.args)), place)
        name = s.string() if s.accept("as") else name
        if not s.accept("dims"):
            return name, ()
        s.expect("[")
        dims = tuple(s.items("]", s.string))
        try:
            check_dims(type_, dims)
        except VerifyError as error:
            raise LoadError(error.message, place) from None
        return name, dims

    # Names

    def define(self, name: str, value: SSAValue, place: Place) -> None:
        if name in self.visible:
            raise VerifyError(f"%{name} is already defined", place)
        self.visible[name] = value
        self.defined.append((name, place.line))
        set_hint(value, name)

    def operand(self) -> Any:
        """A value, or a number that `constant` will turn into one."""
        s = self.s
        if s.at_number:
            return s.number()
        start, name = s.position, s.value_name()
        if name in self.visible:
            return self.visible[name]
        if self.in_function and any(name == other for other, _ in self.defined):
            problem = "is outside this function, and is neither a constant nor a weight; pass it as an argument"
        elif name in self.ended:
            problem = f"is used outside the region that defines it, at line {self.ended[name]}"
        elif s.defines(name, start):
            problem = "is used before its definition"
        else:
            problem = f"is not defined{suggestion(f'%{name}', (f'%{other}' for other in self.visible))}"
        raise VerifyError(f"%{name} {problem}", s.place(start))

    def constant(self, operand: Any, dtype: DType | None, place: Place) -> SSAValue:
        if isinstance(operand, SSAValue):
            return operand
        if dtype is None:
            dtype = BOOL if isinstance(operand, bool) else I64 if isinstance(operand, int) else F32
        return self.add(
            ConstantOp, [], {"type": TensorType(dtype, ()), "data": element_bytes(operand, dtype)}, place
        ).result

    # Ops

    def add(
        self,
        cls: type[Op],
        operands: Sequence[SSAValue],
        settings: dict[str, Any],
        place: Place,
        *blocks: Block,
        types: Sequence[Type] | None = None,
    ) -> Op:
        self.count += 1
        check_count(self.count, place)
        self.block.add_op(op := cls.make(operands, settings, place, blocks, types))
        check_state_op(op, self.depth == 1)
        return op

    def region(self, block: Block, owner: type[RegionOp], arguments: Sequence[tuple[str, Place]] = ()) -> Block:
        s = self.s
        check_depth(self.depth, s.place())
        s.expect("{")
        outer, visible, first = self.block, self.visible, len(self.defined)
        self.block, self.depth = block, self.depth + 1
        home, signatures = self.home, self.signatures
        if owner in (ProgramOp, MapOp):
            self.home, self.signatures = block, {}
        self.visible = {} if owner in (FusedOp, MapOp) else visible
        if owner is FunctionOp:  # the names of what it cannot use are free
            self.visible = {name: value for name, value in visible.items() if is_literal(value)}
        for (name, place), argument in zip(arguments, block.args, strict=False):
            self.define(name, argument, place)
        while not s.at("}"):
            if isinstance(block.last_op, TerminatorOp) and not s.done:
                raise misplaced(block.last_op, owner)
            self.statement()
        if not isinstance(last := block.last_op, TerminatorOp):
            raise VerifyError(f"this region of a {owner.name} must end in {owner.ENDS_IN.name}", s.place())
        if not isinstance(last, owner.ENDS_IN):
            raise misplaced(last, owner)
        s.expect("}")
        for name, line in self.defined[first:]:
            del self.visible[name]
            self.ended[name] = line
        del self.defined[first:]
        self.block, self.visible, self.depth = outer, visible, self.depth - 1
        self.home, self.signatures = home, signatures
        return block

    def statement(self) -> None:
        s = self.s
        names = s.items("=", lambda: (s.place(), s.value_name())) if s.at("%") else []
        place, name = s.place(), s.word("an op" if names else "an op, or '}'")
        if name not in OPS or name == ProgramOp.name:
            raise LoadError(f"unknown op {name!r}{suggestion(name if '.' in name else f'pir.{name}', OPS)}", place)
        cls = OPS[name]
        if cls is FunctionOp:
            if names or self.block is not self.home:
                raise VerifyError(f"{name} stands in the program's own block, and gives no value", place)
            return self.function(place)
        try:
            op, stated = self.region_op(cls, place) if issubclass(cls, RegionOp) else self.plain_op(cls, place)
            results = self.typed(op, stated)
        except PirError as error:
            raise error.at(place) from None
        if names and len(names) != len(results):
            raise VerifyError(f"{name} has {len(results)} results, but {len(names)} are named", place)
        for (at, result_name), result in zip(names, results, strict=False):
            self.define(result_name, result, at)

    def ending(self, place: Place) -> tuple[list[Type], Place]:
        """The stated result types, and the op's place: its own, unless a `loc` gives another."""
        s, types = self.s, []
        if s.accept(":"):
            types.append(s.type())
            while s.accept(","):
                types.append(s.type())
        if s.accept("loc"):
            s.expect("(")
            file = s.string()
            line, column = (s.integer() if s.accept(":") else 0 for _ in range(2))
            place = Place(file, line, column, s.string() if s.accept("node") else "")
            s.expect(")")
        return types, place

    def typed(self, op: Op, stated: list[Type]) -> list[SSAValue]:
        """The results with their stated types. One narrower than the op can prove is checked in the run."""
        results: list[SSAValue] = list(op.results)
        if stated and len(stated) != len(results):
            raise VerifyError(f"{op.name} has {len(results)} results, but {len(stated)} types are given")
        for i, type_ in enumerate(stated):
            if accepts(type_, type_of(results[i])):
                results[i] = retype(results[i], type_)
                continue
            mismatch = VerifyError(f"{op.name} gives {results[i].type}, not {type_}")
            try:
                results[i] = self.add(RefineOp, [results[i]], {"type": type_}, op.place).result
            except VerifyError:
                raise mismatch from None
        return results

    def region_op(self, cls: type[RegionOp], place: Place) -> tuple[Op, list[Type]]:
        s = self.s
        operands = [] if cls in (FusedOp, MapOp) else [self.constant(self.operand(), None, place)]
        if cls is IfOp:
            blocks = [self.region(Block(), cls)]
            s.expect("else")
            blocks.append(self.region(Block(), cls))
        else:
            bindings = s.items(")", self.binding) if s.accept("(") else []
            operands += [value for _, value, _ in bindings]
            types = [value.type if cls is FusedOp else type_.attribute for _, value, type_ in bindings]
            blocks = [self.region(Block(arg_types=types), cls, [name for name, _, _ in bindings])]
        stated, place = self.ending(place)
        return self.add(cls, operands, {}, place, *blocks), stated

    def function(self, place: Place) -> None:
        s = self.s
        key = s.string()
        s.expect("(")
        parameters = s.items(")", self.parameter)
        results, place = self.ending(place)
        types = [type_ for _, type_ in parameters]
        self.signatures.setdefault(key, (types, results))
        self.in_function = True
        body = Block(arg_types=[type_.attribute for type_ in types])
        self.region(body, FunctionOp, [name for name, _ in parameters])
        self.in_function = False
        self.add(FunctionOp, [], {"key": key}, place, body, types=results).check()

    def parameter(self) -> tuple[tuple[str, Place], Type]:
        s = self.s
        place, name = s.place(), s.value_name()
        s.expect(":")
        return (name, place), s.type()

    def call(
        self, cls: type[Op], operands: Sequence[Any], settings: dict[str, Any], stated: list[Type], place: Place
    ) -> Op:
        """One that comes before its function has only its stated types to go by."""
        parameters, results = self.signatures.get(str(settings.get("callee")), ([], stated))
        dtypes = dict(enumerate(type_.dtype for type_ in parameters))
        values = [self.constant(x, dtypes.get(i), place) for i, x in enumerate(operands)]
        return self.add(cls, values, settings, place, types=stated or results)

    def binding(self) -> tuple[tuple[str, Place], SSAValue, Type]:
        s = self.s
        place, name = s.place(), s.value_name()
        s.expect("=")
        operand = self.operand()
        type_ = s.type() if s.accept(":") else None
        value = self.constant(operand, type_.dtype if type_ else None, place)
        return (name, place), value, type_ or type_of(value)

    def plain_op(self, cls: type[Op], place: Place) -> tuple[Op, list[Type]]:
        s = self.s
        stored = cls in (ConstantOp, WeightOp)
        literal = s.literal() if cls is ConstantOp or (stored and not s.at("{")) else None
        operands: list[Any] = []
        names: list[str] = []
        more = not stored and s.on_same_line and (s.at("%") or s.at_number)
        while more:
            operands.append(self.operand())
            names.append(s.string() if cls is ReturnOp and s.accept("as") else f"out{len(names)}")
            more = s.accept(",")
        pairs = s.items("}", self.setting) if s.accept("{") else []
        if len(settings := dict(pairs)) < len(pairs):
            raise LoadError(f"{cls.name}: an attribute is given twice")
        stated, place = self.ending(place)
        if cls is ReturnOp:
            settings["names"] = tuple(names)
        if "type" in cls.SETTINGS:
            if len(stated) != 1 or isinstance(stated[0], ArrayType) != issubclass(cls, ArrayOp):
                example = "array<tensor<4xf32>>" if issubclass(cls, ArrayOp) else "tensor<4xf32>"
                raise LoadError(f"{cls.name} needs its type, as in ': {example}'")
            settings["type"] = stated[0]
        if stored:
            return self.stored_op(cls, literal, settings, place), stated
        if issubclass(cls, CallOp):
            return self.call(cls, operands, settings, stated, place), []
        dtypes = _literal_dtypes(cls, operands)
        values = [self.constant(x, dtype, place) for x, dtype in zip(operands, dtypes, strict=True)]
        return self.add(cls, values, settings, place), stated

    def stored_op(self, cls: type[Op], literal: Any, settings: dict[str, Any], place: Place) -> Op:
        type_: TensorType = settings["type"]
        if type_.size is None:
            raise VerifyError(f"{cls.name} needs a static shape, found {type_}")
        if type_.size * type_.dtype.itemsize > MAX_CONSTANT_BYTES:
            raise LoadError(f"a {type_} is past the limit of {format_bytes(MAX_CONSTANT_BYTES)} for one constant")
        if literal is None:
            data = None
        elif isinstance(literal, list):
            data = literal_bytes(literal, type_)
        elif type_.size <= INLINE_ELEMENTS:
            data = element_bytes(literal, type_.dtype) * type_.size
        elif cls is ConstantOp:  # one number for a large tensor: it never needs the memory
            operands = [
                self.constant(literal, type_.dtype, place),
                *(self.constant(n, I64, place) for n in type_.shape),
            ]
            return self.add(BroadcastOp, operands, {}, place)
        else:
            raise LoadError(
                f"a weight of more than {INLINE_ELEMENTS} elements needs all of them, in the text or a file"
            )
        if cls is ConstantOp:
            return self.add(cls, [], settings | {"data": data}, place)
        implied = {"anonymous": looks_anonymous(str(settings.get("key")))}
        weight = cast(WeightOp, self.add(cls, [], implied | settings, place))
        same = self.declared.setdefault(weight.key, weight).type == type_
        if same and data is not None:
            same = self.weights.setdefault(weight.key, array_of(data, type_)).tobytes() == data
        if not same:
            raise LoadError(f"two different weights are named {weight.key!r}")
        return weight

    def setting(self) -> tuple[str, Any]:
        s = self.s
        place, key = s.place(), s.word("an attribute's name")
        if key in IMPLIED_SETTINGS:
            raise LoadError(f"there is no attribute {key!r}", place)
        s.expect("=")
        if s.at('"'):
            return key, s.string()
        if key in ("aliases", "dtypes") and s.accept("["):
            return key, tuple(s.items("]", s.string))
        if not (s.at_number or s.at("[")):
            return key, s.dtype()
        value = s.literal()
        if any(isinstance(n, int) and abs(n) >= 2**63 for n in (value if isinstance(value, list) else [value])):
            raise LoadError(f"attribute {key!r} does not fit in 64 bits", place)
        return key, value


def _literal_dtypes(cls: type[Op], operands: Sequence[Any]) -> list[DType | None]:
    """The dtype that a number would have at each position: i64 for sizes and indices, else its neighbours'."""
    count = len(operands)
    if issubclass(cls, IndexedOp):
        count = 1 + (cls is ScatterOp)
    elif issubclass(cls, ArrayOp):
        count = 1 + issubclass(cls, ArrayAddOp)
    elif not issubclass(cls, TensorOp):
        return [None] * count
    elif (before_sizes := arity(cls).before_sizes) is not None:
        count = before_sizes
    first = int(cls is SelectOp)
    shared = next((type_of(x).dtype for x in operands[first:count] if isinstance(x, SSAValue)), None)
    return [BOOL if i < first else shared if i < count else I64 for i in range(len(operands))]
