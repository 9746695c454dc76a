"""The engine in process, on data frames. `celltide` imports this module on first use.

Each function takes settings as keywords, which override `CELLTIDE_*` and then `celltide.toml`.
"""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from celltide.errors import InvalidArgumentError
from celltide.settings import Settings, load_settings
from celltide.shadowing import require_unshadowed


def ingest_records(frame: Any, *, confirm_jump: bool = False, **settings: Any) -> pl.DataFrame:
    """Count the records or grid totals in `frame`, a pandas, Polars or Arrow table, as `ingest` does a file.

    Return one row of record counts by outcome, and warn if any is rejected. The models are not refreshed.
    `confirm_jump` accepts records so far ahead that most stored ones expire.
    """
    require_unshadowed("models", "streams")
    from streams.admin import commands
    from streams.sources.formats.frames import FrameSource

    source = FrameSource.from_frame(frame)
    with commands.open_writer(_load_keywords(settings), create=True) as namespace:
        summary = commands.ingest_sources(namespace, [source], confirm_jump)
    if summary["totals_conflicts"]:
        warnings.warn(summary["totals_conflicts"], stacklevel=2)
    if reasons := ", ".join(f"{reason} {count:,}" for reason, count in summary["refusals"].items()):
        warnings.warn(f"Rejected records: {reasons}. See `celltide deadletters list`.", stacklevel=2)
    return pl.DataFrame([summary["records"] | {"skipped": summary["records"].get("skipped", 0)}])


def load_table(name: str, frame: Any, *, geography: str | None = None, **settings: Any) -> pl.DataFrame:
    """Replace the reference table `name` with `frame`, as `load` does. Return one row, with its row count.

    For `grid` and `geography`, `frame` is a GeoJSON dictionary or has `__geo_interface__`, and the keyword
    `geography` names the latter. The setting `format` applies only if it is passed here.
    """
    require_unshadowed("models", "streams")
    from streams.admin import commands

    if (name == "geography") != (geography is not None):
        raise InvalidArgumentError("The table geography needs geography=NAME, and no other table takes it.")
    with (
        _open_table_source(name, frame) as source,
        commands.open_writer(_load_keywords({"format": "native"} | settings), create=True) as namespace,
    ):
        row_count, messages = commands.load_sources(namespace, name, [source], geography)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return pl.DataFrame({"table": geography or name, "rows": row_count})


def refresh_models(*, cold: bool = False, **settings: Any) -> pl.DataFrame:
    """Update every model, without a warm start if `cold`. Return each `job` and its `summary`, as JSON."""
    require_unshadowed("models", "streams")
    from streams.admin import commands

    with commands.open_writer(_load_keywords(settings)) as namespace:
        summaries = commands.refresh_namespace(namespace, cold)
    rows = [(job, json.dumps(summary)) for job, summary in sorted(summaries.items())]
    return pl.DataFrame(rows, {"job": pl.String, "summary": pl.String}, orient="row")


def export_table(name: str, *, reveal: bool = False, **options: Any) -> pl.DataFrame:
    """Return the table `name` of `celltide export`. `reveal` gives real numbers, and is audited.

    `options` holds settings, and that command's options, with `start` and `end` for `--from` and `--to`.
    """
    require_unshadowed("models", "streams")
    from streams.jobs.export_tables import ExportOptions, iter_formatted_frames

    option_names = {field.name for field in fields(ExportOptions)} & options.keys()
    export_options = ExportOptions(**{key: options.pop(key) for key in option_names})
    return pl.concat(iter_formatted_frames(_load_keywords(options), name, export_options, reveal))


def _load_keywords(keywords: dict[str, Any]) -> Settings:
    if unknown_names := keywords.keys() - {"config", *Settings.model_fields}:
        raise InvalidArgumentError(f"There is no setting or option {min(unknown_names)!r}.")
    flags: dict[str, Any] = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
    }
    return load_settings(**flags)


@contextmanager
def _open_table_source(name: str, frame: Any) -> Iterator[Path]:
    from streams.sources.formats.frames import FrameSource

    if name not in ("grid", "geography"):
        yield FrameSource.from_frame(frame)
    elif isinstance(document := getattr(frame, "__geo_interface__", frame), dict):
        with TemporaryDirectory() as directory:
            path = Path(directory, "frame.geojson")
            path.write_text(json.dumps(document, default=str))
            yield path
    else:
        raise InvalidArgumentError(
            f"The table {name} takes a GeoDataFrame or a GeoJSON dictionary, not {type(frame).__name__}."
        )
