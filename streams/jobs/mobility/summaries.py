"""One shard's share of the mobility tables: each period's tracks, homes and values, without pseudonyms.

Each day is decoded and sorted once, whatever the number of periods and geographies. Pairs of areas are not
counted here: few repeat within a shard, so their counts would be several times the size of the tracks.

A *summary* is serialized arrays. From ``homes`` on, they have a last axis by subscriber.

``index``       The bytes of the `LocationIndex`
``runs``        With ``lengths``, the `Tracks`
``previous_presence``
                For relocations, the subscribers seen in each area in the previous period, under one of the
                area's locations, as (geographies, locations)
``homes``       By range and geography, a location in the home area. Later geographies are XORed
                with the first, which they mostly equal
``TABLE``       The int64 values for a table of `VALUE_COLUMNS`. Distances are in `1 / UNITS_PER_KM` km.
                An indicator's are float64, with NaN for none
``weights``     Only for a weighted request
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import uint64

from celltide.errors import InvalidStateError
from celltide.local_calendar import LocalCalendar
from celltide.mobility import INDICATOR_TABLE, VALUE_COLUMNS, MobilityRequest
from celltide.namespace import Namespace
from celltide.privacy.mobility_nesting import RELATED_TABLES
from celltide.records import CALL, SMS
from celltide.store.serialization import serialize_arrays
from models.kernels import kernel
from models.mobility import tracks
from models.mobility.aggregates import Visits
from models.mobility.tracks import CELL_BITS, SECOND_BITS, Tracks
from streams.engine.aggregates import OWN_EVENTS
from streams.engine.key_encoder import KeyEncoder
from streams.engine.rows import KIND_MASK, select_rows
from streams.jobs.mobility.cell_locations import load_cell_locations
from streams.jobs.mobility.periods import Task, find_lookback_range
from streams.jobs.mobility.weights import compute_subscriber_weights
from streams.views.customers import read_customers
from streams.views.indexing import find_name_indices
from streams.views.shard_events import ShardEvents

SUMMARY_FORMAT = 2  # a retained summary of another format is computed again
UNITS_PER_KM = 10_000
PREVIOUS_PRESENCE = "previous_presence"
ORDERED_TABLES = ("trips", "consecutive_trips")
CURRENT, PREVIOUS, REFERENCE = range(3)  # the homes in the period, in the one before, and in `home_days`
SUBSET = 3  # the range after those, whose events decide the request's `subset`

type DayPart = tuple[int, range]  # a local day, and some of its seconds


def list_counted_tables(task: Task) -> list[str]:
    """Return the tables of `task`, and those that their suppression needs."""
    related_tables = [name for table in task.tables for name in RELATED_TABLES[table]]
    return list(dict.fromkeys([*task.tables, *related_tables]))


def get_metric(table: str, request: MobilityRequest) -> str:
    """Return what `table`, one of `VALUE_COLUMNS`, measures for `request`."""
    return "distance_km" if table == "distance" else request.metric


def iter_summaries(
    namespace: Namespace,
    shard_id: int,
    tasks: Sequence[Task],
    geographies: Sequence[str],
    request: MobilityRequest,
) -> Iterator[tuple[int, bytes]]:
    """Yield the index of each of `tasks`, and its summary for the shard `shard_id` of `namespace`.

    It serves `geographies`, with the options of `request`.
    """
    return _ShardSummarizer(namespace, shard_id, tasks, geographies, request).iter_summaries()


class _PartSummary(NamedTuple):
    """One `DayPart`. `daily_locations` is (geographies, subscribers).

    `values` holds an array (subscribers,) by metric, but for ``contacts`` the distinct ids of their edges.
    """

    tracks: Tracks
    daily_locations: np.ndarray
    values: dict[str, np.ndarray]


class _ShardSummarizer:
    def __init__(
        self,
        namespace: Namespace,
        shard_id: int,
        tasks: Sequence[Task],
        geographies: Sequence[str],
        request: MobilityRequest,
    ) -> None:
        self._calendar = calendar = LocalCalendar(namespace.settings.timezone)
        self._tasks, self._request = tasks, request
        days = {day for task in tasks for day in task.list_days(calendar)}
        self._events = events = ShardEvents(namespace, shard_id, days)
        self._day_bounds = {day: tuple(map(calendar.get_day_start, (day, day + 1))) for day in events.days}

        encoder = KeyEncoder()
        self._edge_subscribers = encoder.encode_keys(events.subscribers)
        pseudonyms, self._subscriber_count = encoder.keys, len(encoder.keys)
        if len(pseudonyms) >> tracks.SUBSCRIBER_BITS or len(events.cell_names) >> CELL_BITS:
            raise InvalidStateError(
                f"Mobility tables support under {1 << tracks.SUBSCRIBER_BITS:,} numbers a shard and under"
                f" {1 << CELL_BITS:,} cells. Shard {shard_id} has {len(pseudonyms):,} and"
                f" {len(events.cell_names):,}."
            )
        # An event at one of the network's cells counts as a record of the subscriber's own.
        counters = np.broadcast_to(1, (len(pseudonyms), OWN_EVENTS + 1))
        is_counted = read_customers(namespace).is_publishable(pseudonyms, counters)
        self._edge_subscribers[~is_counted[self._edge_subscribers]] = -1
        self._is_hour_counted = np.isin(np.arange(24), request.list_hours())
        self._weights = compute_subscriber_weights(namespace, pseudonyms) if request.weighted else None

        self._locations = locations = load_cell_locations(namespace, geographies, events.cell_names)
        self._index = locations.build_index(events.days)
        self._index_bytes = np.frombuffer(self._index.to_bytes(), np.uint8)
        self._areas = locations.build_location_areas(self._index)
        # Ranks by name, so that the order of simultaneous events does not depend on arrival.
        ranks = np.append(find_name_indices(events.cell_names, locations.cell_names), -1) + 1
        self._cell_ranks = ranks[events.cell_map]
        tables = {table for task in tasks for table in task.tables if table in VALUE_COLUMNS}
        self._metrics = {get_metric(table, request) for table in tables - {INDICATOR_TABLE}}
        if INDICATOR_TABLE in tables:  # whose kernels the stored tables do not load
            from streams.jobs.mobility.indicator_metric import IndicatorMetric

            self._indicator = IndicatorMetric(namespace, events, self._edge_subscribers, request)
        self._vectors = np.full((self._areas.shape[1], 3), np.nan)
        if "distance_km" in self._metrics:
            degrees = [np.roll(locations.get_degrees(day), 1, axis=0) for day in self._index.days]
            self._vectors = tracks.to_unit_vectors(np.concatenate(degrees))
        self._last_positions = np.zeros((self._subscriber_count, 2), np.int64)

    def iter_summaries(self) -> Iterator[tuple[int, bytes]]:
        """Go through the days in order, and hold each day's parts only until their last task."""
        order = sorted(range(len(self._tasks)), key=lambda index: self._tasks[index].period.end_s)
        ranges = {index: self._list_ranges(self._tasks[index]) for index in order}
        last_uses = {part: index for index in order for parts in ranges[index] for part in parts}
        seconds_by_day: dict[int, list[range]] = defaultdict(list)
        for day, seconds in last_uses:
            seconds_by_day[day].append(seconds)
        unread_days = self._events.days[::-1]
        summaries: dict[DayPart, _PartSummary] = {}
        for index in order:
            task = self._tasks[index]
            while unread_days and self._day_bounds[unread_days[-1]][0] < task.period.end_s:
                day = unread_days.pop()
                summaries |= self._summarize_day(day, seconds_by_day[day])
            yield (
                index,
                self._join_parts(task, [[summaries[part] for part in parts] for parts in ranges[index]]),
            )
            for part in {part for parts in ranges[index] for part in parts if last_uses[part] == index}:
                del summaries[part]

    def _list_ranges(self, task: Task) -> list[list[DayPart]]:
        """Return the parts of each range, from `CURRENT` to `SUBSET`, where `task` needs them."""
        period, tables = task.period, list_counted_tables(task)
        ranges = [
            (period.start_s, period.end_s),
            (period.previous_start_s, period.calendar_start_s) if "relocations" in tables else (0, 0),
            find_lookback_range(self._calendar, period, self._request.home_days)
            if "visitors" in tables
            else (0, 0),
            find_lookback_range(self._calendar, period, self._request.subset_days)
            if self._request.subset != "all"
            else (0, 0),
        ]
        return [
            [
                (day, range(max(start_s, day_start_s) - day_start_s, min(end_s, day_end_s) - day_start_s))
                for day, (day_start_s, day_end_s) in self._day_bounds.items()
                if start_s < day_end_s and day_start_s < end_s
            ]
            for start_s, end_s in ranges
        ]

    def _summarize_day(self, day: int, parts: list[range]) -> dict[DayPart, _PartSummary]:
        rows, day_start_s = self._events.read_stored_rows(day), self._day_bounds[day][0]
        keys, indices = np.empty((2, len(rows)), np.int64)
        lookups = self._edge_subscribers, self._cell_ranks, self._is_hour_counted
        event_count = _fill_keys(rows, day_start_s, lookups, keys, indices)
        keys, indices = keys[:event_count], indices[:event_count]
        keys.sort()
        epoch = self._index.days.index(self._locations.get_representative_day(day))
        first_location, summaries = epoch * (len(self._index.cell_names) + 1), {}
        first_positions = self._last_positions
        for seconds in parts or [range(0)]:  # a day without a part still begins steps
            self._last_positions = first_positions.copy()
            part_tracks, event_counts, distances_km = tracks.trace_events(
                keys, day_start_s, seconds, first_location, self._vectors, self._last_positions
            )
            values: dict[str, np.ndarray] = {
                "activity": event_counts,
                "distance_km": (distances_km * UNITS_PER_KM).round(),
            }
            for metric in self._metrics - values.keys():
                second = rows["time"][indices].astype(np.int64) - day_start_s
                is_inside = (second >= seconds.start) & (second < seconds.stop)
                values[metric] = self._measure_rows(select_rows(rows, indices[is_inside]), metric)
            is_last = self._request.home_rule == "last"
            if is_last:
                locations, lengths = part_tracks.runs >> tracks.FLAG_BITS, part_tracks.lengths
            else:
                _, key_second, cell = tracks.decode_events(keys)
                cell = cell[(key_second >= seconds.start) & (key_second < seconds.stop)]
                locations, lengths = (cell + first_location).astype(np.int32), event_counts
            daily_locations = [
                self._select_locations(locations, lengths, areas, is_last) for areas in self._areas
            ]
            if seconds:
                summaries[day, seconds] = _PartSummary(part_tracks, np.array(daily_locations), values)
        return summaries

    def _measure_rows(self, rows: np.ndarray, metric: str) -> np.ndarray:
        if metric == "contacts":
            return np.unique(rows["edge"][self._events.contacts.take(rows["edge"]) != 0])
        subscriber, kind = self._edge_subscribers.take(rows["edge"]), rows["flags"] & KIND_MASK
        if metric == "active_days":
            return np.bincount(subscriber, minlength=self._subscriber_count) > 0
        values = {
            "calls": kind == CALL,
            "texts": kind == SMS,
            "call_seconds": rows["duration"] * (kind == CALL),
            "bytes": rows["bytes"],
        }[metric]
        return np.bincount(subscriber, values, self._subscriber_count)

    def _join_parts(self, task: Task, ranges: list[list[_PartSummary]]) -> bytes:
        parts, homes = ranges[CURRENT], np.array([self._find_homes(parts) for parts in ranges[:SUBSET]])
        lengths, runs = self._join_tracks(parts, any(table in ORDERED_TABLES for table in task.tables))
        columns = {"lengths": lengths, "homes": homes}
        for table in VALUE_COLUMNS.keys() & task.tables:
            columns[table] = (
                self._indicator.compute_values(task.period, self._sum_metric(parts, "activity"))
                if table == INDICATOR_TABLE
                else self._sum_metric(parts, get_metric(table, self._request))
            )
        if self._weights is not None:
            columns["weights"] = self._weights.astype(np.float32)
        is_counted = (lengths > 0) | homes[PREVIOUS].any(axis=0)
        if self._request.subset != "all":
            is_counted &= self._select_subset(ranges[SUBSET])
            runs = runs[is_counted.repeat(lengths)]
        subscribers = np.flatnonzero(is_counted)
        homes[:, 1:] ^= homes[:, :1]
        columns = {name: column.take(subscribers, axis=-1) for name, column in columns.items()}
        if "relocations" in list_counted_tables(task):
            columns[PREVIOUS_PRESENCE] = self._count_presence(ranges[PREVIOUS], is_counted)
        return serialize_arrays({"index": self._index_bytes, "runs": runs, **columns})

    def _join_tracks(self, parts: list[_PartSummary], is_ordered: bool) -> Tracks:
        empty = Tracks(np.zeros(self._subscriber_count, np.int32), np.zeros(0, np.int32))
        part_tracks = [part.tracks for part in parts] or [empty]
        return tracks.join_tracks(part_tracks, self._areas.shape[1], is_ordered)

    @cached_property
    def _area_locations(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """By geography, the sorted areas, from -1, and a location in each."""
        return [np.unique(areas, return_index=True) for areas in self._areas]

    def _count_presence(self, parts: list[_PartSummary], is_counted: np.ndarray) -> np.ndarray:
        """Return the presence in `parts` of the subscribers in `is_counted`, laid out as in a summary."""
        joined, weights = self._join_tracks(parts, is_ordered=False), is_counted.astype(np.float32)
        counts, homes = np.zeros(self._areas.shape, np.int32), np.full(len(weights), -1, np.int32)
        for index, (areas, locations) in enumerate(self._area_locations):
            visits = Visits(joined, self._areas[index], areas[-1] + 1, weights, homes)
            counts[index, locations[1:]] = visits.weights[areas[1:]]
        return counts

    def _select_subset(self, parts: list[_PartSummary]) -> np.ndarray:
        """Return whether each subscriber is in the request's `subset`, by the earlier days `parts`."""
        day_counts = sum(
            (part.values["activity"] > 0 for part in parts), np.zeros(self._subscriber_count, int)
        )
        return (
            day_counts == 0 if self._request.subset == "new" else day_counts >= self._request.min_active_days
        )

    def _select_locations(
        self, locations: np.ndarray, lengths: np.ndarray, areas: np.ndarray, is_last: bool
    ) -> np.ndarray:
        """Call `tracks.select_locations`, in reverse order of time if the earlier area is to win ties."""
        if is_last or self._request.tie_break == "later":
            return tracks.select_locations(locations, lengths, areas, is_last)
        return tracks.select_locations(locations[::-1].copy(), lengths[::-1].copy(), areas, False)[::-1]

    def _find_homes(self, parts: list[_PartSummary]) -> np.ndarray:
        """Return a location in the commonest daily area of `parts`, as (geographies, subscribers)."""
        if len(parts) < 2:
            shape = len(self._areas), self._subscriber_count
            return parts[0].daily_locations if parts else np.zeros(shape, np.int32)
        locations = np.stack([part.daily_locations for part in parts], axis=-1)
        lengths = np.full(self._subscriber_count, len(parts), np.int32)
        return np.array(
            [
                self._select_locations(daily_locations.ravel(), lengths, areas, is_last=False)
                for daily_locations, areas in zip(locations, self._areas, strict=True)
            ]
        )

    def _sum_metric(self, parts: list[_PartSummary], metric: str) -> np.ndarray:
        values = [part.values[metric] for part in parts]
        if metric == "contacts" and parts:
            subscriber = self._edge_subscribers.take(np.unique(np.concatenate(values)))
            return np.bincount(subscriber, minlength=self._subscriber_count)
        return sum(values, np.zeros(self._subscriber_count)).astype(np.int64)


@kernel
def _fill_keys(
    rows: np.ndarray, day_start_s: int, lookups: tuple, keys: np.ndarray, indices: np.ndarray
) -> int:
    """Write the key of each event in `rows` that counts, and its index. Return their number."""
    (edge_subscribers, cell_ranks, is_hour_counted), size = lookups, 0
    for i in range(len(rows)):
        row = rows[i]
        subscriber, second = np.int64(edge_subscribers[uint64(row.edge)]), np.int64(row.time) - day_start_s
        keys[uint64(size)] = (subscriber << SECOND_BITS | second) << CELL_BITS | cell_ranks[uint64(row.cell)]
        indices[uint64(size)] = i
        size += (row.sign > 0) & (subscriber >= 0) & is_hour_counted[row.hour]
    return size
