"""Each area's baseline activity by weekday and time of day, updated at the end of each day.

The profile is an exponentially weighted mean of days at half-hourly knots. Each day also rescales all earlier
days towards its own level, so a change of level is followed faster than a change of shape. With little data a
weekday is shrunk towards its day type (workday or weekend), then all days, then the network's shape.
"""

import numpy as np

from models.activity.distribution import EPSILON
from models.activity.local_time import SLOTS_PER_DAY, Weekend
from models.activity.noise import CountingNoise
from models.activity.window_sums import compute_log_ratio

KNOT_SLOTS = 3
KNOT_COUNT = SLOTS_PER_DAY // KNOT_SLOTS + 1
# Row s interpolates the knots at the middle of the day's slot s.
INTERPOLATION_BASIS = np.maximum(
    1 - np.abs((np.arange(SLOTS_PER_DAY)[:, None] + 0.5) / KNOT_SLOTS - np.arange(KNOT_COUNT)), 0
).astype("f4")
# The planes of a weekday's profile: the baseline, the log ratios to it of all workdays and of the day type's
# recent days, and the variance of slots around it, relative to its square and without counting noise.
BASELINE_PLANE, WORKDAY_PLANE, RECENT_PLANE, DISPERSION_PLANE = range(4)

HALF_LIFE_DAYS, RECENT_HALF_LIFE_DAYS, DISPERSION_HALF_LIFE_DAYS = 24, 2.5, 10
# The share of a day's deviation in level that the profile adopts, and the extra share in its first days.
LEVEL_GAIN, INITIAL_LEVEL_GAIN, INITIAL_HALF_LIFE_DAYS = 0.18, 0.6, 3
# The limit on that log deviation, unless the previous day deviated in the same direction.
MAX_LEVEL_DEVIATION = 0.25
# A day whose log level is this far from the profile's has half the weight.
ATYPICAL_DEVIATION = 0.4
# A knot is learned up to this many standard deviations above the profile, which limits a surge's effect.
MAX_LEARNED_SIGMAS = 1.2
# With this many days behind it, a day type's profile is half certain.
CERTAIN_DAY_COUNT = 2.8
# A knot below this share of the profile is an outage, and has little weight.
OUTAGE_RATIO = 0.25
# The prior strength of each coarser profile, as (slots, events).
NETWORK_PRIOR, ALL_DAYS_PRIOR, DAY_TYPE_PRIOR = (0.06, 8.0), (0.15, 8.0), (1.5, 30.0)
PERSISTENCE_FORGETTING_FACTOR, PERSISTENCE_PRIOR_STRENGTH, MIN_PERSISTENCE = 0.55, 0.6, 0.15


def _build_smoothing_matrix(sigma_knots: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((np.arange(KNOT_COUNT)[:, None] - np.arange(KNOT_COUNT)) / sigma_knots) ** 2)
    weights[weights < 1e-4] = 0
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


NARROW_SMOOTHING, WIDE_SMOOTHING = _build_smoothing_matrix(0.6), _build_smoothing_matrix(3)


