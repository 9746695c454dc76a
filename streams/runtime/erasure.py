"""Applying the erasure list to a namespace. Every step is idempotent, so any writer can resume an erasure."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from celltide.errors import CelltideError, NotDurableError
from celltide.layout import demographics, erasure, friends, history_garbage, model_state, redo_log, routines
from celltide.layout.erasure import read_erased_pseudonyms, read_state
from celltide.layout.heartbeats import wait_for_workers
from celltide.layout.leases import build_batch_lease
from celltide.layout.migration import migrate_namespace
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.store import Transaction
from celltide.store.chunking import commit_in_chunks
from streams.runtime.scheduler import service
from streams.storage import dead_letters, reference_tables
from streams.storage.shard_set import ShardSet
from streams.storage.snapshot import read_manifests

CHECK_INTERVAL_S, RETRY_INTERVAL_S = 2.0, 60.0

log = logging.getLogger(__name__)


def purge_namespace(namespace: Namespace) -> int:
    """Delete all that `namespace` holds of erased subscribers, and return the dead letters' count.

    It depends on no model job, so a failing job cannot keep a subscriber in the store.
    """

    migrate_namespace(namespace)  # before the lease, whose holder it would take for a writer of 0.1.0
    with build_batch_lease(namespace).hold():
        if read_state(namespace) != "purge_pending":
            return 0
        pseudonyms = read_erased_pseudonyms(namespace)
        reference_tables.erase_subscribers(namespace, pseudonyms)
        _purge_shards(namespace, len(pseudonyms))
        # A live service may still hold a view from before the purge, and publish from it.
        service.request_live_refresh(namespace, cold=False)
        model_state.delete_all_state(namespace)
        _purge_model_results(namespace, np.array(pseudonyms, np.uint64))
        dead_letter_count = dead_letters.purge_erased_dead_letters(namespace)
        transaction = Transaction()
        erasure.write_purged_count(namespace, transaction, len(pseudonyms))
        erasure.write_unsaved_since(namespace, transaction, 0)
        namespace.store.commit(transaction)
    return dead_letter_count


def persist_erasure(namespaces: list[Namespace]) -> str:
    """Make the purges of `namespaces`, which share a store, durable. Return the store's description.

    Only then are their older history objects deleted, since no rollback can need them any more.
    """
    store = namespaces[0].store
    failure_times_s = [erasure.read_unsaved_since(namespace) for namespace in namespaces]
    # Cleared first, so that the state which a crash restores needs no further snapshot.
    transaction = Transaction()
    for namespace in namespaces:
        if not all(failure_times_s):  # a retry accepts an older snapshot, which may reference newer garbage
            history_garbage.mark_erased_objects(namespace, transaction)
        erasure.write_unsaved_since(namespace, transaction, None)
    store.commit(transaction)
    erased_paths = list(map(history_garbage.list_erased_objects, namespaces))
    try:
        description = store.persist_writes(max(failure_times_s) if all(failure_times_s) else None)
    except BaseException as error:
        transaction = Transaction()
        for namespace in namespaces:
            erasure.write_unsaved_since(
                namespace, transaction, error.since_s if isinstance(error, NotDurableError) else 0
            )
        store.commit(transaction)
        raise
    for namespace, paths in zip(namespaces, erased_paths, strict=True):
        history_garbage.delete_erased_objects(namespace, paths)
    return description


def resume_erasure(namespace: Namespace) -> bool:
    """Complete an interrupted erasure in `namespace`, if any. On failure, log why and return False."""
    try:
        if read_state(namespace) == "purge_pending":
            purge_namespace(namespace)
        if read_state(namespace) == "persistence_pending":
            persist_erasure([namespace])
    except CelltideError as error:
        log.warning("An erasure may be incomplete in the namespace %r. %s", namespace.name, error)
        return False
    return True


def monitor_erasures(namespace: Namespace, is_leader: Callable[[], bool], stop: threading.Event) -> None:
    """Resume the erasures of `namespace` whenever `is_leader()`, until `stop` is set."""
    while not stop.wait(CHECK_INTERVAL_S):
        if is_leader() and not resume_erasure(namespace):
            stop.wait(RETRY_INTERVAL_S)


def _purge_shards(namespace: Namespace, erased_count: int) -> None:
    def list_pending_shards() -> list[int]:
        return [
            shard_id
            for shard_id, manifest in enumerate(read_manifests(namespace))
            if manifest.purged_count < erased_count or redo_log.has_chunks(namespace, shard_id)
        ]

    if not wait_for_workers(namespace, lambda: not list_pending_shards()):
        for shard_id in track_progress(list_pending_shards(), f"Purging {namespace.name}", "shards"):
            shard_set = ShardSet(namespace)
            shard_set.acquire_shard(shard_id)
            shard_set.commit()


def _purge_model_results(namespace: Namespace, pseudonyms: np.ndarray) -> None:
    transaction = Transaction()
    subscribers, suggestions, _ = friends.read_all_suggestions(namespace)
    is_erased = np.isin(suggestions["contact"], pseudonyms)
    is_affected = is_erased.any(axis=1)
    rows, is_erased = suggestions[is_affected], is_erased[is_affected]
    rows[is_erased] = np.zeros((), rows.dtype)
    rows = np.take_along_axis(rows, np.argsort(rows["contact"] == 0, axis=1, kind="stable"), axis=1)
    friends.write_suggestions(namespace, transaction, subscribers[is_affected], rows)
    friends.delete_suggestions(namespace, transaction, pseudonyms)
    demographics.delete_predictions(namespace, transaction, pseudonyms)
    routines.delete_routines(namespace, transaction, pseudonyms)
    routines.delete_relocated(namespace, transaction)
    commit_in_chunks(namespace.store, transaction)
