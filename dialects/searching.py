"""Finding values in a sorted table."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xdsl.irdl import irdl_op_definition, operand_def

from pir.dialects.base import CompositeOp, Setting, common_dtype
from pir.dialects.sizes import Sizes, Spec
from pir.dialects.types import I64, AnyTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value


@irdl_op_definition
class SearchOp(CompositeOp):
    """How many entries of a rising vector are below each element of `x`, or with `right` not above it.

    With `nan_last`, NaN is the largest number. Without, no comparison with it stops the search.
    """

    name = "pir.search"
    table = operand_def(AnyTensor)
    x = operand_def(AnyTensor)
    right: Setting[bool] = Setting(bool, False)
    nan_last: Setting[bool] = Setting(bool, False)

    def infer(self, s: Sizes, table: Spec, x: Spec) -> Spec:
        common_dtype("biuf", table, x)
        if table.rank != 1:
            raise VerifyError(f"the table must be a vector, found rank {table.rank}")
        return Spec(x.shape, I64)

    def expand(self, b: Builder, table: Value, x: Value) -> Value:
        return by_halving(b, table, x, self.right, self.nan_last)


def by_halving(b: Builder, table: Value, x: Value, right: bool, nan_last: bool) -> Value:
    """A binary search of all of `x` at once. The table's leading axes, if it has any, are those of `x`."""
    length, others = b.dim(table, -1), [[i for i in range(x.rank) if i != own] for own in range(x.rank)]
    rows = [b.unsqueeze(b.arange(size), others[axis]) for axis, size in enumerate(b.dims(table)[:-1])]
    bits = ((length >> b.arange(63)) > 0).sum()

    def trip(left: Value, passed: Value) -> list[Value]:
        further = passed + (1 << (left - 1))
        entry = b.gather(table, [*rows, b.minimum(further, length) - 1])
        stops = entry > x if right else entry >= x
        if nan_last:
            stops |= (entry != entry) & (x == x) if right else entry != entry
        return [left > 1, left - 1, b.where((further <= length) & ~stops, further, passed)]

    return b.loop(bits > 0, [bits, b.zeros(b.dims(x), I64)], trip)[1]
