"""Updating the open slots in a new process, from the saved forecast of the last closed one.

As in a worker, the nowcasts and the early alerts then follow every record, while the curves of a large map
wait until a slot closes or enough records have arrived. It is stored beside the `ActivityCheckpoint`.
"""

from typing import Any

import numpy as np
import orjson

from celltide.layout import curves
from celltide.records import SLOT_S
from celltide.store import Transaction
from models.activity.curve import slice_curve
from models.activity.distribution import ForecastDistribution
from streams.jobs.activity.bottom_series import BottomSeries
from streams.jobs.activity.checkpoint import encode_state, read_checkpoint, write_checkpoint
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.incidents import IncidentTracker
from streams.jobs.activity.nowcaster import Nowcaster, OriginForecast
from streams.jobs.activity.pipeline import ForecastPipeline
from streams.jobs.activity.series import ActivitySeries
from streams.views.activity import ActivityView

STATE_INDEX = 1
# Publishing fewer curves than this costs little more than starting a process.
MIN_DEFERRED_CURVE_COUNT = 5000
# The curves wait only for fewer new records than this share of an average slot's, none of them older than
# this many closed slots.
MAX_DEFERRED_SLOT_SHARE, MAX_DEFERRED_LATE_SLOTS = 0.5, 6
DISTRIBUTION_FIELDS = ("mean", "event_size", "dispersion", "resolution")


def save_origin(transaction: Transaction, pipeline: ForecastPipeline, table_versions: object) -> None:
    """Make `transaction` save what `pipeline` has just published, under the tables of `table_versions`."""
    models, origin, payload = pipeline.models, pipeline.nowcaster.origin, b""
    series = models.hierarchy.bottom.series
    curve_count = len(origin.curves) * sum(map(len, models.hierarchy.area_names.values()))
    if curve_count >= MIN_DEFERRED_CURVE_COUNT and not series.areas.observed_areas:
        open_slots = slice(curves.MARGIN_SLOT_COUNT)
        forecasts = {metric: slice_curve(curve, open_slots) for metric, curve in origin.curves.items()}
        arrays = {
            f"{name}/{field}": getattr(forecast, field)
            for name, forecast in (forecasts | {"reference": origin.reference}).items()
            for field in DISTRIBUTION_FIELDS
        }
        arrays["status"] = np.frombuffer(orjson.dumps(pipeline.status), np.uint8)
        payload = encode_state(models, origin.slot + 1, list(series.summaries.by_day), table_versions, arrays)
    write_checkpoint(series.view, transaction, payload, STATE_INDEX)


def update_open_slots(
    transaction: Transaction, view: ActivityView, table_versions: object, incidents: IncidentTracker
) -> dict[str, Any] | None:
    """Write the nowcasts of `view` and the `incidents` in `transaction`, and return the job's status.

    Return None, with nothing written, unless the saved origin is the published one for `table_versions`, no
    slot has closed since, and few records are new.
    """
    summary = curves.find_summary(view.namespace)
    first_open_slot = min(view.watermark_s, view.window.stream_time + SLOT_S) // SLOT_S
    if not summary or summary["origin_slot"] + 1 != first_open_slot:
        return None
    saved = read_checkpoint(view, table_versions, STATE_INDEX)
    if not saved or saved.slot != first_open_slot:
        return None
    series = saved.restore_series(view)
    hierarchy = AreaHierarchy(BottomSeries(series), None)
    saved_count, revised_slot = _count_records(series), series.sync_with_view()
    if (
        series.slots != saved.fitted_slots
        or series.areas.is_outdated
        or series.has_bytes != ("bytes" in summary["metrics"])
        or (revised_slot or saved.slot) < saved.slot - MAX_DEFERRED_LATE_SLOTS
        or abs(_count_records(series) - saved_count)
        > MAX_DEFERRED_SLOT_SHARE * saved_count / len(series.slots)
    ):
        return None
    saved.restore_zones(hierarchy)
    forecasts = {
        name: ForecastDistribution(*(saved.arrays[f"{name}/{field}"] for field in DISTRIBUTION_FIELDS))
        for name in (*summary["metrics"], "reference")
    }
    reference = forecasts.pop("reference")
    Nowcaster(hierarchy, incidents, None).start_origin(
        transaction, OriginForecast(saved.slot - 1, forecasts, reference)
    )
    active_count = incidents.write_alerts(transaction, saved.slot - 1)
    return orjson.loads(saved.arrays["status"].tobytes()) | {"active_alerts": active_count}


def _count_records(series: ActivitySeries) -> float:
    return float(np.sum([summary.record_counts.sum() for summary in series.summaries.by_day.values()]))
