"""Suppression functions: each applies the small-count rule of `disclosure` to one kind of answer.

All take a keyspace and an unsuppressed answer, and return a new answer. The HTTP API's aggregate scope,
the Kafka output topic and the report share them.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import orjson

from celltide import answers
from celltide.errors import CelltideError, UnknownArea
from celltide.layout import activity
from celltide.layout import zones as zone_layout
from celltide.layout.keyspace import Keyspace
from celltide.privacy import disclosure

# Allowlists: a new status field reaches the aggregate scope only once it is listed here.
STATUS_FIELDS = (
    *("namespace", "timezone", "weekend", "stream_time", "stale", "stale_reason", "closed_until", "delay_s"),
    *("examples", "has_running_workers"),
)
FEED_FIELDS = ("at", "rate", "lag", "workers")
MODEL_FIELDS = ("stream_time", "refreshed_at", "seconds", "note", "alerts_started", "shapes_version")
QUALITY_FIELDS = ("date", "gaps", "gap_minutes")
WITHHELD_DAY_WARNING = "no records, or too few subscribers to show"


def keep_unchanged[T](keyspace: Keyspace, answer: T) -> T:
    """For an ``answer`` that holds no subscriber data, or that was suppressed before it was stored."""
    return answer


def filter_forecasts(
    forecasts: Iterable[answers.Forecast],
    zones: Mapping[str, Sequence[str]],
    area_forecasts: Mapping[str, answers.Forecast],
) -> list[answers.Forecast]:
    """Return the ``forecasts`` that pass the rule.

    A zone's activity is the sum of its areas', so it must not reveal a withheld area by subtraction.
    ``zones`` maps each zone among ``forecasts`` to its areas, whose forecasts are in ``area_forecasts``.
    """

    def list_parts(name: str) -> list[int | None]:
        members = (area_forecasts[area] for area in zones.get(name, ()) if area in area_forecasts)
        return [member["subscribers"] for member in members if member["activity"]]

    return [
        forecast
        for forecast in forecasts
        if disclosure.is_sum_disclosable(forecast["subscribers"], list_parts(forecast["area"]))
    ]


def _filter_stored_forecasts(keyspace: Keyspace, forecasts: list[Any]) -> list[Any]:
    # A forecast with a `geography` has the rule across geographies in its `subscribers`.
    names = [forecast["area"] for forecast in forecasts if "geography" not in forecast]
    features = zone_layout.read_zone_features(keyspace, names)
    zones = {zone["id"]: zone["properties"]["areas"] for zone in features}
    areas = [area for members in zones.values() for area in members]
    stored = filter(None, activity.read_area_forecasts_json(keyspace, areas))
    return filter_forecasts(
        forecasts, zones, {forecast["area"]: forecast for forecast in map(orjson.loads, stored)}
    )


def read_withheld_area_names(keyspace: Keyspace) -> set[str]:
    """Return the grid's areas in `keyspace` whose existence is withheld: unlisted, and now small."""
    if not (unlisted_names := activity.read_unlisted_area_names(keyspace)):
        return set()
    counts = activity.read_arrays(keyspace, "outlook")["subscribers"].tolist()
    names = zip(activity.read_area_names(keyspace), counts, strict=True)
    return unlisted_names - {name for name, count in names if disclosure.is_disclosable(count)}


def build_withheld_area_error(keyspace: Keyspace, area: str, has_geography: bool) -> CelltideError:
    """Return the one error for an `area` of `keyspace` that is unknown or withheld.

    A single record can create a cell, so the two must look alike. Unless the request `has_geography`, the
    error is `UnknownArea` if all the grid's areas are listed, and `area` is none of them and no zone.
    """
    if not (
        has_geography
        or activity.read_unlisted_area_names(keyspace)
        or activity.find_forecast_json(keyspace, area)
    ):
        return UnknownArea(f"There is no area {area!r} that this token may read.")
    return disclosure.SuppressedError(disclosure.WITHHELD_AREA_MESSAGE)


