import json
from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from celltide.errors import CelltideError
from celltide.namespace import Namespace
from celltide.privacy.erasure_list import add_erased_pseudonyms
from celltide.settings import Settings
from streams.admin.load import load_table
from streams.storage import reference_tables

CELLS = "cell,latitude,longitude\n" + "".join(f"C{n},45.4{n},9.1{n}\n" for n in range(5))


@pytest.fixture
def namespace(tmp_path):
    return Namespace.open(
        Settings(store=str(tmp_path / "db"), timezone="Europe/Rome", country="GB"), create=True
    )


@pytest.fixture
def load_text(namespace, tmp_path):
    def load_text(name, text):
        (tmp_path / "table").write_text(text)
        messages = load_table(namespace, name, [tmp_path / "table"])[1]
        return reference_tables.read_table(namespace, name), " ".join(messages)

    return load_text


def make_grid(*boxes, **properties):
    features = [
        {"id": 0, "properties": {key: values[n] for key, values in properties.items()}}
        | {"geometry": {"type": "Polygon", "coordinates": [[[w, s], [e, s], [e, north], [w, north], [w, s]]]}}
        for n, (w, s, e, north) in enumerate(boxes)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def test_invalid_labels_are_nullified_and_valid_ones_retained(namespace, load_text):
    table, messages = load_text(
        "labels",
        "Subscriber;Age;Birth date;Gender\n07700 900123;34;;F\n+447700900123;;;Female\n"
        "a;30;;m\na;30;;f\nb;0;;Male\nc;120;01.01.1900;\nd;;04.03.1980;\n",
    )
    by_number = {
        namespace.secret.compute_pseudonym(number): number for number in ("+447700900123", "a", "b", "c", "d")
    }
    assert {by_number[row[0]]: row[1:] for row in table.rows()} == {
        "+447700900123": (34, None, "female"),
        "a": (30, None, None),
        "b": (None, None, "male"),
        "d": (None, date(1980, 3, 4), None),
    }
    assert "(lines 6, 7): age gives" in messages and "(lines 4, 5): gender differs" in messages


def test_a_workbook_with_a_title(namespace, tmp_path):
    frame = pl.DataFrame(
        {"subscriber": [393331234567, 7], "birth_date": [date(1980, 3, 4), None], "age": [None, 30]}
    )
    frame.write_excel(tmp_path / "labels.xlsx", position="B3")
    load_table(namespace, "labels", [tmp_path / "labels.xlsx"])
    assert set(reference_tables.read_table(namespace, "labels").rows()) == {
        (namespace.secret.compute_pseudonym("393331234567"), None, date(1980, 3, 4), None),
        (namespace.secret.compute_pseudonym("7"), 30, None, None),
    }


LABELS = "subscriber,age\n" + "".join(f"39333000{n:02},{20 + n}\n" for n in range(12))
CUSTOMERS = "msisdn\n1001\n1002\n"


@pytest.mark.parametrize(
    ("name", "clean", "added"),
    [
        ("labels", LABELS, "Total,31\n"),
        ("labels", LABELS, "North Total,31\n GRAND TOTAL: ,31\nAverage,25.5\n"),
        ("labels", LABELS, "合計,31\n"),
        ("labels", "name,subscriber,age\nAnn,1001,30\nBo,1002,40\n", "Total,2,70\n"),
        ("customers", "subscriber\nann\nbo\n", "Totale\n"),
        ("customers", CUSTOMERS, "\n(2 rows affected)\n"),
        ("customers", CUSTOMERS, "-----\nExported on 2025-05-05\nConfidential\n"),
        ("customers", CUSTOMERS, "Page 1 of 2\n\ufeffMSISDN\n# south\n1002\n"),
        ("ratings", "subscriber,contact,score\na,b,4\na,c,5\n", "a,Total,9\n"),
        ("homes", "subscriber,home\n1001,C1\n", "Total: 1 subscriber,1\n"),
        ("cells", CELLS, "Average,45.42,9.12\n"),
        ("survey", "group,share\nTotal employed,60\nstudents,40\n", "Total,100\n"),
        ("speeds", "road,lat,lon,speed\nA1,45.4,9.1,50\n", "Mean,45.4,9.1,50\n"),
        ("interactions", "from_area,to_area,strength\n1,2,600\n", 'Total,2,"1,200"\n1,Total,"1,200"\n'),
    ],
    ids=range(14),
)
def test_non_data_rows_are_dropped_and_reported(load_text, name, clean, added):
    expected, messages = load_text(name, clean)
    assert not messages
    table, messages = load_text(name, clean + added)
    assert_frame_equal(table, expected, check_row_order=False)
    assert "a total" in messages or "a footer" in messages


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("customers", "subscriber\n007\n7\nalice\n"),
        ("customers", "subscriber\nAnn Lee\nSumner\nBo Li\n"),
        ("labels", LABELS.replace("3933300005", "alice") + "bo,30\n"),
        ("series", "name,time,value\ntotal,2025-05-05T10:00,3\n"),
    ],
    ids=range(4),
)
def test_alphabetic_ids_are_retained(load_text, name, text):
    table, messages = load_text(name, text)
    assert (table.height, messages) == (text.count("\n") - 1, "")


def test_table_with_only_a_total_row_is_rejected(load_text):
    with pytest.raises(CelltideError, match="has no rows"):
        load_text("customers", "subscriber\nTotal\n")


