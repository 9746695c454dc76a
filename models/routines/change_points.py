"""The day from which a subscriber's home or workplace is seldom seen, and whether another replaces it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import NDArray

from models.grouped import expand_group_ids
from models.routines.visits import Visits

MIN_LOG_LIKELIHOOD_RATIO = 6.0
MAX_VISIT_RATE_RATIO = 0.25  # after a change point, to before it
# A replacement's visit rate rises by this evidence, to this share of the old location's former rate.
MIN_RISE_LOG_LIKELIHOOD_RATIO = 8.0
MIN_REPLACEMENT_RATE_RATIO = 0.5
# A location that was already frequent, such as a neighbouring cell, has no such rise. It must be seen daily.
MIN_DAILY_VISIT_RATE = 0.9
MIN_DAILY_VISIT_DAYS = 10


@register_jitable
def _compute_log_likelihood(x_log_x: NDArray, successes: Any, trials: Any) -> Any:
    """Return the maximum log-likelihood of `successes` in `trials`, from the table `x_log_x`."""
    return x_log_x[successes] + x_log_x[trials - successes] - x_log_x[trials]


@njit(cache=True, nogil=True)
def _find_change_days(location_starts, day_starts, day, first_day, locations, min_absence_days, x_log_x):  # type: ignore[no-untyped-def]
    change_days, origin = np.full(locations.shape, -1), day.min()
    is_active, is_visited = np.zeros(len(x_log_x), np.int64), np.zeros(len(x_log_x), np.int64)
    for subscriber in range(len(first_day)):
        is_active[:], start, end = 0, max(first_day[subscriber] - origin, 0), 0
        for row in range(
            day_starts[location_starts[subscriber]], day_starts[location_starts[subscriber + 1]]
        ):
            is_active[day[row] - origin], end = 1, max(end, day[row] - origin + 1)
        for role, location in enumerate(locations[:, subscriber]):
            if location < 0:
                continue
            is_visited[:] = 0
            for row in range(day_starts[location], day_starts[location + 1]):
                is_visited[day[row] - origin] = 1
            total_trials, total_visits = is_active[start:end].sum(), is_visited[start:end].sum()
            trials, visits, change_day = 0, 0, -1
            best = _compute_log_likelihood(x_log_x, total_visits, total_trials) + MIN_LOG_LIKELIHOOD_RATIO
            for today in range(start, end - 1):
                trials += is_active[today]
                visits += is_visited[today]
                later_trials, later_visits = total_trials - trials, total_visits - visits
                if later_visits * trials < MAX_VISIT_RATE_RATIO * visits * later_trials:
                    likelihood = _compute_log_likelihood(x_log_x, visits, trials)
                    likelihood += _compute_log_likelihood(x_log_x, later_visits, later_trials)
                    if likelihood > best:
                        best, change_day = likelihood, today + 1
            if 0 <= change_day <= end - min_absence_days[role]:
                change_days[role, subscriber] = origin + change_day
    return change_days


def find_change_days(
    visits: Visits,
    first_day: NDArray[np.int64],
    locations: NDArray[np.int64],
    min_absence_days: tuple[int, int],
) -> NDArray[np.int64]:
    """Return the likeliest day from which each of `locations` (2, subscribers) is seldom seen, or -1.

    Each day of `visits` with a record, from `first_day` (subscribers,) on, is a Bernoulli trial, so a gap in
    the records is no absence. The absence must have lasted `min_absence_days`, by row of `locations`.
    """
    x_log_x = _tabulate_x_log_x(np.ptp(visits.day) + 1)
    day_arrays = visits.location_starts, visits.day_starts, visits.day
    return _find_change_days(*day_arrays, first_day, locations, min_absence_days, x_log_x)


@dataclass(frozen=True)
class PeriodCounts:
    """Arrays of shape (2, locations): the days before the subscriber's change point, then the rest."""

    visit_days: NDArray[np.int64]
    active_days: NDArray[np.int64]
    """The days with a record of the location's subscriber."""

    def is_replacement(self, old: NDArray[np.int64], new: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return whether each of the locations `new` is visited as the same entry of `old` used to be.

        An absence alone is no move: people also stop using their phone at a location.
        """
        visits, trials = self.visit_days[:, new], self.active_days[:, new]
        rates = self.visit_days / self.active_days
        x_log_x = _tabulate_x_log_x(trials.sum(axis=0).max())
        evidence = _compute_log_likelihood(x_log_x, visits, trials).sum(axis=0)
        evidence -= _compute_log_likelihood(x_log_x, visits.sum(axis=0), trials.sum(axis=0))
        has_risen = (evidence >= MIN_RISE_LOG_LIKELIHOOD_RATIO) & (rates[1, new] > rates[0, new])
        is_daily = (rates[1, new] >= MIN_DAILY_VISIT_RATE) & (visits[1] >= MIN_DAILY_VISIT_DAYS)
        return np.asarray(
            is_daily | has_risen & (rates[1, new] >= MIN_REPLACEMENT_RATE_RATIO * rates[0, old])
        )


def count_days_by_period(visits: Visits, change_day: NDArray[np.int64]) -> PeriodCounts:
    """Count the days of `visits` on each side of `change_day` (subscribers,)."""
    location, location_subscriber = expand_group_ids(visits.day_starts), visits.location_subscriber
    subscriber = location_subscriber[location]
    is_later = (visits.day >= change_day[subscriber]).astype(np.int64)
    visit_days = np.bincount(2 * location + is_later, minlength=2 * len(visits.cell)).reshape(-1, 2).T
    is_active = np.zeros((2, visits.subscriber_count, np.ptp(visits.day) + 1), bool)
    is_active[is_later, subscriber, visits.day - visits.day.min()] = True
    return PeriodCounts(visit_days, is_active.sum(axis=2)[:, location_subscriber])


def _tabulate_x_log_x(max_count: int | np.integer) -> NDArray[np.float64]:
    counts = np.arange(max_count + 1)
    return np.asarray(counts * np.log(np.maximum(counts, 1)))
