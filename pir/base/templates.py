"""How a Python object is made of an op's operands. A template is a tuple that starts with its kind:

    ("constant", x)
    ("number", i)  ("scalar", i)  ("array", i)     operand `i`, as Python's number, as NumPy's, or as it is
    ("each", kind, i)                              a list of those, from a tensor array
    ("choice", flags, *parts)                      the part whose flag holds; the flags are operands
    ("from", i, part)                              a part that counts its operands from `i`
    ("apply", function, *parts)                    a function, or the name of one in `FUNCTIONS`

One with only names of functions, and the constants that JSON has, can be stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Template = tuple[Any, ...]

TEXT_METHODS = frozenset(
    "capitalize casefold center expandtabs format format_map join ljust lower lstrip removeprefix removesuffix replace "
    "rjust rstrip strip swapcase title upper zfill".split()
)
"""Those of `str` that give a string."""


def _method(name: str, text: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    if name not in TEXT_METHODS:
        raise ValueError(f"a template cannot call str.{name}")
    return str(getattr(str, name)(text, *args, **kwargs))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *pairs: dict(pairs),
    "joined": lambda *texts: "".join(texts),
    "method": _method,
    "dtype": np.dtype,
    **{function.__name__: function for function in (ascii, bin, chr, format, hex, oct, repr, slice, str)},
    **{function.__name__: function for function in (operator.add, operator.mod, operator.mul)},
}
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "number": lambda x: x.item(),
    "scalar": lambda x: x[()],
    "array": lambda x: x,
}
_IN_JSON = (type(None), bool, int, float, str)


def built(template: Template, operands: Sequence[Any]) -> Any:
    kind = template[0]
    if kind == "constant":
        return template[1]
    if kind in _LEAVES:
        return _LEAVES[kind](operands[template[1]])
    if kind == "apply":
        function = template[1]
        parts = [built(part, operands) for part in template[2:]]
        return (FUNCTIONS[function] if isinstance(function, str) else function)(*parts)
    if kind == "from":
        return built(template[2], operands[template[1] :])
    if kind == "each":
        return [*map(_LEAVES[template[1]], operands[template[2]])]
    taken = [bool(operands[flag]) for flag in template[1]].index(True)
    return built(template[2 + taken], operands)


def can_be_stored(template: Template) -> bool:
    kind = template[0]
    if kind == "constant":
        return type(template[1]) in _IN_JSON
    if kind == "apply" and not isinstance(template[1], str):
        return False
    return kind not in ("apply", "choice", "from") or all(map(can_be_stored, template[2:]))
