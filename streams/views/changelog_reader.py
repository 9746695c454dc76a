"""Reading the shards' committed state, and then the changes of each commit."""

import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from celltide.layout import cell_names, shards
from celltide.namespace import Namespace
from celltide.progress import track_progress
from celltide.store import Transaction
from streams.engine.key_encoder import KeyEncoder
from streams.storage.snapshot import (
    ChangelogEntry,
    ShardDirectory,
    ShardManifest,
    ShardSnapshot,
    read_manifests,
)

ENTRIES_PER_READ = 16
POSITION_SAVE_INTERVAL_S = 1
# The last result of `_read_sorted_cells`, by namespace and cell count, since each shard's job asks for it.
_cell_cache: dict[tuple, tuple[list[str], np.ndarray]] = {}


class ChangelogGapError(Exception):
    """The changelog does not continue from the reader's position, so the view must be rebuilt."""


class ChangelogReader:
    """Reads the shards `shard_ids` (by default, all) of `namespace`.

    With a `name`, it saves its position, and those shards retain the entries that it has not read.
    `cell_maps[shard_id]` maps a shard's local cell ids to those of `cell_encoder`. `manifests[shard_id]` is
    the manifest of the last commit that was read.
    """

    def __init__(
        self, namespace: Namespace, name: str | None = None, shard_ids: Iterable[int] | None = None
    ) -> None:
        self.namespace, self._name = namespace, name
        self.cell_encoder = CellEncoder(namespace)
        self.cell_maps: dict[int, np.ndarray] = {}
        shard_ids = range(namespace.settings.shards) if shard_ids is None else sorted(shard_ids)
        self.manifests = {shard_id: ShardManifest() for shard_id in shard_ids}
        self._position_saved_at = 0.0
        self._save_position()

    def _save_position(self) -> None:
        if self._name and time.time() > self._position_saved_at + POSITION_SAVE_INTERVAL_S:
            transaction, self._position_saved_at = Transaction(), time.time()
            commits = [sys.maxsize] * self.namespace.settings.shards  # other shards need retain nothing
            for shard_id, manifest in self.manifests.items():
                commits[shard_id] = manifest.commit_number
            shards.write_reader_position(self.namespace, transaction, self._name, commits)
            self.namespace.store.commit(transaction)

    def read_snapshots(
        self, days_by_table: Mapping[str, Container[int]]
    ) -> Iterator[tuple[int, ShardSnapshot, ShardDirectory]]:
        """Yield `(shard_id, snapshot, directory)` for each shard, with the days in `days_by_table`."""
        for shard_id in track_progress(self.manifests, "Reading history", "shards"):
            snapshot = ShardSnapshot(self.namespace, shard_id, days_by_table)
            self.manifests[shard_id] = snapshot.manifest
            self._save_position()
            directory = snapshot.build_directory()
            self.cell_maps[shard_id] = self.cell_encoder.encode_keys(directory.cell_keys)
            yield shard_id, snapshot, directory

    def read_new_entries(self) -> Iterator[tuple[int, ChangelogEntry]]:
        """Yield `(shard_id, entry)` for each commit since the last read, or raise `ChangelogGapError`."""
        manifests = read_manifests(self.namespace)
        for shard_id, previous in self.manifests.items():
            commit_id, manifest = previous.commit_id, manifests[shard_id]
            commits = range(previous.commit_number + 1, manifest.commit_number + 1)
            for start in range(0, len(commits), ENTRIES_PER_READ):
                chunk = commits[start : start + ENTRIES_PER_READ]
                for data in shards.read_changelog(self.namespace, shard_id, chunk):
                    if not data or (entry := ChangelogEntry.from_bytes(data)).parent_commit_id != commit_id:
                        raise ChangelogGapError
                    commit_id = entry.commit_id
                    if len(entry.cell_keys):
                        cell_ids = self.cell_encoder.encode_keys(entry.cell_keys)
                        self.cell_maps[shard_id] = np.append(self.cell_maps[shard_id], cell_ids)
                    yield shard_id, entry
            if commit_id != manifest.commit_id:
                raise ChangelogGapError
            self.manifests[shard_id] = manifest
        self._save_position()


def _read_sorted_cells(namespace: Namespace) -> tuple[list[str], np.ndarray]:
    """Return the sorted names of the known cells of `namespace`, and their uint64 keys. Both are shared."""
    version = namespace.settings.store, namespace.meta["id"], cell_names.count_cells(namespace)
    if not (cells := _cell_cache.get(version)):
        stored = sorted(cell_names.read_cell_names(namespace).items(), key=lambda item: item[1])
        keys = np.frombuffer(b"".join(key for key, _ in stored), ">u8").astype(np.uint64)
        _cell_cache.clear()
        _cell_cache[version] = cells = [name.decode() for _, name in stored], keys
    return cells


class CellEncoder:
    """Dense cell ids for all shards of `namespace`: the known cells in order of name, then new ones."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        names, keys = _read_sorted_cells(namespace)
        self.names, self._encoder = names.copy(), KeyEncoder(keys.copy())

    def encode_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the int32 cell id of each of the uint64 `keys`, or -1 for the key 0, which is no cell."""
        cell_ids, has_cell = np.full(len(keys), -1, np.int32), keys != 0
        cell_ids[has_cell] = self._encoder.encode_keys(keys[has_cell])
        if new_keys := self._encoder.keys[len(self.names) :].astype(">u8").view("V8").tolist():
            names = cell_names.read_cell_names(self._namespace, new_keys)
            self.names += [names.get(key, b"").decode() or key.hex() for key in new_keys]
        return cell_ids
