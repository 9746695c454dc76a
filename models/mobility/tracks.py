"""Each subscriber's events reduced to a track, homes and a distance, which serve every geography.

A *location* is a cell during a span of days in which it has one position, and one area in each geography.
Location 0 is none. A *run* is a subscriber's successive events at one location, stored as
``location << FLAG_BITS | flags``. The flags keep the order of times, which is all that trips need of them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from models.kernels import kernel
from models.mobility import MAX_STEP_GAP_S

EARTH_RADIUS_KM = 6371.0

FLAG_BITS = 3
TIED = 1  # the run begins in the second in which the one before it ends
SPANS = 2  # it ends in a later second than it begins
REPEATED = 4  # it has more than one event

# The fields of an event's int64 key, from the lowest. Cell 0 is unknown. The seconds cover any local day.
CELL_BITS, SECOND_BITS, SUBSCRIBER_BITS = 21, 18, 24


class Tracks(NamedTuple):
    """The int32 `runs` of each subscriber in turn, who has `lengths` (int32, (subscribers,)) of them."""

    lengths: NDArray[np.int32]
    runs: NDArray[np.int32]


def decode_events(keys: NDArray[np.int64]) -> tuple[NDArray, NDArray, NDArray]:
    """Return the subscriber, the second of the day and the cell in each of `keys`, (n,) each."""
    second = (keys >> CELL_BITS) & ((1 << SECOND_BITS) - 1)
    return keys >> (CELL_BITS + SECOND_BITS), second, keys & ((1 << CELL_BITS) - 1)


def to_unit_vectors(degrees: NDArray) -> NDArray[np.float64]:
    """Return the point (n, 3) on the unit sphere of each latitude and longitude in `degrees` (n, 2)."""
    latitude, longitude = np.radians(degrees).T
    radius = np.cos(latitude)
    return np.stack([radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)], axis=1)


def trace_events(
    keys: NDArray[np.int64],
    day_start_s: int,
    seconds: range,
    first_location: int,
    vectors: NDArray[np.float64],
    last_positions: NDArray[np.int64],
) -> tuple[Tracks, NDArray[np.int32], NDArray[np.float64]]:
    """Return the tracks, and each subscriber's event count and km, for one day's events within `seconds`.

    Args:
        keys: The sorted keys of the whole day's events.
        day_start_s: The epoch time from which the keys' seconds count.
        seconds: The part of the day to return.
        first_location: What is added to a cell to give its location on this day.
        vectors: Each location's unit vector, or NaN, as (locations, 3). Distances are summed over the steps
            between successive positions that are at most `MAX_STEP_GAP_S` apart.
        last_positions: The epoch time and the location of each subscriber's last event with a position, or
            zeros, as (subscribers, 2). It is advanced to the end of the day.

    >>> keys = np.array([10, 20, 30]) << CELL_BITS | [2, 2, 1]
    >>> vectors, last_positions = to_unit_vectors(np.array([[0, 0], [0, 0], [1, 0]])), np.zeros((1, 2), int)
    >>> tracks, event_counts, distances_km = trace_events(keys, 0, range(60), 0, vectors, last_positions)
    >>> (tracks.runs >> FLAG_BITS).tolist(), event_counts.tolist(), distances_km.round().tolist()
    ([2, 1], [3], [111.0])
    """
    runs, distances_km = np.empty(len(keys), np.int32), np.zeros(len(last_positions))
    lengths, event_counts = np.zeros((2, len(last_positions)), np.int32)
    bounds = day_start_s, seconds.start, seconds.stop, first_location
    run_count = _fill_runs(keys, bounds, vectors, last_positions, runs, lengths, event_counts, distances_km)
    return Tracks(lengths, runs[:run_count].copy()), event_counts, distances_km


def join_tracks(parts: Sequence[Tracks], location_count: int, is_ordered: bool) -> Tracks:
    """Join the tracks `parts` of successive days, whose locations are below `location_count`.

    Unless `is_ordered`, each subscriber keeps one run for each location, which suffices for presence.
    """
    if len(parts) == 1:
        return parts[0]
    part_lengths = np.stack([part.lengths for part in parts], axis=1)
    cursors = np.cumsum([0, *(len(part.runs) for part in parts[:-1])])
    runs, lengths = np.concatenate([part.runs for part in parts]), np.empty(len(part_lengths), np.int32)
    joined, last_subscribers = np.empty_like(runs), np.full(location_count, -1, np.int32)
    run_count = _fill_joined(runs, part_lengths, cursors, is_ordered, last_subscribers, joined, lengths)
    return Tracks(lengths, joined[:run_count])


def select_locations(
    locations: NDArray[np.int32], lengths: NDArray[np.int32], areas: NDArray[np.int32], is_last: bool
) -> NDArray[np.int32]:
    """Return a location in each subscriber's commonest area, or with `is_last` their last, or 0 for none.

    `locations` has `lengths` (subscribers,) entries for each subscriber in turn, in order of time. The later
    wins every tie. `areas` (locations,) holds each location's area, or -1 for one that is ignored.

    >>> locations, lengths, areas = np.int32([1, 2, 3, 4]), np.int32([4, 0]), np.int32([-1, 0, 0, 1, -1])
    >>> [select_locations(locations, lengths, areas, is_last).tolist() for is_last in (False, True)]
    [[2, 0], [3, 0]]
    """
    selected = np.zeros(len(lengths), np.int32)
    _fill_selected(
        locations, lengths, areas, is_last, np.zeros(0 if is_last else areas.max() + 2, np.int32), selected
    )
    return selected


@kernel
def _fill_runs(
    keys: NDArray,
    bounds: tuple[int, int, int, int],
    vectors: NDArray,
    last_positions: NDArray,
    runs: NDArray,
    lengths: NDArray,
    event_counts: NDArray,
    distances_km: NDArray,
) -> int:
    day_start_s, start_second, end_second, first_location = bounds
    run_count, run, last_subscriber, last_second = 0, 0, uint64(len(lengths)), -1
    for i in range(len(keys)):
        subscriber, cell = uint64(keys[i] >> (CELL_BITS + SECOND_BITS)), keys[i] & ((1 << CELL_BITS) - 1)
        second, location = (keys[i] >> CELL_BITS) & ((1 << SECOND_BITS) - 1), first_location + cell
        is_inside = start_second <= second < end_second
        event_counts[subscriber] += is_inside
        if not cell:
            continue
        if is_inside:
            is_tied = (subscriber == last_subscriber) & (second == last_second)
            is_new = (subscriber != last_subscriber) | (location != run >> FLAG_BITS)
            run = location << FLAG_BITS | TIED * is_tied if is_new else run | REPEATED | SPANS * (not is_tied)
            run_count += is_new
            lengths[subscriber] += is_new
            runs[uint64(run_count - 1)], last_subscriber, last_second = run, subscriber, second
        if math.isnan(vectors[uint64(location), 0]):
            continue
        time_s, origin = day_start_s + second, last_positions[subscriber, 1]
        is_step = is_inside & (origin > 0) & (time_s - last_positions[subscriber, 0] <= MAX_STEP_GAP_S)
        if is_step & (origin != location):
            squared_chord = 0.0
            for axis in range(3):
                squared_chord += (vectors[location, axis] - vectors[origin, axis]) ** 2
            distances_km[subscriber] += 2 * EARTH_RADIUS_KM * math.asin(min(math.sqrt(squared_chord) / 2, 1))
        last_positions[subscriber, 0], last_positions[subscriber, 1] = time_s, location
    return run_count


@kernel
def _fill_joined(
    runs: NDArray,
    part_lengths: NDArray,
    cursors: NDArray,
    is_ordered: bool,
    last_subscribers: NDArray,
    joined: NDArray,
    lengths: NDArray,
) -> int:
    run_count = 0
    for subscriber in range(len(lengths)):
        start = run_count
        for part in range(len(cursors)):
            for i in range(uint64(cursors[part]), uint64(cursors[part] + part_lengths[subscriber, part])):
                joined[uint64(run_count)], location = runs[i], uint64(runs[i] >> FLAG_BITS)
                run_count += is_ordered | (last_subscribers[location] != subscriber)
                last_subscribers[location] = subscriber
            cursors[part] += part_lengths[subscriber, part]
        lengths[subscriber] = run_count - start
    return run_count


@kernel
def _fill_selected(
    locations: NDArray, lengths: NDArray, areas: NDArray, is_last: bool, counts: NDArray, selected: NDArray
) -> None:
    end = 0
    for subscriber in range(len(lengths)):
        start, end, best, max_count = end, end + lengths[subscriber], 0, 1
        if is_last:
            for i in range(end - 1, start - 1, -1):
                if areas[locations[i]] >= 0:
                    best = locations[i]
                    break
        else:
            for i in range(uint64(start), uint64(end)):
                location, slot = locations[i], uint64(areas[uint64(locations[i])] + 1)
                counts[slot] = count = counts[slot] + (slot != uint64(0))
                best, max_count = location if count >= max_count else best, max(count, max_count)
            for i in range(uint64(start), uint64(end)):
                counts[uint64(areas[uint64(locations[i])] + 1)] = 0
        selected[subscriber] = best
