"""The stored tables: when they are written, revised and kept."""

import numpy as np
import pytest

from celltide import Client
from celltide.errors import CelltideError
from celltide.layout import routines
from celltide.records import DAY_S
from celltide.store import Transaction
from models.routines.bias import TYPICAL_CURVES
from streams.admin.forget import forget_subscribers
from streams.admin.load import load_table
from streams.jobs.export_tables import ExportOptions, iter_export_frames
from tests.support.engine_harness import create_namespace, ingest_records, make_record
from tests.support.shard_jobs import run_shard_jobs

JOB_NAMES = ("mobility", "mobility_revisions")


def make_sightings(days, subscribers, cell="a", hour=10):
    return [
        make_record(day * DAY_S + hour * 3600 + index, f"user{index}", f"contact{index}", cell=cell)
        for day in days
        for index in subscribers
    ]


def ingest_and_refresh(namespace, records):
    ingest_records(namespace, records)
    return run_shard_jobs(namespace, *JOB_NAMES)


def read_rows(namespace, table, **options):
    """Return the rows with the month and day of their period."""
    rows = Client(namespace.settings).mobility(table, **options)["rows"]
    return [(row.pop("period")[5:10], *row.values()) for row in rows]


@pytest.fixture
def namespace(tmp_path):
    """20 subscribers in the cell `a` on 25 and 26 March, which have closed, and on the open day."""
    namespace = create_namespace(tmp_path / "store.db", window_days=10, shards=2)
    ingest_and_refresh(namespace, make_sightings(range(3), range(20)))
    return namespace


def test_closed_days_are_stored_and_the_open_day_is_computed_on_demand(namespace):
    periods = Client(namespace.settings).mobility("presence")["periods"]
    assert [(period["stored"], period["complete"], period["total"]) for period in periods] == [
        (True, True, 20),
        (True, True, 20),
        (False, False, 20),
    ]
    assert ingest_and_refresh(namespace, make_sightings([2], range(30), hour=11)) is None
    assert read_rows(namespace, "presence") == [("03-25", "a", 20), ("03-26", "a", 20), ("03-27", "a", 30)]


def test_visitors_are_incomplete_until_an_earlier_day_gives_homes(namespace):
    periods = Client(namespace.settings).mobility("visitors", home_days=2)["periods"]
    assert [period["complete"] for period in periods] == [False, True, False]


def test_the_closed_day_job_alone_stores_yesterday(namespace):
    ingest_records(namespace, make_sightings([2], range(20), "b", hour=12) + make_sightings([3], range(20)))
    assert run_shard_jobs(namespace, "mobility")["periods"] == 1
    assert read_rows(namespace, "trips", stored_only=True) == [("03-27", "a", "b", 20)]


def test_late_records_revise_their_day_and_the_next_days_relocations(namespace):
    assert ingest_and_refresh(namespace, make_sightings([0], range(20), "b", hour=15))["periods"] == 2
    assert read_rows(namespace, "trips", stored_only=True) == [("03-25", "a", "b", 20)]
    assert read_rows(namespace, "relocations", stored_only=True) == [("03-26", "b", "a", 20)]


def test_a_late_record_has_only_its_own_shard_summarized_again(namespace):
    """The record's new cell also renumbers the cells of the other shard's retained summaries."""
    record = make_record(DAY_S + 15 * 3600, "user0", "user0", cell="0")
    summary = ingest_and_refresh(namespace, [record, *make_sightings([2], [0], "1")])
    assert (summary["periods"], summary["summaries"]) == (1, 1)
    assert read_rows(namespace, "unmoving", stored_only=True) == [("03-25", "a", 20)]
    assert read_rows(namespace, "presence", stored_only=True) == [("03-25", "a", 20), ("03-26", "a", 20)]
    assert read_rows(namespace, "modal_residents", stored_only=True) == [("03-25", "a", 20)]