class WeeklyProfileModel:
    """The profiles of `area_count` areas, given the `weekend` and the areas' counting `noise`.

    `day_counts` (workdays and weekend days, areas) is the weight of the days behind them. `persistence`
    (areas,) is the share, from 0 to 1, of a day's deviation that has lately recurred on the next day.
    """

    STATE_FIELDS = (
        "_weekday_sums",
        "_recent_sums",
        "_squared_error_sums",
        "_last_day",
        "_last_level_deviation",
        "_persistence_sums",
        "_seen_weekdays",
        "day_counts",
        "observed_day_counts",
        "persistence",
        "mean_activity",
        "has_profile",
    )

    def __init__(self, area_count: int, weekend: Weekend, noise: CountingNoise) -> None:
        self._day_types, self._noise = [int(day in weekend) for day in range(7)], noise
        self._day_type_matrix = np.eye(2, dtype=np.float32)[:, self._day_types]
        # Each of these three holds weighted sums by knot, then their weights in slots.
        self._weekday_sums = np.zeros((7, 2, KNOT_COUNT, area_count), np.float32)
        self._recent_sums = np.zeros((2, 2, KNOT_COUNT, area_count), np.float32)
        self._squared_error_sums = np.zeros((2, KNOT_COUNT, area_count), np.float32)
        self._last_day = np.zeros((KNOT_COUNT, area_count), np.float32)
        self._persistence_sums, self.day_counts = np.zeros((2, 2, area_count), np.float32)
        self._last_level_deviation, self.observed_day_counts, self.persistence, self.mean_activity = np.zeros(
            (4, area_count), np.float32
        )
        self._seen_weekdays, self.has_profile = np.zeros(7, bool), np.zeros(area_count, bool)
        self._profile_cache: dict[int, np.ndarray] = {}
        self._day_type_cache: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None = None

    @property
    def has_full_week(self) -> bool:
        return bool(self._seen_weekdays.all())

    def get_profile(self, weekday: int) -> np.ndarray:
        """Return the profile (planes, knots, areas) of `weekday`.

        The baseline of an area with no profile is the network's shape, whose mean is near 1.
        """
        if weekday not in self._profile_cache:
            self._day_type_cache = self._day_type_cache or self._estimate_day_types()
            day_type, (shapes, baselines, recent, dispersion) = self._day_types[weekday], self._day_type_cache
            baseline = baselines[day_type]
            # A weekday differs smoothly from its day type; the high-frequency difference is mostly noise.
            sums, weights = self._weekday_sums[weekday]
            knots = self._shrink_sums(sums, weights, baseline, DAY_TYPE_PRIOR)
            ratio = WIDE_SMOOTHING @ (knots / (baseline + EPSILON))
            profile = self._profile_cache[weekday] = np.empty((4, *ratio.shape), np.float32)
            profile[BASELINE_PLANE] = np.where(self.has_profile, baseline * ratio, shapes[day_type])
            # Workdays resemble each other, and the days of a weekend often do not.
            profile[WORKDAY_PLANE] = 0 if day_type else -np.log(ratio.clip(0.1, 10))
            profile[RECENT_PLANE], profile[DISPERSION_PLANE] = recent[day_type], dispersion
        return self._profile_cache[weekday]

    def compute_excess_uncertainty(self, weekday: int, other_weekday: int) -> np.ndarray:
        """Return how much less certain the profile of `weekday` is than that of `other_weekday`.

        The result has shape (areas,), and runs from 0 to 1.
        """
        return self._compute_type_uncertainty(self._day_types[weekday], self._day_types[other_weekday])

    def _compute_type_uncertainty(self, day_type: int, other_day_type: int) -> np.ndarray:
        day_counts = self.day_counts[[day_type, other_day_type]]
        uncertainty = 1 / (1 + (day_counts / CERTAIN_DAY_COUNT) ** 4)
        return np.maximum(uncertainty[0] - uncertainty[1], 0)

    def add_day(
        self, weekday: int, slots_of_day: np.ndarray, activity: np.ndarray, observed: np.ndarray
    ) -> np.ndarray:
        """Learn a complete day that fell on `weekday`, and return the factor (areas,) on the profile's level.

        `activity` and its `observed` mask have shape (slots, areas), and `activity` is zero where unobserved.
        `slots_of_day` has shape (slots,).
        """
        basis, profile, day_type = (
            INTERPOLATION_BASIS[slots_of_day],
            self.get_profile(weekday),
            self._day_types[weekday],
        )
        baseline, day_count = profile[BASELINE_PLANE] * self.has_profile, self.day_counts[day_type]
        day = np.stack([basis.T @ activity, basis.T @ observed])
        coverage = np.minimum(day[1].sum(axis=0) / SLOTS_PER_DAY, 1)
        # Errors of a poorly known day type, as on the first weekend, must not move the other's forecasts.
        relevance = 1 - self._compute_type_uncertainty(day_type, 1 - day_type)
        self._update_persistence(day, baseline, relevance)
        self._update_dispersion(
            basis, activity, observed * (self.has_profile & (day_count > 0.3)), baseline, coverage
        )
        sigma = np.sqrt(profile[DISPERSION_PLANE] + 4 / (1 + day_count) ** 3)
        deviation = self._limit_outliers(day, baseline, sigma)
        level_change, weight = self._estimate_level_change(
            deviation * relevance, day_count, coverage, profile[DISPERSION_PLANE].mean(axis=0)
        )

        # Sums decay only as far as an area was observed, so the profile of an absent one never expires.
        for sums, half_life in (
            (self._weekday_sums, HALF_LIFE_DAYS),
            (self._recent_sums, RECENT_HALF_LIFE_DAYS),
        ):
            decay = np.exp2(coverage / -half_life)
            sums *= np.stack([decay * level_change, decay])[:, None]
        self._weekday_sums[weekday] += weight * day
        self._recent_sums[day_type] += day
        self.day_counts *= np.exp2(coverage / -HALF_LIFE_DAYS)
        self.day_counts[day_type] += coverage**2
        self.observed_day_counts += coverage
        self._seen_weekdays[weekday] = True

        total, slot_count = np.einsum("wska->sa", self._weekday_sums)
        self.has_profile = (self.observed_day_counts >= 0.5) & (self.has_profile | (total > 0))
        # A pseudo-count of half an event keeps the mean of an area without activity positive.
        self.mean_activity = (total + self._noise.event_size / 2) / (slot_count + EPSILON) * self.has_profile
        self._profile_cache, self._day_type_cache = {}, None
        return level_change

    def _limit_outliers(self, day: np.ndarray, baseline: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Limit the surges and outages in `day`'s sums and weights in place, and return its log level.

        `sigma` is the standard deviation of a knot relative to `baseline`. Both are (knots, areas).
        """
        expected, event_size = baseline * day[1], self._noise.event_size
        prior, few_events = 10 * event_size, 9 * event_size
        level = (day[0].sum(axis=0) + prior) / (expected.sum(axis=0) + prior)
        bound = (1 + MAX_LEARNED_SIGMAS * sigma) * expected * np.maximum(level, 1) + few_events
        np.minimum(day[0], bound, out=day[0], where=self.has_profile)
        day *= np.where(
            day[0] + few_events < OUTAGE_RATIO * np.minimum(level, 1) * expected, np.float32(0.05), 1
        )
        return (
            compute_log_ratio(day[0].sum(axis=0), (baseline * day[1]).sum(axis=0), prior) * self.has_profile
        )

    def _estimate_level_change(
        self, deviation: np.ndarray, day_count: np.ndarray, coverage: np.ndarray, dispersion: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor on the profile's level and the day's weight, from its log level `deviation`.

        `day_count` days of its type precede the day, and `coverage` is its observed share. All are (areas,).
        """
        event_size, uncertainty = self._noise.event_size, 1 / (1 + day_count) ** 3
        counting_variance = event_size / (SLOTS_PER_DAY * self.mean_activity + event_size)
        gain = LEVEL_GAIN + INITIAL_LEVEL_GAIN * np.exp2(self.observed_day_counts / -INITIAL_HALF_LIFE_DAYS)
        gain *= coverage * day_count / (day_count + 0.2) / (1 + 200 * counting_variance + 3 * dispersion)
        confirmed = np.maximum(self._last_level_deviation * np.sign(deviation), 0)
        limit = MAX_LEVEL_DEVIATION + confirmed + 4 * uncertainty
        change = gain * deviation.clip(-limit, limit)
        self._last_level_deviation = remainder = deviation - change
        tolerance = ATYPICAL_DEVIATION**2 + 9 * counting_variance + uncertainty + confirmed**2
        return np.exp(change), tolerance / (tolerance + remainder**2)

    def _update_persistence(self, day: np.ndarray, baseline: np.ndarray, weight: np.ndarray) -> None:
        """Regress `day`'s deviation from `baseline` (knots, areas) on the previous day's, with `weight`."""
        means = (day[0] + 1e-3 * baseline) / (day[1] + 1e-3)
        scale = baseline + self._noise.ratio_prior
        deviations = (
            WIDE_SMOOTHING @ (np.stack([means, self._last_day]) - baseline) / scale * self.has_profile
        )
        # The denominator limits each knot's influence, so that one surge does not decide the slope.
        variance = 0.03 + self._noise.event_size / (9 * scale) + 0.1 * (deviations**2).sum(axis=0)
        self._persistence_sums *= PERSISTENCE_FORGETTING_FACTOR
        self._persistence_sums += (deviations * (deviations[1] * day[1] * weight / variance)).sum(
            axis=1
        ) / SLOTS_PER_DAY
        slope = self._persistence_sums[0] / (self._persistence_sums[1] + PERSISTENCE_PRIOR_STRENGTH)
        self.persistence, self._last_day = (slope - MIN_PERSISTENCE).clip(0, 1), means

    def _update_dispersion(
        self,
        basis: np.ndarray,
        activity: np.ndarray,
        weight: np.ndarray,
        baseline: np.ndarray,
        coverage: np.ndarray,
    ) -> None:
        expected = basis @ baseline
        scale = expected + self._noise.ratio_prior
        error = np.minimum(activity - expected, scale) / scale
        excess = error * error - self._noise.event_size / scale * (expected / scale)
        self._squared_error_sums *= np.exp2(coverage / -DISPERSION_HALF_LIFE_DAYS)
        self._squared_error_sums += basis.T @ np.stack([excess * weight, weight])

    def _estimate_day_types(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each day type's network shape, baseline and recent log ratio, then the shared dispersion."""
        by_type = (self._day_type_matrix @ self._weekday_sums.reshape(7, -1)).reshape(self._recent_sums.shape)
        sums, weights = (NARROW_SMOOTHING @ by_type).swapaxes(0, 1)
        # Shapes are multiples of an area's mean activity. A day type with no data takes the other's.
        network, expected = sums @ self.has_profile.astype(np.float32), weights @ self.mean_activity
        prior = 0.15 * self.mean_activity.sum() + EPSILON
        overall = (network.sum(axis=0) + EPSILON) / (expected.sum(axis=0) + EPSILON)
        shapes = ((network + prior * overall) / (expected + prior) + 0.005)[..., None]
        scale = self._shrink_sums(
            sums.sum(axis=0), (weights * shapes).sum(axis=0), self.mean_activity, NETWORK_PRIOR
        )
        baselines = self._shrink_sums(sums, weights, scale * shapes, ALL_DAYS_PRIOR)
        recent = compute_log_ratio(
            self._recent_sums[:, 0], baselines * self._recent_sums[:, 1], KNOT_SLOTS * self._noise.ratio_prior
        )
        # A third of a knot's dispersion is the mean over all times of day.
        errors = self._squared_error_sums
        excess, slot_counts = WIDE_SMOOTHING @ errors + errors.sum(axis=1, keepdims=True) / (2 * KNOT_COUNT)
        return shapes, baselines, recent, np.maximum(excess + 0.003, 0) / (slot_counts + 1.5)

    def _shrink_sums(
        self, sums: np.ndarray, weights: np.ndarray, prior_mean: np.ndarray, prior: tuple[float, float]
    ) -> np.ndarray:
        prior_weight = prior[0] + prior[1] * self._noise.event_size / (prior_mean + EPSILON)
        return (sums + prior_weight * prior_mean) / (weights + prior_weight)
