"""The shards that one process owns, and their atomic commit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from celltide.errors import FencedError
from celltide.layout import ledger, redo_log
from celltide.layout.key_classes import has_checkpoint_hold
from celltide.layout.leases import build_shard_lease
from celltide.layout.migration import migrate_namespace
from celltide.namespace import Namespace
from celltide.privacy.erasure_list import refresh_erased_pseudonyms
from celltide.store import Transaction, is_redis_address
from streams.engine.histogram import extract_event_changes
from streams.engine.legs import Legs
from streams.engine.record_counters import create_counters, drain_counters
from streams.storage import grid_totals, snapshot
from streams.storage.shard import Shard
from streams.storage.stream_time_tracker import StreamTimeTracker

# Shards grow at the same rate. Their checkpoints are staggered, so that no single commit is slow.
MAX_CHECKPOINTS_PER_COMMIT = 2
COMPACTION_INTERVAL_S = 60
# Redis serves no other client during a transaction, so subscriber rows beyond these go through the redo log.
MAX_ATOMIC_ROWS = 8000


class ShardSet:
    """A failed `apply` or `commit` drops every shard: acquire them again, and resume from their metadata."""

    def __init__(self, namespace: Namespace) -> None:
        migrate_namespace(namespace)  # `forget` writes shards without opening the namespace as a writer
        self.namespace = namespace
        self._reset_state()

    def _reset_state(self) -> None:
        self.shards: dict[int, Shard] = {}
        self.time_tracker = StreamTimeTracker(self.namespace)
        self._record_counters, self._erased_record_count = create_counters(), 0
        self._erased_pseudonyms = np.empty(0, np.uint64)
        self._compacted_at = time.monotonic()

    @contextmanager
    def _reset_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._reset_state()
            raise

    def acquire_shard(self, shard_id: int) -> Shard:
        """Become the only writer of `shard_id`. It is restored from the store unless its lease is held."""
        owned_shard = self.shards.get(shard_id)
        if owned_shard and owned_shard.lease.is_held():
            return owned_shard
        self.release_shard(shard_id)
        transaction, lease = Transaction(), build_shard_lease(self.namespace, shard_id)
        lease.take_over(transaction)
        self.namespace.store.commit(transaction)
        redo_log.apply_chunks(self.namespace, shard_id, lease)
        shard = Shard(self.namespace, shard_id, lease)
        if not lease.is_held():
            raise FencedError(f"Another writer took shard {shard_id} while it was being read.")
        self._read_shared_state()
        self.shards[shard_id] = shard
        return shard

    def release_shard(self, shard_id: int) -> None:
        """Drop `shard_id` from memory. Commit first: uncommitted record counts are not kept by shard."""
        if self.shards.pop(shard_id, None) and self._record_counters.any():
            self._reset_state()
            raise FencedError(f"Shard {shard_id} was lost with changes that were not committed.")

    def _read_shared_state(self) -> None:
        self.time_tracker.read_state()
        self._erased_pseudonyms = refresh_erased_pseudonyms(self.namespace, self._erased_pseudonyms)

    def apply(self, legs: dict[int, Legs]) -> None:
        """Apply `legs`, keyed by shard id, in memory, and advance stream time."""
        with self._reset_on_error():
            if len(self._erased_pseudonyms):
                legs = {shard_id: self._drop_erased_legs(shard_legs) for shard_id, shard_legs in legs.items()}
            event_changes = []
            for shard_id, shard_legs in legs.items():
                self.shards[shard_id].move_window(self.time_tracker.window)
                deltas = self.shards[shard_id].apply_legs(shard_legs, self._record_counters)
                event_changes.append(extract_event_changes(deltas))
            if legs:
                self.time_tracker.add_events(*map(np.concatenate, zip(*event_changes, strict=True)))

    def _drop_erased_legs(self, legs: Legs) -> Legs:
        is_erased = np.isin(legs.rows["subscriber"], self._erased_pseudonyms) | np.isin(
            legs.rows["contact"], self._erased_pseudonyms
        )
        self._erased_record_count += legs.take(is_erased).record_count
        return legs.take(~is_erased)

    def commit(
        self, transaction: Transaction | None = None, checkpoint: bool = False, write_behind: bool = False
    ) -> None:
        """Commit every changed shard atomically, together with the caller's `transaction`.

        `checkpoint` requests a checkpoint of every shard. `write_behind` leaves most updates of feature rows
        to a later commit without it, by this or the next owner. The steps:

        1. Read the other writers' stream time, the erased pseudonyms and the changelog readers' positions.
        2. Choose the shards to checkpoint. A running backup postpones the optional checkpoints.
        3. Move each shard to the current window, and add its changes (`Shard.write_changes`). An unchanged
           shard adds only the precondition on its fencing token.
        4. Add the record counters, the slot histogram and the window.
        5. On the owner of shard 0, compact the grid totals at intervals.
        6. Commit. If another writer has taken over any shard, this raises `FencedError` and writes nothing.
        7. Apply the redo logs, which hold the subscriber rows beyond `MAX_ATOMIC_ROWS`.
        """
        transaction = transaction or Transaction()
        with self._reset_on_error():
            self._read_shared_state()
            reader_positions = snapshot.read_min_reader_positions(self.namespace)
            checkpoint_ids = [
                shard_id for shard_id, shard in self.shards.items() if checkpoint or shard.needs_checkpoint
            ]
            is_compaction_due = (
                0 in self.shards and time.monotonic() > self._compacted_at + COMPACTION_INTERVAL_S
            )
            if not checkpoint:
                checkpoint_ids = checkpoint_ids[:MAX_CHECKPOINTS_PER_COMMIT]
                if (checkpoint_ids or is_compaction_due) and has_checkpoint_hold(self.namespace):
                    checkpoint_ids, is_compaction_due = [], False
            atomic_row_count, deferred_shard_ids = 0, []
            for shard_id, shard in self.shards.items():
                shard.move_window(self.time_tracker.window)
                changes = Transaction()
                if not shard.write_changes(
                    changes,
                    reader_positions[shard_id] if reader_positions else None,
                    shard_id in checkpoint_ids,
                    self._erased_pseudonyms,
                    write_behind,
                ):
                    shard.lease.guard(changes)
                row_count = redo_log.count_rows(self.namespace, changes)
                if atomic_row_count + row_count > MAX_ATOMIC_ROWS and is_redis_address(
                    self.namespace.settings.store
                ):
                    redo_log.defer_rows(self.namespace, changes, shard_id)
                    deferred_shard_ids.append(shard_id)
                else:
                    atomic_row_count += row_count
                transaction.preconditions += changes.preconditions
                transaction.operations += changes.operations
            ledger.increment_day_counts(self.namespace, transaction, drain_counters(self._record_counters))
            ledger.increment_rejected_count(
                self.namespace,
                transaction,
                self.time_tracker.window.today,
                "erased",
                self._erased_record_count,
            )
            self._erased_record_count = 0
            self.time_tracker.write_state(transaction)
            if is_compaction_due:
                grid_totals.compact_totals(self.namespace, transaction, self.time_tracker.window)
                self._compacted_at = time.monotonic()
            self.namespace.store.commit(transaction)
            for shard_id in deferred_shard_ids:
                redo_log.apply_chunks(self.namespace, shard_id, self.shards[shard_id].lease)
