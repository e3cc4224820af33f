"""The scalar primitives, on LLVM scalars and vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pir.base.dtypes import is_half, kind_of
from pir.dialects.types import BOOL, F16, F32, F64, I32, I64, DType
from pir.executor.compile.cpu.kernels import angles, functions, powers
from pir.executor.compile.cpu.llvm.code import Function, Int, Val, element_type, vector_of
from pir.executor.compile.cpu.target import target

_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint", "pow": "pow"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_IN_KERNELS = angles.INLINE | powers.INLINE
"""These pay on whole vectors. A scalar of a program's own loop goes to the C library, as one of Python's does."""


def times_plus(x: Val, y: Val, total: Val) -> Val:
    """A term of a product. For floats it may round only once."""
    return x.f.intrinsic("fmuladd", x, y, total) if kind_of(x.dtype) == "f" else x * y + total


def _is_kernel(f: Function) -> bool:
    """A kernel is named after its text, and so has no name while it is written."""
    return not f.name


def _fuses_products() -> bool:
    return "fma" in target().features or not target().is_x86


class Lanes:
    """Implements `Scalar` on `lanes` elements at once. An operand of one lane is repeated."""

    def __init__(self, f: Function, lanes: int = 1) -> None:
        self.f, self.lanes = f, lanes

    def constant(self, value: float, dtype: DType) -> Val:
        return self.f.constant(value, dtype, self.lanes)

    def op(self, primitive: str, *operands: Val) -> Val:
        f = self.f
        operands = tuple(f.splat(x, self.lanes) for x in operands)
        x = operands[0]
        if primitive == "select":
            return f.select(*operands)
        if primitive in _COMPARISONS:
            return self._compare(primitive, *operands)
        if is_half(x.dtype):
            return self._rounded(self.op(primitive, *(Val(f, v.ref, F32, v.lanes) for v in operands)), x.dtype)
        return self._float(primitive, *operands) if kind_of(x.dtype) == "f" else self._integer(primitive, *operands)

    def _binary(self, opcode: str, x: Val, y: Val) -> Val:
        return self.f.pure(f"{opcode} {x}, {y.ref}", x.dtype, self.lanes)

    def _compare(self, primitive: str, x: Val, y: Val) -> Val:
        if kind_of(x.dtype) == "f":
            opcode = "fcmp une" if primitive == "ne" else f"fcmp o{primitive}"
        else:
            opcode = "icmp " + ("" if primitive in ("eq", "ne") else "s" if x.dtype.kind == "i" else "u") + primitive
        return self.f.pure(f"{opcode} {x}, {y.ref}", BOOL, self.lanes)

    def _float(self, primitive: str, *operands: Val) -> Val:
        f, x = self.f, operands[0]
        if primitive in _FLOAT_OPCODES:
            return self._binary(_FLOAT_OPCODES[primitive], *operands)
        if primitive in _IN_KERNELS and (f.is_on_vectors or _is_kernel(f)) and _fuses_products():
            return _IN_KERNELS[primitive](*(functions.Real(self, v) for v in operands)).value
        if primitive in _FLOAT_INTRINSICS:
            return f.intrinsic(_FLOAT_INTRINSICS[primitive], *operands)
        if primitive == "neg":
            return f.pure(f"fneg {x}", x.dtype, self.lanes)
        if primitive in ("min", "max"):
            return self._extreme(primitive, *operands)
        if primitive in functions.INLINE:
            return functions.INLINE[primitive](functions.Real(self, x)).value
        name = f"{primitive}f" if x.dtype == F32 else primitive
        return f.pack([f.call(name, x.dtype, *(f.part(v, lane, 1) for v in operands)) for lane in range(self.lanes)])

    def _extreme(self, primitive: str, x: Val, y: Val) -> Val:
        """NaN wins, and a tie gives `y`. A clamp to a constant takes fewer instructions for that."""
        f, beats, bound = self.f, "lt" if primitive == "min" else "gt", y.number
        if bound is None or math.isnan(bound):
            return f.select(self._compare("ne", x, x), x, f.select(self._compare(beats, x, y), x, y))
        if bound:  # only zeros can tie and yet differ
            return f.select(self._compare(beats, y, x), y, x)
        return f.select(f.pure(f"fcmp u{beats} {x}, {y.ref}", BOOL, self.lanes), x, y)

    def _integer(self, primitive: str, x: Val, *rest: Val) -> Val:
        f, signed, zero = self.f, x.dtype.kind == "i", self.constant(0, x.dtype)
        if primitive == "neg":
            return self._binary("sub", zero, x)
        if primitive == "abs":
            return f.select(self._compare("lt", x, zero), self._binary("sub", zero, x), x)
        if primitive == "not":
            return self._binary("xor", x, self.constant(-1, x.dtype))
        (y,) = rest
        if primitive in ("min", "max"):
            if x.dtype == BOOL:
                return self._binary("and" if primitive == "min" else "or", x, y)
            return f.select(self._compare("lt" if primitive == "min" else "gt", x, y), x, y)
        if primitive in ("div", "rem"):
            return self._divide(primitive, x, y)
        if primitive in ("shl", "shr"):
            top = self.constant(8 * x.dtype.itemsize - 1, x.dtype)
            inside = f.pure(f"icmp ule {y}, {top.ref}", BOOL, self.lanes)
            if primitive == "shr" and signed:
                return self._binary("ashr", x, f.select(inside, y, top))
            return f.select(inside, self._binary("shl" if primitive == "shl" else "lshr", x, y), zero)
        return self._power(x, y) if primitive == "pow" else self._binary(primitive, x, y)

    def _divide(self, primitive: str, x: Val, y: Val) -> Val:
        """The CPU traps on a divisor of 0, and on the lowest integer over -1."""
        f, zero, one = self.f, self.constant(0, x.dtype), self.constant(1, x.dtype)
        by_zero = self._compare("eq", y, zero)
        if x.dtype.kind == "u":
            return f.select(by_zero, zero, self._binary(f"u{primitive}", x, f.select(by_zero, one, y)))
        special = by_zero | self._compare("eq", y, self.constant(-1, x.dtype))
        result = self._binary(f"s{primitive}", x, f.select(special, one, y))
        return f.select(special, self._binary("mul", x, y) if primitive == "div" else zero, result)

    def _power(self, x: Val, y: Val) -> Val:
        one = self.constant(1, x.dtype)

        def square(_: Int, state: tuple[Val, Val, Val]) -> tuple[Val, Val, Val]:
            result, base, bits = state
            result = self.f.select(self._compare("eq", bits & one, one), result * base, result)
            return result, base * base, self._binary("lshr", bits, one)

        return self.f.loop(0, 8 * x.dtype.itemsize, square, (one, x, y))[0]

    def _rounded(self, x: Val, dtype: DType) -> Val:
        """A float, rounded to float16 or bfloat16."""
        f, half = self.f, vector_of("half", self.lanes)
        if x.dtype == F64:
            x = self._rounded_to_odd(x)
        if dtype != F16:
            return f.to_bfloat16(x)
        return f.emit(
            f"fpext {half} {f.raw(f'fptrunc {x} to {half}')} to {vector_of('float', self.lanes)}", F16, self.lanes
        )

    def _rounded_to_odd(self, x: Val) -> Val:
        """A float64 as a float32 that keeps a trace of the lost bits, so that rounding it again is exact."""
        f, lost = self.f, (1 << 29) - 1
        bits = f.convert("bitcast", x, I64)
        sticky = f.select(bits.masked(lost) != 0, self.constant(lost + 1, I64), self.constant(0, I64))
        return f.convert("fptrunc", f.convert("bitcast", bits.masked(~lost) | sticky, x.dtype), F32)

    def cast(self, x: Val, dtype: DType) -> Val:
        f, x = self.f, self.f.splat(x, self.lanes)
        source = x.dtype
        if source == dtype:
            return x
        if dtype == BOOL:
            return self._compare("ne", x, self.constant(0, source))
        if is_half(dtype):
            exact = F32 if dtype == F16 or source.itemsize < 4 else F64  # for every integer that will not overflow
            return self._rounded(x if kind_of(source) == "f" else self.cast(x, exact), dtype)
        if element_type(source) == element_type(dtype):
            return Val(f, x.ref, dtype, x.lanes)
        if kind_of(source) == "f" and kind_of(dtype) == "f":
            return f.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", x, dtype)
        if kind_of(dtype) == "f":
            return f.convert("sitofp" if source.kind == "i" else "uitofp", x, dtype)
        if kind_of(source) == "f":
            return self._truncated(x, dtype)
        if source != BOOL and dtype.itemsize < source.itemsize:
            return f.convert("trunc", x, dtype)
        return f.convert("sext" if source.kind == "i" else "zext", x, dtype)

    def _truncated(self, x: Val, dtype: DType) -> Val:
        """Narrow results wrap around through a wider integer, as in NumPy. `freeze` keeps an overflow harmless."""
        f, wide = self.f, I32 if dtype.itemsize < 4 or dtype == I32 else I64
        result = f.emit(f"freeze {f.convert('fptosi', x, wide)}", wide, self.lanes)
        if dtype.kind == "u" and dtype.itemsize == 8:
            unsigned = f.emit(f"freeze {f.convert('fptoui', x, wide)}", wide, self.lanes)
            result = f.select(self._compare("lt", x, self.constant(0, x.dtype)), result, unsigned)
        return self.cast(result, dtype)

    def across(self, primitive: str, x: Val) -> Val:
        """Combines the lanes of `x` into one."""
        f = self.f
        if x.lanes == 1:
            return x
        half = x.lanes // 2
        total = self.across(primitive, Lanes(f, half).op(primitive, f.part(x, 0, half), f.part(x, half, half)))
        return Lanes(f).op(primitive, total, f.part(x, x.lanes - 1, 1)) if x.lanes % 2 else total

    def exchanged(self, a: Val, b: Val, distance: int) -> tuple[Val, Val]:
        """Swaps each odd run of `distance` lanes in `a` with the even run before it in `b`."""
        lanes = self.lanes

        def picked(shift: int) -> Val:
            picks = ", ".join(f"i32 {shift + (lanes + i - distance if i & distance else i)}" for i in range(lanes))
            return self.f.pure(f"shufflevector {a}, {b}, <{lanes} x i32> <{picks}>", a.dtype, lanes)

        return picked(0), picked(distance)

    def transposed(self, rows: Sequence[Val], width: int = 1) -> list[Val]:
        """A square of vectors, whose elements are runs of `width` lanes. Fewer rows are several squares side by side."""
        rows = list(rows)
        for distance in (1 << bit for bit in range(len(rows).bit_length() - 1)):
            for i in (i for i in range(len(rows)) if not i & distance):
                rows[i], rows[i + distance] = self.exchanged(rows[i], rows[i + distance], distance * width)
        return rows
