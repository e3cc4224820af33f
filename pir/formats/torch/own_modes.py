"""Finds where a model's own Python asks `self.training`, and the export holds only the side for training."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from pir.formats.torch.document import Name, Node
from pir.formats.torch.modes import BATCH_COUNT, in_evaluation
from pir.formats.torch.sources import Source


def branches_on_training(source: Source) -> Iterator[tuple[str, str]]:
    """Each such condition, with the dotted name of a layer that asks it."""
    for statement in ast.walk(source.code):
        if isinstance(statement, ast.If) and _took_a_way_of_training(source, statement):
            layers = {name for _, op in source.ops for name, cls in op.layers if cls.endswith(f".{source.owner}")}
            yield from ((source.quote(statement.test), layer) for layer in sorted(layers) or [""])


def _in_evaluation(test: ast.expr) -> bool | None:
    """What the condition is in evaluation, if that alone settles it."""
    match test:
        case ast.Attribute(ast.Name("self"), "training"):
            return False
        case ast.UnaryOp(ast.Not(), operand):
            outcome = _in_evaluation(operand)
            return None if outcome is None else not outcome
        case ast.BoolOp(op, operands):
            deciding = isinstance(op, ast.Or)
            return deciding if deciding in map(_in_evaluation, operands) else None
    return None


def _ops_in(source: Source, side: Sequence[ast.stmt]) -> list[Node]:
    return [op for line, op in source.ops if any(x.lineno <= line <= (x.end_lineno or 0) for x in side)]


def _took_a_way_of_training(source: Source, statement: ast.If) -> bool:
    """Whether ops were recorded that evaluation would skip, or none where it would compute something."""
    outcome = _in_evaluation(statement.test)
    if outcome is None:
        return False
    evaluating, training = (statement.body, statement.orelse) if outcome else (statement.orelse, statement.body)
    if _ops_in(source, evaluating):
        return False
    if evaluating and isinstance(evaluating[-1], ast.Return):
        training = [*training, *_after(source.code, statement)]
    if not all(map(_rests_in_evaluation, _ops_in(source, training))):
        return True
    is_reached = statement in source.code.body and bool(_ops_in(source, [statement, *_after(source.code, statement)]))
    return is_reached and any(map(_computes, evaluating))


def _rests_in_evaluation(op: Node) -> bool:
    """Whether `eval()` turns it off anyway: a dropout, or a norm's count of its batches."""
    if "dropout" in op.op:
        return in_evaluation(op) is not None
    return any(isinstance(x, Name) and x.name.endswith(BATCH_COUNT) for _, x in op.arguments)


def _after(code: ast.FunctionDef, statement: ast.stmt) -> list[ast.stmt]:
    return code.body[code.body.index(statement) + 1 :] if statement in code.body else []


def _computes(statement: ast.stmt) -> bool:
    """Whether it is like `x = f(x)` or `return f(x)`."""
    match statement:
        case ast.Return(ast.Call() | ast.BinOp()):
            return True
        case ast.Assign([ast.Name(name)], ast.Call() | ast.BinOp() as value):
            return any(isinstance(x, ast.Name) and x.id == name for x in ast.walk(value))
    return False
