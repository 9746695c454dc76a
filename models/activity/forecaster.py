"""The default forecaster: each area's weekly profile, corrected by its recent deviations from that profile.

Arriving slots are only buffered. When a local day ends, the model scores the forecasts that it would have
made during that day, and updates its weights, counting noise and profiles. So the cost of a slot is
independent of the history's length, the model is independent of the batch size, and no forecast uses data
after its origin.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Self

import numpy as np

from models.activity.cold_start import CONTINUOUS_RESOLUTION, forecast_cold_start
from models.activity.distribution import ForecastDistribution
from models.activity.features import ROUGHNESS_KERNELS, FeatureInputs, build_features
from models.activity.holiday_detection import estimate_holiday_weights
from models.activity.local_time import (
    HORIZON_SLOTS,
    SATURDAY_AND_SUNDAY,
    SLOTS_PER_DAY,
    SLOTS_PER_HOUR,
    Weekend,
    get_last_weekend_day,
    get_weekday,
    iter_runs,
)
from models.activity.noise import CountingNoise
from models.activity.profile import BASELINE_PLANE, INTERPOLATION_BASIS, WeeklyProfileModel
from models.activity.recent_history import ACTUAL, BASELINE, OBSERVED, ROUGHNESS, RecentHistory
from models.activity.regression import assign_groups
from models.activity.special_days import NO_SPECIAL_DAYS, EventUplifts, SpecialDays
from models.activity.training import ForecastRegressions
from models.activity.window_sums import (
    FIXED_HORIZONS,
    HorizonSet,
    build_horizon_set,
    build_interpolation_matrix,
    sum_windows,
)
from models.state import export_state, import_state

# A curve is computed in runs of whole days with about this many area-slots, which bounds the memory.
MAX_CURVE_VALUES = 100_000
ALL_AREAS = slice(None)


@lru_cache(maxsize=32)
def _plan_curve(start: int, stop: int) -> tuple[HorizonSet, np.ndarray]:
    """Return the knots of the horizons `start` + 1 to `stop`, and the matrix that interpolates them.

    The regressions' results are smooth, so they are computed hourly after the first half hour.
    """
    horizons = np.arange(start, stop) + 1
    knots = horizons[
        (horizons % SLOTS_PER_HOUR == 0) | (horizons <= 3) | np.isin(horizons, horizons[[0, -1]])
    ]
    return build_horizon_set(tuple(knots.tolist())), build_interpolation_matrix(horizons, knots)


class Forecaster:
    """An online forecaster for `area_count` areas, whose `weekend` holds weekday numbers (Monday is 0).

    `special_days` covers both the history and the slots to forecast. Activity may be in any unit, such as
    events or bytes. `STATE_FIELDS` are its whole state just after `start_day`.
    """

    STATE_FIELDS = ("_history", "_profiles", "_noise", "_regressions", "_event_uplifts", "_current_day")

    def __init__(
        self,
        area_count: int,
        weekend: Weekend = SATURDAY_AND_SUNDAY,
        special_days: SpecialDays = NO_SPECIAL_DAYS,
    ) -> None:
        self._weekend, self._special_days = weekend, special_days
        self._holiday_weekday = get_last_weekend_day(weekend)
        self._reset_state(area_count)

    def _reset_state(self, area_count: int) -> None:
        self._history, self._noise = RecentHistory(area_count), CountingNoise(area_count)
        self._profiles = WeeklyProfileModel(area_count, self._weekend, self._noise)
        self._regressions = ForecastRegressions(area_count)
        self._event_uplifts = EventUplifts(self._special_days.events, area_count)
        self._current_day = np.iinfo(np.int32).min
        self._holiday_weights: np.ndarray | None = None  # cached until the next slot

    def fit(self, activity: np.ndarray, local_slots: np.ndarray) -> Self:
        """Discard the learned state, then `partial_fit` on `activity` and `local_slots`."""
        self._reset_state(activity.shape[1])
        return self.partial_fit(activity, local_slots)

    def partial_fit(self, activity: np.ndarray, local_slots: np.ndarray) -> Self:
        """Learn from the next consecutive slots.

        `activity` has shape (slots, areas), with NaN for a gap. `local_slots` has shape (slots,).
        """
        days = np.maximum.accumulate(np.maximum(local_slots // SLOTS_PER_DAY, self._current_day))
        for run in iter_runs(days):
            self.start_day(local_slots[run.start])
            baseline = self._interpolate_baseline(
                self._get_profile_weekday(self._current_day), local_slots[run]
            )
            usual_activity = self._event_uplifts.extract_slots(
                activity[run],
                baseline * self._profiles.has_profile,
                local_slots[run],
                self._history.today_rows.stop,
            )
            self._history.append_slots(usual_activity, baseline, local_slots[run], self._noise)
            self._holiday_weights = None
        return self

    def start_day(self, local_slot: int) -> None:
        """Learn from the buffered day, if `local_slot`, which is the next slot, is in a later one."""
        if (day := int(local_slot // SLOTS_PER_DAY)) > self._current_day:
            if self._history.today_rows:
                self._train_regressions()
                self._finalize_day()
            self._current_day, self._holiday_weights = day, None

    def export_state(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the state just after `start_day`, as `models.state.export_state` does for `prefix`."""
        return export_state(self, prefix)

    def import_state(self, prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Make this unfitted model continue from the `arrays` that `export_state` returned for `prefix`."""
        import_state(self, prefix, arrays)

    def predict(self, future_local_slots: np.ndarray, origin_count: int = 1) -> ForecastDistribution:
        """Forecast from each of the last `origin_count` fitted slots, which must lie in the current day.

        `future_local_slots` covers the 24 hours after the last fitted slot. The mean has shape (horizons,
        origins, areas).
        """
        origins = self._history.today_rows[-origin_count:]
        local_slots = np.concatenate([self._history.local_slots[-origin_count:], future_local_slots])
        targets = local_slots[HORIZON_SLOTS[:, None] + np.arange(origin_count)]
        inputs = self._collect_inputs(origins, FIXED_HORIZONS, targets)
        log_adjustment, dispersion = self._apply_regressions(inputs, FIXED_HORIZONS)
        baseline = inputs.profile[BASELINE_PLANE, 1:]
        event_size = self._apply_cold_start(log_adjustment, dispersion, origins, FIXED_HORIZONS)
        return self._build_distribution(
            baseline * np.exp(log_adjustment), event_size, dispersion, origins, HORIZON_SLOTS, targets
        )

    def predict_curve(self, future_local_slots: np.ndarray) -> ForecastDistribution:
        """Forecast each of `future_local_slots`, which are the slots after the last fitted one, up to a week.

        Return a curve (see `curve`): the mean and the dispersion have shape (slots, areas). It agrees with
        `predict` at that method's horizons.
        """
        origins, targets = self._history.today_rows[-1:], future_local_slots[:, None]
        area_count = len(self._profiles.has_profile)
        mean, dispersion = (np.empty((len(targets), 1, area_count), np.float32) for _ in range(2))
        run_length = SLOTS_PER_DAY * (MAX_CURVE_VALUES // (SLOTS_PER_DAY * area_count + 1) + 1)
        for start in range(0, len(targets), run_length):
            rows = slice(start, min(start + run_length, len(targets)))
            knots, matrix = _plan_curve(rows.start, rows.stop)
            inputs = self._collect_inputs(origins, knots, targets[knots.slots - 1])
            log_adjustment, knot_dispersion = self._apply_regressions(inputs, knots)
            event_size = self._apply_cold_start(log_adjustment, knot_dispersion, origins, knots)
            np.matmul(matrix, knot_dispersion[:, 0], out=dispersion[rows, 0])
            np.exp(matrix @ log_adjustment[:, 0], out=mean[rows, 0])
            mean[rows] *= self._interpolate_profile(origins, targets[rows], plane_count=1)[BASELINE_PLANE]
        horizons = np.arange(len(targets)) + 1
        return self._build_distribution(
            mean, event_size, dispersion, origins, horizons, targets
        ).select_last_origin()

    def get_baseline(self, slot_count: int = 1) -> np.ndarray:
        """Return the profile at the last `slot_count` slots, with shape (slots, areas).

        It is NaN until an area has a full week of history, including a weekend.
        """
        baseline = self._history.values[BASELINE, -slot_count:]
        return np.where(self._profiles.observed_day_counts >= 6.5, baseline, np.nan)

    def _get_profile_weekday(self, day: int) -> int:
        return self._holiday_weekday if day in self._special_days.holidays else int(get_weekday(day))

    def _interpolate_baseline(
        self, weekday: int, local_slots: np.ndarray, areas: np.ndarray | slice = ALL_AREAS
    ) -> np.ndarray:
        knots = self._profiles.get_profile(weekday)[BASELINE_PLANE][:, areas]
        return INTERPOLATION_BASIS[local_slots % SLOTS_PER_DAY] @ knots

    def _interpolate_profile(
        self, origins: range, targets: np.ndarray, areas: slice = ALL_AREAS, plane_count: int = 4
    ) -> np.ndarray:
        """Return the profile's first `plane_count` planes at the local slots `targets` (any, `origins`)."""
        days, area_count = targets // SLOTS_PER_DAY, len(self._profiles.has_profile[areas])
        values = np.empty((plane_count, *targets.shape, area_count), np.float32)
        for day in range(days.min(), days.max() + 1):
            mask, profile = days == day, self._profiles.get_profile(self._get_profile_weekday(day))
            values[:, mask] = (
                INTERPOLATION_BASIS[targets[mask] % SLOTS_PER_DAY] @ profile[:plane_count, :, areas]
            )
        if (weights := self._get_holiday_weights(origins)).any():
            holiday_baseline = self._interpolate_baseline(self._holiday_weekday, targets, areas)
            shares = (weights * (days == self._current_day))[..., None]
            values[BASELINE_PLANE] += shares * (holiday_baseline - values[BASELINE_PLANE])
        return values

    def _collect_inputs(
        self, origins: range, horizons: HorizonSet, targets: np.ndarray, areas: slice = ALL_AREAS
    ) -> FeatureInputs:
        """Return the inputs for the history's rows `origins`, and the local slots `targets` at `horizons`."""
        history, profiles = self._history, self._profiles
        values = history.values if areas is ALL_AREAS else np.ascontiguousarray(history.values[..., areas])
        sums = sum_windows(horizons.kernels, values[:ROUGHNESS], origins)
        if (weights := self._get_holiday_weights(origins)).any():
            contrast = np.zeros_like(values[:1])
            contrast[0, history.today_rows.start :] = self._compute_holiday_contrast(areas)
            sums[BASELINE] += weights[:, None] * sum_windows(horizons.kernels, contrast, origins)[0]
        origin_slots = history.local_slots[origins.start - history.today_rows.start :: origins.step][
            : len(origins)
        ]
        days_ahead = np.maximum(targets // SLOTS_PER_DAY - self._current_day, 0)
        weekdays = (self._get_profile_weekday(self._current_day + day) for day in range(days_ahead.max() + 1))
        day_types = np.array([weekday in self._weekend for weekday in weekdays], np.intp)
        is_unlearned = (days_ahead > 0) & (day_types[days_ahead] == day_types[0])
        is_unlearned &= targets % SLOTS_PER_DAY <= origin_slots % SLOTS_PER_DAY
        return FeatureInputs(
            sums,
            sum_windows(horizons.kernels[ROUGHNESS_KERNELS], values[ROUGHNESS:], origins)[0],
            self._interpolate_profile(origins, np.concatenate([origin_slots[None], targets]), areas),
            profiles.day_counts[:, areas][day_types[days_ahead]],
            is_unlearned[..., None],
            self._noise.event_size[areas],
            self._noise.ratio_prior[areas],
            profiles.persistence[areas],
        )

    def _apply_regressions(
        self, inputs: FeatureInputs, horizons: HorizonSet
    ) -> tuple[np.ndarray, np.ndarray]:
        groups = assign_groups(self._profiles.mean_activity, self._noise.event_size)
        return self._regressions.compute_parameters(build_features(inputs, horizons), groups, horizons)

    def _apply_cold_start(
        self, log_adjustment: np.ndarray, dispersion: np.ndarray, origins: range, horizons: HorizonSet
    ) -> np.ndarray:
        """Overwrite both arrays for the areas with no profile, and return the event size (origins, areas)."""
        event_size = np.tile(self._noise.event_size, (len(origins), 1))
        if len(areas := np.flatnonzero(~self._profiles.has_profile)):
            scale, event_size[:, areas], dispersion[..., areas] = forecast_cold_start(
                self._history.values[:ROUGHNESS].take(areas, axis=2),
                origins,
                horizons,
                has_network_shape=len(areas) < event_size.shape[1],
            )
            log_adjustment[..., areas] = np.log(scale, out=np.full_like(scale, -200), where=scale > 0)
        return event_size

    def _build_distribution(
        self,
        mean: np.ndarray,
        event_size: np.ndarray,
        dispersion: np.ndarray,
        origins: range,
        horizons: np.ndarray,
        targets: np.ndarray,
    ) -> ForecastDistribution:
        """Apply the special days to `mean` and `dispersion` (`horizons`, `origins`, areas), in place."""
        has_profile = self._profiles.has_profile
        self._special_days.widen_holidays(dispersion, horizons, targets)
        self._event_uplifts.apply_uplifts(
            mean, dispersion, np.array(origins), targets, self._noise.event_size
        )
        resolution = np.where(has_profile, self._noise.resolution, CONTINUOUS_RESOLUTION)
        return ForecastDistribution(mean, event_size, dispersion, resolution)

    def _get_holiday_weights(self, origins: range) -> np.ndarray:
        """Return the current day's similarity to a holiday, from 0 to 1, after each of the rows `origins`."""
        history, profiles, areas = self._history, self._profiles, self._regressions.sample_areas
        if self._get_profile_weekday(self._current_day) in self._weekend or not profiles.has_full_week:
            return np.zeros(len(origins), np.float32)
        if self._holiday_weights is None:
            actual, baseline = history.today_values[:OBSERVED, :, areas] * profiles.has_profile[areas]
            contrast = self._compute_holiday_contrast(areas) * profiles.has_profile[areas]
            self._holiday_weights = estimate_holiday_weights(
                actual, baseline, contrast, self._noise.event_size[areas]
            )
        return self._holiday_weights[origins.start - history.today_rows.start :: origins.step][: len(origins)]

    def _compute_holiday_contrast(self, areas: slice = ALL_AREAS) -> np.ndarray:
        """Return the change in the current day's baseline for `areas` if the day were a holiday."""
        today = self._history.today_values[..., areas]
        holiday_baseline = self._interpolate_baseline(self._holiday_weekday, self._history.local_slots, areas)
        return holiday_baseline * today[OBSERVED] - today[BASELINE]

    def _train_regressions(self) -> None:
        history, profiles, regressions = self._history, self._profiles, self._regressions
        if len(history.today_rows) != SLOTS_PER_DAY or self._current_day in self._special_days.holidays:
            regressions.skip_day()
            return
        areas, offsets, forecasts = regressions.sample_areas, regressions.origins, None
        event_size = self._noise.event_size[areas]
        groups = assign_groups(profiles.mean_activity[areas], event_size)
        if regressions.needs_forecasts(profiles.persistence):
            origins = history.today_rows[offsets.start :: offsets.step]
            targets = history.local_slots[offsets] + HORIZON_SLOTS[:, None]
            inputs = self._collect_inputs(origins, FIXED_HORIZONS, targets, areas)
            baseline = inputs.profile[BASELINE_PLANE, 1:] * profiles.has_profile[areas]
            forecasts = regressions.build_training_forecasts(
                build_features(inputs, FIXED_HORIZONS), groups, baseline
            )
        regressions.add_day(
            forecasts, history.today_values[..., areas][[ACTUAL, OBSERVED]], groups, event_size
        )

    def _finalize_day(self) -> None:
        history, profiles, today = self._history, self._profiles, self._history.today_values
        weekday, had_profile = self._get_profile_weekday(self._current_day), profiles.has_profile
        if holiday_weight := self._get_holiday_weights(history.today_rows[-1:])[0]:
            today[BASELINE] += holiday_weight * self._compute_holiday_contrast()
        self._event_uplifts.finalize_day()
        # A holiday stands in for the weekend only until a full week has been observed.
        is_holiday = self._current_day in self._special_days.holidays
        level_change = np.ones_like(profiles.mean_activity)
        if today[OBSERVED].any() and not (is_holiday and profiles.has_full_week):
            self._noise.update_event_size(today[ACTUAL], today[OBSERVED])
            level_change = profiles.add_day(
                weekday, history.local_slots % SLOTS_PER_DAY, today[ACTUAL], today[OBSERVED]
            )
            self._noise.update_ratio_prior(profiles.mean_activity)
        # An area that has just gained a profile had only the network's shape as its baseline.
        if len(areas := np.flatnonzero(had_profile != profiles.has_profile)):
            history.replace_baseline(
                self._interpolate_baseline(weekday, history.local_slots, areas), areas, self._noise
            )
        # A deviation from a poorly known day type, as on the first weekend, says little about the other type.
        next_weekday = self._get_profile_weekday(self._current_day + 1)
        discount = profiles.compute_excess_uncertainty(weekday, next_weekday)
        today[BASELINE] += discount * (today[ACTUAL] / level_change - today[BASELINE])
        history.advance_day(level_change)
