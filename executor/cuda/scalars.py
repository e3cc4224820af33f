"""The scalar primitives as CUDA C++. A 16-bit float is held as a float, and rounded after each primitive."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pir.base.dtypes import is_half, kind_of
from pir.dialects.types import BOOL, F16, F32, F64, DType


class Term(NamedTuple):
    """A C++ expression."""

    text: str
    dtype: DType


def c_type(dtype: DType) -> str:
    """The type of a variable."""
    if dtype.kind in "iu":
        return f"{dtype.kind}{8 * dtype.itemsize}"
    return "bool" if dtype == BOOL else "double" if dtype == F64 else "float"


def stored_type(dtype: DType) -> str:
    """The type of an element in memory."""
    return "u8" if dtype == BOOL else "u16" if is_half(dtype) else c_type(dtype)


def _half_name(dtype: DType) -> str:
    return "half" if dtype == F16 else "bfloat"


def from_stored(text: str, dtype: DType) -> str:
    return f"({text} != 0)" if dtype == BOOL else f"from_{_half_name(dtype)}({text})" if is_half(dtype) else text


def to_stored(x: Term) -> str:
    return f"to_{_half_name(x.dtype)}({x.text})" if is_half(x.dtype) else f"({stored_type(x.dtype)}){x.text}"


def literal(value: float, dtype: DType) -> Term:
    """Spelled as bits, so that it is exact, and so that infinities and NaN need no names."""
    with np.errstate(all="ignore"):
        number = np.array(value, dtype).astype(F32 if is_half(dtype) else dtype)
    return Term(f"bit_cast<{c_type(dtype)}>({int.from_bytes(number.tobytes(), 'little'):#x}ull)", dtype)


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY = {
    "select": "{0} ? {1} : {2}",
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_FLOAT = _ANY | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "rem": "fmod{f}({0}, {1})",
    "pow": "pow{f}({0}, {1})",
    "round": "rint{f}({0})",
    "sigmoid": "({0} < 0 ? exp{f}(-fabs{f}({0})) : 1) / (1 + exp{f}(-fabs{f}({0})))",
}
_UNSIGNED = _ANY | {  # `u` is an unsigned type no narrower than int: only there does C++ wrap around
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "neg": "-({u}){0}",
    "abs": "{0}",
    "div": "{1} ? {0} / {1} : 0",
    "rem": "{1} ? {0} % {1} : 0",
    "pow": "power<{u}>({0}, {1})",
    "not": "~{0}",
    "shl": "(u64){1} < {bits} ? ({u}){0} << {1} : 0",
    "shr": "(u64){1} < {bits} ? {0} >> {1} : 0",
}
_SIGNED = _UNSIGNED | {
    "abs": "{0} < 0 ? -({u}){0} : ({u}){0}",
    "div": "{1} == -1 ? -({u}){0} : {1} ? ({u})({0} / {1}) : 0",
    "rem": "{1} && {1} != -1 ? {0} % {1} : 0",
    "shr": "{0} >> ((u64){1} < {bits} ? {1} : {bits} - 1)",
}
_FORMS = {"f": _FLOAT, "u": _UNSIGNED, "i": _SIGNED, "b": _UNSIGNED | {"not": "!{0}"}}


def apply(primitive: str, *operands: Term) -> Term:
    dtype, texts = operands[-1].dtype, [x.text for x in operands]
    if primitive in _COMPARISONS:
        return Term(f"({texts[0]} {_COMPARISONS[primitive]} {texts[1]})", BOOL)
    form = _FORMS[kind_of(dtype)].get(primitive) or f"{primitive}{{f}}({', '.join(texts)})"
    text = form.format(
        *texts, f="" if dtype == F64 else "f", u="u64" if dtype.itemsize == 8 else "u32", bits=8 * dtype.itemsize
    )
    return _rounded(f"({text})", dtype)


def convert(x: Term, dtype: DType) -> Term:
    if x.dtype == dtype:
        return x
    if is_half(dtype) and x.dtype != F64:
        exact = "float" if dtype == F16 or x.dtype == F32 or x.dtype.itemsize < 4 else "double"
        return _rounded(f"({exact}){x.text}", dtype)
    return _rounded(x.text, dtype)


def _rounded(text: str, dtype: DType) -> Term:
    if is_half(dtype):
        return Term(from_stored(to_stored(Term(text, dtype)), dtype), dtype)
    return Term(f"(({c_type(dtype)}){text})", dtype)
