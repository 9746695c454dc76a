"""A namespace's metadata, in the hash `meta`.

The field `meta` is a JSON document: the store `format`, the namespace's `id`, the fingerprint of its `key`
and its schema `settings`. Each persisted model setting is a JSON field under its own name. The modules
`erasure` and `migration` keep their progress in further fields.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from celltide.layout import catalogue
from celltide.layout.keyspace import Keyspace
from celltide.store import Store, Transaction

KEY, DOCUMENT_FIELD = "meta", "meta"
MIGRATION_FIELD = "migration"  # present until every step of a migration has run
# In the document while a restore, a copy or a drop is under way, or if it was interrupted.
INCOMPLETE_KEY = "incomplete"
# In the document of a restored namespace: the id under which it resends dead letters.
ORIGIN_ID_KEY = "origin_id"
type Document = dict[str, Any]


def build_namespace_key(namespace_name: str, name: str) -> str:
    """Return the store key of the hash `name` in the namespace `namespace_name`."""
    return f"celltide:{namespace_name}:{name}"


def read_document(keyspace: Keyspace) -> Document | None:
    """Return the document of `keyspace`, or None if the namespace does not exist."""
    return json.loads(keyspace.store.get(keyspace.build_key(KEY), DOCUMENT_FIELD) or "null")


def read_fingerprint(store: Store, name: str) -> str | None:
    """Return the fingerprint of the secret key of the namespace `name` in `store`, if it exists."""
    return json.loads(store.get(build_namespace_key(name, KEY), DOCUMENT_FIELD) or "{}").get("key")


def create_document(store: Store, name: str, document: Document) -> None:
    """Create the namespace `name` in `store` with `document`. Raises `FencedError` if it exists."""
    key, transaction = build_namespace_key(name, KEY), Transaction()
    transaction.require_value(key, DOCUMENT_FIELD, None)
    transaction.set_fields(key, {DOCUMENT_FIELD: json.dumps(document)})
    catalogue.add_namespace(transaction, name, document["id"])
    store.commit(transaction)


def write_document(
    keyspace: Keyspace, transaction: Transaction, document: Document, expected_document: Document | None
) -> None:
    """Make `transaction` replace `expected_document` with `document`, and catalogue `keyspace`."""
    key = keyspace.build_key(KEY)
    transaction.require_value(
        key, DOCUMENT_FIELD, json.dumps(expected_document) if expected_document else None
    )
    transaction.set_fields(key, {DOCUMENT_FIELD: json.dumps(document)})
    catalogue.add_namespace(transaction, keyspace.name, document["id"])


def read_model_settings(keyspace: Keyspace, names: Sequence[str]) -> dict[str, Any]:
    """Return those of the model settings `names` that are persisted in `keyspace`."""
    (fields,) = keyspace.store.read([(keyspace.build_key(KEY), names)])
    return {name.decode(): json.loads(value) for name, value in fields.items()}


def write_model_settings(keyspace: Keyspace, transaction: Transaction, settings: Mapping[str, Any]) -> None:
    """Make `transaction` persist `settings`, by name, in `keyspace`."""
    transaction.set_fields(
        keyspace.build_key(KEY), {name: json.dumps(value) for name, value in settings.items()}
    )


def is_only_key(keyspace: Keyspace) -> bool:
    """Return whether `keyspace` holds its metadata and nothing else."""
    return keyspace.store.list_keys(keyspace.build_key("")) == [keyspace.build_key(KEY)]


def delete_metadata(keyspace: Keyspace, transaction: Transaction) -> None:
    """Make `transaction` delete the metadata of `keyspace` and its entry in the catalogue."""
    transaction.delete_key(keyspace.build_key(KEY))
    catalogue.remove_namespace(transaction, keyspace.name)
