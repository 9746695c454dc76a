"""`celltide export`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from celltide.errors import InvalidArgumentError
from celltide.mobility import (
    DEFAULT_HOME_DAYS,
    DEFAULT_MIN_ACTIVE_DAYS,
    DEFAULT_SUBSET_DAYS,
    METRIC_CHOICES,
)
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.progress import show_progress
from celltide.settings import Settings
from streams.cli.options import EndOption, GeographyOption, StartOption
from streams.jobs.export_tables import ExportOptions, iter_formatted_frames
from streams.jobs.registry import EXPORTS

METRIC_HELP = f"For forecasts: activity or bytes. For metric_by_area: {METRIC_CHOICES}"


def run_export(
    settings: Settings,
    table: Annotated[str, typer.Argument(help=f"One of: {', '.join(EXPORTS)}.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .csv, .parquet or .geojson file. By default, CSV on standard output."
        ),
    ] = None,
    reveal: Annotated[bool, typer.Option("--reveal", help="Show real numbers. This is audited.")] = False,
    top: Annotated[int, typer.Option(min=1, help="Friends for each subscriber.")] = 5,
    on_net: Annotated[
        bool, typer.Option("--on-net", help="For friends: only contacts who are clients.")
    ] = False,
    q: Annotated[
        float | None,
        typer.Option(
            "--q", help="For demographics: classify the most confident share q, in the pyramid's shares."
        ),
    ] = None,
    start: StartOption = None,
    end: EndOption = None,
    geography: GeographyOption = None,
    metric: Annotated[str, typer.Option(help=METRIC_HELP)] = "activity",
    period: Annotated[str, typer.Option(help="For mobility: hour, day, week, month or all.")] = "day",
    hours: Annotated[
        str | None, typer.Option(help="For mobility: local hours, such as 9-17 or 20-6.")
    ] = None,
    diagonal: Annotated[
        bool, typer.Option(help="For mobility: keep the rows whose origin is their destination.")
    ] = True,
    home_rule: Annotated[
        str, typer.Option(help="For mobility: a day's last area, or its commonest.")
    ] = "last",
    home_days: Annotated[
        int, typer.Option(help="For active_residents and visitors: the earlier days that decide homes.")
    ] = DEFAULT_HOME_DAYS,
    tie_break: Annotated[
        str, typer.Option(help="For mobility: the later or earlier area wins a tie.")
    ] = "later",
    subset: Annotated[str, typer.Option(help="For mobility: count all, active or new subscribers.")] = "all",
    subset_days: Annotated[
        int, typer.Option(help="The days before a period that decide --subset.")
    ] = DEFAULT_SUBSET_DAYS,
    min_active_days: Annotated[
        int, typer.Option(help="For --subset active: the minimum number of those days with an event.")
    ] = DEFAULT_MIN_ACTIVE_DAYS,
    threshold: Annotated[
        int, typer.Option(help="For mobility: withhold rows of this many subscribers or fewer.")
    ] = SUPPRESSION_THRESHOLD,
    weighted: Annotated[
        bool, typer.Option("--weighted", help="For mobility: correct for ownership bias.")
    ] = False,
    statistic: Annotated[str, typer.Option(help="For metric_by_area: mean, sum, median or std.")] = "mean",
    aggregate_scope: Annotated[
        bool, typer.Option("--aggregate-scope", help="For mobility: only what an aggregate token sees.")
    ] = False,
    groupby: Annotated[str, typer.Option(help="For indicators: day, week, month or all.")] = "week",
    brief: Annotated[
        bool, typer.Option("--brief", help="For indicators: no splits, and no statistics but mean and std.")
    ] = False,
) -> None:
    """Export a table."""
    from streams.outputs.export_writer import EXPORT_SUFFIXES, write_export

    if output and output.suffix.lower() not in EXPORT_SUFFIXES:
        raise InvalidArgumentError(
            f"Cannot tell the format of {output}. End its name in {', '.join(EXPORT_SUFFIXES)}."
        )
    options = ExportOptions(
        top=top,
        on_net=on_net,
        q=q,
        start=start,
        end=end,
        geography=geography,
        metric=metric,
        groupby=groupby,
        brief=brief,
        period=period,
        hours=hours,
        diagonal=diagonal,
        home_rule=home_rule,
        home_days=home_days,
        tie_break=tie_break,
        subset=subset,
        subset_days=subset_days,
        min_active_days=min_active_days,
        threshold=threshold,
        weighted=weighted,
        statistic=statistic,
        aggregate_scope=aggregate_scope,
    )
    # Rows on a terminal, or piped to one, would be interleaved with the progress bars.
    with show_progress(f"Exporting {table}") if output or sys.stdout.seekable() else nullcontext():
        write_export(iter_formatted_frames(settings, table, options, reveal), output)
