"""An indicator as the metric of ``metric_by_area``."""

import numpy as np

from celltide.local_calendar import LocalCalendar
from celltide.mobility import MobilityRequest
from celltide.namespace import Namespace
from models.indicators.columns import build_column_layout, list_matching_columns
from models.indicators.events import EVENT_DTYPE
from models.indicators.table import iter_indicator_batches
from streams.engine.rows import concatenate_rows, select_rows
from streams.jobs.indicators.conversion import MAX_EVENTS_PER_PASS, EventConverter
from streams.jobs.mobility.periods import Period
from streams.views.shard_events import ShardEvents

SUBSCRIBERS_PER_BATCH = 5000  # which bounds the memory of the other columns


class IndicatorMetric:
    """The indicator `request.metric` over the hours of `request`, for the shard of `namespace` with `events`.

    `edge_subscribers` (edges,) holds each edge's subscriber index, or -1 for one who is not counted.
    """

    def __init__(
        self,
        namespace: Namespace,
        events: ShardEvents,
        edge_subscribers: np.ndarray,
        request: MobilityRequest,
    ) -> None:
        self._events, self._edge_subscribers = events, edge_subscribers
        self._calendar = LocalCalendar(namespace.settings.timezone)
        self._weekend_days = namespace.settings.weekend_days
        self._is_hour_counted = np.isin(np.arange(24), request.list_hours())
        (self._column,) = list_matching_columns(request.metric)
        self._is_brief = self._column in build_column_layout(brief=True)[0]
        self._converter = EventConverter(namespace)
        self._converter.set_shard(events.cell_keys, events.subscribers, events.contacts)

    def compute_values(self, period: Period, event_counts: np.ndarray) -> np.ndarray:
        """Return each subscriber's value in `period`, or NaN. `event_counts` has the same shape."""
        values, subscribers = np.full(len(event_counts), np.nan), np.flatnonzero(event_counts)
        pass_ids = event_counts[subscribers].cumsum() // MAX_EVENTS_PER_PASS
        for group in filter(len, np.split(subscribers, np.flatnonzero(np.diff(pass_ids)) + 1)):
            indices = np.full(len(values) + 1, -1, np.int32)
            indices[group] = np.arange(len(group))
            batches = iter_indicator_batches(
                self._read_events(period, indices[self._edge_subscribers]),
                len(group),
                SUBSCRIBERS_PER_BATCH,
                self._converter.coordinates,
                self._weekend_days,
                "all",
                self._is_brief,
            )
            values[group] = np.concatenate([batch[self._column].copy() for batch in batches])
        return values

    def _read_events(self, period: Period, edge_subscribers: np.ndarray) -> np.ndarray:
        first_day, last_day = map(self._calendar.get_day, (period.start_s, period.end_s - 1))
        parts = []
        for day in (day for day in self._events.days if first_day <= day <= last_day):
            rows = self._events.read_stored_rows(day)
            is_inside = (rows["time"] >= period.start_s) & (rows["time"] < period.end_s)
            rows = select_rows(rows, is_inside & self._is_hour_counted[rows["hour"]])
            parts.append(self._converter.convert_rows(rows, day, edge_subscribers))
        return concatenate_rows(parts, EVENT_DTYPE)
