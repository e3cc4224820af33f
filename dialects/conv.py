"""Convolution, and its two adjoints. Tensors are [batch, channels, *spatial]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    var_operand_def,
)

from pir.dialects.base import Ints, Setting, common_dtype
from pir.dialects.gradient import Gradients
from pir.dialects.kernel import Array, Kernel
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.types import AnyTensor, SizeTensor
from pir.dialects.window import Key, Window, WindowOp
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.value import Value
    from pir.dialects.gradient_builder import GradientBuilder


class ConvolutionOp(WindowOp):
    """Relates an image [n, c, ...], filters [f, c / groups, *window] and features [n, f, ...]."""

    groups: Setting[int] = Setting(int, 1)

    def features_spec(self, s: Sizes, image: Spec, filters: Spec) -> Spec:
        return Spec(self.features_shape(s, image, filters), common_dtype("iuf", image, filters))

    def features_shape(self, s: Sizes, image: Spec, filters: Spec) -> tuple[Size, ...]:
        window = self.window(image, filters.shape[2:])
        if self.groups < 1:
            raise VerifyError("groups must be positive")
        problem = (
            "an input of shape {} does not suit filters of shape {} in {} groups",
            image.shape,
            filters.shape,
            self.groups,
        )
        s.same(image.shape[1], filters.shape[1] * self.groups, *problem)
        s.require(filters.shape[0] % self.groups == 0, *problem)
        return (image.shape[0], filters.shape[0], *window.output_sizes(s, image.shape[2:]))

    def require_features(self, s: Sizes, image: Spec, filters: Spec, features: Spec) -> None:
        wanted = self.features_spec(s, image, filters)
        common_dtype("iuf", wanted, features)
        problem = ("the convolution gives shape {}, not {}", wanted.shape, features.shape)
        s.require(wanted.rank == features.rank, *problem)
        for a, b in zip(wanted.shape, features.shape, strict=True):
            s.same(a, b, *problem)

    def to_features(self, b: GradientBuilder, image: Value, filters: Value) -> Value:
        return self._related(b, ConvOp, image, filters)

    def to_image(self, b: GradientBuilder, features: Value, filters: Value, like: Value) -> Value:
        return self._related(b, ConvTransposeOp, features, filters, *b.dims(like)[2:])

    def to_filters(self, b: GradientBuilder, image: Value, features: Value, like: Value) -> Value:
        return self._related(b, ConvFiltersOp, image, features, kernel=like.shape[2:])

    def _related(self, b: GradientBuilder, cls: type[ConvolutionOp], *operands: Any, **settings: Any) -> Value:
        return b.emit(cls, *operands, **{key: getattr(self, key) for key in ConvolutionOp.SETTINGS}, **settings)


def _operations(filters: Spec, features: Spec) -> Size:
    return 2 * math.prod(features.shape) * math.prod(filters.shape[1:])


class _Columns:
    """The im2col matrix of a convolution, a bounded piece at a time: some images, or some rows of one."""

    def __init__(self, k: Kernel, op: ConvolutionOp, image: Array, filters: Array, features: Array) -> None:
        self.k, self.groups, self.image, self.features = k, op.groups, image, features
        self.window: Window = op.window(image, filters.shape[2:])
        self.dtype = wide_dtype(image.dtype)
        self.taps = math.prod(self.window.kernel)
        batch, count, height, *rest = features.shape
        row = math.prod(rest) * (image.shape[1] * self.taps + count)
        rows = max(1, k.chunk_bytes // (row * self.dtype.itemsize))
        self.images, self.rows = min(batch, max(1, rows // height)), min(rows, height)
        self.storage = k.scratch((self.images * self.rows * row,), self.dtype)
        self.filter_shape = (op.groups, count // op.groups, filters.shape[1] * self.taps)

    def pieces(self) -> Iterator[tuple[Array, Array, Array, Array, list[tuple[int, Key, Key]]]]:
        """Each piece's images and features, scratch for its columns and for its features, and its taps."""
        for n in range(0, len(self.features), self.images):
            for row in range(0, self.features.shape[2], self.rows):
                images = self.image[n : n + self.images]
                features = self.features[n : n + self.images, :, row : row + self.rows]
                shape = (*images.shape[:2], self.taps, *features.shape[2:])
                size = math.prod(shape)
                columns = self.storage[:size].reshape(shape)
                staged = self.storage[size : size + features.size].reshape(features.shape)
                yield (
                    images,
                    features,
                    columns,
                    staged,
                    list(self.window.taps(images.shape[2:], features.shape[2:], row)),
                )

    def fill(self, columns: Array, images: Array, taps: list[tuple[int, Key, Key]]) -> None:
        if any(self.window.before + self.window.after):
            columns.fill(0)
        for tap, source, target in taps:
            self.k.xp.copyto(columns[:, :, tap][target], images[source])

    def matrices(self, x: Array, spatial_rank: int) -> Array:
        return x.reshape(len(x), self.groups, -1, math.prod(x.shape[-spatial_rank:]))