def suppress_forecast(keyspace: Keyspace, answer: answers.Forecast) -> answers.Forecast:
    """Return `answer`, or raise `SuppressedError`. `keyspace` supplies a zone's areas."""
    if not _filter_stored_forecasts(keyspace, [answer]):
        raise disclosure.SuppressedError(disclosure.WITHHELD_AREA_MESSAGE)
    return answer


def suppress_forecasts(keyspace: Keyspace, answer: answers.Forecasts) -> answers.Forecasts:
    """Omit the forecasts of ``answer`` that fail the rule, and count them in ``withheld``."""
    disclosed = _filter_stored_forecasts(keyspace, answer["areas"])
    withheld = answer["withheld"] + len(answer["areas"]) - len(disclosed)
    return answer | {"areas": disclosed, "withheld": withheld}


def suppress_snapshot(keyspace: Keyspace, answer: answers.Snapshot) -> answers.Snapshot:
    """Replace each small area's values in ``answer`` with None, or omit it if it is unlisted."""
    unlisted_names = activity.read_unlisted_area_names(keyspace)
    is_disclosed = [disclosure.is_disclosable(subscribers) for subscribers in answer["subscribers"]]
    indices = [
        index
        for index, name in enumerate(answer["areas"])
        if is_disclosed[index] or name not in unlisted_names
    ]

    def mask_values[T](values: list[T | None]) -> list[T | None]:
        return [values[index] if is_disclosed[index] else None for index in indices]

    return answer | {
        "areas": [answer["areas"][index] for index in indices],
        "activity": mask_values(answer["activity"]),
        "level": mask_values(answer["level"]),
        "subscribers": mask_values(answer["subscribers"]),
        "withheld": is_disclosed.count(False),
    }


def suppress_history(keyspace: Keyspace, answer: answers.History) -> answers.History:
    """Mask the small slots of `answer`, and its chain if the forecast's origin slot is one of them.

    Raise `SuppressedError` if every slot is small and the area is unlisted in `keyspace`.
    """
    is_disclosed = [disclosure.is_disclosable(slot["subscribers"]) for slot in answer["slots"]]
    if not any(is_disclosed) and answer["area"] in activity.read_unlisted_area_names(keyspace):
        raise disclosure.SuppressedError(disclosure.WITHHELD_AREA_MESSAGE)
    slots = [
        slot if is_retained else answers.Slot(time=slot["time"], activity=None, level=None, subscribers=None)
        for slot, is_retained in zip(answer["slots"], is_disclosed, strict=True)
    ]
    chain = answer["chain"] if is_disclosed[-1] else []
    return answer | {"slots": slots, "chain": chain, "withheld": is_disclosed.count(False)}


def suppress_zones(keyspace: Keyspace, answer: answers.Zones) -> answers.Zones:
    """Omit the small zones and flows of ``answer``, and every mention of an omitted zone."""
    zones = [
        zone for zone in answer["features"] if disclosure.is_disclosable(zone["properties"]["subscribers"])
    ]
    names = {zone["id"] for zone in zones}
    zones = [omit_withheld_endpoints(zone, names) for zone in zones]
    flows = [
        flow
        for flow in answer["flows"]
        if disclosure.is_disclosable(flow["subscribers"]) and {flow["from"], flow["to"]} <= names
    ]
    withheld = len(answer["features"]) + len(answer["flows"]) - len(zones) - len(flows)
    return answer | {"features": zones, "flows": flows, "withheld": withheld}


def omit_withheld_endpoints(feature: dict[str, Any], disclosed_names: Container[str]) -> dict[str, Any]:
    """Return the GeoJSON `feature` with only `disclosed_names` among the zones that it lies ``between``."""
    if not (endpoints := (properties := feature["properties"]).get("between")):
        return feature
    return feature | {
        "properties": properties | {"between": [name for name in endpoints if name in disclosed_names]}
    }


