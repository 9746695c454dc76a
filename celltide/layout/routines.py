"""Subscribers' routines, homes and workcells, and the population tables drawn from them.

The hash ``routines`` holds one packed little-endian row under the pseudonym of each subscriber who may be
published:

========= ==========================================================================================
home      int32: a field of the hash ``routine_cells``, whose value is the cell's name; -1 for none
work      int32, likewise
group     uint8: an index into `GROUPS`
mix       float16 for each topic
presence  uint8 by (working day or weekend, hour, home or work): the probability, in 255ths
sightings uint8 by (hour, home or work or other): working days' records, in quarters, scaled to fit
confidence uint8 for home and work, in 255ths; 0 for none, and absent in store format 1
========= ==========================================================================================

``routine_cells`` only grows. The hash ``routines_model`` holds the topics' time ``patterns``, and ``settled``
(1 if they were fitted on a full week). The hash ``routine_areas`` holds JSON by geography: its
``areas``' names, and in ``cell_areas`` an index into them, or -1, for each field of ``routine_cells``.

The hash ``population`` holds JSON lists of rows:
``residents``, ``workers`` and ``flows``, from which small counts are already suppressed, and ``bias``.
Its field ``withheld`` gives, by table, how many subscribers that leaves out, rounded down.

The hash ``population_release`` has the same four tables as the aggregate scope sees them. Its field
``counts`` is their Arrow file before suppression. The JSON ``inputs`` has the ``survey`` version and
the ``total`` of subscribers when ``bias`` was released. See `celltide.privacy.population_release`.
"""

import json
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celltide.errors import FencedError
from celltide.layout import subscriber_rows
from celltide.layout.keyspace import Keyspace
from celltide.layout.pseudonym_fields import encode_pseudonym, encode_pseudonyms
from celltide.store import Transaction
from celltide.store.chunking import MAX_COMMIT_ROWS

if TYPE_CHECKING:
    import numpy as np

KEY, CELLS_KEY, MODEL_KEY, POPULATION_KEY = "routines", "routine_cells", "routines_model", "population"
AREAS_KEY, RELEASE_KEY = "routine_areas", "population_release"
GROUPS = (None, "works_away", "stays_home", "other")
DAY_TYPES = ("working_day", "weekend")
TOPIC_COUNT = 8
SIGHTING_UNITS = 4

_ROW_STRUCT = struct.Struct(f"<iiB{TOPIC_COUNT}e48s48s72x2B")


def get_row_dtype() -> np.dtype:
    """Return a row's structured dtype."""
    import numpy as np

    fields = [("home", "<i4"), ("work", "<i4"), ("group", "u1"), ("mix", "<f2", TOPIC_COUNT)]
    return np.dtype(
        [*fields, ("presence", "u1", (2, 24, 2)), ("sightings", "u1", (24, 3)), ("confidence", "u1", 2)]
    )


def read_routine(keyspace: Keyspace, pseudonym: int) -> dict[str, Any] | None:
    """Return the ``home``, ``work``, ``group``, topic ``mix`` and ``presence`` of `pseudonym` in `keyspace`.

    ``presence[day_type][role]`` lists 24 hourly probabilities, for `DAY_TYPES` and for home, work and other.
    ``home_confidence`` and ``work_confidence`` are probabilities, or None.
    Without a home, the group, mix and presence are None too.
    """
    packed = keyspace.store.get(keyspace.build_key(KEY), encode_pseudonym(pseudonym))
    if not packed:
        return None
    home, work, group, *mix, working_day, weekend, home_confidence, work_confidence = _ROW_STRUCT.unpack(
        packed.ljust(_ROW_STRUCT.size, b"\0")
    )
    names = keyspace.store.get_many(keyspace.build_key(CELLS_KEY), [str(home), str(work)])
    cells: dict[str, Any] = {
        role: name and name.decode() for role, name in zip(("home", "work"), names, strict=True)
    }
    cells["home_confidence"] = round(home_confidence / 255, 3) or None
    cells["work_confidence"] = round(work_confidence / 255, 3) or None
    if home < 0:
        return cells | dict.fromkeys(("group", "mix", "presence"))
    return {
        **cells,
        "group": GROUPS[group],
        "mix": [round(share, 3) for share in mix],
        "presence": dict(zip(DAY_TYPES, map(_decode_presence_curves, (working_day, weekend)), strict=True)),
    }


