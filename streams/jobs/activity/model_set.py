"""The online models: each metric's forecaster and the alerts at the bottom level, and levels above it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from celltide.curve_statistics import sum_curve
from celltide.layout.curves import CurveTable
from celltide.records import SLOTS_PER_DAY
from models.activity.alerts import AnomalyDetector
from models.activity.chain import ActivityMarkovChain
from models.activity.distribution import ForecastDistribution
from models.activity.forecaster import Forecaster
from models.activity.hourly_profile import HourlyProfile
from models.activity.levels import (
    LevelThresholds,
    ThresholdRule,
    ThresholdSampler,
    compute_sample_stride,
    fit_thresholds,
    parse_threshold_rule,
)
from models.activity.local_time import HORIZON_SLOTS
from models.activity.special_days import SpecialDays
from models.activity.tracker import LevelTracker, SlotAnomaly, get_backfill_slot_count
from models.state import export_state, import_state
from streams.jobs.activity.bottom_series import DayValues
from streams.jobs.activity.hierarchy import AreaHierarchy

if TYPE_CHECKING:
    from streams.jobs.activity.zoning import Zoning

# The area-slots that are forecast together. Their features then stay in the processor's cache.
MAX_BATCH_VALUES = 30_000


@dataclass(frozen=True)
class FittedThresholds:
    """The thresholds of each table, and those of the zones' mean activity by area, if there are zones."""

    by_table: dict[CurveTable, LevelThresholds]
    zone_means: LevelThresholds | None


class WindowSample:
    """A first pass over the closed slots of `hierarchy`, for the thresholds and the zones."""

    def __init__(self, hierarchy: AreaHierarchy) -> None:
        bottom, series = hierarchy.bottom, hierarchy.bottom.series
        settings, slots = series.namespace.settings, series.slots
        self.rule = parse_threshold_rule(settings.levels)
        self.grid = ThresholdSampler(self.rule, len(slots), len(series.area_names))
        self.hourly_profile = HourlyProfile(len(series.area_names), settings.weekend_days)
        stride = compute_sample_stride(
            self.rule, len(slots), 4 * sum(map(len, hierarchy.area_names.values()))
        )
        rows: dict[str, list[np.ndarray]] = {metric: [] for metric in bottom.metrics}
        for values in bottom.iter_days(slots):
            self.grid.add_slots(values.grid)
            self.hourly_profile.partial_fit(
                values.grid, series.get_local_slots(values.slots.start, values.slots.stop)
            )
            for metric, array in values.bottom.items():
                rows[metric].append(array[(slots.start - values.slots.start) % stride :: stride].copy())
        self.bottom = {metric: np.vstack(arrays) for metric, arrays in rows.items()}

    def fit_thresholds(self, hierarchy: AreaHierarchy, zoning: Zoning | None) -> FittedThresholds:
        """Fit the thresholds of every table of `hierarchy`, which has the zones of `zoning`."""
        series, grid_thresholds, zone_means = hierarchy.bottom.series, self.grid.fit_thresholds(), None
        if zoning and zoning.features:
            zone_means = self.grid.fit_zone_thresholds(zoning.averaging_matrix, grid_thresholds)
        # A fixed pair of thresholds is in the units of the grid's activity, and suits no other table.
        rule: ThresholdRule = "per-area" if self.rule == "per-area" else "auto"
        by_table = {CurveTable("grid", "activity"): grid_thresholds}
        for geography, matrix in hierarchy.get_weights(series.get_slot_day(series.slots.stop - 1)).items():
            for metric, rows in self.bottom.items():
                if (table := CurveTable(geography, metric)) not in by_table:
                    by_table[table] = fit_thresholds(rule, rows @ matrix)
        return FittedThresholds(by_table, zone_means)


def count_backfill_slots(hierarchy: AreaHierarchy) -> int:
    """Return how many of the last closed slots a refit of `hierarchy` forecasts from."""
    return get_backfill_slot_count(_count_max_areas(hierarchy))


def _count_max_areas(hierarchy: AreaHierarchy) -> int:
    return max(len(hierarchy.bottom.names), len(hierarchy.bottom.series.area_names))


