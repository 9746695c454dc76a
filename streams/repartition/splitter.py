"""Replaces phone numbers with pseudonyms, and splits each record into a leg for each party."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import polars as pl

from celltide.layout import clock
from celltide.namespace import Namespace
from celltide.privacy.erasure_list import refresh_erased_pseudonyms
from celltide.privacy.pseudonyms import ID_SEED_LABEL
from celltide.records import DATA, DAY_S, SMS
from models.arrays import ensure_capacity
from models.kernels import kernel
from streams.engine.key_encoder import HASH_MULTIPLIER, KeyEncoder
from streams.engine.legs import Legs
from streams.engine.rows import BY_BOTH, BY_CALLEE, BY_CALLER, HAS_ID, LEG_DTYPE, OUTGOING, PRIMARY_LEG
from streams.sources.aliases import resolve_aliases
from streams.sources.parsing.text_views import TextViews, get_text_address, load_byte, prefetch_later_text

MAX_CACHED_NUMBERS = 16_000_000
DIRECTION_OUT, DIRECTION_IN = 1, 2
HALF_BITS, HALF_MASK = np.uint64(32), np.uint64(0xFFFFFFFF)


@dataclass
class SplitResult:
    legs: dict[int, Legs]
    erased_count: int  # records dropped because they name an erased subscriber
    new_cell_names: dict[bytes, bytes]  # the names of cells that are new to this splitter, by key


class _DigestCache:
    """Caches a 64-bit digest of each distinct string, so that it is computed once. Null has the digest 0."""

    def __init__(self, compute_digests: Callable[[list[str]], np.ndarray]) -> None:
        self._compute_digests = compute_digests
        self.encoder = KeyEncoder(np.array(pl.Series([None], dtype=pl.String).hash(), np.uint64))
        self.digests = np.zeros(1, np.uint64)

    def encode_texts(self, texts: pl.Series) -> np.ndarray:
        if texts.null_count() == len(texts):
            return np.zeros(len(texts), np.int32)
        cache_ids, first_indices = self.encoder.insert_keys(texts.hash().to_numpy())
        if len(first_indices):
            self.digests = ensure_capacity(self.digests, self.encoder.size)
            self.digests[cache_ids[first_indices]] = self._compute_digests(
                texts.gather(first_indices).to_list()
            )
        return cache_ids


class RecordSplitter:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._seed = np.uint64(namespace.secret.compute_pseudonym(ID_SEED_LABEL))
        self._erased_pseudonyms = np.empty(0, np.uint64)
        self.reset_caches()

    def reset_caches(self) -> None:
        """Clear the record of sent phone numbers and cell names, because they may not have been delivered."""
        self._number_cache = _DigestCache(self.namespace.secret.compute_pseudonyms)
        self._cell_cache = _DigestCache(self._hash_cell_names)
        self._last_sent_day = np.zeros(1, np.int32)
        self._new_cell_names: dict[bytes, bytes] = {}

    def split_records(self, records: pl.DataFrame, source_id: int) -> SplitResult:
        """Return the legs of `records` by shard id. `source_id` scopes SMS records without an id."""
        if records.is_empty():
            return SplitResult({}, 0, {})
        if self._number_cache.encoder.size > MAX_CACHED_NUMBERS:
            self.reset_caches()
        shard_count, input_count = self.namespace.settings.shards, len(records)
        records = records.with_columns(
            resolve_aliases(self.namespace, records[name]) for name in ("caller", "callee")
        )
        records = self._drop_erased_records(records)
        times = _to_readonly_array(records["time"], np.int64)
        parties = [self._number_cache.encode_texts(records[name]) for name in ("caller", "callee")]
        cells, callee_cells = (
            self._cell_cache.encode_texts(records[name]) for name in ("cell", "callee_cell")
        )
        callers, callees = (self._number_cache.digests.take(cache_ids) for cache_ids in parties)
        rows, ends = np.empty(2 * len(records), LEG_DTYPE), np.zeros(shard_count + 1, np.int64)
        _scatter_legs(
            callers,
            callees,
            self._cell_cache.digests.take(cells),
            self._cell_cache.digests.take(callee_cells),
            times,
            _to_readonly_array(records["duration"], np.int32),
            _to_readonly_array(records["part"], np.uint16),
            _to_readonly_array(records["bytes"], np.int64),
            _to_readonly_array(records["kind"], np.uint8),
            _to_readonly_array(records["direction"], np.uint8),
            self._hash_ids(records["id"]),
            source_id,
            ends,
            rows,
        )
        starts = [0, *ends[: shard_count - 1]]
        legs = {
            shard_id: Legs(rows[starts[shard_id] : ends[shard_id]])
            for shard_id in range(shard_count)
            if ends[shard_id] > starts[shard_id]
        }
        for name, cache_ids in zip(("caller", "callee"), parties, strict=True):
            self._attach_encrypted_numbers(legs, records[name], cache_ids, times)
        cell_names, self._new_cell_names = self._new_cell_names, {}
        return SplitResult(legs, input_count - len(records), cell_names)

    def _hash_cell_names(self, names: list[str]) -> np.ndarray:
        """Return the key of each cell in `names`: a 64-bit hash of its name."""
        digests = [blake2b(name.encode(), digest_size=8).digest() for name in names]
        self._new_cell_names.update(zip(digests, map(str.encode, names), strict=True))
        return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)

    def _hash_ids(self, ids: pl.Series) -> np.ndarray:
        """Return a 64-bit hash of each id, or 0. It is stored, and Polars's hash varies by version."""
        hashes = np.zeros(len(ids), np.uint64)
        if ids.null_count() < len(ids):
            views = TextViews(ids.cast(pl.String))
            _hash_texts(views.words, views.buffer_addresses, views.is_valid, self._seed, hashes)
        return hashes

    def _drop_erased_records(self, records: pl.DataFrame) -> pl.DataFrame:
        erased_pseudonyms = refresh_erased_pseudonyms(self.namespace, self._erased_pseudonyms)
        if erased_pseudonyms is not self._erased_pseudonyms:
            self._erased_pseudonyms = erased_pseudonyms
            self._last_sent_day[:] = 0  # a purge also deletes the numbers of contacts left without an edge
        for name in ("caller", "callee") if len(self._erased_pseudonyms) else ():
            cache_ids = self._number_cache.encode_texts(records[name])
            records = records.filter(
                ~np.isin(self._number_cache.digests.take(cache_ids), self._erased_pseudonyms)
            )
        return records

    def _attach_encrypted_numbers(
        self, legs: dict[int, Legs], texts: pl.Series, cache_ids: np.ndarray, times: np.ndarray
    ) -> None:
        """Send each new number, and send it again well before its shard could have let it expire."""
        self._last_sent_day = ensure_capacity(self._last_sent_day, self._number_cache.encoder.size)
        due_indices = np.empty(len(cache_ids), np.int64)
        today = clock.read_window(self.namespace).get("stream_time", 0) // DAY_S
        resend_days = self.namespace.settings.window_days // 2
        due_indices = due_indices[
            : _select_due_numbers(cache_ids, times, self._last_sent_day, today, resend_days, due_indices)
        ]
        ciphertexts = self.namespace.secret.encrypt_many(texts.gather(due_indices).cast(pl.Binary).to_list())
        shard_count = self.namespace.settings.shards
        for pseudonym, ciphertext in zip(
            self._number_cache.digests[cache_ids[due_indices]].tolist(), ciphertexts, strict=True
        ):
            legs[pseudonym % shard_count].encrypted_numbers[pseudonym] = ciphertext


