import random
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from celltide.privacy.mobility import suppress_tables
from celltide.privacy.mobility_tables import (
    PREVIOUS_RESIDENTS,
    CountTable,
    decode_rows,
    encode_rows,
)


def build_table(counts):
    pairs = {key if isinstance(key, tuple) else (key, key): count for key, count in sorted(counts.items())}
    keys = encode_rows(*np.array(list(pairs), int).reshape(-1, 2).T)
    return CountTable(keys, np.array(list(pairs.values()), int), sum(pairs.values()))


def suppress_counts(counts_by_geography, cell_areas, threshold=15, previous_visitor_count=100):
    """Return the disclosed counts, in the form of `counts_by_geography`."""
    tables = {
        geography: {"unmoving": build_table({})}
        | {name: build_table(counts) for name, counts in counts_by_table.items()}
        for geography, counts_by_table in counts_by_geography.items()
    }
    area_keys = encode_rows(np.arange(9), np.arange(9))
    for by_name in tables.values():
        if previous := by_name.get(PREVIOUS_RESIDENTS):
            previous.presence = previous.get_counts(area_keys) + previous_visitor_count
    suppress_tables(tables, {name: np.array(areas) for name, areas in cell_areas.items()}, threshold)
    return {
        geography: {
            name: {
                key: count
                for (key, count), is_disclosed in zip(
                    sorted(counts.items()), tables[geography][name].is_disclosed, strict=True
                )
                if is_disclosed
            }
            for name, counts in counts_by_table.items()
        }
        for geography, counts_by_table in counts_by_geography.items()
    }


def suppress_relocations(flows, **options):
    counts = {name: Counter() for name in ("modal_residents", PREVIOUS_RESIDENTS, "inflows", "outflows")}
    for (origin, destination), count in flows.items():
        counts[PREVIOUS_RESIDENTS][origin] += count
        counts["modal_residents"][destination] += count
        if origin != destination:
            counts["outflows"][origin] += count
            counts["inflows"][destination] += count
    return suppress_counts({"cell": counts | {"relocations": flows}}, {"cell": range(9)}, **options)["cell"]


@pytest.mark.parametrize(
    ("cell_counts", "site_count", "threshold", "is_disclosed"),
    [
        ([40, 3, 0], 43, 15, False),
        ([40, 10, 10], 60, 15, True),
        ([40, 10, 10], 60, 20, False),
        ([40, 10, 10], 45, 15, False),  # exactly five were in the site and not in its first cell
        ([18, 3, 0], 21, 20, False),  # the default threshold shows the first cell
        ([40, 30, 3], 60, 15, True),  # subscribers overlap, so the subtraction gives nothing
        ([40, 30, 0], 60, 15, False),  # ten were in both cells
        ([95, 40, 0], 100, 15, False),  # five were only in the second cell
        ([70, 50, 0], 100, 15, True),
    ],
)
def test_a_site_does_not_reveal_its_withheld_cells(cell_counts, site_count, threshold, is_disclosed):
    cells = {cell: count for cell, count in enumerate(cell_counts) if count}
    counts = {"cell": {"presence": cells}, "site": {"presence": {0: site_count}}}
    disclosed = suppress_counts(counts, {"cell": [0, 1, 2], "site": [0, 0, 0]}, threshold)
    assert disclosed["cell"]["presence"] == {
        cell: count for cell, count in cells.items() if count > threshold
    }
    assert disclosed["site"]["presence"] == ({0: site_count} if is_disclosed else {})


def test_district_trips_do_not_reveal_a_withheld_pair_of_cells():
    counts = {
        "cell": {"trips": {(0, 2): 30, (1, 2): 2, (2, 0): 25}},
        "districts": {"trips": {(0, 1): 32, (1, 0): 25}},
    }
    disclosed = suppress_counts(counts, {"cell": [0, 1, 2], "districts": [0, 0, 1]})
    assert disclosed["districts"]["trips"] == {(1, 0): 25}


