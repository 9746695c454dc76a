"""Validation of raw rows into records and grid totals, independent of the source format."""

import math

import numpy as np
import polars as pl

from celltide.records import CALL, CHANNELS, DATA, DAY_S, MISSED, SLOT_S, SMS
from streams.sources.mapping import BYTES_PER_UNIT, SECONDS_PER_UNIT, FormatMapping, get_field_or_nulls
from streams.sources.parsed import BOTH, IN, OUT, ParsedBatch
from streams.sources.parsing import values
from streams.sources.parsing.raw_rows import RawRows, RowErrors
from streams.sources.parsing.text_views import to_mask
from streams.sources.parsing.timestamps import parse_timestamps, parse_zoned_timestamps
from streams.sources.parsing.values import ANONYMOUS, UNKNOWN_CODE, Vocabulary

RECORD_FIELDS = (
    "time",
    "kind",
    "caller",
    "callee",
    "duration",
    "direction",
    "cell",
    "callee_cell",
    "id",
    "part",
    "bytes",
)
TOTAL_FIELDS = ("area", *CHANNELS)

MAX_CLOCK_SKEW_S = 900
MAX_DURATION_S = DAY_S
WRAPPED_DURATION = 65_535  # -1 in a 16-bit counter; a wider counter's is over a day anyway
MAX_PART = 65_535
MAX_TOTAL = 1e15
MAX_SESSION_BYTES = 1e13

KIND_CODES = {"call": CALL, "sms": SMS, "missed": MISSED, "data": DATA, "voice": CALL, "text": SMS}
DIRECTION_CODES = {"": BOTH, "out": OUT, "in": IN, "outgoing": OUT, "incoming": IN}
_KIND_VOCABULARY, _DIRECTION_VOCABULARY = Vocabulary(KIND_CODES), Vocabulary(DIRECTION_CODES)

FieldColumns = dict[str, pl.Series]


def get_field_names(mapping: FormatMapping) -> tuple[str, ...]:
    """Return the fields of `mapping`. With an owner, owner and counterpart replace caller and callee."""
    has_owner = {"owner", "counterpart"} & {*mapping.columns, *mapping.constants}
    renamed = {"caller": "owner", "callee": "counterpart"} if has_owner else {}
    zone_fields = ["timezone"] if mapping.columns.get("timezone") else []
    return tuple(renamed.get(field, field) for field in (*RECORD_FIELDS, *TOTAL_FIELDS, *zone_fields))


def validate_rows(
    rows: RawRows, mapping: FormatMapping, country: str | None, now_s: float, empty_total: float | None = 0.0
) -> ParsedBatch:
    """Partition `rows`, mapped by `mapping`, into records, totals, rejections and skipped rows.

    A row with an area, and no kind or party, is a total. A channel is null if `rows` has no column for it,
    and `empty_total` where its value is empty. `country` normalizes phone numbers, and `now_s`, in epoch
    seconds, bounds the valid timestamps.
    """
    row_count, errors = rows.frame.height, rows.errors
    if not row_count:
        return ParsedBatch()
    fields = mapping.extract_fields(rows.frame, get_field_names(mapping))
    # A skipped row must be well-formed, but its values are not validated.
    is_skipped = fields["skip"].to_numpy() & (errors.codes == 0) if "skip" in fields else None
    if is_skipped is not None:
        errors.add(is_skipped, "skipped", "")
    timestamps = get_field_or_nulls(fields, "time", row_count)
    if "timezone" in fields:
        time = parse_zoned_timestamps(timestamps, fields["timezone"], mapping, errors)
    else:
        time = parse_timestamps(timestamps, mapping, errors)
    errors.add(time > now_s + MAX_CLOCK_SKEW_S, "future_time", "time is over 15 minutes ahead of the clock")
    has_valid_time = errors.codes == 0
    common_columns = {"position": pl.Series(rows.positions, dtype=pl.Int64), "time": pl.Series(time)}
    is_total = _is_total(fields, row_count)
    parsed = ParsedBatch()
    if not is_total.all():
        type_errors = RowErrors(row_count)
        records = pl.DataFrame(common_columns | _parse_records(fields, mapping, country, type_errors))
        errors.merge(type_errors, ~is_total)
        parsed.records = _filter_rows(records, ~is_total & (errors.codes == 0))
    if is_total.any():
        type_errors = RowErrors(row_count)
        totals = pl.DataFrame(
            common_columns | _parse_totals(fields, mapping, type_errors, empty_total)
        ).select(parsed.totals.columns)
        errors.merge(type_errors, is_total)
        parsed.totals = _split_into_slots(
            _filter_rows(totals, is_total & (errors.codes == 0)), mapping.span_minutes
        )
    if is_skipped is not None:
        errors.codes[is_skipped] = 0
        parsed.skipped = common_columns["position"].filter(is_skipped).to_frame("position")
    if errors.codes.any():
        parsed.rejected = rows.collect_rejections()
        parsed.rejected_times = pl.DataFrame(common_columns).filter(has_valid_time & (errors.codes > 0))
    return parsed


