"""The ops that own graphs. An If or a While also carries every tensor from outside that its graphs change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pir.compose.sizes import for_range, require
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.errors import LoadError
from pir.formats.torch.aliases import Tensor, Writes, detached
from pir.formats.torch.document import Graph, Name, Node


class Converter(Protocol):
    """What these ops need of the importer."""

    b: Builder
    writes: Writes

    def convert(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]: ...

    def item(self, x: Any, name: Name | None) -> Any: ...


def _value(importer: Converter, x: Any) -> Value:
    return x.value if isinstance(x, Tensor) else importer.b.value(x)


def _truth(importer: Converter, x: Any) -> Value:
    x = _value(importer, x)
    return (x.reshape(()) if x.rank else x).astype(bool)


def _carrying(importer: Converter, build: Callable[[list[Tensor]], list[Value]]) -> list[Value]:
    """The results of the op that `build` makes, which must carry the tensors that it is given after its own values.

    The first try finds out which those are. If there are any, its op is left unused.
    """
    changed: list[Tensor] = []
    while True:
        with importer.writes.undone() as journal:
            results = build(changed)
        if journal.keys() <= set(changed):
            break
        changed = list(dict.fromkeys([*changed, *journal]))
    own = len(results) - len(changed)
    _set(importer, changed, results[own:])
    return results[:own]


def _set(importer: Converter, roots: Sequence[Tensor], values: Sequence[Value]) -> None:
    for root, value in zip(roots, values, strict=True):
        importer.writes.replace(root, value)


def _cond(importer: Converter, node: Node, condition: Any, then: Graph, otherwise: Graph, operands: list[Any]) -> Any:
    b = importer.b
    if (truth := _truth(importer, condition)).const is not None:
        return importer.convert(then if truth.const else otherwise, operands)

    def build(changed: list[Tensor]) -> list[Value]:
        def branch(graph: Graph) -> list[Value]:
            with importer.writes.undone():
                outputs = importer.convert(graph, operands)
                return [_value(importer, x) for x in [*outputs, *changed] if x is not None]

        return b.branch(truth, lambda: branch(then), lambda: branch(otherwise))

    results = iter(_carrying(importer, build))
    return [None if x is None else next(results) for x in then.outputs]


def _fresh(importer: Converter, graph: Graph, values: Sequence[Value]) -> list[Any]:
    """Loop values as the first inputs of `graph`."""
    return [importer.item(x, name) for x, name in zip(values, graph.inputs, strict=False)]


def _while(importer: Converter, node: Node, test: Graph, body: Graph, initial: list[Any], others: list[Any]) -> Any:
    def holds(values: Sequence[Value]) -> Value:
        return _truth(importer, importer.convert(test, [*_fresh(importer, test, values), *others])[0])

    starts = [_value(importer, x) for x in initial]
    first = holds(starts)

    def build(changed: list[Tensor]) -> list[Value]:
        def trip(*values: Value) -> list[Value]:
            with importer.writes.undone():
                _set(importer, changed, values[len(starts) :])
                outputs = importer.convert(body, [*_fresh(importer, body, values[: len(starts)]), *others])
                following = [_value(importer, x) for x in outputs]
                return [holds(following), *following, *(root.value for root in changed)]

        return importer.b.loop(first, [*starts, *(root.value for root in changed)], trip)

    return _carrying(importer, build)


def _scan(
    importer: Converter, node: Node, body: Graph, initial: list[Any], rows: list[Tensor], others: list[Any]
) -> Any:
    """The body takes the carried values and a row of each of `rows`. What more it gives is stacked."""
    b, kept = importer.b, len(initial)
    count = b.dims(rows[0].value)[0]
    for other in rows[1:]:
        count = require(b, count, count == b.dims(other.value)[0], "the tensors differ in the size of their first axis")
    types = [name.declared for name in body.outputs[kept:]]
    own = kept + len(types)

    def build(changed: list[Tensor]) -> list[Value]:
        def trip(i: Value, *values: Value) -> list[Value]:
            with importer.writes.undone():
                _set(importer, changed, values[own:])
                parts = [
                    Tensor(x.value[i], name.declared, x, lambda whole: whole[i])
                    for x, name in zip(rows, body.inputs[kept:], strict=False)
                ]
                outputs = importer.convert(body, [*_fresh(importer, body, values[:kept]), *parts, *others])
                outputs = [_value(importer, x) for x in outputs]
                grown = map(b.append, values[kept:own], outputs[kept:])
                return [*outputs[:kept], *grown, *(root.value for root in changed)]

        lists = [b.array(declared.dtype, declared.shape) for declared in types]
        starts = [*(_value(importer, x) for x in initial), *lists, *(root.value for root in changed)]
        return for_range(b, count, starts, trip)

    results = _carrying(importer, build)
    return [*results[:kept], *map(b.array_stack, results[kept:])]


def _map(importer: Converter, node: Node, body: Graph, rows: list[Tensor], others: list[Any]) -> Any:
    return _scan(importer, node, body, [], rows, others)


def _with_gradients(importer: Converter, node: Node, enabled: bool, graph: Graph, *operands: Any) -> Any:
    """`no_grad` and its like. An operand that comes back, as it does from an in-place op, is still that tensor."""
    writes = importer.writes
    outer, writes.recorded = writes.recorded, bool(enabled)
    outputs = importer.convert(graph, operands)
    writes.recorded = outer

    def cut(x: Value) -> Value:
        return detached(importer.b, x)

    def left(x: Any) -> Any:
        if enabled or not isinstance(x, Tensor) or any(x is operand for operand in operands):
            return x
        if any(isinstance(operand, Tensor) and operand.root is x.root for operand in operands):
            return Tensor(cut(x.value), x.declared, x, cut)
        writes.replace(x.root, cut(x.root.value))
        return x

    return [left(x) for x in outputs]


def _inline(importer: Converter, node: Node, *arguments: Any) -> Any:
    """Under autocast, the export has declared each result's dtype. The operands are not rounded first."""
    for i, graph in enumerate(arguments):
        if isinstance(graph, Graph):
            return importer.convert(graph, [x for x in arguments[i + 1 :] if not isinstance(x, str)])
    raise LoadError("it has no graph")


CONTROL: dict[str, Callable[..., Any]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while,
    "higher_order.scan": _scan,
    "higher_order.map_impl": _map,
    "higher_order.wrap_with_set_grad_enabled": _with_gradients,
    "higher_order.wrap_with_autocast": _inline,
}
