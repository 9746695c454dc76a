"""The schemas and table-level validators of the reference tables that `celltide load` accepts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date

import polars as pl

from celltide.layout.demographics import CLASSES
from streams.sources.reference_tables.geo_validation import validate_cells, validate_points
from streams.sources.reference_tables.validation_report import ValidationReport

VALID_AGE_RANGE = (5, 110)  # anything outside is a form's placeholder, such as 0 or 120
# `azimuth` is in degrees clockwise from north, in [0, 360), and null for an omnidirectional cell.
# A capacity is the load that a cell can carry in one slot, or in a second for `capacity_mbps`.
CAPACITY_COLUMNS = ("capacity", "capacity_events", "capacity_bytes", "capacity_mbps")
SECTOR_COLUMNS = {"site": "name?", "azimuth": "degrees?"} | dict.fromkeys(CAPACITY_COLUMNS, "number?")


@dataclass(frozen=True)
class TableSchema:
    """Column types, as parsed in `files.py`. A type that ends in "?" is nullable and optional."""

    columns: dict[str, str]
    validate: Callable[[pl.DataFrame, ValidationReport], pl.DataFrame] = lambda table, report: table
    required_any_of: tuple[str, ...] = ()  # the file must have at least one of these optional columns
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    sum_by: tuple[str, ...] = ()  # rows are added up as they are read, so the file may exceed memory
    independent_columns: tuple[str, ...] = ()  # an invalid value in these is dropped, and its row retained


def _validate_cells(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    """Nullify an invalid azimuth or capacity, and retain the cell's position."""
    table = report.nullify_values(
        table, "azimuth", ~pl.col("azimuth").is_between(0, 360), "azimuth is not from 0 to 360 degrees"
    )
    for name in CAPACITY_COLUMNS:
        table = report.nullify_values(table, name, pl.col(name) <= 0, f"{name} is not above zero")
    return validate_cells(table.with_columns(pl.col("azimuth") % 360), report)


