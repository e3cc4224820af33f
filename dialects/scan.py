"""Running totals other than sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from xdsl.irdl import irdl_op_definition

from pir.dialects.base import CompositeOp, Setting, check_axis, common_dtype
from pir.dialects.elementwise import MaxOp, MinOp, MulOp
from pir.dialects.reduce import AlongAxisOp
from pir.dialects.sizes import Sizes, Spec
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.building.value import Value


@irdl_op_definition
class ScanOp(AlongAxisOp, CompositeOp):
    """The running total along `axis`, each element included. `combine` is "mul", "max" or "min"."""

    name = "pir.scan"
    COMBINERS = {"mul": MulOp, "max": MaxOp, "min": MinOp}
    combine: Setting[str] = Setting(str)

    def infer(self, s: Sizes, x: Spec) -> Spec:
        check_axis(self.axis, x.rank)
        if self.combine not in self.COMBINERS:
            raise VerifyError(f"combine {self.combine!r} is not one of {', '.join(self.COMBINERS)}")
        return Spec(x.shape, common_dtype("iuf" if self.combine == "mul" else "biuf", x))

    def expand(self, b: Builder, x: Value) -> Value:
        return scan_by(b, x, self.axis, lambda total, element: b.emit(self.COMBINERS[self.combine], total, element))


def scan_by(b: Builder, x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """The running `combine(total, element)` along `axis`, as a loop."""
    axis = b.axis(axis, x.rank)
    if x.shape[axis] in (0, 1):
        return x
    count = b.dim(x, axis)

    def step(i: Value, totals: Value) -> list[Value]:
        total, after = combine(b.index(totals, i - 1, axis), b.index(x, i, axis)), i + 1
        return [after < count, after, b.set_slice(totals, {axis: slice(i, after)}, b.unsqueeze(total, axis))]

    return b.loop(count > 1, [b.constant(1), x], step)[1]
