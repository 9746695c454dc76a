"""Publishing every table's curves and past week, in the form that `celltide.layout.curves` describes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import orjson

from celltide import curve_statistics
from celltide.layout import curves as layout
from celltide.layout.chunked_rows import encode_rows
from celltide.layout.curves import SERIES, CurveSummary, CurveTable, StoredCurves
from celltide.records import SLOTS_PER_DAY
from celltide.store import Transaction
from models.activity.curve import slice_curve
from models.activity.distribution import ForecastDistribution
from streams.jobs.activity import track_record
from streams.jobs.activity.actuals import ActualsPublisher
from streams.jobs.activity.capacities import Capacities, assign_capacities
from streams.jobs.activity.model_set import ActivityModelSet, select_horizons
from streams.views.geography import Geography, read_geography_version

WEEK_REFRESH_SLOT_COUNT = 6
# A geography with more series than this in an average area is stored, so that no read sums many series.
MAX_SERIES_PER_DERIVED_AREA = 4
# The later days keep this many bits of each mantissa, which halves their compressed size.
WEEK_EXPECTED_BITS, WEEK_DISPERSION_BITS = 11, 6
AREAS_PER_BATCH = 512  # whose arrays fit the CPU's cache
ENCODING_THREAD_COUNT = 2  # NumPy releases the GIL, and the records are the longest step after a slot closes


class CurvePublisher:
    """Publishes the tables of `models`, whose first publication replaces whatever was stored.

    With `stored_summary`, which describes tables of the same areas, it keeps their older actuals instead, and
    their later days unless a closed slot has been revised.

    Call `actuals.add_slots` for each newly closed slot, and then `start_origin` and `publish_day`.
    """

    def __init__(self, models: ActivityModelSet, stored_summary: CurveSummary | None = None) -> None:
        self._models, self._hierarchy, self._series = models, models.hierarchy, models.hierarchy.bottom.series
        self._namespace, self._erased_count = self._series.namespace, sum(self._series.view.purged_counts)
        self._derived_geographies = [
            name
            for name, areas in self._hierarchy.area_names.items()
            if MAX_SERIES_PER_DERIVED_AREA * len(areas) >= len(self._hierarchy.bottom.names)
            and not (name == "grid" and models.grid_levels.uses_markov)
        ]
        self.actuals = ActualsPublisher(self._hierarchy, self._derived_geographies, stored_summary)
        self._summary: CurveSummary | None = None
        self._capacities = Capacities({}, None)
        self._is_resumed = stored_summary is not None
        self._origin, self._stop_slot = 0, stored_summary["stop_slot"] if stored_summary else 0

    @property
    def is_week_due(self) -> bool:
        """Whether the later days were published an hour of slots ago or more."""
        return self._origin + layout.WEEK_SLOT_COUNT + 1 - self._stop_slot >= WEEK_REFRESH_SLOT_COUNT

    def start_origin(self) -> dict[str, ForecastDistribution]:
        """Move to the last closed slot, and return each metric's bottom-level curve for `publish_day`."""
        self._origin = self._series.slots.stop - 1
        return self._models.predict_curves(self._get_local_slots(layout.DAY_SLOT_COUNT)[1:])

    def publish_day(
        self, transaction: Transaction, curves: dict[str, ForecastDistribution], provisional_count: int = 0
    ) -> dict[str, ForecastDistribution]:
        """Write the actuals and every table's next day in `transaction`, summed from the bottom's `curves`.

        The first `provisional_count` slots of `curves` include partial counts. Return each geography's
        activity at the nine fixed horizons.
        """
        namespace, is_first = self._namespace, self._summary is None
        if is_first and self._hierarchy.cell_rows is not None:
            peak_loads = {metric: float(curve.mean.max(axis=0).mean()) for metric, curve in curves.items()}
            self._capacities = assign_capacities(self._hierarchy.cell_rows, peak_loads)
        if is_first and not self._is_resumed:
            layout.replace_geographies(namespace, transaction, self._hierarchy.area_names, list(curves))
            self._write_shapes(transaction)
        if self.actuals.publish_slots(transaction, self._origin):
            self._stop_slot = 0
        # The later days are normally published afterwards, so that they do not delay the next one.
        if self._stop_slot <= self._origin + layout.SLOTS_PER_WEEK:
            self._write_week(transaction)
        summary = self._summary = self._build_summary(provisional_count)
        track_record.archive_forecasts(namespace, transaction, summary)
        layout.write_summary(namespace, transaction, summary)
        horizons = {}
        for metric, curve in curves.items():
            # Sums start from the stored values, so that a record equals what a reader derives.
            series_rows = curve_statistics.pack_rows(curve)
            # In area-major order, neither the sparse products nor the records transpose their input.
            mean, dispersion = curve.mean.copy("F"), series_rows["dispersion"].astype(np.float32, "F")
            curve = replace(curve, mean=mean, dispersion=dispersion)
            if self._derived_geographies:
                table, fields = CurveTable(SERIES, metric), encode_rows(self._list_day_slots(), series_rows)
                layout.replace_hash(namespace, transaction, table, layout.DAY_KEY, fields)
            for table in (CurveTable(geography, metric) for geography in self._hierarchy.area_names):
                area_curve = curve_statistics.sum_curve(curve, self._get_weights(table))
                self._write_day(transaction, summary, table, area_curve)
                if metric == "activity":
                    horizons[table.geography] = select_horizons(area_curve)
        return horizons

    def publish_week(self, transaction: Transaction) -> None:
        """Write every table's later days in `transaction`. `publish_day` must have been called."""
        assert self._summary is not None
        self._write_week(transaction)
        self._summary["stop_slot"] = self._stop_slot
        layout.write_summary(self._namespace, transaction, self._summary)

    def _list_day_slots(self) -> range:
        return range(self._origin + 1, self._origin + 1 + layout.DAY_SLOT_COUNT)

    def _write_day(
        self, transaction: Transaction, summary: CurveSummary, table: CurveTable, curve: ForecastDistribution
    ) -> None:
        areas, rows = self._pack_areas(table, curve), curve_statistics.pack_rows(curve)
        fields = encode_rows(["areas"], areas[None])
        if table.geography not in self._derived_geographies:
            rows = _append_probabilities(rows, self._predict_chain(table, len(rows)))
            fields |= encode_rows(self._list_day_slots(), rows)
        records = self._encode_records(summary, table, StoredCurves(areas, rows[: layout.RECORD_SLOT_COUNT]))
        layout.replace_hash(self._namespace, transaction, table, layout.DAY_KEY, fields)
        layout.replace_hash(self._namespace, transaction, table, layout.RECORDS_KEY, records)

    def _write_week(self, transaction: Transaction) -> None:
        slots = range(self._origin + 1, self._origin + 1 + layout.WEEK_SLOT_COUNT)
        geographies = [name for name in self._hierarchy.area_names if name not in self._derived_geographies]
        geographies += [SERIES] if self._derived_geographies else []
        for metric, forecaster in self._models.forecasters.items():
            curve = forecaster.predict_curve(self._get_local_slots(len(slots))[1:])
            fields_by_table = {CurveTable(geography, metric): dict[str, bytes]() for geography in geographies}
            chains = {table: self._predict_chain(table, len(slots)) for table in fields_by_table}
            for start in range(layout.DAY_SLOT_COUNT, len(slots), SLOTS_PER_DAY):
                day = slice(start, start + SLOTS_PER_DAY)
                series_rows = curve_statistics.pack_rows(slice_curve(curve, day))
                _round_mantissas(series_rows["expected"], WEEK_EXPECTED_BITS)
                _round_mantissas(series_rows["dispersion"], WEEK_DISPERSION_BITS)
                for table, fields in fields_by_table.items():
                    rows, probabilities = series_rows, chains[table]
                    if table.geography != SERIES:
                        rows = curve_statistics.sum_rows(series_rows, self._get_weights(table))
                    rows = _append_probabilities(
                        rows, None if probabilities is None else probabilities[:, day]
                    )
                    fields |= encode_rows(slots[day], rows, compress=True)
            for table, fields in fields_by_table.items():
                layout.replace_hash(self._namespace, transaction, table, layout.WEEK_KEY, fields)
        self._stop_slot = slots.stop

    def _build_summary(self, provisional_count: int) -> CurveSummary:
        return {
            "origin_slot": self._origin,
            "first_slot": max(self._series.slots.start, self._origin + 1 - layout.SLOTS_PER_WEEK),
            "stop_slot": self._stop_slot,
            "stream_time_s": self._series.view.window.stream_time,
            "provisional_count": provisional_count,
            "uses_markov": self._models.grid_levels.uses_markov,
            "metrics": self._hierarchy.bottom.metrics,
            "capacity_metrics": list(self._capacities.by_metric),
            "capacity_note": self._capacities.note,
            "erased_count": self._erased_count,
            "area_counts": {name: len(names) for name, names in self._hierarchy.area_names.items()},
            "aliases": self._hierarchy.aliases,
            "derived_geographies": self._derived_geographies,
            "weight_periods": self.actuals.weight_periods,
        }

    def _get_local_slots(self, future_count: int) -> np.ndarray:
        return self._series.get_local_slots(self._origin, self._origin + 1 + future_count)

    def _get_weights(self, table: CurveTable) -> Any:
        return self._hierarchy.get_weights(self._series.get_slot_day(self._origin))[table.geography]

    def _predict_chain(self, table: CurveTable, slot_count: int) -> np.ndarray | None:
        levels = self._models.grid_levels
        if levels.uses_markov and table == ("grid", "activity"):
            return levels.predict_chain_curve(self._get_local_slots(slot_count))
        return None

    def _pack_areas(self, table: CurveTable, curve: ForecastDistribution) -> np.ndarray:
        areas, thresholds = (
            np.empty(len(curve.event_size), layout.AREA_FIELDS),
            self._models.thresholds[table],
        )
        areas["divisor"] = curve_statistics.compute_divisors(curve.mean)
        areas["low"], areas["high"] = thresholds.low, thresholds.high
        areas["value"] = self.actuals.origin_values[table]
        areas["subscribers"] = self.actuals.origin_subscribers[table.geography]
        capacities = self._capacities.by_metric if table.geography == "cell" else {}
        areas["capacity"] = capacities.get(table.metric, np.nan)
        areas["event_size"], areas["resolution"] = curve.event_size, curve.resolution
        return areas

    def _encode_records(
        self, summary: CurveSummary, table: CurveTable, stored: StoredCurves
    ) -> dict[str, bytes]:
        def encode_batch(start: int) -> list[bytes]:
            batch = stored.select_areas(slice(start, start + AREAS_PER_BATCH))
            columns = curve_statistics.compute_scaled_columns(batch)
            return layout.encode_records(summary, table, start, batch.areas, columns)

        with ThreadPoolExecutor(ENCODING_THREAD_COUNT) as pool:
            records = chain.from_iterable(
                pool.map(encode_batch, range(0, len(stored.areas), AREAS_PER_BATCH))
            )
            return dict(zip(self._hierarchy.area_names[table.geography], records, strict=True))

    def _write_shapes(self, transaction: Transaction) -> None:
        version = orjson.dumps(read_geography_version(self._namespace), option=orjson.OPT_SORT_KEYS)
        for name, geography in self._hierarchy.geographies.items():
            if layout.read_shapes_version(self._namespace, name) != version:
                layout.replace_shapes(self._namespace, transaction, name, version, _build_features(geography))


