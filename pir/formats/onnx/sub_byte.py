"""Tensors of 4-bit and 2-bit integers. A stored one stays packed, in the order that its product reads.

ONNX packs neighbours in row-major order. `pir.block_matmul` wants neighbours along the axis that it sums over, with
each row starting on a byte and no signs. So the bytes are rearranged once, as they are read, and only those are kept.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.compose.codes import Packed
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.onnx import proto
from pir.formats.onnx.tensors import SUB_BYTE, SubByte, shape_of


class Narrow(Value):
    """Bytes that the model declares to be of a `SubByte` type."""

    __slots__ = ("declared", "packed")

    def __init__(self, x: Value, declared: SubByte, packed: Packed | None = None) -> None:
        super().__init__(x.builder, x.ssa)
        self.declared, self.packed = declared, packed


def narrow_like(x: Value, source: Any) -> Value:
    """`x`, which is made of the elements of `source`, with its mark."""
    return Narrow(x, source.declared) if isinstance(source, Narrow) else x


def refuse_narrow(x: Any) -> None:
    if isinstance(x, Narrow):
        raise LoadError(f"the element type {x.declared.name} is not supported here; dequantise or cast it first")


def packing_of(x: Value) -> Packed | None:
    return x.packed if isinstance(x, Narrow) else None


def sub_byte_type(tensor: proto.Stored) -> SubByte | None:
    return SUB_BYTE.get(tensor.data_type) if isinstance(tensor, proto.Tensor) else None


def read_by_columns(model: proto.Model) -> set[str]:
    """The matrices that are dequantised, and then summed over their first axis by a product."""
    names: set[str] = set()
    flipped: set[str] = set()
    for node in reversed(list(proto.all_nodes(model))):
        if node.op_type in ("MatMul", "Gemm", "FusedMatMul", "FusedGemm"):
            transposed = {attribute.name for attribute in node.attributes if attribute.integer}
            for name, flag in zip(node.inputs, ("transA", "transB"), strict=False):
                (names if (flag in transposed) == (flag == "transA") else flipped).add(name)
        elif node.op_type in ("DequantizeLinear", "Identity", "Transpose"):
            targets = (flipped, names) if node.op_type == "Transpose" else (names, flipped)
            found = [not source.isdisjoint(node.outputs) for source in (names, flipped)]
            for target, reached in zip(targets, found, strict=True):
                target.update(node.inputs[:reached])
    return names


def _rows(tensor: proto.Tensor, by_columns: bool) -> tuple[list[int], bool]:
    shape = shape_of(tensor.dims) or [1]
    return shape, by_columns and len(shape) == 2


def _offset(kind: SubByte) -> int:
    return 1 << (kind.bits - 1) if kind.dtype.kind == "i" else 0


def repacked(tensor: proto.Tensor, stored: np.ndarray, by_columns: bool) -> np.ndarray:
    """The weight for a tensor whose bytes in the file are `stored`."""
    kind, (shape, by_columns) = SUB_BYTE[tensor.data_type], _rows(tensor, by_columns)
    shifts = range(0, 8, kind.bits)
    stored = stored ^ np.uint8(sum(_offset(kind) << shift for shift in shifts))
    if not by_columns and shape[-1] % len(shifts) == 0:
        return stored.reshape(*shape[:-1], shape[-1] // len(shifts))
    codes = np.stack([(stored >> shift) & ((1 << kind.bits) - 1) for shift in shifts], -1)
    codes = codes.reshape(-1)[: math.prod(shape)].reshape(shape)
    codes = codes.T if by_columns else codes
    result = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // len(shifts))), np.uint8)
    for position, shift in enumerate(shifts):
        part = codes[..., position :: len(shifts)]
        result[..., : part.shape[-1]] |= part << shift
    return result


def unpacking(b: Builder, tensor: proto.Tensor, weight: Value, by_columns: bool) -> Narrow:
    """The elements of a weight from `repacked`. The ops that unpack them are dropped unless something reads them."""
    kind, (shape, by_columns) = SUB_BYTE[tensor.data_type], _rows(tensor, by_columns)
    packed = Packed(weight.T if by_columns else weight, kind.bits, 0 if by_columns else len(shape) - 1, _offset(kind))
    codes = packed.codes(b, shape[packed.axis])
    return Narrow(codes, kind, packed) if shape_of(tensor.dims) else Narrow(codes.reshape(()), kind)
