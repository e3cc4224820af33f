"""Products with bytes, and torchao's affine quantisation. The pass in `scaled_bytes.py` keeps such weights in bytes."""

from __future__ import annotations

from typing import Any

from pir.base.dtypes import is_half
from pir.compose.codes import is_constant
from pir.compose.quantised import integer_matmul
from pir.dialects.base import ViewOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.elementwise import CastOp, MulOp, SubOp
from pir.dialects.quantised import I8, U8
from pir.dialects.types import F32
from pir.errors import LoadError
from pir.formats.torch.rules import Call, rule


@rule("_weight_int8pack_mm")
def weight_int8_product(n: Call, x: Value, codes: Value, scales: Value, /) -> Value:
    return (x @ codes.T.astype(x.dtype)) * scales


@rule("_int_mm")
def integer_product(n: Call, x: Value, y: Value, /) -> Value:
    return integer_matmul(n.b, (x, None), (y, None))


@rule("torchao.dequantize_affine.default")
def dequantise(
    n: Call,
    codes: Value,
    block: list[int],
    scale: Value,
    zero: Value | None,
    /,
    input_dtype: Any = None,
    quant_min: Any = None,
    quant_max: Any = None,
    output_dtype: Any = None,
) -> Value:
    """Each block, of the shape `block`, has one scale and one zero point."""
    sizes, split, table = n.b.dims(codes), [], []
    if len(block) != codes.rank:
        raise LoadError(f"blocks of shape {block} do not suit a {codes.type}")
    for size, step in zip(sizes, block, strict=True):
        if isinstance(step, int) and step == 1:
            split.append(size)
            table.append(size)
        else:
            split += [size // step, step]
            table += [size // step, 1]
    numbers = codes.reshape(split).astype(F32)
    if zero is not None:
        numbers = numbers - zero.reshape(table).astype(F32)
    return (numbers * scale.reshape(table)).reshape(sizes)


def unrounded(b: Builder, weight: Value) -> Value:
    """A weight that is decoded from bytes to 16-bit floats, without that rounding, which would need it whole."""
    return _in_float32(b, weight) if _is_decoded(weight) and is_constant(weight) else weight


def _is_decoded(x: Value) -> bool:
    if isinstance(x.op, MulOp):
        return _is_decoded(x.source(0)) or _is_decoded(x.source(1))
    if isinstance(x.op, CastOp) and x.source(0).dtype in (I8, U8):
        return x.dtype == F32 or is_half(x.dtype)
    return isinstance(x.op, ViewOp | CastOp | SubOp) and _is_decoded(x.source(0))


def _in_float32(b: Builder, x: Value) -> Value:
    if isinstance(x.op, CastOp) and (x.dtype == F32 or is_half(x.dtype)):
        return _in_float32(b, x.source(0))
    if isinstance(x.op, ViewOp) and _is_decoded(x):
        return b.emit(type(x.op), _in_float32(b, x.source(0)), *b.wrap(x.op.operands[1:]), **x.op.settings)
    if isinstance(x.op, MulOp | SubOp) and _is_decoded(x):
        return b.emit(type(x.op), *(_in_float32(b, x.source(i)) for i in range(2)))
    return x.astype(F32)
