"""Building the forecast pipeline: by a fit on the whole window, or from the `ActivityCheckpoint`.

While the earlier days, the areas and the settings are unchanged, a refit, even in a new process, resumes from
the checkpoint.
"""

from typing import TYPE_CHECKING

import numpy as np

from celltide.layout import activity as layout
from celltide.layout import activity_history
from celltide.layout import curves as curve_layout
from celltide.layout import zones as zone_layout
from celltide.layout.slot_hashes import merge_slot_fields
from celltide.privacy.activity_release import revise_zone_release, should_revise_chains
from celltide.store import Transaction
from models.activity.alerts import LEAD_SLOTS
from models.activity.hourly_profile import HourlyProfile
from models.activity.special_days import SpecialDays
from streams.jobs.activity import documents
from streams.jobs.activity.bottom_series import BottomSeries
from streams.jobs.activity.checkpoint import ActivityCheckpoint, encode_checkpoint, write_checkpoint
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.incidents import IncidentTracker
from streams.jobs.activity.model_set import ActivityModelSet, WindowSample, count_backfill_slots
from streams.jobs.activity.pipeline import ForecastPipeline
from streams.jobs.activity.series import ActivitySeries
from streams.jobs.activity.special_days import load_special_days
from streams.views.indexing import find_name_indices

if TYPE_CHECKING:
    from streams.jobs.activity.zoning import Zoning

# Refit when the history has grown by this factor, and in any case once a day.
REFIT_GROWTH_FACTOR = 1.25
# A forced refresh keeps the checkpoint's thresholds and zones only up to this growth.
FORCED_REFIT_GROWTH_FACTOR = 1.02