def suppress_alerts(keyspace: Keyspace, answer: answers.Alerts) -> answers.Alerts:
    """Omit the small alerts of ``answer``, partial counts, and the activity that remains in an outage."""
    alerts = [alert.copy() for alert in answer["alerts"] if disclosure.is_disclosable(alert["subscribers"])]
    for alert in alerts:
        # Only the centre's subscribers are known to be enough.
        alert["cells"], alert["areas"] = [alert["cell"]] if alert["cell"] else [], [alert["area"]]
        if alert["kind"] == "outage" and alert["subscribers"] is not None:
            alert["activity"] = None
        # An open slot's counts are published every few seconds, and differ by single subscribers' events.
        if alert["state"] == "provisional" and alert["subscribers"] is not None:
            alert["activity"], alert["subscribers"] = None, disclosure.SUPPRESSION_THRESHOLD + 1
    return answer | {"alerts": alerts}


def suppress_status(keyspace: Keyspace, answer: dict[str, Any]) -> dict[str, Any]:
    """Keep the allowlisted fields of ``answer``, and the days whose ``quality`` row has enough subscribers.

    Totals sum only the values shown, so that subtraction reveals nothing. ``withheld`` counts the days
    omitted. ``unknown_cells`` is None, since a single record can put a cell on that list.
    """
    has_only_grid_totals = answer["subscribers"] == 0
    dates = {
        day["date"]
        for day in answer["days"]
        if has_only_grid_totals and disclosure.is_disclosable(day["counted"])
    } | {day["date"] for day in answer["quality"] if disclosure.is_disclosable(day["subscribers"])}
    days = [
        {
            "date": day["date"],
            **{name: _mask_count(day[name]) for name in ("counted", "duplicate", "conflicts")},
            "refusals": {
                reason: count for reason, count in day["refusals"].items() if disclosure.is_disclosable(count)
            },
        }
        for day in answer["days"]
        if day["date"] in dates
    ]
    daily_refusals = sum((Counter(day["refusals"]) for day in days), Counter[str]())
    # The remainder includes rejections dated outside the window, such as those with no valid timestamp.
    refusals = {
        reason: disclosed
        for reason, total in answer["refusals"].items()
        if (
            disclosed := total
            if disclosure.is_disclosable(total - daily_refusals[reason])
            else daily_refusals[reason]
        )
    }
    records = {name: sum(day[name] or 0 for day in days) for name in ("counted", "duplicate")} | {
        "outside_window": _mask_count(answer["records"]["outside_window"]) or 0,
        "refused": sum(refusals.values()),
    }
    return _select_fields(answer, STATUS_FIELDS) | {
        "subscribers": answer["subscribers"] if disclosure.is_disclosable(answer["subscribers"]) else None,
        "records": {"read": sum(records.values()), **records},
        "refusals": refusals,
        "dates": {"first": days[0]["date"], "last": days[-1]["date"]} if days else None,
        "days": days,
        "withheld": len(answer["days"]) - len(days),
        "quality": [_select_fields(day, QUALITY_FIELDS) for day in answer["quality"] if day["date"] in dates],
        # Between disclosed days, `days` already shows which dates are absent, so this reveals nothing more.
        "incomplete_days": [
            day if day["date"] in dates else {"date": day["date"], "warnings": [WITHHELD_DAY_WARNING]}
            for day in answer.get("incomplete_days", [])
            if dates and min(dates) <= day["date"] <= max(dates)
        ],
        "feed": _select_fields(answer["feed"], FEED_FIELDS),
        "models": {name: _select_fields(model, MODEL_FIELDS) for name, model in answer["models"].items()},
        "accuracy": answer.get("accuracy", []) if days else [],
        "unknown_cells": None,
    }


def _mask_count(record_count: int) -> int | None:
    return record_count if record_count == 0 or disclosure.is_disclosable(record_count) else None


def _select_fields(document: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: document[name] for name in names if name in document}
