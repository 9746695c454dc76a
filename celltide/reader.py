"""Consistent reads: the namespace in use, the freshness of its results, and retries across a refresh."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import orjson

from celltide.answers import Stamp
from celltide.errors import CelltideError, StoreUnreachable
from celltide.layout import activity, catalogue, curves, job_errors, model_summaries, topics
from celltide.layout import clock as clock_layout
from celltide.namespace import Namespace
from celltide.privacy import suppression
from celltide.records import DAY_S
from celltide.settings import Settings
from celltide.store import Store, open_store

# How far, beyond the feed's usual delay, stream time may trail the wall clock, and a result stream time.
FEED_GRACE_S = 1800
ACTIVITY_GRACE_S = 1800
SLOW_MODEL_GRACE_S = DAY_S
SNAPSHOT_TTL_S = 1.0
# A reader has a user waiting, and loses nothing by failing early when Redis hangs.
READ_TIMEOUT_S = 5.0
MAX_READ_ATTEMPTS = 20


@dataclass
class ReadSnapshot:
    """A namespace at one instant. ``models`` holds what each model recorded when it last published.

    With ``is_aggregate_scope``, answers take each figure's release, which omits its small revisions.
    """

    namespace: Namespace
    models: dict[bytes, bytes]
    stream_time_s: int
    delay_s: float
    wall_time_s: float
    errors: dict[str, job_errors.JobErrorEntry]
    latest_times_by_topic: dict[str, int]  # epoch seconds
    is_aggregate_scope: bool = False
    _freshness_cache: dict[tuple[str | None, int, tuple[str, ...]], Stamp] = field(default_factory=dict)

    def read_withheld_area_names(self) -> set[str]:
        """Return the grid's areas that this snapshot's scope must not find by their shapes."""
        return suppression.read_withheld_area_names(self.namespace) if self.is_aggregate_scope else set()

    def read_grid_shapes(self) -> list[dict[str, Any]]:
        """Return the GeoJSON features of the grid's areas, without `read_withheld_area_names`."""
        features = orjson.loads(activity.read_areas_geojson(self.namespace))["features"]
        withheld_names = self.read_withheld_area_names()
        return [feature for feature in features if feature["properties"]["area"] not in withheld_names]

    @property
    def version(self) -> tuple[str, dict[bytes, bytes]]:
        """A value that differs between two snapshots if anything was published between them."""
        return self.namespace.meta["id"], self.models

    @cached_property
    def curve_summary(self) -> curves.CurveSummary | None:
        """The summary of the curves when it is first read, which may be after the snapshot's instant."""
        return curves.find_summary(self.namespace)

    def format_time(self, time_s: float | None) -> str | None:
        """Return the epoch time `time_s` in ISO 8601 with the network's offset, or None for zero or None."""
        zone = ZoneInfo(self.namespace.settings.timezone or "UTC")
        return datetime.fromtimestamp(time_s, zone).isoformat() if time_s else None

    def get_freshness(
        self,
        stream_time: str | None,
        grace_s: int = ACTIVITY_GRACE_S,
        job_names: tuple[str, ...] = ("activity",),
    ) -> Stamp:
        """Return the freshness of a result that reflects `stream_time`.

        It is stale if it trails the records by over `grace_s`, or if one of `job_names` failed.
        """
        if (cache_key := (stream_time, grace_s, job_names)) not in self._freshness_cache:
            reason = self.describe_errors(*job_names) or self._get_stale_reason(stream_time, grace_s)
            self._freshness_cache[cache_key] = Stamp(
                stream_time=stream_time, stale=reason is not None, stale_reason=reason
            )
        return self._freshness_cache[cache_key]

    def describe_errors(self, *job_names: str) -> str:
        """Return the errors of those of ``job_names`` whose last run failed, or an empty string."""
        return " ".join(job_errors.describe_errors(self.errors, job_names))

    def get_feed_freshness(self) -> Stamp:
        """Return the freshness of the newest record."""
        return self.get_freshness(self.format_time(self.stream_time_s), job_names=())

    def get_model_freshness(self, *names: str) -> Stamp:
        """Return the freshness of the oldest of the models `names`, or the feed's if none has published."""
        entries = [json.loads(self.models[name.encode()]) for name in names if name.encode() in self.models]
        times = [entry["stream_time"] for entry in entries if entry["stream_time"]]
        if not times:
            return self.get_freshness(self.format_time(self.stream_time_s), job_names=names)
        return self.get_freshness(min(times, key=datetime.fromisoformat), SLOW_MODEL_GRACE_S, names)

    def _get_stale_reason(self, stream_time: str | None, grace_s: int) -> str | None:
        if stream_time is None:
            return "No record has been read yet."
        lag_s = self.stream_time_s - datetime.fromisoformat(stream_time).timestamp()
        if lag_s > grace_s + self.delay_s:
            return f"The model is {_format_duration(lag_s)} behind the records."
        if (age_s := self.wall_time_s - self.stream_time_s) > FEED_GRACE_S + self.delay_s:
            return f"The newest record is {_format_duration(age_s)} old."
        for topic, latest_time_s in sorted(self.latest_times_by_topic.items()):
            if (lag_s := self.stream_time_s - latest_time_s) > FEED_GRACE_S + self.delay_s:
                return f"The topic {topic} is {_format_duration(lag_s)} behind the newest record."
        return None