def _filter_rows(frame: pl.DataFrame, mask: np.ndarray) -> pl.DataFrame:
    return frame if mask.all() else frame.filter(mask)


def _is_total(fields: FieldColumns, row_count: int) -> np.ndarray:
    record_columns = [fields[name] for name in ("kind", "caller", "owner") if name in fields]
    if "area" not in fields or not record_columns:
        return np.full(row_count, "area" in fields)
    return np.all([fields["area"].is_not_null(), *(column.is_null() for column in record_columns)], axis=0)


def _parse_records(
    fields: FieldColumns, mapping: FormatMapping, country: str | None, errors: RowErrors
) -> FieldColumns:
    row_count = len(errors.codes)
    kind = _KIND_VOCABULARY.encode_column(get_field_or_nulls(fields, "kind", row_count))
    errors.add(
        kind == UNKNOWN_CODE,
        "bad_kind",
        "kind is not call, sms, missed or data; values.kind maps other words",
    )
    if "missed" in fields:
        kind = np.where((kind == CALL) & fields["missed"].to_numpy(), np.uint8(MISSED), kind)
    direction = (
        _DIRECTION_VOCABULARY.encode_column(fields["direction"])
        if "direction" in fields
        else np.zeros(row_count, np.uint8)
    )
    errors.add(
        direction == UNKNOWN_CODE,
        "bad_direction",
        "direction is not out, in or empty; values.direction maps other words",
    )
    caller, callee = _parse_caller_and_callee(fields, kind, direction, country, errors)
    return {
        "kind": pl.Series(kind),
        "direction": pl.Series(np.where((kind == DATA) & (direction == IN), np.uint8(OUT), direction)),
        "caller": caller,
        "callee": callee,
        "duration": pl.Series(_parse_durations(fields.get("duration"), kind == CALL, mapping, errors)),
        **{
            name: values.parse_ids(get_field_or_nulls(fields, name, row_count), errors)
            for name in ("cell", "callee_cell", "id")
        },
        "part": pl.Series(_parse_part_numbers(fields.get("part"), mapping, errors)),
        "bytes": pl.Series(_parse_volumes(fields.get("bytes"), kind == DATA, mapping, errors)),
    }


def _parse_caller_and_callee(
    fields: FieldColumns, kind: np.ndarray, direction: np.ndarray, country: str | None, errors: RowErrors
) -> tuple[pl.Series, pl.Series]:
    """Return caller and callee, null where withheld. Only an incoming record may have an empty caller."""
    row_count, is_data, incoming = len(kind), kind == DATA, direction == IN
    has_owner = "owner" in fields
    names = ("owner", "counterpart") if has_owner else ("caller", "callee")
    caller, callee = (
        values.parse_parties(get_field_or_nulls(fields, name, row_count), country, errors) for name in names
    )
    if has_owner:
        errors.add(
            (direction == BOTH) & ~is_data,
            "bad_direction",
            "direction is needed to tell whether the owner called",
        )
        swapped = pl.Series(incoming & ~is_data)
        caller, callee = callee.zip_with(swapped, caller), caller.zip_with(swapped, callee)
    no_caller, no_callee = to_mask(caller.is_null()), to_mask(callee.is_null())
    errors.add(no_caller & (is_data | ~incoming), "missing_party", "caller is empty")
    errors.add(no_callee & ~is_data, "missing_party", "callee is empty")
    nullify_caller = to_mask(caller.eq_missing(ANONYMOUS))
    nullify_callee = to_mask(callee.eq_missing(ANONYMOUS)) | (is_data & ~no_callee)
    errors.add(
        (no_caller | nullify_caller) & (no_callee | nullify_callee), "missing_party", "no party is known"
    )
    return _nullify_masked(caller, nullify_caller), _nullify_masked(callee, nullify_callee)


