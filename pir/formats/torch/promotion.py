"""The dtype that an op computes in when it writes to a tensor that it is given. The export declares only that tensor's."""

from __future__ import annotations

from typing import Any

from pir.base.dtypes import kind_of
from pir.formats.torch.document import Node
from pir.formats.torch.rules import Call

_ARITHMETIC = frozenset(
    "add sub subtract mul multiply pow remainder fmod floor_divide maximum minimum fmax fmin clamp clip clamp_min "
    "clamp_max addcmul neg negative abs absolute square sign sgn bitwise_and bitwise_or bitwise_xor bitwise_not "
    "bitwise_left_shift bitwise_right_shift __and__ __or__ __xor__ __lshift__ __rshift__".split()
)
"""These keep integers as integers."""
_DIVISIONS = frozenset("div divide true_divide addcdiv atan2 arctan2 hypot xlogy copysign".split())
"""The others that take operands of two dtypes in place."""
_IN_THE_TARGETS_DTYPE = frozenset(
    "sum nansum prod mean nanmean cumsum cumprod float_power cat concat concatenate stack hstack vstack row_stack "
    "column_stack linspace logspace normal bernoulli".split()
)
_OPERANDS = ("self", "other", "exponent", "min", "max", "tensor1", "tensor2")


def as_computed(n: Call, op: str, arguments: dict[str, Any]) -> Node:
    """The node of `n`, with its result declared as it is before the write. `op` is its name when it is not in place."""
    node, result = n.node, n.node.results[0]
    operands = [arguments[name] for name in _OPERANDS if arguments.get(name) is not None]
    if node.is_complex or not operands or result is None or result.declared is None:
        return node
    keeps_integers = op in _ARITHMETIC or bool(arguments.get("rounding_mode"))
    if not keeps_integers and op not in _DIVISIONS:
        if "out" not in arguments or op in _IN_THE_TARGETS_DTYPE or kind_of(result.declared.dtype) != "f":
            return node
    dtype = n.common(*operands)[0].dtype
    element = dtype.name if keeps_integers or kind_of(dtype) == "f" else "float32"
    return node._replace(results=[result._replace(declared=result.declared._replace(element=element))])
