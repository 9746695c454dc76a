"""The `quality` and `spammers` tables, computed at export time."""

import polars as pl

from celltide.local_calendar import day_to_date
from celltide.namespace import Namespace
from streams.jobs.export_tables import ExportOptions
from streams.jobs.quality.daily_stats import compute_daily_quality, find_spammers
from streams.jobs.quality.event_stats import KIND_COLUMNS
from streams.outputs.export_writer import ISO_TIME_FORMAT
from streams.views.events import iter_event_frames


def export_quality(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return a row for each day. `gaps` are ISO 8601 intervals, and each rejection reason has a column."""
    days = list(compute_daily_quality(namespace).values())
    reasons = sorted({reason for day in days for reason in day["refusals"]})
    rows = [
        day
        | {"gaps": " ".join(map("/".join, day["gaps"])) or None, "refused": sum(day["refusals"].values())}
        | {f"refused_{reason}": day["refusals"].get(reason, 0) for reason in reasons}
        for day in days
    ]
    schema = (
        {"date": pl.String}
        | dict.fromkeys(("counted", *KIND_COLUMNS, "subscribers", "cells"), pl.Int64)
        | {"located_share": pl.Float64, "first": pl.String, "last": pl.String}
        | {"gap_minutes": pl.Int64, "gaps": pl.String, "share_of_usual": pl.Float64}
        | dict.fromkeys(("spammers", "duplicate", "conflicts", "refused"), pl.Int64)
        | {f"refused_{reason}": pl.Int64 for reason in reasons}
    )
    return pl.DataFrame(rows, schema).with_columns(
        pl.col("date").str.to_date("%Y-%m-%d"),
        pl.col("first", "last").str.to_datetime(ISO_TIME_FORMAT, time_zone=namespace.settings.timezone),
    )


def export_spammers(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return a row for each likely spammer and day."""
    schema = {"subscriber": pl.UInt64, "contacted": pl.UInt32, "contacted_by": pl.UInt32, "date": pl.Date}
    frames = [
        find_spammers(sides).with_columns(date=day_to_date(day))
        for day, sides in iter_event_frames(namespace)
    ]
    return pl.concat([pl.DataFrame(schema=schema), *frames]).sort("date", "subscriber")
