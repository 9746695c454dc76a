"""One fit's models, from closed slots and partial counts to everything that is published from them."""

import hashlib
from typing import Any

from celltide.layout import activity as layout
from celltide.layout import activity_history
from celltide.layout.curves import SLOTS_PER_WEEK, CurveSummary
from celltide.store import Transaction
from models.activity.distribution import ForecastDistribution
from streams.jobs.activity import documents
from streams.jobs.activity.curves import CurvePublisher
from streams.jobs.activity.incidents import IncidentTracker
from streams.jobs.activity.model_set import ActivityModelSet
from streams.jobs.activity.nowcaster import Nowcaster, OriginForecast

# Slots that close together are added in one Redis command, so a larger backlog of area-slots is a refit.
MAX_BACKLOG_VALUES = 1_000_000


class ForecastPipeline:
    """Feeds `models`, whose thresholds are those of `fitted_slots`, and adds their anomalies to `incidents`.

    `table_versions` identifies the reference tables, and `stored_summary` is as in `CurvePublisher`. What was
    learned about the open slots continues from `previous`. `status` is the job's, after `publish_origin`.
    """

    def __init__(
        self,
        models: ActivityModelSet,
        table_versions: object,
        fitted_slots: range,
        incidents: IncidentTracker,
        stored_summary: CurveSummary | None,
        previous: ForecastPipeline | None,
    ) -> None:
        self.models, self.fitted_slots, self._incidents = models, fitted_slots, incidents
        self._series, self._namespace = (
            models.hierarchy.bottom.series,
            models.hierarchy.bottom.series.namespace,
        )
        self.publisher = CurvePublisher(models, stored_summary)
        self.nowcaster: Nowcaster = Nowcaster(
            models.hierarchy, incidents, previous.nowcaster if previous else None
        )
        # It changes when any geography but `zone` is published with other shapes.
        shape_inputs = self._namespace.meta["id"], table_versions, self._series.area_names
        self._shapes_version = hashlib.blake2b(repr(shape_inputs).encode(), digest_size=8).hexdigest()
        self.next_slot, self.status = 0, dict[str, Any]()

    @property
    def max_backlog(self) -> int:
        """The most slots that `add_closed_slots` takes."""
        area_count = sum(map(len, self.models.hierarchy.area_names.values()))
        return min(max(MAX_BACKLOG_VALUES // area_count, 6), layout.RETAINED_SLOT_COUNT)

    def process_slots(self, slots: range) -> dict[str, bytes]:
        """Update the models with `slots`, and return their fields for `activity_history.write_slots`.

        Only the last closed slots are forecast origins.
        """
        models, builder = self.models, self.nowcaster.detections
        slot_fields, stop_slot = dict[str, bytes](), self._series.slots.stop
        for values in models.hierarchy.bottom.iter_days(slots):
            anomalies = models.process_day(values, stop_slot - models.backfill_slot_count)
            detections = builder.describe_anomalies(values.slots.start, anomalies)
            self._incidents.add_detections(detections, builder.get_neighbours)
            if week_slots := _select_last_slots(values.slots, stop_slot - SLOTS_PER_WEEK):
                slot_fields |= self.publisher.actuals.add_slots(values, week_slots)
        self.next_slot = slots.stop
        return slot_fields

    def add_closed_slots(self, transaction: Transaction) -> None:
        """Process the slots from `next_slot` on, and write them in `transaction`."""
        slots = range(self.next_slot, self._series.slots.stop)
        activity_history.write_slots(self._namespace, transaction, self.process_slots(slots), replace=False)
        expired_slots = range(
            slots.start - layout.RETAINED_SLOT_COUNT, slots.stop - layout.RETAINED_SLOT_COUNT
        )
        activity_history.delete_slots(
            self._namespace, transaction, expired_slots, len(self._series.area_names)
        )

    def publish_origin(self, transaction: Transaction) -> None:
        """Forecast from the last closed slot, and write the results in `transaction`."""
        curves, reference = self.publisher.start_origin(), self.models.detector.get_reference()
        self.nowcaster.start_origin(transaction, OriginForecast(self.next_slot - 1, curves, reference))
        self._publish_forecasts(transaction)

    def refresh_open_slots(self, transaction: Transaction) -> bool:
        """Add whatever the partial counts have made due to `transaction`. Return whether `status` is new."""
        if self.nowcaster.is_nowcast_due:
            if not self.nowcaster.publish_nowcasts(transaction):
                return False
            active_count = self._incidents.write_alerts(transaction, self.next_slot - 1)
            self.status = self.status | {"active_alerts": active_count}
            return True
        # The next transaction takes the curves, so that they do not delay a nowcast or an alert.
        if is_due := self.nowcaster.are_curves_due:
            self._publish_forecasts(transaction)
        return is_due

    def _publish_forecasts(self, transaction: Transaction) -> None:
        subscribers, origin = self.publisher.actuals.origin_subscribers, self.next_slot - 1
        with self.nowcaster.condition_curves(subscribers) as (curves, provisional_count):
            horizons: dict[str, ForecastDistribution]
            horizons = self.publisher.publish_day(transaction, curves, provisional_count)
            zoning = self.models.zoning
            status = {
                "origin": layout.format_slot_time(self._namespace, origin),
                "model": self._namespace.settings.forecaster,
                "areas": len(self._series.area_names),
                "shapes_version": self._shapes_version,
                "alerts_started": bool((self.models.detector.get_reference().mean[0] >= 0).any()),
                "zones": len(zoning.features) if zoning else 0,
                "active_alerts": self._incidents.write_alerts(transaction, origin),
            }
            slots = range(self.fitted_slots.start, origin + 1)
            documents.write_forecasts(transaction, self.models, slots, horizons, subscribers, status)
        self.status = status | {"unknown_cells": len(self._series.areas.unknown_cells)}


def _select_last_slots(slots: range, first_slot: int) -> range:
    return slots[max(first_slot - slots.start, 0) :]
