"""The type of a Python function's result, which is given by an example of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pir.base.dtypes import usual
from pir.capture.objects import NUMBERS, is_tuple, retuple
from pir.dialects.types import is_supported
from pir.errors import InputError


class Leaf(NamedTuple):
    cls: type
    """That of one of Python's numbers, of a NumPy scalar, or of arrays."""
    dtype: np.dtype[Any]
    rank: int = 0

    def __str__(self) -> str:
        return f"an array of {self.dtype} with rank {self.rank}" if self.cls is np.ndarray else f"a {self.cls.__name__}"


def number(cls: Any) -> Leaf:
    return Leaf(cls, usual(np.dtype(cls)))


def array(dtype: Any, rank: int) -> Leaf:
    return Leaf(np.ndarray, usual(np.dtype(dtype)), rank)


def expected_of(example: Any) -> Any:
    """The same containers, with a `Leaf` for each number and array."""
    if example is None:
        return None
    if type(example) is dict:
        return {key: expected_of(item) for key, item in example.items()}
    if type(example) is list or is_tuple(example):
        return retuple(type(example), [*map(expected_of, example)])
    cls = example if isinstance(example, type) else example.type if isinstance(example, np.dtype) else type(example)
    if isinstance(example, np.ndarray) and is_supported(example.dtype.newbyteorder("=")):
        return array(example.dtype.newbyteorder("="), example.ndim)
    if cls in NUMBERS or (cls in np.sctypeDict.values() and is_supported(usual(np.dtype(cls)))):
        return number(cls)
    raise InputError(
        f"`returns` cannot be {example!r}: it takes None, a class of numbers such as float or np.int32, an array of the "
        "result's dtype and rank such as np.empty((0, 0)), or a tuple, list or dict of those"
    )


def mapped(convert: Callable[[Leaf], Any], expected: Any, container: Callable[[Any], Any] = lambda x: x) -> Any:
    if expected is None:
        return None
    if isinstance(expected, Leaf):
        return convert(expected)
    if type(expected) is dict:
        return container({key: mapped(convert, item, container) for key, item in expected.items()})
    return container(retuple(type(expected), [mapped(convert, item, container) for item in expected]))


def leaves(expected: Any) -> list[Leaf]:
    found: list[Leaf] = []
    mapped(found.append, expected)
    return found


def arrays_of(expected: Any, result: Any, name: str) -> Iterator[np.ndarray]:
    """One for each leaf. A dtype may widen, and a number must keep its value; anything else is a `TypeError`."""
    if expected is None:
        return
    if isinstance(expected, Leaf):
        yield _as_leaf(expected, result, name)
    elif type(expected) is dict:
        if not isinstance(result, dict) or result.keys() != expected.keys():
            raise _mismatch(name, result, f"a dict with the keys {list(expected)}")
        for key, part in expected.items():
            yield from arrays_of(part, result[key], name)
    else:
        if not isinstance(result, tuple | list) or len(result) != len(expected):
            raise _mismatch(name, result, f"a {type(expected).__name__} of {len(expected)}")
        for part, item in zip(expected, result, strict=True):
            yield from arrays_of(part, item, name)


def _as_leaf(leaf: Leaf, x: Any, name: str) -> np.ndarray:
    if type(x) in NUMBERS and not leaf.rank and np.result_type(leaf.dtype, x) == leaf.dtype:
        return np.array(x, leaf.dtype)
    is_numpys = isinstance(x, np.ndarray | np.generic) and not isinstance(x, np.ma.MaskedArray)
    if is_numpys and x.ndim == leaf.rank and np.can_cast(x.dtype, leaf.dtype):
        return np.asarray(x, leaf.dtype)
    raise _mismatch(name, x, str(leaf))


def _mismatch(name: str, x: Any, wanted: str) -> TypeError:
    found = "None" if x is None else f"a {type(x).__name__}"
    if type(x) is np.ndarray:
        found = f"an array of {x.dtype} with rank {x.ndim}"
    elif isinstance(x, tuple | list):
        found += f" of {len(x)}"
    elif isinstance(x, dict):
        found += f" with the keys {list(x)}"
    return TypeError(f"{name} gave {found}, where `returns` says {wanted}")
