"""The store on Redis. A transaction is one MULTI/EXEC, fenced by WATCH."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import redis

from celltide.errors import ConfigurationError, FencedError, StoreUnreachable
from celltide.store.interface import Field, ReadRequest, Store, Transaction, encode_value
from celltide.store.redis_persistence import persist_writes
from celltide.store.sentinel import connect_through_sentinel

if TYPE_CHECKING:
    import numpy as np

# Redis holds a command's arguments as separate objects, so very long commands only cost it memory.
FIELDS_PER_COMMAND = 50_000
# A transaction's replacements beyond either bound are staged in chunks, which take Redis a few milliseconds.
MAX_CHUNK_BYTES, MAX_CHUNK_FIELDS = 2 << 20, 4000
# The staged hash of a writer that crashed is deleted after this time.
STAGING_TTL_S = 600


class RedisStore(Store):
    """A `Store` on the Redis server at the URL `address`, or on the primary that its Sentinels name.

    A command fails once the server has sent nothing for `timeout_s`.
    """

    def __init__(self, address: str, timeout_s: float = 60) -> None:
        connect: Any = (
            connect_through_sentinel if "+sentinel" in address.partition(":")[0] else redis.from_url
        )
        try:
            self._address = urlsplit(address).netloc.rpartition("@")[2] or urlsplit(address).path
            self.client: Any = connect(
                address,
                protocol=2,
                socket_timeout=timeout_s,
                socket_connect_timeout=5,
                socket_read_size=1 << 18,
            )
        except ValueError:
            raise ConfigurationError("Setting 'store' is not a valid Redis address.") from None

    def _build_unreachable_error(self, error: Exception) -> StoreUnreachable:
        return StoreUnreachable(f"Redis at {self._address} is unreachable or refused a command: {error}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise self._build_unreachable_error(error) from None

    def get(self, key: str, field: Field) -> bytes | None:
        try:  # the queries' hot path, where a context manager's microsecond shows
            return self.client.hget(key, field)
        except redis.RedisError as error:
            raise self._build_unreachable_error(error) from None

    def read(self, requests: Sequence[ReadRequest]) -> list[dict[bytes, bytes]]:
        pipeline = self.client.pipeline(transaction=len(requests) > 1)
        for key, fields in requests:
            if fields is None:
                pipeline.hgetall(key)
            elif fields:
                pipeline.hmget(key, fields)
        with self._translate_errors():
            replies = iter(pipeline.execute())
        return [
            next(replies)
            if fields is None
            else _collect_existing_fields(fields, next(replies) if fields else [])
            for _, fields in requests
        ]

    def scan(self, key: str) -> Iterator[dict[bytes, bytes]]:
        cursor = None
        while cursor != 0:
            with self._translate_errors():
                cursor, fields = self.client.hscan(key, cursor or 0, count=MAX_CHUNK_FIELDS)
            yield fields

    def scan_bounded(self, key: str) -> Iterator[dict[bytes, bytes]]:
        cursor, count, max_value_bytes = None, 1, 1
        while cursor != 0:
            with self._translate_errors():
                cursor, fields = self.client.hscan(key, cursor or 0, count=count)
            max_value_bytes = max(max_value_bytes, *map(len, fields.values()), 1)
            count = max(1, min(2 * count, MAX_CHUNK_FIELDS, MAX_CHUNK_BYTES // max_value_bytes))
            yield fields

    def read_snapshot(self, keys: Sequence[str], name_keys: Sequence[str]) -> dict[str, dict[bytes, bytes]]:
        pipeline = self.client.pipeline()
        for key in keys:
            pipeline.hgetall(key)
        for key in name_keys:
            pipeline.hkeys(key)
        with self._translate_errors():
            replies = pipeline.execute()
        replies[len(keys) :] = [dict.fromkeys(fields, b"") for fields in replies[len(keys) :]]
        return dict(zip([*keys, *name_keys], replies, strict=True))

    def read_ttl_s(self, key: str) -> int | None:
        with self._translate_errors():
            ttl_s = self.client.ttl(key)
        return ttl_s if ttl_s >= 0 else None

    def list_fields(self, key: str) -> list[bytes]:
        with self._translate_errors():
            return self.client.hkeys(key)

    def count_fields(self, key: str) -> int:
        with self._translate_errors():
            return self.client.hlen(key)

    def list_keys(self, prefix: str) -> list[str]:
        pattern = re.sub(r"([][*?\\])", r"\\\1", prefix) + "*"
        with self._translate_errors():
            return sorted({key.decode() for key in self.client.scan_iter(pattern, count=10_000)})

    def commit(self, transaction: Transaction) -> None:
        if not transaction.operations:
            return
        pool = self.client.connection_pool
        with self._translate_errors():
            connection = pool.get_connection()
            try:
                staged_transaction = _stage_replacements(connection, transaction)
                _watch_preconditions(connection, staged_transaction)
                _execute_transaction(connection, staged_transaction)
            except BaseException:
                connection.disconnect()  # which also ends the WATCH and an open MULTI
                raise
            finally:
                pool.release(connection)

    def check_durability(self) -> None:
        with self._translate_errors():
            memory = self.client.info("memory")
        # The volatile-* policies count too: dead letters carry an expiry.
        policy = memory.get("maxmemory_policy", "noeviction")
        # A hosted Redis may omit `maxmemory` and still enforce a limit, so only an explicit 0 is unlimited.
        if memory.get("maxmemory") != 0 and policy != "noeviction":
            raise ConfigurationError(
                f"Redis at {self._address} has the eviction policy {policy}, which drops"
                " data when memory runs out. Set maxmemory-policy to noeviction."
            )

    def persist_writes(self, since_s: int | None) -> str:
        with self._translate_errors():
            return persist_writes(self.client, since_s)

    def close(self) -> None:
        self.client.close()


def _collect_existing_fields(fields: Sequence[Field], values: list[bytes | None]) -> dict[bytes, bytes]:
    return {
        encode_value(field): value for field, value in zip(fields, values, strict=True) if value is not None
    }


def _stage_replacements(connection: Any, transaction: Transaction) -> Transaction:
    """Write the large replacements of `transaction` to staging keys. Return the transaction that remains."""
    remainder, inline_byte_count, inline_field_count = Transaction(), 0, 0
    remainder.preconditions += transaction.preconditions
    for action, key, argument in transaction.operations:
        if action != "replace":
            remainder.operations.append((action, key, argument))
            continue
        remainder.delete_key(key)  # RENAME would free the old hash synchronously
        chunks = list(_split_fields(argument))
        byte_count = inline_byte_count + sum(map(len, argument.values()))
        field_count = inline_field_count + len(argument)
        if byte_count <= MAX_CHUNK_BYTES and field_count <= MAX_CHUNK_FIELDS:
            inline_byte_count, inline_field_count = byte_count, field_count
            remainder.set_fields(key, argument)
            continue
        staging_key = f"{key}:staging:{secrets.token_hex(8)}"
        for chunk in chunks:
            commands = [("HSET", staging_key, *chunk), ("EXPIRE", staging_key, STAGING_TTL_S)]
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in commands:
                connection.read_response()
        # The first field is absent if the staging key has expired meanwhile.
        remainder.require_value(staging_key, chunks[0][0], chunks[0][1])
        remainder.operations.append(("rename", key, staging_key))
    return remainder


def _split_fields(values: Mapping[Any, bytes]) -> Iterator[list[Any]]:
    """Yield at least one list of alternating fields and values, each within the chunk bounds."""
    chunk: list[Any] = []
    byte_count = 0
    for field, value in values.items():
        if byte_count >= MAX_CHUNK_BYTES or len(chunk) >= 2 * MAX_CHUNK_FIELDS:
            yield chunk
            chunk, byte_count = [], 0
        chunk += field, value
        byte_count += len(value)
    yield chunk


def _watch_preconditions(connection: Any, transaction: Transaction) -> None:
    if not transaction.preconditions:
        return
    watch = ("WATCH", *{key for key, _, _ in transaction.preconditions})
    reads = [("HGET", key, field) for key, field, _ in transaction.preconditions]
    connection.send_packed_command(connection.pack_commands([watch, *reads]))
    connection.read_response()
    for key, _, value in transaction.preconditions:
        if connection.read_response() != value:
            raise FencedError(f"Another writer has taken over {key}, or Redis lost its last writes.")


def _execute_transaction(connection: Any, transaction: Transaction) -> None:
    commands = [
        command
        for operation in transaction.operations
        for command in _encode_operation(connection, *operation)
    ]
    packed = [connection.pack_command("MULTI"), *commands, connection.pack_command("EXEC")]
    connection.send_packed_command(_coalesce_buffers(chain.from_iterable(packed)))
    for _ in range(len(commands) + 1):
        connection.read_response()  # an error here, such as out of memory, aborts the whole transaction
    replies = connection.read_response()
    if replies is None:
        raise FencedError(f"Another writer has taken over {transaction.preconditions[0][0]}.")
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply


def _coalesce_buffers(buffers: Iterator[Any]) -> Iterator[Any]:
    """Join small `buffers`, so that many short commands do not cost one system call each."""
    joined = bytearray()
    for buffer in buffers:
        if len(buffer) < 1 << 16:
            joined += buffer
        else:
            yield joined
            yield buffer
            joined = bytearray()
    yield joined


def _encode_operation(connection: Any, action: str, key: str, argument: Any) -> Iterator[list[Any]]:
    if action == "put":
        yield from _encode_chunked_command(
            connection, "HSET", key, list(chain.from_iterable(argument.items()))
        )
    elif action == "remove":
        yield from _encode_chunked_command(connection, "HDEL", key, argument)
    elif action == "put_rows":
        fields, values = argument
        for start in range(0, len(fields), FIELDS_PER_COMMAND):
            chunk = slice(start, start + FIELDS_PER_COMMAND)
            yield _encode_hset_rows(key.encode(), fields[chunk], values[chunk])
    elif action == "add":
        for field, amount in argument.items():
            yield connection.pack_command("HINCRBY", key, field, amount)
    elif action == "rename":
        yield connection.pack_command("RENAME", argument, key)
        yield connection.pack_command("PERSIST", key)
    elif action == "drop":
        yield connection.pack_command("UNLINK", key)
    else:
        yield connection.pack_command("EXPIRE", key, argument)


def _encode_chunked_command(
    connection: Any, command: str, key: str, arguments: list[Any]
) -> Iterator[list[Any]]:
    for start in range(0, len(arguments), 2 * FIELDS_PER_COMMAND):
        yield connection.pack_command(command, key, *arguments[start : start + 2 * FIELDS_PER_COMMAND])


def _encode_hset_rows(key: bytes, fields: np.ndarray, values: np.ndarray) -> list[Any]:
    """One HSET in Redis's wire format. Equal widths make it a matrix: a template row, filled by column."""
    import numpy as np

    row_count, width = values.shape
    template = b"$8\r\n%b\r\n$%d\r\n%b\r\n" % (bytes(8), width, bytes(width))
    body = np.tile(np.frombuffer(template, np.uint8), (row_count, 1))
    body[:, 4:12] = fields
    body[:, -2 - width : -2] = values
    return [b"*%d\r\n$4\r\nHSET\r\n$%d\r\n%b\r\n" % (2 + 2 * row_count, len(key), key), body.ravel().data]
