"""Writes LLVM IR as text: values with Python's operators, and structured control flow in SSA form.

The text is the key of the disk cache, so it is made even for a kernel that is there. That is why this does not use
llvmlite's object model, which is several times slower. The code that it writes needs no optimiser passes: constants
are folded and repeated expressions shared here, and loops carry their values in phis.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from pir.base.dtypes import is_bfloat16, kind_of, named
from pir.dialects.types import BOOL, F16, F64, I32, I64, DType
from pir.executor.abi import WORD

PTR = np.dtype("V8")
"""Stands for LLVM's `ptr`."""
SHARED = "; shared by all programs\n"
"""How the text of a routine starts."""

ANY_SIZE = 1 << 32
"""The magnitude of a number about which nothing is known."""

Int = Any
"""A Python int or bool where the number is known, and else a `Val`."""


def element_type(dtype: DType, in_memory: bool = False) -> str:
    """In registers a bool is an i1, and a float16 or a bfloat16 is a float that is rounded after each op."""
    if in_memory and is_bfloat16(dtype):
        return "i16"
    if kind_of(dtype) == "f":
        return "double" if dtype.itemsize == 8 else "half" if dtype == F16 and in_memory else "float"
    return "ptr" if dtype.kind == "V" else "i1" if dtype.kind == "b" and not in_memory else f"i{8 * dtype.itemsize}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _arithmetic(opcode: str, neutral: int | None = None, swapped: bool = False) -> Any:
    def apply(self: Val, other: Int) -> Int:
        guess = self.guess * magnitude(other) if opcode == "mul" else ANY_SIZE
        if isinstance(other, int):
            if other == neutral and not swapped:
                return self
            if (opcode, other) in (("mul", 0), ("and", 0)) or (opcode, other, swapped) == ("srem", 1, False):
                return 0
            if opcode == "or" and self.dtype == BOOL:
                return True
            other = self.f.constant(other, self.dtype, self.lanes)
        a, b = (other, self) if swapped else (self, other)
        result = self.f.pure(f"{opcode} {a}, {b.ref}", self.dtype, self.lanes)
        result.guess = guess
        return result

    return apply


def _comparison(predicate: str) -> Any:
    def apply(self: Val, other: Int) -> Int:
        if isinstance(other, int):
            other = self.f.constant(other, self.dtype, self.lanes)
        elif predicate == "eq" and other.ref == self.ref:
            return True
        return self.f.pure(f"icmp {predicate} {self}, {other.ref}", BOOL, self.lanes)

    return apply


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

    __add__ = __radd__ = _arithmetic("add", 0)
    __mul__ = __rmul__ = _arithmetic("mul", 1)
    __sub__, __rsub__ = _arithmetic("sub", 0), _arithmetic("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv", 1), _arithmetic("sdiv", swapped=True)
    __mod__, __rmod__ = _arithmetic("srem"), _arithmetic("srem", swapped=True)
    __and__ = __rand__ = _arithmetic("and")
    __or__ = __ror__ = _arithmetic("or", 0)
    __lshift__, __rlshift__ = _arithmetic("shl", 0), _arithmetic("shl", swapped=True)
    __rshift__ = _arithmetic("ashr", 0)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("slt", "sle", "sgt", "sge"))
    __eq__: Any = _comparison("eq")
    __ne__: Any = _comparison("ne")
    __hash__: Any = None

    def __neg__(self) -> Int:
        return 0 - self

    @property
    def number(self) -> float | None:
        """What a floating-point constant is."""
        digits = self.ref.partition("0x")[2][:16]
        return struct.unpack(">d", bytes.fromhex(digits))[0] if digits else None

    def bit_length(self) -> Int:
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


