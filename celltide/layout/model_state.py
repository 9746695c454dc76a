"""What the jobs save between runs. All of it can be recomputed, and an erasure deletes all of it.

Under ``model_state:JOB:``:

``generation``  Field ``current``: a JSON `Generation`
``progress``    By shard id, a JSON `ShardProgress`. Field ``merge``: the shards' revisions at the last merge.
                Fields ``fit_request`` and ``merge_request``: the last refresh request that each step served
``shard:N``     The job's arrays for shard N, in numbered chunks, with their ``count`` and a random ``id``
``lease:N``     The fencing token of the run that may write for shard N
``next:NAME``   The hash NAME of an unpublished generation

A job that is not sharded numbers its states as it likes. With the setting `history`, the arrays are an object
instead, as in `celltide.layout.history`, and the field ``JOB:N`` of ``model_state:objects`` has its path.

The hash ``model_shards`` holds, by shard id, the last heartbeat of the worker that runs its jobs.
"""

import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from celltide.layout.history import mark_garbage, prepare_uploads
from celltide.layout.history_location import open_objects
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction
from celltide.store.lease import Lease

KEY_PREFIX, OWNERS_KEY = "model_state:", "model_shards"
PATHS_KEY, OBJECT_PREFIX = f"{KEY_PREFIX}objects", "models/"
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Generation:
    """The `parameters` that were fitted for `input_version`, under which every shard is computed anew."""

    id: str
    input_version: str
    parameters: Any
    is_published: bool = False


@dataclass(frozen=True)
class ShardProgress:
    """A job's last run on a shard. `revision` is renewed by each run that changes something.

    `baseline` is the day of stream time and the shard's row count at the last run without `has_deferred`.
    """

    generation_id: str = ""
    input_version: str = ""
    day_versions: dict[str, int] = field(default_factory=dict)
    revision: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    request: str = ""
    has_failed: bool = False
    has_deferred: bool = False
    baseline: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class JobProgress:
    """The hash ``progress``. Both lists are indexed by shard id; `merged_revisions` is empty at first."""

    shards: list[ShardProgress]
    merged_revisions: list[str]
    fit_request: str
    merge_request: str


