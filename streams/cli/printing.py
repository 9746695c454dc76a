"""Answers as plain text. Rich is not used here: importing it would be a tenth of a query's time."""

from datetime import datetime
from typing import Any

from celltide import answers
from celltide.absence import ABSENCE_DESCRIPTIONS
from celltide.layout.features import DIRECTIONS, MEASURES, PERIODS
from streams.outputs.text_table import format_cell, format_table

NEXT_DAY_MINUTES = (0, 10, 20, 30, 60, 120, 180, 360, 720, 1440)
BASIS_DESCRIPTIONS = {
    "label": "given in the labels",
    "graph": "from contacts",
    "features": "from calling habits",
}


def _format_time(time: str) -> str:
    return f"{datetime.fromisoformat(time):%a %H:%M}"


def _format_duration(minutes: int) -> str:
    hours, remainder = divmod(minutes, 60)
    return " ".join([f"{hours} h"] * (hours > 0) + [f"{remainder} min"] * (remainder > 0)) or "now"


def _format_interval(estimate: Any) -> str:
    return f"{format_cell(estimate['lower'])} to {format_cell(estimate['upper'])}"


def format_next_day(answer: answers.ForecastRange) -> str:
    """Format the present slot, which is the first in `answer`, and nine horizons that count from it."""
    entries = [
        answer["forecasts"][minutes // 10] | {"horizon_minutes": minutes} for minutes in NEXT_DAY_MINUTES
    ]
    return format_forecast(answer | {"forecasts": entries})


def format_forecast(answer: Any) -> str:
    """Format `answer`, an `answers.Forecast` or `answers.ForecastRange`, as a table with a row per entry."""
    has_capacity, is_range = "capacity" in answer, "total" in answer
    rows = [
        [
            *([] if is_range else [_format_duration(entry["horizon_minutes"])]),
            f"{datetime.fromisoformat(entry['time']):%a %d %b %H:%M}"
            if is_range
            else _format_time(entry["time"]),
            entry["level"],
            *(f"{share:.0%}" for share in (entry["p_low"], entry["p_medium"], entry["p_high"])),
            entry["expected"],
            _format_interval(entry),
            *([f"{entry['p_over_capacity']:.0%}"] if has_capacity else []),
            "provisional" if entry.get("provisional") else "",
        ]
        for entry in answer["forecasts"]
    ]
    header = ["Ahead"] * (not is_range) + [
        "Time",
        "Level",
        "Low",
        "Medium",
        "High",
        "Expected",
        "80% interval",
    ]
    header += ["Over capacity"] * has_capacity + [""]
    geography, metric = answer.get("geography", "grid"), answer.get("metric", "activity")
    lines = [
        f"Area {format_cell(answer['area'])} ({geography}), {metric}",
        "",
        format_table(header, rows),
        "",
    ]
    if is_range:
        total, peak = (
            f"{format_cell(answer[name]['expected'])} ({_format_interval(answer[name])})"
            for name in ("total", "peak")
        )
        lines += [f"Total: {total}", f"Peak: {peak}, near {_format_time(answer['peak']['time'])}"]
    if has_capacity:
        capacity = format_cell(answer["capacity"])
        lines.append(f"Over the capacity of {capacity} in any slot: {answer['p_over_capacity']:.0%}")
    value = answer.get("value", answer.get("activity"))
    level = f" ({answer['level']})" if answer.get("level") else ""
    measurement = "a gap in the feed" if value is None else format_cell(value) + level
    lines.append(f"Last closed slot, {_format_time(answer['origin'])}: {measurement}")
    if channels := answer.get("channels"):  # a forecast that 0.1.0 published has none
        lines.append(f"Channels: {' + '.join(channels)}")
    return "\n".join(lines)


def format_congestion(answer: answers.Congestion, top: int) -> str:
    """Format the first `top` cells of `answer` as a table."""
    rows = [
        [
            cell["area"],
            f"{cell['p_over_capacity']:.0%}",
            _format_time(cell["time"]),
            cell["expected"],
            cell["capacity"],
            f"{cell['utilisation']:.0%}",
        ]
        for cell in answer["cells"][:top]
    ]
    title = (
        f"{len(rows)} of {len(answer['cells']):,} cells by {answer['metric']},"
        f" {_format_time(answer['start'])} to {_format_time(answer['end'])}"
    )
    header = ["Cell", "Over capacity", "Busiest slot", "Expected", "Capacity", "Utilisation"]
    return "\n\n".join(filter(None, [title, format_table(header, rows), answer["note"]]))


def format_track_record(answer: answers.TrackRecord) -> str:
    """Format the scores of `answer` as a table with one row per lead."""
    if not answer["scores"]:
        return (
            "No published forecast can be scored yet. One needs a later refresh, after its slot has closed."
        )
    rows = [
        [
            _format_duration(score["lead_minutes"]),
            score["forecast_count"],
            score["mean_absolute_error"],
            None if score["relative_error"] is None else f"{score['relative_error']:.0%}",
            score["bias"],
            None if score["coverage"] is None else f"{score['coverage']:.0%}",
        ]
        for score in answer["scores"]
    ]
    title = f"Area {format_cell(answer['area'])} ({answer['geography']}), {answer['metric']}, past week"
    header = ["At least ahead", "Forecasts", "Mean error", "Relative", "Bias", "In 80% interval"]
    return f"{title}\n\n{format_table(header, rows)}"


def format_inferred_attributes(answer: answers.Profile) -> str:
    """Format the demographics and routine of the profile `answer`."""
    demographics: Any = answer["demographics"] or {}
    routine: Any = answer["routine"] or {}
    lines = [f"Subscriber  {answer['subscriber']}"]
    for title, name, key in (("Age group", "age", "age_group"), ("Gender", "gender", "gender")):
        if value := demographics.get(key):
            probability = demographics[f"{name}_probabilities"][value]
            value += f" ({probability:.0%}, {BASIS_DESCRIPTIONS[demographics[f'{name}_basis']]})"
        lines.append(f"{title:<12}{value or 'none: ' + ABSENCE_DESCRIPTIONS[answer['absent'][name]]}")
    for title, role in (("Home cell", "home"), ("Work cell", "work")):
        if reason := answer["absent"].get(role):
            value = f"none: {ABSENCE_DESCRIPTIONS[reason]}"
        else:
            confidence = routine[f"{role}_confidence"]
            value = format_cell(routine[role]) + (f" ({confidence:.0%})" if confidence else "")
        lines.append(f"{title:<12}{value}")
    group = routine.get("group") and routine["group"].replace("_", " ")
    return "\n".join([*lines, f"{'Routine':<12}{format_cell(group)}"])


def format_subscriber(answer: answers.Profile) -> str:
    """Format the inferred attributes and the feature tables of the profile `answer`."""
    features = answer["features"]
    traffic_rows = [
        [f"{measure} {direction}", *(features[f"{measure}_{direction}_{period}"] for period in PERIODS)]
        for measure in MEASURES
        for direction in DIRECTIONS
    ]
    contact_rows = [
        [name.replace("_", " with "), *(features[f"{name}_{direction}"] for direction in DIRECTIONS)]
        for name in ("days_calls", "days_sms", "degree")
    ]
    return "\n\n".join(
        [
            format_inferred_attributes(answer),
            format_table(["", *PERIODS], traffic_rows),
            format_table(["", *DIRECTIONS], contact_rows),
        ]
    )


def format_friends(answer: answers.Friends) -> str:
    """Format the ranked contacts in `answer`, each with its three largest score contributions."""
    if reason := answer["absent"]:
        return f"No suggestions: {ABSENCE_DESCRIPTIONS[reason]}."
    rows = []
    for friend in answer["friends"]:
        parts = sorted(friend["parts"].items(), key=lambda part: -abs(part[1]))[:3]
        top_contributions = ", ".join(f"{name.replace('_', ' ')} {value:.2f}" for name, value in parts)
        on_net = {True: "yes", False: "no", None: None}[friend["on_net"]]
        rows.append([friend["rank"], friend["contact"], on_net, friend["score"], top_contributions])
    return format_table(["Rank", "Contact", "On-net", "Score", "Largest parts"], rows)


def format_zones(answer: answers.Zones) -> str:
    """Format the zones in `answer` as a table."""
    zones = [feature["properties"] for feature in answer["features"]]
    rows = [
        [zone["zone"], zone["kind"], f"{zone['latitude']:.4f}, {zone['longitude']:.4f}"]
        + [float(zone[name]) for name in ("area_km2", "activity")]
        for zone in zones
    ]
    return (
        format_table(["Zone", "Kind", "Centroid", "Square km", "Activity"], rows)
        if rows
        else "No zones were found."
    )


def format_nowcast(answer: answers.Nowcast) -> str:
    """Format the open slots in `answer` as a table."""
    rows = [
        [_format_time(slot["time"]), slot["observed"], f"{slot['completeness']:.0%}", slot["expected"]]
        for slot in answer["slots"]
    ]
    return format_table(["Open slot", "So far", "Complete", "Expected"], rows) if rows else "No slot is open."


def format_alerts(answer: answers.Alerts) -> str:
    """Format the alerts in `answer` as a table."""
    rows = [
        [
            alert["area"],
            alert["cell"],
            len(alert["cells"] or alert["areas"]),
            alert["kind"],
            alert["state"],
            _format_time(alert["began"]),
            _format_time(alert["ended"]) if alert["ended"] else "now",
            alert["activity"],
            alert["expected"],
        ]
        for alert in answer["alerts"]
    ]
    header = ["Area", "Cell", "Extent", "Kind", "State", "From", "Until", "Activity", "Expected"]
    return format_table(header, rows) if rows else "No alerts in the past day."
