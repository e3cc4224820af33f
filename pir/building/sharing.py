"""The weights that a program takes over from those that it calls. They stay in the layout and the memory that they have."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pir.dialects.building.graph import Graph
from pir.dialects.building.value import Value
from pir.dialects.constant import ANONYMOUS_PREFIX, WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module, Program
from pir.weights.table import Weight, WeightRef, WeightTable


class _Shared(NamedTuple):
    op: WeightOp
    name: str
    entry: WeightRef


class SharedWeights:
    """Each has one op, however often it is used. It gets its key at the end, when the builder's own names are known."""

    def __init__(self, b: Graph) -> None:
        self._b = b
        self._shared: dict[Hashable, _Shared] = {}

    def value(self, program: Program, op: WeightOp, trainable: bool = False) -> Value:
        """What stands here for `op`, which is a weight of `program`."""
        entry = program._weights.entries[op.key]
        identity = entry if op.anonymous else program._identity(op.key)
        if (shared := self._shared.get(identity)) is None:
            twin = WeightOp.make([], op.settings | {"key": f"\0{len(self._shared)}"}, op.place)
            shared = self._shared[identity] = _Shared(self._b._hoisted(twin), op.key, entry)
        shared.op.trainable = shared.op.trainable or op.trainable or trainable
        return self._b.wrap(shared.op.results)[0]

    def trained(self, program: Program, names: Sequence[str]) -> dict[str, Value]:
        """The weights of `program` that have these names. They are never folded."""
        ops = {op.key: op for op in walk(program._op.body) if isinstance(op, WeightOp)}
        return {name: self.value(program, ops[name], trainable=True) for name in names}

    def program(self, module: Module) -> Program:
        """The finished `module` with these weights. A name that is taken gets the first free suffix of _1, _2, ..."""
        entries, identities = WeightTable.of(module.weights).entries, {}
        used = {identity: shared for identity, shared in self._shared.items() if shared.op.parent is not None}
        taken = {*entries, *(shared.name for shared in used.values())}
        numbered = (f"{ANONYMOUS_PREFIX}{n}" for n in itertools.count())
        for identity, (op, name, entry) in used.items():
            if name in entries:
                names = numbered if op.anonymous else (f"{name}_{n}" for n in itertools.count(1))
                taken.add(name := next(new for new in names if new not in taken))
            if op.trainable and entry.transposed:  # compiling has found it to be the transpose of another
                entry = WeightRef(Weight.of(entry.array()))
            op.key, entries[name], identities[name] = name, entry, identity
        return Program(module.op, WeightTable(entries), identities=identities)
