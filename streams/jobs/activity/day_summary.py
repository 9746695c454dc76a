"""Per-day summaries of the activity view, so that only changed days are read again."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import orjson
import polars as pl

from celltide.local_calendar import LocalCalendar
from celltide.records import CHANNELS
from models.kernels import kernel
from streams.views.activity import ActivityView

SMS_AND_CALLS, INTERNET = list(CHANNELS[:4]), CHANNELS[4]
# What a name was on a day. The totals of an `INTERNET_ONLY_AREA` have no other channel, not even as zero.
CELL, SMS_OR_CALL_CELL, AREA, SMS_OR_CALL_AREA, INTERNET_ONLY_AREA, BYTES_CELL = 1, 2, 4, 8, 16, 32
FINGERPRINT_BASE = 1_000_003


class ActivityDaySummary(NamedTuple):
    """The names and totals in one day. A slot's `fingerprint` changes whenever its activity does."""

    flags: np.ndarray  # by index in `DaySummaries.names`, up to the names that were known then
    channel_totals: np.ndarray
    record_counts: np.ndarray  # by source (cells, totals) and slot
    fingerprint: np.ndarray

    def has_flag(self, flag: int) -> bool:
        """Return whether any name has `flag`."""
        return bool((self.flags & flag).any())


class DaySummaries:
    """The summaries `by_day` of the local days, over the `names` of cells and areas, which only grow."""

    def __init__(self, names: Iterable[str] = (), by_day: Mapping[int, ActivityDaySummary] = {}) -> None:
        self.by_day, self._indices = dict(by_day), {name: index for index, name in enumerate(names)}
        self._view_indices = np.empty(0, np.int64)

    @property
    def names(self) -> list[str]:
        return list(self._indices)

    def combine_flags(self, days: Iterable[int] | None = None) -> np.ndarray:
        """Return each name's flags on any of the local `days` (by default, all), with shape (names,)."""
        combined = np.zeros(len(self._indices), np.uint8)
        for day in self.by_day if days is None else days:
            flags = self.by_day[day].flags
            combined[: len(flags)] |= flags
        return combined

    def summarize_day(self, view: ActivityView, calendar: LocalCalendar, day: int) -> ActivityDaySummary:
        """Summarise the cell counts and grid totals that `view` holds for the local `day` of `calendar`."""
        slots, rows = calendar.get_day_slots(day), view.get_cell_activity(day)
        new_indices = self._index_names(view.cell_names[len(self._view_indices) :])
        self._view_indices = np.concatenate([self._view_indices, new_indices])
        flags, channels = np.zeros(len(self._indices), np.uint8), np.zeros(len(CHANNELS))
        record_counts, fingerprint = np.zeros((2, len(slots))), np.zeros(len(slots), np.int64)
        _summarize_rows(rows, self._view_indices, slots.start, flags, channels, record_counts[0], fingerprint)
        if (totals := view.read_grid_totals(day)) is not None:
            slot = totals["slot"].to_numpy() - slots.start
            values = totals.select(CHANNELS).fill_null(0).to_numpy()
            record_counts[1] = np.bincount(slot, minlength=len(slots))
            weighted_sums = np.bincount(slot, values @ np.sqrt(np.arange(2, 2 + len(CHANNELS))), len(slots))
            fingerprint += (record_counts[1] + weighted_sums).view(np.int64)
            channels += values.sum(axis=0)
            sms_or_calls = pl.max_horizontal(SMS_AND_CALLS)
            areas = totals.group_by("area").agg(pl.max(*CHANNELS))
            areas = areas.with_columns(
                flags=pl.when(sms_or_calls > 0)
                .then(AREA | SMS_OR_CALL_AREA)
                .when(sms_or_calls.is_null(), pl.col(INTERNET) > 0)
                .then(AREA | INTERNET_ONLY_AREA)
                .otherwise(AREA)
            )
            indices = self._index_names(areas["area"].to_list())
            flags = np.pad(flags, (0, len(self._indices) - len(flags)))
            flags[indices] |= areas["flags"].to_numpy().astype(np.uint8)
        return ActivityDaySummary(flags, channels, record_counts, fingerprint)

    def encode_days(self, days: list[int]) -> dict[str, np.ndarray]:
        """Return the summaries of the local `days` as arrays whose names start with ``summaries/``."""
        arrays = {"summaries/header": np.frombuffer(orjson.dumps([self.names, days]), np.uint8)}
        for day in days:
            arrays |= {f"summaries/{day}/{name}": array for name, array in self.by_day[day]._asdict().items()}
        return arrays

    @classmethod
    def decode_days(cls, arrays: Mapping[str, np.ndarray]) -> DaySummaries:
        """Return the summaries that `encode_days` put in `arrays`."""
        names, days = orjson.loads(arrays["summaries/header"].tobytes())
        by_day = {
            day: ActivityDaySummary(
                *(arrays[f"summaries/{day}/{name}"] for name in ActivityDaySummary._fields)
            )
            for day in days
        }
        return cls(names, by_day)

    def _index_names(self, names: list[str]) -> np.ndarray:
        return np.array([self._indices.setdefault(name, len(self._indices)) for name in names], np.int64)


@kernel
def _summarize_rows(
    rows: np.ndarray,
    name_indices: np.ndarray,
    first_slot: int,
    flags: np.ndarray,
    channel_totals: np.ndarray,
    record_counts: np.ndarray,
    fingerprint: np.ndarray,
) -> None:
    """The fingerprint is a wrapping sum of integers, so the order of `rows` does not affect it."""
    for i in range(len(rows)):
        row = rows[i]
        index, slot, total, digest = name_indices[row.cell], row.slot - first_slot, 0, row.bytes
        for channel in range(5):
            channel_totals[channel] += row.counts[channel]
            total += row.counts[channel]
            digest = digest * FINGERPRINT_BASE + row.counts[channel]
        flags[index] |= CELL | SMS_OR_CALL_CELL * (total != row.counts[4]) | BYTES_CELL * (row.bytes != 0)
        record_counts[slot] += total / 2  # a caller and a callee each add to a cell
        fingerprint[slot] += digest * (2 * index + 1)
