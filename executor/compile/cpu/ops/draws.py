"""Random numbers from one of NumPy's generators, by the C functions that its own methods call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.base.generators import ROUTINES, Methods, Source, Spare
from pir.dialects.python import DrawOp
from pir.dialects.sizes import Spec
from pir.dialects.types import F64, I32, I64, DType, tensor_type
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import PTR, Int, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction

CYCLES = 20
"""About what one draw takes."""
BINOMIAL_BYTES = 256
"""Room for NumPy's `binomial_t`, in which it keeps what follows from the last parameters."""


def draw(e: ValueEmitter, op: DrawOp, instruction: OpInstruction) -> Sequence[Operand]:
    f, value, rank = e.f, instruction.outputs[1], op.ranks[0]
    dtype = tensor_type(value).dtype
    key, *rest = map(e.register, op.operands[-1 - op.count - rank :])
    source, arguments, sizes = _Source(e, key), rest[: op.count], rest[op.count :]

    def one() -> Val:
        if op.routine in _SPECIAL:
            return _SPECIAL[op.routine](source, *arguments)
        return source.call(op.routine, dtype, *arguments)

    if not rank:
        e.spend(CYCLES)
        return [f.value(True), one()]
    out = e.pooled(Spec(e.canonical(value, sizes), dtype), value)
    count = e.product(out.shape)
    f.loop(0, count, lambda i: f.store(out.data.at(i, dtype.itemsize), one()))
    e.spend(count * CYCLES)
    return [f.value(True), out]


class _Source:
    def __init__(self, e: ValueEmitter, key: Val) -> None:
        self.e, self.f, self.record, self.s = e, e.f, e.f.coerced(key, PTR).record(Source), Lanes(e.f)

    def call(self, routine: str, returns: DType | None, *arguments: Int) -> Val:
        function = self.record.routines.pointer(ROUTINES.index(routine))
        return self.f.call_address(function, returns, self.record.bits, *arguments)

    def number(self, x: float) -> Val:
        return self.f.constant(x, F64)

    def uniform(self) -> Val:
        return self.call("random_standard_uniform", F64)

    def libm(self, name: str, x: Val) -> Val:
        """The system's function, as NumPy has it, and not pir's own."""
        return self.f.call(name, F64, x)


def _integer(source: _Source, low: Val, span: Val, is_masked: Val) -> Val:
    out = source.e.cell("draw", WORD)
    source.call("random_bounded_uint64_fill", None, low, span, 1, is_masked, out)
    return out[0]


def _binomial(source: _Source, p: Val, n: Val) -> Val:
    memory = source.e.cell("binomial", BINOMIAL_BYTES)
    memory[0] = 0  # it has nothing yet
    return source.call("random_binomial", I64, p, n, memory)


# A RandomState has its own ways to these three, which NumPy does not export, and has promised never to change.


def _legacy_normal(source: _Source, mean: Val, deviation: Val) -> Val:
    """Marsaglia's polar method."""
    f, op, number = source.f, source.s.op, source.number
    is_kept, kept = source.record.spare, source.record.spare.at(Spare.number.offset, 1)

    def point(_: tuple[Val, Val, Val]) -> tuple[Val, Val, Val]:
        x, y = (op("sub", op("mul", number(2), source.uniform()), number(1)) for _ in range(2))
        return x, y, op("add", op("mul", x, x), op("mul", y, y))

    def is_outside(state: tuple[Val, Val, Val]) -> Val:
        return op("ge", state[2], number(1)) | op("eq", state[2], number(0))

    def first_of_two() -> Val:
        x, y, square = f.repeat((number(0), number(0), number(0)), is_outside, point)
        factor = op("sqrt", op("div", op("mul", number(-2), source.libm("log", square)), square))
        f.store(kept, op("mul", factor, x))
        f.store(is_kept, f.constant(1, I32))
        return op("mul", factor, y)

    def second() -> Val:
        x = f.load(kept, F64)
        f.store(kept, number(0))
        f.store(is_kept, f.constant(0, I32))
        return x

    standard = f.branch(f.load(is_kept, I32) != 0, second, first_of_two)
    return op("add", mean, op("mul", deviation, standard))


def _legacy_lognormal(source: _Source, mean: Val, deviation: Val) -> Val:
    return source.libm("exp", _legacy_normal(source, mean, deviation))


def _legacy_exponential(source: _Source, scale: Val) -> Val:
    op = source.s.op
    return op("mul", scale, op("neg", source.libm("log", op("sub", source.number(1), source.uniform()))))


def _python_random(source: _Source) -> Val:
    return source.f.call_address(source.record.routines.record(Methods).random, F64)


def _python_integer(source: _Source, low: Val, count: Val) -> Val:
    """As `randrange` does, it draws as many bits as `count` has, until they are less."""
    f, getrandbits, bits = source.f, source.record.routines.record(Methods).getrandbits, count.bit_length()
    return low + f.repeat(count, lambda x: x >= count, lambda _: f.call_address(getrandbits, I64, bits))


_SPECIAL: dict[str, Callable[..., Val]] = {  # type: ignore[explicit-any]
    "random_bounded_uint64_fill": _integer,
    "random_binomial": _binomial,
    "python_random": _python_random,
    "python_integer": _python_integer,
    "legacy_normal": _legacy_normal,
    "legacy_lognormal": _legacy_lognormal,
    "legacy_exponential": _legacy_exponential,
}
