"""What the decoding kernels share: ranges of a message buffer in, and each field's raw values out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa

from models.kernels import kernel
from streams.sources.parsing.raw_rows import RowErrors, map_unique_values
from streams.sources.parsing.text_views import to_mask

ABSENT = -1
MAX_NESTING_DEPTH = 100
MAX_PATH_DEPTH = 8  # of the fields that a dead letter keeps, beside the mapped ones
MAX_PLAN_NODES = 20_000
MAX_TIMESTAMP_S = 253_402_300_799  # the end of year 9999, beyond which a timestamp cannot be printed


class ByteRanges(NamedTuple):
    """The half-open ranges `starts` to `ends`, both of shape (rows,), of the read-only uint8 array `data`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Return the ranges at the indices `rows`."""
        return self._replace(starts=self.starts[rows], ends=self.ends[rows])

    def get_first_bytes(self) -> np.ndarray:
        """Return each range's first byte, or -1 if it is empty, of shape (rows,)."""
        return np.where(self.ends > self.starts, self.data[self.starts].astype(np.int16), -1)

    def to_binary(self) -> pa.LargeBinaryArray:
        """Return a copy of each range's bytes."""
        offsets = np.append(0, np.cumsum(self.ends - self.starts))
        _copy_ranges(self.data, self.starts, offsets, output := np.empty(offsets[-1], np.uint8))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(output)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.starts), buffers)

    def group_by_prefix(self, prefix_ends: np.ndarray) -> Iterator[tuple[bytes, np.ndarray]]:
        """Yield each distinct prefix with its ascending row indices. `prefix_ends` has shape (rows,)."""
        prefixes = pl.Series("prefix", self._replace(ends=prefix_ends).to_binary())
        groups = prefixes.to_frame().with_row_index().group_by("prefix", maintain_order=True).agg("index")
        for prefix, rows in zip(groups["prefix"], groups["index"], strict=True):
            yield prefix, rows.to_numpy()


class RawFields:
    """A kernel's output for `field_count` fields of `messages`, and its conversion to columns.

    `values` and `sizes` have shape (field_count, rows). A number is in `values`, with size 0. Text is the
    range of `data` that starts at its value. An absent field has the size ABSENT.
    """

    def __init__(self, messages: ByteRanges, field_count: int) -> None:
        shape = field_count, len(messages.starts)
        self.data, self.errors = messages.data, RowErrors(shape[1])
        self.values, self.sizes = np.zeros(shape, np.int64), np.full(shape, ABSENT, np.int32)

    def read_numbers(self, index: int, dtype: type[np.number] = np.int64) -> pl.Series:
        """Return the low bits of the field `index`, reinterpreted as `dtype`."""
        bits = self.values[index].astype(f"i{np.dtype(dtype).itemsize}", copy=False)
        return self._mask_absent(index, pl.Series(bits.view(dtype)))

    def read_symbols(self, index: int, symbols: dict[int, str]) -> pl.Series:
        """Return the `symbols` of the enumeration `index`. A number without a symbol stays a number."""
        numbers = self.read_numbers(index)
        names = numbers.replace_strict(symbols, default=None, return_dtype=pl.String)
        return (
            names.fill_null(numbers.cast(pl.String)) if names.null_count() > numbers.null_count() else names
        )

    def read_placeholder(self, index: int) -> pl.Series:
        """Return "[]", which no record field accepts, wherever the list or record `index` is present."""
        return self._mask_absent(index, pl.repeat("[]", self.sizes.shape[1], eager=True))

    def get_ranges(self, index: int) -> ByteRanges:
        """Return the byte ranges of the field `index`, empty where it is absent."""
        return ByteRanges(self.data, self.values[index], self.values[index] + self.sizes[index].clip(0))

    def read_text(self, index: int) -> pl.Series:
        """Return the field `index` as UTF-8 text, with null for an empty one."""
        return decode_texts(self.get_ranges(index).to_binary(), None, self.errors)

    def read_bytes(self, index: int) -> pl.Series:
        """Return the field `index` as text where it is printable UTF-8, and elsewhere as `0x` and hex."""

        def format_bytes(value: bytes) -> str:
            text = value.decode(errors="surrogateescape")
            return text if text.isprintable() else f"0x{value.hex()}"

        return _decode_values(self.get_ranges(index).to_binary(), format_bytes, r"[^ -~]", self.errors)

    def _mask_absent(self, index: int, column: pl.Series) -> pl.Series:
        is_absent = self.sizes[index] == ABSENT
        return column.set(pl.Series(is_absent), None) if is_absent.any() else column


