"""The forecasts that were published for the past week, in the hash ``track_record:GEOGRAPHY:METRIC``.

- ``index``: a JSON list of `TrackEntry`
- ``LEAD:SLOT:CHUNK``: a `FORECAST_FIELDS` row for each area, as in `celltide.layout.chunked_rows`
- ``names:VERSION``: the areas of the entries with that `names_version`, since areas come and go

Only slots that start a UTC hour are retained, which takes a sixth of the memory.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import orjson

from celltide.layout import chunked_rows
from celltide.layout.chunked_rows import MAX_FIELDS_PER_READ, Fields
from celltide.layout.curves import SLOTS_PER_WEEK, TRACK_RECORD_KEY, CurveTable
from celltide.layout.keyspace import Keyspace
from celltide.records import SLOTS_PER_DAY
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

LEAD_SLOTS = (1, 6, SLOTS_PER_DAY, SLOTS_PER_WEEK)
SLOT_STRIDE = 6
MAX_UNSTAGED_BYTES = 8 << 20
# `subscribers` is the origin's. `expected` is NaN for a forecast that an erasure has removed.
FORECAST_FIELDS: Fields = [("expected", "<f4"), ("lower", "<f4"), ("upper", "<f4"), ("subscribers", "<f2")]


class TrackEntry(NamedTuple):
    """The forecast for `slot` that was current `lead` slots before it. It was made from `origin_slot`."""

    lead: int
    slot: int
    origin_slot: int
    names_version: str
    area_count: int

    @property
    def prefix(self) -> str:
        return f"{self.lead}:{self.slot}"


def read_index(keyspace: Keyspace, table: CurveTable) -> list[TrackEntry]:
    """Return the entries of `table` in `keyspace`, by lead and then slot."""
    index = keyspace.store.get(table.build_key(keyspace, TRACK_RECORD_KEY), "index")
    return [TrackEntry(*entry) for entry in orjson.loads(index or b"[]")]


def read_area_names(keyspace: Keyspace, table: CurveTable, names_version: str) -> list[str]:
    """Return the areas of the entries with `names_version` in `table` of `keyspace`."""
    key = table.build_key(keyspace, TRACK_RECORD_KEY)
    return orjson.loads(keyspace.store.get(key, f"names:{names_version}") or b"[]")


def read_forecasts(
    keyspace: Keyspace, table: CurveTable, entries: Sequence[TrackEntry], chunks: Sequence[int]
) -> np.ndarray:
    """Return `FORECAST_FIELDS` as (`entries`, areas of `chunks`). The entries share one `names_version`."""
    key = table.build_key(keyspace, TRACK_RECORD_KEY)
    return chunked_rows.read_rows(keyspace, key, [entry.prefix for entry in entries], chunks, FORECAST_FIELDS)


def write_entries(
    keyspace: Keyspace,
    transaction: Transaction,
    table: CurveTable,
    index: Sequence[TrackEntry],
    forecasts: Mapping[TrackEntry, np.ndarray],
    names_json: Mapping[str, bytes],
) -> None:
    """Make `index` the entries of `table` in `keyspace` when `transaction` commits, and delete the others.

    `forecasts` has the rows (areas,) of the new or changed entries, and `names_json` their areas by version.
    """
    key, stored_index = table.build_key(keyspace, TRACK_RECORD_KEY), read_index(keyspace, table)
    fields = {"index": orjson.dumps([list(entry) for entry in sorted(index)])}
    fields |= {f"names:{version}": names for version, names in names_json.items()}
    for entry, rows in forecasts.items():
        fields |= chunked_rows.encode_rows([entry.prefix], rows[None], compress=True)
    expired_fields = _list_fields(list(set(stored_index).difference(index))) - fields.keys()
    expired_fields -= {f"names:{entry.names_version}" for entry in index}
    if sum(map(len, fields.values())) < MAX_UNSTAGED_BYTES:
        transaction.delete_fields(key, expired_fields)
        transaction.set_fields(key, fields)
    else:  # one command that large would block Redis, so the whole hash is staged
        retained_names = sorted(_list_fields(index) - fields.keys())
        for start in range(0, len(retained_names), MAX_FIELDS_PER_READ):
            (values,) = keyspace.store.read([(key, retained_names[start : start + MAX_FIELDS_PER_READ])])
            fields |= {name.decode(): value for name, value in values.items()}
        transaction.replace_key(key, fields)


def _list_fields(index: Sequence[TrackEntry]) -> set[str]:
    chunk_fields = {
        f"{entry.prefix}:{chunk}" for entry in index for chunk in chunked_rows.list_chunks(entry.area_count)
    }
    return chunk_fields | {f"names:{entry.names_version}" for entry in index}
