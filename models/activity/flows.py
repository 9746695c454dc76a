"""Interaction between zones (DAZIO, section 5.1), and subscribers' movement between cells."""

import numpy as np
from scipy import sparse

# A subscriber observed in two cells within this interval counts as in transit.
MAX_TRANSIT_GAP_S = 1200
MIN_SIGHTINGS = 20


def aggregate_zone_flows(location_flows: sparse.sparray, shares: sparse.sparray) -> np.ndarray:
    """Return the directed flows (zones, zones) from `location_flows` between cells or areas.

    `shares` (locations, zones) holds each location's share in each zone.
    """
    return (shares.T @ location_flows @ shares).toarray()


def count_moves(subscriber: np.ndarray, time_s: np.ndarray, cell: np.ndarray, cell_count: int) -> np.ndarray:
    """Count by cell the events with a successor within `MAX_TRANSIT_GAP_S`, and those with it in another
    cell.

    `subscriber`, a dense index, `time_s` and `cell` have shape (events,). The result is (2, `cell_count`).
    """
    # One sort of a packed key is several times quicker than `lexsort`. A day's keys fit in 63 bits.
    offsets_s = time_s - time_s.min(initial=np.iinfo(np.int64).max)
    stride_s = offsets_s.max(initial=0) + MAX_TRANSIT_GAP_S + 1  # so that no gap spans two subscribers
    positions_s, cell = np.divmod(
        np.sort((subscriber * stride_s + offsets_s) * cell_count + cell), cell_count
    )
    is_followed = np.diff(positions_s) <= MAX_TRANSIT_GAP_S
    return np.stack(
        [
            np.bincount(cell[:-1][mask], minlength=cell_count)
            for mask in (is_followed, is_followed & (np.diff(cell) != 0))
        ]
    )


def compute_moving_share(counts: np.ndarray) -> np.ndarray:
    """Return the share of moves in summed `counts` from `count_moves`; NaN under `MIN_SIGHTINGS`."""
    return np.where(counts[0] >= MIN_SIGHTINGS, counts[1] / np.maximum(counts[0], 1), np.nan)
