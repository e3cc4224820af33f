"""Writes LLVM IR as text: values with Python's operators, and structured control flow in SSA form.

The text is the key of the disk cache, so it is made even for a kernel that is there. That is why this does not use
llvmlite's object model, which is several times slower. A kernel needs no optimiser passes: constants
are folded and repeated expressions shared here, and loops carry their values in phis.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeVar, cast, overload

import numpy as np
import xxhash

from pir.base.dtypes import is_bfloat16, kind_of, named
from pir.dialects.types import BOOL, F16, F64, I32, I64, DType
from pir.executor.abi import WORD

PTR = np.dtype("V8")
"""Stands for LLVM's `ptr`."""
SHARED = "; shared by all programs\n"
"""How the text of a routine starts."""

OPTIMISE = ' "pir-optimise" "no-builtins"'
"""The attributes of a function that gets LLVM's optimiser. It must not call a library function that it did not name."""
_KEPT_LOOP = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.isvectorized", i32 1}}'
_WHOLE_LOOP = '!1 = distinct !{!1, !{!"llvm.loop.unroll.runtime.disable"}}'

ANY_SIZE = 1 << 32
"""The magnitude of a number about which nothing is known."""

Int: TypeAlias = "int | Val"
"""A Python int or bool where the number is known, and else a `Val`."""
Tree = TypeVar("Tree")
"""Numbers in tuples and lists of a fixed structure. Declare a list as a `Sequence`, since it comes back as a tuple.

mypy takes a loop's state to be of the type that it starts with, so annotate a first state that has an int in a tuple.
"""


