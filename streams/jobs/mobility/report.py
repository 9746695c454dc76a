"""The report's section on mobility, from the tables that the aggregate scope sees."""

import math
from datetime import date, timedelta

from celltide.layout import mobility
from celltide.layout.geographies import BUILT_IN_GEOGRAPHIES, DEFAULT_GEOGRAPHY, list_geography_names
from celltide.local_calendar import LocalCalendar, day_to_date
from celltide.mobility import MobilityRequest
from celltide.namespace import Namespace
from celltide.privacy.mobility_release import PublishedTable
from streams.jobs.mobility.queries import MobilityQuery
from streams.outputs.report import charts
from streams.outputs.report.markup import render_table
from streams.outputs.report.section import Section

MAX_DAYS, MAX_ROWS = 28, 8
# By table: the figure's title, its area columns, and the sentence on its largest row.
RANKINGS = {
    "presence": ("The busiest areas", ["Area"], "the busiest area was {}, with {:,} subscribers."),
    "trips": (
        "The commonest trips",
        ["From", "To"],
        "the commonest trip was from {} to {}, made by {:,} subscribers.",
    ),
}


def build_section(namespace: Namespace, view: object) -> Section:
    """Return the section on the last days that are stored in `namespace`. `view` is not read."""
    section = Section("Mobility", "Where subscribers were, and where they went. Small counts are withheld.")
    calendar = LocalCalendar(namespace.settings.timezone)
    starts_s = mobility.list_period_starts(namespace, "day", "counts")
    geography = [*list_geography_names(namespace)[len(BUILT_IN_GEOGRAPHIES) :], DEFAULT_GEOGRAPHY][0]

    def read_days(table: str, first_date: date) -> dict[date, PublishedTable]:
        request = MobilityRequest(table, str(first_date), geography=geography, aggregate_scope=True)
        results = MobilityQuery(namespace, request).list_results()
        return {day_to_date(calendar.get_day(result.start_s)): result.table for result in results}

    last_date = day_to_date(calendar.get_day(max(starts_s, default=0)))
    presence = read_days("presence", last_date - timedelta(MAX_DAYS - 1)) if starts_s else {}
    if last_date in presence:
        section.facts = {"Days stored": f"{len(starts_s):,}", "Geography": geography}
        _add_daily_totals(section, {day: table.total for day, table in presence.items() if table.total})
        for name in RANKINGS:
            _add_ranking(section, name, last_date, read_days(name, last_date)[last_date])
    if not section.figures:
        section.add_missing_input(
            "Mobility needs a closed day on which over 15 subscribers have records with cells.",
            "celltide ingest FILE",
        )
    return section


def _add_daily_totals(section: Section, totals: dict[date, int]) -> None:
    if len(totals) < 2:
        return
    days = [min(totals) + timedelta(offset) for offset in range((max(totals) - min(totals)).days + 1)]
    caption = (
        f"Between {min(totals.values()):,} and {max(totals.values()):,} subscribers were located in a day."
    )
    section.findings.append(caption)
    section.add_figure(
        "Subscribers located each day",
        caption,
        charts.render_bar_chart(
            [f"{day.day}\n{day:%b}" for day in days],
            {"Located": [totals.get(day, math.nan) for day in days]},
            category_label="Day",
            value_label="Subscribers",
        ),
        wide=True,
    )


def _add_ranking(section: Section, name: str, day: date, table: PublishedTable) -> None:
    title, header, sentence = RANKINGS[name]
    if rows := table.rows.sort("subscribers", descending=True, maintain_order=True).head(MAX_ROWS).rows():
        caption = f"Of those shown for {day:%A} {day.day} {day:%B}, {sentence.format(*rows[0])}"
        section.findings.append(caption)
        section.add_figure(title, caption, render_table([*header, "Subscribers"], rows, len(header)))
