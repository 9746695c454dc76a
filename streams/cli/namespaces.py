"""`celltide namespaces list`, `drop` and `copy`, and `celltide backup` and `restore`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from celltide.layout.model_summaries import read_model_summaries
from celltide.namespace import Namespace
from celltide.progress import show_progress
from celltide.settings import Settings
from celltide.store import is_redis_address
from streams.cli.refresh import refresh_and_print_summary

ModelsOption = Annotated[bool, typer.Option(help="Refit the models afterwards.")]
LIST_COLUMNS = ("name", "state", "workers", "subscribers", "records", "stream_time", "shards", "window_days")


def run_namespaces_list(
    settings: Settings, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """List the store's namespaces."""
    from streams.admin.namespaces import describe_namespaces

    summaries = describe_namespaces(settings)
    if as_json:
        return print(json.dumps(summaries, indent=2))
    rows = [list(LIST_COLUMNS)]
    for summary in summaries:
        summary["state"] = (
            "incomplete" if not summary["complete"] else "promoted" if summary["promoted"] else None
        )
        rows.append(["-" if summary[name] is None else str(summary[name]) for name in LIST_COLUMNS])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def run_namespaces_drop(
    settings: Settings,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The namespace to delete.")],
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is promoted, or no brokers are named for its topics.")
    ] = False,
) -> None:
    """Delete a namespace, with its history objects, its own Kafka topics and its consumer group."""
    from streams.admin.namespaces import drop_namespace

    print(*drop_namespace(settings, name, force), sep="\n")


def run_namespaces_copy(
    settings: Settings,
    source_name: Annotated[str, typer.Argument(metavar="FROM", help="The namespace to read.")],
    target_name: Annotated[str, typer.Argument(metavar="TO", help="The namespace to create.")],
    to_store: Annotated[
        str | None, typer.Option(envvar="CELLTIDE_TO_STORE", help="The copy's store.")
    ] = None,
    to_key: Annotated[
        str | None, typer.Option(envvar="CELLTIDE_TO_KEY", help="The copy's secret key.")
    ] = None,
    to_history: Annotated[str | None, typer.Option(help="The copy's history directory or bucket.")] = None,
    models: ModelsOption = True,
) -> None:
    """Rebuild a namespace from its stored history. --shards, --window-days and --weekend shape the copy."""
    from streams.admin.copy import copy_namespace
    from streams.admin.namespaces import open_namespace

    with show_progress(f"Copying {source_name} to {target_name}"):
        target = copy_namespace(settings, source_name, target_name, to_store, to_key, to_history)
    print(f"Copied {source_name} to {target_name}.")
    if not (to_key or settings.key) and is_redis_address(target.settings.store):
        print(f"To use it, set CELLTIDE_KEY to the content of {settings.store}.key.")
    if models and read_model_summaries(open_namespace(settings, source_name)):
        refresh_and_print_summary(target, cold=True)


def run_backup(
    settings: Settings, path: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")]
) -> None:
    """Write the namespace and its history to a file, as of one commit. Workers may keep running."""
    from streams.admin.backup import back_up_namespace

    with show_progress(f"Writing {path}"):
        back_up_namespace(namespace := Namespace.open(settings), path)
    print(
        f"Wrote {namespace.name} to {path} ({path.stat().st_size:,} bytes). It does not hold the secret key."
    )


def run_restore(
    settings: Settings,
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `celltide backup` wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the namespace if it exists.")] = False,
    erasures_from: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An audit log whose erasures apply too.")
    ] = None,
    models: ModelsOption = True,
) -> None:
    """Create a namespace from a backup, without the subscribers who have been erased since."""
    from streams.admin.restore import restore_backup

    with show_progress(f"Restoring {path}"):
        namespace, messages = restore_backup(settings, path, force, erasures_from or ())
    print(*messages, sep="\n")
    if not settings.key and not Path(settings.store + ".key").expanduser().exists():
        print("A backup does not hold the secret key. To use the namespace, set CELLTIDE_KEY to its key.")
    if models and read_model_summaries(namespace):
        refresh_and_print_summary(namespace, cold=True)
