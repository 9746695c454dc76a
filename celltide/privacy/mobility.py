"""The small-count rule for one period's mobility tables, which are judged together.

Beside the small rows, it withholds the rows from which a subtraction would give a small count: of a row from
its superset, of parts from their whole, and of relocations from their margins. `mobility_release` has the
rules across revisions and periods.
"""

from collections.abc import Mapping
from itertools import permutations

import numpy as np

from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.privacy.mobility_nesting import FLOW_MARGINS, RELATED_TABLES, Rows, iter_nested_rows
from celltide.privacy.mobility_tables import (
    PREVIOUS_RESIDENTS,
    CountTable,
    TablesByGeography,
    decode_rows,
    encode_rows,
    find_parent_areas,
    is_small,
)

RULES_VERSION = 2  # tables that were stored under another version are revised


def suppress_tables(tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], threshold: int) -> None:
    """Decide what `tables` disclose. It is keyed by geography, from the finest, and then by table name.

    Each table comes with its `RELATED_TABLES`, and no other affects it. By geography, `cell_areas` holds each
    cell's area or -1, with shape (cells,). A count of `threshold` or less is small. A raised `threshold` only
    withholds more than the default does, so two thresholds' answers reveal nothing together.
    """
    named_tables = [item for tables_by_name in tables.values() for item in tables_by_name.items()]
    for _, table in named_tables:
        table.is_disclosed, table.is_total_disclosed = np.ones(len(table.keys), bool), True
    for limit in sorted({SUPPRESSION_THRESHOLD, threshold}):
        _suppress_nested_rows(tables, cell_areas, limit)
        _suppress_geographies(tables, cell_areas, limit)
    # Related tables, and one table's geographies, often count the same subscribers in all.
    withheld_totals = {(name, table.total) for name, table in named_tables if not table.is_total_disclosed}
    for name, table in named_tables:
        table.is_total_disclosed = withheld_totals.isdisjoint(
            (other, table.total) for other in RELATED_TABLES[name]
        )


def _suppress_nested_rows(
    tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], threshold: int
) -> None:
    """Of two nested rows or totals that differ by a small count, withhold the later by `Rows.rank`."""

    def withhold_rows(rows: Rows, selection: np.ndarray) -> None:
        if len(indices := rows.indices[selection]):
            table = tables[rows.geography][rows.name]
            if rows.is_total:
                table.is_total_disclosed = False
            else:
                table.is_disclosed[indices] = False

    for nesting in iter_nested_rows(tables, cell_areas, threshold):
        subset, superset = nesting
        later = subset if subset.rank > superset.rank else superset
        withhold_rows(later, is_small(superset.counts - subset.counts, threshold))
        if later is subset and subset.name == superset.name:  # `_suppress_sums` has the other order
            is_exposed = is_small(np.abs(nesting.compute_remainders()), threshold)
            withhold_rows(subset, nesting.find_smallest_parts(is_exposed))


def _suppress_geographies(
    tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], threshold: int
) -> None:
    withheld_rows: dict[str, _WithheldRows] = {}
    for index, (geography, tables_by_name) in enumerate(tables.items()):
        parents_by_geography = {
            finer: find_parent_areas(cell_areas[finer], cell_areas[geography])
            for finer in list(tables)[:index]
        }
        for name, table in tables_by_name.items():
            table.is_disclosed &= table.counts > threshold
            for finer, parents in parents_by_geography.items():
                _suppress_sums(table, tables[finer][name], parents, threshold)
            if index:
                withheld_rows[name].suppress_rows(table, next(iter(parents_by_geography.values())))
        if "relocations" in tables_by_name:
            presence = _gather_previous_presence(tables, cell_areas, geography)
            _suppress_relocations(tables_by_name, presence, threshold)
        if "visitors" in tables_by_name:  # any two of these give the third
            for table, other in permutations(
                tables_by_name[name] for name in ("active_residents", "visitors")
            ):
                for related in (other, tables_by_name["presence"]):
                    table.is_disclosed &= np.append(related.is_disclosed, True)[related.find_rows(table.keys)]
        for name, table in tables_by_name.items():
            if index:
                withheld_rows[name].add_equations(table)
            else:
                withheld_rows[name] = _WithheldRows(table, threshold)
            table.is_total_disclosed &= _is_total_safe(name, tables_by_name, threshold)
    for geography, tables_by_name in tables.items():  # last, so that no row is withheld for a total's sake
        parents = find_parent_areas(cell_areas[next(iter(tables))], cell_areas[geography])
        for name, table in tables_by_name.items():
            withheld_rows[name].suppress_total(table, parents)


