"""Parsers for ids, parties, enumerations and numbers, each with a fast path for canonical columns."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import polars as pl

from celltide.privacy.identifiers import (
    WITHHELD_NUMBER_PATTERN,
    WITHHELD_NUMBERS,
    is_withheld,
    normalize_identifier,
)
from celltide.records import DAY_S
from streams.sources.factorization import factorize_column
from streams.sources.mapping import FormatMapping
from streams.sources.parsing.raw_rows import MAX_ID_BYTES, RowErrors, map_unique_values
from streams.sources.parsing.text_views import find_unusual_ids, find_words
from streams.sources.parsing.timestamps import reject_rounded_numbers

ANONYMOUS = "anonymous"
UNKNOWN_CODE = 255  # the code of a word that is not in the vocabulary

_NULL_PATTERN = r"(?i)^(?:|null|none|nan|n/a|#n/a|(?-i:NA)|\\N|-)$"
_CANONICAL_PATTERN = r"^\+?[0A-Za-z_:-]*[1-9][0-9A-Za-z_:-]*$"
_CANONICAL_WITH_COUNTRY_PATTERN = r"^(?:\+[1-9][0-9]*|[0-9_:-]*[A-Za-z][0A-Za-z_:-]*[1-9][0-9A-Za-z_:-]*)$"
_MAYBE_WITHHELD_PATTERN = rf"^(?:(?:{WITHHELD_NUMBER_PATTERN})$|(?i-u:sips?|tel):)"
_INVALID_ID_PATTERN = r"^[{\[]|^(?:true|false)$|[\x00-\x1f]"
_AMBIGUOUS_NUMBER_PATTERN = r"^\s*[1-9][0-9]{0,2}[.,][0-9]{3}\s*$"
_DURATION_PATTERN = r"^(?:([0-9]{1,4}) days?,? )?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:[.,][0-9]+)?)$"


def clean_text(column: pl.Series) -> pl.Series:
    """Return `column` as stripped text, with null markers converted to null.

    >>> clean_text(pl.Series([" C1 ", "n/a"])).to_list()
    ['C1', None]
    """
    text = column.cast(pl.String).str.strip_chars()
    return text.set(text.str.contains(_NULL_PATTERN).fill_null(False), None)


def parse_ids(column: pl.Series, errors: RowErrors) -> pl.Series:
    """Return the cell, area or record ids in `column` as text, and record invalid ones in `errors`."""
    return _normalize_noncanonical(column.cast(pl.String), _CANONICAL_PATTERN, _normalize_ids, errors)


def _normalize_ids(column: pl.Series, errors: RowErrors) -> pl.Series:
    return _validate_ids(column, errors).str.replace(r"^([0-9]+)\.0$", "$1")


def parse_parties(column: pl.Series, country: str | None, errors: RowErrors) -> pl.Series:
    """Normalize the subscriber ids in `column` for `country`, and record invalid ones in `errors`.

    A withheld number becomes ANONYMOUS.
    """

    def normalize(noncanonical: pl.Series, value_errors: RowErrors) -> pl.Series:
        identifiers = _validate_ids(noncanonical, value_errors).str.head(MAX_ID_BYTES).to_list()
        return pl.Series(
            noncanonical.name,
            [identifier and _normalize_party(identifier, country) for identifier in identifiers],
            pl.String,
        )

    return _normalize_noncanonical(
        column.cast(pl.String),
        _CANONICAL_WITH_COUNTRY_PATTERN if country else _CANONICAL_PATTERN,
        normalize,
        errors,
        _MAYBE_WITHHELD_PATTERN,
    )


@lru_cache(maxsize=1 << 22)
def _normalize_party(identifier: str, country: str | None) -> str:
    return ANONYMOUS if is_withheld(identifier) else normalize_identifier(identifier, country)


def _normalize_noncanonical(
    column: pl.Series,
    canonical_pattern: str,
    normalize: Callable[[pl.Series, RowErrors], pl.Series],
    errors: RowErrors,
    excluded_pattern: str | None = None,
) -> pl.Series:
    """Apply `normalize` to the distinct values that fail `canonical_pattern` or match `excluded_pattern`."""
    if column.null_count() == len(column):
        return column
    # Every usual id is canonical, and scanning for them costs a fraction of the regular expressions.
    is_noncanonical = find_unusual_ids(
        column,
        canonical_pattern == _CANONICAL_WITH_COUNTRY_PATTERN,
        WITHHELD_NUMBERS if excluded_pattern else (),
    )
    if len(rows := np.flatnonzero(is_noncanonical)):
        mismatch = _build_mismatch_expr(canonical_pattern, excluded_pattern)
        is_noncanonical[rows] = column[rows].to_frame().select(mismatch).to_series().to_numpy()
    if not len(rows := np.flatnonzero(is_noncanonical)):
        return column
    normalized = map_unique_values(normalize, column[rows], row_errors := RowErrors(len(rows)))
    errors.merge_subset(row_errors, rows)
    return column.clone().scatter(rows, normalized)


@cache
def _build_mismatch_expr(pattern: str, excluded_pattern: str | None) -> pl.Expr:
    text = pl.first().str
    is_mismatch = ~text.contains(pattern) | (text.len_bytes() > MAX_ID_BYTES)
    return (is_mismatch | text.contains(excluded_pattern) if excluded_pattern else is_mismatch).fill_null(
        False
    )


def _validate_ids(column: pl.Series, errors: RowErrors) -> pl.Series:
    column = clean_text(column).str.normalize("NFC")
    errors.add(
        column.str.len_bytes() > MAX_ID_BYTES,
        "too_long",
        f"{column.name} may have at most {MAX_ID_BYTES} bytes",
    )
    errors.add(
        column.str.contains(_INVALID_ID_PATTERN),
        "bad_id",
        f"{column.name} is not plain text or a whole number",
    )
    reject_rounded_numbers(column, errors)
    return column


class Vocabulary:
    """A mapping from words to uint8 codes. An empty value has the code of "", if there is one."""

    def __init__(self, codes: dict[str, int]) -> None:
        self._words = pl.Series(list(codes))
        self._lookup, self._empty_code = codes, codes.get("", UNKNOWN_CODE)
        self._codes = np.array([*codes.values(), self._empty_code, UNKNOWN_CODE], np.uint8)

    def encode_column(self, column: pl.Series) -> np.ndarray:
        """Return the codes of `column`, of shape (rows,), with UNKNOWN_CODE for unknown words."""
        if column.null_count() == len(column):
            return np.full(len(column), self._empty_code, np.uint8)
        column = column.cast(pl.String)
        indices = find_words(column, self._words)
        codes, is_unmatched = self._codes.take(indices), indices > len(self._words)
        if is_unmatched.any():
            values, index = factorize_column(column.filter(is_unmatched))
            value_codes = [
                self._lookup.get(word, UNKNOWN_CODE)
                for word in clean_text(values).str.to_lowercase().fill_null("")
            ]
            codes[is_unmatched] = np.array(value_codes, np.uint8)[index]
        return codes


def parse_numbers(
    column: pl.Series, mapping: FormatMapping, errors: RowErrors, clock_unit_s: float | None = None
) -> np.ndarray:
    """Parse `column` into floats of shape (rows,), with NaN for an empty value and -inf for an invalid one.

    `mapping` supplies the decimal separator, and ambiguous values are recorded in `errors`. If `clock_unit_s`
    is set, HH:MM:SS values are also accepted, and converted to units of that many seconds.
    """
    if clock_unit_s and column.dtype.base_type() in (pl.Duration, pl.Time):
        return column.cast(pl.Duration("us")).to_physical().to_numpy() / 1e6 / clock_unit_s
    if not column.dtype.is_numeric():
        column = column.cast(pl.String)
    numbers = column.cast(pl.Float64, strict=False)
    points_are_decimal = mapping.decimal == "." or (mapping.decimal is None and mapping.separator != ";")
    if column.dtype != pl.String or (numbers.null_count() == column.null_count() and points_are_decimal):
        return numbers.to_numpy()
    return map_unique_values(
        lambda values, value_errors: _parse_formatted_numbers(values, mapping, value_errors, clock_unit_s),
        column,
        errors,
    )


def _parse_formatted_numbers(
    column: pl.Series, mapping: FormatMapping, errors: RowErrors, clock_unit_s: float | None
) -> np.ndarray:
    text = clean_text(column)
    if mapping.decimal is None:
        errors.add(
            text.str.contains(_AMBIGUOUS_NUMBER_PATTERN)
            & text.str.contains(_get_ambiguous_separators(mapping.separator)),
            "ambiguous_number",
            f"{column.name} has a mark that could be for decimals or for thousands; set --decimal ',' or '.'",
        )
    numbers = (
        _strip_thousands_separators(text, mapping.decimal)
        .str.replace(",", ".", literal=True)
        .cast(pl.Float64, strict=False)
    )
    if clock_unit_s and numbers.null_count() > text.null_count():
        days, hours, minutes, seconds = (
            part.str.replace(",", ".").cast(pl.Float64)
            for part in text.str.extract_groups(_DURATION_PATTERN).struct.unnest()
        )
        numbers = numbers.fill_null(
            (days.fill_null(0) * DAY_S + hours * 3600 + minutes * 60 + seconds) / clock_unit_s
        )
    return np.where((numbers.is_null() & text.is_not_null()).to_numpy(), -np.inf, numbers.to_numpy())


def _strip_thousands_separators(text: pl.Series, decimal: str | None) -> pl.Series:
    """Remove digit group separators, which depend on the `decimal` separator."""
    separators = r"[ '’\u00a0\u202f" + {".": ",", ",": ".", None: ""}[decimal] + "]"
    has_digit_groups = text.str.contains(
        f"^[1-9][0-9]{{0,2}}(?:{separators}[0-9]{{3}})+(?:[.,][0-9]+)?$"
    ).fill_null(False)
    return (
        text.str.replace_all(separators, "").zip_with(has_digit_groups, text)
        if has_digit_groups.any()
        else text
    )


def _get_ambiguous_separators(separator: str | None) -> str:
    """A point is a decimal separator, unless a semicolon `separator` suggests a continental locale."""
    return "[.,]" if separator == ";" else ","


def infer_decimal_separator(columns: list[pl.Series], separator: str | None) -> str | None:
    """Return the decimal separator on which all unambiguous values in `columns` agree, or None.

    `separator` is the file's field separator.
    """
    if not any(column.str.contains(_get_ambiguous_separators(separator)).any() for column in columns):
        return None
    text = pl.concat([column.alias("") for column in columns])
    unambiguous = text.filter(
        ~text.str.contains(_AMBIGUOUS_NUMBER_PATTERN)
        & ~text.str.contains(r",[0-9]{3},[0-9]+$|\.[0-9]{3}\.[0-9]+$")
    )
    separators = unambiguous.str.extract(r"^\s*-?[0-9][0-9., ]*?([.,])[0-9]+\s*$").drop_nulls().unique()
    return separators.item() if len(separators) == 1 else None
