"""The routine model's input, from one shard's events."""

from collections.abc import Iterable

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from models.grouped import compute_group_starts
from models.kernels import kernel
from models.routines.visits import DAYS_PER_WEEK, HOURS_PER_DAY, Visits
from streams.engine.key_encoder import KeyEncoder
from streams.views.shard_events import ShardEvents

HOUR_BITS = 5


class VisitLog:
    """The located events of `subscribers` in `events`, as a key of cell, day and hour each, by subscriber.

    `event_counts` has each subscriber's events in the window, and any beyond that are ignored, since they are
    newer. `rows_by_day` yields each day of `events` with its stored rows. Cells are indices into
    `cell_names`, which is sorted, so that no result depends on their arrival order.
    """

    def __init__(
        self,
        events: ShardEvents,
        subscribers: np.ndarray,
        event_counts: np.ndarray,
        rows_by_day: Iterable[tuple[int, np.ndarray]],
    ) -> None:
        self.cell_names, cell_ranks = np.unique(np.array(events.cell_names, object), return_inverse=True)
        first_day, last_day = min(events.days, default=0), max(events.days, default=0)
        first_monday = first_day - (first_day + 3) % DAYS_PER_WEEK  # day 0 is a Thursday
        self._cell_shift = HOUR_BITS + (last_day - first_monday).bit_length()
        self._subscriber_shift = self._cell_shift + len(self.cell_names).bit_length()
        # The rank after the last stands for no cell, and for a key that no event has filled.
        cell_keys = np.append(cell_ranks, len(cell_ranks)).take(events.cell_map) << self._cell_shift
        self._starts = np.concatenate([[0], np.cumsum(event_counts)])
        dtype = np.uint32 if self._subscriber_shift <= 32 else np.int64
        self._keys = np.full(self._starts[-1], len(cell_ranks) << self._cell_shift, dtype)
        edge_subscriber = KeyEncoder(subscribers.copy()).find_ids(events.subscribers)
        free_ranges = np.stack([self._starts[:-1], self._starts[1:]], axis=1)
        for day, rows in rows_by_day:
            day_key = day - first_monday << HOUR_BITS
            _scatter_keys(rows, edge_subscriber, cell_keys, day_key, free_ranges, self._keys)
        self.has_all_events = np.array_equal(*free_ranges.T)

    def build_visits(self, start: int, end: int) -> Visits:
        """Return the visits of the constructor's `subscribers[start:end]`."""
        starts, cell_count = self._starts[start : end + 1], len(self.cell_names)
        keys = np.repeat(np.arange(end - start) << self._subscriber_shift, np.diff(starts))
        keys |= self._keys[starts[0] : starts[-1]]
        keys.sort()
        cell_bits = self._subscriber_shift - self._cell_shift
        columns, times = np.empty((6, len(keys) + 1), np.int64), np.empty((2, len(keys)), np.uint8)
        week = np.zeros((DAYS_PER_WEEK, HOURS_PER_DAY + 1), np.int64)
        location_count, day_count, row_count = _group_keys(
            keys, self._cell_shift, cell_bits, cell_count, week, *columns, *times
        )
        locations, day_starts, row_starts, days, hour_masks, record_counts = columns
        subscribers, cells = np.divmod(locations[:location_count], 1 << cell_bits)
        return Visits(
            compute_group_starts(subscribers, end - start),
            cells,
            day_starts[: location_count + 1],
            days[:day_count],
            hour_masks[:day_count],
            row_starts[: location_count + 1],
            times[0, :row_count],
            times[1, :row_count],
            record_counts[:row_count],
        )


@kernel
def _scatter_keys(
    rows: np.ndarray,
    edge_subscriber: np.ndarray,
    cell_keys: np.ndarray,
    day_key: int,
    free_ranges: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Write each event's key at the start of its subscriber's row of `free_ranges`, and advance that."""
    for i in range(len(rows)):
        row = rows[i]
        subscriber = edge_subscriber[row.edge]
        if row.sign > 0 and subscriber >= 0 and free_ranges[subscriber, 0] < free_ranges[subscriber, 1]:
            keys[free_ranges[subscriber, 0]] = cell_keys[row.cell] | day_key | row.hour
            free_ranges[subscriber, 0] += 1


@kernel
def _group_keys(
    keys: np.ndarray,
    cell_shift: int,
    cell_bits: int,
    cell_count: int,
    week: np.ndarray,
    locations: np.ndarray,
    day_starts: np.ndarray,
    row_starts: np.ndarray,
    days: np.ndarray,
    hour_masks: np.ndarray,
    record_counts: np.ndarray,
    weekdays: np.ndarray,
    hours: np.ndarray,
) -> tuple[int, int, int]:
    """Fill the columns of `Visits` from the sorted `keys`, and return the location, day and row counts.

    `week` is zeroed scratch space: by weekday, a location's count for each hour, then a mask of those hours.
    """
    location_count = day_count = row_count = weekday_mask = 0
    day_starts[0] = row_starts[0] = hour_masks[0] = 0
    for i in range(len(keys)):
        key, next_key = keys[i], keys[i + 1] if i + 1 < len(keys) else -1
        if key >> cell_shift & (1 << cell_bits) - 1 == cell_count:
            continue
        day, hour = (key & (1 << cell_shift) - 1) >> HOUR_BITS, key & (1 << HOUR_BITS) - 1
        weekday = day % DAYS_PER_WEEK
        weekday_mask |= 1 << weekday
        week[weekday, hour] += 1
        week[weekday, HOURS_PER_DAY] |= 1 << hour
        hour_masks[day_count + 1] = 0
        hour_masks[day_count] |= 1 << hour
        days[day_count] = day
        day_count += key >> HOUR_BITS != next_key >> HOUR_BITS
        if key >> cell_shift == next_key >> cell_shift:
            continue
        while weekday_mask:
            weekday = trailing_zeros(weekday_mask)  # type: ignore[call-arg]
            weekday_mask &= weekday_mask - 1
            while week[weekday, HOURS_PER_DAY]:
                hour = trailing_zeros(week[weekday, HOURS_PER_DAY])
                week[weekday, HOURS_PER_DAY] ^= 1 << hour
                weekdays[row_count], hours[row_count] = weekday, hour
                record_counts[row_count], week[weekday, hour] = week[weekday, hour], 0
                row_count += 1
        locations[location_count] = key >> cell_shift
        location_count += 1
        day_starts[location_count], row_starts[location_count] = day_count, row_count
    return location_count, day_count, row_count


def concatenate_visits(parts: list[Visits]) -> Visits:
    """Return the subscribers of all `parts`, in order."""

    def concatenate(name: str) -> np.ndarray:
        return np.concatenate([getattr(part, name) for part in parts])

    def concatenate_starts(name: str) -> np.ndarray:
        return np.cumsum(np.concatenate([[0], *(np.diff(getattr(part, name)) for part in parts)]))

    return Visits(
        **{name: concatenate_starts(name) for name in ("location_starts", "day_starts", "row_starts")},
        **{
            name: concatenate(name)
            for name in ("cell", "day", "hour_mask", "weekday", "hour", "record_count")
        },
    )
