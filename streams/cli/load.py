"""`celltide load`."""

from typing import Annotated

import typer

from celltide.errors import InvalidArgumentError
from celltide.settings import Settings
from streams.admin import commands

TABLE_NAMES_HELP = (
    "cells, grid, geography, events, labels, ratings, customers, pyramid, survey, homes,"
    " speeds, posts, series or interactions"
)

TABLES_WITHOUT_REFRESH = ("customers", "homes", "posts", "series")


def run_load(
    settings: Settings,
    table: Annotated[str, typer.Argument(help=f"One of {TABLE_NAMES_HELP}.")],
    files: Annotated[
        list[str], typer.Argument(help="CSV, JSON Lines, Parquet or Excel; GeoJSON for a grid or geography.")
    ],
    format: Annotated[
        str, typer.Option(help="The format of this table, independent of the records' format.")
    ] = "native",
    name: Annotated[
        str | None, typer.Option(help="The name of a geography, for --geography in queries and exports.")
    ] = None,
) -> None:
    """Load a reference table, replacing the previous version. Running workers reload it."""
    from streams.sources.files import expand_paths

    if (table == "geography") != (name is not None):
        raise InvalidArgumentError("`load geography` needs --name, and no other table takes it.")
    paths = expand_paths(files)
    with commands.open_writer(settings.model_copy(update={"format": format}), create=True) as namespace:
        row_count, messages = commands.load_sources(namespace, table, paths, name)
        if table not in TABLES_WITHOUT_REFRESH and commands.has_idle_models(namespace):
            messages.append("The models use it from the next `celltide refresh` or `celltide ingest`.")
    for message in messages:
        typer.echo(message, err=True)
    typer.echo(f"Loaded {name or table}: {row_count:,} row{'' if row_count == 1 else 's'}.")
