"""A shard's large blobs, by name. Every access goes through `ShardHistory`.

``shard:N:state``    The blobs that are in the store
``shard:N:objects``  With the setting `history`, the path of each blob's immutable object instead
``history:garbage``  For each object that can never be referenced again, since when, in epoch seconds
``history:epoch``    A token that every commit of a new object requires. Replacing it revokes pending uploads

The checkpoint's aggregates are the blob ``tables``, and a day is ``rows:DAY`` and ``activity:DAY``.
`celltide.layout.history_garbage` deletes objects.
"""

import re
import secrets
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

from celltide.errors import FencedError, InvalidStateError
from celltide.layout.history_location import open_objects, read_location
from celltide.layout.keyspace import Keyspace
from celltide.layout.shards import build_shard_key
from celltide.store import Transaction
from celltide.store.objects import ObjectStore, open_object_store

GARBAGE_KEY, EPOCH_KEY, EPOCH_FIELD = "history:garbage", "history:epoch", "token"


def prepare_uploads(keyspace: Keyspace, transaction: Transaction) -> ObjectStore | None:
    """Return the objects of `keyspace`, or None. `transaction` then fails if its uploads are revoked."""
    if objects := open_objects(keyspace):
        epoch_key = keyspace.build_key(EPOCH_KEY)
        transaction.require_value(epoch_key, EPOCH_FIELD, keyspace.store.get(epoch_key, EPOCH_FIELD))
    return objects


def mark_garbage(keyspace: Keyspace, transaction: Transaction, paths: Iterable[str | bytes]) -> None:
    """Make `transaction` list the objects of `keyspace` at `paths` for deletion after the grace period."""
    transaction.set_fields(keyspace.build_key(GARBAGE_KEY), dict.fromkeys(paths, int(time.time())))


class ShardHistory:
    """The blobs of `shard_id` in `keyspace`, in the store or in its `history` location.

    A write takes effect when its transaction commits, and the caller fences that transaction. Reads fetch one
    blob each, since Redis serves no other client while it copies a reply.
    """

    def __init__(self, keyspace: Keyspace, shard_id: int) -> None:
        self._keyspace, self._store, self._shard_id = keyspace, keyspace.store, shard_id
        self._blobs_key = f"{build_shard_key(keyspace, shard_id)}:state"
        self._paths_key = f"{build_shard_key(keyspace, shard_id)}:objects"
        # The transaction being built, and where its blobs go: the location is checked once for each.
        self._upload_context: tuple[weakref.ref[Transaction], ObjectStore | None] | None = None

    def list_blobs(self) -> list[str]:
        """Return the sorted names of the shard's blobs."""
        # In this order, a blob that moves to an object meanwhile is still listed.
        fields = self._store.list_fields(self._blobs_key) + self._store.list_fields(self._paths_key)
        return sorted({field.decode() for field in fields})

    def list_object_paths(self) -> list[str]:
        """Return the paths of the objects that the shard references."""
        return [path.decode() for path in self._store.get_all(self._paths_key).values()]

    def read_blob(self, name: str) -> bytes | None:
        """Return the committed blob `name`, or None if there is none."""
        missing_path, field = None, name.encode()
        while True:  # an erasure may delete a replaced object between the two reads
            blobs, paths = self._store.read([(self._blobs_key, [field]), (self._paths_key, [field])])
            if not paths:
                return blobs.get(field)
            path, location = paths[field].decode(), read_location(self._keyspace) or ""
            if path == missing_path:
                open_objects(self._keyspace)  # which reports a wrong location as such
                raise InvalidStateError(
                    f"The history object {location}/{path} is missing. It was deleted, or the store was"
                    " restored to before the last erasure or by more than history_grace_hours. Restore the"
                    " objects from the same time as the store, or rebuild with `celltide replay`."
                )
            if (blob := open_object_store(location).read_object(path)) is not None:
                return blob
            missing_path = path

    def write_blob(self, transaction: Transaction, name: str, blob: bytes) -> None:
        """Make `transaction` create or replace the blob `name`. Its object, if any, is written at once."""
        objects = self._prepare_uploads(transaction)
        self.delete_blobs(transaction, [name])
        if objects is None:
            transaction.set_fields(self._blobs_key, {name: blob})
            return
        path = f"shard-{self._shard_id}/{re.sub(r'[^A-Za-z0-9_]', '-', name)}.{secrets.token_hex(8)}"
        objects.write_object(path, blob)
        transaction.set_fields(self._paths_key, {name: path})

    def _prepare_uploads(self, transaction: Transaction) -> ObjectStore | None:
        if self._upload_context is None or self._upload_context[0]() is not transaction:
            self._upload_context = weakref.ref(transaction), prepare_uploads(self._keyspace, transaction)
        return self._upload_context[1]

    def delete_blobs(self, transaction: Transaction, names: Iterable[str]) -> None:
        """Make `transaction` delete the blobs `names`. Their objects are retained for the grace period."""
        names = list(names)
        (paths,) = self._store.read([(self._paths_key, names)])
        transaction.delete_fields(self._blobs_key, names)
        transaction.delete_fields(self._paths_key, names)
        mark_garbage(self._keyspace, transaction, paths.values())

    def move_blobs_to_objects(self) -> None:
        """Move the blobs that predate the setting `history` out of the store. The shard's owner may run."""
        for field in self._store.list_fields(self._blobs_key):
            if (blob := self._store.get(self._blobs_key, field)) is not None:
                transaction = Transaction()
                transaction.require_value(self._blobs_key, field, blob)
                self.write_blob(transaction, field.decode(), blob)
                with suppress(FencedError):  # the owner has replaced it, or else the next call moves it
                    self._store.commit(transaction)

    def read_checkpoint(self) -> bytes | None:
        """Return the encoded aggregates, or None before the first checkpoint."""
        return self.read_blob("tables")

    def write_checkpoint(self, transaction: Transaction, aggregates: bytes) -> None:
        """Replace the encoded `aggregates` in `transaction`."""
        self.write_blob(transaction, "tables", aggregates)

    def read_day(self, kind: str, day: int) -> bytes | None:
        """Return the blob of `day` whose `kind` is ``rows`` or ``activity``."""
        return self.read_blob(f"{kind}:{day}")

    def write_day(self, transaction: Transaction, day: int, rows: bytes, activity: bytes) -> None:
        """Replace the encoded `rows` and `activity` of the local `day` in `transaction`."""
        self.write_blob(transaction, f"rows:{day}", rows)
        self.write_blob(transaction, f"activity:{day}", activity)

    def delete_days(self, transaction: Transaction, days: list[int]) -> None:
        """Delete both blobs of each of `days` in `transaction`."""
        self.delete_blobs(transaction, [f"{kind}:{day}" for day in days for kind in ("rows", "activity")])
