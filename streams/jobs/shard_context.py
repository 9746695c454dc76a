"""What the steps of a `ShardJob` are given."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from celltide.layout.keyspace import Keyspace
from celltide.layout.model_state import ModelState
from celltide.namespace import Namespace
from celltide.store.serialization import deserialize_arrays
from streams.engine.aggregates import ShardAggregates
from streams.engine.window import RetentionWindow
from streams.storage.snapshot import ShardManifest, ShardSnapshot, restore_aggregates
from streams.views.customers import read_customers
from streams.views.day_summaries import DaySummaries
from streams.views.shard_events import ShardEvents

Arrays = dict[str, np.ndarray]


def read_saved_state(
    namespace: Namespace, job_name: str, shard_id: int, names: tuple[str, ...] | None = None
) -> Arrays | None:
    """Return the arrays `names` that the job `job_name` of `namespace` saved for `shard_id`, if any.

    By default, that is all of them.
    """
    payload = ModelState(namespace, job_name).read_shard_state(shard_id)
    return deserialize_arrays(payload, names) if payload else None


class ShardData:
    """What is stored of `shard_id` in `namespace`, decoded once for all the jobs that run on it together.

    It is read on first use, so it is at least as new as `manifest`. The jobs must not modify it.
    """

    def __init__(self, namespace: Namespace, shard_id: int, manifest: ShardManifest) -> None:
        self.namespace, self.shard_id, self.manifest = namespace, shard_id, manifest
        days = sorted(day for day in manifest.row_counts_by_day if day in manifest.window)
        self.day_versions = {day: manifest.day_versions.get(day, 0) for day in days}

    @cached_property
    def aggregates(self) -> ShardAggregates:
        """The shard's sums by subscriber and edge. Its ids are unrelated to those of `ShardEvents`."""
        return restore_aggregates(self.namespace, ShardSnapshot(self.namespace, self.shard_id))[0]

    @cached_property
    def publishable_nodes(self) -> np.ndarray:
        """The node ids in `aggregates` of the clients who have not opted out, in order of pseudonym."""
        pseudonyms = self.aggregates.subscribers.keys
        counters = self.aggregates.counters[: len(pseudonyms)]
        nodes = np.flatnonzero(read_customers(self.namespace).is_publishable(pseudonyms, counters))
        return nodes[np.argsort(pseudonyms[nodes])]

    @cached_property
    def day_summaries(self) -> DaySummaries:
        """The summaries of the days that any of the jobs has scanned."""
        return DaySummaries(self.aggregates)

    def summarize_days(self, days: Collection[int]) -> DaySummaries:
        """Return `day_summaries`, after scanning those of the local `days` that it lacks."""
        summaries = self.day_summaries
        if missing_days := set(days) - summaries.stats_by_day.keys():
            for _ in summaries.scan_days(ShardEvents(self.namespace, self.shard_id, missing_days)):
                pass
        return summaries


@dataclass
class ShardContext:
    """One run of the job `job_name` on the shard `shard_id`, which holds `pseudonym % shards == shard_id`.

    Days are local, sorted and within `window`. `changed_days` have other rows than at the last run, and
    `expired_days` have left the window since. In a new generation all `days` are changed, and nothing is
    saved. `output` stands for the namespace in the layout's writers, and redirects the job's `staged_keys`.

    `can_defer` is set after a small ingest. A job may then leave changes to a later run, and sets
    `has_deferred`. That run's `changed_days` and `expired_days` do not repeat this one's.
    """

    namespace: Namespace
    job_name: str
    shard_id: int
    window: RetentionWindow
    parameters: Any  # the result of `ShardJob.fit`
    output: Keyspace
    is_new_generation: bool
    days: list[int]
    changed_days: list[int]
    expired_days: list[int]
    data: ShardData
    can_defer: bool = False
    has_deferred: bool = False
    new_state: Arrays | None = None  # assign to replace the saved state, atomically with the run's progress

    @cached_property
    def saved_state(self) -> Arrays | None:
        """The last `new_state` of this generation, if any."""
        return (
            None if self.is_new_generation else read_saved_state(self.namespace, self.job_name, self.shard_id)
        )

    @property
    def publishable_subscribers(self) -> np.ndarray:
        """The sorted pseudonyms of the clients who have not opted out."""
        return self.data.aggregates.subscribers.keys[self.data.publishable_nodes]

    def save_state_if_changed(self, state: Arrays) -> bool:
        """Make `state` the `new_state` unless it equals `saved_state`, and return whether it differs."""
        saved = self.saved_state
        if (
            saved is None
            or saved.keys() != state.keys()
            or not all(np.array_equal(saved[name], state[name]) for name in state)
        ):
            self.new_state = state
        return self.new_state is not None

    def read_events(self, days: Iterable[int]) -> ShardEvents:
        """Return the shard's events on `days`, as of one commit."""
        return ShardEvents(self.namespace, self.shard_id, list(days))


@dataclass(frozen=True)
class MergeContext:
    """Every shard's last run of the job `job_name`. `summaries` is indexed by shard id.

    `changed_shard_ids` returned a summary since the last merge. In a new generation, that is all of them.
    """

    namespace: Namespace
    job_name: str
    parameters: Any
    is_new_generation: bool
    summaries: list[dict[str, Any]]
    changed_shard_ids: list[int]

    def iter_states(self) -> Iterator[Arrays]:
        """Yield the saved state of each shard that has one, in order of shard id."""
        for shard_id in range(len(self.summaries)):
            if (state := read_saved_state(self.namespace, self.job_name, shard_id)) is not None:
                yield state

    def sum_counts(self, name: str, changed_only: bool = False) -> int:
        """Sum the field `name` over all `summaries`, or with `changed_only` over `changed_shard_ids`."""
        shard_ids = self.changed_shard_ids if changed_only else range(len(self.summaries))
        return sum(self.summaries[shard_id].get(name, 0) for shard_id in shard_ids)
