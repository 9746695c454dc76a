"""Dropping the small rows of an origin-destination table that cannot affect its suppression.

Nearly all pairs are small, and a month of a million subscribers has too many to hold. They are never
published. Suppression reads them only under a large row of a coarser table, and asks only whether they add up
to at most that row's count. So rows are kept there until their sum exceeds it, and dropped elsewhere.

That is still a row for each subscriber of each coarser row, which grows with the square of a subscriber's
areas. A first pass finds the few coarser rows under which the small ones can change a decision.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from models.kernels import kernel
from models.mobility.aggregates import Pairs


class CoarserRows(NamedTuple):
    """A coarser table's large rows, sorted by `origin`, with their `destination` and `counts`, (n,) each.

    `parents` (areas,) holds the coarser area that contains each area of the finer table, or -1.
    """

    parents: NDArray
    origin: NDArray
    destination: NDArray
    counts: NDArray


class RowPruner:
    """Selects, of a table of `area_count` areas, the rows over `threshold` and those that `coarser` need.

    >>> pruner = RowPruner(3, [CoarserRows(*map(np.array, ([0, 1, -1], [0], [1], [16])))], threshold=15)
    >>> pruner.select_rows(np.int32([0, 0, 1]), np.int32([1, 2, 0]), np.int32([3, 3, 16])).tolist()
    [0, 2]
    """

    def __init__(self, area_count: int, coarser: Sequence[CoarserRows], threshold: int) -> None:
        # The coarser tables' areas are numbered in one sequence, in which 0 is no area.
        parents, first_id = np.zeros((len(coarser), area_count), np.int64), 1
        columns = [np.zeros((3, 0), np.int32)]
        for index, rows in enumerate(coarser):
            parents[index] = np.where(rows.parents >= 0, rows.parents + first_id, 0)
            ids = [rows.origin + first_id, rows.destination + first_id]
            columns.append(np.stack([*ids, rows.counts], dtype=np.int32))
            first_id += 1 + max(column.max(initial=0) for column in rows[:3])
        origin, destination, self._counts = np.concatenate(columns, axis=1)
        row_starts = np.searchsorted(origin, np.arange(first_id + 1, dtype=np.int32))
        self._index, self._threshold = (parents, row_starts, destination, np.full(first_id, -1)), threshold
        # By coarser row, the sum of small counts to exceed, or -1 to keep none.
        self._budgets = self._counts.copy()
        self._remaining_budgets = self._budgets.copy()

    @property
    def total_budget(self) -> int:
        """About the most small rows that one pass can select."""
        return int(self._budgets.sum(dtype=np.int64))

    def reduce_budgets(self, chunks: Iterable[Pairs], max_threshold: int) -> None:
        """Read every row in `chunks`, and keep only what suppression at up to `max_threshold` can read.

        That is everything under a coarser row that is the sum of its parts, and just over `max_threshold`
        subscribers under one that its large parts nearly add up to. A pass must end with `restore_budgets`.
        """
        remainders, large_remainders = self._counts.copy(), self._counts.copy()
        for origin, destination, counts, _ in chunks:
            self._subtract_rows(remainders, origin, destination, counts)
            rows = np.flatnonzero(counts > self._threshold)
            self._subtract_rows(large_remainders, origin[rows], destination[rows], counts[rows])
        self._budgets[remainders != 0] = -1
        is_near = large_remainders <= max_threshold
        self._budgets[is_near] = self._counts[is_near].clip(max=max_threshold)
        self._remaining_budgets[:] = self._budgets

    def select_rows(self, origin: NDArray, destination: NDArray, counts: NDArray) -> NDArray[np.int64]:
        """Return which of the next rows to keep, whose columns are int32 (n,), sorted by `origin`."""
        is_retained = counts > self._threshold
        _mark_retained_rows(
            origin, destination, counts, self._threshold, self._index, self._remaining_budgets, is_retained
        )
        return np.flatnonzero(is_retained)

    def restore_budgets(self, origin: NDArray, destination: NDArray, counts: NDArray) -> bool:
        """Return whether to repeat the pass that selected `origin`, `destination` and `counts`, (n,) each.

        The rows that were kept for one coarser row can add up to another, which has further parts. That one
        gets its budget back, or it would pass for the sum of its parts.
        """
        if not (is_restored := self._budgets < 0).any():
            return False
        remainders = self._counts.copy()
        self._subtract_rows(
            remainders, *(column.astype(np.int32) for column in (origin, destination, counts))
        )
        is_restored &= remainders == 0
        self._budgets[is_restored] = self._counts[is_restored]
        self._remaining_budgets[:] = self._budgets
        return bool(is_restored.any())

    def _subtract_rows(
        self, remainders: NDArray, origin: NDArray, destination: NDArray, counts: NDArray
    ) -> None:
        """Subtract `counts` from the `remainders` of their coarser rows, until those are negative."""
        _mark_retained_rows(
            origin, destination, counts, sys.maxsize, self._index, remainders, np.empty(len(counts), bool)
        )


@kernel
def _mark_retained_rows(
    origin: NDArray,
    destination: NDArray,
    counts: NDArray,
    threshold: int,
    index: tuple,
    budgets: NDArray,
    is_retained: NDArray,
) -> None:
    parents, row_starts, row_destinations, row_by_destination = index
    for table in range(len(parents)):
        last_origin, start, end = -1, 0, 0
        for i in range(len(counts)):
            if origin[i] != last_origin:
                last_origin = origin[i]
                start, end = (
                    row_starts[parents[table, last_origin]],
                    row_starts[parents[table, last_origin] + 1],
                )
                for row in range(start, end):
                    row_by_destination[row_destinations[row]] = row
            row = row_by_destination[uint64(parents[table, uint64(destination[i])])]
            if uint64(row - start) < uint64(end - start) and 0 < counts[i] <= threshold and budgets[row] >= 0:
                budgets[row] -= counts[i]
                is_retained[i] = True
