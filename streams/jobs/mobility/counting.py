"""One period's unsuppressed mobility tables, from the summaries of all its subscribers."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial

import numpy as np

from celltide.mobility import VALUE_COLUMNS, MobilityRequest
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD
from celltide.privacy.mobility_tables import (
    PREVIOUS_RESIDENTS,
    CountTable,
    decode_rows,
    encode_rows,
    find_parent_areas,
)
from models.mobility.aggregates import Pairs, Visits
from models.mobility.pruning import CoarserRows, RowPruner
from models.mobility.tracks import Tracks
from streams.jobs.mobility.summaries import (
    CURRENT,
    ORDERED_TABLES,
    PREVIOUS,
    PREVIOUS_PRESENCE,
    REFERENCE,
    UNITS_PER_KM,
    get_metric,
)

# Counting the pairs twice costs less than holding and judging more small rows than this.
MAX_SINGLE_PASS_BUDGET = 1 << 21

type Tables = dict[str, dict[str, CountTable]]  # by geography, from the finest, and then by name
type RequiredKeys = Mapping[tuple[str, str], np.ndarray]  # keys of `encode_rows`, by table and geography


def count_tables(
    summary: Mapping[str, np.ndarray],
    names: Collection[str],
    area_counts: Mapping[str, int],
    cell_areas: Mapping[str, np.ndarray],
    request: MobilityRequest,
    required_keys: RequiredKeys | None,
) -> Tables:
    """Count the tables `names` with the options of `request`.

    Args:
        summary: The shards' summaries joined, with ``areas`` (geographies, locations) for their ``index``.
            Its `PREVIOUS_PRESENCE` is (2, geographies, n): areas or -1, and counts to add up by area.
        area_counts: The number of areas in each geography, from the finest.
        cell_areas: By geography, the areas that `suppress_tables` will be given.
        required_keys: The tables of trips have their large rows, the small ones that suppression reads, and
            these. With None they have every row.
    """
    tables: Tables = {}
    for index, (geography, area_count) in reversed(list(enumerate(area_counts.items()))):
        counter, tables_by_name = _GeographyCounter(summary, index, area_count, request), {}
        for name in names:
            if name not in ORDERED_TABLES:
                tables_by_name[name] = counter.count_table(name)
                continue
            coarser_rows = [
                _list_large_rows(tables[other][name], cell_areas[geography], cell_areas[other], area_count)
                for other in tables
            ]
            if required_keys and (keys := required_keys.get((name, geography))) is not None:
                keys = np.sort(keys[keys >= 0])
                coarser_rows.append(CoarserRows(np.arange(area_count), *decode_rows(keys), 0 * keys))
            threshold = 0 if required_keys is None else SUPPRESSION_THRESHOLD
            tables_by_name[name] = counter.count_trips(name, coarser_rows, threshold)
        tables[geography] = tables_by_name
    return {geography: tables[geography] for geography in area_counts}


def _list_large_rows(
    table: CountTable, finer_cell_areas: np.ndarray, cell_areas: np.ndarray, finer_area_count: int
) -> CoarserRows:
    parents = find_parent_areas(finer_cell_areas, cell_areas).take(np.arange(finer_area_count), mode="clip")
    is_large = table.counts > SUPPRESSION_THRESHOLD
    return CoarserRows(parents, *decode_rows(table.keys[is_large]), table.counts[is_large])


class _GeographyCounter:
    """Counts `summary` in its geography `index`, which has `area_count` areas, for `request`."""

    def __init__(
        self, summary: Mapping[str, np.ndarray], index: int, area_count: int, request: MobilityRequest
    ) -> None:
        self._summary, self._area_count, self._request = summary, area_count, request
        self._index, self._areas = index, summary["areas"][index]
        self._homes = self._areas.take(summary["homes"][:, index])
        self._weights = (
            summary["weights"] if request.weighted else np.ones(len(summary["lengths"]), np.float32)
        )

    @cached_property
    def _visits(self) -> Visits:
        tracks = Tracks(self._summary["lengths"], self._summary["runs"])
        return Visits(tracks, self._areas, self._area_count, self._weights, self._homes[REFERENCE])

    def count_table(self, name: str) -> CountTable:
        """Return the table `name`, which is not one of trips."""
        homes, previous_homes = self._homes[CURRENT], self._homes[PREVIOUS]
        match name:
            case "presence":
                visits = self._visits
                return self._build_table(visits.counts, visits.weights, np.count_nonzero(visits.area_counts))
            case "visitors":
                visits = self._visits
                counts, weights = self._sum_by_area(self._homes[REFERENCE], visits.is_at_home)
                total = np.count_nonzero(visits.area_counts > visits.is_at_home)
                return self._build_table(visits.counts - counts, visits.weights - weights, total)
            case "active_residents":
                counts, weights = self._sum_by_area(self._homes[REFERENCE], self._visits.is_at_home)
            case "unmoving":
                counts, weights = self._sum_by_area(homes, self._visits.area_counts == 1)
            case "relocations":
                return self._count_relocations(previous_homes, homes)
            case "inflows":
                counts, weights = self._sum_by_area(homes, (previous_homes >= 0) & (previous_homes != homes))
            case "outflows":
                counts, weights = self._sum_by_area(previous_homes, (homes >= 0) & (previous_homes != homes))
            case _ if name == PREVIOUS_RESIDENTS:
                return self._count_previous_residents()
            case _ if name in VALUE_COLUMNS:
                return self._summarize_values(name)
            case _:
                counts, weights = self._sum_by_area(homes, True)
        return self._build_table(counts, weights, counts.sum())

    def count_trips(self, name: str, coarser_rows: list[CoarserRows], threshold: int) -> CountTable:
        """Return the table `name`, with the rows over `threshold` and those that `coarser_rows` need."""
        table, full_sum = self._select_trips(name, RowPruner(self._area_count, coarser_rows, threshold))
        if table.total in (kept_sum := table.counts.sum(), full_sum) and kept_sum != full_sum:
            # Suppression asks whether the rows add up to the total, which is thus one more coarser row.
            zero = np.zeros(1, np.int64)
            coarser_rows = [
                *coarser_rows,
                CoarserRows(zero.repeat(self._area_count), zero, zero, zero + table.total),
            ]
            return self._select_trips(name, RowPruner(self._area_count, coarser_rows, threshold))[0]
        return table

    def _select_trips(self, name: str, pruner: RowPruner) -> tuple[CountTable, int]:
        """Return the rows of the table `name` that `pruner` selects, and the sum of all its counts."""
        count_pairs = partial(self._visits.count_trips, is_consecutive=name == "consecutive_trips")
        if pruner.total_budget > MAX_SINGLE_PASS_BUDGET:
            pruner.reduce_budgets(count_pairs()[1], self._request.threshold)
        while True:
            table, full_sum = self._collect_rows(*count_pairs(), pruner)
            if not pruner.restore_budgets(*decode_rows(table.keys), table.counts):
                return table, full_sum

    def _collect_rows(self, total: int, chunks: Iterable[Pairs], pruner: RowPruner) -> tuple[CountTable, int]:
        parts: list[tuple[np.ndarray, ...]] = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        full_sum = 0
        for origin, destination, counts, weights in chunks:
            rows = pruner.select_rows(origin, destination, counts)
            parts.append((encode_rows(origin[rows], destination[rows]), counts[rows], weights[rows]))
            full_sum += int(counts.sum())
        keys, counts, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys)
        values, is_pruned = self._round_weights(weights[order]), bool(counts.sum() < full_sum)
        return CountTable(keys[order], counts[order], total, values, is_pruned), full_sum

    def _count_previous_residents(self) -> CountTable:
        counts, weights = self._sum_by_area(self._homes[PREVIOUS], True)
        table = self._build_table(counts, weights, counts.sum())
        areas, shard_counts = self._summary[PREVIOUS_PRESENCE][:, self._index]
        table.presence = np.bincount(areas + 1, shard_counts, self._area_count + 1)[1:]
        return table

    def _sum_by_area(self, areas: np.ndarray, mask: np.ndarray | bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the count and the weight (areas,) of the subscribers in `mask`, by their `areas`."""
        bins, size = np.multiply(areas + 1, mask, dtype=np.intp), self._area_count + 1
        counts = np.bincount(bins, minlength=size)[1:]
        return counts, np.bincount(bins, self._weights, size)[1:] if self._request.weighted else counts

    def _build_table(self, counts: np.ndarray, weights: np.ndarray, total: int | np.integer) -> CountTable:
        areas = np.flatnonzero(counts)
        return CountTable(
            encode_rows(areas, areas), counts[areas], int(total), self._round_weights(weights[areas])
        )

    def _round_weights(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"corrected": weights.round(1)} if self._request.weighted else {}

    def _count_relocations(self, previous_homes: np.ndarray, homes: np.ndarray) -> CountTable:
        subscribers = np.flatnonzero((previous_homes >= 0) & (homes >= 0))
        keys = encode_rows(previous_homes.take(subscribers), homes.take(subscribers))
        order = np.argsort(keys)
        keys = keys.take(order)
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        weights = np.add.reduceat(self._weights.take(subscribers.take(order)), starts, dtype=np.float64)
        return CountTable(
            keys[starts], np.diff(starts, append=len(keys)), len(keys), self._round_weights(weights)
        )

    def _summarize_values(self, name: str) -> CountTable:
        """Return the table `name` of `VALUE_COLUMNS`, which counts the residents whose value is not NaN."""
        unit_count = UNITS_PER_KM if get_metric(name, self._request) == "distance_km" else 1
        statistic, values = self._request.statistic, self._summary[name] / unit_count
        homes = np.where(np.isnan(values), -1, self._homes[CURRENT])
        counts, weights = self._sum_by_area(homes, True)
        areas, bins = np.flatnonzero(counts), homes.astype(np.intp) + 1

        def summarize(terms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            sums = np.bincount(bins, terms, self._area_count + 1)[areas + 1]
            return sums if statistic == "sum" else sums / sizes[areas]

        columns = {"value": summarize(values, counts)}
        if statistic == "std":
            means = np.zeros(self._area_count + 1)
            means[areas + 1] = columns["value"]
            columns["value"] = np.sqrt(summarize((values - means[bins]) ** 2, counts))
        elif statistic == "median":
            ordered, sizes = values[np.lexsort((values, bins))][len(bins) - counts.sum() :], counts[areas]
            starts = np.cumsum(sizes) - sizes
            columns["value"] = (ordered[starts + (sizes - 1) // 2] + ordered[starts + sizes // 2]) / 2
        if self._request.weighted:
            columns["corrected"] = summarize(values * self._weights, weights)
        table = self._build_table(counts, weights, counts.sum())
        table.values = {column_name: column.round(3) for column_name, column in columns.items()}
        return table
