"""From one edge's legs to its events: deduplication, conflicts, partial records and pairing.

`resolve_events` is a pure function of a sorted set of legs. Both parties' shards run it on the same legs, so
they agree without communicating, and the result cannot depend on the order of arrival.
"""

import numpy as np

from celltide.records import CALL, SMS
from models.kernels import inline_kernel, kernel, primitive_kernel
from streams.engine.rows import BY_BOTH, BY_CALLEE, BY_CALLER, HAS_ID, KIND_MASK, OUTGOING, TOMBSTONE

CONTENT_FLAGS = KIND_MASK | OUTGOING | BY_BOTH | HAS_ID
TIMESTAMP_TOLERANCE_S, DURATION_TOLERANCE_S = 30, 2
# Switches reuse ids, so rows share an id only within one edge and this long after one another.
MAX_ID_GAP_S = 12 * 3600

# The magnitude of the result of `compare_legs` when `dedup_extension`, TOMBSTONE or `bytes` decides it.
EXTENSION_DIFFERS, TOMBSTONE_DIFFERS, BYTES_DIFFER = 2, 3, 4

# A leg's outcome is the duration of the event that it represents, or one of these.
ABSENT, MERGED, CONFLICT = -1, -2, -3
# Columns of the table that `resolve_events` fills. The last two are scratch space.
OUTCOME, PARTNER = 0, 1
# While merging by id: the call's first leg and, for that leg, the call's latest one.
FIRST_LEG, LATEST_LEG = 2, 3
# While pairing: a callee record's bucket key, and the next record in its bucket.
BUCKET, NEXT_IN_BUCKET = 2, 3
# `resolve_events` needs a hash table of at most this many slots for each leg.
HASH_SLOTS_PER_LEG = 4


@primitive_kernel
def compare_legs(a: np.void, b: np.void, cell_keys: np.ndarray) -> int:
    """Return a negative, zero or positive integer as `a` sorts before, equal to or after `b`.

    Legs sort by timestamp, then by content that is equal on both shards: `cell_keys` maps cell ids to keys.
    """
    if a["time"] != b["time"]:
        return 1 if a["time"] > b["time"] else -1
    if a["flags"] & CONTENT_FLAGS != b["flags"] & CONTENT_FLAGS:
        return 1 if a["flags"] & CONTENT_FLAGS > b["flags"] & CONTENT_FLAGS else -1
    if a["duration"] != b["duration"]:
        return 1 if a["duration"] > b["duration"] else -1
    if a["cell"] != b["cell"] and (a["flags"] & OUTGOING or a["contact_cell"] == b["contact_cell"]):
        return 1 if cell_keys[a["cell"]] < cell_keys[b["cell"]] else -1
    if a["contact_cell"] != b["contact_cell"]:
        return 1 if cell_keys[a["contact_cell"]] < cell_keys[b["contact_cell"]] else -1
    if a["dedup_key"] != b["dedup_key"]:
        return 1 if a["dedup_key"] > b["dedup_key"] else -1
    if a["part"] != b["part"]:
        return 1 if a["part"] > b["part"] else -1
    if a["bytes"] != b["bytes"]:  # largest first, so that it wins a conflict
        return BYTES_DIFFER if a["bytes"] < b["bytes"] else -BYTES_DIFFER
    if a["dedup_extension"] != b["dedup_extension"]:
        return EXTENSION_DIFFERS if a["dedup_extension"] > b["dedup_extension"] else -EXTENSION_DIFFERS
    if (a["flags"] ^ b["flags"]) & TOMBSTONE:
        return -TOMBSTONE_DIFFERS if a["flags"] & TOMBSTONE else TOMBSTONE_DIFFERS
    return 0


