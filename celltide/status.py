"""A namespace's status: its record counters, stream time, feed and models."""

from collections import Counter, defaultdict
from datetime import date, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from celltide.layout import clock, erasure, features, heartbeats, ingest_log, job_errors, ledger, quality
from celltide.layout.model_summaries import read_model_summaries
from celltide.namespace import Namespace

LOW_VOLUME_THRESHOLD = 0.6


def read_status(namespace: Namespace) -> dict[str, Any]:
    """Return the status of `namespace`, as `celltide status --json` prints it."""
    counter_fields, clock_fields = namespace.store.read(
        [ledger.build_request(namespace), clock.build_request(namespace)]
    )
    clock_state, zone = clock.decode_state(clock_fields), ZoneInfo(str(namespace.settings.timezone))
    window, counts = clock_state.window, ledger.decode_counters(counter_fields)
    daily_quality = read_quality(namespace)

    def format_time(epoch_s: Any) -> str | None:
        return datetime.fromtimestamp(int(epoch_s), zone).isoformat() if epoch_s else None

    return {
        "namespace": namespace.name,
        "settings": namespace.meta["settings"],
        "model_settings": namespace.persisted_model_settings,
        "stream_time": format_time(window.get("stream_time")),
        "closed_until": format_time(clock_state.watermark_s),
        "delay_s": None if clock_state.delay_s is None else float(clock_state.delay_s),
        "subscribers": features.count_subscribers(namespace),
        **summarize_record_counters(counts, window),
        "unfinished_ingests": [
            {
                "file": path.decode(errors="replace"),
                "started_at": format_time(entry["started_at"]),
            }
            for path, entry in sorted(ingest_log.read_unfinished(namespace).items())
        ],
        "quality": daily_quality,
        "incomplete_days": [
            {"date": day["date"], "warnings": warnings}
            for day in daily_quality
            if (warnings := list_quality_warnings(day))
        ],
        "feed": heartbeats.read_feed_status(namespace),
        "models": read_model_summaries(namespace),
        "job_errors": job_errors.read_errors(namespace),
        "erasure": erasure.read_state(namespace),
    }


def summarize_record_counters(counters: dict[str, int], window: dict[str, int]) -> dict[str, Any]:
    """Sum the record `counters` by outcome. Days outside `window` count as `outside_window`."""
    counts_by_day: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for name, count in counters.items():
        if count and ":" in name:
            day, _, counter_name = name.partition(":")
            counts_by_day[int(day)][counter_name] = count
    records = {
        "read": counters.get("read", 0),
        "counted": 0,
        "duplicate": 0,
        "outside_window": 0,
        "refused": 0,
    }
    if skipped_count := counters.get(ledger.SKIPPED_FIELD):
        records["skipped"] = skipped_count
    rejection_totals: Counter[str] = Counter()
    days: list[dict[str, Any]] = []
    for day_number, counts in sorted(counts_by_day.items()):
        rejections = {
            counter_name.removeprefix("refused:"): count
            for counter_name, count in counts.items()
            if counter_name.startswith("refused:")
        }
        rejection_totals.update(rejections)
        if not window.get("first_day", 0) <= day_number <= window.get("last_day", -1):
            records["outside_window"] += counts["records"]
        elif counts["records"] or rejections:
            summary = {"counted": counts["events"], "duplicate": counts["records"] - counts["events"]}
            records["counted"] += summary["counted"]
            records["duplicate"] += summary["duplicate"]
            date_text = _format_day(day_number)
            days.append(
                {"date": date_text, **summary, "conflicts": counts["conflicts"], "refusals": rejections}
            )
    records["refused"] = rejection_totals.total()
    held_days = [
        day for day, counts in counts_by_day.items() if day > window.get("last_day", -1) and counts["records"]
    ]
    retained_dates = [day["date"] for day in days if day["counted"] or day["duplicate"]]
    return {
        "records": records,
        "in_flight": 2 * records["read"] - sum(records.values()),
        "conflicts": sum(day["conflicts"] for day in days),
        "refusals": dict(rejection_totals),
        "dates": {"first": retained_dates[0], "last": retained_dates[-1]} if retained_dates else None,
        "held": {
            "records": sum(counts_by_day[day]["records"] for day in held_days),
            "first": _format_day(min(held_days)),
            "last": _format_day(max(held_days)),
        }
        if held_days
        else None,
        "days": days,
    }


def _format_day(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(day)).isoformat()


def read_quality(namespace: Namespace) -> list[dict[str, Any]]:
    """Return each day's feed quality in `namespace`, as of the last refresh of the models."""
    days = quality.read_days(namespace).values()
    rows = [{name: value for name, value in day.items() if name != "as_of"} for day in days]
    return sorted(rows, key=lambda day: day["date"])


def list_quality_warnings(day: dict[str, Any]) -> list[str]:
    """Return why `day`, a row of `read_quality`, is incomplete. The list is empty for a complete day.

    >>> list_quality_warnings({"gaps": [["2025-05-05T12:00", "2025-05-06T00:00"]], "share_of_usual": 0.47})
    ['gap 12:00 to 24:00', 'only 47% of the usual records']
    """
    warnings = [f"gap {start[11:16]} to {end[11:16].replace('00:00', '24:00')}" for start, end in day["gaps"]]
    if 0 < (day["share_of_usual"] or 0) < LOW_VOLUME_THRESHOLD:
        warnings.append(f"only {day['share_of_usual']:.0%} of the usual records")
    return warnings
