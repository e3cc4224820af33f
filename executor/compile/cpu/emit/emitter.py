"""What the code for any op is written with: checks, allocation, ownership and kernel launches."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from pir.base.dtypes import spelling
from pir.base.ownership import ALIGNMENT, MOST_BYTES, TOO_LARGE
from pir.dialects.base import Op, ViewOp
from pir.dialects.sizes import Sizes, Spec, dense_strides, known, out_of_range
from pir.dialects.types import I64, DType, tensor_type
from pir.executor.abi import DETAIL_WORDS, HEADER_BYTES, POISON, WORD, Context, Descriptor
from pir.executor.artifact import ErrorSite, Hole, InFrame, Literal, Reply, SendSite
from pir.executor.compile import arena
from pir.executor.compile.arena import Lifetime
from pir.executor.compile.cpu.emit.aliasing import Scopes
from pir.executor.compile.cpu.emit.ranges import Ranges
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor
from pir.executor.compile.cpu.llvm import resuming
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Tree, Unit, Val, tree_map
from pir.executor.compile.cpu.support import libc, pool, run, team
from pir.executor.compile.slots import label
from pir.executor.runtime.array_rules import retain
from pir.executor.store import cache
from pir.weights.layout import Layout

HUGE = 1 << 61
"""Products of sizes stop here, so that an absurd shape fails its check and does not wrap around."""
INLINE_CYCLES = 200
"""What inline work on a vector of unknown length counts as."""
ARENA_BYTES = 1 << 32
"""A larger temporary gets a block of its own, so that only a run which reaches it needs the memory."""


ArenaTakes = Callable[[SSAValue | None, int], bool]
"""Whether the memory for a value, of so many bytes, may be in the arena."""


class Emitter(Sizes[Val]):
    """Writes one function `(context, literals, frame)`, which returns an `Outcome`."""

    def __init__(self, shared: Shared, name: str, arena_takes: ArenaTakes) -> None:
        super().__init__()
        self.shared, self.unit, self.arena_takes = shared, Unit(), arena_takes
        self.f = f = Function(self.unit, name, [PTR, PTR, PTR], I64)
        self.context, self._literals, self.frame = f.arguments
        self.state = self.context.record(Context)
        f.start("body")
        self.pauses: list[str] = []
        """The labels at which it goes on after an item."""
        self._arguments, self._argument_words = Val(f, "%arguments", PTR), 1
        self._cells: dict[Hashable, Val] = {}
        self.time = 0
        self._tank: Val | None = None
        self.unmetered = 0
        """The cycles of the small kernels so far, which a loop counts once per trip."""
        self.unpolled, self.is_due = 0, False
        """Those since the code last looked whether to stop, and whether a kernel that may be long has run since."""
        self.arena = Val(f, "%arena", PTR)
        self.arena_bytes = 0
        self.in_arena: dict[Lifetime, str] = {}
        """Each temporary in the arena, and what stands in the text for its offset."""
        self.in_pool: list[Lifetime] = []
        self.allocates_dynamically = False
        self.growing: set[Op] = set()
        """The concats in this function that leave room to spare."""
        self.holders: Counter[Lifetime] = Counter()
        self.borrowed = self.state.borrowed
        self.ranges: Ranges | None = None
        """What may take over the checks on indices and on overflow, in the unchecked copy of a loop."""
        self.scopes: Scopes | None = None
        """What is known to lie apart, in that copy."""
        self.in_branch = False
        """Whether the code is in a branch of that loop, where another check may be one that is meant to fail."""
        self.only_if: Val | None = None
        """The condition of a branch whose code runs in any case. Its checks count only if that holds."""
        self.inlines = False
        """Whether the code is in a loop that is small enough to have work on short vectors inline."""

    def finish(self) -> None:
        """Fills in what only the whole function tells: the arena's offsets, and the code before the body."""
        f = self.f
        self.arena_bytes = arena.place(list(self.in_arena))
        offsets = {token: life.offset for life, token in self.in_arena.items()} | {"<arena>": self.arena_bytes}
        body = re.sub(r"<(?:\d+|arena)>", lambda match: str(offsets[match.group()]), "\n".join(f.lines))
        f.stack[self._arguments.ref] = WORD * self._argument_words
        f.lines, f.known = [], {}
        run.refuse_small_stack(f, self.context)
        for number in sorted(set(map(int, re.findall(r"%literal(\d+)", body)))):
            f.lines.append(f"%literal{number} = load ptr, {self._literals.at(number)}")
            self.shared.read_literals.add(number)
        if not self.pauses:
            f.lines += ["br label %body", body]
            return
        f.types[self.arena.ref] = self.arena.type
        lines = resuming.keep_across(f, body.split("\n"), self.pauses, self._kept_in_frame)
        pause, self.state.pause = self.state.pause, 0
        cases = " ".join(f"i64 {number}, label %{name}" for number, name in enumerate(self.pauses, 1))
        f.lines += [f"switch {pause}, label %body [{cases}]", *lines]

    def _kept_in_frame(self, nbytes: int) -> Val:
        return self.frame.at(self.shared.reserve(-(-nbytes // WORD)))

    def cell(self, key: Hashable, nbytes: int) -> Val:
        """Stack memory that all instructions share: it holds nothing from one to the next."""
        if (key, nbytes) not in self._cells:
            self._cells[key, nbytes] = self.f.alloca(nbytes)
        return self._cells[key, nbytes]

    # Sizes

    def choose(self, condition: Val, a: Int, b: Int) -> Int:
        return self.f.select(condition, a, b)

    def product(self, sizes: Iterable[Int]) -> Int:
        f, sizes = self.f, list(sizes)
        total: Int = min(math.prod(filter(known, sizes)), HUGE)
        for size in sizes:
            if not known(size):
                if known(total) and total <= 1:
                    total = total * size
                    continue
                key = ("product", f.value(total).ref, size.ref)
                if key not in f.known:
                    f.known[key] = f.product_or(total, size, HUGE)
                total = f.known[key]
        return total

    def unless_empty(self, shape: Sequence[Int], count: Int, otherwise: Int = 0) -> Int:
        """`count`, if a tensor of this shape has elements."""
        return self.f.select(self.product(shape) == 0, otherwise, count)

    def defer(self, condition: Val, message: str, details: Sequence[object]) -> None:
        if self.only_if is not None:
            with self.f.when(condition == 0, rare=True):  # so the usual path pays for one test
                self.fail_if(self.only_if, message, details)
        elif ("holds", condition.ref) not in self.f.known:
            if self.ranges is None or self.in_branch or not self.ranges.settles(condition):
                self.fail_if(condition == 0, message, details)
            self.f.known["holds", condition.ref] = True

    def position(self, index: Int, length: Int, what: str) -> Int:
        """One comparison, for an index that is not negative."""
        f = self.f
        if known(index) and known(length):
            return super().position(index, length, what)

        def checked(position: Int) -> Int:
            self.fail_if(f.is_below(position, length) == 0, out_of_range(what), [index, length])
            return position

        key = ("position", f.value(index).ref, f.value(length).ref)
        if key not in f.known:
            position = self.ranges.position(index, length) if self.ranges else None
            if position is None and known(index):
                position = checked(index + length if index < 0 else index)
            elif position is None:
                position = f.branch(
                    f.is_below(index, length), lambda: index, lambda: checked(index + length), likely=True
                )
            f.known[key] = position
        return f.known[key]

    def overflows(self, opcode: str, a: Val, b: Val) -> Val:
        if self.ranges and self.ranges.fits(opcode, a, b):
            return self.f.value(False)
        return self.f.overflows(opcode, a, b)

    def require_size(self, shape: Sequence[Int], itemsize: int, is_part: bool = False) -> None:
        """The check that `check_size` makes in the interpreter. Afterwards, arithmetic on these sizes cannot wrap.

        The shape of a part of a tensor has passed it already.
        """
        static = math.prod(size or 1 for size in shape if known(size)) * itemsize
        key = ("bounded", *sorted(size.ref for size in shape if not known(size)))
        if static <= MOST_BYTES and len(key) == 1:
            return
        while key in self.f.known:  # each larger bound has a key of its own, so that it ends with its branch
            bound = self.f.known[key]
            if known(bound) and static <= min(bound, MOST_BYTES):
                return
            key = (*key, "larger")
        if not is_part:
            total = self.product(self.f.max(size, 1) for size in shape if not known(size))
            self.fail_if(total > MOST_BYTES // static, TOO_LARGE, [shape], out_of_memory=True)
        self.f.known[key] = static

    def fail_if(
        self, condition: Int, message: str = "", details: Sequence[object] = (), out_of_memory: bool = False
    ) -> None:
        with self.f.when(condition, rare=True):
            numbers: list[Val] = []
            template = _with_holes(tuple(details), numbers)
            for index, number in enumerate(numbers[:DETAIL_WORDS]):
                self.state.details[index] = number
            self.state.site = self.shared.site_number(ErrorSite(label(self.op), message, template, out_of_memory))
            self.f.lines.append("br label %failed")
            self.f.start(self.f.fresh("b"))

    def canonical(self, value: SSAValue, shape: Sequence[Int]) -> tuple[Int, ...]:
        """The shape of `value`: static where its type is, and with one register for all sizes that are proved equal."""
        sizes = []
        for static, symbol, size in zip(tensor_type(value).shape, self.shared.shapes[value], shape, strict=True):
            if static is None and not known(symbol):
                size = self.f.known.setdefault(("size", id(symbol)), self.f.value(size))
            sizes.append(self.f.value(size) if static is None else static)
        is_part = isinstance(value.owner, ViewOp) and value.owner.NARROWS
        self.require_size(sizes, tensor_type(value).dtype.itemsize, is_part)
        return tuple(sizes)

    # Time

    def spend(self, cycles: Int) -> None:
        """Counts work that this instruction does."""
        if known(cycles) and cycles < run.FULL_TANK:
            self.unmetered += cycles
            self.unpolled += cycles
        else:
            self.state.fuel -= cycles
            self.is_due = True

    def poll_if_due(self) -> None:
        """Between instructions: looks for Ctrl-C and the time limit, if enough time may have passed."""
        if self.is_due or self.unpolled >= run.FULL_TANK:
            if self.inlines:
                self.poll(self.unpolled)
            else:
                self.fail_if(run.poll(self.f, self.context, self.unpolled) == 0)
            self.unpolled, self.is_due = 0, False

    def inline_or(self, is_short: Int, inline: Callable[[], None], otherwise: Callable[[], None]) -> None:
        """One of two ways to do some work, of which only the second may be long enough to need a look at the clock."""
        if known(is_short):
            return inline() if is_short else otherwise()
        before = self.unmetered, self.unpolled, self.is_due

        def long_way() -> None:
            otherwise()
            self.is_due = True
            self.poll_if_due()

        self.f.branch(is_short, inline, long_way, likely=True)
        self.unmetered, self.unpolled, self.is_due = before[0] + INLINE_CYCLES, before[1] + INLINE_CYCLES, before[2]

    def poll(self, cycles: Int) -> None:
        """The same for each trip of a loop, which may be only a few cycles."""
        tank = self.state.address_of("fuel") if self._tank is None else self._tank
        tank[0] = fuel = tank[0] - cycles
        with self.f.when(fuel < 0, rare=True):
            self.fail_if(run.refuel(self.f, self.context) == 0)
            tank[0] = run.FULL_TANK

    @contextmanager
    def with_its_own_fuel(self) -> Iterator[None]:
        """For loops in which nothing but `poll` spends any. LLVM can then keep it in a register."""
        if self._tank is not None:
            yield
            return
        self._tank = tank = self.cell("fuel", WORD)
        tank[0] = self.state.fuel
        yield
        self.state.fuel, self._tank = tank[0], None

    # Memory

    def origin(self, value: SSAValue | None) -> int:
        return 0 if value is None else self.shared.slots.origin(value)

    def take(self, nbytes: Int, value: SSAValue | None) -> Val:
        header = pool.take(self.f, self.context, nbytes, self.origin(value))
        self.fail_if(header == 0)
        return header

    def pooled(self, spec: Spec, value: SSAValue | None, order: Order | None = None, counted: bool = True) -> Tensor:
        """A new tensor in a block of its own. One that a run seldom needs is not `counted` when the arena is planned."""
        self.require_size(spec.shape, spec.dtype.itemsize)
        nbytes = self.product([*spec.shape, spec.dtype.itemsize])
        header, keeps = self.take(nbytes, value), []
        if counted and known(nbytes):
            self.in_pool.append(life := Lifetime(nbytes, self.time, self.time))
            keeps.append(life)
        elif counted:
            self.allocates_dynamically = True
        strides = dense_strides(spec.shape, order)
        return Tensor(header.at(HEADER_BYTES, 1), spec.shape, strides, spec.dtype, header, None, frozenset(keeps))

    def allocate(self, spec: Spec, value: SSAValue | None, order: Order | None = None) -> Tensor:
        """A new tensor for `value`, or for scratch, in the arena if it can be."""
        nbytes = self.product([*spec.shape, spec.dtype.itemsize])
        if not (known(nbytes) and nbytes <= ARENA_BYTES and self.arena_takes(value, nbytes)):
            return self.pooled(spec, value, order)
        data, life = self.arena_room(nbytes)
        return Tensor(data, spec.shape, dense_strides(spec.shape, order), spec.dtype, None, life, frozenset([life]))

    def arena_room(self, nbytes: int) -> tuple[Val, Lifetime]:
        life = Lifetime(-(-nbytes // ALIGNMENT) * ALIGNMENT, self.time, self.time)
        return self.arena.at(Val(self.f, self.in_arena.setdefault(life, f"<{len(self.in_arena)}>"), I64), 1), life

    def hold(self, tensor: Tensor) -> Tensor:
        """Notes that a value now stands for `tensor`, until it is given to `release`."""
        self.holders.update(tensor.keeps)
        return tensor

    def let_go(self, tensor: Tensor) -> None:
        """Undoes `hold`, for a tensor whose reference moves elsewhere."""
        for life in tensor.keeps:
            life.end = self.time
            self.holders[life] -= 1
            if not self.holders[life]:
                del self.holders[life]

    def retain(self, tensor: Tensor) -> Tensor:
        if tensor.owner is not None:
            retain(tensor.owner)
        return dataclasses.replace(tensor, share=None, is_alone=False)

    def release(self, tensor: Tensor) -> None:
        self.let_go(tensor)
        self.drop(tensor)
        if self.shared.poison and tensor.home is not None and tensor.home not in self.holders:
            start = self.arena.at(Val(self.f, self.in_arena[tensor.home], I64), 1)
            libc.memset(self.f, start, POISON, tensor.home.size)

    def drop(self, tensor: Tensor) -> None:
        """Releases the reference of a tensor that no value stands for."""
        if tensor.owner is not None and self.inlines:
            with self.f.when(tensor.owner != self.borrowed):
                pool.release(self.f, self.context, tensor.owner)
        elif tensor.owner is not None:
            pool.release(self.f, self.context, tensor.owner)

    def element(self, x: Tensor) -> Val:
        """The first element."""
        return self.f.load(x.data, x.dtype, metadata=self.scopes.note(x) if self.scopes else "")

    def set_element(self, x: Tensor, element: Val) -> None:
        self.f.store(x.data, element, self.scopes.note(x) if self.scopes else "")

    def owner_of(self, tensor: Tensor) -> Val:
        return self.borrowed if tensor.owner is None else tensor.owner

    def address_of(self, literal: Literal) -> Val:
        return Val(self.f, f"%literal{self.shared.table.setdefault(literal, len(self.shared.table))}", PTR)

    def packed(self, x: Tensor, layout: Layout) -> Tensor:
        """The array that holds the weight `x` in one of its `layouts`."""
        assert x.literal and layout in x.layouts
        data = self.address_of(Literal(x.literal.source, layout))
        return Tensor(data, layout.shape, dense_strides(layout.shape), layout.dtype(x.dtype))

    def boxed(self, x: Operand, value: SSAValue, transient: Hashable = None) -> Tensor:
        """The operand in memory. A register goes into a pool block, or into a stack cell named `transient`."""
        if isinstance(x, Tensor):
            return x
        shape = (1,) * len(tensor_type(value).shape)
        if transient is None:
            tensor = self.pooled(Spec(shape, x.dtype), value, counted=False)
        else:
            tensor = Tensor(self.cell(transient, WORD), shape, dense_strides(shape), x.dtype)
        self.f.store(tensor.data, x)
        return tensor

    def describe(self, place: InFrame, x: Operand) -> None:
        """Writes a tensor, or the header of a tensor array, into the frame."""
        descriptor = self.frame.at(place.descriptor).record(Descriptor)
        if isinstance(x, Val):
            descriptor.header = x
            return
        descriptor.header, descriptor.data = self.owner_of(x), x.data
        for index, number in enumerate([*x.shape, *(stride * x.dtype.itemsize for stride in x.strides)]):
            descriptor.sizes[index] = number

    def show(self, parts: Sequence[tuple[Operand, DType, int]], form: str = "", reply: Reply | None = None) -> int:
        """Describes tensors or tensor arrays to the host, each with its dtype and its origin. Gives the `SendSite`'s number."""
        places = []
        for x, dtype, _ in parts:
            places.append(self.shared.new_descriptor(dtype, len(x.shape) if isinstance(x, Tensor) else None))
            self.describe(places[-1], x)
        site = self.shared.site_number(ErrorSite(label(self.op)))
        origins, ports = tuple(origin for _, _, origin in parts), reply.ports if reply else ()
        reply_parts = tuple(self.shared.new_descriptor(port.dtype, len(port.shape or ())) for port in ports)
        self.shared.sends.append(SendSite(form, tuple(places), origins, site, reply, reply_parts))
        return len(self.shared.sends) - 1

    # Kernels

    def outline(
        self,
        key: Hashable,
        arguments: Tree,
        parameters: Sequence[DType],
        body: Callable[[Function, Tree, Sequence[Val]], None],
    ) -> tuple[str, Val]:
        """Writes `body(f, arguments, parameters)` as a function, once for each `key` and each static part of `arguments`.

        Gives its name, and the block of memory to call it with, into which the other arguments are now stored.
        """
        values: list[Val] = []
        template = _with_holes(arguments, values)
        if (name := self.shared.kernel_names.get((key, template))) is None:
            f = Function(Unit(), "", [PTR, *parameters])
            words = (f.arguments[0].at(word) for word in range(len(values)))
            loaded = tree_map(lambda x: f.load(next(words), x.dtype) if isinstance(x, Val) else x, arguments)
            body(f, loaded, f.arguments[1:])
            # Named after its text, a kernel is the same in every program.
            name = f.name = self.shared.kernel_names[key, template] = f"kernel_{cache.key(f.text().encode())[:20]}"
            self.shared.kernels[name] = f.unit
        self._argument_words = max(self._argument_words, len(values))
        for word, value in enumerate(values):
            self._arguments[word] = value
        return name, self._arguments

    def launch(
        self,
        key: Hashable,
        arguments: Tree,
        body: Callable[[Function, Tree, Val, Val], None],
        tasks: Int,
        cycles: Int,
        parallel: bool = True,
    ) -> None:
        """Runs `body(f, arguments, first, end)` over `tasks` tasks: on several threads, if `cycles` is enough work."""
        name, block = self.outline(
            key, arguments, [I64] * 3, lambda f, values, parameters: body(f, values, parameters[0], parameters[1])
        )
        if not parallel or (known(cycles) and cycles < team.PARALLEL_CYCLES):
            self.f.call(name, None, block, 0, tasks, 0)
            return self.spend(cycles)
        self.shared.parallel = self.is_due = True

        def here() -> None:
            self.f.call(name, None, block, 0, tasks, 0)
            self.state.fuel -= cycles

        def shared() -> None:
            team.share(self.f, self.context, self.f.symbol(name), block, tasks, cycles)

        self.f.branch(self.inlines and cycles < team.PARALLEL_CYCLES, here, shared)


def _with_holes(tree: Tree, values: list[Val]) -> Tree:
    """A hashable copy, with a `Hole` for each register. Those are added to `values`."""

    def leaf(x: object) -> object:
        if not isinstance(x, Val):
            return x
        values.append(x)
        return Hole(spelling(x.dtype))

    return tree_map(leaf, tree)
