"""Features of each subscriber's most visited locations: when they are seen, and what precedes and follows.

A change to them needs new weights, from `python -m benchmarks.home_work_fit`.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from models.routines.visits import DAYS_PER_WEEK, HOURS_PER_DAY, Visits

MIN_DAYS = 2  # distinct days at a candidate location
MAX_CANDIDATES = 10
EARLY_HOURS_MASK = 0b1111  # records before 04:00 end the previous day
GAP_HOURS = (1, 3, 6, 11)
SPAN_HOURS = (1, 4, 10)
# Each counts the days of a type that have a record in a half-open range of hours.
HOUR_RANGES = (
    ("any", 0, 24),
    ("any", 18, 24),
    ("any", 22, 6),
    ("working", 0, 24),
    ("working", 6, 11),
    ("working", 9, 17),
    ("working", 14, 18),
    ("weekend", 0, 24),
    ("weekend", 9, 19),
    ("weekend", 22, 8),
)
SEQUENCE_FEATURE_COUNT = 8 + 2 * len(GAP_HOURS) + len(SPAN_HOURS)


@dataclass(frozen=True)
class Candidates:
    """Each subscriber's locations that may be the home or the workplace, by descending number of days."""

    location: NDArray[np.int64]
    """Indices of the locations in `Visits`, (subscribers, `MAX_CANDIDATES`), padded with -1."""
    features: NDArray[np.float32]
    """(features, candidates), for the entries of `location` other than -1, in row-major order."""


@njit(cache=True, nogil=True)
def _select_candidates(location_starts, day_starts, day, first_day, candidates):  # type: ignore[no-untyped-def]
    """Fill `candidates` with the locations seen on the most days from each subscriber's `first_day` on.

    This is an insertion sort. The last of its `MAX_CANDIDATES + 1` columns takes the rejected locations.
    """
    day_counts = np.zeros(MAX_CANDIDATES + 1, np.int64)
    for subscriber in range(len(first_day)):
        day_counts[:] = MIN_DAYS - 1
        for location in range(location_starts[subscriber], location_starts[subscriber + 1]):
            row, end_row = day_starts[location], day_starts[location + 1]
            while row < end_row and day[row] < first_day[subscriber]:
                row += 1
            rank = MAX_CANDIDATES
            while rank and day_counts[rank - 1] < end_row - row:
                day_counts[rank] = day_counts[rank - 1]
                candidates[subscriber, rank] = candidates[subscriber, rank - 1]
                rank -= 1
            day_counts[rank], candidates[subscriber, rank] = end_row - row, location


@njit(inline="always")
def _add_matches(counts, masks, mask):  # type: ignore[no-untyped-def]
    for column in range(len(masks)):
        counts[column] += masks[column] & np.int32(mask) != 0


@njit(inline="always")
def _keep_highest_bit(mask):  # type: ignore[no-untyped-def]
    for shift in (1, 2, 4, 8, 16):
        mask |= mask >> shift
    return mask ^ mask >> 1


@njit(inline="always")
def _add_sequence_matches(counts, mask, shared, before, current, after, gap_days, previous_mask):  # type: ignore[no-untyped-def]
    """Add one day at a location, with hours `mask`, to the `SEQUENCE_FEATURE_COUNT` entries of `counts`.

    `before`, `current` and `after` are the hours seen anywhere on the previous, this and the next day, and
    `shared` this day's hours with several locations. The last visit, `gap_days` ago, had `previous_mask`.
    """
    others = (current & ~mask) | shared
    first, last = mask & -mask, _keep_highest_bit(mask)
    daytime, early = current & ~EARLY_HOURS_MASK, current & EARLY_HOURS_MASK
    is_last = (last > EARLY_HOURS_MASK) & (current < 2 * last) & (after & EARLY_HOURS_MASK == 0)
    is_overnight = (previous_mask > before ^ previous_mask) & (current & (first - 1) == 0)
    counts[0] += others == 0
    counts[1] += (others != 0) & (mask & daytime & -daytime != 0)  # first of the day
    counts[2] += (others != 0) & (is_last | (mask & early > early & ~mask))  # last of the day
    counts[3] += others & first != 0
    counts[4] += others & (last - 1) & -(2 * first) != 0  # left and returned
    counts[5] += gap_days == 1
    counts[6] += (gap_days == 1) & is_overnight
    counts[7] += gap_days >= DAYS_PER_WEEK
    # The time to the next record and from the previous one bounds the length of the stay.
    for index in range(len(GAP_HOURS)):
        window = (1 << GAP_HOURS[index]) - 1
        counts[8 + 2 * index] += (current | after << 24) & (window * 2 * last) != 0
        counts[9 + 2 * index] += (before | current << 24) & (window * first << 24 - GAP_HOURS[index]) != 0
    for index in range(len(SPAN_HOURS)):
        counts[8 + 2 * len(GAP_HOURS) + index] += last >= first << SPAN_HOURS[index]


