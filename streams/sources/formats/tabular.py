"""Reading of tabular files as row batches, under the column names that a mapping requests."""

import re
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import polars as pl

from celltide.errors import InvalidInputError
from celltide.progress import track_progress
from streams.sources.data_sets import read_partition_values
from streams.sources.formats import delimited, json_objects
from streams.sources.formats.archives import ZIP_MAGIC, ArchiveMember
from streams.sources.formats.frames import FrameSource
from streams.sources.formats.lines import BLOCK_LINES, LineBuffer, read_chunks, read_line_blocks
from streams.sources.mapping import FormatMapping, normalize_column_name
from streams.sources.parsing.raw_rows import MAX_COLUMNS, MAX_IN_MEMORY_BYTES, RawRows, RowErrors


class TableReader:
    """A single-pass reader of a CSV, JSON Lines, Parquet or Excel file, or of a `FrameSource`.

    `file_format` describes the detected format. Batches contain those `requested_columns` that the file has,
    or all columns if it is None, and the `optional_columns` that its first lines show.
    The `key=value` directories above a file are columns too.
    """

    def __init__(
        self,
        path: Path,
        mapping: FormatMapping,
        requested_columns: list[str] | None,
        optional_columns: tuple[str, ...] = (),
    ) -> None:
        self.path = path
        self.separator: str | None = None
        self._column_names: dict[str, str] = {}
        self.file_format = "empty"
        self._requested_columns, self._optional_columns = requested_columns, optional_columns
        self._batches: Iterator[RawRows] = iter(())
        self._source_columns: dict[str, str] = {}
        self._constant_columns: dict[str, str | None] = {}
        self._partition_values = {} if isinstance(path, FrameSource) else read_partition_values(path)
        self.has_header = True
        magic = _read_magic_bytes(path)
        if isinstance(path, FrameSource):
            self.file_format = "data frame"
            self._open_scan(path.frame.lazy(), path.frame.schema, set())
        elif magic == b"PAR1":
            self._open_parquet()
        elif magic == ZIP_MAGIC:
            self._open_text(
                iter([_read_workbook(path, mapping.sheet)]), mapping.model_copy(update={"separator": ","})
            )
            self.file_format = "Excel workbook"
        else:
            self._open_text(read_line_blocks(path, mapping.encoding), mapping)

    @property
    def matched_columns(self) -> list[str]:
        return list(self._source_columns | self._constant_columns)

    @property
    def unused_columns(self) -> list[str]:
        used_names = {normalize_column_name(name) for name in self.matched_columns}
        return [name for key, name in self._column_names.items() if key and key not in used_names]

    def has_columns(self, *names: str) -> bool:
        """Return whether the file has all the columns `names`, compared after normalization."""
        return all(
            key in self._column_names
            or (
                not self.separator and re.sub(r"\._?\d+(?=\.|$)", ".0", key) in self._column_names
            )  # any index
            for key in map(normalize_column_name, names)
        )

    def __iter__(self) -> Iterator[RawRows]:
        for rows in self._batches:
            rows = rows.drop_blank_rows()
            if rows.frame.height:
                columns = {name: rows.frame[source] for name, source in self._source_columns.items()}
                for name, value in self._constant_columns.items():
                    constant = pl.repeat(value, rows.frame.height, dtype=pl.String, eager=True)
                    columns[name] = columns[name].fill_null(constant) if name in columns else constant
                yield replace(rows, frame=pl.DataFrame(columns))

    def _match_columns(self, names: list[str], labels: list[str]) -> list[str]:
        """Find the requested columns in `names`, and return their `labels` in the parsed batches."""
        if len(names) > MAX_COLUMNS:
            raise InvalidInputError(f"{self.path} has more than the limit of {MAX_COLUMNS:,} columns.")
        normalized_names = [normalize_column_name(name) for name in names]
        partition_keys = {normalize_column_name(key): key for key in self._partition_values}
        self._column_names = partition_keys | dict(zip(normalized_names, names, strict=True))
        requested = self.unused_columns if self._requested_columns is None else self._requested_columns
        for name in [*requested, *filter(self.has_columns, self._optional_columns)]:
            if normalized_names.count(normalize_column_name(name)) > 1:
                raise InvalidInputError(f"{self.path} has more than one column named {name}.")
            if normalize_column_name(name) in normalized_names:
                self._source_columns[name] = labels[normalized_names.index(normalize_column_name(name))]
            elif key := partition_keys.get(normalize_column_name(name)):
                self._constant_columns[name] = self._partition_values[key]
            elif self.has_columns(name):
                self._source_columns[name] = name
        return list(dict.fromkeys(self._source_columns.values()))

    def _open_text(self, stream: Iterator[LineBuffer], mapping: FormatMapping) -> None:
        first_block = next(
            (lines for lines in stream if lines.is_truncated or not lines.data.isspace()), None
        )
        if first_block is None:
            return
        if first_block.is_truncated and len(first_block) == 1:
            raise InvalidInputError(f"{self.path} is cut short before its first row.")
        start = first_block.data[:4096].lstrip()
        if b"\0" in start[:8] or start.startswith((b"\xff\xfe", b"\xfe\xff", b"PAR1", b"PK\x03\x04")):
            raise InvalidInputError(
                f"{self.path} is not UTF-8 text. Name its encoding with --encoding, such as utf-16. "
                "Parquet, Excel and archives must be files, not standard input or gzip streams."
            )
        keys = (
            json_objects.sample_key_paths(first_block)
            if b"{" in start and _is_json_lines(first_block)
            else []
        )
        if keys:
            self.file_format = "JSON Lines"
            self._match_columns(keys, keys)
            # A key may first appear on any line.
            self._source_columns = {
                name: name for name in self._requested_columns or []
            } | self._source_columns
            paths = list(dict.fromkeys(self._source_columns.values()))
            self._batches = (json_objects.read_rows(lines, paths) for lines in chain([first_block], stream))
            return
        if (start.startswith(b"[") and start[1:].lstrip().startswith(b"{")) or start.startswith(
            (b"{\n", b"{\r")
        ):
            raise InvalidInputError(
                f"{self.path} is one JSON document. Write one object on each line, as `jq -c '.[]'` does."
            )
        dialect = delimited.detect_dialect(
            first_block, mapping, {normalize_column_name(name) for name in self._requested_columns or []}
        )
        self.separator, self.has_header = dialect.separator, dialect.has_header
        self.file_format = f"text separated by {dialect.separator!r}, " + (
            f"header on line {first_block.first_line_number + dialect.skip_line_count - 1}"
            if dialect.has_header
            else "no header"
        )
        self._match_columns(
            dialect.column_names, [f"column_{index}" for index in range(len(dialect.column_names))]
        )
        body = chain([delimited.skip_header(first_block, dialect)], stream)
        self._batches = (rows for lines in body for rows in delimited.read_rows(lines, dialect))

    def _open_parquet(self) -> None:
        self.file_format = "Parquet"
        source = _read_seekable_source(self.path)
        try:
            schema, utc_paths = pl.read_parquet_schema(source), _list_utc_columns(source)
        except (pl.exceptions.PolarsError, OSError, ValueError) as error:
            raise _build_read_error(self.path, error) from None
        self._open_scan(pl.scan_parquet(source, glob=False, hive_partitioning=False), schema, utc_paths)

    def _open_scan(self, scan: pl.LazyFrame, schema: Any, utc_paths: set[str]) -> None:
        leaves = dict(_iter_leaf_fields(schema))
        paths = self._match_columns(list(leaves), list(leaves))
        for path in paths:
            if path in leaves and leaves[path].is_nested():
                raise InvalidInputError(f"{self.path}: column {path} holds lists. Name an element: {path}.0")
        scan = scan.select(
            pl.selectors.by_name(
                *dict.fromkeys(path if path in schema else path.split(".")[0] for path in paths)
            )
        )
        self._batches = _read_scan(self.path, scan, paths, utc_paths)