def _validate_labels(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    """Nullify out-of-range or conflicting labels, and retain the subscriber's other labels."""
    age_from_birth_date = (pl.lit(date.today()) - pl.col("birth_date")).dt.total_days() / 365.25
    for name, age in (("age", pl.col("age")), ("birth_date", age_from_birth_date)):
        table = report.nullify_values(
            table,
            name,
            ~age.is_between(*VALID_AGE_RANGE),
            f"{name} gives an age outside {VALID_AGE_RANGE[0]} to {VALID_AGE_RANGE[1]}",
        )
    for name in ("age", "birth_date", "gender"):
        has_conflict = pl.col(name).min().over("subscriber") != pl.col(name).max().over("subscriber")
        table = report.nullify_values(
            table, name, has_conflict, f"{name} differs between rows for one subscriber"
        )
    labels = pl.col("age", "birth_date", "gender")
    return table.filter(pl.any_horizontal(labels.is_not_null())).group_by("subscriber").agg(labels.max())


def _validate_ratings(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    table = report.reject_rows(table, ~pl.col("score").is_between(1, 10), "score is not from 1 to 10")
    table = report.reject_rows(
        table, pl.col("subscriber") == pl.col("contact"), "a subscriber rates themselves"
    )
    return table.group_by("subscriber", "contact").agg(pl.col("score").mean())


def _validate_customers(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    """A subscriber is opted out if any of their rows is true or unrecognized."""
    report.add_warning(
        table, pl.col("opted_out").is_null(), "opted_out is not yes or no, so it counts as yes"
    )
    return table.group_by("subscriber").agg(pl.col("opted_out").fill_null(True).any())


def _validate_shares(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    return report.reject_rows(table, pl.col("share") < 0, "share is negative")


def _validate_homes(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    return report.reject_rows(
        table, ~pl.col("subscriber").is_first_distinct(), "the subscriber has an earlier row"
    )


def _validate_survey(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    from streams.sources.reference_tables.survey import validate_survey

    return validate_survey(table, report)


def _validate_pyramid(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    unknown = ~pl.col("age_group").is_in(CLASSES["age"]).fill_null(True)
    return _validate_shares(
        report.reject_rows(table, unknown, f"age_group is not one of {', '.join(CLASSES['age'])}"), report
    )


def _validate_events(table: pl.DataFrame, report: ValidationReport) -> pl.DataFrame:
    table = report.reject_rows(
        table, pl.col("end") <= pl.col("start"), "end is not after start; the end itself is excluded"
    )
    has_position = pl.col("latitude").is_not_null()
    table = report.reject_rows(
        table, has_position != pl.col("longitude").is_not_null(), "a position needs latitude and longitude"
    )
    located_rows = validate_points(table.filter(has_position), report)
    return pl.concat([table.remove(has_position), located_rows]).sort("start", "position")


_POINT_COLUMNS = {"latitude": "degrees", "longitude": "degrees"}
_POINT_ALIASES: dict[str, tuple[str, ...]] = {"latitude": ("lat",), "longitude": ("lon", "lng", "long")}
_SUBSCRIBER_ALIASES: dict[str, tuple[str, ...]] = {"subscriber": ("msisdn", "subscriber_id")}

TABLE_SCHEMAS = {
    "cells": TableSchema(
        {"cell": "name", **_POINT_COLUMNS, "valid_from": "date?", "valid_to": "date?"} | SECTOR_COLUMNS,
        _validate_cells,
        independent_columns=("azimuth", *CAPACITY_COLUMNS),
        aliases=_POINT_ALIASES
        | {
            "cell": ("cell_id", "antenna_id", "id", "cellid", "cid", "ci"),
            "site": ("site_id",),
            "valid_from": ("date_of_first_service", "service_start", "start_date", "start", "from"),
            "valid_to": ("date_of_last_service", "service_end", "end_date", "end", "to"),
        },
    ),
    "labels": TableSchema(
        {"subscriber": "party", "age": "number?", "birth_date": "date?", "gender": "gender?"},
        _validate_labels,
        required_any_of=("age", "birth_date", "gender"),
        independent_columns=("age", "birth_date", "gender"),
        aliases=_SUBSCRIBER_ALIASES
        | {"gender": ("sex",), "birth_date": ("birthdate", "date_of_birth", "dob")},
    ),
    "ratings": TableSchema(
        {"subscriber": "party", "contact": "party", "score": "number"},
        _validate_ratings,
        aliases=_SUBSCRIBER_ALIASES,
    ),
    "customers": TableSchema(
        {"subscriber": "party", "opted_out": "flag?"},
        _validate_customers,
        aliases=_SUBSCRIBER_ALIASES | {"opted_out": ("opt_out", "optout", "optedout")},
    ),
    "pyramid": TableSchema(
        {"age_group": "name?", "gender": "gender?", "share": "number"},
        _validate_pyramid,
        ("age_group", "gender"),
    ),
    "survey": TableSchema(
        {"group": "word", "share": "number?", "hour": "number?", "home": "number?", "work": "number?"}
        | {"person": "name?", "start": "name?", "end": "name?", "place": "word?"},
        _validate_survey,
        required_any_of=("share", "place"),
    ),
    "homes": TableSchema(
        {"subscriber": "party", "home": "name?", "work": "name?"},
        _validate_homes,
        required_any_of=("home", "work"),
    ),
    "events": TableSchema(
        {"start": "time", "end": "time", "name": "name", "area": "name?"}
        | {"latitude": "degrees?", "longitude": "degrees?"},
        _validate_events,
        aliases=_POINT_ALIASES,
    ),
    "speeds": TableSchema({**_POINT_COLUMNS, "speed": "number"}, validate_points, aliases=_POINT_ALIASES),
    "posts": TableSchema(_POINT_COLUMNS, validate_points, aliases=_POINT_ALIASES),
    "series": TableSchema({"time": "time", "name": "name", "value": "reading"}),
    "interactions": TableSchema(
        {"from_area": "name", "to_area": "name", "strength": "number"}, sum_by=("from_area", "to_area")
    ),
}
