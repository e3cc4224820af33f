"""`pir.quantise`: an array of floats, as blocks of an encoding."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.errors import InputError
from pir.weights.encoded import EncodedArray
from pir.weights.encodings import ENCODINGS, Encoding, encoding_named
from pir.weights.fitting import Fitter, OutOfReachError
from pir.weights.paging import check_file, release

PIECE = 1 << 16
"""How many weights are searched at a time. A few float32 arrays of this size should fit in the second-level cache."""

_fitter = functools.cache(Fitter)


def quantise(array: Any, type: str, exact: bool = False) -> EncodedArray:
    """`array` in the blocks of a GGUF type, which lie along its last axis: so a matrix should be `[outputs, inputs]`.

    `type` is one of "q8_0", "q4_0", "q4_1", "q5_0", "q5_1" and "iq4_nl", whose blocks have 32 weights, or of "q4_k",
    "q5_k" and "q6_k", whose blocks have 256. `array` may have any real dtype, or be quantised already. It is read a piece
    at a time, so a mapped tensor is never held whole in float32.

    The result is what `load_weights` gives for such a tensor: `x @ q.T`, `q[ids]` and `np.asarray(q)` give float32. A
    compiled product with it may round `x` to bytes, unless `exact` is set.

    Raises `InputError` if the rows are not whole blocks, or a weight is not finite or is too large for the type.
    """
    encoding = encoding_named(type.lower() if isinstance(type, str) else type)
    if not isinstance(array, EncodedArray) or array.transposed:
        array = _as_real(array)
    elif array.encoding is encoding:
        return EncodedArray(array.blocks, encoding, exact)
    _check_shape(array.shape, encoding)

    stored = array.blocks if isinstance(array, EncodedArray) else array
    check_file(stored)
    blocks, done = np.empty((array.size // encoding.block, encoding.size), np.uint8), 0
    with np.errstate(under="ignore", over="ignore"):
        for piece in _pieces(array):
            weights = piece.astype(np.float32, copy=False)
            try:
                if not (is_finite := np.isfinite(weights)).all():
                    raise _refusal(array.shape, encoding, done, piece, int(is_finite.argmin()))
                fitted = _fitter(encoding).blocks(weights)
            except OutOfReachError as error:
                first = error.args[0] * encoding.run
                index = first + int(np.abs(weights[first : first + encoding.run]).argmax())
                raise _refusal(array.shape, encoding, done, piece, index) from None
            blocks[done : done + len(fitted)] = fitted
            done += len(fitted)
    release(stored)
    check_file(stored)
    blocks.flags.writeable = False
    *lead, inputs = array.shape
    return EncodedArray(blocks.reshape(*lead, inputs // encoding.block * encoding.size), encoding, exact)


def _as_real(array: Any) -> np.ndarray:
    try:
        real = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"quantise needs an array, and NumPy cannot make one of this {type(array).__name__}: {error}"
        ) from None
    if kind_of(real.dtype) not in "fiu":
        found = real.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise InputError(f"quantise needs an array of real numbers, found {found}")
    return real


def _check_shape(shape: tuple[int, ...], encoding: Encoding) -> None:
    if not shape:
        raise InputError("quantise needs an array with at least one axis, found a scalar")
    if shape[-1] % encoding.block:
        fitting = [row.name for row in ENCODINGS.values() if shape[-1] % row.block == 0]
        raise InputError(
            f"{encoding.name} needs a last axis that is a multiple of {encoding.block}, found the shape {list(shape)}; "
            + (f"these types fit it: {', '.join(fitting)}" if fitting else "no type fits it, so keep it in floats")
        )


def _pieces(array: Any) -> Iterator[np.ndarray]:
    """The weights in row-major order, as vectors of whole blocks."""
    if array.size == 0:
        return
    if isinstance(array, EncodedArray):
        blocks, count = array.blocks.reshape(-1, array.encoding.size), PIECE // array.encoding.block
        for start in range(0, len(blocks), count):
            yield array.encoding.decode(blocks[start : start + count]).reshape(-1)
    elif array.ndim == 1 or array.flags.c_contiguous:
        flat = array.reshape(-1)
        for start in range(0, len(flat), PIECE):
            yield flat[start : start + PIECE]
    elif count := PIECE // array[0].size:
        for start in range(0, len(array), count):
            yield array[start : start + count].reshape(-1)
    else:
        for part in array:
            yield from _pieces(part)


def _refusal(shape: tuple[int, ...], encoding: Encoding, blocks: int, piece: np.ndarray, index: int) -> InputError:
    """For a weight of the piece that comes after so many blocks."""
    place, value = [int(i) for i in np.unravel_index(blocks * encoding.block + index, shape)], float(piece[index])
    cause = "which is too large for its float16 scales" if np.isfinite(value) else "and it holds only finite numbers"
    return InputError(f"cannot quantise to {encoding.name}: the element at {place} is {value:g}, {cause}")
