"""Which rows and totals of one period's mobility tables count a subset of another's subscribers."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from celltide.privacy.mobility_tables import (
    PREVIOUS_RESIDENTS,
    TablesByGeography,
    decode_rows,
    encode_rows,
    find_parent_areas,
)

# The projections from a row to its superset's row. Each names the columns, 0 for the origin and 1 for the
# destination, that become that row's origin and destination. With none, only the total is a superset.
_SAME, _ORIGIN, _DESTINATION, _TOTAL = ((0, 1),), ((0, 0),), ((1, 1),), ()
FLOW_MARGINS = ("inflows", "outflows")
# Each table's supersets besides itself, in every geography. The later of two tables here loses a row.
_SUPERSETS: dict[str, dict[str, tuple[tuple[int, int], ...]]] = {
    "presence": {},
    PREVIOUS_RESIDENTS: {},
    "modal_residents": {"presence": _SAME},
    "distance": {"presence": _SAME},
    "metric_by_area": {"presence": _SAME},
    "unmoving": {"presence": _SAME, "modal_residents": _SAME},
    "indicator_by_area": {"presence": _SAME, "modal_residents": _SAME},
    "active_residents": {"presence": _SAME},
    "visitors": {"presence": _SAME},
    "trips": {"presence": _ORIGIN + _DESTINATION, "consecutive_trips": _TOTAL},
    "consecutive_trips": {"presence": _ORIGIN + _DESTINATION, "trips": _SAME},
    "relocations": {
        **dict.fromkeys(("presence", "modal_residents", "inflows"), _DESTINATION),
        **dict.fromkeys((PREVIOUS_RESIDENTS, "outflows"), _ORIGIN),
    },
    "inflows": {"presence": _SAME, "modal_residents": _SAME, "relocations": _TOTAL},
    "outflows": {"presence": _TOTAL, PREVIOUS_RESIDENTS: _SAME, "relocations": _TOTAL},
}
_TABLE_RANKS = {name: rank for rank, name in enumerate(_SUPERSETS)}
# The tables that a rule reads, besides the supersets.
_SIBLINGS = {
    "presence": ("modal_residents",),
    "modal_residents": ("unmoving",),  # for a zone, which can have fewer residents than its cell
    "active_residents": ("visitors",),
    "visitors": ("active_residents", "unmoving"),
    "inflows": ("outflows",),
    "outflows": ("inflows",),
}


def _list_related_tables(name: str) -> list[str]:
    names = [name]
    for table in names:  # which grows to the transitive closure
        supersets = [other for other in _SUPERSETS[table] if _TABLE_RANKS[other] < _TABLE_RANKS[table]]
        names += [other for other in (*supersets, *_SIBLINGS.get(table, ())) if other not in names]
    return names


# The tables that must be counted in order to judge the key's table, from itself.
RELATED_TABLES = {name: _list_related_tables(name) for name in _SUPERSETS}


class Rows(NamedTuple):
    """Rows of the table `name` by `geography`, with their `indices` in it and their `counts`, (n,) each.

    If `is_total`, the only row is the total, whose index is -1. `rank` orders rows from the most protected:
    by table, then rows before totals, then from the finest geography. Zones come last of all, since the
    stored tables are judged without them.
    """

    name: str
    geography: str
    is_total: bool
    rank: tuple[int, ...]
    indices: np.ndarray
    counts: np.ndarray

    def select_rows(self, selection: np.ndarray) -> Rows:
        """Return the rows at the indices `selection`."""
        return Rows(*self[:4], self.indices[selection], self.counts[selection])


class Nesting(NamedTuple):
    """Each row of `subset` counts some of the subscribers of the row of `superset` at the same index."""

    subset: Rows
    superset: Rows

    def compute_remainders(self) -> np.ndarray:
        """Return the count of each row of `superset`, less the sum of all its rows in `subset`."""
        return self.superset.counts - self.sum_parts(self.subset.counts)

    def sum_parts(self, values: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of `values` (n,) over the rows that have the same superset."""
        groups = self.superset.indices + 1
        return np.bincount(groups, values)[groups]

    def find_smallest_parts(self, mask: np.ndarray) -> np.ndarray:
        """Return the index of each superset's smallest row in `subset`, of those in `mask` (n,)."""
        if not len(indices := np.flatnonzero(mask)):
            return indices
        indices = indices[np.argsort(self.subset.counts[indices], kind="stable")]
        return indices[np.unique(self.superset.indices[indices], return_index=True)[1]]


