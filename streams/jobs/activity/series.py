"""Activity by slot and area, a local day at a time, from cells' counts and from grid totals."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from celltide.records import CHANNELS, SLOT_S
from models.activity.local_time import find_repeated_hours, unfold_hours
from streams.jobs.activity.closed_slots import compute_local_slots, find_closed_slots
from streams.jobs.activity.day_summary import AREA, BYTES_CELL, CELL, INTERNET, SMS_AND_CALLS, DaySummaries
from streams.jobs.activity.grid_areas import GridAreas
from streams.storage import reference_tables
from streams.views.activity import ActivityView
from streams.views.indexing import find_name_indices

if TYPE_CHECKING:
    from streams.views.area_map import AreaMap

# Takes a local day and some of its slots, and returns a new array with a row for each slot.
type DayReader = Callable[[int, range], np.ndarray]


def load_area_map(namespace: Namespace) -> AreaMap | None:
    """Return the map of `namespace`. Without a map table, return None and import no geometry library."""
    if reference_tables.read_table_versions(namespace).keys().isdisjoint(("cells", "grid")):
        return None
    from streams.views.area_map import AreaMap

    return AreaMap(
        reference_tables.read_table(namespace, "cells"), reference_tables.read_table(namespace, "grid")
    )


class ActivitySeries:
    """The activity in `view` by slot and area, under the settings of `namespace` and the `area_map`.

    `sync_with_view` updates the range of closed `slots`, and `resolve_areas` the `areas`. The days in
    `saved_summaries` are not read, except that the next `sync_with_view` reads the `outdated_days`.
    """

    def __init__(
        self,
        namespace: Namespace,
        view: ActivityView,
        area_map: AreaMap | None,
        saved_summaries: DaySummaries | None = None,
        outdated_days: Iterable[int] = (),
    ) -> None:
        self.namespace, self.view, self.area_map = namespace, view, area_map
        self.calendar, self.summaries = (
            LocalCalendar(namespace.settings.timezone),
            saved_summaries or DaySummaries(),
        )
        self._outdated_days, self._version, self._closing_inputs = set[int](), view.version, (0, 0)
        self.slots, self._cell_name_order = range(0), np.empty(0, np.intp)
        self._gap_mask, self._folded_hours = np.zeros(0, bool), dict[int, list[tuple[slice, slice]]]()
        self.sync_with_view()
        self._outdated_days.update(outdated_days)

    def sync_with_view(self) -> int | None:
        """Apply the view's changes. Return the first already closed slot whose activity changed, if any."""
        view, previous = self.view, self.summaries.by_day
        changed_days, days = self._outdated_days.union(view.get_changed_days(self._version)), view.list_days()
        self._version, self._outdated_days = view.version, set()
        closing_inputs = view.watermark_s, view.window.stream_time
        if not changed_days and days == list(previous) and closing_inputs == self._closing_inputs:
            return None
        self.summaries.by_day = by_day = {
            day: previous[day]
            if day in previous and day not in changed_days
            else self.summaries.summarize_day(view, self.calendar, day)
            for day in days
        }
        revised_slots = [
            self.calendar.get_day_slots(day)[int(differs.argmax())]
            for day in changed_days.intersection(days)
            if (
                differs := by_day[day].fingerprint != (previous[day].fingerprint if day in previous else 0)
            ).any()
        ]
        previous_stop, self._closing_inputs = self.slots.stop, closing_inputs
        closed = find_closed_slots(view, self.calendar, by_day)
        self.slots, self._gap_mask, self._folded_hours = closed.slots, closed.gap_mask, closed.folded_hours
        return min((slot for slot in revised_slots if slot < previous_stop), default=None)

    def resolve_areas(self) -> None:
        """Make `areas` follow the window's current contents."""
        vars(self).pop("areas", None)

    @cached_property
    def areas(self) -> GridAreas:
        return GridAreas(self.view, self.area_map, self.summaries, self.slots.stop)

    @property
    def area_names(self) -> list[str]:
        return self.areas.names

    def describe_irregular_slots(self, stop_slot: int) -> object:
        """Return a JSON value that identifies the gaps and folded hours before the epoch `stop_slot`."""
        gaps = np.flatnonzero(self._gap_mask[: max(stop_slot - self.slots.start, 0)]) + self.slots.start
        stop_day = self.get_slot_day(stop_slot)
        return gaps.tolist(), [day for day, hours in self._folded_hours.items() if hours and day < stop_day]

    @property
    def has_bytes(self) -> bool:
        """Whether any record in the window has both a cell and a data volume."""
        return any(summary.has_flag(BYTES_CELL) for summary in self.summaries.by_day.values())

    def get_slot_day(self, slot: int) -> int:
        """Return the local day in which the epoch `slot` starts."""
        return self.calendar.get_day(slot * SLOT_S)

    def get_local_slots(self, start: int, stop: int) -> np.ndarray:
        """Return the local slot of each epoch slot in [`start`, `stop`)."""
        return compute_local_slots(self.calendar, start, stop)

    def split_by_day(self, slots: range) -> Iterator[tuple[int, range]]:
        """Split `slots` at local midnights, and yield each day with its range."""
        start = slots.start
        while start < slots.stop:
            day = self.calendar.get_day(start * SLOT_S)
            slot_range = range(start, min(self.calendar.get_day_slots(day).stop, slots.stop))
            yield day, slot_range
            start = slot_range.stop

    def iter_daily_activity(self, slots: range, channels: list[str]) -> Iterator[tuple[range, np.ndarray]]:
        """Yield each day's part of `slots`, with its activity (slots, areas), which is NaN in a gap.

        It is also NaN after an area's grid totals have ended. `channels` is the result of
        `GridAreas.get_channels`, and each area sums those of them in its `channel_mask`.
        """
        ended_columns = find_name_indices(list(self.areas.ended_totals), self.area_names)
        for _, slot_range in self.split_by_day(slots):
            activity = self.read_closed_values(slot_range, partial(self._sum_channels, channels=channels))
            self.areas.mask_ended_totals(activity, slot_range, ended_columns)
            yield slot_range, activity

    def read_closed_values(self, slots: range, read_values: DayReader) -> np.ndarray:
        """Return `read_values` for closed `slots` of one day, with NaN in gaps and a folded hour unfolded."""
        day = self.get_slot_day(slots.start)
        if folded_hours := self._folded_hours.get(day):
            day_slots = self.calendar.get_day_slots(day)
            values = read_values(day, day_slots)
            unfold_hours(values, folded_hours)
            values = values[slots.start - day_slots.start : slots.stop - day_slots.start]
        else:
            values = read_values(day, slots)
        values[self._gap_mask[slots.start - self.slots.start : slots.stop - self.slots.start]] = np.nan
        return values

    def _sum_channels(self, day: int, slots: range, channels: list[str]) -> np.ndarray:
        uses_internet = self.areas.channel_mask[:, -1]
        if INTERNET not in channels or uses_internet.all():
            return self.compute_activity(day, slots, channels, np.float32)
        without_internet = [name for name in channels if name != INTERNET] or SMS_AND_CALLS
        return np.where(
            uses_internet,
            self.compute_activity(day, slots, channels, np.float32),
            self.compute_activity(day, slots, without_internet, np.float32),
        )

    def may_be_folded(self, slot: int) -> bool:
        """Return whether `slot` is in a repeated hour, and may hold the records of both its occurrences.

        That is known only once a slot of the second occurrence has closed.
        """
        day_slots = self.calendar.get_day_slots(self.calendar.get_day(slot * SLOT_S))
        return any(
            slot in day_slots[first] and self.slots.stop <= day_slots[second].start
            for first, second in find_repeated_hours(self.get_local_slots(day_slots.start, day_slots.stop))
        )

    def compute_activity(
        self, day: int, slots: range, channels: list[str], dtype: type = np.float64
    ) -> np.ndarray:
        """Return the sum of `channels` in `slots` of one `day`, as a (slots, areas) array of `dtype`."""
        values: np.ndarray = np.zeros((len(slots), len(self.area_names)), dtype)
        summary = self.summaries.by_day.get(day)
        if summary and summary.has_flag(CELL):
            rows = self.get_cell_rows(day, slots)
            counts = rows["counts"] @ np.isin(CHANNELS, channels).astype(np.float64)
            values += self._distribute_to_areas(day, slots, rows, counts)
        if summary and summary.has_flag(AREA) and (totals := self.view.read_grid_totals(day)) is not None:
            totals = totals.filter(pl.col("slot").is_between(slots.start, slots.stop, "left"))
            slot, area = (
                totals["slot"].to_numpy() - slots.start,
                find_name_indices(totals["area"], self.area_names),
            )
            sums = totals.select(pl.sum_horizontal(channels)).to_series().to_numpy()
            values[slot[area >= 0], area[area >= 0]] += sums[area >= 0]
        return values

    def read_subscriber_counts(self, slots: range, read_counts: DayReader) -> np.ndarray:
        """Return `read_counts` for `slots` of one day, with a folded hour's counts in both occurrences."""
        day = self.get_slot_day(slots.start)
        if not self._folded_hours.get(day):
            return read_counts(day, slots)
        day_slots = self.calendar.get_day_slots(day)
        counts = read_counts(day, day_slots)
        for first, second in self._folded_hours[day]:  # both occurrences have the same subscribers
            counts[first] = counts[second] = np.fmax(counts[first], counts[second])
        return counts[slots.start - day_slots.start : slots.stop - day_slots.start]

    def get_cell_rows(self, day: int, slots: range) -> np.ndarray:
        """Return the view's rows of the local `day` that lie in `slots`. They must not be modified."""
        rows = self.view.get_cell_activity(day)
        if slots == self.calendar.get_day_slots(day):
            return rows
        return rows.take(np.flatnonzero((rows["slot"] >= slots.start) & (rows["slot"] < slots.stop)))

    def _distribute_to_areas(
        self, day: int, slots: range, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        shares = self.areas.get_cell_shares(day)
        # Cell indices follow arrival order. Summing in name order makes the rounding independent of it.
        if len(self._cell_name_order) != shares.shape[0]:
            self._cell_name_order = pl.Series(self.view.cell_names, dtype=pl.String).arg_sort().to_numpy()
        flat_indices = rows["cell"].astype(np.int64) * len(slots) + rows["slot"] - slots.start
        by_cell = np.bincount(flat_indices, values, shares.shape[0] * len(slots)).reshape(-1, len(slots))
        return (shares[self._cell_name_order].T @ by_cell[self._cell_name_order]).T