def _append_probabilities(rows: np.ndarray, chain_probabilities: np.ndarray | None) -> np.ndarray:
    if chain_probabilities is None:
        return rows
    extended = np.empty(rows.shape, layout.DISTRIBUTION_FIELDS + layout.PROBABILITY_FIELDS)
    extended["expected"], extended["dispersion"] = rows["expected"], rows["dispersion"]
    extended["p_low"], extended["p_high"] = np.rint(chain_probabilities[::2] * layout.PROBABILITY_SCALE)
    return extended


def _round_mantissas(values: np.ndarray, bit_count: int) -> None:
    """Round the positive floats `values`, in place, to `bit_count` bits after the leading one."""
    bits, dropped_count = values.view(f"u{values.itemsize}"), np.finfo(values.dtype).nmant - bit_count
    bits[:] = (bits + (1 << dropped_count - 1)) >> dropped_count << dropped_count


def _build_features(geography: Geography) -> list[dict[str, Any]]:
    import shapely

    shapes = shapely.orient_polygons(shapely.transform(geography.shapes, lambda xy: xy.round(6)))
    return [
        {"type": "Feature", "properties": {"area": name}, "geometry": orjson.Fragment(geometry)}
        for name, geometry in zip(geography.area_names, shapely.to_geojson(shapes), strict=True)
        if geometry is not None
    ]
