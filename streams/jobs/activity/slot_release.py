"""The cells' past slots as the aggregate scope sees them, from which each geography's are summed."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from celltide import curve_reader
from celltide.layout import activity, curves
from celltide.layout.chunked_rows import iter_encoded_values
from celltide.privacy.activity_release import compute_retention_mask
from streams.jobs.activity.bottom_series import BottomSeries
from streams.views.indexing import find_name_indices

type FieldsByTable = dict[curves.CurveTable, dict[str, bytes]]


class BottomSlots(NamedTuple):
    """`slots` of one day, with each metric's `values` and the `subscribers`, as (slots, bottom series)."""

    slots: list[int]
    values: dict[str, np.ndarray]
    subscribers: np.ndarray


class SlotRelease:
    """The release of the cells of `bottom`. It is the geography `cell` in the stored `summary`."""

    def __init__(self, bottom: BottomSeries, summary: curves.CurveSummary, geography: str) -> None:
        self._namespace, self._summary, self._geography = bottom.series.namespace, summary, geography
        is_cell = bottom.totals_mask[bottom.cell_columns] == 0
        self._columns = bottom.cell_columns[is_cell]
        self._stored_indices = find_name_indices(
            list(compress(bottom.cell_names, is_cell)), curves.read_area_names(self._namespace, geography)
        )
        self._metrics = [metric for metric in bottom.metrics if metric in summary["metrics"]]

    def revise_slots(self, current: BottomSlots, fields_by_table: FieldsByTable) -> BottomSlots | None:
        """Return the next release of the slots in which it differs from `current`, or None for no slot.

        `fields_by_table` has the encoded actuals of `current`.
        """
        stored_slots = range(self._summary["first_slot"], self._summary["origin_slot"] + 1)
        changed_slots = self._find_changed_slots(fields_by_table)
        is_changed = [slot in changed_slots and slot in stored_slots for slot in current.slots]
        if not len(rows := np.flatnonzero(is_changed)):
            return None
        try:
            released = self._read_cells([current.slots[row] for row in rows])
        except LookupError:  # a backup's slots and areas can come from different refits
            return None
        arrays = {name: array[rows] for name, array in current.values.items()}
        arrays["subscribers"] = current.subscribers[rows]
        cells = {name: arrays[name][:, self._columns] for name in released}
        # A larger count is not stored, so its release is the limit.
        cells["subscribers"] = np.minimum(cells["subscribers"], curves.MAX_STORED_SUBSCRIBERS)
        is_retained = compute_retention_mask(released, cells)
        if not (has_release := is_retained.any(axis=1)).any():
            return None
        for name, values in released.items():
            arrays[name][:, self._columns] = np.where(is_retained, values, cells[name])
        arrays = {name: array[has_release] for name, array in arrays.items()}
        subscribers = arrays.pop("subscribers")
        return BottomSlots([current.slots[row] for row in rows[has_release]], arrays, subscribers)

    def _find_changed_slots(self, fields_by_table: FieldsByTable) -> set[int]:
        """Comparing the encoded cells is faster than decoding them, and most slots are unchanged."""
        return {
            int(name.partition(":")[0])
            for table, fields in fields_by_table.items()
            if table.geography in (self._geography, curves.SERIES)
            for name, value in iter_encoded_values(
                self._namespace,
                table.build_key(self._namespace, curves.ACTUALS_KEY),
                fields,
                is_released=True,
            )
            if value != fields[name]
        }

    def _read_cells(self, slots: list[int]) -> dict[str, np.ndarray]:
        """Return each metric and the subscribers as (`slots`, cells), with zeros for a cell that is new."""
        arrays = {}
        for metric in self._metrics:
            table = curves.CurveTable(self._geography, metric)
            rows = curve_reader.read_actuals(self._namespace, self._summary, table, slots, is_released=True)
            arrays[metric], arrays["subscribers"] = rows["value"], rows["subscribers"]
        indices = self._stored_indices
        return {
            name: np.where(indices >= 0, array[:, indices], 0).astype(np.float32)
            for name, array in arrays.items()
        }


def find_slot_release(bottom: BottomSeries) -> SlotRelease | None:
    """Return the stored release of the cells of `bottom`, or None if none has their channels."""
    namespace = bottom.series.namespace
    if not bottom.cell_names or not (summary := curves.find_summary(namespace)):
        return None
    geography = summary["aliases"].get("cell", "cell")
    if (
        geography not in summary["area_counts"]
        or activity.read_summary(namespace)["channels"] != bottom.channels
    ):
        return None
    return SlotRelease(bottom, summary, geography)
