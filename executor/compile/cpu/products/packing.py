"""Which weights the matmuls read from packed panels.

Panels take the place of a weight that only matmuls read, and that they read whole and in one way. Any other, such as an
embedding that is also the output layer, would be held twice. It is read where it lies, unless it is small. Codes
and integers cannot be read like that, so there it is the embedding that looks its rows up in the panels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import walk
from pir.dialects.index import GatherOp
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.quantised import BlockMatMulOp, IntegerMatMulOp, WideningMatMulOp
from pir.dialects.sizes import dense_strides
from pir.dialects.types import F32
from pir.executor.artifact import Literal
from pir.executor.compile.cpu.products.gemm import panel_width
from pir.executor.compile.cpu.products.panels import panels_for
from pir.executor.compile.literals import Literals
from pir.weights.layout import Excerpt
from pir.weights.panels import Panels

SPARE_BYTES = 4 << 20
"""How much a program may spend on second copies."""


def weights_to_pack(module: Module, literals: Literals) -> set[Literal]:
    factors: defaultdict[str | int, dict[Literal, int]] = defaultdict(dict)
    read_plainly: set[str | int] = set()
    for op in walk(module.body):
        if isinstance(op, ConstantOp) or (isinstance(op, WeightOp) and not op.trainable):
            uses = [index == 1 and isinstance(user, MatMulOp | WideningMatMulOp) for user, index in _uses(op.result)]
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


def rows_in_panels(module: Module, literals: Literals) -> dict[str | int, Panels]:
    """The weights that a product reads in panels whose columns are their rows, and that are otherwise only looked up."""
    found: defaultdict[str | int, set[Panels | None]] = defaultdict(set)
    tables: defaultdict[str | int, set[Excerpt]] = defaultdict(set)
    for op in walk(module.body):
        if isinstance(op, WeightOp) and not op.trainable and any(isinstance(u, _READERS) for u, _ in _uses(op.result)):
            literal = literals.of(op)
            assert isinstance(excerpt := literal.layout, Excerpt)
            for user, index in _uses(op.result):
                if isinstance(user, GatherOp) and (user.axis, index, len(user.operands)) == (0, 0, 2):
                    tables[literal.source].add(excerpt)
                else:
                    found[literal.source].add(_panels(user, index, literal, op.type.dtype.itemsize))
    only = {source: panels.pop() for source, panels in found.items() if len(panels) == 1 and source in tables}
    return {source: x for source, x in only.items() if x and all(_are_rows(table, x) for table in tables[source])}


_READERS = (GatherOp, BlockMatMulOp, IntegerMatMulOp)


def _panels(user: Operation, index: int, literal: Literal, itemsize: int) -> Panels | None:
    """Those in which a product of codes or integers reads this operand."""
    assert isinstance(x := literal.layout, Excerpt)
    if isinstance(user, BlockMatMulOp) and index and len(x.shape) > 1:
        literal = literal._replace(layout=Excerpt(x.offset, *((*t[1:], t[0]) for t in (x.shape, x.strides))))
    elif not (isinstance(user, IntegerMatMulOp) and index == 1 and len(x.shape) == 2):
        return None
    return panels_for(literal, itemsize, 0, panel_width(F32), 4 if index == 1 else 1)


def _are_rows(table: Excerpt, panels: Panels) -> bool:
    def dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True))

    offset, (*depth, rows), (*strides, step) = panels.excerpt
    same = (offset, rows, math.prod(depth)) == (table.offset, table.shape[0], math.prod(table.shape[1:]))
    return same and depth[-1] % panels.group == 0 and dense(*table[1:]) and dense((rows, *depth), (step, *strides))


def _uses(value: SSAValue) -> list[tuple[Operation, int]]:
    """Each op that reads it, inside fused kernels too, and as which operand."""
    found = []
    for use in value.uses:
        if isinstance(user := use.operation, FusedOp):
            found += _uses(user.body.args[use.index])
        else:
            found.append((user, use.index))
    return found
