"""The model service's job for forecasts, alerts and zones: it decides what is due.

A slot that closes is passed to the models and published at once, at a cost independent of the history's
length. A refit includes late records and new areas, and once a day refits the thresholds, the zones and the
chains. It is deferred until just after a slot has been published, so it delays no forecast. So is the hourly
refresh of the days after the next.

`ActivitySeries` finds the closed slots, and `BottomSeries` reads them by cell. `ModelFitter` builds a
`ForecastPipeline`, in which `ActivityModelSet` forecasts at that level, `CurvePublisher` sums its curves into
every geography of the `AreaHierarchy`, and `Nowcaster` follows the open slots.
"""

import time
from typing import Any

from celltide.namespace import Namespace
from celltide.records import SLOT_S
from celltide.store import Transaction
from streams.jobs.activity import origin_checkpoint
from streams.jobs.activity.checkpoint import ActivityCheckpoint, read_checkpoint
from streams.jobs.activity.fitting import ModelFitter
from streams.jobs.activity.incidents import IncidentTracker
from streams.jobs.activity.series import ActivitySeries, load_area_map
from streams.storage import reference_tables
from streams.views.activity import ActivityView
from streams.views.geography import read_geography_version

REFERENCE_TABLES = ("speeds", "interactions", "events")  # besides those that define geographies
# While the watermark is unchanged, the job polls for changes at this interval.
POLL_INTERVAL_S = 2.0
# Optional refits take this share of the elapsed time, after a burst of at most this many seconds.
REFIT_TIME_SHARE, MAX_REFIT_BURST_S = 0.02, 3.0
# However slow the last refit was, the next waits at most this multiple of it, or one slot.
MAX_REFIT_INTERVAL_FACTOR = 20
# A refit that takes longer than this does not start while a slot is about to close.
MAX_SHORT_REFIT_S = 0.5


