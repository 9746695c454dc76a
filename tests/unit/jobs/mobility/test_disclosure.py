"""Pairs of answers whose difference would be a small count, on constructed feeds."""

import json

import numpy as np
import polars as pl
import pytest

from celltide import Client
from celltide.privacy.mobility_release import PublishedTable, find_revealing_additions, revise_release
from celltide.privacy.mobility_tables import CountTable
from streams.admin.forget import forget_subscribers
from streams.admin.load import load_geography_file, load_table
from streams.jobs.mobility import bundles, plan, releases
from streams.jobs.mobility.report import build_section
from tests.support.engine_harness import create_namespace
from tests.unit.jobs.mobility.test_job import ingest_and_refresh, make_sightings, read_rows


def read_aggregate_scope(namespace, table, **options):
    """Return the rows and the totals that an aggregate token gets."""
    periods = Client(namespace.settings).mobility(table, aggregate_scope=True, **options)["periods"]
    return read_rows(namespace, table, aggregate_scope=True, **options), [
        period["total"] for period in periods
    ]


@pytest.fixture
def namespace(tmp_path):
    """On the closed 25 March, 40 subscribers are in `a`, and 16 of them then go to `b`."""
    namespace = create_namespace(tmp_path / "store.db", shards=1)
    records = make_sightings([0, 1], range(40)) + make_sightings([0], range(16), "b", hour=12)
    ingest_and_refresh(namespace, records)
    return namespace


def test_an_erasure_does_not_show_where_the_subscriber_was(namespace):
    tables = ("presence", "trips", "modal_residents")
    expected = [read_aggregate_scope(namespace, table) for table in tables]
    assert expected[0] == ([("03-25", "a", 40), ("03-25", "b", 16)], [40])
    list(forget_subscribers(namespace.settings, ["user0"]))
    ingest_and_refresh(namespace, [])
    assert read_rows(namespace, "presence", stored_only=True) == [("03-25", "a", 39)]
    assert [read_aggregate_scope(namespace, table) for table in tables] == expected


def test_late_records_are_released_once_they_move_a_count_by_over_the_threshold(namespace):
    for subscribers, expected_count in [(range(40, 43), 40), (range(43, 55), 40), (range(55, 56), 56)]:
        ingest_and_refresh(namespace, make_sightings([0], subscribers))
        assert read_rows(namespace, "presence", stored_only=True)[0] == ("03-25", "a", subscribers.stop)
        assert read_aggregate_scope(namespace, "presence") == (
            [("03-25", "a", expected_count), ("03-25", "b", 16)],
            [expected_count],
        )


