"""A one-pass parser of flat JSON objects, whose text columns point into the input instead of copying it.

It accepts a strict subset of JSON that covers nearly every real record: ASCII strings without escapes,
integers, true, false and null, under distinct keys. The caller gives all other lines to a full parser.
"""

import numpy as np
import polars as pl

from models.kernels import inline_kernel, kernel, primitive_kernel
from streams.sources.formats.lines import NEWLINE, LineBuffer
from streams.sources.parsing.byte_scanning import (
    WORD_BYTES,
    count_trailing_zeros,
    load_word,
    skip_printable_bytes,
)
from streams.sources.parsing.text_views import wrap_views, write_view

MAX_INTEGER_DIGITS = 18  # which always fit in int64
_QUOTE, _COMMA, _COLON, _SPACE, _MINUS, _POINT, _ZERO, _NINE, _OPEN, _CLOSE, _RETURN = b'",: -.09{}\r'
_NULL, _TRUE, _FALSE = (int.from_bytes(word) for word in (b"null", b"true", b"false"))
_LOWER_A, _LOWER_Z = b"az"
_BACKSLASH = ord("\\")
_ONE = np.uint64(1)  # cursors are unsigned, so that Numba omits its check for negative indices


def parse_flat_objects(lines: LineBuffer, keys: list[str]) -> tuple[pl.DataFrame, np.ndarray]:
    """Return a text column for each of `keys` in `lines`, and the mask (lines,) of the accepted lines.

    The rows of other lines are arbitrary.
    """
    names = [key.encode() for key in keys]
    data, views = np.frombuffer(lines.data, np.uint8), np.zeros((len(keys), len(lines), 2), np.uint64)
    is_valid, is_accepted = np.zeros((len(keys), len(lines)), bool), np.zeros(len(lines), bool)
    _parse_lines(
        data,
        lines.bounds.astype(np.uint64),
        np.frombuffer(b"".join(names) + bytes(WORD_BYTES), np.uint8),
        np.cumsum([0, *map(len, names)]).astype(np.uint64),
        np.full(len(keys), -1),
        views,
        is_valid,
        is_accepted,
    )
    columns = {key: wrap_views(views[index], is_valid[index], data) for index, key in enumerate(keys)}
    return pl.DataFrame(columns), is_accepted


@inline_kernel
def _skip_spaces(data: np.ndarray, cursor: np.uint64) -> np.uint64:
    while data[cursor] == _SPACE:
        cursor += _ONE
    return cursor


@primitive_kernel
def _skip_plain_bytes(data: np.ndarray, cursor: np.uint64) -> np.uint64:
    return skip_printable_bytes(data, cursor, np.uint8(_QUOTE), np.uint8(_BACKSLASH))


@inline_kernel
def _skip_digits(data: np.ndarray, cursor: np.uint64) -> np.uint64:
    while _ZERO <= data[cursor] <= _NINE:
        cursor += _ONE
    return cursor


@primitive_kernel
def _find_column(
    data: np.ndarray,
    start: np.uint64,
    end: np.uint64,
    names: np.ndarray,
    name_bounds: np.ndarray,
    column: int,
) -> int:
    """Return the index of the name `data[start:end]`, or -1. The search begins after `column`."""
    for _ in range(len(name_bounds) - 1):
        column = column + 1 if column + 2 < len(name_bounds) else 0
        cursor, name_cursor = start, name_bounds[column]
        if name_bounds[column + 1] - name_cursor == end - start:
            while cursor + WORD_BYTES < end and load_word(data, cursor) == load_word(names, name_cursor):
                cursor, name_cursor = cursor + WORD_BYTES, name_cursor + WORD_BYTES
            difference = load_word(data, cursor) ^ load_word(names, name_cursor)
            if count_trailing_zeros(difference) >= np.uint64(8) * (end - cursor):
                return column
    return -1


@kernel
def _parse_lines(
    data: np.ndarray,
    bounds: np.ndarray,
    names: np.ndarray,
    name_bounds: np.ndarray,
    last_rows: np.ndarray,
    views: np.ndarray,
    is_valid: np.ndarray,
    is_accepted: np.ndarray,
) -> None:
    """Every scan stops at a newline, so none passes the end of its line."""
    for row in range(len(is_accepted)):
        cursor, column = bounds[row], -1
        if bounds[row + 1] == cursor or data[bounds[row + 1] - _ONE] != NEWLINE or data[cursor] != _OPEN:
            continue
        while True:
            cursor = _skip_spaces(data, cursor + _ONE)
            if data[cursor] != _QUOTE:
                break
            start = cursor + _ONE
            end = _skip_plain_bytes(data, start)
            if data[end] != _QUOTE:
                break
            column = _find_column(data, start, end, names, name_bounds, column)
            cursor = _skip_spaces(data, end + _ONE)
            if data[cursor] != _COLON:
                break
            start, word = _skip_spaces(data, cursor + _ONE), 0
            if data[start] == _QUOTE:
                start += _ONE
                end = _skip_plain_bytes(data, start)
                if data[end] != _QUOTE:
                    break
                cursor = end + _ONE
            elif data[start] >= _LOWER_A:
                end = start
                while _LOWER_A <= data[end] <= _LOWER_Z and not word >> 40:
                    word, end = word << 8 | data[end], end + _ONE
                if word != _NULL and word != _TRUE and word != _FALSE:
                    break
                cursor = end
            else:
                first_digit = start + np.uint64(data[start] == _MINUS)
                cursor = end = _skip_digits(data, first_digit)
                if not first_digit < end <= first_digit + np.uint64(MAX_INTEGER_DIGITS):
                    break
                if data[first_digit] == _ZERO and end - start > _ONE:
                    break
                # The full parser rewrites a fraction's text, so one is accepted only under an unused key.
                if column < 0 and data[end] == _POINT and _ZERO <= data[end + _ONE] <= _NINE:
                    cursor = _skip_digits(data, end + _ONE)
            if column >= 0:
                if last_rows[column] == row:
                    break
                last_rows[column] = row
                if word != _NULL:
                    is_valid[column, row] = True
                    write_view(views, np.uint64(column), np.uint64(row), data, start, end)
            cursor = _skip_spaces(data, cursor)
            if data[cursor] == _CLOSE:
                cursor = _skip_spaces(data, cursor + _ONE)
                is_accepted[row] = cursor + np.uint64(data[cursor] == _RETURN) + _ONE == bounds[row + 1]
                break
            if data[cursor] != _COMMA:
                break