@inline_kernel
def is_duplicate(previous: np.void, row: np.void, cell_keys: np.ndarray) -> bool:
    """Return whether ``row`` repeats ``previous``, which sorts before it and may have a 32-bit id hash."""
    difference = compare_legs(previous, row, cell_keys)
    if difference == -EXTENSION_DIFFERS:
        return row["flags"] & (HAS_ID | TOMBSTONE) == HAS_ID and previous["dedup_extension"] == 0
    return difference == 0


@inline_kernel
def _clear_slots(slots: np.ndarray, count: int) -> int:
    """Empty a hash table in ``slots`` that ``count`` entries fill at most by half. Return its index mask."""
    mask = 3
    while mask + 1 < 2 * count:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        slots[slot] = -1
    return mask


@primitive_kernel
def _hash_key(key: int, mask: int) -> int:
    return key * 0x2545F4914F6CDD1D >> 32 & mask


@kernel
def resolve_events(
    rows: np.ndarray,
    order: np.ndarray,
    count: int,
    row_limit: int,
    table: np.ndarray,
    slots: np.ndarray,
    cell_keys: np.ndarray,
) -> None:
    """Write the OUTCOME and PARTNER of the sorted legs `rows[order[:count]]` to `table` (int64, (count, 4)).

    Rows from index `row_limit` on are treated as absent. `slots` is scratch space, and `cell_keys` is passed
    to `compare_legs`.
    """
    mask, side_bits, emitted_count, copy_count, previous, tombstone = 0, 0, 0, 0, -1, -1
    with_volume = -1  # the latest leg that has bytes
    for i in range(count):
        table[i, OUTCOME], table[i, PARTNER] = ABSENT, -1
        if order[i] >= row_limit:
            continue
        row = rows[order[i]]
        if row.flags & TOMBSTONE:
            tombstone = order[i]
        if tombstone >= 0 and compare_legs(rows[tombstone], row, cell_keys) in (0, -TOMBSTONE_DIFFERS):
            table[i, OUTCOME] = MERGED
            continue
        if row.bytes:
            with_volume = order[i]
        elif with_volume >= 0 and compare_legs(rows[with_volume], row, cell_keys) == -BYTES_DIFFER:
            table[i, OUTCOME] = MERGED  # the same record, read without its volume
            continue
        table[i, OUTCOME] = row.duration
        side_bits |= 1 << (row.flags & BY_BOTH)
        if row.flags & HAS_ID:
            mask = mask or _clear_slots(slots, count)
            _merge_by_id(rows, order, i, table, slots, mask)
        elif row.flags & KIND_MASK == SMS:
            # Identical SMS legs sort together, by source. They count as often as any one source has them.
            previous_row = rows[order[max(previous, 0)]]
            is_identical = (
                previous_row.time == row.time
                and previous_row.cell == row.cell
                and previous_row.contact_cell == row.contact_cell
            )
            if previous < 0 or not is_identical or (previous_row.flags ^ row.flags) & CONTENT_FLAGS:
                emitted_count = copy_count = 0
            copy_count = copy_count + 1 if previous_row.dedup_key == row.dedup_key else 1
            if copy_count <= emitted_count:
                table[i, OUTCOME] = MERGED
            emitted_count, previous = max(emitted_count, copy_count), i
    if side_bits >> BY_CALLER & 1 and side_bits >> BY_CALLEE & 1:
        _pair_records(rows, order, count, table, slots)


