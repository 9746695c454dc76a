"""The embedded store: the same hashes, in one SQLite file."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from celltide.errors import (
    ConfigurationError,
    FencedError,
    NoDataYet,
    NotDurableError,
    StoreUnreachable,
)
from celltide.store.interface import Field, ReadRequest, Store, Transaction, encode_value

SETUP_SQL = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
PRAGMA cache_size = -65536;
CREATE TABLE IF NOT EXISTS hashes (id INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, expires REAL);
CREATE TABLE IF NOT EXISTS entries (
    hash INTEGER NOT NULL REFERENCES hashes ON DELETE CASCADE, field BLOB, value BLOB, UNIQUE (hash, field));
"""
FIELDS_PER_QUERY = 500  # SQLite before 3.32 allows 999 parameters
MAX_SCAN_BYTES, MAX_SCAN_FIELDS = 2 << 20, 4000
UNEXPIRED_SQL = "(expires IS NULL OR expires > CAST(strftime('%s') AS REAL))"
FROM_KEY_SQL = f"FROM entries WHERE hash = (SELECT id FROM hashes WHERE key = ? AND {UNEXPIRED_SQL})"
# SQLite before 3.35 requires the conflict target.
UPSERT_SQL = "INSERT INTO entries VALUES ({}, ?, ?) ON CONFLICT (hash, field) DO UPDATE SET value = "
INCREMENT_SQL = "CAST(CAST(value AS INTEGER) + CAST(excluded.value AS INTEGER) AS BLOB)"


