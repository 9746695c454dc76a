"""The bundles that one run stores, and the two steps that store them: summarize each shard, then count."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import polars as pl

from celltide.layout import mobility
from celltide.local_calendar import LocalCalendar
from celltide.mobility import MobilityRequest
from celltide.namespace import Namespace
from celltide.privacy.mobility import RULES_VERSION
from celltide.store import Transaction
from streams.jobs.mobility.bundles import Bundle
from streams.jobs.mobility.merging import ShardMerger
from streams.jobs.mobility.periods import Period, Task, join_tasks
from streams.jobs.mobility.releases import PeriodEncoder
from streams.jobs.mobility.summaries import iter_summaries

COMMIT_BYTES = 2 << 20


class PlannedPeriod(NamedTuple):
    """The period `id`, whose summaries serve `task`, and those of its `bundles` that are to be stored.

    The task covers the bundles that are up to date too, so that one summary serves any later revision.
    """

    id: str
    task: Task
    bundles: list[Bundle]


class Plan(NamedTuple):
    """The `periods` to store for `geographies`, at `reference_version`. A `survey_version` adds weights."""

    periods: list[PlannedPeriod]
    geographies: list[str]
    reference_version: str
    survey_version: str | None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Plan:
        """Restore the tuples that JSON turned into the lists `fields`."""

        def decode_task(period: list[int], tables: list[str], input_start_s: int) -> Task:
            return Task(Period(*period), tables, input_start_s)

        periods = [
            PlannedPeriod(
                period_id,
                decode_task(*task),
                [Bundle(kind, group, version, decode_task(*task)) for kind, group, version, task in bundles],
            )
            for period_id, task, bundles in fields[0]
        ]
        return cls(periods, *fields[1:])

    @property
    def request(self) -> MobilityRequest:
        """The options of the stored tables."""
        return MobilityRequest("presence", weighted=self.survey_version is not None)

    def summarize_shard(self, namespace: Namespace, shard_id: int) -> Iterator[tuple[int, bytes]]:
        """Yield the index of each of `periods`, and its summary for `shard_id` in `namespace`."""
        tasks = [period.task for period in self.periods]
        return iter_summaries(namespace, shard_id, tasks, self.geographies, self.request)

    def write_bundles(
        self,
        namespace: Namespace,
        read_summaries: Callable[[int], Iterable[bytes]],
        first_day: int,
        writer: BatchWriter,
    ) -> None:
        """Count the bundles in `namespace`, and store each atomically through `writer`.

        `read_summaries` takes a period's index, and returns every shard's summary. A bundle that reads a day
        before `first_day` expired while the shards were summarized, and is left as it was.
        """
        merger = ShardMerger(namespace, read_summaries, self.geographies, self.request)
        area_types = {name: pl.Enum(area_names) for name, area_names in merger.area_names.items()}
        calendar = LocalCalendar(namespace.settings.timezone)
        for index, period in enumerate(self.periods):
            bundles = [bundle for bundle in period.bundles if bundle.task.list_days(calendar)[0] >= first_day]
            if not bundles:
                continue
            task = join_tasks([bundle.task for bundle in bundles])
            encoder = PeriodEncoder(namespace, bundles[0], area_types)
            counted = merger.sum_counts(index, task, encoder.list_required_keys())
            tables = merger.publish_tables(counted, task)
            encoded = encoder.encode_tables(tables, counted, merger.get_cell_areas(task))
            for bundle in bundles:
                files, totals = {}, {}
                for table_id in product(bundle.task.tables, area_types):
                    for field, (file, total) in encoded[table_id].items():
                        files[field], totals[field] = file, total
                info = mobility.BundleInfo(
                    bundle.data_version, self.reference_version, self.survey_version, totals, RULES_VERSION
                )
                transaction = writer.reserve_bytes(sum(map(len, files.values())))
                mobility.write_bundle(namespace, transaction, bundle.id, info, files)
        writer.commit()


class BatchWriter:
    """Commits to `namespace` about `COMMIT_BYTES` at a time, under the preconditions of `guard`."""

    def __init__(self, namespace: Namespace, guard: Transaction) -> None:
        self._store, self._preconditions = namespace.store, list(guard.preconditions)
        self._transaction, self._byte_count = Transaction(), 0

    def reserve_bytes(self, byte_count: int) -> Transaction:
        """Return the transaction for a write of `byte_count` bytes."""
        if self._byte_count + byte_count > COMMIT_BYTES:
            self.commit()
        self._byte_count += byte_count
        return self._transaction

    def commit(self) -> None:
        """Commit the pending writes."""
        if self._transaction.operations:
            self._transaction.preconditions += self._preconditions
            self._store.commit(self._transaction)
            self._transaction, self._byte_count = Transaction(), 0


def build_period_id(bundle: Bundle) -> str:
    """Return the `PlannedPeriod.id` of `bundle`."""
    return f"{bundle.kind}:{bundle.task.period.start_s}"


def plan_periods(bundles: Iterable[Bundle], is_due: Callable[[Bundle], bool]) -> list[PlannedPeriod]:
    """Group `bundles` by period, and return the periods that have one for which `is_due` is true."""
    bundles_by_period = defaultdict(list)
    for bundle in bundles:
        bundles_by_period[build_period_id(bundle)].append(bundle)
    return [
        PlannedPeriod(period_id, join_tasks([bundle.task for bundle in members]), due_bundles)
        for period_id, members in bundles_by_period.items()
        if (due_bundles := list(filter(is_due, members)))
    ]
