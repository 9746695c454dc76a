"""The map of a namespace whose forecasts were last published in store format 1, and so have no curves.

Such a namespace has the grid's activity for the past two days, and its forecasts at fixed horizons.
"""

from itertools import count
from typing import cast

from celltide import answers
from celltide.forecast_queries import convert_count, format_slot_times, resolve_slots, round_value
from celltide.layout import activity, activity_history, curves
from celltide.layout.geographies import DEFAULT_GEOGRAPHY
from celltide.reader import ReadSnapshot
from celltide.time_arguments import TimeArgument


def find_geographies(snapshot: ReadSnapshot) -> answers.Geographies | None:
    """Return the times that `find_map` covers without a gap, or None if `snapshot` has curves."""
    if curves.find_summary(snapshot.namespace):
        return None
    summary = activity.read_summary(snapshot.namespace)
    origin_slot = summary["origin_slot"]
    stop_slot = origin_slot + next(step for step in count(1) if 10 * step not in summary["horizon_minutes"])
    start, origin, now, end = format_slot_times(
        snapshot.namespace.settings.timezone, (summary["first_slot"], origin_slot, origin_slot + 1, stop_slot)
    )
    return {
        **snapshot.get_freshness(summary["stream_time"]),
        "geographies": [DEFAULT_GEOGRAPHY],
        "metrics": ["activity"],
        "capacity_metrics": [],
        "start": start,
        "origin": origin,
        "now": now,
        "end": end,
    }


def find_map(
    snapshot: ReadSnapshot, time: TimeArgument, geography: str | None, metric: str
) -> answers.AreaValues | None:
    """Return the grid's activity at `time`. None if `snapshot` has curves, or for other arguments."""
    namespace = snapshot.namespace
    if geography not in (None, DEFAULT_GEOGRAPHY) or metric != "activity" or curves.find_summary(namespace):
        return None
    summary = activity.read_summary(namespace)
    slot, origin_slot = (
        resolve_slots(snapshot, summary["origin_slot"], time, None).start,
        summary["origin_slot"],
    )
    minutes = 10 * (slot - origin_slot)
    if minutes not in summary["horizon_minutes"] and not summary["first_slot"] <= slot <= origin_slot:
        return None
    values = activity_history.read_snapshot(namespace, minutes, snapshot.is_aggregate_scope)
    levels = cast(list[answers.Level | None], [*activity.LEVELS, None])
    missing: list[float | None] = [None] * len(values["activity"])
    return {
        **snapshot.get_freshness(summary["stream_time"]),
        "geography": DEFAULT_GEOGRAPHY,
        "metric": metric,
        "time": values["time"],
        "basis": "forecast" if minutes > 0 else "measured",
        "areas": activity.read_area_names(namespace),
        "value": list(map(round_value, values["activity"].tolist())),
        "lower": missing,
        "upper": missing,
        "level": [levels[level] for level in values["level"].tolist()],
        "p_over_capacity": missing,
        "subscribers": list(map(convert_count, values["subscribers"].tolist())),
        "withheld": 0,
    }