def _is_total_safe(name: str, tables: Mapping[str, CountTable], threshold: int) -> bool:
    """Return whether the total of the table `name` is safe beside the sums of one geography's `tables`."""
    table = tables[name]
    remainder = table.total - table.counts[table.is_disclosed].sum()
    # With every row shown, their sum exceeds the total by the subscribers who are in several.
    remainders = [abs(remainder) if table.is_disclosed.all() and not table.is_pruned else remainder]
    if name in FLOW_MARGINS:
        flows = tables["relocations"]
        is_move = np.not_equal(*decode_rows(flows.keys[flows.is_disclosed]))
        remainders.append(table.total - flows.counts[flows.is_disclosed][is_move].sum())
    # Whoever is in two areas is a visitor, so this keeps the total apart from every count of trips.
    if (
        name == "visitors"
        and table.total - (tables["presence"].total - tables["unmoving"].total) <= threshold
    ):
        return False
    return table.total > threshold and not is_small(np.array(remainders), threshold).any()


def _find_parent_rows(
    table: CountTable, rows: np.ndarray, keys: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """Return which of the `rows` of `table` contains each of the finer `keys`, or else `len(rows)`."""
    parent_keys = encode_rows(*(parents.take(areas, mode="clip") for areas in decode_rows(keys)))
    row_keys = table.keys[rows]
    indices = np.searchsorted(row_keys, parent_keys)
    return np.where(row_keys.take(indices, mode="clip") == parent_keys, indices, len(rows))


def _suppress_sums(table: CountTable, parts: CountTable, parents: np.ndarray, threshold: int) -> None:
    """Withhold each row of `table` that differs by a small count from the sum of its disclosed finer `parts`.

    Distinct counts do not add up. A remainder is a lower bound on the withheld parts, which matters only if
    they are small together. With no part withheld, an excess is the subscribers who are in several parts.
    """
    if not len(rows := np.flatnonzero(table.is_disclosed)):
        return

    def sum_parts(mask: np.ndarray, max_count: float) -> np.ndarray:
        indices = _find_parent_rows(table, rows, parts.keys[mask], parents)
        return np.bincount(indices, np.minimum(parts.counts[mask], max_count), len(rows) + 1)[:-1]

    remainders = table.counts[rows] - sum_parts(parts.is_disclosed, np.inf)
    if (is_exposed := is_small(np.abs(remainders), threshold)).any():
        is_exposed &= sum_parts(~parts.is_disclosed, threshold) <= threshold * (remainders > 0)
        table.is_disclosed[rows[is_exposed]] = False


class _WithheldRows:
    """The withheld rows of the finest geography's `table`, and the equations that coarser rows give on them.

    A coarser row is an equation if its count is the sum of its finest rows', as residents' counts always are.
    As in `geographies`, it must bring over `threshold` subscribers in rows that no earlier equation has. It
    may instead be a sum of earlier equations, as a district of whole sites is. So no combination of rows
    isolates a small count, however their areas overlap.
    """

    UNUSED, ENTANGLED = 0, 1  # the `_groups` of rows in no equation, and of those whose sum is not known

    def __init__(self, table: CountTable, threshold: int) -> None:
        self._table, self._threshold, self._is_withheld = table, threshold, ~table.is_disclosed
        # A large row that is withheld protects a small count, so it must not be isolated either.
        self._counts = np.minimum(table.counts[self._is_withheld], threshold)
        self._groups = np.zeros(len(self._counts), np.intp)  # the sum of any other group can be derived
        self._group_count = 2
        self._candidates: tuple[np.ndarray, ...] = ()

    def suppress_rows(self, table: CountTable, parents: np.ndarray) -> None:
        """Withhold the revealing rows of the coarser `table`. `parents` has each finest area's area in it."""
        self._candidates = ()
        if not len(rows := np.flatnonzero(table.is_disclosed)) or not len(self._counts):
            return
        indices, size = _find_parent_rows(table, rows, self._table.keys, parents), len(rows) + 1
        is_equation = np.bincount(indices, self._table.counts, size)[:-1] == table.counts[rows]
        if not is_equation.any():
            return
        indices, groups = indices[self._is_withheld], self._groups
        index_by_group, is_split = np.zeros(self._group_count, np.intp), np.zeros(self._group_count, bool)
        index_by_group[groups] = indices
        is_split[groups[index_by_group[groups] != indices]] = True
        is_split[[self.UNUSED, self.ENTANGLED]] = False, True
        splits_group = np.bincount(indices[is_split[groups]], minlength=size)[:-1] > 0
        unused_sums = np.bincount(indices, self._counts * (groups == self.UNUSED), size)[:-1]
        is_safe = (unused_sums > self._threshold) | ((unused_sums == 0) & ~splits_group)
        table.is_disclosed[rows[is_equation & ~is_safe]] = False
        self._candidates = rows, indices, is_equation, splits_group

    def add_equations(self, table: CountTable) -> None:
        """Record the rows of `table` that are still disclosed, after `suppress_rows` and every other rule."""
        if not self._candidates:
            return
        rows, indices, is_equation, splits_group = self._candidates
        groups = np.where(splits_group, self.ENTANGLED, self._group_count + np.arange(len(rows)))
        groups = np.append(np.where(is_equation & table.is_disclosed[rows], groups, self.UNUSED), self.UNUSED)
        self._groups = np.where(self._groups == self.UNUSED, groups[indices], self._groups)
        self._group_count += len(rows)

    def suppress_total(self, table: CountTable, parents: np.ndarray) -> None:
        """Judge the total of `table` as the row of one area, made of the finest areas with `parents`."""
        if table.is_total_disclosed and self._table.total == self._table.counts.sum():
            total = CountTable(np.zeros(1, np.int64), np.array([table.total]), table.total)
            total.is_disclosed = np.ones(1, bool)
            self.suppress_rows(total, np.minimum(parents, 0))
            self.add_equations(total)
            table.is_total_disclosed = bool(total.is_disclosed[0])


def _gather_previous_presence(
    tables: TablesByGeography, cell_areas: Mapping[str, np.ndarray], geography: str
) -> np.ndarray:
    """Return the previous presence in the area that contains each area of `geography`, or 0 if none does.

    The shape is (geographies, areas + 1).
    """
    own_areas, presence = cell_areas[geography], []
    for other, tables_by_name in tables.items():
        parents = find_parent_areas(own_areas, cell_areas[other])
        presence.append(np.append(tables_by_name[PREVIOUS_RESIDENTS].presence, 0)[parents])
    return np.array(presence)


def _suppress_relocations(tables: Mapping[str, CountTable], presence: np.ndarray, threshold: int) -> None:
    """Keep residents, inflows and outflows from revealing the withheld flows of an area.

    Nor may an origin's disclosed flows fall short of its `presence` by a small count. That array is from
    `_gather_previous_presence`.
    """
    flows, previous = tables["relocations"], tables[PREVIOUS_RESIDENTS]
    origin, destination = decode_rows(flows.keys)
    is_diagonal, area_count = (
        origin == destination,
        int(max(origin.max(initial=0), destination.max(initial=0))) + 1,
    )
    area_keys = encode_rows(np.arange(area_count), np.arange(area_count))
    margins = {
        "outflows": (origin, previous),
        "inflows": (destination, tables["modal_residents"]),
    }

    # An area whose cells have all left service has only its own presence.
    presence = np.vstack(
        [
            np.append(previous.presence, 0)[:area_count],
            presence.take(np.arange(area_count), axis=1, mode="clip"),
        ]
    )

    def sum_by_area(areas: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.bincount(areas[mask], flows.counts[mask], area_count)

    previous_count = -1
    while previous_count != (previous_count := flows.is_disclosed.sum()):
        for areas, residents in margins.values():
            disclosed_sums = sum_by_area(areas, flows.is_disclosed)
            is_exposed = is_small(residents.get_counts(area_keys) - disclosed_sums, threshold)
            if residents is previous:
                is_exposed |= is_small(presence - disclosed_sums, threshold).any(axis=0)
            rows = np.flatnonzero(flows.is_disclosed & is_exposed[areas])
            # The row of those who stayed goes first, since it says least about movement.
            rows = rows[np.lexsort((flows.counts[rows], ~is_diagonal[rows]))]
            flows.is_disclosed[rows[np.unique(areas[rows], return_index=True)[1]]] = False
    stayers = sum_by_area(origin, is_diagonal & ~flows.is_disclosed)
    withheld_sums = {
        name: sum_by_area(areas, ~is_diagonal & ~flows.is_disclosed) for name, (areas, _) in margins.items()
    }
    # Residents less either total are about the stayers, whose withheld row protects the small sums.
    protects_stayers = (stayers > 0) & is_small(np.array([stayers, *withheld_sums.values()]), threshold).any(
        axis=0
    )
    is_near_presence = np.zeros(area_count, bool)
    for mask in (~is_diagonal, ~is_diagonal | flows.is_disclosed):  # the outflow, then with the stayers shown
        is_near_presence |= is_small(presence - sum_by_area(origin, mask), threshold).any(axis=0)
    for name in margins.keys() & tables.keys():
        is_exposed = protects_stayers | is_small(withheld_sums[name], threshold)
        if name == "outflows":
            is_exposed |= is_near_presence
        elif len(areas := np.flatnonzero(np.bincount(np.append(origin, destination)))) == 2:
            is_exposed[areas] |= is_near_presence[areas[::-1]]  # one area's inflow is the other's outflow
        tables[name].is_disclosed &= ~is_exposed[decode_rows(tables[name].keys)[0]]