class _LargeRows(NamedTuple):
    """The `rows` under the sorted `keys`, which encode `areas`. The greatest count is `max_count`.

    `level` is the geography of those areas, and whether they are its total's one area.
    """

    rows: Rows
    level: tuple[str, bool]
    keys: np.ndarray
    areas: tuple[np.ndarray, np.ndarray]
    max_count: int


def iter_nested_rows(
    tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], threshold: int
) -> Iterator[Nesting]:
    """Yield the nested pairs among the rows and totals of `tables` that are over `threshold`.

    By geography, `cell_areas` holds each cell's area or -1, with shape (cells,). A total is the row of one
    area that has all its geography's cells. Some pairs are yielded that mostly nest, but need not: a week's
    residents of a cell and of its site, or the totals of geographies that cover different cells. A total is
    omitted where it exceeds every row of another table by over `threshold`.
    """

    @cache
    def find_parents(*levels: tuple[str, bool]) -> np.ndarray | None:
        if all(is_total for _, is_total in levels):
            return np.zeros(1, np.intp)
        areas = [
            np.minimum(cell_areas[name], 0) if is_total else cell_areas[name] for name, is_total in levels
        ]
        parents = find_parent_areas(*areas)
        return parents if parents.max() >= 0 else None

    large_rows = _list_large_rows(tables, cell_areas, threshold)
    for name, subsets in large_rows.items():
        for other, projections in {name: _SAME, **_SUPERSETS[name]}.items():
            for subset, superset in product(subsets, large_rows.get(other, ())):
                is_total = superset.level[1]
                is_distant = is_total and other != name and superset.max_count - subset.max_count > threshold
                if subset is superset or is_distant or not (projections or is_total):
                    continue
                if (parents := find_parents(subset.level, superset.level)) is None:
                    continue
                areas = [parents.take(column, mode="clip") for column in subset.areas]
                for origin, destination in _SAME if is_total else projections:
                    keys = encode_rows(areas[origin], areas[destination])
                    indices = superset.keys.searchsorted(keys)
                    is_nested = superset.keys.take(indices, mode="clip") == keys
                    if name == "relocations" and other in FLOW_MARGINS:  # which omit those who stayed
                        is_nested &= np.not_equal(*(subset.areas if is_total else areas))
                    if len(nested := is_nested.nonzero()[0]):
                        yield Nesting(
                            subset.rows.select_rows(nested), superset.rows.select_rows(indices[nested])
                        )


def _list_large_rows(
    tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], threshold: int
) -> dict[str, list[_LargeRows]]:
    """Return the rows and totals of `tables` over `threshold`, by the table whose supersets they have."""
    large_rows: dict[str, list[_LargeRows]] = {}

    def add_rows(name: str, rows: Rows, keys: np.ndarray, is_total: bool = False) -> None:
        # A release's rows can be in another order, or have areas that no longer exist.
        if len(indices := np.flatnonzero((rows.counts > threshold) & (keys >= 0))):
            indices = indices[keys[indices].argsort(kind="stable")]
            rows, keys = rows.select_rows(indices), keys[indices]
            large_rows.setdefault(name, []).append(
                _LargeRows(rows, (rows.geography, is_total), keys, decode_rows(keys), int(rows.counts.max()))
            )

    for geography_index, (geography, tables_by_name) in enumerate(tables.items()):
        areas = np.flatnonzero(np.bincount(cell_areas[geography] + 1)[1:])
        for name, table in tables_by_name.items():
            rank = geography == "zone", _TABLE_RANKS[name]
            rows = Rows(
                name, geography, False, (*rank, 0, geography_index), np.arange(len(table.keys)), table.counts
            )
            total = Rows(
                name, geography, True, (*rank, 1, geography_index), np.array([-1]), np.array([table.total])
            )
            add_rows(name, rows, table.keys)
            add_rows(name, total, np.zeros(1, np.int64), is_total=True)
            if len(areas) != 2:
                continue
            # Whoever leaves one of two areas goes straight to the other.
            if name == "trips":
                add_rows(name, total, encode_rows(areas[:1], areas[1:]))
            elif name == "consecutive_trips":
                add_rows("trips", rows, np.where(np.equal(*decode_rows(table.keys)), -1, table.keys))
            elif name == "outflows":
                add_rows("inflows", rows, encode_rows(areas, areas).sum() - table.keys)
    return large_rows
