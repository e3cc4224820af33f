"""Writes a While, with the branches and loops inside it, as one kernel for one thread block and for given shapes.

A value of one element is a register, of which every thread has the same copy, so all threads take the same path.
The loop values and the captures lie in blocks of their own. The *state* block has a `box` like the mailbox, which is
quicker to look into, then the saved registers, and then an arena for the temporaries. That cannot be shared memory:
addresses are integers here, and NVRTC takes any pointer made from an integer for one to global memory.

A launch has a bounded amount of *fuel*, so that the host hears of a timeout or Ctrl-C. At the top of a trip of loop
number `n`, a kernel with none left saves its registers, and leaves. The next launch is
given `resume = n`, and skips all that lies on the way back there:

    if (resume <= 1) { ... }                    // what comes before loop 2 in the body of loop 1
    if (resume == 2) resume = 0;
    while (resume || again) {
      if (!resume && fuel <= 0) { save; resume = 2; goto leave; }
      ...
    }
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp
from pir.dialects.evaluate import evaluate
from pir.dialects.index import IndexedOp
from pir.dialects.internal import TransferOp
from pir.dialects.shape import CheckOp, DimOp
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.slicing import ConcatOp, IndexOp
from pir.dialects.types import BOOL, I64, DType, tensor_type
from pir.executor.compile import arena
from pir.executor.compile.instructions import (
    IfInstruction,
    Instruction,
    InstructionList,
    OpInstruction,
    WhileInstruction,
)
from pir.executor.cuda.gpu import Mailbox
from pir.executor.cuda.inline import DoesNotFit, Inliner, integer
from pir.executor.cuda.layout import ZERO, Layout
from pir.executor.cuda.loop_form import LoopForm, is_spelled_out
from pir.executor.cuda.moves import copy
from pir.executor.cuda.nests import NestKernel, spelled_out
from pir.executor.cuda.prelude import THREADS
from pir.executor.cuda.recording import Recorders, is_row, viewed
from pir.executor.cuda.source import HEAD

MAILBOX_WORD, PARCEL_WORD, STATE_WORD, RESUME_WORD, FUEL_WORD, FIXED_WORDS = range(6)
"""The kernel's first arguments. One follows for each loop value and each capture, and then the extra ones."""
MOST_WORDS = 512
SHARED_BYTES, EXCHANGE_BYTES = 48 << 10, 16 * THREADS
"""The shared memory that any GPU gives a block, and the most that exchanging one type takes of it."""


class LoopSource(NamedTuple):
    text: str
    words: int
    state_bytes: int
    extra: dict[SSAValue, int]
    """The word with the number of a table's rows, or with the end of the room of a value that grows."""
    reported: dict[SSAValue, int]
    """The word of the parcel with the bits of a loop value, or with the end of one that grows. The first has `resume`."""
    growth: dict[SSAValue, Spec]
    """What a trip appends."""


def is_number(value: SSAValue, on_device: Any) -> bool:
    """Whether it enters and leaves the kernel by value."""
    return value not in on_device and tensor_type(value).size == 1


@dataclass(eq=False)
class _Store:
    """The memory or the register that some values share."""

    writable: bool = False
    life: arena.Lifetime | None = None


class _Held(NamedTuple):
    layout: Layout
    store: _Store


def write_loop(form: LoopForm, arrays: Mapping[SSAValue, Any], on_device: Any, shared: Recorders) -> LoopSource:
    """`arrays` has the loop values and the captures. Raises `DoesNotFit`, or the error of shapes that do not agree."""
    return _Writer(form, shared).kernel(arrays, on_device)


