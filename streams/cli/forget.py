"""`celltide forget`."""

from typing import Annotated

import typer

from celltide.progress import show_progress
from celltide.settings import Settings


def run_forget(
    settings: Settings,
    identifiers: Annotated[
        list[str], typer.Argument(metavar="ID...", help="The subscribers' numbers, or pseudonyms.")
    ],
) -> None:
    """Erase subscribers from every namespace, and drop their future records."""
    from streams.admin import forget

    with show_progress("Erasing"):
        for line in forget.forget_subscribers(settings, identifiers):
            print(line, flush=True)
