"""The migration of a namespace from store format 1 to store format 2.

The first writer that opens the namespace runs it. One transaction sets the new format, which release 0.1.0
refuses to open, and flags the migration as pending. Then each of `MIGRATION_STEPS` runs, and the flag is
removed. A writer that finds the flag runs every step again, so a process may be killed at any point.

Readers write nothing. Rows, changelog entries and messages of the repartition topic are decoded from either
format, so none of them is rewritten.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress

from celltide.errors import FencedError, InvalidStateError
from celltide.layout import ledger, opt_outs, shards
from celltide.layout.heartbeats import HEARTBEATS_KEY
from celltide.layout.keyspace import Keyspace
from celltide.layout.leases import build_shard_lease
from celltide.layout.meta import MIGRATION_FIELD
from celltide.store import Transaction

MIN_STORE_FORMAT, STORE_FORMAT = 1, 2
PENDING_FIELD = MIGRATION_FIELD
VERBATIM_IDS_KEY = "verbatim_ids"  # in the `meta` document
# The timeouts after which release 0.1.0 considers a worker, or the holder of its batch lock, dead.
HEARTBEAT_TIMEOUT_S, LOCK_TIMEOUT_S = 30, 8
POLL_INTERVAL_S = 0.1


def fence_shards(keyspace: Keyspace) -> None:
    """Revoke each shard of `keyspace` from processes of release 0.1.0 that opened it before the migration.

    The new fencing token fails a suspended owner's next commit, and that release cannot decode a manifest
    with the key ``format``, so it cannot claim the shard again.
    """
    store = keyspace.store
    if not ledger.has_counters(keyspace) and not shards.list_shard_keys(keyspace):
        return  # a manifest would fix `shards` and `window_days`, which may still change
    for shard_id in range(keyspace.settings.shards):
        key = keyspace.build_key(f"shard:{shard_id}")
        while "format" not in (manifest := json.loads((stored_value := store.get(key, "head")) or "{}")):
            transaction = Transaction()
            transaction.require_value(key, "head", stored_value)
            transaction.set_fields(key, {"head": json.dumps(manifest | {"format": STORE_FORMAT})})
            build_shard_lease(keyspace, shard_id).take_over(transaction)
            with suppress(FencedError):
                store.commit(transaction)


def index_opt_outs(keyspace: Keyspace) -> None:
    """Fill the hash `opt_outs` of `keyspace`: format 1's friends lists name customers who opted out."""
    key = keyspace.build_key("references")
    while stored_value := keyspace.store.get(key, "customers"):
        import polars as pl

        transaction = Transaction()
        transaction.require_value(key, "customers", stored_value)
        opt_outs.replace_opt_outs(
            keyspace, transaction, pl.read_ipc(stored_value).filter("opted_out")["subscriber"].to_numpy()
        )
        with suppress(FencedError):
            return keyspace.store.commit(transaction)


# Each step must be idempotent, and safe while another process runs it or has already finished the migration.
MIGRATION_STEPS: list[Callable[[Keyspace], None]] = [fence_shards, index_opt_outs]


def migrate_namespace(keyspace: Keyspace) -> None:
    """Bring `keyspace` to `STORE_FORMAT`. Beside a live old writer, raise `InvalidStateError` instead."""
    store, key = keyspace.store, keyspace.build_key("meta")
    while (stored_value := store.get(key, "meta")) and json.loads(stored_value)["format"] == MIN_STORE_FORMAT:
        with suppress(FencedError):
            _begin_migration(keyspace, stored_value)
    if store.get(key, PENDING_FIELD):
        for run_step in MIGRATION_STEPS:
            run_step(keyspace)
        transaction = Transaction()
        transaction.delete_fields(key, [PENDING_FIELD])
        store.commit(transaction)
    if keyspace.meta["format"] == MIN_STORE_FORMAT:
        keyspace.meta |= {"format": STORE_FORMAT, VERBATIM_IDS_KEY: True}


def has_verbatim_identifiers(keyspace: Keyspace) -> bool:
    """Return whether `keyspace` began in format 1, which takes a number in a URI for another subscriber.

    It must go on doing so, or its stored records, labels and opt-outs would not match later ones.
    """
    return bool(keyspace.meta.get(VERBATIM_IDS_KEY))


def _begin_migration(keyspace: Keyspace, stored_meta: bytes) -> None:
    """Replace ``stored_meta`` once every writer has stopped or timed out.

    A killed writer leaves its heartbeat or lock behind, so only a value that changes proves a live one.
    """
    store, meta_key, lock_key = keyspace.store, keyspace.build_key("meta"), keyspace.build_key("turn")
    requests = [(keyspace.build_key(HEARTBEATS_KEY), None), (lock_key, ["mark"]), (meta_key, ["meta"])]
    initial_heartbeats, initial_lock, _ = store.read(requests)
    heartbeat_times = [min(int(value.split()[0]), time.time()) for value in initial_heartbeats.values()]
    lock_deadline = time.time() + LOCK_TIMEOUT_S if initial_lock else 0
    deadline = max(max(heartbeat_times, default=0) + HEARTBEAT_TIMEOUT_S, lock_deadline)
    while True:
        heartbeats, lock, meta = store.read(requests)
        if meta.get(b"meta") != stored_meta:
            return  # another process began the migration, so new heartbeats are its own
        if heartbeats.items() - initial_heartbeats.items() or lock.items() - initial_lock.items():
            raise InvalidStateError(
                f"The namespace {keyspace.name!r} has store format {MIN_STORE_FORMAT} and must be migrated"
                f" to format {STORE_FORMAT}, but a worker, ingest or refresh is writing to it."
                " Stop every process of Celltide 0.1.0, then run this again. Nothing was changed."
            )
        if time.time() >= deadline or not (heartbeats or lock):
            break
        time.sleep(POLL_INTERVAL_S)
    transaction = Transaction()
    transaction.require_value(meta_key, "meta", stored_meta)
    transaction.require_value(lock_key, "mark", lock.get(b"mark"))
    transaction.set_fields(
        meta_key,
        {
            "meta": json.dumps(json.loads(stored_meta) | {"format": STORE_FORMAT, VERBATIM_IDS_KEY: True}),
            PENDING_FIELD: 1,
        },
    )
    transaction.delete_key(lock_key)
    store.commit(transaction)