class ActivityJob:
    """Publishes to `namespace` from `view`. With `cold`, it ignores the checkpoint, alerts and zone names."""

    interval_s = 0.1

    def __init__(self, namespace: Namespace, view: ActivityView, cold: bool) -> None:
        self._namespace, self._view, self._is_cold_start = namespace, view, cold
        self._incidents = IncidentTracker(namespace, cold)
        self._fitter: ModelFitter | None = None
        self._table_versions: object = None
        self._is_stale = self._is_deferred = self._is_forced = self._may_defer = False
        self._watermark = 0
        self._polled_at = self._published_at = self._refit_due_at = self._refit_duration_s = 0.0

    def force_refresh(self, may_defer: bool = False) -> None:
        """Make the next `refresh` refit at once, without the poll interval or throttling.

        With `may_defer`, a new job updates only the open slots if `origin_checkpoint` allows that.
        """
        self._polled_at = self._refit_due_at = self._refit_duration_s = 0.0
        self._is_stale = self._is_deferred = self._is_forced = True
        self._may_defer = may_defer

    def refresh(self, transaction: Transaction) -> dict[str, Any] | None:
        """Add any new results to `transaction`. Return the job's status, or None if nothing changed."""
        if status := self._refresh_closed_slots(transaction):
            return status
        pipeline = self._fitter.pipeline if self._fitter else None
        return pipeline.status if pipeline and pipeline.refresh_open_slots(transaction) else None

    def _refresh_closed_slots(self, transaction: Transaction) -> dict[str, Any] | None:
        if self._view.watermark_s == self._watermark and time.monotonic() < self._polled_at + POLL_INTERVAL_S:
            return None
        self._watermark, self._polled_at = self._view.watermark_s, time.monotonic()
        versions = reference_tables.read_table_versions(self._namespace)
        table_versions = (
            [versions.get(name) for name in REFERENCE_TABLES],
            read_geography_version(self._namespace),
        )
        if not self._fitter or table_versions != self._table_versions:
            return self._rebuild_series(transaction, table_versions)
        fitter, series = self._fitter, self._fitter.series
        revised_slot = series.sync_with_view()
        if not fitter.pipeline:
            has_data = series.slots and (series.area_names or series.areas.is_outdated)
            return self._refit_models(transaction, fitter, None) if has_data else None
        slots, next_slot = series.slots, fitter.pipeline.next_slot
        self._is_stale |= revised_slot is not None or series.areas.is_outdated
        self._is_stale |= bool(slots) and fitter.has_history_grown(fitter.pipeline.fitted_slots)
        self._is_stale |= series.has_bytes != ("bytes" in fitter.pipeline.models.forecasters)
        can_continue = slots.start <= next_slot <= slots.stop <= next_slot + fitter.pipeline.max_backlog
        is_refit_due = self._is_stale and (slots.stop == next_slot or self._is_deferred)
        if not can_continue or (is_refit_due and self._is_refit_allowed()):
            return self._refit_models(transaction, fitter, read_checkpoint(self._view, table_versions))
        pipeline = fitter.pipeline
        if slots.stop > next_slot:
            self._is_deferred = self._is_stale
            pipeline.add_closed_slots(transaction)
            pipeline.publish_origin(transaction)
            self._published_at = time.monotonic()
        elif pipeline.publisher.is_week_due:
            pipeline.publisher.publish_week(transaction)
        else:
            return None
        return pipeline.status

    def _is_refit_allowed(self) -> bool:
        now = time.monotonic()
        is_slot_imminent = SLOT_S / 2 < now - self._published_at < 1.5 * SLOT_S
        return now >= self._refit_due_at and (
            self._refit_duration_s < MAX_SHORT_REFIT_S or not is_slot_imminent
        )

    def _rebuild_series(self, transaction: Transaction, table_versions: object) -> dict[str, Any]:
        """A live service publishes even from an outdated checkpoint, and leaves the full fit for later."""
        view, is_cold = self._view, self._is_cold_start and not self._fitter
        if self._may_defer and not is_cold and not self._fitter:
            self._may_defer = False
            if status := origin_checkpoint.update_open_slots(
                transaction, view, table_versions, self._incidents
            ):
                return status
        if checkpoint := None if is_cold else read_checkpoint(view, table_versions):
            series = checkpoint.restore_series(view)
            if self._is_forced:
                series.sync_with_view()
        else:
            series = ActivitySeries(self._namespace, view, load_area_map(self._namespace))
        self._table_versions = table_versions
        self._fitter = ModelFitter(series, table_versions, self._incidents, self._is_cold_start)
        status = self._refit_models(
            transaction, self._fitter, checkpoint, accepts_outdated=not self._is_forced
        )
        self._refit_due_at = min(
            self._refit_due_at, time.monotonic() + MAX_REFIT_BURST_S
        )  # imports dominate it
        return status

    def _refit_models(
        self,
        transaction: Transaction,
        fitter: ModelFitter,
        checkpoint: ActivityCheckpoint | None,
        accepts_outdated: bool = False,
    ) -> dict[str, Any]:
        started_at, cpu_s, is_forced = time.monotonic(), time.thread_time(), self._is_forced
        self._is_deferred = self._is_forced = False
        self._is_stale = fitter.refit_models(transaction, checkpoint, is_forced, accepts_outdated)
        if not (pipeline := fitter.pipeline):
            return {"areas": 0, "unknown_cells": len(fitter.series.areas.unknown_cells)}
        pipeline.publish_origin(transaction)
        if is_forced:
            origin_checkpoint.save_origin(transaction, pipeline, self._table_versions)
            if pipeline.publisher.is_week_due:
                pipeline.publisher.publish_week(transaction)
        self._published_at, self._refit_duration_s = time.monotonic(), time.thread_time() - cpu_s
        self._refit_due_at = min(
            max(self._refit_due_at, started_at - MAX_REFIT_BURST_S / REFIT_TIME_SHARE)
            + self._refit_duration_s / REFIT_TIME_SHARE,
            self._published_at + max(SLOT_S, MAX_REFIT_INTERVAL_FACTOR * self._refit_duration_s),
        )
        return pipeline.status
