"""Each subscriber's routine: home and work, and from the topics their presence probabilities and a group."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from models.kernels import kernel
from models.routines.home_work import infer_home_work
from models.routines.topics import TimePatterns
from models.routines.visits import DAYS_PER_WEEK, HOURS_PER_DAY, Visits

HOME, WORK, OTHER = ROLES = range(3)
GROUPS = ("unknown", "works_away", "stays_home", "other")

WORKING_HOURS = (np.arange(HOURS_PER_DAY) >= 8) & (np.arange(HOURS_PER_DAY) < 17)
_SHIFTS = np.stack([np.roll(WORKING_HOURS, hours) for hours in range(HOURS_PER_DAY)], 1).astype(np.float32)

# The share of the working day spent in one role that assigns a subscriber to a group.
MIN_GROUP_PROBABILITY = {WORK: 0.3, HOME: 0.5}


@dataclass(frozen=True)
class RoutineProfiles:
    """One row for each subscriber."""

    topic_mixture: NDArray[np.float32]
    """The paper's θ: the share of records in each topic."""
    home: NDArray[np.int64]
    work: NDArray[np.int64]
    """Cells, or -1 where the evidence is insufficient."""
    confidence: NDArray[np.float64]
    """The probability that the home and the workplace are correct, (subscribers, 2); NaN for none."""
    group: NDArray[np.uint8]
    """An index into `GROUPS`."""
    presence: NDArray[np.float32]
    """The probability of each role, by (working day or weekend, hour, role)."""
    sightings: NDArray[np.float32]
    """Records on working days, by (hour, role)."""


def get_location_cells(visits: Visits, locations: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the cells of `locations`, which index `visits`. A location of -1 gives -1."""
    return np.append(visits.cell, -1)[locations]


def compute_profiles(
    visits: Visits, patterns: TimePatterns, weekend_days: tuple[int, ...]
) -> RoutineProfiles:
    """Fold `visits` in under `patterns`, and return the profiles. In `weekend_days`, Monday is 0."""
    is_weekend = np.isin(np.arange(DAYS_PER_WEEK), weekend_days)
    subscriber_count, week = visits.subscriber_count, patterns.weekly_probabilities
    home_work = infer_home_work(visits, weekend_days)
    home, work = home_work.location
    # Records from before a move keep the role that their location had then. The last entry absorbs -1.
    role = np.full(len(visits.cell) + 1, OTHER)
    for locations in (np.where(home_work.location < 0, -1, home_work.former_location), home_work.location):
        role[locations[HOME]], role[locations[WORK]] = HOME, WORK
    role = role[:-1]

    by_role = np.zeros((subscriber_count, len(ROLES), week.shape[2]), np.float32)
    sightings = np.zeros((subscriber_count, HOURS_PER_DAY, len(ROLES)), np.float32)
    weight = np.ascontiguousarray(patterns.fold_in(visits))
    rows = visits.row_starts, visits.weekday, visits.hour, visits.record_count
    _sum_by_role(visits.location_starts, role, weight, *rows, ~is_weekend, by_role, sightings)
    mixture = by_role.sum(axis=1)
    mixture[np.diff(visits.location_starts) == 0] = 1 / mixture.shape[1]

    # P(location | weekday, hour) is the location's weights times the topics' probabilities, over their total.
    week = week.reshape(DAYS_PER_WEEK * HOURS_PER_DAY, -1)
    hourly = (by_role.reshape(-1, week.shape[1]) @ week.T).reshape(subscriber_count, len(ROLES), len(week))
    hourly /= (mixture @ week.T)[:, None]
    day_type_weights = np.stack([days / days.sum().clip(1) for days in (~is_weekend, is_weekend)])
    averaging_matrix = np.kron(day_type_weights.T, np.eye(HOURS_PER_DAY)).astype(np.float32)
    presence = hourly.reshape(-1, len(week)) @ averaging_matrix
    presence = presence.reshape(subscriber_count, len(ROLES), 2, HOURS_PER_DAY).transpose(0, 2, 3, 1)
    return RoutineProfiles(
        mixture,
        get_location_cells(visits, home),
        get_location_cells(visits, work),
        np.where(home_work.location < 0, np.nan, home_work.confidence).T,
        _classify_routines(presence[:, 0], home >= 0),
        presence,
        sightings,
    )


def _classify_routines(working_day: NDArray, has_home: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return indices into `GROUPS`, from the role probabilities `working_day` (subscribers, hours, roles)."""
    at_work = (working_day[:, :, WORK] @ _SHIFTS).max(axis=1) / WORKING_HOURS.sum()
    at_home = working_day[:, WORKING_HOURS, HOME].mean(axis=1)
    cases = [~has_home, at_work >= MIN_GROUP_PROBABILITY[WORK], at_home >= MIN_GROUP_PROBABILITY[HOME]]
    return np.select(cases, [0, 1, 2], 3).astype(np.uint8)


@kernel
def _sum_by_role(  # type: ignore[no-untyped-def]
    location_starts, role, weight, row_starts, weekday, hour, count, is_working_day, by_role, sightings
):
    """Add each location's `weight` to `by_role`, and its working days' records to `sightings`."""
    for subscriber in range(len(location_starts) - 1):
        for location in range(location_starts[subscriber], location_starts[subscriber + 1]):
            for topic in range(weight.shape[1]):
                by_role[subscriber, role[location], topic] += weight[location, topic]
            for row in range(row_starts[location], row_starts[location + 1]):
                sightings[subscriber, hour[row], role[location]] += count[row] * is_working_day[weekday[row]]
