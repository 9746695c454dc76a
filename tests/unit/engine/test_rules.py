"""Each record rule, by example."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from celltide.errors import CelltideError, FencedError
from celltide.layout import features
from celltide.namespace import Namespace
from celltide.privacy.audit import reveal_numbers
from celltide.privacy.erasure_list import add_erased_pseudonyms
from celltide.records import DAY_S, SLOT_S
from celltide.status import read_status
from streams.storage.snapshot import read_manifests
from streams.views.activity import ActivityView
from streams.views.changelog_reader import ChangelogGapError
from streams.views.graph import GraphView
from tests.support import engine_oracle
from tests.support.engine_harness import (
    START_S,
    StreamHarness,
    assert_matches_oracle,
    create_namespace,
    export_table,
    ingest_records,
    make_record,
    read_activity,
)

HOUR_S = 3600
NOON = 11 * HOUR_S  # on Tuesday 25 March, in Rome


@pytest.fixture
def namespace(tmp_path):
    return create_namespace(tmp_path / "s.db")


def export_edges(namespace):
    return export_table(namespace, "edges").rows()


def read_feature_row(namespace, phone_number):
    return features.read_features(namespace, namespace.secret.compute_pseudonym(phone_number))


def commit_individually(namespace, records):
    stream = StreamHarness(namespace)
    for row in records:
        stream.apply_records([row]).commit()


def make_steady_records(days, first_day=0, caller=lambda day, i: f"p{i % 20}"):
    return [
        make_record((first_day + day) * DAY_S + i * SLOT_S, caller(first_day + day, i), "hub", cell="x")
        for day in range(days)
        for i in range(130)
    ]


@pytest.mark.parametrize(
    ("lag_s", "duration", "calls"), [(30, 62, 1), (-30, 58, 1), (31, 60, 2), (-31, 60, 2), (0, 63, 2)]
)
def test_two_records_pair_within_the_tolerances(namespace, lag_s, duration, calls):
    caller_record = make_record(NOON, direction="out", cell="x")
    commit_individually(
        namespace, [make_record(NOON + lag_s, duration=duration, direction="in", cell="y"), caller_record]
    )
    assert export_edges(namespace) == [("a", "b", calls, 60 if calls == 1 else 60 + duration, 0, 0)]
    if calls == 1:
        slot = (START_S + NOON) // SLOT_S
        assert read_activity(ActivityView(namespace)).rows() == [
            ("x", slot, 0, 0, 0, 1, 0, 1, 0),
            ("y", slot, 0, 0, 1, 0, 0, 1, 0),
        ]


def test_pairing_across_midnight_moves_the_event_and_its_contact_day(namespace):
    midnight = 23 * HOUR_S
    commit_individually(
        namespace,
        [
            make_record(NOON),
            make_record(midnight + 5, direction="in"),
            make_record(midnight - 5, direction="out"),
        ],
    )
    assert (
        read_feature_row(namespace, "b")["calls_in_total"],
        read_feature_row(namespace, "b")["days_calls_in"],
    ) == (2, 1)


def test_parts_make_one_call_and_a_conflict_is_counted(namespace):
    part = {"id": "c1", "direction": "out", "duration": 3600}
    records = [
        make_record(18 * HOUR_S + 1800, part=2, **part),
        make_record(17 * HOUR_S + 1800, part=1, **part),
    ]
    commit_individually(namespace, [*records, records[0] | {"duration": 3700}, records[1]])
    assert (
        read_feature_row(namespace, "a")["calls_out_day"],
        read_feature_row(namespace, "a")["seconds_out_day"],
    ) == (1, 7200)
    assert (read_status(namespace)["records"]["duplicate"], read_status(namespace)["conflicts"]) == (3, 1)


def test_identical_sms_count_within_a_source_and_are_duplicates_across_sources(namespace):
    sms, call = make_record(NOON, kind="sms"), make_record(NOON)
    ingest_records(namespace, [sms, sms, call, call], [sms])
    assert export_edges(namespace) == [("a", "b", 1, 60, 2, 0)]
    stream = StreamHarness(namespace)
    for sms_count in (2, 2, 3):
        stream.apply_records([sms]).commit()
        assert export_edges(namespace) == [("a", "b", 1, 60, sms_count, 0)]


def test_reingesting_a_file_stores_no_more_rows(namespace):
    records = [*make_steady_records(2), *[make_record(NOON, kind="sms")] * 3]
    ingest_records(namespace, records)
    row_counts = [manifest.row_counts_by_day for manifest in read_manifests(namespace)]
    assert ingest_records(namespace, records)["records"]["duplicate"] == len(records)
    assert [manifest.row_counts_by_day for manifest in read_manifests(namespace)] == row_counts


def test_missed_calls_self_calls_and_withheld_numbers(namespace):
    ingest_records(
        namespace,
        [make_record(NOON, kind="missed"), make_record(NOON, "c", "c"), make_record(NOON, None, "d")],
    )
    assert export_edges(namespace) == [("a", "b", 0, 0, 0, 1)]
    assert set(read_feature_row(namespace, "a").values()) == {0}
    assert [
        read_feature_row(namespace, "c")["calls_all_total"],
        read_feature_row(namespace, "c")["degree_all"],
    ] == [2, 0]
    assert [
        read_feature_row(namespace, "d")["calls_in_total"],
        read_feature_row(namespace, "d")["degree_all"],
    ] == [1, 0]


def test_day_and_night_follow_the_local_clock_through_daylight_saving(namespace):
    half_past_five_utc = 5 * HOUR_S + 1800
    ingest_records(
        namespace, [make_record(half_past_five_utc + day * DAY_S) for day in (3, 4, 6)]
    )  # Friday, Saturday, Monday
    row = read_feature_row(namespace, "a")
    assert (row["calls_out_night"], row["calls_out_weekend"], row["calls_out_day"]) == (1, 1, 1)


def test_summed_durations_may_exceed_32_bits(namespace):
    ingest_records(namespace, [make_record(NOON, f"p{i}", "hub", duration=86_000) for i in range(51_000)])
    assert read_feature_row(namespace, "hub")["seconds_in_day"] == 51_000 * 86_000 > 2**32


def test_clients_are_those_with_a_record_of_their_own(namespace):
    ingest_records(
        namespace,
        [
            make_record(NOON, direction="out"),
            make_record(NOON, "c", "d", direction="in"),
            make_record(NOON, "e", "f"),
        ],
    )
    graph_view = GraphView(namespace)
    assert sorted(reveal_numbers(namespace, graph_view.pseudonyms[graph_view.is_client()], "test")) == [
        "a",
        "d",
        "e",
        "f",
    ]


@pytest.mark.parametrize("first", [True, False])
def test_a_few_timestamp_outliers_never_move_the_window(namespace, first):
    records, outliers = make_steady_records(3), [make_record(400 * DAY_S + i) for i in range(3)]
    stream = StreamHarness(namespace)
    for part in [outliers, records] if first else [records, outliers]:
        stream.apply_records(part).commit()
    assert_matches_oracle(namespace, engine_oracle.compute_events(records))
    assert read_status(namespace)["records"]["outside_window"] == 3
    assert read_status(namespace)["stream_time"] == "2025-03-27T22:30:00+01:00"


def test_an_early_record_counts_once_the_stream_reaches_it(namespace):
    records = [*make_steady_records(2), make_record(91 * DAY_S), *make_steady_records(90, first_day=2)]
    stream = StreamHarness(namespace).apply_records(records[:261]).commit(checkpoint=True)
    assert read_feature_row(namespace, "a") is None
    stream.apply_records(records[261:]).commit()
    assert_matches_oracle(
        namespace,
        engine_oracle.filter_to_window(
            engine_oracle.compute_events(records), namespace.settings.timezone, 90
        ),
    )


def test_expired_days_are_retracted_and_deleted(tmp_path):
    namespace, store_sizes = create_namespace(tmp_path / "s.db", window_days=4), []
    stream, days = (
        StreamHarness(namespace),
        [make_steady_records(1, day, lambda day, i: f"p{day}-{i}") for day in range(16)],
    )
    for records in days:
        stream.apply_records(records).commit()
        keys = [
            key for key in namespace.store.list_keys(namespace.build_key("")) if not key.endswith("ledger")
        ]
        store_sizes.append(sum(len(value) for key in keys for value in namespace.store.get_all(key).values()))
    assert max(store_sizes[10:]) < 1.1 * max(store_sizes[5:10])
    assert max(shard.aggregates.edges.size for shard in stream.shard_set.shards.values()) < 7 * 260
    assert namespace.store.count_fields(namespace.build_key("directory")) <= 5 * 130 + 1
    assert_matches_oracle(
        namespace, engine_oracle.compute_events([row for records in days[-4:] for row in records])
    )


def test_a_number_that_expires_and_returns_can_still_be_revealed(tmp_path):
    namespace = create_namespace(tmp_path / "s.db", window_days=4)
    stream = StreamHarness(namespace).apply_records([make_record(0)]).commit()
    for day in range(8):
        stream.apply_records(make_steady_records(1, day)).commit()
    assert read_feature_row(namespace, "a") is None
    stream.apply_records([make_record(6 * DAY_S)]).commit()
    assert ("a", "b", 1, 60, 0, 0) in export_edges(namespace)


def test_input_mostly_outside_the_window_changes_nothing(namespace):
    ingest_records(namespace, make_steady_records(2, first_day=200))
    before = read_status(namespace)
    with pytest.raises(CelltideError, match=r"260 of 260 records fall outside the window.*--window-days 202"):
        ingest_records(namespace, make_steady_records(2))
    assert read_status(namespace) == before


def test_a_stale_owner_is_fenced_and_changes_nothing(namespace):
    stale_owner = StreamHarness(namespace).apply_records([make_record(NOON)])
    StreamHarness(namespace).apply_records([make_record(NOON, "c", "d")]).commit()
    with pytest.raises(FencedError):
        stale_owner.commit()
    assert (export_edges(namespace), stale_owner.shard_set.shards) == ([("c", "d", 1, 60, 0, 0)], {})


def test_erasure_yields_the_state_of_the_remaining_records(namespace):
    records = [
        *make_steady_records(3),
        make_record(NOON, "p1", "lonely"),
        make_record(NOON, "p2", "p3", "sms"),
    ]
    stream = (
        StreamHarness(namespace)
        .apply_records(records[:200])
        .commit(checkpoint=True)
        .apply_records(records[200:])
        .commit()
    )
    activity_view = ActivityView(namespace, follower="activity")
    add_erased_pseudonyms(namespace, [namespace.secret.compute_pseudonym("p1")])
    stream.commit().apply_records([make_record(DAY_S, "p4", "p1")]).commit()
    assert_matches_oracle(
        namespace, engine_oracle.compute_events([row for row in records if row["caller"] != "p1"])
    )
    assert namespace.store.count_fields(namespace.build_key("directory")) == 20
    assert (read_status(namespace)["refusals"], read_status(namespace)["in_flight"]) == ({"erased": 1}, 0)
    with pytest.raises(ChangelogGapError):
        activity_view.sync()


def test_concurrent_ingests_are_serialized(namespace):
    files = [make_steady_records(1, day) for day in range(4)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda records: ingest_records(namespace, records), files))
    assert [run["records"]["counted"] for run in runs] == [130] * 4
    assert_matches_oracle(namespace, engine_oracle.compute_events(*files))


def test_duplicates_do_not_turn_outliers_into_inliers(tmp_path):
    namespace, records = create_namespace(tmp_path / "s.db", window_days=7), make_steady_records(4)
    outliers = [make_record(400 * DAY_S + 60 * i) for i in range(30)]
    for file in (records + outliers, records + outliers, records + outliers[:1] * 500):
        ingest_records(namespace, file)
        assert_matches_oracle(namespace, engine_oracle.compute_events(records))
    commit_individually(namespace, outliers[:3] * 10)
    assert_matches_oracle(namespace, engine_oracle.compute_events(records))


def test_outliers_that_arrive_first_delete_nothing(namespace):
    outliers = [make_record(200 * DAY_S + 60 * i) for i in range(60)]
    records = [make_record(8 * i, f"p{i % 50}") for i in range(8000)]
    StreamHarness(namespace).apply_records(outliers).commit().apply_records(records).commit()
    assert read_status(namespace)["records"]["counted"] == 8000


@pytest.mark.parametrize(
    ("window_days", "days", "expected_count"),
    [
        (30, [*np.linspace(0, 20, 150), 48], 150),
        (90, [*np.linspace(0, 1, 10), 365, 366, 367], 10),
        (90, [*np.linspace(0, 0.4, 300), *np.linspace(3, 3.4, 40)], 340),
        (400, [*np.linspace(0, 1, 10), 210], 11),
        (90, range(0, 121, 10), 9),
        (90, [0, 0.1, 0.2, 100], 3),
    ],
)
def test_sparse_feeds_retain_the_expected_record_count(tmp_path, window_days, days, expected_count):
    namespace = create_namespace(tmp_path / "s.db", window_days=window_days)
    assert (
        ingest_records(namespace, [make_record(NOON + int(day * DAY_S)) for day in days])["records"][
            "counted"
        ]
        == expected_count
    )


def test_a_number_is_not_lost_with_an_erased_contact(namespace):
    stream = StreamHarness(namespace).apply_records([make_record(NOON, "gone", "b")]).commit()
    add_erased_pseudonyms(namespace, [namespace.secret.compute_pseudonym("gone")])
    stream.commit().apply_records([make_record(NOON, "gone", "c")]).commit().apply_records(
        [make_record(NOON, "b", "c")]
    ).commit()
    assert export_edges(namespace) == [("b", "c", 1, 60, 0, 0)]


def test_schema_settings_can_change_until_a_namespace_holds_records(tmp_path):
    create_namespace(tmp_path / "s.db", namespace="n")
    ingest_records(create_namespace(tmp_path / "s.db", namespace="n", window_days=7), [make_record(NOON)])
    with pytest.raises(CelltideError, match="window_days = 7, not 8"):
        create_namespace(tmp_path / "s.db", namespace="n", window_days=8)


def test_an_ingest_recreates_a_concurrently_discarded_namespace(namespace):
    namespace.discard_if_unused()
    ingest_records(namespace, [make_record(NOON)])
    assert read_status(Namespace.open(namespace.settings))["records"]["counted"] == 1


def test_a_run_reports_only_its_own_rejections(namespace):
    add_erased_pseudonyms(namespace, [namespace.secret.compute_pseudonym("gone")])
    assert ingest_records(namespace, [make_record(NOON), make_record(NOON, "gone")])["refusals"] == {
        "erased": 1
    }
    assert ingest_records(namespace, [make_record(NOON, "c")])["refusals"] == {}
