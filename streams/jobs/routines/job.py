"""Keeps every subscriber's routine, home and workplace up to date.

The topics are refitted, and all subscribers folded in again, once a day of stream time. In between, only
subscribers whose counters changed are folded in. A small ingest leaves out those who changed little.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from celltide.layout import routines
from celltide.namespace import Namespace
from celltide.store import Transaction
from celltide.store.serialization import deserialize_arrays, serialize_arrays
from models.routines.bias import cap_sightings
from models.routines.model import RoutineModel
from models.routines.profiles import RoutineProfiles
from models.routines.sampler import MAX_SAMPLE_SUBSCRIBERS
from models.routines.topics import TimePatterns
from models.routines.visits import DAYS_PER_WEEK, Visits
from streams.engine.aggregates import EVENTS
from streams.jobs.feature import ShardJob
from streams.jobs.routines.visits import VisitLog, concatenate_visits
from streams.jobs.shard_context import MergeContext, ShardContext, ShardData
from streams.jobs.subscriber_digests import compare_digests, compute_digests
from streams.storage import reference_tables
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_histogram, read_window
from streams.views.shard_events import ShardEvents

BLOCK_SUBSCRIBERS = 500  # the fold-in takes about 40 kB for each
MAX_DEFERRED_CHANGE = 0.05  # of a subscriber's event count at their last fold-in
SAVED_COLUMNS = ("home", "work", "group")


def read_patterns(namespace: Namespace) -> TimePatterns | None:
    """Return the topics' time patterns stored in `namespace`, or None before the first fit."""
    if not (data := routines.read_patterns(namespace)[0]):
        return None
    arrays = deserialize_arrays(data)
    return TimePatterns(weekday=arrays["weekday"], hour=arrays["hour"])


