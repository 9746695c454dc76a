"""The `activity`, `forecasts`, `alerts`, `zones` and `zone_flows` tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import polars as pl

from celltide.forecast_queries import ForecastRequest
from celltide.layout import activity as layout
from celltide.layout import alerts as alert_layout
from celltide.layout import zones as zone_layout
from celltide.namespace import Namespace
from celltide.records import CHANNELS
from streams.jobs.activity.curve_exports import convert_slots_to_times, export_curves
from streams.jobs.export_tables import ExportOptions

_HORIZON_SCHEMA = {"horizon_minutes": pl.Int64, "time": pl.String, "level": pl.String} | dict.fromkeys(
    ("p_low", "p_medium", "p_high", "expected", "lower", "upper"), pl.Float64
)
_FORECAST_SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    "area": pl.String,
    "origin": pl.String,
    "model": pl.String,
    "thresholds": pl.Struct({"low": pl.Float64, "high": pl.Float64}),
    "forecasts": pl.List(pl.Struct(_HORIZON_SCHEMA)),
}
_ZONE_SCHEMA = {"zone": pl.String, "kind": pl.String} | dict.fromkeys(
    ("latitude", "longitude", "area_km2", "activity"), pl.Float64
)


def export_activity(namespace: Namespace, options: ExportOptions) -> Iterator[pl.DataFrame]:
    """Yield each area-slot of `namespace` with activity, open slots included, a day at a time.

    No `options` apply to it.
    """
    from streams.jobs.activity.series import ActivitySeries, load_area_map
    from streams.views.activity import ActivityView

    view = ActivityView(namespace)
    series = ActivitySeries(namespace, view, load_area_map(namespace))
    names = pl.Series("area", series.area_names, pl.String)

    def build_table(slots: range, values: np.ndarray) -> pl.DataFrame:
        slot, area = np.nonzero(values.any(axis=0))
        channels = dict(zip(CHANNELS, values[:, slot, area].round(12), strict=True))
        frame = pl.DataFrame({"area": names.gather(area), "time": slot + slots.start} | channels)
        frame = frame.with_columns(convert_slots_to_times(namespace, pl.col("time")))
        return frame.cast({pl.Float64: pl.Int64}) if series.areas.has_integer_counts else frame

    yield build_table(range(0), np.empty((len(CHANNELS), 0, 0)))
    for day in view.list_days():
        slots = series.calendar.get_day_slots(day)
        yield build_table(
            slots, np.stack([series.compute_activity(day, slots, [channel]) for channel in CHANNELS])
        )


def export_forecasts(namespace: Namespace, options: ExportOptions) -> pl.DataFrame | Iterator[pl.DataFrame]:
    """Return a row for each area of `namespace` and each fixed horizon, or slot of the range in `options`."""
    if not ForecastRequest(options.start, options.end, options.geography, options.metric).selects_documents:
        return export_curves(namespace, options)
    documents = pl.Series(list(layout.read_all_forecasts_json(namespace).values()), dtype=pl.Binary)
    table = documents.cast(pl.String).str.json_decode(pl.Struct(_FORECAST_SCHEMA)).struct.unnest()
    return (
        table.explode("forecasts")
        .unnest("forecasts")
        .sort(pl.col("area").str.len_chars(), "area", "horizon_minutes")
        .select(
            "area",
            _parse_time_column(namespace, "origin"),
            *("horizon_minutes", "level", "p_low", "p_medium", "p_high", "expected", "lower", "upper"),
            pl.col("thresholds").struct.unnest().name.suffix("_threshold"),
            "model",
            _parse_time_column(namespace, "time"),
        )
    )


def export_alerts(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return the past day's alerts in `namespace`, latest first. `cells` are separated by spaces."""
    schema: dict[str, Any] = dict.fromkeys(("area", "kind", "since", "time"), pl.String) | {
        "active": pl.Boolean
    }
    schema |= dict.fromkeys(("activity", "expected"), pl.Float64)
    schema |= dict.fromkeys(("id", "cell", "cells", "state", "began", "ended"), pl.String)
    rows = [alert | {"cells": " ".join(alert["cells"])} for alert in alert_layout.read_alerts(namespace)]
    times = (_parse_time_column(namespace, name) for name in ("since", "time", "began", "ended"))
    return pl.DataFrame(rows, schema).with_columns(times)


def export_zones(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return a row for each zone of `namespace`, with its geometry as GeoJSON."""
    rows = [
        zone["properties"]
        | {name: " ".join(zone["properties"][name]) for name in ("between", "areas")}
        | {"geometry": orjson.dumps(zone["geometry"]).decode()}
        for zone in zone_layout.read_zones(namespace)["features"]
    ]
    return pl.DataFrame(rows, _ZONE_SCHEMA | dict.fromkeys(("between", "areas", "geometry"), pl.String))


def export_zone_flows(namespace: Namespace, options: ExportOptions) -> pl.DataFrame:
    """Return the directed flows between the activity zones of `namespace`."""
    return pl.DataFrame(
        zone_layout.read_flows(namespace), {"from": pl.String, "to": pl.String, "strength": pl.Float64}
    )


def _parse_time_column(namespace: Namespace, name: str) -> pl.Expr:
    parsed = pl.col(name).str.to_datetime("%Y-%m-%dT%H:%M:%S%:z", time_unit="ms", time_zone="UTC")
    return parsed.dt.convert_time_zone(str(namespace.settings.timezone))