def test_a_workbook_with_a_total_row(namespace, tmp_path):
    frame = pl.DataFrame({"subscriber": ["1001", "1002", "Total"], "age": [30, 40, 70]})
    frame.write_excel(tmp_path / "labels.xlsx")
    assert load_table(namespace, "labels", [tmp_path / "labels.xlsx"])[0] == 2


def test_cell_service_periods_and_location_conflicts(load_text):
    table, messages = load_text(
        "cells",
        "cell,lat,lon,start_date,end_date\nmoved,45.5,9.2,2025-03-01,\nmoved,45.4,9.1,,\n"
        "retired,45.4,9.2,,2024-12-31\nretired,45.4,9.2,,2024-12-31\nclash,45.4,9.1,,\nclash,45.5,9.1,,\n"
        "swapped,9.1,45.4,,\nnowhere,0,0,,\n",
    )
    assert table.drop("site", "azimuth", "^capacity.*$").rows() == [
        ("moved", 45.4, 9.1, None, date(2025, 2, 28)),
        ("moved", 45.5, 9.2, date(2025, 3, 1), None),
        ("retired", 45.4, 9.2, None, date(2024, 12, 31)),
    ]
    assert (
        "(line 8): latitude and longitude look swapped" in messages
        and "two places" in messages
        and "0, 0" in messages
    )


def test_cells_may_have_a_site_an_azimuth_and_a_capacity(load_text):
    table, messages = load_text(
        "cells",
        "cell,lat,lon,site_id,azimuth,capacity,capacity_mbps\na,45.4,9.1,S1,360,500,\n"
        "b,45.4,9.1,S1,120.5,,150\nc,45.4,9.2,,999,0,-1\nd,45.5,9.2,,omni,lots,\n",
    )
    assert table["capacity_mbps"].to_list() == [None, 150, None, None]
    assert table.select("cell", "site", "azimuth", "capacity").rows() == [
        ("a", "S1", 0, 500),
        ("b", "S1", 120.5, None),
        ("c", None, None, None),
        ("d", None, None, None),
    ]
    assert "(line 4): azimuth is not" in messages and "(line 4): capacity is not" in messages


def test_swapped_coordinates_leave_the_stored_table_unchanged(namespace, load_text):
    load_text("cells", CELLS)
    before = reference_tables.read_table_versions(namespace)
    with pytest.raises(CelltideError, match="swapped"):
        load_text("cells", CELLS.replace("latitude,longitude", "longitude,latitude"))
    assert reference_tables.read_table_versions(namespace) == before
    load_text("cells", CELLS + "C9,45.5,9.2\n")
    assert reference_tables.read_table_versions(namespace) != before


def test_grid_areas_are_named_and_outside_cells_reported(load_text):
    load_text("cells", CELLS)
    table, messages = load_text("grid", make_grid((9, 45, 9.115, 46), (9.115, 45, 9.135, 46), cellId=[1, 2]))
    assert table["area"].to_list() == ["1", "2"] and "outside the grid: 1, such as C4" in messages


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_grid((45, 9, 46, 10)), "swapped"),
        (make_grid((500_000, 5_000_000, 500_235, 5_000_235)), "not in degrees"),
        (make_grid((9, 45, 10, 46), (10, 45, 11, 46), area=["a", "a"]), "feature 2 has no name"),
        (make_grid((9, 45, 9, 45)), "encloses nothing"),
        (CELLS, "not GeoJSON"),
    ],
    ids=range(5),
)
def test_invalid_grid_is_rejected(load_text, text, message):
    with pytest.raises(CelltideError, match=message):
        load_text("grid", text)


def test_unrecognized_or_conflicting_opt_out_counts_as_true(namespace, load_text):
    table, _ = load_text(
        "customers", "subscriber,opted_out\na,\nb,no\nb,YES\nb,maybe\nc,maybe\nd,\nd,perhaps\n"
    )
    publishable = table.filter(~pl.col("opted_out"))["subscriber"].to_list()
    assert publishable == [namespace.secret.compute_pseudonym("a")]


def test_erased_subscribers_are_removed_and_not_reloaded(namespace, load_text):
    ratings = "subscriber,contact,score\na,b,9\nb,c,5\nc,a,7\nc,a,8\nc,d,11\n"
    assert load_text("ratings", ratings)[0].height == 3
    erased = [namespace.secret.compute_pseudonym("b")]
    add_erased_pseudonyms(namespace, erased)
    reference_tables.erase_subscribers(namespace, erased)
    assert reference_tables.read_table(namespace, "ratings")["score"].to_list() == [7.5]
    assert load_text("ratings", ratings)[0]["score"].to_list() == [7.5]


def test_interactions_are_summed_across_slots_and_files(namespace, tmp_path):
    paths = [tmp_path / f"{day}.txt" for day in range(3)]
    for path in paths:
        path.write_text("1383260400000\t1\t2\t1.5E-1\n1383261000000\t1\t2\t0.35\n1383261000000\t2\t1\t1\n")
    namespace.settings = namespace.settings.model_copy(update={"format": "milan-interactions"})
    load_table(namespace, "interactions", paths)
    assert reference_tables.read_table(namespace, "interactions").rows() == [("1", "2", 1.5), ("2", "1", 3)]