def _decode_presence_curves(packed: bytes) -> dict[str, list[float]]:
    home, work = packed[0::2], packed[1::2]
    other = [max(255 - at_home - at_work, 0) for at_home, at_work in zip(home, work, strict=True)]
    curves = {"home": home, "work": work, "other": other}
    return {role: [round(value / 255, 3) for value in curve] for role, curve in curves.items()}


def read_all_routines(keyspace: Keyspace) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the sorted pseudonyms published in `keyspace`, a row for each, and the cells' names."""
    return *subscriber_rows.read_all_rows(keyspace, KEY, get_row_dtype()), read_cell_names(keyspace)


def read_rows(keyspace: Keyspace, pseudonyms: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the row in `keyspace` of each of `pseudonyms`, and the cells' names. Absent cells are -1."""
    return subscriber_rows.read_rows(keyspace, KEY, pseudonyms, get_row_dtype()), read_cell_names(keyspace)


def read_compact_rows(keyspace: Keyspace, pseudonyms: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Like `read_rows`, but name only the rows' own cells, which ``home`` and ``work`` then index."""
    import numpy as np

    rows, names = subscriber_rows.read_rows(keyspace, KEY, pseudonyms, get_row_dtype()), []
    cells = np.array([rows["home"], rows["work"]])
    cell_ids, cells[cells >= 0] = np.unique(cells[cells >= 0], return_inverse=True)
    rows["home"], rows["work"] = cells
    for start in range(0, len(cell_ids), MAX_COMMIT_ROWS):
        fields = list(map(str, cell_ids[start : start + MAX_COMMIT_ROWS].tolist()))
        names += keyspace.store.get_many(keyspace.build_key(CELLS_KEY), fields)
    return rows, [(name or b"").decode() for name in names]


def read_cell_names(keyspace: Keyspace) -> list[str]:
    """Return the names in `keyspace` of the cells that rows refer to, by id."""
    key, names = keyspace.build_key(CELLS_KEY), dict[bytes, bytes]()
    cell_count = keyspace.store.count_fields(key)  # first, since a scan may miss the fields added during it
    for chunk in keyspace.store.scan(key):
        names |= chunk
    return [names.get(b"%d" % cell_id, b"").decode() for cell_id in range(cell_count)]


def register_cells(keyspace: Keyspace, names: list[str]) -> list[int]:
    """Return the id in `keyspace` of each of the distinct `names`, committing new ids where needed."""
    key = keyspace.build_key(CELLS_KEY)
    while True:
        known_names = read_cell_names(keyspace)
        ids = {name: cell_id for cell_id, name in enumerate(known_names)}
        if not (new_names := [name for name in names if name not in ids]):
            return [ids[name] for name in names]
        transaction = Transaction()
        transaction.require_value(key, str(len(known_names)), None)
        transaction.set_fields(key, dict(enumerate(new_names[:MAX_COMMIT_ROWS], len(known_names))))
        with suppress(FencedError):  # another worker appended first
            keyspace.store.commit(transaction)


def write_routines(
    keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray, rows: np.ndarray
) -> None:
    """Make `transaction` store `rows`, of `get_row_dtype`, under `pseudonyms` in `keyspace`."""
    transaction.set_rows(keyspace.build_key(KEY), pseudonyms, rows)


def delete_routines(keyspace: Keyspace, transaction: Transaction, pseudonyms: np.ndarray) -> None:
    transaction.delete_fields(keyspace.build_key(KEY), encode_pseudonyms(pseudonyms))


def read_patterns(keyspace: Keyspace) -> tuple[bytes | None, bool]:
    """Return the serialized time patterns in `keyspace`, and whether they were fitted on a full week."""
    patterns, has_full_week = keyspace.store.get_many(keyspace.build_key(MODEL_KEY), ["patterns", "settled"])
    return patterns, has_full_week == b"1"


def write_patterns(
    keyspace: Keyspace, transaction: Transaction, patterns: bytes, has_full_week: bool
) -> None:
    """Make `transaction` store the serialized `patterns` and `has_full_week` in `keyspace`."""
    transaction.replace_key(
        keyspace.build_key(MODEL_KEY), {"patterns": patterns, "settled": b"%d" % has_full_week}
    )


def delete_relocated(keyspace: Keyspace, transaction: Transaction) -> None:
    """Delete the pseudonyms that store format 1 kept beside the patterns."""
    transaction.delete_fields(keyspace.build_key(MODEL_KEY), ["moved"])


def read_cell_areas(keyspace: Keyspace, geography: str) -> dict[str, list] | None:
    """Return the ``areas`` and ``cell_areas`` of `geography` in `keyspace`, or None before a refresh."""
    return json.loads(keyspace.store.get(keyspace.build_key(AREAS_KEY), geography) or "null")


def write_cell_areas(
    keyspace: Keyspace, transaction: Transaction, geographies: dict[str, dict[str, list]]
) -> None:
    """Make `transaction` store in `keyspace` what `read_cell_areas` returns for each of `geographies`."""
    fields = {name: json.dumps(mapping).encode() for name, mapping in geographies.items()}
    transaction.replace_key(keyspace.build_key(AREAS_KEY), fields)


def read_population_table(keyspace: Keyspace, table: str, is_released: bool = False) -> list[dict[str, Any]]:
    """Return the rows in `keyspace` of `table`: ``residents``, ``workers``, ``flows`` or ``bias``.

    The first three have ``area`` (flows: ``home`` and ``work``), ``by`` (all, age, gender or routine),
    ``group`` and ``subscribers``; with a survey, also ``corrected``, ``lower`` and ``upper``.
    ``bias`` has a row for each of the survey's groups. `is_released` selects the aggregate scope's table,
    which is the current one until a release is stored.
    """
    released_rows = is_released and keyspace.store.get(keyspace.build_key(RELEASE_KEY), table)
    return json.loads(released_rows or keyspace.store.get(keyspace.build_key(POPULATION_KEY), table) or "[]")


def read_population_release(keyspace: Keyspace) -> tuple[bytes | None, dict[str, Any]]:
    """Return the ``counts`` and the ``inputs`` of the release in `keyspace`, or None and an empty dict."""
    counts, inputs = keyspace.store.get_many(keyspace.build_key(RELEASE_KEY), ["counts", "inputs"])
    return counts, json.loads(inputs or "{}")


def write_population_release(
    keyspace: Keyspace,
    transaction: Transaction,
    tables: dict[str, list[dict]],
    counts: bytes,
    inputs: dict[str, Any],
) -> None:
    """Make `transaction` store the released `tables` in `keyspace`, with their `counts` and `inputs`."""
    fields = {name: json.dumps(value).encode() for name, value in {**tables, "inputs": inputs}.items()}
    transaction.set_fields(keyspace.build_key(RELEASE_KEY), fields | {"counts": counts})


def read_suppressed_counts(keyspace: Keyspace) -> dict[str, int] | None:
    """Return by table how many subscribers in `keyspace` are in no published row; None before a refresh."""
    return json.loads(keyspace.store.get(keyspace.build_key(POPULATION_KEY), "withheld") or "null")


def write_population(
    keyspace: Keyspace,
    transaction: Transaction,
    tables: dict[str, list[dict]],
    suppressed_counts: dict[str, int],
) -> None:
    fields = {name: json.dumps(value) for name, value in {**tables, "withheld": suppressed_counts}.items()}
    transaction.set_fields(keyspace.build_key(POPULATION_KEY), fields)
