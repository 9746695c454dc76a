"""Which workers are running, and the feed status that their leader reports.

The hash `workers` maps a worker id to `TIME TOPIC...`, where `TIME` is its last commit in epoch seconds.
The hash `feed` holds the JSON values `rate`, `lag`, `workers` and `at`, and `leader_runs_models`,
which is true if absent.
"""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

HEARTBEATS_KEY, FEED_KEY = "workers", "feed"
HEARTBEAT_TIMEOUT_S = 30


def record_heartbeat(
    keyspace: Keyspace, transaction: Transaction, worker_id: str, topics: Iterable[str]
) -> None:
    """Add to `transaction` a heartbeat of `worker_id`, which reads `topics` into `keyspace`."""
    transaction.set_fields(
        keyspace.build_key(HEARTBEATS_KEY), {worker_id: " ".join([str(int(time.time())), *topics])}
    )


def delete_heartbeats(keyspace: Keyspace, transaction: Transaction, worker_ids: Iterable[str]) -> None:
    """Delete the heartbeats of `worker_ids` from `keyspace` in `transaction`."""
    transaction.delete_fields(keyspace.build_key(HEARTBEATS_KEY), worker_ids)


def read_heartbeats(keyspace: Keyspace) -> dict[str, tuple[int, list[str]]]:
    """Return `(time_s, topics)` by worker id for every heartbeat in `keyspace`, expired or not."""
    fields = keyspace.store.get_all(keyspace.build_key(HEARTBEATS_KEY))
    entries = ((worker_id.decode(), value.decode().split()) for worker_id, value in fields.items())
    return {worker_id: (int(time_s), topics) for worker_id, (time_s, *topics) in entries}


def read_live_workers(keyspace: Keyspace) -> dict[str, list[str]]:
    """Return the topics of each worker of `keyspace` that has committed within `HEARTBEAT_TIMEOUT_S`."""
    return {
        worker_id: topics
        for worker_id, (time_s, topics) in read_heartbeats(keyspace).items()
        if time.time() - time_s < HEARTBEAT_TIMEOUT_S
    }


def has_running_workers(keyspace: Keyspace) -> bool:
    """Wait for a new heartbeat in `keyspace`, or for all to expire: a killed worker leaves its last one."""
    initial_heartbeats = read_heartbeats(keyspace).items()
    return wait_for_workers(keyspace, lambda: not read_heartbeats(keyspace).items() <= initial_heartbeats)


def wait_for_workers(keyspace: Keyspace, is_done: Callable[[], bool]) -> bool:
    """Return True once `is_done()`, or False once `keyspace` has no live worker."""
    while not is_done():
        if not read_live_workers(keyspace):
            return False
        time.sleep(0.1)
    return True


def write_feed_status(
    keyspace: Keyspace,
    transaction: Transaction,
    rate: float,
    lag: int,
    worker_count: int,
    leader_runs_models: bool = True,
) -> None:
    """Add the `rate` (messages/s), `lag` (messages) and `worker_count` of `keyspace` to `transaction`.

    `leader_runs_models` is false for a leader that was started with `--no-models`.
    """
    status = {
        "rate": round(rate, 1),
        "lag": lag,
        "workers": worker_count,
        "at": round(time.time()),
        "leader_runs_models": leader_runs_models,
    }
    fields = {name: json.dumps(value) for name, value in status.items()}
    transaction.set_fields(keyspace.build_key(FEED_KEY), fields)


def read_feed_status(keyspace: Keyspace) -> dict[str, Any]:
    """Return the last feed status of `keyspace`, which is empty if no worker has run."""
    fields = keyspace.store.get_all(keyspace.build_key(FEED_KEY))
    return {name.decode(): json.loads(value) for name, value in fields.items()}
