"""Delimited text with one row a message. Unlike a file's lines, no message affects how another is read."""

import numpy as np
import polars as pl
import pyarrow as pa

from models.kernels import kernel
from streams.sources.encodings.fields import ByteRanges, decode_texts
from streams.sources.formats.field_splitter import split_fields
from streams.sources.parsing.raw_rows import RowErrors
from streams.sources.parsing.text_views import wrap_views

SEPARATORS = np.frombuffer(b",;\t|", np.uint8)
_QUOTE = ord('"')


def detect_separators(messages: ByteRanges, column_count: int) -> np.ndarray:
    """Return for each of `messages` the separator byte that comes nearest to `column_count` fields."""
    separators = np.empty(len(messages.starts), np.uint8)
    increments = np.zeros(256, np.int64)
    increments[SEPARATORS] = 1 << 16 * np.arange(len(SEPARATORS))
    _detect_separators(*messages, increments, column_count, separators)
    return separators


def decode_delimited(
    messages: ByteRanges, separator: int, column_count: int, indices: dict[str, int], encoding: str | None
) -> tuple[pl.DataFrame, RowErrors]:
    """Split `messages` at the byte `separator` into at most `column_count` fields of text in `encoding`.

    Returns a column for each name in `indices`, which gives its position, and each message's error.
    """
    positions = sorted(set(indices.values()))
    fields, errors = (
        split_fields(*messages, separator, column_count, positions),
        RowErrors(len(messages.starts)),
    )
    detail = "the message has more fields than the header, several lines, or a quotation mark left open"
    errors.add(fields.is_malformed, "bad_row", detail)
    is_ascii, columns = messages.data.max(initial=0) < 128, {}
    for index, position in enumerate(positions):
        array = wrap_views(fields.views[index], fields.is_present[index], messages.data)
        if is_ascii:
            text = pl.Series(array)
        else:
            text = decode_texts(array.view(pa.binary_view()).cast(pa.large_binary()), encoding, errors)
        columns[position] = fields.unescape_quotes(index, text)
    return pl.DataFrame({name: columns[position] for name, position in indices.items()}), errors


@kernel
def _detect_separators(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    increments: np.ndarray,
    column_count: int,
    separators: np.ndarray,
) -> None:
    for row in range(len(starts)):
        packed_counts, is_quoted, best_count = 0, False, -1  # 16 bits for each separator
        for byte in data[starts[row] : ends[row]]:
            is_quoted ^= byte == _QUOTE
            packed_counts += 0 if is_quoted else increments[byte]
        for index in range(len(SEPARATORS)):
            count = min(packed_counts >> 16 * index & 0xFFFF, column_count - 1)
            if count > best_count:
                separators[row], best_count = SEPARATORS[index], count
