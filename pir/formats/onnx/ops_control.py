"""If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir.base.dtypes import is_half
from pir.compose.sizes import flip, require
from pir.dialects.building.value import Value
from pir.dialects.slicing import END
from pir.dialects.types import BOOL, F32, ArrayType, DType, join
from pir.errors import LoadError, VerifyError
from pir.formats.onnx import proto
from pir.formats.onnx.items import Item, Items, Maybe, flatten, unflatten
from pir.formats.onnx.limits import check_nesting
from pir.formats.onnx.node import Node
from pir.formats.onnx.ops_random import RANDOM_OPS
from pir.formats.onnx.precision import like, mark_of, marked
from pir.formats.onnx.rules import Ints, rule
from pir.formats.onnx.tensors import dtype_of, unwrapped

Step = Callable[[Any, list[Any]], tuple[Any, Sequence[Item], Sequence[Item]]]
"""From the trip's number and the state: whether to go on, the next state, and the elements to collect."""


def _flag(n: Node, item: Item) -> Value:
    x = n.branches.content(item)
    if x.dtype != BOOL:
        raise LoadError(f"the condition must be a bool, and is a {x.type}")
    return n.scalar(x) if x.ranked else x.reshape(())


@rule("If", float16="own")
def if_(n: Node, condition: Item, *, then_branch: proto.Graph, else_branch: proto.Graph) -> Sequence[Item]:
    then, otherwise = (lambda: n.subgraph(then_branch, [])), (lambda: n.subgraph(else_branch, []))
    return n.branches.branch(_flag(n, condition), then, otherwise)


class _Retry(Exception):
    """The dtypes of the collected elements were guessed, and the body has shown the right ones."""


def _repeat(
    n: Node,
    limit: Any,
    going: Any,
    state: Sequence[Item],
    collected: Sequence[proto.ValueInfo],
    step: Step,
    counted: bool = True,
) -> tuple[list[Any], list[Value]]:
    """A While of at most `limit` trips. Gives the last state, and an array for each of `collected`."""
    b, branches = n.b, n.branches
    check_nesting(len(b.scopes))
    counter = [b.constant(0)] if counted or limit is not None else []
    first = [branches.widened(x) for x in flatten(state)]
    carried = len(counter) + len(first)
    dtypes = [dtype_of(t.elem_type if (t := unwrapped(info.kind)[0]) and t.elem_type else 1) for info in collected]
    dtypes = [F32 if is_half(dtype) else dtype for dtype in dtypes]
    halves: list[DType | None] = [None] * len(dtypes)
    going = b.value(going) if limit is None else b.value(going) & (limit > 0)
    sources: list[list[Value]] = []

    def note_empty_starts(values: Sequence[Value]) -> None:
        for x, start in zip(values[len(counter) :], first, strict=False):
            if x.ranked and start.ranked:
                n.importer.empties.note(x, (axis for axis, size in enumerate(start.shape) if size == 0))

    def body(*arguments: Value) -> list[Any]:
        for argument, seen in zip(arguments, sources, strict=True):
            branches.merge(argument, seen)
        note_empty_starts(arguments)
        trip = arguments[0] if counter else b.constant(0)
        n.importer.trips.append(trip)
        try:
            again, updated, elements = step(trip, unflatten(map(like, arguments[len(counter) :], first), state))
        finally:
            n.importer.trips.pop()
        updated = [
            branches.optional(new) if isinstance(old, Maybe) else branches.content(new)
            for old, new in zip(state, updated, strict=True)
        ]
        tensors = [branches.widened(branches.content(x)) for x in elements]
        halves[:] = map(mark_of, tensors)
        if (found := [x.dtype for x in tensors]) != dtypes:
            dtypes[:] = found
            raise _Retry
        arrays = [branches.merge(b.append(a, x), [a, x]) for a, x in zip(arguments[carried:], tensors, strict=True)]
        following = [trip + 1] if counter else []
        yielded = [*following, *map(branches.widened, flatten(updated)), *arrays]
        for seen, x in zip(sources, yielded, strict=True):
            seen.append(x)
        return [b.value(again) if limit is None else b.value(again) & (following[0] < limit), *yielded]

    for _ in range(2):
        initial = [*counter, *first, *(b.array(dtype) for dtype in dtypes)]
        sources[:] = [[x] for x in initial]
        key = (n.source, *(x.type for x in initial))
        settled = n.invocation.loop_types.get(key, [])
        try:
            results = b.loop(
                going, initial, body, [join(x.type, t) or x.type for x, t in zip(initial, settled, strict=False)]
            )
        except _Retry:
            continue
        if all(x.ranked for x in results[:carried] if not isinstance(x.type, ArrayType)):
            n.invocation.loop_types[key] = [x.type for x in results]  # which ranks occur must be found anew
        results = [branches.merge(x, seen) for x, seen in zip(results, sources, strict=True)]
        note_empty_starts(results)
        last = unflatten(map(like, results[len(counter) :], first), state)
        return last, list(map(marked, results[carried:], halves))
    raise VerifyError("the dtypes of its scan outputs change from trip to trip")


def _check_outputs(body: proto.Graph, fewest: int) -> None:
    if len(body.outputs) < fewest:
        raise LoadError(f"its body gives {len(body.outputs)} outputs, but must give at least {fewest}")


