"""Weight decay leaves some trained layers full of subnormal numbers, which many CPUs multiply 100 times more slowly."""

from __future__ import annotations

import numpy as np

from pir.dialects.builder import Builder
from pir.dialects.control import walk
from pir.dialects.conv import ConvOp, ConvTransposeOp
from pir.dialects.elementwise import AddOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.types import F32, tensor_type
from pir.passes.base import ProgramPass

PRODUCTS = ConvOp, ConvTransposeOp, MatMulOp
SAMPLES = 2048
"""This many elements of a weight are looked at."""
SMALLEST_NORMAL, ORDINARY = 2.0**-126, 2.0**-20


class FlushSubnormalsPass(ProgramPass):
    """Takes the subnormal numbers in a product's float32 weight and bias for zero, beside others 2^100 times as large."""

    name = "pir-flush-subnormals"

    def run(self, module: Module) -> None:
        b = Builder(module)
        for op in walk(module.body):
            is_bias = isinstance(op, AddOp) and isinstance(op.operands[0].owner, PRODUCTS)
            if (is_bias or isinstance(op, PRODUCTS)) and tensor_type(op.result).dtype == F32:
                weights = b.known(b.wrap(op.operands)[1])
                if weights is not None and weights.size and _is_slowed(weights):
                    with b.ahead_of(op):
                        op.operands[1] = b.constant(np.where(abs(weights) < SMALLEST_NORMAL, 0, weights)).ssa


def _is_slowed(weights: np.ndarray) -> bool:
    """The flushed weight is a second copy, which a few stray numbers are not worth."""
    sample = abs(weights.flat[np.arange(SAMPLES) * 2_654_435_761 % weights.size])
    return bool(np.count_nonzero((sample > 0) & (sample < SMALLEST_NORMAL)) > 2 and sample.max() >= ORDINARY)
