import pytest

from celltide.status import read_status
from streams.cli.status import describe_quality
from streams.jobs.export_tables import ExportOptions
from streams.jobs.quality.exports import export_quality, export_spammers
from streams.runtime.ingest.pipeline import ingest_files
from tests.support.engine_harness import create_namespace
from tests.support.shard_jobs import run_shard_jobs

MONDAY_S = 1_746_396_000  # 5 May 2025, at midnight in Rome
HEADER = "time,kind,caller,callee,duration,direction,cell,id\n"


def ingest_rows(namespace, directory, rows):
    (directory / "cdr.csv").write_text(
        HEADER + "".join(f"{MONDAY_S + offset_s},{fields}\n" for offset_s, fields in rows)
    )
    return ingest_files(namespace, [directory / "cdr.csv"])


@pytest.mark.parametrize("order", [1, -1])
def test_daily_statistics_are_independent_of_record_order(tmp_path, order):
    namespace = create_namespace(tmp_path / "db")
    rows = [
        (0, "call,a,b,60,out,C1,"),
        (5, "call,a,b,61,in,C2,"),
        (100, "call,a,b,10,out,C1,same"),
        (100, "call,a,b,99,out,C1,same"),
        (200, "missed,anonymous,c,,in,C3,"),
        (300, "data,c,,,,C3,"),
        (400, "sms,a,a,,,,"),
        (500, "fax,a,b,,,,"),
        *((600 + n, f"sms,spam,{n + 1},,,,") for n in range(50)),
    ]
    ingest_rows(namespace, tmp_path, rows[::order])
    day = export_quality(namespace, ExportOptions()).row(0, named=True)
    assert (day.pop("first").timestamp(), day.pop("last").timestamp()) == (MONDAY_S, MONDAY_S + 649)
    assert day | {"date": str(day["date"])} == (
        {"date": "2025-05-05", "counted": 55, "calls": 2, "sms": 51, "missed": 1, "data": 1}
        | {"subscribers": 54, "cells": 3, "located_share": round(4 / 55, 4), "spammers": 1}
        | {"gap_minutes": 0, "gaps": None, "share_of_usual": None}
        | {"duplicate": 2, "conflicts": 1, "refused": 1, "refused_bad_kind": 1}
    )
    spammers = export_spammers(namespace, ExportOptions())
    assert spammers.drop("date").rows() == [(namespace.secret.compute_pseudonym("spam"), 50, 0)]


def test_partial_and_missing_days_are_reported_until_their_records_arrive(tmp_path):
    namespace = create_namespace(tmp_path / "db")
    week = [(offset_s, f"data,{offset_s % 97 + 1},,,,C1,") for offset_s in range(0, 10 * 86_400, 60)]

    def is_late(offset_s):
        day, second_of_day = divmod(offset_s, 86_400)
        return (day == 1 and second_of_day >= 43_200) or day == 3 or (day == 8 and offset_s % 120)

    def run_job():
        run_shard_jobs(namespace, "quality")
        return read_status(namespace)["quality"]

    ingest_rows(namespace, tmp_path, [row for row in week if not is_late(row[0])])
    days = run_job()
    assert [day["gap_minutes"] for day in days] == [0, 720, 0, 1440, 0, 0, 0, 0, 0, 0]
    assert [day["share_of_usual"] for day in days] == [1, 0.5, 1, 0, 1, 1, 1, 1, 0.5, 1]
    assert "gap 12:00 to 24:00" in describe_quality(days) and run_job() == days
    ingest_rows(namespace, tmp_path, [row for row in week if is_late(row[0])])
    assert {(day["data"], day["gap_minutes"]) for day in run_job()} == {(1440, 0)}


def test_an_empty_store_has_empty_tables(tmp_path):
    namespace = create_namespace(tmp_path / "db")
    assert (
        export_quality(namespace, ExportOptions()).is_empty()
        and export_spammers(namespace, ExportOptions()).is_empty()
    )


@pytest.mark.parametrize(("country", "expected_share"), [(None, 0.25), ("IT", 1)])
def test_a_holiday_is_compared_with_the_weekend(tmp_path, country, expected_share):
    namespace, quiet_days = (
        create_namespace(tmp_path / "db", country=country),
        (-4, -2, -1),
    )  # 1 May, and a weekend
    rows = [
        (86_400 * day + 600 * slot + index, f"sms,a{index},b,,,,")
        for day in range(-7, 0)
        for slot in range(144)
        for index in range(1 if day in quiet_days else 4)
    ]
    ingest_rows(namespace, tmp_path, rows)
    assert export_quality(namespace, ExportOptions())["share_of_usual"][3] == expected_share
