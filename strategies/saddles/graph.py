"""The graph of minima connected by saddles: merge levels and minimax paths."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple


class Edge(NamedTuple):
    """A saddle between the minima `a` and `b`. Edges sort by loss."""

    loss: float
    saddle: int
    a: int
    b: int


class MergeEvent(NamedTuple):
    """The merge of two components at `edge`. Each is identified by its lowest minimum."""

    edge: Edge
    lower: int
    higher: int


def iter_merge_events(edges: Iterable[Edge], ranks: Mapping[int, float]) -> Iterator[MergeEvent]:
    """Yield merges in order of loss (Kruskal) of components that have minima in `ranks`.

    The lowest-ranked minimum represents its component. Minima that are not in `ranks` are only
    intermediate nodes.
    """
    parents: dict[int, int] = {}

    def find_root(minimum: int) -> int:
        while (parent := parents.get(minimum, minimum)) != minimum:
            parents[minimum] = parents.get(parent, parent)
            minimum = parent
        return minimum

    def get_sort_key(minimum: int) -> tuple[float, int]:
        return ranks.get(minimum, math.inf), minimum

    for edge in sorted(edges):
        lower, higher = sorted((find_root(edge.a), find_root(edge.b)), key=get_sort_key)
        if lower != higher:
            parents[higher] = lower
            if higher in ranks:
                yield MergeEvent(edge, lower, higher)


def find_shortest_path[Name](
    get_edges: Callable[[int], Iterable[tuple[int, float, Name]]], start: int, goals: set[int]
) -> list[tuple[int, Name]] | None:
    """Return the shortest path from `start` to the nearest of `goals` (Dijkstra).

    The path lists (minimum, edge name) for each minimum after `start`. `get_edges` returns
    (neighbour, length, name) for each edge of a minimum.
    """
    predecessors: dict[int, tuple[int, Name]] = {}
    distances = {start: 0.0}
    queue = [(0.0, start)]
    while queue:
        distance, current = heapq.heappop(queue)
        if current in goals:
            steps = []
            while current != start:
                previous, name = predecessors[current]
                steps.append((current, name))
                current = previous
            return steps[::-1]
        for neighbour, edge_length, name in (
            get_edges(current) if distance == distances[current] else ()
        ):
            if distance + edge_length < distances.get(neighbour, math.inf):
                distances[neighbour] = distance + edge_length
                predecessors[neighbour] = current, name
                heapq.heappush(queue, (distance + edge_length, neighbour))
    return None


def find_minimax_path(edges: Iterable[Edge], start: int, end: int) -> list[tuple[int, int]] | None:
    """Return (minimum, preceding saddle) pairs from `start` to `end`; None if unconnected.

    The path minimises the highest saddle, and then the number of saddles.
    """
    edges = sorted(edges)
    if start == end:
        return []
    merge = next(iter_merge_events(edges, {start: 0, end: 1}), None)
    if merge is None:
        return None
    adjacency: dict[int, list[tuple[int, float, int]]] = {}
    for edge in edges[: edges.index(merge.edge) + 1]:
        adjacency.setdefault(edge.a, []).append((edge.b, 1.0, edge.saddle))
        adjacency.setdefault(edge.b, []).append((edge.a, 1.0, edge.saddle))
    return find_shortest_path(adjacency.__getitem__, start, {end})
