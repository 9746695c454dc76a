"""Compaction of a day's rows: each retraction is cancelled against the row that added its event."""

from collections.abc import Iterator

import numpy as np

from models.kernels import kernel
from streams.engine.key_encoder import HASH_MULTIPLIER, KeyEncoder
from streams.engine.rows import (
    BY_BOTH,
    KIND_MASK,
    MAX_DAY_COUNT,
    OUTGOING,
    RAW,
    ROW_DTYPE,
    TRANSIENT_FLAGS,
)


def count_rows_by_day(rows: np.ndarray) -> dict[int, int]:
    """Return the number of `rows` (ROW_DTYPE) on each day that has any, in the order of the days."""
    counts = np.zeros(MAX_DAY_COUNT, np.int32)
    first_day, last_day = _count_rows_by_day(rows, counts)
    return {
        day: count for day, count in enumerate(counts[first_day : last_day + 1].tolist(), first_day) if count
    }


def group_rows_by_day(rows: np.ndarray, days: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield `(day, a copy of its rows)`, in order, for each of `days` that occurs in `rows`."""
    counts = {day: count for day, count in count_rows_by_day(rows).items() if day in days}
    cursors, grouped_rows = np.full(MAX_DAY_COUNT, -1), np.empty(sum(counts.values()), ROW_DTYPE)
    cursors[list(counts)] = np.cumsum([0, *counts.values()])[:-1]
    _scatter_rows(rows, cursors, grouped_rows)
    for day, count in counts.items():
        yield day, grouped_rows[cursors[day] - count : cursors[day]]


def compact_rows(rows: np.ndarray) -> np.ndarray:
    """Return the same legs and events as `rows`, without retractions, as a view. Modifies `rows`."""
    keys, retraction_keys = np.empty((2, len(rows)), np.uint64)
    if not (retraction_count := _hash_events(rows, keys, retraction_keys)):
        return rows
    encoder = KeyEncoder(capacity=4 * retraction_count)  # sparse, since most look-ups miss
    retraction_counts = np.bincount(encoder.encode_keys(retraction_keys[:retraction_count]))
    return rows[_cancel_retractions(rows, encoder.find_ids(keys), retraction_counts) :]


def extract_event_rows(rows: np.ndarray, sign: int = 1, flags: int = 0) -> np.ndarray:
    """Return those of the compacted `rows` that are events, with `sign` and also `flags`. Modifies `rows`."""
    return rows[: _extract_event_rows(rows, sign, flags)]


@kernel
def _count_rows_by_day(rows: np.ndarray, counts: np.ndarray) -> tuple[int, int]:
    first_day, last_day = MAX_DAY_COUNT, 0
    for i in range(len(rows)):
        counts[rows[i].day] += 1
        first_day, last_day = min(first_day, rows[i].day), max(last_day, rows[i].day)
    return first_day, last_day


@kernel
def _scatter_rows(rows: np.ndarray, cursors: np.ndarray, grouped_rows: np.ndarray) -> None:
    """A counting sort. `cursors` holds each day's start in `grouped_rows`, and then its end, or else -1."""
    for i in range(len(rows)):
        if cursors[rows[i].day] >= 0:
            grouped_rows[cursors[rows[i].day]] = rows[i]
            cursors[rows[i].day] += 1


@kernel
def _hash_two_fields(key: np.uint64, first: int, second: int) -> np.uint64:
    mixed = (key ^ np.uint64(np.int64(first) << 32 | np.uint32(second))) * HASH_MULTIPLIER
    return mixed ^ (mixed >> np.uint64(29))


@kernel
def _hash_events(rows: np.ndarray, keys: np.ndarray, retraction_keys: np.ndarray) -> int:
    """Hash each row's event and clear its transient flags. Return the number of retractions."""
    count = 0
    for i in range(len(rows)):
        row = rows[i]
        row.flags &= ~TRANSIENT_FLAGS
        key = _hash_two_fields(np.uint64(0), row.edge, row.time)
        key = _hash_two_fields(key, row.duration, row.flags & (KIND_MASK | OUTGOING | BY_BOTH))
        key = _hash_two_fields(key, row.cell, row.contact_cell)
        keys[i] = retraction_keys[count] = _hash_two_fields(key, row.bytes >> 32, row.bytes)
        count += row.sign < 0
    return count


@kernel
def _cancel_retractions(rows: np.ndarray, event_ids: np.ndarray, retraction_counts: np.ndarray) -> int:
    """Move the rows that remain to the end of `rows`, and return the index of the first."""
    start = len(rows)
    for i in range(len(rows) - 1, -1, -1):
        row = rows[i]
        if event_ids[i] >= 0 and (row.sign < 0 or retraction_counts[event_ids[i]]):
            retraction_counts[event_ids[i]] -= row.sign > 0
            row.sign = 0
        if row.sign or row.flags & RAW:
            start -= 1
            if start > i:
                rows[start] = row
    return start


@kernel
def _extract_event_rows(rows: np.ndarray, sign: int, flags: int) -> int:
    count = 0
    for i in range(len(rows)):
        if rows[i].sign > 0:
            if count < i:
                rows[count] = rows[i]
            rows[count].sign = sign
            rows[count].flags |= flags
            count += 1
    return count
