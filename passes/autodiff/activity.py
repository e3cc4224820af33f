"""Which values need a gradient: those that depend on `wrt`, and on which the loss depends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.types import type_of
from pir.passes.autodiff.flow import reachable, sources


def active_values(loss: SSAValue, wrt: Sequence[SSAValue]) -> set[SSAValue]:
    users = defaultdict(list)
    for value in reachable([loss], _smooth_sources):
        for source in _smooth_sources(value):
            users[source].append(value)
    return reachable([value for value in wrt if value in users or value is loss], users.__getitem__)


def _smooth_sources(value: SSAValue) -> list[SSAValue]:

    if isinstance(value.owner, Op) and value.owner.FLAT:
        return []
    return [source for source in sources(value) if type_of(source).dtype.kind == "f"]
