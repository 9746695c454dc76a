"""Joining the shards' summaries, counting them, and suppressing last."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import polars as pl

from celltide.local_calendar import LocalCalendar
from celltide.mobility import PAIR_TABLES, VALUE_COLUMNS, MobilityRequest
from celltide.namespace import Namespace
from celltide.privacy.mobility import suppress_tables
from celltide.privacy.mobility_release import PublishedTable
from celltide.privacy.mobility_tables import decode_rows
from celltide.store.serialization import deserialize_arrays
from models.mobility.tracks import FLAG_BITS
from streams.jobs.mobility.cell_locations import LocationIndex, load_cell_locations
from streams.jobs.mobility.counting import RequiredKeys, Tables, count_tables
from streams.jobs.mobility.periods import Task
from streams.jobs.mobility.summaries import PREVIOUS_PRESENCE, list_counted_tables
from streams.views.changelog_reader import CellEncoder


def build_schema(table: str, is_weighted: bool) -> dict[str, type[pl.DataType]]:
    """Return the columns of `PublishedTable.rows` for `table`, with ``corrected`` if `is_weighted`."""
    value_names = [*([VALUE_COLUMNS[table]] if table in VALUE_COLUMNS else []), *["corrected"] * is_weighted]
    return {
        **dict.fromkeys(("origin", "destination") if table in PAIR_TABLES else ("area",), pl.String),
        "subscribers": pl.Int64,
        **dict.fromkeys(value_names, pl.Float64),
    }


class ShardMerger:
    """Counts tasks for `geographies` and `request` in `namespace`, one at a time.

    `read_summaries` takes a task's index, and returns each shard's summary of it from `iter_summaries`.
    """

    def __init__(
        self,
        namespace: Namespace,
        read_summaries: Callable[[int], Iterable[bytes]],
        geographies: Sequence[str],
        request: MobilityRequest,
    ) -> None:
        self._read_summaries, self._request = read_summaries, request
        self._calendar = LocalCalendar(namespace.settings.timezone)
        self._locations = load_cell_locations(namespace, geographies, CellEncoder(namespace).names)
        self.area_names = {
            name: pl.Series(geography.area_names, dtype=pl.String)
            for name, geography in self._locations.geographies.items()
        }
        self._areas_by_index: dict[bytes, np.ndarray] = {}

    def sum_counts(self, index: int, task: Task, required_keys: RequiredKeys | None = None) -> Tables:
        """Return the unsuppressed tables of `task`, which has the index `index`, by geography and name.

        Unless `required_keys` is None, the tables of trips lack the small rows that neither it nor
        suppression needs.
        """
        area_counts = {name: len(area_names) for name, area_names in self.area_names.items()}
        summary, names = self._join_summaries(index), list_counted_tables(task)
        return count_tables(
            summary, names, area_counts, self.get_cell_areas(task), self._request, required_keys
        )

    def publish_tables(self, counted: Tables, task: Task) -> dict[tuple[str, str], PublishedTable]:
        """Return the suppressed tables of `task` by name and geography. `counted` is from `sum_counts`."""
        names = list_counted_tables(task)
        tables = {
            geography: {name: by_name[name] for name in names} for geography, by_name in counted.items()
        }
        suppress_tables(tables, self.get_cell_areas(task), self._request.threshold)
        published = {}
        for geography, area_names in self.area_names.items():
            for name in task.tables:
                table, schema = tables[geography][name], build_schema(name, self._request.weighted)
                rows = np.flatnonzero(table.is_disclosed)
                areas = decode_rows(table.keys[rows])[: 1 + (name in PAIR_TABLES)]
                values = (column[rows] for column in (table.counts, *table.values.values()))
                columns = dict(
                    zip(
                        schema,
                        [*(area_names[indices.astype(np.uint32)] for indices in areas), *values],
                        strict=True,
                    )
                )
                published[name, geography] = PublishedTable(
                    pl.DataFrame(columns), table.total if table.is_total_disclosed else None
                )
        return published

    def get_cell_areas(self, task: Task) -> dict[str, np.ndarray]:
        """Return, by geography, each cell's area or -1 on the last day of `task`, as (cells + 1,)."""
        last_day = self._calendar.get_day(task.period.end_s - 1)
        return {name: self._locations.get_areas(name, last_day) for name in self.area_names}

    def _join_summaries(self, index: int) -> dict[str, np.ndarray]:
        """Shards that were summarized with other cells or days have their locations numbered apart."""
        parts, first_locations = [], {}
        areas: list[np.ndarray] = []
        for payload in self._read_summaries(index):
            part = deserialize_arrays(payload)
            part["homes"][:, 1:] ^= part["homes"][:, :1]
            if (key := part.pop("index").tobytes()) not in first_locations:
                if key not in self._areas_by_index:
                    self._areas_by_index[key] = self._locations.build_location_areas(
                        LocationIndex.from_bytes(key)
                    )
                first_locations[key] = sum(matrix.shape[1] for matrix in areas)
                areas.append(self._areas_by_index[key])
            if PREVIOUS_PRESENCE in part:
                part[PREVIOUS_PRESENCE] = np.stack([self._areas_by_index[key], part[PREVIOUS_PRESENCE]])
            if first_location := first_locations[key]:
                part["runs"] += first_location << FLAG_BITS
                part["homes"] += first_location
            parts.append(part)
        summary = {
            name: np.concatenate([part.pop(name) for part in parts], axis=-1) for name in list(parts[0])
        }
        return summary | {"areas": np.concatenate(areas, axis=1)}
