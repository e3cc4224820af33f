"""The program, and the ops that own regions or end them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from xdsl.ir import Block, Operation, OpResult, SSAValue, SSAValues
from xdsl.irdl import (
    irdl_op_definition,
    lazy_traits_def,
    operand_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    HasParent,
    IsolatedFromAbove,
    IsTerminator,
    Pure,
    RecursivelySpeculatable,
    RecursiveMemoryEffect,
    ReturnLike,
)

from pir.dialects.base import OPS, Op, Setting, ops_of
from pir.dialects.settings import Strings
from pir.dialects.traits import DefinedBeforeUse
from pir.dialects.types import BOOL, AnyTensor, AnyValue, TensorType, Type, accepts, join, type_of
from pir.errors import VerifyError


class TerminatorOp(Op):
    values = var_operand_def(AnyValue)
    traits = traits_def(IsTerminator(), ReturnLike(), Pure())

    def types(self) -> Sequence[Type]:
        return []


@irdl_op_definition
class YieldOp(TerminatorOp):
    """Ends a region, and hands its operands to the op that owns the region."""

    name = "pir.yield"
    traits = lazy_traits_def(
        lambda: (HasParent(*(cls for cls in OPS.values() if getattr(cls, "ENDS_IN", None) is YieldOp)),)
    )


@irdl_op_definition
class ReturnOp(TerminatorOp):
    """Ends the program. Its operands are the outputs, and `names` names them."""

    name = "pir.return"
    traits = lazy_traits_def(lambda: (HasParent(ProgramOp),))
    names: Setting[Strings] = Setting(Strings)

    def types(self) -> Sequence[Type]:
        if len(self.names) != len(self.operands):
            raise VerifyError(f"has {len(self.operands)} outputs, but {len(self.names)} names")
        return []


def terminator(block: Block) -> TerminatorOp:
    assert isinstance(block.last_op, TerminatorOp)
    return block.last_op


class RegionOp(Op):
    """An op with regions, each of one block that ends in a terminator."""

    ENDS_IN: ClassVar[type[TerminatorOp]] = YieldOp

    def ending(self, block: Block, what: str) -> TerminatorOp:
        if not isinstance(block.last_op, self.ENDS_IN):
            raise VerifyError(f"{what} must end in {self.ENDS_IN.name}")
        return block.last_op


def check_condition(value: SSAValue, at: Op) -> None:
    type_ = type_of(value)
    if not (isinstance(type_, TensorType) and type_.dtype == BOOL and type_.size == 1):
        raise VerifyError(f"the condition must be one bool, such as a tensor<i1>, found {type_}", at.place)


@irdl_op_definition
class IfOp(RegionOp):
    """Runs one of two regions. Each result's type is wide enough for what either region yields."""

    name = "pir.if"
    condition = operand_def(AnyTensor)
    res = var_result_def(AnyValue)
    then_region = region_def("single_block")
    else_region = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect(), RecursivelySpeculatable())

    def types(self) -> Sequence[Type]:
        check_condition(self.operands[0], self)
        if any(block.args for block in self.blocks):
            raise VerifyError("its regions take no arguments")
        first, second = self.ending(self.blocks[0], "the then region"), self.ending(self.blocks[1], "the else region")
        if len(first.operands) != len(second.operands):
            counts = f"{len(first.operands)} and {len(second.operands)}"
            raise VerifyError(f"the regions yield {counts} values; both must yield as many", second.place)
        types = []
        for index, (a, b) in enumerate(zip(first.operands, second.operands, strict=True)):
            if (joined := join(type_of(a), type_of(b))) is None:
                raise VerifyError(f"result {index} is {a.type} in one region but {b.type} in the other", second.place)
            types.append(joined)
        return types

    def can_fail(self) -> bool:
        return any(op.can_fail() for block in self.blocks for op in ops_of(block))


@irdl_op_definition
class WhileOp(RegionOp):
    """Runs its body while the condition holds.

    The operands are the first condition and the first carried values. The body takes the carried values, and
    yields the next condition and the next values. The results are the last carried values.
    """

    name = "pir.while"
    condition = operand_def(AnyTensor)
    initial = var_operand_def(AnyValue)
    res = var_result_def(AnyValue)
    region = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    @property
    def body(self) -> Block:
        return self.regions[0].block

    def types(self) -> Sequence[Type]:
        check_condition(self.operands[0], self)
        end, arguments = self.ending(self.body, "the body"), self.body.args
        if len(self.operands) != 1 + len(arguments):
            raise VerifyError(f"has {len(self.operands) - 1} initial values for {len(arguments)} loop values")
        if len(end.operands) != 1 + len(arguments):
            wanted = f"a condition and {len(arguments)} loop values"
            raise VerifyError(f"the body yields {len(end.operands)} values, but must yield {wanted}", end.place)
        check_condition(end.operands[0], end)
        for index, argument in enumerate(arguments):
            for source, verb in ((self, "starts"), (end, "is yielded")):
                if not accepts(type_of(argument), found := type_of(source.operands[1 + index])):
                    wide = join(type_of(argument), found)
                    advice = f"declare it as {wide}" if wide else "cast it"
                    raise VerifyError(
                        f"loop value {index} is {argument.type} but {verb} as {found}; {advice}", source.place
                    )
        return [type_of(argument) for argument in arguments]


