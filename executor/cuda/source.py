"""Writes one kernel. Every kernel is an outer loop over *rows*, spread over the grid, with *sweeps* inside it.

A sweep is an inner loop that a group of threads shares, and in which they accumulate reductions. Where rows are few
and long, several blocks share each one. Then the kernel is launched once for each sweep and once more, and passes the
blocks' partial results on through scratch.

Sizes, strides and addresses are all arguments, so one kernel serves every shape. Nothing that a model names gets here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pir.dialects.reduce import wide_dtype
from pir.dialects.types import I64, DType
from pir.executor.cuda.scalars import Term, apply, c_type, convert, from_stored, literal, stored_type, to_stored

ENTRY = "run"
HEAD = f'extern "C" __global__ void __launch_bounds__(THREADS) {ENTRY}(const Params p) {{'


class Signature(NamedTuple):
    """What a kernel's text depends on, beside the function that writes it."""

    operands: tuple[tuple[DType, bool], ...]
    """Each one's dtype, and whether it comes by value."""
    numbers: int
    outer: int
    inner: int
    """The most outer and inner loops."""


class Total(NamedTuple):
    """A variable in which a sweep accumulates. `combine` joins two expressions of its type."""

    name: str
    type: str
    identity: str
    combine: Callable[[str, str], str]


