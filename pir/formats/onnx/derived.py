"""Shape arithmetic on a value of uncertain rank.

    s = x.squeeze(-1)        one of two ranks, so `Shape(s)` has one of two lengths
    zeros_like(s)            ConstantOfShape(Shape(s)), which needs that length

It is noted how such integers were made. A node that needs to know more of them is built once for each rank of `s`,
and makes them again there, where they have a static length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.onnx.branches import Branches, is_unranked
from pir.formats.onnx.precision import like

Build = Callable[[Sequence[Any]], Sequence[Any]]
"""Converts one node, given its inputs."""


class OpenLengthError(LoadError):
    """The rank of a node's result depends on the length of an input, which is not static."""


class Step(NamedTuple):
    build: Build
    inputs: Sequence[Any]
    output: int
    roots: dict[SSAValue, Value]
    """The values of uncertain rank that the result comes from."""


class Derived:
    def __init__(self, branches: Branches) -> None:
        self.branches = branches
        self._steps: dict[SSAValue, Step] = {}

    def results(self, build: Build, inputs: Sequence[Any]) -> Sequence[Any]:
        """`build(inputs)`, for a node that gives the same each time."""
        values = [x for x in inputs if isinstance(x, Value)]
        roots = {ssa: root for x in values if x.ssa in self._steps for ssa, root in self._steps[x.ssa].roots.items()}
        try:
            results = build(inputs)
        except OpenLengthError:
            if not roots:
                raise
            results = self._for_each_rank(build, inputs, roots)
        else:
            if roots and any(is_unranked(x) and not self.branches.candidates(x) for x in results):
                results = self._for_each_rank(build, inputs, roots)
        roots |= {x.ssa: x for x in values if is_unranked(x) and self.branches.candidates(x)}
        for index, x in enumerate(results if roots else ()):
            if _may_hold_sizes(x) and all(x.ssa is not y.ssa for y in values):
                self._steps.setdefault(x.ssa, Step(build, inputs, index, roots))
        return results

    def _for_each_rank(self, build: Build, inputs: Sequence[Any], roots: dict[SSAValue, Value]) -> Sequence[Any]:
        def refined(*ranked: Value) -> Sequence[Any]:
            made = dict(zip(roots, ranked, strict=True))

            def again(x: Any) -> Any:
                if isinstance(x, Value) and x.ssa not in made and (step := self._steps.get(x.ssa)):
                    made[x.ssa] = step.build([again(y) for y in step.inputs])[step.output]
                return like(made[x.ssa], x) if isinstance(x, Value) and x.ssa in made else x

            return build([again(x) for x in inputs])

        return self.branches.for_each_rank(list(roots.values()), range(len(roots)), refined)


def _may_hold_sizes(x: Any) -> bool:
    return isinstance(x, Value) and x.ranked and x.rank <= 1 and x.const is None
