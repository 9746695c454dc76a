"""A shard as stored: its manifest, its changelog entries, and a consistent read of both with its history.

`celltide.layout.shards` and `celltide.layout.history` have the keys. The JSON keys and array names here are
part of the store format.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from celltide.layout import shards
from celltide.layout.history import ShardHistory
from celltide.layout.migration import STORE_FORMAT
from celltide.namespace import Namespace
from celltide.store.serialization import deserialize_arrays, serialize_arrays
from models.arrays import ensure_capacity
from streams.engine import compaction
from streams.engine.activity import aggregate_activity
from streams.engine.aggregates import ShardAggregates, decode_edge_endpoints
from streams.engine.key_encoder import KeyEncoder
from streams.engine.rows import (
    ROW_DTYPE,
    WINDOW_CHANGE,
    concatenate_rows,
    select_rows,
)
from streams.engine.window import RetentionWindow
from streams.repartition.codec import decode_records
from streams.storage import day_codec

# A reader that has not saved its position for this long no longer prevents trimming the changelog.
READER_TIMEOUT_S = 900


@dataclass
class ShardManifest:
    """The metadata of a shard's latest commit."""

    commit_number: int = 0
    commit_id: int = 0  # random, so that a commit which Redis lost is not mistaken for its successor
    checkpoint_commit: int = 0
    trimmed_commit: int = 0  # the changelog holds only later commits
    window: RetentionWindow = field(default_factory=RetentionWindow)
    row_counts_by_day: dict[int, int] = field(default_factory=dict)
    dirty_days: list[int] = field(default_factory=list)  # days with rows that their blob lacks
    day_versions: dict[int, int] = field(default_factory=dict)  # random; renewed when a day's rows change
    purged_count: int = 0  # the count of erased pseudonyms at the last purge
    commit_metadata: dict[str, Any] = field(default_factory=dict)
    has_stale_features: bool = False  # write-behind has left feature rows older than this commit

    def to_json(self) -> str:
        return json.dumps(
            {
                # Release 0.1.0 rejects a manifest with this key, so it cannot own the shard.
                "format": STORE_FORMAT,
                "commit": self.commit_number,
                "stamp": self.commit_id,
                "checkpoint": self.checkpoint_commit,
                "trimmed": self.trimmed_commit,
                "window": self.window.to_dict(),
                "days": self.row_counts_by_day,
                "unfiled": self.dirty_days,
                "day_versions": self.day_versions,
                "erased": self.purged_count,
                "marks": self.commit_metadata,
                "stale_features": self.has_stale_features,
            }
        )

    @classmethod
    def from_json(cls, text: bytes | None) -> ShardManifest:
        """Decode ``text``. An absent field has its value in a new shard."""
        values = json.loads(text or "{}")
        return cls(
            commit_number=values.get("commit", 0),
            commit_id=values.get("stamp", 0),
            checkpoint_commit=values.get("checkpoint", 0),
            trimmed_commit=values.get("trimmed", 0),
            window=RetentionWindow.from_dict(values.get("window", {})),
            row_counts_by_day={int(day): row_count for day, row_count in values.get("days", {}).items()},
            dirty_days=values.get("unfiled", []),
            day_versions={int(day): version for day, version in values.get("day_versions", {}).items()},
            purged_count=values.get("erased", 0),
            commit_metadata=values.get("marks", {}),
            has_stale_features=values.get("stale_features", False),
        )


@dataclass
class ChangelogEntry:
    """What one commit added: edges and cells that are new to the shard, and rows in the order applied."""

    parent_commit_id: int
    commit_id: int
    edge_ids: np.ndarray
    subscribers: np.ndarray
    contacts: np.ndarray
    cell_keys: np.ndarray
    rows: np.ndarray

    def to_bytes(self) -> bytes:
        return serialize_arrays(
            {
                "parent": self.parent_commit_id,
                "stamp": self.commit_id,
                "ties": self.edge_ids,
                "subscribers": self.subscribers,
                "contacts": self.contacts,
                "cells": self.cell_keys,
                **day_codec.encode_ordered_rows(self.rows),
            }
        )

    @classmethod
    def from_bytes(cls, payload: bytes) -> ChangelogEntry:
        arrays = deserialize_arrays(payload)
        return cls(
            parent_commit_id=int(arrays["parent"]),
            commit_id=int(arrays["stamp"]),
            edge_ids=arrays["ties"],
            subscribers=arrays["subscribers"],
            contacts=arrays["contacts"],
            cell_keys=arrays["cells"],
            rows=day_codec.decode_ordered_rows(arrays),
        )


def read_manifests(namespace: Namespace) -> list[ShardManifest]:
    """Return every shard's manifest, from one atomic read."""
    return list(
        map(ShardManifest.from_json, shards.read_manifests(namespace, range(namespace.settings.shards)))
    )


def read_min_reader_positions(namespace: Namespace) -> list[int] | None:
    """Return, by shard, the last commit that every live changelog reader has read. None without readers."""
    positions = shards.read_reader_positions(namespace, READER_TIMEOUT_S)
    return np.min(positions, axis=0).tolist() if positions else None


