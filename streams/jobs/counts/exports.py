"""The tables that are read directly from the shards, with no model."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from celltide.layout.audit import read_audit_entries
from celltide.layout.features import FEATURE_NAMES, expand_features
from celltide.namespace import Namespace
from celltide.progress import track_progress
from streams.engine.aggregates import (
    BYTES,
    CALLS_OUT,
    EVENTS,
    MISSED_OUT,
    SECONDS_OUT,
    SMS_OUT,
    ShardAggregates,
)
from streams.jobs.export_tables import ExportOptions
from streams.jobs.window_range import resolve_window_range
from streams.storage.snapshot import ShardSnapshot, restore_aggregates
from streams.views.customers import read_customers

EDGE_COLUMNS = {"calls": CALLS_OUT, "seconds": SECONDS_OUT, "sms": SMS_OUT, "missed": MISSED_OUT}


def _iter_shard_aggregates(namespace: Namespace) -> Iterator[ShardAggregates]:
    for shard_id in track_progress(range(namespace.settings.shards), "Reading", "shards"):
        yield restore_aggregates(namespace, ShardSnapshot(namespace, shard_id))[0]


def export_features(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return the features of everyone seen in the window of `namespace`, or in the range of `options`."""
    time_range = resolve_window_range(namespace, options) if options.start or options.end else None
    frames, customers = [], read_customers(namespace)
    for shard_id in track_progress(range(namespace.settings.shards), "Reading", "shards"):
        snapshot = ShardSnapshot(namespace, shard_id, {"rows": time_range.days} if time_range else None)
        aggregates = restore_aggregates(namespace, snapshot)[0]
        pseudonyms = aggregates.subscribers.keys
        is_client = customers.is_client(pseudonyms, aggregates.counters[: len(pseudonyms)])
        if time_range:
            aggregates.clear_counts()
            for day in filter(time_range.days.__contains__, snapshot.days):
                aggregates.apply_deltas(time_range.select_events(snapshot.decode_rows(day)))
        nodes = np.flatnonzero(aggregates.counters[:, EVENTS])
        columns = dict(
            zip(FEATURE_NAMES, expand_features(aggregates.get_feature_columns(nodes)), strict=True)
        )
        columns |= {"bytes": aggregates.counters[nodes, BYTES], "is_client": is_client[nodes]}
        frames.append(pl.DataFrame({"subscriber": pseudonyms[nodes]} | columns))
    return pl.concat(frames).sort("subscriber")


def export_edges(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    frames = []
    for aggregates in _iter_shard_aggregates(namespace):
        edges = np.flatnonzero(aggregates.edge_counts[:, [CALLS_OUT, SMS_OUT, MISSED_OUT]].any(axis=1))
        callers, callees = aggregates.get_edge_endpoints(edges)
        counts = {
            name: aggregates.edge_counts[edges, column].astype(np.int64)
            for name, column in EDGE_COLUMNS.items()
        }
        frames.append(pl.DataFrame({"caller": callers, "callee": callees} | counts))
    return pl.concat(frames).sort("caller", "callee")


def export_audit(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    entries = read_audit_entries(namespace)
    return pl.DataFrame(entries, dict.fromkeys(("time", "who", "action", "subject"), pl.String))
