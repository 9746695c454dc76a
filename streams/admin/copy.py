"""Copying a namespace: to another name or store, under another key, or with other schema settings.

A temporary backup fixes one commit of the source. If the key and the schema stay, the target is its restore.
Otherwise it is restored into a temporary store, whose stored legs are then counted again in the target.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import SecretStr

from celltide.errors import InvalidArgumentError, InvalidStateError
from celltide.layout import catalogue, clock, directory, erasure, key_classes, ledger, meta, retired_keys
from celltide.layout.history import ShardHistory
from celltide.layout.leases import build_batch_lease
from celltide.namespace import Namespace
from celltide.privacy.audit import write_audit_entry
from celltide.privacy.erasure_list import add_erased_pseudonyms
from celltide.privacy.pseudonyms import SecretKey
from celltide.progress import track_progress
from celltide.settings import NAMESPACE_PATTERN, Settings, load_settings
from celltide.store import Store, Transaction, is_redis_address, open_store
from streams.admin import key_rotation
from streams.admin.archive import ArchiveReader
from streams.admin.backup import back_up_namespace
from streams.admin.namespaces import build_namespace, derive_settings, open_namespace
from streams.admin.restore import restore_archive, write_meta_fields
from streams.engine.legs import Legs
from streams.engine.rows import LEG_DTYPE, RAW, TRANSIENT_FLAGS, concatenate_rows, select_rows
from streams.engine.window import RetentionWindow
from streams.repartition.spool import Spool
from streams.runtime.erasure import purge_namespace, resume_erasure
from streams.storage import day_codec, grid_totals
from streams.storage.shard_set import ShardSet
from streams.storage.snapshot import ShardSnapshot
from streams.storage.stream_time_tracker import StreamTimeTracker, read_window

# The settings of the target that may differ from the source's. Stored days and numbers depend on the others.
RESHAPING_SETTINGS = ("shards", "window_days", "weekend")


def copy_namespace(
    settings: Settings,
    source_name: str,
    target_name: str,
    to_store: str | None = None,
    to_key: str | None = None,
    to_history: str | None = None,
) -> Namespace:
    """Copy `source_name` of the store of `settings` to `target_name`, and return that namespace.

    The explicit `RESHAPING_SETTINGS` of `settings` apply to the target, as do `to_store`, `to_key` (64 hex
    digits) and `to_history`.
    """
    if not re.fullmatch(NAMESPACE_PATTERN, target_name):
        raise InvalidArgumentError(f"{target_name!r} is not a namespace name: use letters, digits and _ . -")
    open_namespace(settings, source_name)  # whose error lists the names
    source = Namespace.open(derive_settings(settings, RESHAPING_SETTINGS, namespace=source_name))
    secret = SecretKey(to_key.strip(), "--to-key") if to_key else source.secret
    target_settings = derive_settings(
        settings,
        store=to_store or settings.store,
        namespace=target_name,
        key=SecretStr(secret.hex_key),
        history=load_settings(history=to_history).history if to_history else settings.history,
    )
    store = open_store(target_settings.store, create=True)
    store.check_durability()
    if target_name in (target_names := catalogue.list_namespaces(store)):
        raise InvalidStateError(f"The namespace {target_name!r} exists. Drop it, or choose another name.")
    document = source.meta | {
        "key": secret.fingerprint,
        "settings": source.meta["settings"]
        | {
            name: getattr(settings, name)
            for name in settings.model_fields_set.intersection(RESHAPING_SETTINGS)
        },
    }
    with tempfile.TemporaryDirectory(prefix="celltide-copy-") as temporary_directory:
        back_up_namespace(source, path := Path(temporary_directory, "backup"))
        with closing(ArchiveReader(path)) as archive:
            archive.header.meta.pop(meta.ORIGIN_ID_KEY, None)
            if document == source.meta:
                restore_archive(archive, store, target_name, target_settings)
            else:
                scratch_settings = Settings.model_construct(
                    store=f"{temporary_directory}/source.db", key=SecretStr(source.secret.hex_key)
                )
                with closing(open_store(scratch_settings.store, create=True)) as scratch_store:
                    snapshot = restore_archive(archive, scratch_store, "source", scratch_settings, (), False)
                    schema = {"key": document["key"], "settings": document["settings"]}
                    _rebuild_namespace(source, snapshot, store, target_settings, snapshot.meta | schema)
    if not (settings.key or target_names or is_redis_address(target_settings.store)):
        secret.write_file(Path(target_settings.store + ".key").expanduser())
    target = Namespace(store, target_name, target_settings)
    write_audit_entry(source, "copy", f"to {target_name}")
    return target


def _rebuild_namespace(
    source: Namespace, snapshot: Namespace, store: Store, settings: Settings, document: meta.Document
) -> None:
    """Create the namespace of `settings` in `store` from `snapshot`, a quiescent copy of `source`."""
    assert settings.key and settings.namespace
    secret, is_new_key = SecretKey(settings.key.get_secret_value()), document["key"] != snapshot.meta["key"]
    if is_new_key:
        key_rotation.retire_key(snapshot, store, secret)
    else:
        _copy_hash(snapshot.store, key := retired_keys.build_key(secret.fingerprint), store, key)
    with build_namespace(store, settings.namespace, settings, document) as target:
        with build_batch_lease(target).hold():
            write_meta_fields(target, source.store.get_all(source.build_key(meta.KEY)), inherit_history=True)
            erasure.write_purged_count(target, transaction := Transaction(), 0)
            store.commit(transaction)
            add_erased_pseudonyms(target, erasure.read_erased_pseudonyms(snapshot))
            patterns = key_classes.COMMIT_STATE, key_classes.SEGMENTS, key_classes.SCANNED_INPUT
            names = set(key_classes.list_hash_names(snapshot, *patterns)) - {meta.KEY}
            for name in names if is_new_key else [*names, directory.KEY]:
                _copy_hash(snapshot.store, snapshot.build_key(name), store, target.build_key(name))
            pseudonym_map = key_rotation.PseudonymMap(snapshot, target) if is_new_key else None
            if pseudonym_map:
                key_rotation.rewrite_keyed_input(snapshot, target, pseudonym_map)
            _recount_legs(snapshot, target, pseudonym_map)
        purge_namespace(target)
    resume_erasure(target)


def _copy_hash(source_store: Store, source_key: str, store: Store, key: str) -> None:
    ttl_s = source_store.read_ttl_s(source_key)
    for fields in source_store.scan_bounded(source_key):
        transaction = Transaction()
        transaction.set_fields(key, fields)
        if ttl_s is not None:
            transaction.expire_key(key, ttl_s)
        store.commit(transaction)


def _recount_legs(
    source: Namespace, target: Namespace, pseudonym_map: key_rotation.PseudonymMap | None
) -> None:
    source_window, shard_count = read_window(source), target.settings.shards
    if not source_window.stream_time:
        return
    window = _derive_window(target, source_window)
    subscribers = []
    with closing(Spool()) as spool:
        for source_shard_id in track_progress(range(source.settings.shards), "Reading history", "shards"):
            for legs in _read_legs(source, source_shard_id, pseudonym_map):
                shard_ids = legs["subscriber"] % np.uint64(shard_count)
                order = np.argsort(shard_ids, kind="stable")
                distinct_ids, starts = np.unique(shard_ids[order], return_index=True)
                for shard_id, indices in zip(distinct_ids.tolist(), np.split(order, starts)[1:], strict=True):
                    spool.add_legs(shard_id, Legs(legs.take(indices)))
        for shard_id in track_progress(range(shard_count), "Counting", "shards"):
            shard_set = ShardSet(target)
            shard_set.time_tracker.freeze_window(window)
            shard = shard_set.acquire_shard(shard_id)
            for shard_legs in spool.read_legs(shard_id):
                shard_set.apply({shard_id: shard_legs})
                if shard.needs_checkpoint:
                    shard_set.commit()
            shard_set.commit(checkpoint=True)
            subscribers.append(shard.aggregates.subscribers.keys.copy())
    directory.retain_subscribers(target, np.concatenate(subscribers))
    # Exact duplicates are not stored, so only the source's counters account for every record.
    transaction = Transaction()
    for name in (ledger.KEY, clock.HISTOGRAM_KEY):
        transaction.replace_key(target.build_key(name), source.store.get_all(source.build_key(name)))
    ledger.merge_days(
        target, transaction, ledger.read_counters(source), lambda day: day < source_window.min_retained_day
    )
    target.store.commit(transaction)
    grid_totals.compact_totals(target, transaction := Transaction(), window)
    target.store.commit(transaction)


def _derive_window(target: Namespace, source_window: RetentionWindow) -> RetentionWindow:
    """The source's expiry bound is cleared, so that older files can fill a longer window."""
    clock.write_window(
        target, transaction := Transaction(), replace(source_window, min_retained_day=0).to_dict()
    )
    target.store.commit(transaction)
    tracker = StreamTimeTracker(target)
    tracker.read_state()
    return tracker.window


