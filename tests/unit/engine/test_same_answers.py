"""The same records give the same results, however they arrive."""

import random

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from celltide.records import DAY_S
from celltide.status import read_status
from streams.engine import day_cache
from streams.runtime.ingest.pipeline import ingest_batches
from streams.storage import shard
from streams.views.activity import ActivityView
from streams.views.edge_details import EdgeDetailView
from streams.views.graph import GraphView
from tests.support import engine_oracle
from tests.support.engine_harness import (
    TIMEZONE,
    StreamHarness,
    assert_matches_oracle,
    create_namespace,
    ingest_records,
    make_parsed_batch,
    make_record,
    read_activity,
)


def generate_edge_case_records(rng, events, span_days):
    """Use few subscribers, and cluster events around midnight, to reach the boundary of every rule."""
    subscribers, records, used_keys = ["007", "7", *"abcdef"], [], set()
    for event_index in range(events):
        kind = rng.choice(["call", "call", "sms", "sms", "missed", "data"])
        caller, callee = rng.choice([*subscribers, None]), rng.choice(subscribers)
        if kind == "data":
            caller, callee = callee, None
        time = rng.randrange(span_days) * DAY_S + rng.choice([-3600, -7200, rng.randrange(DAY_S)])
        time += rng.randrange(-60, 60)
        duration, parts = (
            rng.choice([10, 11, 13, 4000]),
            rng.choice([0, 0, 1, 3 if kind in ("call", "data") else 1]),
        )
        for direction in (
            [None]
            if kind == "data"
            else rng.choice([[None], ["out"], ["in"], ["out", "in"]] + 3 * [["out", "in"]])
        ):
            time += rng.choice([0, 5, -30, 31])
            if ((key := (caller, callee, kind, time)) in used_keys and direction != "in") or (
                key,
                direction,
            ) in used_keys:
                continue  # the rules leave open which of two different records with one timestamp pairs first
            used_keys |= {key, (key, direction)}
            for part in range(max(parts, 1)):
                id_fields = {"id": f"e{event_index}", "part": part + 1} if parts else {}
                cell = rng.choice(["x", "y", None])
                row = make_record(
                    time + 4000 * part,
                    caller,
                    callee,
                    kind,
                    duration,
                    direction=direction,
                    cell=cell,
                    **id_fields,
                )
                if kind == "data":
                    volumes = rng.sample([None, 1, 70_000, 5 << 32], rng.choice([1, 1, 2]))
                    records += [row | {"bytes": volume} for volume in volumes]
                    row = records[-1]
                records += [row] * rng.choice([1, 1, 1, 2, 3])
                if parts and rng.random() < 0.1:
                    records.append(row | {"time": row["time"] + rng.choice([1, 100])})
    return records


def stream_with_random_restarts(namespace, records, rng, views=()):
    """Random batches, commits and checkpoints, and crashes that send the uncommitted records again."""
    stream, sent_count, committed_count = StreamHarness(namespace), 0, 0
    while committed_count < len(records):
        size = rng.choice([1, 3, 20, 200])
        stream.apply_records(records[sent_count : sent_count + size])
        sent_count += size
        if rng.random() < 0.7:
            stream.commit(checkpoint=rng.random() < 0.2)
            committed_count = sent_count
            for view in views:
                view.sync()
        if rng.random() < 0.15:
            stream, sent_count = StreamHarness(namespace), committed_count


@pytest.fixture(autouse=True)
def lower_checkpoint_thresholds(monkeypatch):
    monkeypatch.setattr(shard, "MIN_CHECKPOINT_ROWS", 5000)
    monkeypatch.setattr(day_cache, "MIN_EVICTION_ROWS", 10)


@pytest.mark.parametrize("seed", range(8))
def test_results_are_independent_of_order_batching_and_restarts(tmp_path, seed):
    rng = random.Random(seed)
    records, window_days = generate_edge_case_records(rng, 500, 12), [90, 7][seed % 2]
    events = engine_oracle.filter_to_window(engine_oracle.compute_events(records), TIMEZONE, window_days)

    file_namespace = create_namespace(tmp_path / "s.db", window_days=window_days)
    ingest_records(file_namespace, records)
    assert_matches_oracle(file_namespace, events)

    if seed % 4 < 2:
        rng.shuffle(records)
    else:
        records.sort(key=lambda row: row["time"] + rng.expovariate(1e-4))
    stream_namespace = create_namespace(
        tmp_path / "s.db", window_days=window_days, shards=rng.choice([1, 2, 5])
    )
    activity_view = ActivityView(stream_namespace, "activity")
    stream_with_random_restarts(stream_namespace, records, rng, [activity_view])
    assert_matches_oracle(stream_namespace, events)
    counts = read_status(stream_namespace)["records"]
    assert counts == read_status(file_namespace)["records"]
    assert (counts["read"], counts["counted"], read_status(stream_namespace)["in_flight"]) == (
        len(records),
        len(events),
        0,
    )
    assert_frame_equal(
        read_activity(activity_view).drop("subscribers"),
        engine_oracle.compute_activity(events).drop("subscribers"),
    )
    assert_equal_graphs(
        GraphView(stream_namespace, EdgeDetailView), GraphView(file_namespace, EdgeDetailView)
    )

    ingest_records(stream_namespace, rng.sample(records, len(records) // 2), records)
    assert_matches_oracle(stream_namespace, events)


def assert_equal_graphs(actual, expected):
    def dump_graph(graph_view):
        nodes = np.flatnonzero(graph_view.is_active())
        nodes = nodes[np.argsort(graph_view.pseudonyms[nodes])]
        edge_ids = np.flatnonzero(graph_view.edge_counts.any(axis=1))
        pairs = (
            graph_view.pseudonyms[graph_view.edge_contact[edge_ids]],
            graph_view.pseudonyms[graph_view.edge_node[edge_ids]],
        )
        edge_ids = edge_ids[np.lexsort(pairs)]

        def resolve_cell_names(indptr, cells, *columns):
            owners = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
            return sorted(zip(owners, np.array(graph_view.cell_names)[cells], *columns, strict=True))

        arrays = (
            graph_view.get_features(nodes),
            graph_view.is_client()[nodes],
            graph_view.edge_counts[edge_ids],
            graph_view.get_view(EdgeDetailView).edge_periods[edge_ids],
        )
        return (
            [array.tolist() for array in arrays],
            resolve_cell_names(*graph_view.get_view(EdgeDetailView).get_edge_locations(edge_ids)),
        )

    assert dump_graph(actual) == dump_graph(expected)


def test_input_that_spills_to_disk_gives_the_same_results(tmp_path, monkeypatch):
    monkeypatch.setattr("streams.repartition.spool.MAX_MEMORY_BYTES", 20_000)
    monkeypatch.setattr("streams.repartition.spool.LEGS_PER_GROUP", 50)
    monkeypatch.setattr("streams.runtime.ingest.pipeline.LEGS_PER_COMMIT", 100)
    rng, namespace = random.Random(1), create_namespace(tmp_path / "s.db")
    records = generate_edge_case_records(rng, 600, 12)
    rng.shuffle(records)
    ingest_batches(
        namespace,
        [
            (
                "file",
                (make_parsed_batch(records[start : start + 200]) for start in range(0, len(records), 200)),
            )
        ],
    )
    assert_matches_oracle(namespace, engine_oracle.compute_events(records))