class _Writer:
    def __init__(self, form: LoopForm, shared: Recorders) -> None:
        self.form, self.shared, self.calls = form, shared, Inliner(shared.routines)
        self.live: dict[SSAValue, _Held] = {}
        self.known: dict[SSAValue, Any] = {}
        self.lives: list[arena.Lifetime] = []
        self.registers: dict[str, str] = {}
        """The first value of each."""
        self.saved: dict[str, int] = {}
        """The word of the state that keeps a register between launches."""
        self.extra: dict[SSAValue, int] = {}
        self.growth: dict[SSAValue, Spec] = {}
        self.stops = ["fuel <= 0"]
        """When the outermost loop must leave."""
        self.time = self.loops = 0

    def line(self, text: str) -> None:
        self.calls.lines.append(text)

    @contextmanager
    def into(self, lines: list[str]) -> Iterator[None]:
        outer, self.calls.lines = self.calls.lines, lines
        yield
        self.calls.lines = outer

    # Values

    def name(self, first: str = "0") -> str:
        self.registers[name := f"r{len(self.registers)}"] = first
        return name

    def register(self, shape: Sequence[int], dtype: DType, first: str = "0") -> _Held:
        name = self.name(first)
        return _Held(Layout(self.calls.base(name, name), 0, tuple(shape), (0,) * len(shape), dtype, True), _Store())

    def memory(self, shape: Sequence[int], dtype: DType) -> _Held:
        base = self.calls.base(f"(arena + offset{len(self.lives)})")
        self.lives.append(life := arena.Lifetime(-(-math.prod(shape) * dtype.itemsize // 8) * 8, self.time, self.time))
        return _Held(Layout.dense(base, shape, dtype), _Store(True, life))

    def new(self, like: Layout) -> _Held:
        return (self.register if like.size == 1 else self.memory)(like.shape, like.dtype)

    def held(self, value: SSAValue) -> _Held:
        return _Held(spelled_out(value), _Store()) if is_spelled_out(value) else self.live[value]

    def number(self, value: SSAValue) -> str:
        """The bits of a value of one element."""
        if not (x := self.held(value).layout).by_value:
            copy(self.calls, loaded := self.new(x).layout, x)
            x = loaded
        return self.calls.word(x)

    def keep(self, items: Sequence[_Held], start: int | None = None) -> None:
        """Their memory is in use now, and has been since `start`."""
        for _, store in items:
            if store.life:
                store.life.start, store.life.end = min(store.life.start, start or self.time), self.time

    def release(self, values: Sequence[SSAValue]) -> None:
        self.keep([*self.live.values()])
        for value in values:
            self.live.pop(value, None)

    def is_free(self, x: _Held, others: Sequence[_Held]) -> bool:
        """Whether it may be written, though `others` are still to be read."""
        return x.store.writable and x.layout.is_dense and all(other.store is not x.store for other in others)

    def move(self, targets: Sequence[_Held], sources: Sequence[_Held]) -> None:
        """As if all sources were read before any target is written."""
        pairs = [(target, x) for target, x in zip(targets, sources, strict=True) if not _is_same(target, x)]
        written, staged = [target.store for target, _ in pairs], []
        for target, x in pairs:
            if x.layout.shape != target.layout.shape:
                raise DoesNotFit
            if x.store in written:
                copy(self.calls, (aside := self.new(x.layout)).layout, x.layout)
                x = aside
            staged.append(x)
        for (target, _), x in zip(pairs, staged, strict=True):
            copy(self.calls, target.layout, x.layout)

    # Control flow

    def block(self, region: InstructionList) -> list[_Held]:
        """Gives what the region yields."""
        self.release(region.on_entry)
        *instructions, end = region.instructions
        pieces: list[tuple[list[str], int]] = []
        for instruction in instructions:
            self.time += 1
            lines: list[str] = []
            with self.into(lines):
                results = self.results(instruction)
            self.live.update(zip(instruction.outputs, results, strict=True))
            self.release(instruction.releases)
            pieces.append((lines, self.loops))
        for lines, loops in pieces:
            self.calls.lines += [f"if (resume <= {loops}) {{", *lines, "}"] if lines and loops < self.loops else lines
        self.time += 1
        yielded = [self.held(value) for value in end.inputs]
        self.release(end.releases)
        return yielded

    def results(self, instruction: Instruction) -> Sequence[_Held]:
        if isinstance(instruction, IfInstruction):
            return self.branches(instruction)
        if isinstance(instruction, WhileInstruction):
            return self.inner_loop(instruction)
        assert isinstance(instruction, OpInstruction)
        results = self.op(instruction)
        if instruction.outputs[0] in self.form.sizing and not isinstance(op := instruction.op, DimOp):
            assert isinstance(op, TensorOp)
            self.known.update(zip(op.results, evaluate(op, [*map(self.value, instruction.inputs)]), strict=True))
        return results

    def branches(self, instruction: IfInstruction) -> list[_Held]:
        self.line("if (!resume) {")
        condition = f"(u8){self.number(instruction.inputs[0])}"
        self.line("}")
        before, loops, texts, yields, marks = self.live, self.loops, [], [], []
        for region in instruction.branches:
            self.live = dict(before)
            lines: list[str] = []
            with self.into(lines):
                yields.append(self.block(region))
            texts.append(lines)
            marks.append((self.time, self.loops))
        then_ends, then_loops = marks[0]
        results = [a if a == b else self.new(a.layout) for a, b in zip(*yields, strict=True)]
        self.keep(results, then_ends)
        for lines, yielded in zip(texts, yields, strict=True):
            with self.into(lines):
                self.move(results, yielded)
        condition = f"resume ? resume <= {then_loops} : {condition}" if loops < self.loops else condition
        self.calls.lines += [f"if ({condition}) {{", *texts[0], "} else {", *texts[1], "}"]
        return results

    def inner_loop(self, loop: WhileInstruction) -> list[_Held]:
        """A loop value stays where it is, if nothing else needs that memory."""
        condition, *firsts = map(self.held, loop.inputs)
        self.release(loop.enter.releases)
        homes = [self.register((), BOOL)]
        for index, x in enumerate(firsts):
            others = [condition, *self.live.values(), *firsts[:index], *firsts[index + 1 :]]
            homes.append(x if x.layout.size != 1 and self.is_free(x, others) else self.new(x.layout))
        self.line("if (!resume) {")
        self.move(homes, [_scalar(condition), *firsts])
        self.line("}")
        self.trips(loop, homes, self.stops[:1])
        return homes[1:]

    def trips(self, loop: WhileInstruction, homes: Sequence[_Held], stops: Sequence[str]) -> None:
        """Each trip starts with the condition and the loop values in `homes`."""
        number = self.loops = self.loops + 1
        self.live.update(zip(loop.carried, homes[1:], strict=True))
        needed = {name: None for x, _ in (homes[0], *self.live.values()) for name in self.calls.bases[x.base].registers}
        saves = [f"saved[{self.saved.setdefault(name, len(self.saved))}] = {name};" for name in needed]
        body: list[str] = []
        with self.into(body):
            condition, *yielded = self.block(loop.body)
            self.move(homes, [_scalar(condition), *yielded])
        self.keep(homes)
        self.calls.lines += [
            f"if (resume == {number}) resume = 0;",
            f"while (resume || (u8){self.calls.word(homes[0].layout)}) {{",
            f"if (!resume && ({' || '.join(stops)})) {{",
            f"if (threadIdx.x == 0) {{ {' '.join(saves)} }}",
            f"resume = {number}; goto leave;",
            "}",
            "if (!resume) --fuel;",
            *body,
            "}",
        ]

    # Ops

    def value(self, value: SSAValue) -> Any:
        return value.owner.array if is_spelled_out(value) else self.known[value]  # type: ignore[union-attr]

    def fail_if(self, condition: str, op: Op, index: str = "0", size: str = "0") -> None:
        report = f"report((i64)box, {self.shared.sites[op]}, 0, {index}, {size});"
        self.line(f"if ({condition}) {{ if (threadIdx.x == 0) {report} goto leave; }}")

    def op(self, instruction: OpInstruction) -> Sequence[_Held]:
        op, inputs = instruction.op, instruction.inputs
        if instruction in self.form.appends.values():
            return [self.append(instruction)]
        if isinstance(op, IndexOp):
            return [self.row(op, *inputs)]
        if isinstance(op, CheckOp):
            self.fail_if(f"!{self.number(inputs[1])}", op)
        if isinstance(op, TransferOp) and (x := self.held(inputs[0]).layout).size == 1:
            copy(self.calls, (loaded := self.new(x)).layout, x)
            return [loaded]
        if isinstance(op, CheckOp) or not isinstance(op, TensorOp):
            return [self.held(inputs[0])]
        tensors = [self.held(value).layout for value in inputs[: op.tensor_count]]
        if isinstance(op, DimOp):
            size = self.known[op.result] = np.array(tensors[0].shape[op.axis], I64)
            return [_Held(Layout(ZERO, int(size), (), (), I64, True), _Store())]
        sizes = [self.value(value).item() for value in inputs[op.tensor_count :]]
        specs = op.specs(Sizes(), [x.spec for x in tensors] + sizes)
        if isinstance(op, ViewOp):
            if view := viewed(op, tensors[0], specs[0], sizes):
                return [_Held(view, self.held(inputs[0]).store)]
            out = self.memory(*specs[0])
            copy(self.calls, out.layout.reshaped(tensors[0].shape), tensors[0])
            return [out]
        outs = self.claim(instruction, specs)
        self.record(op, [out.layout for out in outs], [*tensors, *sizes])
        return outs

    def record(self, op: Op, outs: Sequence[Layout], operands: Sequence[Any]) -> None:
        calls = self.calls
        calls.site, calls.top = self.shared.sites[op], 0
        self.shared.kernels(op)(calls, outs, operands)
        if calls.made:
            raise DoesNotFit
        if isinstance(op, IndexedOp):  # the barrier keeps a later report from those who have yet to look
            self.line("if (box[0]) goto leave; __syncthreads();")

    def claim(self, instruction: OpInstruction, specs: Sequence[Spec]) -> list[_Held]:
        op, outs = instruction.op, list[_Held]()
        kernel = self.shared.kernels(op)
        if isinstance(kernel, NestKernel) and kernel.is_elementwise and math.prod(specs[0].shape) == 1:
            return [self.register(*spec) for spec in specs]
        for index, spec in enumerate(specs):
            for value in () if is_row(self.shared.kernels, op, index) else instruction.reuses[index]:
                others = [x for other, x in self.live.items() if other is not value]
                if (x := self.live[value]).layout.shape == spec.shape and self.is_free(x, others + outs):
                    outs.append(x)
                    break
            else:
                outs.append(self.memory(*spec))
        return outs

    def row(self, op: IndexOp, source: SSAValue, position: SSAValue) -> _Held:
        (x, store), axis, index = self.held(source), op.axis, self.number(position)
        size = f"p.word[{self.extra[source]}]" if source in self.form.tables else integer(x.shape[axis])
        self.fail_if(f"{index} < -{size} || {index} >= {size}", op, index, size)
        row = x.seen_as(x.shape[:axis] + x.shape[axis + 1 :], x.strides[:axis] + x.strides[axis + 1 :])
        if x.by_value or not row.size:
            return _Held(row, store)
        name, base = self.name(), self.calls.bases[x.base]
        self.line(f"{name} = ({index} < 0 ? {index} + {size} : {index}) * {integer(x.strides[axis])};")
        return _Held(row._replace(base=self.calls.base(f"({base.text} + {name})", name, *base.registers)), store)

    def append(self, instruction: OpInstruction) -> _Held:
        """The kernel sees a value that grows as an empty one at its end, and leaves when the room runs out."""
        op, value = instruction.op, instruction.inputs[0]
        parts = [self.held(part).layout for part in instruction.inputs]
        if isinstance(op, ConcatOp):
            (spec,) = op.specs(Sizes(), [part.spec for part in parts])
            self.record(op, [new := Layout.dense(parts[0].base, *spec)], parts)
        else:
            spec = Spec((1, *parts[1].shape), parts[1].dtype)
            copy(self.calls, new := Layout.dense(parts[0].base, *spec), parts[1])
        end, nbytes = self.calls.word(new), new.size * new.dtype.itemsize
        self.line(f"{end} += {nbytes};")
        self.stops.append(f"{end} + {nbytes} > p.word[{self.extra[value]}]")
        if spec.shape[0] and not nbytes:  # its end would not show its length
            raise DoesNotFit
        self.growth[value] = spec
        return self.live[value]

    # The kernel

    def kernel(self, arrays: Mapping[SSAValue, Any], on_device: Any) -> LoopSource:
        form, loop = self.form, self.form.loop
        entering = [*loop.carried, *form.captures]
        extras = [value for value in entering if value in form.tables or value in form.appends]
        self.extra = {value: word for word, value in enumerate(extras, FIXED_WORDS + len(entering))}
        self.known = {value: arrays[value] for value in form.captures if value in form.sizing}
        for word, value in enumerate(entering, FIXED_WORDS):
            self.live[value] = self.entering(value, arrays[value], f"p.word[{word}]", on_device)
        homes = [self.register((), BOOL, "1"), *(self.live[value] for value in loop.carried)]
        reported = [value for value in loop.carried if value in form.appends or is_number(value, on_device)]
        results = ["resume", *(self.calls.word(self.live[value].layout) for value in reported)]
        words = FIXED_WORDS + len(entering) + len(extras)
        if words > MOST_WORDS or 8 * len(results) > Mailbox.PARCEL_BYTES:
            raise DoesNotFit
        self.trips(loop, homes, self.stops)

        if EXCHANGE_BYTES * len(self.calls.exchanged) > SHARED_BYTES:
            raise DoesNotFit
        start = 8 * (Mailbox.REPORT_WORDS + len(self.saved))
        scratch = -(-self.calls.arena // 8) * 8
        size = start + scratch + arena.place(self.lives)
        offsets = [f"offset{index} = {scratch + life.offset}" for index, life in enumerate(self.lives)]
        text = self.text(words, [f"arena = p.word[{STATE_WORD}] + {start}", *offsets], results)
        places = {value: word for word, value in enumerate(reported, 1)}
        return LoopSource(text, words, size, self.extra, places, self.growth)

    def entering(self, value: SSAValue, array: Any, word: str, on_device: Any) -> _Held:
        if value in self.form.stacks:  # the shape of its rows is not known yet
            return _Held(Layout.dense(self.calls.base(self.name(word)), (0,), BOOL), _Store())
        shape, dtype, is_carried = array.shape, tensor_type(value).dtype, value in self.form.loop.carried
        if is_number(value, on_device):
            return self.register(shape, dtype, word)
        if value in self.form.appends:
            return _Held(Layout.dense(self.calls.base(self.name(word)), (0, *shape[1:]), dtype), _Store())
        if is_carried or value not in on_device:
            return _Held(Layout.dense(self.calls.base(word), shape, dtype), _Store(is_carried))
        return _Held(Layout(self.calls.base(word), 0, shape, array.strides, dtype), _Store())

    def text(self, words: int, constants: Sequence[str], results: Sequence[str]) -> str:
        return "\n".join(
            [
                "template <class T> INLINE i64 to_word(T x) { i64 y = 0; memcpy(&y, &x, sizeof x); return y; }",
                *(f"INLINE void {name}{text}" for text, name in self.calls.functions.items()),
                f"struct Params {{ i64 word[{words}]; }};",
                HEAD,
                f"i64 *const box = (i64*)p.word[{STATE_WORD}], *const saved = box + {Mailbox.REPORT_WORDS};",
                f"i64* const parcel = (i64*)p.word[{PARCEL_WORD}];",
                f"volatile i64* const mailbox = (i64*)p.word[{MAILBOX_WORD}];",
                f"int resume = p.word[{RESUME_WORD}], fuel = p.word[{FUEL_WORD}];",
                f"const i64 {', '.join(constants)};",
                *(f"i64 {name} = {first};" for name, first in self.registers.items()),
                *(f"if (resume) {name} = saved[{word}];" for name, word in self.saved.items()),
                f"if (threadIdx.x < {Mailbox.REPORT_WORDS}) box[threadIdx.x] = 0;",
                "__syncthreads();",
                *self.calls.lines,
                "leave: __syncthreads();",
                "if (threadIdx.x == 0) {",
                *(f"parcel[{word}] = {result};" for word, result in enumerate(results)),
                f"if (box[0] && !mailbox[0]) for (int i = 0; i < {Mailbox.REPORT_WORDS}; ++i) mailbox[i] = box[i];",
                "}}\n",
            ]
        )


def _scalar(x: _Held) -> _Held:
    return _Held(x.layout.seen_as((), ()), x.store)


def _is_same(home: _Held, x: _Held) -> bool:
    a, b = home.layout, x.layout
    return a == b or ((a.base, a.offset, a.shape) == (b.base, b.offset, b.shape) and a.is_dense and b.is_dense)
