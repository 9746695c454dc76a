"""The export of the window's events, one row each."""

import math
import time
from collections.abc import Iterator
from itertools import batched

import polars as pl

from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.records import KINDS
from celltide.time_arguments import parse_time, resolve_now
from streams.jobs.export_tables import ExportOptions
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_window
from streams.views.events import iter_event_frames

# Memory holds this many compressed days of one shard, and one of them decoded.
DAYS_PER_READ = 7
# The frames of `iter_event_frames`. An empty window still exports its columns.
SIDES_SCHEMA = pl.Schema(
    {
        "subscriber": pl.UInt64,
        "contact": pl.UInt64,
        "outgoing": pl.Boolean,
        "kind": pl.UInt8,
        "time": pl.Int64,
        "duration": pl.Int32,
        "cell": pl.String,
        "far_cell": pl.String,
        "bytes": pl.Int64,
    }
)


def export_events(namespace: Namespace, options: ExportOptions) -> Iterator[pl.DataFrame]:
    """Yield the events of `namespace` in [`options.start`, `options.end`), a shard and a day at a time."""
    timezone = namespace.settings.timezone
    now_s = resolve_now(read_window(namespace).stream_time, time.time())
    start_s = parse_time(options.start, timezone, now_s, "from") if options.start else 0
    end_s = parse_time(options.end, timezone, now_s, "to") if options.end else math.inf
    calendar = LocalCalendar(timezone)
    days = {
        day
        for manifest in read_manifests(namespace)
        for day in manifest.row_counts_by_day
        if calendar.get_day_start(day) < end_s and calendar.get_day_start(day + 1) > start_s
    }
    yield _select_events(pl.DataFrame(schema=SIDES_SCHEMA), timezone)
    for batch in track_progress(list(batched(sorted(days), DAYS_PER_READ, strict=False)), "Reading", "weeks"):
        for _, sides in iter_event_frames(namespace, range(batch[0], batch[-1] + 1)):
            in_range = pl.col("time").is_between(start_s, end_s, closed="left")
            yield _select_events(sides.filter(in_range), timezone)


def _select_events(sides: pl.DataFrame, timezone: str | None) -> pl.DataFrame:
    """Keep the caller's side of each event in `sides`, or the callee's if the caller is withheld."""

    def select_by_side(outgoing_column: str, incoming_column: str) -> pl.Expr:
        return pl.when("outgoing").then(outgoing_column).otherwise(incoming_column)

    return (
        sides.filter(pl.col("outgoing") | (pl.col("contact") == 0))
        .with_columns(pl.when(pl.col("contact") != 0).then("contact").alias("contact"))
        .sort("time", maintain_order=True)
        .select(
            time=(pl.col("time") * 1_000_000)
            .cast(pl.Datetime("us", "UTC"))
            .dt.convert_time_zone(timezone or "UTC"),
            kind=pl.col("kind").replace_strict(dict(enumerate(KINDS)), return_dtype=pl.String),
            caller=select_by_side("subscriber", "contact"),
            callee=select_by_side("contact", "subscriber"),
            duration=pl.col("duration"),
            cell=select_by_side("cell", "far_cell"),
            callee_cell=select_by_side("far_cell", "cell"),
            bytes=pl.col("bytes"),
        )
    )
