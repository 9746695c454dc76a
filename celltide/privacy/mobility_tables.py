"""The form in which the small-count rules read a mobility table."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

AREA_BITS = 32
# The previous period's `modal_residents`, which is a margin of `relocations`.
PREVIOUS_RESIDENTS = "previous_residents"

type TableId = tuple[str, str]  # a name and a geography
type TablesByGeography = Mapping[str, Mapping[str, CountTable]]  # from the finest, and then by name


def encode_rows(origin: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Return an int64 key for each pair of the area indices `origin` and `destination`, (n,) each."""
    return origin.astype(np.int64) << AREA_BITS | destination


def decode_rows(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `encode_rows`."""
    return keys >> AREA_BITS, keys & (1 << AREA_BITS) - 1


@dataclass
class CountTable:
    """The `counts` (rows,) under the sorted `keys` of `encode_rows`, of `total` distinct subscribers."""

    keys: np.ndarray
    counts: np.ndarray
    total: int
    values: dict[str, np.ndarray] = field(default_factory=dict)  # further columns, (rows,) each
    is_pruned: bool = False  # whether some small rows were dropped
    # For `PREVIOUS_RESIDENTS`, that period's presence in every area, as (areas,).
    presence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    is_disclosed: np.ndarray = field(init=False)  # set by `suppress_tables`, as is the next
    is_total_disclosed: bool = False

    def find_rows(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of the row of each of `keys`, or -1."""
        indices = np.searchsorted(self.keys, keys)
        return np.where(np.append(self.keys, -2)[indices] == keys, indices, -1)

    def get_counts(self, keys: np.ndarray) -> np.ndarray:
        """Return the count of each of `keys`, which is 0 without a row."""
        return np.append(self.counts, 0)[self.find_rows(keys)]


def find_parent_areas(finer_areas: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return, by area of `finer_areas`, the one of `areas` that holds all its cells, or -1, and a last -1."""
    parents = np.full(finer_areas.max(initial=-1) + 2, -1)
    parents[finer_areas] = areas
    parents[finer_areas[parents[finer_areas] != areas]] = parents[-1] = -1
    return parents


def is_small(counts: np.ndarray, threshold: int) -> np.ndarray:
    """Return whether each of `counts`, of any shape, is from 1 to `threshold`."""
    return (counts > 0) & (counts <= threshold)
