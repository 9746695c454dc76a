import numpy as np
import polars as pl
import pytest

from streams.jobs.activity.capacities import assign_capacities
from streams.sources.reference_tables.schemas import CAPACITY_COLUMNS

PEAK_LOADS = {"activity": 40, "bytes": 4e7}


def assign_columns(peak_loads=PEAK_LOADS, **columns):
    cells = pl.DataFrame(columns, dict.fromkeys(columns, pl.Float64))
    absent_columns = {name: pl.lit(None, pl.Float64) for name in CAPACITY_COLUMNS if name not in columns}
    return assign_capacities(cells.with_columns(**absent_columns), peak_loads)


@pytest.mark.parametrize(
    ("values", "peak_loads", "expected_metrics"),
    [
        ([20, 50, 100_000], PEAK_LOADS, ["activity"]),
        ([2e6, 5e7, 7.5e9], PEAK_LOADS, ["bytes"]),
        ([5e7] * 20 + [100], PEAK_LOADS, ["bytes"]),
        ([20, 50, 1e9], PEAK_LOADS, ["activity", "bytes"]),
        ([1, 1e12], PEAK_LOADS, ["bytes", "activity"]),
        ([20_000, 50_000], {"activity": 40, "bytes": 40_000}, ["bytes"]),
        ([20, 1000], {"activity": 40, "bytes": 40_000}, ["activity"]),
        ([1e9], {"activity": 40}, ["activity"]),
    ],
)
def test_bare_numbers_limit_the_metric_whose_load_is_nearer(values, peak_loads, expected_metrics):
    capacities = assign_columns(peak_loads, capacity=values)
    assert list(capacities.by_metric) == expected_metrics
    np.testing.assert_allclose(capacities.by_metric[expected_metrics[0]], values, rtol=1e-6)
    assert f"read as {expected_metrics[0].replace('activity', 'events')} a slot" in capacities.note


def test_a_named_unit_holds_at_any_magnitude():
    capacities = assign_columns(
        capacity_events=[1e9, None, None], capacity_bytes=[None, 5, None], capacity_mbps=[None, None, 100]
    )
    assert (list(capacities.by_metric), capacities.note) == (["bytes", "activity"], None)
    np.testing.assert_allclose(capacities.by_metric["bytes"], [np.nan, 5, 7.5e9], rtol=1e-6)
    np.testing.assert_allclose(capacities.by_metric["activity"], [1e9, np.nan, np.nan])
