import json
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist

from celltide.client import Client
from celltide.errors import CelltideError, NoDataYet, UnknownArea
from celltide.layout import activity as layout
from celltide.layout import activity_history
from celltide.layout import alerts as alert_layout
from celltide.layout import zones as zone_layout
from streams.admin.load import load_table
from streams.jobs.activity import exports, report
from streams.jobs.activity.command import run_evaluate_forecast
from streams.jobs.activity.series import ActivitySeries, load_area_map
from streams.jobs.export_tables import ExportOptions
from streams.runtime.ingest.pipeline import ingest_files
from streams.simulator import files, tables
from streams.simulator.city import START, City
from streams.storage import reference_tables
from tests.support.activity_traffic import MONDAY_SLOT, compute_office_rates, make_slots, sample_counts

MONDAY_S = MONDAY_SLOT * 600 - 7200  # midnight in Rome, 7 October 2024
OPTIONS = ExportOptions()


def make_grid_totals(activity, start_s=MONDAY_S, channel="call_in"):
    slot, area = np.indices(activity.shape).reshape(2, -1)
    return pl.DataFrame(
        {"area": area.astype(str), "time": start_s + 600 * slot, channel: activity.ravel()}
    ).drop_nans()


def make_sms_records(*cells, start_s=MONDAY_S):
    callers = [str(100 + n) for n in range(len(cells))]
    return {
        "time": start_s + np.arange(len(cells)),
        "kind": "sms",
        "caller": callers,
        "callee": "9",
        "cell": cells,
    }


def sample_office_activity(days):
    return sample_counts(compute_office_rates(make_slots(days), [20, 100, 300]))


def test_an_area_whose_totals_end_early_is_unknown_afterwards_and_not_zero(create_harness):
    harness, activity = create_harness(), np.full((12 * 144, 3), 50.0)
    activity[200:, 0] = activity[-1, 1] = np.nan
    harness.ingest_table(make_grid_totals(activity))
    harness.refresh_new_job()
    client = Client(harness.namespace.settings)
    assert client.forecast("0", start="+3h", end="+4h")["forecasts"][0]["expected"] == pytest.approx(
        50, rel=0.1
    )
    last_values = [client.track_record(area)["slots"][-1]["value"] for area in "012"]
    assert last_values == [None, 0, 50]
    series = ActivitySeries(harness.namespace, harness.view, None)
    ((_, last_row),) = series.iter_daily_activity(series.slots[-1:], ["call_in"])
    np.testing.assert_array_equal(last_row, [[np.nan, 0, 50]])


def test_a_forecast_is_one_json_document_with_every_horizon(create_harness):
    harness, activity = create_harness(levels="15,25"), sample_office_activity(8.5)
    harness.ingest_table(make_grid_totals(activity))
    harness.refresh_new_job()
    answer = json.loads(harness.namespace.store.get("celltide:default:forecasts", "2"))
    assert answer["origin"] == "2024-10-15T11:50:00+02:00"
    assert (answer["thresholds"], answer["level"], answer["subscribers"]) == (
        {"low": 15, "high": 25},
        "high",
        None,
    )
    assert [entry["horizon_minutes"] for entry in answer["forecasts"]] == [
        10,
        20,
        30,
        60,
        120,
        180,
        360,
        720,
        1440,
    ]
    for entry in answer["forecasts"]:
        assert entry["p_low"] + entry["p_medium"] + entry["p_high"] == pytest.approx(1)
        assert entry["lower"] <= entry["expected"] <= entry["upper"]
    assert answer["forecasts"][-1]["time"] == "2024-10-16T11:50:00+02:00"
    assert exports.export_forecasts(harness.namespace, OPTIONS).height == 27
    assert [row["activity"] for row in activity_history.read_history(harness.namespace, "1")] == activity[
        -288:, 1
    ].tolist()
    assert (
        activity_history.read_snapshot(harness.namespace, -20)["activity"].tolist() == activity[-3].tolist()
    )
    assert activity_history.read_snapshot(harness.namespace, 60)["activity"][2] == pytest.approx(
        answer["forecasts"][3]["expected"], rel=1e-5
    )
    assert sum(
        sum(window["stationary"]) for window in activity_history.read_markov_chain(harness.namespace, "0")
    ) == pytest.approx(1, abs=0.01)
    with pytest.raises(UnknownArea, match="such as 0, 1, 2"):
        layout.read_forecast(harness.namespace, "77")