@njit(cache=True, nogil=True)
def _count_days(  # type: ignore[no-untyped-def]
    location_starts, day_starts, day, hour_mask, first_day, candidates, mask_table, counts, totals
):
    """Fill `counts` (rows, candidates) and `totals` (rows, subscribers) with days from `first_day` on.

    Row `r` of each has the days with a record in `mask_table[weekday, r]`, at the candidate or anywhere.
    The further rows of `counts` are those of `_add_sequence_matches`.
    """
    # By day since `origin`, the hours at which any location is seen, and those at which several are.
    origin = day.min() - 1
    seen, shared = np.zeros(day.max() - origin + 2, np.int64), np.zeros(day.max() - origin + 2, np.int64)
    matches, sequences = np.zeros(len(totals), np.int32), np.zeros(SEQUENCE_FEATURE_COUNT, np.int32)
    candidate = 0
    for subscriber in range(len(first_day)):
        seen[:], shared[:], matches[:] = 0, 0, 0
        for row in range(
            day_starts[location_starts[subscriber]], day_starts[location_starts[subscriber + 1]]
        ):
            shared[day[row] - origin] |= seen[day[row] - origin] & hour_mask[row]
            seen[day[row] - origin] |= hour_mask[row]
        for index in range(max(first_day[subscriber] - origin, 0), len(seen)):
            if seen[index]:
                _add_matches(matches, mask_table[(index + origin) % DAYS_PER_WEEK], seen[index])
        for column in range(len(matches)):
            totals[column, subscriber] = matches[column]
        for location in candidates[subscriber]:
            if location < 0:
                break
            matches[:], sequences[:] = 0, 0
            previous_index, previous_mask = -DAYS_PER_WEEK, 0
            for row in range(day_starts[location], day_starts[location + 1]):
                if day[row] < first_day[subscriber]:
                    continue
                index, mask = day[row] - origin, hour_mask[row]
                before, current, after = seen[index - 1], seen[index], seen[index + 1]
                _add_matches(matches, mask_table[day[row] % DAYS_PER_WEEK], mask)
                _add_sequence_matches(
                    sequences,
                    mask,
                    shared[index],
                    before,
                    current,
                    after,
                    index - previous_index,
                    previous_mask,
                )
                previous_index, previous_mask = index, mask
            for column in range(len(matches)):
                counts[column, candidate] = matches[column]
            for column in range(len(sequences)):
                counts[len(matches) + column, candidate] = sequences[column]
            candidate += 1


def _build_mask_table(weekend_days: tuple[int, ...]) -> NDArray[np.int32]:
    """Return hour masks (weekdays, columns): `HOUR_RANGES`, each weekday, each working and weekend hour."""
    is_weekend = np.isin(np.arange(DAYS_PER_WEEK), weekend_days)
    weekdays = {"any": np.ones_like(is_weekend), "working": ~is_weekend, "weekend": is_weekend}
    ranges = [
        weekdays[day_type] * sum(1 << hour % 24 for hour in range(start, end + 24 * (end < start)))
        for day_type, start, end in HOUR_RANGES
    ]
    hours = [np.outer(days, 1 << np.arange(HOURS_PER_DAY)) for days in (~is_weekend, is_weekend)]
    return np.column_stack([*ranges, np.eye(DAYS_PER_WEEK) * (2**HOURS_PER_DAY - 1), *hours]).astype(np.int32)


