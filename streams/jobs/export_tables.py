"""Running a registered export."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from celltide.errors import InvalidArgumentError
from celltide.layout import job_errors
from celltide.layout.erasure import read_erased_pseudonyms
from celltide.mobility import DEFAULT_HOME_DAYS, DEFAULT_MIN_ACTIVE_DAYS, DEFAULT_SUBSET_DAYS
from celltide.namespace import Namespace
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.progress import count_progress
from celltide.settings import Settings
from streams.jobs.registry import EXPORTS

if TYPE_CHECKING:
    import polars as pl

_FLAG_NAMES = {"start": "from", "end": "to"}


@dataclass(frozen=True)
class ExportOptions:
    """The options of `celltide export`. `start` and `end` are unparsed; see `celltide.time_arguments`."""

    top: int = 5
    on_net: bool = False
    q: float | None = None
    start: str | None = None
    end: str | None = None
    geography: str | None = None
    metric: str = "activity"
    groupby: str = "week"
    brief: bool = False
    period: str = "day"
    hours: str | None = None
    diagonal: bool = True
    home_rule: str = "last"
    tie_break: str = "later"
    home_days: int = DEFAULT_HOME_DAYS
    subset: str = "all"
    subset_days: int = DEFAULT_SUBSET_DAYS
    min_active_days: int = DEFAULT_MIN_ACTIVE_DAYS
    threshold: int = SUPPRESSION_THRESHOLD
    weighted: bool = False
    statistic: str = "mean"
    aggregate_scope: bool = False


def iter_export_frames(namespace: Namespace, table: str, options: ExportOptions) -> Iterator[pl.DataFrame]:
    """Return the rows of `table` in `namespace`, in at least one frame, without erased subscribers.

    `options` is passed to the export function, and one that it would ignore is rejected. A failure of the
    table's job is reported on standard error.
    """
    from streams.outputs.export_writer import exclude_subscribers

    export = EXPORTS[table]
    _validate_arguments(table, options)
    for line in job_errors.describe_errors(job_errors.read_errors(namespace), [export.job_name or ""]):
        print(line, file=sys.stderr)
    result = resolve_name(export.path)(namespace, options)
    frames, erased = result if isinstance(result, Iterator) else [result], read_erased_pseudonyms(namespace)
    return (exclude_subscribers(frame, erased) for frame in frames)


def iter_formatted_frames(
    settings: Settings, table: str, options: ExportOptions, reveal: bool
) -> Iterator[pl.DataFrame]:
    """Yield `iter_export_frames` for the namespace of `settings`, with subscribers as text.

    `reveal` gives their real numbers, and is audited.
    """
    from streams.outputs.export_writer import format_subscriber_ids

    _validate_arguments(table, options)
    namespace, row_count = Namespace.open(settings), 0
    with closing(namespace.store), count_progress("Written", None, "rows") as set_row_count:
        for frame in iter_export_frames(namespace, table, options):
            yield format_subscriber_ids(namespace, frame, f"export {table}" if reveal else None)
            set_row_count(row_count := row_count + frame.height)


def _validate_arguments(table: str, options: ExportOptions) -> None:
    if table not in EXPORTS:
        raise InvalidArgumentError(f"There is no table {table!r}. Choose from: {', '.join(EXPORTS)}.")
    if options.top < 1:
        raise InvalidArgumentError(f"top={options.top} must be at least 1.")
    for field in fields(options):
        if getattr(options, field.name) != field.default and field.name not in EXPORTS[table].options:
            flag = _FLAG_NAMES.get(field.name, field.name.replace("_", "-"))
            tables = ", ".join(name for name, export in EXPORTS.items() if field.name in export.options)
            raise InvalidArgumentError(f"--{flag} does not apply to the table {table}, only to: {tables}.")