def test_deferred_tables_are_stored_before_an_ingest_expires_them(tmp_path):
    namespace = create_namespace(tmp_path / "store.db", window_days=30, shards=1)
    days_by_cell = {"a": [0, 1], "b": [2], "c": [7]}
    records = [
        record for cell, days in days_by_cell.items() for record in make_sightings(days, range(20), cell)
    ]
    ingest_and_refresh(namespace, records)
    requests = [("trips", {"period": "week"}), ("visitors", {}), ("active_residents", {})]

    def read_tables(**options):
        return [
            read_rows(namespace, table, end="2025-03-31", **extra, **options) for table, extra in requests
        ]

    assert read_tables(stored_only=True) == [[], [], []]
    on_demand_tables = read_tables()
    assert on_demand_tables[0] == [("03-24", "a", "b", 20)]
    ingest_records(namespace, make_sightings(range(8, 40), range(20)))
    assert read_rows(namespace, "presence", end="2025-03-31", hours="0-23") == []
    assert read_tables(stored_only=True) == on_demand_tables


def test_tables_outlive_their_records(namespace):
    for day in range(3, 16, 3):
        ingest_and_refresh(namespace, make_sightings(range(day, day + 3), range(20), "a" if day < 6 else "b"))
    assert read_rows(namespace, "presence", end="2025-03-27") == [("03-25", "a", 20), ("03-26", "a", 20)]
    assert read_rows(namespace, "presence", end="2025-03-27", hours="0-23") == []
    assert read_rows(namespace, "presence", end="2025-03-27", threshold=20) == []
    assert read_rows(namespace, "relocations", start="2025-03-31", end="2025-04-01") == [
        ("03-31", "a", "b", 20)
    ]
    assert read_rows(namespace, "consecutive_trips", period="week", end="2025-03-31") == [
        ("03-24", "a", "a", 20)
    ]
    assert read_rows(namespace, "active_residents", end="2025-03-27") == [("03-26", "a", 20)]
    assert read_rows(namespace, "metric_by_area", end="2025-03-26") == [("03-25", "a", 20, 1.0)]
    assert read_rows(namespace, "modal_residents", period="week", stored_only=True) == [
        ("03-24", "a", 20),
        ("03-31", "b", 20),
    ]


def test_erased_and_opted_out_subscribers_leave_the_windows_tables(namespace, tmp_path):
    list(forget_subscribers(namespace.settings, ["user0"]))
    assert read_rows(namespace, "presence")[0] == ("03-25", "a", 19)
    customers = [f"user{index},{str(index == 1).lower()}" for index in range(19)]
    (tmp_path / "customers.csv").write_text("\n".join(["subscriber,opted_out", *customers]))
    load_table(namespace, "customers", [tmp_path / "customers.csv"])
    assert read_rows(namespace, "presence")[0] == ("03-25", "a", 17)
    run_shard_jobs(namespace, *JOB_NAMES)
    assert read_rows(namespace, "presence", stored_only=True) == [("03-25", "a", 17), ("03-26", "a", 17)]


@pytest.mark.parametrize(("withheld_counts", "expected_total"), [([3], None), ([10, 10], 40)])
def test_the_total_precedes_suppression_unless_it_reveals_a_small_count(
    namespace, withheld_counts, expected_total
):
    for index, count in enumerate(withheld_counts, 1):
        ingest_and_refresh(
            namespace, make_sightings([0], range(100 * index, 100 * index + count), f"small{index}")
        )
    (frame,) = iter_export_frames(namespace, "presence", ExportOptions(end="2025-03-26"))
    assert frame.drop("period").rows() == [("a", 20, expected_total, True)]


def test_weights_follow_each_subscribers_survey_group(namespace, tmp_path):
    (tmp_path / "survey.csv").write_text("group,share\nworker,1\nhomemaker,1\n")
    load_table(namespace, "survey", [tmp_path / "survey.csv"])
    groups = [
        {"group": name, "survey_share": 0.5, "subscriber_share": share, "weight": 0.5 / share}
        for name, share in {"worker": 0.8, "homemaker": 0.2}.items()
    ]
    rows = np.zeros(18, routines.get_row_dtype())  # the other two subscribers have no home, and weigh 1
    rows["sightings"] = np.array([TYPICAL_CURVES["worker"]] * 8 + [TYPICAL_CURVES["homemaker"]] * 10) * 10
    pseudonyms = np.array(
        [namespace.secret.compute_pseudonym(f"user{index}") for index in range(18)], np.uint64
    )
    routines.write_routines(namespace, transaction := Transaction(), pseudonyms, rows)
    routines.write_population(namespace, transaction, {"bias": groups}, {})
    namespace.store.commit(transaction)
    on_demand_rows = read_rows(namespace, "presence", weighted=True, end="2025-03-26")
    assert on_demand_rows == [("03-25", "a", 20, pytest.approx(8 * 0.625 + 10 * 2.5 + 2, abs=0.3))]
    run_shard_jobs(namespace, *JOB_NAMES)
    assert (
        read_rows(namespace, "presence", weighted=True, end="2025-03-26", stored_only=True) == on_demand_rows
    )
    assert read_rows(namespace, "metric_by_area", weighted=True, period="all") == [
        ("03-25", "a", 20, 3.0, 3.0)
    ]


