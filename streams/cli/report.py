"""`celltide report`: the four papers' studies, on the user's data."""

from pathlib import Path
from typing import Annotated

import typer

from celltide.errors import OutputError
from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings


def run_report(
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML file with the papers' studies on your data."""
    from streams.jobs import report

    if not output.absolute().parent.is_dir():
        raise OutputError(f"There is no directory {output.parent} to write the report in.")
    with show_progress(f"Writing {output}"):
        html = report.build_report(Namespace.open(settings))
    output.write_text(html, "utf-8")
    typer.echo(f"Wrote {output}.", err=True)
