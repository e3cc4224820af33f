"""Puts nodes after those whose outputs they read. The standard asks for that, but not every converter does it."""

from __future__ import annotations

import bisect
from collections import ChainMap
from collections.abc import Iterable, Iterator

from pir.errors import LoadError
from pir.formats.onnx import proto

Visible = ChainMap[str, None]


def sort_model(model: proto.Model) -> None:
    """Nodes that are in order stay as they are."""
    if model.graph:
        _sort_graph(model.graph, ChainMap())
    for function in model.functions:
        _sort(function.nodes, function.inputs, ChainMap())


def _sort_graph(graph: proto.Graph, outer: Visible) -> list[str]:
    """Gives the names that the graph reads from outside."""
    given = [*(info.name for info in graph.inputs), *graph.stored()]
    captured = _sort(graph.nodes, given, outer)
    own = {*given, *(name for node in graph.nodes for name in node.outputs)}
    return list(dict.fromkeys([*captured, *(info.name for info in graph.outputs if info.name not in own)]))


def _sort(nodes: list[proto.Node], given: Iterable[str], outer: Visible) -> list[str]:
    own, captured = dict.fromkeys(given), []
    writers: dict[str, list[int]] = {}
    for index, node in enumerate(nodes):
        for name in node.outputs:
            writers.setdefault(name, []).append(index)
    visible, sources, ordered = outer.new_child(own), [], True
    for index, node in enumerate(nodes):
        found = []
        for name in node.inputs + [name for graph in proto.subgraphs(node) for name in _sort_graph(graph, visible)]:
            if not name:
                continue
            if earlier := bisect.bisect_left(writers.get(name, ()), index):
                found.append(writers[name][earlier - 1])
            elif name in writers and name not in visible:  # a name from outside is that until a node takes it over
                found.append(writers[name][0])
                ordered = False
            elif name not in own:
                captured.append(name)
        sources.append(found)
        own |= dict.fromkeys(node.outputs)
    if not ordered:
        nodes[:] = [nodes[index] for index in _sources_first(nodes, sources)]
    return captured


def _sources_first(nodes: list[proto.Node], sources: list[list[int]]) -> dict[int, None]:
    done: dict[int, None] = {}
    for start in range(len(nodes)):
        path: dict[int, Iterator[int]] = {start: iter(sources[start])}
        while path:
            source = next((index for index in path[next(reversed(path))] if index not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source in path:
                cycle = [repr(nodes[index].label) for index in list(path)[list(path).index(source) :]]
                shown = cycle if len(cycle) <= 8 else [*cycle[:7], f"{len(cycle) - 7:,} more"]
                raise LoadError(f"the nodes form a cycle: {', which needs '.join([*shown, cycle[0]])}")
            else:
                path[source] = iter(sources[source])
    return done
