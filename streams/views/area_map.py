"""Polygon areas, the cells' coverage, and how each cell's activity is shared among the areas."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np
import orjson
import polars as pl
import shapely
from scipy import sparse

from streams.views import geometry
from streams.views.cells_table import CellsTable

CSR_FIELDS = ("data", "indices", "indptr")


def compute_row_coverage(
    rows: pl.DataFrame, projection: geometry.PlanarProjection
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mast position (rows, 2) and the coverage polygon of each of `rows`, in metres.

    `rows` are those of a `CellsTable` that are in service together. Sectors of one site share its mean
    position, since their surveyed positions may differ by a few metres.
    """
    position = pl.col("longitude", "latitude")
    is_sector = pl.col("azimuth").is_not_null()
    degrees = rows.select(
        pl.when(is_sector).then(position.mean().over("site", is_sector)).otherwise(position)
    )
    masts_m, mast_indices = np.unique(
        projection.to_metres(degrees.to_numpy()).round(1), axis=0, return_inverse=True
    )
    coverage = geometry.compute_coverage(masts_m)[mast_indices]
    sectors = np.flatnonzero(rows["azimuth"].is_not_null().to_numpy())
    wedges = geometry.build_sector_wedges(masts_m, mast_indices[sectors], rows["azimuth"].to_numpy()[sectors])
    coverage[sectors] = shapely.intersection(coverage[sectors], wedges)
    return masts_m[mast_indices], coverage


@lru_cache(maxsize=1)
def _build_automatic_grid(masts_m: bytes) -> tuple[list[str], np.ndarray]:
    """`masts_m` holds float64 coordinate pairs. Several jobs need the same grid, and none may modify it."""
    return geometry.build_automatic_grid(geometry.compute_coverage(np.frombuffer(masts_m).reshape(-1, 2)))


class AreaMap:
    """The polygons in `grid` (`area`, `geometry`), or an automatic grid over the reference table `cells`.

    One of the two is required.
    """

    def __init__(self, cells: pl.DataFrame | None, grid: pl.DataFrame | None) -> None:
        self._cells = CellsTable(cells)
        self._shares_cache: dict[bytes, sparse.csr_array] = {}  # by the mask of the rows in service
        self._shares_by_day: dict[int, sparse.csr_array] = {}
        self.cell_names, self._grid = self._cells.cell_names, grid

    @cached_property
    def area_names(self) -> list[str]:
        return self._automatic_grid[0] if self._grid is None else self._grid["area"].to_list()

    @cached_property
    def projection(self) -> geometry.PlanarProjection:
        latitudes = (
            self._cells.rows["latitude"].to_numpy()
            if self._grid is None
            else shapely.bounds(self.shapes)[:, 1]
        )
        return geometry.PlanarProjection.from_latitudes(latitudes)

    @cached_property
    def shapes(self) -> np.ndarray:
        """Each area's polygon in degrees."""
        if self._grid is None:
            return shapely.transform(self.shapes_m, self.projection.to_degrees)
        return shapely.from_wkb(self._grid["geometry"].to_numpy())

    @cached_property
    def shapes_m(self) -> np.ndarray:
        if self._grid is None:
            return self._automatic_grid[1]
        return shapely.transform(self.shapes, self.projection.to_metres)

    @cached_property
    def _automatic_grid(self) -> tuple[list[str], np.ndarray]:
        masts_m = np.unique(self.project_points(self._cells.rows).round(1), axis=0)
        return _build_automatic_grid(masts_m.tobytes())

    @cached_property
    def centres_m(self) -> np.ndarray:
        return shapely.get_coordinates(shapely.centroid(self.shapes_m))

    @cached_property
    def neighbours(self) -> sparse.csr_array:
        return geometry.compute_adjacency(self.shapes_m)

    def project_points(self, table: pl.DataFrame) -> np.ndarray:
        """Return the `longitude` and `latitude` columns of `table` in metres, with shape (rows, 2)."""
        return self.projection.to_metres(table.select("longitude", "latitude").to_numpy())

    def locate_areas(self, table: pl.DataFrame) -> np.ndarray:
        """Return the index of the area that covers each point of `table`, or -1."""
        return geometry.locate_points(shapely.points(self.project_points(table)), self.shapes_m)

    def locate_cells(self, day: int | None = None) -> np.ndarray:
        """Return one area index for each of `cell_names`, or -1 for a cell off the map or out of service.

        It is the area of the cell's mast on the local `day`, or of its latest mast for None. A sector has
        the area of its coverage's centroid, if there is one.
        """
        row_indices = self._cells.select_rows(day)
        rows = self._cells.rows[row_indices]
        area_indices, is_sector = self.locate_areas(rows), rows["azimuth"].is_not_null().to_numpy()
        if is_sector.any():
            centroids = shapely.centroid(compute_row_coverage(rows, self.projection)[1])
            centroid_areas = geometry.locate_points(centroids, self.shapes_m)
            area_indices = np.where(is_sector & (centroid_areas >= 0), centroid_areas, area_indices)
        areas_by_cell = np.full(len(self.cell_names), -1)
        areas_by_cell[self._cells.cell_indices[row_indices]] = area_indices
        return areas_by_cell

    def get_cell_shares(self, day: int) -> sparse.csr_array:
        """Return the shares (`cell_names`, `area_names`) of the cells in service on the local `day`."""
        if day not in self._shares_by_day:
            mask = self._cells.get_service_mask(day)
            if mask.tobytes() not in self._shares_cache:
                self._shares_cache[mask.tobytes()] = self._compute_cell_shares(mask)
            self._shares_by_day[day] = self._shares_cache[mask.tobytes()]
        return self._shares_by_day[day]

    def export_shares(self) -> dict[str, np.ndarray]:
        """Return the area names and the shares computed so far, as arrays whose names start with ``map/``."""
        header = orjson.dumps([self.area_names, len(self._shares_cache)])
        arrays = {"map/header": np.frombuffer(header, np.uint8)}
        for index, (mask, shares) in enumerate(self._shares_cache.items()):
            arrays[f"map/{index}/mask"] = np.frombuffer(mask, bool)
            arrays |= {f"map/{index}/{name}": getattr(shares, name) for name in CSR_FIELDS}
        return arrays

    def import_shares(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take the `arrays` of `export_shares` for the same tables, which spares computing any geometry."""
        self.area_names, count = orjson.loads(arrays["map/header"].tobytes())
        for index in range(count):
            self._shares_cache[arrays[f"map/{index}/mask"].tobytes()] = sparse.csr_array(
                tuple(arrays[f"map/{index}/{name}"] for name in CSR_FIELDS),
                (len(self.cell_names), len(self.area_names)),
            )

    def _compute_cell_shares(self, mask: np.ndarray) -> sparse.csr_array:
        if not mask.any():
            return sparse.csr_array((len(self.cell_names), len(self.area_names)))
        masts_m, coverage = compute_row_coverage(self._cells.rows.filter(mask), self.projection)
        return self._cells.build_row_weights(mask) @ geometry.compute_overlap_shares(
            masts_m, coverage, self.shapes_m
        )