def test_a_subset_does_not_reveal_a_small_complement():
    counts = {"presence": {0: 40, 1: 40}, "active_residents": {0: 37, 1: 20}, "visitors": {0: 3, 1: 20}}
    disclosed = suppress_counts({"cell": counts}, {"cell": [0, 1]})["cell"]
    assert disclosed == {"presence": {0: 40, 1: 40}, "active_residents": {1: 20}, "visitors": {1: 20}}


def test_trips_are_withheld_rather_than_the_presence_that_they_nearly_equal():
    counts = {"presence": {0: 45, 1: 90, 2: 60}, "trips": {(0, 1): 40, (1, 0): 20, (1, 2): 50, (2, 1): 30}}
    disclosed = suppress_counts({"cell": counts}, {"cell": range(3)})["cell"]
    assert disclosed == {"presence": counts["presence"], "trips": {(1, 0): 20, (2, 1): 30}}


def test_a_zone_is_withheld_rather_than_a_stored_tables_row():
    counts = {
        "cell": {"modal_residents": {0: 60}, "unmoving": {0: 40}},
        "zone": {"modal_residents": {0: 44}, "unmoving": {}},
    }
    disclosed = suppress_counts(counts, {"cell": [0, 1], "zone": [0, 0]})
    assert disclosed == counts | {"zone": {"modal_residents": {}, "unmoving": {}}}


def test_outflows_include_withheld_flows():
    flows = {(0, 0): 100, (0, 1): 20, (0, 2): 10, (0, 3): 10}
    disclosed = suppress_relocations(flows)
    assert (disclosed["relocations"], disclosed["outflows"]) == ({(0, 0): 100, (0, 1): 20}, {0: 40})


@pytest.mark.parametrize(
    ("visitor_count", "expected"),
    [(15, ({(0, 1): 20}, {0: 20})), (16, ({(0, 0): 100, (0, 1): 20, (2, 1): 30}, {0: 20, 2: 30}))],
)
def test_flows_do_not_reveal_an_origins_few_previous_visitors(visitor_count, expected):
    flows = {(0, 0): 100, (0, 1): 20, (2, 1): 30}
    disclosed = suppress_relocations(flows, previous_visitor_count=visitor_count)
    assert (disclosed["relocations"], disclosed["outflows"]) == expected


def test_stayers_are_withheld_before_movers():
    disclosed = suppress_relocations({(0, 0): 100, (0, 1): 20, (0, 2): 3})
    assert (disclosed["relocations"], disclosed["outflows"]) == ({(0, 1): 20}, {})


@pytest.mark.parametrize("seed", range(15))
def test_no_margin_of_relocations_leaves_a_small_remainder(seed):
    rng = random.Random(seed)
    flows = {(a, b): rng.choice([2, 9, 17, 40]) for a in range(4) for b in range(4) if rng.random() < 0.6}
    disclosed = suppress_relocations(flows)
    for side, residents, movers in [(0, PREVIOUS_RESIDENTS, "outflows"), (1, "modal_residents", "inflows")]:
        for area in range(4):
            shown = {pair: count for pair, count in disclosed["relocations"].items() if pair[side] == area}
            resident_count, mover_count = disclosed[residents].get(area), disclosed[movers].get(area)
            remainders = [
                resident_count and resident_count - sum(shown.values()),
                mover_count and mover_count - sum(shown.values()) + shown.get((area, area), 0),
                resident_count and mover_count and resident_count - mover_count,
            ]
            assert all(not remainder or remainder > 15 for remainder in remainders)


def test_row_keys_round_trip():
    assert np.array_equal(
        decode_rows(encode_rows(np.array([0, 70_000]), np.array([5, 0]))), [[0, 70_000], [5, 0]]
    )


def test_visitors_do_not_reveal_active_residents_that_a_finer_geography_protects():
    cells = {"presence": {0: 70, 1: 33}, "active_residents": {0: 40, 1: 3}, "visitors": {0: 30, 1: 30}}
    sites = {"presence": {0: 103}, "active_residents": {0: 43}, "visitors": {0: 60}}
    disclosed = suppress_counts({"cell": cells, "site": sites}, {"cell": [0, 1], "site": [0, 0]})
    assert disclosed["site"] == {"presence": {0: 103}, "active_residents": {}, "visitors": {}}


