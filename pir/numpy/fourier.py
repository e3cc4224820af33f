"""Fourier transforms, under the names of `np.fft` and of `scipy.fft`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.base.dtypes import complex_dtype, is_complex, is_half, is_inexact, part_dtype
from pir.compose import fourier
from pir.compose.sizes import Size, is_number, pick, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.types import F64
from pir.numpy.operands import as_value, of_rank, shape_of, size_of
from pir.numpy.shapes import roll
from pir.numpy.table import one_of, rule


def _transform(b: Builder, kind: fourier.Kind, x: Value, sizes: Any, axes: Any, norm: Any) -> Value:
    one_of(b, "norm", norm, None, *fourier.NORMS)
    if kind.takes_real and is_complex(x.dtype):
        raise b.error(f"this transform takes real numbers, not a {x.type}")
    if axes is None:
        axes = range(-len(sizes), 0) if sizes is not None else range(x.rank)
    axes = [b.axis(axis, of_rank(b, x, 1).rank) for axis in axes]
    if not axes or (sizes is not None and len(sizes) != len(axes)):
        raise b.error("a transform needs one axis or more, and `s` must have a length for each")
    if len(set(axes)) < len(axes):
        raise b.error("each axis may be transformed only once")
    lengths: list[Size] = []
    for axis, size in zip(axes, [None] * len(axes) if sizes is None else sizes, strict=True):
        length = b.dims(x)[axis]
        if size is not None:
            length = size
        elif kind.gives_real and axis == axes[-1]:
            length = 2 * (length - 1)
        lengths.append(require(b, length, length > 0, "a Fourier transform needs a length of 1 or more"))
    wide = complex_dtype(x.dtype if is_inexact(x.dtype) else F64)
    x = x.astype(wide if is_complex(x.dtype) else part_dtype(wide))
    return fourier.transform(b, kind, x, axes, lengths, norm or "backward")


def _on_axis(b: Builder, kind: fourier.Kind, x: Value, n: Any, axis: int, norm: Any) -> Value:
    return _transform(b, kind, x, None if n is None else [size_of(b, n)], [axis], norm)


def _on_axes(b: Builder, kind: fourier.Kind, x: Value, s: Any, axes: Any, norm: Any) -> Value:
    if axes is not None and not isinstance(axes, Sequence | np.ndarray):
        axes = [axes]
    if s is None:
        return _transform(b, kind, x, None, axes, norm)
    sizes = shape_of(b, s)
    for place, axis in zip(range(len(sizes)), range(-len(sizes), 0) if axes is None else axes, strict=False):
        if isinstance(sizes[place], Value) or is_number(sizes[place], -1):
            sizes[place] = pick(b, sizes[place] == -1, b.dims(x)[b.axis(axis, x.rank)], sizes[place])
    return _transform(b, kind, x, sizes, axes, norm)


def _no_halves(b: Builder, x: Value) -> Value:
    if is_half(x.dtype):
        raise b.error(f"np.fft takes no {x.dtype} on pir's values: cast it")
    return x


def _enter_line(name: str, kind: fourier.Kind) -> None:
    @rule(f"fft.{name}")
    def numpys(b: Builder, a: Value, n: Any = None, axis: int = -1, norm: Any = None) -> Value:
        return _on_axis(b, kind, _no_halves(b, a), n, axis, norm)

    @rule(name, home="scipy.fft")
    def scipys(
        b: Builder,
        x: Value,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
    ) -> Value:
        return _on_axis(b, kind, x, n, axis, norm)


def _enter_many(name: str, kind: fourier.Kind, usual: Axes) -> None:
    def numpys(b: Builder, a: Value, s: Any = None, axes: Any = usual, norm: Any = None) -> Value:
        return _on_axes(b, kind, _no_halves(b, a), s, axes, norm)

    @rule(name, home="scipy.fft")
    def scipys(
        b: Builder,
        x: Value,
        s: Any = None,
        axes: Any = usual,
        norm: Any = None,
        overwrite_x: Any = False,
        workers: Any = None,
    ) -> Value:
        return _on_axes(b, kind, x, s, axes, norm)

    if "hfft" not in name:
        rule(f"fft.{name}")(numpys)


for _name, _kind in fourier.KINDS.items():
    _enter_line(_name, _kind)
    _enter_many(f"{_name}2", _kind, (-2, -1))
    _enter_many(f"{_name}n", _kind, None)


def _frequencies(b: Builder, steps: Value, n: Size, d: Any) -> Value:
    span = as_value(b, n, F64) * as_value(b, d)
    return steps * (1 / b.check(span, span != 0, "ZeroDivisionError: the length or the spacing is 0"))


@rule("fft.fftfreq")
@rule("fftfreq", home="scipy.fft")
def _fftfreq(b: Builder, n: Any, d: Any = 1.0) -> Value:
    n = size_of(b, n)
    steps = b.arange(n)
    return _frequencies(b, b.where(2 * steps < n, steps, steps - n), n, d)


@rule("fft.rfftfreq")
@rule("rfftfreq", home="scipy.fft")
def _rfftfreq(b: Builder, n: Any, d: Any = 1.0) -> Value:
    n = size_of(b, n)
    return _frequencies(b, b.arange(n // 2 + 1), n, d)


def _enter_shift(name: str, direction: int) -> None:
    @rule(f"fft.{name}")
    @rule(name, home="scipy.fft")
    def shift(b: Builder, x: Value, axes: Axes = None) -> Value:
        listed = b.axes(axes, x.rank)
        return roll(b, x, [direction * (b.dims(x)[axis] // 2) for axis in listed], listed)


_enter_shift("fftshift", 1)
_enter_shift("ifftshift", -1)