@primitive_kernel
def _merge_by_id(
    rows: np.ndarray, order: np.ndarray, i: int, table: np.ndarray, slots: np.ndarray, mask: int
) -> None:
    """Add leg ``i`` to the call that its id has begun. Of two legs for one part, the first in order wins.

    ``slots`` holds each call's first leg by id hash, and its other parts by first leg and part number.
    """
    row = rows[order[i]]
    slot = row.dedup_key & mask
    while slots[slot] >= 0:
        if table[slots[slot], FIRST_LEG] == slots[slot] and _has_same_id(rows[order[slots[slot]]], row):
            break
        slot = (slot + 1) & mask
    first_leg = slots[slot]
    if first_leg < 0 or np.int64(row.time) - rows[order[table[first_leg, LATEST_LEG]]].time > MAX_ID_GAP_S:
        slots[slot], table[i, FIRST_LEG], table[i, LATEST_LEG] = i, i, i
        return
    table[i, FIRST_LEG], table[first_leg, LATEST_LEG] = first_leg, i
    slot = _hash_key(first_leg << 16 | row.part, mask)
    while slots[slot] >= 0:
        if table[slots[slot], FIRST_LEG] == first_leg and rows[order[slots[slot]]].part == row.part:
            break
        slot = (slot + 1) & mask
    if slots[slot] >= 0 or rows[order[first_leg]].part == row.part:
        table[i, OUTCOME] = CONFLICT
        return
    slots[slot] = i
    if not row.bytes:  # a part with a volume stays an event, so that its own cell and slot get the load
        table[i, OUTCOME] = MERGED
    if rows[order[first_leg]].flags & KIND_MASK == CALL:
        table[first_leg, OUTCOME] += row.duration


@primitive_kernel
def _has_same_id(a: np.void, b: np.void) -> bool:
    if a["dedup_key"] != b["dedup_key"] or (a["flags"] ^ b["flags"]) & (OUTGOING | BY_BOTH):
        return False
    return (
        a["dedup_extension"] == b["dedup_extension"] or a["dedup_extension"] == 0 or b["dedup_extension"] == 0
    )


@inline_kernel
def _pair_records(
    rows: np.ndarray, order: np.ndarray, count: int, table: np.ndarray, slots: np.ndarray
) -> None:
    """In timestamp order, pair each caller record with the earliest unpaired callee record that matches.

    Callee records are queued in buckets by duration, kind and direction. Only the fronts of five buckets can
    match a caller record, and a record leaves its queue once, so the cost is linear in ``count``.
    """
    mask, duration_bits = _clear_slots(slots, count), 0  # a bit set modulo 64, which spares most lookups
    for j in range(count - 1, -1, -1):
        flags = rows[order[j]].flags
        if table[j, OUTCOME] >= 0 and flags & BY_BOTH == BY_CALLEE:
            table[j, BUCKET] = table[j, OUTCOME] << 3 | flags & (KIND_MASK | OUTGOING)
            slot = _find_bucket(table[j, BUCKET], table, slots, mask)
            table[j, NEXT_IN_BUCKET], slots[slot] = slots[slot], j
            duration_bits |= 1 << (table[j, OUTCOME] & 63)
    for i in range(count):
        row = rows[order[i]]
        if table[i, OUTCOME] < 0 or row.flags & BY_BOTH != BY_CALLER:
            continue
        partner, time = count, np.int64(row.time)
        for duration in range(
            table[i, OUTCOME] - DURATION_TOLERANCE_S, table[i, OUTCOME] + DURATION_TOLERANCE_S + 1
        ):
            if not duration_bits >> (duration & 63) & 1:
                continue
            slot = _find_bucket(duration << 3 | row.flags & (KIND_MASK | OUTGOING), table, slots, mask)
            j = slots[slot]
            while j >= 0 and (table[j, OUTCOME] < 0 or rows[order[j]].time < time - TIMESTAMP_TOLERANCE_S):
                # An exhausted bucket keeps its last record, for its key.
                slots[slot], j = j, table[j, NEXT_IN_BUCKET]
            if 0 <= j < partner and rows[order[j]].time <= time + TIMESTAMP_TOLERANCE_S:
                partner = j
        if partner < count:
            table[i, PARTNER], table[partner, OUTCOME] = partner, MERGED


@inline_kernel
def _find_bucket(key: int, table: np.ndarray, slots: np.ndarray, mask: int) -> int:
    """Return the slot that holds the bucket ``key``, or else the empty slot for it."""
    slot = _hash_key(key, mask)
    while slots[slot] >= 0 and table[slots[slot], BUCKET] != key:
        slot = (slot + 1) & mask
    return slot