def element_type(dtype: DType, in_memory: bool = False) -> str:
    """In registers a bool is an i1, and a float16 or a bfloat16 is a float that is rounded after each op."""
    if in_memory and is_bfloat16(dtype):
        return "i16"
    if kind_of(dtype) == "f":
        return "double" if dtype.itemsize == 8 else "half" if dtype == F16 and in_memory else "float"
    return "ptr" if dtype.kind == "V" else "i1" if dtype.kind == "b" and not in_memory else f"i{8 * dtype.itemsize}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Val:
    """A register or a constant. The operators are for addresses and sizes: signed, with `//` that truncates."""

    __slots__ = ("dtype", "f", "guess", "lanes", "ref", "type")

    def __init__(self, f: Function, ref: str, dtype: DType, lanes: int = 1) -> None:
        self.f, self.ref, self.dtype, self.lanes = f, ref, dtype, lanes
        self.type, self.guess = vector_of(element_type(dtype), lanes), ANY_SIZE

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth until the run")

    def _like(self, other: Int) -> Val:
        return self.f.constant(other, self.dtype, self.lanes) if isinstance(other, int) else other

    def _apply(self, opcode: str, other: Int) -> Val:
        return self.f.pure(f"{opcode} {self.type} {self.ref}, {self._like(other).ref}", self.dtype, self.lanes)

    def _compare(self, predicate: str, other: Int) -> Val:
        return self.f.pure(f"icmp {predicate} {self.type} {self.ref}, {self._like(other).ref}", BOOL, self.lanes)

    def __add__(self, other: Int) -> Val:
        return self if isinstance(other, int) and other == 0 else self._apply("add", other)

    def __sub__(self, other: Int) -> Val:
        return self if isinstance(other, int) and other == 0 else self._apply("sub", other)

    def __rsub__(self, other: int) -> Val:
        return self._like(other)._apply("sub", self)

    def __neg__(self) -> Val:
        return 0 - self

    @overload
    def __mul__(self, other: Val) -> Val: ...
    @overload
    def __mul__(self, other: int) -> Int: ...
    def __mul__(self, other: Int) -> Int:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        result = self._apply("mul", other)
        result.guess = self.guess * magnitude(other)
        return result

    def __floordiv__(self, other: Int) -> Val:
        return self if isinstance(other, int) and other == 1 else self._apply("sdiv", other)

    def __rfloordiv__(self, other: int) -> Val:
        return self._like(other)._apply("sdiv", self)

    @overload
    def __mod__(self, other: Val) -> Val: ...
    @overload
    def __mod__(self, other: int) -> Int: ...
    def __mod__(self, other: Int) -> Int:
        return 0 if isinstance(other, int) and other == 1 else self._apply("srem", other)

    def __rmod__(self, other: int) -> Val:
        return self._like(other)._apply("srem", self)

    @overload
    def __and__(self, other: Val) -> Val: ...
    @overload
    def __and__(self, other: int) -> Int: ...
    def __and__(self, other: Int) -> Int:
        return 0 if isinstance(other, int) and other == 0 else self._apply("and", other)

    def masked(self, bits: int) -> Val:
        """`self & bits`, which is never folded to a Python int."""
        return self._apply("and", bits)

    @overload
    def __or__(self, other: Val) -> Val: ...
    @overload
    def __or__(self, other: int) -> Int: ...
    def __or__(self, other: Int) -> Int:
        if isinstance(other, int) and other == 0:
            return self
        return True if isinstance(other, int) and self.dtype == BOOL else self._apply("or", other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lshift__(self, other: Int) -> Val:
        return self if isinstance(other, int) and other == 0 else self._apply("shl", other)

    def __rlshift__(self, other: int) -> Val:
        return self._like(other)._apply("shl", self)

    def __rshift__(self, other: Int) -> Val:
        return self if isinstance(other, int) and other == 0 else self._apply("ashr", other)

    def __rrshift__(self, other: int) -> Val:
        return self._like(other)._apply("ashr", self)

    def __lt__(self, other: Int) -> Val:
        return self._compare("slt", other)

    def __le__(self, other: Int) -> Val:
        return self._compare("sle", other)

    def __gt__(self, other: Int) -> Val:
        return self._compare("sgt", other)

    def __ge__(self, other: Int) -> Val:
        return self._compare("sge", other)

    def __eq__(self, other: Int) -> Int:  # type: ignore[override]
        return True if isinstance(other, Val) and other.ref == self.ref else self._compare("eq", other)

    def __ne__(self, other: Int) -> Val:  # type: ignore[override]
        return self._compare("ne", other)

    @property
    def number(self) -> float | None:
        """What a floating-point constant is."""
        digits = self.ref.partition("0x")[2][:16]
        return struct.unpack(">d", bytes.fromhex(digits))[0] if digits else None

    def bit_length(self) -> Val:
        return 64 - self.f.call("llvm.ctlz.i64", I64, self, False)

    def at(self, index: Int, itemsize: int = WORD) -> Val:
        """This pointer, moved on by `index` items."""
        if isinstance(index, int) and not index:
            return self
        index = self.f.value(index)
        return self.f.pure(f"getelementptr i{8 * itemsize}, {self}, {index}", PTR, index.lanes)

    def __getitem__(self, word: Int) -> Val:
        return self.f.load(self.at(word), I64)

    def __setitem__(self, word: Int, value: Int) -> None:
        self.f.store(self.at(word), self.f.value(value))

    def pointer(self, word: Int) -> Val:
        return self.f.load(self.at(word), PTR)

    def record(self, layout: type[ctypes.Structure]) -> Fields:
        """What this pointer points at."""
        return Fields(self, layout)


@functools.cache
def _field_dtype(layout: type[ctypes.Structure], name: str) -> DType | None:
    kind = next(field[1] for field in layout._fields_ if field[0] == name)
    if issubclass(kind, ctypes.Array | ctypes.Structure):
        return None
    return PTR if kind in (ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object) else np.dtype(kind)


class Fields:
    """The fields of a record in memory, by their names. Reading one loads it, and assigning to one stores it.

    Every integer is read as 64 bits. A field that is an array or a record is read as its address.
    """

    _pointer: Val
    _layout: type[ctypes.Structure]

    def __init__(self, pointer: Val, layout: type[ctypes.Structure]) -> None:
        vars(self).update(_pointer=pointer, _layout=layout)

    def address_of(self, name: str | None = None) -> Val:
        """Of a field, or of the whole record."""
        return self._pointer if name is None else self._pointer.at(getattr(self._layout, name).offset, 1)

    def __getattr__(self, name: str) -> Val:
        f, address, dtype = self._pointer.f, self.address_of(name), _field_dtype(self._layout, name)
        if dtype is None:
            return address
        return f.coerced(f.load(address, dtype), dtype if dtype in (PTR, F64) else I64)

    def __setattr__(self, name: str, value: Int) -> None:
        f, address, dtype = self._pointer.f, self.address_of(name), _field_dtype(self._layout, name)
        assert dtype is not None, f"{name} is not one number"
        f.store(address, f.coerced(value, dtype))


def magnitude(number: Int) -> int:
    """Orders the strides of a tensor: one that was computed as a multiple of another comes out larger."""
    return number.guess if isinstance(number, Val) else abs(number)


def same(a: Int, b: Int) -> bool:
    """Whether two numbers are proved equal."""
    if isinstance(a, Val):
        return isinstance(b, Val) and a.ref == b.ref
    return isinstance(b, int) and type(a) is type(b) and a == b


def _number(leaf: object) -> Int:
    assert isinstance(leaf, (int, Val)), f"{leaf!r} cannot be held in a register"
    return leaf


def _rebuilt(tree: Sequence[object], items: Sequence[object]) -> object:
    return tuple.__new__(type(tree), items) if isinstance(tree, tuple) else tuple(items)


def tree_map(function: Callable[[object], object], tree: Tree) -> Tree:
    """Replaces each leaf by what `function` gives for it."""
    if not isinstance(tree, (tuple, list)):
        return cast(Tree, function(tree))
    return cast(Tree, _rebuilt(tree, [tree_map(function, item) for item in tree]))


def tree_zip(function: Callable[[object, object], object], tree: Tree, other: object) -> Tree:
    """The same for the leaves of two trees of one structure."""
    if not isinstance(tree, (tuple, list)):
        return cast(Tree, function(tree, other))
    assert isinstance(other, (tuple, list))
    return cast(Tree, _rebuilt(tree, [tree_zip(function, a, b) for a, b in zip(tree, other, strict=True)]))


class Unit:
    """Functions and data that are compiled together."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.globals: dict[str, str] = {}

    @staticmethod
    def joined(units: Sequence[Unit]) -> Unit:
        whole = Unit()
        for unit in units:
            whole.functions += unit.functions
            whole.declarations |= unit.declarations
            whole.globals |= unit.globals
        return whole

    def define_by_bytes(self, name: str, code: bytes) -> None:
        """A function that is given as machine code. LLVM has an assembler only for the machine that it is on."""
        digits = "\\" + code.hex("\\")
        prologue = f'prologue [{len(code)} x i8] c"{digits}"'
        self.globals[name] = f"define hidden void @{name}() nounwind naked {prologue} {{\nunreachable\n}}"

    def text(self) -> str:
        defined = {function.name for function in self.functions} | self.globals.keys()
        declared = [line for name, line in self.declarations.items() if name not in defined]
        return "\n".join([*self.globals.values(), *declared, *(function.text() for function in self.functions), ""])


class Function:
    def __init__(self, unit: Unit, name: str, parameters: Sequence[DType], returns: DType | None = None) -> None:
        self.unit, self.name, self.returns = unit, name, returns
        self.arguments = [Val(self, f"%a{i}", dtype) for i, dtype in enumerate(parameters)]
        self.lines: list[str] = []
        self.stack: dict[str, int] = {}
        """The name and the size of each piece of stack memory."""
        self.visibility = "hidden"
        """Whether a shared library exports it. One that is exported has LLVM's word for that here."""
        self.attributes = ""
        """LLVM's, each with a space before it."""
        self.types: dict[str, str] = {}
        self.label, self.count = "entry", 0
        self.known: dict[Hashable, Int] = {}
        """What has been computed at a point that dominates this one."""
        self.texts: dict[str, str] = {}
        """The instruction that gives each register, if it has no effect and reads no memory."""
        self.is_on_vectors = False
        """Whether it is now at inline work on vectors, which is written as a kernel's is."""
        self.keeps_loops = False
        """Whether the loops that are now being written are to stay as they are, if LLVM's optimiser sees them."""
        unit.functions.append(self)

    def text(self) -> str:
        result = "void" if self.returns is None else element_type(self.returns)
        head = f"define {self.visibility} {result} @{self.name}({', '.join(map(str, self.arguments))})"
        head += f"{self.attributes} nounwind {{"
        stack = [f"{ref} = alloca i8, i64 {n}, align {64 if n >= 1024 else 8}" for ref, n in self.stack.items()]
        return "\n".join([head, "entry:", *stack, *self.lines, "ret void" if result == "void" else "unreachable", "}"])

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    # Values

    def emit(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        value = Val(self, self.fresh(), dtype, lanes)
        self.lines.append(f"{value.ref} = {text}")
        self.types[value.ref] = value.type
        return value

    def raw(self, text: str) -> str:
        """An instruction whose type a `Val` cannot have."""
        self.lines.append(f"{(ref := self.fresh())} = {text}")
        return ref

    def pure(self, text: str, dtype: DType, lanes: int = 1) -> Val:
        value = self.known.get(key := (text, dtype))
        if not isinstance(value, Val):
            value = self.known[key] = self.emit(text, dtype, lanes)
            self.texts[value.ref] = text
        return value

    def constant(self, number: float, dtype: DType = I64, lanes: int = 1) -> Val:
        if kind_of(dtype) == "f":
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", dtype.type(number)).hex()
        elif dtype.kind in "bV":
            text = "null" if dtype.kind == "V" else "true" if number else "false"
        else:
            text = str(int(number) if dtype.kind == "u" else max(-(2**63), min(int(number), 2**63 - 1)))
        return Val(self, text if lanes == 1 else f"splat ({element_type(dtype)} {text})", dtype, lanes)

    def value(self, x: Int) -> Val:
        """`x` as a `Val`. A kernel is not specialised on a number that is passed this way."""
        return x if isinstance(x, Val) else self.constant(x, BOOL if isinstance(x, bool) else I64)

    def symbol(self, name: str) -> Val:
        """The address of a function."""
        self.unit.declarations.setdefault(name, f"declare void @{name}()")
        return Val(self, f"@{name}", PTR)

    def data(self, content: bytes) -> Val:
        """The address of constant bytes."""
        name = f"data.{xxhash.xxh3_64_hexdigest(content)}"
        digits = "\\" + content.hex("\\") if content else ""
        self.unit.globals[name] = f'@{name} = private constant [{len(content)} x i8] c"{digits}", align {WORD}'
        return Val(self, f"@{name}", PTR)

    def string(self, text: str) -> Val:
        """The address of a C string."""
        return self.data(text.encode(errors="replace") + b"\0")

    def variable(self, name: str, nbytes: int) -> Val:
        """The address of memory that starts as zeros, and that the functions of this unit share."""
        self.unit.globals[name] = f"@{name} = internal global [{nbytes} x i8] zeroinitializer, align 128"
        return Val(self, f"@{name}", PTR)

    def coerced(self, x: Int, dtype: DType) -> Val:
        """An integer, a condition or a pointer, as another of those."""
        if not isinstance(x, Val):
            return self.constant(x, dtype)
        if x.dtype == dtype or (x.type == element_type(dtype) and dtype.kind in "iu"):
            return Val(self, x.ref, dtype, x.lanes)
        if PTR in (x.dtype, dtype):
            return self.convert("ptrtoint" if x.dtype == PTR else "inttoptr", x, dtype)
        if x.dtype != BOOL and x.dtype.itemsize > dtype.itemsize:
            return self.convert("trunc", x, dtype)
        return self.convert("sext" if x.dtype.kind == "i" else "zext", x, dtype)

    def convert(self, opcode: str, x: Val, dtype: DType) -> Val:
        return self.pure(f"{opcode} {x} to {vector_of(element_type(dtype), x.lanes)}", dtype, x.lanes)

    @overload
    def select(self, condition: Int, a: Val, b: Val) -> Val: ...
    @overload
    def select(self, condition: Val, a: Val, b: Int) -> Val: ...
    @overload
    def select(self, condition: Val, a: Int, b: Val) -> Val: ...
    @overload
    def select(self, condition: Int, a: Int, b: Int) -> Int: ...
    def select(self, condition: Int, a: Int, b: Int) -> Int:
        if isinstance(condition, int) or same(a, b):
            return a if not isinstance(condition, int) or condition else b
        a, b = self.value(a), self.value(b)
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    @overload
    def min(self, a: Val, b: Int) -> Val: ...
    @overload
    def min(self, a: Int, b: Val) -> Val: ...
    @overload
    def min(self, a: Int, b: Int) -> Int: ...
    def min(self, a: Int, b: Int) -> Int:
        return self.select(a < b, a, b)

    @overload
    def max(self, a: Val, b: Int) -> Val: ...
    @overload
    def max(self, a: Int, b: Val) -> Val: ...
    @overload
    def max(self, a: Int, b: Int) -> Int: ...
    def max(self, a: Int, b: Int) -> Int:
        return self.select(a > b, a, b)

    def overflows(self, opcode: str, a: Val, b: Val) -> Val:
        """Whether the `add`, `sub` or `mul` of two signed words wraps around."""
        name = f"llvm.s{opcode}.with.overflow.i64"
        self.unit.declarations[name] = f"declare {{i64, i1}} @{name}(i64, i64)"
        return self.emit(f"extractvalue {{i64, i1}} {self.raw(f'call {{i64, i1}} @{name}({a}, {b})')}, 1", BOOL)

    def is_below(self, a: Int, b: Int) -> Val:
        """`a < b` without signs, so it is false for a negative `a`."""
        return self.pure(f"icmp ult {self.value(a)}, {self.value(b).ref}", BOOL)

    def product_or(self, a: Int, b: Int, most: int) -> Val:
        """The product of two sizes, or `most` if it is larger."""
        self.unit.declarations["umul"] = "declare {i64, i1} @llvm.umul.with.overflow.i64(i64, i64)"
        pair = self.raw(f"call {{i64, i1}} @llvm.umul.with.overflow.i64({self.value(a)}, {self.value(b)})")
        low, over = (self.emit(f"extractvalue {{i64, i1}} {pair}, {i}", t) for i, t in enumerate((I64, BOOL)))
        return self.select(over | (low < 0) | (low > most), most, low)

    def call(self, name: str, returns: DType | None, *arguments: Int, lanes: int = 1) -> Val:
        """Calls a function by name."""
        values = [self.value(x) for x in arguments]
        result = "void" if returns is None else vector_of(element_type(returns), lanes)
        self.unit.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in values)})"
        return self.call_address(Val(self, f"@{name}", PTR), returns, *values, lanes=lanes)

    def call_address(self, function: Val, returns: DType | None, *arguments: Int, lanes: int = 1) -> Val:
        result = "void" if returns is None else vector_of(element_type(returns), lanes)
        text = f"call {result} {function.ref}({', '.join(str(self.value(x)) for x in arguments)})"
        if returns is not None:
            return self.emit(text, returns, lanes)
        self.lines.append(text)
        return self.constant(0)

    def intrinsic(self, name: str, *operands: Val) -> Val:
        """An LLVM intrinsic whose operands and result share one type."""
        x = operands[0]
        scalar = {"float": "f32", "double": "f64"}.get(element := element_type(x.dtype), element)
        suffix = f"v{x.lanes}{scalar}" if x.lanes > 1 else scalar
        return self.call(f"llvm.{name}.{suffix}", x.dtype, *operands, lanes=x.lanes)

    # Vectors

    def splat(self, x: Val, lanes: int) -> Val:
        if x.lanes == lanes:
            return x
        vector = vector_of(x.type, lanes)
        first = self.pure(f"insertelement {vector} poison, {x}, i64 0", x.dtype, lanes)
        return self.pure(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", x.dtype, lanes)

    def picked(self, x: Val, picks: Sequence[int]) -> Val:
        """A vector of these lanes of `x`."""
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return self.pure(f"shufflevector {x}, {x.type} poison, <{len(picks)} x i32> <{mask}>", x.dtype, len(picks))

    def part(self, x: Val, start: int, lanes: int) -> Val:
        if lanes == 1:
            return x if x.lanes == 1 else self.pure(f"extractelement {x}, i64 {start}", x.dtype)
        return self.picked(x, range(start, start + lanes))

    def reversed(self, x: Val) -> Val:
        return self.picked(x, range(x.lanes)[::-1])

    def pack(self, scalars: Sequence[Val]) -> Val:
        if len(scalars) == 1:
            return scalars[0]
        vector = Val(self, "poison", scalars[0].dtype, len(scalars))
        for i, x in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {x}, i64 {i}", x.dtype, len(scalars))
        return vector

    # Memory

    def alloca(self, nbytes: int) -> Val:
        self.stack[ref := self.fresh()] = nbytes
        return Val(self, ref, PTR)

    def stack_pointer(self) -> Val:
        return self.coerced(self.call("llvm.stacksave.p0", PTR), I64)

    def load(self, pointer: Val, dtype: DType, lanes: int = 1, metadata: str = "") -> Val:
        stored = vector_of(element_type(dtype, in_memory=True), lanes)
        text = f"load {stored}, {pointer}, align {dtype.itemsize}{metadata}"
        if dtype == BOOL:
            return self.emit(f"icmp ne {stored} {self.raw(text)}, zeroinitializer", BOOL, lanes)
        if dtype == F16:
            return self.emit(f"fpext {stored} {self.raw(text)} to {vector_of('float', lanes)}", F16, lanes)
        if is_bfloat16(dtype):
            bits = self.emit(f"zext {stored} {self.raw(text)} to {vector_of('i32', lanes)}", I32, lanes)
            return self._bfloat16(self.pure(f"shl {bits}, {self.constant(16, I32, lanes).ref}", I32, lanes))
        return self.emit(text, dtype, lanes)

    def gather(self, pointers: Val, dtype: DType, mask: Val) -> Val:
        """An element from each address where `mask` holds, and 0 elsewhere. It takes no floats of 16 bits."""
        stored, lanes = np.dtype(f"int{8 * dtype.itemsize}"), mask.lanes
        name = f"llvm.masked.gather.v{lanes}{element_type(stored)}.v{lanes}p0"
        alignment, zeros = self.constant(dtype.itemsize, I32), self.constant(0, stored, lanes)
        bits = self.call(name, stored, pointers, alignment, mask, zeros, lanes=lanes)
        return bits != zeros if dtype == BOOL else self.convert("bitcast", bits, dtype)

    def prefetch(self, pointer: Val, nbytes: int = 1) -> None:
        """Starts to fetch the cache lines of `nbytes` from `pointer` on, for reading."""
        for offset in range(0, nbytes, 64):
            self.call("llvm.prefetch.p0", None, pointer.at(offset, 1), *(self.constant(n, I32) for n in (0, 3, 1)))

    def store(self, pointer: Val, x: Val, metadata: str = "") -> None:
        stored, ref = vector_of(element_type(x.dtype, in_memory=True), x.lanes), x.ref
        if is_bfloat16(x.dtype):
            bits = self.convert("bitcast", self.to_bfloat16(x), I32)
            high = self.pure(f"lshr {bits}, {self.constant(16, I32, x.lanes).ref}", I32, x.lanes)
            ref = self.raw(f"trunc {high} to {stored}")
        elif stored != x.type:
            ref = self.raw(f"{'zext' if x.dtype == BOOL else 'fptrunc'} {x} to {stored}")
        self.lines.append(f"store {stored} {ref}, {pointer}, align {x.dtype.itemsize}{metadata}")

    def to_bfloat16(self, x: Val) -> Val:
        """A float, rounded to the nearest bfloat16, and at a tie to the even one. Integers do it on every CPU."""
        if isinstance(rounded := self.known.get((f"rounded {x.ref}", I32)), Val):
            return rounded

        def op(opcode: str, a: Val, b: Int) -> Val:
            return self.pure(
                f"{opcode} {a}, {(b if isinstance(b, Val) else self.constant(b, I32, x.lanes)).ref}", I32, x.lanes
            )

        bits = self.convert("bitcast", x, I32)
        nearest = op("add", op("add", bits, 0x7FFF), op("and", op("lshr", bits, 16), 1))
        is_nan = self.pure(f"fcmp uno {x}, {x.ref}", BOOL, x.lanes)
        return self._bfloat16(op("and", self.select(is_nan, op("or", bits, 1 << 22), nearest), -1 << 16))

    def _bfloat16(self, bits: Val) -> Val:
        """From 32 bits of which the low 16 are zeros."""
        x = self.convert("bitcast", bits, named("bfloat16"))
        self.known[f"rounded {x.ref}", I32] = x
        return x

    # Control flow

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that does not dominate what follows it."""
        size = len(self.known)
        yield
        while len(self.known) > size:
            self.known.popitem()

    def leave(self, result: Int | None = None) -> None:
        if result is None or self.returns is None:
            self.lines.append("ret void")
        else:
            self.lines.append(f"ret {self.coerced(result, self.returns)}")
        self.start(self.fresh("b"))

    @contextmanager
    def when(self, condition: Int, rare: bool = False) -> Iterator[None]:
        body, end = self.fresh("b"), self.fresh("b")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.lines.append(
            f"br {self.value(bool(condition) if isinstance(condition, int) else condition)}, label %{body}, label %{end}{weights}"
        )
        self.start(body)
        with self.scope():
            yield
        self.lines.append(f"br label %{end}")
        self.start(end)

    def leave_if(self, condition: Int, result: Int | None = None, rare: bool = False) -> None:
        with self.when(condition, rare):
            self.leave(result)

    @overload
    def branch(
        self, condition: Int, then: Callable[[], Val], otherwise: Callable[[], Val], likely: bool = False
    ) -> Val: ...
    @overload
    def branch(
        self, condition: Int, then: Callable[[], Int], otherwise: Callable[[], Int], likely: bool = False
    ) -> Int: ...
    @overload
    def branch(
        self, condition: Int, then: Callable[[], Tree], otherwise: Callable[[], Tree], likely: bool = False
    ) -> Tree: ...
    def branch(
        self, condition: Int, then: Callable[[], object], otherwise: Callable[[], object], likely: bool = False
    ) -> object:
        """Runs one of two pieces of code, and merges what they give: trees of numbers, of one structure."""
        if isinstance(condition, int):
            return (then if condition else otherwise)()
        labels, end, ends = [self.fresh("b"), self.fresh("b")], self.fresh("b"), []
        weights = ', !prof !{!"branch_weights", i32 2000, i32 1}' if likely else ""
        self.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}{weights}")
        for label, build in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            with self.scope():
                ends.append((build(), self.label))
            self.lines.append(f"br label %{end}")
        self.start(end)
        (first, first_label), (second, second_label) = ends

        def merge(a: object, b: object) -> object:
            if a is b or same(_number(a), _number(b)):
                return a
            x, y = self.value(_number(a)), self.value(_number(b))
            return self.emit(f"phi {x.type} [{x.ref}, %{first_label}], [{y.ref}, %{second_label}]", x.dtype, x.lanes)

        return tree_zip(merge, first, second)

    @overload
    def repeat(self, state: Int, holds: Callable[[Val], Int], body: Callable[[Val], Int]) -> Val: ...
    @overload
    def repeat(self, state: Tree, holds: Callable[[Tree], Int], body: Callable[[Tree], Tree]) -> Tree: ...
    def repeat(  # type: ignore[explicit-any]
        self, state: object, holds: Callable[..., Int], body: Callable[..., object]
    ) -> object:
        """`while holds(state): state = body(state)`, on a tree of numbers. Gives the last state."""
        head, inside, end, before = self.fresh("b"), self.fresh("b"), self.fresh("b"), self.label
        self.lines.append(f"br label %{head}")
        self.start(head)
        positions: dict[int, int] = {}

        def open_phi(leaf: object) -> Val:
            x = self.value(_number(leaf))
            phi = self.emit(f"phi {x.type} [{x.ref}, %{before}]", x.dtype, x.lanes)
            positions[id(phi)] = len(self.lines) - 1
            return phi

        def close_phi(phi: object, leaf: object) -> None:
            self.lines[positions[id(phi)]] += f", [{self.value(_number(leaf)).ref}, %{self.label}]"

        current = tree_map(open_phi, state)
        self.lines.append(f"br {self.value(holds(current))}, label %{inside}, label %{end}")
        self.start(inside)
        with self.scope():
            tree_zip(close_phi, current, body(current))
        self.lines.append(f"br label %{head}")
        if self.keeps_loops:
            self.unit.globals["kept loop"] = _KEPT_LOOP
            self.lines[-1] += ", !llvm.loop !0"
        self.start(end)
        return current

    @contextmanager
    def as_written(self) -> Iterator[None]:
        """For loops that are not to be unrolled or vectorised: they are vectors already, or have only a few trips."""
        outer, self.keeps_loops = self.keeps_loops, True
        yield
        self.keeps_loops = outer

    @contextmanager
    def on_vectors(self) -> Iterator[None]:
        outer, self.is_on_vectors = self.is_on_vectors, True
        with self.as_written():
            yield
        self.is_on_vectors = outer

    def unroll_only_wholly(self) -> None:
        """Of the loop that has just ended. Unrolling it in part would cost a short loop more than it gains a long one."""
        self.unit.globals["whole loop"] = _WHOLE_LOOP
        self.lines[-2] += "" if "!llvm.loop" in self.lines[-2] else ", !llvm.loop !1"

    def while_(self, holds: Callable[[], Int], body: Callable[[], object]) -> None:
        """A loop whose state is all in memory."""
        self.repeat((), lambda _: holds(), lambda _: (body(), ())[1])

    @overload
    def loop(self, start: Int, stop: Val, body: Callable[[Val], object], *, step: Int = 1) -> None: ...
    @overload
    def loop(self, start: Int, stop: Int, body: Callable[[Int], object], *, step: Int = 1) -> None: ...
    @overload
    def loop(self, start: Int, stop: Val, body: Callable[[Val, Int], Int], state: Int, step: Int = 1) -> Int: ...
    @overload
    def loop(  # type: ignore[overload-overlap]
        self, start: Int, stop: Val, body: Callable[[Val, Tree], Tree], state: Tree, step: Int = 1
    ) -> Tree: ...
    @overload
    def loop(self, start: Int, stop: Int, body: Callable[[Int, Int], Int], state: Int, step: Int = 1) -> Int: ...
    @overload
    def loop(self, start: Int, stop: Int, body: Callable[[Int, Tree], Tree], state: Tree, step: Int = 1) -> Tree: ...
    def loop(  # type: ignore[explicit-any]
        self, start: Int, stop: Int, body: Callable[..., object], state: object = None, step: Int = 1
    ) -> object:
        """`for i in range(start, stop, step)`: `body(i)`, or, with a state, `state = body(i, state)`.

        Where that is known to be one trip, `i` is an int.
        """
        if state is None:
            self.loop(start, stop, lambda i, _: (body(i), ())[1], (), step)
            return None
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            return body(start, state) if start < stop else state
        first: tuple[Int, object] = start, state
        return self.repeat(first, lambda s: s[0] < stop, lambda s: (s[0] + step, body(*s)))[1]
