"""Counting from tracks: totals and weights, and that dropping small trips changes no disclosure."""

from collections import Counter, defaultdict
from itertools import pairwise, permutations

import numpy as np

from celltide.mobility import MobilityRequest
from celltide.privacy.mobility import suppress_tables
from celltide.privacy.mobility_tables import decode_rows
from models.mobility import aggregates
from models.mobility.aggregates import Pairs
from models.mobility.pruning import CoarserRows, RowPruner
from models.mobility.tracks import FLAG_BITS
from streams.jobs.mobility import counting

TRIP_TABLES = ("trips", "consecutive_trips")


def make_summary(rng, subscriber_count, cell_count, max_length):
    """Return random tracks in three geographies, of which the last does not nest and omits five cells."""
    areas = np.array(
        [np.arange(cell_count), np.arange(cell_count) // 2, np.arange(cell_count) // 5 - 1], np.int32
    )
    lengths = rng.integers(1, max_length + 1, subscriber_count).astype(np.int32)
    cells = rng.choice(cell_count, lengths.sum(), p=rng.dirichlet(np.full(cell_count, 0.4)))
    summary = {
        "areas": areas,
        "lengths": lengths,
        "runs": cells.astype(np.int32) << FLAG_BITS,
        "homes": np.zeros((3, 3, subscriber_count), np.int32),
        "weights": rng.integers(1, 4, subscriber_count).astype(np.float32),
    }
    return summary, dict(zip(("cell", "site", "districts"), areas, strict=True))


def count_trips(summary, cell_areas, required_keys, threshold=15):
    area_counts = {name: int(areas.max()) + 1 for name, areas in cell_areas.items()}
    request = MobilityRequest("trips", weighted=True, threshold=threshold)
    return counting.count_tables(
        summary, ("presence", *TRIP_TABLES), area_counts, cell_areas, request, required_keys
    )


def list_disclosed(tables, cell_areas, threshold):
    suppress_tables(tables, cell_areas, threshold)
    return [
        (
            table.keys[table.is_disclosed].tolist(),
            table.counts[table.is_disclosed].tolist(),
            table.is_total_disclosed,
        )
        for tables_by_name in tables.values()
        for table in tables_by_name.values()
    ]


def test_dropping_small_trips_changes_no_disclosure(monkeypatch):
    rng, dropped_count = np.random.default_rng(0), 0
    for index in range(24):
        monkeypatch.setattr(counting, "MAX_SINGLE_PASS_BUDGET", 0 if index % 3 else 1 << 30)
        summary, cell_areas = make_summary(
            rng, rng.integers(50, 900), rng.integers(10, 40), rng.integers(2, 6)
        )
        threshold = int(rng.choice([15, 15, 25]))
        whole, pruned = (count_trips(summary, cell_areas, keys, threshold) for keys in (None, {}))
        dropped_count += len(whole["site"]["trips"].keys) - len(pruned["site"]["trips"].keys)
        assert list_disclosed(pruned, cell_areas, threshold) == list_disclosed(whole, cell_areas, threshold)
    assert dropped_count > 300


def test_subscribers_in_many_cells_leave_no_small_trips(monkeypatch):
    monkeypatch.setattr(counting, "MAX_SINGLE_PASS_BUDGET", 1000)
    rng, cells = np.random.default_rng(3), np.arange(3000, dtype=np.int32)
    cell_areas = {"cell": cells, "grid": cells // 100}
    summary = {
        "areas": np.array([*cell_areas.values()]),
        "lengths": np.full(40, 120, np.int32),
        "runs": rng.choice(cells, 40 * 120) << FLAG_BITS,
        "homes": np.zeros((3, 2, 40), np.int32),
        "weights": np.ones(40, np.float32),
    }
    tables = count_trips(summary, cell_areas, {})
    assert np.count_nonzero(tables["grid"]["trips"].counts > 15) == 30 * 29
    assert len(tables["cell"]["trips"].keys) == 0


def test_kept_trips_never_add_up_to_a_row_that_has_further_parts():
    def build_rows(parents, count):
        return CoarserRows(np.array(parents), *np.array([[0], [0], [count]]))

    # The first row is the sum of its two parts. The second has the same count, and a third part.
    pruner = RowPruner(3, [build_rows([0, 0, -1], 16), build_rows([0, 0, 0], 16)], threshold=15)
    columns = np.int32([[0, 1, 2], [1, 0, 0], [8, 8, 1]])
    pruner.reduce_budgets([Pairs(*columns, None)], max_threshold=15)
    assert pruner.select_rows(*columns).tolist() == [0, 1]
    assert pruner.restore_budgets(*columns[:, :2])
    assert pruner.select_rows(*columns).tolist() == [0, 1, 2]
    assert not pruner.restore_budgets(*columns)


def test_required_small_trips_are_kept():
    summary, cell_areas = make_summary(np.random.default_rng(1), 200, 40, 5)
    expected = count_trips(summary, cell_areas, None)["site"]["trips"]
    keys = expected.keys[::3]
    table = count_trips(summary, cell_areas, {("trips", "site"): keys})["site"]["trips"]
    assert len(table.keys) < len(expected.keys)
    assert table.get_counts(keys).tolist() == expected.counts[::3].tolist()


def test_weights_and_totals_of_trips_in_several_chunks():
    rng = np.random.default_rng(2)
    summary, cell_areas = make_summary(rng, 700, 1500, 20)
    expected_weights, expected_totals = defaultdict(Counter), Counter()
    tracks = np.split(summary["runs"] >> FLAG_BITS, np.cumsum(summary["lengths"])[:-1])
    for track, weight in zip(map(np.ndarray.tolist, tracks), summary["weights"].tolist(), strict=True):
        trips = {(a, b) for (i, a), (j, b) in permutations(enumerate(track), 2) if i < j and a != b}
        for name, pairs in zip(TRIP_TABLES, (trips, set(pairwise(track))), strict=True):
            expected_weights[name].update(dict.fromkeys(pairs, weight))
            expected_totals[name] += bool(pairs)
    assert len(expected_weights["trips"]) > aggregates.PAIRS_PER_CHUNK
    tables = count_trips(summary, cell_areas, None)["cell"]
    for name in TRIP_TABLES:
        table = tables[name]
        pairs = zip(*(areas.tolist() for areas in decode_rows(table.keys)), strict=True)
        assert dict(zip(pairs, table.values["corrected"].tolist(), strict=True)) == expected_weights[name]
        assert table.total == expected_totals[name]
