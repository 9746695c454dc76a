"""Event counts by slot, from which stream time is computed."""

import numpy as np

from celltide.records import SLOT_S
from models.kernels import kernel
from streams.engine.rows import PRIMARY_LEG

SlotHistogram = tuple[np.ndarray, np.ndarray]  # sorted slots and their event counts, both int64, (n,)
EMPTY_HISTOGRAM: SlotHistogram = (np.empty(0, np.int64), np.empty(0, np.int64))


def build_histogram(timestamps: np.ndarray, signs: np.ndarray | None = None) -> SlotHistogram:
    """Count `timestamps` (epoch seconds, (n,)) by slot, weighted by `signs` if given.

    >>> [part.tolist() for part in build_histogram(np.array([0, 599, 1200]))]
    [[0, 2], [2, 1]]
    """
    if not len(timestamps):
        return EMPTY_HISTOGRAM
    slots = timestamps // SLOT_S
    first_slot = int(slots.min())
    counts = np.bincount(slots - first_slot, signs).astype(np.int64)
    offsets = np.flatnonzero(counts)
    return offsets + first_slot, counts[offsets]


def extract_event_changes(deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the timestamp and the sign of each event that `deltas` (ROW_DTYPE) add or retract."""
    timestamps, signs = np.empty(len(deltas), np.uint32), np.empty(len(deltas), np.int8)
    count = _extract_event_changes(deltas, timestamps, signs)
    return timestamps[:count], signs[:count]


@kernel
def _extract_event_changes(deltas: np.ndarray, timestamps: np.ndarray, signs: np.ndarray) -> int:
    count = 0
    for i in range(len(deltas)):
        timestamps[count], signs[count] = deltas[i].time, deltas[i].sign
        count += (deltas[i].sign != 0) & (deltas[i].flags & PRIMARY_LEG != 0)
    return count


def merge_histograms(*histograms: SlotHistogram) -> SlotHistogram:
    """Return the sum of `histograms`, without the slots whose count is zero."""
    slots, inverse = np.unique(np.concatenate([slots for slots, _ in histograms]), return_inverse=True)
    counts = np.bincount(inverse, np.concatenate([counts for _, counts in histograms])).astype(np.int64)
    return slots[counts != 0], counts[counts != 0]
