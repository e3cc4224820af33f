"""Arithmetic on complex tensors, and Fourier transforms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pir.compose import layout, linalg
from pir.compose.sizes import Size, along, is_number, move_axis
from pir.dialects.building.value import Value
from pir.dialects.fourier import FourierOp
from pir.dialects.math import Atan2Op, HypotOp
from pir.errors import LoadError
from pir.formats.torch import ops_create, ops_index, ops_numbers, ops_reduce, ops_shape, ops_view  # noqa: F401  (for their rules)
from pir.formats.torch.pairs import Complex, part_of
from pir.formats.torch.rules import COMPLEX_RULES, RULES, Call, Dims, Ints, Rule, Scalar, one_of, rule, scaled

_BY_PARTS = """
    alias detach contiguous resolve_conj resolve_neg view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze
    unsqueeze expand expand_as permute t numpy_T mT transpose movedim select slice narrow split split_with_sizes chunk
    unbind cat concat stack repeat flip roll index index_select gather slice_scatter select_scatter sum mean clone
    lift_fresh_copy _assert_tensor_metadata sym_size sym_numel
"""
"""The ops that treat the real parts and the imaginary ones alike."""


def _by_parts(real: Rule) -> Rule:
    def convert(n: Call, *values: Any) -> list[Any]:
        first, second = (real.apply(n, part_of(list(values), imaginary)) for imaginary in (False, True))
        return [Complex(x, y) if name and name.declared else x for x, y, name in zip(first, second, n.node.results)]  # noqa: B905

    return Rule(convert, False, real.shares, like=real)


COMPLEX_RULES.update({name: _by_parts(RULES[name]) for name in _BY_PARTS.split()})


def _complex_rule(names: str, view: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Enters a rule for nodes that take or give a complex tensor."""

    def enter(convert: Callable[..., Any]) -> Any:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), Rule(convert, False, (lambda x, y: True) if view else None)))
        return convert

    return enter


