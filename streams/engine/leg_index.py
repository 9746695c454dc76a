"""The rows of the loaded days, and how new legs change their events.

Each edge's legs form a linked list, newest first. For an edge that gets new legs, the nearby legs are
resolved with and without them, and the difference is written as signed rows. So the cost of a leg depends on
its own edge's last day, and not on the size of the state.
"""

import numpy as np

from celltide.records import SMS
from models.arrays import ensure_capacity
from models.kernels import inline_kernel, kernel, primitive_kernel
from models.prefetch import PREFETCH_DISTANCE, prefetch
from streams.engine.pairing import (
    ABSENT,
    CONFLICT,
    HASH_SLOTS_PER_LEG,
    MAX_ID_GAP_S,
    OUTCOME,
    PARTNER,
    TIMESTAMP_TOLERANCE_S,
    compare_legs,
    is_duplicate,
    resolve_events,
)
from streams.engine.record_counters import CONFLICTS, EVENTS
from streams.engine.rows import (
    BY_BOTH,
    BY_CALLEE,
    BY_CALLER,
    HAS_ID,
    KIND_MASK,
    LAST_OF_DAY,
    OUTGOING,
    PRIMARY_LEG,
    RAW,
    ROW_DTYPE,
    select_rows,
)

LOOK_BACK_S = 2 * MAX_ID_GAP_S


class LegIndex:
    def __init__(self, capacity: int = 0) -> None:
        """Reserve memory for `capacity` rows, which costs nothing until they are written."""
        self._rows, self._previous_row = np.empty(capacity + 1, ROW_DTYPE), np.zeros(capacity + 1, np.int32)
        self._newest_row = np.zeros(0, np.int32)
        self._size = 1  # row 0 ends every list

    @property
    def rows(self) -> np.ndarray:
        return self._rows[1 : self._size]

    def _ensure_capacity(self, row_count: int, edge_count: int) -> None:
        if row_count > len(self._rows):  # over-allocate: untouched pages are free, but copying is not
            rows = np.empty(3 * row_count, ROW_DTYPE)  # zeroing would touch the pages
            rows[: self._size].view(np.uint8)[:] = self._rows[: self._size].view(np.uint8)
            self._rows = rows
            self._previous_row = ensure_capacity(self._previous_row, 3 * row_count)
        self._newest_row = ensure_capacity(self._newest_row, edge_count)

    def load_rows(self, rows: np.ndarray, edge_count: int) -> None:
        """Index all the `rows` of a day that is not loaded yet. Edge ids are below `edge_count`."""
        self._ensure_capacity(self._size + len(rows), edge_count)
        start, self._size = self._size, self._size + len(rows)
        order = np.argsort(rows["edge"].astype(np.int64) << 32 | rows["time"])
        rows.take(order, out=self._rows[start : self._size], mode="clip")
        _link_rows(self._rows, self._previous_row, self._newest_row, start, self._size)

    def add_legs(
        self, legs: np.ndarray, edge_count: int, cell_keys: np.ndarray, record_counters: np.ndarray
    ) -> np.ndarray:
        """Merge `legs`, which are raw rows grouped by edge, and return a view of the rows that this adds.

        Edge ids are below `edge_count`, and `cell_keys` maps cell ids to keys. Changes in the event and
        conflict counts are added to `record_counters`.
        """
        start, next_leg, scratch_size = self._size, 0, 256
        while next_leg < len(legs):
            self._ensure_capacity(self._size + len(legs) - next_leg + 3 * scratch_size, edge_count)
            order, tables = np.empty(scratch_size, np.int64), np.empty((2, scratch_size, 4), np.int64)
            state = self._rows, self._previous_row, self._newest_row, self._size
            scratch = order, tables[0], tables[1], np.empty(HASH_SLOTS_PER_LEG * scratch_size, np.int64)
            next_leg, self._size, required_size = _merge_legs(
                legs, next_leg, *state, *scratch, cell_keys, record_counters
            )
            scratch_size = max(scratch_size, 2 * required_size)
        return self._rows[start : self._size]

    def confirm_last_of_day(self, deltas: np.ndarray, edge_node: np.ndarray) -> None:
        """Clear LAST_OF_DAY in `deltas` where the subscriber has such an event that day on another edge.

        `add_legs` sets the flag by edge. `edge_node` maps edge ids to node ids.
        """
        flagged_indices = np.flatnonzero(deltas["flags"] & LAST_OF_DAY)
        if not len(flagged_indices):
            return
        candidates = select_rows(deltas, flagged_indices)
        is_candidate_edge = np.isin(edge_node, edge_node[candidates["edge"]], kind="table")
        candidate_rows = select_rows(self.rows, is_candidate_edge.take(self.rows["edge"]))

        def compute_keys(rows: np.ndarray) -> np.ndarray:
            day = rows["day"].astype(np.int64) << 3 | rows["flags"] & (KIND_MASK | OUTGOING)
            return day << 32 | edge_node[rows["edge"]]

        keys, groups = np.unique(compute_keys(candidate_rows), return_inverse=True)
        remaining_counts = np.bincount(groups, candidate_rows["sign"])[
            np.searchsorted(keys, compute_keys(candidates))
        ]
        deltas["flags"][flagged_indices[remaining_counts > 0]] ^= LAST_OF_DAY