def test_a_later_geography_does_not_reveal_a_revision_of_retained_rows(namespace, tmp_path):
    (tmp_path / "cells.csv").write_text("cell,latitude,longitude\na,45.5,9.5\nb,45.5,10.5")
    load_table(namespace, "cells", [tmp_path / "cells.csv"])
    features = [
        {
            "properties": {"area": name},
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, 45], [x + 1, 45], [x + 1, 46], [x, 46], [x, 45]]],
            },
        }
        for name, x in {"west": 9, "east": 10}.items()
    ]
    (tmp_path / "districts.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    load_geography_file(namespace, "districts", [tmp_path / "districts.geojson"])
    for subscribers in (range(40, 43), [43]):  # the second revision must judge the withheld row again
        ingest_and_refresh(namespace, make_sightings([0], subscribers))
        rows = read_rows(namespace, "presence", geography="districts", stored_only=True)
        assert sorted(rows) == [("03-25", "east", 16), ("03-25", "west", subscribers[-1] + 1)]
        assert read_aggregate_scope(namespace, "presence", geography="cell")[0][0] == ("03-25", "a", 40)
        assert read_aggregate_scope(namespace, "presence", geography="districts") == (
            [("03-25", "east", 16)],
            [None],
        )


def test_a_new_row_is_not_released_beside_a_retained_superset_that_it_nearly_equals(namespace):
    """The 45 in `c` become 58, of whom 32 go to `d`. The release still has 45."""
    ingest_and_refresh(
        namespace, make_sightings([0], range(100, 145), "c") + make_sightings([0], range(200, 240), "d")
    )
    ingest_and_refresh(
        namespace,
        make_sightings([0], range(145, 158), "c") + make_sightings([0], range(100, 132), "d", hour=12),
    )
    assert read_rows(namespace, "trips", stored_only=True) == [
        ("03-25", "a", "b", 16),
        ("03-25", "c", "d", 32),
    ]
    assert read_aggregate_scope(namespace, "presence")[0][2:] == [("03-25", "c", 45), ("03-25", "d", 72)]
    assert read_aggregate_scope(namespace, "trips")[0] == [("03-25", "a", "b", 16)]


def test_a_new_geography_is_not_released_where_it_overlaps_a_retained_row_that_is_now_withheld():
    def build_table(*counts):
        table = CountTable(np.arange(len(counts)) * (2**32 + 1), np.array(counts), 0)
        table.is_disclosed = table.counts != 23
        return table

    cell_areas = {"wards": np.array([0, 1, 0, 1, -1, 2]), "districts": np.array([0, 0, 1, 1, 1, 2])}
    previous = {("presence", "districts"): build_table(20, 23, 50)}
    revised = previous | {("presence", "wards"): build_table(20, 20, 50)}
    counted = {geography: {name: table} for (name, geography), table in revised.items()}
    masks = find_revealing_additions(revised, previous, counted, cell_areas)
    assert [mask[:-1].tolist() for mask in masks.values()] == [[False] * 3, [True, True, False]]


def test_tables_and_releases_of_earlier_rules_are_revised(tmp_path, monkeypatch):
    namespace = create_namespace(tmp_path / "store.db", shards=1)
    for module in (bundles, plan, releases):
        monkeypatch.setattr(module, "RULES_VERSION", 0)
    monkeypatch.setattr("celltide.privacy.mobility._suppress_nested_rows", lambda *arguments: None)
    ingest_and_refresh(
        namespace, make_sightings([0, 1], range(20)) + make_sightings([0], range(17), "b", hour=12)
    )
    assert read_aggregate_scope(namespace, "trips")[0] == [("03-25", "a", "b", 17)]
    monkeypatch.undo()
    ingest_and_refresh(namespace, [])
    assert (
        read_rows(namespace, "trips", stored_only=True) == read_aggregate_scope(namespace, "trips")[0] == []
    )
    assert read_aggregate_scope(namespace, "presence")[0] == [("03-25", "a", 20), ("03-25", "b", 17)]


def test_a_release_drops_adds_and_revises_rows_that_changed_much():
    def build_table(*rows):
        return PublishedTable(pl.DataFrame(rows, ["area", "subscribers", "mean_km"], orient="row"), None)

    release = build_table(("a", 20, 5.0), ("b", 20, 5.0), ("c", 20, 5.0), ("d", 20, 5.0))
    table = build_table(("a", 21, 5.2), ("b", 21, 9.0), ("e", 30, 1.0))
    counted = CountTable(np.arange(5), np.array([21, 21, 4, 5, 30]), 81)
    counted.is_disclosed = counted.counts > 15
    revised = revise_release(release, np.arange(4), table, counted)
    assert revised.rows.rows() == [("a", 20, 5.0), ("b", 20, 9.0), ("d", 20, 5.0), ("e", 30, 1.0)]


@pytest.mark.parametrize(
    ("newcomer_count", "expected_rows", "expected_total"),
    [(2, [("03-24", "b", 16)], None), (16, [("03-24", "a", 56), ("03-24", "b", 16)], 56)],
)
def test_a_week_does_not_reveal_a_days_few_newcomers(
    namespace, newcomer_count, expected_rows, expected_total
):
    ingest_and_refresh(namespace, make_sightings([2, 6], range(40, 40 + newcomer_count)))
    assert read_aggregate_scope(namespace, "presence", period="week") == (expected_rows, [expected_total])
    assert read_rows(namespace, "presence", period="week")[0] == ("03-24", "a", 40 + newcomer_count)


def test_flows_without_the_diagonal(namespace):
    rows = read_rows(namespace, "relocations", start="2025-03-26")
    assert rows == [("03-26", "a", "a", 24), ("03-26", "b", "a", 16)]
    assert read_rows(namespace, "relocations", start="2025-03-26", diagonal=False) == rows[1:]


def test_the_report_names_the_busiest_area_and_trip(namespace):
    assert build_section(namespace, None).findings == [
        "Of those shown for Tuesday 25 March, the busiest area was a, with 40 subscribers.",
        "Of those shown for Tuesday 25 March, the commonest trip was from a to b, made by 16 subscribers.",
    ]