class Fields:
    """The fields of a record in memory, by their names. Reading one loads it, and assigning to one stores it.

    Every integer is read as 64 bits. A field that is an array or a record is read as its address.
    """

    _pointer: Val
    _layout: type[ctypes.Structure]

    def __init__(self, pointer: Val, layout: type[ctypes.Structure]) -> None:
        vars(self).update(_pointer=pointer, _layout=layout)

    def address_of(self, name: str) -> Val:
        return self._pointer.at(getattr(self._layout, name).offset, 1)

    def _dtype(self, name: str) -> DType | None:
        kind = next(field[1] for field in self._layout._fields_ if field[0] == name)
        if issubclass(kind, ctypes.Array | ctypes.Structure):
            return None
        return PTR if kind in (ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object) else np.dtype(kind)

    def __getattr__(self, name: str) -> Val:
        f, address, dtype = self._pointer.f, self.address_of(name), self._dtype(name)
        if dtype is None:
            return address
        return f.coerced(f.load(address, dtype), dtype if dtype in (PTR, F64) else I64)

    def __setattr__(self, name: str, value: Int) -> None:
        f, address, dtype = self._pointer.f, self.address_of(name), self._dtype(name)
        assert dtype is not None, f"{name} is not one number"
        f.store(address, f.coerced(value, dtype))


def magnitude(number: Int) -> int:
    """Orders the strides of a tensor: one that was computed as a multiple of another comes out larger."""
    return number.guess if isinstance(number, Val) else abs(number)


