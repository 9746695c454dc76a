"""One shard in its owner's process: the engine's state, and the writes that persist its changes."""

import secrets
from typing import Any

import numpy as np

from celltide.layout import directory, features, shards
from celltide.layout.history import ShardHistory
from celltide.layout.pseudonym_fields import encode_pseudonyms
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.store import Transaction
from celltide.store.lease import Lease
from celltide.store.serialization import serialize_arrays
from streams.engine.activity import aggregate_activity
from streams.engine.compaction import count_rows_by_day
from streams.engine.day_cache import DayCache
from streams.engine.key_encoder import FREE_KEY
from streams.engine.legs import Legs
from streams.engine.rows import (
    ROW_DTYPE,
    concatenate_rows,
)
from streams.engine.shard_state import ShardState
from streams.engine.window import RetentionWindow
from streams.repartition.codec import encode_records
from streams.storage import day_codec
from streams.storage.feature_writer import FeatureWriter
from streams.storage.snapshot import ChangelogEntry, ShardSnapshot, restore_aggregates

# A checkpoint is due when the changelog is half the size of the checkpoint, so its cost per row is constant.
# An entry counts as this many rows more than it holds, for the fixed cost of replaying it.
MIN_CHECKPOINT_ROWS, ENTRY_OVERHEAD_ROWS = 250_000, 1000
# A larger change skips the changelog, and readers reload instead. Redis takes values of up to 512 MB.
MAX_ENTRY_ROWS = 8_000_000
# Write-behind updates one feature row for this many deltas, whatever the number of subscribers.
DELTAS_PER_FEATURE_UPDATE = 32


