"""Geographies, every area at one time, congestion, and the track record of published forecasts.

Each function takes several reads of its snapshot, so the caller ensures that no refresh lies between them.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from celltide import answers, curve_reader, curve_statistics
from celltide.errors import InvalidArgumentError, NoDataYet
from celltide.forecast_queries import (
    convert_count,
    format_slot_times,
    get_present_slot,
    locate_area,
    resolve_slots,
    resolve_table,
    round_value,
    select_future_slots,
)
from celltide.layout import activity, curves, track_record
from celltide.layout import zones as zone_layout
from celltide.layout.chunked_rows import AREAS_PER_CHUNK, list_chunks
from celltide.layout.curves import CurveSummary, CurveTable
from celltide.layout.keyspace import Keyspace
from celltide.layout.track_record import TrackEntry
from celltide.reader import ReadSnapshot
from celltide.records import SLOT_S
from celltide.time_arguments import TimeArgument

SLOT_MINUTES = SLOT_S // 60


class PastForecasts(NamedTuple):
    """Track-record `entries`, with `forecasts` and `actuals` as structured arrays (entries, areas)."""

    entries: list[TrackEntry]
    forecasts: np.ndarray
    actuals: np.ndarray


def read_geographies(snapshot: ReadSnapshot) -> answers.Geographies:
    """Return the geographies and metrics that have forecasts in `snapshot`, and the times that they cover."""
    summary = curves.read_summary(snapshot.namespace)
    present_slot = get_present_slot(snapshot, summary["origin_slot"])
    start, origin, now, end = format_slot_times(
        snapshot.namespace.settings.timezone,
        (summary["first_slot"], summary["origin_slot"], present_slot, summary["stop_slot"]),
    )
    return {
        **_get_freshness(snapshot, summary),
        "geographies": list(summary["area_counts"]),
        "metrics": summary["metrics"],
        "capacity_metrics": summary["capacity_metrics"],
        "start": start,
        "origin": origin,
        "now": now,
        "end": end,
    }


def read_shapes(snapshot: ReadSnapshot, geography: str) -> answers.Shapes:
    """Return the areas of `geography` in `snapshot` that have a shape, each named by the property `area`."""
    namespace, summary = snapshot.namespace, curves.read_summary(snapshot.namespace)
    name = resolve_table(namespace, summary, geography, "activity").geography
    if name == "grid":
        features = snapshot.read_grid_shapes()
    elif name == "zone":
        features = zone_layout.read_zone_features(namespace, is_released=snapshot.is_aggregate_scope)
        for feature in features:
            feature["properties"]["area"] = feature["id"]
    else:
        features = curves.read_shapes(namespace, name)
    return {**_get_freshness(snapshot, summary), "type": "FeatureCollection", "features": features}


def read_map(
    snapshot: ReadSnapshot, time: TimeArgument, geography: str | None, metric: str
) -> answers.AreaValues:
    """Return `metric` in every area of `geography`, in the slot of `snapshot` that holds `time`."""
    namespace, summary = snapshot.namespace, curves.read_summary(snapshot.namespace)
    table, origin = resolve_table(namespace, summary, geography, metric), summary["origin_slot"]
    slot = resolve_slots(snapshot, origin, time, None).start
    if not summary["first_slot"] <= slot < summary["stop_slot"]:
        start, end = (
            snapshot.format_time(bound * SLOT_S) for bound in (summary["first_slot"], summary["stop_slot"])
        )
        raise InvalidArgumentError(
            f"The time must be from {start} to {end}, not {snapshot.format_time(slot * SLOT_S)}."
        )
    missing = np.full(summary["area_counts"][table.geography], np.nan)
    if slot <= origin:
        actuals = curve_reader.read_actuals(
            namespace, summary, table, [slot], None, snapshot.is_aggregate_scope
        )[0]
        levels = curve_statistics.classify_values(
            actuals["value"], curve_reader.read_areas(namespace, summary, table)
        )
        values, subscribers = (actuals["value"], missing, missing, missing), actuals["subscribers"]
    else:
        stored = curve_reader.read_curves(namespace, summary, table, [slot])
        columns, subscribers = curve_statistics.compute_columns(stored), stored.areas["subscribers"]
        levels, exceedance = columns["level"][0], curve_statistics.compute_slot_exceedance(stored)[0]
        values = columns["expected"][0], columns["lower"][0], columns["upper"][0], exceedance
    value, lower, upper, p_over_capacity = (list(map(round_value, column.tolist())) for column in values)
    level_names = cast(list[answers.Level | None], [*activity.LEVELS, None])
    return {
        **_get_freshness(snapshot, summary),
        "geography": table.geography,
        "metric": metric,
        "time": activity.format_slot_time(namespace, slot),
        "basis": "measured"
        if slot <= origin
        else "provisional"
        if slot <= origin + summary["provisional_count"]
        else "forecast",
        "areas": curves.read_area_names(namespace, table.geography),
        "value": value,
        "lower": lower,
        "upper": upper,
        "level": [level_names[level] for level in levels.tolist()],
        "p_over_capacity": p_over_capacity,
        "subscribers": list(map(convert_count, subscribers.tolist())),
        "withheld": 0,
    }


def read_congestion(
    snapshot: ReadSnapshot, start: TimeArgument | None, end: TimeArgument | None, metric: str | None
) -> answers.Congestion:
    """Rank the cells of `snapshot` by the probability that `metric` exceeds capacity in [`start`, `end`).

    `metric` defaults to the capacities' own, and is refused if no cell has a capacity in it.
    """
    namespace, summary = snapshot.namespace, curves.read_summary(snapshot.namespace)
    if not (capacity_metrics := summary["capacity_metrics"]):
        raise NoDataYet(
            "No cell has a capacity. Load cells with a `capacity` column, then run `celltide refresh`."
        )
    table = resolve_table(namespace, summary, "cell", metric or capacity_metrics[0])
    if table.metric not in capacity_metrics:
        raise InvalidArgumentError(
            f"The cells' capacities limit the metric {capacity_metrics[0]}, not {metric}, so omit the metric."
            f" {summary['capacity_note'] or ''}".rstrip()
        )
    slots = select_future_slots(
        snapshot, summary, resolve_slots(snapshot, summary["origin_slot"], start, end)
    )
    names, cells = curves.read_area_names(namespace, table.geography), list[answers.CongestedCell]()
    times = format_slot_times(namespace.settings.timezone, range(slots.start, slots.stop + 1))
    for batch in curve_reader.iter_area_batches(summary, table, len(slots)):
        stored = curve_reader.read_curves(namespace, summary, table, slots, batch)
        indices = np.flatnonzero(np.isfinite(stored.areas["capacity"]))
        stored = stored.select_areas(indices)
        expected, capacities = stored.slots["expected"], stored.areas["capacity"]
        columns = (
            batch.start + indices,
            curve_statistics.compute_range_exceedance(stored),
            capacities,
            expected.max(axis=0),
            expected.argmax(axis=0),
            stored.areas["subscribers"],
        )
        cells += [
            {
                "area": names[index],
                "p_over_capacity": probability,
                "capacity": round_value(capacity),
                "expected": round_value(peak),
                "utilisation": round(peak / capacity, 4),
                "time": times[peak_index],
                "subscribers": convert_count(subscribers),
            }
            for index, probability, capacity, peak, peak_index, subscribers in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
    cells.sort(key=lambda cell: (-cell["p_over_capacity"], -cell["utilisation"]))
    return {
        **_get_freshness(snapshot, summary),
        "metric": table.metric,
        "note": summary["capacity_note"],
        "start": times[0],
        "end": times[-1],
        "cells": cells,
        "withheld": 0,
    }


def read_track_record(
    snapshot: ReadSnapshot, area: str, geography: str | None, metric: str
) -> answers.TrackRecord:
    """Return the past week of `metric` in `area` of `geography`, with its forecasts in `snapshot`."""
    namespace, summary = snapshot.namespace, curves.read_summary(snapshot.namespace)
    table, index = locate_area(namespace, summary, area, geography, metric)
    slots = range(summary["first_slot"], summary["origin_slot"] + 1)
    actuals = curve_reader.read_actuals(
        namespace, summary, table, slots, [index], snapshot.is_aggregate_scope
    )[:, 0]
    past_slots: list[answers.PastSlot] = [
        {"time": time, "value": round_value(value), "subscribers": convert_count(subscribers)}
        for time, (value, subscribers) in zip(
            format_slot_times(namespace.settings.timezone, slots), actuals.tolist(), strict=True
        )
    ]
    forecasts: list[answers.PastForecast] = []
    for names, entries in _iter_entry_groups(namespace, summary, table):
        if area not in names:
            continue
        chunk, offset = divmod(names.index(area), AREAS_PER_CHUNK)
        rows = track_record.read_forecasts(namespace, table, entries, [chunk])[:, offset].tolist()
        for entry, (expected, lower, upper, subscribers) in zip(entries, rows, strict=True):
            if expected == expected:
                actual = past_slots[entry.slot - slots.start]
                forecasts.append(
                    {
                        "time": actual["time"],
                        "lead_minutes": entry.lead * SLOT_MINUTES,
                        "horizon_minutes": (entry.slot - entry.origin_slot) * SLOT_MINUTES,
                        "origin": activity.format_slot_time(namespace, entry.origin_slot),
                        "expected": round_value(expected),
                        "lower": round_value(lower),
                        "upper": round_value(upper),
                        "actual": actual["value"],
                        "subscribers": convert_count(subscribers),
                    }
                )
    slot_order = {slot["time"]: position for position, slot in enumerate(past_slots)}
    forecasts.sort(key=lambda forecast: (forecast["lead_minutes"], slot_order[forecast["time"]]))
    return {
        **_get_freshness(snapshot, summary),
        "area": area,
        "geography": table.geography,
        "metric": metric,
        "slots": past_slots,
        "forecasts": forecasts,
        "scores": curve_statistics.score_forecasts(forecasts),
        "withheld": 0,
    }


def read_past_forecasts(
    keyspace: Keyspace, summary: CurveSummary, table: CurveTable, lead: int
) -> PastForecasts:
    """Return the scorable entries of `table` with `lead`, for its present areas, NaN where missing."""
    area_names, all_entries = curves.read_area_names(keyspace, table.geography), list[TrackEntry]()
    parts = [np.empty((0, len(area_names)), track_record.FORECAST_FIELDS)]
    for names, entries in _iter_entry_groups(keyspace, summary, table):
        if entries := [entry for entry in entries if entry.lead == lead]:
            index_by_name = {name: index for index, name in enumerate(names)}
            indices = np.array([index_by_name.get(name, -1) for name in area_names])
            parts.append(
                track_record.read_forecasts(keyspace, table, entries, list_chunks(len(names)))[:, indices]
            )
            parts[-1]["expected"][:, indices < 0] = np.nan
            all_entries += entries
    actuals = np.empty((0, len(area_names)), curves.ACTUAL_FIELDS)
    if all_entries:
        actuals = curve_reader.read_actuals(keyspace, summary, table, [entry.slot for entry in all_entries])
    return PastForecasts(all_entries, np.concatenate(parts), actuals)


def _iter_entry_groups(
    keyspace: Keyspace, summary: CurveSummary, table: CurveTable
) -> Iterator[tuple[list[str], list[TrackEntry]]]:
    """Yield each list of area names with its entries, of the slots that have closed."""
    entries = [
        entry
        for entry in track_record.read_index(keyspace, table)
        if summary["first_slot"] <= entry.slot <= summary["origin_slot"]
    ]
    entries.sort(key=lambda entry: entry.names_version)
    for version, group in groupby(entries, lambda entry: entry.names_version):
        yield track_record.read_area_names(keyspace, table, version), list(group)


def _get_freshness(snapshot: ReadSnapshot, summary: CurveSummary) -> answers.Stamp:
    return snapshot.get_freshness(snapshot.format_time(summary["stream_time_s"]))