def test_an_empty_namespace_exports_its_columns(tmp_path):
    namespace = create_namespace(tmp_path / "store.db")
    run_shard_jobs(namespace, *JOB_NAMES)
    (frame,) = iter_export_frames(namespace, "trips", ExportOptions(period="all"))
    assert frame.columns == ["period", "origin", "destination", "subscribers", "total", "complete"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"period": "year"}, "period='year' is not one of hour"),
        ({"hours": "9"}, "hours='9' is not a range"),
        ({"threshold": 14}, "threshold=14 is outside"),
        ({"geography": "mars"}, "no geography 'mars'"),
        ({"start": "2025-03-27", "end": "2025-03-26"}, "must precede"),
        ({"start": "soon"}, "from='soon' is not a time"),
        ({"weighted": True}, "needs a survey"),
        ({"subset": "active", "subset_days": 2}, "min_active_days=3 is outside the range 1 to 2"),
        ({"subset_days": 2}, "subset_days needs subset"),
        ({"metric": "calls"}, "apply to metric_by_area"),
    ],
)
def test_an_invalid_request_names_its_parameter(tmp_path, options, expected_message):
    with pytest.raises(CelltideError, match=expected_message):
        read_rows(create_namespace(tmp_path / "store.db"), "presence", **options)


@pytest.mark.parametrize(
    ("metric", "expected_message"),
    [
        ("gyration", "metric='gyration' is not one of activity, .* docs/indicators.md"),
        ("number_of_contacts", "ambiguous. Choose from number_of_contacts__allweek__allday__call__mean, "),
        ("radius_of_gyration", "need the cells' positions"),
    ],
)
def test_an_unusable_indicator_is_refused(tmp_path, metric, expected_message):
    with pytest.raises(CelltideError, match=expected_message):
        read_rows(create_namespace(tmp_path / "store.db"), "metric_by_area", metric=metric)


def test_an_indicator_is_suppressed_as_a_subset_of_the_residents(tmp_path):
    """Of 40 residents, 20 in `a` and 37 in `b` have two calls. Another 60 only pass through both."""
    namespace = create_namespace(tmp_path / "store.db", shards=1)
    visits = [(range(40), "a", 10), (range(20), "a", 11), (range(40, 80), "b", 10), (range(40, 77), "b", 11)]
    visits += [(range(80, 140), cell, hour) for cell, hour in (("a", 10), ("b", 12), ("c", 14))]
    ingest_records(namespace, [record for visit in visits for record in make_sightings([0], *visit)])
    options = {"geography": "cell", "metric": "interevent_time__allweek__allday__call__mean__mean"}
    expected = [("03-25", "a", 20, 3600.0), ("03-25", "c", 60, 7200.0)]
    assert read_rows(namespace, "metric_by_area", **options) == expected
    assert read_rows(namespace, "metric_by_area", hours="10-13", **options) == [("03-25", "a", 20, 3600.0)]


def test_a_moved_cell_counts_where_it_stood_on_each_day(namespace, tmp_path):
    rows = ["a,45,9,old,,2025-03-25", "a,46,9,new,2025-03-26,"]
    (tmp_path / "cells.csv").write_text(
        "\n".join(["cell,latitude,longitude,site,valid_from,valid_to", *rows])
    )
    load_table(namespace, "cells", [tmp_path / "cells.csv"])
    assert read_rows(namespace, "trips", period="all", geography="site") == [("03-25", "old", "new", 20)]
    assert read_rows(namespace, "distance", period="all", geography="site") == [("03-25", "new", 20, 111.195)]
