"""The customers who opted out: the hash ``opt_outs`` has an empty field for each one's pseudonym.

It is committed together with the customers table. Readers filter by it, so an opt-out takes effect before
any model has been refreshed.

A namespace without a customers table also has the opt-outs of the promoted one, and `promote` copies them
into its hash. Pseudonyms under another secret key match nobody. Store format 1 has no such hash, so readers
take its opt-outs from the table until a writer has migrated it.
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from celltide.layout import catalogue, meta, reference_tables
from celltide.layout.keyspace import Keyspace
from celltide.layout.pseudonym_fields import encode_pseudonym, encode_pseudonyms, find_members
from celltide.store import Store, Transaction
from celltide.store.interface import ReadRequest

if TYPE_CHECKING:
    import numpy as np

KEY = "opt_outs"
# The opt-outs of the last unmigrated table that was read, by its digest.
_cache: dict[bytes, frozenset[int]] = {}


def replace_opt_outs(keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray) -> None:
    """Make `transaction` replace the opt-outs of `keyspace` with `pseudonyms` (uint64, (n,))."""
    transaction.delete_key(keyspace.build_key(KEY))
    transaction.set_fields(keyspace.build_key(KEY), dict.fromkeys(encode_pseudonyms(pseudonyms), b""))


def find_opted_out(keyspace: Keyspace, pseudonyms: Sequence[int]) -> set[int]:
    """Return those of `pseudonyms` who opted out in `keyspace`."""
    keys, unindexed = _list_sources(keyspace)
    members = (find_members(keyspace.store, key, pseudonyms) for key in keys)
    return set(unindexed.intersection(pseudonyms) if unindexed else ()).union(*members)


def read_opt_outs(keyspace: Keyspace) -> np.ndarray:
    """Return the pseudonyms (uint64, (n,)) of all who opted out in `keyspace`."""
    import numpy as np

    keys, unindexed = _list_sources(keyspace)
    fields = {field for key in keys for field in keyspace.store.list_fields(key)}
    fields.update(map(encode_pseudonym, unindexed))
    return np.frombuffer(b"".join(fields), ">u8").astype(np.uint64)


def drop_opted_out(
    keyspace: Keyspace, pseudonyms: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `pseudonyms` (uint64, (n,)) and their `rows` (n,), less those who opted out in `keyspace`."""
    import numpy as np

    is_opted_out = np.isin(pseudonyms, read_opt_outs(keyspace))
    return (pseudonyms[~is_opted_out], rows[~is_opted_out]) if is_opted_out.any() else (pseudonyms, rows)


def _list_sources(keyspace: Keyspace) -> tuple[list[str], frozenset[int]]:
    """Return the keys of the hashes whose opt-outs hold in `keyspace`, and those of an unmigrated table."""
    store, name = keyspace.store, keyspace.name
    entry, metadata, versions = store.read([catalogue.build_entry_request(name), *_build_requests(name)])
    keys = [keyspace.build_key(KEY)]
    if not versions and (promoted_name := catalogue.decode_entry(name, entry)[0]) != name:
        name = promoted_name
        metadata, versions = store.read(_build_requests(name))
        keys.append(meta.build_namespace_key(name, KEY))
    document = json.loads(metadata.get(meta.DOCUMENT_FIELD.encode(), "{}"))
    if not versions or (document.get("format") != 1 and meta.MIGRATION_FIELD.encode() not in metadata):
        return keys, frozenset()
    return keys, _read_table_opt_outs(store, name, versions[b"customers"])


def _build_requests(name: str) -> list[ReadRequest]:
    return [
        (meta.build_namespace_key(name, meta.KEY), [meta.DOCUMENT_FIELD, meta.MIGRATION_FIELD]),
        (meta.build_namespace_key(name, reference_tables.VERSIONS_KEY), ["customers"]),
    ]


def _read_table_opt_outs(store: Store, name: str, version: bytes) -> frozenset[int]:
    if (pseudonyms := _cache.get(version)) is None:
        import polars as pl

        arrow_file = store.get(meta.build_namespace_key(name, reference_tables.KEY), "customers") or b""
        _cache.clear()
        _cache[version] = pseudonyms = frozenset(pl.read_ipc(arrow_file).filter("opted_out")["subscriber"])
    return pseudonyms
