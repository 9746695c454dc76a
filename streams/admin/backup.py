"""Writing one namespace to a file, as of one commit, while its workers go on committing.

One atomic read takes the *cut*: the manifests, offsets, counters and sessions. A shard's blobs and changelog
entries up to the cut stay unchanged until its next checkpoint, so they are read afterwards, one at a time.
Owners postpone optional checkpoints meanwhile, and a forced one restarts the backup. Legs that the cut shows
as committed but not applied are read from the repartition topic, so the file depends on no topic.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from celltide.errors import ConfigurationError, InvalidArgumentError, InvalidStateError, OutputError
from celltide.layout import (
    directory,
    erasure,
    key_classes,
    ledger,
    meta,
    producer_sessions,
    reference_tables,
    retired_keys,
    shards,
    topics,
    totals,
)
from celltide.layout.history import ShardHistory
from celltide.layout.key_classes import COMMIT_STATE, SEGMENTS, TRANSACTION_LOG, list_hash_names, matches_any
from celltide.layout.leases import build_batch_lease
from celltide.layout.migration import STORE_FORMAT
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.status import summarize_record_counters
from celltide.store import Store, Transaction
from celltide.store.interface import ReadRequest, encode_value
from streams.admin.archive import ArchiveHeader, ArchiveWriter
from streams.kafka.admin import AdminClient
from streams.kafka.batch_client import BatchClient
from streams.kafka.errors import DataLossError
from streams.kafka.record_batches import MAX_OFFSET
from streams.repartition.producer import RepartitionMessage, get_repartition_topic
from streams.runtime import topic_binding
from streams.storage.snapshot import ChangelogEntry, ShardManifest, read_manifests

MAX_ATTEMPTS = 8
FETCH_BYTES, FETCH_TIMEOUT_S = 8 << 20, 30


class StaleCutError(Exception):
    """The store no longer holds some of the data of the cut."""


class _Cut(Store):
    """The hashes of `namespace` that make one commit, read atomically. The layout's readers accept it."""

    def __init__(self, namespace: Namespace) -> None:
        shard_ids, patterns = range(namespace.settings.shards), (COMMIT_STATE, SEGMENTS, TRANSACTION_LOG)
        # These may be created and deleted between two listings.
        keys = {shards.build_shard_key(namespace, shard_id) for shard_id in shard_ids}
        keys |= set(producer_sessions.list_sent_keys(namespace))
        self.names: set[str] = set()
        while new_names := set(list_hash_names(namespace, *patterns)) - self.names:
            self.names |= new_names
            segment_keys = {namespace.build_key(name) for name in self.names if SEGMENTS.fullmatch(name)}
            value_keys = (keys | set(map(namespace.build_key, self.names))) - segment_keys
            self._hashes = namespace.store.read_snapshot(sorted(value_keys), sorted(segment_keys))
        if not self.names:
            raise InvalidStateError(f"The namespace {namespace.name!r} was dropped.")

    def get(self, key: str, field: str | bytes) -> bytes | None:
        return self._hashes.get(key, {}).get(encode_value(field))

    def read(self, requests: list[ReadRequest]) -> list[dict[bytes, bytes]]:  # type: ignore[override]
        return [
            {
                field: value
                for field, value in self._hashes.get(key, {}).items()
                if fields is None or field in map(encode_value, fields)
            }
            for key, fields in requests
        ]


def back_up_namespace(namespace: Namespace, path: Path) -> None:
    """Write `namespace` to the file `path`, which is replaced only by a complete, synced backup."""
    store_path = Path(namespace.settings.store).expanduser().resolve()
    if path.is_dir() or path.resolve() in (store_path, Path(f"{store_path}.key")):
        raise InvalidArgumentError(f"{path} is a directory or a file of the store. Name another file.")
    try:
        with (
            tempfile.NamedTemporaryFile(
                dir=path.parent, prefix=f".{path.name}.", delete_on_close=False
            ) as file,
            build_batch_lease(namespace).hold(),
        ):
            _write_with_retries(namespace, file.file)  # type: ignore[arg-type]
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
    except OSError as error:
        raise OutputError(f"Cannot write the backup {path}: {error.strerror}.") from None


