"""Each cell's area and position, by day."""

from collections.abc import Iterable, Sequence
from compression import zstd
from typing import NamedTuple

import numpy as np
import orjson

from celltide.layout.geographies import list_geography_names
from celltide.namespace import Namespace
from streams.storage import reference_tables
from streams.views.cells_table import CellsTable
from streams.views.geography import Geography, load_geography, read_geography_version
from streams.views.indexing import find_name_indices

# The last instance, since every shard and period needs the same one.
_cache: dict[tuple, CellLocations] = {}


class LocationIndex(NamedTuple):
    """What the locations of `models.mobility.tracks` stand for.

    On a day with the same cells in service as on `days[k]`, the cell `cell_names[i]` is the location
    ``k * (len(cell_names) + 1) + i + 1``.
    """

    days: list[int]
    cell_names: list[str]

    def to_bytes(self) -> bytes:
        return zstd.compress(orjson.dumps(tuple(self)))

    @classmethod
    def from_bytes(cls, payload: bytes) -> LocationIndex:
        return cls(*orjson.loads(zstd.decompress(payload)))


class CellLocations:
    """The geographies `names` of `namespace`, for the sorted `cell_names`.

    `geographies` is ordered from the finest. Arrays by cell have a last entry for the unknown cell, -1.
    """

    def __init__(self, namespace: Namespace, names: Sequence[str], cell_names: list[str]) -> None:
        def get_rank(geography: Geography) -> tuple:
            name = geography.name
            return name != "cell", name != "site", name == "zone", -len(geography.area_names), name

        geographies = sorted((load_geography(namespace, name, cell_names) for name in names), key=get_rank)
        self.geographies, self.cell_names = (
            {geography.name: geography for geography in geographies},
            cell_names,
        )
        self._cells = CellsTable(reference_tables.read_table(namespace, "cells"))
        self._representative_days: dict[int | bytes, int] = {}
        self._arrays: dict[tuple[str | None, int], np.ndarray] = {}

    def get_areas(self, geography: str, day: int) -> np.ndarray:
        """Return each cell's index in the areas of `geography` on the local `day`, or -1, as (cells + 1,)."""
        key = geography, self.get_representative_day(day)
        if key not in self._arrays:
            self._arrays[key] = np.append(self.geographies[geography].get_cell_areas(day), -1).astype(
                np.int32
            )
        return self._arrays[key]

    def get_degrees(self, day: int) -> np.ndarray:
        """Return each cell's latitude and longitude on the local `day`, or NaN, as (cells + 1, 2)."""
        key, cells = (None, self.get_representative_day(day)), self._cells
        if key not in self._arrays:
            rows, degrees = cells.select_rows(day), np.full((len(cells.cell_names) + 1, 2), np.nan)
            degrees[cells.cell_indices[rows]] = cells.rows.select("latitude", "longitude").to_numpy()[rows]
            self._arrays[key] = degrees[np.append(find_name_indices(self.cell_names, cells.cell_names), -1)]
        return self._arrays[key]

    def build_index(self, days: Iterable[int]) -> LocationIndex:
        """Return an index of every cell's location on the local `days`."""
        return LocationIndex(sorted(set(map(self.get_representative_day, days))) or [0], self.cell_names)

    def build_location_areas(self, index: LocationIndex) -> np.ndarray:
        """Return the area of each location in `index`, or -1, as int32 (geographies, locations)."""
        cells = np.append(-1, find_name_indices(index.cell_names, self.cell_names))
        return np.array(
            [
                np.concatenate([self.get_areas(name, day)[cells] for day in index.days])
                for name in self.geographies
            ]
        )

    def get_representative_day(self, day: int) -> int:
        """Return one day for all those on which the same cells are in service as on `day`."""
        days = self._representative_days
        if day not in days:
            days[day] = days.setdefault(self._cells.get_service_mask(day).tobytes(), day)
        return days[day]


def load_cell_locations(
    namespace: Namespace, names: Sequence[str], cell_names: Sequence[str]
) -> CellLocations:
    """Return the `CellLocations` of `namespace` for the geographies `names` and for `cell_names`."""
    if "zone" in names:  # which changes without a new version
        return CellLocations(namespace, names, sorted(cell_names))
    key = (namespace.meta["id"], str(read_geography_version(namespace)), tuple(names), tuple(cell_names))
    if not (locations := _cache.get(key)):
        _cache.clear()
        _cache[key] = locations = CellLocations(namespace, names, sorted(cell_names))
    return locations


def list_stored_geographies(namespace: Namespace) -> list[str]:
    """Return the geographies of `namespace` but `zone`, whose areas change as the model learns."""
    return [name for name in list_geography_names(namespace) if name != "zone"]
