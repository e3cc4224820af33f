"""The backward pass of a block, of an If and of a While.

    %y = while { %h = tanh(%h @ %w) }
becomes
    %y, %n, %tape = while { count the trip; append %h to %tape; ... }
    %g, %gw = while %n times { pop %h from %tape; ...; add this trip's share to %gw }

An If hands what its taken branch saved to the backward If, as further results. A While that stands inside a region saves
only its inputs, and runs again just before its backward loop, so that its tapes last one trip of the loop around it.
But if one of those inputs is a table, it fills its tapes at once, and the loop around it saves each as one tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_inexact
from pir.dialects.array import ArrayEditOp, ArrayReadOp
from pir.dialects.base import LiteralOp, Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.constant import constant_of, is_literal
from pir.dialects.control import (
    IfOp,
    WhileOp,
    add_result,
    block_of,
    blocks_under,
    captures,
    has_effects,
    reads,
    terminator,
)
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.gradient import Gradients, Part
from pir.dialects.index import GatherOp
from pir.dialects.maps import MapOp
from pir.dialects.program import Module
from pir.dialects.types import SIZE, ArrayType, TensorType, join, type_of
from pir.passes.analysis.cost import SMALL, estimated_bytes
from pir.passes.autodiff.activity import Certainty, active_values
from pir.passes.autodiff.backward import Backward
from pir.passes.autodiff.flow import (
    advance,
    carry,
    counter_step,
    following,
    initial,
    loop_around,
    reachable,
    sources,
    substitute,
)
from pir.passes.autodiff.gradients import Sums
from pir.passes.autodiff.maps import map_gradients
from pir.passes.autodiff.reach import Gradient, Tally, always, chosen, cleaned, counted, evidence, shown
from pir.passes.autodiff.recording import Recorder
from pir.passes.autodiff.residuals import Residuals
from pir.passes.autodiff.tables import Tables, is_used_whole, reads_a_part
from pir.passes.autodiff.windows import is_window, through
from pir.passes.rewrite import move_before


class Reversal:
    """`seeds` has the gradient of each value from which the backward pass starts, in the very shape of that value."""

    def __init__(self, module: Module, seeds: Sequence[tuple[SSAValue, SSAValue]], wrt: Sequence[SSAValue]) -> None:
        self.b = Backward(module)
        self.root, self.seeds, self.wrt = module.body, seeds, wrt
        self._active = active_values([value for value, _ in seeds], wrt)
        self._certainty = Certainty()
        self._forward = set(blocks_under(module.body))
        self._gradients: set[SSAValue] = set()
        self._tables = Tables(module.body)
        self._bypassed: set[SSAValue] = set()
        """Views that the If or While at hand captures, and that get no gradient of their own there."""

    def program(self) -> list[SSAValue]:
        """Adds the backward pass to the end of the program, and gives the gradients of `wrt`."""
        b, sums, end = self.b, self._sums(), terminator(self.root)

        def build(*late: Value) -> list[Value]:
            given = dict(zip(computed, late, strict=True))
            for value, g in self.seeds:
                sums.add(value, Gradient(b.as_gradient(given.get(g, b.of(g)), b.of(value)), b.constant(True)))
            self._block(self.root, sums)
            return [b.as_output(self._take_clean(sums, value).amount, b.of(value)) for value in self.wrt]

        # Until the cut is made, a seed that is no constant must not look like a value of the forward pass.
        computed = [g for _, g in self.seeds if not is_literal(g)]
        backward = b.region([*map(type_of, computed)], build)
        given = {*self.root.args, *end.operands}
        residuals = self._residuals(self.root, backward, lambda value: value in given)
        residuals.choose()
        residuals.connect({}, barriers=True)
        for stand_in, g in zip(backward.args, computed, strict=True):
            stand_in.replace_all_uses_with(g)
        *ops, last = ops_of(backward)
        for op in ops:
            move_before(op, end)
        gradients = list(last.operands)
        last.drop_all_references()
        return gradients

    def _sums(self) -> Sums:
        return Sums(self.b, self._gradients)

    def _is_active(self, value: SSAValue) -> bool:
        return value in self._active

    def _residuals(self, forward: Block, backward: Block, is_free: Callable[[SSAValue], bool]) -> Residuals:
        return Residuals(
            forward,
            backward,
            lambda value: block_of(value) in self._forward,
            lambda value: is_literal(value) or is_free(value),
            self._gradients,
            self._tables,
        )

    def _take_clean(self, sums: Sums, value: SSAValue) -> Gradient[Value]:
        return cleaned(self.b, sums.take(value), self.b.of(value))

    def _pass_on(self, sums: Sums, g: Gradient[Value], source: SSAValue, target: SSAValue) -> None:
        """Adds the gradient of `source` to that of `target`, which a region or a loop handed to it."""
        if self._is_active(target):
            self._add(sums, target, replace(g, amount=self.b.conformed(g.amount, *self.b.wrap([source, target]))))

    def _add(self, sums: Sums, value: SSAValue, g: Gradient[Any], block: Block | None = None) -> None:
        """A small part of a view that `block` makes goes on to what is viewed, so that a trip fills no view with zeros."""
        is_small = isinstance(g.amount, Part) and any(map(reads_a_part, g.amount.path)) and loop_around(block)
        while is_window(op := value.owner) and (value in self._bypassed or (is_small and op.parent is block)):
            value, g = op.operands[0], replace(g, amount=through(self.b, op, g.amount))
        sums.add(value, g)

    def _captures(self, op: Op) -> list[SSAValue]:
        """The values from outside the regions of `op`, to whose gradients those add."""
        found = []
        for value in filter(self._is_active, (value for block in op.blocks for value in captures(block))):
            while value in self._bypassed:
                value = cast(Op, value.owner).operands[0]
            found.append(value)
        return list(dict.fromkeys(found))

    @contextmanager
    def _bypassing(self, op: Op, sums: Sums) -> Iterator[None]:
        """Where `op` may read only a little of a view that a loop makes, it adds to the gradient of what is viewed."""
        outer, found = self._bypassed, set[SSAValue]()
        for value in self._captures(op):
            if isinstance(op, WhileOp) and is_used_whole(value, op.body):
                continue
            views = []
            while value not in sums.whole and is_window(view := value.owner) and loop_around(view.parent):
                views.append(value)
                value = view.operands[0]
            if value in sums.whole:
                found.update(views)
        self._bypassed = outer | found
        yield
        self._bypassed = outer

    def _block(self, block: Block, sums: Sums) -> None:
        for op in reversed(ops_of(block)):
            if isinstance(op, LiteralOp) or not any(v in sums and self._is_active(v) for v in op.results):
                continue
            with self.b.located(op.place), self._bypassing(op, sums):
                taken = [*op.results, *self._captures(op)]
                if (reached := sums.shared_flag(taken)) is None or always(reached):
                    self._reverse(op, sums)
                else:  # so that a loop ahead of a branch tests nothing on each trip
                    inner, stray = sums.split_off(taken)
                    scaled = self._reverse(op, inner)
                    sums.merge(inner, reached, stray or scaled)

    def _reverse(self, op: Op, sums: Sums) -> bool:
        """Passes the gradients of the results of `op` on, and tells whether it may multiply them by a slope."""
        if isinstance(op, IfOp):
            self._if(op, sums)
        elif isinstance(op, WhileOp):
            self._while(op, sums)
        else:
            return self._op(op, sums)
        return True

    def _op(self, op: Op, sums: Sums) -> bool:
        b, operands = self.b, self.b.wrap(op.operands)
        seeded = [result.index for result in op.results if result in sums and self._is_active(result)]
        seeds, values = [self._take_clean(sums, result) for result in op.results], [*b.wrap(op.results), *operands]
        certain = self._certainty.operands(op, [i for i, g in enumerate(seeds) if g.is_certain])
        reached, counts = functools.reduce(sums.either, (g.reached for g in seeds)), None
        if isinstance(op, ArrayReadOp | ArrayEditOp) and op.operands[0] not in certain:
            counts = op.vjp(cast(Backward, Tally(b)), *(counted(b, g) for g in seeds), *values)
        amounts, scaled = self._amounts(op, [g.amount for g in seeds], seeded), False
        for i, (x, amount) in enumerate(zip(operands, amounts, strict=False)):
            if amount is None or not self._is_active(x.ssa):
                continue
            if isinstance(amount, Value) and not isinstance(op, ArrayEditOp):
                scaled = scaled or self._is_scaled(op, amount, seeds)
                amount = b.unbroadcast(amount, x, b.of(op.result)) if isinstance(op, ElementwiseOp) else amount
            if isinstance(amount, Part) and (is_window(op) or isinstance(op, GatherOp)):
                amount = amount._replace(path=(op,), values=seeds[0].amount)
            g: Gradient[Any] = Gradient(amount, reached, len(seeds) > 1 and scaled)
            if counts is not None and x.ssa not in certain:
                count: Any = counts[i]
                g = replace(g, reads=count) if isinstance(x.type, ArrayType) else replace(g, reached=count > 0)
            self._add(sums, x.ssa, g, op.parent)
        return scaled

    def _amounts(self, op: Op, seeds: Sequence[Value], seeded: Sequence[int]) -> Gradients:
        if not isinstance(op, MapOp):
            return op.vjp(self.b, *seeds, *self.b.wrap([*op.results, *op.operands]))
        wanted = [i for i, x in enumerate(op.operands) if self._is_active(x)]
        given = {i: seeds[i] for i in seeded}
        return [*map_gradients(self.b, op, given, wanted, lambda *args: Reversal(*args).program())]

    def _is_scaled(self, op: Op, amount: Value, seeds: Sequence[Gradient[Value]]) -> bool:
        """Whether any floating-point value has gone into `amount`, other than `seeds` and the rule's own zeros."""
        given = {g.amount.ssa for g in seeds}

        def inputs(value: SSAValue) -> list[SSAValue]:
            if value in given or block_of(value) in self._forward:
                return []
            return [source for source in sources(value) if is_inexact(type_of(source).dtype)]

        leaves = [value for value in reachable([amount.ssa], inputs) - given if not inputs(value)]
        return any((number := constant_of(value)) is None or number.any() or value in op.operands for value in leaves)

    # If

    def _if(self, op: IfOp, sums: Sums) -> None:
        """The gradients of the captures go in and come out, so that a branch adds to them in place."""
        b, outer = self.b, self._captures(op)
        seeds = {result: sums.take(result) for result in op.results if result in sums}
        so_far = {value: sums.whole.pop(value) for value in outer if value in sums.whole}
        ends: list[list[Gradient[Value]]] = []

        def reverse(block: Block) -> list[Value]:
            inner = self._sums()
            inner.whole.update(so_far)
            for result, g in seeds.items():
                self._pass_on(inner, g, result, terminator(block).operands[result.index])
            self._block(block, inner)
            ends.append([inner.take(value) for value in outer])
            return [g.amount for g in ends[-1]]

        blocks = [b.region([], functools.partial(reverse, block)) for block in op.blocks]
        b.insert(choice := IfOp.make(op.operands, at=op.place, blocks=blocks))
        for value, g in zip(outer, chosen(b, choice, *ends), strict=True):
            sums.add(value, g)
        spare: list[SSAValue] = []
        for side, backward in enumerate(blocks):
            residuals = self._residuals(op.blocks[side], backward, self._outside_loop(op))
            results = {value: self._hand_out(op, side, value, spare) for value in residuals.choose()}
            with b.ahead_of(ops_of(backward)[0]):
                loaded = {value: b.narrowed(b.of(result), type_of(value)).ssa for value, result in results.items()}
            residuals.connect(loaded)

    def _outside_loop(self, op: Op) -> Callable[[SSAValue], bool]:
        """Tells the values that are there anyway: those from outside the loop around `op`, or else the inputs.

        A table is not, so that it is kept only when a branch is taken that needs all of it.
        """
        if (loop := loop_around(op.parent)) is None:
            return lambda value: value.owner is self.root
        return lambda value: not loop.is_ancestor(value.owner) and value not in self._tables

    def _hand_out(self, op: IfOp, side: int, value: SSAValue, spare: list[SSAValue]) -> SSAValue:
        """A result of `op` that is `value` when branch `side` is taken. `spare` has those that only the first branch fills."""
        end = terminator(op.blocks[side])
        for result, yielded in zip(op.results, end.operands, strict=True):
            if yielded is value and (result.type == value.type or isinstance(type_of(value), TensorType)):
                if self.b.of(result).ranked == self.b.of(value).ranked and value not in self._tables:
                    return result
        for result in op.results if side else ():
            if result in spare and terminator(op.blocks[0]).operands[result.index].type == value.type:
                spare.remove(result)
                end.operands[result.index] = value
                return result
        with self.b.ahead_of(terminator(op.blocks[1 - side])):
            filler = self._filler(self.b.of(value))
        type_ = join(type_of(value), filler.type)
        assert type_ is not None
        result = add_result(op, type_, [filler.ssa, value] if side else [value, filler.ssa])
        spare += [] if side else [result]
        return result

    def _filler(self, x: Value) -> Value:
        """What the other branch yields in the place of `x`: as little as will do."""
        if isinstance(x.type, ArrayType):
            return self.b.array(x.dtype)
        sizes = [n or 0 for n in x.shape] if x.ranked else []
        if x.size is not None and estimated_bytes(x.ssa) > SMALL:
            sizes[0] = 0
        return self.b.zeros(sizes, x.dtype)

    # While

    def _while(self, op: WhileOp, sums: Sums) -> None:
        b = self.b
        carried = [result.index for result in op.results if self._is_active(result)]
        outer = self._captures(op)
        starts = [self._take_clean(sums, value) for value in (*(op.results[i] for i in carried), *outer)]
        certain = self._certainty.carried(op, [i for i, g in zip(carried, starts, strict=False) if g.is_certain])
        settled = [*(i in certain for i in carried), *(g.is_certain for g in starts[len(carried) :])]
        unsure = [k for k, sure in enumerate(settled) if not sure]  # the loop carries whether these are reached
        firsts = [*(g.amount for g in starts), *(evidence(b, starts[k]) for k in unsure)]
        state = [*(op.body.args[i] for i in carried), *outer]
        with b.ahead_of(terminator(op.body)):
            (count,) = advance(op, [trips + 1 for trips in carry(op, [b.constant(0)])])
        ends: list[Gradient[Value]] = []

        def gathered(values: Sequence[Value]) -> list[Gradient[Value]]:
            signs = dict(zip(unsure, values[len(state) :], strict=True))
            return [shown(b, amount, signs.get(k)) for k, amount in enumerate(values[: len(state)])]

        def trip(left: Value, *values: Value) -> list[Value]:
            left, inner, gradients = left - 1, self._sums(), gathered(values)
            for value, g in zip(outer, gradients[len(carried) :], strict=True):
                inner.add(value, g)
            for i, g in zip(carried, gradients, strict=False):
                self._pass_on(inner, g, op.body.args[i], following(op, i))
            self._block(op.body, inner)
            more = left > 0
            ends.extend(self._take_clean(inner, value) for value in state)
            return [more, left, *(g.amount for g in ends), *(evidence(b, ends[k]) for k in unsure)]

        again = count > 0
        body = b.region([SIZE, *map(b.gradient_type, b.wrap(state)), *(x.type for x in firsts[len(state) :])], trip)
        backward = WhileOp.make([x.ssa for x in (again, count, *firsts)], at=op.place, blocks=[body])
        gradients = gathered(b.insert(backward)[1:])
        self._record(op, backward)
        entered = b.of(op.operands[0]).reshape(())
        for k in unsure:
            if ends[k].is_certain and starts[k].reads is None:  # any trip reaches it
                gradients[k] = Gradient(gradients[k].amount, sums.either(starts[k].reached, entered))
        for value, g in zip(outer, gradients[len(carried) :], strict=True):
            sums.add(value, g)
        for i, g in zip(carried, gradients, strict=False):
            self._pass_on(sums, g, op.results[i], initial(op, i))

    def _record(self, op: WhileOp, backward: WhileOp) -> None:
        """Gives each trip of `backward` what it reads of the trip of `op` that it undoes."""
        b, arguments = self.b, list[SSAValue](op.body.args)
        steps = {x: step for i, x in enumerate(arguments) if (step := counter_step(op, i)) is not None}
        steps |= {x: 0 for i, x in enumerate(arguments) if following(op, i) is x}
        free = set[SSAValue](steps)
        residuals = self._residuals(op.body, backward.body, lambda v: v in free or not op.is_ancestor(v.owner))
        # What a trip yields is what the next one takes. If that is on tape, the backward loop has just popped it.
        kept = residuals.choose()
        taped = [i for i, x in enumerate(arguments) if x in kept and x not in steps]
        passed = {following(op, i): i for i in taped if following(op, i).type == arguments[i].type}
        passed = {value: i for value, i in passed.items() if value.owner is not op.body}
        free.update([*passed, *(arguments[i] for i in passed.values())])
        kept = residuals.choose() if passed else kept
        handed = {value: i for value, i in passed.items() if value in kept}
        kept = list(dict.fromkeys([*kept, *(arguments[i] for i in handed.values())]))

        copies: dict[SSAValue, SSAValue] = {}
        # The last argument counts the trips. A loop with effects cannot run again.
        packs = has_effects(op) or self._needs_a_table(op, [*kept, arguments[-1]])
        loop = op if packs or op.parent is self.root else self._run_again(op, backward, copies)
        recorder = Recorder(b, loop, backward, packs)
        loaded: dict[SSAValue, SSAValue] = {}
        for value in kept:
            if value in steps:
                loaded[value] = recorder.counter(initial(op, arguments.index(value)), steps[value]).ssa
            elif value not in handed:
                loaded[value] = recorder.taped(copies.get(value, value)).ssa
        for value, i in handed.items():
            loaded[value] = carry(backward, [b.of(loop.results[i])])[0].ssa
            advance(backward, [b.of(loaded[arguments[i]])])
        residuals.connect(loaded)

    def _needs_a_table(self, op: WhileOp, values: Sequence[SSAValue]) -> bool:
        """Whether `op` computes these values of its body from a table, which would have to be kept to run it again."""
        found = reachable(values, lambda value: sources(value) if op.is_ancestor(block_of(value) or op) else ())
        return any(value in found and self._tables.outweighs(value, op.body) for value in reads(op))

    def _run_again(self, op: WhileOp, backward: WhileOp, copies: dict[SSAValue, SSAValue]) -> WhileOp:
        """Puts a copy of `op` ahead of `backward`, which then takes its number of trips from that."""
        test = cast(Op, backward.operands[0].owner)
        with self.b.ahead_of(test):
            self.b.insert(copy := op.clone(copies))
        for user in (test, backward):
            substitute(user, {op.results[-1]: copy.results[-1]})
        return copy
