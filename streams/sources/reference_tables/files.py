"""Reading of reference tables, with the same mappings and value parsers as records."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from celltide.errors import CelltideError, InvalidInputError
from celltide.settings import Settings
from streams.sources.files import check_rejection_rate, count_rejection_causes, infer_locale_settings
from streams.sources.formats.tabular import TableReader
from streams.sources.mapping import FormatMapping, get_field_or_nulls, resolve_mapping
from streams.sources.parsing import timestamps, values
from streams.sources.parsing.raw_rows import RawRows, RowErrors
from streams.sources.parsing.validation import get_field_names
from streams.sources.reference_tables.footers import NOT_DATA_REASON, drop_footer, reject_non_data_rows
from streams.sources.reference_tables.schemas import TABLE_SCHEMAS, TableSchema
from streams.sources.reference_tables.validation_report import ValidationReport

_GENDERS = values.Vocabulary(
    dict.fromkeys(("female", "f", "woman"), 0)
    | dict.fromkeys(("male", "m", "man"), 1)
    | dict.fromkeys(
        ("", "unknown", "u", "other", "x", "non-binary", "nonbinary", "diverse", "divers", "d"), 2
    )
)
# A cell's id is unique only within these: each is the first of its names that a file has.
_CELL_SCOPE_COLUMNS = (("mcc",), ("net", "mnc"), ("lac", "tac", "area"))
_FLAGS = values.Vocabulary(
    dict.fromkeys(("", "false", "f", "no", "n", "0", "0.0"), 0)
    | dict.fromkeys(("true", "t", "yes", "y", "x", "1", "1.0"), 1)
)


def read_reference_table(
    name: str,
    paths: list[Path],
    settings: Settings,
    resolve_aliases: Callable[[pl.Series], pl.Series] = lambda ids: ids,
) -> tuple[pl.DataFrame, ValidationReport]:
    """Read the table `name` from `paths`, in the format that `settings` names.

    Return the table, not yet pseudonymised, and its validation report. `resolve_aliases` maps subscribers'
    normalized ids to their canonical ones.
    """
    schema, report = TABLE_SCHEMAS[name], ValidationReport(settings.timezone)
    party_columns = [column for column, column_type in schema.columns.items() if column_type == "party"]
    batches: list[pl.DataFrame] = []
    for path in paths:
        for batch in _read_data_rows(schema, path, settings, report):
            batches.append(batch.with_columns(resolve_aliases(batch[column]) for column in party_columns))
            # Summing only when as much has been added as is held keeps the total cost linear.
            if schema.sum_by and sum(map(len, batches)) >= 2 * len(batches[0]):
                batches = [_sum_batches(batches, schema)]
    source_names = ", ".join(map(str, paths))
    if not report.row_count:
        raise InvalidInputError(f"{source_names} has no rows, so the {name} table was left as it is.")
    try:
        table = schema.validate(
            _sum_batches(batches, schema) if schema.sum_by else pl.concat(batches), report
        )
    except CelltideError as error:
        raise InvalidInputError(f"{source_names}: {error}") from None
    check_rejection_rate(source_names, _count_data_rejections(pl.concat(report.rejections)), report.row_count)
    return table.select(*schema.columns), report


def _count_data_rejections(rejected: pl.DataFrame) -> pl.DataFrame:
    """Count rejection causes, excluding non-data rows, which do not indicate a parsing failure."""
    return count_rejection_causes(rejected.filter(pl.col("reason") != NOT_DATA_REASON))


def _sum_batches(batches: list[pl.DataFrame], schema: TableSchema) -> pl.DataFrame:
    return pl.concat(batches, how="diagonal").group_by(schema.sum_by).sum().sort(schema.sum_by)


def _read_data_rows(
    schema: TableSchema, path: Path, settings: Settings, report: ValidationReport
) -> Iterator[pl.DataFrame]:
    """Yield valid rows. A subscriber table is one batch, since footer detection compares all its ids."""
    batches = _read_batches(schema, path, settings, report)
    if "subscriber" not in schema.columns:
        yield from batches
    elif all_batches := list(batches):
        yield drop_footer(pl.concat(all_batches), report)


def _read_batches(
    schema: TableSchema, path: Path, settings: Settings, report: ValidationReport
) -> Iterator[pl.DataFrame]:
    mapping, fields = resolve_mapping(settings).bind_file_name(path), tuple(schema.columns)
    aliases = [alias for names in schema.aliases.values() for alias in names]
    table = TableReader(
        path,
        mapping,
        list(dict.fromkeys([*mapping.list_source_columns(fields, get_field_names(mapping)), *aliases])),
        sum(_CELL_SCOPE_COLUMNS, ()) if "cell" in fields else (),
    )
    scope_columns = [
        name for names in _CELL_SCOPE_COLUMNS for name in [*filter(table.has_columns, names)][:1]
    ]
    has_scope = "cell" in fields and "cell" not in mapping.columns and scope_columns not in ([], ["area"])
    mapping = _resolve_column_aliases(schema, table, mapping)

    def get_fields_of_type(*types: str) -> tuple[str, ...]:
        return tuple(name for name in fields if schema.columns[name].rstrip("?") in types)

    for index, rows in enumerate(table):
        data = replace(rows, frame=rows.frame.filter(~reject_non_data_rows(schema, rows, mapping)))
        if index == 0:
            mapping = infer_locale_settings(
                mapping,
                table,
                data,
                get_fields_of_type("date", "time"),
                get_fields_of_type("number", "degrees", "reading"),
            )
        typed, dropped_values = _parse_columns(schema, rows, mapping, settings.country)
        if has_scope:
            scope = rows.frame.select(
                pl.concat_str(pl.col(scope_columns).cast(pl.String).str.strip_chars(), separator=" ")
            )
            typed = typed.with_columns(scope=scope.to_series())
        elif "cell" in fields:
            typed = typed.with_columns(scope=pl.lit(None, pl.String))
        rejected = rows.collect_rejections().drop("text")
        if index == 0:
            check_rejection_rate(path, _count_data_rejections(rejected), data.frame.height)
            for dropped in dropped_values:
                check_rejection_rate(path, count_rejection_causes(dropped), data.frame.height)
        report.warnings += dropped_values
        report.row_count += data.frame.height
        report.rejections.append(rejected)
        yield typed.filter(rows.errors.codes == 0)


def _resolve_column_aliases(schema: TableSchema, table: TableReader, mapping: FormatMapping) -> FormatMapping:
    """Return `mapping` with aliases for absent columns. Raise if a required column is still absent."""

    def has_field(field: str) -> bool:
        return table.has_columns(*mapping.get_source_columns(field))

    for field, aliases in schema.aliases.items():
        present = [alias for alias in aliases if table.has_columns(alias)]
        if present and not has_field(field) and field not in mapping.columns:
            mapping = mapping.model_copy(update={"columns": mapping.columns | {field: present[0]}})
    required_fields = [
        name
        for name, column_type in schema.columns.items()
        if not column_type.endswith("?") or name in mapping.columns
    ]
    missing = [
        name
        for field in required_fields
        if not has_field(field)
        for name in mapping.get_source_columns(field)
    ]
    if schema.required_any_of and not any(map(has_field, schema.required_any_of)):
        missing.append(" or ".join(schema.required_any_of))
    if missing and table.file_format != "empty":
        raise InvalidInputError(
            f"{table.path} has no column {', '.join(missing)}. Rename its columns, or map them under "
            "[formats.NAME] in the settings file and pass --format NAME."
            + (
                ""
                if table.has_header
                else " It has no header: list one under `header`, or use --format opencellid."
            )
        )
    return mapping


def _parse_columns(
    schema: TableSchema, rows: RawRows, mapping: FormatMapping, country: str | None
) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    """Return the typed columns of `rows`, and the errors of the values that were dropped, by column."""
    dropped_values = []
    fields = mapping.extract_fields(rows.frame, tuple(schema.columns))
    columns = {"position": pl.Series(rows.positions, dtype=pl.Int64)}
    for name, column_type in schema.columns.items():
        column = get_field_or_nulls(fields, name, rows.frame.height)
        if column_type == "party":
            columns[name] = values.parse_parties(column, country, rows.errors).replace(values.ANONYMOUS, None)
        elif name in schema.independent_columns:
            errors = RowErrors(len(column))
            parsed = _COLUMN_PARSERS[column_type.rstrip("?")](column, mapping, errors)
            errors.codes[rows.errors.codes > 0] = 0
            columns[name] = parsed.scatter(np.flatnonzero(errors.codes), None)
            dropped_values.append(replace(rows, errors=errors).collect_rejections().drop("text"))
        else:
            columns[name] = _COLUMN_PARSERS[column_type.rstrip("?")](column, mapping, rows.errors)
        if not column_type.endswith("?"):
            rows.errors.add(columns[name].is_null(), "missing_value", f"{name} is empty")
    return pl.DataFrame(columns), dropped_values


def _parse_number_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    numbers = values.parse_numbers(column, mapping, errors)
    errors.add(np.isinf(numbers), "bad_value", f"{column.name} is not a number")
    return pl.Series(numbers, dtype=pl.Float64).fill_nan(None)


def _parse_degrees_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    """Parse degrees. They are below 1,000, so a comma is always a decimal separator."""
    text = column.cast(pl.String).str.replace(",", ".", literal=True)
    return _parse_number_column(text, mapping.model_copy(update={"decimal": "."}), errors)


def _parse_measurement_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    """Return a measurement or a category as text, with a decimal point in numbers."""
    numbers = pl.Series(values.parse_numbers(column, mapping, errors), dtype=pl.Float64)
    return numbers.cast(pl.String).zip_with(numbers.is_finite(), values.clean_text(column))


def _parse_date_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    text = values.clean_text(column)
    dates = timestamps.parse_dates(text, mapping, errors)
    errors.add(
        dates.is_null() & text.is_not_null(),
        "bad_value",
        f"{column.name} is not a date; time_origin and time_unit read serial dates",
    )
    return dates


def _parse_time_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    return pl.Series(timestamps.parse_timestamps(column, mapping, errors))


def _parse_gender_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    codes = _GENDERS.encode_column(column)
    errors.add(
        codes == values.UNKNOWN_CODE,
        "bad_value",
        "gender is not female or male; values.gender maps other words",
    )
    return pl.Series(["female", "male", None]).gather(np.minimum(codes, 2))


def _parse_flag_column(column: pl.Series, mapping: FormatMapping, errors: RowErrors) -> pl.Series:
    """Parse Booleans: empty is false, and an unrecognized value is null."""
    return pl.Series([False, True, None]).gather(np.minimum(_FLAGS.encode_column(column), 2))


_COLUMN_PARSERS: dict[str, Callable[[pl.Series, FormatMapping, RowErrors], pl.Series]] = {
    "name": lambda column, _, errors: values.parse_ids(column, errors),
    "word": lambda column, _, errors: values.parse_ids(column, errors).str.to_lowercase(),
    "number": _parse_number_column,
    "degrees": _parse_degrees_column,
    "reading": _parse_measurement_column,
    "date": _parse_date_column,
    "time": _parse_time_column,
    "gender": _parse_gender_column,
    "flag": _parse_flag_column,
}