class SnapshotReader:
    """Opens the store of `settings` lazily, and follows `celltide promote`. It is thread-safe.

    `clock` gives the wall time in epoch seconds.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        self.settings, self._clock = settings, clock
        self._store: Store | None = None
        self._namespace: Namespace | None = None
        self._snapshot: ReadSnapshot
        self._snapshot_expires_at = 0.0

    def read_snapshot(self) -> ReadSnapshot:
        """Return the current snapshot from one atomic read, reopening a namespace that was replaced."""
        namespace = self._namespace or self._open_namespace()
        entry_fields, models, clock, errors, *topic_fields = namespace.store.read(
            [
                catalogue.build_entry_request(namespace.name),
                model_summaries.build_request(namespace),
                clock_layout.build_request(namespace),
                job_errors.build_request(namespace),
                *topics.build_latest_time_requests(namespace),
            ]
        )
        promoted_name, namespace_id = catalogue.decode_entry(namespace.name, entry_fields)
        expected_name = self.settings.namespace or promoted_name
        if self._namespace and (expected_name, namespace_id) != (namespace.name, namespace.meta["id"]):
            self._namespace = None
            return self.read_snapshot()
        clock_state = clock_layout.decode_state(clock)
        stream_time_s = clock_state.window.get("stream_time", 0)
        snapshot = ReadSnapshot(
            namespace,
            models,
            stream_time_s,
            float(clock_state.delay_s or 0),
            self._clock(),
            job_errors.decode_errors(errors),
            topics.decode_latest_times(*topic_fields),
        )
        self._namespace = namespace
        return self._cache_snapshot(snapshot)

    def get_cached_snapshot(self) -> ReadSnapshot:
        """Return a snapshot at most `SNAPSHOT_TTL_S` old, for answers that must cost only one round trip."""
        return self._snapshot if time.monotonic() < self._snapshot_expires_at else self.read_snapshot()

    def read_consistently[T](self, read_answer: Callable[[ReadSnapshot], T]) -> T:
        """Return the result of `read_answer`, retrying it until no model has published during the call."""
        after = self.read_snapshot()
        for _ in range(MAX_READ_ATTEMPTS):
            before = after
            try:
                result: Any = read_answer(before)
            except StoreUnreachable:
                raise
            except (CelltideError, LookupError, ValueError) as error:  # as parts of two refreshes may raise
                result = error
            after = self.read_snapshot()
            if after.version == before.version:
                if isinstance(result, Exception):
                    raise result
                return result
        raise StoreUnreachable("The store changes faster than this answer can be read. Try again.")

    def close(self) -> None:
        """Close the store, if it was opened."""
        if self._store:
            self._store.close()

    def _cache_snapshot(self, snapshot: ReadSnapshot) -> ReadSnapshot:
        self._snapshot, self._snapshot_expires_at = snapshot, time.monotonic() + SNAPSHOT_TTL_S
        return snapshot

    def _open_namespace(self) -> Namespace:
        self._store = self._store or open_store(self.settings.store, timeout_s=READ_TIMEOUT_S)
        return Namespace(
            self._store, self.settings.namespace or catalogue.read_promoted_name(self._store), self.settings
        ).require_complete()


class AggregateScopeReader(SnapshotReader):
    """Gives the snapshots of `reader`, over its connection, with ``is_aggregate_scope`` set."""

    def __init__(self, reader: SnapshotReader) -> None:
        super().__init__(reader.settings)
        self._reader = reader

    def read_snapshot(self) -> ReadSnapshot:
        return self._cache_snapshot(replace(self._reader.read_snapshot(), is_aggregate_scope=True))


def _format_duration(seconds: float) -> str:
    for unit, size_s in (("years", 31_557_600), ("days", DAY_S), ("hours", 3600)):
        if seconds >= 2 * size_s:
            return f"{seconds / size_s:.0f} {unit}"
    return f"{seconds / 60:.0f} minutes"
