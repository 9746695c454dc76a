"""Record rules 4 and 5: jumps far ahead, timestamp outliers, and resumption after a pause."""

import random

import numpy as np
import pytest

from celltide.errors import CelltideError
from celltide.records import DAY_S
from celltide.status import read_status
from streams.admin.held_records import discard_held_records
from streams.cli.status import describe_records
from streams.engine.aggregates import count_day_bitset_words
from streams.engine.window import get_lead_days
from streams.runtime.ingest.jumps import confirm_held_jump
from streams.runtime.ingest.pipeline import apply_held_records, ingest_batches
from streams.storage.snapshot import read_manifests
from streams.storage.stream_time_tracker import read_histogram, read_window
from tests.support import engine_oracle
from tests.support.engine_harness import (
    START_S,
    TIMEZONE,
    StreamHarness,
    assert_matches_oracle,
    create_namespace,
    ingest_records,
    make_parsed_batch,
    make_record,
)


@pytest.fixture
def namespace(tmp_path):
    return create_namespace(tmp_path / "s.db", shards=1)


def make_records(count, first_day, day_count):
    """``count`` distinct calls, evenly spaced over ``day_count`` days from ``first_day``."""
    times = np.linspace(first_day * DAY_S, (first_day + day_count) * DAY_S - 7200, count).astype(int)
    return [make_record(time, f"p{index % 50}", "hub", cell="x") for index, time in enumerate(times.tolist())]


def read_counted_records(namespace):
    return read_status(namespace)["records"]["counted"]


def ingest_confirmed(namespace, records):
    return ingest_batches(namespace, [("file", [make_parsed_batch(records)])], confirm_jump=True)


@pytest.mark.parametrize(("count", "day_count"), [(6000, 88), (6000, 1), (100, 1), (1, 1)])
def test_a_wrong_year_file_changes_nothing(namespace, count, day_count):
    ingest_records(namespace, make_records(4400, 0, 88))
    before = read_status(namespace)
    with pytest.raises(CelltideError, match=rf"{count:,} of {count:,} records, dated 2026-03-25.*--confirm"):
        ingest_records(namespace, make_records(count, 365, day_count))
    assert read_status(namespace) == before
    ingest_records(namespace, make_records(50, 88, 1))
    assert read_counted_records(namespace) == 4450


def test_a_file_is_checked_against_its_total_expiry(namespace):
    ingest_records(namespace, make_records(880, 0, 88))
    later_records = make_records(800, 100, 80)
    with pytest.raises(CelltideError, match="would expire 880 of 880 stored events"):
        ingest_records(namespace, later_records)
    ingest_confirmed(namespace, later_records)
    assert read_counted_records(namespace) == 800


def test_a_confirmed_jump_expires_the_history_and_later_files_need_no_flag(namespace):
    ingest_records(namespace, make_records(4400, 0, 88))
    files = make_records(40, 365, 1), make_records(40, 366, 1)
    ingest_confirmed(namespace, files[0])
    ingest_records(namespace, files[1])
    assert_matches_oracle(namespace, engine_oracle.compute_events(*files))
    assert min(read_manifests(namespace)[0].row_counts_by_day) >= read_window(namespace).first_day


@pytest.mark.parametrize("has_worker", [True, False])
def test_a_jump_on_a_topic_is_held_until_confirmed(namespace, has_worker):
    history, later_records = make_records(880, 0, 88), make_records(6000, 365, 2)
    stream = StreamHarness(namespace).apply_records(history).commit()
    stream_time = read_status(namespace)["stream_time"]
    stream.apply_records(later_records).commit(checkpoint=True)
    assert_matches_oracle(namespace, engine_oracle.compute_events(history))
    assert read_status(namespace)["stream_time"] == stream_time
    assert read_status(namespace)["held"] == {"records": 6000, "first": "2026-03-25", "last": "2026-03-26"}
    assert "Held: 6,000 records dated 2026-03-25 to 2026-03-26" in describe_records(read_status(namespace))
    if has_worker:
        confirm_held_jump(namespace)
        stream.commit()
    else:
        apply_held_records(namespace)
    assert_matches_oracle(namespace, engine_oracle.compute_events(later_records))
    assert read_status(namespace)["held"] is None
    assert confirm_held_jump(namespace) is None


@pytest.mark.parametrize("is_checkpointed", [True, False])
def test_discarded_records_do_not_count_when_stream_time_reaches_them(namespace, is_checkpointed):
    history, later_records = make_records(880, 0, 88), make_records(300, 364, 3)
    stream = StreamHarness(namespace).apply_records(history).commit()
    stream.apply_records(make_records(600, 365, 2)).commit(checkpoint=is_checkpointed)
    before = read_status(namespace)
    assert (discard_held_records(namespace), discard_held_records(namespace)) == (600, 0)
    assert read_status(namespace) == before | {"held": None}
    assert_matches_oracle(namespace, engine_oracle.compute_events(history))
    ingest_confirmed(namespace, later_records)
    assert_matches_oracle(namespace, engine_oracle.compute_events(later_records))
    assert (read_counted_records(namespace), read_histogram(namespace)[1].sum()) == (300, 300)


