"""The grid's past two days and its Markov chains.

- ``activity_slots``: `SLOT_FIELDS` by slot and area, as `celltide.layout.chunked_rows` describes
- ``activity_chains``: ``CHUNK`` -> the chains' counts
- ``released_chains``: likewise for the aggregate scope, with ``names``, the JSON list of those counts' areas
- ``activity``: the field ``thresholds``

`is_released` selects the aggregate scope's values. See `celltide.privacy.activity_release`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from celltide.errors import InvalidArgumentError, NoDataYet
from celltide.layout.activity import (
    ACTIVITY_KEY,
    CHAINS_KEY,
    LEVELS,
    RELEASED_CHAINS_KEY,
    SLOTS_KEY,
    build_unknown_area_error,
    encode_arrays,
    format_slot_time,
    read_area_names,
    read_arrays,
    read_summary,
)
from celltide.layout.chunked_rows import (
    AREAS_PER_CHUNK,
    Fields,
    append_release_names,
    encode_rows,
    list_chunks,
    read_rows,
)
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

SLOT_FIELDS: Fields = [("activity", "<f4"), ("subscribers", "<f4")]


def read_snapshot(namespace: Keyspace, minutes: int = 0, is_released: bool = False) -> dict[str, Any]:
    """Return every area of `namespace` at `minutes` from the origin: a horizon, or a retained slot if <= 0.

    The result has ``time``, and arrays of shape (areas,): ``activity`` (expected, for a horizon; NaN in a
    gap), ``level`` (an index into `LEVELS`; -1 in a gap) and ``subscribers`` (the origin's, for a horizon).
    """
    summary = read_summary(namespace)
    slot = summary["origin_slot"] + minutes // 10
    if (
        minutes not in summary["horizon_minutes"]
        and not summary["first_slot"] <= slot <= summary["origin_slot"]
    ):
        min_minutes = 10 * (summary["first_slot"] - summary["origin_slot"])
        raise InvalidArgumentError(
            f"Minutes must be from {min_minutes} to 0, or a horizon: {summary['horizon_minutes']}."
        )
    if minutes in summary["horizon_minutes"]:
        forecasts, horizon = read_arrays(namespace, "outlook"), summary["horizon_minutes"].index(minutes)
        activity, level = forecasts["expected"][horizon], forecasts["level"][horizon]
        subscribers = forecasts["subscribers"]
    else:
        rows = _read_slots(namespace, [slot], list_chunks(summary["areas"]), is_released)[0]
        activity, subscribers = rows["activity"], rows["subscribers"]
        level = _classify_levels(activity, *read_arrays(namespace, "thresholds")["thresholds"])
    return {
        "time": format_slot_time(namespace, slot),
        "activity": activity,
        "level": level,
        "subscribers": subscribers,
    }


def read_history(namespace: Keyspace, area: str, is_released: bool = False) -> list[dict[str, Any]]:
    """Return the past two days of `area` in `namespace`, with nulls in gaps.

    Each slot has ``time``, ``activity``, ``level`` and ``subscribers``.
    """
    import numpy as np

    summary, index = read_summary(namespace), _find_area_index(namespace, area)
    chunk, offset = divmod(index, AREAS_PER_CHUNK)
    slots = range(summary["first_slot"], summary["origin_slot"] + 1)
    values = _read_slots(namespace, slots, [chunk], is_released)[:, offset]
    levels = _classify_levels(
        values["activity"], *read_arrays(namespace, "thresholds")["thresholds"][:, index]
    )
    return [
        {
            "time": format_slot_time(namespace, slot),
            "activity": None if level < 0 else float(f"{activity:.6g}"),
            "level": None if level < 0 else LEVELS[level],
            "subscribers": None if np.isnan(subscribers) else int(subscribers),
        }
        for slot, (activity, subscribers), level in zip(slots, values.tolist(), levels, strict=True)
    ]


def read_markov_chain(namespace: Keyspace, area: str, is_released: bool = False) -> list[dict[str, Any]]:
    """Return the Markov chain of `area` in `namespace`, as of the last refit.

    Each ``window`` has the ``counts`` and the probabilities of ``transitions`` within it (rows are from low,
    medium, high; null for an unobserved level), the probabilities of those into the ``next_window``, and its
    three entries of the ``stationary`` vector.
    """
    if is_released and area in (names := _read_released_names(namespace)):
        name, index = RELEASED_CHAINS_KEY, names.index(area)
    else:
        name, index = CHAINS_KEY, _find_area_index(namespace, area)
    chunk, offset = divmod(index, AREAS_PER_CHUNK)
    counts = _read_chain_counts(namespace, name, chunk)[..., offset]

    def normalize_rows(rows: np.ndarray) -> list[list[float] | None]:
        return [(row / row.sum()).round(4).tolist() if row.any() else None for row in rows]

    return [
        {
            "window": name,
            "counts": window_counts[0].tolist(),
            "transitions": normalize_rows(window_counts[0]),
            "next_window": normalize_rows(window_counts[1:].sum(axis=0)),
            "stationary": (window_counts.sum(axis=(0, 2)) / max(counts.sum(), 1)).round(4).tolist(),
        }
        for name, window_counts in zip(read_summary(namespace)["windows"], counts, strict=True)
    ]


def read_network_transitions(namespace: Keyspace) -> np.ndarray:
    """Return the transition counts of all areas in `namespace`, summed to (windows, crossings, from, to).

    The crossings are none, into a weekday, and into a weekend.
    """
    import numpy as np

    from celltide.store.serialization import deserialize_arrays

    chunks = namespace.store.get_all(namespace.build_key(CHAINS_KEY)).values()
    if not chunks:
        raise NoDataYet("No chain has been counted yet. Run `celltide refresh`.")
    return np.sum([deserialize_arrays(chunk)["counts"].sum(axis=-1) for chunk in chunks], axis=0)


def replace_chains(
    namespace: Keyspace, transaction: Transaction, counts: np.ndarray, thresholds: list[np.ndarray]
) -> None:
    """Replace the Markov chains of `namespace` in `transaction`.

    `counts` has shape (windows, crossings, from, to, areas). `thresholds` holds the low and the high
    threshold that define the levels, each of shape (areas,).
    """
    transaction.replace_key(namespace.build_key(CHAINS_KEY), _encode_chain_counts(counts))
    transaction.set_fields(
        namespace.build_key(ACTIVITY_KEY), {"thresholds": encode_arrays(thresholds=thresholds)}
    )


def read_released_chains(namespace: Keyspace) -> tuple[list[str], np.ndarray] | None:
    """Return the names and counts that `replace_released_chains` stored in `namespace`, or None."""
    import numpy as np

    if not (names := _read_released_names(namespace)):
        return None
    chunks = [_read_chain_counts(namespace, RELEASED_CHAINS_KEY, chunk) for chunk in list_chunks(len(names))]
    return names, np.concatenate(chunks, axis=-1)


def replace_released_chains(
    namespace: Keyspace, transaction: Transaction, names: list[str], counts: np.ndarray
) -> None:
    """Make `transaction` release the `counts`, shaped as for `replace_chains`, of `names` in `namespace`."""
    fields = _encode_chain_counts(counts) | {"names": json.dumps(names).encode()}
    transaction.replace_key(namespace.build_key(RELEASED_CHAINS_KEY), fields)


def encode_slots(slots: Sequence[int], activity: np.ndarray, subscribers: np.ndarray) -> dict[str, bytes]:
    """Return `write_slots`' fields for `slots`. `activity` and `subscribers` are (slots, areas)."""
    import numpy as np

    rows = np.empty(activity.shape, SLOT_FIELDS)
    rows["activity"], rows["subscribers"] = activity, subscribers
    return encode_rows(slots, rows, compress=True)


def write_slots(
    namespace: Keyspace, transaction: Transaction, fields: Mapping[str, bytes], replace: bool
) -> None:
    """Add `fields` to the retained slots of `namespace` in `transaction`, or `replace` them all."""
    write = transaction.replace_key if replace else transaction.set_fields
    write(namespace.build_key(SLOTS_KEY), fields)


def delete_slots(namespace: Keyspace, transaction: Transaction, slots: range, area_count: int) -> None:
    """Delete `slots`, which were written for `area_count` areas, from `namespace` in `transaction`."""
    fields = [f"{slot}:{chunk}" for slot in slots for chunk in range(len(_split_areas(area_count)))]
    transaction.delete_fields(namespace.build_key(SLOTS_KEY), append_release_names(fields))


def _encode_chain_counts(counts: np.ndarray) -> dict[str, bytes]:
    chunks = enumerate(_split_areas(counts.shape[-1]))
    return {str(chunk): encode_arrays(counts=counts[..., areas]) for chunk, areas in chunks}


def _read_chain_counts(namespace: Keyspace, name: str, chunk: int) -> np.ndarray:
    from celltide.store.serialization import deserialize_arrays

    return deserialize_arrays(namespace.store.get(namespace.build_key(name), str(chunk)) or b"")["counts"]


def _read_released_names(namespace: Keyspace) -> list[str]:
    return json.loads(namespace.store.get(namespace.build_key(RELEASED_CHAINS_KEY), "names") or "[]")


def _read_slots(
    namespace: Keyspace, slots: Sequence[int], chunks: Sequence[int], is_released: bool
) -> np.ndarray:
    try:
        return read_rows(namespace, namespace.build_key(SLOTS_KEY), slots, chunks, SLOT_FIELDS, is_released)
    except LookupError:
        raise NoDataYet("That slot has just left the two days that are kept.") from None


def _split_areas(area_count: int) -> list[slice]:
    return [slice(start, start + AREAS_PER_CHUNK) for start in range(0, area_count, AREAS_PER_CHUNK)]


def _find_area_index(namespace: Keyspace, area: str) -> int:
    area_names = read_area_names(namespace)
    if area not in area_names:
        raise build_unknown_area_error(namespace, area, area_names)
    return area_names.index(area)


def _classify_levels(activity: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return ((activity >= low) & (activity > 0)).astype("i1") + (activity > high) - (activity != activity)
