"""Forecasts by range, geography and metric, from the job through the store to `Client` and the exports."""

import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from celltide import Client
from celltide.errors import InvalidArgumentError, NoDataYet, UnknownArea
from celltide.layout import curves, track_record
from celltide.privacy import forecasts as suppression
from streams.admin.load import load_geography_file
from streams.cli import query
from streams.jobs.export_tables import ExportOptions, iter_export_frames
from tests.support.activity_traffic import compute_office_rates, make_slots, sample_counts
from tests.unit.jobs.activity.conftest import ActivityJobHarness
from tests.unit.jobs.activity.test_job import MONDAY_S, make_grid_totals, sample_office_activity

CELLS = pl.DataFrame(
    {"cell": ["a1", "a2", "b1"], "site": ["A", "A", "B"], "latitude": 45.46, "longitude": [9.19, 9.19, 9.2]}
    | {"capacity": [20e6, None, 500e6], "capacity_events": [None, 2, None]}
)
ORIGIN_S = MONDAY_S + 2 * 86_400 + 13 * 3600 - 600


def export_table(harness, table, **options):
    return pl.concat(iter_export_frames(harness.namespace, table, ExportOptions(**options)))


def create_client(harness, **options):
    return Client(harness.namespace.settings, **options)


def get_times_s(entries):
    return [datetime.fromisoformat(entry["time"]).timestamp() for entry in entries]


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    """Three cells, of which `a2` is small, with a text and a data session per event, up to `ORIGIN_S`."""
    harness = ActivityJobHarness(tmp_path_factory.mktemp("city"))
    counts = sample_counts(compute_office_rates(make_slots(3), [40, 5, 40])).astype(int)[: 2 * 144 + 78]
    slot, cell = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), axis=1)
    callers = pl.Series(1000 * (cell + 1) + np.arange(len(slot)) % 500).cast(pl.String)
    texts = pl.DataFrame(
        {"time": MONDAY_S + 600 * slot + 599, "kind": "sms", "caller": callers, "callee": "9"}
    )
    texts = texts.with_columns(cell=CELLS["cell"].gather(cell))
    sessions = texts.with_columns(kind=pl.lit("data"), callee=None, bytes=1_000_000)
    harness.load_reference_table("cells", CELLS)
    features = [
        {"type": "Feature", "properties": {"name": name}}
        | {
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, 45], [x + 1, 45], [x + 1, 46], [x, 46], [x, 45]]],
            }
        }
        for name, x in (("west", 8.193), ("east", 9.193))
    ]
    (path := harness.directory / "districts.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    load_geography_file(harness.namespace, "districts", [path])
    harness.ingest_table(pl.concat([texts, sessions], how="diagonal_relaxed"))
    harness.set_watermark(ORIGIN_S + 600)
    harness.refresh_new_job()
    return harness


@pytest.mark.parametrize("metric", ["activity", "bytes"])
def test_a_weeks_expected_values_add_up_across_geographies(city, metric):
    totals = {}
    for geography in ("cell", "site", "grid", "districts"):
        table = export_table(city, "forecasts", start="now", end="+30d", geography=geography, metric=metric)
        assert table.columns[:9] == [
            "area",
            "time",
            "level",
            "p_low",
            "p_medium",
            "p_high",
            "expected",
            "lower",
            "upper",
        ]
        assert table.height == 1008 * table["area"].n_unique() and (table["lower"] <= table["upper"]).all()
        totals[geography] = table.group_by("time").agg(pl.sum("expected")).sort("time")["expected"]
        np.testing.assert_allclose(totals[geography], totals["cell"], rtol=1e-3)
    assert totals["cell"].max() == pytest.approx(92 * (1e6 if metric == "bytes" else 1), rel=0.3)


def test_every_read_path_gives_the_same_slot(city):
    client = create_client(city)
    square = client.area_at(45.46, 9.19)
    day = client.forecast(square, end="+1d")["forecasts"]
    assert get_times_s(day) == [ORIGIN_S + 600 * step for step in range(1, 145)]
    assert client.forecast(square, end="+7d", summarize=True)["forecasts"][:144] == day
    exported = export_table(city, "forecasts", end="+1d").filter(area=square).drop("area", "time", "origin")
    assert exported.to_dicts() == [{name: entry[name] for name in exported.columns} for entry in day]
    for horizon in client.forecast(square)["forecasts"]:
        assert horizon == pytest.approx(
            {name: day[horizon["horizon_minutes"] // 10 - 1][name] for name in horizon}, abs=2e-3
        )
    values = client.map("+2h")
    assert values["value"][values["areas"].index(square)] == pytest.approx(day[12]["expected"], rel=1e-5)


@pytest.mark.parametrize(("area", "metric"), [("a1", "bytes"), ("a2", "activity"), ("west", "activity")])
def test_one_record_gives_the_total_and_peak_of_the_stored_distributions(city, monkeypatch, area, metric):
    client, options = create_client(city), {"start": "-1h", "end": "+1d", "metric": metric, "summarize": True}
    (expected,) = client.forecasts([area], **options)["areas"]
    client.forecast(area, **options)
    monkeypatch.setattr(client.reader, "read_consistently", None)
    answer = client.forecast(area, **options)
    assert len(answer["forecasts"]) == 144
    for name in ("total", "peak"):
        assert answer[name].pop("time", None) == expected[name].pop("time", None)
        assert answer.pop(name) == pytest.approx(expected.pop(name), rel=1e-3)
    rows, expected_rows = ([each, *each.pop("forecasts")] for each in (answer, expected))
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row.pop("p_over_capacity", -1) == pytest.approx(
            expected_row.pop("p_over_capacity", -1), abs=2e-4
        )
        assert row == expected_row


def test_now_is_the_wall_clocks_slot_on_a_live_feed(city, capsys):
    live_client = create_client(city, clock=lambda: ORIGIN_S + 2500)
    answer = live_client.forecast("a1", start="now", end="+1h")
    assert get_times_s(answer["forecasts"]) == [ORIGIN_S + 600 * step for step in range(4, 10)]
    assert (answer["geography"], answer["forecasts"][0]["horizon_minutes"]) == ("cell", 40)
    assert len(live_client.forecast("a1", start="now", end="+7d")["forecasts"]) == 1008
    query.run_query_forecast(city.namespace.settings, "a1")
    assert capsys.readouterr().out.splitlines()[4].split()[:3] == ["now", "Wed", "13:00"]


def test_congestion_compares_each_capacity_with_its_own_metric(city, capsys):
    client, afternoon = create_client(city), {"start": "2024-10-10T12:00", "end": "2024-10-10T14:00"}
    (cell,) = client.congestion(**afternoon, metric="activity")["cells"]
    assert (cell["area"], cell["capacity"]) == ("a2", 2) and cell["p_over_capacity"] > 0.95
    assert np.isnan(np.array(client.map(geography="cell")["p_over_capacity"], float)).tolist() == [1, 0, 1]
    answer = client.congestion(**afternoon)
    assert answer["metric"] == "bytes" and "read as bytes a slot" in answer["note"]
    afternoon["metric"] = "bytes"
    assert client.congestion(**afternoon) == answer
    probabilities = {cell["area"]: cell["p_over_capacity"] for cell in answer["cells"]}
    assert probabilities["a1"] > 0.95 > 0.01 > probabilities["b1"]
    night = client.congestion("2024-10-10T02:00", "2024-10-10T03:00", metric="bytes")
    assert {cell["area"]: cell["p_over_capacity"] for cell in night["cells"]}["a1"] < 0.05
    forecast = client.forecast("a1", summarize=True, **afternoon)
    assert forecast["p_over_capacity"] == probabilities["a1"]
    total, expected = forecast["total"], [entry["expected"] for entry in forecast["forecasts"]]
    assert total["lower"] < total["expected"] == pytest.approx(sum(expected), rel=1e-4)
    assert forecast["peak"]["upper"] > forecast["peak"]["expected"] > max(expected)
    query.run_query_congestion(city.namespace.settings, **afternoon)
    query.run_query_forecast(city.namespace.settings, "a1", **afternoon)
    output = capsys.readouterr().out
    assert "2 of 2 cells by bytes, Thu 12:00 to Thu 14:00" in output and "capacity of 20,000,000" in output


def test_congestion_refuses_a_metric_in_which_no_cell_has_a_capacity(city, monkeypatch):
    summary = curves.read_summary(city.namespace) | {"capacity_metrics": ["bytes"]}
    monkeypatch.setattr(curves, "read_summary", lambda _: summary)
    with pytest.raises(InvalidArgumentError, match=r"limit the metric bytes, not activity.* read as bytes"):
        create_client(city).congestion(metric="activity")


def test_no_site_or_square_reveals_a_small_cell_by_subtraction(city):
    client = create_client(city)
    for time in ("-1h", "+1h"):
        disclosed = {
            geography: suppression.suppress_area_values(
                city.namespace, client.map(time, geography=geography)
            )["areas"]
            for geography in ("cell", "site", "districts")
        }
        assert disclosed == {"cell": ["a1", "b1"], "site": ["B"], "districts": []}
    assert client.forecast(client.area_at(45.46, 9.19))["subscribers"] <= 15


def test_geographies_have_shapes(city):
    client = create_client(city)
    assert {"grid", "cell", "site", "districts"} <= set(client.geographies()["geographies"])
    assert [shape["properties"]["area"] for shape in client.areas(geography="site")["features"]] == ["A", "B"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"end": "+8d"}, InvalidArgumentError, "Forecasts run from 2024-10-09T13:00"),
        ({"start": "-2h", "end": "-1h"}, InvalidArgumentError, "track-record"),
        ({"start": "+2h", "end": "+1h"}, InvalidArgumentError, "not after its start"),
        ({"geography": "counties"}, InvalidArgumentError, "Choose from cell, site, grid, zone, districts"),
        ({"geography": "site"}, UnknownArea, "such as A, B"),
        ({"metric": "minutes"}, InvalidArgumentError, "activity, bytes"),
    ],
)
def test_invalid_requests_name_the_cause(city, options, error, message):
    with pytest.raises(error, match=message):
        create_client(city).forecast("a1", **options)


