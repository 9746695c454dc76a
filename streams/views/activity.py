"""Activity by cell and slot, kept current from the changelog."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np

from celltide.layout.clock import read_watermark
from celltide.layout.totals import read_day_versions
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.records import SLOT_S
from models.arrays import ensure_capacity
from streams.engine import compaction
from streams.engine.activity import ACTIVITY_DTYPE, ActivityDay
from streams.engine.histogram import SlotHistogram
from streams.engine.rows import MAX_DAY_COUNT, concatenate_rows, select_rows
from streams.storage import grid_totals
from streams.storage.day_codec import deserialize_activity
from streams.storage.snapshot import ShardSnapshot
from streams.storage.stream_time_tracker import read_histogram, read_window
from streams.views.changelog_reader import ChangelogReader
from streams.views.closed_activity import ClosedActivityDay, sum_shard_tables
from streams.views.recent_events import RecentEvents

if TYPE_CHECKING:
    import polars as pl

# Distinct subscribers are tracked for this many days before stream time's. A later record counts in its
# channel, but adds no subscriber until the view is rebuilt, which errs towards suppressing small counts.
OPEN_DAYS = 1
# Earlier days are loaded on first use, since forecasts that resume from a checkpoint need none of them.
PRELOADED_DAYS = 3

# Every shard's blobs of a group of days are held at once. A group has this many days, or stored rows if more.
GROUP_DAYS, GROUP_ROWS = 5, 10_000_000

type LoadedShard = tuple[dict[int, bytes], np.ndarray]  # its activity blobs by day, and its cell map


class ActivityView:
    """Activity in the shards `shard_ids` (by default, all) of `namespace`, read under the name `follower`.

    Grid totals, the histogram and the watermark are not sharded, so they always cover the whole namespace.
    """

    def __init__(
        self, namespace: Namespace, follower: str | None = None, shard_ids: Iterable[int] | None = None
    ) -> None:
        self.namespace, self.version = namespace, 1
        self._days: dict[int, ActivityDay | ClosedActivityDay] = {}
        self._days_with_visitors: set[int] = set()
        self._cached_table = (-1, np.empty(0, ACTIVITY_DTYPE))  # the last day that was asked for
        self._day_versions: dict[int, int] = {}
        self._totals_versions: dict[int, int] = {}
        self._edge_subscribers: dict[int, np.ndarray] = {}  # by shard, the pseudonym of each edge id
        self._calendar = LocalCalendar(namespace.settings.timezone)
        self.recent_events = RecentEvents()
        self._read_time_state()
        self._reader = ChangelogReader(namespace, follower, shard_ids)
        open_days = range(self._get_first_open_day(), MAX_DAY_COUNT) if follower else range(0)
        self._history_days = range(self.window.today - PRELOADED_DAYS)
        self._history_commits: dict[int, dict[int, int]] = {}  # by loaded day of those, and by shard
        recent_days, shards = range(self._history_days.stop, MAX_DAY_COUNT), list[LoadedShard]()
        closed_days = range(recent_days.start, open_days.start) if follower else recent_days
        for shard_id, snapshot, directory in self._reader.read_snapshots(
            {"activity": closed_days, "rows": open_days}
        ):
            self._edge_subscribers[shard_id], cell_map = (
                directory.subscribers,
                self._reader.cell_maps[shard_id],
            )
            self._day_versions |= dict.fromkeys(snapshot.days, self.version)
            shards.append((snapshot.encode_activity(closed_days, directory), cell_map))
            for day in filter(open_days.__contains__, snapshot.days):
                rows = snapshot.decode_rows(day)
                self._get_mutable_day(day).apply_deltas(rows, directory.subscribers, cell_map)
                self.recent_events.append_rows(rows, cell_map, self.window.stream_time)
        self._load_closed_days(shards)

    def _read_time_state(self) -> None:
        """Read before the shards, so that what is read next is complete up to the watermark."""
        self.watermark_s = read_watermark(self.namespace)
        self.window = read_window(self.namespace)
        self._histogram: SlotHistogram | None = None
        versions = read_day_versions(self.namespace)
        self._day_versions |= {
            day: self.version for day, _ in versions.items() - self._totals_versions.items()
        }
        self._totals_versions = versions

    def _get_first_open_day(self) -> int:
        return self.window.today - OPEN_DAYS

    def _load_closed_days(self, shards: list[LoadedShard]) -> None:
        for day in {day for blobs, _ in shards for day in blobs}:
            tables = [
                (deserialize_activity(blobs.pop(day)), cell_map) for blobs, cell_map in shards if day in blobs
            ]
            self._days[day] = ClosedActivityDay(sum_shard_tables(tables, len(self.cell_names)))

    def _find_day(self, day: int) -> ActivityDay | ClosedActivityDay | None:
        if day in self._history_days and day in self._day_versions and day not in self._history_commits:
            self._load_history(self._select_history_group(day))
        return self._days.get(day)

    def _select_history_group(self, first_day: int) -> set[int]:
        """Return `first_day`, and the nearest days that are still to be loaded, as one group."""
        days, row_count = set[int](), 0
        for day in sorted(
            self._day_versions.keys() - self._history_commits, key=lambda day: abs(day - first_day)
        ):
            if day in self._history_days and (len(days) < GROUP_DAYS or row_count < GROUP_ROWS):
                days.add(day)
                row_count += sum(
                    manifest.row_counts_by_day.get(day, 0) for manifest in self._reader.manifests.values()
                )
        return days

    def _load_history(self, days: set[int]) -> None:
        """The snapshots may be ahead of the reader, so `sync` skips the commits that they include."""
        shards, commits = list[LoadedShard](), {}
        for shard_id in self._edge_subscribers:
            snapshot = ShardSnapshot(self.namespace, shard_id, {"activity": days})
            directory, commits[shard_id] = snapshot.build_directory(), snapshot.manifest.commit_number
            cell_map = self._reader.cell_encoder.encode_keys(directory.cell_keys)
            shards.append((snapshot.encode_activity(days, directory), cell_map))
        self._load_closed_days(shards)
        self._history_commits |= dict.fromkeys(days, commits)

    def _get_mutable_day(self, day: int) -> ActivityDay:
        if isinstance(stored := self._days.get(day), ActivityDay):
            return stored
        self._days[day] = table = ActivityDay()
        if stored:
            table.drop_visitor_state()
            table.merge_table(stored.to_array(), np.arange(len(self.cell_names)))
        else:
            self._days_with_visitors.add(day)
        return table

    def sync(self) -> None:
        """Apply the commits since the last call, or raise `ChangelogGapError`."""
        self.version += 1
        self._read_time_state()
        commits = {shard_id: manifest.commit_number for shard_id, manifest in self._reader.manifests.items()}
        for shard_id, entry in self._reader.read_new_entries():
            commits[shard_id] += 1
            cell_map, rows = self._reader.cell_maps[shard_id], entry.rows
            subscribers = self._edge_subscribers[shard_id] = ensure_capacity(
                self._edge_subscribers[shard_id], int(entry.edge_ids.max(initial=-1)) + 1
            )
            subscribers[entry.edge_ids] = entry.subscribers
            self.recent_events.append_rows(rows, cell_map, self.window.stream_time)
            for day, day_rows in compaction.group_rows_by_day(
                rows, set(np.flatnonzero(np.bincount(rows["day"])).tolist())
            ):
                loaded_commits = self._history_commits.get(day, commits)
                if commits[shard_id] > loaded_commits[shard_id] or day not in self._history_days:
                    self._get_mutable_day(day).apply_deltas(day_rows, subscribers, cell_map)
                self._day_versions[day] = self.version
        for day in [day for day in self._days_with_visitors if day < self._get_first_open_day()]:
            self._days[day] = ClosedActivityDay(self._days[day].to_array())
            self._days_with_visitors.remove(day)
        for day in [day for day in self._day_versions if day < self.window.min_retained_day]:
            self._days.pop(day, None)
            self._history_commits.pop(day, None)
            self._days_with_visitors.discard(day)
            del self._day_versions[day]
        self._cached_table = (-1, self._cached_table[1])

    def compute_day_digest(self, day: int) -> str:
        """Return a digest that changes with the activity of the local `day`, equal in every process."""
        versions = [
            [self._totals_versions.get(part)]
            + [
                (manifest.row_counts_by_day.get(part), manifest.day_versions.get(part))
                for manifest in self._reader.manifests.values()
            ]
            for part in ([day, day + 1] if self._get_midnight_slot(day + 1) else [day])
        ]
        return blake2b(repr(versions).encode(), digest_size=8).hexdigest()

    @property
    def purged_counts(self) -> list[int]:
        """By shard, the count of erased pseudonyms that its rows have been purged of."""
        return [manifest.purged_count for manifest in self._reader.manifests.values()]

    @property
    def cell_names(self) -> list[str]:
        return self._reader.cell_encoder.names

    @property
    def histogram(self) -> SlotHistogram:
        """The sorted slots, and the event count of each."""
        self._histogram = self._histogram or read_histogram(self.namespace)
        return self._histogram

    def list_days(self) -> list[int]:
        """Return the local days of the window that have data, in order."""
        return self.get_changed_days(0)

    def get_changed_days(self, since: int) -> list[int]:
        """Return the window's local days that changed after the view's version `since`, in order."""
        days = {day for day, version in self._day_versions.items() if version > since and day in self.window}
        return sorted(days | {day - 1 for day in days if self._get_midnight_slot(day)})

    def _get_midnight_slot(self, day: int) -> int:
        """Return the slot that the start of `day` splits, as in Nepal, or 0. It is in the previous day."""
        slot, offset_s = divmod(self._calendar.get_day_start(day), SLOT_S)
        return slot if offset_s else 0

    def get_cell_activity(self, day: int) -> np.ndarray:
        """Return an `ACTIVITY_DTYPE` row for each cell and slot that starts in the local `day`.

        The result is shared, and must not be modified.
        """
        table, first_slot, last_slot = (
            self._get_day_table(day),
            self._get_midnight_slot(day),
            self._get_midnight_slot(day + 1),
        )
        if not first_slot and not last_slot:
            return table
        merged, identity_map = ActivityDay(), np.arange(len(self.cell_names))
        next_table = self._get_day_table(day + 1)
        merged.merge_table(select_rows(table, table["slot"] != first_slot), identity_map)
        merged.merge_table(select_rows(next_table, next_table["slot"] == last_slot), identity_map)
        return merged.to_array()

    def get_slot_activity(self, slots: range) -> np.ndarray:
        """Return the `ACTIVITY_DTYPE` rows of the epoch `slots`. One that midnight splits has two a cell."""
        first_day, last_day = map(self._calendar.get_day, (slots.start * SLOT_S, slots.stop * SLOT_S - 1))
        days = filter(None, map(self._find_day, range(first_day, last_day + 1)))
        return concatenate_rows([table.to_array(slots) for table in days], ACTIVITY_DTYPE)

    def _get_day_table(self, day: int) -> np.ndarray:
        if self._cached_table[0] != day:
            stored = self._find_day(day) if day in self.window else None
            self._cached_table = day, stored.to_array() if stored else np.empty(0, ACTIVITY_DTYPE)
        return self._cached_table[1]

    def read_grid_totals(self, day: int) -> pl.DataFrame | None:
        """Return the grid totals of the slots that start in the local `day`, or None without any."""
        days = [day, day + 1] if self._get_midnight_slot(day + 1) else [day]
        slots = self._calendar.get_day_slots(day)
        return grid_totals.read_totals(
            self.namespace, [d for d in days if d in self._totals_versions and d in self.window], slots
        )
