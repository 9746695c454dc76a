"""Label evidence: the probability that a random walk of 1 to 4 steps ends on a seed of each class.

A seed's training inputs must exclude its own label, which returning walks would leak. Their probability
follows exactly from the seed's two-hop neighbourhood, so each seed is left out singly. That is cross-fitting
with no folds and no randomness.
"""

from dataclasses import dataclass

import numpy as np

from models.arrays import ensure_capacity
from models.demographics.arrays import union_nodes
from models.demographics.averages import NeighbourAverages, create_class_table
from models.demographics.graph import DynamicGraph

MAX_HOPS = 4
TOLERANCE = 5e-3


def replace_rows(table: np.ndarray, nodes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Write `rows` (nodes, classes) at `nodes` of a padded `table`. Return each row's largest change."""
    deltas = np.abs(table.take(nodes, axis=0).T[: rows.shape[1]] - rows.T, order="C").max(axis=0)
    table[nodes, : rows.shape[1]] = rows
    return deltas.astype(np.float32)


class LabelEvidence:
    """Pᵏ Y for each k, where P is the random walk and Y holds the seeds' labels."""

    def __init__(self, graph: DynamicGraph, class_count: int) -> None:
        self._graph, self._class_count = graph, class_count
        self._seed_indicators = create_class_table(class_count)
        self._hop_averages = [NeighbourAverages(graph, class_count, TOLERANCE) for _ in range(MAX_HOPS)]

    def apply_changes(self, labels: np.ndarray, changed_nodes: np.ndarray) -> list[np.ndarray]:
        """Apply new edges or `labels` at `changed_nodes`, and return the nodes recomputed at each hop."""
        self._seed_indicators = source = ensure_capacity(self._seed_indicators, self._graph.node_count)
        is_seed = (labels[changed_nodes, None] == np.arange(self._class_count)) & (
            self._graph.strength[changed_nodes, None] > 0
        )
        nodes, deltas, recomputed = changed_nodes, replace_rows(source, changed_nodes, is_seed), []
        for hop in self._hop_averages:
            nodes, deltas = hop.apply_source_changes(source, nodes, deltas, changed_nodes)
            source = hop.values
            recomputed.append(nodes)
        return recomputed

    def get_evidence(self, nodes: np.ndarray, hops: int = MAX_HOPS) -> np.ndarray:
        """Return the evidence (hops, classes, nodes) at `nodes` for walks of 1 to `hops` steps."""
        return np.array(
            [hop.values.take(nodes, axis=0).T[: self._class_count] for hop in self._hop_averages[:hops]]
        )


@dataclass(frozen=True)
class SelfContribution:
    """The contribution of some seeds' own labels to the evidence, at the seeds and at their neighbours."""

    return_probability: np.ndarray
    """By hop and seed: the probability that a walk from the seed has returned to it."""
    seed_index: np.ndarray
    """For each edge of the seeds, the index of its source seed."""
    neighbour: np.ndarray
    step_probability: np.ndarray
    """For each edge, the probability that a walk from the seed takes it."""
    reverse_probability: np.ndarray
    """By hop (1 and 2) and edge: the probability that a walk from the neighbour is at the seed."""


def compute_self_contribution(graph: DynamicGraph, seeds: np.ndarray) -> SelfContribution:
    """Return the self-contribution of `seeds` in `graph`.

    It uses the walk's reversibility: s[v] Pᵏ[v, u] = s[u] Pᵏ[u, v] for strengths s.
    """
    from scipy import sparse  # only a fit needs it

    strength = graph.strength
    row, neighbour, weight = graph.get_edges(seeds)
    step = weight / strength[seeds[row]]
    intermediate_nodes = union_nodes(neighbour)
    onward_row, end, onward_weight = graph.get_edges(intermediate_nodes)
    first_step = sparse.csr_array(
        (step, (row, np.searchsorted(intermediate_nodes, neighbour))), (len(seeds), len(intermediate_nodes))
    )
    onward_step = onward_weight / strength[intermediate_nodes[onward_row]]
    two_step_matrix = first_step @ sparse.csr_array(
        (onward_step, (onward_row, end)), (len(intermediate_nodes), graph.node_count)
    )
    two_step_matrix.sort_indices()

    two_step_probability = np.asarray(two_step_matrix[row, neighbour]) if len(row) else step
    reverse_probability_by_hop = (
        np.array([step, two_step_probability]) * strength[seeds[row]] / strength[neighbour]
    )
    two_step_row = np.repeat(np.arange(len(seeds)), np.diff(two_step_matrix.indptr))
    return_probabilities = [
        np.zeros(len(seeds)),
        np.bincount(row, step * reverse_probability_by_hop[0], len(seeds)),
        np.bincount(row, step * reverse_probability_by_hop[1], len(seeds)),
        np.bincount(two_step_row, two_step_matrix.data**2 / strength[two_step_matrix.indices], len(seeds))
        * strength[seeds],
    ]
    return SelfContribution(
        np.array(return_probabilities), row.astype(np.int32), neighbour, step, reverse_probability_by_hop
    )
