"""Ingests files into the store.

The whole input is first read, validated and spooled, so an unusable file changes nothing, and the input's
order does not matter. Then each shard applies its legs, so memory holds only the shards in progress.
"""

import os
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from celltide.errors import FencedError, InvalidStateError, StoreUnreachable
from celltide.layout import ingest_log, ledger
from celltide.layout.heartbeats import has_running_workers
from celltide.layout.leases import build_batch_lease
from celltide.namespace import Namespace
from celltide.progress import count_progress, track_progress
from celltide.records import SLOT_S
from celltide.status import summarize_record_counters
from celltide.store import Transaction
from streams.engine.histogram import EMPTY_HISTOGRAM, SlotHistogram, build_histogram, merge_histograms
from streams.engine.legs import Legs
from streams.engine.window import RetentionWindow
from streams.repartition.source_ids import assign_copy_indices
from streams.repartition.splitter import RecordSplitter
from streams.repartition.spool import Spool
from streams.runtime.expiry import preserve_expiring_tables
from streams.runtime.history_maintenance import run_history_maintenance
from streams.runtime.ingest import jumps
from streams.runtime.ingest.truncation import EndOfFile, TruncationTracker
from streams.sources.data_sets import find_data_set
from streams.sources.parsed import ParsedBatch
from streams.storage import grid_totals, rejection_log
from streams.storage.input_accounting import write_accepted_input, write_erased_counts, write_rejected_input
from streams.storage.shard_set import ShardSet
from streams.storage.snapshot import ShardManifest, read_manifests
from streams.storage.stream_time_tracker import StreamTimeTracker, read_window
from streams.storage.watermark import close_bounded_input

MAX_THREADS = 4
LEGS_PER_COMMIT = 1_000_000


class LegSink(Protocol):
    """Delivers legs to the shards' current owners."""

    def apply(self, legs: dict[int, Legs]) -> None: ...
    def commit(self, transaction: Transaction) -> None: ...
    def close(self) -> None: ...


def ingest_files(
    namespace: Namespace,
    paths: list[Path],
    sink: LegSink | None = None,
    confirm_jump: bool = False,
) -> dict[str, Any]:
    """Ingest the files at `paths` into `namespace`. See `ingest_batches` for the rest."""
    tracker = TruncationTracker(namespace)
    sources = ((str(path), tracker.read_file(path)) for path in track_progress(paths, "Reading", "files"))
    return ingest_batches(namespace, sources, sink, confirm_jump)


def ingest_batches(
    namespace: Namespace,
    sources: Iterable[tuple[str, Iterable[ParsedBatch]]],
    sink: LegSink | None = None,
    confirm_jump: bool = False,
) -> dict[str, Any]:
    """Ingest `sources`, each a name and its batches, into `namespace`. Return this run's record counts.

    Without a `sink`, this process acquires the shards itself.
    `confirm_jump` accepts input that jumps far ahead and expires most of the stored records.
    """
    with closing(Spool()) as spool:
        data_sets: dict[Path, int] = {}
        histogram, last_timestamps, fingerprints = _spool_sources(namespace, sources, spool, data_sets)
        own_read_count = spool.record_count + ledger.get_pending_read_count(namespace, spool.increments)
        with build_batch_lease(namespace).hold():
            namespace.verify_meta()
            tracker, old_counters = StreamTimeTracker(namespace), ledger.read_counters(namespace)
            tracker.read_state()
            estimated_window = jumps.estimate_window(tracker, histogram, last_timestamps, confirm_jump)
            preserve_expiring_tables(namespace, estimated_window)
            commit = (sink or namespace.store).commit
            ingest_log.mark_started(namespace, transaction := Transaction(), fingerprints)
            if confirm_jump:
                tracker.write_confirmation(transaction)
            commit(transaction)
            # The run reports all of its rejections, including those that an earlier run has counted.
            old_counters.subtract(
                rejection_log.commit_new_rejections(namespace, spool.read_rejections(), commit)
            )
            for transaction in spool.read_transactions():
                commit(transaction)
            conflicts = grid_totals.describe_conflicts(
                namespace,
                {source_id: str(path) for path, source_id in data_sets.items()},
                {source_id for path, source_id in data_sets.items() if path.is_dir()},
            )
            if sink:
                _send_spool_to_sink(namespace, spool, sink)
            else:
                _apply_spool(namespace, spool, estimated_window)
            ingest_log.mark_finished(namespace, transaction := Transaction(), fingerprints)
            namespace.store.commit(transaction)
            new_counters, window = ledger.read_counters(namespace), read_window(namespace).to_dict()
    run_history_maintenance(namespace)
    run_summary = summarize_record_counters(
        {name: count - old_counters[name] for name, count in new_counters.items()}, window
    )
    overall_summary = summarize_record_counters(new_counters, window)
    # Running workers increment the same counters, and their records cannot be told from this run's.
    return run_summary | {
        "dates": overall_summary["dates"],
        "held": overall_summary["held"],
        "from_workers": run_summary["records"]["read"] - own_read_count,
        "totals_conflicts": conflicts,
    }


