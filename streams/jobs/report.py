"""The report's sections: the data itself, then each paper's study."""

import math
from collections.abc import Iterator
from datetime import date, timedelta
from pkgutil import resolve_name
from typing import Any

from celltide.errors import NoDataYet
from celltide.namespace import Namespace
from celltide.privacy.suppression import suppress_status
from celltide.progress import track_progress
from celltide.status import read_status
from streams.jobs.feature import build_view
from streams.jobs.quality.daily_stats import compute_daily_quality
from streams.jobs.registry import REPORT_SECTIONS
from streams.outputs.report import charts, page
from streams.outputs.report.markup import render_table
from streams.outputs.report.section import Section

RECORD_COUNTER_LABELS = {
    "read": "Records read",
    "counted": "Counted",
    "duplicate": "Duplicates",
    "outside_window": "Outside these dates",
    "refused": "Refused",
}
REJECTION_LABELS = {
    "bad_avro": "Unreadable Avro message",
    "bad_protobuf": "Unreadable Protobuf message",
    "bad_row": "Malformed row",
    "bad_json": "Malformed JSON",
    "truncated": "The file ends in mid-row",
    "bad_time": "No readable time",
    "future_time": "Dated in the future",
    "bad_kind": "Unknown kind of record",
    "bad_direction": "Unknown direction",
    "bad_part": "Invalid part number",
    "bad_bytes": "Invalid data volume",
    "bad_duration": "Missing or impossible call duration",
    "missing_party": "No caller or recipient",
    "bad_id": "Invalid identifier",
    "missing_area": "A total with no area",
    "bad_total": "A total that is negative or not a number",
    "too_long": "A line or field that is too long",
    "ambiguous_date": "A date that can be read in two ways",
    "ambiguous_number": "A number that can be read in two ways",
    "bad_encoding": "Unreadable characters",
    "relative_time": "A time with no starting date",
    "rounded_number": "A phone number rounded by a spreadsheet",
}
MAX_LISTED_DAYS = 5


def build_report(namespace: Namespace) -> str:
    """Return the report on `namespace` as HTML."""
    status = read_status(namespace)
    if not status["dates"]:
        raise NoDataYet("There is nothing to report on yet. Run `celltide ingest` or a worker.")
    nonempty_dates = {day["date"] for day in status["days"] if day["counted"]}
    # The stored quality rows may be absent or stale, and their subscriber counts decide which days are shown.
    status = suppress_status(namespace, status | {"quality": list(compute_daily_quality(namespace).values())})
    date_range = "{first} to {last}, ".format_map(status["dates"]) if status["dates"] else ""
    subtitle = f"{date_range}{namespace.settings.timezone} time"
    section_count = sum(map(len, REPORT_SECTIONS.values()))
    sections = track_progress(_build_model_sections(namespace), "Studying", "sections", section_count)
    return page.render_page(subtitle, [_build_overview_section(status, nonempty_dates), *sections])


def _build_model_sections(namespace: Namespace) -> Iterator[Section]:
    for sections in REPORT_SECTIONS.values():
        view = build_view(namespace, sections.values())
        for section in sections.values():
            yield resolve_name(section.path)(namespace, view)


def _build_overview_section(status: dict[str, Any], nonempty_dates: set[str]) -> Section:
    """Describe the suppressed `status`. `nonempty_dates` also has the days that suppression omitted."""
    records = status["records"]
    facts = {label: f"{records[name]:,}" for name, label in RECORD_COUNTER_LABELS.items()}
    summary = "The records that the studies rest on. Each call, text or data session is counted once."
    section = Section("The data", summary, facts)
    if status["subscribers"]:
        section.facts["Phone numbers seen"] = f"{status['subscribers']:,}"
    phone_numbers = f" of {status['subscribers']:,} phone numbers" if status["subscribers"] else ""
    if records["counted"]:
        section.findings.append(f"The report rests on {records['counted']:,} records{phone_numbers}.")
    _add_daily_counts(section, status, nonempty_dates)
    if rejections := sorted(status["refusals"].items(), key=lambda item: -item[1]):
        rows = [
            (REJECTION_LABELS.get(name, name.replace("_", " ").capitalize()), count)
            for name, count in rejections
        ]
        caption = f"{records['refused'] / records['read']:.2%} of the records were refused as unusable."
        section.findings.append(caption)
        section.add_figure(
            "Refused records",
            f"{caption} None of them is in the studies.",
            render_table(["Reason", "Records"], rows),
        )
    return section


def _add_daily_counts(section: Section, status: dict[str, Any], nonempty_dates: set[str]) -> None:
    shown_counts = {
        date.fromisoformat(day["date"]): day["counted"] for day in status["days"] if day["counted"]
    }
    if len(shown_counts) < 2:
        return
    first, last = min(shown_counts), max(shown_counts)
    days = [first + timedelta(offset) for offset in range((last - first).days + 1)]
    empty_days = [day for day in days if day.isoformat() not in nonempty_dates]
    dates_with_gaps = {day["date"] for day in status["quality"] if day["gap_minutes"]}
    incomplete_days = [day for day in shown_counts if day.isoformat() in dates_with_gaps]
    problems = [
        f"{description} {_format_days(problem_days)}."
        for description, problem_days in (
            ("There are no records at all for", empty_days),
            ("Records are missing for part of", incomplete_days),
        )
        if problem_days
    ]
    section.findings += problems
    busiest = max(shown_counts, key=shown_counts.__getitem__)
    sentences = [
        *problems,
        f"The busiest day is {_format_days([busiest])}, with {shown_counts[busiest]:,} records.",
    ]
    if complete_days := [day for day in shown_counts if day not in (first, last, *incomplete_days)]:
        quietest = min(complete_days, key=shown_counts.__getitem__)
        sentences.append(
            f"The quietest day with no gap is {_format_days([quietest])}, with {shown_counts[quietest]:,}."
        )
    section.add_figure(
        "Records counted each day",
        " ".join([*sentences, "The first and last days may be partial."]),
        charts.render_bar_chart(
            [f"{day.day}\n{day:%b}" for day in days],
            {"Counted": [shown_counts.get(day, math.nan) for day in days]},
            category_label="Day",
            value_label="Records per day",
            notes={
                index: "no records" if day in empty_days else "too few to show"
                for index, day in enumerate(days)
                if day not in shown_counts
            },
        ),
    )


def _format_days(days: list[date]) -> str:
    text = ", ".join(f"{day:%a} {day.day} {day:%B}" for day in days[:MAX_LISTED_DAYS])
    return f"{text} and {len(days) - MAX_LISTED_DAYS} more" if len(days) > MAX_LISTED_DAYS else text
