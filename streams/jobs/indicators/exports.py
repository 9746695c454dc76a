"""The `indicators` table, computed from one shard's history at a time."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from celltide.errors import InvalidArgumentError
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.records import CALL, MISSED
from models.indicators.columns import build_column_layout
from models.indicators.events import EVENT_DTYPE
from models.indicators.table import GROUPINGS, iter_indicator_batches
from streams.engine.aggregates import EVENTS
from streams.engine.rows import KIND_MASK, OUTGOING, concatenate_rows, select_rows
from streams.jobs.export_tables import ExportOptions
from streams.jobs.indicators.conversion import MAX_EVENTS_PER_PASS, EventConverter
from streams.jobs.window_range import resolve_window_range
from streams.storage.snapshot import ShardSnapshot, restore_aggregates
from streams.views.customers import read_customers

SUBSCRIBERS_PER_FRAME = 5000  # which bounds memory
SUMMARY_SCHEMA = pl.Schema(
    {"subscriber": pl.UInt64, "bytes": pl.Int64, "days_since_last_seen": pl.Int64, "is_client": pl.Boolean}
)


def export_indicators(namespace: Namespace, options: ExportOptions) -> Iterator[pl.DataFrame]:
    """Return frames with the indicators of the clients of `namespace`, over the range of `options`."""
    if options.groupby not in GROUPINGS:
        raise InvalidArgumentError(f"groupby={options.groupby!r} is not one of {', '.join(GROUPINGS)}.")
    return _IndicatorExport(namespace, options).iter_frames()


class _IndicatorExport:
    def __init__(self, namespace: Namespace, options: ExportOptions) -> None:
        self._namespace, self._options = namespace, options
        self._range = resolve_window_range(namespace, options)
        self._customers, self._converter = read_customers(namespace), EventConverter(namespace)

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        names = build_column_layout(self._options.brief)[0]
        yield _build_frame(SUMMARY_SCHEMA.to_frame(), dict.fromkeys(names, np.zeros(0)))
        for shard_id in track_progress(range(self._namespace.settings.shards), "Reading", "shards"):
            yield from self._iter_shard_frames(shard_id)

    def _iter_shard_frames(self, shard_id: int) -> Iterator[pl.DataFrame]:
        # The days before the range show when a subscriber who is inactive within it was last seen.
        snapshot = ShardSnapshot(self._namespace, shard_id, {"rows": range(self._range.days.stop)})
        aggregates, cell_encoder = restore_aggregates(self._namespace, snapshot)
        pseudonyms = aggregates.subscribers.keys
        counters = aggregates.counters[: len(pseudonyms)]
        nodes = np.flatnonzero(self._customers.is_publishable(pseudonyms, counters))
        nodes = nodes[pseudonyms[nodes].argsort()]
        subscribers, contacts = aggregates.get_edge_endpoints()
        self._converter.set_shard(cell_encoder.keys, subscribers, contacts)
        pass_ids = counters[nodes, EVENTS].cumsum() // MAX_EVENTS_PER_PASS
        for pass_nodes in filter(len, np.split(nodes, np.flatnonzero(np.diff(pass_ids)) + 1)):
            indices = np.full(len(pseudonyms), -1, np.int32)
            indices[pass_nodes] = np.arange(len(pass_nodes))
            edge_subscribers = indices[aggregates.edge_node[: len(contacts)]]
            events, summary = self._read_events(snapshot, pseudonyms[pass_nodes], edge_subscribers)
            batches = iter_indicator_batches(
                events,
                len(pass_nodes),
                SUBSCRIBERS_PER_FRAME,
                self._converter.coordinates,
                self._namespace.settings.weekend_days,
                self._options.groupby,
                self._options.brief,
            )
            del events  # the batches sort a copy
            for rows, indicators in zip(summary.iter_slices(SUBSCRIBERS_PER_FRAME), batches, strict=True):
                frame = _build_frame(rows, indicators)
                yield frame if rows["was_seen"].all() else frame.filter(rows["was_seen"])

    def _read_events(
        self, snapshot: ShardSnapshot, pseudonyms: np.ndarray, edge_subscribers: np.ndarray
    ) -> tuple[np.ndarray, pl.DataFrame]:
        """Return the range's events of `pseudonyms`, and their `SUMMARY_SCHEMA` columns and `was_seen`.

        `edge_subscribers` holds each edge's index into `pseudonyms`, or -1.
        """
        parts, was_seen = [], np.zeros(len(pseudonyms), bool)
        last_days, byte_counts = np.full(len(pseudonyms), -1), np.zeros(len(pseudonyms), np.int64)
        for day in (day for day in snapshot.days if day < self._range.days.stop):
            rows = snapshot.decode_rows(day)
            edges, flags = rows["edge"].astype(np.intp), rows["flags"].copy()
            subscribers = edge_subscribers[edges]
            mask = (rows["sign"] > 0) & (rows["time"] < self._range.end_s) & (subscribers >= 0)
            was_seen[subscribers[mask]] = True
            last_days[subscribers[mask & (flags & (KIND_MASK | OUTGOING) != MISSED)]] = day
            if day not in self._range.days:
                continue
            rows = select_rows(rows, mask & (rows["time"] >= self._range.start_s))
            parts.append(events := self._converter.convert_rows(rows, day, edge_subscribers))
            np.add.at(byte_counts, events["subscriber"].copy(), events["amount"] * (events["kind"] != CALL))
        idle_days = pl.Series(np.maximum(self._range.as_of_day - last_days, 0))
        summary = {
            "subscriber": pseudonyms,
            "bytes": byte_counts,
            "days_since_last_seen": idle_days.set(pl.Series(last_days < 0), None),
            "is_client": np.ones(len(pseudonyms), bool),
            "was_seen": was_seen,
        }
        return concatenate_rows(parts, EVENT_DTYPE), pl.DataFrame(summary)


def _build_frame(summary: pl.DataFrame, indicators: dict[str, np.ndarray]) -> pl.DataFrame:
    """Put `indicators`, with null for NaN, between the first column of `summary` and its others."""
    subscriber, *others = (summary[name] for name in SUMMARY_SCHEMA)
    columns = (pl.Series(name, values, nan_to_null=True) for name, values in indicators.items())
    return pl.DataFrame([subscriber, *columns, *others])
