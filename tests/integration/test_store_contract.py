"""One contract, run against both stores."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from celltide.errors import CelltideError, FencedError, StoreUnreachable
from celltide.store import Transaction, open_store
from celltide.store.chunking import MAX_COMMIT_ROWS, commit_in_chunks
from scripts.servers import Redis, find_free_ports


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    address = request.getfixturevalue("redis_url") if request.param == "redis" else str(tmp_path / "s.db")
    return open_store(address, create=True)


@pytest.fixture
def key():
    return f"test:[{uuid.uuid4().hex}]*"


def commit_operations(store, *operations):
    transaction = Transaction()
    for action, *arguments in operations:
        getattr(transaction, action)(*arguments)
    store.commit(transaction)


def test_reads_many_fields_in_the_requested_order(store, key):
    commit_operations(store, ("set_fields", key, {n: n for n in range(0, 1200, 2)}))
    numbers = [*range(1200, -1, -1), 4]
    expected = [b"%d" % n if n % 2 == 0 and n < 1200 else None for n in numbers]
    assert store.get_many(key, list(map(str, numbers))) == expected


def test_reads_what_was_written(store, key):
    commit_operations(store, ("set_fields", key, {"a": "1", b"\x00\xff": b"\r\n", 7: 8, "empty": b""}))
    assert store.get_all(key) == {b"a": b"1", b"\x00\xff": b"\r\n", b"7": b"8", b"empty": b""}
    assert store.get_many(key, ["a", "none", "empty"]) == [b"1", None, b""]
    assert store.read([(key, ["a"]), (key, []), (key + "x", None)]) == [{b"a": b"1"}, {}, {}]
    assert (store.get(key, "empty"), store.get(key, "none")) == (b"", None)
    assert (store.count_fields(key), len(store.list_fields(key)), store.list_keys(key[:-3])) == (4, 4, [key])


def test_rename_replaces_the_target_even_with_an_absent_source(store, key):
    commit_operations(store, ("set_fields", key, {"old": 1}), ("set_fields", key + "next", {"new": 2}))
    commit_operations(store, ("rename_key", key + "next", key))
    assert (store.get_all(key), store.list_keys(key)) == ({b"new": b"2"}, [key])
    commit_operations(store, ("rename_key", key + "next", key))
    assert store.list_keys(key) == []


def test_chunked_commits_are_bounded_and_a_scan_reads_every_row(store, key, monkeypatch):
    pseudonyms, transaction, field_counts = np.arange(9000, dtype=np.uint64), Transaction(), [0]
    transaction.set_rows(key, pseudonyms, pseudonyms)
    transaction.delete_fields(key, [n.to_bytes(8) for n in range(5000)])
    commit = store.commit
    monkeypatch.setattr(
        store, "commit", lambda part: [commit(part), field_counts.append(store.count_fields(key))]
    )
    commit_in_chunks(store, transaction)
    assert np.abs(np.diff(field_counts)).max() <= MAX_COMMIT_ROWS
    stored = {field: value for chunk in store.scan(key) for field, value in chunk.items()}
    assert stored == {n.to_bytes(8): n.to_bytes(8, "little") for n in range(5000, 9000)}


def test_a_rename_after_a_full_chunk_is_one_commit(store, key, monkeypatch):
    pseudonyms, transaction, field_counts = np.arange(MAX_COMMIT_ROWS, dtype=np.uint64), Transaction(), set()
    transaction.set_rows(key + "next", pseudonyms, pseudonyms)
    transaction.rename_key(key + "next", key)
    commit = store.commit
    monkeypatch.setattr(
        store, "commit", lambda part: [commit(part), field_counts.add(store.count_fields(key))]
    )
    commit_in_chunks(store, transaction)
    assert field_counts == {MAX_COMMIT_ROWS}


def test_operations_apply_in_order(store, key):
    commit_operations(
        store,
        ("set_fields", key, {"old": 1}),
        ("delete_key", key),
        ("set_fields", key, {"a": 1, "b": 2}),
        ("delete_fields", key, "a"),
    )
    commit_operations(
        store, ("increment_fields", key, {"b": -5, "c": 2**40}), ("increment_fields", key, {"c": 1})
    )
    assert store.get_all(key) == {b"b": b"-3", b"c": b"%d" % (2**40 + 1)}
    commit_operations(store, ("delete_fields", key, "bc"))
    assert store.list_keys(key) == []


@pytest.mark.parametrize(("field_count", "value_size"), [(0, 0), (3, 5), (9000, 5), (3, 2 << 20)])
def test_a_replacement_is_atomic_and_leaves_no_staging_key(store, key, field_count, value_size):
    values = {b"%d" % index: bytes([index % 256]) * value_size for index in range(field_count)}
    commit_operations(store, ("set_fields", key, {"old": 1}))
    commit_operations(store, ("replace_key", key, values), ("set_fields", key, {"later": 2}))
    assert store.get_all(key) == values | {b"later": b"2"}
    assert store.list_keys(key) == [key]
    if hasattr(store, "client"):
        assert store.client.ttl(key) == -1
    with pytest.raises(FencedError):
        commit_operations(
            store, ("require_value", key, "later", "3"), ("replace_key", key, dict.fromkeys(values, b""))
        )
    assert store.get_all(key) == values | {b"later": b"2"}


def test_rows_round_trip(store, key):
    pseudonyms = np.random.default_rng(0).integers(0, 2**64, 60_000, np.uint64)
    rows = np.arange(180_000, dtype=np.uint32).reshape(3, -1).T
    commit_operations(store, ("set_rows", key, pseudonyms, rows))
    assert store.get_all(key) == {
        int(p).to_bytes(8): r.tobytes() for p, r in zip(pseudonyms, rows, strict=True)
    }


def test_fenced_transaction_changes_nothing(store, key):
    commit_operations(store, ("require_value", key, "owner", None), ("set_fields", key, {"owner": "a"}))
    with pytest.raises(FencedError):
        commit_operations(store, ("set_fields", key + "2", {"x": 1}), ("require_value", key, "owner", "b"))
    assert store.get_all(key + "2") == {}


def test_racing_writers_lose_no_update(store, key):
    def increment_counter(_):
        while True:
            current_value = store.get(key, "n")
            try:
                return commit_operations(
                    store,
                    ("require_value", key, "n", current_value),
                    ("set_fields", key, {"n": int(current_value or 0) + 1}),
                )
            except FencedError:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(60)))
    assert store.get(key, "n") == b"60"


def test_a_hash_expires(store, key):
    commit_operations(store, ("set_fields", key, {"a": 1}), ("expire_key", key, 1))
    time.sleep(1.2)
    assert store.get_all(key) == {}
    commit_operations(store, ("set_fields", key, {"b": 1}))
    assert store.get_all(key) == {b"b": b"1"}


def test_an_unreachable_redis_is_named_without_its_password():
    (port,) = find_free_ports(1)
    with pytest.raises(StoreUnreachable, match=str(port)) as error:
        open_store(f"redis://me:hunter2@127.0.0.1:{port}").get("a", "b")
    assert "hunter2" not in str(error.value)


@pytest.mark.redis
def test_full_redis_applies_no_part_of_a_transaction_and_eviction_is_rejected(tmp_path, key):
    with Redis(tmp_path, {"maxmemory": "4mb"}) as server:
        store = open_store(server.address)
        with pytest.raises(StoreUnreachable, match="memory"):
            commit_operations(
                store, ("set_fields", key, {"first": 1}), ("set_fields", key, {"big": bytes(8 << 20)})
            )
        assert store.get_all(key) == {}
        store.client.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(CelltideError, match="noeviction"):
            store.check_durability()


@pytest.mark.redis
def test_eviction_check_works_when_info_omits_maxmemory(tmp_path):
    with Redis(tmp_path) as server:
        store = open_store(server.address)
        parse_info, omitted_fields = store.client.response_callbacks["INFO"], {"maxmemory"}
        store.client.set_response_callback(
            "INFO", lambda reply: {k: v for k, v in parse_info(reply).items() if k not in omitted_fields}
        )
        store.check_durability()
        store.client.config_set("maxmemory-policy", "volatile-lru")
        with pytest.raises(CelltideError, match="volatile-lru"):
            store.check_durability()
        omitted_fields.add("maxmemory_policy")
        store.check_durability()


def test_sqlite_upserts_name_the_conflict_target_that_versions_before_3_35_require(tmp_path, key):
    store, statements = open_store(str(tmp_path / "s.db"), create=True), []
    with store._open_transaction() as connection:
        connection.set_trace_callback(statements.append)
    commit_operations(store, ("set_fields", key, {"a": 1}), ("increment_fields", key, {"a": 2}))
    upserts = [statement for statement in statements if "DO UPDATE" in statement]
    assert ["ON CONFLICT (hash, field)" in statement for statement in upserts] == [True, True]
    assert store.get(key, "a") == b"3"