class ActivityModelSet:
    """The unfitted models of `hierarchy` and its `zoning`, with `thresholds` and `special_days`.

    `grid_levels` and `zone_levels` follow the grid's and the zones' activity. The attribute `thresholds`
    covers every table.
    """

    def __init__(
        self,
        hierarchy: AreaHierarchy,
        zoning: Zoning | None,
        thresholds: FittedThresholds,
        special_days: SpecialDays,
    ) -> None:
        bottom, settings = hierarchy.bottom, hierarchy.bottom.series.namespace.settings
        self.hierarchy, self.zoning, self.thresholds = hierarchy, zoning, thresholds.by_table
        self.forecasters = {
            metric: Forecaster(len(bottom.names), settings.weekend_days, special_days)
            for metric in bottom.metrics
        }
        options = settings.weekend_days, settings.forecaster == "markov"
        self.grid_levels = LevelTracker(self.thresholds[CurveTable("grid", "activity")], *options)
        self.zone_levels = None
        if zoning and thresholds.zone_means:
            self.zone_averaging = zoning.averaging_matrix
            self.zone_levels = LevelTracker(thresholds.zone_means, *options)
        self.detector = AnomalyDetector(len(bottom.names))
        self.backfill_slot_count = count_backfill_slots(hierarchy)

    def export_state(self, next_slot: int) -> dict[str, np.ndarray]:
        """Return the learned state, not copied. The epoch slot `next_slot` must start a local day.

        No slot may have been a forecast origin yet, since the detector and the accuracy counts are left out.
        """
        arrays = export_state(self._list_chains(), "chains")
        for metric, forecaster in self.forecasters.items():
            forecaster.start_day(self.hierarchy.bottom.series.get_local_slots(next_slot, next_slot + 1)[0])
            arrays |= forecaster.export_state(metric)
        return arrays

    def import_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Continue from the `arrays` of `export_state`."""
        import_state(self._list_chains(), "chains", arrays)
        for metric, forecaster in self.forecasters.items():
            forecaster.import_state(metric, arrays)

    def _list_chains(self) -> list[ActivityMarkovChain]:
        return [levels.chain for levels in (self.grid_levels, self.zone_levels) if levels]

    def process_day(self, values: DayValues, first_origin: int) -> list[SlotAnomaly]:
        """Learn from the next slots' `values`. From the slot `first_origin` on, also forecast from each.

        Return the bottom's anomalies, whose slot indices count from the first of those slots.
        """
        series, slot_count = self.hierarchy.bottom.series, len(values.slots)
        local_slots = series.get_local_slots(values.slots.start, values.slots.stop + SLOTS_PER_DAY)
        if "bytes" in self.forecasters:
            self.forecasters["bytes"].partial_fit(values.bottom["bytes"], local_slots[:slot_count])
        if self.zone_levels:
            self.zone_levels.partial_fit(values.grid @ self.zone_averaging, local_slots[:slot_count])
        fit_only_count = int(np.clip(first_origin - values.slots.start, 0, slot_count))
        if fit_only_count:
            rows = slice(fit_only_count)
            self.forecasters["activity"].partial_fit(values.bottom["activity"][rows], local_slots[rows])
            self.grid_levels.partial_fit(values.grid[rows], local_slots[rows])
        batch_size = max(1, MAX_BATCH_VALUES // _count_max_areas(self.hierarchy))
        return [
            anomaly
            for start in range(fit_only_count, slot_count, batch_size)
            for anomaly in self._process_origins(
                values, slice(start, min(start + batch_size, slot_count)), local_slots
            )
        ]

    def predict_curves(self, future_local_slots: np.ndarray) -> dict[str, ForecastDistribution]:
        """Return each metric's bottom-level curve for the `future_local_slots` after the last closed slot."""
        return {metric: model.predict_curve(future_local_slots) for metric, model in self.forecasters.items()}

    def _process_origins(self, values: DayValues, rows: slice, local_slots: np.ndarray) -> list[SlotAnomaly]:
        forecaster, activity, origin_count = (
            self.forecasters["activity"],
            values.bottom["activity"][rows],
            rows.stop - rows.start,
        )
        forecaster.partial_fit(activity, local_slots[rows])
        forecast = forecaster.predict(local_slots[rows.stop : rows.stop + SLOTS_PER_DAY], origin_count)
        flags = self.detector.partial_fit_predict(activity, forecast, forecaster.get_baseline(origin_count))
        if not self.hierarchy.bottom.is_grid:
            weights = self.hierarchy.get_weights(values.day)["grid"]
            forecast = _sum_origins(forecast, weights)
        self.grid_levels.partial_fit_score(
            values.grid[rows], local_slots[rows.start : rows.stop + SLOTS_PER_DAY], forecast
        )
        return [
            SlotAnomaly(
                rows.start + row,
                area,
                *(array[row, area].item() for array in (flags.kind, activity, flags.expected)),
            )
            for row, area in np.argwhere(flags.kind).tolist()
        ]


def select_horizons(curve: ForecastDistribution) -> ForecastDistribution:
    """Return the rows of `curve` at the nine fixed horizons."""
    rows = HORIZON_SLOTS - 1
    return ForecastDistribution(curve.mean[rows], curve.event_size, curve.dispersion[rows], curve.resolution)


def scale_curve(curve: ForecastDistribution, factors: np.ndarray) -> ForecastDistribution:
    """Return `curve` with each area's values multiplied by its entry in `factors`."""
    return ForecastDistribution(
        curve.mean * factors, curve.event_size * factors, curve.dispersion, curve.resolution * factors
    )


def _sum_origins(forecast: ForecastDistribution, weights: sparse.csr_array) -> ForecastDistribution:
    """Sum `forecast` (horizons, origins, series) by `weights`, with the last origin's event size."""
    shape = forecast.mean.shape
    mean, dispersion = (
        np.broadcast_to(array, shape).reshape(-1, shape[2]) for array in (forecast.mean, forecast.dispersion)
    )
    total = sum_curve(
        ForecastDistribution(mean, forecast.event_size[-1], dispersion, forecast.resolution), weights
    )
    return ForecastDistribution(
        total.mean.reshape(*shape[:2], -1),
        np.tile(total.event_size, (shape[1], 1)),
        total.dispersion.reshape(*shape[:2], -1),
        total.resolution,
    )
