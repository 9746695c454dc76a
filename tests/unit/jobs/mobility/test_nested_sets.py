"""The disclosed tables against sets of subscribers, which know nothing of how the rules relate tables.

A *behaviour* is one subscriber's cells on a day, previous home and reference home. Each row and total is a
set of behaviours, so two are nested by definition exactly if they are nested over all behaviours.
"""

from collections import Counter, defaultdict
from itertools import combinations, pairwise, product

import numpy as np
import pytest

from celltide.mobility import MobilityRequest
from celltide.privacy.mobility import suppress_tables
from celltide.privacy.mobility_nesting import RELATED_TABLES
from celltide.privacy.mobility_tables import decode_rows
from models.mobility.tracks import FLAG_BITS
from streams.jobs.mobility.counting import count_tables
from streams.jobs.mobility.summaries import PREVIOUS_PRESENCE

# Each cell's area. The cell 0 is none. One district holds two sites, and one is part of a site.
CELL_AREAS = {
    "cell": np.int32([-1, 0, 1, 2, 3, 4, 5, 6]),
    "site": np.int32([-1, 0, 0, 1, 2, 3, 3, 3]),
    "districts": np.int32([-1, 0, 0, 0, 1, 2, 2, -1]),
    "halves": np.int32([-1, 0, 0, 1, 0, 1, 1, 1]),
}
TRACKS = [track for length in range(4) for track in product(range(1, 8), repeat=length)]
BEHAVIOURS = list(product(TRACKS, range(8), range(8)))
TABLES = (
    *("presence", "unmoving", "trips", "consecutive_trips", "modal_residents", "active_residents"),
    *("visitors", "relocations", "inflows", "outflows"),
)


def list_rows(track, previous_home, reference_home):
    """Return `(table, origin, destination)` for each row that counts a subscriber with these areas."""
    if not (track := [area for area in track if area >= 0]):
        return []
    home = track[-1]
    rows = [("modal_residents", home, home), *[("unmoving", home, home)] * (len(set(track)) == 1)]
    for area in track:
        rows += [
            (name, area, area)
            for name in ("presence", "active_residents" if area == reference_home else "visitors")
        ]
    rows += [("trips", *pair) for pair in combinations(track, 2) if pair[0] != pair[1]]
    rows += [("consecutive_trips", *pair) for pair in pairwise(track)]
    if previous_home >= 0:
        rows.append(("relocations", previous_home, home))
        if previous_home != home:
            rows += [("inflows", home, home), ("outflows", previous_home, previous_home)]
    return rows


@pytest.fixture(scope="module")
def subscriber_sets():
    """The behaviours in each row `(geography, table, origin, destination)` and total `(geography, table)`."""
    sets = defaultdict(set)
    for geography, areas in CELL_AREAS.items():
        get_area = areas.tolist().__getitem__
        for index, (track, *homes) in enumerate(BEHAVIOURS):
            for row in list_rows(map(get_area, track), *map(get_area, homes)):
                sets[geography, *row].add(index)
                sets[geography, row[0]].add(index)
    return sets


def count_previous_presence(subscribers, visited_cells):
    """Return a counter by `(geography, area)`. `visited_cells` has a behaviour's other previous cell."""
    return Counter(
        (geography, area)
        for geography, areas in CELL_AREAS.items()
        for index in subscribers
        for area in {int(areas[cell]) for cell in (BEHAVIOURS[index][1], visited_cells[index])}
    )


def count_behaviours(subscribers, previous_presence):
    """Return the pruned tables of `subscribers`, who are indices in `BEHAVIOURS`."""
    tracks, previous_homes, reference_homes = zip(*(BEHAVIOURS[index] for index in subscribers), strict=True)
    homes = [
        [[0, *(cell for cell in track if areas[cell] >= 0)][-1] for track in tracks]
        for areas in map(np.ndarray.tolist, CELL_AREAS.values())
    ]
    summary = {
        "areas": np.array(list(CELL_AREAS.values())),
        "lengths": np.int32([len(track) for track in tracks]),
        "runs": np.int32([cell for track in tracks for cell in track]) << FLAG_BITS,
        "homes": np.int32([homes, [previous_homes] * len(homes), [reference_homes] * len(homes)]),
        PREVIOUS_PRESENCE: np.int32(
            [
                [range(7)] * len(CELL_AREAS),
                [[previous_presence[geography, area] for area in range(7)] for geography in CELL_AREAS],
            ]
        ),
    }
    area_counts = {geography: int(areas.max()) + 1 for geography, areas in CELL_AREAS.items()}
    names = {other for name in TABLES for other in RELATED_TABLES[name]}
    return count_tables(summary, sorted(names), area_counts, CELL_AREAS, MobilityRequest("trips"), {})


