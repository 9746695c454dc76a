"""The window's events as tables, for evaluation and studies."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from celltide.namespace import Namespace
from streams.engine import compaction
from streams.engine.rows import KIND_MASK, MAX_DAY_COUNT, OUTGOING
from streams.views.changelog_reader import ChangelogReader


def iter_event_frames(
    namespace: Namespace, days: range = range(MAX_DAY_COUNT), shard_ids: Iterable[int] | None = None
) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield `(day, frame)` for each of the local `days` and `shard_ids` (by default, all) of `namespace`.

    A frame has a row for each side of each event, and holds all of a subscriber's events on that day.
    Columns: subscriber, contact (0 if none), outgoing, kind, time, duration, cell, far_cell, bytes.
    """
    reader = ChangelogReader(namespace, shard_ids=shard_ids)
    for shard_id, snapshot, directory in reader.read_snapshots({"rows": days}):
        names = pl.Series([*reader.cell_encoder.names, None], dtype=pl.String).gather(
            reader.cell_maps[shard_id]
        )
        for day in snapshot.days:
            if day in days:
                rows = compaction.extract_event_rows(snapshot.decode_rows(day))
                yield day, _build_event_frame(rows, directory.subscribers, directory.contacts, names)


def _build_event_frame(
    rows: np.ndarray, subscribers: np.ndarray, contacts: np.ndarray, names: pl.Series
) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "subscriber": subscribers[rows["edge"]],
            "contact": contacts[rows["edge"]],
            "outgoing": rows["flags"] & OUTGOING != 0,
            "kind": (rows["flags"] & KIND_MASK).astype(np.uint8),
            "time": rows["time"].astype(np.int64),
            "duration": rows["duration"].astype(np.int32),
            "cell": names.gather(rows["cell"].astype(np.uint32)),
            "far_cell": names.gather(rows["contact_cell"].astype(np.uint32)),
            "bytes": rows["bytes"].astype(np.int64),
        }
    )
