"""A list of lists of numbers among the arguments, such as a graph's neighbours, as the vectors that a run takes for it.

One compilation then serves lists of any lengths. The function can only read them; one that needs more is traced again
with an input for each number.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import columns, tables
from pir.capture.forms import cells_in
from pir.capture.layouts import ROWS
from pir.capture.objects import Cell, Elements, Items, List, Pool, Refusal, Stored
from pir.capture.vectors import Vectors, of_items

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


def packed(x: Any) -> Any:
    """`x`, or the `Ragged` for it."""
    if type(x) is not list or len(x) <= FEW_ROWS or type(x[0]) is not list or set(map(type, x)) != {list}:
        return x
    items = list(itertools.chain.from_iterable(x))
    if not items or (data := of_items(items)) is None:
        return x
    sizes = np.fromiter(map(len, x), np.int64, len(x))
    return Ragged(x, np.cumsum(sizes) - sizes, sizes, data)


def from_inputs(t: Tracer, x: Ragged, name: str, names: list[str], what: str) -> List:
    def taken(label: str, vectors: Vectors) -> Any:
        return tables.from_inputs(t, f"{name}.{label}", vectors, names, None)

    starts = taken("starts", Vectors(("number", int), [x.starts]))
    sizes = taken("sizes", Vectors(("number", int), [x.sizes]))
    data = taken("data", x.data)
    count = t.b.length(sizes.columns[0])
    holds = columns.of_numbers(columns.filled(t, count, 2))
    pool = Pool(Stored((starts, sizes, columns.of_numbers(sizes.columns[0]), holds, Elements(), data)))
    pool.pair([t.frozen(f"a row of {what}")])
    (numbers,) = columns.built(t, count, lambda i: [i])
    t.filled.add(numbers.ssa)
    result = List(Items(ROWS, (numbers,), Cell(None), (pool,)), what)
    t.ragged |= {result, pool}
    return result


def refuse_kept(t: Tracer) -> None:
    """What the function leaves in the caller's objects would be copies of these lists."""
    changed = [cell for cell, given in t.containers.items() if given.written_at]
    kept = (*changed, *(cell.content for cell in t.assigned.values()), *(x.items for x in t.extended.values()))
    if t.ragged and any(cell.aliases & t.ragged for cell in cells_in(t, kept)):
        raise Refusal("this keeps a row of a list of lists that is an argument; keep a copy")
