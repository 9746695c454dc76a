"""The activity of a day that rarely changes, summed over the shards and held in narrow columns."""

from collections.abc import Sequence

import numpy as np

from models.kernels import kernel
from streams.engine.activity import ACTIVITY_DTYPE
from streams.engine.spill_file import SpillFile

# An `ACTIVITY_DTYPE` row as int32 words: the cell, the slot, five channels, the subscribers, then the bytes.
WORD_COUNT, COUNT_WORDS = 10, slice(2, 8)


class ClosedActivityDay:
    """The immutable `table` (ACTIVITY_DTYPE, (n,)), in a temporary file of about a third of its size."""

    def __init__(self, table: np.ndarray) -> None:
        self._first_slot = int(table["slot"].min()) if len(table) else 0
        offsets, counts = table["slot"] - self._first_slot, _view_words(table)[:, COUNT_WORDS]
        columns = map(_narrow_integers, (table["cell"], offsets, counts, table["bytes"]))
        self._file = SpillFile(list(columns), "a day's activity")

    def to_array(self, slots: range | None = None) -> np.ndarray:
        """Return the table, or only its rows in `slots`."""
        cells, slot_offsets, counts, volumes = self._file.arrays
        table = np.empty(len(cells), ACTIVITY_DTYPE)
        table["cell"], table["bytes"] = cells, volumes
        table["slot"] = slot_offsets.astype(np.int32) + self._first_slot
        _view_words(table)[:, COUNT_WORDS] = counts
        self._file.release_pages()
        return (
            table if slots is None else table[(table["slot"] >= slots.start) & (table["slot"] < slots.stop)]
        )


def sum_shard_tables(tables: Sequence[tuple[np.ndarray, np.ndarray]], cell_count: int) -> np.ndarray:
    """Return the sum of one day's `tables`, as an ACTIVITY_DTYPE row for each cell and slot.

    Each entry is a shard's table, and the map from its cell ids to ids below `cell_count`.
    """
    tables = [(table, cell_map) for table, cell_map in tables if len(table)]
    first_slot = min((int(table["slot"].min()) for table, _ in tables), default=0)
    slot_count = max((int(table["slot"].max()) + 1 - first_slot for table, _ in tables), default=0)
    row_numbers, row_count = np.zeros((cell_count, slot_count), np.int32), 0
    sums = np.zeros(min(row_numbers.size, sum(len(table) for table, _ in tables)), ACTIVITY_DTYPE)
    for table, cell_map in tables:
        row_count = _add_rows(table, cell_map, first_slot, row_numbers, sums, row_count)
    return sums[:row_count]


def _view_words(table: np.ndarray) -> np.ndarray:
    return table.view(np.int32).reshape(-1, WORD_COUNT)


def _narrow_integers(values: np.ndarray) -> np.ndarray:
    is_signed = values.min(initial=0) < 0
    return values.astype(values.dtype if is_signed else np.min_scalar_type(values.max(initial=0)))


@kernel
def _add_rows(
    table: np.ndarray,
    cell_map: np.ndarray,
    first_slot: int,
    row_numbers: np.ndarray,
    sums: np.ndarray,
    row_count: int,
) -> int:
    """`row_numbers` (cells, slots) holds one more than the index in `sums`, or 0."""
    for i in range(len(table)):
        row = table[i]
        cell, slot_offset = cell_map[row.cell], row.slot - first_slot
        if not row_numbers[cell, slot_offset]:
            row_count += 1
            row_numbers[cell, slot_offset] = row_count
        total = sums[row_numbers[cell, slot_offset] - 1]
        total.cell, total.slot = cell, row.slot
        total.subscribers += row.subscribers
        total.bytes += row.bytes
        for channel in range(5):
            total.counts[channel] += row.counts[channel]
    return row_count