def test_two_totals_do_not_reveal_a_small_difference():
    tables = {"presence": build_table({0: 50, 1: 50}), "unmoving": build_table({0: 50, 1: 47})}
    suppress_tables({"cell": tables}, {"cell": np.arange(2)}, 15)
    assert [table.is_total_disclosed for table in tables.values()] == [True, False]


def suppress_residents(cell_counts, cell_areas):
    """Return the suppressed `modal_residents` by geography, for subscribers who stay in one cell each."""
    tables = {}
    for geography, areas in cell_areas.items():
        counts = np.bincount(np.array(areas) + 1, cell_counts)[1:].astype(int)
        tables[geography] = {"modal_residents": build_table({a: n for a, n in enumerate(counts) if n})}
    suppress_tables(tables, {name: np.array(areas) for name, areas in cell_areas.items()}, 15)
    return {geography: tables_by_name["modal_residents"] for geography, tables_by_name in tables.items()}


def test_overlapping_areas_do_not_reveal_a_withheld_cell():
    """The two districts less the two wards are the last cell."""
    areas = {"cell": range(5), "wards": [0, 1, 0, 1, -1], "districts": [0, 0, 1, 1, 1]}
    tables = suppress_residents([10, 10, 10, 10, 3], areas)
    assert [table.is_disclosed.sum() for table in tables.values()] == [0, 2, 0]


def test_a_district_of_whole_sites_is_disclosed():
    areas = {"cell": range(5), "site": [0, 0, 1, 1, 2], "districts": [0] * 5}
    tables = suppress_residents([10, 10, 10, 10, 30], areas)
    assert tables["districts"].is_disclosed.all() and tables["districts"].is_total_disclosed


def test_no_combination_of_areas_and_totals_isolates_a_small_count():
    rng, disclosed_mixed_count = np.random.default_rng(0), 0
    for _ in range(150):
        counts, areas = rng.choice([1, 6, 10, 14, 15, 40], 9), {"cell": np.arange(9)}
        areas |= {name: rng.integers(0, size, 9) for name, size in {"site": 5, "wards": 3}.items()}
        areas["districts"] = rng.choice([rng.integers(-1, 2, 9), rng.integers(0, 2, 5)[areas["site"]]])
        equations = [np.zeros(9)]
        for geography, table in suppress_residents(counts, areas).items():
            rows = [areas[geography] == area for area in decode_rows(table.keys[table.is_disclosed])[0]]
            equations += rows + [areas[geography] >= 0] * bool(table.is_total_disclosed)
            disclosed_mixed_count += sum((counts[row] <= 15).any() for row in rows)
        matrix = np.array(equations, float)
        rank = np.linalg.matrix_rank(matrix)
        # The rank falls without some cells exactly if a combination is zero on all the other cells.
        for cells in (list(cells) for size in range(1, 5) for cells in combinations(range(9), size)):
            if counts[cells].sum() <= 15:
                assert np.linalg.matrix_rank(np.delete(matrix, cells, axis=1)) == rank, (counts, areas)
    assert disclosed_mixed_count > 300


def test_the_total_of_presence_does_not_reveal_withheld_residents():
    tables = {"presence": build_table({0: 60, 1: 40}), "modal_residents": build_table({0: 60, 1: 3})}
    tables["presence"].total = 63
    suppress_tables({"cell": tables}, {"cell": np.arange(2)}, 15)
    assert [table.is_total_disclosed for table in tables.values()] == [False, False]


def test_active_residents_and_visitors_do_not_add_up_to_withheld_presence():
    cells = {"presence": {0: 60, 1: 3}, "active_residents": {0: 57, 1: 3}, "visitors": {0: 3}}
    sites = {"presence": {0: 63}, "active_residents": {0: 40}, "visitors": {0: 23}}
    disclosed = suppress_counts({"cell": cells, "site": sites}, {"cell": [0, 1], "site": [0, 0]})
    assert disclosed["site"] == {"presence": {}, "active_residents": {}, "visitors": {}}