def test_the_track_record_scores_what_was_published(create_harness, capsys):
    harness, activity, published = create_harness(), sample_office_activity(10), {}
    first_slot, row_count = MONDAY_S // 600 + 2 * 144, 0
    for step in (0, 1, 6, 7, 200, 1020):
        harness.ingest_table(make_grid_totals(activity[row_count : 288 + step], MONDAY_S + 600 * row_count))
        harness.set_watermark((first_slot + step) * 600)
        harness.refresh_new_job()
        row_count, week = 288 + step, create_client(harness).forecast("2", end="+7d2h")
        origin = week["origin"]
        published |= {(origin, entry["time"]): entry for entry in week["forecasts"]}
        if step == 7:  # a new area shifts every index
            harness.ingest_table(pl.DataFrame({"area": ["+"], "time": MONDAY_S, "call_in": 1}))
    record = create_client(harness).track_record("2")
    assert [slot["value"] for slot in record["slots"]] == activity[288 + 12 : 288 + 1020, 2].tolist()
    assert [score["lead_minutes"] for score in record["scores"]] == [10, 60, 1440, 10080]
    for forecast in record["forecasts"]:
        entry = published[forecast["origin"], forecast["time"]]
        assert [forecast[name] for name in ("expected", "lower", "upper")] == pytest.approx(
            [entry[name] for name in ("expected", "lower", "upper")], rel=1e-5
        )
        assert forecast["horizon_minutes"] >= forecast["lead_minutes"]
    errors = [
        abs(row["expected"] - row["actual"]) for row in record["forecasts"] if row["lead_minutes"] == 1440
    ]
    assert record["scores"][2]["mean_absolute_error"] == pytest.approx(np.mean(errors), abs=1e-3)
    exported = export_table(harness, "forecast_scores").filter(area="2").drop("area").to_dicts()
    assert exported == [pytest.approx(score, abs=1e-3) for score in record["scores"]]
    query.run_query_track_record(harness.namespace.settings, "2")
    assert "168 h" in capsys.readouterr().out
    with pytest.raises(NoDataYet, match="bytes"):
        create_client(harness).track_record("2", metric="bytes")


