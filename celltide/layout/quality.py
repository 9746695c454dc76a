"""The hash ``quality`` holds the feed's quality as JSON, by local day number since 1970."""

import json
from collections.abc import Mapping
from typing import Any

from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

KEY = "quality"

DayQuality = dict[str, Any]


def read_days(keyspace: Keyspace) -> dict[int, DayQuality]:
    """Return the quality of each day in `keyspace`, as of the last refresh of the models."""
    return {
        int(day): json.loads(text) for day, text in keyspace.store.get_all(keyspace.build_key(KEY)).items()
    }


def replace_days(keyspace: Keyspace, transaction: Transaction, days: Mapping[int, DayQuality]) -> None:
    """Make `transaction` replace every day stored in `keyspace` with `days`."""
    transaction.delete_key(keyspace.build_key(KEY))
    transaction.set_fields(keyspace.build_key(KEY), {day: json.dumps(row) for day, row in days.items()})