def apply_held_records(namespace: Namespace) -> RetentionWindow | None:
    """Confirm the first held jump of `namespace`. Return the new window, or None if no record is held."""
    window = jumps.confirm_held_jump(namespace)
    if window:
        preserve_expiring_tables(namespace, window)
    if window and not has_running_workers(namespace):
        with closing(Spool()) as spool, build_batch_lease(namespace).hold():
            _apply_spool(namespace, spool, window)
    return window


def _spool_sources(
    namespace: Namespace,
    sources: Iterable[tuple[str, Iterable[ParsedBatch]]],
    spool: Spool,
    data_sets: dict[Path, int],
) -> tuple[SlotHistogram, np.ndarray, dict[str, str]]:
    """Spool the input. Return its histogram, its last timestamp in each slot, and each file's fingerprint.

    `data_sets` receives the source id of each data set's grid totals, which all of its part files share.
    """
    splitter = RecordSplitter(namespace)
    histogram = EMPTY_HISTOGRAM
    last_timestamps = np.empty(0, np.int64)
    row_count = 0
    fingerprints: dict[str, str] = {}
    # One batch is spooled while the next is read.
    with ThreadPoolExecutor(1) as pool, count_progress("Validated", None, "rows") as set_row_count:
        spool_future = pool.submit(lambda: None)
        for source_id, (source_name, batches) in enumerate(sources, time.time_ns() % (1 << 31) + 1):
            totals_source_id = data_sets.setdefault(find_data_set(Path(source_name)), source_id)
            checksum, earlier_row_count = 0, row_count
            for parsed in batches:
                spool_future.result()
                spool_future = pool.submit(
                    _spool_batch, spool, splitter, parsed, source_id, totals_source_id, source_name
                )
                times = np.append(parsed.records["time"].to_numpy(), parsed.totals["time"].to_numpy())
                histogram = merge_histograms(histogram, build_histogram(times))
                last_timestamps = _find_last_timestamp_per_slot(np.append(last_timestamps, times))
                row_count, checksum = row_count + len(parsed), zlib.crc32(times.data, checksum)
                set_row_count(row_count)
            fingerprints[source_name] = f"{row_count - earlier_row_count}:{checksum:08x}"
        spool_future.result()
    return histogram, last_timestamps, fingerprints


def _spool_batch(
    spool: Spool,
    splitter: RecordSplitter,
    parsed: ParsedBatch,
    source_id: int,
    totals_source_id: int,
    source_name: str,
) -> None:
    split, transaction = splitter.split_records(parsed.records, source_id), Transaction()
    namespace = splitter.namespace
    write_accepted_input(namespace, transaction, parsed, split, totals_source_id)
    # Records count as read in the commit that holds their legs, so the counters survive a crash.
    ledger.increment_read_count(namespace, transaction, split.erased_count - len(parsed.records))
    spool.add_writes(transaction)
    spool.record_count += len(parsed.records) + len(parsed.rejected)
    if len(parsed.rejected) or split.erased_count:
        fingerprint = rejection_log.fingerprint_rejections(namespace, parsed)
        write_rejected_input(namespace, rejected := Transaction(), parsed, source_name)
        spool.add_rejections(fingerprint, rejected)
        write_erased_counts(namespace, erased := Transaction(), parsed, split)
        spool.add_rejections(f"{fingerprint}:erased:{split.erased_count}", erased)
    for shard_id, legs in split.legs.items():
        spool.add_legs(shard_id, legs)
    if isinstance(parsed, EndOfFile):
        parsed.spool_tombstones(spool, splitter, source_id)


