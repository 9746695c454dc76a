"""Two model services on Redis share the shard jobs, and publish what one would."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

from celltide.layout import friends, model_state, routines
from celltide.layout.model_summaries import read_model_summaries
from scripts.workers import wait_until
from streams.jobs.registry import SHARD_JOBS
from streams.runtime.ingest.pipeline import ingest_files
from streams.runtime.scheduler import service
from streams.runtime.scheduler.role import ServiceRole
from streams.runtime.scheduler.shard_runner import ShardJobRunner
from streams.simulator.city import START, City
from tests.support.engine_harness import create_namespace

ROLES = (ServiceRole(True, (0, 2)), ServiceRole(False, (1, 3)))


def read_results(namespace):
    subscribers, rows, names = routines.read_all_routines(namespace)
    cells = [[*names, None][cell] for role in ("home", "work") for cell in rows[role]]
    suggestions = friends.read_all_suggestions(namespace)
    return (
        (subscribers.tolist(), cells, rows["mix"].tolist(), rows["presence"].tolist()),
        (suggestions[0].tolist(), suggestions[1].tobytes()),
        routines.read_population_table(namespace, "residents"),
    )


def test_two_services_each_run_half_of_the_shards_with_the_results_of_one(redis_url, tmp_path, monkeypatch):
    City(600, seed=2).records(START, START + timedelta(days=12)).write_parquet(tmp_path / "cdr.parquet")
    namespace = create_namespace(redis_url, shards=4)
    ingest_files(namespace, [tmp_path / "cdr.parquet"])
    shards_by_runner, refresh_shard, stop = {}, ShardJobRunner._refresh_shard, threading.Event()

    def record_run(runner, plan, data, target):
        shards_by_runner.setdefault(runner, set()).add(data.shard_id)
        refresh_shard(runner, plan, data, target)

    monkeypatch.setattr(ShardJobRunner, "_refresh_shard", record_run)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(service.run_model_service, namespace, stop, lambda r=r: r) for r in ROLES]
        try:
            wait_until(lambda: len(model_state.read_owned_shards(namespace, 60)) == 4)
            service.refresh_models(namespace, cold=True)
        finally:
            stop.set()
    assert [future.result() for future in futures] == [None, None]
    assert Counter(tuple(sorted(shard_ids)) for shard_ids in shards_by_runner.values()) == {
        role.shard_ids: len(SHARD_JOBS) for role in ROLES
    }
    shared_results = read_results(namespace)
    assert len(shared_results[0][0]) >= 600 and shared_results[1][0] and shared_results[2]
    service.refresh_models(namespace, cold=True)
    assert read_results(namespace) == shared_results


def test_a_promoted_service_forecasts_despite_a_short_backlog_and_then_takes_unowned_shards(
    tmp_path, monkeypatch
):
    City(50).records(START, START + timedelta(days=1)).write_parquet(tmp_path / "cdr.parquet")
    namespace, stop = create_namespace(tmp_path / "store.db"), threading.Event()
    ingest_files(namespace, [tmp_path / "cdr.parquet"])
    roles = [ServiceRole(False, (0,), has_backlog=True)]
    monkeypatch.setattr(service, "read_window", read_window := Mock(wraps=service.read_window))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(service.run_model_service, namespace, stop, lambda: roles[-1])
        try:
            wait_until(lambda: model_state.read_owned_shards(namespace, 60))
            assert not service.is_service_running(namespace)
            roles.append(ServiceRole(True, (0,), has_backlog=True))
            wait_until(lambda: read_window.call_count > 3)
            assert read_model_summaries(namespace) == {}
            monkeypatch.setattr(service, "MIN_POSTPONED_FORECAST_LAG_S", float("inf"))
            wait_until(lambda: read_model_summaries(namespace))
            assert set(read_model_summaries(namespace)) == {"activity"}
            roles.append(ServiceRole(True, (0,)))
            wait_until(lambda: {"closeness", "demographics"} <= set(read_model_summaries(namespace)))
        finally:
            stop.set()
    future.result()