def _read_seekable_source(path: Path) -> Path | bytes:
    """Return `path`, or the bytes of an archive member, which has no file for a library to open."""
    if not isinstance(path, ArchiveMember):
        return path
    data = bytearray()
    for chunk in read_chunks(path):
        data += chunk
        if len(data) > MAX_IN_MEMORY_BYTES:
            raise InvalidInputError(f"{path} is over {MAX_IN_MEMORY_BYTES >> 20} MB. Extract it first.")
    return bytes(data)


def _list_utc_columns(source: Path | bytes) -> set[str]:
    """Return the Parquet columns that hold instants, which Polars may read as local times.

    Spark and Hive convert INT96 values to UTC. Impala does not.
    """
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(BytesIO(source) if isinstance(source, bytes) else source)
    is_int96_utc = not (metadata.created_by or "").startswith("impala")
    return {
        re.sub(r"\.list\.\w+", "", column.path)
        for column in metadata.schema
        if (column.physical_type == "INT96" and is_int96_utc)
        or "Timestamp(isAdjustedToUTC=true" in str(column.logical_type)
    }


def _read_magic_bytes(path: Path) -> bytes:
    if isinstance(path, ArchiveMember):
        return path.magic
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise _build_read_error(path, error) from None


def _build_read_error(path: Path, error: BaseException) -> InvalidInputError:
    return InvalidInputError(
        f"Cannot read {path}, which may be cut short or damaged: {str(error).splitlines()[0]}"
    )


