"""`celltide worker` as a process."""

import json
import re
import time
from datetime import timedelta
from urllib.request import urlopen

import polars as pl
import pytest
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from polars.testing import assert_frame_equal

from celltide.layout import heartbeats
from celltide.namespace import Namespace
from celltide.status import read_status
from scripts.workers import read_record_counts, run_cli, wait_until
from streams.cli.status import NO_MODELS_MESSAGE
from streams.runtime import topic_binding
from streams.runtime.ingest.pipeline import ingest_files
from streams.runtime.worker.leader import LeaderThread
from streams.simulator.city import START, City
from tests.support import engine_harness, engine_oracle
from tests.support.kafka_harness import (
    NOON_S,
    SHARD_COUNT,
    assert_tables_equal,
    make_sms_message,
    make_sms_messages,
    read_sms_totals,
)

SUNDAY_S = 1_741_474_800  # 9 March 2025 in Rome, so that the four weeks cross a DST transition


def read_metrics(worker):
    lines = urlopen(f"{worker.metrics_url}/metrics").read().decode().splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if line.startswith("celltide_")}


def describe_group(admin, group):
    """Return the state of the consumer group `group`, and its members' ids."""
    description = admin.describe_groups([group])[group]
    return description["group_state"], [member["member_id"] for member in description["members"]]


def read_copenhagen_records(data_dir):
    calls, sms = (pl.read_csv(data_dir / "copenhagen" / name) for name in ("calls.csv", "sms.csv"))
    calls = calls.with_columns(
        kind=pl.when(pl.col("duration") < 0).then(pl.lit("missed")).otherwise(pl.lit("call")),
        duration=pl.when(pl.col("duration") >= 0).then("duration"),
    )
    sms = sms.rename({"sender": "caller", "recipient": "callee"}).with_columns(kind=pl.lit("sms"))
    return pl.concat([calls, sms], how="diagonal").with_columns(
        pl.col("caller", "callee").cast(pl.String), time=pl.col("timestamp") + SUNDAY_S
    )


@pytest.mark.parametrize("source", ["copenhagen", "simulated"])
def test_a_feed_through_kafka_equals_the_oracle_and_an_ingest(harness, source, request, tmp_path):
    if source == "copenhagen":
        records = read_copenhagen_records(request.getfixturevalue("data_dir")).drop("timestamp")
    else:
        records = City(300).records(START, START + timedelta(7)).with_columns(pl.col("time").dt.epoch("s"))
    records.write_csv(path := tmp_path / "cdr.csv")
    worker = harness.start_worker("--no-models")
    assert (
        f"Sent {len(records):,} "
        in run_cli(harness.settings, "produce", path, "--topic", harness.topic).stdout
    )
    embedded_namespace = Namespace.open(
        harness.copy_settings(store=str(tmp_path / "embedded.db")), create=True
    )
    ingest_files(embedded_namespace, [path])
    events = engine_oracle.compute_events(records)
    wait_until(lambda: harness.has_processed_records(len(records)), [worker])
    assert worker.stop() == 0
    for namespace in (harness.open_namespace(), embedded_namespace):
        assert_frame_equal(
            engine_harness.export_table(namespace, "features"),
            engine_oracle.compute_features(events, "Europe/Rome"),
        )
        assert_frame_equal(
            engine_harness.export_table(namespace, "edges"), engine_oracle.compute_edges(events)
        )
    assert harness.read_record_counts() == read_record_counts(embedded_namespace.settings)