class Shard:
    def __init__(self, namespace: Namespace, shard_id: int, lease: Lease) -> None:
        """Restore `shard_id` of `namespace` from its checkpoint and changelog. The caller holds `lease`."""
        self.namespace, self.shard_id, self.lease = namespace, shard_id, lease
        self._history, snapshot = ShardHistory(namespace, shard_id), ShardSnapshot(namespace, shard_id)
        self.manifest, history = snapshot.manifest, self._history
        self.aggregates, self._cell_encoder = restore_aggregates(namespace, snapshot)
        self._day_cache = DayCache(
            lambda day: day_codec.deserialize_rows(history.read_day("rows", day)),
            self.manifest.row_counts_by_day,
            snapshot.unwritten_rows_by_day,
        )
        calendar = LocalCalendar(namespace.settings.timezone)
        self._state = ShardState(self.aggregates, self._cell_encoder, self._day_cache, calendar)
        self._feature_writer = FeatureWriter(namespace, self.aggregates, self.manifest.has_stale_features)
        self._changelog_row_count = sum(len(entry.rows) + ENTRY_OVERHEAD_ROWS for entry in snapshot.entries)
        self._must_checkpoint = False
        self._reset_pending_changes()

    @property
    def commit_metadata(self) -> dict[str, Any]:
        """The caller's own values, such as offsets, which are committed atomically with the state."""
        return self.manifest.commit_metadata

    def _reset_pending_changes(self) -> None:
        self._committed_manifest = self.manifest.to_json()
        self._committed_cell_count = self._cell_encoder.size
        self._pending_rows: list[np.ndarray] | None = []  # None when the change skips the changelog
        self._new_edge_ids: list[np.ndarray] = [np.empty(0, np.int32)]
        self._encrypted_numbers: dict[int, bytes] = {}
        self._discarded_days: list[int] = []

    def _record_deltas(self, rows: np.ndarray) -> None:
        if self._pending_rows is not None:
            self._pending_rows.append(rows)
            if sum(map(len, self._pending_rows)) > MAX_ENTRY_ROWS:
                self._pending_rows, self._must_checkpoint = None, True

    def apply_legs(self, legs: Legs, record_counters: np.ndarray) -> np.ndarray:
        """Apply `legs` in memory, count them in `record_counters`, and return the rows that this adds."""
        self._encrypted_numbers.update(legs.encrypted_numbers)
        change = self._state.apply_legs(legs.rows, self.manifest.window, record_counters)
        if change is None:
            return np.empty(0, ROW_DTYPE)
        deltas, new_edge_ids = change
        self._new_edge_ids.append(new_edge_ids)
        self._record_deltas(deltas)
        self.manifest.day_versions |= dict.fromkeys(count_rows_by_day(deltas), secrets.randbits(31))
        return deltas

    def move_window(self, window: RetentionWindow) -> None:
        """Move to `window`, unless it is stale. Deleting its expired days requires a checkpoint."""
        old_window = self.manifest.window
        if window.bounds == old_window.bounds or window.min_retained_day < old_window.min_retained_day:
            return
        for deltas in self._state.move_window(old_window, window):
            self._record_deltas(deltas)
        self.manifest.window = window
        self.manifest.day_versions = {
            day: version
            for day, version in self.manifest.day_versions.items()
            if day >= window.min_retained_day
        }
        self._must_checkpoint |= any(day < window.min_retained_day for day in self.manifest.row_counts_by_day)

    def discard_held_days(self) -> None:
        """Delete the days after the window in the next commit. Call it before `apply_legs`."""
        last_day = self.manifest.window.last_day
        self._discarded_days = [day for day in self.manifest.row_counts_by_day if day > last_day]
        self.manifest.day_versions = {
            day: version for day, version in self.manifest.day_versions.items() if day <= last_day
        }
        # An edge that has no other rows then expires with the window's last day.
        self.aggregates.edge_last_day[self.aggregates.edge_last_day > last_day] = last_day
        self._pending_rows, self._must_checkpoint = None, True

    def write_changes(
        self,
        transaction: Transaction,
        reader_position: int | None,
        checkpoint: bool,
        erased_pseudonyms: np.ndarray,
        write_behind: bool,
    ) -> bool:
        """Add the changes since the last commit to `transaction`, and return whether there are any.

        `reader_position` is the last commit that every changelog reader has read, or None without readers.
        `checkpoint` requests a checkpoint; expired days, an oversized change and new `erased_pseudonyms`
        force one. `write_behind` limits the updates of feature rows, except in an erasure. The steps:

        1. Take the next commit number, and a random commit id.
        2. Append a changelog entry. An oversized change or an erasure has none, so readers reload. Nor
           has a checkpoint when there is no reader.
        3. Write the new encrypted phone numbers.
        4. At a checkpoint, delete the expired days, purge erased subscribers, and write the aggregates
           and the dirty days. An older day's few late rows go with the aggregates, and its blob stays.
        5. Write the feature rows of dirty subscribers, and record in the manifest whether any stay stale.
        6. Trim the changelog up to the checkpoint, but not past `reader_position` if it stays readable.
        7. Require the fencing token, rotate it, and write the manifest.

        The shard's memory is then ahead of the store. Discard the shard if the commit fails.
        """
        if len(erased_pseudonyms) != self.manifest.purged_count:
            self._pending_rows, self._must_checkpoint = None, True
        has_changes_since_checkpoint = (
            self._pending_rows != [] or self.manifest.commit_number > self.manifest.checkpoint_commit
        )
        checkpoint = self._must_checkpoint or (checkpoint and has_changes_since_checkpoint)
        has_writes = checkpoint or self._pending_rows or self.manifest.has_stale_features
        if not has_writes and self.manifest.to_json() == self._committed_manifest:
            return False
        parent_commit_id, self.manifest.commit_id = self.manifest.commit_id, secrets.randbits(63)
        self.manifest.commit_number += 1
        if self._pending_rows is not None and (reader_position is not None or not checkpoint):
            entry = self._build_changelog_entry(parent_commit_id, self._pending_rows)
            shards.append_changelog(
                self.namespace, transaction, self.shard_id, self.manifest.commit_number, entry.to_bytes()
            )
            self._changelog_row_count += len(entry.rows) + ENTRY_OVERHEAD_ROWS
        self._write_encrypted_numbers(transaction)
        if checkpoint:
            self._write_checkpoint(transaction, erased_pseudonyms)
        max_update_count = None
        if write_behind and self._pending_rows:
            max_update_count = sum(map(len, self._pending_rows)) // DELTAS_PER_FEATURE_UPDATE
        self.manifest.has_stale_features = self._feature_writer.write_rows(transaction, max_update_count)
        has_readable_entry = self._pending_rows is not None and reader_position is not None
        trimmed_commit = (
            min(self.manifest.checkpoint_commit, reader_position or 0)
            if has_readable_entry
            else self.manifest.checkpoint_commit
        )
        shards.trim_changelog(
            self.namespace,
            transaction,
            self.shard_id,
            range(self.manifest.trimmed_commit + 1, trimmed_commit + 1),
        )
        self.manifest.trimmed_commit = max(self.manifest.trimmed_commit, trimmed_commit)
        self.manifest.dirty_days = sorted(self._day_cache.dirty_days)
        self.lease.renew(transaction)
        shards.write_manifest(self.namespace, transaction, self.shard_id, self.manifest.to_json())
        self._reset_pending_changes()
        return True

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the changelog has outgrown the state, or loaded days must be evicted."""
        changelog_size = self._changelog_row_count + sum(map(len, self._pending_rows or []))
        checkpoint_size = self._aggregates_size + self._day_cache.count_rows(self._select_days_to_write())
        return self._day_cache.needs_eviction or changelog_size > max(
            MIN_CHECKPOINT_ROWS, checkpoint_size // 2
        )

    @property
    def _aggregates_size(self) -> int:
        """The cost of writing the aggregates, in rows."""
        return self.aggregates.edges.size + 4 * self.aggregates.subscribers.size

    def _select_days_to_write(self) -> set[int]:
        # Every checkpoint repeats the unwritten rows, so they may be only a fraction of its size.
        return self._day_cache.select_days_to_write(self.manifest.window.today, self._aggregates_size // 4)

    def _build_changelog_entry(self, parent_commit_id: int, rows: list[np.ndarray]) -> ChangelogEntry:
        new_edge_ids = np.concatenate(self._new_edge_ids)
        return ChangelogEntry(
            parent_commit_id,
            self.manifest.commit_id,
            new_edge_ids,
            *self.aggregates.get_edge_endpoints(new_edge_ids),
            self._cell_encoder.keys[self._committed_cell_count :],
            concatenate_rows(rows),
        )

    def _write_encrypted_numbers(self, transaction: Transaction) -> None:
        pseudonyms = np.fromiter(self._encrypted_numbers, np.uint64)
        ciphertexts = np.fromiter(self._encrypted_numbers.values(), object)
        widths = np.fromiter(map(len, ciphertexts), np.int64) * (
            self.aggregates.subscribers.find_ids(pseudonyms) >= 0
        )
        for width in set(widths.tolist()) - {0}:
            rows = np.frombuffer(b"".join(ciphertexts[widths == width].tolist()), np.uint8).reshape(-1, width)
            directory.write_encrypted_numbers(self.namespace, transaction, pseudonyms[widths == width], rows)

    def _write_checkpoint(self, transaction: Transaction, erased_pseudonyms: np.ndarray) -> None:
        aggregates = self.aggregates
        subscribers, contacts = aggregates.get_edge_endpoints()
        min_retained_day = self.manifest.window.min_retained_day
        expired_days = [day for day in self.manifest.row_counts_by_day if day < min_retained_day]
        expired_days += self._discarded_days
        self._history.delete_days(transaction, expired_days)
        self._day_cache.delete_days(expired_days)
        last_days = aggregates.edge_last_day[: aggregates.edges.size]
        is_expired = (last_days < min_retained_day) & (aggregates.edges.keys != FREE_KEY)
        is_erased = np.zeros(aggregates.edges.size, bool)
        if len(erased_pseudonyms) != self.manifest.purged_count:
            is_erased = np.isin(subscribers, erased_pseudonyms) | np.isin(contacts, erased_pseudonyms)
        for day, rows in (
            self._state.purge_erased_edges(is_erased, self.manifest.window)
            if is_erased.any()
            else self._day_cache.iter_compacted_days(self._select_days_to_write())
        ):
            activity = day_codec.serialize_activity(
                aggregate_activity(rows, subscribers, self._cell_encoder.size)
            )
            self._history.write_day(transaction, day, day_codec.serialize_rows(rows), activity)
            self.manifest.row_counts_by_day[day] = len(rows)
            self._day_cache.mark_written([day])
        unwritten_rows = self._day_cache.finish_checkpoint(evict=bool(expired_days) or bool(is_erased.any()))
        if (is_expired | is_erased).any():
            orphans = aggregates.remove_edges(np.flatnonzero(is_expired | is_erased))
            directory.delete_numbers(self.namespace, transaction, encode_pseudonyms(orphans))
            features.delete_rows(self.namespace, transaction, orphans)
        arrays = {"cells": self._cell_encoder.keys, "unwritten_rows": encode_records(unwritten_rows)}
        self._history.write_checkpoint(transaction, serialize_arrays(aggregates.to_arrays() | arrays))
        self.manifest.checkpoint_commit = self.manifest.commit_number
        self.manifest.purged_count = len(erased_pseudonyms)
        self._changelog_row_count, self._must_checkpoint = 0, False
