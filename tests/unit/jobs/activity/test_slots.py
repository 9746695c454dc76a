"""Which slots close, the repeated daylight-saving hour, and the channels of each area."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest

from celltide import Client
from celltide.layout import activity as layout
from celltide.layout import activity_history
from celltide.layout import alerts as alert_layout
from celltide.status import read_status
from streams.cli import printing
from streams.jobs.activity import exports
from streams.jobs.export_tables import ExportOptions
from streams.jobs.quality.exports import export_quality

SMS_AND_CALLS = ["sms_in", "sms_out", "call_in", "call_out"]


def parse_time(text):
    return int(datetime.fromisoformat(text).timestamp())


TEN_S = parse_time("2025-05-13T10:00+02:00")


def make_records(start_s, stop_s, interval_s=10, cell="a", kind="sms"):
    """Return one event in `cell` every `interval_s` seconds of [start_s, stop_s), each with its own id."""
    times = np.arange(start_s, stop_s, interval_s)
    callee = "9" if kind == "sms" else None
    return pl.DataFrame({"time": times, "id": times, "caller": 100 + times // interval_s % 50}).with_columns(
        kind=pl.lit(kind), callee=pl.lit(callee, pl.String), cell=pl.lit(cell)
    )


def format_local_times(table):
    times = pl.from_epoch("time").dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Rome")
    return table.with_columns(times.dt.strftime("%Y-%m-%d %H:%M:%S"))


def get_watermark(harness):
    return read_status(harness.namespace)["closed_until"][11:16]


@pytest.mark.parametrize("pause_s", [0, 3600])
def test_one_record_does_not_close_its_slot(create_harness, pause_s):
    harness = create_harness()
    harness.ingest_table(make_records(TEN_S - 8 * 86_400, TEN_S - pause_s))
    harness.ingest_table(make_records(TEN_S + 3, TEN_S + 4, cell="b"))
    harness.refresh_new_job()
    assert alert_layout.read_alerts(harness.namespace) == []
    assert TEN_S - pause_s <= parse_time(read_status(harness.namespace)["closed_until"]) <= TEN_S


def test_five_minute_files_publish_only_complete_slots(create_harness):
    harness, answers = create_harness(), []
    harness.ingest_table(make_records(TEN_S - 3600, TEN_S))
    for start_s in range(TEN_S, TEN_S + 1200, 300):
        harness.ingest_table(make_records(start_s, start_s + 300))
        harness.refresh_new_job()
        answers.append((get_watermark(harness), layout.read_forecast(harness.namespace, "a")["activity"]))
    assert answers == [("10:00", 60), ("10:10", 60), ("10:10", 60), ("10:20", 60)]


@pytest.mark.parametrize(
    ("interval_s", "slot_delay_s", "expected"),
    [(10, None, "10:00"), (600, None, "10:00"), (10, 0, "10:00"), (10, 900, "09:40"), (600, 900, "09:30")],
)
def test_a_file_closes_its_last_slot_unless_slot_delay_s_holds_it(
    create_harness, interval_s, slot_delay_s, expected
):
    harness = create_harness(slot_delay_s=slot_delay_s)
    harness.ingest_table(make_records(TEN_S - 7200, TEN_S, interval_s))
    assert get_watermark(harness) == expected


def test_a_grid_total_covers_its_whole_slot(create_harness):
    harness = create_harness()
    harness.ingest_table({"area": range(100), "time": TEN_S, "sms_in": 1})
    assert get_watermark(harness) == "10:10"


def test_local_timestamps_in_the_repeated_hour_raise_no_alert_and_no_gap(create_harness):
    harness, change_s = create_harness(), parse_time("2025-10-26T02:00+01:00")
    start_s = change_s - 9 * 86_400
    records = pl.concat(
        [make_records(start_s, change_s + 7200, 30), make_records(change_s - 3600, change_s + 3600, 40)]
    ).with_row_index("row")
    records = records.with_columns(id="row").drop("row")
    for is_in_file in (pl.col("time") < change_s + 3600, pl.col("time") >= change_s + 3600):
        harness.ingest_table(format_local_times(records.filter(is_in_file)))
        harness.refresh_new_job()
        assert alert_layout.read_alerts(harness.namespace) == []
    assert [slot["activity"] for slot in activity_history.read_history(harness.namespace, "a")[-19:]] == [
        20
    ] + [35] * 12 + [20] * 6
    assert (
        min(slot["subscribers"] for slot in activity_history.read_history(harness.namespace, "a")[-19:]) >= 20
    )
    assert export_quality(harness.namespace, ExportOptions())["gap_minutes"].sum() == 0
    assert pl.concat(exports.export_activity(harness.namespace, ExportOptions()))["sms_out"].sum() == len(
        records
    )


def test_timestamps_with_offsets_keep_both_occurrences_of_the_repeated_hour(create_harness):
    harness, change_s = create_harness(), parse_time("2025-10-26T02:00+01:00")
    harness.ingest_table(
        pl.concat([make_records(change_s - 3600, change_s), make_records(change_s, change_s + 4200, 20)])
    )
    harness.refresh_new_job()
    assert [slot["activity"] for slot in activity_history.read_history(harness.namespace, "a")] == [
        60
    ] * 6 + [30] * 7


def test_auto_channels_leave_no_area_empty(create_harness):
    harness = create_harness()
    for time_s in (TEN_S - 86_400, TEN_S):
        harness.ingest_table({"area": ["calls"], "time": time_s, "call_in": 3, "internet": 100})
    harness.ingest_table({"area": ["both"], "time": TEN_S - 86_400, "call_in": 3, "internet": 100})
    harness.ingest_table({"area": ["both", "internet"], "time": TEN_S, "internet": [200, 300]})
    harness.ingest_table(make_records(TEN_S, TEN_S + 600, cell="sightings", kind="data"))
    harness.refresh_new_job()
    answers = {
        area: layout.read_forecast(harness.namespace, area)
        for area in layout.read_area_names(harness.namespace)
    }
    assert {area: (answer["activity"], answer["channels"]) for area, answer in answers.items()} == {
        "calls": (3, SMS_AND_CALLS),
        "both": (200, [*SMS_AND_CALLS, "internet"]),
        "internet": (300, ["internet"]),
        "sightings": (60, ["internet"]),
    }
    client = Client(harness.namespace.settings)
    assert client.history("internet")["channels"] == ["internet"]
    assert client.activity()["channels"] == client.alerts()["channels"] == [*SMS_AND_CALLS, "internet"]
    assert "Channels: internet" in printing.format_forecast(client.forecast("internet")).splitlines()