def _to_readonly_array(series: pl.Series, dtype: type) -> np.ndarray:
    """Return `series` as a read-only array of `dtype`, so that a kernel is compiled for one signature."""
    array: np.ndarray = np.ascontiguousarray(series.to_numpy(), dtype).view()
    array.flags.writeable = False
    return array


@kernel
def _hash_texts(
    words: np.ndarray, buffer_addresses: np.ndarray, is_valid: np.ndarray, seed: np.uint64, hashes: np.ndarray
) -> None:
    """Seeded FNV-1a with a final mix. The high 32 bits are the hash of store format 1. No half is zero."""
    for i in range(len(hashes)):
        prefetch_later_text(words, buffer_addresses, i)
        if is_valid[i] and words[i, 0]:
            state, start = seed, get_text_address(words, buffer_addresses, i)
            for address in range(start, start + np.int64(words[i, 0])):
                state = (state ^ np.uint64(load_byte(address))) * np.uint64(0x100000001B3)
            state = (state ^ (state >> HALF_BITS)) * HASH_MULTIPLIER
            high, low = max(state >> HALF_BITS, np.uint64(1)), max(state & HALF_MASK, np.uint64(1))
            hashes[i] = high << HALF_BITS | low


@kernel
def _select_due_numbers(
    cache_ids: np.ndarray,
    times: np.ndarray,
    sent_day: np.ndarray,
    today: int,
    resend_days: int,
    due_indices: np.ndarray,
) -> int:
    count = 0
    for i in range(len(cache_ids)):
        day, last_sent_day = times[i] // DAY_S + 1, sent_day[cache_ids[i]]
        if (
            cache_ids[i]
            and day > last_sent_day
            and (not last_sent_day or last_sent_day < max(day, today) - resend_days)
        ):
            sent_day[cache_ids[i]] = day
            due_indices[count] = i
            count += 1
    return count


