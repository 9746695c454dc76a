"""The interface of a store, and the transaction that it commits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

Field = str | bytes
ReadRequest = tuple[str, Sequence[Field] | None]


def encode_value(value: Field | int) -> bytes:
    """Return `value` as stored: bytes unchanged, text as UTF-8, an integer as decimal text."""
    return value if isinstance(value, bytes) else str(value).encode()


class Transaction:
    """Writes that are applied atomically and in order, provided that every precondition holds."""

    def __init__(self) -> None:
        self.preconditions: list[tuple[str, bytes, bytes | None]] = []
        self.operations: list[tuple[str, str, Any]] = []

    def require_value(self, key: str, field: Field, value: Field | None) -> None:
        """Commit only if `field` of `key` still holds `value`, or with None is absent.

        Any write to `key` during the commit also fails it, so use a hash with one writer. A transaction with
        no writes is not checked.
        """
        self.preconditions.append((key, encode_value(field), None if value is None else encode_value(value)))

    def set_fields(self, key: str, values: Mapping[Any, Field | int]) -> None:
        """Store `values`, by field, in the hash `key`."""
        if values:
            self.operations.append(("put", key, values))

    def replace_key(self, key: str, values: Mapping[Any, bytes]) -> None:
        """Make `values`, by field, the whole content of the hash `key`.

        However large they are, no Redis command takes long: they are staged under another key in bounded
        chunks, and the commit only renames that key. Readers see the old hash or the new one.
        """
        self.operations.append(("replace", key, values))

    def set_rows(self, key: str, pseudonyms: np.ndarray, rows: np.ndarray) -> None:
        """Store the bytes of each of n `rows` under `pseudonyms` (uint64, (n,)) in the hash `key`.

        On Redis this creates no Python object per row.
        """
        if row_count := len(pseudonyms):
            fields = pseudonyms.astype(">u8").view("u1").reshape(row_count, 8)
            self.operations.append(("put_rows", key, (fields, rows.copy().view("u1").reshape(row_count, -1))))

    def increment_fields(self, key: str, amounts: Mapping[Any, int]) -> None:
        """Add `amounts`, by field, to the integers in `key`, which are decimal text and start at zero."""
        if nonzero_amounts := {field: int(amount) for field, amount in amounts.items() if amount}:
            self.operations.append(("add", key, nonzero_amounts))

    def delete_fields(self, key: str, fields: Iterable[Field | int]) -> None:
        """Delete `fields` from the hash `key`."""
        if encoded_fields := [encode_value(field) for field in fields]:
            self.operations.append(("remove", key, encoded_fields))

    def delete_key(self, key: str) -> None:
        """Delete the hash `key`."""
        self.operations.append(("drop", key, None))

    def rename_key(self, source_key: str, key: str) -> None:
        """Move the hash `source_key`, which may be empty, to `key`, whose old fields are deleted."""
        self.set_fields(source_key, {b"": b""})  # Redis refuses to rename an absent key
        self.delete_key(key)
        self.operations.append(("rename", key, source_key))
        self.delete_fields(key, [b""])

    def expire_key(self, key: str, ttl_s: int) -> None:
        """Delete the hash `key` after `ttl_s`."""
        self.operations.append(("expire", key, ttl_s))


class Store(Protocol):
    """Hashes of bytes. Every method raises `StoreUnreachable` when the store does not respond."""

    def get(self, key: str, field: Field) -> bytes | None:
        """Return `field` of the hash `key`, or None if it is absent."""

    def get_many(self, key: str, fields: Sequence[Field]) -> list[bytes | None]:
        """Return each of `fields` of the hash `key`, with None for an absent one."""
        values = self.read([(key, fields)])[0]
        return [values.get(encode_value(field)) for field in fields]

    def get_all(self, key: str) -> dict[bytes, bytes]:
        """Return the whole hash `key`."""
        return self.read([(key, None)])[0]

    def scan(self, key: str) -> Iterator[dict[bytes, bytes]]:
        """Yield the hash `key` in chunks, without blocking other clients. A field may be repeated."""
        yield self.get_all(key)

    def scan_bounded(self, key: str) -> Iterator[dict[bytes, bytes]]:
        """Like `scan`, for a hash whose values may be large: a chunk holds a few megabytes, or few values."""
        yield self.get_all(key)

    def read_snapshot(self, keys: Sequence[str], name_keys: Sequence[str]) -> dict[str, dict[bytes, bytes]]:
        """Read the hashes `keys`, and `name_keys` with empty values, atomically. Return them by key."""

    def read_ttl_s(self, key: str) -> int | None:
        """Return the seconds until the hash `key` expires, or None if it has no expiry."""

    def read(self, requests: Sequence[ReadRequest]) -> list[dict[bytes, bytes]]:
        """Read the `(key, fields)` of `requests` atomically.

        None selects all fields; absent ones are omitted.
        """

    def list_fields(self, key: str) -> list[bytes]:
        """Return the field names of the hash `key`, in no particular order."""

    def count_fields(self, key: str) -> int:
        """Return the number of fields in the hash `key`."""

    def list_keys(self, prefix: str) -> list[str]:
        """Return the sorted keys that begin with `prefix`."""

    def commit(self, transaction: Transaction) -> None:
        """Apply `transaction` atomically, or raise `FencedError` and change nothing."""

    def check_durability(self) -> None:
        """Raise `ConfigurationError` if the store may silently evict data."""

    def persist_writes(self, since_s: int | None) -> str:
        """Make every commit so far survive a crash, and clear deleted values out of the files where possible.

        Returns a sentence on where the commits are held, or raises ``NotDurableError``. A retry passes that
        error's ``since_s``, so that a snapshot which the store has since taken by itself is enough.
        """

    def close(self) -> None:
        """Close the connection."""
