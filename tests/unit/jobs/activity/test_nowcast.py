import numpy as np
import polars as pl
import pytest

from celltide.client import Client
from celltide.curve_reader import read_curves
from celltide.layout import activity as layout
from celltide.layout import alerts as alert_layout
from celltide.layout import curves
from celltide.layout.curves import CurveTable
from celltide.privacy.suppression import suppress_alerts
from celltide.records import SLOTS_PER_DAY
from streams.admin.forget import forget_subscribers
from streams.jobs.activity import job, nowcaster, origin_checkpoint
from tests.support.live_feed import SLOT_MEANS, load_map, sample_texts

OPEN_SLOT = 1_746_396_000 // 600 + 8 * SLOTS_PER_DAY + 72
OPEN_S = 600 * OPEN_SLOT


@pytest.fixture
def harness(create_harness, monkeypatch):
    """Eight days of steady traffic, up to 200 s into the open slot."""
    monkeypatch.setattr(job, "POLL_INTERVAL_S", 0)
    for name in ("NOWCAST_INTERVAL_S", "MIN_CURVE_INTERVAL_S", "CURVE_INTERVAL_FACTOR"):
        monkeypatch.setattr(nowcaster, name, 0)
    harness = create_harness()
    load_map(harness.namespace)
    harness.ingest_table(sample_texts(SLOT_MEANS, OPEN_S - 8 * 86_400, OPEN_S + 200))
    harness.refresh_new_job()
    return harness


def add_texts(harness, start_s, end_s, **factors):
    means = {cell: mean * factors.get(cell, 1) for cell, mean in SLOT_MEANS.items()}
    harness.ingest_table(sample_texts(means, OPEN_S + start_s, OPEN_S + end_s))
    harness.refresh_current_job()


def read_nowcast(harness, geography, area):
    return Client(harness.namespace.settings).nowcast(area, geography=geography)["slots"]


def read_expected(harness, geography):
    """Return the forecasts of the open slot and the next one, as (2, areas)."""
    summary, table = curves.read_summary(harness.namespace), CurveTable(geography, "activity")
    assert summary["origin_slot"] + summary["provisional_count"] == OPEN_SLOT
    return read_curves(harness.namespace, summary, table, [OPEN_SLOT, OPEN_SLOT + 1]).slots["expected"]


def test_partial_counts_move_the_forecasts_and_a_surge_is_one_incident_until_it_ends(harness):
    namespace, (nowcast,) = harness.namespace, read_nowcast(harness, "cell", "a")
    texts = sample_texts(SLOT_MEANS, OPEN_S - 8 * 86_400, OPEN_S + 200).filter(
        pl.col("time") >= OPEN_S, cell="a"
    )
    assert nowcast["observed"] == len(texts) and nowcast["completeness"] == pytest.approx(1 / 3, abs=0.03)
    assert nowcast["expected"] == pytest.approx(len(texts) + SLOT_MEANS["a"] * 2 / 3, rel=0.15)
    before = read_expected(harness, "cell")
    assert alert_layout.read_alerts(namespace) == []

    add_texts(harness, 200, 260, a=12, b=10)
    (alert,) = alert_layout.read_alerts(namespace)
    assert (alert["cell"], alert["cells"], alert["state"], alert["ended"]) == (
        "a",
        ["a", "b"],
        "provisional",
        None,
    )
    assert "2025-05-13T12:03:00+02:00" <= alert["began"] <= "2025-05-13T12:03:40+02:00"
    assert alert["area"] == "north" and alert["areas"] == ["north", "south"]
    (disclosed,) = suppress_alerts(namespace, {"alerts": [alert]})["alerts"]
    assert (disclosed["cells"], disclosed["activity"], disclosed["subscribers"]) == (["a"], None, 16)
    harness.refresh_current_job()
    after = read_expected(harness, "cell")
    assert after[0, 0] > 1.7 * before[0, 0] and after[1, 0] > before[1, 0]
    np.testing.assert_allclose(read_expected(harness, "grid").sum(axis=1), after.sum(axis=1), rtol=1e-4)
    first_horizons = [layout.read_forecast(namespace, area)["forecasts"][0] for area in ("north", "south")]
    assert sum(entry["expected"] for entry in first_horizons) == pytest.approx(after[0].sum(), rel=1e-4)
    assert read_nowcast(harness, "site", "west")[0]["observed"] == sum(
        read_nowcast(harness, "cell", cell)[0]["observed"] for cell in "ab"
    )

    add_texts(harness, 260, 600, a=12, b=10)
    harness.refresh_new_job()
    assert [(item["id"], item["state"]) for item in alert_layout.read_alerts(namespace)] == [
        (alert["id"], "active")
    ]
    add_texts(harness, 600, 1200)
    (ended,) = alert_layout.read_alerts(namespace)
    assert (ended["id"], ended["began"], ended["state"]) == (alert["id"], alert["began"], "ended")
    assert ended["ended"] == "2025-05-13T12:10:00+02:00" and read_nowcast(harness, "cell", "a") == []


