"""Every geography's areas as weighted sums of the bottom level, and which figures are disclosable."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from scipy import sparse

from celltide.layout.geographies import list_geography_names
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD, compute_disclosure_mask
from celltide.privacy.geographies import compute_geography_disclosure_masks
from streams.jobs.activity.bottom_series import BottomSeries
from streams.storage import reference_tables
from streams.views.cells_table import CellsTable
from streams.views.geography import Geography, load_geography
from streams.views.indexing import build_selection_matrix

MAX_DISCLOSURE_BATCH_WEIGHTS = 2_000_000


class AreaHierarchy:
    """The geographies above `bottom`. Those of `previous` are reused if its cells and tables are the same.

    `area_names` has the areas of each published geography. `aliases` maps `cell` and `site` to
    `grid` if there is no cells table. `cell_rows` has that table's latest row for each area of `cell`.
    """

    def __init__(self, bottom: BottomSeries, previous: AreaHierarchy | None) -> None:
        self.bottom, series = bottom, bottom.series
        table_cells = set(series.area_map.cell_names) if series.area_map else set()
        # Totals that are named after a cell, and not after a square, are that cell's counters.
        counter_names = table_cells.difference(series.area_map.area_names) if series.area_map else set()
        is_counter = np.array([name in counter_names for name in bottom.square_names], bool)
        self._cell_names = bottom.cell_names + [name for name in bottom.square_names if name in counter_names]
        self._cell_columns = np.concatenate([bottom.cell_columns, bottom.square_columns[is_counter]])
        self.aliases = {"cell": "grid", "site": "grid"} if bottom.cell_names and not table_cells else {}
        self.geographies: dict[str, Geography]
        self.cell_rows: pl.DataFrame | None
        if previous and previous._cell_names == self._cell_names:
            self.geographies, self.cell_rows = previous.geographies, previous.cell_rows
        else:
            skipped_names = (
                {"grid", "zone"} if table_cells and self._cell_names else {"grid", "zone", "cell", "site"}
            )
            self.geographies = {
                name: load_geography(series.namespace, name, self._cell_names)
                for name in list_geography_names(series.namespace)
                if name not in skipped_names
            }
            self.cell_rows = self._read_cell_rows()
        self.set_zones([], None)

    def set_zones(self, names: list[str], membership: sparse.csr_array | None) -> None:
        """Make the zones `names`, with the `membership` matrix (grid areas, zones), the geography `zone`."""
        self._zone_membership = membership if names else None
        self._weights_by_day: dict[int, dict[str, sparse.csr_array]] = {}
        self.area_names = {"grid": self.bottom.series.area_names} | ({"zone": names} if names else {})
        self.area_names |= {name: geography.area_names for name, geography in self.geographies.items()}

    def get_weights(self, day: int) -> dict[str, sparse.csr_array]:
        """Return each geography's weights on the local `day`, as (bottom series, areas)."""
        if day not in self._weights_by_day:
            weights = {"grid": self.bottom.compute_grid_weights(day)}
            if self._zone_membership is not None:
                weights["zone"] = weights["grid"] @ self._zone_membership
            weights |= {name: self._compute_weights(areas, day) for name, areas in self.geographies.items()}
            self._weights_by_day = {
                day: {name: matrix.tocsr().astype(np.float32) for name, matrix in weights.items()}
            }
        return self._weights_by_day[day]

    def count_subscribers(
        self, day: int, counts: np.ndarray, is_forecast: bool = False
    ) -> dict[str, np.ndarray]:
        """Return a lower bound (slots, areas) on each geography's subscribers, from the bottom's `counts`.

        It is NaN for grid totals. It is lowered to the suppression threshold wherever the area's figure on
        `day` would reveal a withheld cell's, so that one comparison applies the rule across geographies.
        With `is_forecast`, that includes the cells with no subscriber, whose forecasts are not zero.
        """
        weights, totals_mask, counts = self.get_weights(day), self.bottom.totals_mask, counts.astype(float)
        subscribers = {
            name: compute_subscriber_lower_bound(counts @ matrix, counts**2 @ matrix, totals_mask @ matrix)
            for name, matrix in weights.items()
        }
        bottom_subscribers = np.where((counts == 0) & (totals_mask > 0), np.nan, counts)
        for has_value in [counts > 0, np.ones(counts.shape, bool)][: 1 + is_forecast]:
            _cap_revealing_areas(subscribers, weights, bottom_subscribers, has_value)
        return subscribers

    def _compute_weights(self, geography: Geography, day: int) -> sparse.csr_array:
        bottom = self.bottom
        square_columns = np.where(
            np.isin(bottom.square_columns, self._cell_columns), -1, bottom.square_columns
        )
        cells, squares = (
            build_selection_matrix(columns, len(bottom.names)).T
            for columns in (self._cell_columns, square_columns)
        )
        return cells @ geography.get_cell_weights(day) + squares @ geography.get_square_weights(
            bottom.square_names
        )

    def _read_cell_rows(self) -> pl.DataFrame | None:
        if "cell" not in self.geographies:
            return None
        cells = CellsTable(reference_tables.read_table(self.bottom.series.namespace, "cells"))
        areas = pl.DataFrame({"cell": self.geographies["cell"].area_names})
        return areas.join(cells.rows[cells.select_rows(None)], "cell", "left", maintain_order="left")


