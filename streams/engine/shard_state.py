"""One shard's state transitions: legs or a new window in, signed rows (deltas) out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from celltide.local_calendar import LocalCalendar
from celltide.records import DAY_S
from models.kernels import kernel
from models.prefetch import PREFETCH_DISTANCE, prefetch
from streams.engine.aggregates import ShardAggregates
from streams.engine.compaction import extract_event_rows
from streams.engine.day_cache import DayCache
from streams.engine.key_encoder import KeyEncoder
from streams.engine.record_counters import RECORDS
from streams.engine.rows import (
    LAST_OF_DAY,
    MAX_DAY_COUNT,
    OUT_OF_WINDOW,
    PRIMARY_LEG,
    RAW,
    ROW_DTYPE,
    WINDOW_CHANGE,
    select_rows,
)
from streams.engine.window import RetentionWindow

SUBSCRIBER, CONTACT, CELL, CONTACT_CELL, TIME = range(5)


@dataclass
class ShardState:
    """Each transition updates `aggregates` in memory, and returns the rows for the caller to persist."""

    aggregates: ShardAggregates
    cell_encoder: KeyEncoder
    day_cache: DayCache
    calendar: LocalCalendar

    def apply_legs(
        self, legs: np.ndarray, window: RetentionWindow, record_counters: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Deduplicate, pair and sum `legs` (LEG_DTYPE, (n,)), and count them in `record_counters`.

        Return the deltas (ROW_DTYPE) and the new edge ids, or None if `window` retains none of the legs.
        """
        columns = np.empty((5, len(legs)), np.uint64)
        _extract_columns(legs, columns)
        local_times = self.calendar.to_local_seconds(columns[TIME].view(np.int64)).clip(0)
        is_used_day = np.zeros(MAX_DAY_COUNT, bool)
        _count_records(legs, local_times, record_counters, is_used_day)
        if is_used_day[: window.min_retained_day].any():
            mask = local_times >= window.min_retained_day * DAY_S
            legs, local_times, columns = select_rows(legs, mask), local_times[mask], columns.compress(mask, 1)
            is_used_day[: window.min_retained_day] = False
        if not len(legs):
            return None
        edge_ids, new_edge_ids = self.aggregates.add_edges(columns[SUBSCRIBER], columns[CONTACT])
        order = edge_ids.astype(np.int64) << 32 | np.arange(len(legs))
        order.sort()
        rows, cells = np.empty(len(legs), ROW_DTYPE), self.cell_encoder
        cell_ids, contact_cell_ids = (
            cells.encode_keys(columns[CELL]),
            cells.encode_keys(columns[CONTACT_CELL]),
        )
        _convert_legs_to_rows(legs, order, cell_ids, contact_cell_ids, local_times, rows)
        days = np.flatnonzero(is_used_day).tolist()
        deltas = self.day_cache.add_legs(
            rows, days, window.today, self.aggregates, cells.keys, record_counters
        )
        if days[0] - 1 not in window or days[-1] + 1 not in window:
            is_outside = (deltas["day"] < window.first_day) | (deltas["day"] > window.last_day)
            deltas["flags"][is_outside] |= OUT_OF_WINDOW
        self.aggregates.apply_deltas(deltas)
        return deltas, new_edge_ids

    def move_window(self, old_window: RetentionWindow, window: RetentionWindow) -> Iterator[np.ndarray]:
        """Retract the days that leave `old_window`, then add those that enter `window`. Yield the deltas."""
        stored_days = self.day_cache.row_counts_by_day
        leaving = {day for day in stored_days if day in old_window and day not in window}
        entering = {day for day in stored_days if day in window and day not in old_window}
        for days, sign, flags in ((leaving, -1, WINDOW_CHANGE | LAST_OF_DAY), (entering, 1, WINDOW_CHANGE)):
            for _, rows in self.day_cache.iter_compacted_days(days):
                deltas = extract_event_rows(rows, sign, flags)
                self.aggregates.apply_deltas(deltas)
                yield deltas

    def purge_erased_edges(
        self, is_erased: np.ndarray, window: RetentionWindow
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Sum `window` again without the edges in the mask `is_erased`. Yield each `(day, rows)` to store."""
        aggregates = self.aggregates
        is_dirty = aggregates.is_dirty.copy()
        is_dirty[aggregates.edge_node[: len(is_erased)][is_erased]] = True
        aggregates.clear_counts()
        for day, rows in self.day_cache.iter_compacted_days(set(self.day_cache.row_counts_by_day)):
            retained_rows = select_rows(rows, ~is_erased[rows["edge"]])
            if day in window:
                aggregates.apply_deltas(retained_rows)
            if len(retained_rows) < len(rows) or day in self.day_cache.dirty_days:
                yield day, retained_rows
        aggregates.is_dirty = is_dirty


@kernel
def _extract_columns(legs: np.ndarray, columns: np.ndarray) -> None:
    """NumPy would read all of `legs` again for each field."""
    for i in range(len(legs)):
        leg = legs[i]
        columns[SUBSCRIBER, i], columns[CONTACT, i], columns[TIME, i] = leg.subscriber, leg.contact, leg.time
        columns[CELL, i], columns[CONTACT_CELL, i] = leg.cell, leg.contact_cell


@kernel
def _count_records(
    legs: np.ndarray, local_times: np.ndarray, record_counters: np.ndarray, is_used_day: np.ndarray
) -> None:
    for i in range(len(legs)):
        day = np.uint64(local_times[i]) // np.uint64(DAY_S)
        record_counters[day, RECORDS] += legs[i].flags & PRIMARY_LEG != 0
        is_used_day[day] = True


@kernel
def _convert_legs_to_rows(
    legs: np.ndarray,
    order: np.ndarray,
    cell_ids: np.ndarray,
    contact_cell_ids: np.ndarray,
    local_times: np.ndarray,
    rows: np.ndarray,
) -> None:
    """`order` holds each leg's edge id in its upper 32 bits, and the leg's index in its lower."""
    for i in range(len(order)):
        index = order[i] & 0xFFFFFFFF
        prefetch(legs, order[min(i + 2 * PREFETCH_DISTANCE, len(order) - 1)] & 0xFFFFFFFF)
        leg, row = legs[index], rows[i]
        row.edge, row.time, row.duration = order[i] >> 32, leg.time, leg.duration
        row.cell = cell_ids[index]
        row.contact_cell = contact_cell_ids[index]
        row.dedup_key = leg.dedup_key
        row.part, row.bytes = leg.part, leg.bytes
        hours = np.uint64(local_times[index]) // np.uint64(3600)
        row.day, row.hour = hours // np.uint64(24), hours % np.uint64(24)
        row.flags, row.sign, row.dedup_extension = leg.flags | RAW, 0, leg.dedup_extension
