"""Migration topologies of the island model."""

from typing import Literal

Topology = Literal["ring", "full", "none"] | tuple[tuple[int, int], ...]


def list_edges(topology: Topology, island_count: int) -> list[tuple[int, int]]:
    """Return the (source, destination) pairs of `topology`."""
    if isinstance(topology, str):
        return sorted(
            (i, j) for j in range(island_count) for i in list_sources(topology, island_count, j)
        )
    for source, destination in topology:
        is_in_range = 0 <= source < island_count and 0 <= destination < island_count
        if source == destination or not is_in_range:
            raise ValueError(
                f"topology should join two different islands from 0 to {island_count - 1}; "
                f"got ({source}, {destination})"
            )
    return list(topology)


def list_sources(topology: Topology, island_count: int, destination: int) -> list[int]:
    """Return the islands that send migrants to `destination`."""
    if topology == "ring":
        return [(destination - 1) % island_count] if island_count > 1 else []
    if topology == "full":
        return [source for source in range(island_count) if source != destination]
    if isinstance(topology, str):
        return []
    return [source for source, edge_destination in topology if edge_destination == destination]
