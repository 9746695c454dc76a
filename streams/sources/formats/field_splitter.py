"""Splits rows of delimited text, from a file or a topic, into columns that point into the input."""

from typing import NamedTuple

import numpy as np
import polars as pl

from models.kernels import kernel, primitive_kernel
from streams.sources.parsing.byte_scanning import VECTOR_BYTES, count_trailing_zeros, find_byte, match_byte
from streams.sources.parsing.text_views import write_view

_QUOTE, _SPACE, _NEWLINE, _RETURN = np.frombuffer(b'" \n\r', np.uint8)
_ONE = np.uint64(1)


class SplitFields(NamedTuple):
    """`views` is uint64 of shape (fields, rows, 2), for `wrap_views`. The field masks are (fields, rows)."""

    views: np.ndarray
    is_present: np.ndarray
    has_escapes: np.ndarray
    is_malformed: np.ndarray  # (rows,): too many fields, a line break, or a quotation mark left open

    def unescape_quotes(self, index: int, text: pl.Series) -> pl.Series:
        """Return `text`, the column of field `index`, with each doubled quotation mark single."""
        if not self.has_escapes[index].any():
            return text
        return text.str.replace_all('""', '"', literal=True).zip_with(
            pl.Series(self.has_escapes[index]), text
        )


def split_fields(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, separator: int, width: int, positions: list[int]
) -> SplitFields:
    """Split the rows `starts` to `ends` of the read-only `data` at the byte `separator`.

    A row has at most `width` fields, of which those at the distinct `positions` are returned.
    """
    field_indices, shape = np.full(width, -1), (len(positions), len(starts))
    field_indices[positions] = range(len(positions))
    fields = SplitFields(
        np.empty((*shape, 2), np.uint64),
        np.empty(shape, bool),
        np.zeros(shape, bool),
        np.empty(shape[1], bool),
    )
    _split_rows(data, starts, ends, np.uint8(separator), field_indices, *fields)
    return fields


@primitive_kernel
def _skip_spaces(data: np.ndarray, cursor: np.uint64, end: np.uint64, separator: np.uint8) -> np.uint64:
    while cursor < end and data[cursor] == _SPACE and separator != _SPACE:
        cursor += _ONE
    return cursor


@primitive_kernel
def _match_boundaries(data: np.ndarray, index: np.uint64, separator: np.uint8) -> np.uint64:
    return match_byte(data, index, separator) | match_byte(data, index, _NEWLINE)


@kernel
def _split_rows(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    separator: np.uint8,
    field_indices: np.ndarray,
    views: np.ndarray,
    is_present: np.ndarray,
    has_escapes: np.ndarray,
    is_malformed: np.ndarray,
) -> None:
    width = np.uint64(len(field_indices))
    for row in range(len(starts)):
        cursor, end, position, is_invalid = np.uint64(starts[row]), np.uint64(ends[row]), np.uint64(0), False
        while end > cursor and (data[end - _ONE] == _NEWLINE or data[end - _ONE] == _RETURN):
            end -= _ONE
        block, boundaries = cursor, _match_boundaries(data, cursor, separator)
        while position < width or cursor < end:
            start = stop = min(cursor, end)
            is_escaped = False
            if cursor < end:
                start = _skip_spaces(data, cursor, end, separator)
                if start < end and data[start] == _QUOTE:
                    start += _ONE
                    stop = find_byte(data, start, end, _QUOTE)
                    while stop + _ONE < end and data[stop + _ONE] == _QUOTE:
                        stop, is_escaped = (
                            find_byte(data, stop + _ONE + _ONE, end, _QUOTE),
                            True,
                        )
                    cursor = _skip_spaces(data, stop + _ONE, end, separator)
                else:
                    while True:  # skips the boundaries within and after an earlier quoted field
                        while not boundaries and block + VECTOR_BYTES < end:
                            block += VECTOR_BYTES
                            boundaries = _match_boundaries(data, block, separator)
                        cursor = stop = min(block + count_trailing_zeros(boundaries), end)
                        boundaries &= boundaries - _ONE
                        if stop >= start:
                            break
                if cursor > end or (cursor < end and data[cursor] != separator):
                    is_invalid, cursor, stop = True, end, start
                cursor += _ONE
            if position >= width:
                is_invalid |= bool(stop > start)
            elif field_indices[position] >= 0:
                index = np.uint64(field_indices[position])
                write_view(views, index, np.uint64(row), data, start, stop)
                is_present[index, row] = stop > start
                if is_escaped:
                    has_escapes[index, row] = True
            position += _ONE
        is_malformed[row] = is_invalid
