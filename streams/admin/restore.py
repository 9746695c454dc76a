"""Creating a namespace from a backup file, without the subscribers who have been erased since."""

import json
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from celltide.errors import ConfigurationError, InvalidInputError, InvalidStateError
from celltide.layout import audit, catalogue, directory, erasure, features, meta, redo_log, retired_keys
from celltide.layout.history import ShardHistory
from celltide.layout.history_location import LOCATION_FIELD, configure_history
from celltide.layout.leases import build_batch_lease
from celltide.layout.migration import migrate_namespace
from celltide.namespace import SCHEMA_SETTINGS, Namespace
from celltide.privacy.audit import write_audit_entry
from celltide.privacy.erasure_list import add_erased_pseudonyms
from celltide.privacy.pseudonyms import SecretKey
from celltide.progress import track_progress
from celltide.settings import Settings
from celltide.store import Store, Transaction, open_store
from celltide.store.chunking import commit_in_chunks
from streams.admin.archive import ArchiveReader
from streams.admin.namespaces import build_namespace, delete_namespace, open_namespace
from streams.engine.aggregates import EVENTS
from streams.repartition.codec import deserialize_legs
from streams.runtime.erasure import purge_namespace, resume_erasure
from streams.storage.shard_set import ShardSet


def restore_backup(
    settings: Settings, path: Path, force: bool = False, audit_logs: Iterable[Path] = ()
) -> tuple[Namespace, list[str]]:
    """Restore the backup at `path` into the store of `settings`. Return the namespace, and messages.

    `force` replaces a namespace of that name. The erasures in the files `audit_logs` are applied too.
    """
    erased_pseudonyms = {pseudonym for log_path in audit_logs for pseudonym in _read_erasures(log_path)}
    with closing(ArchiveReader(path)) as archive:
        header, messages = archive.header, []
        name = settings.namespace or header.namespace
        _check_settings(settings, path, header.meta)
        store = open_store(settings.store, create=True)
        store.check_durability()
        if name in catalogue.list_namespaces(store):
            if not force:
                raise InvalidStateError(
                    f"The store already has the namespace {name!r}. Restore under another name with"
                    " --namespace, or add --force to replace it and lose what it has counted since."
                )
            messages = delete_namespace(open_namespace(settings, name), force, [audit.KEY])
        if name == header.namespace:  # so that it reads the dead letters that it had resent
            header.meta.setdefault(meta.ORIGIN_ID_KEY, header.meta["id"])
        else:
            header.meta.pop(meta.ORIGIN_ID_KEY, None)
        namespace = restore_archive(archive, store, name, settings, erased_pseudonyms)
    if name != catalogue.read_promoted_name(store):
        messages.append(f"Name it with --namespace, or make it the default with `celltide promote {name}`.")
    write_audit_entry(namespace, "restore", f"{header.namespace} as of {header.created_at}")
    return namespace, [f"Restored {name} as of {header.created_at}.", *messages]


def restore_archive(
    archive: ArchiveReader,
    store: Store,
    name: str,
    settings: Settings,
    erased_pseudonyms: Iterable[int] = (),
    inherit_history: bool = True,
) -> Namespace:
    """Create `name` in `store` from `archive`, purge `erased_pseudonyms` too, and open it with `settings`.

    With `inherit_history`, the backup's history location applies unless `settings` has one.
    """
    with build_namespace(store, name, settings, archive.header.meta) as namespace:
        with build_batch_lease(namespace).hold():
            _write_hashes(archive, namespace, inherit_history)
            add_erased_pseudonyms(namespace, erased_pseudonyms)
        migrate_namespace(namespace)
        with build_batch_lease(namespace).hold():
            _complete_shards(archive, namespace)
        purge_namespace(namespace)
    resume_erasure(namespace)
    return Namespace(store, name, settings.model_copy(update={"namespace": name}))