def same(a: Int, b: Int) -> bool:
    """Whether two numbers are proved equal."""
    return a.ref == b.ref if isinstance(a, Val) and isinstance(b, Val) else type(a) is type(b) and a == b


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the leaves of tuples and lists of one structure. Lists come back as tuples."""
    if not isinstance(tree, tuple | list):
        return function(tree, *others)
    items = [tree_map(function, *parts) for parts in zip(tree, *others, strict=True)]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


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
        self.known: dict[Hashable, Any] = {}
        """What has been computed at a point that dominates this one."""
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
        if value is None:
            value = self.known[key] = self.emit(text, dtype, lanes)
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

    def select(self, condition: Int, a: Int, b: Int) -> Int:
        if isinstance(condition, int) or same(a, b):
            return a if not isinstance(condition, int) or condition else b
        a, b = self.value(a), self.value(b)
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def min(self, a: Int, b: Int) -> Int:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Int) -> Int:
        return self.select(a > b, a, b)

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
        return self.call(f"llvm.{name}.{f'v{x.lanes}' * (x.lanes > 1)}{scalar}", x.dtype, *operands, lanes=x.lanes)

    # Vectors

    def splat(self, x: Val, lanes: int) -> Val:
        if x.lanes == lanes:
            return x
        vector = vector_of(x.type, lanes)
        first = self.pure(f"insertelement {vector} poison, {x}, i64 0", x.dtype, lanes)
        return self.pure(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", x.dtype, lanes)

    def part(self, x: Val, start: int, lanes: int) -> Val:
        if lanes == 1:
            return x if x.lanes == 1 else self.pure(f"extractelement {x}, i64 {start}", x.dtype)
        picks = ", ".join(f"i32 {start + i}" for i in range(lanes))
        return self.pure(f"shufflevector {x}, {x.type} poison, <{lanes} x i32> <{picks}>", x.dtype, lanes)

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

    def load(self, pointer: Val, dtype: DType, lanes: int = 1) -> Val:
        stored = vector_of(element_type(dtype, in_memory=True), lanes)
        text = f"load {stored}, {pointer}, align {dtype.itemsize}"
        if dtype == BOOL:
            return self.emit(f"icmp ne {stored} {self.raw(text)}, zeroinitializer", BOOL, lanes)
        if dtype == F16:
            return self.emit(f"fpext {stored} {self.raw(text)} to {vector_of('float', lanes)}", F16, lanes)
        if is_bfloat16(dtype):
            bits = self.emit(f"zext {stored} {self.raw(text)} to {vector_of('i32', lanes)}", I32, lanes)
            return self._bfloat16(self.pure(f"shl {bits}, {self.constant(16, I32, lanes).ref}", I32, lanes))
        return self.emit(text, dtype, lanes)

    def prefetch(self, pointer: Val, nbytes: int = 1) -> None:
        """Starts to fetch the cache lines of `nbytes` from `pointer` on, for reading."""
        for offset in range(0, nbytes, 64):
            self.call("llvm.prefetch.p0", None, pointer.at(offset, 1), *(self.constant(n, I32) for n in (0, 3, 1)))

    def store(self, pointer: Val, x: Val) -> None:
        stored, ref = vector_of(element_type(x.dtype, in_memory=True), x.lanes), x.ref
        if is_bfloat16(x.dtype):
            bits = self.convert("bitcast", self.to_bfloat16(x), I32)
            high = self.pure(f"lshr {bits}, {self.constant(16, I32, x.lanes).ref}", I32, x.lanes)
            ref = self.raw(f"trunc {high} to {stored}")
        elif stored != x.type:
            ref = self.raw(f"{'zext' if x.dtype == BOOL else 'fptrunc'} {x} to {stored}")
        self.lines.append(f"store {stored} {ref}, {pointer}, align {x.dtype.itemsize}")

    def to_bfloat16(self, x: Val) -> Val:
        """A float, rounded to the nearest bfloat16, and at a tie to the even one. Integers do it on every CPU."""
        if (rounded := self.known.get((f"rounded {x.ref}", I32))) is not None:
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
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rare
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

    def branch(self, condition: Int, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Runs one of two pieces of code, and merges what they give: trees of numbers, of one structure."""
        if isinstance(condition, int):
            return (then if condition else otherwise)()
        labels, end, ends = [self.fresh("b"), self.fresh("b")], self.fresh("b"), []
        self.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, build in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            with self.scope():
                ends.append((build(), self.label))
            self.lines.append(f"br label %{end}")
        self.start(end)
        (first, first_label), (second, second_label) = ends

        def merge(a: Any, b: Any) -> Any:
            if a is b or same(a, b):
                return a
            a, b = self.value(a), self.value(b)
            return self.emit(f"phi {a.type} [{a.ref}, %{first_label}], [{b.ref}, %{second_label}]", a.dtype, a.lanes)

        return tree_map(merge, first, second)

    def repeat(self, state: Any, holds: Callable[[Any], Int], body: Callable[[Any], Any]) -> Any:
        """`while holds(state): state = body(state)`, on a tree of numbers. Gives the last state."""
        head, inside, end, before = self.fresh("b"), self.fresh("b"), self.fresh("b"), self.label
        self.lines.append(f"br label %{head}")
        self.start(head)
        positions: dict[str, int] = {}

        def open_phi(x: Any) -> Val:
            x = self.value(x)
            phi = self.emit(f"phi {x.type} [{x.ref}, %{before}]", x.dtype, x.lanes)
            positions[phi.ref] = len(self.lines) - 1
            return phi

        def close_phi(phi: Val, x: Any) -> None:
            self.lines[positions[phi.ref]] += f", [{self.value(x).ref}, %{self.label}]"

        current = tree_map(open_phi, state)
        self.lines.append(f"br {self.value(holds(current))}, label %{inside}, label %{end}")
        self.start(inside)
        with self.scope():
            tree_map(close_phi, current, body(current))
        self.lines.append(f"br label %{head}")
        self.start(end)
        return current

    def while_(self, holds: Callable[[], Int], body: Callable[[], object]) -> None:
        """A loop whose state is all in memory."""
        self.repeat((), lambda _: holds(), lambda _: (body(), ())[1])

    def loop(self, start: Int, stop: Int, body: Callable[..., Any], state: Any = None, step: Int = 1) -> Any:
        """`for i in range(start, stop, step)`: `body(i)`, or, with a state, `state = body(i, state)`."""
        if state is None:
            self.loop(start, stop, lambda i, _: (body(i), ())[1], (), step)
            return None
        if all(isinstance(n, int) for n in (start, stop, step)) and stop - start <= step:
            return body(start, state) if start < stop else state
        return self.repeat((start, state), lambda s: s[0] < stop, lambda s: (s[0] + step, body(*s)))[1]