def test_closing_slots_refresh_the_week_hourly_and_expire_the_past(create_harness, monkeypatch):
    monkeypatch.setattr("streams.jobs.activity.job.POLL_INTERVAL_S", 0)
    harness, first_slot = create_harness(), MONDAY_S // 600 + 8 * 144 + 10
    activity, row_count = sample_office_activity(8.5), first_slot - MONDAY_S // 600
    harness.ingest_table(make_grid_totals(activity[:row_count]))
    harness.set_watermark(first_slot * 600)
    harness.refresh_new_job()
    for step in range(1, 14):
        harness.ingest_table(
            make_grid_totals(activity[None, row_count + step - 1], (first_slot + step - 1) * 600)
        )
        harness.set_watermark((first_slot + step) * 600)
        harness.refresh_current_job()
        harness.refresh_current_job()
        assert curves.read_summary(harness.namespace)["stop_slot"] == first_slot + step // 6 * 6 + 1026
    table = curves.CurveTable("grid", "activity")
    assert (
        harness.namespace.store.count_fields(table.build_key(harness.namespace, curves.ACTUALS_KEY)) == 1008
    )
    assert {
        entry.slot - entry.origin_slot - entry.lead
        for entry in track_record.read_index(harness.namespace, table)
    } == {0}


def test_past_slots_follow_the_cells_site_on_their_own_day(create_harness, monkeypatch):
    monkeypatch.setattr("streams.jobs.activity.job.POLL_INTERVAL_S", 0)
    harness = create_harness()
    harness.load_reference_table(
        "cells",
        {"cell": ["a", "a", "b"], "site": ["old", "new", "other"], "latitude": 45.46}
        | {"longitude": [9.19, 9.2, 9.21], "valid_from": [None, "2024-10-08", None]}
        | {"valid_to": ["2024-10-07", None, None]},
    )
    slots = np.arange(146).repeat(2)
    harness.ingest_table(
        {"time": MONDAY_S + 600 * slots, "kind": "sms", "caller": "1", "callee": "9", "cell": "a"}
    )
    harness.set_watermark(MONDAY_S + 143 * 600)
    harness.refresh_new_job()
    harness.set_watermark(MONDAY_S + 146 * 600)
    for refresh in (harness.refresh_current_job, harness.refresh_new_job):
        refresh()
        client = create_client(harness)
        values = {
            site: [slot["value"] for slot in client.track_record(site, geography="site")["slots"][-4:]]
            for site in ("old", "new", "other")
        }
        assert values == {"old": [2, 2, 0, 0], "new": [0, 0, 2, 2], "other": [0] * 4}


