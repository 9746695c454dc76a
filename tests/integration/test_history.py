"""History outside the store, in a directory and on a real S3 server."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import polars as pl
import pytest
import redis

from celltide.errors import ConfigurationError, FencedError, InvalidStateError, StoreUnreachable
from celltide.layout import erasure, history_garbage
from celltide.layout.catalogue import list_namespaces
from celltide.layout.history import ShardHistory
from celltide.layout.history_garbage import delete_all_objects, maintain_history, read_referenced_paths
from celltide.layout.history_location import MARKER_PATH, open_objects, read_location
from celltide.layout.model_state import ModelState
from celltide.namespace import Namespace
from celltide.records import DAY_S
from celltide.settings import Settings, load_settings
from celltide.store import Transaction, open_store
from celltide.store.objects import DirectoryObjectStore, S3ObjectStore, open_object_store
from celltide.store.redis import RedisStore
from scripts.servers import S3, Redis
from streams.admin.backup import back_up_namespace
from streams.admin.forget import forget_subscribers
from streams.admin.restore import restore_backup
from streams.jobs.export_tables import ExportOptions, iter_export_frames
from streams.runtime.erasure import resume_erasure
from tests.support.engine_harness import (
    StreamHarness,
    create_namespace,
    export_table,
    ingest_records,
    make_record,
)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(params=["directory", "s3"])
def location(request, tmp_path):
    if request.param == "s3":
        return f"{request.getfixturevalue('s3_server').address}/{uuid.uuid4().hex}"
    return str(tmp_path / "history")


@pytest.fixture
def isolated_redis(tmp_path):
    with Redis(tmp_path / "redis") as server:
        yield server


def make_calls(days):
    return [
        make_record(day * DAY_S + 36_000 + 100 * index, f"a{index % 7}", f"b{index % 5}", cell="c1")
        for day in days
        for index in range(30)
    ]


def assert_holds_records(namespace, records, tmp_path):
    """Compare `namespace`, opened without the setting `history`, with an embedded store of `records`."""
    reference = create_namespace(tmp_path / "reference.db", window_days=namespace.settings.window_days)
    ingest_records(reference, records)
    reopened = Namespace.open(
        Settings(store=namespace.settings.store, namespace=namespace.name, key="ab" * 32)
    )
    for table in ("features", "edges"):
        assert export_table(reopened, table).equals(export_table(reference, table))
    assert read_events(reopened).equals(read_events(reference))
    assert len(read_events(reopened)) == len(records)


def read_events(namespace):
    return pl.concat(iter_export_frames(namespace, "events", ExportOptions())).sort(pl.all())


def list_paths(namespace):
    return {entry.path for entry in open_objects(namespace).list_objects()} - {MARKER_PATH}


def count_stored_blobs(namespace):
    keys = [namespace.build_key(f"shard:{shard_id}:state") for shard_id in range(namespace.settings.shards)]
    return sum(map(namespace.store.count_fields, keys))


def collect_after(namespace, monkeypatch, delay_s):
    with monkeypatch.context() as patch:
        patch.setattr(history_garbage, "time", SimpleNamespace(time=lambda: time.time() + delay_s))
        maintain_history(namespace)


def save_model_state(namespace, payload):
    ModelState(namespace, "job").write_shard_state(transaction := Transaction(), 0, payload)
    namespace.store.commit(transaction)


def save_snapshot(server):
    with redis.from_url(server.address) as client:
        client.save()


def restart_from_snapshot(server):
    server.kill()
    server.start()


def test_an_existing_namespace_moves_out_of_the_store_beside_its_writer(redis_url, location, tmp_path):
    namespace = create_namespace(redis_url)
    writer = StreamHarness(namespace).apply_records(make_calls(range(3))).commit(checkpoint=True)
    assert count_stored_blobs(namespace) == 3 * 7
    maintain_history(create_namespace(redis_url, namespace=namespace.name, history=location))
    writer.apply_records(make_calls([3])).commit(checkpoint=True)
    assert count_stored_blobs(namespace) == 0
    assert len(read_referenced_paths(namespace)) == 3 * 9
    assert_holds_records(namespace, make_calls(range(4)), tmp_path)


def test_expired_days_are_deleted_after_the_grace_period(location, tmp_path, monkeypatch):
    namespace = create_namespace(
        tmp_path / "store.db", history=location, window_days=3, history_grace_hours=2
    )
    ingest_records(namespace, make_calls(range(3)))
    old_paths = list_paths(namespace)
    for day in (3, 4, 5, 6):
        ingest_records(namespace, make_calls([day]))
    collect_after(namespace, monkeypatch, 1.9 * 3600)
    assert old_paths <= list_paths(namespace)
    collect_after(namespace, monkeypatch, 2.1 * 3600)
    assert list_paths(namespace) == read_referenced_paths(namespace)
    assert old_paths.isdisjoint(list_paths(namespace))
    assert_holds_records(namespace, make_calls([4, 5, 6]), tmp_path)


def test_a_rollback_finds_its_objects_and_the_lost_ones_are_collected(
    isolated_redis, location, tmp_path, monkeypatch
):
    namespace = create_namespace(isolated_redis.address, history=location, window_days=2)
    writer = StreamHarness(namespace).apply_records(make_calls([0, 1])).commit(checkpoint=True)
    save_snapshot(isolated_redis)
    writer.apply_records(make_calls([2])).commit(checkpoint=True)
    maintain_history(namespace)
    restart_from_snapshot(isolated_redis)
    assert_holds_records(namespace, make_calls([0, 1]), tmp_path)
    with pytest.raises(FencedError):
        writer.apply_records(make_calls([3])).commit(checkpoint=True)
    StreamHarness(namespace).apply_records(make_calls([2])).commit(checkpoint=True)
    for delay_s in (DAY_S, 3 * DAY_S):
        collect_after(namespace, monkeypatch, delay_s)
    assert list_paths(namespace) == read_referenced_paths(namespace)
    assert_holds_records(namespace, make_calls([1, 2]), tmp_path)


def test_a_killed_writer_loses_only_its_uncommitted_objects(redis_url, location, tmp_path, monkeypatch):
    namespace = create_namespace(redis_url, history=location)
    ingest_records(namespace, make_calls([0]))
    program = f"""