@kernel
def _link_rows(
    rows: np.ndarray, previous_row: np.ndarray, newest_row: np.ndarray, start: int, end: int
) -> None:
    """Link rows, which are sorted by edge and timestamp, into their lists, traversing each list once."""
    edge, newer = -1, 0
    for i in range(end - 1, start - 1, -1):
        if rows[i].flags & RAW:
            if rows[i].edge != edge:
                edge, newer = rows[i].edge, 0
            link = previous_row[newer] if newer else newest_row[edge]
            while link and rows[link].time > rows[i].time:
                newer, link = link, previous_row[link]
            previous_row[i] = link
            if newer:
                previous_row[newer] = i
            else:
                newest_row[edge] = i
            newer = i


@kernel
def _merge_legs(
    legs: np.ndarray,
    start: int,
    rows: np.ndarray,
    previous_row: np.ndarray,
    newest_row: np.ndarray,
    size: int,
    order: np.ndarray,
    old_table: np.ndarray,
    new_table: np.ndarray,
    slots: np.ndarray,
    cell_keys: np.ndarray,
    record_counters: np.ndarray,
) -> tuple[int, int, int]:
    """Merge legs until done or out of capacity. Return the next leg, the row count and the scratch needed."""
    while start < len(legs):
        edge, end, earliest_s, flags = legs[start].edge, start, np.int64(legs[start].time), 0
        side_bits, id_bits = 0, 0  # the second is a Bloom filter of the new legs' ids
        while end < len(legs) and legs[end].edge == edge:
            earliest_s, flags = min(earliest_s, legs[end].time), flags | legs[end].flags
            side_bits |= 1 << (legs[end].flags & BY_BOTH)
            id_bits |= (legs[end].flags & HAS_ID != 0) * _get_id_bits(legs[end].dedup_key)
            if end + 4 * PREFETCH_DISTANCE < len(legs):
                prefetch(newest_row, legs[end + 4 * PREFETCH_DISTANCE].edge)
                head = newest_row[legs[end + 2 * PREFETCH_DISTANCE].edge]
                prefetch(rows, head), prefetch(rows, head - 2), prefetch(previous_row, head)
            end += 1
        # Walk back to a gap that no pairing can cross and, where ids are in use, beyond their reach.
        old_count, next_row, boundary_s, earliest_one_sided_s = 0, newest_row[edge], earliest_s, earliest_s
        affects_old_legs = False  # whether an old leg may pair with a new one, or share its id
        while next_row:
            time = np.int64(rows[next_row].time)
            if time < boundary_s - TIMESTAMP_TOLERANCE_S and (
                not flags & HAS_ID or time < earliest_s - LOOK_BACK_S
            ):
                break
            affects_old_legs |= bool(time >= earliest_s - TIMESTAMP_TOLERANCE_S)
            affects_old_legs |= _get_id_bits(rows[next_row].dedup_key) & ~id_bits == 0
            if old_count < len(order):
                order[len(order) - 1 - old_count] = next_row
            old_count, flags, side_bits = (
                old_count + 1,
                flags | rows[next_row].flags,
                side_bits | 1 << (rows[next_row].flags & BY_BOTH),
            )
            if rows[next_row].flags & BY_BOTH != BY_BOTH:
                earliest_one_sided_s = min(earliest_one_sided_s, time)
            if side_bits >> BY_CALLER & 1 and side_bits >> BY_CALLEE & 1:  # without both, nothing pairs
                boundary_s = earliest_one_sided_s
            next_row = previous_row[next_row]
        if not affects_old_legs:
            old_count, next_row = 0, newest_row[edge]
        count = old_count + end - start
        if count > len(order) or size + 3 * count > len(rows):
            return start, size, count
        for i in range(old_count):
            order[i] = order[len(order) - old_count + i]
        count = _insert_legs(legs, start, end, rows, size, order, old_count, slots, cell_keys)
        first_new = size
        size += count - old_count
        if count > old_count:
            for i in range(count):
                previous_row[order[i]], next_row = next_row, order[i]
            newest_row[edge] = next_row
            if old_count:
                resolve_events(rows, order, count, first_new, old_table, slots, cell_keys)
            else:
                for i in range(count):
                    old_table[i, OUTCOME], old_table[i, PARTNER] = ABSENT, -1
            resolve_events(rows, order, count, size, new_table, slots, cell_keys)
            size = _write_deltas(rows, size, order, count, old_table, new_table, record_counters)
        start = end
    return start, size, 0


@primitive_kernel
def _get_id_bits(dedup_key: int) -> int:
    return 1 << (dedup_key & 63) | 1 << (dedup_key >> 6 & 63)


