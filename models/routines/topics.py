"""The topics' shared time patterns, and the fold-in of subscribers under them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.kernels import kernel
from models.routines.simd import SIMD_WIDTH, broadcast_scalar, load_vector, store_vector, sum_lanes
from models.routines.visits import DAYS_PER_WEEK, HOURS_PER_DAY, Visits

# The paper names its priors but gives no values.
ALPHA = 1.0
BETA = 0.05
GAMMA = 1.0
FOLD_IN_ITERATIONS = 12


@kernel
def _fold_in_subscribers(location_starts, row_starts, weekday, hour, count, week, topic_count, weight):  # type: ignore[no-untyped-def]
    """Replace `weight` by θ_uk·φ_ulk, from expected topic counts in place of sampled ones.

    `week` is shaped (hours of the week, `SIMD_WIDTH`), with zeros in the lanes from `topic_count` on.
    """
    zero, alpha, beta = broadcast_scalar(0), broadcast_scalar(ALPHA), broadcast_scalar(BETA)
    for u in range(len(location_starts) - 1):
        first, end = location_starts[u], location_starts[u + 1]
        total_count = topic_count * ALPHA
        for row in range(row_starts[first], row_starts[end]):
            total_count += count[row]
        for _ in range(FOLD_IN_ITERATIONS):
            n_u = zero
            for location in range(np.uint64(first), np.uint64(end)):
                n_l, prior = zero, load_vector(weight, location)
                for row in range(
                    np.uint64(row_starts[location]), np.uint64(row_starts[location + np.uint64(1)])
                ):
                    joint = load_vector(week, weekday[row] * HOURS_PER_DAY + hour[row]) * prior
                    n_l = n_l + joint * broadcast_scalar(count[row]) / sum_lanes(joint)
                store_vector(weight, location, n_l)
                n_u = n_u + n_l
            scale = (n_u + alpha) / (
                broadcast_scalar(total_count) * (n_u + broadcast_scalar((end - first) * BETA))
            )
            for location in range(first, end):
                store_vector(weight, location, (load_vector(weight, location) + beta) * scale)


@dataclass(frozen=True)
class TimePatterns:
    """The paper's ψ: for each topic (a column), a distribution over weekdays and one over hours."""

    weekday: NDArray[np.float64]
    hour: NDArray[np.float64]

    @classmethod
    def create_initial(cls, topic_count: int) -> TimePatterns:
        """Return `topic_count` broad peaks spaced evenly over the day, as the sampler's initial patterns."""
        hour = np.exp(
            2
            * np.cos(
                2
                * np.pi
                * (np.arange(HOURS_PER_DAY)[:, None] / HOURS_PER_DAY - np.arange(topic_count) / topic_count)
            )
        )
        return cls(np.full((DAYS_PER_WEEK, topic_count), 1 / DAYS_PER_WEEK), hour / hour.sum(axis=0))

    @property
    def weekly_probabilities(self) -> NDArray[np.float32]:
        """P(weekday, hour | topic), of shape (7, 24, topics)."""
        return np.ascontiguousarray(self.weekday[:, None] * self.hour[None], np.float32)

    def fold_in(self, visits: Visits) -> NDArray[np.float32]:
        """Return P(location, topic | subscriber) (locations, topics) for `visits`, with the patterns fixed.

        It is deterministic, so a subscriber's result does not depend on the other subscribers.
        """
        topic_count, weight = self.hour.shape[1], np.ones((len(visits.cell), SIMD_WIDTH), np.float32)
        week = np.zeros((DAYS_PER_WEEK * HOURS_PER_DAY, SIMD_WIDTH), np.float32)
        week[:, :topic_count] = self.weekly_probabilities.reshape(len(week), topic_count)
        _fold_in_subscribers(
            visits.location_starts,
            visits.row_starts,
            visits.weekday,
            visits.hour,
            visits.record_count,
            week,
            topic_count,
            weight,
        )
        return weight[:, :topic_count]
