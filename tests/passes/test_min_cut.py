"""The cut that chooses what a gradient keeps, against SciPy's maximum flow."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from pir.passes.analysis.min_cut import sink_side


def test_random_graphs_are_cut_as_scipy_cuts_them():
    rng = np.random.default_rng(0)
    for _ in range(200):
        count = int(rng.integers(3, 25))
        widths = rng.integers(1, 6, (count + 1, count + 1)) * (rng.random((count + 1, count + 1)) < 3 / count)
        np.fill_diagonal(widths, 0)
        widths[count], widths[:, count] = 0, 0
        edges = [(int(tail), int(head), int(widths[tail, head])) for tail, head in np.argwhere(widths)]
        sinks = rng.choice(np.arange(1, count), rng.integers(1, count), replace=False).tolist()
        widths[sinks, count] = 1 << 20
        graph = csr_array(widths.astype(np.int32))
        spare = graph - maximum_flow(graph, 0, count).flow
        expected = set(breadth_first_order((spare > 0).T, count, return_predecessors=False).tolist()) - {count}
        assert sink_side(edges, 0, sinks) == expected