@pytest.mark.parametrize("history_days", [30, 90])
def test_small_files_after_a_two_week_pause_count(namespace, history_days):
    records = make_records(history_days * 50, 0, history_days)
    ingest_records(namespace, records)
    for day in range(history_days + 14, history_days + 17):
        records += (file := make_records(40, day, 1))
        assert ingest_records(namespace, file)["records"]["counted"] == 40
    assert read_window(namespace).stream_time == records[-1]["time"]
    assert_matches_oracle(
        namespace, engine_oracle.filter_to_window(engine_oracle.compute_events(records), TIMEZONE, 90)
    )


def test_recent_records_still_count_after_many_older_ones(namespace):
    ingest_records(namespace, make_records(30, 60, 1))
    ingest_records(namespace, make_records(20_000, 0, 2))
    assert read_counted_records(namespace) == 20_030


def test_later_bursts_of_a_sparse_feed_count(namespace):
    bursts = [row for day in range(20, 80, 10) for row in make_records(20, day, 0.1)]
    assert ingest_records(namespace, make_records(2000, 0, 10) + bursts)["records"]["counted"] == 2120


@pytest.mark.parametrize("wrong_day", [-365, 365])
@pytest.mark.parametrize("arrival", ["one file", "wrong rows first", "wrong rows last"])
def test_wrong_year_rows_do_not_block_good_ones(namespace, wrong_day, arrival):
    wrong_rows, good_rows = make_records(51, wrong_day, 5), make_records(6000, 0, 5)
    if arrival == "wrong rows last":
        StreamHarness(namespace).apply_records(good_rows).commit().apply_records(wrong_rows).commit()
    else:
        for file in [wrong_rows + good_rows] if arrival == "one file" else [wrong_rows, good_rows]:
            ingest_records(namespace, file)
    assert (read_counted_records(namespace), read_status(namespace)["records"]["outside_window"]) == (
        6000,
        51,
    )
    assert read_window(namespace).stream_time == good_rows[-1]["time"]


def test_a_large_wrong_year_file_in_an_empty_store_deletes_nothing_that_follows(namespace):
    ingest_records(namespace, make_records(6000, 365, 5))
    ingest_records(namespace, make_records(8000, 0, 5))
    assert (read_counted_records(namespace), read_status(namespace)["held"]["records"]) == (8000, 6000)


@pytest.mark.parametrize("lead_s", [1800, 3 * 3600, 3 * DAY_S, 40 * DAY_S])
def test_a_few_wrong_clocks_neither_move_stream_time_nor_expire_anything(namespace, lead_s):
    records = make_records(900, -89, 88) + [make_record(2 * index, f"p{index % 50}") for index in range(3600)]
    stream = StreamHarness(namespace).apply_records(records).commit()
    stream.apply_records([make_record(7200 + lead_s + 1200 * index, "fast") for index in range(5)]).commit()
    assert read_window(namespace).stream_time == START_S + 7198
    assert read_counted_records(namespace) == len(records) + (5 if lead_s < 30 * DAY_S else 0)


@pytest.mark.parametrize("seed", range(4))
def test_outliers_and_a_held_jump_give_the_same_answers_in_any_order(namespace, seed):
    counted_records = make_records(60, 0, 70) + make_records(3000, 70, 1) + make_records(5, 85, 1)
    records, stream = counted_records + make_records(200, 400, 3), StreamHarness(namespace)
    if seed % 2:
        records.reverse()
    else:
        random.Random(seed).shuffle(records)
    for start in range(0, len(records), batch_size := [97, 150, 400, 700][seed]):
        stream.apply_records(records[start : start + batch_size]).commit()
    assert_matches_oracle(namespace, engine_oracle.compute_events(counted_records))
    assert (read_window(namespace).stream_time, read_status(namespace)["held"]["records"]) == (
        counted_records[3059]["time"],
        200,
    )


def test_a_late_record_that_ends_an_outliers_lead_keeps_active_days_exact(namespace):
    # Days 80 and -48 share a bit in the ring of active days.
    records, late_record = make_records(3000, 0, 1), make_record(-48 * DAY_S, "p1", "hub")
    stream = StreamHarness(namespace).apply_records([*records, make_record(80 * DAY_S, "p1", "hub")]).commit()
    assert read_counted_records(namespace) == 3001
    stream.apply_records([late_record]).commit()
    assert_matches_oracle(namespace, engine_oracle.compute_events([*records, late_record]))


def test_the_window_and_its_lead_fit_the_ring_of_active_days():
    assert all(days + get_lead_days(days) <= 64 * count_day_bitset_words(days) for days in range(1, 1000))
