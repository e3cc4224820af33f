"""A minimum cut of a graph. SciPy has one, but importing it costs more memory than most gradients do."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable


def sink_side(edges: Iterable[tuple[int, int, float]], source: int, sinks: Iterable[int]) -> set[int]:
    """The nodes that a cheapest cut between `source` and all `sinks` leaves with the sinks; of such cuts, the fewest.

    Each edge is a tail, a head and a capacity. Flow is led to one sink after another, along shortest paths that are
    searched from the sink backwards. What a failed search has visited can get no more flow, and is not searched again.
    """
    room_into: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(int))
    for tail, head, capacity in edges:
        room_into[head][tail] += capacity
    cut_off: set[int] = set()

    def search(sink: int) -> dict[int, int]:
        """For each node that was visited, the next on its way to `sink`."""
        onward, pending = {sink: sink}, deque([sink])
        while pending and source not in onward:
            head = pending.popleft()
            for tail, room in room_into[head].items():
                if room and tail not in onward and tail not in cut_off:
                    onward[tail] = head
                    pending.append(tail)
        return onward

    for sink in sinks:
        while source in (onward := search(sink)):
            path, tail = [], source
            while tail != sink:
                path.append((tail, onward[tail]))
                tail = onward[tail]
            flow = min(room_into[head][tail] for tail, head in path)
            for tail, head in path:
                room_into[head][tail] -= flow
                room_into[tail][head] += flow
        cut_off.update(onward)
    return cut_off