def compute_subscriber_lower_bound(
    counts: np.ndarray, squares: np.ndarray, grid_totals_mask: np.ndarray
) -> np.ndarray:
    """Return a lower bound on each area's distinct subscribers.

    `counts` and `squares` are the share-weighted sums of the cells' subscriber counts and of their squares.
    Their ratio is the mean of the cells' counts, weighted by each cell's contribution. A sum would count
    twice the subscribers seen in two cells, and the maximum could come from a cell that barely overlaps the
    area. The bound is NaN where `grid_totals_mask` is set and no cell contributes.
    """
    lower_bound = np.floor(squares / np.maximum(counts, 1e-30) + 1e-6)
    return np.where((counts == 0) & (grid_totals_mask > 0), np.nan, lower_bound).astype(np.float32)


def _cap_revealing_areas(
    subscribers: Mapping[str, np.ndarray],
    weights: Mapping[str, sparse.csr_array],
    bottom_subscribers: np.ndarray,
    has_value: np.ndarray,
) -> None:
    """Modify `subscribers` in place. A batch of slots is one block-diagonal instance of the rule."""
    is_disclosable = {name: compute_disclosure_mask(counts) for name, counts in subscribers.items()}
    has_withheld_cell = (has_value & ~compute_disclosure_mask(bottom_subscribers)).any(axis=1)
    slots = np.flatnonzero(
        has_withheld_cell & np.any([mask.any(axis=1) for mask in is_disclosable.values()], axis=0)
    )
    batch_size = max(1, MAX_DISCLOSURE_BATCH_WEIGHTS // sum(matrix.nnz + 1 for matrix in weights.values()))
    for start in range(0, len(slots), batch_size):
        batch = slots[start : start + batch_size]
        # An area that is withheld anyway has no effect on the others, and its weights only cost time.
        block_weights = {
            name: sparse.kron(
                sparse.eye_array(len(batch)),
                matrix @ sparse.diags_array(is_disclosable[name][batch].any(axis=0), dtype=np.float32),
                format="csr",
            )
            for name, matrix in weights.items()
        }
        masks = compute_geography_disclosure_masks(
            bottom_subscribers[batch].ravel(),
            block_weights,
            {name: counts[batch].ravel() for name, counts in subscribers.items()},
            has_value[batch].ravel(),
        )
        for name, counts in subscribers.items():
            capped_counts = np.fmin(counts[batch], SUPPRESSION_THRESHOLD)
            counts[batch] = np.where(masks[name].reshape(len(batch), -1), counts[batch], capped_counts)
