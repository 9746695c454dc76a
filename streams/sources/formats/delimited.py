"""Delimited text files: detects the header, and repairs or isolates the lines that are not strict CSV."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from streams.sources.formats.field_splitter import SplitFields, split_fields
from streams.sources.formats.lines import LineBuffer
from streams.sources.mapping import FormatMapping, normalize_column_name
from streams.sources.parsing.raw_rows import MAX_COLUMNS, MAX_LINE_BYTES, RawRows, RowErrors
from streams.sources.parsing.text_views import wrap_views

SEPARATORS = ",;\t|"
MAX_HEADER_SEARCH_LINES = 30
MAX_BLOCK_FIELDS = 16_000_000
MAX_LINES_PER_ROW = 20
# A normalized field that no column name resembles: a date, a long number or a decimal fraction.
_DATA_FIELD_PATTERN = re.compile(r"\d{1,4}[_/.]\w{1,3}[_/.]\d{2,4}(?!\d).*|\+?\d{9,}|_?\d+\.\d+")
# Cisco writes each column's SQL type under its name, and database shells write a rule.
_COLUMN_TYPE_PATTERN = re.compile(
    r"(?:n?(?:var)?char2?|(?:tiny|small|big)?int(?:eger|\d+)?|uniqueidentifier|numeric|number|decimal|float\d*"
    r"|double|real|bit|bool(?:ean)?|string|text|date|time|datetime2?|timestamp)(?: ?\([\w, ]+\))?|[-=+]+|",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    column_names: list[str]
    skip_line_count: int  # lines before the first row
    has_header: bool = True


def detect_dialect(lines: LineBuffer, mapping: FormatMapping, expected_columns: set[str]) -> CsvDialect:
    """Detect the separator and header of `lines`, unless `mapping` specifies them.

    The header is the line that matches the most `expected_columns`, or else the one with the most fields
    above the data. Without one, the columns are named column_1, column_2 and so on.
    """
    leading_lines = [
        text[:MAX_LINE_BYTES].decode(errors="replace")
        for text in lines.get_raw_lines(np.arange(min(len(lines), MAX_HEADER_SEARCH_LINES)))
    ]
    candidates = [
        CsvDialect(
            separator,
            [normalize_column_name(name) for name in _split_fields(line, separator)][: MAX_COLUMNS + 1],
            line_number,
        )
        for line_number, line in enumerate(leading_lines, 1)
        for separator in mapping.separator or SEPARATORS
    ]
    if mapping.header:
        names = [normalize_column_name(name) for name in mapping.header]
        best = max(
            candidates,
            key=lambda candidate: (
                candidate.column_names == names,
                min(len(candidate.column_names), len(names)),
            ),
        )
        names += [""] * (len(best.column_names) - len(names))
        title_line_count = next(
            (n for n, line in enumerate(leading_lines) if line.count(best.separator) > 1), 0
        )
        return (
            best if best.column_names == names else CsvDialect(best.separator, names, title_line_count, False)
        )
    best = max(candidates, key=lambda candidate: score_header(candidate.column_names, expected_columns))
    if expected_columns.intersection(best.column_names):
        return best
    width = len(best.column_names)
    for row in candidates:
        if row.separator == best.separator and 2 * len(row.column_names) > width:
            if any(map(_DATA_FIELD_PATTERN.fullmatch, row.column_names)):
                names = [f"column_{number}" for number in range(1, width + 1)]
                return CsvDialect(best.separator, names, row.skip_line_count - 1, False)
            if len(row.column_names) == width:
                return row
    return best


def skip_header(lines: LineBuffer, dialect: CsvDialect) -> LineBuffer:
    """Return `lines` without the title and header of `dialect`, or a row of column types after them."""
    body = lines.slice(dialect.skip_line_count, len(lines))
    if dialect.has_header and len(body):
        fields = _split_fields(
            body.get_raw_lines(np.arange(1))[0].decode(errors="replace"), dialect.separator
        )
        if len(fields) > 1 and all(_COLUMN_TYPE_PATTERN.fullmatch(field.strip()) for field in fields):
            return body.slice(1, len(body))
    return body


def score_header(names: list[str], expected_columns: set[str]) -> tuple[int, int]:
    """Return a sort key for the header candidate `names`: matches in `expected_columns`, else width."""
    match_count = len(expected_columns.intersection(names))
    return match_count, 0 if match_count else sum(map(bool, names))


def _split_fields(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True)) or [""]
    except csv.Error:
        return [""]


def read_rows(lines: LineBuffer, dialect: CsvDialect) -> Iterator[RawRows]:
    """Parse `lines` in `dialect` into text columns column_0, column_1 and so on, one row per line."""
    lines_per_block = MAX_BLOCK_FIELDS // len(dialect.column_names)
    for start in range(0, len(lines), lines_per_block):
        block = lines.slice(start, start + lines_per_block)
        errors = block.find_errors()
        if block.is_unterminated and _is_last_row_short(block, dialect):
            block.reject_last_line(errors, "the file ends in the middle of a row")
        if not block.data.isascii():
            block.decode_lines(errors)
        fields = _split_lines(block, dialect)
        repaired_block = block
        if errors.codes.any() or fields.is_malformed.any():
            repaired_block = _repair_lines(block, np.flatnonzero(fields.is_malformed), dialect, errors)
            fields = _split_lines(repaired_block, dialect)
        data = np.frombuffer(repaired_block.data, np.uint8)
        columns = {
            f"column_{index}": fields.unescape_quotes(
                index, pl.Series(wrap_views(fields.views[index], fields.is_present[index], data))
            )
            for index in range(len(dialect.column_names))
        }
        yield RawRows(pl.DataFrame(columns), block.get_line_numbers(), block.get_raw_lines, errors)


def _split_lines(lines: LineBuffer, dialect: CsvDialect) -> SplitFields:
    data, width = np.frombuffer(lines.data, np.uint8), len(dialect.column_names)
    return split_fields(
        data, lines.bounds[:-1], lines.bounds[1:], ord(dialect.separator), width, list(range(width))
    )


def _is_last_row_short(lines: LineBuffer, dialect: CsvDialect) -> bool:
    """Detect truncation. Some writers omit trailing empty fields, so compare with the preceding rows."""
    texts = lines.get_raw_lines(np.arange(max(len(lines) - 100, 0), len(lines)))
    widths = [
        len(_split_fields(text.decode(errors="replace"), dialect.separator)) for text in texts if text.strip()
    ]
    return bool(texts[-1].strip()) and widths[-1] < min(widths[:-1], default=0)


def _repair_lines(
    lines: LineBuffer, irregular_rows: np.ndarray, dialect: CsvDialect, errors: RowErrors
) -> LineBuffer:
    """Return `lines` with the `irregular_rows` rewritten as strict CSV, and those with `errors` blank."""
    strings, width = lines.decode_lines(errors), len(dialect.column_names)
    repaired_lines = dict.fromkeys(np.flatnonzero(errors.codes).tolist(), "")
    is_malformed = np.zeros(len(lines), bool)
    for row in irregular_rows.tolist():
        if row not in repaired_lines:
            fields, consumed_lines = _parse_row_leniently(strings, row, dialect)
            is_malformed[row] = fields is None
            repaired_lines |= dict.fromkeys(range(row, row + consumed_lines), "")
            repaired_lines[row] = dialect.separator.join(
                _quote_field(value) for value in (fields or [])[:width]
            )
    errors.add(
        is_malformed, "bad_row", "the row has more fields than the header, or a quotation mark left open"
    )
    rows = sorted(repaired_lines)
    return LineBuffer(
        lines.replace_lines(np.array(rows, int), [repaired_lines[row].encode() for row in rows])
    )


def _parse_row_leniently(strings: pl.Series, row: int, dialect: CsvDialect) -> tuple[list[str] | None, int]:
    """Return the fields of the row that starts at line index `row`, and the number of lines it spans.

    A quoted field may contain line breaks, but not lines that are complete rows.
    """
    width = len(dialect.column_names)

    def iter_row_lines() -> Iterator[str]:
        yield strings[row]
        for line in strings.slice(row + 1, MAX_LINES_PER_ROW - 1):
            if 1 < width <= line.count(dialect.separator) + 1 and strings[row].count(dialect.separator):
                return
            yield " " + line

    reader = csv.reader(
        (re.sub(f'" +(?={re.escape(dialect.separator)}|$)', '"', line) for line in iter_row_lines()),
        delimiter=dialect.separator,
        skipinitialspace=True,
        strict=True,
    )
    try:
        fields = next(reader, [])
    except csv.Error:
        return None, 1
    return (None, 1) if any(value.strip() for value in fields[width:]) else (fields, reader.line_num)


def _quote_field(value: str) -> str:
    return '"' + value.replace('"', '""') + '"' if value else ""