def test_an_erasure_removes_the_archived_forecasts_of_small_counts(create_harness, monkeypatch):
    harness = create_harness()
    for slot_count in (10, 20):
        rows = np.arange((slot_count - 10) * 21, slot_count * 21)
        records = {
            "time": MONDAY_S + rows // 21 * 600,
            "kind": "sms",
            "caller": (100 + rows % 21).astype(str),
        }
        harness.ingest_table(records | {"callee": "9", "cell": np.where(rows % 21 == 0, "small", "large")})
        harness.set_watermark(MONDAY_S + slot_count * 600)
        harness.refresh_new_job()
    client = create_client(harness)
    before = {area: client.track_record(area, geography="cell")["forecasts"] for area in ("small", "large")}
    monkeypatch.setattr("streams.views.activity.ActivityView.purged_counts", [1, 1])
    harness.refresh_new_job()
    assert len(before["small"]) == len(before["large"]) == 2
    assert [client.track_record(area)["forecasts"] for area in before] == [[], before["large"]]


def test_the_papers_chain_gives_the_levels_of_the_whole_week(create_harness):
    harness = create_harness(levels="1,5", forecaster="markov")
    harness.ingest_table(make_grid_totals(np.tile([[0.5], [3], [9]], (48 * 8, 1))))
    harness.refresh_new_job()
    answer = create_client(harness).forecast("0", end="+7d")
    assert answer["model"] == "markov"
    assert [entry["level"] for entry in answer["forecasts"][-3:]] == ["low", "medium", "high"]


def test_holidays_and_loaded_events_are_foreseen(create_harness):
    activity, forecasts = sample_office_activity(22), {}
    for country in (None, "IT"):  # Friday 1 November is a holiday in Italy
        harness = create_harness(country=country)
        harness.ingest_table(make_grid_totals(activity))
        harness.refresh_new_job()
        forecasts[country] = create_client(harness).forecast("2", start="2024-11-01T13:20")["forecasts"][0]
    assert forecasts["IT"]["expected"] == pytest.approx(0.3 * forecasts[None]["expected"], rel=0.3)

    harness, activity = create_harness(), sample_office_activity(15)
    activity[9 * 144 + 120 : 9 * 144 + 132, 1] *= 8
    harness.ingest_table(make_grid_totals(activity))
    days = ("2024-10-16", "2024-10-24")
    events = {
        "start": [f"{day} 20:00" for day in days],
        "end": [f"{day} 22:00" for day in days],
        "name": "match",
        "area": "1",
    }
    harness.load_reference_table("events", events)
    harness.refresh_new_job()
    wednesday, thursday = (create_client(harness).map(f"2024-10-{day}T21:00")["value"] for day in (23, 24))
    np.testing.assert_allclose(np.divide(thursday, wednesday), [1, 8, 1], rtol=0.35)
