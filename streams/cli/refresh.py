"""`celltide refresh`."""

import sys
from typing import Annotated

import typer

from celltide.namespace import Namespace
from celltide.settings import Settings
from streams.admin import commands
from streams.cli.status import describe_models


def run_refresh(
    settings: Settings,
    cold: Annotated[bool, typer.Option("--cold", help="Fit without a warm start.")] = False,
) -> None:
    """Refresh the models now. Beside running workers, their model service does it."""
    with commands.open_writer(settings) as namespace:
        print(describe_models(commands.refresh_namespace(namespace, cold)), file=sys.stderr)


def refresh_and_print_summary(namespace: Namespace, cold: bool, may_defer: bool = False) -> None:
    """Call `run_models` with `namespace`, `cold` and `may_defer`, and print the models' status."""
    print(describe_models(commands.run_models(namespace, cold, may_defer)), file=sys.stderr)
