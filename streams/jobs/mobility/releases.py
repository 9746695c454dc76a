"""The aggregate scope's tables in the store. See `celltide.privacy.mobility_release`."""

import io
from collections.abc import Mapping
from itertools import product

import numpy as np
import polars as pl

from celltide.layout import mobility
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.privacy.mobility import RULES_VERSION
from celltide.privacy.mobility_release import (
    PublishedTable,
    find_revealing_additions,
    revise_release,
    suppress_nested_periods,
)
from celltide.privacy.mobility_tables import CountTable, TableId, encode_rows
from streams.jobs.mobility.bundles import DEFERRED_GROUP, STORED_TABLES, Bundle
from streams.jobs.mobility.counting import RequiredKeys, Tables
from streams.jobs.mobility.periods import find_period_bounds, list_periods
from streams.jobs.mobility.summaries import ORDERED_TABLES

type EncodedTable = tuple[bytes, int | None]  # an Arrow file and a total


class PeriodEncoder:
    """Encodes the next revision of the period of `bundle` in `namespace`, with its releases.

    `area_types` has each geography's area names, in the order of their indices.
    """

    def __init__(self, namespace: Namespace, bundle: Bundle, area_types: Mapping[str, pl.Enum]) -> None:
        self._area_types, self._has_separate_release = area_types, False
        self._stored: dict[TableId, EncodedTable] = {}
        self._released_names: set[str] = set()
        self._outdated_names: set[str] = set()  # of the tables that were released under other rules
        for group, names in STORED_TABLES[bundle.kind].items():
            if group == DEFERRED_GROUP:  # which the aggregate scope cannot read
                continue
            self._released_names.update(names)
            if not (stored := mobility.read_bundle(namespace, bundle._replace(group=group).id)):
                continue
            info, files = stored
            if info.rules_version != RULES_VERSION:
                self._outdated_names.update(names)
            for table_id in product(names, area_types):
                field = mobility.build_table_field(*table_id)
                if field + mobility.RELEASE_SUFFIX in files:
                    field, self._has_separate_release = field + mobility.RELEASE_SUFFIX, True
                if field in files:
                    self._stored[table_id] = files[field], info.totals[field]

    def list_required_keys(self) -> RequiredKeys:
        """Return the released rows of the tables of trips, whose counts are needed even if they are small."""
        return {
            (name, geography): self._encode_rows(_decode_release(*stored), geography)
            for (name, geography), stored in self._stored.items()
            if name in ORDERED_TABLES
        }

    def encode_tables(
        self, tables: Mapping[TableId, PublishedTable], counted: Tables, cell_areas: Mapping[str, np.ndarray]
    ) -> dict[TableId, dict[str, EncodedTable]]:
        """Return the fields of each of `tables`: its own, and its release's if that differs.

        `counted` holds the same tables before suppression. `cell_areas` is as for `suppress_tables`.
        """
        encoded = {table_id: _encode_table(table) for table_id, table in tables.items()}
        fields = {table_id: {mobility.build_table_field(*table_id): encoded[table_id]} for table_id in tables}
        if not self._has_separate_release and all(
            encoded.get(table_id, stored) == stored for table_id, stored in self._stored.items()
        ):
            return fields
        previous = {table_id: _decode_release(*stored) for table_id, stored in self._stored.items()}
        for table_id, release in self._revise_releases(previous, tables, counted, cell_areas).items():
            if release is not tables[table_id]:
                is_unchanged = release is previous.get(table_id)
                encoded_release = self._stored[table_id] if is_unchanged else _encode_table(release)
                if encoded_release != encoded[table_id]:
                    field = mobility.build_table_field(*table_id) + mobility.RELEASE_SUFFIX
                    fields[table_id][field] = encoded_release
        return fields

    def _revise_releases(
        self,
        previous: Mapping[TableId, PublishedTable],
        tables: Mapping[TableId, PublishedTable],
        counted: Tables,
        cell_areas: Mapping[str, np.ndarray],
    ) -> dict[TableId, PublishedTable]:
        """Return the releases of `tables`, judged against those of the whole period in `previous`."""
        previous_counts = {table_id: self._to_counts(table, table_id) for table_id, table in previous.items()}
        releases, counts = {}, dict(previous_counts)
        revised: Tables = {geography: {} for geography in counted}
        for table_id, table in tables.items():
            name, geography = table_id
            if name not in self._released_names:
                continue
            revised[geography][name] = counted_table = counted[geography][name]
            if release := previous.get(table_id):
                keys = previous_counts[table_id].keys
                if name in self._outdated_names:
                    is_still_disclosed = np.isin(keys, counted_table.keys[counted_table.is_disclosed])
                    release = PublishedTable(
                        release.rows.filter(is_still_disclosed), table.total and release.total
                    )
                    keys = keys[is_still_disclosed]
                table = revise_release(release, keys, table, counted_table)
            releases[table_id] = table
            if table is not previous.get(table_id):
                counts[table_id] = self._to_counts(table, table_id)
        for table_id, mask in find_revealing_additions(counts, previous_counts, revised, cell_areas).items():
            if mask.any():
                rows, total = releases[table_id]
                releases[table_id] = PublishedTable(rows.filter(~mask[:-1]), None if mask[-1] else total)
        return releases

    def _to_counts(self, table: PublishedTable, table_id: TableId) -> CountTable:
        keys = self._encode_rows(table, table_id[1])
        return CountTable(keys, table.rows["subscribers"].to_numpy(), table.total or 0)

    def _encode_rows(self, table: PublishedTable, geography: str) -> np.ndarray:
        """A row whose area no longer exists gets a negative key."""
        areas = [
            column.cast(self._area_types[geography], strict=False)
            .to_physical()
            .cast(pl.Int64)
            .fill_null(-1)
            .to_numpy()
            for column in table.rows
            if column.dtype == pl.String
        ]
        return encode_rows(areas[0], areas[-1])