def _nullify_masked(party: pl.Series, mask: np.ndarray) -> pl.Series:
    return party.set(pl.Series(mask), None) if mask.any() else party


def _parse_durations(
    column: pl.Series | None, is_call: np.ndarray, mapping: FormatMapping, errors: RowErrors
) -> np.ndarray:
    if column is None:
        errors.add(is_call, "bad_duration", "a call has no duration; constants.duration = 0 stands in for it")
        return np.zeros(len(is_call), np.int32)
    unit_s, duration_errors = SECONDS_PER_UNIT[mapping.duration_unit], RowErrors(len(is_call))
    seconds = values.parse_numbers(column, mapping, duration_errors, unit_s)
    errors.merge(duration_errors, is_call)
    valid = (seconds >= 0) & (seconds <= MAX_DURATION_S / unit_s) & (seconds != WRAPPED_DURATION)
    detail = "a call's duration is not a length of time from zero to one day; `missed` maps a mark such as -1"
    errors.add(is_call & ~valid, "bad_duration", detail)
    return (np.where(is_call & valid, seconds, 0) * unit_s + 0.5).astype(np.int32)


def _parse_part_numbers(column: pl.Series | None, mapping: FormatMapping, errors: RowErrors) -> np.ndarray:
    if column is None or column.null_count() == len(column):
        return np.zeros(len(errors.codes), np.uint16)
    numbers = values.parse_numbers(column, mapping, errors)
    parts = np.where((numbers >= 0) & (numbers <= MAX_PART), numbers, 0).astype(np.uint16)
    errors.add(
        (parts != numbers) & ~np.isnan(numbers), "bad_part", f"part is not a whole number up to {MAX_PART:,}"
    )
    return parts


def _parse_volumes(
    columns: pl.Series | None, is_data: np.ndarray, mapping: FormatMapping, errors: RowErrors
) -> np.ndarray:
    """Return each data session's bytes: the sum of the struct `columns`, where an empty value is zero."""
    volumes = np.zeros(len(is_data), np.int64)
    if columns is None or not is_data.any():
        return volumes
    unit_bytes, volume_errors = BYTES_PER_UNIT[mapping.volume_unit], RowErrors(len(is_data))
    for column in columns.struct.unnest():
        amounts = values.parse_numbers(column.alias("bytes"), mapping, volume_errors)
        is_invalid = (amounts < 0) | (amounts > MAX_SESSION_BYTES / unit_bytes)
        volume_errors.add(is_invalid, "bad_bytes", "bytes is not a volume from zero to 10 TB")
        volumes += (np.where(is_data & (amounts > 0) & ~is_invalid, amounts, 0) * unit_bytes + 0.5).astype(
            np.int64
        )
    errors.merge(volume_errors, is_data)
    return volumes


def _parse_totals(
    fields: FieldColumns, mapping: FormatMapping, errors: RowErrors, empty_total: float | None
) -> FieldColumns:
    area = values.parse_ids(fields["area"], errors)
    errors.add(area.is_null(), "missing_area", "area is empty")
    totals = {"area": area}
    for channel in CHANNELS:
        if channel not in fields:
            totals[channel] = pl.repeat(None, len(area), dtype=pl.Float64, eager=True)
            continue
        amounts = values.parse_numbers(fields[channel], mapping, errors)
        errors.add(
            (amounts < 0) | (amounts > MAX_TOTAL), "bad_total", f"{channel} is not an amount of zero or more"
        )
        totals[channel] = pl.Series(amounts, dtype=pl.Float64).fill_nan(empty_total)
    return totals


def _split_into_slots(totals: pl.DataFrame, span_minutes: int | None) -> pl.DataFrame:
    """Divide totals that cover `span_minutes` evenly among their ten-minute slots."""
    if not span_minutes:
        return totals
    slots = pl.DataFrame({"offset_s": range(0, span_minutes * 60, math.gcd(span_minutes * 60, SLOT_S))})
    expanded = totals.join(slots, how="cross", maintain_order="left_right")
    return expanded.with_columns(pl.col("time") + pl.col("offset_s"), pl.col(CHANNELS) / len(slots)).drop(
        "offset_s"
    )