class ShardSnapshot:
    """One shard at one commit, fetched but not yet decoded."""

    def __init__(
        self, namespace: Namespace, shard_id: int, day_ranges: Mapping[str, Container[int]] | None = None
    ) -> None:
        """Fetch `shard_id`, with the window's days in `day_ranges["rows"]` and `day_ranges["activity"]`."""
        history, day_ranges = ShardHistory(namespace, shard_id), day_ranges or {}

        def read_manifest() -> ShardManifest:
            return ShardManifest.from_json(*shards.read_manifests(namespace, [shard_id]))

        while True:  # the blobs are consistent only if no checkpoint was committed between the reads
            self.manifest = manifest = read_manifest()
            self.days = sorted(day for day in manifest.row_counts_by_day if day in manifest.window)
            commits = range(manifest.checkpoint_commit + 1, manifest.commit_number + 1)
            self._changelog = shards.read_changelog(namespace, shard_id, commits)
            blobs = {(kind, day) for kind, days in day_ranges.items() for day in self.days if day in days}
            if "activity" in day_ranges:  # which is out of date for a dirty day
                blobs |= {("rows", day) for day in manifest.dirty_days if day in day_ranges["activity"]}
            self._checkpoint = history.read_checkpoint()
            self._day_blobs = {(kind, day): history.read_day(kind, day) for kind, day in blobs}
            if read_manifest().checkpoint_commit == manifest.checkpoint_commit:
                break

    def decode_checkpoint(self, names: tuple[str, ...] | None = None) -> dict[str, np.ndarray]:
        """Return the checkpoint's arrays, or only those in `names`. A new shard has none."""
        return deserialize_arrays(self._checkpoint, names) if self._checkpoint else {}

    @cached_property
    def entries(self) -> list[ChangelogEntry]:
        """The commits since the checkpoint."""
        return [ChangelogEntry.from_bytes(payload) for payload in self._changelog]  # type: ignore[arg-type]

    @cached_property
    def unwritten_rows_by_day(self) -> dict[int, np.ndarray]:
        """The rows that their day's blob lacks: the checkpoint's, then those of `entries`."""
        stored = self.decode_checkpoint(("unwritten_rows",)).values()
        rows = concatenate_rows(
            [*(decode_records(part, ROW_DTYPE) for part in stored), *(entry.rows for entry in self.entries)]
        )
        return dict(
            compaction.group_rows_by_day(
                select_rows(rows, rows["flags"] & WINDOW_CHANGE == 0), set(self.manifest.dirty_days)
            )
        )

    def build_directory(self) -> ShardDirectory:
        """Return the meaning of the shard's edge and cell ids, as of the snapshot's commit."""
        directory = ShardDirectory()
        if arrays := self.decode_checkpoint(("subscribers", "ties", "tie_node", "cells")):
            directory.subscribers, directory.contacts = decode_edge_endpoints(
                arrays["subscribers"], arrays["ties"], arrays["tie_node"]
            )
            directory.cell_keys = arrays["cells"]
        for entry in self.entries:
            directory.apply_entry(entry)
        return directory

    def decode_rows(self, day: int) -> np.ndarray:
        """Return the compacted rows of `day` (ROW_DTYPE), including the unwritten ones."""
        checkpointed_rows = day_codec.deserialize_rows(self._day_blobs["rows", day])
        return (
            compaction.compact_rows(concatenate_rows([checkpointed_rows, self.unwritten_rows_by_day[day]]))
            if day in self.unwritten_rows_by_day
            else checkpointed_rows
        )

    def encode_activity(self, days: Container[int], directory: ShardDirectory) -> dict[int, bytes]:
        """Return the activity blob of each of `days`, with its unwritten rows, by its `directory`."""
        return {
            day: day_codec.serialize_activity(
                aggregate_activity(self.decode_rows(day), directory.subscribers, len(directory.cell_keys))
            )
            if day in self.unwritten_rows_by_day
            else self._day_blobs["activity", day] or b""
            for day in self.days
            if day in days
        }


class ShardDirectory:
    """A shard's pseudonyms by edge id, and its cell keys by cell id."""

    def __init__(self) -> None:
        self.subscribers, self.contacts = np.zeros(0, np.uint64), np.zeros(0, np.uint64)
        self.cell_keys = np.zeros(1, np.uint64)

    def apply_entry(self, entry: ChangelogEntry) -> None:
        """Add the new edges and cells of `entry`."""
        if len(entry.edge_ids):
            size = int(entry.edge_ids.max()) + 1
            self.subscribers = ensure_capacity(self.subscribers, size)
            self.contacts = ensure_capacity(self.contacts, size)
            self.subscribers[entry.edge_ids] = entry.subscribers
            self.contacts[entry.edge_ids] = entry.contacts
        if len(entry.cell_keys):
            self.cell_keys = np.append(self.cell_keys, entry.cell_keys)


def restore_aggregates(namespace: Namespace, snapshot: ShardSnapshot) -> tuple[ShardAggregates, KeyEncoder]:
    """Return the aggregates and the cell encoder of `snapshot`, by replaying its changelog."""
    aggregates = ShardAggregates(namespace.settings.window_days, namespace.settings.weekend_days)
    arrays = snapshot.decode_checkpoint()
    if arrays:
        aggregates.load_arrays(arrays)
    for entry in snapshot.entries:
        aggregates.add_edges(entry.subscribers, entry.contacts)  # in the same order, so with the same ids
        aggregates.apply_deltas(entry.rows)
    aggregates.is_dirty[:] = False
    cell_keys = [
        arrays.get("cells", np.zeros(1, np.uint64)),
        *(entry.cell_keys for entry in snapshot.entries),
    ]
    return aggregates, KeyEncoder(np.concatenate(cell_keys))
