"""Distinct subscribers by area and by pair of areas, from their tracks. Nothing is learned or suppressed.

The kernels index with unsigned integers, which spares Numba a test for negative indices at each access.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from models.kernels import kernel
from models.mobility.tracks import FLAG_BITS, REPEATED, SPANS, TIED, Tracks

PAIRS_PER_CHUNK = 1 << 15


class Pairs(NamedTuple):
    """The `counts` and summed `weights` of pairs of areas, (n,) each, by `origin`. A count may be 0."""

    origin: NDArray[np.int32]
    destination: NDArray[np.int32]
    counts: NDArray[np.int32]
    weights: NDArray[np.float64]


class Visits:
    """The presence of the subscribers who have `tracks`, `weights` and `homes`, in one geography.

    `areas` (locations,) holds each location's area, which is below `area_count`, or -1. `weights` (float32)
    and `homes` (int32, an area or -1) have shape (subscribers,).

    Attributes:
        counts: The subscribers seen in each area, as (area_count,).
        weights: Their summed weights.
        area_counts: The areas in which each subscriber was seen, as (subscribers,).
        is_at_home: Whether their home is among those.

    >>> tracks = Tracks(np.int32([3]), np.int32([2, 1, 2]) << FLAG_BITS)
    >>> visits = Visits(tracks, np.int32([-1, 0, 1]), 2, np.float32([1]), np.int32([0]))
    >>> total, (pairs,) = visits.count_trips(is_consecutive=False)
    >>> visits.counts.tolist(), total, np.transpose(pairs[:2])[pairs.counts > 0].tolist()
    ([1, 1], 1, [[0, 1], [1, 0]])
    """

    def __init__(
        self, tracks: Tracks, areas: NDArray[np.int32], area_count: int, weights: NDArray, homes: NDArray
    ) -> None:
        self._input, self._weights = (_compute_offsets(tracks.lengths), tracks.runs, areas), weights
        self.counts, self._run_counts = np.zeros((2, area_count), np.int64)
        self.weights = np.zeros(area_count)
        self.area_counts, self.is_at_home = np.empty(len(homes), np.int32), np.empty(len(homes), bool)
        outputs = self.counts, self._run_counts, self.weights, self.area_counts, self.is_at_home
        _fill_presence(self._input, weights, homes, np.full(area_count, -1, np.int32), outputs)

    def count_trips(self, is_consecutive: bool) -> tuple[int, Iterator[Pairs]]:
        """Return how many subscribers made a trip, or if `is_consecutive` a consecutive one, and the pairs.

        Each chunk of pairs overwrites the one before. One origin is counted at a time, so memory does not
        depend on the number of pairs.
        """
        area_count = len(self.counts)
        offsets = _compute_offsets(self._run_counts if is_consecutive else self.counts)
        departures = np.empty((int(offsets[-1]), 2), np.int32)
        destination_offsets = _compute_offsets(self.area_counts)
        destinations = np.empty(0 if is_consecutive else int(destination_offsets[-1]) + 1, np.int32)
        index = departures, destination_offsets, destinations
        marks = np.full(area_count + 1, -1, np.int32)
        total = _fill_departures(self._input, is_consecutive, marks, offsets[:-1].copy(), index)

        def iter_pairs() -> Iterator[Pairs]:
            origin, capacity = 0, PAIRS_PER_CHUNK + area_count + 1
            chunk: tuple[NDArray, ...] = (*np.empty((3, capacity), np.int32), np.empty(capacity))
            marks.fill(-1)
            sums = marks, np.zeros(area_count + 1, np.int32), np.zeros(area_count + 1)
            while origin < area_count:
                origin, size = _fill_pairs(index, offsets, self._weights, is_consecutive, origin, sums, chunk)
                yield Pairs(*(column[:size] for column in chunk))

        return total, iter_pairs()


def _compute_offsets(lengths: NDArray) -> NDArray[np.uint64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets.view(uint64)


@kernel
def _fill_presence(tracks: tuple, weights: NDArray, homes: NDArray, marks: NDArray, outputs: tuple) -> None:
    """`marks` holds the last subscriber that each area has counted."""
    (offsets, runs, areas), (counts, run_counts, sums, area_counts, is_at_home) = tracks, outputs
    for subscriber in range(len(homes)):
        area_count, weight = 0, np.float64(weights[subscriber])
        for i in range(offsets[subscriber], offsets[subscriber + 1]):
            area = areas[uint64(runs[i] >> FLAG_BITS)]
            if area < 0:
                continue
            is_new = int(marks[area] != subscriber)
            marks[area] = subscriber
            counts[area] += is_new
            run_counts[area] += 1
            sums[area] += weight * is_new
            area_count += is_new
        area_counts[subscriber] = area_count
        home = homes[subscriber]
        is_at_home[subscriber] = home >= 0 and marks[home] == subscriber


@kernel
def _fill_departures(
    tracks: tuple, is_consecutive: bool, marks: NDArray, cursors: NDArray, index: tuple
) -> int:
    """Group the departures by origin, at `cursors`, and return the number of subscribers with a trip.

    A departure is a subscriber and a value. For trips, each visited area has one. `destinations` lists the
    subscriber's areas from the last visited, and the value is how many were visited after the origin first
    was. For consecutive trips, each run has one. The value is twice the next area, plus 1 if it is repeated.
    """
    (offsets, runs, areas), (departures, destination_offsets, destinations) = tracks, index
    total, no_area = 0, len(cursors)
    for subscriber in range(len(offsets) - 1):
        start, first = np.int64(offsets[subscriber]), np.int64(destination_offsets[subscriber])
        size, later_count, next_area, has_trip = 0, 0, no_area, False
        for i in range(np.int64(offsets[subscriber + 1]) - 1, start - 1, -1):
            run = runs[uint64(i)]
            area = areas[uint64(run >> FLAG_BITS)]
            if area >= 0 and is_consecutive:
                departures[cursors[area], 0] = subscriber
                departures[cursors[area], 1] = 2 * next_area + (run & REPEATED != 0)
                cursors[area] += uint64(1)
                has_trip |= (next_area != no_area) | (run & REPEATED != 0)
                next_area = area
            elif area >= 0:
                is_new = int(marks[area] != subscriber)
                marks[area] = subscriber
                destinations[uint64(first + size)] = area
                size += is_new
                later_count = max(later_count, size * (run & SPANS != 0))
                cursors[area] += uint64(is_new)
                departures[cursors[area] - uint64(1), 0] = subscriber
                departures[cursors[area] - uint64(1), 1] = later_count
                has_trip = (later_count > 0) & (size > 1)
            later_count = max(later_count, size * (run & (TIED | SPANS) != TIED))
        total += has_trip
    return total


@kernel
def _fill_pairs(
    index: tuple,
    offsets: NDArray,
    weights: NDArray,
    is_consecutive: bool,
    origin: int,
    accumulators: tuple,
    chunk: tuple,
) -> tuple[int, int]:
    """Count from `origin` until `chunk` has `PAIRS_PER_CHUNK` pairs. Return the next origin and the size."""
    (departures, destination_offsets, destinations), (marks, counts, sums) = index, accumulators
    (row_origins, row_destinations, row_counts, row_weights), size, no_area = chunk, 0, len(offsets) - 1
    while origin < no_area and size < PAIRS_PER_CHUNK:
        # Each origin's first row is the diagonal. A nonzero count keeps an area from being listed.
        first_row, diagonal_count, diagonal_sum, last_subscriber = size, 0, 0.0, -1
        row_destinations[size], counts[origin], counts[no_area] = origin, 1, 1
        size += offsets[origin + 1] > offsets[origin]
        for i in range(offsets[origin], offsets[origin + 1]):
            subscriber, value = departures[i, 0], departures[i, 1]
            weight = np.float64(weights[uint64(subscriber)])
            if is_consecutive:
                area = uint64(value >> 1)
                is_new = int((value & 1 | (value >> 1 == origin)) & (subscriber != last_subscriber))
                last_subscriber = max(last_subscriber, (subscriber + 1) * is_new - 1)
                diagonal_count += is_new
                diagonal_sum += weight * is_new
                is_new = int(marks[area] != subscriber)
                marks[area] = subscriber
                row_destinations[uint64(size)] = area
                size += counts[area] == 0
                counts[area] += is_new
                sums[area] += weight * is_new
            else:
                start = destination_offsets[uint64(subscriber)]
                for j in range(start, start + uint64(value)):
                    area = uint64(destinations[j])
                    row_destinations[uint64(size)] = area
                    size += counts[area] == 0
                    counts[area] += 1
                    sums[area] += weight
        counts[origin], sums[origin] = diagonal_count, diagonal_sum
        for row in range(uint64(first_row), uint64(size)):
            area = uint64(row_destinations[row])
            row_origins[row], row_counts[row], row_weights[row] = origin, counts[area], sums[area]
            marks[area], counts[area], sums[area] = -1, 0, 0
        origin += 1
    return origin, size
