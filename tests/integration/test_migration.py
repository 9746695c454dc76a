"""The migration from store format 1, on the stores that release 0.1.0 wrote."""

import itertools
import json
import time
from contextlib import nullcontext, suppress

import pytest

from celltide import refresh_models
from celltide.errors import CelltideError, FencedError
from celltide.layout import migration
from celltide.namespace import Namespace
from celltide.settings import Settings
from celltide.store import Transaction
from streams.cli.refresh import run_refresh
from streams.runtime.ingest.pipeline import ingest_files
from streams.runtime.scheduler import service
from streams.storage.shard_set import ShardSet
from tests.compatibility import stores
from tests.support.engine_harness import export_table


class SimulatedKill(BaseException):
    pass


def open_reader(address):
    return Namespace.open(Settings(store=str(address), key=stores.ENVIRONMENT["CELLTIDE_KEY"]))


def open_writer(reader):
    return Namespace(reader.store, reader.name, reader.settings, create=True)


@pytest.fixture(params=["sqlite", "redis"])
def reader(request, tmp_path):
    is_redis = request.param == "redis"
    with stores.run_redis(tmp_path) if is_redis else nullcontext(tmp_path / "s.db") as address:
        (stores.restore_redis if is_redis else stores.restore_sqlite)(address)
        yield open_reader(address)


def dump_store(namespace):
    return {key: namespace.store.get_all(key) for key in namespace.store.list_keys("")}


def write_fields(namespace, name, values):
    transaction = Transaction()
    transaction.set_fields(namespace.build_key(name), values)
    namespace.store.commit(transaction)


def read_formats(namespace):
    """Return the stored format of the namespace, then that of each shard's head."""
    fields = [("meta", "meta"), *((f"shard:{shard}", "head") for shard in range(stores.SHARD_COUNT))]
    return [
        json.loads(namespace.store.get(namespace.build_key(key), name)).get("format") for key, name in fields
    ]


def test_a_reader_writes_nothing(reader):
    before = dump_store(reader)
    reopened = open_reader(reader.settings.store)
    assert reopened.store.count_fields(reopened.build_key("features")) > 50
    assert (read_formats(reader), dump_store(reader)) == ([1, None, None], before)


@pytest.mark.parametrize("start_writer", [open_writer, ShardSet])
def test_a_writer_migrates_and_fences_a_suspended_owner(reader, start_writer):
    key, expected_edges = reader.build_key("shard:0"), export_table(reader, "edges")
    old_commit = Transaction()
    old_commit.require_value(key, "fence", reader.store.get(key, "fence"))
    old_commit.set_fields(key, {"head": b"{}"})
    start_writer(reader)
    with pytest.raises(FencedError):
        reader.store.commit(old_commit)
    assert read_formats(reader) == [2, 2, 2]
    assert export_table(reader, "edges").equals(expected_edges)


@pytest.mark.parametrize(
    "refresh",
    [run_refresh, lambda settings: refresh_models(store=settings.store, key=settings.key)],
    ids=["command", "function"],
)
def test_a_refresh_migrates_before_the_models_write(tmp_path, monkeypatch, refresh):
    stores.restore_sqlite(path := tmp_path / "s.db")
    formats_at_refresh = []

    def record_formats(namespace, cold, may_defer):
        formats_at_refresh.extend(read_formats(namespace))
        return {}

    monkeypatch.setattr(service, "refresh_models", record_formats)
    refresh(open_reader(path).settings)
    assert formats_at_refresh == [2, 2, 2]


def test_a_migration_killed_after_any_commit_is_finished_by_the_next_writer(tmp_path):
    for commit_limit in itertools.count(1):
        stores.restore_sqlite(path := tmp_path / f"{commit_limit}.db")
        interrupted_reader, commits = open_reader(path), []
        expected_features = export_table(interrupted_reader, "features")

        def commit_then_raise(
            transaction, commit=interrupted_reader.store.commit, commits=commits, limit=commit_limit
        ):
            commits.append(commit(transaction))
            if len(commits) == limit:
                raise SimulatedKill

        interrupted_reader.store.commit = commit_then_raise
        with suppress(SimulatedKill):
            open_writer(interrupted_reader)
        assert export_table(open_reader(path), "features").equals(expected_features)
        writer = open_writer(open_reader(path))
        assert read_formats(writer) == [2, 2, 2]
        assert writer.store.get(writer.build_key("meta"), migration.PENDING_FIELD) is None
        if len(commits) < commit_limit:
            break
    assert commit_limit > 4


@pytest.mark.parametrize(("name", "field"), [("workers", "worker-1"), ("turn", "mark")])
def test_a_live_writer_of_the_release_stops_the_migration(reader, monkeypatch, name, field):
    def renew_heartbeat(_=None, counter=itertools.count()):  # noqa: B008
        write_fields(reader, name, {field: f"{int(time.time()) + next(counter)} cdr"})

    renew_heartbeat()
    monkeypatch.setattr(migration.time, "sleep", renew_heartbeat)
    with pytest.raises(CelltideError, match=r"Stop every process of Celltide 0\.1\.0"):
        open_writer(reader)
    assert read_formats(reader) == [1, None, None]


def test_a_killed_writer_of_the_release_times_out(reader, monkeypatch):
    monkeypatch.setattr(migration, "LOCK_TIMEOUT_S", 0.2)
    write_fields(reader, "workers", {"worker-1": f"{int(time.time()) - migration.HEARTBEAT_TIMEOUT_S} cdr"})
    write_fields(reader, "turn", {"mark": "abandoned"})
    assert read_formats(open_writer(reader)) == [2, 2, 2]


def test_a_file_with_32_bit_id_hashes_counts_once(reader, tmp_path):
    stores.write_inputs(tmp_path / "inputs")
    expected_edges = export_table(reader, "edges")
    writer = open_writer(reader)
    run = ingest_files(writer, [tmp_path / "inputs/cdr.csv"])
    assert (run["records"]["counted"], run["conflicts"]) == (0, 0)
    assert run["records"]["duplicate"] > 1000
    assert export_table(writer, "edges").equals(expected_edges)


def test_later_format_is_rejected(reader):
    write_fields(reader, "meta", {"meta": json.dumps(reader.meta | {"format": 3})})
    with pytest.raises(CelltideError, match="has store format 3"):
        open_reader(reader.settings.store)
