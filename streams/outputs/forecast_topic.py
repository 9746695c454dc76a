"""New forecasts and changes of level, sent to a topic at least once and keyed by area."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from celltide import curve_reader, curve_statistics
from celltide.answers import Forecast
from celltide.layout import activity, curves, output_topic
from celltide.namespace import Namespace
from celltide.privacy.suppression import filter_forecasts
from celltide.records import SLOTS_PER_DAY
from celltide.store import Transaction
from streams.kafka.producer import send_keyed_messages

CURVE_FIELDS = ("expected", "lower", "upper")


def publish_forecasts(namespace: Namespace, topic: str) -> None:
    """Send the forecasts of `namespace` that pass the small-count rule to `topic`, if their origin is new.

    A withheld level is not stored either, so no later level change reveals it.
    """
    origin = activity.read_origin(namespace)
    if not origin or output_topic.read_published_origin(namespace) == origin:
        return
    area_forecasts, zone_forecasts, zones = activity.read_forecasts_and_zones(namespace)
    forecasts = filter_forecasts(
        [*area_forecasts.values(), *zone_forecasts.values()],
        {name: zone["properties"]["areas"] for name, zone in zones.items()},
        area_forecasts,
    )
    try:
        day_curves = _read_day_curves(namespace, origin, zones)
    except LookupError, ValueError:  # as parts of two refreshes may raise
        if activity.read_origin(namespace) == origin:
            raise
    if activity.read_origin(namespace) != origin:  # the next call sends the new one
        return
    events = _build_events(forecasts, day_curves, output_topic.read_published_levels(namespace))
    messages = (
        (event["area"].encode(), orjson.dumps(event, option=orjson.OPT_SERIALIZE_NUMPY)) for event in events
    )
    send_keyed_messages(namespace.settings, topic, messages)
    levels = {forecast["area"]: forecast["level"] for forecast in forecasts if forecast["level"]}
    output_topic.write_published_levels(namespace, transaction := Transaction(), origin, levels)
    namespace.store.commit(transaction)


def _read_day_curves(namespace: Namespace, origin: str, zones: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the next day of each area and zone. As in its document, a zone's is the mean of its areas."""
    summary, day_curves = curves.find_summary(namespace), dict[str, dict[str, Any]]()
    if not summary or activity.format_slot_time(namespace, summary["origin_slot"]) != origin:
        return day_curves
    slots = range(summary["origin_slot"] + 1, summary["origin_slot"] + 1 + SLOTS_PER_DAY)
    start = activity.format_slot_time(namespace, slots.start)
    for geography in (name for name in ("zone", "grid") if name in summary["area_counts"]):
        stored = curve_reader.read_curves(namespace, summary, curves.CurveTable(geography, "activity"), slots)
        names, columns = (
            curves.read_area_names(namespace, geography),
            curve_statistics.compute_columns(stored),
        )
        sizes = [len(zones[name]["properties"]["areas"]) for name in names] if geography == "zone" else 1
        rows = {field: np.ascontiguousarray((columns[field] / sizes).T, np.float32) for field in CURVE_FIELDS}
        for index, name in enumerate(names):
            day_curves[name] = {"start": start} | {field: values[index] for field, values in rows.items()}
    return day_curves


def _build_events(
    forecasts: list[Forecast], day_curves: dict[str, dict[str, Any]], last_levels: dict[str, str]
) -> Iterator[dict[str, Any]]:
    for forecast in forecasts:
        area, level = forecast["area"], forecast["level"]
        last_level = last_levels.get(area)
        if last_level and level and last_level != level:
            yield {
                "type": "level_change",
                "area": area,
                "origin": forecast["origin"],
                "from": last_level,
                "to": level,
            }
        yield {"type": "forecast", **forecast, "curve": day_curves.get(area)}
