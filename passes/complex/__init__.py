"""Splits complex values into real ones, so that no other pass, no kernel and no gradient rule meets any.

    %w = pir.mul %z, %z                     %p = pir.to_pairs %z
    pir.return %w               becomes     %x = pir.index %p, 0 {axis = 1};  %y = pir.index %p, 1 {axis = 1}
                                            %re = x * x - y * y;  %im = x * y + y * x
                                            pir.return (pir.from_pairs (the two, stacked))

What the caller sees stays complex: inputs, outputs, weights and items. `to_pairs` and `from_pairs` are views of those.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_complex
from pir.dialects.base import Op, TensorOp, ViewOp, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp
from pir.dialects.complex import FromPairsOp, pairs_type
from pir.dialects.control import FunctionOp, IfOp, WhileOp, terminator, walk
from pir.dialects.names import set_name
from pir.dialects.program import Module
from pir.dialects.shape import BroadcastOp
from pir.dialects.slicing import ConcatOp, WriteOp
from pir.dialects.types import TensorType, Type, tensor_type, type_of
from pir.errors import VerifyError
from pir.passes.base import ProgramPass
from pir.passes.complex.forms import Split, part_type
from pir.passes.complex.parts import Parts
from pir.passes.complex.rules import Made, rule_for
from pir.passes.rewrite import erase, forward, replace


class SplitComplexPass(ProgramPass):
    """Replaces each op on complex numbers by ops on their real and imaginary parts."""

    name = "pir-split-complex"

    def run(self, module: Module) -> None:
        split_complex(module)


def _is_complex(value: SSAValue) -> bool:
    return is_complex(type_of(value).dtype)


def split_complex(module: Module) -> None:
    if any(_is_complex(value) for op in module.op.walk() for value in op.operands):
        b = Builder(module, simplify=True)
        _shorten_writes(b, module)
        _Splitter(b).edge(module.body)
        sweep(module.body)


def _shorten_writes(b: Builder, module: Module) -> None:
    """A write through a view becomes one to the array itself. As two writes, one for each part, it would not be recognised."""
    for op in walk(module.body):
        if isinstance(op, WriteOp) and _is_complex(op.result):
            with b.ahead_of(op):
                if (shorter := b.simplified(op)) is not None:
                    replace(op, [x.ssa for x in shorter])
    sweep(module.body)


@dataclass
class _Splitter:
    b: Builder
    splits: dict[SSAValue, Split] = field(default_factory=dict)

    def edge(self, block: Block) -> None:
        """A block whose arguments and results stay complex."""
        for argument in filter(_is_complex, block.args):
            self.define(argument, Value(self.b, argument), cast(Op, block.first_op))
        replaced = self.members(block)
        self.keep(terminator(block))
        _erase_all(replaced)

    def members(self, block: Block) -> list[Op]:
        """Splits all but the terminator. Gives the old ops, which stay as anchors until the block is done."""
        replaced = []
        for op in ops_of(block)[:-1]:
            try:
                if self.visit(op):
                    replaced.append(op)
            except VerifyError as error:
                raise error.at(op.place) from None
        return replaced

    def visit(self, op: Op) -> bool:
        if isinstance(op, IfOp | WhileOp):
            self.control(op)
            return any(map(_is_complex, op.results))
        if isinstance(op, FunctionOp | CallOp):
            self.in_parts(op)
            return True
        if not op.regions and not any(map(_is_complex, (*op.operands, *op.results))):
            return False
        if (rule := rule_for(op)) is None:
            if isinstance(op, TensorOp):
                raise VerifyError(f"{op.name} does not take complex numbers")
            self.keep(op)
            return False
        operands = [self.splits[x.ssa] if _is_complex(x.ssa) else x for x in self.b.wrap(op.operands)]
        with self.b.ahead_of(op):
            made = rule(self.b, op, *operands)
            for result, new in zip(op.results, made if isinstance(made, Sequence) else [made], strict=True):
                self.replace(result, new, op)
        return True

    def keep(self, op: Op) -> None:
        """Leaves an op that only hands tensors over, such as a weight or a send, with its complex types."""
        op.operands = [self.splits[x].whole.ssa if _is_complex(x) else x for x in op.operands]
        for block in op.blocks:
            self.edge(block)
        for result in filter(_is_complex, op.results):
            self.define(result, Value(self.b, result), cast(Op, op.next_op))

    def define(self, value: SSAValue, given: Made, anchor: Op) -> None:
        split = self.splits[value] = Split(self.b, anchor, given)
        if split.is_paired and tensor_type(value).size == 1 and isinstance(given, Value) and not _is_complex(given.ssa):
            split.given = split.parts  # in registers from here on, so that it holds on to no array

    def replace(self, old: SSAValue, new: Made, anchor: Op) -> None:
        type_ = type_of(old)
        if not _is_complex(old):
            assert isinstance(new, Value)
            forward(old, self.fitted(new, type_).ssa)
            return
        if isinstance(new, Parts):
            new = new.each(lambda part: self.fitted(part, part_type(type_)))
        else:
            new = self.fitted(new, pairs_type(tensor_type(old)))
        _name(new, old.name_hint)
        self.define(old, new, anchor)

    def fitted(self, x: Value, type_: Type) -> Value:
        return self.b.narrowed(x, type_) if isinstance(type_, TensorType) else x

    # Control flow

    def control(self, op: IfOp | WhileOp) -> None:
        """The op makes way for one that has pairs, or two parts, in the place of each complex value."""
        if not any(map(_is_complex, op.results)):
            for block in op.blocks:
                _erase_all(self.members(block))
            return
        lead = isinstance(op, WhileOp)
        paired = [self.goes_in_pairs(result) for result in op.results]
        operands = [op.operands[0], *self.flattened(op.operands[1:], paired)]
        blocks = [self.rebuilt(block, paired, lead) for block in op.blocks]
        with self.b.ahead_of(op):
            results = self.b.insert(type(op).make(operands, op.settings, op.place, blocks))
            for old, new in zip(op.results, _grouped(op.results, paired, results), strict=True):
                self.replace(old, new, op)

    def in_parts(self, op: FunctionOp | CallOp) -> None:
        """A function takes and gives two parts for each complex value, so that all its calls agree."""
        apart = [False] * max(len(op.operands), len(op.results), *(len(block.args) for block in op.blocks))
        operands, blocks = self.flattened(op.operands, apart), [self.rebuilt(block, apart, 0) for block in op.blocks]
        types = [type_ for result in op.results for type_ in _split_types(result, False)]
        with self.b.ahead_of(op):
            results = self.b.insert(type(op).make(operands, op.settings, op.place, blocks, types))
            for old, new in zip(op.results, _grouped(op.results, apart, results), strict=True):
                self.replace(old, new, op)

    def rebuilt(self, old: Block, paired: Sequence[bool], lead: int) -> Block:
        types = [type_ for x, pairs in zip(old.args, paired, strict=False) for type_ in _split_types(x, pairs)]
        block = Block(arg_types=[type_.attribute for type_ in types])
        for op in ops_of(old):
            op.detach()
            block.add_op(op)
        first, end = cast(Op, block.first_op), terminator(block)
        for argument, new in zip(old.args, _grouped(old.args, paired, self.b.wrap(block.args)), strict=True):
            self.replace(argument, new, first)
        replaced = self.members(block)
        end.operands = [*end.operands[:lead], *self.flattened(end.operands[lead:], paired)]
        _erase_all(replaced)
        return block

    def flattened(self, values: Sequence[SSAValue], paired: Sequence[bool]) -> list[SSAValue]:
        flat = []
        for value, pairs in zip(values, paired, strict=False):
            if not _is_complex(value):
                flat.append(value)
            elif pairs:
                flat.append(self.splits[value].pairs.ssa)
            else:
                flat += [self.splits[value].parts.re.ssa, self.splits[value].parts.im.ssa]
        return flat

    def goes_in_pairs(self, value: SSAValue) -> bool:
        """Whether a result of an If or a While is made in pairs on every path, so that no trip has to join its parts."""
        type_ = type_of(value)
        if not (_is_complex(value) and isinstance(type_, TensorType) and type_.ranked and type_.size != 1):
            return False
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value in self.splits:
                if not self.splits[value].is_paired and not isinstance(value.owner, BroadcastOp):
                    return False
            elif (sources := _form_sources(value)) is None:
                return False
            else:
                pending += sources
        return True


def _form_sources(value: SSAValue) -> Sequence[SSAValue] | None:
    """The values whose form decides that of one that is not split yet. None if it is computed in parts."""
    if isinstance(value.owner, Block):
        loop = cast(WhileOp, value.owner.parent_op())
        value = loop.results[value.owner.args.index(value)]
    op = cast(Op, value.owner)
    if isinstance(op, IfOp):
        return [terminator(block).operands[op.results.index(value)] for block in op.blocks]
    if isinstance(op, WhileOp):
        place = 1 + op.results.index(value)
        following = terminator(op.body).operands[place]
        return [following] if _is_remade(following) else [op.operands[place], following]
    if isinstance(op, CallOp):
        return None
    if isinstance(op, FromPairsOp | BroadcastOp) or rule_for(op) is None:
        return []
    if isinstance(op, ViewOp | WriteOp):
        return op.operands[:1]
    return op.operands if isinstance(op, ConcatOp) else None


def _is_remade(value: SSAValue) -> bool:
    """Whether it is new pairs, as a Fourier transform gives, whatever form the loop started with."""
    while isinstance(value.owner, ViewOp) and not isinstance(value.owner, FromPairsOp):
        value = value.owner.operands[0]
    return isinstance(value.owner, FromPairsOp)


def _split_types(value: SSAValue, pairs: bool) -> list[Type]:
    if not _is_complex(value):
        return [type_of(value)]
    return [pairs_type(tensor_type(value))] if pairs else [part_type(type_of(value))] * 2


def _grouped(olds: Sequence[SSAValue], paired: Sequence[bool], news: Sequence[Value]) -> list[Made]:
    """Undoes `flattened`."""
    rest = iter(news)
    return [
        Parts(next(rest), next(rest)) if _is_complex(old) and not pairs else next(rest)
        for old, pairs in zip(olds, paired, strict=False)
    ]


def _name(new: Made, hint: str | None) -> None:
    named = [(new.re, "_re"), (new.im, "_im")] if isinstance(new, Parts) else [(new, "")]
    for x, suffix in named:
        if hint and not x.ssa.name_hint and x.const is None:
            set_name(x.ssa, hint + suffix)


def _erase_all(ops: Sequence[Op]) -> None:
    for op in reversed(ops):
        erase(op)
