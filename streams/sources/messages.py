"""Decoding and encoding of JSON Kafka messages, with the same mapping and validation as files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from celltide.records import CALL, DATA, KINDS
from celltide.settings import Settings
from streams.sources.formats import json_objects
from streams.sources.formats.lines import LineBuffer
from streams.sources.mapping import resolve_mapping
from streams.sources.parsed import DIRECTIONS, ParsedBatch
from streams.sources.parsing.raw_rows import RawRows
from streams.sources.parsing.validation import TOTAL_FIELDS, get_field_names, validate_rows
from streams.sources.parsing.values import ANONYMOUS


class MessageDecoder:
    """Decodes message batches. A message's result is independent of the other messages in its batch."""

    def __init__(self, settings: Settings) -> None:
        self._mapping = resolve_mapping(settings)
        self._country = settings.country
        fields = get_field_names(self._mapping)
        self.columns = self._mapping.list_source_columns(fields)
        # A column costs time even when empty, so those of grid totals are parsed only after the first total.
        total_columns = {name for field in TOTAL_FIELDS for name in self._mapping.get_source_columns(field)}
        record_columns = {
            name
            for field in fields
            if field not in TOTAL_FIELDS
            for name in self._mapping.get_source_columns(field)
        }
        has_native_area = self._mapping.get_source_columns("area") == ["area"]
        self._paths = [
            name for name in self.columns if not has_native_area or name not in total_columns - record_columns
        ]
        self._had_errors = False
        keys = sorted({key for column in self.columns for key in column.split(".")})
        alternatives = "|".join(map(re.escape, keys))
        self._miscased_key_pattern = re.compile(
            rf'"(?!(?:{alternatives})")(?i:({alternatives}))"\s*:'.encode()
        )
        self._keys_by_lower_case = {key.encode().lower(): key for key in keys}

    def decode(self, values: Sequence[bytes | None], positions: np.ndarray, now_s: float) -> ParsedBatch:
        """Decode each of `values` into a record, a total or a rejection.

        `positions`, of shape (messages,), identifies each message. `now_s` is the wall clock in epoch
        seconds.
        """
        payloads = [value or b"" for value in values]
        ends = np.cumsum(np.fromiter(map(len, payloads), np.int64, len(payloads)) + 1)
        return self.decode_lines(b"\n".join([*payloads, b""]), ends, positions, now_s)

    def decode_lines(self, data: Any, ends: np.ndarray, positions: np.ndarray, now_s: float) -> ParsedBatch:
        """Decode the newline-terminated messages in the buffer `data`.

        `ends`, of shape (messages,), holds the byte offset after each terminator. `positions` and `now_s` are
        as in `decode`.
        """
        if not len(ends):
            return ParsedBatch()
        lines = LineBuffer(bytes(data), ends=ends)
        rows = json_objects.read_rows(lines, self._paths, self._had_errors)
        rows.errors.add(np.diff(lines.bounds) == 1, "bad_json", "the message is empty")
        self._had_errors = bool(rows.errors.codes.any())
        if self._paths != self.columns and self._may_contain_totals(rows, lines):
            self._paths = self.columns
            return self.decode_lines(data, ends, positions, now_s)
        parsed = self.validate_rows(
            replace(rows, positions=positions, get_raw_lines=lines.get_raw_lines), now_s
        )
        if parsed.rejected.height:
            hints = pl.Series(map(self._describe_miscased_key, parsed.rejected["text"]), dtype=pl.String)
            parsed.rejected = parsed.rejected.with_columns(pl.col("detail") + hints)
        return parsed

    def validate_rows(self, rows: RawRows, now_s: float) -> ParsedBatch:
        """Map and validate already parsed `rows`, against the wall clock `now_s` in epoch seconds."""
        return validate_rows(rows, self._mapping, self._country, now_s, empty_total=None)

    def _describe_miscased_key(self, message: bytes) -> str:
        """Return a suffix for the detail of the rejected `message`, or "" if its keys have the right case."""
        if not (match := self._miscased_key_pattern.search(message)):
            return ""
        expected_key = self._keys_by_lower_case[match[1].lower()]
        return f'; keys are case-sensitive, and the message has "{match[1].decode()}" for "{expected_key}"'

    def _may_contain_totals(self, rows: RawRows, lines: LineBuffer) -> bool:
        return (
            any(rows.frame[name].null_count() for name in self._mapping.get_source_columns("kind"))
            and b'"area"' in lines.data
        )


def encode_messages(parsed: ParsedBatch, part_name: str = "") -> list[bytes]:
    """Encode `parsed` as native JSON messages: the records in order, then the totals.

    Identical totals messages count once, so each carries its `row`: the file's `part_name` within its data
    set, and the line. Two countries' rows with equal values then both count.
    """
    kind = pl.col("kind")
    records = parsed.records.select(
        "time",
        kind.replace_strict(dict(enumerate(KINDS)), return_dtype=pl.String),
        pl.col("caller").fill_null(ANONYMOUS),
        pl.when(kind != DATA).then(pl.col("callee").fill_null(ANONYMOUS)),
        pl.when(kind == CALL).then("duration"),
        pl.col("direction").replace_strict(dict(enumerate(DIRECTIONS)), return_dtype=pl.String),
        "cell",
        "callee_cell",
        "id",
        pl.when(pl.col("part") > 0).then("part"),
        pl.when(pl.col("bytes") > 0).then("bytes"),
    )
    totals = parsed.totals.with_columns(row=pl.format("{}:{}", pl.lit(part_name), "position")).drop(
        "position"
    )
    return [message for frame in (records, totals) for message in _encode_frame(frame)]


def _encode_frame(frame: pl.DataFrame) -> list[bytes]:
    non_null_columns = [column.name for column in frame if column.null_count() < frame.height]
    return frame.select(non_null_columns).write_ndjson().encode().splitlines()