class Code:
    """Implements `Scalar`. Operands go by their position in the launch."""

    UNROLL = 1
    """A factor on how far a sweep is unrolled, if it is at all."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.sweeps = self.totals = 0
        self.total_types: set[str] = set()
        self.ends_in_sweep = False
        self.in_order = False
        """Whether one thread must do all of a row's sweeps."""
        self._lines: list[str] = []
        self._place = "at"
        self._names = 0

    @property
    def shares_rows(self) -> bool:
        return self.sweeps > 0 and not self.in_order

    def line(self, text: str) -> None:
        self._lines.append(text)
        self.ends_in_sweep = False

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def let(self, x: Term) -> Term:
        name = self._fresh()
        self.line(f"const {c_type(x.dtype)} {name} = {x.text};")
        return Term(name, x.dtype)

    def table(self, items: Sequence[Term]) -> str:
        """The name of an array of constants."""
        name = self._fresh()
        self.line(f"const {c_type(items[0].dtype)} {name}[] = {{{', '.join(x.text for x in items)}}};")
        return name

    def op(self, primitive: str, *operands: Term) -> Term:
        return self.let(apply(primitive, *operands))

    def constant(self, value: float, dtype: DType) -> Term:
        return self.let(literal(value, dtype))

    def cast(self, x: Term, dtype: DType) -> Term:
        return self.let(convert(x, dtype))

    def dtype(self, operand: int) -> DType:
        return self.signature.operands[operand][0]

    def at(self, operand: int) -> str:
        """The operand's address in this trip of the loops; or its value, if it is a coordinate."""
        return f"{self._place}[{operand}]"

    def number(self, index: int) -> str:
        return f"p.number[{index}]"

    def load(self, operand: int, shift: str = "0") -> Term:
        dtype, by_value = self.signature.operands[operand]
        stored = stored_type(dtype)
        element = (
            f"bit_cast<{stored}>(p.word[{operand}])" if by_value else f"*({stored}*)({self.at(operand)} + {shift})"
        )
        return self.let(Term(from_stored(element, dtype), dtype))

    def store(self, operand: int, x: Term, shift: str = "0") -> None:
        dtype = self.dtype(operand)
        self.line(f"*({stored_type(dtype)}*)({self.at(operand)} + {shift}) = {to_stored(convert(x, dtype))};")

    def inside(self, first: int, count: int) -> str:
        """Whether each of `count` coordinates, from operand `first` on, lies from 0 up to the number of its position."""
        return " && ".join([f"(u64){self.at(first + i)} < (u64){self.number(i)}" for i in range(count)] or ["true"])

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        yield
        self.line("}")

    def total(self, type_: str, identity: str, combine: Callable[[str, str], str]) -> Total:
        total = Total(self._fresh(), type_, identity, combine)
        self.line(f"{type_} {total.name} = {identity};")
        return total

    def running(self, primitive: str, identity: float, dtype: DType) -> tuple[Total, Term]:
        """A total of numbers of `dtype`, and its value, which may be of a wider dtype."""
        wide = wide_dtype(dtype)
        total = self.total(
            c_type(wide), literal(identity, wide).text, lambda a, b: apply(primitive, Term(a, wide), Term(b, wide)).text
        )
        return total, Term(total.name, wide)

    def accumulate(self, total: Total, text: str) -> None:
        self.line(f"{{ const {total.type} more = {text}; {total.name} = {total.combine(total.name, 'more')}; }}")

    @property
    def position(self) -> Term:
        """How far the sweep has got."""
        return Term("j", I64)

    @contextmanager
    def sweep(self, totals: Sequence[Total], unroll: int = 1) -> Iterator[None]:
        """The inner loop. After it, all threads of a row hold the same totals."""
        phase, self.sweeps = self.sweeps, self.sweeps + 1
        partials = [
            f"(({total.type}*)(partials + PARTIAL_BYTES * p.split * {self.totals + i}))"
            for i, total in enumerate(totals)
        ]
        self.totals += len(totals)
        self.total_types.update(total.type for total in totals)
        with self.block(f"if (p.split == 1 || p.phase == {phase})"):
            self.line(f"#pragma unroll {unroll * self.UNROLL if unroll > 1 else 1}")
            with self.block("for (i64 j = blockIdx.y * lanes + lane; j < length; j += lanes * gridDim.y)"):
                self.line(f"i64 in[{len(self.signature.operands)}]; p.inner.locate(at, j, in);")
                self._place = "in"
                yield
                self._place = "at"
        if totals:
            with self.block("else for (int j = lane; live && j < p.split; j += lanes)"):
                for total, partial in zip(totals, partials, strict=True):
                    self.accumulate(total, f"{partial}[j]")
            with self.block("for (int d = step; d < step * lanes; d *= 2)"):
                for total in totals:
                    self.accumulate(total, f"exchange({total.name}, d)")
            with self.block(f"if (p.split > 1 && p.phase == {phase})"):
                for total, partial in zip(totals, partials, strict=True):
                    self.line(f"if (live && lane == 0) {partial}[blockIdx.y] = {total.name};")
                self.line("continue;")
        self.ends_in_sweep = not totals

    @contextmanager
    def once(self) -> Iterator[None]:
        """What one thread of each row does, when the sweeps have ended."""
        stores = self.ends_in_sweep
        with self.block("if (live && lane == 0 && blockIdx.y == 0)" if self.sweeps else ""):
            yield
        self.ends_in_sweep = stores

    def parameters(self) -> str:
        operands, numbers, outer, inner = self.signature
        fields = f"i64 word[{len(operands)}], partials, phase, split, lanes, step, number[{numbers + 1}];"
        return f"struct Params {{ {fields} Space<{outer}, {len(operands)}> outer; Space<{inner}, {len(operands)}> inner; }};"

    def body(self, rows: str | None = None) -> str:
        """`rows` opens the loop over the rows, if it is not the usual one."""
        rows = rows or (_SHARED_ROWS.replace("TOTALS", str(self.totals)) if self.sweeps else _OWN_ROWS)
        start = f"i64 at[{len(self.signature.operands)}]; p.outer.locate(p.word, row, at);"
        return "\n".join([rows, start, *self._lines, "}"])

    def text(self) -> str:
        """What follows the prelude."""
        return f"{self.parameters()}\n{HEAD}\n{self.body()}}}\n"


_OWN_ROWS = """\
for (i64 row = (i64)blockIdx.x * THREADS + threadIdx.x; row < p.outer.count; row += (i64)gridDim.x * THREADS) {"""

# A row's `lanes` threads lie `step` apart. A thread past the last row stays, since all must reach each barrier.
_SHARED_ROWS = """\
const int lanes = p.lanes, step = p.step, rows = THREADS / lanes;
const int lane = threadIdx.x / step % lanes, mine = step == 1 ? threadIdx.x / lanes : threadIdx.x % step;
for (i64 first = (i64)blockIdx.x * rows; first < p.outer.count; first += (i64)gridDim.x * rows) {
const bool live = first + mine < p.outer.count;
const i64 row = live ? first + mine : first, length = live ? p.inner.count : 0;
const i64 partials = p.partials + PARTIAL_BYTES * p.split * TOTALS * row;"""