def _needs_trip(n: Node, body: proto.Graph) -> bool:
    """Whether the body reads the number of the trip, or may draw random numbers, which depend on it."""
    name, nodes = body.inputs[0].name, list(proto.walk(body.nodes))
    graphs = [body, *(inner for node in nodes for inner in proto.subgraphs(node))]
    return any(info.name == name for graph in graphs for info in graph.outputs) or any(
        name in node.inputs or node.op_type in RANDOM_OPS or n.importer.local_function(node) for node in nodes
    )


def _declared_rank(body: proto.Graph, index: int, otherwise: int) -> int:
    """A body may take its trip number and its condition as vectors of one element."""
    tensor = unwrapped(body.inputs[index].kind)[0] if index < len(body.inputs) else None
    return min(len(tensor.shape.dims), 1) if tensor and tensor.shape else otherwise


@rule("Loop", float16="own")
def loop(n: Node, trips: Value | None, condition: Value | None, *state: Item, body: proto.Graph) -> list[Item]:
    """With no condition input it still obeys its body's condition, as exported models expect."""
    b, count = n.b, 1 + len(state)
    _check_outputs(body, count)
    limit = None if trips is None else n.size(trips)
    limit = None if isinstance(limit, int) and limit == END else limit
    trip_rank, flag_rank = (
        _declared_rank(body, 0, 0),
        _declared_rank(body, 1, 0 if condition is None else condition.rank),
    )
    true = b.full([1] * flag_rank, True)

    def step(trip: Value, values: list[Any]) -> tuple[Any, Sequence[Item], Sequence[Item]]:
        outputs = n.subgraph(body, [b.unsqueeze(trip, range(trip_rank)), true, *values])
        return _flag(n, outputs[0]), outputs[1:count], outputs[count:]

    going = True if condition is None else _flag(n, condition)
    last, arrays = _repeat(n, limit, going, state, body.outputs[count:], step, _needs_trip(n, body))
    return [*last, *map(n.stacked, arrays)]


@rule("Scan", float16="own")
def scan(
    n: Node,
    first: Value | None,
    *rest: Value,
    body: proto.Graph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    directions: Ints = (),
) -> list[Value]:
    b = n.b
    if (first is None) != (n.opset < 9):
        raise LoadError("input 1 is missing" if first is None else "sequence_lens is not supported")
    inputs = list(rest) if first is None else [first, *rest]
    if not 1 <= num_scan_inputs <= len(inputs):
        raise LoadError(f"num_scan_inputs is {num_scan_inputs}, and there are {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    _check_outputs(body, count)
    axes, backward = (x or [0] * num_scan_inputs for x in (scan_input_axes, scan_input_directions or directions))
    outward = [x or [0] * (len(body.outputs) - count) for x in (scan_output_axes, scan_output_directions)]

    def scan_one(values: list[Value]) -> list[Value]:
        length, scanned = b.dims(values[count])[axes[0]], []
        for x, axis, back in zip(values[count:], axes, backward, strict=True):
            fits = x is values[count] or b.dims(x)[axis] == length
            checked = require(b, x, fits, "the scan inputs differ in length")
            scanned.append((like(flip(b, checked, axis) if back else checked, x), axis))

        def step(trip: Value, state: list[Any]) -> tuple[Any, Sequence[Item], Sequence[Item]]:
            outputs = n.subgraph(body, [*state, *(like(b.index(x, trip, axis), x) for x, axis in scanned)])
            return True, outputs[:count], outputs[count:]

        results, arrays = _repeat(n, length, True, values[:count], body.outputs[count:], step)
        for items, axis, back in zip(arrays, *outward, strict=True):
            stacked = _with_length(n, n.stacked(items, axis), axis, length)
            results.append(like(flip(b, stacked, axis), items) if back else stacked)
        return results

    if n.opset >= 9:
        return scan_one(inputs)
    # Opset 8 has a batch axis in front of everything.
    batch = b.dims(inputs[0])[0]
    _, rows = _repeat(
        n, batch, True, [], body.outputs, lambda i, _: (True, [], scan_one([like(x[i], x) for x in inputs]))
    )
    return [_with_length(n, n.stacked(items), 0, batch) for items in rows]


def _with_length(n: Node, x: Value, axis: int, length: Any) -> Value:
    if not (x.ranked and isinstance(length, int)):
        return x
    return like(n.b.refine(x, [length if i == axis % x.rank else size for i, size in enumerate(x.shape)]), x)


@rule("SequenceMap", float16="own")
def sequence_map(n: Node, items: Items, *others: Item, body: proto.Graph) -> list[Value]:
    b, branches = n.b, n.branches
    inputs, length = [items, *map(branches.content, others)], b.length(items)
    for x in inputs[1:]:
        if isinstance(x.type, ArrayType):
            length = b.check(length, b.length(x) == length, "the sequences differ in length")

    def step(trip: Value, _: list[Any]) -> tuple[Any, Sequence[Item], Sequence[Item]]:
        arguments = [branches.part(x[trip], x) if isinstance(x.type, ArrayType) else x for x in inputs]
        return True, [], n.subgraph(body, arguments)

    return _repeat(n, length, True, [], body.outputs, step)[1]