@primitive_kernel
def _insert_legs(
    legs: np.ndarray,
    start: int,
    end: int,
    rows: np.ndarray,
    size: int,
    order: np.ndarray,
    old_count: int,
    scratch: np.ndarray,
    cell_keys: np.ndarray,
) -> int:
    """Sort new legs in among the old, and append to `rows` those that are not exact duplicates."""
    count, staging_start = old_count + end - start, size + end - start
    for i in range(end - start):
        rows[staging_start + i], order[old_count + i] = legs[start + i], staging_start + i
    _sort_legs(rows, order, count, scratch, cell_keys)
    retained_count = 0
    for i in range(count):
        index = order[i]
        if index >= staging_start:
            row = rows[index]
            # Identical SMS legs from a topic each count.
            is_repeatable = row.flags & (KIND_MASK | HAS_ID) == SMS and row.dedup_key != 0
            if (
                retained_count
                and not is_repeatable
                and is_duplicate(rows[order[retained_count - 1]], row, cell_keys)
            ):
                continue
            rows[size], index = row, size
            size += 1
        order[retained_count] = index
        retained_count += 1
    return retained_count


@inline_kernel
def _sort_legs(
    rows: np.ndarray, order: np.ndarray, count: int, scratch: np.ndarray, cell_keys: np.ndarray
) -> None:
    """Merge-sort ``order[:count]`` by `compare_legs`. Stable, so a stored leg precedes its duplicates."""
    width = 1
    while width < count:
        start = 0
        while start + width < count:
            middle, end = start + width, min(start + 2 * width, count)
            if compare_legs(rows[order[middle - 1]], rows[order[middle]], cell_keys) > 0:
                for i in range(width):
                    scratch[i] = order[start + i]
                left, right = 0, middle
                while left < width:
                    target = start + left + right - middle
                    if right < end and compare_legs(rows[scratch[left]], rows[order[right]], cell_keys) > 0:
                        order[target], right = order[right], right + 1
                    else:
                        order[target], left = scratch[left], left + 1
            start = end
        width *= 2


@primitive_kernel
def _write_deltas(
    rows: np.ndarray,
    size: int,
    order: np.ndarray,
    count: int,
    old_table: np.ndarray,
    new_table: np.ndarray,
    record_counters: np.ndarray,
) -> int:
    day_end, event_types = 0, 0
    for i in range(count):
        old_outcome, new_outcome = old_table[i, OUTCOME], new_table[i, OUTCOME]
        if old_outcome == new_outcome and old_table[i, PARTNER] == new_table[i, PARTNER]:
            continue
        row = rows[order[i]]
        if row.flags & PRIMARY_LEG:
            record_counters[row.day, EVENTS] += np.int64(new_outcome >= 0) - np.int64(old_outcome >= 0)
            record_counters[row.day, CONFLICTS] += np.int64(new_outcome == CONFLICT) - np.int64(
                old_outcome == CONFLICT
            )
        if old_outcome >= 0:
            _write_event(rows, size, order, i, old_table, -1)
            if new_outcome < 0 and i >= day_end:
                day_end, event_types = _find_event_types(rows, order, count, i, new_table)
            if new_outcome < 0 and not event_types >> (row.flags & (KIND_MASK | OUTGOING)) & 1:
                rows[size].flags |= LAST_OF_DAY
            size += 1
        if old_outcome == ABSENT and new_outcome == row.duration and new_table[i, PARTNER] < 0:
            row.sign = 1
        elif new_outcome >= 0:
            _write_event(rows, size, order, i, new_table, 1)
            size += 1
    return size


@primitive_kernel
def _write_event(
    rows: np.ndarray, row_index: int, order: np.ndarray, i: int, table: np.ndarray, sign: int
) -> None:
    rows[row_index] = rows[order[i]]
    event = rows[row_index]
    event.flags &= PRIMARY_LEG | BY_BOTH | OUTGOING | KIND_MASK
    event.duration, event.sign = table[i, OUTCOME], sign
    event.dedup_key, event.dedup_extension, event.part = 0, 0, 0
    if table[i, PARTNER] >= 0:
        partner = rows[order[table[i, PARTNER]]]
        event.flags |= BY_BOTH
        event.cell = partner.cell or event.cell
        event.contact_cell = partner.contact_cell or event.contact_cell


@kernel
def _find_event_types(
    rows: np.ndarray, order: np.ndarray, count: int, i: int, table: np.ndarray
) -> tuple[int, int]:
    """Return the end index of leg ``i``'s day, and a bit set of the kinds and directions of its events."""
    day, event_types = rows[order[i]].day, 0
    while i and rows[order[i - 1]].day == day:
        i -= 1
    while i < count and rows[order[i]].day == day:
        if table[i, OUTCOME] >= 0:
            event_types |= 1 << (rows[order[i]].flags & (KIND_MASK | OUTGOING))
        i += 1
    return i, event_types
