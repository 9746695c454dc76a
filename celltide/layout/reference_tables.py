"""By table name, the hash ``references`` holds an Arrow file, and ``reference_versions`` its digest."""

import hashlib

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

KEY, VERSIONS_KEY = "references", "reference_versions"


def read_table(keyspace: Keyspace, name: str) -> bytes | None:
    """Return the Arrow file of the table `name`, or None if it was never loaded."""
    return keyspace.store.get(keyspace.build_key(KEY), name)


def read_versions(keyspace: Keyspace) -> dict[str, str]:
    """Return a digest of each loaded table, by name."""
    fields = keyspace.store.get_all(keyspace.build_key(VERSIONS_KEY))
    return {name.decode(): version.decode() for name, version in fields.items()}


def write_table(keyspace: Keyspace, transaction: Transaction, name: str, arrow_file: bytes) -> None:
    """Replace the table `name` with `arrow_file`, and its version with the file's digest."""
    transaction.set_fields(keyspace.build_key(KEY), {name: arrow_file})
    transaction.set_fields(
        keyspace.build_key(VERSIONS_KEY), {name: hashlib.sha256(arrow_file).hexdigest()[:16]}
    )


def require_version(keyspace: Keyspace, transaction: Transaction, name: str, version: str | None) -> None:
    """Make `transaction` fail unless the table `name` is still at `version`, or with None still absent."""
    transaction.require_value(keyspace.build_key(VERSIONS_KEY), name, version)
