from datetime import date

import numpy as np
import polars as pl
import pytest
import shapely

from models.activity.gaps import find_gaps
from streams.views.area_map import AreaMap
from streams.views.cells_table import EMPTY_CELLS_TABLE

DAY = (date(2025, 5, 5) - date(1970, 1, 1)).days


def map_cells_to_areas(area_map):
    pairs = zip(area_map.cell_names, area_map.locate_cells(), strict=True)
    return {cell: area_map.area_names[index] for cell, index in pairs if index >= 0}


def make_cells_table(*rows):
    schema = EMPTY_CELLS_TABLE.drop("site", "azimuth").schema
    return pl.DataFrame([(*row, None, None)[:5] for row in rows], schema, orient="row")


def make_grid_row(square_count):
    """Squares of about 220 m in a row along the equator."""
    west = 0.002 * np.arange(square_count)
    shapes = shapely.to_wkb(shapely.box(west, 0, west + 0.002, 0.002)).tolist()
    return pl.DataFrame({"area": [f"s{n}" for n in range(square_count)], "geometry": shapes})


def test_a_cell_is_shared_by_voronoi_overlap_and_sectors_share_their_mast():
    area_map = AreaMap(
        make_cells_table(("a", 0.001, 0.001), ("a2", 0.001, 0.001), ("b", 0.001, 0.005)), make_grid_row(3)
    )
    expected = [[2 / 3, 1 / 3, 0], [2 / 3, 1 / 3, 0], [0, 1 / 3, 2 / 3]]
    np.testing.assert_allclose(area_map.get_cell_shares(DAY).toarray(), expected, atol=1e-3)
    assert map_cells_to_areas(area_map) == {"a": "s0", "a2": "s0", "b": "s2"}


def test_reach_is_capped_and_a_mast_off_the_grid_gives_only_what_lies_on_it():
    shares = (
        AreaMap(make_cells_table(("in", 0.001, 0.001), ("out", 0.03, 0.3), ("far", 1, 1)), make_grid_row(200))
        .get_cell_shares(DAY)
        .toarray()
    )
    far, inside, outside = shares
    assert inside.sum() == pytest.approx(1) and not inside[25:].any()
    assert 0 < outside.sum() < 0.05 and not far.any()


def test_a_cell_has_coverage_only_while_in_service():
    table = make_cells_table(("a", 0.001, 0.001), ("b", 0.001, 0.005, date(2025, 5, 6), date(2025, 5, 7)))
    served = [AreaMap(table, make_grid_row(3)).get_cell_shares(DAY + n).toarray()[:, 2] > 0 for n in range(4)]
    assert np.array(served).T.tolist() == [[True, False, False, True], [False, True, True, False]]


def test_the_automatic_grid_has_235_m_squares_and_keeps_their_names_when_a_mast_is_added():
    masts = [("a", -33.45, -70.66), ("b", -33.46, -70.65), ("c", -33.44, -70.64)]
    before, after = (
        AreaMap(make_cells_table(*masts), None),
        AreaMap(make_cells_table(*masts, ("d", -33.49, -70.7)), None),
    )
    np.testing.assert_allclose(shapely.area(before.shapes_m), 235**2)
    np.testing.assert_allclose(before.get_cell_shares(DAY).sum(axis=1), 1)
    assert map_cells_to_areas(before).items() < map_cells_to_areas(after).items()


def test_a_country_gets_coarser_squares():
    positions = np.random.default_rng(0).uniform([44, 8], [46, 12], (300, 2))
    area_map = AreaMap(make_cells_table(*((str(n), *position) for n, position in enumerate(positions))), None)
    assert 5000 < len(area_map.area_names) <= 10_500


def test_empty_slots_are_a_gap_in_a_busy_feed_and_zero_in_a_quiet_night():
    busy = np.tile([100.0], 500)
    busy[200:210] = 0
    assert np.flatnonzero(find_gaps(busy)).tolist() == list(range(200, 210))
    assert not find_gaps(np.tile([2.0] * 100 + [0] * 44, 5)).any()


def test_gap_detection_does_not_depend_on_later_slots():
    rng = np.random.default_rng(0)
    record_counts = rng.poisson(
        np.repeat(rng.choice([0, 0, 0.3, 3, 40], 40), rng.integers(1, 90, 40))
    ).astype(float)
    gap_mask = find_gaps(record_counts)
    assert gap_mask.any()
    for stop in range(1, len(record_counts), 23):
        np.testing.assert_array_equal(find_gaps(record_counts[:stop]), gap_mask[:stop])


def test_recurring_closures_are_no_gaps_but_an_outage_in_opening_hours_is():
    record_counts = np.zeros((21, 144))
    record_counts[np.arange(21) % 7 < 5, 54:108] = 40
    record_counts[16, 70:80] = 0
    gap_mask = find_gaps(record_counts.ravel()).reshape(21, 144)
    # The first night and the first weekend have no precedent.
    assert not gap_mask[2:5].any()
    assert np.argwhere(gap_mask[7:]).tolist() == [[9, slot] for slot in range(70, 80)]