def _complex(n: Call, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x.astype(n.dtype)
    return Complex(n.cast(x), n.cast(0)) if isinstance(x, Value) else Complex(n.cast(x.real), n.cast(x.imag))


def _polar(n: Call, radius: Value, angle: Value, /) -> Complex:
    return Complex(radius * n.b.cos(angle), radius * n.b.sin(angle))


def _sum(n: Call, x: Any, y: Any, factor: Scalar) -> Complex:
    x, y = _complex(n, x), _complex(n, y).each(lambda part: scaled(part, factor))
    return Complex(x.real + y.real, x.imag + y.imag)


_complex_rule("view_as_real", view=True)(lambda n, x, /: x.joined())
_complex_rule("view_as_complex", view=True)(lambda n, x, /: Complex.of(x))
_complex_rule("real", view=True)(lambda n, x, /: x.real)
_complex_rule("imag", view=True)(lambda n, x, /: x.imag)
_complex_rule("complex")(lambda n, x, y, /: Complex(x, y))
_complex_rule("polar")(_polar)
_complex_rule("conj _conj conj_physical _conj_physical")(lambda n, x, /: x.conjugate())
_complex_rule("abs")(lambda n, x, /: n.b.emit(HypotOp, x.real, x.imag))
_complex_rule("angle")(lambda n, x, /: n.b.emit(Atan2Op, x.imag, x.real))
_complex_rule("exp")(lambda n, x, /: _polar(n, n.b.exp(x.real), x.imag))
_complex_rule("neg")(lambda n, x, /: x.each(lambda part: -part))
_complex_rule("add")(lambda n, x, y, /, alpha=1: _sum(n, x, y, alpha))
_complex_rule("sub")(lambda n, x, y, /, alpha=1: _sum(n, x, y, -alpha))
_complex_rule("mul")(lambda n, x, y, /: _complex(n, x).times(_complex(n, y)))
_complex_rule("matmul mm bmm")(lambda n, x, y, /: x.times(y, n.b.matmul))
_complex_rule("zeros empty")(lambda n, size, /: Complex(*[n.b.zeros(size, n.dtype)] * 2))
_complex_rule("copy")(lambda n, x, y, /: _complex(n, y).each(lambda part: ops_create.copy(n, x.real, part)))


@_complex_rule("to _to_copy type_as")
def converted(n: Call, x: Any, /, other: Any = None, copy: bool = False) -> Any:
    if n.declared.is_complex:
        return _complex(n, x)
    if n.declared.element == "bool" and isinstance(x, Complex):
        return (x.real != 0) | (x.imag != 0)
    return part_of(x, False)


@_complex_rule("div")
def divide(n: Call, x: Any, y: Any, /) -> Complex:
    y = _complex(n, y)
    size = n.b.emit(HypotOp, y.real, y.imag)
    return _complex(n, x).times(y.conjugate().each(lambda part: part / size)).each(lambda part: part / size)


@_complex_rule("einsum")
def einsum(n: Call, equation: str, operands: list[Any], /, path: Any = None) -> Complex:
    """One real product for each choice of parts. Each imaginary part in it turns it by a quarter."""
    if len(operands) > 6:
        raise LoadError("on complex tensors, it may have at most 6 operands")
    quarters = [n.cast(0)] * 4
    for choice in itertools.product((False, True), repeat=len(operands)):
        parts = [n.cast(part_of(x, imaginary)) for x, imaginary in zip(operands, choice, strict=True)]
        quarters[sum(choice) % 4] += linalg.einsum(n.b, equation, parts)
    return Complex(quarters[0] - quarters[2], quarters[1] - quarters[3])


@_complex_rule("constant_pad_nd")
def pad(n: Call, x: Complex, widths: list[Size], /, value: Any = 0) -> Complex:
    fill = _complex(n, value)
    return Complex(*(ops_shape.pad(n, part_of(x, i), widths, value=part_of(fill, i)) for i in (False, True)))


# Fourier transforms


def _transformed(n: Call, x: Value, axis: int, length: Size, inverse: bool) -> Value:
    """`x` has its parts, or only the real one, on its last axis."""
    moved = n.b.emit(FourierOp, move_axis(n.b, x, axis, -2), n.b.size_value(length), inverse=inverse)
    return move_axis(n.b, moved, -2, axis)


def _fourier(n: Call, x: Any, dims: Ints, lengths: Sequence[Size], inverse: bool, power: int, halved: bool) -> Any:
    """It divides by the count of elements to half of `power`. A `halved` spectrum lacks the last axis's mirror image."""
    b = n.b
    x = x.astype(n.dtype).joined() if isinstance(x, Complex) else n.cast(x)[..., None]
    *others, (last, length) = [(b.axis(dim, x.rank - 1), size) for dim, size in zip(dims, lengths, strict=True)]
    half = {last: slice(length // 2 + 1)}
    if not (halved and inverse):
        x = b.slice(_transformed(n, x, last, length, inverse), half if halved else {})
    for axis, size in others:
        x = _transformed(n, x, axis, size, inverse)
    if halved and inverse:  # a frequency stands for its mirror image too
        x = b.slice(x, half)
        frequency = along(b, b.arange(b.dims(x)[last]), last, x.rank)
        x = _transformed(n, b.where((frequency == 0) | (2 * frequency == length), x, 2 * x), last, length, inverse)
    if power:
        count = n.cast(math.prod(lengths))
        x = x / (count if power == 2 else b.sqrt(count))
    return x[..., 0] if halved and inverse else Complex.of(x)


def _sizes(n: Call, x: Any, dims: Ints) -> list[Size]:
    return [n.b.dims(part_of(x, False))[dim] for dim in dims]


@_complex_rule("_fft_r2c")
def real_to_complex(n: Call, x: Value, dims: Ints, power: int, onesided: bool, /) -> Any:
    return _fourier(n, x, dims, _sizes(n, x, dims), False, power, onesided)


@_complex_rule("_fft_c2c")
def complex_to_complex(n: Call, x: Complex, dims: Ints, power: int, forward: bool, /) -> Any:
    return _fourier(n, x, dims, _sizes(n, x, dims), not forward, power, False)


@_complex_rule("_fft_c2r")
def complex_to_real(n: Call, x: Complex, dims: Ints, power: int, length: Size, /) -> Any:
    return _fourier(n, x, dims, [*_sizes(n, x, dims[:-1]), length], True, power, True)


_TRANSFORMS = " ".join(f"fft_{kind}{axes}" for kind in ("fft", "ifft", "rfft", "irfft") for axes in ("", "2", "n"))


@rule("fft_irfft fft_irfft2 fft_irfftn")
@_complex_rule(_TRANSFORMS)
def transform(call: Call, x: Any, /, n: Size = None, s: Any = None, dim: Dims = None, norm: str | None = None) -> Any:
    op, given = call.node.op, [n] if n is not None else s
    inverse, halved = op.startswith("fft_i"), "rfft" in op
    count = {"t": 1, "2": 2}.get(op[-1]) or (len(given) if given else part_of(x, False).rank)
    dims = range(-count, 0) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    lengths = _sizes(call, x, dims)
    if inverse and halved:
        lengths[-1] = 2 * (lengths[-1] - 1)
    lengths = [own if is_number(size, -1) else size for own, size in zip(lengths, given or lengths, strict=True)]
    power = one_of({"backward": 2 * inverse, "ortho": 1, "forward": 2 * (not inverse)}, norm or "backward", "norm")
    return _fourier(call, x, dims, lengths, inverse, power, halved)


@rule("fft_fftshift fft_ifftshift", wide=False)
def shift(n: Call, x: Value, /, dim: Dims = None) -> Value:
    axes, sign = n.axes(x, dim), 1 if n.node.op == "fft_fftshift" else -1
    return n.numpy("roll", x, [sign * (n.b.dims(x)[axis] // 2) for axis in axes], axes)


COMPLEX_RULES.update({name: _by_parts(RULES[name]) for name in ("fft_fftshift", "fft_ifftshift")})


@rule("stft")
@_complex_rule("stft")
def stft(
    n: Call,
    x: Any,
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
) -> Any:
    b, width = n.b, win_length or n_fft
    real = not isinstance(x, Complex) and not isinstance(window, Complex)

    def framed(signal: Value) -> Value:
        signal = ops_shape.pad(n, signal, [n_fft // 2] * 2, pad_mode) if center else signal
        return ops_view.unfold(n, signal, -1, n_fft, hop_length or n_fft // 4)

    def centred(taper: Value) -> Value:
        return layout.pad(b, taper, [((n_fft - width) // 2, (n_fft - width + 1) // 2)])

    window = b.ones([width], n.dtype) if window is None else window
    if real:
        frames: Any = framed(x) * centred(window)
    else:
        x, window = (z if isinstance(z, Complex) else Complex(z, b.zeros_like(z)) for z in (x, window))
        frames = x.each(framed).times(window.each(centred))
    halved = real if onesided is None else onesided
    spectrum = _fourier(n, frames, [-1], [n_fft], False, int(normalized), halved).each(lambda part: part.mT)
    return spectrum if n.declared.is_complex else spectrum.joined()


@rule("hann_window hamming_window")
def taper(n: Call, length: Size, /, periodic: bool = True, alpha: float | None = None, beta: float = 0.46) -> Value:
    alpha, beta = (0.5, 0.5) if n.node.op == "hann_window" else (0.54 if alpha is None else alpha, beta)
    turns = n.b.arange(length) / n.b.maximum(length - int(not periodic), 1)
    return n.b.where(n.b.value(length) == 1, 1, alpha - beta * n.b.cos(math.tau * turns))
