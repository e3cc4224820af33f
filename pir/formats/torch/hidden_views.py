"""Ops that give views, though not simply of their first argument, as those of `ops_view` do."""

from __future__ import annotations

from pir.compose import linalg
from pir.dialects.building.value import Value
from pir.formats.torch.aliases import Step, Tensor
from pir.formats.torch.document import Declared
from pir.formats.torch.rules import Call

_ONE_FOR_EACH = ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid")


def view_behind(n: Call, index: int, result: Value, declared: Declared) -> tuple[Tensor, Step] | None:
    """The argument whose elements the result at `index` shares, and how to take the result from it."""
    op, b = n.node.op, n.b
    tensors = n.arguments.get("tensors")
    if op == "positive" or (op == "conj_physical" and not declared.is_complex):
        return n.first, lambda x: x
    if op == "sum_to_size" and n.first.declared and n.first.declared.sizes == declared.sizes:
        return n.first, lambda x: x
    if not isinstance(tensors, list):
        return None
    if op == "cartesian_prod" and len(tensors) == 1:
        return tensors[0], lambda x: x
    if op == "einsum" and len(tensors) == 1 and not _sums(equation := n.arguments["equation"]):
        return tensors[0], lambda x: linalg.einsum(b, equation, [x])
    if op not in _ONE_FOR_EACH:
        return None
    sizes = b.dims(result)
    if op.startswith("atleast"):
        return tensors[index], lambda x: x.reshape(sizes)
    if op == "broadcast_tensors":
        return tensors[index], lambda x: b.broadcast_to(x, sizes)
    swapped = n.arguments.get("indexing") == "xy" and index < 2 <= len(tensors)
    axis = 1 - index if swapped else index
    lying = [size if i == axis else 1 for i, size in enumerate(sizes)]
    return tensors[index], lambda x: b.broadcast_to(x.reshape(lying), sizes)


def _sums(equation: str) -> bool:
    """Whether an equation of one operand drops a label."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    letters = left.replace(".", "")
    return not set(left) <= set(right) if arrow else len(set(letters)) < len(letters)
