"""Publishing the past week's measured values, and the weights from which readers sum the derived ones."""

from bisect import bisect_left
from hashlib import blake2b

import numpy as np
from scipy import sparse

from celltide.layout import activity_history, area_weights
from celltide.layout import curves as layout
from celltide.layout.activity import RETAINED_SLOT_COUNT
from celltide.layout.chunked_rows import Fields, encode_rows, select_release_fields
from celltide.layout.curves import SERIES, CurveSummary, CurveTable
from celltide.layout.slot_hashes import merge_slot_fields
from celltide.store import Transaction
from streams.jobs.activity.bottom_series import DayValues
from streams.jobs.activity.hierarchy import AreaHierarchy
from streams.jobs.activity.slot_release import BottomSlots, find_slot_release

HISTORY_TABLE = CurveTable("_history", "activity")  # stands for the slots of `activity_history`


class ActualsPublisher:
    """Collects closed slots for the tables of `hierarchy`, of which `derived_geographies` store no values.

    Its first publication replaces what was stored, unless `stored_summary` describes the same tables.
    After `add_slots`, `origin_values` has each table's last slot, and `origin_subscribers` each geography's
    lower bounds for a forecast from it. Both hold arrays of shape (areas,).
    """

    def __init__(
        self, hierarchy: AreaHierarchy, derived_geographies: list[str], stored_summary: CurveSummary | None
    ) -> None:
        self._hierarchy, self._series = hierarchy, hierarchy.bottom.series
        self._derived_geographies = derived_geographies
        self._is_resumed, self._is_first = stored_summary is not None, True
        self._pending_fields: dict[CurveTable, dict[str, bytes]] = {}
        self._release = find_slot_release(hierarchy.bottom)
        self._pending_weights: dict[str, dict[str, list[bytes]]] = {}  # by version, then geography
        self.weight_periods = [
            (slot, version) for slot, version in (stored_summary["weight_periods"] if stored_summary else [])
        ]
        self._stored_versions = {version for _, version in self.weight_periods}
        self._weights_day, self._weights_version = -1, ""
        self.origin_values: dict[CurveTable, np.ndarray] = {}
        self.origin_subscribers: dict[str, np.ndarray] = {}

    def add_slots(self, values: DayValues, slots: range) -> dict[str, bytes]:
        """Encode the last `slots` of `values`. Return their fields for `activity_history.write_slots`."""
        hierarchy, counts = self._hierarchy, self._hierarchy.bottom.count_subscribers(slots)
        self._start_weight_period(values.day, slots.start)
        bottom = {metric: array[-len(slots) :] for metric, array in values.bottom.items()}
        current = BottomSlots(list(slots), bottom, counts)
        fields_by_table = self._encode_tables(values.day, current)
        if self._release and (released := self._release.revise_slots(current, fields_by_table)):
            for table, fields in self._encode_tables(values.day, released).items():
                fields_by_table[table] |= select_release_fields(fields, fields_by_table[table])
        history_fields = fields_by_table.pop(HISTORY_TABLE, {})
        for table, fields in fields_by_table.items():
            self._pending_fields.setdefault(table, {}).update(fields)
        if slots.stop == self._series.slots.stop:
            self.origin_values = {
                CurveTable(geography, metric): _sum_areas(array[-1:], matrix)[0]
                for metric, array in bottom.items()
                for geography, matrix in hierarchy.get_weights(values.day).items()
            }
            last_row = hierarchy.count_subscribers(values.day, counts[-1:], is_forecast=True)
            self.origin_subscribers = {name: bounds[0] for name, bounds in last_row.items()}
        return history_fields

    def publish_slots(self, transaction: Transaction, origin: int) -> bool:
        """Write the added slots, up to `origin`, in `transaction`. Return whether a stored one is revised."""
        namespace, is_revised = self._series.namespace, False
        retained_slots = range(origin + 1 - layout.SLOTS_PER_WEEK, origin + 1)
        for table, fields in self._pending_fields.items():
            if self._is_first and self._is_resumed:
                key = table.build_key(namespace, layout.ACTUALS_KEY)
                is_revised |= merge_slot_fields(namespace.store, transaction, key, fields, retained_slots)
            else:
                layout.write_actuals(namespace, transaction, table, fields, replace=self._is_first)
        while self.weight_periods[1:] and self.weight_periods[1][0] <= retained_slots.start:
            del self.weight_periods[0]
        if (versions := {version for _, version in self.weight_periods}) != self._stored_versions:
            for geography in self._derived_geographies:
                new_versions = {
                    version: chunks[geography] for version, chunks in self._pending_weights.items()
                }
                area_weights.replace_weights(namespace, transaction, geography, new_versions, versions)
        self._pending_fields, self._pending_weights, self._release = {}, {}, None
        self._stored_versions, self._is_first = versions, False
        return is_revised

    def _encode_tables(self, day: int, bottom: BottomSlots) -> dict[CurveTable, dict[str, bytes]]:
        weights, slots, tables = self._hierarchy.get_weights(day), bottom.slots, {}
        subscribers = self._hierarchy.count_subscribers(day, bottom.subscribers)
        for metric, values in bottom.values.items():
            if self._derived_geographies:
                tables[CurveTable(SERIES, metric)] = _encode_columns(slots, layout.VALUE_FIELDS, values)
            for geography, matrix in weights.items():
                table = CurveTable(geography, metric)
                bounds = np.minimum(subscribers[geography], layout.MAX_STORED_SUBSCRIBERS)
                if geography not in self._derived_geographies:
                    sums = _sum_areas(values, matrix)
                    tables[table] = _encode_columns(slots, layout.ACTUAL_FIELDS, sums, bounds)
                elif metric == "activity":
                    is_gap = np.isnan(values).all(axis=1)[:, None]
                    bounds = np.where(is_gap & (bounds == bounds), layout.GAP_SUBSCRIBERS, bounds)
                    tables[table] = _encode_columns(slots, layout.SUBSCRIBER_FIELDS, bounds)
        recent = slice(bisect_left(slots, self._series.slots.stop - RETAINED_SLOT_COUNT), None)
        if slots[recent]:
            sums = _sum_areas(bottom.values["activity"][recent], weights["grid"])
            tables[HISTORY_TABLE] = activity_history.encode_slots(
                slots[recent], sums, subscribers["grid"][recent]
            )
        return tables

    def _start_weight_period(self, day: int, first_slot: int) -> None:
        if day != self._weights_day:
            weights = self._hierarchy.get_weights(day)
            chunks = {name: area_weights.encode_weights(weights[name]) for name in self._derived_geographies}
            payload = b"|".join(value for values in chunks.values() for value in values)
            self._weights_day, self._weights_version = day, blake2b(payload, digest_size=8).hexdigest()
            self._pending_weights[self._weights_version] = chunks
        self.weight_periods = [period for period in self.weight_periods if period[0] < first_slot]
        if not self.weight_periods or self.weight_periods[-1][1] != self._weights_version:
            self.weight_periods.append((first_slot, self._weights_version))


def _sum_areas(values: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
    """Return `values` (slots, series) summed by `weights` (series, areas), with NaN in a feed gap."""
    return np.where(np.isnan(values).all(axis=1)[:, None], np.nan, values @ weights)


def _encode_columns(slots: list[int], fields: Fields, *columns: np.ndarray) -> dict[str, bytes]:
    rows = np.empty(columns[0].shape, fields)
    for (name, _), column in zip(fields, columns, strict=True):
        rows[name] = column
    return encode_rows(slots, rows, compress=True)
