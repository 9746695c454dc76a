"""Ring buffers of one bit a day, shaped (items, words) in uint64, that record when each item had events."""

from collections.abc import Iterable

import numpy as np

from models.kernels import kernel
from streams.engine.rows import WINDOW_CHANGE
from streams.engine.window import RetentionWindow


def locate_day_bit(day: int, word_count: int) -> tuple[int, np.uint64]:
    """Return the index of the word that holds `day` in a bitset of `word_count` words, and the bit's mask."""
    return (day >> 6) % word_count, np.uint64(1 << (day & 63))


def build_day_mask(days: Iterable[int], word_count: int) -> np.ndarray:
    """Return the bitset of `days`, shaped (`word_count`,).

    >>> build_day_mask([0, 2, 129], 2).tolist()
    [7, 0]
    """
    mask = np.zeros(word_count, np.uint64)
    for day in days:
        word, bit = locate_day_bit(day, word_count)
        mask[word] |= bit
    return mask


def expand_day_bitsets(bitsets: np.ndarray, window: RetentionWindow) -> np.ndarray:
    """Return `bitsets` as booleans, shaped (items, the days of `window` up to stream time's)."""
    bits = np.unpackbits(bitsets.view(np.uint8), axis=1, bitorder="little").view(bool)
    return bits.take(np.arange(window.first_day, window.today + 1) % bits.shape[1], axis=1)


@kernel
def update_day_bit(row: np.void, bitsets: np.ndarray, index: np.int32) -> None:
    """Set or clear the day of `row` in `bitsets[index]`.

    A bit stays set until its day expires, even if pairing moves the day's only event across midnight.
    """
    word, bit = (row["day"] >> 6) % bitsets.shape[1], np.uint64(1) << np.uint64(row["day"] & 63)
    if row["sign"] > 0:
        bitsets[index, word] |= bit
    elif row["flags"] & WINDOW_CHANGE:
        bitsets[index, word] &= ~bit