def write_meta_fields(namespace: Namespace, fields: Mapping[bytes, bytes], inherit_history: bool) -> None:
    """Copy another namespace's `fields` of the hash `meta` to `namespace`, and initialise its history."""
    values = {
        field.decode(): value for field, value in fields.items() if field.decode() != meta.DOCUMENT_FIELD
    }
    location, transaction = values.pop(LOCATION_FIELD, None), Transaction()
    transaction.set_fields(namespace.build_key(meta.KEY), values)
    namespace.store.commit(transaction)
    if location and inherit_history and not namespace.settings.history:
        namespace.settings = namespace.settings.model_copy(update={"history": location.decode()})
    configure_history(namespace)


def _check_settings(settings: Settings, path: Path, document: meta.Document) -> None:
    if settings.key and SecretKey(settings.key.get_secret_value().strip()).fingerprint != document["key"]:
        raise ConfigurationError(f"Wrong key: the backup {path} was made under another one.")
    for name in settings.model_fields_set.intersection(SCHEMA_SETTINGS):
        if (value := getattr(settings, name)) != document["settings"][name]:
            raise ConfigurationError(
                f"The backup {path} has {name} = {document['settings'][name]}, not {value}."
                f" Leave {name} unset. `celltide namespaces copy` can reshape the restored namespace."
            )


def _read_erasures(path: Path) -> Iterable[int]:
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip() and (entry := json.loads(line))["action"] == "forget":
                    yield from (int(pseudonym, 16) for pseudonym in entry["subject"].split())
            except ValueError, KeyError, TypeError, AttributeError:
                raise InvalidInputError(f"{path}, line {line_number}: not an audit entry in JSON.") from None


def _write_hashes(archive: ArchiveReader, namespace: Namespace, inherit_history: bool) -> None:
    store, fingerprint = namespace.store, namespace.meta["key"]
    shared_keys = {
        "erased": erasure.build_list_key(fingerprint),
        "retired": retired_keys.build_key(fingerprint),
    }
    for name, fields in archive.read_fields("shared"):
        transaction = Transaction()
        transaction.set_fields(shared_keys[name], fields)
        store.commit(transaction)
    configure_history(namespace)
    for name, fields in archive.read_fields("hash"):
        expiry_s, transaction = archive.header.expiry_times_s.get(name), Transaction()
        if name == meta.KEY:
            write_meta_fields(namespace, fields, inherit_history)
        elif expiry_s is None or expiry_s > time.time():
            transaction.set_fields(namespace.build_key(name), fields)
            if expiry_s:
                transaction.expire_key(namespace.build_key(name), expiry_s - int(time.time()))
            store.commit(transaction)
    for shard_id, name, blob in archive.read_members("blob"):
        ShardHistory(namespace, int(shard_id)).write_blob(transaction := Transaction(), name, blob)
        store.commit(transaction)


def _complete_shards(archive: ArchiveReader, namespace: Namespace) -> None:
    """Apply the legs that were in flight, and make `features` and `directory` match the shards."""
    store, subscribers = namespace.store, []
    for shard_id in range(namespace.settings.shards):
        if redo_log.has_chunks(namespace, shard_id):
            ShardSet(namespace).acquire_shard(shard_id)  # which applies them
    transaction = Transaction()
    transaction.delete_key(namespace.build_key(features.KEY))  # a redo log may be later than the cut
    store.commit(transaction)
    for shard_id in track_progress(range(namespace.settings.shards), "Restoring features", "shards"):
        shard_set = ShardSet(namespace)
        aggregates = shard_set.acquire_shard(shard_id).aggregates
        for _, _, body in archive.read_members("legs", shard_id):
            shard_set.apply({shard_id: deserialize_legs(body)})
        shard_set.commit()
        nodes, transaction = np.flatnonzero(aggregates.counters[:, EVENTS]), Transaction()
        pseudonyms = aggregates.subscribers.keys[nodes]
        features.write_rows(namespace, transaction, pseudonyms, aggregates.encode_feature_rows(nodes))
        commit_in_chunks(store, transaction)
        subscribers.append(aggregates.subscribers.keys.copy())
    directory.retain_subscribers(namespace, np.concatenate(subscribers))  # it was scanned after the cut
