"""Fourier transforms, and their windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir.base.dtypes import complex_dtype, is_complex, part_dtype
from pir.compose import fourier, layout
from pir.compose.sizes import Size, is_number
from pir.dialects.building.value import Value
from pir.dialects.complex import ToPairsOp
from pir.formats.torch import ops_shape, ops_view
from pir.formats.torch.rules import Call, Dims, Ints, one_of, rule


def _transform(n: Call, kind: fourier.Kind, x: Value, dims: Ints, lengths: Sequence[Size], norm: str) -> Value:
    x = x.astype(complex_dtype(n.dtype) if is_complex(x.dtype) else part_dtype(n.dtype))
    return fourier.transform(n.b, kind, x, [n.b.axis(dim, x.rank) for dim in dims], lengths, norm)


def _sizes(n: Call, x: Value, dims: Ints) -> list[Size]:
    return [n.b.dims(x)[dim] for dim in dims]


def _norm(power: int, inverse: bool) -> str:
    """For a transform that divides by the count of elements to half of `power`."""
    return fourier.NORMS[2 - power if inverse else power]


@rule("_fft_r2c")
def real_to_complex(n: Call, x: Value, dims: Ints, power: int, onesided: bool, /) -> Value:
    return _transform(n, fourier.Kind(False, takes_real=onesided), x, dims, _sizes(n, x, dims), _norm(power, False))


@rule("_fft_c2c")
def complex_to_complex(n: Call, x: Value, dims: Ints, power: int, forward: bool, /) -> Value:
    return _transform(n, fourier.Kind(not forward), x, dims, _sizes(n, x, dims), _norm(power, not forward))


@rule("_fft_c2r")
def complex_to_real(n: Call, x: Value, dims: Ints, power: int, length: Size, /) -> Value:
    lengths = [*_sizes(n, x, dims[:-1]), length]
    return _transform(n, fourier.Kind(True, gives_real=True), x, dims, lengths, _norm(power, True))


@rule(" ".join(f"fft_{name}{axes}" for name in fourier.KINDS for axes in ("", "2", "n")))
def transform(
    call: Call, x: Value, /, n: Size = None, s: Any = None, dim: Dims = None, norm: str | None = None
) -> Value:
    op, given = call.node.op, [n] if n is not None else s
    kind = fourier.KINDS[op.removeprefix("fft_").rstrip("2n")]
    count = {"t": 1, "2": 2}.get(op[-1]) or (len(given) if given else x.rank)
    dims = range(-count, 0) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    lengths = _sizes(call, x, dims)
    if kind.gives_real:
        lengths[-1] = 2 * (lengths[-1] - 1)
    lengths = [own if is_number(size, -1) else size for own, size in zip(lengths, given or lengths, strict=True)]
    return _transform(
        call, kind, x, dims, lengths, one_of({how: how for how in fourier.NORMS}, norm or "backward", "norm")
    )


@rule("fft_fftshift fft_ifftshift", wide=False)
def shift(n: Call, x: Value, /, dim: Dims = None) -> Value:
    axes, sign = n.axes(x, dim), 1 if n.node.op == "fft_fftshift" else -1
    return n.numpy("roll", x, [sign * (n.b.dims(x)[axis] // 2) for axis in axes], axes)


@rule("stft")
def stft(
    n: Call,
    x: Value,
    n_fft: int,
    /,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = False,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Value:
    b, width = n.b, win_length or n_fft
    window = b.ones([width], x.dtype) if window is None else window
    x = ops_shape.pad(n, x, [n_fft // 2] * 2, pad_mode) if center else x
    frames = ops_view.unfold(n, x, -1, n_fft, hop_length or n_fft // 4)
    frames = frames * layout.pad(b, window, [((n_fft - width) // 2, (n_fft - width + 1) // 2)])
    kind = fourier.Kind(False, takes_real=not is_complex(frames.dtype) if onesided is None else onesided)
    spectrum = _transform(n, kind, frames, [-1], [n_fft], _norm(int(normalized), False)).mT
    return spectrum if n.declared.is_complex else b.emit(ToPairsOp, spectrum)


@rule("hann_window hamming_window")
def taper(n: Call, length: Size, /, periodic: bool = True, alpha: float | None = None, beta: float = 0.46) -> Value:
    alpha, beta = (0.5, 0.5) if n.node.op == "hann_window" else (0.54 if alpha is None else alpha, beta)
    turns = n.b.arange(length) / n.b.maximum(length - int(not periodic), 1)
    return n.b.where(n.b.value(length) == 1, 1, alpha - beta * n.b.cos(math.tau * turns))
