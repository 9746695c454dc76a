"""Record counters by local day, which every writer increments within its own commit.

The hash ``ledger`` has ``read`` and ``skipped``, and for each day ``DAY:records``, ``DAY:events``,
``DAY:conflicts`` and ``DAY:refused:REASON``. `celltide.status` evaluates them against the window.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction
from celltide.store.interface import ReadRequest

KEY, READ_FIELD, SKIPPED_FIELD = "ledger", "read", "skipped"


def build_request(keyspace: Keyspace) -> ReadRequest:
    """Return the request whose result `decode_counters` takes, for an atomic read with other hashes."""
    return keyspace.build_key(KEY), None


def decode_counters(fields: Mapping[bytes, bytes]) -> Counter[str]:
    """Return the counters in the raw `fields`, by field name."""
    return Counter({name.decode(): int(count) for name, count in fields.items()})


def read_counters(keyspace: Keyspace) -> Counter[str]:
    """Return every counter by field name."""
    return decode_counters(*keyspace.store.read([build_request(keyspace)]))


def has_counters(keyspace: Keyspace) -> bool:
    """Return whether `keyspace` has counted any record."""
    return bool(keyspace.store.count_fields(keyspace.build_key(KEY)))


def increment_read_count(keyspace: Keyspace, transaction: Transaction, record_count: int) -> None:
    """Add `record_count`, which may be negative, to the records read."""
    transaction.increment_fields(keyspace.build_key(KEY), {READ_FIELD: record_count})


def increment_skipped_count(keyspace: Keyspace, transaction: Transaction, record_count: int) -> None:
    """Add `record_count` records that a mapping skipped, both as read and as skipped."""
    transaction.increment_fields(
        keyspace.build_key(KEY), dict.fromkeys((READ_FIELD, SKIPPED_FIELD), record_count)
    )


def increment_day_counts(
    keyspace: Keyspace, transaction: Transaction, counts: Mapping[tuple[int, str], int]
) -> None:
    """Add `counts`, keyed by local day and one of ``records``, ``events`` and ``conflicts``."""
    amounts = {f"{day}:{name}": count for (day, name), count in counts.items()}
    transaction.increment_fields(keyspace.build_key(KEY), amounts)


def increment_rejected_count(
    keyspace: Keyspace, transaction: Transaction, day: int, reason: str, record_count: int
) -> None:
    """Add `record_count` to the records of the local `day` that were rejected for `reason`."""
    transaction.increment_fields(keyspace.build_key(KEY), {f"{day}:refused:{reason}": record_count})


def get_pending_read_count(keyspace: Keyspace, increments: Mapping[str, Counter[str]]) -> int:
    """Return the records counted as read in `increments`, which holds uncommitted amounts by store key."""
    return increments.get(keyspace.build_key(KEY), Counter())[READ_FIELD]


def merge_days(
    keyspace: Keyspace,
    transaction: Transaction,
    counters: Mapping[str, int],
    is_deleted: Callable[[int], bool],
) -> None:
    """Move the records of `counters` on each day that `is_deleted` to day 0, which no window includes."""
    for field, count in counters.items():
        day, _, name = field.partition(":")
        if name in ("records", "events", "conflicts") and int(day) > 0 and is_deleted(int(day)):
            transaction.delete_fields(keyspace.build_key(KEY), [field])
            transaction.increment_fields(keyspace.build_key(KEY), {f"0:{name}": count})
