"""Named geographies: their areas, and how cells map to them.

```text
geography = load_geography(namespace, "districts", view.cell_names)
activity_by_area = activity_by_cell @ geography.get_cell_weights(day)
area_of_visit = geography.get_cell_areas(day)[cell_of_visit]
```

Geometry is imported and computed only on first use, so `cell` and `site` are cheap without their shapes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import polars as pl
from scipy import sparse

from celltide.errors import InvalidArgumentError
from celltide.layout import zones as zone_layout
from celltide.layout.geographies import TABLE_PREFIX, list_geography_names
from celltide.namespace import Namespace
from streams.storage import reference_tables
from streams.views.cells_table import CellsTable
from streams.views.indexing import build_selection_matrix, find_name_indices

if TYPE_CHECKING:
    from streams.views.area_map import AreaMap


class Geography(ABC):
    """The geography `name`, with its `area_names`, for the cells `cell_names`."""

    def __init__(self, name: str, area_names: list[str], cell_names: Sequence[str]) -> None:
        self.name, self.area_names, self.cell_names = name, area_names, list(cell_names)

    @abstractmethod
    def get_cell_weights(self, day: int) -> sparse.csr_array:
        """Return the share of each cell's activity in each area on the local `day`, as (cells, areas).

        A row sums to 1, or to less for a cell that is not wholly on the map.
        """

    @abstractmethod
    def get_cell_areas(self, day: int | None = None) -> np.ndarray:
        """Return one area index for each cell, or -1: on the local `day`, or the latest for None."""

    @abstractmethod
    def _build_shapes(self) -> np.ndarray: ...

    @cached_property
    def shapes(self) -> np.ndarray:
        """Each area's Shapely polygon in degrees, or None where its position is unknown."""
        return self._build_shapes()

    @cached_property
    def neighbours(self) -> sparse.csr_array:
        """The adjacency matrix, (areas, areas)."""
        import shapely

        from streams.views import geometry

        if shapely.is_missing(self.shapes).all():
            return sparse.csr_array((len(self.area_names),) * 2)
        projection = geometry.PlanarProjection.from_latitudes(shapely.bounds(self.shapes)[:, 1])
        return geometry.compute_adjacency(shapely.transform(self.shapes, projection.to_metres))

    def get_square_weights(self, square_names: Sequence[str]) -> sparse.csr_array:
        """Return the share of each of the grid's `square_names` in each area, as (squares, areas).

        It distributes grid totals, which belong to no cell or site.
        """
        return sparse.csr_array((len(square_names), len(self.area_names)))


class MastGeography(Geography):
    """`cell` or `site`, from the table `cells`. A cell that it lacks is an area of its own."""

    def __init__(self, name: str, cells: CellsTable, cell_names: Sequence[str]) -> None:
        unlisted_cells = set(cell_names).difference(cells.cell_names)
        super().__init__(name, sort_names(unlisted_cells.union(cells.rows[name])), cell_names)
        self._cells, self._row_areas = cells, find_name_indices(cells.rows[name], self.area_names)
        self._table_indices = find_name_indices(self.cell_names, cells.cell_names)

    def get_cell_weights(self, day: int) -> sparse.csr_array:
        return build_selection_matrix(self.get_cell_areas(day), len(self.area_names))

    def get_cell_areas(self, day: int | None = None) -> np.ndarray:
        areas = np.full(len(self._cells.cell_names) + 1, -1)
        for rows in (self._cells.select_rows(None), self._cells.select_rows(day)):
            areas[self._cells.cell_indices[rows]] = self._row_areas[rows]
        own_areas = find_name_indices(self.cell_names, self.area_names)
        return np.where(self._table_indices >= 0, areas[self._table_indices], own_areas)

    def _build_shapes(self) -> np.ndarray:
        import shapely

        from streams.views.area_map import compute_row_coverage
        from streams.views.geometry import PlanarProjection

        shapes, row_indices = np.full(len(self.area_names), None), self._cells.select_rows(None)
        if len(row_indices):
            rows = self._cells.rows[row_indices]
            projection = PlanarProjection.from_latitudes(rows["latitude"].to_numpy())
            areas, coverage = self._row_areas[row_indices], compute_row_coverage(rows, projection)[1]
            shapes[areas] = coverage
            order = np.argsort(areas, kind="stable")
            for members in np.split(order, np.flatnonzero(np.diff(areas[order])) + 1):
                if len(members) > 1:
                    shapes[areas[members[0]]] = shapely.union_all(coverage[members], grid_size=0.01)
            shapes = shapely.transform(shapes, projection.to_degrees)
        return shapes


