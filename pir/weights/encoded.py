"""An array of weights that stays in its encoding, and decodes what is read of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pir.errors import InputError
from pir.weights.encodings import Encoding, encoding_named
from pir.weights.mapped import owner_of
from pir.weights.paging import check_file

PIECE = 1 << 18
"""How many weights are decoded at a time."""
DECODING_METHODS = frozenset(
    "all any argmax argmin argpartition argsort astype clip compress conj conjugate copy cumprod cumsum diagonal flatten "
    "item max mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes tobytes tofile "
    "tolist trace var view".split()
)
"""The methods of an array that an encoded one has by decoding itself."""


class EncodedArray(NDArrayOperatorsMixin):
    """A read-only float32 array, held as blocks along its last axis. `pir.load_weights` and `pir.quantise` make them.

    `blocks` is uint8, with the array's shape but for the last axis, which has the bytes of a row. It is copied if it can
    be written. Unless the array is `exact`, a compiled product with it may round the other operand to bytes.

    Products, `q.T`, `q[start:stop]` and `q[e]` of a stack of matrices never decode the whole; `q[ids]` decodes the rows
    that it reads. Any other use sees `np.asarray(q)`.
    """

    __slots__ = ("__weakref__", "_views", "blocks", "encoding", "exact", "transposed")
    blocks: np.ndarray
    encoding: Encoding
    exact: bool
    transposed: bool
    """Whether the last two axes are exchanged, so that the blocks lie along the last but one."""
    _views: dict[int | None, EncodedArray]

    dtype = np.dtype(np.float32)

    def __init__(
        self, blocks: np.ndarray, encoding: Encoding | str, exact: bool = False, transposed: bool = False
    ) -> None:
        if not isinstance(encoding, Encoding):
            encoding = encoding_named(encoding)
        blocks = np.asarray(blocks)
        if blocks.dtype != np.uint8 or blocks.ndim < 1 + transposed or blocks.shape[-1] % encoding.size:
            raise InputError(
                f"{encoding.name} needs uint8 rows of whole blocks of {encoding.size} bytes, "
                f"found {blocks.dtype} of shape {list(blocks.shape)}"
            )
        if blocks.flags.writeable or owner_of(blocks).flags.writeable or not blocks.flags.c_contiguous:
            blocks = _sealed(blocks.copy())
        parts = {"blocks": blocks, "encoding": encoding, "exact": bool(exact), "transposed": transposed, "_views": {}}
        for name, part in parts.items():
            object.__setattr__(self, name, part)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("an encoded array is read-only")

    def __setitem__(self, index: Any, value: Any) -> None:
        raise ValueError("an encoded array is read-only; np.array(q) gives a float32 copy that can be written")

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedArray, (self.blocks, self.encoding.name, self.exact, self.transposed)

    def __deepcopy__(self, memo: Any) -> EncodedArray:
        return self

    def __repr__(self) -> str:
        return f"EncodedArray({self.encoding.name}, shape={self.shape}{', exact=True' if self.exact else ''})"

    # Sizes

    @property
    def shape(self) -> tuple[int, ...]:
        *lead, row = self.blocks.shape
        depth = row // self.encoding.size * self.encoding.block
        return (*lead[:-1], depth, lead[-1]) if self.transposed else (*lead, depth)

    @property
    def ndim(self) -> int:
        return self.blocks.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it is held in."""
        return self.blocks.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    # Parts that stay encoded

    def _of(self, blocks: np.ndarray) -> EncodedArray:
        return EncodedArray(_sealed(blocks), self.encoding, self.exact, self.transposed)

    @property
    def mT(self) -> EncodedArray:  # noqa: N802
        if self.ndim < 2:
            raise ValueError("matrix transpose with ndim < 2 is undefined")
        if None not in self._views:
            self._views[None] = EncodedArray(self.blocks, self.encoding, self.exact, not self.transposed)
        return self._views[None]

    @property
    def T(self) -> Any:  # noqa: N802
        if self.ndim > 2:
            return np.asarray(self).T
        return self.mT if self.ndim == 2 else self

    def transpose(self, *axes: Any) -> Any:
        return np.asarray(self).transpose(*axes) if axes else self.T

    @property
    def has_rows(self) -> bool:
        """Whether an index on the first axis picks whole blocks."""
        return self.ndim > 1 + self.transposed

    def take_rows(self, rows: Any) -> EncodedArray:
        """`q[rows]`, still encoded. A slice shares the blocks, and an array of indices copies those that it picks."""
        if not self.has_rows:
            raise InputError(f"the blocks of {self!r} lie along its first axis, so its rows cannot stay encoded")
        check_file(self.blocks)
        return self._of(self.blocks[rows if isinstance(rows, slice) else np.asarray(rows)])

    def part(self, index: Any) -> EncodedArray | None:
        """`q[index]` if that stays encoded: a run of rows, or a matrix of a stack."""
        if isinstance(index, slice) and self.has_rows and index.step in (None, 1):
            return self.take_rows(index)
        if isinstance(index, int | np.integer) and not isinstance(index, bool) and self.ndim > 2:
            blocks, number = self.blocks[index], int(index) % len(self)
            if number not in self._views:
                self._views[number] = self._of(blocks)
            return self._views[number]
        return None

    # Decoding

    def __getitem__(self, index: Any) -> Any:
        if (part := self.part(index)) is not None:
            return part
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        picks_rows = isinstance(first, slice) or np.asarray(first).dtype.kind in "iu"
        is_basic = all(x is None or x is ... or isinstance(x, slice) for x in rest)
        if not (self.has_rows and picks_rows and is_basic):
            return np.asarray(self)[index]
        check_file(self.blocks)
        rows = self._decoded(self.blocks[first])
        return rows[(slice(None),) * (rows.ndim - self.ndim + 1) + tuple(rest)] if rest else rows

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self))) if self.has_rows else iter(np.asarray(self))

    def _pieces(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of a matrix of bytes' rows, each with its weights."""
        check_file(self.blocks)
        step = max(1, PIECE * self.encoding.size // max(1, self.encoding.block * rows.shape[1]))
        for start in range(0, len(rows), step):
            yield slice(start, start + step), self.encoding.decode(rows[start : start + step])

    def _decoded(self, blocks: np.ndarray) -> np.ndarray:
        *lead, row = blocks.shape
        out = np.empty((math.prod(lead), row // self.encoding.size * self.encoding.block), np.float32)
        for rows, weights in self._pieces(blocks.reshape(len(out), row)):
            out[rows] = weights
        whole = out.reshape(*lead, out.shape[1])
        return whole.swapaxes(-1, -2) if self.transposed else whole

    def take(self, indices: Any, axis: int | None = None, **options: Any) -> Any:
        """As `np.take`. Along the first axis, only the rows that it picks are decoded."""
        return np.take(self, indices, axis=axis, **options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an encoded array cannot be seen as a NumPy array without decoding it into a new one")
        return self._decoded(self.blocks).astype(dtype or self.dtype, copy=False)

    def __getattr__(self, name: str) -> Any:
        if name not in DECODING_METHODS:
            raise AttributeError(f"an encoded array has no attribute {name!r}; np.asarray(q) gives a NumPy array")
        return lambda *args, **kwargs: getattr(np.asarray(self), name)(*args, **kwargs)

    # Products

    def dot(self, other: Any) -> Any:
        """As `np.dot`."""
        return np.dot(self, other)

    def _after(self, x: np.ndarray) -> np.ndarray:
        """`x @ self`, for a matrix."""
        if x.ndim == 0 or x.shape[-1] != len(self):
            raise ValueError(f"matmul: operands of shapes {x.shape} and {self.shape} do not fit")
        rows = x.reshape(math.prod(x.shape[:-1]), len(self))
        out = np.zeros((len(rows), self.shape[1]), np.result_type(x, self.dtype))
        for part, weights in self._pieces(self.blocks):
            if self.transposed:
                out[:, part] = rows @ weights.T
            else:
                out += rows[:, part] @ weights
        return out.reshape(*x.shape[:-1], self.shape[1])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(_is_foreign(x) for x in inputs):
            return NotImplemented
        written = (*kwargs.get("out", ()), *(inputs[:1] if method == "at" else ()))
        if any(isinstance(x, EncodedArray) for x in written):
            raise ValueError("an encoded array is read-only")
        if ufunc is np.matmul and method == "__call__" and not kwargs:
            return _matmul(*inputs)
        return getattr(ufunc, method)(*decoded(inputs), **decoded(kwargs))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, np.ndarray | EncodedArray) for kind in types):
            return NotImplemented
        if function in (np.shape, np.ndim, np.size, np.transpose) and len(args) == 1 and not kwargs:
            return self.T if function is np.transpose else getattr(self, function.__name__)
        if function is np.dot and len(args) == 2 and not kwargs and np.ndim(args[0]) and np.ndim(args[1]) in (1, 2):
            return _matmul(*args)
        if function is np.take and args[0] is self and (args[2:], kwargs) in (((0,), {}), ((), {"axis": 0})):
            if np.asarray(args[1]).dtype.kind in "iu":
                return np.asarray(self[np.asarray(args[1])])
        return function(*decoded(args), **decoded(kwargs))


def _sealed(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _is_foreign(x: Any) -> bool:
    """Whether `x` has rules of its own for NumPy's functions, as a value of a program that is being built does."""
    return hasattr(type(x), "__array_ufunc__") and not isinstance(x, np.ndarray | np.generic | EncodedArray)


def decoded(x: Any) -> Any:
    """`x`, with a NumPy array for each encoded one in its lists, tuples and dicts."""
    if isinstance(x, EncodedArray):
        return np.asarray(x)
    if type(x) in (list, tuple):
        return type(x)(decoded(item) for item in x)
    return {key: decoded(item) for key, item in x.items()} if type(x) is dict else x


def _matmul(a: Any, b: Any) -> Any:
    if isinstance(b, EncodedArray) and b.ndim == 2:
        return b._after(np.asarray(a))
    if isinstance(a, EncodedArray) and a.ndim == 2:
        b = np.asarray(b)
        return a.mT._after(b) if b.ndim < 2 else a.mT._after(b.swapaxes(-1, -2)).swapaxes(-1, -2)
    return np.matmul(decoded(a), decoded(b))