class RoutinesJob(ShardJob):
    """Saves each published subscriber's digest and event count, and the `SAVED_COLUMNS` of their row."""

    staged_keys = (routines.KEY,)

    def get_model_version(self) -> Any:
        # The topics are also refitted when the event count doubles, as it does within a feed's first days.
        return (
            read_window(self.namespace).bounds,
            int(read_histogram(self.namespace)[1].sum()).bit_length(),
            reference_tables.read_table_versions(self.namespace).get("customers"),
        )

    def fit(self, transaction: Transaction, cold: bool) -> dict[str, Any]:
        model, sample = self._create_model(), self._read_sample()
        # Topics fitted on part of a week are not used for a warm start.
        is_warm = not cold and routines.read_patterns(self.namespace)[1]
        if len(sample.record_count):
            model.fit(sample.sort_by_content(), read_patterns(self.namespace) if is_warm else None)
        return {
            "patterns": {"weekday": model.patterns.weekday.tolist(), "hour": model.patterns.hour.tolist()},
            "has_full_week": len(np.unique(sample.weekday)) == DAYS_PER_WEEK,
        }

    def _create_model(self) -> RoutineModel:
        return RoutineModel(self.namespace.settings.weekend_days, routines.TOPIC_COUNT)

    def _read_sample(self) -> Visits:
        """The first shards' lowest pseudonyms are a random sample that stays the same from day to day."""
        parts, remaining_count = [], MAX_SAMPLE_SUBSCRIBERS
        for shard_id, manifest in enumerate(read_manifests(self.namespace)):
            data = ShardData(self.namespace, shard_id, manifest)
            nodes = data.publishable_nodes[:remaining_count]
            events = ShardEvents(self.namespace, shard_id, data.day_versions)
            rows_by_day = ((day, events.read_stored_rows(day)) for day in events.days)
            subscribers, event_counts = data.aggregates.subscribers.keys, data.aggregates.counters[:, EVENTS]
            visit_log = VisitLog(events, subscribers[nodes], event_counts[nodes], rows_by_day)
            parts.append(visit_log.build_visits(0, len(nodes)))
            if not (remaining_count := remaining_count - len(nodes)):
                break
        return concatenate_visits(parts)

    def refresh_shard(self, shard: ShardContext, transaction: Transaction) -> dict[str, Any] | None:
        subscribers, saved_state = shard.publishable_subscribers, shard.saved_state
        counters = shard.data.aggregates.counters.take(shard.data.publishable_nodes, axis=0)
        digests, event_counts = compute_digests(counters), counters[:, EVENTS]
        saved_indices, is_due, removed = compare_digests(saved_state, subscribers, digests)
        if shard.can_defer and saved_state:
            saved_counts = np.append(saved_state["event_counts"], 0)[saved_indices]
            is_deferred = is_due & (abs(event_counts - saved_counts) < MAX_DEFERRED_CHANGE * saved_counts)
            is_due, shard.has_deferred = is_due & ~is_deferred, bool(is_deferred.any())
        if not (is_due.any() or len(removed)):
            return None
        rows = np.empty(0, routines.get_row_dtype())
        if is_due.any():
            visit_log = _read_visit_log(
                shard, subscribers[is_due], event_counts[is_due], saved_indices[is_due]
            )
            rows = self._fold_in(shard, visit_log, int(is_due.sum()))
        routines.write_routines(shard.output, transaction, subscribers[is_due], rows)
        routines.delete_routines(shard.output, transaction, removed)
        shard.new_state = state = {"subscribers": subscribers}
        columns = {"digests": digests[is_due], "event_counts": event_counts[is_due]}
        for name, values in (columns | {name: rows[name] for name in SAVED_COLUMNS}).items():
            state[name] = np.zeros(len(subscribers), values.dtype)
            state[name][is_due] = values
            if saved_state:
                state[name][~is_due] = saved_state[name][saved_indices[~is_due]]
        homes, workplaces = (int(np.count_nonzero(state[name] >= 0)) for name in ("home", "work"))
        return {"folded_in": len(rows), "homes": homes, "workplaces": workplaces}

    def _fold_in(self, shard: ShardContext, visit_log: VisitLog, subscriber_count: int) -> NDArray:
        """Return the stored row of each subscriber of `visit_log`."""
        model, rows = self._create_model(), np.empty(subscriber_count, routines.get_row_dtype())
        patterns = shard.parameters["patterns"]
        model.patterns = TimePatterns(weekday=np.array(patterns["weekday"]), hour=np.array(patterns["hour"]))
        for start in range(0, len(rows), BLOCK_SUBSCRIBERS):
            end = min(start + BLOCK_SUBSCRIBERS, len(rows))
            _encode_profiles(model.predict(visit_log.build_visits(start, end)), rows[start:end])
        cells = np.setdiff1d([rows["home"], rows["work"]], -1)
        stored_ids = np.full(len(visit_log.cell_names) + 1, -1)
        stored_ids[cells] = routines.register_cells(self.namespace, visit_log.cell_names[cells].tolist())
        rows["home"], rows["work"] = stored_ids[rows["home"]], stored_ids[rows["work"]]
        return rows

    def merge(self, shards: MergeContext, transaction: Transaction) -> dict[str, Any]:
        if shards.is_new_generation:
            patterns = serialize_arrays(shards.parameters["patterns"])
            routines.write_patterns(self.namespace, transaction, patterns, shards.parameters["has_full_week"])
        return {
            "folded_in": shards.sum_counts("folded_in", changed_only=True),
            "homes": shards.sum_counts("homes"),
            "workplaces": shards.sum_counts("workplaces"),
        }


def _read_visit_log(
    shard: ShardContext, subscribers: NDArray, event_counts: NDArray, saved_indices: NDArray
) -> VisitLog:
    """Return the visits of `subscribers`, from the changed days alone if those hold all `event_counts`."""

    def read_days(days: list[int]) -> VisitLog:
        events = shard.read_events(days)
        return VisitLog(events, subscribers, event_counts, shard.data.day_summaries.scan_days(events))

    if shard.changed_days != shard.days and (saved_indices < 0).all():
        visit_log = read_days(shard.changed_days)
        if visit_log.has_all_events:
            return visit_log
    return read_days(shard.days)


def _encode_profiles(profiles: RoutineProfiles, rows: NDArray) -> None:
    rows["home"], rows["work"] = profiles.home, profiles.work
    rows["group"], rows["mix"] = profiles.group, profiles.topic_mixture
    rows["confidence"] = np.ceil(np.nan_to_num(profiles.confidence).clip(0, 1) * 255)
    rows["presence"] = np.rint(profiles.presence[..., :2] * 255)
    rows["sightings"] = np.rint(cap_sightings(profiles.sightings) * routines.SIGHTING_UNITS)