def _find_last_timestamp_per_slot(times: np.ndarray) -> np.ndarray:
    if not len(times):
        return times
    slots = times // SLOT_S
    slots -= slots.min()
    last_timestamps = np.zeros(slots.max() + 1, np.int64)
    np.maximum.at(last_timestamps, slots, times)
    return last_timestamps[last_timestamps > 0]


def _forward_legs(
    namespace: Namespace, legs: Legs, shard_id: int, sink: LegSink | ShardSet, transaction: Transaction
) -> None:
    assign_copy_indices(legs.rows)
    ledger.increment_read_count(namespace, transaction, legs.record_count)
    sink.apply({shard_id: legs})


def _send_spool_to_sink(namespace: Namespace, spool: Spool, sink: LegSink) -> None:
    for shard_id in track_progress(range(namespace.settings.shards), "Sending", "shards"):
        for legs in spool.read_legs(shard_id):
            _forward_legs(namespace, legs, shard_id, sink, transaction := Transaction())
            sink.commit(transaction)
    sink.close()


def _ingest_shard(namespace: Namespace, spool: Spool, shard_id: int, window: RetentionWindow) -> None:
    shard_set, transaction, uncommitted_count = ShardSet(namespace), Transaction(), 0
    shard_set.time_tracker.freeze_window(window)
    aggregates = shard_set.acquire_shard(shard_id).aggregates
    is_new = not shard_set.shards[shard_id].manifest.commit_number
    for legs in spool.read_legs(shard_id):
        # A commit may write a checkpoint of every edge, so a large shard commits less often.
        if uncommitted_count > max(LEGS_PER_COMMIT, 4 * aggregates.edges.size):
            shard_set.commit(transaction, write_behind=True)
            transaction, uncommitted_count = Transaction(), 0
        _forward_legs(namespace, legs, shard_id, shard_set, transaction)
        uncommitted_count += len(legs)
    shard_set.commit(transaction, checkpoint=is_new)


def _apply_spool(namespace: Namespace, spool: Spool, estimated_window: RetentionWindow) -> None:
    _ingest_shards(namespace, spool, estimated_window)
    grid_totals.compact_totals(namespace, transaction := Transaction(), estimated_window)
    namespace.store.commit(transaction)
    # The window was estimated from records, but follows events. Duplicates can make the two differ.
    tracker, transaction = StreamTimeTracker(namespace), Transaction()
    tracker.read_state()
    tracker.freeze_window(estimated_window)
    tracker.freeze_window(tracker.estimate_window(EMPTY_HISTOGRAM, np.array([estimated_window.stream_time])))
    _ingest_shards(namespace, spool, tracker.window)
    tracker.write_state(transaction)
    close_bounded_input(namespace, transaction, tracker.window.stream_time)
    namespace.store.commit(transaction)


def _ingest_shards(namespace: Namespace, spool: Spool, window: RetentionWindow) -> None:
    def is_behind(manifest: ShardManifest) -> bool:
        return manifest.has_stale_features or any(
            day < window.min_retained_day or (day in manifest.window) != (day in window)
            for day in manifest.row_counts_by_day
        )

    shard_ids = [
        shard_id
        for shard_id, manifest in enumerate(read_manifests(namespace))
        if spool.has_legs(shard_id) or is_behind(manifest)
    ]
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        try:
            results = pool.map(lambda shard_id: _ingest_shard(namespace, spool, shard_id, window), shard_ids)
            list(track_progress(results, "Counting", "shards", len(shard_ids)))
        except (FencedError, StoreUnreachable) as error:
            advice = "Part of the input is counted. Run the ingest again: nothing will count twice."
            raise InvalidStateError(f"{error} {advice}") from None