def test_incremental_refreshes_match_a_cold_refresh(create_harness):
    harness = create_harness(levels="30,90")
    harness.ingest_table(make_grid_totals(sample_office_activity(5.05)))
    end_s = MONDAY_S + len(make_slots(5.05)) * 600
    harness.set_watermark(end_s - 12 * 600)
    harness.refresh_new_job()
    for until_s in range(end_s - 11 * 600, end_s + 1, 600):
        harness.set_watermark(until_s)
        assert harness.refresh_current_job()["origin"] == layout.format_slot_time(
            harness.namespace, until_s // 600 - 1
        )
    assert harness.refresh_current_job() is None
    assert (
        harness.namespace.store.count_fields(harness.namespace.build_key(layout.SLOTS_KEY))
        == layout.RETAINED_SLOT_COUNT
    )
    live = exports.export_forecasts(harness.namespace, OPTIONS)
    harness.refresh_new_job(cold=True)
    cold = exports.export_forecasts(harness.namespace, OPTIONS)
    np.testing.assert_allclose(live.select("p_low", "p_high"), cold.select("p_low", "p_high"), atol=2e-4)


def test_an_open_slot_is_excluded_and_a_refit_includes_late_records(create_harness):
    harness = create_harness()
    harness.ingest_table(make_sms_records("a", "a"))
    harness.ingest_table(make_sms_records("a", start_s=MONDAY_S + 600))
    harness.set_watermark(MONDAY_S + 600)
    harness.refresh_new_job()
    assert [layout.read_forecast(harness.namespace, "a")[name] for name in ("activity", "subscribers")] == [
        2,
        2,
    ]
    harness.ingest_table(make_sms_records("a", "new", start_s=MONDAY_S + 30))
    harness.set_watermark(MONDAY_S + 600)
    harness.job.force_refresh()
    harness.refresh_current_job()
    assert [layout.read_forecast(harness.namespace, area)["activity"] for area in ("a", "new")] == [3, 1]


def test_a_forced_refresh_refits_the_thresholds(create_harness):
    harness = create_harness()
    harness.ingest_table(make_grid_totals(sample_office_activity(2.5)))
    harness.set_watermark(MONDAY_S + 340 * 600)
    harness.refresh_new_job()
    harness.set_watermark(MONDAY_S + 360 * 600)
    harness.refresh_current_job()
    before_refit = layout.read_forecast(harness.namespace, "0")
    harness.job.force_refresh()
    harness.refresh_current_job()
    after_refit = layout.read_forecast(harness.namespace, "0")
    harness.refresh_new_job(cold=True)
    assert before_refit["thresholds"] != after_refit["thresholds"]
    assert after_refit == layout.read_forecast(harness.namespace, "0")


def test_a_gap_in_the_feed_is_unknown_and_raises_no_alert_but_an_outage_does(create_harness):
    harness, activity = create_harness(), sample_office_activity(8.6)
    activity[-20:-10] = np.nan
    activity[-4:, 2] = 0
    harness.ingest_table(make_grid_totals(activity))
    harness.refresh_new_job()
    assert [row["level"] for row in activity_history.read_history(harness.namespace, "0")[-20:-10]] == [
        None
    ] * 10
    (alert,) = alert_layout.read_alerts(harness.namespace)
    assert [alert[name] for name in ("area", "kind", "active")] == ["2", "outage", True]
    assert alert["since"] == activity_history.read_history(harness.namespace, "2")[-4]["time"]
    assert exports.export_alerts(harness.namespace, OPTIONS)["kind"].to_list() == ["outage"]


