"""Foursquare's New York check-ins (Yang, Zhang, Zheng and Yu, 2015), with a split and home and work labels.

The data directory holds these files, from GitHub repositories:

    yingtaoluo/Spatial-Temporal-Attention-Network-for-POI-Recommendation: data/NYC.npy, data/NYC_POI.npy
    yosrkharrat/Group-recommendation-for-next-poi: data/val_NYC.csv, data/test_NYC.csv
    zll0501/poi-recommendation: app/src/data/poi_lookup.json
    bigdata-ufsc/petry-2020-marc: data/foursquare_nyc/specific_train.csv, specific_test.csv

The first has all 1,083 people over ten months, at the venues with ten check-ins or more. The next two give
the venues' categories. The last has 193 of the people, who are never held out because they were in the design
of release 0.1.0. Of the others, those whose id has an odd CRC-32 are held out.
"""

import json
import zlib
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

from models.routines.evaluation import Sightings

FIRST_CHECK_IN_TIME = datetime(2012, 4, 3, 18, tzinfo=UTC)  # minute 1 of NYC.npy
FIRST_MONDAY = datetime(2012, 4, 2).date()
TIMEZONE, WEEKEND_DAYS = "America/New_York", (5, 6)
# A person's label is the venue of these categories with their most check-ins, given `MIN_LABEL_CHECK_INS`.
LABEL_CATEGORIES = {
    "home": "^(Home \\(private\\)|Residential Building.*|Housing Development)$",
    "work": "^(Office|Factory|Government Building|Military Base)$|School$|University$|College( Academic|$)",
}
MIN_LABEL_CHECK_INS = 5
# Venues are much finer than cells, so they are also pooled into squares of 400 m.
CELL_IDS = {
    "Venues": pl.col("poi"),
    "Squares of 400 m": (pl.col("lat") * 111 // 0.4 * 100_000 + (pl.col("lon") + 180) * 84 // 0.4).cast(
        pl.Int64
    ),
}


def read_weekly_sample(directory: Path) -> pl.DataFrame:
    """Read the 193 people's files in `directory`. `label` is a person, and `tid` one of their weeks."""
    return pl.concat(
        pl.read_csv(directory / f"specific_{part}.csv").with_columns(test=part == "test")
        for part in ("train", "test")
    )


def read_venues(directory: Path, rows: pl.DataFrame) -> pl.DataFrame:
    """Return each venue's `poi`, `lat`, `lon` and `category`, by a check-in in `rows` or by position."""
    venues = pl.DataFrame(np.load(directory / "NYC_POI.npy"), ["poi", "lat", "lon"]).cast({"poi": pl.Int64})
    by_check_in = (
        pl.concat(pl.read_csv(directory / f"{part}_NYC.csv") for part in ("val", "test"))
        .select(
            person="user_id",
            time=pl.col("utc_time").str.to_datetime(time_zone="UTC").dt.truncate("1m"),
            category="venue_category_name",
        )
        .join(rows.unique(["person", "time"], keep="none"), on=["person", "time"])
        .group_by("poi")
        .agg(pl.col("category").mode().min())
    )
    position = pl.col("lat", "lon").round(7).name.prefix("rounded_")
    by_position = (
        pl.DataFrame(list(json.loads((directory / "poi_lookup.json").read_text()).values()))
        .select(position, position_category="category")
        .unique(["rounded_lat", "rounded_lon"], keep="none")
    )
    return (
        venues.with_columns(position)
        .join(by_position, on=["rounded_lat", "rounded_lon"], how="left")
        .join(by_check_in, on="poi", how="left")
        .select("poi", "lat", "lon", category=pl.coalesce("category", "position_category"))
    )


def read_check_ins(directory: Path, is_held_out: bool) -> pl.DataFrame:
    """Return the check-ins in `directory` of the held-out people, or else of the design people.

    `subscriber` indexes the people from 0. `day` and `hour` are local, and day 0 is a Monday.
    """
    rows = pl.DataFrame(np.load(directory / "NYC.npy").astype(np.int64), ["person", "poi", "minute"])
    rows = rows.with_columns(time=FIRST_CHECK_IN_TIME + pl.duration(minutes=pl.col("minute") - 1))
    sample_people = set(read_weekly_sample(directory)["label"])
    held_out = [p for p in set(rows["person"]) - sample_people if zlib.crc32(str(p).encode()) % 2]
    local_time = pl.col("time").dt.convert_time_zone(TIMEZONE)
    return (
        rows.join(read_venues(directory, rows), on="poi")
        .filter(pl.col("person").is_in(held_out) == is_held_out)
        .sort("person", "time", "poi")
        .with_columns(
            subscriber=pl.col("person").rank("dense").cast(pl.Int64) - 1,
            day=(local_time.dt.date() - FIRST_MONDAY).dt.total_days(),
            hour=local_time.dt.hour().cast(pl.Int64),
        )
    )


def build_sightings(rows: pl.DataFrame) -> Sightings:
    """Return all that a model may see of `rows`: the columns `subscriber`, `cell`, `day` and `hour`."""
    columns = (rows[name].to_numpy() for name in ("subscriber", "cell", "day", "hour"))
    return Sightings(rows["subscriber"].max() + 1, *columns)


def find_labels(rows: pl.DataFrame, categories: str) -> np.ndarray:
    """Return by subscriber the `cell` of their most visited venue that matches `categories`, or -1."""
    top_venues = (
        rows.filter(pl.col("category").str.contains(categories))
        .group_by("subscriber", "poi", "cell")
        .len()
        .sort("len", "poi", descending=True)
        .unique("subscriber", keep="first")
        .filter(pl.col("len") >= MIN_LABEL_CHECK_INS)
    )
    labels = np.full(rows["subscriber"].max() + 1, -1)
    labels[top_venues["subscriber"].to_numpy()] = top_venues["cell"].to_numpy()
    return labels
