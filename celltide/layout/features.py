"""Subscribers' 45 calling features, and their data volume.

The hash ``features`` holds 28 little-endian numbers under each pseudonym, seconds and bytes as uint64 and
the rest as uint32:

====== ==========================================================================
0-17   calls, seconds, texts; within each, in then out; within each, day, night, weekend
18-23  days with calls, then with texts; within each, in, out, either
24-26  degree in, out, either
27     bytes of data sessions, which a row of store format 1 lacks
====== ==========================================================================
"""

import struct
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from celltide.layout.keyspace import Keyspace
from celltide.layout.pseudonym_fields import encode_pseudonym, encode_pseudonyms
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

KEY = "features"
ROW_STRUCT = struct.Struct("<6I6Q15IQ")
MEASURES = ("calls", "seconds", "sms")
DIRECTIONS = ("in", "out", "all")
PERIODS = ("day", "night", "weekend", "total")
FEATURE_NAMES = (
    *map("_".join, product(MEASURES, DIRECTIONS, PERIODS)),
    *map("_".join, product(["days"], ["calls", "sms"], DIRECTIONS)),
    *map("_".join, product(["degree"], DIRECTIONS)),
)


def expand_features(row: Sequence[Any]) -> list[Any]:
    """Return the 45 features of a stored `row`, whose items may be numbers or whole columns."""
    features = []
    for start in (0, 6, 12):
        incoming, outgoing = row[start : start + 3], row[start + 3 : start + 6]
        for periods in (incoming, outgoing, [a + b for a, b in zip(incoming, outgoing, strict=True)]):
            features += [*periods, sum(periods)]
    return [*features, *row[18:27]]


def read_features(keyspace: Keyspace, pseudonym: int) -> dict[str, int] | None:
    """Return the features and ``bytes`` of `pseudonym` in `keyspace` by name, or None if it is unknown."""
    row = keyspace.store.get(keyspace.build_key(KEY), encode_pseudonym(pseudonym))
    if not row:
        return None
    values = ROW_STRUCT.unpack(row.ljust(ROW_STRUCT.size, b"\0"))
    return dict(zip(FEATURE_NAMES, expand_features(values), strict=True)) | {"bytes": values[27]}


def count_subscribers(keyspace: Keyspace) -> int:
    """Return the number of subscribers with an event in the retention window of `keyspace`."""
    return keyspace.store.count_fields(keyspace.build_key(KEY))


def write_rows(
    keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray, rows: np.ndarray
) -> None:
    """Make `transaction` store n packed `rows` under `pseudonyms` (uint64, (n,)) in `keyspace`."""
    transaction.set_rows(keyspace.build_key(KEY), pseudonyms, rows)


def delete_rows(keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray) -> None:
    """Make `transaction` delete the features of `pseudonyms` (uint64, (n,)) from `keyspace`."""
    transaction.delete_fields(keyspace.build_key(KEY), encode_pseudonyms(pseudonyms))