class PolygonGeography(Geography):
    """The polygons of `area_map`, which share the activity of its cells by coverage."""

    def __init__(
        self, name: str, area_map: AreaMap, grid: pl.DataFrame | None, cell_names: Sequence[str]
    ) -> None:
        super().__init__(name, area_map.area_names, cell_names)
        self._area_map, self._grid = area_map, grid
        self._table_indices = find_name_indices(self.cell_names, area_map.cell_names)

    def get_cell_weights(self, day: int) -> sparse.csr_array:
        if not self._area_map.cell_names:
            return self.get_square_weights(self.cell_names)
        selection = build_selection_matrix(self._table_indices, len(self._area_map.cell_names))
        return selection @ self._area_map.get_cell_shares(day)

    def get_cell_areas(self, day: int | None = None) -> np.ndarray:
        if not self._area_map.cell_names:
            weights = self.get_square_weights(self.cell_names)
            return np.where(np.diff(weights.indptr) > 0, weights.argmax(axis=1), -1)
        return np.append(self._area_map.locate_cells(day), -1)[self._table_indices]

    def get_square_weights(self, square_names: Sequence[str]) -> sparse.csr_array:
        if self.name == "grid":
            return _select_names(square_names, self.area_names)
        if self._grid is None:
            return super().get_square_weights(square_names)
        return _select_names(square_names, self._grid["area"].to_list()) @ self._square_shares

    @cached_property
    def _square_shares(self) -> sparse.csr_array:
        import shapely

        from streams.views.geometry import compute_overlap_shares

        assert self._grid is not None
        squares = shapely.from_wkb(self._grid["geometry"].to_numpy())
        squares_m = shapely.transform(squares, self._area_map.projection.to_metres)
        centres_m = shapely.get_coordinates(shapely.centroid(squares_m))
        return compute_overlap_shares(centres_m, squares_m, self._area_map.shapes_m)

    def _build_shapes(self) -> np.ndarray:
        return self._area_map.shapes


class UnmappedGrid(Geography):
    """`grid` without a cells table: each cell is an area, beside the squares of the table `grid`, if any."""

    def __init__(self, grid: pl.DataFrame | None, cell_names: Sequence[str]) -> None:
        self._grid = pl.DataFrame(schema={"area": pl.String, "geometry": pl.Binary}) if grid is None else grid
        super().__init__("grid", sort_names({*cell_names, *self._grid["area"]}), cell_names)

    def get_cell_weights(self, day: int) -> sparse.csr_array:
        return self.get_square_weights(self.cell_names)

    def get_cell_areas(self, day: int | None = None) -> np.ndarray:
        return find_name_indices(self.cell_names, self.area_names)

    def get_square_weights(self, square_names: Sequence[str]) -> sparse.csr_array:
        return _select_names(square_names, self.area_names)

    def _build_shapes(self) -> np.ndarray:
        import shapely

        shapes = np.full(len(self.area_names), None)
        shapes[find_name_indices(self._grid["area"], self.area_names)] = shapely.from_wkb(
            self._grid["geometry"].to_numpy()
        )
        return shapes


class ZoneGeography(Geography):
    """The published zones, whose GeoJSON `features` list their areas in the geography `grid`."""

    def __init__(self, grid: Geography, features: list[dict[str, Any]]) -> None:
        super().__init__("zone", [feature["id"] for feature in features], grid.cell_names)
        self._grid, self._features = grid, features
        zones = {area: index for index, zone in enumerate(features) for area in zone["properties"]["areas"]}
        self._square_zones = np.array([zones.get(area, -1) for area in grid.area_names], np.intp)
        self._membership = build_selection_matrix(self._square_zones, len(features))

    def get_cell_weights(self, day: int) -> sparse.csr_array:
        return self._grid.get_cell_weights(day) @ self._membership

    def get_cell_areas(self, day: int | None = None) -> np.ndarray:
        return np.append(self._square_zones, -1)[self._grid.get_cell_areas(day)]

    def get_square_weights(self, square_names: Sequence[str]) -> sparse.csr_array:
        return self._grid.get_square_weights(square_names) @ self._membership

    def _build_shapes(self) -> np.ndarray:
        import shapely

        return shapely.from_geojson([orjson.dumps(feature["geometry"]) for feature in self._features])


def load_geography(namespace: Namespace, name: str, cell_names: Sequence[str]) -> Geography:
    """Return the geography `name` of `namespace`, or raise `InvalidArgumentError` if it has none so named.

    `cell_names` lists the cells in the caller's order, such as a view's, and may hold cells that the cells
    table lacks. Load the geography again when they or `read_geography_version` change.
    """
    if name not in (names := list_geography_names(namespace)):
        raise InvalidArgumentError(f"There is no geography {name!r}. Choose from {', '.join(names)}.")
    if name == "zone":
        return ZoneGeography(
            load_geography(namespace, "grid", cell_names), zone_layout.read_zone_features(namespace)
        )
    cells = reference_tables.read_table(namespace, "cells")
    if name in ("cell", "site"):
        return MastGeography(name, CellsTable(cells), cell_names)
    grid = reference_tables.read_table(namespace, "grid")
    if name == "grid" and cells is None:
        return UnmappedGrid(grid, cell_names)
    from streams.views.area_map import AreaMap

    polygons = grid if name == "grid" else reference_tables.read_table(namespace, TABLE_PREFIX + name)
    return PolygonGeography(name, AreaMap(cells, polygons), grid, cell_names)


def read_geography_version(namespace: Namespace) -> dict[str, str]:
    """Return a value that changes whenever a table that defines a geography of `namespace` is loaded."""
    return {
        table: version
        for table, version in reference_tables.read_table_versions(namespace).items()
        if table in ("cells", "grid") or table.startswith(TABLE_PREFIX)
    }


def sort_names(names: Iterable[str]) -> list[str]:
    """Return `names` by length and then text, which puts numbers in numeric order."""
    return sorted(names, key=lambda name: (len(name), name))


def _select_names(row_names: Sequence[str], column_names: list[str]) -> sparse.csr_array:
    return build_selection_matrix(find_name_indices(list(row_names), column_names), len(column_names))