def test_live_replayed_and_file_runs_give_the_same_exports(harness, dirty_cdr_path, reference_settings):
    """Two workers also share the shards, and the replay causes no rebalance of their group."""
    workers = [harness.start_worker("--no-models", slot_delay_s=0) for _ in range(2)]
    wait_until(
        lambda: sorted(len(worker.assigned_shards) for worker in workers) == [SHARD_COUNT // 2] * 2, workers
    )
    run_cli(harness.settings, "produce", dirty_cdr_path, "--topic", harness.topic)
    assignment_counts = [worker.log_text.count("Serving") for worker in workers]
    replay_settings = harness.copy_settings(namespace=harness.settings.namespace + "-again")
    run_cli(replay_settings, "replay", "--topic", harness.topic, "--no-models")
    expected_watermark = read_status(Namespace.open(reference_settings))["closed_until"]
    wait_until(lambda: read_status(harness.open_namespace())["closed_until"] == expected_watermark, workers)
    assert [worker.log_text.count("Serving") for worker in workers] == assignment_counts
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not heartbeats.read_live_workers(harness.open_namespace())
    assert_tables_equal([harness.settings, replay_settings], reference_settings, models=True)
    expected_refusals = read_status(Namespace.open(reference_settings))["refusals"]
    assert expected_refusals and read_status(harness.open_namespace())["refusals"] == expected_refusals
    assert (
        harness.read_record_counts()
        == read_record_counts(replay_settings)
        == read_record_counts(reference_settings)
    )


def test_suspended_worker_is_fenced_and_a_new_partition_is_read(harness, kafka):
    suspended_worker, other_worker = workers = [
        harness.start_worker("--no-models", "--session-timeout", 3) for _ in range(2)
    ]
    wait_until(
        lambda: sorted(len(worker.assigned_shards) for worker in workers) == [SHARD_COUNT // 2] * 2, workers
    )
    harness.send_messages(make_sms_messages(2000))
    suspended_worker.suspend()
    wait_until(
        lambda: len(other_worker.assigned_shards) == SHARD_COUNT and harness.has_processed_records(2000),
        workers,
    )
    harness.send_messages(make_sms_messages(2000, 2000))
    recovery_count = read_metrics(other_worker)["celltide_recoveries_total"]
    suspended_worker.resume()
    with KafkaAdminClient(bootstrap_servers=kafka) as admin:
        admin.create_partitions({harness.topic: 3})
        admin.wait_for_topics([harness.topic])
    harness.send_messages(make_sms_messages(500, 4000), 2)
    wait_until(
        lambda: harness.has_processed_records(4500) and len(other_worker.assigned_shards) == SHARD_COUNT // 2,
        workers,
    )
    assert read_sms_totals(harness.settings) == (4500, 4500)
    # Had the resumed worker acquired its old shards before it rejoined, it would have fenced the other.
    assert read_metrics(other_worker)["celltide_recoveries_total"] == recovery_count


def test_the_leader_runs_the_models_reports_and_fails_over(harness, kafka):
    def send_hours(first_hour, end_hour, records_per_slot):
        times = range(NOON_S + 3600 * first_hour, NOON_S + 3600 * end_hour, 600)
        harness.send_messages(
            [make_sms_message(index, time_s + index) for time_s in times for index in range(records_per_slot)]
        )

    def poll_events(kind):
        events.extend(
            message for partition_messages in consumer.poll(200).values() for message in partition_messages
        )
        return [json.loads(event.value) for event in events if json.loads(event.value)["type"] == kind]

    flags = "--session-timeout", 3, "--output-topic", harness.topic + "-out"
    workers = [harness.start_worker(*flags, slot_delay_s=0, levels="100,200") for _ in range(2)]
    send_hours(0, 6, 20)
    harness.send_messages([b"broken"])
    wait_until(
        lambda: sorted(len(worker.assigned_shards) for worker in workers) == [SHARD_COUNT // 2] * 2, workers
    )
    consumer, events = (
        harness.enter_context(KafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest")),
        [],
    )
    consumer.assign([TopicPartition(harness.topic + "-out", 0)])
    wait_until(lambda: any("T17:50" in event["origin"] for event in poll_events("forecast")), workers)
    assert events[-1].key == b"c1" and len(poll_events("forecast")[-1]["forecasts"]) == 9

    follower, leader = sorted(workers, key=lambda worker: read_metrics(worker)["celltide_leader"])
    metrics = read_metrics(leader)
    assert leader.metrics_url.startswith("http://127.0.0.1:")
    assert [urlopen(f"{leader.metrics_url}/{path}").status for path in ("health", "ready")] == [200, 200]
    assert metrics['celltide_refusals{reason="bad_json"}'] == 1 and metrics["celltide_lag"] == 0
    assert any(name.startswith("celltide_model_age_seconds{") for name in metrics)
    assert metrics["celltide_stream_time_seconds"] == NOON_S + 6 * 3600 - 600 + 19
    assert metrics["celltide_commit_seconds_count"] > 0 and "celltide_lag" not in read_metrics(follower)
    end_offsets = harness.admin.get_end_offsets(harness.topic, [0, 1])
    wait_until(
        lambda: (
            harness.admin.get_group_offsets(
                topic_binding.get_group_id(harness.open_namespace()), harness.topic
            )
            == end_offsets
        ),
        workers,
    )

    leader.kill()
    send_hours(6, 7, 300)
    (change,) = wait_until(lambda: poll_events("level_change"), [follower])
    assert (change["area"], change["from"], change["to"]) == ("c1", "low", "high")


def test_files_that_overlap_the_topic_and_forget_go_through_running_workers(
    isolated_harness, dirty_cdr_path, reference_settings
):
    harness, tmp_path = isolated_harness, isolated_harness.directory
    lines = dirty_cdr_path.read_text().splitlines(keepends=True)
    (recent_path := tmp_path / "recent.csv").write_text("".join([lines[0], *lines[len(lines) // 2 :]]))
    worker = harness.start_worker("--no-models")
    run_cli(harness.settings, "produce", recent_path, "--topic", harness.topic)
    wait_until(lambda: heartbeats.read_live_workers(harness.open_namespace()), [worker])
    assert (
        "--kafka" in run_cli(harness.copy_settings(kafka=None), "ingest", dirty_cdr_path, check=False).stderr
    )
    assert (
        "Workers are running"
        in run_cli(harness.settings, "replay", "--topic", harness.topic, check=False).stderr
    )
    run_cli(harness.settings, "ingest", dirty_cdr_path, "--no-models")
    wait_until(lambda: harness.has_processed_records(2 * len(lines) - 1 - len(lines) // 2), [worker])
    assert_tables_equal([harness.settings], reference_settings)

    phone_number = engine_harness.export_table(harness.open_namespace(), "edges")["caller"][0]
    assert f"your own topic {harness.topic}" in run_cli(harness.settings, "forget", phone_number).stdout
    assert phone_number not in engine_harness.export_table(harness.open_namespace(), "features")["subscriber"]
    assert read_metrics(worker)["celltide_recoveries_total"] == 0
    assert NO_MODELS_MESSAGE in run_cli(harness.settings, "status").stdout

    # A follower runs the global jobs in place of a leader that runs no models.
    follower = LeaderThread(harness.open_namespace(), True, None, lambda: True)
    follower.shard_ids = (1,)
    follower.start()
    try:
        wait_until(lambda: "activity" in read_status(harness.open_namespace())["models"], [worker])
    finally:
        follower.request_stop()
        follower.join()
    assert worker.stop() == 0


@pytest.mark.parametrize("fault", ["flush", "outage"])
def test_worker_exits_on_an_unrecoverable_store_failure(isolated_harness, isolated_redis, kafka, fault):
    commit_timeout_s = 8 if fault == "outage" else 120
    worker = isolated_harness.start_worker(
        "--no-models", "--session-timeout", 4, "--patience", commit_timeout_s
    )
    isolated_harness.send_messages(make_sms_messages(10))
    wait_until(lambda: isolated_harness.has_processed_records(10), [worker])
    group = topic_binding.get_group_id(isolated_harness.open_namespace())
    wait_until(lambda: isolated_harness.admin.get_group_offsets(group, isolated_harness.topic), [worker])
    with KafkaAdminClient(bootstrap_servers=kafka) as admin:
        state, (member_id,) = describe_group(admin, group)
        isolated_redis.kill()
        if fault == "flush":
            isolated_redis.start()
        else:  # the worker keeps its membership for longer than the session timeout
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                assert describe_group(admin, group) == (state, [member_id]) and state == "Stable"
                time.sleep(0.05)
    assert worker.process.wait(60) == 1
    # Besides timestamped log records there is one line, so no traceback.
    (error,) = (line for line in worker.log_text.splitlines() if not re.match(r"\d{4}-\d\d-\d\d ", line))
    assert error.startswith("Error: ")
    assert ("it was flushed" if fault == "flush" else "Nothing was committed for 8 s") in error
    if fault == "flush":  # and a supervisor's restart fails too, instead of starting from an empty store
        restarted_worker = isolated_harness.start_worker()
        assert restarted_worker.process.wait(60) == 1 and "flushed or replaced" in restarted_worker.log_text