import os, signal
from celltide.store.redis import RedisStore
from tests.integration.test_history import StreamHarness, create_namespace, make_calls
writer = StreamHarness(create_namespace({redis_url!r}, namespace={namespace.name!r}))
RedisStore.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
writer.apply_records(make_calls([0, 1])).commit(checkpoint=True)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert result.returncode == -signal.SIGKILL
    assert list_paths(namespace) > read_referenced_paths(namespace)
    for delay_s in (DAY_S, 3 * DAY_S):
        collect_after(namespace, monkeypatch, delay_s)
    assert list_paths(namespace) == read_referenced_paths(namespace)
    assert_holds_records(namespace, make_calls([0]), tmp_path)


def test_a_suspended_writer_cannot_commit_an_object_that_was_collected(tmp_path, monkeypatch):
    namespace = create_namespace(tmp_path / "store.db", history=str(tmp_path / "history"))
    history = ShardHistory(namespace, 0)
    history.write_blob(transaction := Transaction(), "model:../name", b"content")
    maintain_history(namespace)
    namespace.store.commit(transaction)
    history.write_blob(transaction := Transaction(), "model:../name", b"late")
    collect_after(namespace, monkeypatch, DAY_S)
    with pytest.raises(FencedError):
        namespace.store.commit(transaction)
    assert {name: history.read_blob(name) for name in history.list_blobs()} == {"model:../name": b"content"}


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_forget_deletes_every_older_object_at_once_and_survives_a_restart(
    isolated_redis, location, tmp_path, monkeypatch, is_interrupted
):
    namespace, records = create_namespace(isolated_redis.address, history=location), make_calls([0, 1])
    writer = StreamHarness(namespace)
    for part in (records[:10], records[10:]):
        writer.apply_records(part).commit(checkpoint=True)
    ShardHistory(namespace, 0).write_blob(Transaction(), "rows:0", b"an upload that was never committed")
    save_model_state(namespace, b"arrays from before the erasure")
    save_snapshot(isolated_redis)
    old_paths = list_paths(namespace)
    settings = Settings(store=isolated_redis.address, key="ab" * 32)
    if is_interrupted:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for store_class in (DirectoryObjectStore, S3ObjectStore):
                patch.setattr(store_class, "delete_objects", Mock(side_effect=KeyboardInterrupt))
            list(forget_subscribers(settings, ["a1"]))
        assert erasure.read_state(namespace) == "persistence_pending"
        assert resume_erasure(namespace)
    else:
        list(forget_subscribers(settings, ["a1"]))
    assert erasure.read_state(namespace) == "complete"
    assert list_paths(namespace) == read_referenced_paths(namespace)
    assert len(old_paths - list_paths(namespace)) > 6
    assert sum(path.startswith("models/job-") for path in old_paths - list_paths(namespace)) == 1
    restart_from_snapshot(isolated_redis)
    assert resume_erasure(namespace)
    assert_holds_records(namespace, [record for record in records if record["caller"] != "a1"], tmp_path)


