"""Counting values in bins."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.table import build, defines, is_known
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.numpy.operands import size_of


def _tally(b: Builder, count: Any, positions: Value, amounts: Value) -> Value:
    """The position `count` stands for no bin."""
    return b.scatter(b.zeros([size_of(b, count) + 1], amounts.dtype), [positions], amounts, 0, "add")[:-1]


def _bounds(a: Any, given: Any) -> Any:
    if given is not None:
        low, high = given
    elif len(a):
        low, high = a.min(), a.max()
    else:
        low, high = a.dtype.type(0), a.dtype.type(1)
    if not (np.isfinite(low) and np.isfinite(high) and low <= high):
        raise ValueError("the range of a histogram must be finite, and must not fall")
    margin = 0.5 if low == high else 0.0
    return low - margin, high + margin


def _even_bins(a: Any, count: Any, given: Any) -> Any:
    """The edges, and each element's bin. An edge is computed again for an element, which is quicker than reading it."""
    if not isinstance(count, (int, np.integer)):
        raise TypeError("in a jit function, `bins` must be an integer or the edges")
    if count < 1:
        raise ValueError("`bins` must be positive")
    count = int(count)
    low, high = _bounds(a, given)
    exact, dtype = np.result_type(low, high, 1.0), np.result_type(low, high, a)
    first = exact.type(low)
    step = (exact.type(high) - first) / count

    def edge(i: Any) -> Any:
        return np.where(i == count, exact.type(high), i.astype(exact) * step + first).astype(dtype)

    edges, inside = edge(np.arange(count + 1)), (a >= low) & (a <= high)
    if (edges[1:] <= edges[:-1]).any():
        raise ValueError("there are too many bins for the range of the data")
    x, start = a.astype(dtype), float(edges[0])
    guess = np.minimum(np.floor((x.astype(float) - start) / (float(edges[-1]) - start) * count), count - 1)
    found = guess - (x < edge(guess)) + ((x >= edge(guess + 1)) & (guess < count - 1))
    return edges, np.where(inside, np.maximum(found, 0), count).astype(np.intp)


def _given_bins(a: Any, edges: Any) -> Any:
    if edges.ndim != 1 or (edges[1:] < edges[:-1]).any():
        raise ValueError("the edges of a histogram must be a vector that does not fall")
    count = len(edges) - 1
    inside = (a >= edges[0]) & (a <= edges[-1])
    return edges, np.where(inside, np.minimum(np.searchsorted(edges, a, "right"), count) - 1, count)


def _binned(a: Any, bins: Any, given: Any) -> Any:
    a = a.astype(np.uint8) if a.dtype == bool else a
    if isinstance(bins, str) or np.ndim(bins) == 0:
        return _even_bins(a, bins, given)
    return _given_bins(a, np.array(bins))


@defines("histogram_bin_edges")
def _edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _binned(np.ravel(a), bins, range)[0]


@defines("histogram")
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    edges, positions = _binned(np.ravel(a), bins, range)
    if weights is None:
        counts = build(_tally, len(edges) - 1, positions, 1)
    else:
        weights = np.asarray(weights)
        if weights.shape != np.shape(a):
            raise ValueError("the weights must have the array's shape")
        wide = weights.ravel().astype(
            np.result_type(weights.dtype, np.float64 if kind_of(weights.dtype) == "f" else int)
        )
        counts = build(_tally, len(edges) - 1, positions, wide).astype(weights.dtype)
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges


@defines("histogramdd")
def _histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if not isinstance(sample, np.ndarray):
        sample = np.stack(sample, 1) if np.ndim(sample[0]) else np.array(sample)
    table = sample[:, None] if sample.ndim == 1 else sample
    count = table.shape[1] if isinstance(bins, (int, np.integer)) else len(bins)
    if not is_known(count) or count != table.shape[1]:
        raise ValueError("in a jit function, np.histogramdd needs an entry of `bins` for each column")
    return _in_cells([table[:, i] for i in builtins.range(count)], bins, range, density, weights)


def _in_cells(columns: Any, bins: Any, ranges: Any, density: Any, weights: Any) -> Any:
    all_edges, cell, inside, cells = [], 0, True, 1
    for i, column in enumerate(columns):
        if np.iscomplexobj(column):
            raise TypeError("in a jit function, a histogram is of real numbers")
        own = bins if isinstance(bins, (int, np.integer)) else bins[i]
        if np.ndim(own) == 0:
            if own < 1:
                raise ValueError("`bins` must be positive")
            low, high = _bounds(column, None if ranges is None else ranges[i])
            own = np.linspace(low, high, own + 1)
        edges, positions = _given_bins(column, np.asarray(own))
        count = len(edges) - 1
        cell, inside, cells = cell * count + positions, inside & (positions < count), cells * count
        all_edges.append(edges)
    amounts = 1.0 if weights is None else np.asarray(weights, float)
    counts = build(_tally, cells, np.where(inside, cell, cells), amounts).reshape([len(x) - 1 for x in all_edges])
    if density:
        total = counts.sum()
        for widths in np.meshgrid(*[np.diff(edges) for edges in all_edges], indexing="ij"):
            counts = counts / widths
        counts = counts / total
    return counts, all_edges


@defines("histogram2d")
def _histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, np.ndarray) and bins.ndim == 1 and len(bins) == 2:
        raise ValueError("in a jit function, two counts of bins must be a list or a tuple")
    if isinstance(bins, np.ndarray) or (isinstance(bins, (list, tuple)) and len(bins) != 2):
        bins = bins if np.ndim(bins) == 2 else (bins, bins)
    both = np.stack([x, y])
    counts, edges = _in_cells((both[0], both[1]), bins, range, density, weights)
    return counts, edges[0], edges[1]


@defines("digitize")
def _digitize(x: Any, bins: Any, right: Any = False) -> Any:
    bins = np.asarray(bins)
    side: Any = "left" if right else "right"
    if (bins[1:] >= bins[:-1]).all():
        return np.searchsorted(bins, x, side)
    if not (bins[1:] <= bins[:-1]).all():
        raise ValueError("the bins must rise or fall")
    return len(bins) - np.searchsorted(bins[::-1], x, side)
