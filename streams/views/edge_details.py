"""Adjacency lists, and each edge's calls by period and cell, and its active days."""

import numpy as np

from celltide.records import CALL, MISSED, SMS
from models.arrays import ensure_capacity
from models.kernels import kernel
from streams.engine.aggregates import count_day_bitset_words
from streams.engine.rows import KIND_MASK, OUTGOING
from streams.views.containers import AdjacencyLists, SparseTable
from streams.views.day_bitsets import expand_day_bitsets, update_day_bit
from streams.views.graph import DerivedView, GraphView

CALL_TYPE_COUNT = 3  # made, received, and missed by the edge's node
PERIOD_HOURS = 3


class EdgeDetailView(DerivedView):
    """What is known of the edges of `graph` beyond their counts."""

    def __init__(self, graph: GraphView) -> None:
        super().__init__(graph)
        word_count = count_day_bitset_words(graph.namespace.settings.window_days)
        self._periods = np.zeros((0, CALL_TYPE_COUNT, 24 // PERIOD_HOURS), np.int32)
        self._day_bitsets = np.zeros((0, word_count), np.uint64)
        self._adjacency, self._locations = AdjacencyLists(), SparseTable(1, np.int32)

    def add_edges(self, edges: np.ndarray) -> None:
        edge_node = self.graph.edge_node
        self._adjacency.append_items(edge_node[edges], edges)
        self._periods = ensure_capacity(self._periods, len(edge_node))
        self._day_bitsets = ensure_capacity(self._day_bitsets, len(edge_node))

    def apply_deltas(self, rows: np.ndarray, nodes: np.ndarray, cells: np.ndarray) -> None:
        call_types = np.full(len(rows), -1, np.int8)
        _apply_edge_deltas(rows, self.graph.edge_has_contact, self._periods, self._day_bitsets, call_types)
        calls = np.flatnonzero((cells >= 0) & (call_types >= 0))
        keys = cells[calls] * CALL_TYPE_COUNT + call_types[calls]
        self._locations.increment_values(rows["edge"][calls], keys, rows["sign"][calls])

    @property
    def edge_periods(self) -> np.ndarray:
        """Call counts, shaped (edges, call types, three-hour periods of the local day)."""
        return self._periods[: len(self.graph.edge_node)]

    def get_edge_active_days(self, edges: np.ndarray) -> np.ndarray:
        """Return whether each of `edges` had a call or an SMS, shaped (edges, days up to stream time's)."""
        return expand_day_bitsets(self._day_bitsets[edges], self.graph.window)

    def get_node_edges(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `(indptr, edges)` for `nodes` in CSR form, including expired edges."""
        return self._adjacency.get_items(nodes)

    def get_edge_locations(self, edges: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return `(indptr, cell, call_type, call_count)` for `edges` in CSR form. The cell is the node's."""
        indptr, keys, counts = self._locations.get_rows(edges)
        return indptr, *np.divmod(keys, CALL_TYPE_COUNT), counts[:, 0]


@kernel
def _apply_edge_deltas(
    rows: np.ndarray,
    has_contact: np.ndarray,
    periods: np.ndarray,
    day_bitsets: np.ndarray,
    call_types: np.ndarray,
) -> None:
    """Add `rows` to `periods` and `day_bitsets`, and write the type of each call to `call_types`."""
    for i in range(len(rows)):
        row = rows[i]
        kind = row.flags & KIND_MASK
        if has_contact[row.edge]:
            if kind <= SMS:
                update_day_bit(row, day_bitsets, row.edge)
            if kind == CALL:
                call_types[i] = 0 if row.flags & OUTGOING else 1
            elif kind == MISSED and not row.flags & OUTGOING:
                call_types[i] = 2
            if call_types[i] >= 0:
                periods[row.edge, call_types[i], row.hour // PERIOD_HOURS] += row.sign
