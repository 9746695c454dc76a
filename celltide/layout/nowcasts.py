"""The open slots' counts so far, which a worker replaces every second or two.

The hash ``nowcasts`` has ``summary`` (JSON: ``first_slot``, ``slot_count``, ``stream_time_s``), and for each
table of `celltide.layout.curves`, ``GEOGRAPHY:METRIC:CHUNK`` -> float32 `FIELDS`, as (areas, slots, fields).
"""

from collections.abc import Mapping
from struct import Struct
from typing import TYPE_CHECKING, Any

import orjson

from celltide.layout import activity
from celltide.layout.activity import NOWCASTS_KEY
from celltide.layout.chunked_rows import AREAS_PER_CHUNK, list_chunks
from celltide.layout.curves import CurveTable
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

FIELDS = ("observed", "expected", "completeness")
ROW = Struct(f"<{len(FIELDS)}f")


def replace_nowcasts(
    keyspace: Keyspace,
    transaction: Transaction,
    slots: range,
    stream_time_s: int,
    tables: Mapping[CurveTable, np.ndarray],
) -> None:
    """Replace the nowcasts of `keyspace` in `transaction`, as of `stream_time_s`.

    Each of `tables` is an array of shape (`FIELDS`, open `slots`, areas).
    """
    summary = {"first_slot": slots.start, "slot_count": len(slots), "stream_time_s": stream_time_s}
    fields = {
        f"{table.geography}:{table.metric}:{chunk}": (
            values.T[chunk * AREAS_PER_CHUNK : (chunk + 1) * AREAS_PER_CHUNK].astype("<f4").tobytes()
        )
        for table, values in tables.items()
        for chunk in list_chunks(values.shape[-1])
    }
    transaction.replace_key(keyspace.build_key(NOWCASTS_KEY), fields | {"summary": orjson.dumps(summary)})


def read_nowcast(keyspace: Keyspace, table: CurveTable, area_index: int) -> tuple[int, list[Any]]:
    """Return the stream time and the open slots of the area at `area_index` in `table` of `keyspace`."""
    chunk, offset = divmod(area_index, AREAS_PER_CHUNK)
    summary_json, payload = keyspace.store.get_many(
        keyspace.build_key(NOWCASTS_KEY), ["summary", f"{table.geography}:{table.metric}:{chunk}"]
    )
    if not summary_json:
        return 0, []
    summary = orjson.loads(summary_json)
    size = ROW.size * summary["slot_count"]
    rows = ROW.iter_unpack((payload or b"")[offset * size :][:size])
    return summary["stream_time_s"], [
        {"time": activity.format_slot_time(keyspace, slot)}
        | {name: float(f"{value:.6g}") for name, value in zip(FIELDS, row, strict=True)}
        for slot, row in enumerate(rows, summary["first_slot"])
    ]
