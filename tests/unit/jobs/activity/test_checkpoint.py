"""A new forecast job resumes from the checkpoint, and publishes what a fit on the whole window would."""

import numpy as np
import polars as pl
import pytest

from celltide.layout import activity, curves, slot_hashes
from celltide.layout.model_state import ModelState
from streams.admin.forget import forget_subscribers
from streams.jobs.activity import job
from streams.jobs.activity.fitting import ModelFitter
from streams.views.activity import ActivityView
from tests.support.activity_traffic import compute_office_rates, make_slots, sample_counts
from tests.unit.jobs.activity.test_job import MONDAY_S

CELLS = pl.DataFrame(
    {"cell": ["a", "b", "c"], "latitude": [45.46, 45.47, 45.46], "longitude": [9.19, 9.2, 9.21]}
)
SLOT_COUNT = 9 * 144 + 80


def make_records(slots, caller_base=1000):
    counts = sample_counts(compute_office_rates(make_slots(11), [12, 4, 8])).astype(int)[slots]
    slot, cell = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), axis=1)
    texts = pl.DataFrame({"time": MONDAY_S + 600 * (slots.start + slot) + 599, "kind": "sms", "callee": "9"})
    callers = pl.Series(caller_base + np.arange(len(slot)) % 500).cast(pl.String)
    texts = texts.with_columns(caller=callers, cell=CELLS["cell"].gather(cell))
    sessions = texts.with_columns(kind=pl.lit("data"), callee=None, bytes=1000)
    return pl.concat([texts, sessions], how="diagonal_relaxed")


def ingest_slots(harness, slots, stop_slot, **options):
    harness.ingest_table(make_records(slots, **options))
    harness.set_watermark(MONDAY_S + 600 * stop_slot)


@pytest.fixture
def harness(create_harness, monkeypatch):
    """A fitted city with two events of one name. `full_fit_count` counts later fits on the whole window."""
    harness, fit_window = create_harness(levels="2,6"), ModelFitter._fit_window
    harness.load_reference_table("cells", CELLS)
    days = ("2024-10-10", "2024-10-17")
    times = {name: [f"{day} {time}" for day in days] for name, time in (("start", "10:00"), ("end", "12:00"))}
    harness.load_reference_table("events", times | {"name": "match", "area": "a"})
    ingest_slots(harness, slice(0, SLOT_COUNT), SLOT_COUNT)
    harness.refresh_new_job()
    harness.full_fit_count = 0

    def count_fit(*arguments):
        harness.full_fit_count += 1
        return fit_window(*arguments)

    monkeypatch.setattr(ModelFitter, "_fit_window", count_fit)
    monkeypatch.setattr(job, "POLL_INTERVAL_S", 0)
    return harness


def read_published(harness):
    """Return the stored results that do not depend on fitted thresholds or zones."""
    namespace = harness.namespace
    keys = [namespace.build_key(name) for name in (activity.FORECASTS_KEY, activity.SLOTS_KEY)]
    for table in [
        *curves.list_tables(curves.read_summary(namespace)),
        curves.CurveTable(curves.SERIES, "bytes"),
        curves.CurveTable(curves.SERIES, "activity"),
    ]:
        if table.geography != "zone":
            keys += [
                table.build_key(namespace, name)
                for name in (curves.DAY_KEY, curves.WEEK_KEY, curves.ACTUALS_KEY, curves.WEIGHTS_KEY)
            ]
    return {
        key: {field: value for field, value in namespace.store.get_all(key).items() if b"areas:" not in field}
        for key in keys
    }


def assert_equals_cold_fit(harness):
    published = read_published(harness)
    harness.refresh_new_job(cold=True)
    assert [key for key, fields in read_published(harness).items() if fields != published[key]] == []


@pytest.mark.parametrize("max_update_bytes", [0, slot_hashes.MAX_UPDATE_BYTES])
def test_new_slots_and_todays_late_records_need_no_history(harness, monkeypatch, max_update_bytes):
    monkeypatch.setattr(slot_hashes, "MAX_UPDATE_BYTES", max_update_bytes)
    ingest_slots(harness, slice(SLOT_COUNT - 10, SLOT_COUNT + 3), SLOT_COUNT + 3, caller_base=2000)
    with monkeypatch.context() as patch:
        patch.setattr(ActivityView, "_load_history", None)
        harness.refresh_new_job()
    assert harness.full_fit_count == 0
    assert_equals_cold_fit(harness)


def test_a_new_job_with_no_new_records_changes_no_result(harness):
    namespace = harness.namespace
    keys = [
        key
        for key in namespace.store.list_keys(namespace.build_key(""))
        if "forecast" in key or "zone" in key
    ]
    expected = [namespace.store.get_all(key) for key in keys]
    harness.refresh_new_job()
    assert harness.full_fit_count == 0 and [namespace.store.get_all(key) for key in keys] == expected


@pytest.mark.parametrize(
    ("slots", "stop_slot"), [(slice(200, 230), SLOT_COUNT), (slice(SLOT_COUNT, 1450), 1450)]
)
@pytest.mark.parametrize("is_live", [False, True])
def test_an_earlier_or_a_new_day_needs_a_full_fit_which_a_new_leader_defers(
    harness, slots, stop_slot, is_live
):
    ingest_slots(harness, slots, stop_slot, caller_base=2000)
    harness.refresh_new_job(is_live=is_live)
    assert curves.read_summary(harness.namespace)["origin_slot"] == MONDAY_S // 600 + stop_slot - 1
    assert harness.full_fit_count == (not is_live)
    harness.job._refit_due_at = 0  # which lifts the throttling
    harness.refresh_current_job()
    assert harness.full_fit_count == 1
    assert_equals_cold_fit(harness)


def test_an_erasure_discards_the_checkpoint_even_for_a_new_leader(harness, monkeypatch):
    monkeypatch.setattr("streams.runtime.scheduler.service.refresh_models", lambda namespace: None)
    list(forget_subscribers(harness.namespace.settings, ["1001"]))
    assert ModelState(harness.namespace, "activity").read_shard_state(0) is None
    harness.refresh_new_job(is_live=True)
    assert harness.full_fit_count == 1


def test_history_that_is_loaded_ahead_of_the_changelog_counts_once(harness, monkeypatch):
    for limit in ("GROUP_DAYS", "GROUP_ROWS"):  # so that each day is loaded at its own commit
        monkeypatch.setattr(f"streams.views.activity.{limit}", 1)
    view = ActivityView(harness.namespace, follower="test")
    days = view.list_days()[:2]
    for caller_base, loaded_day in zip((2000, 3000), reversed(days), strict=True):
        harness.ingest_table(make_records(slice(100, 230), caller_base))
        view.get_cell_activity(loaded_day)
        view.sync()
    for day in days:
        actual, expected = (
            np.sort(item.get_cell_activity(day), order=["cell", "slot"])
            for item in (view, ActivityView(harness.namespace))
        )
        np.testing.assert_array_equal(
            actual[["cell", "slot", "counts", "bytes"]], expected[["cell", "slot", "counts", "bytes"]]
        )
