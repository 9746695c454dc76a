"""What zone detection needs of the latest days' events: moves, calls and distinct subscribers, by cell."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from celltide.records import DATA
from models.activity import flows
from streams.engine.rows import KIND_MASK, OUTGOING, select_rows
from streams.jobs.activity.series import ActivitySeries
from streams.views.changelog_reader import ChangelogReader
from streams.views.indexing import find_name_indices

# The latest days are a week, or fewer once they hold this many events.
MAX_EVENT_DAYS, TARGET_EVENT_COUNT = 7, 2_000_000


@dataclass(frozen=True)
class RecentMovement:
    """Cells are the view's indices.

    `moves_by_day` holds the sums of `flows.count_moves`. `calls_by_day` has the `subscriber`, `cell` and
    `far_cell` of each outgoing call or text with both cells. `subscriber_counts`, (cells,), is over all days.
    """

    moves_by_day: dict[int, np.ndarray]
    calls_by_day: dict[int, pl.DataFrame]
    subscriber_counts: np.ndarray


def read_recent_movement(series: ActivitySeries) -> RecentMovement:
    """Summarize the latest events of `series` that have a cell, holding one shard's events at a time."""
    days, cell_count = series.areas.list_days_with_cells()[-MAX_EVENT_DAYS:], len(series.view.cell_names)
    sizes = np.cumsum([series.view.get_cell_activity(day)["counts"].sum() for day in reversed(days)])
    days = days[-1 - int(np.searchsorted(sizes, TARGET_EVENT_COUNT)) :]
    moves_by_day = {day: np.zeros((2, cell_count)) for day in days}
    calls_by_day, subscriber_counts = defaultdict(list), np.zeros(cell_count)
    reader = ChangelogReader(series.namespace, shard_ids=None if days else ())
    for shard_id, snapshot, directory in reader.read_snapshots({"rows": days}):
        view_indices = find_name_indices(reader.cell_encoder.names, series.view.cell_names)
        cell_map = np.append(view_indices, -1).astype(np.int32)[reader.cell_maps[shard_id]]
        edge_nodes = np.unique(directory.subscribers, return_inverse=True)[1]
        visit_keys = [np.empty(0, np.int64)]
        for day in moves_by_day.keys() & snapshot.days:
            rows = snapshot.decode_rows(day)
            rows = select_rows(rows, (rows["sign"] > 0) & (cell_map.take(rows["cell"]) >= 0))
            nodes, cells = edge_nodes.take(rows["edge"]), cell_map.take(rows["cell"])
            moves_by_day[day] += flows.count_moves(nodes, rows["time"].astype(np.int64), cells, cell_count)
            visit_keys.append(nodes * cell_count + cells)
            far_cells, flags = cell_map.take(rows["contact_cell"]), rows["flags"].copy()
            is_call = (flags & OUTGOING != 0) & (flags & KIND_MASK != DATA) & (far_cells >= 0)
            calls_by_day[day].append(
                (directory.subscribers.take(rows["edge"][is_call]), cells[is_call], far_cells[is_call])
            )
        keys = np.sort(np.concatenate(visit_keys))
        subscriber_counts += np.bincount(
            keys[np.diff(keys, prepend=-1) > 0] % cell_count, minlength=cell_count
        )
    frames = {
        day: pl.DataFrame(
            [*map(np.concatenate, zip(*parts, strict=True))], ["subscriber", "cell", "far_cell"], orient="col"
        )
        for day, parts in sorted(calls_by_day.items())
    }
    return RecentMovement(moves_by_day, frames, subscriber_counts)
