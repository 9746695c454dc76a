"""The forecasts and measured values of any areas, summed from the stored series where they are derived.

Each function takes several reads, so a caller must detect a refresh between them, after which the result is
invalid or `LookupError` is raised. `area_indices` are ascending and distinct, and None selects every area.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from celltide import curve_statistics
from celltide.layout import area_weights, curves
from celltide.layout.chunked_rows import AREAS_PER_CHUNK, list_chunks, read_columns
from celltide.layout.curves import SERIES, CurveSummary, CurveTable, StoredCurves
from celltide.layout.keyspace import Keyspace

# Series are read and summed for this many values at a time, which bounds the temporary arrays.
MAX_BATCH_VALUES = 2_000_000

type AreaIndices = Sequence[int] | np.ndarray | None


def iter_area_batches(summary: CurveSummary, table: CurveTable, slot_count: int) -> Iterator[range]:
    """Yield the area indices of `table` in `summary`, in batches that suit a read of `slot_count` slots."""
    area_indices = range(summary["area_counts"][table.geography])
    size = AREAS_PER_CHUNK * len(list_chunks(MAX_BATCH_VALUES // slot_count))
    return (area_indices[start : start + size] for start in area_indices[::size])


def read_areas(
    keyspace: Keyspace, summary: CurveSummary, table: CurveTable, area_indices: AreaIndices = None
) -> np.ndarray:
    """Return the `AREA_FIELDS` of `table` in `keyspace` and `summary`, with shape (`area_indices`,)."""
    key, indices = table.build_key(keyspace, curves.DAY_KEY), _resolve_indices(summary, table, area_indices)
    return read_columns(keyspace, key, ["areas"], indices, curves.AREA_FIELDS)[0]


def read_curves(
    keyspace: Keyspace,
    summary: CurveSummary,
    table: CurveTable,
    slots: Sequence[int],
    area_indices: AreaIndices = None,
) -> StoredCurves:
    """Return the ascending future `slots` of the `area_indices` of `table` in `keyspace` and `summary`."""
    indices = _resolve_indices(summary, table, area_indices)
    areas = read_areas(keyspace, summary, table, indices)
    if table.geography not in summary["derived_geographies"]:
        return StoredCurves(areas, _read_distributions(keyspace, summary, table, slots, indices))
    version, series_table = summary["weight_periods"][-1][1], CurveTable(SERIES, table.metric)
    series_indices, weights = area_weights.read_weights(keyspace, table.geography, version, indices)
    rows = np.empty((len(slots), len(indices)), curves.DISTRIBUTION_FIELDS)
    batch_size = max(1, MAX_BATCH_VALUES // max(weights.shape))
    for batch in (slice(start, start + batch_size) for start in range(0, len(slots), batch_size)):
        series_rows = _read_distributions(keyspace, summary, series_table, slots[batch], series_indices)
        rows[batch] = curve_statistics.sum_rows(series_rows, weights)
    return StoredCurves(areas, rows)


def read_actuals(
    keyspace: Keyspace,
    summary: CurveSummary,
    table: CurveTable,
    slots: Sequence[int],
    area_indices: AreaIndices = None,
    is_released: bool = False,
) -> np.ndarray:
    """Return the `ACTUAL_FIELDS` of `table` in `keyspace` and `summary`, as (`slots`, `area_indices`).

    `is_released` selects the aggregate scope's values.
    """
    indices = _resolve_indices(summary, table, area_indices)
    if table.geography not in summary["derived_geographies"]:
        key = table.build_key(keyspace, curves.ACTUALS_KEY)
        return read_columns(keyspace, key, slots, indices, curves.ACTUAL_FIELDS, is_released)
    key = CurveTable(table.geography, "activity").build_key(keyspace, curves.ACTUALS_KEY)
    rows = np.empty((len(slots), len(indices)), curves.ACTUAL_FIELDS)
    subscribers = read_columns(keyspace, key, slots, indices, curves.SUBSCRIBER_FIELDS, is_released)[
        "subscribers"
    ]
    rows["subscribers"], start = np.maximum(subscribers, 0), 0
    key = CurveTable(SERIES, table.metric).build_key(keyspace, curves.ACTUALS_KEY)
    first_slots, versions = zip(*summary["weight_periods"], strict=True)
    for version, group in groupby(slots, lambda slot: versions[bisect_right(first_slots, slot) - 1]):
        series_indices, weights = area_weights.read_weights(keyspace, table.geography, version, indices)
        values = read_columns(keyspace, key, list(group), series_indices, curves.VALUE_FIELDS, is_released)
        rows["value"][start : start + len(values)] = values["value"] @ weights
        start += len(values)
    rows["value"][subscribers == curves.GAP_SUBSCRIBERS] = np.nan
    return rows


def _resolve_indices(summary: CurveSummary, table: CurveTable, area_indices: AreaIndices) -> np.ndarray:
    if area_indices is None:
        return np.arange(summary["area_counts"][table.geography])
    return np.asarray(area_indices, np.int64)


def _read_distributions(
    keyspace: Keyspace, summary: CurveSummary, table: CurveTable, slots: Sequence[int], indices: np.ndarray
) -> np.ndarray:
    fields = curves.DISTRIBUTION_FIELDS
    if curves.uses_markov(summary, table):
        fields = fields + curves.PROBABILITY_FIELDS
    day_count = bisect_right(slots, summary["origin_slot"] + curves.DAY_SLOT_COUNT)
    return np.concatenate(
        [
            read_columns(keyspace, table.build_key(keyspace, name), part, indices, fields)
            for name, part in ((curves.DAY_KEY, slots[:day_count]), (curves.WEEK_KEY, slots[day_count:]))
            if part
        ]
    )