@irdl_op_definition
class FunctionOp(RegionOp):
    """Defines the function `key`, which `pir.call` runs. Its results only say what types a call gives.

    It stands in the program's own block, and uses nothing from outside but constants and weights.
    """

    name = "pir.function"
    res = var_result_def(AnyValue)
    region = region_def("single_block")
    key: Setting[str] = Setting(str)

    @property
    def body(self) -> Block:
        return self.regions[0].block

    def types(self) -> Sequence[Type]:
        end, declared = self.ending(self.body, "the body"), [*map(type_of, self.results)]
        if len(end.operands) != len(declared):
            raise VerifyError(f"the body yields {len(end.operands)} values, but must yield {len(declared)}", end.place)
        for index, (type_, value) in enumerate(zip(declared, end.operands, strict=True)):
            if not accepts(type_, type_of(value)):
                raise VerifyError(f"result {index} is a {type_}, but is yielded as {type_of(value)}", end.place)
        return declared


@irdl_op_definition
class ProgramOp(RegionOp):
    """The whole program. Its block's arguments are the inputs.

    `names` has each input's name, and `dims` the names of its dimensions: "" for one with no name.
    """

    name = "pir.program"
    region = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), DefinedBeforeUse())
    ENDS_IN = ReturnOp
    names: Setting[Strings] = Setting(Strings)
    dims: Setting[tuple[Strings, ...]] = Setting(tuple[Strings, ...])

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def end(self) -> ReturnOp:
        assert isinstance(self.body.last_op, ReturnOp)
        return self.body.last_op

    def types(self) -> Sequence[Type]:
        self.ending(self.body, "the program")
        inputs = [*map(type_of, self.body.args)]
        if not len(inputs) == len(self.names) == len(self.dims):
            raise VerifyError(
                f"has {len(inputs)} inputs, but {len(self.names)} names and {len(self.dims)} lists of dims"
            )
        for type_, dims in zip(inputs, self.dims, strict=True):
            if dims:
                check_dims(type_, dims)
        seen: set[str] = set()
        for name in self.names:
            if name in seen:
                raise VerifyError(f"two inputs are named {name!r}")
            seen.add(name)
        return []


def check_dims(type_: Type, dims: Strings) -> None:
    shape = type_.shape if isinstance(type_, TensorType) and type_.ranked else ()
    if len(dims) != len(shape) or any(dim and size is not None for dim, size in zip(dims, shape, strict=True)):
        raise VerifyError('dims needs one name for each axis of a tensor, with "" for each static one')


def is_control(op: object) -> bool:
    """Whether `op` has regions of ordinary ops, as against those of one kernel."""
    return isinstance(op, (IfOp, WhileOp, FunctionOp))


def walk(block: Block) -> Iterator[Op]:
    """Every op in `block` and in the If, While and function regions under it, in the order of the text."""
    pending = ops_of(block)[::-1]
    while pending:
        op = pending.pop()
        yield op
        if op.regions and is_control(op):
            for inner in reversed(op.blocks):
                pending += ops_of(inner)[::-1]


def is_in_loop(op: Operation | None) -> bool:
    """Whether `op` is a While, or stands under one."""
    return op is not None and (isinstance(op, WhileOp) or is_in_loop(op.parent_op()))


def has_effects(op: Op) -> bool:
    """Whether `op` has an effect, or is an If, a While or a function around one that does."""
    return op.EFFECT or (is_control(op) and any(inner.EFFECT for block in op.blocks for inner in walk(block)))


def add_result(op: Op, type_: Type, yielded: Sequence[SSAValue]) -> OpResult:
    """Gives an If or a While one more result, for which each region yields its entry of `yielded`."""
    for block, value in zip(op.blocks, yielded, strict=True):
        end = terminator(block)
        end.operands = [*end.operands, value]
    op.results = SSAValues([*op.results, result := OpResult(type_.attribute, op, len(op.results))])
    return result


def blocks_under(block: Block) -> list[Block]:
    """`block` and every If, While and function block under it, outer ones first."""
    return [block, *(inner for op in walk(block) if is_control(op) for inner in op.blocks)]


def block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def captures(block: Block) -> list[SSAValue]:
    """The values from outside that `block` uses, at any depth, in order of first use."""
    inside = set(blocks_under(block))
    return list(dict.fromkeys(v for op in walk(block) for v in op.operands if block_of(v) not in inside))


def reads(op: Op) -> list[SSAValue]:
    """Each value that `op` needs, once: its operands, and the captures of its regions."""
    inner = [value for block in op.blocks for value in captures(block)] if is_control(op) else []
    return list(dict.fromkeys([*op.operands, *inner]))
