"""The hash ``requests``, through which a command asks the live model service to refresh.

``heartbeat``  The service's last heartbeat in epoch seconds, or 0 once it has stopped
``asked``      The latest request: JSON with ``cold`` and a random ``id``
Other fields   By root view, the last request that its scheduler completed
"""

import json
import secrets
import time
from collections.abc import Iterable

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

KEY = "requests"
HEARTBEAT_TIMEOUT_S = 10.0


def is_service_running(keyspace: Keyspace) -> bool:
    """Return whether a live service has recently written a heartbeat to `keyspace`."""
    heartbeat_s = float(keyspace.store.get(keyspace.build_key(KEY), "heartbeat") or 0)
    return time.time() - heartbeat_s < HEARTBEAT_TIMEOUT_S


def write_heartbeat(keyspace: Keyspace, transaction: Transaction, time_s: float) -> None:
    transaction.set_fields(keyspace.build_key(KEY), {"heartbeat": str(time_s)})


def require_heartbeat(keyspace: Keyspace, transaction: Transaction) -> float:
    """Return the heartbeat in `keyspace`, and make `transaction` fail if a service writes another."""
    stored = keyspace.store.get(keyspace.build_key(KEY), "heartbeat")
    transaction.require_value(keyspace.build_key(KEY), "heartbeat", stored)
    return float(stored or 0)


def read_pending_request(keyspace: Keyspace, view_paths: Iterable[str]) -> bytes | None:
    """Return the latest request in `keyspace`, or None if each of `view_paths` has completed it."""
    request, *completed = keyspace.store.get_many(keyspace.build_key(KEY), ["asked", *view_paths])
    return request if any(other != request for other in completed) else None


def is_cold(request: bytes) -> bool:
    """Return whether `request` asks the jobs to ignore their stored results."""
    return json.loads(request)["cold"]


def write_request(keyspace: Keyspace, transaction: Transaction, cold: bool) -> bytes:
    """Make `transaction` request a refresh in `keyspace`, from scratch if `cold`. Return the request."""
    request = json.dumps({"cold": cold, "id": secrets.token_hex(8)}).encode()
    transaction.set_fields(keyspace.build_key(KEY), {"asked": request})
    return request


def write_completion(keyspace: Keyspace, transaction: Transaction, view_path: str, request: bytes) -> None:
    transaction.set_fields(keyspace.build_key(KEY), {view_path: request})
