"""The distances of `scipy.spatial.distance`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.table import defines

HOME = "scipy.spatial.distance"


def _between(u: Any, v: Any, metric: Any, p: Any) -> Any:
    """Of the vectors on the last axis."""
    if u.shape[-1] != v.shape[-1]:
        raise ValueError("the points differ in their number of coordinates")
    if metric == "euclidean":
        return np.linalg.norm(u - v, axis=-1)
    if metric == "sqeuclidean":
        return ((u - v) ** 2).sum(-1)
    if metric == "cityblock":
        return abs(u - v).sum(-1)
    if metric == "chebyshev":
        return abs(u - v).max(-1)
    if metric == "minkowski":
        return (abs(u - v) ** p).sum(-1) ** (1 / p) if p < np.inf else abs(u - v).max(-1)
    if metric == "hamming":
        return (u != v).mean(-1)
    if metric == "correlation":
        return _between(u - u.mean(-1, keepdims=True), v - v.mean(-1, keepdims=True), "cosine", p)
    if metric == "cosine":
        return np.clip(1 - (u * v).sum(-1) / np.sqrt((u * u).sum(-1) * (v * v).sum(-1)), 0, 2)
    raise ValueError(
        "in a jit function, the metric must be euclidean, sqeuclidean, cityblock, chebyshev, minkowski, hamming, "
        "correlation or cosine"
    )


def _points(x: Any) -> Any:
    if np.ndim(x) != 2:
        raise ValueError("the points must be the rows of a matrix")
    return np.asarray(x, float)


@defines("cdist", home=HOME)
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, p: Any = 2) -> Any:
    return _between(_points(XA)[:, None], _points(XB), metric, p)


@defines("pdist", home=HOME)
def _pdist(X: Any, metric: Any = "euclidean", *, p: Any = 2) -> Any:
    return _cdist(X, X, metric, p=p)[~np.tri(len(X), dtype=bool)]


@defines("euclidean", home=HOME)
def _euclidean(u: Any, v: Any) -> Any:
    if np.ndim(u) != 1 or np.ndim(v) != 1:
        raise ValueError("the points must be vectors")
    gap = np.subtract(u, v)
    return float(np.linalg.norm(gap)) if kind_of(gap.dtype) == "f" else np.linalg.norm(gap)


@defines("squareform", home=HOME)
def _squareform(X: Any, *, checks: bool = True) -> Any:
    X = np.asarray(X)
    if X.ndim == 2:
        if len(X) != X.shape[1] or (checks and ((X != X.T).any() or np.diagonal(X).any())):
            raise ValueError("a matrix of distances is symmetric, with zeros on its diagonal")
        return X[~np.tri(len(X), dtype=bool)]
    count = int(np.sqrt(2 * len(X))) + 1
    if X.ndim != 1 or count * (count - 1) != 2 * len(X):
        raise ValueError("the vector does not have a distance for each pair of points")
    half = np.zeros((count, count), X.dtype)
    half[~np.tri(count, dtype=bool)] = X
    return half + half.T
