"""The hash ``cell_names`` maps each cell's key (8 bytes, big-endian) to its UTF-8 name."""

from collections.abc import Mapping, Sequence

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

KEY = "cell_names"


def build_request(
    keyspace: Keyspace, cell_keys: Sequence[bytes] | None
) -> tuple[str, Sequence[bytes] | None]:
    """Return the store request for the names of `cell_keys`, or of every cell for None."""
    return keyspace.build_key(KEY), cell_keys


def read_cell_names(keyspace: Keyspace, cell_keys: Sequence[bytes] | None = None) -> dict[bytes, bytes]:
    """Return the names of those `cell_keys` that are known, or of every cell."""
    if cell_keys is None:  # one HGETALL of 100,000 cells would block Redis for over 50 ms
        return dict(item for chunk in keyspace.store.scan(keyspace.build_key(KEY)) for item in chunk.items())
    return keyspace.store.read([build_request(keyspace, cell_keys)])[0]


def count_cells(keyspace: Keyspace) -> int:
    """Return the number of known cells in `keyspace`. No name is ever changed or removed."""
    return keyspace.store.count_fields(keyspace.build_key(KEY))


def write_cell_names(keyspace: Keyspace, transaction: Transaction, names: Mapping[bytes, bytes]) -> None:
    transaction.set_fields(keyspace.build_key(KEY), names)
