"""A minimum cut of a graph. SciPy has one, but importing it costs more time and memory than most gradients do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable


def sink_side(edges: Iterable[tuple[int, int, float]], source: int, sinks: Iterable[int]) -> set[int]:
    """The nodes that a cheapest cut between `source` and all `sinks` leaves with the sinks; of such cuts, the fewest.

    Each edge is a tail, a head and a capacity. This is push-relabel: the source floods its edges, and in each round the
    nodes pass what they hold toward the sinks, the furthest first. It ends when nothing that is held can reach a sink.
    """
    room: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(int))
    listed = list(edges)
    endless = 1 + sum(capacity for _, _, capacity in listed if capacity != math.inf)
    for tail, head, capacity in listed:
        room[tail][head] += min(capacity, endless)
        room[head][tail] += 0
    held, roots = defaultdict(int, room.pop(source, {})), list(dict.fromkeys(sinks))
    while True:
        distance, found = dict.fromkeys(roots, 0), list(roots)
        for head in found:
            for tail in room[head]:
                if tail not in distance and room[tail][head]:
                    distance[tail] = distance[head] + 1
                    found.append(tail)
        if not any(held[node] for node in found[len(roots) :]):
            return set(found)
        for tail in reversed(found[len(roots) :]):
            for head, left in room[tail].items() if held[tail] else ():
                if left and distance.get(head) == distance[tail] - 1:
                    flow = min(left, held[tail])
                    room[tail][head] -= flow
                    room[head][tail] += flow
                    held[tail] -= flow
                    held[head] += flow
