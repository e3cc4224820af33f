"""A list of lists of numbers among the arguments, such as a graph's neighbours, as the vectors that a run takes for it.

One compilation then serves lists of any lengths. The function may change the rows, but not the list of them; one
that needs more is traced again with an input for each number.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pir.building.builder import Builder
from pir.capture import boundary, columns, results, tables
from pir.capture.forms import cells_in
from pir.capture.layouts import ROWS
from pir.capture.objects import Cell, Effect, Elements, Items, List, Pool, Refusal, Stored
from pir.capture.vectors import Vectors, of_items
from pir.dialects.building.value import Value
from pir.errors import InputError

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

FEW_ROWS = 4
"""So many lists are rather the parts of a record, as in `[xs, ys]`."""


@dataclass(frozen=True, eq=False)
class Ragged:
    rows: list[list[Any]]
    starts: np.ndarray
    sizes: np.ndarray
    data: Vectors
    repeats: bool
    """Whether one row is there twice."""


class Taken(NamedTuple):
    """What stands for a `Ragged`."""

    rows: List
    pool: Pool
    first: Stored


def packed(x: Any) -> Any:
    """`x`, or the `Ragged` for it."""
    if type(x) is not list or len(x) <= FEW_ROWS or type(x[0]) is not list or set(map(type, x)) != {list}:
        return x
    items = list(itertools.chain.from_iterable(x))
    if not items or (data := of_items(items)) is None:
        return x
    sizes = np.fromiter(map(len, x), np.int64, len(x))
    return Ragged(x, np.cumsum(sizes) - sizes, sizes, data, len(set(map(id, x))) < len(x))


def from_inputs(t: Tracer, x: Ragged, name: str, names: list[str], what: str) -> List:
    def taken(label: str, vectors: Vectors) -> Any:
        return tables.from_inputs(t, f"{name}.{label}", vectors, names, None)

    starts = taken("starts", Vectors(("number", int), [x.starts]))
    sizes = taken("sizes", Vectors(("number", int), [x.sizes]))
    data = taken("data", x.data)
    count = t.b.length(sizes.columns[0])
    holds = columns.of_numbers(columns.filled(t, count, 2))
    pool = Pool(Stored((starts, sizes, columns.of_numbers(sizes.columns[0]), holds, Elements(), data)))
    if x.repeats:
        pool.pair([t.frozen(f"a row of {what}, which has one row twice")])
    (numbers,) = columns.built(t, count, lambda i: [i])
    t.filled.add(numbers.ssa)
    result = List(Items(ROWS, (numbers,), Cell(None), (pool,)), what)
    t.take_container(result)
    t.ragged[name] = Taken(result, pool, pool.content)
    return result


def refuse_kept(t: Tracer) -> None:
    """What the function leaves in the caller's objects would be copies of these lists."""
    changed = [cell for cell, given in t.containers.items() if given.written_at]
    if any(x.rows in changed for x in t.ragged.values()):
        raise Refusal("this changes which rows a list of lists among the arguments has; work on a copy")
    kept = (*changed, *(cell.content for cell in t.assigned.values()), *(x.items for x in t.extended.values()))
    pools = {x.pool for x in t.ragged.values()}
    if pools and any(cell.aliases & pools for cell in cells_in(t, kept)):
        raise Refusal("this keeps a row of a list of lists among the arguments; keep a copy")


def add_outputs(t: Tracer, outputs: list[Value], streams: bool, arguments: int) -> dict[str, results.Result]:
    """The new rows of each argument whose rows the function changes. So many of the inputs are `arguments`."""
    changed = {name: x for name, x in t.ragged.items() if x.pool.content is not x.first}
    if changed and streams:
        raise Effect(f"this changes the argument {min(changed)!r}, which a generator cannot do to a list or a dict")
    for x in changed.values():
        t.handed_back[x.rows] = -1 - arguments - list(t.containers).index(x.rows)
    return {name: boundary.add_content(t, x.rows, outputs) for name, x in changed.items()}


def refuse_overlap(name: str, x: Ragged, lists: Iterable[Any]) -> None:
    """`lists` has every list that the function reaches, also the rows of `x`."""
    own = set(map(id, x.rows))
    if sum(id(other) in own or other is x.rows for other in lists) > len(own) + 1:
        raise InputError(
            f"this changes a row of the argument {name!r}, which the function also reaches another way", Builder().place
        )


def refill(x: Ragged, new: list[list[Any]]) -> None:
    for row, items in zip(x.rows, new, strict=True):
        row[:] = items
