"""The statistics of each day that come from its events: counted by shard, then summed."""

from collections.abc import Iterable

import numpy as np

from celltide.layout.quality import DayQuality
from celltide.local_calendar import LocalCalendar
from celltide.namespace import Namespace
from models.arrays import ensure_capacity
from streams.engine.aggregates import count_day_bitset_words
from streams.engine.key_encoder import KeyEncoder
from streams.jobs.shard_context import Arrays, ShardData
from streams.views.day_bitsets import build_day_mask, locate_day_bit
from streams.views.day_summaries import FIRST_TIME, LAST_TIME, LOCATED, SPAMMERS, STAT_COUNT, SUBSCRIBERS

KIND_COLUMNS = ("calls", "sms", "missed", "data")
EMPTY_EVENT_STATS = dict.fromkeys((*KIND_COLUMNS, "subscribers", "cells", "spammers"), 0) | {
    "located_share": None
}


def update_shard_stats(data: ShardData, saved: Arrays | None) -> Arrays:
    """Return the statistics of the shard `data`. Unchanged days come from `saved`, an earlier result.

    ``versions`` (days, 3) has each day, its version and the erasure count, and ``stats`` has a row for each.
    ``cell_keys`` and ``cell_bitsets`` are those of `DaySummaries`.
    """
    versions = [(day, version, data.manifest.purged_count) for day, version in data.day_versions.items()]
    saved_rows = zip(saved["versions"].tolist(), saved["stats"], strict=True) if saved else ()
    stats_by_day = {version[0]: stats for version, stats in saved_rows if tuple(version) in versions}
    word_count = count_day_bitset_words(data.namespace.settings.window_days)
    cell_tables = []
    if saved:
        cell_tables.append(
            (saved["cell_keys"], saved["cell_bitsets"] & build_day_mask(stats_by_day, word_count))
        )
    if changed_days := data.day_versions.keys() - stats_by_day.keys():
        summaries = data.summarize_days(changed_days)
        stats_by_day |= {day: stats for day, stats in summaries.stats_by_day.items() if day in changed_days}
        cell_tables.append(
            (summaries.cell_keys, summaries.cell_bitsets & build_day_mask(changed_days, word_count))
        )
    versions = [version for version in versions if version[0] in stats_by_day]  # a day may have just expired
    cell_keys, cell_bitsets = _merge_cell_tables(cell_tables, word_count)
    return {
        "versions": np.array(versions, np.int64).reshape(-1, 3),
        "stats": np.array([stats_by_day[day] for day, *_ in versions], np.int64).reshape(-1, STAT_COUNT),
        "cell_keys": cell_keys,
        "cell_bitsets": cell_bitsets,
    }


def _merge_cell_tables(
    tables: Iterable[tuple[np.ndarray, np.ndarray]], word_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the union of `tables`, which are pairs of distinct cell keys and their day bitsets."""
    encoder, merged = KeyEncoder(), np.zeros((0, word_count), np.uint64)
    for keys, bitsets in tables:
        cell_ids = encoder.encode_keys(keys)
        merged = ensure_capacity(merged, encoder.size)
        merged[cell_ids] |= bitsets
    return encoder.keys, merged[: encoder.size]


def merge_shard_stats(namespace: Namespace, states: Iterable[Arrays]) -> dict[int, DayQuality]:
    """Return the statistics of each day of `namespace` that has events, from every shard's `states`."""
    states, calendar = list(states), LocalCalendar(namespace.settings.timezone)
    if not states:  # an erasure has just deleted them, which also fences the job's commit
        return {}
    word_count = count_day_bitset_words(namespace.settings.window_days)
    cell_keys, cell_bitsets = _merge_cell_tables(
        ((state["cell_keys"], state["cell_bitsets"]) for state in states), word_count
    )
    cell_bitsets = cell_bitsets[cell_keys != 0]
    days = np.concatenate([state["versions"][:, 0] for state in states])
    stats = np.concatenate([state["stats"] for state in states])
    result = {}
    for day in np.unique(days[stats[:, SUBSCRIBERS] > 0]).tolist():
        rows, (word, bit) = stats[days == day], locate_day_bit(day, word_count)
        sums = rows[:, :FIRST_TIME].sum(axis=0).tolist()
        result[day] = dict(zip(KIND_COLUMNS, sums, strict=False)) | {
            "subscribers": sums[SUBSCRIBERS],
            "cells": int(np.count_nonzero(cell_bitsets[:, word] & bit)),
            "spammers": sums[SPAMMERS],
            "located_share": round(sums[LOCATED] / max(sum(sums[:LOCATED]), 1), 4),
            "first": calendar.format_time(int(rows[:, FIRST_TIME].min())),
            "last": calendar.format_time(int(rows[:, LAST_TIME].max())),
        }
    return result