class SqliteStore(Store):
    """A `Store` in the file `address`, created only with `create`. Each thread has its own connection."""

    def __init__(self, address: str, create: bool) -> None:
        if "://" in address:
            raise ConfigurationError("Setting 'store' must be a file's path or a redis:// address.")
        self.path = Path(address).expanduser().absolute()
        if self.path.is_dir():
            raise ConfigurationError(
                f"The store {address} is a directory. Name a file, such as {address}/celltide.db."
            )
        if not self.path.exists():
            if not create:
                raise NoDataYet(f"There is no store at {address} yet. Run `celltide ingest`, or set --store.")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)
        self._thread_local = threading.local()

    @contextmanager
    def _open_transaction(self, lock_mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        try:
            if not hasattr(self._thread_local, "connection"):
                connection = sqlite3.connect(self.path, timeout=300, isolation_level=None)
                connection.executescript(SETUP_SQL)
                self._thread_local.connection = connection
            with self._thread_local.connection as connection:
                connection.execute(f"BEGIN {lock_mode}")
                yield connection
        except sqlite3.Error as error:
            raise StoreUnreachable(f"The store {self.path} cannot be used: {error}.") from None

    def get(self, key: str, field: Field) -> bytes | None:
        with self._open_transaction() as connection:
            return _read_field(connection, key, encode_value(field))

    def read(self, requests: Sequence[ReadRequest]) -> list[dict[bytes, bytes]]:
        with self._open_transaction() as connection:
            return [_read_fields(connection, key, fields) for key, fields in requests]

    def scan_bounded(self, key: str) -> Iterator[dict[bytes, bytes]]:
        query, next_field = f"SELECT field, value {FROM_KEY_SQL} AND field >= ? ORDER BY field", b""
        while True:
            chunk, byte_count = {}, 0
            with (
                self._open_transaction() as connection,
                closing(connection.execute(query, (key, next_field))) as rows,
            ):
                for field, value in rows:
                    chunk[field], byte_count = value, byte_count + len(value)
                    if byte_count >= MAX_SCAN_BYTES or len(chunk) >= MAX_SCAN_FIELDS:
                        break
            if not chunk:
                return
            next_field = field + b"\0"
            yield chunk

    def read_snapshot(self, keys: Sequence[str], name_keys: Sequence[str]) -> dict[str, dict[bytes, bytes]]:
        with self._open_transaction() as connection:
            return {key: _read_fields(connection, key, None) for key in keys} | {
                key: dict(connection.execute(f"SELECT field, x'' {FROM_KEY_SQL}", (key,)))
                for key in name_keys
            }

    def read_ttl_s(self, key: str) -> int | None:
        with self._open_transaction() as connection:
            row = connection.execute("SELECT expires FROM hashes WHERE key = ?", (key,)).fetchone()
        return max(int(row[0]) - int(time.time()), 0) if row and row[0] else None

    def list_fields(self, key: str) -> list[bytes]:
        with self._open_transaction() as connection:
            return [field for (field,) in connection.execute(f"SELECT field {FROM_KEY_SQL}", (key,))]

    def count_fields(self, key: str) -> int:
        with self._open_transaction() as connection:
            return connection.execute(f"SELECT count(*) {FROM_KEY_SQL}", (key,)).fetchone()[0]

    def list_keys(self, prefix: str) -> list[str]:
        query = f"""SELECT key FROM hashes WHERE substr(key, 1, ?) = ? AND {UNEXPIRED_SQL}
                    AND EXISTS (SELECT 1 FROM entries WHERE hash = id) ORDER BY key"""
        with self._open_transaction() as connection:
            return [key for (key,) in connection.execute(query, (len(prefix), prefix))]

    def commit(self, transaction: Transaction) -> None:
        if not transaction.operations:
            return
        with self._open_transaction("IMMEDIATE") as connection:
            connection.execute(f"DELETE FROM hashes WHERE NOT {UNEXPIRED_SQL}")
            for key, field, value in transaction.preconditions:
                if _read_field(connection, key, field) != value:
                    raise FencedError(f"Another writer has taken over {key}.")
            for operation in transaction.operations:
                _execute_operation(connection, *operation)

    def check_durability(self) -> None:
        """SQLite never evicts."""

    def persist_writes(self, since_s: int | None) -> str:
        with self._open_transaction() as connection:
            connection.commit()  # neither statement can run in a transaction
            # `secure_delete` misses the copies that rebalancing leaves in the unused parts of pages.
            connection.execute("VACUUM")
            is_blocked, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_blocked:
            raise NotDurableError(f"Another program holds a transaction open on {self.path}. Close it.", 0)
        return "The store's file was rewritten and synced to disk."

    def close(self) -> None:
        if connection := vars(self._thread_local).pop("connection", None):
            connection.close()


def _read_field(connection: sqlite3.Connection, key: str, field: bytes) -> bytes | None:
    row = connection.execute(f"SELECT value {FROM_KEY_SQL} AND field = ?", (key, field)).fetchone()
    return row and row[0]


def _read_fields(
    connection: sqlite3.Connection, key: str, fields: Sequence[Field] | None
) -> dict[bytes, bytes]:
    if fields is None:
        return dict(connection.execute(f"SELECT field, value {FROM_KEY_SQL}", (key,)))
    values: dict[bytes, bytes] = {}
    for batch in batched(map(encode_value, fields), FIELDS_PER_QUERY, strict=False):
        query = f"SELECT field, value {FROM_KEY_SQL} AND field IN ({','.join('?' * len(batch))})"
        values.update(connection.execute(query, (key, *batch)))
    return values


def _execute_operation(connection: sqlite3.Connection, action: str, key: str, argument: Any) -> None:
    if action == "replace":
        _execute_operation(connection, "drop", key, None)
        _execute_operation(connection, "put", key, argument)
    elif action == "rename":
        connection.execute("UPDATE hashes SET key = ?, expires = NULL WHERE key = ?", (key, argument))
    elif action == "drop":
        connection.execute("DELETE FROM hashes WHERE key = ?", (key,))
    elif action == "expire":
        connection.execute("UPDATE hashes SET expires = ? WHERE key = ?", (int(time.time()) + argument, key))
    elif action == "remove":
        connection.executemany(f"DELETE {FROM_KEY_SQL} AND field = ?", ((key, field) for field in argument))
    else:
        connection.execute("INSERT OR IGNORE INTO hashes (key) VALUES (?)", (key,))
        (hash_id,) = connection.execute("SELECT id FROM hashes WHERE key = ?", (key,)).fetchone()
        if action == "put_rows":
            columns = (matrix.view(f"V{matrix.shape[1]}").ravel().tolist() for matrix in argument)
            pairs = zip(*columns, strict=True)
        else:
            pairs = zip(map(encode_value, argument), map(encode_value, argument.values()), strict=True)
        connection.executemany(
            UPSERT_SQL.format(hash_id) + (INCREMENT_SQL if action == "add" else "excluded.value"), pairs
        )
