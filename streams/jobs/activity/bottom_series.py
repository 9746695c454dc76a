"""The bottom level of the forecast hierarchy: the cells, and the areas that grid totals arrive for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from celltide.records import CHANNELS
from models.kernels import kernel
from streams.jobs.activity.day_summary import INTERNET, SMS_AND_CALLS
from streams.jobs.activity.series import ActivitySeries
from streams.views.indexing import build_selection_matrix, find_name_indices

SUBSCRIBERS_INDEX = 2


@dataclass(frozen=True)
class DayValues:
    """The closed `slots` of one local `day`. Arrays have a row for each, which is NaN in a feed gap.

    An area is also NaN after its grid totals have ended.
    `grid` is the activity of the series' areas. `bottom` has each metric at the bottom level.
    """

    day: int
    slots: range
    grid: np.ndarray
    bottom: dict[str, np.ndarray]


class BottomSeries:
    """The series that are forecast directly, as `series` last resolved them. Every area is a sum of them.

    `names` lists the `cell_names`, at `cell_columns`, and the totals' `square_names`, at `square_columns`.
    If no cell has to be mapped to the grid, `is_grid` is true and `names` are the areas of `series`.
    """

    def __init__(self, series: ActivitySeries) -> None:
        self.series, self.channels = series, series.areas.get_channels()
        self.metrics = ["activity", "bytes"] if series.has_bytes else ["activity"]
        self.cell_names, self.square_names = series.areas.observed_cells, series.areas.observed_areas
        self.is_grid = not (self.cell_names and series.area_map and series.area_map.cell_names)
        if self.is_grid:
            self.names = series.area_names
            self.cell_columns = find_name_indices(self.cell_names, self.names)
            self.square_columns = find_name_indices(self.square_names, self.names)
        else:
            self.names = self.cell_names + self.square_names
            self.cell_columns, self.square_columns = np.split(
                np.arange(len(self.names)), [len(self.cell_names)]
            )
        self.totals_mask = np.isin(np.arange(len(self.names)), self.square_columns).astype(float)
        self._view_indices = find_name_indices(self.cell_names, series.view.cell_names)
        self._weights_cache: tuple[sparse.csr_array, sparse.csr_array] | None = None  # with its cell shares
        self._uses_internet = self._select_internet_columns()
        self._coefficients = self.get_channel_mask().astype(np.float32)
        ended_indices = find_name_indices(list(series.areas.ended_totals), self.square_names)
        self._ended_columns = self.square_columns[ended_indices]

    def compute_grid_weights(self, day: int) -> sparse.csr_array:
        """Return each column's share in each area of the series on the local `day`, as (names, areas)."""
        area_names = self.series.area_names
        if self.is_grid:
            return sparse.eye_array(len(area_names), format="csr")
        shares = self.series.areas.get_cell_shares(day)
        if not self._weights_cache or self._weights_cache[0] is not shares:
            squares = build_selection_matrix(
                find_name_indices(self.square_names, area_names), len(area_names)
            )
            weights = sparse.vstack([shares[self._view_indices], squares], format="csr", dtype=np.float32)
            self._weights_cache = shares, weights
        return self._weights_cache[1]

    def iter_days(self, slots: range) -> Iterator[DayValues]:
        """Yield the values of each local day's part of the closed `slots`."""
        for day, day_slots in self.series.split_by_day(slots):
            values = self.series.read_closed_values(day_slots, self._read_values)
            bottom = {metric: values[:, index].copy() for index, metric in enumerate(self.metrics)}
            self.series.areas.mask_ended_totals(grid := bottom["activity"], day_slots, self._ended_columns)
            if not self.is_grid:
                is_gap = np.isnan(grid).all(axis=1)
                grid = np.ascontiguousarray(grid @ self.compute_grid_weights(day))
                grid[is_gap] = np.nan
            yield DayValues(day, day_slots, grid, bottom)

    def count_subscribers(self, slots: range) -> np.ndarray:
        """Return the distinct subscribers in `slots` of one day, as (slots, names). Totals have none."""
        return self.series.read_subscriber_counts(slots, self._read_subscribers)

    def _select_internet_columns(self) -> np.ndarray:
        """Sums add up only if a cell counts the same channels as most of the areas that it serves."""
        series = self.series
        weights = self.compute_grid_weights(series.get_slot_day(series.slots.stop - 1))
        area_uses_internet = series.areas.channel_mask[:, -1].astype(float)
        shares, totals = weights @ area_uses_internet, weights.sum(axis=1)
        return np.where(totals > 0, shares > totals / 2, area_uses_internet.all())

    def get_channel_mask(self) -> np.ndarray:
        """Return a mask, (names, `CHANNELS`), of what is summed into each series' activity."""
        other_channels = [name for name in self.channels if name != INTERNET] or SMS_AND_CALLS
        return np.where(
            self._uses_internet[:, None], np.isin(CHANNELS, self.channels), np.isin(CHANNELS, other_channels)
        )

    def _read_values(self, day: int, slots: range) -> np.ndarray:
        """Return the activity and the bytes, as (slots, 2, names)."""
        values = self._scatter_cells(day, slots)[:, :SUBSCRIBERS_INDEX]
        if self.square_names and (totals := self.series.view.read_grid_totals(day)) is not None:
            totals = totals.filter(
                pl.col("slot").is_between(slots.start, slots.stop, "left"),
                pl.col("area").is_in(self.square_names),
            )
            columns = self.square_columns[find_name_indices(totals["area"], self.square_names)]
            counts = totals.select(CHANNELS).fill_null(0).to_numpy()
            sums = np.vecdot(counts, self._coefficients[columns])
            values[totals["slot"].to_numpy() - slots.start, 0, columns] += sums
        return values

    def _read_subscribers(self, day: int, slots: range) -> np.ndarray:
        return self._scatter_cells(day, slots)[:, SUBSCRIBERS_INDEX]

    def _scatter_cells(self, day: int, slots: range) -> np.ndarray:
        rows = self.series.view.get_cell_activity(day)
        column_by_cell = np.full(len(self.series.view.cell_names), -1)
        column_by_cell[self._view_indices] = self.cell_columns
        values = np.zeros((len(slots), 3, len(self.names)), np.float32)
        _scatter_rows(rows, column_by_cell, self._coefficients, slots.start, values)
        return values


@kernel
def _scatter_rows(
    rows: np.ndarray,
    column_by_cell: np.ndarray,
    coefficients: np.ndarray,
    first_slot: int,
    values: np.ndarray,
) -> None:
    """Fill `values` (slots, 3, columns) with the activity, the bytes and the subscribers of `rows`."""
    for i in range(len(rows)):
        row = rows[i]
        slot, column = row.slot - first_slot, column_by_cell[row.cell]
        if 0 <= slot < len(values) and column >= 0:
            activity = 0.0
            for channel in range(5):
                activity += row.counts[channel] * coefficients[column, channel]
            values[slot, 0, column], values[slot, 1, column] = activity, row.bytes
            values[slot, SUBSCRIBERS_INDEX, column] = row.subscribers
