"""A node's position relative to the seeds: the paper's SIN and DTS, on the graph without its hubs."""

import numpy as np
from numba import njit

from models.arrays import ensure_capacity
from models.demographics.arrays import union_nodes
from models.demographics.graph import DynamicGraph

UNREACHED = 2**30


def count_seed_neighbours(graph: DynamicGraph, labels: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return for each of `nodes` the number of its neighbours in `graph` with a class in `labels`."""
    row, neighbour, _ = graph.get_edges(nodes)
    return np.bincount(row[labels[neighbour] >= 0], minlength=len(nodes))


class SeedDistance:
    """Exact hops from each node of `graph` to the nearest seed in `labels`, or `UNREACHED`."""

    def __init__(self, graph: DynamicGraph, labels: np.ndarray) -> None:
        self.hops, self._graph = np.full(graph.node_count, UNREACHED, np.int32), graph
        self._propagate_changes(union_nodes(np.flatnonzero(labels >= 0)), labels, invalidate=False)

    def update_distances(self, changed_nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Apply new edges and `labels` at `changed_nodes`. Return the nodes whose distance may have changed.

        Distances that lost their shortest path are invalidated first, then recomputed from valid neighbours.
        """
        self.hops = ensure_capacity(self.hops, self._graph.node_count, UNREACHED)
        invalidated_nodes = self._propagate_changes(
            changed_nodes[self.hops[changed_nodes] < UNREACHED], labels, invalidate=True
        )
        return self._propagate_changes(
            union_nodes(changed_nodes, invalidated_nodes), labels, invalidate=False
        )

    def _propagate_changes(
        self, pending_nodes: np.ndarray, labels: np.ndarray, invalidate: bool
    ) -> np.ndarray:
        visited = [pending_nodes]
        while len(pending_nodes):
            next_nodes = np.empty(self._graph.degree[pending_nodes].sum(), np.int32)
            pending_nodes = union_nodes(
                next_nodes[
                    : _relax_distances(
                        pending_nodes,
                        invalidate,
                        labels,
                        self.hops,
                        next_nodes,
                        *self._graph.adjacency_arrays,
                    )
                ]
            )
            visited.append(pending_nodes)
        return union_nodes(*visited)


@njit(cache=True, nogil=True)
def _relax_distances(  # type: ignore[no-untyped-def]
    nodes, invalidate, labels, hops, next_nodes, start, degree, strength, neighbours, weights
):
    """Check each of `nodes` against its nearest neighbour, and list in `next_nodes` those to check next."""
    count = 0
    for v in nodes:
        old_hops, min_hops = hops[v], UNREACHED
        if strength[v] > 0 and labels[v] >= 0:
            min_hops = 0
        elif strength[v] > 0:
            for j in range(start[v], start[v] + degree[v]):
                min_hops = min(min_hops, hops[neighbours[j]] + 1)
        if min_hops > old_hops if invalidate else min_hops < old_hops:
            hops[v] = UNREACHED if invalidate else min_hops
            for j in range(start[v], start[v] + degree[v]):
                neighbour_hops = hops[neighbours[j]]
                next_nodes[count] = neighbours[j]
                count += (
                    old_hops < neighbour_hops < UNREACHED if invalidate else neighbour_hops > min_hops + 1
                )
    return count
