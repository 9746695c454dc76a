"""What the shard jobs need of each day's events, from a single pass over a shard's history."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from celltide.records import SMS
from models.arrays import ensure_capacity
from models.kernels import kernel
from streams.engine.aggregates import ShardAggregates
from streams.engine.key_encoder import combine_keys
from streams.engine.rows import KIND_MASK, OUTGOING
from streams.views.day_bitsets import locate_day_bit
from streams.views.shard_events import ShardEvents

# The columns of a day's statistics. The first four count the events of each kind.
LOCATED, SUBSCRIBERS, SPAMMERS, FIRST_TIME, LAST_TIME, STAT_COUNT = range(4, 10)
# In one day a spammer contacts at least this many numbers, and under a tenth as many contact it.
MIN_SPAM_CONTACTS, SPAM_RATIO = 50, 10
# The columns of the kernel's table of edges. The last two, for incoming and outgoing, hold the latest day.
_NODE, _HAS_CONTACT, _LAST_DAY = range(3)


class DaySummaries:
    """The summaries of the days that were scanned so far, of the shard that has `aggregates`.

    `stats_by_day` holds int64 arrays of `STAT_COUNT` columns. The others are `streams.views.day_bitsets`:
    `edge_bitsets` has the days with a call or a text, by edge id of `aggregates`, and `cell_bitsets` has the
    days with an event, for each of `cell_keys`.
    """

    def __init__(self, aggregates: ShardAggregates) -> None:
        self._aggregates, word_count = aggregates, aggregates.active_day_bits.shape[2]
        self.stats_by_day: dict[int, np.ndarray] = {}
        self.edge_bitsets = np.zeros((aggregates.edges.size, word_count), np.uint64)
        self.cell_keys, self.cell_bitsets = np.zeros(0, np.uint64), np.zeros((0, word_count), np.uint64)

    def scan_days(self, events: ShardEvents) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(day, events.read_stored_rows(day))` for each day of `events`, and summarize it.

        An edge that is newer than the aggregates is omitted. Its days have changed since, so they are due.
        """
        aggregates, word_count = self._aggregates, self.edge_bitsets.shape[1]
        edge_ids = aggregates.edges.find_ids(combine_keys(events.subscribers, events.contacts))
        edge_table = np.full((len(edge_ids), _LAST_DAY + 2), -1, np.int32)
        edge_table[:, _NODE] = np.append(aggregates.edge_node, np.int32(-1)).take(edge_ids)
        edge_table[:, _HAS_CONTACT] = events.contacts != 0
        self.cell_keys = events.cell_keys
        self.cell_bitsets = ensure_capacity(self.cell_bitsets, len(self.cell_keys))[: len(self.cell_keys)]
        for day in events.days:
            rows = events.read_stored_rows(day)
            if day not in self.stats_by_day:
                self.stats_by_day[day] = stats = np.zeros(STAT_COUNT, np.int64)
                stats[FIRST_TIME] = np.iinfo(np.int64).max
                node_counts = np.zeros((aggregates.subscribers.size, 3), np.int32)
                bitsets = edge_ids, self.edge_bitsets, self.cell_bitsets, *locate_day_bit(day, word_count)
                _summarize_rows(rows, edge_table, node_counts, stats, *bitsets)
                contacted_by, contacted, edge_counts = node_counts.T
                stats[SUBSCRIBERS] = np.count_nonzero(edge_counts)
                stats[SPAMMERS] = np.count_nonzero(is_spammer(contacted, contacted_by))
            yield day, rows


def is_spammer(contacted: Any, contacted_by: Any) -> Any:
    """Return whether a day's counts of numbers `contacted` and `contacted_by` are a likely spammer's.

    Both are NumPy arrays, or both are Polars expressions.
    """
    return (contacted >= MIN_SPAM_CONTACTS) & (contacted_by * SPAM_RATIO < contacted)


@kernel
def _summarize_rows(
    rows: np.ndarray,
    edge_table: np.ndarray,
    node_counts: np.ndarray,
    stats: np.ndarray,
    edge_ids: np.ndarray,
    edge_bitsets: np.ndarray,
    cell_bitsets: np.ndarray,
    word: int,
    bit: np.uint64,
) -> None:
    """`node_counts` receives the distinct incoming contacts, outgoing contacts, and edges by direction."""
    first_time, last_time, located_count = stats[FIRST_TIME], 0, 0
    for i in range(len(rows)):
        row = rows[i]
        edge, kind, out = row.edge, row.flags & KIND_MASK, np.int64(row.flags & OUTGOING != 0)
        node, has_contact = edge_table[edge, _NODE], edge_table[edge, _HAS_CONTACT]
        if row.sign <= 0 or node < 0:
            continue
        # An event has a row for each identified party, and is counted on the caller's if there is one.
        is_primary = out | (1 - has_contact)
        stats[kind] += is_primary
        located_count += is_primary & ((row.cell | row.contact_cell) != 0)
        first_time, last_time = min(first_time, row.time), max(last_time, row.time)
        is_first = np.int32(edge_table[edge, _LAST_DAY + out] != row.day)
        edge_table[edge, _LAST_DAY + out] = row.day
        node_counts[node, out] += is_first & has_contact
        node_counts[node, 2] += is_first
        edge_bitsets[edge_ids[edge], word] |= bit * np.uint64(kind <= SMS)
        cell_bitsets[row.cell, word] |= bit
    stats[FIRST_TIME], stats[LAST_TIME], stats[LOCATED] = first_time, last_time, located_count