def read_aggregate_scope_table(
    namespace: Namespace, period_kind: str, group: str, start_s: int, table: str, geography: str
) -> PublishedTable | None:
    """Return the aggregate scope's `table` by `geography` in `namespace`, if it is stored.

    `period_kind`, `group` and `start_s` identify its bundle.
    """

    def read_table(kind: str, group: str, start_s: int, table: str) -> PublishedTable | None:
        bundle_id, field = (
            mobility.build_bundle_id(kind, group, start_s),
            mobility.build_table_field(table, geography),
        )
        stored = mobility.read_release(namespace, bundle_id, field)
        return stored and _decode_release(*stored)

    release = read_table(period_kind, group, start_s, table)
    if not release or period_kind == "day" or group == "moves":
        return release
    if not (presence := read_table(period_kind, "counts", start_s, "presence")):
        return None
    calendar = LocalCalendar(namespace.settings.timezone)
    end_s = find_period_bounds(calendar, period_kind, start_s)[1]
    days = range(calendar.get_day(start_s), calendar.get_day(end_s))
    parts = [
        read_table(kind, "counts", period.start_s, "presence")
        for kind in {"day", "week"} - {period_kind}
        for period in list_periods(calendar, kind, days)
        if start_s <= period.start_s and period.end_s <= end_s
    ]
    return suppress_nested_periods(release, presence, list(filter(None, parts)))


def _encode_table(table: PublishedTable) -> EncodedTable:
    import pyarrow as pa  # whose writer has half the fixed cost of Polars's

    # String views would bring the buffer of every area's name into each file.
    rows = table.rows.to_arrow(compat_level=pl.CompatLevel.oldest())
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(file := io.BytesIO(), rows.schema, options=options) as writer:
        writer.write_table(rows)
    return file.getvalue(), table.total


def _decode_release(arrow_file: bytes, total: int | None) -> PublishedTable:
    rows = pl.read_ipc(arrow_file)
    if "corrected" in rows:
        rows.drop_in_place("corrected")
    return PublishedTable(rows, total)