def _read_legs(
    namespace: Namespace, shard_id: int, pseudonym_map: key_rotation.PseudonymMap | None
) -> Iterator[np.ndarray]:
    """Yield the stored legs (LEG_DTYPE) of each day of `shard_id`, including the days outside the window."""
    snapshot, history = ShardSnapshot(namespace, shard_id), ShardHistory(namespace, shard_id)
    ids = snapshot.build_directory()
    subscribers, contacts = (
        pseudonym_map.map_pseudonyms(pseudonyms) if pseudonym_map else pseudonyms
        for pseudonyms in (ids.subscribers, ids.contacts)
    )
    for day in sorted(snapshot.manifest.row_counts_by_day):
        rows = day_codec.deserialize_rows(history.read_day("rows", day))
        rows = concatenate_rows([rows, snapshot.unwritten_rows_by_day.get(day, rows[:0])])
        rows = select_rows(rows, rows["flags"] & RAW != 0)
        legs = np.zeros(len(rows), LEG_DTYPE)
        for name in set(LEG_DTYPE.names or ()).intersection(rows.dtype.names or ()):
            legs[name] = ids.cell_keys[rows[name]] if name in ("cell", "contact_cell") else rows[name]
        legs["subscriber"], legs["contact"] = subscribers[rows["edge"]], contacts[rows["edge"]]
        legs["flags"] &= ~np.uint16(RAW | TRANSIENT_FLAGS)
        yield legs
