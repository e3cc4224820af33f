"""Which weights the matmuls read from packed panels.

Panels take the place of a weight that only matmuls read, and that they read whole and in one way. Any other, such as an
embedding that is also the output layer, would be held twice. It is read where it lies, unless it is small.
"""

from __future__ import annotations

import math
from collections import defaultdict

from xdsl.ir import SSAValue

from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import walk
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.executor.artifact import Literal
from pir.executor.compile.literals import Literals

SPARE_BYTES = 4 << 20
"""How much a program may spend on second copies."""


def weights_to_pack(module: Module, literals: Literals) -> set[Literal]:
    factors: defaultdict[str | int, dict[Literal, int]] = defaultdict(dict)
    read_plainly: set[str | int] = set()
    for op in walk(module.body):
        if isinstance(op, ConstantOp) or (isinstance(op, WeightOp) and not op.trainable):
            uses = _uses(op.result)
            if any(uses) or (uses and isinstance(op, WeightOp)):
                literal = literals.of(op)
                if any(uses):
                    factors[literal.source][literal] = math.prod(literal.layout.shape) * op.type.dtype.itemsize
                if not all(uses):
                    read_plainly.add(literal.source)
    chosen, spare = set[Literal](), SPARE_BYTES
    for source, excerpts in factors.items():
        nbytes = sum(excerpts.values())
        replaces = source not in read_plainly and nbytes == literals.nbytes(source, nbytes)
        if replaces or nbytes <= spare:
            chosen.update(excerpts)
            spare -= nbytes * (not replaces)
    return chosen


def _uses(value: SSAValue) -> list[bool]:
    """For each use, whether it is as the second factor of a matmul."""
    found = []
    for use in value.uses:
        if isinstance(user := use.operation, FusedOp):
            found += _uses(user.body.args[use.index])
        else:
            found.append(isinstance(user, MatMulOp) and use.index == 1)
    return found
