"""Discarding the records that are held far ahead of stream time."""

from celltide.errors import InvalidStateError
from celltide.layout import clock, ledger, totals
from celltide.layout.heartbeats import has_running_workers
from celltide.layout.leases import build_batch_lease
from celltide.layout.migration import migrate_namespace
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.status import summarize_record_counters
from celltide.store import Transaction
from streams.storage.shard_set import ShardSet
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import (
    StreamTimeTracker,
    increment_histogram,
    read_histogram,
    read_window,
)


def discard_held_records(namespace: Namespace) -> int:
    """Delete the held records and grid totals of `namespace`, and return their count.

    They stay in `outside_window`. The counters change last, so a rerun completes an interrupted run.
    """
    migrate_namespace(namespace)
    with build_batch_lease(namespace).hold():
        if has_running_workers(namespace):
            raise InvalidStateError("Stop the workers before you discard held records. Nothing was changed.")
        window, counters = read_window(namespace), ledger.read_counters(namespace)
        if not (held := summarize_record_counters(counters, window.to_dict())["held"]):
            return 0
        for shard_id, manifest in enumerate(track_progress(read_manifests(namespace), "Deleting", "shards")):
            if max(manifest.row_counts_by_day, default=0) > window.last_day:
                shard_set = ShardSet(namespace)
                shard_set.time_tracker.freeze_window(window)
                shard = shard_set.acquire_shard(shard_id)
                shard.move_window(window)
                shard.discard_held_days()
                shard_set.commit()
        transaction, (slots, counts) = Transaction(), read_histogram(namespace)
        is_held = StreamTimeTracker(namespace).get_days(slots) > window.last_day
        increment_histogram(namespace, transaction, (slots[is_held], -counts[is_held]))
        clock.delete_histogram_slots(namespace, transaction, slots[is_held].tolist())
        for day in totals.read_day_versions(namespace):
            if day > window.last_day:
                totals.delete_day(namespace, transaction, day)
        ledger.merge_days(namespace, transaction, counters, lambda day: day > window.last_day)
        namespace.store.commit(transaction)
    return held["records"]
