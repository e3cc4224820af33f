"""Helpers that Numba compiles are traced from their Python source. Numba is never imported here.

Its arithmetic is not NumPy's: a Python number does not adapt to a narrow operand, and narrow integers are widened. So
the operators of such a function are rewritten to `operate`, and its result is made of Python's numbers, as Numba's is.
"""

from __future__ import annotations

import ast
import copy
import functools
import operator
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from pir.capture import arrays
from pir.capture.frames import Function, Home
from pir.capture.library import mapping
from pir.capture.objects import Array, Method, Refusal, class_of, is_number, is_numpy, is_tuple, retuple
from pir.capture.source import Definition
from pir.capture.tracer import Tracer

_TYPE_NAME = re.compile(r"u?int(\d+|p|c|_)|float\d+|complex\d+|double|boolean|bool_|[iufc]\d+")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Pow: operator.pow,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


class _NumbaHome(Home):
    pass


def _is_instance(x: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name))


def _is_ufunc(function: Any) -> bool:
    return _is_instance(function, "numba.np.ufunc.dufunc", "DUFunc")


def is_numbas(function: Any) -> bool:
    """Whether `numba.jit`, `numba.njit` or `numba.vectorize` has made it."""
    return _is_ufunc(function) or _is_instance(function, "numba.core.registry", "CPUDispatcher")