def _write_with_retries(namespace: Namespace, file: BinaryIO) -> None:
    try:
        for _ in range(MAX_ATTEMPTS):
            file.seek(0)
            file.truncate()
            writer = ArchiveWriter(file)
            with writer.zip_file, suppress(StaleCutError):
                return _BackupAttempt(namespace, writer).write_archive()
    finally:
        key_classes.write_checkpoint_hold(namespace, False)
    raise InvalidStateError(
        f"An expiry, erasure or load changed {namespace.name!r} during each of {MAX_ATTEMPTS} attempts, as in"
        " a fast replay. No backup was written. Run it again afterwards."
    )


class _BackupAttempt:
    def __init__(self, namespace: Namespace, writer: ArchiveWriter) -> None:
        self._namespace, self._store, self._writer = namespace, namespace.store, writer
        self._expiry_times_s: dict[str, int] = {}
        self._renew_at = 0.0
        self._renew_hold()
        self._cut = _Cut(namespace)  # type: ignore[abstract]
        self._cut_namespace = Namespace(self._cut, namespace.name, namespace.settings)
        self._manifests = read_manifests(self._cut_namespace)

    def write_archive(self) -> None:
        namespace, created_at = self._namespace, datetime.now(UTC).isoformat(timespec="seconds")
        self._write_commit_state()
        for shard_id, manifest in enumerate(track_progress(self._manifests, "Backing up history", "shards")):
            self._write_shard(shard_id, manifest)
        # A row moves from a redo log to the directory, so they are scanned in that order.
        written_names = [*list_hash_names(namespace, key_classes.REDO_LOG), directory.KEY]
        written_names += list_hash_names(namespace, key_classes.SCANNED_INPUT)
        for name in written_names:
            self._write_hash(name)
        self._check_cut()
        end_offsets = self._get_legacy_end_offsets()
        for shard_id, manifest in enumerate(self._manifests):
            self._write_pending_legs(shard_id, manifest, end_offsets.get(shard_id, 0))
        excluded = key_classes.TRANSIENT, key_classes.SHARD_STATE, key_classes.REDO_LOG, TRANSACTION_LOG
        for name in track_progress(list_hash_names(namespace), "Backing up results", "keys"):
            if name not in written_names and not matches_any(name, COMMIT_STATE, SEGMENTS, *excluded):
                self._write_hash(name)
        fingerprint = namespace.meta["key"]
        for name, key in (
            ("erased", erasure.build_list_key(fingerprint)),
            ("retired", retired_keys.build_key(fingerprint)),
        ):
            for fields in self._store.scan_bounded(key):
                self._writer.write_fields("shared", name, fields)
        document = self._cut_namespace.meta
        self._writer.write_header(ArchiveHeader(namespace.name, created_at, document, self._expiry_times_s))

    def _renew_hold(self) -> None:
        if time.monotonic() > self._renew_at:
            key_classes.write_checkpoint_hold(self._namespace, True)
            self._renew_at = time.monotonic() + key_classes.HOLD_TTL_S / 4

    def _write_hash(self, name: str, field_names: dict[bytes, bytes] | None = None) -> None:
        key = self._namespace.build_key(name)
        if (ttl_s := self._store.read_ttl_s(key)) is not None:
            self._expiry_times_s[name] = int(time.time()) + ttl_s
        for fields in self._store.scan_bounded(key):
            self._renew_hold()
            if field_names is not None:
                fields = {field: value for field, value in fields.items() if field in field_names}
            self._writer.write_fields("hash", name, fields)

    def _write_commit_state(self) -> None:
        namespace, topic = self._namespace, get_repartition_topic(self._namespace)
        for name in sorted(self._cut.names):
            key = namespace.build_key(name)
            fields = self._cut.get_all(key)
            if SEGMENTS.fullmatch(name):
                self._write_hash(name, fields)
            elif COMMIT_STATE.fullmatch(name) and key != topics.get_epochs_key(namespace, topic):
                # The header has the document, and a restored namespace gets its own repartition topic.
                omitted = (meta.DOCUMENT_FIELD if name == meta.KEY else topic).encode()
                fields = {field: value for field, value in fields.items() if field.split(b":")[0] != omitted}
                self._writer.write_fields("hash", name, fields)

    def _write_shard(self, shard_id: int, manifest: ShardManifest) -> None:
        namespace, history = self._namespace, ShardHistory(self._namespace, shard_id)
        if not manifest.commit_number:
            return
        for name in history.list_blobs():
            self._renew_hold()
            self._writer.write_member("blob", shard_id, history.read_blob(name) or b"", name)
        for number in range(manifest.checkpoint_commit + 1, manifest.commit_number + 1):
            (entry,) = shards.read_changelog(namespace, shard_id, range(number, number + 1))
            is_last = number == manifest.commit_number  # whose id reveals a rollback of the store
            if not entry or (is_last and ChangelogEntry.from_bytes(entry).commit_id != manifest.commit_id):
                raise StaleCutError
            shards.append_changelog(namespace, transaction := Transaction(), shard_id, number, entry)
            self._write_transaction(transaction)
        manifest = replace(manifest, trimmed_commit=manifest.checkpoint_commit, commit_metadata={})
        shards.write_manifest(namespace, transaction := Transaction(), shard_id, manifest.to_json())
        self._write_transaction(transaction)

    def _write_transaction(self, transaction: Transaction) -> None:
        for _, key, values in transaction.operations:
            fields = {encode_value(field): encode_value(value) for field, value in values.items()}
            self._writer.write_fields("hash", key.removeprefix(self._namespace.build_key("")), fields)

    def _check_cut(self) -> None:
        def read_versions(namespace: Namespace) -> tuple[object, ...]:
            return (
                [manifest.checkpoint_commit for manifest in read_manifests(namespace)],
                totals.read_compacted_versions(namespace),
                reference_tables.read_versions(namespace),
                meta.read_document(namespace),
            )

        if read_versions(self._namespace) != read_versions(self._cut_namespace):
            raise StaleCutError

    def _write_pending_legs(self, shard_id: int, manifest: ShardManifest, end_offset: int) -> None:
        """Read up to the last unapplied message that the cut lists, or `end_offset` if that is later."""
        applied_numbers = dict(manifest.commit_metadata.get("seen", {}))

        def list_unapplied_offsets() -> list[int]:
            return [
                message.offset
                for message in producer_sessions.read_sent_messages(self._cut_namespace, [shard_id])
                if message.sequence_number > applied_numbers.get(message.session_id, 0)
            ]

        start_offset = manifest.commit_metadata.get("offset", 0)
        stop_offset = max(end_offset, max(list_unapplied_offsets(), default=-1) + 1)
        for message in self._fetch_messages(shard_id, start_offset, stop_offset):
            session_id, number = message.session_id, message.sequence_number
            states = producer_sessions.read_session_states(self._cut_namespace, [session_id])
            is_next = number == applied_numbers.get(session_id, number - 1) + 1
            if is_next and message.commit_number <= states[session_id].commit_count:
                applied_numbers[session_id] = number
                self._writer.write_member("legs", shard_id, message.body)
        if list_unapplied_offsets():
            raise DataLossError(
                f"The broker did not return the committed legs of shard {shard_id} before offset"
                f" {stop_offset}. No backup was written."
            )

    def _get_legacy_end_offsets(self) -> dict[int, int]:
        """Store format 1 does not list its unapplied messages, so its topic is read to the end."""
        namespace, topic = self._cut_namespace, get_repartition_topic(self._namespace)
        if namespace.meta["format"] == STORE_FORMAT or topics.read_topic_id(namespace, topic) is None:
            return {}
        if not namespace.settings.kafka:
            if summarize_record_counters(ledger.read_counters(namespace), {})["in_flight"]:
                raise self._build_brokers_error()
            return {}
        with AdminClient(namespace.settings) as admin:
            return topic_binding.get_end_offsets(admin, topic)

    def _build_brokers_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"Some committed records are still in the topic {get_repartition_topic(self._namespace)}."
            " Name the brokers with --kafka HOST:PORT or CELLTIDE_KAFKA."
        )

    def _fetch_messages(self, shard_id: int, offset: int, stop_offset: int) -> Iterator[RepartitionMessage]:
        settings, topic = self._namespace.settings, get_repartition_topic(self._namespace)
        if offset >= stop_offset:
            return
        if not settings.kafka:
            raise self._build_brokers_error()
        with BatchClient(settings) as client:
            while offset < stop_offset:
                result = client.fetch(
                    {topic: {shard_id: offset}},
                    FETCH_BYTES,
                    FETCH_TIMEOUT_S,
                    {topic: {shard_id: stop_offset}},
                )[topic]
                for payload, position in zip(result.messages, result.positions.tolist(), strict=True):
                    yield RepartitionMessage.from_bytes(payload, position & MAX_OFFSET)
                if result.next_offsets.get(shard_id, offset) == offset:
                    return
                offset = result.next_offsets[shard_id]
