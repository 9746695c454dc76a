"""The regressions for the forecast's mean and dispersion, and their daily training on a sample of areas.

The forecast is `baseline * exp(weights . features)`. Each day is one step of iteratively reweighted least
squares. The dispersion is fitted to absolute errors: an 80% interval is 1.61 mean absolute errors wide on
each side whether errors are normal or Laplace, so heavy tails and one-off events do not widen it.
"""

import numpy as np

from models.activity.features import DISPERSION_FEATURES, MEAN_FEATURES
from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY
from models.activity.noise import SIGMA_PER_ABSOLUTE_ERROR
from models.activity.regression import Features, HorizonRegression
from models.activity.window_sums import FIXED_HORIZONS, HorizonSet

# This many areas suffice to estimate the parameters that all areas share.
MAX_SAMPLE_AREAS = 300
# Errors are downweighted beyond the first number of standard deviations, and clipped at the second.
HUBER_SIGMAS, CLIP_SIGMAS = 0.8, 2.6
DISPERSION_RANGE = (1e-4, 2.0)
# Beyond a day, the dispersion grows with this power of the horizon.
FAR_DISPERSION_EXPONENT = 0.2
# After the first days of history the weights change slowly, so only one day in each period gives origins.
DAILY_TRAINING_DAYS, TRAINING_PERIOD_DAYS = 21, 5
# Training is daily again while deviations from the profile recur this much, as they do in a holiday season.
UNSTABLE_PERSISTENCE = 0.1
# A forecast is held as each regression's features and prediction, then its mean.
_MEAN_ROWS, _DISPERSION_ROWS = slice(len(MEAN_FEATURES) + 1), slice(len(MEAN_FEATURES) + 1, -1)
_ROW_COUNT = len(MEAN_FEATURES) + len(DISPERSION_FEATURES) + 3


class ForecastRegressions:
    """Both regressions of `area_count` areas, trained on `sample_areas` from the slots of day `origins`."""

    STATE_FIELDS = ("_mean", "_dispersion", "_previous_forecasts", "_day_count")

    def __init__(self, area_count: int) -> None:
        self._mean, self._dispersion = (
            HorizonRegression(MEAN_FEATURES),
            HorizonRegression(DISPERSION_FEATURES),
        )
        self.sample_areas = slice(None, None, area_count // (MAX_SAMPLE_AREAS + 1) + 1)
        # Both strides share no factor with an hour, so the origins cover all of its slots.
        self.origins = range(2, SLOTS_PER_DAY, 5 if area_count <= 30 else 13)
        self._targets = HORIZON_SLOTS[:, None] + self.origins
        sample_count = len(range(area_count)[self.sample_areas])
        self._previous_forecasts = np.zeros((_ROW_COUNT, *self._targets.shape, sample_count), np.float32)
        self._day_count = 0

    def needs_forecasts(self, persistence: np.ndarray) -> bool:
        """Return whether to train on today's origins, given the profile's `persistence` (areas,)."""
        is_scheduled = self._day_count < DAILY_TRAINING_DAYS or self._day_count % TRAINING_PERIOD_DAYS == 0
        return is_scheduled or bool(persistence[self.sample_areas].mean() > UNSTABLE_PERSISTENCE)

    def compute_parameters(
        self, features: tuple[Features, Features], groups: np.ndarray, horizons: HorizonSet
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the forecast over the baseline, and the dispersion.

        `features` are `build_features`' at `horizons`, and `groups` is `assign_groups`' mask. Both results
        have shape (horizons, origins, areas).
        """
        dispersion = self._dispersion.apply_weights(features[1], groups, horizons)
        if horizons.slots[-1] > SLOTS_PER_DAY:
            growth = np.maximum(horizons.slots / SLOTS_PER_DAY, 1) ** FAR_DISPERSION_EXPONENT
            dispersion *= growth.astype(np.float32)[:, None, None]
        return self._mean.apply_weights(features[0], groups, horizons), dispersion.clip(*DISPERSION_RANGE)

    def skip_day(self) -> None:
        """Discard the forecasts of a day that is not learned from."""
        self._previous_forecasts[:] = 0

    def build_training_forecasts(
        self, features: tuple[Features, Features], groups: np.ndarray, baseline: np.ndarray
    ) -> np.ndarray:
        """Return the forecasts from the `sample_areas`' `features` and `groups`, for `add_day`.

        The targets' `baseline` (horizons, `origins`, areas) is zero for an area with no profile.
        """
        forecasts = np.empty_like(self._previous_forecasts)
        predictions = self.compute_parameters(features, groups, FIXED_HORIZONS)
        for rows, values, prediction in zip(
            (_MEAN_ROWS, _DISPERSION_ROWS), features, predictions, strict=True
        ):
            forecasts[rows][: len(values.by_origin)] = values.by_origin[:, None]
            forecasts[rows][len(values.by_origin) :] = [*values.by_target, prediction]
        forecasts[-1] = baseline * np.exp(predictions[0])
        return forecasts

    def add_day(
        self, forecasts: np.ndarray | None, day: np.ndarray, groups: np.ndarray, event_size: np.ndarray
    ) -> None:
        """Learn from the targets in a day: those of its own `forecasts`, if any, and of the previous day's.

        `day` (2, slots, areas) holds its activity and its observed mask. That, `groups` and `event_size`
        cover the `sample_areas`.
        """
        self._day_count += 1
        if forecasts is None:
            if not self._previous_forecasts[-1].any():
                return
            forecasts = np.zeros_like(self._previous_forecasts)
        samples = np.where((self._targets >= SLOTS_PER_DAY)[..., None], self._previous_forecasts, forecasts)
        self._previous_forecasts = forecasts

        actual, observed = day[:, self._targets % SLOTS_PER_DAY]
        mean, weight = (
            np.maximum(samples[-1], 1e-4 * event_size),
            self.origins.step * observed * (samples[-1] > 0),
        )
        # Errors, variances and the size of one event are all relative to the mean.
        one_event = event_size / mean
        variance = one_event + samples[_DISPERSION_ROWS][-1] + DISPERSION_RANGE[0]
        sigma = np.sqrt(variance)
        # The bound always admits a few events in a quiet area.
        bound = CLIP_SIGMAS * sigma + 3 * one_event * np.exp(-1 / (3 * one_event))
        error = np.minimum(np.maximum(actual / mean - 1, -bound), bound)
        absolute_error = np.abs(error)

        samples[_MEAN_ROWS][-1] += error
        huber_factor = np.maximum(absolute_error / (HUBER_SIGMAS * sigma + one_event), 1)
        self._mean.update_weights(samples[_MEAN_ROWS], weight / (variance * huber_factor), groups)
        # One Newton step towards the variance that the absolute error implies, or its square for rare events.
        implied = 2 * SIGMA_PER_ABSOLUTE_ERROR * absolute_error * sigma - variance
        implied += np.exp(-1 / one_event) * (error * error - implied)
        samples[_DISPERSION_ROWS][-1] = implied - one_event
        self._dispersion.update_weights(samples[_DISPERSION_ROWS], weight / (variance + 0.002) ** 2, groups)
