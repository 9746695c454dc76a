"""One shard's event rows, a day at a time."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from celltide.namespace import Namespace
from streams.engine.rows import select_rows
from streams.storage.snapshot import ShardSnapshot
from streams.views.changelog_reader import CellEncoder


class ShardEvents:
    """The events of shard `shard_id` of `namespace` on those local `days` that are in the window.

    `subscribers` and `contacts` (uint64, 0 for none) are indexed by a row's `edge`, which is an id within
    this object. `cell_keys` is indexed by the shard's own cell ids, of which 0 is no cell.
    """

    def __init__(self, namespace: Namespace, shard_id: int, days: Collection[int]) -> None:
        self._namespace, self._snapshot = namespace, ShardSnapshot(namespace, shard_id, {"rows": days})
        self.days, directory = (
            [day for day in self._snapshot.days if day in days],
            self._snapshot.build_directory(),
        )
        self.subscribers, self.contacts = directory.subscribers, directory.contacts
        self.cell_keys = directory.cell_keys

    @cached_property
    def _cells(self) -> tuple[np.ndarray, list[str]]:
        encoder = CellEncoder(self._namespace)
        return encoder.encode_keys(self.cell_keys), encoder.names

    @property
    def cell_names(self) -> list[str]:
        """Every shard's cells. New cells renumber them, so saved state must refer to cells by name."""
        return self._cells[1]

    @property
    def cell_map(self) -> np.ndarray:
        """The index in `cell_names` of each of `cell_keys`, or -1 for no cell."""
        return self._cells[0]

    def read_stored_rows(self, day: int) -> np.ndarray:
        """Return the rows of `day` (ROW_DTYPE, unordered) with no copy, for a kernel.

        Those with a positive `sign` are the events. Their cells are indices into `cell_keys`.
        """
        return self._snapshot.decode_rows(day)

    def read_day(self, day: int, edge_mask: np.ndarray | None = None) -> np.ndarray:
        """Return a row (ROW_DTYPE, unordered) for each side of each event on `day`.

        Its cells are indices into `cell_names`, or -1. `edge_mask`, shaped like `subscribers`, selects the
        edges to return.
        """
        rows = self.read_stored_rows(day)
        is_selected = rows["sign"] > 0
        if edge_mask is not None:
            is_selected &= edge_mask.take(rows["edge"])
        if not is_selected.all():
            rows = select_rows(rows, is_selected)
        for name in ("cell", "contact_cell"):
            rows[name] = self.cell_map.take(rows[name])
        return rows

    def iter_days(self, edge_mask: np.ndarray | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(day, read_day(day, edge_mask))` for each of `days`, in order."""
        return ((day, self.read_day(day, edge_mask)) for day in self.days)
