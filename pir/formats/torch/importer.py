"""Walks a graph's nodes, and hands each to its rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pir.dialects.building.graph import set_hint
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.torch.aliases import Tensor, detached, unseen
from pir.formats.torch.control import CONTROL
from pir.formats.torch.document import Graph, Name, Node
from pir.formats.torch.draft import Draft
from pir.formats.torch.hidden_views import view_behind
from pir.formats.torch.modes import in_evaluation
from pir.formats.torch.promotion import as_computed
from pir.formats.torch.rules import Absent, Call, Number, Rule, converted, in_place, out_of_place, rule_for

_MISFITS = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, AssertionError, StopIteration)
"""What a rule raises on arguments of a kind that PyTorch would not have written."""


def values_of(x: Any) -> Any:
    if isinstance(x, Absent):
        raise x.refusal()
    if isinstance(x, list):
        return [values_of(item) for item in x]
    return x.value if isinstance(x, Tensor) else x


class Importer:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.b, self.writes = draft, draft.b, draft.writes

    def convert(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for `inputs`. Each of either is a `Tensor`, a number or None."""
        if len(inputs) != len(graph.inputs):
            raise LoadError(f"a graph of {len(graph.inputs)} inputs is given {len(inputs)}")
        known = {name.name: x for name, x in zip(graph.inputs, inputs, strict=True) if isinstance(name, Name)}

        def looked_up(x: Any) -> Any:
            if isinstance(x, Name) and x.name not in known:
                raise LoadError(f"{x.name!r} is used before anything makes it")
            return known[x.name] if isinstance(x, Name) else [*map(looked_up, x)] if isinstance(x, list) else x

        for node in graph.nodes:
            with self.b.located(node.place):
                try:
                    results = self._node(node, [looked_up(x) for _, x in node.arguments])
                    known.update((name.name, results[i]) for i, name in enumerate(node.results) if name)
                except _MISFITS as error:
                    raise LoadError(f"the arguments of {node.op} do not fit together ({error})") from error
        return looked_up(graph.outputs)

    def _node(self, node: Node, arguments: list[Any]) -> list[Any]:
        if node.op in CONTROL:
            results = CONTROL[node.op](self, node, *arguments[: sum(not name for name, _ in node.arguments)])
            return [x if isinstance(x, Tensor) else self.item(x, name) for x, name in zip(results, node.results)]  # noqa: B905
        absent = [x for x in arguments if isinstance(x, Absent)]
        if absent and not any(name and name.declared for name in node.results):  # the export's own assertions on it
            return absent[:1] * len(node.results)
        rule = rule_for(node)
        assert rule is not None
        n = Call(self.draft, node, {name: x for (name, _), x in zip(node.arguments, arguments, strict=True)})
        values = values_of(arguments)
        if not rule.shares and (in_place(node.op) or "out" in n.arguments):
            n.node = as_computed(n, out_of_place(node.op), dict(zip(n.arguments, values, strict=True)))
        twin = in_evaluation(node)
        self.draft.modeless = None if twin else node.layer
        results = self._in_both_modes(n, rule, values, twin) if twin else rule.apply(n, values)
        target = n.arguments.get("out") or (n.first if in_place(node.op) and (n.copies or not rule.shares) else None)
        if target is not None:
            new = converted(self.b.value(results[0]), n.declared.dtype).astype(target.stored.dtype)
            self.draft.write(target, new)
            return [target]
        return [self._result(n, rule, i, results[i], name) if name else None for i, name in enumerate(node.results)]

    def _in_both_modes(self, n: Call, rule: Rule, values: list[Any], twin: Node) -> list[Any]:
        """The results and the writes of `n` in training, and those of `twin` in evaluation."""
        draft, layer = self.draft, n.node.layer
        with self.writes.undone() as journal:
            results = rule.apply(n, values)
            written = {root: root.stored for root in journal}
        changed = zip(values, n.node.arguments, twin.arguments, strict=True)
        others = rule.apply(Call(draft, twin, n.arguments), [x if a is c else c for x, (_, a), (_, c) in changed])
        for root, new in written.items():
            self.writes.replace(root, new if root is draft.draws else draft.by_mode(layer, new, root.stored))
        # A norm in evaluation gives empty statistics, which only PyTorch's backward pass would read.
        pairs = zip(results, others, strict=True)
        return [x if y.shape == (0,) or x.ssa is y.ssa else draft.by_mode(layer, x, y) for x, y in pairs]

    def _result(self, n: Call, rule: Rule, index: int, x: Any, name: Name) -> Any:
        if x is None:
            return Absent(n.node.op)
        result = self.item(x, name)
        parameter = self.draft.new_parameters.get(name.name) if len(self.b.scopes) == 1 else None
        if parameter is not None:  # decomposing has dropped the `no_grad` that the write needed
            return self.item(unseen(self.b, parameter.value, result.stored), name)
        if n.node.is_detached and name.declared:
            return self.item(detached(self.b, result.stored), name)
        if name.declared and not rule.shares and (found := view_behind(n, index, result.stored, name.declared)):
            return Tensor(result.stored, name.declared, *found)
        if n.copies or not (rule.shares and n.first.declared and name.declared):
            return result
        if not rule.shares(n.first.declared, name.declared):
            return result
        base = n.base or n.first
        if result.stored.ssa is base.value.ssa and base.declared == name.declared:
            return base
        others = values_of(list(n.arguments.values())[1:])
        return Tensor(result.stored, name.declared, base, functools.partial(self._again, n, rule, index, others))

    def _again(self, n: Call, rule: Rule, index: int, others: list[Any], base: Value) -> Value:
        return rule.apply(n, [base, *others])[index]

    def item(self, x: Any, name: Name | None) -> Any:
        """A result as the export declares it: a tensor of that dtype and those static sizes, or a number."""
        if name is None or name.declared is None:
            if not isinstance(x, Value):
                return x
            x = x.astype({"int": "int64", "float": "float64"}.get(name.kind if name else "", x.dtype))
            return Number(self.b, x.ssa) if x.const is None else x.const.item()
        x = converted(self.b.value(x), name.declared.dtype)
        x = self.b.refine(Value(self.b, x.ssa), name.declared.shape)
        if x.op and x.op.place is self.b.place and x.const is None:
            set_hint(x.ssa, name.name)
        return Tensor(x, name.declared)