def test_a_day_of_25_hours_has_150_slots(create_harness):
    harness, sunday_s = create_harness(), MONDAY_S + 20 * 86_400
    harness.ingest_table(make_grid_totals(np.ones((144 + 150, 1)), sunday_s - 86_400))
    harness.refresh_new_job()
    assert layout.read_forecast(harness.namespace, "0")["origin"] == "2024-10-27T23:50:00+01:00"
    assert (
        pl.concat(exports.export_activity(harness.namespace, OPTIONS))["time"].dt.day().to_list().count(27)
        == 150
    )


def test_channels_default_to_the_nonempty_ones_and_an_empty_one_is_rejected(create_harness):
    harness, configured_harness = create_harness(), create_harness(channels="sms_in")
    for entry in (harness, configured_harness):
        entry.ingest_table(make_grid_totals(sample_office_activity(0.1), channel="internet"))
    harness.refresh_new_job()
    assert layout.read_summary(harness.namespace)["channels"] == ["internet"]
    with pytest.raises(CelltideError, match=r"names sms_in, which is empty\. This data has internet"):
        configured_harness.refresh_new_job()


def test_the_papers_chain_can_be_chosen(create_harness):
    harness = create_harness(levels="1,5", forecaster="markov")
    harness.ingest_table(make_grid_totals(np.tile([[0.5], [3], [9]], (100, 1))))
    harness.refresh_new_job()
    answer = layout.read_forecast(harness.namespace, "0")
    assert [entry["level"] for entry in answer["forecasts"][:3]] == ["low", "medium", "high"]
    assert (answer["model"], answer["next_level"], answer["next_level_minutes"]) == ("markov", "low", 10)


def test_a_cell_added_to_the_table_later_is_backfilled(create_harness):
    harness, masts = (
        create_harness(),
        pl.DataFrame({"cell": ["a", "b"], "latitude": 45.46, "longitude": [9.19, 9.2]}),
    )
    harness.load_reference_table("cells", masts[:1])
    harness.ingest_table(make_sms_records("a", "b", "b"))
    harness.refresh_new_job()
    assert layout.read_summary(harness.namespace)["unknown_cells"] == ["b"]
    assert pl.concat(exports.export_activity(harness.namespace, OPTIONS))["sms_out"].sum() == pytest.approx(1)
    harness.load_reference_table("cells", masts)
    harness.job.force_refresh()
    harness.refresh_current_job()
    assert pl.concat(exports.export_activity(harness.namespace, OPTIONS))["sms_out"].sum() == pytest.approx(3)
    assert (
        layout.read_forecast(harness.namespace, layout.find_area_at(harness.namespace, 45.46, 9.2))[
            "subscribers"
        ]
        == 2
    )
    assert sorted(layout.read_area_names(harness.namespace)) == sorted(
        exports.export_forecasts(harness.namespace, OPTIONS)["area"].unique()
    )


def test_records_without_cells_publish_nothing(create_harness):
    harness = create_harness()
    harness.ingest_table(make_sms_records(None, None))
    assert harness.refresh_new_job()["areas"] == 0
    assert (
        pl.concat(exports.export_activity(harness.namespace, OPTIONS)).is_empty()
        and exports.export_forecasts(harness.namespace, OPTIONS).is_empty()
    )
    with pytest.raises(NoDataYet):
        layout.read_forecast(harness.namespace, "a")


def test_the_backtests_file_is_unchanged_by_later_data(create_harness, capsys):
    activity, prediction_tables = sample_office_activity(4), []
    for factor in (1, 5):
        harness = create_harness(levels="per-area")
        activity[3 * 144 + 6 :] *= factor
        harness.ingest_table(make_grid_totals(activity))
        run_evaluate_forecast(
            harness.namespace.settings,
            "2024-10-09",
            "2024-10-10T01:00",
            harness.directory / "p.csv",
            as_json=True,
        )
        prediction_tables.append(pl.read_csv(harness.directory / "p.csv"))
    table = prediction_tables[0]
    assert table.drop("actual").equals(prediction_tables[1].drop("actual"))
    assert table.columns[:5] == ["area", "origin", "horizon_minutes", "model", "level"]
    assert table.columns[5:] == ["expected", "lower", "upper", "actual"]
    hour_ahead = table.filter(model="default", horizon_minutes=60, area=table["area"][0])
    assert hour_ahead["actual"][:144].to_list() == activity[2 * 144 + 6 : 3 * 144 + 6, 0].tolist()
    assert hour_ahead.select(pl.col("expected").is_between("lower", "upper").all()).item()
    assert prediction_tables[0].height == 3 * 150 * 9 * 4
    assert json.loads(capsys.readouterr().out.splitlines()[0])["scores"][0]["forecasts"] == 450
    with pytest.raises(CelltideError, match="The activity runs from 2024-10-07"):
        run_evaluate_forecast(harness.namespace.settings, "2030-01-01")