class ModelState:
    """The saved state of the job `job_name` in `keyspace`."""

    def __init__(self, keyspace: Keyspace, job_name: str) -> None:
        self._keyspace, self._store = keyspace, keyspace.store
        self._job_name, self._paths_key = job_name, keyspace.build_key(PATHS_KEY)
        self._prefix = keyspace.build_key(f"{KEY_PREFIX}{job_name}:")

    def read_generation(self) -> Generation | None:
        stored = self._store.get(self._prefix + "generation", "current")
        return Generation(**json.loads(stored)) if stored else None

    def require_generation(self, transaction: Transaction, generation: Generation | None) -> None:
        """Make `transaction` fail if `generation` has been replaced, published or deleted."""
        stored = json.dumps(vars(generation)) if generation else None
        transaction.require_value(self._prefix + "generation", "current", stored)

    def write_generation(self, transaction: Transaction, generation: Generation) -> None:
        transaction.set_fields(self._prefix + "generation", {"current": json.dumps(vars(generation))})

    def build_staging_key(self, name: str) -> str:
        """Return the key under which an unpublished generation builds the hash `name`."""
        return f"{self._prefix}next:{name}"

    def build_lease(self, shard_id: int) -> Lease:
        return Lease(self._store, f"{self._prefix}lease:{shard_id}", "token")

    def read_progress(self) -> JobProgress:
        stored = self._store.get_all(self._prefix + "progress")
        shard_ids = range(self._keyspace.settings.shards)
        return JobProgress(
            [ShardProgress(**json.loads(stored.get(b"%d" % shard_id, "{}"))) for shard_id in shard_ids],
            json.loads(stored.get(b"merge", "[]")),
            stored.get(b"fit_request", b"").decode(),
            stored.get(b"merge_request", b"").decode(),
        )

    def read_shard_progress(self, shard_id: int) -> ShardProgress:
        return ShardProgress(**json.loads(self._store.get(self._prefix + "progress", str(shard_id)) or "{}"))

    def write_shard_progress(self, transaction: Transaction, shard_id: int, progress: ShardProgress) -> None:
        transaction.set_fields(self._prefix + "progress", {shard_id: json.dumps(vars(progress))})

    def write_merged_revisions(self, transaction: Transaction, revisions: list[str]) -> None:
        transaction.set_fields(self._prefix + "progress", {"merge": json.dumps(revisions)})

    def write_served_request(self, transaction: Transaction, step: str, request: str) -> None:
        """Record that `step`, which is ``fit`` or ``merge``, has served `request`, if there is one."""
        if request:
            transaction.set_fields(self._prefix + "progress", {f"{step}_request": request})

    def read_shard_state(self, shard_id: int) -> bytes | None:
        """Return the encoded arrays of `shard_id`, or None if none are saved.

        A store that lost its last writes may name an object that is gone. All state is then deleted.
        """
        key, field = f"{self._prefix}shard:{shard_id}", f"{self._job_name}:{shard_id}".encode()
        missing_path = None
        while True:  # the state may be replaced between two reads
            header, paths = self._store.read([(key, ["id", "count"]), (self._paths_key, [field])])
            if not paths:
                indices = range(int(header.get(b"count", 0)))
                chunks = [self._store.get(key, str(index)) or b"" for index in indices]
                if self._store.get(key, "id") == header.get(b"id"):
                    return b"".join(chunks) or None
            elif paths[field] == missing_path:
                delete_all_state(self._keyspace)
                return None
            elif (objects := open_objects(self._keyspace)) and (
                payload := objects.read_object(paths[field].decode())
            ):
                return payload
            else:
                missing_path = paths[field]

    def write_shard_state(self, transaction: Transaction, shard_id: int, payload: bytes) -> None:
        """Make `transaction` replace the encoded arrays of `shard_id` with `payload`. Empty deletes them."""
        key, field = f"{self._prefix}shard:{shard_id}", f"{self._job_name}:{shard_id}"
        if old_path := self._store.get(self._paths_key, field):
            mark_garbage(self._keyspace, transaction, [old_path])
        if payload and (objects := prepare_uploads(self._keyspace, transaction)):
            path = f"{OBJECT_PREFIX}{self._job_name}-{shard_id}.{secrets.token_hex(8)}"
            objects.write_object(path, payload)
            transaction.set_fields(self._paths_key, {field: path})
            transaction.delete_key(key)
            return
        transaction.delete_fields(self._paths_key, [field] if old_path else [])
        chunks = [payload[start : start + CHUNK_BYTES] for start in range(0, len(payload), CHUNK_BYTES)]
        header = {"id": secrets.token_bytes(8), "count": b"%d" % len(chunks)}
        transaction.replace_key(key, header | dict(enumerate(chunks)))


class StagedKeyspace:
    """`keyspace`, except that the hashes `names` are those of the unpublished generation in `state`."""

    def __init__(self, keyspace: Keyspace, state: ModelState, names: Iterable[str]) -> None:
        self.store, self.name = keyspace.store, keyspace.name
        self.settings, self.meta = keyspace.settings, keyspace.meta
        self._keyspace, self._keys = keyspace, {name: state.build_staging_key(name) for name in names}

    def build_key(self, name: str) -> str:
        return self._keys.get(name) or self._keyspace.build_key(name)


def list_object_paths(keyspace: Keyspace) -> list[str]:
    """Return the paths of the objects that hold the jobs' arrays in `keyspace`."""
    return [path.decode() for path in keyspace.store.get_all(keyspace.build_key(PATHS_KEY)).values()]


def delete_all_state(keyspace: Keyspace) -> None:
    """Delete every job's state in `keyspace`, which also fences the runs in progress."""
    # A run can create a key until its generation is deleted, so the keys are listed again.
    for _ in range(2):
        transaction = Transaction()
        for key in keyspace.store.list_keys(keyspace.build_key(KEY_PREFIX)):
            transaction.delete_key(key)
        keyspace.store.commit(transaction)


def write_owner_heartbeat(
    keyspace: Keyspace, transaction: Transaction, shard_ids: Iterable[int], time_s: float
) -> None:
    """Record that a worker ran the jobs of `shard_ids` at the epoch time `time_s`."""
    transaction.set_fields(keyspace.build_key(OWNERS_KEY), dict.fromkeys(shard_ids, str(time_s)))


def read_owned_shards(keyspace: Keyspace, max_age_s: float) -> set[int]:
    """Return the ids of the shards whose owner's heartbeat is younger than `max_age_s`."""
    stored = keyspace.store.get_all(keyspace.build_key(OWNERS_KEY))
    return {int(shard_id) for shard_id, time_s in stored.items() if time.time() - float(time_s) < max_age_s}
