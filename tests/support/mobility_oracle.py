"""The mobility aggregates from their definitions, one subscriber at a time.

An event is `(subscriber, local datetime, cell, area)`. Ranges are half-open pairs of datetimes.
"""

import math
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import groupby, pairwise, permutations
from statistics import fmean


def select_tracks(events, start, end):
    tracks = defaultdict(list)
    for subscriber, time, _, area in sorted(events, key=lambda event: (event[1].timestamp(), event[2])):
        if start.timestamp() <= time.timestamp() < end.timestamp() and area is not None:
            tracks[subscriber].append((time, area))
    return tracks


def select_subset(events, start, subset, day_count, min_active_days):
    """Return the `events` of the `active` or `new` subscribers, for the period that begins at `start`."""
    dates = {start.date() - timedelta(offset + 1) for offset in range(day_count)}
    day_counts = Counter(
        name for name, date in {(event[0], event[1].date()) for event in events} if date in dates
    )
    allowed_counts = [0] if subset == "new" else range(min_active_days, day_count + 1)
    return [event for event in events if day_counts[event[0]] in allowed_counts]


def find_mode(values, tie_break):
    return max(reversed(values) if tie_break == "later" else values, key=values.count)


def find_homes(events, start, end, rule, tie_break="later"):
    homes = {}
    for subscriber, track in select_tracks(events, start, end).items():
        days = [[area for _, area in visits] for _, visits in groupby(track, lambda visit: visit[0].date())]
        homes[subscriber] = find_mode(
            [areas[-1] if rule == "last" else find_mode(areas, tie_break) for areas in days], tie_break
        )
    return homes


def count_tables(events, previous_start, start, end, rule="last", tie_break="later"):
    """Return a counter by `(origin, destination)` for each table, in the period from `start` to `end`."""
    tables = defaultdict(Counter)
    homes, previous_homes = (
        find_homes(events, start, end, rule, tie_break),
        find_homes(events, previous_start, start, rule, tie_break),
    )
    midnight = start.replace(hour=0, minute=0, second=0)
    reference_homes = find_homes(events, midnight - timedelta(7), midnight, rule, tie_break)
    for subscriber, track in select_tracks(events, start, end).items():
        times = {area: [time.timestamp() for time, other in track if other == area] for _, area in track}
        home, previous_home = homes[subscriber], previous_homes.get(subscriber)
        for area in times:
            tables["presence"][area, area] += 1
            tables["active_residents" if reference_homes.get(subscriber) == area else "visitors"][
                area, area
            ] += 1
        if len(times) == 1:
            tables["unmoving"][home, home] += 1
        tables["trips"].update((a, b) for a, b in permutations(times, 2) if min(times[a]) < max(times[b]))
        tables["consecutive_trips"].update(set(pairwise(area for _, area in track)))
        tables["modal_residents"][home, home] += 1
        if previous_home is not None:
            tables["relocations"][previous_home, home] += 1
            if previous_home != home:
                tables["outflows"][previous_home, previous_home] += 1
                tables["inflows"][home, home] += 1
    return tables


def compute_mean_distances(events, start, end, degrees_by_cell, rule="last", tie_break="later"):
    """Return the mean km by home area. Distances come from chords, not from the haversine formula."""

    def to_vector(cell):
        latitude, longitude = map(math.radians, degrees_by_cell[cell])
        return (
            math.cos(latitude) * math.cos(longitude),
            math.cos(latitude) * math.sin(longitude),
            math.sin(latitude),
        )

    masts = [
        (subscriber, time, cell, cell) for subscriber, time, cell, _ in events if cell in degrees_by_cell
    ]
    tracks, distances = select_tracks(masts, start - timedelta(30), end), defaultdict(list)
    for subscriber, home in find_homes(events, start, end, rule, tie_break).items():
        distances[home].append(
            sum(
                2 * 6371 * math.asin(math.dist(to_vector(a), to_vector(b)) / 2)
                for (before, a), (after, b) in pairwise(tracks[subscriber])
                if after.timestamp() >= start.timestamp()
                and after.timestamp() - before.timestamp() <= 7 * 86_400
            )
        )
    return {home: fmean(values) for home, values in distances.items()}
