"""The weights that a program takes over from those that it calls. They stay in the layout and the memory that they have."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from pir.dialects.building.graph import Graph
from pir.dialects.building.value import Value
from pir.dialects.constant import ANONYMOUS_PREFIX, WeightOp
from pir.dialects.control import walk
from pir.dialects.program import Module, Program
from pir.errors import InputError
from pir.weights.origins import Live, Saved
from pir.weights.table import WeightRef, WeightTable


class _Shared(NamedTuple):
    op: WeightOp
    name: str
    entry: WeightRef


def _doubtful(used: dict[Hashable, _Shared]) -> set[str]:
    """The names of equal weights that may have been one before they were saved.

    None of them keeps that name, under which a user would replace or train only a part of what it stood for.
    """
    namesakes: defaultdict[str, list[Hashable]] = defaultdict(list)
    for identity, shared in used.items():
        if isinstance(identity, Live | Saved) and not shared.op.anonymous:
            namesakes[shared.name].append(identity)
    return {
        name
        for name, identities in namesakes.items()
        for x, y in itertools.combinations(identities, 2)
        if Saved in (type(x), type(y)) and used[x].entry.weight.digest == used[y].entry.weight.digest
    }


class SharedWeights:
    """Each has one op, however often it is used. It gets its key at the end, when the builder's own names are known."""

    def __init__(self, b: Graph) -> None:
        self._b = b
        self._shared: dict[Hashable, _Shared] = {}
        self._users: dict[Hashable, tuple[object, bool]] = {}
        """For a tensor of PyTorch's, the first import that has used it, and whether that keeps a state of it."""

    def note_use(self, program: Program, state: Collection[str]) -> None:
        """In a jit function each program keeps the weights in its `state` to itself, so no other import may have them."""
        for name, identity in program._identities.items():
            if not isinstance(identity, Live):
                continue
            first, kept = self._users.setdefault(identity, (program._identities, name in state))
            if first is not program._identities and (kept or name in state):
                raise InputError(
                    f"two of the programs that are called here share the tensor {name!r}, and one changes it, which the "
                    "other would not see; pass it as an input, or export a copy.deepcopy of the module to keep them apart"
                )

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
        entries, identities = module.weights.table().entries, {}
        used = {identity: shared for identity, shared in self._shared.items() if shared.op.parent is not None}
        taken = {*entries, *(shared.name for shared in used.values())}
        doubtful = _doubtful(used)
        numbered = (f"{ANONYMOUS_PREFIX}{n}" for n in itertools.count())
        for identity, (op, name, entry) in used.items():
            if name in entries or name in doubtful:
                names = numbered if op.anonymous else (f"{name}_{n}" for n in itertools.count(1))
                taken.add(name := next(new for new in names if new not in taken))
            op.key, entries[name], identities[name] = name, entry, identity
        return Program(module.op, WeightTable(entries), identities=identities)
