"""The levels of one set of areas or zones, followed as slots close."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np

from models.activity.alerts import LEAD_SLOTS
from models.activity.backtest import MAX_BATCH_VALUES
from models.activity.chain import ActivityMarkovChain, select_most_probable_level
from models.activity.distribution import ForecastDistribution
from models.activity.levels import UNKNOWN_LEVEL, LevelThresholds
from models.activity.local_time import HORIZON_SLOTS, SLOTS_PER_DAY, Weekend


@dataclass(frozen=True)
class HorizonForecasts:
    """Forecasts from the latest slot, of shape (horizons, areas). `probabilities` is (3, horizons, areas)."""

    level: np.ndarray
    probabilities: np.ndarray
    expected: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class SlotAnomaly:
    slot_index: int
    area_index: int
    kind: int
    activity: float
    expected: float


class LevelTracker:
    """The Markov chain of the areas of `thresholds`, and the past day's accuracy of their forecast levels.

    With `uses_markov`, forecast levels come from the chain, and otherwise from the distribution of activity.
    `weekend` holds weekday numbers (Monday is 0).
    """

    latest_activity: np.ndarray

    def __init__(self, thresholds: LevelThresholds, weekend: Weekend, uses_markov: bool) -> None:
        self.thresholds, self._weekend, self.uses_markov = thresholds, weekend, uses_markov
        self._reset_state(len(thresholds.low))

    def _reset_state(self, area_count: int) -> None:
        self.chain = ActivityMarkovChain(area_count, self._weekend)
        # For each origin of the past day: its observed levels, then its forecast levels.
        self._past_predictions: deque[np.ndarray] = deque(maxlen=SLOTS_PER_DAY)
        self._accuracy_counts: deque[np.ndarray] = deque(maxlen=SLOTS_PER_DAY)

    def fit(self, activity: np.ndarray, local_slots: np.ndarray) -> Self:
        """Discard the learned state, then `partial_fit` on `activity` and `local_slots`."""
        self._reset_state(activity.shape[1])
        return self.partial_fit(activity, local_slots)

    def partial_fit(self, activity: np.ndarray, local_slots: np.ndarray) -> Self:
        """Learn from `activity` (slots, areas) at `local_slots`, from which no forecast was made."""
        self._count_transitions(activity, local_slots)
        self._past_predictions.clear()
        return self

    def partial_fit_score(
        self, activity: np.ndarray, local_slots: np.ndarray, forecast: ForecastDistribution
    ) -> None:
        """Learn from `activity` (origins, areas), score the earlier forecasts of it, and queue `forecast`.

        `forecast` has shape (horizons, origins, areas). `local_slots` covers the origins and the next day.
        """
        levels = self._count_transitions(activity, local_slots[: len(activity)])
        predicted = self._predict_levels(levels, local_slots, forecast)[1]
        for row in range(len(levels)):
            self._record_accuracy(levels[row], predicted[:, row])

    def predict(self, forecast: ForecastDistribution, local_slots: np.ndarray) -> HorizonForecasts:
        """Return the levels and intervals of `forecast` (horizons, areas), made from the last fitted slot.

        `local_slots` covers that slot and the following 24 hours.
        """
        by_origin = ForecastDistribution(
            forecast.mean[:, None], forecast.event_size, forecast.dispersion[:, None], forecast.resolution
        )
        probabilities, levels = self._predict_levels(self.chain.current_levels[None], local_slots, by_origin)
        return HorizonForecasts(
            levels[:, 0], probabilities[:, :, 0], forecast.mean, *forecast.compute_interval()
        )

    def predict_chain_curve(self, local_slots: np.ndarray) -> np.ndarray:
        """Return the paper's chain's level probabilities for a curve, with shape (3, future slots, areas).

        `local_slots` holds the last fitted slot, then the future slots.
        """
        horizons = np.arange(1, len(local_slots))
        return self.chain.predict_proba(self.chain.current_levels[None], local_slots, horizons)[:, :, 0]

    def sum_accuracy_counts(self) -> np.ndarray:
        """Return the past day's counts of scored, correct and unchanged forecasts, of shape (horizons, 3)."""
        return sum(self._accuracy_counts, np.zeros((len(HORIZON_SLOTS), 3), np.int64))

    def _count_transitions(self, activity: np.ndarray, local_slots: np.ndarray) -> np.ndarray:
        levels, self.latest_activity = self.thresholds.classify_activity(activity), activity[-1].copy()
        self.chain.partial_fit(levels, local_slots)
        return levels

    def _predict_levels(
        self, levels: np.ndarray, local_slots: np.ndarray, forecast: ForecastDistribution
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.uses_markov:
            probabilities = self.chain.predict_proba(levels, local_slots)
            return probabilities, select_most_probable_level(probabilities, levels)
        probabilities = forecast.compute_level_probabilities(self.thresholds)
        low, medium, high = probabilities  # `argmax` is several times slower on so short an axis
        return probabilities, np.maximum(medium > low, 2 * (high > np.maximum(low, medium)).view(np.int8))

    def _record_accuracy(self, levels: np.ndarray, predicted: np.ndarray) -> None:
        counts = np.zeros((len(HORIZON_SLOTS), 3), np.int64)
        if len(horizons := HORIZON_SLOTS[len(self._past_predictions) >= HORIZON_SLOTS]):
            rows = [self._past_predictions[-slot_count] for slot_count in horizons.tolist()]
            observed = np.array([predictions[0] for predictions in rows])
            forecast = np.array([predictions[index] for index, predictions in enumerate(rows, 1)])
            is_scorable = (levels != UNKNOWN_LEVEL) & (observed != UNKNOWN_LEVEL)
            masks = is_scorable, is_scorable & (forecast == levels), is_scorable & (observed == levels)
            counts[: len(rows)] = np.bitwise_count(np.packbits(masks, axis=2)).sum(axis=2).T
        self._accuracy_counts.append(counts)
        self._past_predictions.append(np.vstack([levels, predicted.astype(np.int8)]))


def get_backfill_slot_count(area_count: int) -> int:
    """Return how many slots a refit of `area_count` areas forecasts from again: at most two days.

    Those forecasts recover the alerts and the accuracy counts.
    """
    return int(np.clip(2 * MAX_BATCH_VALUES // area_count, 2 * LEAD_SLOTS, 2 * SLOTS_PER_DAY))