def decode_texts(binary: pa.LargeBinaryArray, encoding: str | None, errors: RowErrors) -> pl.Series:
    """Return `binary` as text in `encoding` (UTF-8 by default), with null for an empty value.

    An invalid value is null too, and is recorded in `errors`.
    """

    def decode_text(value: bytes) -> str | None:
        try:
            return value.decode(encoding or "utf-8")
        except UnicodeError:
            return None

    text = _decode_values(binary, decode_text, r"[^\x00-\x7f]" if encoding else None, errors)
    if text.has_nulls():
        is_invalid = to_mask(text.is_null()) & (_get_sizes(binary) > 0)
        errors.add(is_invalid, "bad_encoding", f"a mapped field is not {encoding or 'UTF-8'} text")
    return text


def _get_sizes(binary: pa.LargeBinaryArray) -> np.ndarray:
    return np.diff(np.frombuffer(binary.buffers()[1], np.int64, len(binary) + 1))


def _decode_values(
    binary: pa.LargeBinaryArray,
    decode: Callable[[bytes], str | None],
    irregular_pattern: str | None,
    errors: RowErrors,
) -> pl.Series:
    """Cast in one call. If that fails or matches `irregular_pattern`, `decode` each distinct value."""
    try:
        text: pl.Series | None = pl.Series(binary.cast(pa.large_string()))
    except pa.ArrowInvalid:
        text = None
    if text is None or (irregular_pattern and text.str.contains(irregular_pattern).any()):
        text = map_unique_values(
            lambda values, _: pl.Series(
                [decode(bytes.fromhex(value or "")) for value in values], dtype=pl.String
            ),
            pl.Series(binary).bin.encode("hex"),
            errors,
        )
    is_empty = _get_sizes(binary) == 0
    return text.set(pl.Series(is_empty), None) if is_empty.any() else text


ColumnReader = Callable[[RawFields], pl.Series]
# Returns a column for each dotted path that the schema has, and each message's error.
BatchDecoder = Callable[[ByteRanges], tuple[pl.DataFrame, RowErrors]]


def convert_to_timestamps(seconds: pl.Series, zone: str | None) -> pl.Series:
    """Return the epoch `seconds` as timestamps in `zone`, or as local ones for None. Null if out of range."""
    in_range = seconds.set(((seconds < 0) | (seconds > MAX_TIMESTAMP_S)).fill_null(False), None)
    return (in_range * 1000).cast(pl.Datetime("ms", zone))


def is_path_needed(path: str, paths: list[str]) -> bool:
    """Return whether the dotted `path` is one of `paths`, or a parent of one.

    >>> is_path_needed("party", ["party.number"]), is_path_needed("part", ["party.number"])
    (True, False)
    """
    return not path or any(f"{candidate}.".startswith(f"{path}.") for candidate in paths)


@kernel
def read_varint(data: np.ndarray, cursor: int, end: int) -> tuple[int, int]:
    """Return the varint at `cursor` of `data`, and the next cursor, which is past `end` on failure."""
    value = shift = 0
    while cursor < end and shift < 70:
        byte = int(np.int64(data[cursor]))
        cursor += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, cursor
        shift += 7
    return 0, end + 1


@kernel
def read_little_endian(data: np.ndarray, cursor: int, size: int) -> int:
    """Return the bits of the `size` bytes at `cursor` of `data`."""
    value = 0
    for index in range(size):
        value |= int(np.int64(data[cursor + index])) << 8 * index
    return value


@kernel
def decode_zigzag(bits: int) -> int:
    """Return the signed 64-bit integer whose zigzag encoding is `bits`."""
    return (bits >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(bits & 1)


@kernel
def _copy_ranges(data: np.ndarray, starts: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    for row in range(len(starts)):
        start, offset = np.uint64(starts[row]), np.uint64(offsets[row])  # unsigned indices need no wraparound
        for index in range(np.uint64(offsets[row + 1] - offsets[row])):
            output[offset + index] = data[start + index]
