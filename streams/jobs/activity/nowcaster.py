"""Keeps the open slots' results current between the closings of slots.

The nowcasts and the surge test are cheap, and follow new records within a second or two. The curves that the
partial counts move cost as much as a slot's closing, so they are published again less often.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from celltide.store import Transaction
from models.activity.distribution import ForecastDistribution
from streams.jobs.activity.detections import DetectionBuilder
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.incidents import IncidentTracker
from streams.jobs.activity.open_slots import MetricCurves, OpenSlotTracker

NOWCAST_INTERVAL_S = 1.0
# The curves wait this long, or this multiple of their last publication's CPU time if that is longer.
MIN_CURVE_INTERVAL_S, CURVE_INTERVAL_FACTOR = 3.0, 100


class OriginForecast(NamedTuple):
    """The bottom level's `curves` from the closed `slot`, and the anomaly detector's `reference`."""

    slot: int
    curves: MetricCurves
    reference: ForecastDistribution


class Nowcaster:
    """Publishes the nowcasts of `hierarchy` from `origin`, and adds early surges to `incidents`.

    It continues from `previous`, which served the models before a refit.
    """

    def __init__(
        self, hierarchy: AreaHierarchy, incidents: IncidentTracker, previous: Nowcaster | None
    ) -> None:
        self._incidents, self.detections = incidents, DetectionBuilder(hierarchy)
        self._tracker: OpenSlotTracker = OpenSlotTracker(hierarchy, previous._tracker if previous else None)
        self._nowcast_due_at = self._curves_due_at = 0.0
        self._has_unpublished_counts = False

    @property
    def is_nowcast_due(self) -> bool:
        return self._tracker.has_new_events and time.monotonic() >= self._nowcast_due_at

    @property
    def are_curves_due(self) -> bool:
        return self._has_unpublished_counts and time.monotonic() >= self._curves_due_at

    def start_origin(self, transaction: Transaction, origin: OriginForecast) -> None:
        """Move to `origin`, and write its nowcasts in `transaction`."""
        self.origin = origin
        self.publish_nowcasts(transaction)

    def publish_nowcasts(self, transaction: Transaction) -> bool:
        """Write the nowcasts in `transaction`, and test for surges. Return whether an incident changed."""
        slot, curves, reference = self.origin
        self._counts = counts = self._tracker.read_partial_counts(slot, curves["activity"])
        self._tracker.write_nowcasts(transaction, counts, curves)
        surges = self.detections.detect_early_surges(counts, reference, self._tracker.surge_detector)
        self._nowcast_due_at = time.monotonic() + NOWCAST_INTERVAL_S
        self._has_unpublished_counts = bool(counts.slots)
        return self._incidents.add_detections(surges, self.detections.get_neighbours)

    @contextmanager
    def condition_curves(self, area_subscribers: dict[str, np.ndarray]) -> Iterator[tuple[MetricCurves, int]]:
        """Yield the curves as the latest partial counts move them, and the number of those slots.

        The block publishes them, and its CPU time sets when they are next due. `area_subscribers` is as in
        `OpenSlotTracker.condition_curves`.
        """
        cpu_s, curves = time.thread_time(), self.origin.curves
        if self._counts.slots:
            curves = self._tracker.condition_curves(self._counts, curves, area_subscribers)
        yield curves, len(self._counts.slots)
        interval_s = max(MIN_CURVE_INTERVAL_S, CURVE_INTERVAL_FACTOR * (time.thread_time() - cpu_s))
        self._curves_due_at, self._has_unpublished_counts = time.monotonic() + interval_s, False
