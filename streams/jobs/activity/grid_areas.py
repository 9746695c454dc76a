"""The grid's areas: which ones the window's activity reaches, their channels, and each cell's share."""

from functools import cached_property
from itertools import compress, groupby
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy import sparse

from celltide.errors import ConfigurationError
from celltide.records import CHANNELS, SLOTS_PER_DAY
from streams.jobs.activity import day_summary
from streams.jobs.activity.day_summary import AREA, CELL, INTERNET, SMS_AND_CALLS, DaySummaries
from streams.views.activity import ActivityView
from streams.views.geography import sort_names
from streams.views.indexing import build_selection_matrix, find_name_indices

if TYPE_CHECKING:
    from streams.views.area_map import AreaMap


class GridAreas:
    """The areas of `area_map` for the `summaries` of `view`, as they are when the slot `stop_slot` is next.

    `observed_cells` have records, and `observed_areas` have grid totals. `map_indices` has the index of each
    of `names` in the map, or -1, and `grid_totals_mask` marks those with totals. The first `listed_count`
    come from the cells table or from totals.
    """

    def __init__(
        self, view: ActivityView, area_map: AreaMap | None, summaries: DaySummaries, stop_slot: int
    ) -> None:
        self._view, self._summaries, self._stop_slot = view, summaries, stop_slot
        self._cell_map = area_map if area_map and area_map.cell_names else None
        self._flags, self._flag_names = summaries.combine_flags(), summaries.names
        self._shares_cache: dict[tuple[int, int], sparse.csr_array] = {}
        self.observed_cells, self.observed_areas = (sort_names(self._select_names(f)) for f in (CELL, AREA))
        reached_names, self.unknown_cells = self._map_cells()
        map_names = area_map.area_names if area_map else []
        # A single record can create the other areas, so they come last, and change no listed area's index.
        listed_names = {*self.observed_areas, *(reached_names if self._cell_map else ())}
        self.names = sort_names(listed_names) + sort_names(set(reached_names) - listed_names)
        self.listed_count = len(listed_names)
        self.map_indices = find_name_indices(self.names, map_names)
        self.grid_totals_mask = self._mask_names(AREA, self.names).astype(float)
        self._has_cells = find_name_indices(self.names, reached_names) >= 0

    @property
    def is_outdated(self) -> bool:
        """Whether cells or areas have since appeared, or gained a kind of channel."""
        flags = self._summaries.combine_flags() & ~np.uint8(day_summary.BYTES_CELL)
        flags[: len(self._flags)] &= ~self._flags
        return bool(flags.any())

    @property
    def has_integer_counts(self) -> bool:
        return not (self.observed_areas or self._cell_map)

    def list_days_with_cells(self) -> list[int]:
        """Return the local days that have records with a cell, in the view's order."""
        return [day for day, summary in self._summaries.by_day.items() if summary.has_flag(CELL)]

    def get_cell_shares(self, day: int) -> sparse.csr_array:
        """Return the share of each of the view's cells in each area on `day`, as (cells, areas)."""
        cells, area_map = self._view.cell_names, self._cell_map
        key = (id(area_map.get_cell_shares(day)) if area_map else 0, len(cells))
        if key not in self._shares_cache:
            if area_map:
                shares = (
                    _select_rows(cells, area_map.cell_names)
                    @ area_map.get_cell_shares(day)
                    @ build_selection_matrix(self.map_indices, len(area_map.area_names)).T
                )
            else:
                shares = _select_rows(cells, self.names)
            self._shares_cache[key] = shares
        return self._shares_cache[key]

    @cached_property
    def channel_mask(self) -> np.ndarray:
        """What is summed into each area's activity, as (areas, `CHANNELS`).

        By default that is SMS and calls, and internet for areas that lack them.
        """
        if named_channels := self._view.namespace.settings.channels:
            return np.tile(np.isin(CHANNELS, named_channels.split(",")), (len(self.names), 1))
        if INTERNET not in self._find_used_channels():
            return np.tile(np.isin(CHANNELS, SMS_AND_CALLS), (len(self.names), 1))
        has_data, has_sms_or_calls, is_internet_only = (
            self._mask_names(flag, self.names)
            for flag in (AREA, day_summary.SMS_OR_CALL_AREA, day_summary.INTERNET_ONLY_AREA)
        )
        cell_mask, sms_or_call_mask = (
            self._mask_names(flag, self._view.cell_names).astype(float)
            for flag in (CELL, day_summary.SMS_OR_CALL_CELL)
        )
        for day, *_ in self._group_days_by_shares():
            has_data |= cell_mask @ self.get_cell_shares(day) > 0
            has_sms_or_calls |= sms_or_call_mask @ self.get_cell_shares(day) > 0
        uses_internet = (has_data & ~has_sms_or_calls) | is_internet_only
        return np.column_stack([*[has_sms_or_calls | ~uses_internet] * len(SMS_AND_CALLS), uses_internet])

    def get_channels(self) -> list[str]:
        """Return the channels that are summed into at least one area's activity."""
        if not (setting := self._view.namespace.settings.channels):
            return list(compress(CHANNELS, self.channel_mask.any(axis=0))) or SMS_AND_CALLS
        used_channels = self._find_used_channels()
        if empty := [name for name in setting.split(",") if name not in used_channels]:
            raise ConfigurationError(
                f"The setting `channels` names {empty[0]}, which is empty. This data has"
                f" {', '.join(used_channels) or 'none'}. Name other channels, or `auto`."
            )
        return setting.split(",")

    @cached_property
    def ended_totals(self) -> dict[str, int]:
        """The areas whose totals ended a day ago or more, with the slot after each one's last row.

        An area that cells contribute to is still observed, so it never ends.
        """
        pending_names = set(compress(self.names, (self.grid_totals_mask > 0) & ~self._has_cells))
        stop_slots: dict[str, int] = {}
        for day in reversed(self._view.list_days()):
            if pending_names and (totals := self._view.read_grid_totals(day)) is not None:
                last_slots = totals.group_by("area").agg(pl.max("slot")).iter_rows()
                stop_slots |= {name: slot + 1 for name, slot in last_slots if name in pending_names}
                pending_names.difference_update(stop_slots)
        return {name: slot for name, slot in stop_slots.items() if slot <= self._stop_slot - SLOTS_PER_DAY}

    def mask_ended_totals(self, values: np.ndarray, slots: range, columns: np.ndarray) -> None:
        """Set the `columns` of `values` (`slots`, n) to NaN after the end of each of `ended_totals`."""
        ended = values[:, columns]
        # Totals that resume before the areas are resolved again are not zero, and count at once.
        ended[(np.array(slots)[:, None] >= list(self.ended_totals.values())) & (ended == 0)] = np.nan
        values[:, columns] = ended

    def _map_cells(self) -> tuple[list[str], list[str]]:
        """Return the areas that cells contribute to, and the observed cells that contribute to none."""
        if not (area_map := self._cell_map):
            return self.observed_cells, []
        is_reached, is_unknown = np.zeros(len(area_map.area_names), bool), np.zeros(len(self._flags), bool)
        map_rows = find_name_indices(self._flag_names, area_map.cell_names)
        for days in self._group_days_by_shares():
            shares = area_map.get_cell_shares(days[0])
            is_reached[shares.indices] = True
            is_mapped = np.append(np.diff(shares.indptr) > 0, False)[map_rows]
            is_unknown |= (self._summaries.combine_flags(days) & CELL > 0) & ~is_mapped
        return list(compress(area_map.area_names, is_reached)), sorted(compress(self._flag_names, is_unknown))

    def _group_days_by_shares(self) -> list[list[int]]:
        def identify_shares(day: int) -> int:
            return id(self._cell_map.get_cell_shares(day)) if self._cell_map else 0

        return [list(days) for _, days in groupby(self.list_days_with_cells(), identify_shares)]

    def _select_names(self, flag: int) -> list[str]:
        return list(compress(self._flag_names, (self._flags & flag).tolist()))

    def _mask_names(self, flag: int, names: list[str]) -> np.ndarray:
        return find_name_indices(names, self._select_names(flag)) >= 0

    def _find_used_channels(self) -> list[str]:
        summaries = self._summaries.by_day.values()
        totals = sum((summary.channel_totals for summary in summaries), np.zeros(len(CHANNELS)))
        return list(compress(CHANNELS, totals > 0))


def _select_rows(row_names: list[str], column_names: list[str]) -> sparse.csr_array:
    return build_selection_matrix(find_name_indices(row_names, column_names), len(column_names))
