"""The `forecasts` table for a range, geography or metric, and the `forecast_scores` table."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from celltide import curve_reader, curve_statistics
from celltide.area_queries import SLOT_MINUTES, PastForecasts, read_past_forecasts
from celltide.forecast_queries import resolve_slots, resolve_table, select_future_slots
from celltide.layout import curves
from celltide.layout.activity import LEVELS
from celltide.layout.chunked_rows import AREAS_PER_CHUNK
from celltide.layout.track_record import LEAD_SLOTS
from celltide.namespace import Namespace
from celltide.reader import ReadSnapshot, SnapshotReader
from celltide.records import SLOT_S
from streams.jobs.export_tables import ExportOptions


def convert_slots_to_times(namespace: Namespace, slots: pl.Expr) -> pl.Expr:
    """Convert epoch `slots` to their start times in the time zone of `namespace`."""
    return (
        (slots.cast(pl.Int64) * SLOT_S * 1000)
        .cast(pl.Datetime("ms", "UTC"))
        .dt.convert_time_zone(str(namespace.settings.timezone))
    )


def export_curves(namespace: Namespace, options: ExportOptions) -> Iterator[pl.DataFrame]:
    """Return a row for each area of `namespace` and each slot of the range in `options`, up to a week ahead.

    Without a range, the slots are the nine fixed horizons.
    """
    has_range = options.start is not None or options.end is not None

    def read_curves(snapshot: ReadSnapshot) -> Iterator[pl.DataFrame]:
        summary = curves.read_summary(namespace)
        table, origin = (
            resolve_table(namespace, summary, options.geography, options.metric),
            summary["origin_slot"],
        )
        slots: Sequence[int] = [origin + horizon for horizon in curve_statistics.HORIZON_SLOT_COUNTS]
        if has_range:
            slots = resolve_slots(snapshot, origin, options.start, options.end)
            if slots.start < summary["stop_slot"] < slots.stop:
                slots = range(slots.start, max(origin + 1 + curves.SLOTS_PER_WEEK, slots.start + 1))
            slots = select_future_slots(snapshot, summary, slots)
        names = curves.read_area_names(namespace, table.geography)
        # Every area is read at once, so that all are of one refresh. The frames are built on demand.
        stored = curve_reader.read_curves(namespace, summary, table, slots)
        chunks = (slice(start, start + AREAS_PER_CHUNK) for start in range(0, len(names), AREAS_PER_CHUNK))
        return (
            _build_frame(namespace, summary, table, names[chunk], slots, stored.select_areas(chunk))
            for chunk in chunks
        )

    return SnapshotReader(namespace.settings).read_consistently(read_curves)


def export_forecast_scores(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return the scores of the past week's published forecasts, by area and lead, as `options` select."""

    def read_track_record(_: ReadSnapshot) -> tuple[list[str], dict[int, PastForecasts]]:
        summary = curves.read_summary(namespace)
        table = resolve_table(namespace, summary, options.geography, options.metric)
        past = {lead: read_past_forecasts(namespace, summary, table, lead) for lead in LEAD_SLOTS}
        return curves.read_area_names(namespace, table.geography), past

    (names, past_by_lead), frames = (
        SnapshotReader(namespace.settings).read_consistently(read_track_record),
        [],
    )
    for lead, (_, forecasts, actuals) in past_by_lead.items():
        scores = curve_statistics.compute_scores(
            forecasts["expected"], forecasts["lower"], forecasts["upper"], actuals["value"]
        )
        frames.append(
            pl.DataFrame({"area": names, "lead_minutes": lead * SLOT_MINUTES} | scores, nan_to_null=True)
        )
    table = pl.concat(frames).filter(pl.col("forecast_count") > 0).with_columns(pl.col(pl.Float64).round(4))
    return table.sort(pl.col("area").str.len_chars(), "area", "lead_minutes")


def _build_frame(
    namespace: Namespace,
    summary: curves.CurveSummary,
    table: curves.CurveTable,
    names: list[str],
    slots: Sequence[int],
    stored: curves.StoredCurves,
) -> pl.DataFrame:
    columns = curve_statistics.compute_columns(stored)
    if table.geography == "cell" and table.metric in summary["capacity_metrics"]:
        columns["p_over_capacity"] = curve_statistics.compute_slot_exceedance(stored)
    frame = pl.DataFrame(
        {
            "area": pl.Series(names).gather(np.arange(len(names)).repeat(len(slots))),
            "time": np.tile(slots, len(names)),
        }
        | {name: values.T.ravel() for name, values in columns.items()},
        nan_to_null=True,
    )
    horizon_slots = pl.col("time") - summary["origin_slot"]
    return frame.with_columns(
        convert_slots_to_times(namespace, pl.col("time")),
        level=pl.Series(LEVELS).gather(frame["level"]),
        origin=convert_slots_to_times(namespace, pl.lit(summary["origin_slot"])),
        horizon_minutes=horizon_slots * SLOT_MINUTES,
        provisional=horizon_slots <= summary["provisional_count"],
    )
