"""The small-count rule in the feed's health, the report and the output topic, and the audit identity."""

import json
import uuid
from hashlib import sha256

import httpx
import pytest
from kafka import KafkaConsumer, TopicPartition

from celltide import Client
from celltide.namespace import Namespace
from celltide.privacy.suppression import suppress_status, suppress_zones
from streams.admin.load import load_table
from streams.jobs.report import build_report
from streams.kafka.admin import AdminClient
from streams.outputs import forecast_topic
from streams.runtime.scheduler.service import refresh_models
from tests.support.engine_harness import create_namespace, ingest_records, make_record
from tests.support.small_namespace import (
    AGGREGATE_TOKEN,
    SUBSCRIBER_TOKEN,
    copy_with_tokens,
    make_auth_headers,
    make_calls,
    make_phone_number,
    read_audit_log,
)


@pytest.fixture(scope="module")
def sparse_feed(tmp_path_factory):
    """Three days: 1 record in an unknown cell, 60 records of 15 subscribers, and 64 records of 16."""
    directory = tmp_path_factory.mktemp("sparse_feed")
    namespace = create_namespace(directory / "store.db", timezone="UTC")
    (directory / "cells.csv").write_text("cell,latitude,longitude\n1-1,45,9\n2-2,45.01,9.01\n")
    load_table(namespace, "cells", [directory / "cells.csv"])
    records = [
        make_record(3600, "alone", None, "data", cell="remote"),
        *make_calls(range(150, 154), {"1-1": 15}),
        *make_calls(range(294, 298), {"1-1": 16}),
    ]
    ingest_records(namespace, records)
    refresh_models(namespace)
    return namespace


def test_feed_health_withholds_small_days_and_unknown_cells(sparse_feed, start_server):
    url = start_server(copy_with_tokens(sparse_feed.settings)) + "/v1/status"
    full, suppressed = (
        httpx.get(url, headers=make_auth_headers(token)).json()
        for token in (SUBSCRIBER_TOKEN, AGGREGATE_TOKEN)
    )
    assert [day["counted"] for day in full["days"]] == [1, 60, 64]
    assert full["unknown_cells"] == ["remote"]

    last_date = full["dates"]["last"]
    assert suppressed["days"] == full["days"][-1:]
    assert (suppressed["unknown_cells"], suppressed["withheld"]) == (None, 2)
    assert suppressed["dates"] == {"first": last_date, "last": last_date}
    assert [day["date"] for day in suppressed["quality"]] == [last_date]
    assert suppressed["records"] == full["records"] | {"read": 64, "counted": 64}


def test_status_totals_reveal_no_small_count_by_subtraction(sparse_feed):
    status = Client(sparse_feed.settings).status()
    status["days"][-1] |= {"duplicate": 15, "refusals": {"bad_kind": 20, "bad_cell": 3}}
    status["refusals"] = {"bad_kind": 21, "bad_cell": 3, "bad_time": 16}
    status["records"]["outside_window"] = 2
    suppressed = suppress_status(sparse_feed, status | {"new_field": 1})
    assert (suppressed["days"][0]["duplicate"], suppressed["days"][0]["refusals"]) == (None, {"bad_kind": 20})
    assert suppressed["refusals"] == {"bad_kind": 20, "bad_time": 16}
    expected = {"read": 100, "counted": 64, "duplicate": 0, "outside_window": 0, "refused": 36}
    assert suppressed["records"] == expected
    assert suppressed == suppress_status(sparse_feed, status)


def test_small_zones_and_their_flows_are_omitted():
    zones = [
        {"id": name, "properties": {"subscribers": n}} for name, n in {"a": 16, "b": 40, "c": 15}.items()
    ]
    zones[0]["properties"]["between"] = ["b", "c"]
    flows = [{"from": "a", "to": to, "subscribers": n} for to, n in {"b": 16, "a": 15, "c": 30}.items()]
    suppressed = suppress_zones(None, {"features": zones, "flows": flows, "withheld": 0})
    zones[0]["properties"]["between"] = ["b"]
    assert suppressed == {"features": zones[:2], "flows": flows[:1], "withheld": 3}