def list_disclosed(counted, names):
    """Return the disclosed counts of the tables `names` in `counted`, by the keys of `subscriber_sets`."""
    related = {other: None for name in names for other in RELATED_TABLES[name]}
    tables = {geography: {name: counted[geography][name] for name in related} for geography in counted}
    suppress_tables(tables, CELL_AREAS, 15)
    disclosed = {}
    for geography, name in product(tables, names):
        table = tables[geography][name]
        rows = np.transpose([*decode_rows(table.keys), table.counts])[table.is_disclosed].tolist()
        disclosed |= {(geography, name, origin, destination): count for origin, destination, count in rows}
        if table.is_total_disclosed:
            disclosed[geography, name] = table.total
    return disclosed


def test_no_nested_rows_or_totals_differ_by_a_small_count(subscriber_sets):
    supersets = {
        key: [other for other, superset in subscriber_sets.items() if other != key and subset <= superset]
        for key, subset in subscriber_sets.items()
    }
    parts_by_whole = defaultdict(list)
    for part, wholes in supersets.items():
        for whole in wholes:
            if len(part) > 2 and whole[1] == part[1]:
                parts_by_whole[whole, part[0]].append(part)
    parts_by_whole = {
        (whole, geography): parts
        for (whole, geography), parts in parts_by_whole.items()
        if subscriber_sets[whole] == set().union(*map(subscriber_sets.get, parts))
    }
    # The areas in which every behaviour of a flow was seen in the previous period.
    previous_areas = {
        key: [
            (geography, int(areas[cells[0]]))
            for geography, areas in CELL_AREAS.items()
            if areas[cells].min() == areas[cells].max() >= 0
        ]
        for key, members in subscriber_sets.items()
        if key[1] in ("relocations", "inflows", "outflows")
        for cells in [list({BEHAVIOURS[index][1] for index in members})]
    }
    rng, pair_count, sum_count, previous_count = np.random.default_rng(0), 0, 0, 0
    for iteration in range(30):
        behaviours = rng.choice(len(BEHAVIOURS), rng.integers(3, 20), replace=False)
        subscribers = behaviours.repeat(rng.choice([1, 5, 12, 16, 20, 40], len(behaviours))).tolist()
        sizes = Counter(subscribers)
        counts = {
            key: sum(size for index, size in sizes.items() if index in members)
            for key, members in subscriber_sets.items()
        }
        presence = count_previous_presence(subscribers, {index: (index + iteration) % 8 for index in sizes})
        disclosed = list_disclosed(counted := count_behaviours(subscribers, presence), TABLES)
        relocation_sums = Counter()
        for key in disclosed.keys() & previous_areas.keys():
            for area in previous_areas[key]:
                assert not 0 < presence[area] - disclosed[key] <= 15, (iteration, key, area)
                previous_count += 1
            if len(key) > 2 and key[1] == "relocations":
                relocation_sums[key[0], key[2]] += disclosed[key]
        assert not any(0 < presence[area] - count <= 15 for area, count in relocation_sums.items()), iteration
        for key, count in disclosed.items():
            assert count == counts[key] > 15, key
            for other in disclosed.keys() & supersets[key]:
                assert not 0 < disclosed[other] - count <= 15, (iteration, key, other)
                pair_count += 1
        for (whole, _), parts in parts_by_whole.items():
            if whole in disclosed and all(part in disclosed or not counts[part] for part in parts):
                assert not 0 < sum(counts[part] for part in parts) - counts[whole] <= 15, (
                    iteration,
                    whole,
                    parts,
                )
                sum_count += 1
        # A table that is computed on demand is judged without the others of its bundle.
        name = TABLES[iteration % len(TABLES)]
        assert list_disclosed(counted, [name]) == {
            key: count for key, count in disclosed.items() if key[1] == name
        }
    assert pair_count > 5000 and sum_count > 500 and previous_count > 200
