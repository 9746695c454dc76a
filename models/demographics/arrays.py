"""Node sets, represented as sorted int32 arrays."""

from collections.abc import Iterator

import numpy as np

from models.blocks import iter_blocks

NO_NODES = np.empty(0, np.int32)


def union_nodes(*node_sets: np.ndarray) -> np.ndarray:
    """Return the sorted distinct nodes of `node_sets`. Sorting is far faster than `np.unique`'s hashing."""
    nodes = np.concatenate(node_sets, dtype=np.int32)
    nodes.sort()
    is_first = np.ones(len(nodes), bool)
    np.not_equal(nodes[1:], nodes[:-1], out=is_first[1:])
    return nodes[is_first]


def iter_node_chunks(nodes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield slices of `nodes` short enough that one slice's input table fits in the CPU cache."""
    return iter_blocks(nodes, 2048)
