"""The program, and the ops that own regions or end them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, OpTraits, SSAValue
from xdsl.traits import IsTerminator

from pir.dialects.base import Op, Setting, ops_of
from pir.dialects.types import BOOL, TensorType, Type, accepts, join, type_of
from pir.errors import VerifyError


class TerminatorOp(Op):
    traits = OpTraits(lambda: (IsTerminator(),))
    OPERANDS = (0, None)

    def types(self) -> Sequence[Type]:
        return []

    def can_fail(self) -> bool:
        return False


class YieldOp(TerminatorOp):
    """Ends a region, and hands its operands to the op that owns the region."""

    name = "pir.yield"


class ReturnOp(TerminatorOp):
    """Ends the program. Its operands are the outputs, and `names` names them."""

    name = "pir.return"
    names: Setting[tuple[str, ...]] = Setting(tuple)


def terminator(block: Block) -> TerminatorOp:
    assert isinstance(block.last_op, TerminatorOp)
    return block.last_op


class RegionOp(Op):
    """An op with regions, each of one block that ends in a terminator."""

    ENDS_IN: type[TerminatorOp] = YieldOp

    def ending(self, block: Block, what: str) -> TerminatorOp:
        if not isinstance(block.last_op, self.ENDS_IN):
            raise VerifyError(f"{what} must end in {self.ENDS_IN.name}")
        return block.last_op


def check_condition(value: SSAValue, at: Op) -> None:
    type_ = value.type
    if not (isinstance(type_, TensorType) and type_.dtype == BOOL and type_.size == 1):
        raise VerifyError(f"the condition must be one bool, such as a tensor<i1>, found {type_}", at.place)


class IfOp(RegionOp):
    """Runs one of two regions. Each result's type is wide enough for what either region yields."""

    name = "pir.if"

    def types(self) -> Sequence[Type]:
        check_condition(self.operands[0], self)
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


class WhileOp(RegionOp):
    """Runs its body while the condition holds.

    The operands are the first condition and the first carried values. The body takes the carried values, and
    yields the next condition and the next values. The results are the last carried values.
    """

    name = "pir.while"
    OPERANDS = (1, None)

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


class ProgramOp(RegionOp):
    """The whole program. Its block's arguments are the inputs.

    `names` has each input's name, and `dims` the names of its dimensions: "" for one with no name.
    """

    name = "pir.program"
    OPERANDS = (0, 0)
    ENDS_IN = ReturnOp
    names: Setting[tuple[str, ...]] = Setting(tuple)
    dims: Setting[tuple[tuple[str, ...], ...]] = Setting(tuple)

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def end(self) -> ReturnOp:
        assert isinstance(self.body.last_op, ReturnOp)
        return self.body.last_op

    def types(self) -> Sequence[Type]:
        self.ending(self.body, "the program")
        seen: set[str] = set()
        for name in self.names:
            if name in seen:
                raise VerifyError(f"two inputs are named {name!r}")
            seen.add(name)
        return []


def is_control(op: object) -> bool:
    return isinstance(op, IfOp | WhileOp)


def walk(block: Block) -> Iterator[Op]:
    """Every op in `block` and in the If and While regions under it, in the order of the text."""
    pending = ops_of(block)[::-1]
    while pending:
        op = pending.pop()
        yield op
        if is_control(op):
            for inner in reversed(op.blocks):
                pending += ops_of(inner)[::-1]


def blocks_under(block: Block) -> list[Block]:
    """`block` and every If and While block under it, outer ones first."""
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
