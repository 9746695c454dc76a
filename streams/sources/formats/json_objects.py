"""JSON Lines parsing into text columns, shared by files and Kafka messages."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
import polars as pl

from streams.sources.formats.lines import NEWLINE, LineBuffer
from streams.sources.parsing.byte_scanning import find_all_bytes
from streams.sources.parsing.raw_rows import MAX_JSON_DEPTH, RawRows, RowErrors

# Above this share of lines that the flat parser declines, parsing the whole block again is cheaper.
MAX_FALLBACK_SHARE = 0.25
_INDEX_PATTERN = re.compile(r"\.(-?\d+)(?=\.|$)")
_STRING_PATTERN = r'"[^"\\\x00-\x1f]*"'
_SCALAR_PATTERN = rf"(?:{_STRING_PATTERN}|-?(?:0|[1-9][0-9]{{0,17}})(?:\.[0-9]+)?|null|true|false)"


def _build_object_pattern(value: str) -> str:
    member = f" *{_STRING_PATTERN} *: *{value} *"
    return rf"\{{{member}(?:,{member})*\}}"


# Matches only valid JSON, and nearly every real record. Other lines are checked with a full parser.
_SIMPLE_OBJECT_PATTERN = (
    rf"^{_build_object_pattern(f'(?:{_SCALAR_PATTERN}|{_build_object_pattern(_SCALAR_PATTERN)})')}[ \t\r]*$"
)


def read_rows(lines: LineBuffer, paths: Iterable[str], validate_first: bool = False) -> RawRows:
    """Parse `lines` into a text column for each of the dotted `paths`, in which a number indexes a list.

    `validate_first` skips the optimistic parse, which is wasted when malformed lines are likely.
    """
    paths = list(paths)
    indexed_paths = list(filter(_INDEX_PATTERN.search, paths))
    paths = [path for path in paths if path not in indexed_paths] or [
        path.split(".")[0] for path in paths[:1]
    ]
    schema, errors = _build_schema(paths), lines.find_errors()
    frame = _parse_flat_lines(lines, schema, errors)
    if frame is None:
        frame = _parse_any_lines(lines, schema, errors, validate_first)
    frame = flatten_structs(frame, paths)
    if indexed_paths:
        texts = _replace_inner_newlines(lines).decode_lines(errors)
        frame = frame.with_columns(_extract_indexed_path(texts, path).alias(path) for path in indexed_paths)
    return RawRows(frame, lines.get_line_numbers(), lines.get_raw_lines, errors)


def _parse_flat_lines(lines: LineBuffer, schema: dict[str, Any], errors: RowErrors) -> pl.DataFrame | None:
    """Parse `lines` if `schema` is flat and `parse_flat_objects` accepts nearly all, or else return None."""
    from streams.sources.formats.flat_json import parse_flat_objects

    if not schema or errors.codes.any() or any(dtype != pl.String for dtype in schema.values()):
        return None
    frame, is_accepted = parse_flat_objects(lines, list(schema))
    rows = np.flatnonzero(~is_accepted)
    if not len(rows):
        return frame
    if len(rows) > MAX_FALLBACK_SHARE * len(lines) or (lines.is_unterminated and not is_accepted[-1]):
        return None
    spans = zip(lines.bounds[rows].tolist(), lines.bounds[rows + 1].tolist(), strict=True)
    other_data = b"".join(lines.data[start:end] for start, end in spans)
    other_lines = LineBuffer(other_data, ends=np.cumsum(np.diff(lines.bounds)[rows]))
    other_frame = _parse_any_lines(other_lines, schema, other_errors := RowErrors(len(rows)), True)
    errors.merge_subset(other_errors, rows)
    indices = np.arange(len(lines), dtype=np.uint32)
    indices[rows] = len(lines) + np.arange(len(rows))
    return pl.concat([frame, other_frame], rechunk=True)[indices]


def _parse_any_lines(
    lines: LineBuffer, schema: dict[str, Any], errors: RowErrors, validate_first: bool
) -> pl.DataFrame:
    lines = _replace_inner_newlines(lines)
    frame = None if validate_first or errors.codes.any() else _parse_block(lines.data, len(lines), schema)
    if frame is None:
        frame = _parse_by_bisection(_replace_invalid_lines(lines, errors), schema, errors)
    return frame


def _replace_inner_newlines(lines: LineBuffer) -> LineBuffer:
    """Replace a message's inner newlines with tabs: both are JSON whitespace, and invalid in a string."""
    codes = np.frombuffer(lines.data, np.uint8)
    if len(indices := find_all_bytes(codes, NEWLINE)) == len(lines):
        return lines
    codes = codes.copy()
    codes[indices], codes[lines.bounds[1:] - 1] = ord("\t"), NEWLINE
    return LineBuffer(codes.tobytes(), ends=lines.bounds[1:])


