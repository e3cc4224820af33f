"""Finds where a model's own Python treats a size of 0 or 1 apart.

Tracing takes every dynamic size to be 2 or more, so `if x.shape[0] == 1` leaves no sign in an export.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pir.formats.torch.document import Declared, Document, Name, Symbolic
from pir.formats.torch.sources import Source

_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda x, choices: x in choices,
    ast.NotIn: lambda x, choices: x not in choices,
}


class Branch(NamedTuple):
    """The condition at `line` goes another way than in the export when `size` is `at`."""

    size: Symbolic
    at: int
    line: str


class _Measure(NamedTuple):
    """A size of the tensor in a variable. Without an axis, it is the number of elements."""

    variable: str
    axis: int | None


def branches_on_small_sizes(document: Document, sources: list[Source]) -> list[Branch]:
    inputs = {
        spec.name: x.declared
        for spec, x in zip(document.inputs, document.graph.inputs, strict=True)
        if spec.kind == "user_input" and isinstance(x, Name) and x.declared
    }
    found = [branch for source in sources for branch in _in_function(source, inputs)]
    return list({(branch.size.text, branch.at): branch for branch in reversed(found)}.values())


def _in_function(source: Source, inputs: dict[str, Declared]) -> Iterator[Branch]:
    operands = _tensors([x for _, op in source.ops for _, x in op.arguments])
    results = _tensors([op.results for _, op in source.ops])
    entering = [declared for name, declared in operands.items() if name not in results]
    for code in _with_helpers(source.code, source.neighbours):
        for measure, at, test in _flips(code, inputs):
            if code is not source.code or _is_assigned(code, measure.variable, before=test.lineno):
                tensors = [*entering, *results.values()]
            elif inputs.get(measure.variable) in entering:
                tensors = [inputs[measure.variable]]
            else:
                tensors = entering
            yield from (Branch(size, at, source.quote(test)) for size in _sizes(tensors, measure.axis, at))


def _tensors(items: list[Any]) -> dict[str, Declared]:
    flat = [x for item in items for x in (item if isinstance(item, list) else [item])]
    return {x.name: x.declared for x in flat if isinstance(x, Name) and x.declared}


def _sizes(tensors: list[Declared], axis: int | None, at: int) -> list[Symbolic]:
    """The dynamic sizes that make the measure `at`, in one of the tensors, by being `at` themselves."""
    if axis is not None:
        sizes = [x.sizes[axis] for x in tensors if -len(x.sizes) <= axis < len(x.sizes)]
    else:
        sizes = [size for x in tensors if at == 0 or len(x.sizes) - x.shape.count(1) == 1 for size in x.sizes]
    return [size for size in sizes if isinstance(size, Symbolic)]


def _with_helpers(function: ast.FunctionDef, functions: list[ast.FunctionDef]) -> list[ast.FunctionDef]:
    """It, and what it calls by name in its file. A trace may hold only the functions that are named `forward`."""
    reached = [function]
    for code in reached:
        called = {ast.unparse(x.func).removeprefix("self.") for x in ast.walk(code) if isinstance(x, ast.Call)}
        reached += [other for other in functions if other.name in called - {"forward"} and other not in reached]
    return reached


def _is_assigned(code: ast.FunctionDef, variable: str, before: int) -> bool:
    stores = [x for x in ast.walk(code) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    return any(x.id == variable and x.lineno < before for x in stores)


def _definitions(code: ast.FunctionDef) -> dict[str, ast.expr]:
    """What each variable is first given, also by `batch, length = x.shape`."""
    given: dict[str, ast.expr] = {}
    for statement in ast.walk(code):
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                given.setdefault(name, value)
            case ast.Assign([ast.Tuple(targets)], value):
                for i, target in enumerate(targets):
                    if any(isinstance(x, ast.Starred) for x in targets[:i]):
                        i -= len(targets)
                    if isinstance(target, ast.Name):
                        given.setdefault(target.id, ast.Subscript(value, ast.Constant(i)))
    return given


def _literal(x: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(x) if x else None
    except (ValueError, TypeError):
        return None


def _measure(x: ast.expr, given: dict[str, ast.expr], inputs: dict[str, Declared]) -> _Measure | None:
    match x:
        case ast.Name(name) if name in given:
            return _measure(given[name], {key: value for key, value in given.items() if key != name}, inputs)
        case ast.Call(ast.Name("len"), [ast.Name(name)]) if name in inputs:  # any other may be a list
            return _Measure(name, 0)
        case ast.Call(ast.Attribute(ast.Name(name), "numel" | "nelement"), []):
            return _Measure(name, None)
        case (
            ast.Call(ast.Attribute(ast.Name(name), "size"), [axis])
            | ast.Call(ast.Attribute(ast.Name(name), "size"), [], [ast.keyword("dim", axis)])
            | ast.Subscript(ast.Attribute(ast.Name(name), "shape"), axis)
            | ast.Subscript(ast.Call(ast.Attribute(ast.Name(name), "size"), []), axis)
        ) if type(_literal(axis)) is int:
            return _Measure(name, _literal(axis))
        case ast.Subscript(ast.Tuple(items), ast.Constant(int(i))) if i < len(items):
            return _measure(items[i], given, inputs)
        case ast.Subscript(ast.Subscript(whole, ast.Slice(start, _, None)), ast.Constant(int(i))) if i >= 0:
            first = _literal(start) if start else 0
            if type(first) is int:
                return _measure(ast.Subscript(whole, ast.Constant(first + i)), given, inputs)
    return None


def _tests(x: ast.expr, given: dict[str, ast.expr]) -> Iterator[tuple[ast.expr, ast.cmpop, ast.expr]]:
    """The comparisons that a condition is made of. A bare value is compared with 0."""
    match x:
        case ast.Name(name) if name in given:
            yield from _tests(given[name], {key: value for key, value in given.items() if key != name})
        case ast.UnaryOp(ast.Not(), operand):
            yield from _tests(operand, given)
        case ast.BoolOp(_, operands):
            for operand in operands:
                yield from _tests(operand, given)
        case ast.Compare(left, ops, others):
            yield from zip([left, *others], ops, others, strict=False)
        case _:
            yield x, ast.NotEq(), ast.Constant(0)


def _flips(code: ast.FunctionDef, inputs: dict[str, Declared]) -> Iterator[tuple[_Measure, int, ast.expr]]:
    """Each condition that compares a size with a number, and comes out otherwise for 0 or 1 than for 2."""
    given = _definitions(code)
    for statement in ast.walk(code):
        if not isinstance(statement, ast.If | ast.IfExp | ast.While | ast.Assert):
            continue
        for left, op, right in _tests(statement.test, given):
            for size, number, order in (left, _literal(right), 1), (right, _literal(left), -1):
                measure = _measure(size, given, inputs)
                if measure is None or number is None:
                    continue
                try:
                    outcomes = [_COMPARISONS[type(op)](*(n, number)[::order]) for n in range(4)]
                except (KeyError, TypeError):
                    continue
                if outcomes[2] == outcomes[3]:  # otherwise the export has noted the condition
                    yield from ((measure, at, statement.test) for at in (0, 1) if outcomes[at] != outcomes[2])