class ModelFitter:
    """Fits the models of `series`, whose reference tables have `table_versions`, and updates `incidents`.

    With `cold`, zones do not inherit the stored names. `pipeline` is the last fit's, or None without data.
    """

    def __init__(
        self, series: ActivitySeries, table_versions: object, incidents: IncidentTracker, cold: bool
    ) -> None:
        self.series, self._namespace, self._table_versions = series, series.namespace, table_versions
        self._incidents, self._is_cold_start = incidents, cold
        self._hierarchy: AreaHierarchy | None = None
        self._zoning: Zoning | None = None
        self._published_area_names: list[str] | None = None
        self.pipeline: ForecastPipeline | None = None

    def has_history_grown(self, fitted_slots: range, growth_factor: float = REFIT_GROWTH_FACTOR) -> bool:
        """Return whether the closed slots exceed `fitted_slots` by a local day or by `growth_factor`."""
        slots, get_day = self.series.slots, self.series.get_slot_day
        is_new_day = get_day(slots.stop - 1) > get_day(fitted_slots.stop - 1)
        return is_new_day or len(slots) > growth_factor * len(fitted_slots)

    def refit_models(
        self,
        transaction: Transaction,
        checkpoint: ActivityCheckpoint | None,
        is_forced: bool,
        accepts_outdated: bool,
    ) -> bool:
        """Replace `pipeline`, from `checkpoint` if it suits. `transaction` gets all but its forecasts.

        With `accepts_outdated`, it resumes even if the history has changed, and then returns True. With
        `is_forced`, it tolerates less growth, and writes the map again.
        """
        series = self.series
        series.resolve_areas()
        if not series.slots or not series.area_names:
            layout.delete_results(self._namespace, transaction)
            curve_layout.replace_geographies(self._namespace, transaction, {}, [])
            write_checkpoint(series.view, transaction, b"")
            self.pipeline, self._zoning, self._published_area_names = None, None, None
            return False
        if is_forced:
            self._published_area_names = None
        self._hierarchy = hierarchy = AreaHierarchy(BottomSeries(series), self._hierarchy)
        special_days = load_special_days(hierarchy)
        first_origin = series.slots.stop - count_backfill_slots(hierarchy)
        stored_summary = curve_layout.find_summary(self._namespace)
        is_resumable = (
            checkpoint
            and stored_summary
            and stored_summary["weight_periods"]
            and stored_summary["origin_slot"] < series.slots.stop
            and series.slots.start <= checkpoint.slot <= first_origin
            and checkpoint.has_same_structure(hierarchy, special_days)
        )
        growth_factor = FORCED_REFIT_GROWTH_FACTOR if is_forced else REFIT_GROWTH_FACTOR
        is_current = (
            checkpoint is not None
            and checkpoint.has_same_history(series)
            and not self.has_history_grown(checkpoint.fitted_slots, growth_factor)
        )
        if stored_summary and stored_summary["erased_count"] != sum(series.view.purged_counts):
            self._incidents.apply_erasure()
        self._incidents.truncate_from_slot(first_origin + LEAD_SLOTS)
        is_outdated = False
        if checkpoint and stored_summary and is_resumable and (is_current or accepts_outdated):
            pipeline = self._resume_models(transaction, hierarchy, special_days, checkpoint, stored_summary)
            is_outdated = not is_current
        elif accepts_outdated and series.sync_with_view() is not None:
            return self.refit_models(transaction, None, is_forced, accepts_outdated=False)
        else:
            pipeline = self._fit_window(transaction, hierarchy, special_days, first_origin)
        self.pipeline, self._published_area_names = pipeline, series.area_names
        levels = pipeline.models.grid_levels
        thresholds = [levels.thresholds.low, levels.thresholds.high]
        activity_history.replace_chains(
            self._namespace, transaction, levels.chain.transition_counts, thresholds
        )
        self._release_chains(transaction, levels.chain.transition_counts)
        return is_outdated

    def _release_chains(self, transaction: Transaction, counts: np.ndarray) -> None:
        """Release `counts`, whose last axis is the grid's areas, unless they have barely moved."""
        names = self.series.area_names
        if release := activity_history.read_released_chains(self._namespace):
            released_names, released_counts = release
            indices = find_name_indices(names, released_names)
            is_known = indices >= 0
            # An area that a single record created must not renew the others' chains.
            if is_known.mean() > 0.5 and not should_revise_chains(
                released_counts[..., indices[is_known]], counts[..., is_known]
            ):
                return
        activity_history.replace_released_chains(self._namespace, transaction, names, counts)

    def _fit_window(
        self, transaction: Transaction, hierarchy: AreaHierarchy, special_days: SpecialDays, first_origin: int
    ) -> ForecastPipeline:
        """Fit on every closed slot, and save the models as of the start of the day of `first_origin`."""
        series, slots, sample = self.series, self.series.slots, WindowSample(hierarchy)
        has_new_areas = series.area_names != self._published_area_names
        if has_new_areas:
            documents.write_map(series, transaction)
        if has_new_areas or not self.pipeline or self.has_history_grown(self.pipeline.fitted_slots):
            self._update_zones(transaction, sample.hourly_profile)
        if self._zoning:
            hierarchy.set_zones(self._zoning.zone_names, self._zoning.membership)
        thresholds = sample.fit_thresholds(hierarchy, self._zoning)
        del sample
        models = ActivityModelSet(hierarchy, self._zoning, thresholds, special_days)
        pipeline = ForecastPipeline(models, self._table_versions, slots, self._incidents, None, self.pipeline)
        self.pipeline = None  # which frees the previous models
        slot = max(series.calendar.get_day_slots(series.get_slot_day(first_origin)).start, slots.start)
        slot_fields, payload = pipeline.process_slots(range(slots.start, slot)), b""
        if slot > slots.start:
            payload = encode_checkpoint(models, slot, special_days, self._table_versions)
        write_checkpoint(series.view, transaction, payload)
        slot_fields |= pipeline.process_slots(range(slot, slots.stop))
        activity_history.write_slots(self._namespace, transaction, slot_fields, replace=True)
        return pipeline

    def _resume_models(
        self,
        transaction: Transaction,
        hierarchy: AreaHierarchy,
        special_days: SpecialDays,
        checkpoint: ActivityCheckpoint,
        stored_summary: curve_layout.CurveSummary,
    ) -> ForecastPipeline:
        slots, self._zoning = self.series.slots, checkpoint.restore_zones(hierarchy)
        models = ActivityModelSet(hierarchy, self._zoning, checkpoint.decode_thresholds(), special_days)
        models.import_state(checkpoint.arrays)
        pipeline = ForecastPipeline(
            models,
            self._table_versions,
            checkpoint.fitted_slots,
            self._incidents,
            stored_summary,
            self.pipeline,
        )
        merge_slot_fields(
            self._namespace.store,
            transaction,
            self._namespace.build_key(layout.SLOTS_KEY),
            pipeline.process_slots(range(checkpoint.slot, slots.stop)),
            slots[-layout.RETAINED_SLOT_COUNT :],
        )
        return pipeline

    def _update_zones(self, transaction: Transaction, hourly_profile: HourlyProfile) -> None:
        series = self.series
        if series.area_map:
            from streams.jobs.activity.zoning import build_zoning

            if self._zoning:
                previous_features = self._zoning.features
            else:
                previous_features = (
                    [] if self._is_cold_start else zone_layout.read_zone_features(self._namespace)
                )
            self._zoning = build_zoning(series, series.area_map, hourly_profile, previous_features)
            zone_layout.replace_zones(self._namespace, transaction, self._zoning.features)
        features, flows = (self._zoning.features, self._zoning.flows) if self._zoning else ([], [])
        zone_layout.write_flows(self._namespace, transaction, flows)
        release = revise_zone_release(zone_layout.read_zone_release(self._namespace), features, flows)
        zone_layout.write_zone_release(self._namespace, transaction, release)
