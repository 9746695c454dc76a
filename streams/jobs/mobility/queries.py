"""Answering a `MobilityRequest`: from the stored tables where they apply, and otherwise from history."""

import math
import time
from typing import NamedTuple

import polars as pl

from celltide.errors import InvalidArgumentError, NoDataYet
from celltide.layout import clock, mobility
from celltide.layout.geographies import list_geography_names
from celltide.local_calendar import LocalCalendar
from celltide.mobility import INDICATOR_TABLE, METRIC_CHOICES, MobilityRequest
from celltide.namespace import Namespace
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD, SuppressedError
from celltide.privacy.mobility_release import PublishedTable
from celltide.progress import track_progress
from celltide.time_arguments import parse_time, resolve_now
from models.indicators.columns import list_matching_columns
from streams.jobs.mobility.bundles import DEFERRED_GROUP, STORED_TABLES, read_reference_version
from streams.jobs.mobility.cell_locations import list_stored_geographies
from streams.jobs.mobility.merging import ShardMerger, build_schema
from streams.jobs.mobility.periods import Period, Task, build_task, find_lookback_range, list_periods
from streams.jobs.mobility.releases import read_aggregate_scope_table
from streams.jobs.mobility.summaries import iter_summaries
from streams.jobs.mobility.weights import read_survey_version
from streams.storage import reference_tables
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_window

# The options that change who is counted where. Stored tables have their defaults.
COUNTING_OPTIONS = ("hours", "home_rule", "tie_break", "home_days", "subset", "metric", "statistic")
POSITION_METRICS = ("distance_km", "radius_of_gyration")


class PeriodResult(NamedTuple):
    """The `table` of the period that begins at the epoch time `start_s`."""

    start_s: int
    table: PublishedTable
    is_complete: bool
    is_stored: bool