def test_forget_deletes_no_object_if_redis_loses_the_purge(isolated_redis, tmp_path, monkeypatch):
    namespace = create_namespace(isolated_redis.address, history=str(tmp_path / "history"))
    ingest_records(namespace, make_calls([0]))
    save_snapshot(isolated_redis)
    monkeypatch.setattr(RedisStore, "persist_writes", lambda *_: restart_from_snapshot(isolated_redis))
    with pytest.raises(InvalidStateError, match="lost writes"):
        list(forget_subscribers(Settings(store=isolated_redis.address, key="ab" * 32), ["a1"]))
    assert_holds_records(namespace, make_calls([0]), tmp_path)


def test_model_state_is_one_object_and_its_loss_discards_every_jobs_state(location, tmp_path):
    namespace = create_namespace(tmp_path / "store.db", history=location)
    state, other_state = ModelState(namespace, "job"), ModelState(namespace, "other")
    other_state.write_merged_revisions(transaction := Transaction(), ["a"])
    namespace.store.commit(transaction)
    for payload in (b"first", b"", b"last"):
        save_model_state(namespace, payload)
        maintain_history(namespace)
        assert state.read_shard_state(0) == (payload or None)
        assert [open_objects(namespace).read_object(path) for path in list_paths(namespace)] == [
            payload
        ] * bool(payload)
    assert other_state.read_progress().merged_revisions == ["a"]
    open_objects(namespace).delete_objects(list(list_paths(namespace)))
    assert state.read_shard_state(0) is None and other_state.read_progress().merged_revisions == []


def test_a_moved_directory_is_refused_until_the_setting_names_it(tmp_path):
    store = tmp_path / "store.db"
    namespace = create_namespace(store, history=str(tmp_path / "old"))
    ingest_records(namespace, make_calls([0]))
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ConfigurationError, match=r"is not at .*/old/"):
        read_events(namespace)
    with pytest.raises(ConfigurationError, match=r"is not at .*/other/"):
        create_namespace(store, namespace=namespace.name, history=str(tmp_path / "other"))
    namespace = create_namespace(store, namespace=namespace.name, history=str(tmp_path / "new"))
    assert_holds_records(namespace, make_calls([0]), tmp_path)
    open_objects(namespace).delete_objects(sorted(read_referenced_paths(namespace)))
    with pytest.raises(InvalidStateError, match=r"object .*shard-0/.* is missing"):
        read_events(namespace)


def test_deleting_a_namespaces_objects_spares_its_neighbour(location, tmp_path):
    namespaces = [create_namespace(tmp_path / "store.db", history=location) for _ in range(2)]
    for namespace in namespaces:
        ingest_records(namespace, make_calls([0]))
    delete_all_objects(namespaces[0])
    assert open_object_store(read_location(namespaces[0])).list_objects() == []
    assert_holds_records(namespaces[1], make_calls([0]), tmp_path)


def test_a_backup_restores_after_the_store_and_its_objects_are_lost(s3_server, tmp_path):
    location, records = f"{s3_server.address}/{uuid.uuid4().hex}", make_calls(range(3))
    source = create_namespace(tmp_path / "source.db", history=location)
    writer = StreamHarness(source).apply_records(records[:60]).commit(checkpoint=True)
    writer.apply_records(records[60:]).commit()
    back_up_namespace(source, path := tmp_path / "backup")
    delete_all_objects(source)
    settings = Settings(store=str(tmp_path / "new.db"), key="ab" * 32)
    restore_backup(settings, path)
    restored, _ = restore_backup(settings, path, force=True)
    assert count_stored_blobs(restored) == 0 < len(read_referenced_paths(restored))
    directories = {entry.path.partition("/")[0] for entry in open_object_store(location).list_objects()}
    assert [f"{location}/{directory}" for directory in directories] == [read_location(restored)]
    assert_holds_records(restored, records, tmp_path)


def test_an_unusable_bucket_is_named_and_leaves_no_namespace(s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(StoreUnreachable, match=r"s3://celltide/refused.*403"):
        create_namespace(tmp_path / "store.db", namespace="n", history=f"{s3_server.address}/refused")
    assert list_namespaces(open_store(str(tmp_path / "store.db"))) == []


@pytest.mark.parametrize("value", ["gs://bucket", "s3://", "s3://key:secret@bucket", "s3://bucket/a/../b"])
def test_an_invalid_location_is_refused(value):
    with pytest.raises(ConfigurationError, match="Setting 'history': must be a directory or"):
        load_settings(history=value)