@irdl_op_definition
class ConvOp(ConvolutionOp):
    """Cross-correlates an image with filters, as convolution layers do."""

    name = "pir.conv"
    image = operand_def(AnyTensor)
    filters = operand_def(AnyTensor)

    def infer(self, s: Sizes, image: Spec, filters: Spec) -> Spec:
        return self.features_spec(s, image, filters)

    def operations(self, out: Spec, image: Spec, filters: Spec) -> Size:
        return _operations(filters, out)

    def compute(self, k: Kernel, out: Array, image: Array, filters: Array) -> None:
        if not (out.size and filters.size):
            out.fill(0)
            return
        c, rank = _Columns(k, self, image, filters, out), out.ndim - 2
        weights = k.contiguous(filters, c.dtype).reshape(c.filter_shape)
        for images, features, columns, staged, taps in c.pieces():
            c.fill(columns, images, taps)
            k.matmul(weights, c.matrices(columns, rank), c.matrices(staged, rank))
            k.xp.copyto(features, staged, casting="same_kind")

    def vjp(self, b: GradientBuilder, g: Value, out: Value, image: Value, filters: Value) -> Gradients:
        of_filters = self.to_filters(
            b, image, g, filters
        )  # first, so that the image is free before its gradient is made
        return [self.to_image(b, g, filters, image), of_filters]


@irdl_op_definition
class ConvTransposeOp(ConvolutionOp):
    """From features and filters to an image whose spatial sizes are given: the adjoint of `pir.conv` in its image."""

    name = "pir.conv_transpose"
    features = operand_def(AnyTensor)
    filters = operand_def(AnyTensor)
    sizes = var_operand_def(SizeTensor)

    def infer(self, s: Sizes, features: Spec, filters: Spec, *sizes: Size) -> Spec:
        if not features.rank == filters.rank == 2 + len(sizes):
            raise VerifyError("needs two operands of one rank, and a size for each spatial axis")
        for size in sizes:
            s.require(size >= 0, "the sizes {} must not be negative", sizes)
        image = Spec((features.shape[0], filters.shape[1] * self.groups, *sizes), features.dtype)
        self.require_features(s, image, filters, features)
        return image

    def operations(self, out: Spec, features: Spec, filters: Spec, *sizes: Size) -> Size:
        return _operations(filters, features)

    def compute(self, k: Kernel, out: Array, features: Array, filters: Array, *sizes: int) -> None:
        out.fill(0)
        if not (out.size and features.size):
            return
        c, rank = _Columns(k, self, out, filters, features), out.ndim - 2
        weights = k.contiguous(filters, c.dtype).reshape(c.filter_shape).swapaxes(1, 2)
        for images, part, columns, staged, taps in c.pieces():
            k.xp.copyto(staged, part)
            k.matmul(weights, c.matrices(staged, rank), c.matrices(columns, rank))
            for tap, source, target in taps:
                k.xp.add(images[source], columns[:, :, tap][target], out=images[source], casting="same_kind")

    def vjp(
        self, b: GradientBuilder, g: Value, out: Value, features: Value, filters: Value, *sizes: Value
    ) -> Gradients:
        of_filters = self.to_filters(b, g, features, filters)
        return [self.to_features(b, g, filters), of_filters]


@irdl_op_definition
class ConvFiltersOp(ConvolutionOp):
    """From an image and features to filters of window size `kernel`: the adjoint of `pir.conv` in its filters."""

    name = "pir.conv_filters"
    image = operand_def(AnyTensor)
    features = operand_def(AnyTensor)
    kernel: Setting[Ints] = Setting(Ints)

    def infer(self, s: Sizes, image: Spec, features: Spec) -> Spec:
        if min(image.rank, features.rank) < 3 or self.groups < 1:
            raise VerifyError("needs operands of rank 3 or more, and a positive number of groups")
        filters = Spec((features.shape[1], image.shape[1] // self.groups, *self.kernel), image.dtype)
        self.require_features(s, image, filters, features)
        return filters

    def operations(self, out: Spec, image: Spec, features: Spec) -> Size:
        return _operations(out, features)

    def compute(self, k: Kernel, out: Array, image: Array, features: Array) -> None:
        out.fill(0)
        if not (out.size and features.size):
            return
        c, rank = _Columns(k, self, image, out, features), out.ndim - 2
        total, product = out.reshape(c.filter_shape), k.scratch(c.filter_shape, c.dtype)
        for images, part, columns, staged, taps in c.pieces():
            c.fill(columns, images, taps)
            k.xp.copyto(staged, part)
            for a, b in zip(c.matrices(staged, rank), c.matrices(columns, rank), strict=True):
                k.matmul(a, b.swapaxes(1, 2), product)
                k.xp.add(total, product, out=total, casting="same_kind")

    def vjp(self, b: GradientBuilder, g: Value, out: Value, image: Value, features: Value) -> Gradients:
        return [self.to_image(b, features, g, image), self.to_features(b, image, g)]
