import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from celltide.errors import JobFailedError
from celltide.layout import job_errors, model_state
from celltide.layout.leases import build_service_lease
from celltide.store import Transaction
from scripts.workers import wait_until
from streams.jobs import registry
from streams.jobs.feature import ShardJob, ShardJobSpec
from streams.runtime.scheduler import service, shard_runner
from streams.runtime.scheduler.shard_runner import ShardJobRunner
from tests.support.engine_harness import StreamHarness, create_namespace, make_record

DAY_S = 86400


class EventCountJob(ShardJob):
    """Saves each day's event count, and publishes a row for each subscriber."""

    staged_keys = ("seen",)
    runs = []  # noqa: RUF012

    def refresh_shard(self, shard, transaction):
        self.runs.append(shard)
        counts = dict(shard.saved_state or {})
        counts |= {str(day): len(rows) for day, rows in shard.read_events(shard.changed_days).iter_days()}
        shard.new_state = {str(day): counts[str(day)] for day in shard.days}
        subscribers = shard.publishable_subscribers
        transaction.set_rows(shard.output.build_key("seen"), subscribers, np.ones(len(subscribers)))
        return {}

    def merge(self, shards, transaction):
        return {"events": sum(int(count) for state in shards.iter_states() for count in state.values())}


@pytest.fixture
def stream(tmp_path, monkeypatch):
    jobs = {"counts": ShardJobSpec(f"{__name__}:EventCountJob")}
    monkeypatch.setitem(registry.SHARD_JOBS, "counts", jobs["counts"])
    monkeypatch.setattr(service, "SHARD_JOBS", jobs)
    monkeypatch.setattr(service, "JOBS", {})
    monkeypatch.setattr(EventCountJob, "runs", [])
    stream = StreamHarness(create_namespace(tmp_path / "store.db", shards=2, window_days=3, timezone="UTC"))
    add_sightings(stream, 0)
    add_sightings(stream, 1)
    return stream


def add_sightings(stream, day, count=40, offset_s=0):
    records = [make_record(day * DAY_S + offset_s + n, str(n), None, "data", cell="c") for n in range(count)]
    stream.apply_records(records).commit()


def count_events(stream, cold=False):
    EventCountJob.runs.clear()
    return service.refresh_models(stream.namespace, cold)["counts"]["events"]


def count_published_rows(stream):
    return stream.namespace.store.count_fields(stream.namespace.build_key("seen"))


def test_only_changed_shards_and_days_are_read(stream):
    assert count_events(stream) == 80
    first_day = EventCountJob.runs[0].days[0]
    assert count_events(stream) == 80 and EventCountJob.runs == []
    add_sightings(stream, 0, count=1, offset_s=100)
    assert count_events(stream) == 81
    assert [shard.changed_days for shard in EventCountJob.runs] == [[first_day]]
    add_sightings(stream, 2)
    add_sightings(stream, 3)
    stream.commit()
    assert count_events(stream) == 120
    assert [shard.expired_days for shard in EventCountJob.runs] == [[first_day]] * 2
    assert count_events(stream, cold=True) == 120
    assert [shard.changed_days for shard in EventCountJob.runs] == [[first_day + n for n in (1, 2, 3)]] * 2


def test_a_generation_is_published_only_once_every_shard_has_it(stream):
    namespace, lease = stream.namespace, build_service_lease(stream.namespace)
    lease.take_over(transaction := Transaction())
    namespace.store.commit(transaction)
    leader, follower = (ShardJobRunner(namespace, "counts", is_live=True) for _ in range(2))
    leader.run_steps([0], lease)
    assert count_published_rows(stream) == 0
    follower.run_steps([1], None)
    assert count_published_rows(stream) == 0
    leader.run_steps([0], lease)
    assert count_published_rows(stream) == 40
    assert [shard.shard_id for shard in EventCountJob.runs] == [0, 1]


def test_deleting_the_state_fences_a_run_in_progress(stream, monkeypatch):
    refresh_shard = EventCountJob.refresh_shard

    def refresh_and_delete_state(job, shard, transaction):
        refresh_shard(job, shard, transaction)
        if len(job.runs) == 1:
            transaction.set_fields(stream.namespace.build_key("stale"), {"row": 1})
            model_state.delete_all_state(stream.namespace)

    monkeypatch.setattr(EventCountJob, "refresh_shard", refresh_and_delete_state)
    assert count_events(stream) == 80
    assert [shard.shard_id for shard in EventCountJob.runs] == [0, 0, 1]
    assert stream.namespace.store.get_all(stream.namespace.build_key("stale")) == {}


def test_a_failed_refit_keeps_the_published_rows_and_is_retried(stream, monkeypatch):
    count_events(stream)
    with monkeypatch.context() as patch, pytest.raises(JobFailedError, match="ZeroDivisionError"):
        patch.setattr(EventCountJob, "refresh_shard", lambda job, shard, _: {"x": 1 / (1 - shard.shard_id)})
        count_events(stream, cold=True)
    assert count_published_rows(stream) == 40
    assert count_events(stream, cold=True) == 80
    assert job_errors.read_errors(stream.namespace) == {}


def test_state_of_another_format_is_recomputed(stream, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shard_runner, "STATE_FORMAT", "")
        count_events(stream)
    follower = ShardJobRunner(stream.namespace, "counts", is_live=True)
    add_sightings(stream, 0, count=1, offset_s=100)
    follower.run_steps([0, 1], None)
    assert len(EventCountJob.runs) == 2 and not follower.has_served("")
    assert count_events(stream) == 81
    assert [shard.is_new_generation for shard in EventCountJob.runs] == [True, True]


def test_a_refresh_that_a_starting_service_fences_hands_over_to_it(stream, monkeypatch):
    namespace, stop, futures = stream.namespace, threading.Event(), []

    def start_service(job, transaction, cold):
        if not futures:
            futures.append(pool.submit(service.run_model_service, namespace, stop))
            wait_until(lambda: service.is_service_running(namespace))

    monkeypatch.setattr(EventCountJob, "fit", start_service)
    monkeypatch.setattr(service, "MAX_FORECAST_PRIORITY_S", 0)
    with ThreadPoolExecutor(1) as pool:
        try:
            assert count_events(stream) == 80
        finally:
            stop.set()
    assert futures[0].result() is None
