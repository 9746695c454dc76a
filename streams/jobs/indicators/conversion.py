"""A shard's stored rows as the events that the indicators read."""

import numpy as np

from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.records import CALL
from models.indicators.events import build_events
from streams.engine.rows import BY_CALLEE, BY_CALLER, KIND_MASK, OUTGOING, select_rows
from streams.storage import reference_tables
from streams.views.cells_table import CellsTable
from streams.views.changelog_reader import CellEncoder

# This bounds memory. A shard with more events is decoded once for each group of its subscribers.
MAX_EVENTS_PER_PASS = 8_000_000


class EventConverter:
    """Converts the rows of `namespace`, for one shard at a time.

    Each cell's periods of service are numbered apart, so that a cell that has moved is two positions. Their
    ids, which index `coordinates`, are the rows of the cells table, followed by the cells that have no row
    in service.
    """

    def __init__(self, namespace: Namespace) -> None:
        self._table = CellsTable(reference_tables.read_table(namespace, "cells"))
        self._calendar = LocalCalendar(namespace.settings.timezone)
        self._encoder = CellEncoder(namespace)
        self._rows_by_day: dict[int, np.ndarray] = {}

    def set_shard(self, cell_keys: np.ndarray, subscribers: np.ndarray, contacts: np.ndarray) -> None:
        """Prepare for the shard with `cell_keys`, whose edges join `subscribers` and `contacts`, (edges,)."""
        self._edge_contacts = np.where(contacts != 0, np.arange(len(contacts), dtype=np.int32), -1)
        self._edge_is_loop = contacts == subscribers
        self._cell_ids = self._encoder.encode_keys(cell_keys)
        table_indices = {name: index for index, name in enumerate(self._table.cell_names)}
        indices = np.array([*(table_indices.get(name, -1) for name in self._encoder.names), -1])
        self._table_indices = indices[self._cell_ids]
        known_coordinates = self._table.rows.select("latitude", "longitude").to_numpy()
        self.coordinates = np.vstack([known_coordinates, np.full((len(self._encoder.names), 2), np.nan)])

    def convert_rows(self, rows: np.ndarray, day: int, edge_subscribers: np.ndarray) -> np.ndarray:
        """Return the events (EVENT_DTYPE) among the stored `rows` (ROW_DTYPE) of the local `day`.

        `edge_subscribers` (edges,) holds each edge's subscriber index, or -1 to omit its rows.
        """
        edges, flags = rows["edge"].astype(np.intp), rows["flags"].copy()
        subscribers = edge_subscribers[edges]
        # The engine mirrors a one-sided record of a self-call, which bandicoot counts once.
        is_mirrored = self._edge_is_loop[edges] & (
            flags & np.where(flags & OUTGOING, BY_CALLER, BY_CALLEE) == 0
        )
        mask = (rows["sign"] > 0) & (subscribers >= 0) & ~is_mirrored
        rows, flags = select_rows(rows, mask), flags[mask]
        return build_events(
            subscribers[mask],
            rows["time"],
            flags & KIND_MASK,
            flags & OUTGOING != 0,
            self._edge_contacts[edges[mask]],
            self._get_position_ids(day).take(rows["cell"]),
            np.where(flags & KIND_MASK == CALL, rows["duration"], rows["bytes"]),
            self._calendar.to_local_seconds(rows["time"]),
        )

    def _get_position_ids(self, day: int) -> np.ndarray:
        """Return the id on `day` of each of the shard's cells, or -1 for the unknown cell."""
        if day not in self._rows_by_day:
            rows = self._table.select_rows(day)
            self._rows_by_day[day] = np.full(len(self._table.cell_names) + 1, -1, np.int32)
            self._rows_by_day[day][self._table.cell_indices[rows]] = rows
        rows = self._rows_by_day[day][self._table_indices]
        return np.where((rows < 0) & (self._cell_ids >= 0), len(self._table.rows) + self._cell_ids, rows)