def call(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _is_ufunc(function):
        if kwargs or len(args) != function.nin:
            raise Refusal("in a jit function, a ufunc of Numba's takes its operands and nothing else")
        return t.each(lambda *operands: _call_ufunc(t, function, operands), *args)
    if function.targetoptions.get("forceobj"):
        return t.call(t.outside.pinned(function.py_func), *args, **kwargs)
    inner = _traced(t, function.py_func)
    signatures = [] if function._can_compile else function.nopython_signatures
    if signatures:
        given = inner.__signature__.bind(*args, **kwargs)
        given.apply_defaults()
        result = t.each(lambda *operands: _call_declared(t, inner, signatures, operands), *given.args)
    else:
        result = t.call(inner, *args, **kwargs)
    is_nested = bool(t.frames) and isinstance(t.frames[-1].home, _NumbaHome)
    return result if is_nested else _boxed(t, result)


def _traced(t: Tracer, function: FunctionType) -> Function:
    traced = t.function_of(t.outside.pinned(function))
    traced.node, traced.home = _rewritten(traced.node), _NumbaHome(traced.home.function, traced.home.lines)
    return traced


def _dtype_of(x: Any) -> np.dtype[Any] | None:
    """That of a number or an array. Python's numbers have 64 bits."""
    if isinstance(x, Array):
        return x.dtype
    return np.dtype(class_of(x)) if is_number(x) or is_numpy(x) else None


def _as_numpys(x: Any) -> Any:
    """NumPy's class for one of Numba's types of numbers."""
    is_type = _is_instance(x, "numba.core.types", "Number") or _is_instance(x, "numba.core.types", "Boolean")
    return np.dtype(x.name).type if is_type else x


def _converted(t: Tracer, x: Any, declared: Any) -> Any:
    cls = _as_numpys(declared)
    if not isinstance(cls, type):
        return x
    return t.each(lambda x: x if _dtype_of(x) == cls else t.call(Method(t.call(np.array, x), "astype"), cls), x)


def _call_declared(t: Tracer, inner: Function, signatures: list[Any], args: tuple[Any, ...]) -> Any:
    def cost(x: Any, declared: Any) -> int:
        own, wanted = _dtype_of(x), _as_numpys(getattr(declared, "dtype", declared))
        if own is None or not isinstance(wanted, type) or own == wanted:
            return 0
        return len(args) ** 3 + 1 if isinstance(x, Array) else 1 if np.can_cast(own, wanted) else len(args) + 1

    best = min(signatures, key=lambda signature: sum(map(cost, args, signature.args)))
    operands = [_as_number(t, _converted(t, x, declared)) for x, declared in zip(args, best.args, strict=True)]
    return _as_number(t, _converted(t, t.call(inner, *operands), best.return_type))


def _as_number(t: Tracer, x: Any) -> Any:
    return t.each(lambda x: arrays.load(t, x, ()) if isinstance(x, Array) and not x.ndim else x, x)


def _call_ufunc(t: Tracer, function: Any, args: tuple[Any, ...]) -> Any:
    dtypes: tuple[Any, ...] = (None,) * (len(args) + 1)
    if function._frozen:  # it has declared its dtypes
        given = [class_of(x) if class_of(x) in (int, float) else t.call(np.asarray, x).dtype for x in args]
        dtypes = function.ufunc.resolve_dtypes((*given, None))
    return t.call(mapping.as_ufunc, _traced(t, function._dispatcher.py_func), dtypes, args)


def _boxed(t: Tracer, x: Any) -> Any:
    def box(x: Any) -> Any:
        if is_tuple(x):
            return retuple(type(x), [_boxed(t, item) for item in x])
        return t.call(Method(x, "item")) if is_numpy(x) and not isinstance(x, Array) else x

    return t.each(box, x)


# Arithmetic


def _widened(t: Tracer, x: Any, other: Any) -> Any:
    """`x` in a dtype with which NumPy's promotion gives what Numba's does."""
    own, beside = _dtype_of(x), _dtype_of(other)
    if own is None or beside is None or isinstance(x, Array):
        return x
    if isinstance(other, Array) or beside.kind in "fc":
        adapts = own.kind == "i" and beside.kind in "fc" and isinstance(other, Array)
        return t.call(own.type, x) if is_number(x) and not adapts and _is_narrow(beside) else x
    if own.kind in "iu" and not is_number(x) and beside.kind in "biu":
        wide = np.uint64 if own.kind == beside.kind == "u" else np.int64
        return x if own == wide else t.call(Method(x, "astype"), wide)
    return x


def _is_narrow(dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "b" and dtype.itemsize < (16 if dtype.kind == "c" else 8)


def operate(t: Tracer, op: Callable[..., Any], x: Any, y: Any) -> Any:
    if op is operator.pow and class_of(y) is int and np.dtype(_dtype_of(x)).kind in "fc":  # the base keeps its dtype
        return t.binary(op, x, y)
    return t.binary(op, _widened(t, x, y), _widened(t, y, x))


def right_side(t: Tracer, x: Any, y: Any) -> Any:
    """What `x += y` is to add. It alone must bring the dtype, since the target stays as it is."""
    own, beside = _dtype_of(x), _dtype_of(y)
    if is_number(x) and own is not None and beside is not None and beside.kind in "fc" and _is_narrow(beside):
        return t.call(Method(y, "astype"), np.result_type(own, beside))
    if is_numpy(x) and not isinstance(x, Array) and is_number(y) and own is not None and _is_narrow(own):
        return t.call(np.dtype(class_of(y)).type, y)
    return y if isinstance(x, Array) else _widened(t, y, x)


def numpy_type(t: Tracer, x: Any) -> Any:
    return _as_numpys(x)


RULES: dict[Any, Callable[..., Any]] = {rule: rule for rule in (operate, right_side, numpy_type)}
"""The rewritten tree calls these, and the tracer gives them their first argument."""


class _Rewriter(ast.NodeTransformer):
    def _call(self, function: Any, node: ast.AST, *args: ast.expr) -> ast.expr:
        return ast.fix_missing_locations(ast.copy_location(ast.Call(ast.Constant(function), list(args), []), node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in _OPERATORS:
            return node
        return self._call(operate, node, ast.Constant(_OPERATORS[type(node.op)]), node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1 or type(node.ops[0]) not in _OPERATORS:
            return node
        return self._call(operate, node, ast.Constant(_OPERATORS[type(node.ops[0])]), node.left, *node.comparators)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.target, ast.Name):
            node.value = self._call(right_side, node.value, ast.Name(node.target.id, ast.Load()), node.value)
        return node

    def _typed(self, node: ast.Name | ast.Attribute, name: str) -> ast.AST:
        is_read = isinstance(node.ctx, ast.Load)
        return self._call(numpy_type, node, node) if is_read and _TYPE_NAME.fullmatch(name) else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._typed(node, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return self._typed(node, node.attr)


@functools.lru_cache(256)
def _rewritten(node: Definition) -> Definition:
    return _Rewriter().visit(copy.deepcopy(node))