def _build_hour_basis(period_count: int) -> NDArray[np.float32]:
    """Return (`period_count`, hours) overlapping triangular weights, which sum to one at each hour."""
    width = HOURS_PER_DAY / period_count
    distance = np.abs((np.arange(HOURS_PER_DAY) - width * np.arange(period_count)[:, None] + 12) % 24 - 12)
    return np.maximum(1 - distance / width, 0).astype(np.float32)


def find_candidates(
    visits: Visits, weekend_days: tuple[int, ...], first_day: NDArray[np.int64]
) -> Candidates:
    """Return the candidates in `visits`, from the days since `first_day` (subscribers,).

    In `weekend_days`, Monday is 0.
    """
    location = np.full((visits.subscriber_count, MAX_CANDIDATES + 1), -1)
    _select_candidates(visits.location_starts, visits.day_starts, visits.day, first_day, location)
    location = location[:, :-1].copy()
    subscriber, rank = np.nonzero(location >= 0)
    mask_table = _build_mask_table(weekend_days)
    counts = np.empty((mask_table.shape[1] + SEQUENCE_FEATURE_COUNT, len(rank)), np.float32)
    totals = np.zeros((mask_table.shape[1], len(location)), np.float32)
    if len(rank):
        day_arrays = visits.location_starts, visits.day_starts, visits.day, visits.hour_mask
        _count_days(*day_arrays, first_day, location, mask_table, counts, totals)
    return Candidates(location, _compute_features(counts, totals, subscriber, rank))


def _compute_features(
    counts: NDArray, totals: NDArray, subscriber: NDArray, rank: NDArray
) -> NDArray[np.float32]:
    """Return (features, candidates) from `_count_days`' results, by candidates' `subscriber` and `rank`."""
    bounds = np.cumsum([len(HOUR_RANGES), DAYS_PER_WEEK, HOURS_PER_DAY, HOURS_PER_DAY])
    ranges, weekdays, working_hours, weekend_hours, sequences = np.split(counts, bounds)
    total_ranges, _, total_working_hours, total_weekend_hours = np.split(totals, bounds[:-1])
    days, active_days = ranges[0], total_ranges[0][subscriber]
    hours, total_hours = working_hours + weekend_hours, total_working_hours + total_weekend_hours
    hour_count, total_hour_count = hours.sum(axis=0), total_hours.sum(axis=0)[subscriber]
    fine_basis, coarse_basis = _build_hour_basis(8), _build_hour_basis(4)
    angles = (2 * np.pi / HOURS_PER_DAY * np.arange(HOURS_PER_DAY)).astype(np.float32)
    return np.vstack(
        [
            # Volume, on its own and relative to the subscriber's other locations.
            np.log([days, hour_count / days, active_days, total_hour_count / active_days]),
            np.log(days / days[np.arange(len(days)) - rank]),
            np.log1p(rank, dtype=np.float32),
            hour_count / total_hour_count,
            # Shares of the location's days, then of the subscriber's. Few days shrink a share to zero.
            ranges[1:] / (days + 1),
            sequences / (days + 1),
            ranges / (total_ranges + 1).take(subscriber, axis=1),
            # A smooth distribution over the hours of the week.
            np.sqrt(np.vstack([fine_basis @ working_hours, coarse_basis @ weekend_hours]) / (hour_count + 1)),
            # The mean resultant length on the 24-hour clock: near 1 for one shift, at any time of day.
            np.hypot(np.cos(angles) @ hours, np.sin(angles) @ hours) / (hour_count + 1),
            # Simpson indices: the probability that two visits share an hour or a weekday.
            np.sqrt(np.einsum("hc,hc->c", hours, hours - 1) / (hour_count * (hour_count - 1))),
            np.sqrt(np.einsum("dc,dc->c", weekdays, weekdays - 1) / (days * (days - 1))),
            weekdays.min(axis=0) / days,
        ]
    )