@kernel
def _scatter_legs(
    callers: np.ndarray,
    callees: np.ndarray,
    cells: np.ndarray,
    callee_cells: np.ndarray,
    times: np.ndarray,
    durations: np.ndarray,
    parts: np.ndarray,
    volumes: np.ndarray,
    kinds: np.ndarray,
    directions: np.ndarray,
    id_hashes: np.ndarray,
    source_id: int,
    ends: np.ndarray,
    legs: np.ndarray,
) -> None:
    """Write the legs grouped by shard, in the records' order. `ends` receives each group's end index."""
    shard_count = np.uint64(len(ends) - 1)
    for i in range(len(times)):
        ends[np.int64(callers[i] % shard_count) + 1] += callers[i] != 0
        ends[np.int64(callees[i] % shard_count) + 1] += callees[i] != 0
    for shard in range(1, len(ends)):
        ends[shard] += ends[shard - 1]
    for i in range(len(times)):
        flags, dedup_key, part = kinds[i] | BY_BOTH, np.int64(id_hashes[i] >> HALF_BITS), parts[i]
        caller_cell, callee_cell = cells[i], callee_cells[i]
        if kinds[i] != DATA and directions[i] == DIRECTION_OUT:
            flags = kinds[i] | BY_CALLER
        elif kinds[i] != DATA and directions[i] == DIRECTION_IN:
            flags = kinds[i] | BY_CALLEE
            caller_cell, callee_cell = np.uint64(0), cells[i] if cells[i] else callee_cell
        if dedup_key:
            flags |= HAS_ID
        elif kinds[i] == SMS:
            dedup_key, part = np.int64(source_id), np.uint16(0)
        for outgoing in range(2):
            subscriber = callers[i] if outgoing else callees[i]
            if subscriber:
                shard_id = np.int64(subscriber % shard_count)
                leg = legs[ends[shard_id]]
                ends[shard_id] += 1
                leg.subscriber, leg.contact = subscriber, callees[i] if outgoing else callers[i]
                leg.cell, leg.contact_cell = (
                    (caller_cell, callee_cell) if outgoing else (callee_cell, caller_cell)
                )
                leg.time, leg.duration, leg.bytes = times[i], durations[i], volumes[i]
                leg.dedup_key, leg.dedup_extension, leg.part = dedup_key, id_hashes[i] & HALF_MASK, part
                leg.flags = flags | (OUTGOING | PRIMARY_LEG if outgoing else 0 if callers[i] else PRIMARY_LEG)