def _extract_indexed_path(texts: pl.Series, path: str) -> pl.Series:
    """Read `path` through lists, else through keys that are numbers, else as one key, else without indices.

    Converters from XML, such as FreeSWITCH's, write a list of one element as that element.
    """
    keys, column = path.split("."), pl.repeat(None, len(texts), dtype=pl.String, eager=True)
    steps = [int(key) if re.fullmatch(r"-?\d+", key) else key for key in keys]
    for variant in (steps, keys, [path], [step for step in steps if step not in (0, -1)]):
        if column.has_nulls():
            query = "$" + "".join(f"[{orjson.dumps(step).decode()}]" for step in variant)
            column = column.fill_null(texts.str.json_path_match(query))
    return column


def sample_key_paths(lines: LineBuffer, max_lines: int = 1000) -> list[str]:
    """Return the dotted key paths used in the first `max_lines` of `lines`."""
    key_paths: dict[str, None] = {}
    for text in lines.get_raw_lines(np.arange(min(len(lines), max_lines))):
        key_paths |= dict.fromkeys(_iter_key_paths(_load_object(text) or {}))
    return list(key_paths)


def flatten_structs(frame: pl.DataFrame, paths: list[str]) -> pl.DataFrame:
    """Select the dotted `paths` of `frame` as flat columns. A literal dotted key takes precedence."""
    if not any("." in path for path in paths):
        return frame
    columns = []
    for path in paths:
        first, *inner = path.split(".")
        candidates = [frame[path]] if path in frame.columns else []
        if inner and isinstance(frame.schema.get(first), pl.Struct | pl.List):
            column = frame[first]
            for name in inner:
                is_list = isinstance(column.dtype, pl.List)
                column = (
                    column.list.get(int(name), null_on_oob=True) if is_list else column.struct.field(name)
                )
            candidates.append(column)
        columns.append(
            (candidates[0].fill_null(candidates[1]) if candidates[1:] else candidates[0]).alias(path)
        )
    return pl.DataFrame(columns)


def _iter_key_paths(value: dict[str, Any], depth: int = 8) -> Iterable[str]:
    for key, inner in value.items():
        if isinstance(inner, list) and inner:
            inner = {"0": inner[0]}
        if isinstance(inner, dict) and depth:
            yield from (f"{key}.{path}" for path in _iter_key_paths(inner, depth - 1))
        else:
            yield key


def _build_schema(paths: list[str], is_root: bool = True) -> dict[str, Any]:
    """Type every leaf as text, so that `7` and `"7"` are one id and a wrong type affects only its row."""
    schema: dict[str, Any] = {path: pl.String for path in paths if is_root or "." not in path}
    for parent in {path.split(".")[0] for path in paths if "." in path}:
        inner = [path.split(".", 1)[1] for path in paths if path.startswith(parent + ".")]
        schema[parent] = pl.Struct(_build_schema(inner, is_root=False))
    return schema


def _parse_block(
    data: bytes, line_count: int, schema: dict[str, Any], ignore_errors: bool = False
) -> pl.DataFrame | None:
    if not data.startswith((b"{", b" ")):  # Polars would decompress a block that starts like an archive
        return None
    try:
        frame = pl.read_ndjson(data, schema=schema, ignore_errors=ignore_errors)
    except pl.exceptions.PolarsError:
        return None
    return frame.rechunk() if frame.height == line_count else None


def _load_object(text: bytes) -> dict[str, Any] | None:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None


def _replace_invalid_lines(lines: LineBuffer, errors: RowErrors) -> LineBuffer:
    """Return `lines` with each blank or malformed line replaced by an empty object."""
    is_simple = lines.decode_lines(errors).str.contains(_SIMPLE_OBJECT_PATTERN).to_numpy()
    rows = np.flatnonzero(~is_simple | (errors.codes > 0))
    texts = [text.strip() for text in lines.get_raw_lines(rows)]
    valid = [
        not errors.codes[row] and _load_object(text) is not None
        for row, text in zip(rows, texts, strict=True)
    ]
    is_malformed = np.zeros(len(lines), bool)
    is_malformed[rows] = [bool(text) and not is_valid for text, is_valid in zip(texts, valid, strict=True)]
    if lines.is_unterminated and is_malformed[-1]:
        lines.reject_last_line(errors, "the file ends in the middle of a row")
    _reject_invalid_json(errors, is_malformed)
    return LineBuffer(
        lines.replace_lines(
            rows, [text if is_valid else b"{}" for text, is_valid in zip(texts, valid, strict=True)]
        ),
        0,
    )


def _parse_by_bisection(lines: LineBuffer, schema: dict[str, Any], errors: RowErrors) -> pl.DataFrame:
    """Parse `lines`, bisecting to isolate any line that orjson accepts and Polars rejects."""
    frame = _parse_block(lines.data, len(lines), schema, ignore_errors=True)
    if frame is not None:
        return frame
    if len(lines) == 1:
        _reject_invalid_json(errors, np.arange(len(errors.codes)) == lines.first_line_number)
        return pl.DataFrame(schema=schema).clear(1)
    halves = lines.slice(0, len(lines) // 2), lines.slice(len(lines) // 2, len(lines))
    return pl.concat([_parse_by_bisection(half, schema, errors) for half in halves])


def _reject_invalid_json(errors: RowErrors, rows: np.ndarray) -> None:
    errors.add(rows, "bad_json", f"not one JSON object, nested at most {MAX_JSON_DEPTH:,} deep")