class MobilityQuery:
    """The answer to `request` in `namespace`. The constructor raises for a request that has none."""

    def __init__(self, namespace: Namespace, request: MobilityRequest) -> None:
        self._namespace, self._request = namespace, request
        self._calendar, self._window = LocalCalendar(namespace.settings.timezone), read_window(namespace)
        self._group = _find_stored_group(request)
        self._is_stored_only = request.stored_only or request.aggregate_scope
        self._check_request()
        manifests = read_manifests(namespace)
        self._days = sorted(
            {day for shard in manifests for day in shard.row_counts_by_day if day in self._window}
        )

    def _check_request(self) -> None:
        namespace, request = self._namespace, self._request
        if request.geography not in (names := list_geography_names(namespace)):
            raise InvalidArgumentError(
                f"There is no geography {request.geography!r}. Choose from {', '.join(names)}."
            )
        if request.counted_table == INDICATOR_TABLE:
            _check_indicator_name(request.metric)
        if request.aggregate_scope and request.weighted:
            raise SuppressedError(
                "weighted needs the subscriber scope, since a count and its corrected value together give the"
                " size of each survey group in the area."
            )
        if request.aggregate_scope and self._group == DEFERRED_GROUP:
            raise SuppressedError(
                f"{request.table} with period={request.period} needs the subscriber scope, since it can"
                " differ from another period's by one subscriber."
            )
        if self._is_stored_only and not self._group:
            raise SuppressedError(
                "This request is not for a stored table. It would be computed on demand, which needs the"
                " subscriber scope, since two such answers can differ by one subscriber."
            )
        needs_positions = request.table == "distance" or request.metric.startswith(POSITION_METRICS)
        if needs_positions and "cells" not in reference_tables.read_table_versions(namespace):
            raise NoDataYet("Distances need the cells' positions. Run `celltide load cells FILE`.")
        if request.weighted and not read_survey_version(namespace):
            raise NoDataYet(
                "weighted needs a survey that is matched to subscribers with homes. Run"
                " `celltide load survey FILE`, then `celltide refresh`."
            )

    def list_tasks(self) -> list[tuple[Task, bool]]:
        """Return a task for each period in the request's range, and whether the range covers it whole."""
        request, calendar = self._request, self._calendar
        timezone, now_s = (
            self._namespace.settings.timezone,
            resolve_now(self._window.stream_time, time.time()),
        )
        start_s, end_s = (
            None if value is None else math.ceil(parse_time(value, timezone, now_s, name))
            for name, value in (("from", request.start), ("to", request.end))
        )
        if start_s is not None and end_s is not None and start_s >= end_s:
            raise InvalidArgumentError(f"from={request.start} must precede to={request.end}.")
        if request.period != "all":
            stored_starts_s = (
                mobility.list_period_starts(self._namespace, request.period, self._group)
                if self._group
                else []
            )
            periods = list_periods(
                calendar, request.period, {*self._days, *map(calendar.get_day, stored_starts_s)}
            )
        elif self._days:
            start_s = calendar.get_day_start(self._days[0]) if start_s is None else start_s
            end_s = calendar.get_day_start(self._days[-1] + 1) if end_s is None else end_s
            periods = [Period(start_s, start_s, end_s, 2 * start_s - end_s)]
        else:
            periods = []
        tasks = []
        for period in periods:
            clipped = period._replace(
                start_s=max(period.start_s, start_s or 0),
                end_s=period.end_s if end_s is None else min(period.end_s, end_s),
            )
            if clipped.start_s < clipped.end_s:
                task = build_task(
                    calendar, clipped, [request.counted_table], request.home_days, request.metric
                )
                if request.subset != "all":
                    subset_start_s = find_lookback_range(calendar, clipped, request.subset_days)[0]
                    task = task._replace(input_start_s=min(task.input_start_s, subset_start_s))
                tasks.append((task, clipped == period))
        return tasks

    def list_results(self) -> list[PeriodResult]:
        """Return the result of each period that is stored or has records in the window, in order."""
        request, calendar, tasks = self._request, self._calendar, self.list_tasks()
        reference_version, watermark_s = (
            read_reference_version(self._namespace),
            clock.read_watermark(self._namespace),
        )
        results, pending_tasks = {}, []
        for task, is_whole in tasks:
            start_s = task.period.calendar_start_s
            can_recompute = task.list_days(calendar)[0] in self._window and not self._is_stored_only
            if is_whole and (
                table := self._read_stored_table(start_s, reference_version if can_recompute else None)
            ):
                results[start_s] = PeriodResult(start_s, table, self._has_lookback(task), is_stored=True)
            elif (
                not self._is_stored_only and calendar.get_day(task.period.end_s - 1) >= self._window.first_day
            ):
                is_closed = is_whole and can_recompute and task.period.end_s <= watermark_s
                pending_tasks.append((task, is_closed and self._has_lookback(task)))
        if pending_tasks:
            merger = self.count_shards([task for task, _ in pending_tasks])
            for index, (task, is_complete) in enumerate(pending_tasks):
                tables = merger.publish_tables(merger.sum_counts(index, task, required_keys={}), task)
                table, start_s = (
                    tables[request.counted_table, request.geography],
                    task.period.calendar_start_s,
                )
                results[start_s] = PeriodResult(start_s, table, is_complete, is_stored=False)
        return [self._filter_diagonal(results[start_s]) for start_s in sorted(results)]

    def _filter_diagonal(self, result: PeriodResult) -> PeriodResult:
        if self._request.diagonal:
            return result
        rows = result.table.rows.filter(pl.col("origin") != pl.col("destination"))
        return result._replace(table=PublishedTable(rows, result.table.total))

    def _has_lookback(self, task: Task) -> bool:
        """Return False if `task` compares its period with earlier days, and none has a record."""
        first_day, period_day = map(self._calendar.get_day, (task.input_start_s, task.period.start_s))
        if first_day == period_day or first_day not in self._window:
            return True
        return any(first_day <= day < period_day for day in self._days)

    def count_shards(self, tasks: list[Task]) -> ShardMerger:
        """Summarize `tasks` a shard at a time, in every geography that the stored tables are judged in."""
        namespace, request = self._namespace, self._request
        names = list(dict.fromkeys([*list_stored_geographies(namespace), request.geography]))
        shard_ids = track_progress(range(namespace.settings.shards), "Counting", "shards")
        shards = [dict(iter_summaries(namespace, shard_id, tasks, names, request)) for shard_id in shard_ids]
        return ShardMerger(namespace, lambda index: [shard[index] for shard in shards], names, request)

    def _read_stored_table(self, start_s: int, required_version: str | None) -> PublishedTable | None:
        """With `required_version`, the period can be recomputed, so only an exact match is returned."""
        request = self._request
        if not self._group:
            return None
        if request.aggregate_scope:
            table = read_aggregate_scope_table(
                self._namespace, request.period, self._group, start_s, request.table, request.geography
            )
            return table and _raise_threshold(table, request.threshold)
        field = mobility.build_table_field(request.table, request.geography)
        bundle_id = mobility.build_bundle_id(request.period, self._group, start_s)
        if not (stored := mobility.read_table(self._namespace, bundle_id, field)):
            return None
        info, arrow_file = stored
        is_exact = request.threshold == SUPPRESSION_THRESHOLD and (
            info.survey_version or not request.weighted
        )
        if required_version and not (is_exact and info.reference_version == required_version):
            return None
        rows, total = pl.read_ipc(arrow_file), info.totals[field]
        if "corrected" not in rows:
            rows = rows.with_columns(corrected=pl.lit(None, pl.Float64))
        rows = rows.select(*build_schema(request.table, request.weighted))
        return _raise_threshold(PublishedTable(rows, total), request.threshold)


def _check_indicator_name(metric: str) -> None:
    """Raise `InvalidArgumentError` unless `metric` names exactly one column of the indicators."""
    if not (columns := list_matching_columns(metric)):
        raise InvalidArgumentError(f"metric={metric!r} is not one of {METRIC_CHOICES}")
    if len(columns) > 1:
        raise InvalidArgumentError(f"metric={metric!r} is ambiguous. Choose from {', '.join(columns)}.")


def _raise_threshold(table: PublishedTable, threshold: int) -> PublishedTable:
    """Return the stored `table` without the counts of `threshold` or less."""
    if threshold == SUPPRESSION_THRESHOLD:
        return table
    rows, total = table.rows.filter(pl.col("subscribers") > threshold), table.total or 0
    is_small = total <= threshold or 0 < total - rows["subscribers"].sum() <= threshold
    return PublishedTable(rows, None if is_small else total)


def _find_stored_group(request: MobilityRequest) -> str | None:
    """Return the group of stored tables that has the options of `request`, if any."""
    defaults = MobilityRequest(request.table)
    has_defaults = all(getattr(request, name) == getattr(defaults, name) for name in COUNTING_OPTIONS)
    if not has_defaults or request.geography == "zone":
        return None
    groups = STORED_TABLES.get(request.period, {})
    return next((group for group, tables in groups.items() if request.table in tables), None)
