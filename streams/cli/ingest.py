"""`celltide ingest`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from celltide.settings import Settings
from streams.admin import commands
from streams.cli.refresh import refresh_and_print_summary
from streams.cli.status import describe_records
from streams.runtime.allocator import configure_allocators

ConfirmJumpOption = Annotated[
    bool,
    typer.Option(
        "--confirm-jump", help="Accept records far ahead of stream time, and expire the older ones."
    ),
]


def run_ingest(
    settings: Settings,
    files: Annotated[list[Path], typer.Argument(help="Files, directories or globs; - for standard input.")],
    models: Annotated[bool, typer.Option(help="Refresh the models afterwards.")] = True,
    confirm_jump: ConfirmJumpOption = False,
) -> None:
    """Read files of records or grid totals into the store, then refresh the models."""
    configure_allocators()
    from streams.sources.files import expand_paths

    paths = expand_paths(files)
    with commands.open_writer(settings, create=True) as namespace:
        summary = commands.ingest_sources(namespace, paths, confirm_jump)
        if summary["totals_conflicts"]:
            print(summary["totals_conflicts"], file=sys.stderr)
        try:
            if models:
                refresh_and_print_summary(namespace, cold=False, may_defer=True)
        finally:  # the records are counted even if a job fails
            print(describe_records(summary))
            if record_count := summary["from_workers"]:
                print(f"These counts include {record_count:,} records that the workers read meanwhile.")
