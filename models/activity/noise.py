"""The counting noise of each area's `ForecastDistribution`, updated daily from its activity."""

import numpy as np

from models.activity.distribution import EPSILON

SIGMA_PER_ABSOLUTE_ERROR = float(np.sqrt(np.pi / 2))


class CountingNoise:
    """`event_size`, `resolution` and `ratio_prior`, each of shape (`area_count`,).

    `ratio_prior` is the activity that is added to both sides of a ratio, to shrink it where data is sparse.
    """

    STATE_FIELDS = (
        "event_size",
        "resolution",
        "ratio_prior",
        "_min_change",
        "_max_activity",
        "_second_difference_sums",
    )

    def __init__(self, area_count: int) -> None:
        self.event_size, self.resolution, self.ratio_prior = np.full((3, area_count), EPSILON)
        self._min_change = np.full(area_count, np.inf, np.float32)
        self._max_activity = np.zeros(area_count, np.float32)
        self._second_difference_sums = np.zeros((4, area_count), np.float32)

    def update_ratio_prior(self, mean_activity: np.ndarray) -> None:
        """Update `ratio_prior` from each area's `mean_activity` per slot."""
        self.ratio_prior = self.event_size + 0.02 * mean_activity

    def update_event_size(self, activity: np.ndarray, observed: np.ndarray) -> None:
        """Update `event_size` and `resolution` from a day's `activity` and `observed` mask (slots, areas).

        The counting noise is estimated from second differences, which cancel the trend within the day.
        """
        row_count = len(activity) // 3 * 3
        first, middle, last = (activity[i:row_count:3] for i in range(3))
        is_complete = observed[0:row_count:3] * observed[1:row_count:3] * observed[2:row_count:3]
        second_difference = np.abs(first + last - 2 * middle) * is_complete / np.float32(np.sqrt(6))
        volume = (first + middle + last) * is_complete / 3
        # Quiet hours get the most weight, since in busy hours rate noise dominates the counting noise.
        mean_activity = activity.sum(axis=0) / (observed.sum(axis=0) + EPSILON) + EPSILON
        # The exception is an area whose slots are mostly empty: its large values are single events of its
        # main cell.
        empty_share = ((middle == 0) * is_complete).sum(axis=0) / (is_complete.sum(axis=0) + EPSILON)
        sparse_event_size = empty_share**2 * volume.max(axis=0, initial=0)
        weight = (
            mean_activity / (volume + 10 * (self.event_size + sparse_event_size) + 0.1 * mean_activity)
        ) ** 2
        weight /= weight.sum(axis=0) + EPSILON
        sums = [
            np.einsum("sa,sa->a", weight, term)
            for term in (second_difference**2, volume, second_difference, np.sqrt(volume))
        ]
        self._second_difference_sums = 0.95 * self._second_difference_sums + sums

        change = np.abs(np.diff(activity, axis=0))
        change[change * observed[1:] * observed[:-1] <= 1e-5 * activity[1:]] = np.inf
        np.minimum(self._min_change, change.min(axis=0, initial=np.inf), out=self._min_change)
        np.maximum(self._max_activity, activity.max(axis=0), out=self._max_activity)
        min_change, floor = (
            np.where(self._min_change < np.inf, self._min_change, 0),
            np.maximum(1e-6 * self._max_activity, EPSILON),
        )

        squares, volumes, absolutes, roots = self._second_difference_sums
        # Absolute values overstate the noise of rare events, and squares that of a series with spikes.
        by_squares = (squares + 0.02 * min_change**2) / (volumes + 0.02 * min_change + EPSILON)
        by_absolutes = (SIGMA_PER_ABSOLUTE_ERROR * absolutes / (roots + EPSILON)) ** 2
        self.event_size = np.maximum(np.minimum(by_squares, np.maximum(by_absolutes, min_change)), floor)
        # For integer counts the estimate is near the smallest change, which is then the better estimate.
        np.copyto(self.event_size, min_change, where=np.abs(self.event_size - min_change) < 0.3 * min_change)
        self.resolution = np.clip(min_change, floor, 2 * self.event_size)
