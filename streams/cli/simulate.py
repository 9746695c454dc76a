"""`celltide simulate`: a synthetic city with known ground truth."""

from datetime import datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from celltide.errors import InvalidArgumentError, OutputError
from celltide.progress import show_progress

MAX_SUBSCRIBERS = 10_000_000


class RecordFormat(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def run_simulate(
    output_directory: Annotated[
        Path, typer.Argument(metavar="DIR", file_okay=False, help="Where to write the files.")
    ],
    subscribers: Annotated[
        int, typer.Option(min=2, max=MAX_SUBSCRIBERS, help="Clients, each with about eight records a day.")
    ] = 5000,
    days: Annotated[int, typer.Option(min=1, max=3660, help="Days of records.")] = 14,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same files.")] = 0,
    dirty: Annotated[
        bool,
        typer.Option(
            "--dirty",
            help="Inject faults: both legs, partial records, duplicates, bursts, late and malformed rows.",
        ),
    ] = False,
    start: Annotated[
        datetime | None,
        typer.Option(formats=["%Y-%m-%d"], show_default="2025-05-05", help="The first day, in Europe/Rome."),
    ] = None,
    format: Annotated[RecordFormat, typer.Option(help="The records' file format.")] = RecordFormat.CSV,
) -> None:
    """Write a simulated city: its records, its reference tables and the ground truth."""
    from streams.simulator.city import START, TIMEZONE, City
    from streams.simulator.files import write_city

    start_time = start.replace(tzinfo=START.tzinfo) if start else START
    if not 1971 <= start_time.year < 2080:
        raise InvalidArgumentError(f"--start {start_time:%Y-%m-%d} is outside the years 1971 to 2079.")
    try:
        with show_progress(f"Simulating {subscribers:,} subscribers"):
            city = City(subscribers, seed)
            record_count = write_city(city, output_directory, start_time, days, dirty, format)
    except OSError as error:
        raise OutputError(
            f"Cannot write the city to {output_directory}: {error.strerror or error}"
        ) from error
    typer.echo(
        f"Wrote {record_count:,} simulated records to {output_directory / f'cdr.{format}'}: "
        f"{subscribers:,} subscribers, {start_time:%Y-%m-%d} to "
        f"{start_time + timedelta(days - 1):%Y-%m-%d}, time zone {TIMEZONE}.",
        err=True,
    )
