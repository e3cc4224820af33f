"""Arithmetic on sizes that an export holds as text. The text is parsed, and only the forms below have a meaning."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from pir.compose.sizes import Size, at_least, at_most
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.torch.document import Symbolic

_LONGEST = 2000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
}
_FORMULAS: dict[str, Any] = {
    "Integer": lambda b, x: x,
    "Add": lambda b, *xs: sum(xs[1:], xs[0]),
    "Mul": lambda b, *xs: math.prod(xs[1:], start=xs[0]),
    "Pow": lambda b, x, y: b.value(x) ** y,
    "FloorDiv CleanDiv": lambda b, x, y: x // y,
    "Mod PythonMod": lambda b, x, y: x % y,
    "Max max sym_max": lambda b, *xs: functools.reduce(functools.partial(at_least, b), xs),
    "Min min sym_min": lambda b, *xs: functools.reduce(functools.partial(at_most, b), xs),
    "sym_float": lambda b, x: b.value(x).astype("float64"),
    "trunc": lambda b, x: b.value(x).astype("int64"),
    "floor": lambda b, x: b.floor(x).astype("int64"),
    "ceil": lambda b, x: b.ceil(x).astype("int64"),
}
_FUNCTIONS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}


class Unreadable(LoadError):
    """The text has a form, or a name, that has no meaning here."""


@functools.lru_cache(256)
def _parsed(text: str) -> ast.expr:
    try:
        if len(text) <= _LONGEST:
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise Unreadable(f"cannot read the size {text[:100]!r}")


def symbols_in(size: Symbolic) -> list[str]:
    return [name for node in ast.walk(_parsed(size.text)) if (name := _symbol(node))]


def bare_symbol(size: int | Symbolic | None) -> str:
    """The name of the symbol that `size` is, or "" if it is more than a symbol, or less."""
    return _symbol(_parsed(size.text)) if isinstance(size, Symbolic) else ""


def _symbol(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return ""


def compute(b: Builder, text: str, known: Mapping[str, Size]) -> Size:
    """SymPy's constructors, or Python's arithmetic. `known` has symbols by name, and `L['x'].size()[0]` by its text."""

    def of(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.UnaryOp(ast.USub(), x):
                return -of(x)
            case ast.UnaryOp(ast.Not(), x):
                return ~truth if isinstance(truth := of(x), Value) else not truth
            case ast.BinOp(x, op, y) | ast.Compare(x, [op], [y]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](of(x), of(y))
            case ast.Compare(x, ops, others) if len(ops) > 1:
                pairs = zip([x, *others], ops, others, strict=False)
                return of(ast.BoolOp(ast.And(), [ast.Compare(left, [op], [right]) for left, op, right in pairs]))
            case ast.BoolOp(op, operands):
                return functools.reduce(_OPERATORS[type(op)], map(of, operands))
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math" | "torch"), name), operands) if (
                name in _FUNCTIONS
            ):
                return _FUNCTIONS[name](b, *map(of, operands))
        return known[_symbol(node) or ast.unparse(node)]

    try:
        return of(_parsed(text))
    except (LookupError, TypeError, ArithmeticError, RecursionError):
        raise Unreadable(f"cannot work out the size {text[:100]!r} from those of the inputs") from None
