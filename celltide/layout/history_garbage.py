"""Deleting history objects that the store no longer references.

The commit that replaces or expires a blob lists its object as garbage. The object is deleted after the grace
period, because a store that loses its last writes references it again. Model state has no grace period,
since it can be recomputed. An *orphan* is an object whose commit failed or was lost.

An erasure lists all garbage in the hash ``history:erased``, and deletes it as soon as the
store has persisted that state.
"""

import secrets
import time
from collections.abc import Iterable

from celltide.layout import model_state
from celltide.layout.erasure import ERASED_OBJECTS_KEY
from celltide.layout.history import EPOCH_FIELD, EPOCH_KEY, GARBAGE_KEY, ShardHistory, mark_garbage
from celltide.layout.history_location import MARKER_PATH, open_objects, read_grace_period_s, read_location
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction
from celltide.store.chunking import commit_in_chunks
from celltide.store.objects import ObjectStore, open_object_store

# A younger object without a reference probably belongs to a commit in progress, which is left to finish.
MIN_ORPHAN_AGE_S = 3600


def maintain_history(keyspace: Keyspace) -> None:
    """Move the blobs of `keyspace` out of the store, and delete the objects whose grace period has ended.

    It is idempotent, and safe beside writers and other collectors. Without `history` it does nothing.
    """
    if objects := open_objects(keyspace):
        for shard_id in range(keyspace.settings.shards):
            ShardHistory(keyspace, shard_id).move_blobs_to_objects()
        _mark_orphans(keyspace, objects, time.time() - MIN_ORPHAN_AGE_S)
        grace_s, now_s = read_grace_period_s(keyspace), time.time()
        expired_paths = [
            path
            for path, since_s in _read_garbage(keyspace).items()
            if since_s + (0 if path.startswith(model_state.OBJECT_PREFIX) else grace_s) <= now_s
        ]
        _delete_garbage(keyspace, objects, expired_paths)


def mark_erased_objects(keyspace: Keyspace, transaction: Transaction) -> None:
    """Make `transaction` list every unreferenced object of `keyspace`, which has just been purged."""
    if objects := open_objects(keyspace):
        _mark_orphans(keyspace, objects, float("inf"))
        paths = dict.fromkeys(_read_garbage(keyspace), b"")
        transaction.set_fields(keyspace.build_key(ERASED_OBJECTS_KEY), paths)


def list_erased_objects(keyspace: Keyspace) -> set[str]:
    """Return the paths that `mark_erased_objects` listed in `keyspace`, and that are not deleted yet."""
    return {path.decode() for path in keyspace.store.list_fields(keyspace.build_key(ERASED_OBJECTS_KEY))}


def delete_erased_objects(keyspace: Keyspace, persisted_paths: set[str]) -> None:
    """Delete `persisted_paths`, which `list_erased_objects` returned before the store was persisted."""
    if objects := open_objects(keyspace):
        # A path is no longer listed if the store lost its last writes before it was persisted.
        _delete_garbage(keyspace, objects, persisted_paths & list_erased_objects(keyspace))


def delete_all_objects(keyspace: Keyspace) -> None:
    """Delete every object of `keyspace`. Call it with no writer running, before its metadata is deleted."""
    if location := read_location(keyspace):
        objects = open_object_store(location)
        objects.delete_objects([entry.path for entry in objects.list_objects()])


def read_referenced_paths(keyspace: Keyspace) -> set[str]:
    """Return the paths of the objects that the shards and the model state of `keyspace` reference."""
    shard_ids = range(keyspace.settings.shards)
    paths = {path for shard_id in shard_ids for path in ShardHistory(keyspace, shard_id).list_object_paths()}
    return paths.union(model_state.list_object_paths(keyspace))


def _read_garbage(keyspace: Keyspace) -> dict[str, int]:
    chunks = keyspace.store.scan(keyspace.build_key(GARBAGE_KEY))
    return {path.decode(): int(since_s) for chunk in chunks for path, since_s in chunk.items()}


def _mark_orphans(keyspace: Keyspace, objects: ObjectStore, modified_before_s: float) -> None:
    def select_orphans(paths: set[str]) -> set[str]:
        # References are read first, since a commit moves a path from them to the garbage.
        return paths - read_referenced_paths(keyspace) - _read_garbage(keyspace).keys()

    paths = {entry.path for entry in objects.list_objects() if entry.modified_at_s < modified_before_s}
    if orphans := select_orphans(paths - {MARKER_PATH}):
        transaction = Transaction()
        transaction.set_fields(keyspace.build_key(EPOCH_KEY), {EPOCH_FIELD: secrets.token_hex(8)})
        keyspace.store.commit(transaction)  # from here on, no suspended writer can commit one of them
        transaction = Transaction()
        mark_garbage(keyspace, transaction, select_orphans(orphans))
        keyspace.store.commit(transaction)


def _delete_garbage(keyspace: Keyspace, objects: ObjectStore, paths: Iterable[str]) -> None:
    if paths := set(paths):
        # The store may have been rolled back between reading the references and listing a path as garbage.
        objects.delete_objects(sorted(paths - read_referenced_paths(keyspace)))
        transaction = Transaction()
        for key in (GARBAGE_KEY, ERASED_OBJECTS_KEY):
            transaction.delete_fields(keyspace.build_key(key), paths)
        commit_in_chunks(keyspace.store, transaction)
