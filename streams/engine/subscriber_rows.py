"""A day's rows sorted by subscriber, so that a late leg reads only those of its own subscriber."""

from typing import NamedTuple

import numpy as np

from models.kernels import inline_kernel, kernel
from streams.engine.spill_file import SpillFile


class SubscriberRows(NamedTuple):
    nodes: np.ndarray  # int32, (n,), sorted: each row's node id
    rows: np.ndarray  # ROW_DTYPE, (n,)


def sort_by_subscriber(rows: np.ndarray, edge_node: np.ndarray) -> SubscriberRows:
    """Return a copy of `rows` (ROW_DTYPE, (n,)) in order of node id. `edge_node` maps edge ids to those."""
    keys = edge_node.take(rows["edge"]).astype(np.int64) << 32 | np.arange(len(rows))
    keys.sort()
    return SubscriberRows((keys >> 32).astype(np.int32), rows.take(keys & 0xFFFFFFFF))


def spill_to_disk(table: SubscriberRows) -> SubscriberRows:
    """Return `table` mapped from an unnamed temporary file, so that the kernel can reclaim its memory."""
    if not len(table.rows):
        return table
    contents = f"a day's {len(table.rows):,} rows for late records"
    return SubscriberRows(*SpillFile(list(table), contents).arrays)


@kernel
def copy_subscriber_rows(
    leg_nodes: np.ndarray,
    leg_days: np.ndarray,
    day: int,
    is_loaded: np.ndarray,
    written_nodes: np.ndarray,
    written_rows: np.ndarray,
    unwritten_nodes: np.ndarray,
    unwritten_rows: np.ndarray,
    output: np.ndarray,
    size: int,
) -> tuple[int, bool]:
    """Append to `output[:size]` the rows of `day` for each subscriber with a leg within one day of it.

    The rows come from two `SubscriberRows`. Nodes set in `is_loaded` are skipped, and copied ones are set.
    Return the new size, and whether `output` had the capacity for every subscriber.
    """
    for i in range(len(leg_nodes)):
        node = leg_nodes[i]
        if is_loaded[node] or abs(np.int64(leg_days[i]) - day) > 1:
            continue
        end = _copy_node_rows(written_nodes, written_rows, node, output, size)
        end = _copy_node_rows(unwritten_nodes, unwritten_rows, node, output, end)
        if end > len(output):
            return size, False
        is_loaded[node], size = True, end
    return size, True


@inline_kernel
def _copy_node_rows(nodes: np.ndarray, rows: np.ndarray, node: int, output: np.ndarray, size: int) -> int:
    index = np.searchsorted(nodes, node)
    while index < len(nodes) and nodes[index] == node:
        if size < len(output):
            output[size] = rows[index]
        index, size = index + 1, size + 1
    return size