def test_distant_surges_are_two_incidents_and_few_subscribers_move_no_disclosed_forecast(
    harness, monkeypatch
):
    before = read_expected(harness, "cell")
    few_subscribers = sample_texts({"c": 3000}, OPEN_S + 200, OPEN_S + 260).with_columns(
        caller=pl.lit("bulk")
    )
    harness.ingest_table(few_subscribers)
    add_texts(harness, 200, 260, a=12, c=0)
    harness.refresh_current_job()
    assert sorted(alert["cells"] for alert in alert_layout.read_alerts(harness.namespace)) == [["a"], ["c"]]
    disclosed = suppress_alerts(harness.namespace, Client(harness.namespace.settings).alerts())["alerts"]
    assert [alert["cells"] for alert in disclosed] == [["a"]]
    assert read_nowcast(harness, "cell", "c")[0]["observed"] > 250
    assert (read_expected(harness, "cell")[:, 2] == before[:, 2]).all()

    monkeypatch.setattr("streams.runtime.scheduler.service.refresh_models", lambda namespace: None)
    list(forget_subscribers(harness.namespace.settings, ["bulk"]))
    harness.refresh_new_job()
    assert [alert["cells"] for alert in alert_layout.read_alerts(harness.namespace)] == [["a"]]


def test_successive_forecasts_of_a_busy_cell_do_not_disclose_a_few_subscribers(harness):
    before = read_expected(harness, "cell")
    texts = sample_texts({"a": 600}, OPEN_S + 200, OPEN_S + 260)
    for new_texts, has_moved in ((texts[:5], False), (texts[5:], True)):
        harness.ingest_table(new_texts)
        harness.refresh_current_job()
        harness.refresh_current_job()
        assert (read_expected(harness, "cell")[:, 0] != before[:, 0]).tolist() == [has_moved] * 2


def test_a_small_ingest_on_a_large_map_updates_only_the_open_slots(harness, monkeypatch):
    monkeypatch.setattr(origin_checkpoint, "MIN_DEFERRED_CURVE_COUNT", 0)
    monkeypatch.setattr(origin_checkpoint, "MAX_DEFERRED_SLOT_SHARE", 1)
    harness.refresh_new_job()
    before = read_expected(harness, "cell")
    harness.ingest_table(sample_texts({"a": 12 * SLOT_MEANS["a"]}, OPEN_S + 200, OPEN_S + 260))
    assert harness.refresh_new_job(may_defer=True)["active_alerts"] == 1
    nowcast = read_nowcast(harness, "grid", "north")
    assert (read_expected(harness, "cell") == before).all()
    harness.refresh_new_job()
    assert read_nowcast(harness, "grid", "north") == nowcast
    after = read_expected(harness, "cell")
    assert after[0, 0] > before[0, 0]
    harness.ingest_table(sample_texts({"a": 100 * SLOT_MEANS["a"]}, OPEN_S + 260, OPEN_S + 320))
    harness.refresh_new_job(may_defer=True)
    assert read_expected(harness, "cell")[0, 0] > after[0, 0]
