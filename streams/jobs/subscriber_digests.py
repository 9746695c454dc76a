"""Finding the subscribers whose inputs changed since a shard job's last run, by a saved digest of each."""

from typing import NamedTuple

import numpy as np

from streams.engine.key_encoder import KeyEncoder, mix_bits
from streams.jobs.shard_context import Arrays


class SubscriberChanges(NamedTuple):
    """By current subscriber, the index in the saved state (or -1) and `is_changed`; and those `removed`."""

    saved_indices: np.ndarray
    is_changed: np.ndarray
    removed: np.ndarray


def compute_digests(rows: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each of the integer `rows`, shaped (n, columns)."""
    multipliers = mix_bits(mix_bits(np.arange(1, rows.shape[1] + 1))) | np.uint64(1)
    return mix_bits(rows.astype(np.uint64, copy=False) @ multipliers)


def compare_digests(state: Arrays | None, subscribers: np.ndarray, digests: np.ndarray) -> SubscriberChanges:
    """Compare `subscribers` and their `digests` (uint64, (n,)) with the arrays of those names in `state`."""
    if state is None:
        return SubscriberChanges(np.full(len(digests), -1), np.ones(len(digests), bool), subscribers[:0])
    indices = KeyEncoder(state["subscribers"]).find_ids(subscribers)
    is_changed = (indices < 0) | (np.append(state["digests"], np.uint64(0))[indices] != digests)
    return SubscriberChanges(indices, is_changed, np.delete(state["subscribers"], indices[indices >= 0]))
