"""Tells LLVM that a tensor which a loop has to itself shares no memory with the others that the loop reads.

It can then keep `c[i, j]` in a register while `k` runs, and vectorise with no test for overlap.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.llvm.code import Function

_DECLARE = "llvm.experimental.noalias.scope.decl"


class Scopes:
    """For one run of one loop. It is made before the loop, so that it says nothing of the next run's tensors."""

    def __init__(self, f: Function, count: int, captured: Iterable[Tensor]) -> None:
        """`count` is the number of tensors that the loop has to itself, and `captured` are those that it only borrows."""
        self._f = f
        domain = self._node("") if count else ""
        self._scopes = [self._node(f", {domain}") for _ in range(count)]
        for scope in self._scopes:
            f.unit.declarations[_DECLARE] = f"declare void @{_DECLARE}(metadata)"
            f.lines.append(f"call void @{_DECLARE}(metadata {_listed([scope])})")
        self._borrowed = f", !noalias {_listed(self._scopes)}" if count else ""
        self._notes = {x.owner.ref: self._borrowed for x in captured if x.owner is not None}

    def _node(self, rest: str) -> str:
        name = self._f.fresh("!")
        self._f.unit.globals[name] = f"{name} = distinct !{{{name}{rest}}}"
        return name

    def enter(self, own: Sequence[Tensor]) -> None:
        """Takes the loop's own tensors, as a trip has them."""
        for x, scope in zip(own, self._scopes, strict=True):
            others = [other for other in self._scopes if other != scope]
            assert x.owner is not None
            self._notes[x.owner.ref] = f", !alias.scope {_listed([scope])}, !noalias {_listed(others)}"

    def note(self, x: Tensor) -> str:
        """The metadata for a load or a store in `x`."""
        if x.owner is None:  # a constant, or in the arena
            return self._borrowed
        return self._notes.get(x.owner.ref, "")


def _listed(nodes: Sequence[str]) -> str:
    return "!{" + ", ".join(nodes) + "}"
