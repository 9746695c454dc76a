"""Output of a city to a directory: records, reference tables, and ground truth under `truth/`."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from celltide.progress import count_progress, track_progress
from streams.simulator import tables
from streams.simulator.city import City

TABLE_BUILDERS = {
    "cells.csv": tables.build_cells,
    "customers.csv": tables.build_customers,
    "labels.csv": tables.build_labels,
    "ratings.csv": tables.build_ratings,
    "survey.csv": tables.build_survey,
    "truth/subscribers.csv": tables.build_true_subscribers,
    "truth/closeness.csv": tables.build_true_closeness,
    "truth/zones.csv": tables.true_zones,
}


def write_city(
    city: City, output_directory: Path, start: datetime, days: int, dirty: bool = False, format: str = "csv"
) -> int:
    """Write the tables of `city` and `days` days of records from `start` to `output_directory`.

    The records go to `cdr.{format}`, with injected faults if `dirty`. Return their count.
    """
    (output_directory / "truth").mkdir(parents=True, exist_ok=True)
    for name, build_table in track_progress(TABLE_BUILDERS.items(), "Writing", "tables"):
        build_table(city).write_csv(output_directory / name)
    (output_directory / "grid.geojson").write_text(json.dumps(tables.build_grid(city)))
    batches = _track_batches(city.batches(start, start + timedelta(days), dirty), start, days)
    return write_records(batches, output_directory / f"cdr.{format}")


def _track_batches(batches: Iterator[pl.DataFrame], start: datetime, days: int) -> Iterator[pl.DataFrame]:
    with count_progress("Writing records", 24 * days, "hours") as set_hour_count:
        for batch in batches:
            yield batch
            if isinstance(last_time := batch["time"].max(), datetime):
                set_hour_count(min(round((last_time - start) / timedelta(hours=1)), 24 * days))


def write_records(batches: Iterator[pl.DataFrame], path: Path) -> int:
    """Stream `batches` to `path`, in the format that its extension names, and return the row count."""
    if path.suffix == ".parquet":
        return _write_parquet(batches, path)
    row_count = 0
    with path.open("wb") as file:
        for index, batch in enumerate(batches):
            text = batch.with_columns(format_iso_times(batch["time"]))
            if path.suffix == ".csv":
                text.write_csv(file, include_header=index == 0)
            else:
                text.write_ndjson(file)
            row_count += len(batch)
    return row_count


def format_iso_times(times: pl.Series) -> pl.Series:
    """Format `times` as ISO 8601 with an offset. Formatting is slow, so it runs once per distinct value."""
    distinct = times.unique()
    return times.replace_strict(
        distinct, distinct.dt.to_string("%Y-%m-%dT%H:%M:%S%:z"), return_dtype=pl.String
    )


def _write_parquet(batches: Iterator[pl.DataFrame], path: Path) -> int:
    import pyarrow.parquet as pq

    first_batch = next(batches).to_arrow()
    with pq.ParquetWriter(path, first_batch.schema, compression="zstd") as writer:
        writer.write_table(first_batch)
        for batch in batches:
            writer.write_table(batch.to_arrow())
    return pq.read_metadata(path).num_rows
