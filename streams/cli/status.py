"""`celltide status`, and the summaries that other commands share with it."""

import json
import time
from datetime import datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer

from celltide import status as report
from celltide.layout.heartbeats import HEARTBEAT_TIMEOUT_S
from celltide.layout.job_errors import describe_errors
from celltide.layout.refresh_requests import is_service_running
from celltide.namespace import Namespace
from celltide.settings import Settings

RECENT_DAY_COUNT = 7
NO_MODELS_MESSAGE = "No worker runs the models. Start one without --no-models, or run `celltide refresh`."
ERASURE_MESSAGES = {
    "purge_pending": "An erasure is unfinished. Its subscribers are hidden, and the next ingest, refresh or"
    " worker deletes their data.",
    "persistence_pending": "An erasure is unfinished: a crash of the store could still undo it."
    " Run `celltide forget` again.",
}


def run_status(
    settings: Settings, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show the record counters, stream time, the feed and each model's age."""
    status = report.read_status(namespace := Namespace.open(settings))
    if as_json:
        print(json.dumps(status, indent=2))
        return
    schema_settings = ", ".join(f"{name} {value}" for name, value in status["settings"].items() if value)
    print(f"Namespace {status['namespace']}: {schema_settings}")
    defaults = Settings.model_fields
    custom_settings = {
        name: value for name, value in status["model_settings"].items() if value != defaults[name].default
    }
    if custom_settings:
        print(f"Models' settings: {', '.join(f'{name} {value}' for name, value in custom_settings.items())}")
    print(f"Stream time: {status['stream_time'] or 'no data yet'}")
    print(f"Slots closed until: {status['closed_until'] or 'none yet'}")
    if status["delay_s"] is not None:
        print(f"A live slot waits {status['delay_s']:.0f} s for its records")
    print(f"Subscribers: {status['subscribers']:,}")
    print(describe_records(status))
    for day in status["days"][-RECENT_DAY_COUNT:]:
        rejected_count = sum(day["refusals"].values())
        counts = f"{day['counted']:,} counted, {day['duplicate']:,} duplicate, {rejected_count:,} refused"
        print(f"  {day['date']}  {counts}")
    if status["quality"]:
        print(describe_quality(status["quality"]))
    if feed := status["feed"]:
        print(describe_feed(feed, ZoneInfo(status["settings"]["timezone"])))
        is_live = time.time() - feed["at"] < HEARTBEAT_TIMEOUT_S
        if is_live and not feed.get("leader_runs_models", True) and not is_service_running(namespace):
            print(NO_MODELS_MESSAGE)
    print(describe_models(status["models"]))
    for line in describe_errors(status["job_errors"]):
        print(line)
    if status["erasure"] in ERASURE_MESSAGES:
        print(ERASURE_MESSAGES[status["erasure"]])


def describe_records(status: dict[str, Any]) -> str:
    """Format the record counters, retained dates and held records in `status`."""
    counts = (f"{name.replace('_', ' ')} {count:,}" for name, count in status["records"].items())
    lines = [f"Records: {', '.join(counts)}"]
    if status["refusals"]:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in status["refusals"].items())
        lines.append(f"Refused: {reasons}. See them with `celltide deadletters list`.")
    if status["conflicts"]:
        lines.append(f"Duplicates that share an id but disagree: {status['conflicts']:,}")
    dates = status["dates"]
    lines.append(f"Dates kept: {dates['first']} to {dates['last']}" if dates else "Dates kept: none")
    if held := status["held"]:
        lines.append(
            f"Held: {held['records']:,} records dated {held['first']} to {held['last']}, far ahead of stream"
            " time. If those dates are right, run `celltide confirm-jump`, which expires the older days."
            " If they are wrong, run `celltide discard-held`."
        )
    lines += [
        f"Unfinished ingest: {entry['file']}, started at {entry['started_at']}. It is only partly counted."
        " If it has stopped, run it again."
        for entry in status.get("unfinished_ingests", [])
    ]
    return "\n".join(lines)


def describe_feed(feed: dict[str, Any], zone: ZoneInfo) -> str:
    """Format `feed`, the leader's last stored report, with its time in `zone`."""
    reported_at = datetime.fromtimestamp(feed["at"], zone).isoformat()
    return (
        f"Feed at {reported_at}: workers {feed['workers']}, "
        f"{feed['rate']:,.0f} messages a second, lag {feed['lag']:,}"
    )


def describe_quality(days: list[dict[str, Any]]) -> str:
    """Format the most recent of `days`, and every earlier one with gaps or low volume."""
    lines = ["Feed quality, at the last refresh:"]
    for day in days:
        warnings = report.list_quality_warnings(day)
        names = ("calls", "sms", "missed", "data", "subscribers", "cells", "spammers")
        metrics = [f"{name} {day[name]:,}" for name in names if day[name]]
        metrics += [f"located {day['located_share']:.0%}"] if day["located_share"] is not None else []
        metrics += [f"from {day['first'][11:16]} to {day['last'][11:16]}"] if day["first"] else []
        if warnings or day in days[-RECENT_DAY_COUNT:]:
            lines.append(f"  {day['date']}  {', '.join(metrics + warnings)}")
    return "\n".join(lines)


def describe_models(summaries: dict[str, dict[str, Any]]) -> str:
    """Format one line for each job in `summaries`."""
    lines = []
    for name, summary in summaries.items():
        age = f"as of {summary['stream_time']}" if summary["stream_time"] else "no records yet"
        lines.append(f"Model {name}: {summary.get('note') or age}")
    return "\n".join(lines) or "Models: none has run yet"
