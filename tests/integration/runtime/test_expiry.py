"""A worker's backlog can move the window further than the models expect."""

import json

from celltide import Client
from celltide.records import DAY_S
from tests.support.engine_harness import ingest_records, make_record
from tests.support.shard_jobs import run_shard_jobs


def make_sightings(days, cell):
    return [
        make_record(day * DAY_S + 36_000 + index, f"user{index}", f"contact{index}", cell=cell)
        for day in days
        for index in range(20)
    ]


def test_deferred_tables_are_stored_before_a_backlog_expires_them(harness):
    namespace = harness.open_namespace(window_days=30)
    ingest_records(namespace, make_sightings([0], "a") + make_sightings([1], "b") + make_sightings([7], "c"))
    run_shard_jobs(namespace, "mobility", "mobility_revisions")

    def read_stored_trips():
        answer = Client(namespace.settings).mobility(
            "trips", period="week", end="2025-03-31", stored_only=True
        )
        return [(row["origin"], row["destination"], row["subscribers"]) for row in answer["rows"]]

    assert read_stored_trips() == []
    harness.send_messages([json.dumps(record).encode() for record in make_sightings(range(8, 40), "a")])
    harness.drain_topics(harness.create_task(window_days=30), window_days=30)
    assert Client(namespace.settings).mobility("presence", end="2025-03-31", hours="0-23")["rows"] == []
    assert read_stored_trips() == [("a", "b", 20)]