def test_the_simulators_zones_are_found_within_half_a_kilometre_and_keep_their_names(create_harness):
    harness, city = create_harness(), City(6000, seed=3)
    files.write_city(city, harness.directory, START, 2)
    for name, file in (("cells", "cells.csv"), ("grid", "grid.geojson")):
        load_table(harness.namespace, name, [harness.directory / file])
    ingest_files(harness.namespace, [harness.directory / "cdr.csv"])
    harness.refresh_new_job()
    zones, area_map = (
        exports.export_zones(harness.namespace, OPTIONS).filter(kind="activity"),
        load_area_map(harness.namespace),
    )
    distance_m = cdist(area_map.project_points(tables.true_zones(city)), area_map.project_points(zones))
    assert distance_m.min(axis=1).max() < 500 and distance_m.min(axis=0).max() < 500
    assert len(layout.read_forecast(harness.namespace, zones["zone"][0])["forecasts"]) == 9

    later = harness.directory / "later.csv"
    files.write_records(city.batches(START + timedelta(2), START + timedelta(4), False), later)
    ingest_files(harness.namespace, [later])
    harness.refresh_new_job()
    assert set(exports.export_zones(harness.namespace, OPTIONS).filter(kind="activity")["zone"]) == set(
        zones["zone"]
    )

    harness.load_reference_table(
        "posts", pl.concat([tables.true_zones(city).select("latitude", "longitude")] * 6)
    )
    hours = int(START.timestamp()) + 3600 * np.arange(96)
    harness.load_reference_table(
        "series",
        {
            "time": [*hours, *hours],
            "name": ["heat"] * 96 + ["sky"] * 96,
            "value": [*map(str, range(96)), *["rain", "dry"] * 48],
        },
    )
    titles = {figure.title for figure in report.build_section(harness.namespace, harness.view).figures}
    assert titles >= {"Activity and transit zones", "Zones against outside points", "Activity by sky"}
    assert titles >= {
        "Activity against outside series",
        "Forecasts that were right",
        "Calls between zones",
    }


def test_milans_centre_is_several_zones_and_mi_to_mi_links_them(create_harness, data_dir):
    harness, milan = create_harness(), data_dir / "milan"
    load_table(harness.namespace, "grid", [milan / "milano-grid.geojson"])
    harness.ingest_table(
        pl.read_csv(milan / "square_totals_2mo.csv").select("internet", area="square_id", time=MONDAY_S)
    )
    harness.load_reference_table(
        "interactions", {"from_area": [5161, 5161, 1], "to_area": [6064, 6065, 5161], "strength": [2, 3, 9]}
    )
    harness.refresh_new_job()
    zones = exports.export_zones(harness.namespace, OPTIONS).filter(kind="activity")
    from_duomo_m = cdist(
        load_area_map(harness.namespace).project_points(zones),
        [load_area_map(harness.namespace).projection.to_metres([9.19, 45.464])],
    )
    assert 15 <= len(zones) <= 40 and (from_duomo_m < 3500).sum() >= 4
    assert "5161" in zones["areas"][0].split() and from_duomo_m[0] < 500
    assert [(flow["from"], flow["strength"]) for flow in zone_layout.read_flows(harness.namespace)] == [
        (zones["zone"][0], 5)
    ]
    assert (
        reference_tables.read_table(harness.namespace, "grid").height
        == layout.read_summary(harness.namespace)["areas"]
    )