def test_report_counts_only_days_with_enough_subscribers(sparse_feed):
    html = build_report(sparse_feed)
    assert "<dt>Counted</dt><dd>64</dd>" in html
    assert "Records counted each day" not in html


def publish_forecasts(namespace, kafka):
    """Return the messages that one publication sends to a new topic."""
    namespace = Namespace(
        namespace.store, namespace.name, namespace.settings.model_copy(update={"kafka": kafka})
    )
    partition = TopicPartition(f"output-{uuid.uuid4().hex}", 0)
    AdminClient(namespace.settings).ensure_topic(partition.topic, 1)
    forecast_topic.publish_forecasts(namespace, partition.topic)
    consumer = KafkaConsumer(bootstrap_servers=kafka, auto_offset_reset="earliest", consumer_timeout_ms=30000)
    try:
        consumer.assign([partition])
        return [json.loads(next(consumer).value) for _ in range(consumer.end_offsets([partition])[partition])]
    finally:
        consumer.close()


def test_output_topic_sends_what_the_aggregate_scope_sees(small_namespace, kafka, start_server):
    messages = {message["area"]: message for message in publish_forecasts(small_namespace, kafka)}
    client = Client(small_namespace.settings)
    names = [*client.activity()["areas"], *(zone["id"] for zone in client.zones()["features"])]
    url = start_server(copy_with_tokens(small_namespace.settings)) + "/v1/forecasts"
    expected = httpx.get(url, params={"area": names}, headers=make_auth_headers(AGGREGATE_TOKEN)).json()[
        "areas"
    ]
    assert messages.keys() == {forecast["area"] for forecast in expected}
    assert min(message["subscribers"] for message in messages.values()) == 16
    assert messages["3-3"]["activity"] == client.forecast("3-3")["activity"]
    for message in messages.values():
        curve, horizons = message["curve"], message["forecasts"]
        assert curve["start"] == horizons[0]["time"] and len(curve["upper"]) == 144
        assert [curve["expected"][entry["horizon_minutes"] // 10 - 1] for entry in horizons] == pytest.approx(
            [entry["expected"] for entry in horizons], rel=1e-3, abs=1e-3
        )


def test_level_change_does_not_reveal_a_withheld_level(tmp_path, kafka):
    namespace = create_namespace(tmp_path / "store.db", levels="20,30")
    ingest_records(namespace, make_calls(range(3), {"1-1": 16, "2-2": 1}))
    refresh_models(namespace)
    assert [message["area"] for message in publish_forecasts(namespace, kafka)] == ["1-1"]
    ingest_records(namespace, make_calls(range(3, 6), {"1-1": 40, "2-2": 40}))
    refresh_models(namespace)
    assert sorted((message["area"], message["type"]) for message in publish_forecasts(namespace, kafka)) == [
        ("1-1", "forecast"),
        ("1-1", "level_change"),
        ("2-2", "forecast"),
    ]


def test_reveal_is_audited_under_the_callers_identity(small_namespace, start_server):
    url, subscriber = (
        start_server(copy_with_tokens(small_namespace.settings)) + "/v1/subscribers/friends",
        make_phone_number("3-3", 1),
    )
    httpx.post(
        url, headers=make_auth_headers(SUBSCRIBER_TOKEN), json={"subscriber": subscriber, "reveal": True}
    )
    Client(small_namespace.settings).friends(subscriber, reveal=True, who="analyst")
    identity = f"token {sha256(SUBSCRIBER_TOKEN.encode()).hexdigest()[:8]}"
    assert [(entry["action"], entry["who"]) for entry in read_audit_log(small_namespace)[-4:]] == [
        ("friends, revealed", identity),
        ("reveal", identity),
        ("friends, revealed", "analyst"),
        ("reveal", "analyst"),
    ]