def _is_json_lines(lines: LineBuffer) -> bool:
    leading_lines = [
        text.strip() for text in lines.get_raw_lines(np.arange(min(len(lines), 30))) if text.strip()
    ]
    return 2 * sum(text.startswith(b"{") for text in leading_lines) >= len(leading_lines)


def _iter_leaf_fields(schema: Any) -> Iterator[tuple[str, pl.DataType]]:
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct):
            yield from ((f"{name}.{inner}", leaf) for inner, leaf in _iter_leaf_fields(dtype.to_schema()))
        else:
            yield name, dtype
        if isinstance(dtype, pl.List):
            yield from _iter_leaf_fields({f"{name}.0": dtype.inner})


def _read_scan(path: Path, scan: pl.LazyFrame, paths: list[str], utc_paths: set[str]) -> Iterator[RawRows]:
    utc_names = [name for name in paths if utc_paths & {name, re.sub(r"\.-?\d+\b", "", name)}]
    naive_instants = pl.selectors.by_name(utc_names) & pl.selectors.datetime(time_zone=None)
    try:
        starts = range(0, scan.select(pl.len()).collect().item(), BLOCK_LINES)
        for start in track_progress(starts, f"Reading {path.name}", "blocks"):
            frame = json_objects.flatten_structs(scan.slice(start, BLOCK_LINES).collect(), paths)
            frame = frame.with_columns(naive_instants.dt.replace_time_zone("UTC"))
            yield wrap_typed_frame(frame.cast({pl.Binary: pl.String}), np.arange(frame.height) + start + 1)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise _build_read_error(path, error) from None


def wrap_typed_frame(frame: pl.DataFrame, positions: np.ndarray) -> RawRows:
    """Wrap the typed `frame`, with `positions` of shape (rows,). Rejected rows are serialized as JSON."""

    def serialize_rows(rows: np.ndarray) -> list[bytes]:
        return frame[rows].write_ndjson().encode().splitlines()

    return RawRows(frame, positions, serialize_rows, RowErrors(frame.height))


def _read_workbook(path: Path, sheet: str | None) -> LineBuffer:
    """Convert `sheet` to CSV, so that header detection and value parsing are shared with text files."""
    import fastexcel

    source = _read_seekable_source(path)
    try:
        with ZipFile(BytesIO(source) if isinstance(source, bytes) else source) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_IN_MEMORY_BYTES:
                raise InvalidInputError(
                    f"{path} unpacks to over {MAX_IN_MEMORY_BYTES >> 20} MB. Save it as CSV."
                )
        cells = fastexcel.read_excel(source).load_sheet(
            sheet or 0, header_row=None, skip_rows=0, dtypes="string"
        )
        frame = cells.to_polars().select(pl.all().str.replace_all(r"[\r\n]", " "))
    except (
        BadZipFile,
        NotImplementedError,
        ValueError,
        fastexcel.FastExcelError,
        pl.exceptions.PolarsError,
    ) as error:
        raise InvalidInputError(
            f"Cannot read {path} as an Excel workbook: {str(error).splitlines()[0]}"
        ) from None
    return LineBuffer(frame.write_csv(include_header=False).encode())
