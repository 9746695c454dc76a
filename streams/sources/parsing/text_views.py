"""Kernels that build and read Polars text columns without copying, through Arrow string views."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from models.kernels import inline_kernel, kernel, primitive_kernel
from models.prefetch import PREFETCH_DISTANCE, prefetch_address
from streams.sources.parsing.byte_scanning import load_word
from streams.sources.parsing.raw_rows import MAX_ID_BYTES

# A view is four int32: the length, then the zero-padded text if it fits, or else its first four bytes, a
# buffer index and an offset.
VIEW_BYTES, MAX_INLINE_BYTES = 16, 12
_NONZERO_DIGIT, _NON_DIGIT, _SPECIAL = 1, 2, 4
_BYTE_CLASSES = np.full(256, _SPECIAL, np.uint8)
_BYTE_CLASSES[list(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_-")] = _NON_DIGIT
_BYTE_CLASSES[list(b"0123456789")] = 0, *[_NONZERO_DIGIT] * 9
_PLUS = ord("+")
# By a text's length, the bits of its first four bytes and of its next eight.
_PREFIX_MASKS, _SUFFIX_MASKS = (
    np.array(
        [(1 << 8 * min(max(size - skip, 0), width)) - 1 for size in range(MAX_INLINE_BYTES + 2)], np.uint64
    )
    for skip, width in ((0, 4), (4, 8))
)


@primitive_kernel
def write_view(
    views: np.ndarray, column: np.uint64, row: np.uint64, data: np.ndarray, start: np.uint64, end: np.uint64
) -> None:
    """Make the two uint64 words `views[column, row]` a view of `data[start:end]`."""
    size, half_bits = end - start, np.uint64(32)
    mask_index = min(size, np.uint64(MAX_INLINE_BYTES + 1))
    suffix = load_word(data, start + np.uint64(4)) & _SUFFIX_MASKS[mask_index]
    views[column, row, 0] = size | (load_word(data, start) & _PREFIX_MASKS[mask_index]) << half_bits
    views[column, row, 1] = suffix if size <= np.uint64(MAX_INLINE_BYTES) else start << half_bits


def wrap_views(views: np.ndarray, is_valid: np.ndarray, data: np.ndarray) -> pa.StringViewArray:
    """Return the `views` (rows, 2) into `data` as an array, null unless `is_valid`. UTF-8 is not checked."""
    buffers = [np.packbits(is_valid, bitorder="little"), views, data]
    return pa.Array.from_buffers(pa.string_view(), len(views), list(map(pa.py_buffer, buffers)))


def to_mask(column: pl.Series) -> np.ndarray:
    """Return the Boolean `column`, which has no null, as an array. This is ten times as fast as `to_numpy`.

    >>> to_mask(pl.Series([True, False, True])[1:]).tolist()
    [False, True]
    """
    array = column.to_arrow()
    bits = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    return np.unpackbits(bits, count=array.offset + len(array), bitorder="little")[array.offset :].view(bool)


class TextViews:
    """The memory of the text `column`, which stays allocated as long as this object."""

    def __init__(self, column: pl.Series) -> None:
        self._array = column.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
        _, views, *buffers = self._array.buffers()
        words = np.frombuffer(views or b"", np.uint32, 4 * len(column), VIEW_BYTES * self._array.offset)
        self.words = words.reshape(-1, 4)
        self.words.flags.writeable = False  # one signature for each kernel
        self.buffer_addresses = np.array([buffer.address if buffer else 0 for buffer in buffers], np.int64)
        self.is_valid = to_mask(column.is_not_null())


def _define_load_byte(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.uint8(types.int64), emit


load_byte: Any = intrinsic(_define_load_byte)


@inline_kernel
def get_text_address(words: np.ndarray, buffer_addresses: np.ndarray, row: int) -> int:
    """Return the address of the `words[row, 0]` bytes of the non-null `row`, for `load_byte`."""
    if words[row, 0] <= MAX_INLINE_BYTES:
        return np.int64(words.ctypes.data) + VIEW_BYTES * row + 4  # type: ignore[return-value]
    return buffer_addresses[words[row, 2]] + np.int64(words[row, 3])


@inline_kernel
def prefetch_later_text(words: np.ndarray, buffer_addresses: np.ndarray, row: int) -> None:
    """Prefetch the text of a row after `row`. Views into lines are too far apart for the processor to."""
    later_row = min(row + 2 * PREFETCH_DISTANCE, len(words) - 1)
    if len(buffer_addresses):
        buffer_index = min(words[later_row, 2], len(buffer_addresses) - 1)  # arbitrary for an inline text
        prefetch_address(buffer_addresses[buffer_index] + np.int64(words[later_row, 3]))


def find_words(column: pl.Series, words: pl.Series) -> np.ndarray:
    """Return each row's index in `words`, len(words) for null, or len(words) + 1 for no match.

    The result is uint8, (rows,). A word of over `MAX_INLINE_BYTES` never matches.

    >>> find_words(pl.Series(["in", None, "IN"]), pl.Series(["out", "in"])).tolist()
    [1, 2, 3]
    """
    views, word_views, indices = TextViews(column), TextViews(words), np.empty(len(column), np.uint8)
    _find_words(views.words.view(np.uint64), views.is_valid, word_views.words.view(np.uint64), indices)
    return indices


def find_unusual_ids(column: pl.Series, needs_plus: bool, excluded: tuple[str, ...]) -> np.ndarray:
    """Return the mask (rows,) of the non-null values in `column` that are not of the usual form.

    That is an optional plus, then ASCII letters, digits, "_" and "-", with a digit other than 0, in at most
    `MAX_ID_BYTES`. With `needs_plus`, it is a plus and a number without leading zero. A value that shares
    its first four bytes with one of `excluded` is unusual too.
    """
    views, is_unusual = TextViews(column), np.zeros(len(column), bool)
    prefixes = np.array([text.encode() for text in excluded], "S4").view(np.uint32)
    _find_unusual_ids(views.words, views.buffer_addresses, views.is_valid, needs_plus, prefixes, is_unusual)
    return is_unusual


@kernel
def _find_words(views: np.ndarray, is_valid: np.ndarray, word_views: np.ndarray, indices: np.ndarray) -> None:
    for row in range(len(indices)):
        match = len(word_views) + 1
        for index in range(len(word_views)):
            is_equal = (views[row, 0] == word_views[index, 0]) & (views[row, 1] == word_views[index, 1])
            match = index if is_equal & (np.uint32(views[row, 0]) <= MAX_INLINE_BYTES) else match
        indices[row] = match if is_valid[row] else len(word_views)


@kernel
def _find_unusual_ids(
    words: np.ndarray,
    buffer_addresses: np.ndarray,
    is_valid: np.ndarray,
    needs_plus: bool,
    prefixes: np.ndarray,
    is_unusual: np.ndarray,
) -> None:
    for row in range(len(is_unusual)):
        prefetch_later_text(words, buffer_addresses, row)
        if not is_valid[row]:
            continue
        address, size, classes = get_text_address(words, buffer_addresses, row), words[row, 0], 0
        has_plus = load_byte(address) == _PLUS
        for index in range(np.int64(has_plus), np.int64(size)):
            classes |= _BYTE_CLASSES[load_byte(address + index)]
        is_usual = size <= MAX_ID_BYTES and classes & ~_NON_DIGIT == _NONZERO_DIGIT
        if needs_plus and is_usual:
            is_usual = has_plus and classes == _BYTE_CLASSES[load_byte(address + 1)] == _NONZERO_DIGIT
        for prefix_index in range(len(prefixes)):
            is_usual &= words[row, 1] != prefixes[prefix_index]
        is_unusual[row] = not is_usual
