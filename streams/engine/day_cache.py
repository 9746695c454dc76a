"""The rows of a shard that are in memory, and those that their day's blob does not hold yet.

A recent day is loaded whole when a leg needs it. An older day is loaded one subscriber at a time, and its
new rows stay *unwritten*, in the checkpoint, until they are enough to amortize a rewrite of its blob.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from models.arrays import ensure_capacity
from streams.engine import compaction
from streams.engine.aggregates import ShardAggregates
from streams.engine.leg_index import LegIndex
from streams.engine.rows import ROW_DTYPE, concatenate_rows
from streams.engine.subscriber_rows import (
    SubscriberRows,
    copy_subscriber_rows,
    sort_by_subscriber,
    spill_to_disk,
)

# Eviction is not worth a checkpoint for fewer rows than this.
MIN_EVICTION_ROWS = 200_000
# Late legs may keep old rows in memory, up to this many and four times the busiest day's.
MAX_LATE_ROWS = 2_000_000
# An older day's blob is rewritten once it has at most this many rows for each unwritten one.
MAX_WRITE_AMPLIFICATION = 8
RECENT_DAYS = 1  # before the day of stream time

_NO_ROWS = np.empty(0, ROW_DTYPE)


class DayCache:
    def __init__(
        self,
        load_day: Callable[[int], np.ndarray],
        row_counts_by_day: dict[int, int],
        unwritten_rows_by_day: dict[int, np.ndarray],
    ) -> None:
        """`load_day` returns the rows of a day's blob, and `unwritten_rows_by_day` holds the later ones.

        `row_counts_by_day` counts both, and is updated in place.
        """
        self._load_day, self.row_counts_by_day = load_day, row_counts_by_day
        # Unwritten rows are here as of the last checkpoint or restore, and then in `_added_slices`.
        self._unwritten_rows = unwritten_rows_by_day
        self._added_slices: list[slice] = []  # of the leg index's rows
        self._unwritten_counts = Counter({day: len(rows) for day, rows in unwritten_rows_by_day.items()})
        self._leg_index = LegIndex()
        self._last_used_at: dict[int, int] = {}  # for each day loaded whole, `_leg_count` at its last use
        self._leg_count = 0
        self._is_node_loaded: dict[int, np.ndarray] = {}  # for each day loaded by subscriber
        self._written_tables: dict[int, SubscriberRows] = {}
        self._unwritten_tables: dict[int, SubscriberRows] = {}

    @property
    def dirty_days(self) -> set[int]:
        """The days with unwritten rows."""
        return set(self._unwritten_counts)

    def add_legs(
        self,
        legs: np.ndarray,
        days: list[int],
        today: int,
        aggregates: ShardAggregates,
        cell_keys: np.ndarray,
        record_counters: np.ndarray,
    ) -> np.ndarray:
        """Load the rows within a day of `legs`, which fall on `days`, merge them, and return the added rows.

        `today` is the day of stream time, and `aggregates` supplies the edges. See `LegIndex.add_legs` for
        `cell_keys` and `record_counters`.
        """
        self._leg_count += len(legs)
        old_days = []
        for day in sorted({day + step for day in days for step in (-1, 0, 1)}):
            if day not in self._last_used_at and day in self.row_counts_by_day:
                if day < today - RECENT_DAYS or day in self._is_node_loaded:
                    old_days.append(day)
                    continue
                self._leg_index.load_rows(self._read_day_rows(day), aggregates.edges.size)
            self._last_used_at[day] = self._leg_count
        if old_days:
            self._load_subscribers(legs, old_days, aggregates)
        start = len(self._leg_index.rows)
        deltas = self._leg_index.add_legs(legs, aggregates.edges.size, cell_keys, record_counters)
        if len(deltas):
            self._added_slices.append(slice(start, start + len(deltas)))
            self._leg_index.confirm_last_of_day(deltas, aggregates.edge_node[: aggregates.edges.size])
            for day, count in compaction.count_rows_by_day(deltas).items():
                self.row_counts_by_day[day] = self.row_counts_by_day.get(day, 0) + count
                self._unwritten_counts[day] += count
        return deltas

    def _load_subscribers(self, legs: np.ndarray, days: list[int], aggregates: ShardAggregates) -> None:
        """Load the rows on the sorted `days` of each subscriber with one of `legs` within a day of them."""
        edge_node, late_indices = aggregates.edge_node, np.flatnonzero(legs["day"] <= days[-1] + 1)
        leg_nodes, leg_days = edge_node.take(legs["edge"][late_indices]), legs["day"][late_indices]
        rows, size = np.empty(4096, ROW_DTYPE), 0
        for day in days:
            if day not in self._written_tables:
                self._written_tables[day] = spill_to_disk(sort_by_subscriber(self._load_day(day), edge_node))
            if day not in self._unwritten_tables:
                self._unwritten_tables[day] = sort_by_subscriber(
                    self._unwritten_rows.get(day, _NO_ROWS), edge_node
                )
            is_loaded = self._is_node_loaded[day] = ensure_capacity(
                self._is_node_loaded.get(day, np.zeros(0, bool)), aggregates.subscribers.size
            )
            tables = *self._written_tables[day], *self._unwritten_tables[day]
            while True:
                size, is_complete = copy_subscriber_rows(
                    leg_nodes, leg_days, day, is_loaded, *tables, rows, size
                )
                if is_complete:
                    break
                rows = ensure_capacity(rows, 2 * len(rows))
        self._leg_index.load_rows(rows[:size], aggregates.edges.size)

    def _read_day_rows(self, day: int, added_rows: np.ndarray = _NO_ROWS) -> np.ndarray:
        return concatenate_rows([self._load_day(day), self._unwritten_rows.get(day, _NO_ROWS), added_rows])

    def _group_added_rows(self, days: set[int]) -> dict[int, np.ndarray]:
        """Return the rows that `add_legs` has added on each of `days` since the last checkpoint."""
        if not days:
            return {}
        rows = self._leg_index.rows
        return dict(
            compaction.group_rows_by_day(concatenate_rows([rows[part] for part in self._added_slices]), days)
        )

    def iter_compacted_days(self, days: set[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(day, a compacted copy of its rows)` for each of `days`, whether it is loaded or not."""
        if loaded_days := days.intersection(self._last_used_at):
            for day, rows in compaction.group_rows_by_day(self._leg_index.rows, loaded_days):
                yield day, compaction.compact_rows(rows)
        added_rows = self._group_added_rows(days.intersection(self._is_node_loaded))
        for day in sorted(days - loaded_days):
            yield day, compaction.compact_rows(self._read_day_rows(day, added_rows.get(day, _NO_ROWS)))

    def select_days_to_write(self, today: int, max_unwritten_rows: int) -> set[int]:
        """Return the days whose blobs a checkpoint rewrites, so as to retain at most `max_unwritten_rows`.

        `today` is the day of stream time.
        """
        days, retained_count = set(), 0
        for day, count in reversed(self._unwritten_counts.most_common()):
            if (
                day >= today - RECENT_DAYS
                or count * MAX_WRITE_AMPLIFICATION >= self.row_counts_by_day[day]
                or retained_count + count > max_unwritten_rows
            ):
                days.add(day)
            else:
                retained_count += count
        return days

    def count_rows(self, days: set[int]) -> int:
        """Return the rows that a checkpoint writes if it rewrites the blobs of `days`."""
        return sum(
            self.row_counts_by_day[day] if day in days else count
            for day, count in self._unwritten_counts.items()
        )

    @property
    def needs_eviction(self) -> bool:
        """Whether to evict. A day is idle once enough legs have passed without it to amortize a reload."""
        loaded_row_count = len(self._leg_index.rows)
        idle_row_count = sum(
            self.row_counts_by_day.get(day, 0)
            for day, used_at in self._last_used_at.items()
            if self._leg_count - used_at > loaded_row_count // 8
        )
        is_over_limit = loaded_row_count > MAX_LATE_ROWS + 4 * max(self.row_counts_by_day.values(), default=0)
        return is_over_limit or idle_row_count > max(MIN_EVICTION_ROWS, loaded_row_count // 4)

    def delete_days(self, days: list[int]) -> None:
        """Remove the expired `days`."""
        self.mark_written(days)
        for day in days:
            del self.row_counts_by_day[day]

    def mark_written(self, days: list[int]) -> None:
        """Record that the pending commit replaces the blobs of `days`."""
        for day in days:
            self._unwritten_counts.pop(day, None)
            self._unwritten_rows.pop(day, None)
            self._written_tables.pop(day, None)

    def finish_checkpoint(self, evict: bool) -> np.ndarray:
        """Return the rows that stay unwritten, for the checkpoint. `evict` forces an eviction."""
        for day, rows in self._group_added_rows(self.dirty_days).items():
            self._unwritten_rows[day] = concatenate_rows([self._unwritten_rows.get(day, _NO_ROWS), rows])
        self._added_slices, self._unwritten_tables = [], {}
        if evict or self.needs_eviction:
            capacity = 2 * len(self._leg_index.rows)
            del self._leg_index  # so that the next one reuses its memory
            self._leg_index, self._last_used_at, self._is_node_loaded = LegIndex(capacity), {}, {}
        return concatenate_rows(list(self._unwritten_rows.values()))
