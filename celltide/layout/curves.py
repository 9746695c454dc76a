"""Each geography's forecasts for the next week, and its measured values for the past week.

A *table* is one geography and one metric. Its hashes are named ``NAME:GEOGRAPHY:METRIC``:

- ``forecast_curves``: an area's name -> `RECORD_HEADER`, then a `RECORD_ROW` for each of the next
  `RECORD_SLOT_COUNT` slots. It is the next day, ready to show.
- ``forecast_day``, ``forecast_week``: `DISTRIBUTION_FIELDS` by slot and area. The first covers
  `DAY_SLOT_COUNT` slots, and also has ``areas:CHUNK`` -> `AREA_FIELDS` rows. The second has the later slots,
  and is refreshed hourly.
- ``actuals``: `ACTUAL_FIELDS` by slot and area, for the past week.

A geography with nearly as many areas as there are forecast series, or more, is *derived*: readers sum its
slots from the geography `SERIES` by `celltide.layout.area_weights`. It stores only its records, its
`AREA_FIELDS`, and `SUBSCRIBER_FIELDS` as the actuals of activity. The actuals of `SERIES` are `VALUE_FIELDS`.

The hash ``geographies`` has ``summary`` (see `CurveSummary`) and ``names:GEOGRAPHY``, the areas in the order
of every array. ``shapes:GEOGRAPHY`` maps a chunk to a JSON list of GeoJSON features. Slots are epoch seconds
over 600, and `celltide.layout.chunked_rows` describes the arrays.
"""

from collections.abc import Mapping
from struct import Struct
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import orjson

from celltide.errors import NoDataYet
from celltide.layout import activity
from celltide.layout.chunked_rows import AREAS_PER_CHUNK, Fields, append_release_names, list_chunks
from celltide.layout.keyspace import Keyspace
from celltide.records import SLOTS_PER_DAY
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

GEOGRAPHIES_KEY, SHAPES_KEY = "geographies", "shapes"
RECORDS_KEY, DAY_KEY, WEEK_KEY, ACTUALS_KEY = "forecast_curves", "forecast_day", "forecast_week", "actuals"
TRACK_RECORD_KEY = "track_record"  # see `celltide.layout.track_record`
WEIGHTS_KEY = "weights"  # see `celltide.layout.area_weights`
SERIES = "_series"  # no loaded geography can have this name
METRICS = ("activity", "bytes")

SLOTS_PER_WEEK = 7 * SLOTS_PER_DAY
# The origin trails the present by the feed's delay, and the week's origin by up to an hour more.
MARGIN_SLOT_COUNT = 18
DAY_SLOT_COUNT, WEEK_SLOT_COUNT = SLOTS_PER_DAY + MARGIN_SLOT_COUNT, SLOTS_PER_WEEK + MARGIN_SLOT_COUNT
# With its header, this is the longest record in the allocator's size class of 2,560 bytes.
RECORD_SLOT_COUNT = 156
PROBABILITY_SCALE = 10_000
_SUMMARY_DEFAULTS: Any = {
    "capacity_metrics": [],
    "capacity_note": None,
    "derived_geographies": [],
    "weight_periods": [],
}

# `subscribers` is a lower bound, NaN for grid totals, and at most the suppression threshold wherever the
# figure would reveal a withheld one. `value` is the origin's.
AREA_FIELDS: Fields = [
    (name, "<f4")
    for name in ("divisor", "low", "high", "value", "subscribers", "capacity", "event_size", "resolution")
]
DISTRIBUTION_FIELDS: Fields = [("expected", "<f4"), ("dispersion", "<f2")]
# A table whose levels come from the Markov chain appends these to `DISTRIBUTION_FIELDS`.
PROBABILITY_FIELDS: Fields = [("p_low", "<u2"), ("p_high", "<u2")]
VALUE_FIELDS: Fields = [("value", "<f4")]
SUBSCRIBER_FIELDS: Fields = [("subscribers", "<f2")]
ACTUAL_FIELDS = VALUE_FIELDS + SUBSCRIBER_FIELDS
GAP_SUBSCRIBERS = -1  # marks a feed gap in a derived geography, whose areas need not have a series
MAX_STORED_SUBSCRIBERS = 2048  # the last of float16's consecutive integers

# A row's `expected` and `upper` are to be divided by the header's `divisor`, and so is `lower` times
# `LOWER_STEP`. The probabilities are to be divided by `PROBABILITY_SCALE`.
ROW_FIELDS: Fields = [
    ("expected", "<i4"),
    ("lower", "<u2"),
    ("dispersion", "<f2"),
    ("upper", "<i4"),
    *PROBABILITY_FIELDS,
]
LOWER_STEP = 20
# The header ends with `AREA_FIELDS`. `RECORD_ROW` skips the dispersion, which only statistics need.
RECORD_HEADER, RECORD_ROW = Struct("<IIIHH8f"), Struct("<iH2xiHH")
RECORD_SIZE = RECORD_HEADER.size + RECORD_SLOT_COUNT * RECORD_ROW.size


class RecordHeader(NamedTuple):
    """The fields of `RECORD_HEADER`. The first `provisional_count` slots include their partial counts."""

    origin_slot: int
    stream_time_s: int
    area_index: int
    provisional_count: int
    uses_markov: int
    divisor: float
    low: float
    high: float
    value: float
    subscribers: float
    capacity: float
    event_size: float
    resolution: float


class CurveTable(NamedTuple):
    geography: str
    metric: str

    def build_key(self, keyspace: Keyspace, name: str) -> str:
        """Return the store key of this table's hash `name` in `keyspace`."""
        return keyspace.build_key(f"{name}:{self.geography}:{self.metric}")


class CurveSummary(TypedDict):
    """Slots [`first_slot`, `origin_slot`] are measured, and the later ones before `stop_slot` are forecast.

    `area_counts` lists the geographies, and `aliases` those that are another one under a second name.
    `capacity_metrics` are those in which any cell has a capacity, the default first, and `capacity_note` says
    how capacities with no unit were read. `erased_count` changes when an erasure is purged.
    `weight_periods` has the first slot of each version of the weights of the `derived_geographies`.
    """

    origin_slot: int
    first_slot: int
    stop_slot: int
    stream_time_s: int
    provisional_count: int
    uses_markov: bool
    metrics: list[str]
    capacity_metrics: list[str]
    capacity_note: str | None
    erased_count: int
    area_counts: dict[str, int]
    aliases: dict[str, str]
    derived_geographies: list[str]
    weight_periods: list[tuple[int, str]]


class StoredCurves(NamedTuple):
    """`areas` has `AREA_FIELDS` and shape (areas,). `slots` has `DISTRIBUTION_FIELDS`, as (slots, areas)."""

    areas: np.ndarray
    slots: np.ndarray

    def select_areas(self, indices: slice | np.ndarray | list[int]) -> StoredCurves:
        """Return the curves of the areas at `indices`."""
        return StoredCurves(self.areas[indices], self.slots[:, indices])


def uses_markov(summary: CurveSummary, table: CurveTable) -> bool:
    """Return whether the levels of `table` come from the chain, which `summary` may select for the grid."""
    return summary["uses_markov"] and table == ("grid", "activity")


def list_tables(summary: CurveSummary | None) -> list[CurveTable]:
    """Return the tables that were published with `summary`."""
    geographies, metrics = (summary["area_counts"], summary["metrics"]) if summary else ({}, [])
    return [CurveTable(geography, metric) for geography in geographies for metric in metrics]


def find_summary(keyspace: Keyspace) -> CurveSummary | None:
    """Return the summary of the curves in `keyspace`, or None if none are published."""
    summary = keyspace.store.get(keyspace.build_key(GEOGRAPHIES_KEY), "summary")
    return _SUMMARY_DEFAULTS | orjson.loads(summary) if summary else None


def read_summary(keyspace: Keyspace) -> CurveSummary:
    """Return the summary of the curves in `keyspace`, or raise `NoDataYet`."""
    if summary := find_summary(keyspace):
        return summary
    activity.read_summary(keyspace)
    raise NoDataYet("The stored forecasts have only nine horizons. Run `celltide refresh`.")


def read_area_names_json(keyspace: Keyspace, geography: str) -> bytes:
    """Return the area names of `geography` in `keyspace` as a JSON list, in the order of every array."""
    return keyspace.store.get(keyspace.build_key(GEOGRAPHIES_KEY), f"names:{geography}") or b"[]"


def read_area_names(keyspace: Keyspace, geography: str) -> list[str]:
    """Return the decoded result of `read_area_names_json` for `keyspace` and `geography`."""
    return orjson.loads(read_area_names_json(keyspace, geography))


def read_record(keyspace: Keyspace, table: CurveTable, area: str) -> bytes | None:
    """Return the next day of `area` in `table` of `keyspace`, or None if the table has no such area."""
    return keyspace.store.get(table.build_key(keyspace, RECORDS_KEY), area)


def read_shapes_version(keyspace: Keyspace, geography: str) -> bytes | None:
    """Return the version that `replace_shapes` stored for `geography` in `keyspace`, or None."""
    return keyspace.store.get(keyspace.build_key(f"{SHAPES_KEY}:{geography}"), "version")


def read_shapes(keyspace: Keyspace, geography: str) -> list[dict[str, Any]]:
    """Return the GeoJSON features of `geography` in `keyspace`, which is neither `grid` nor `zone`."""
    key = keyspace.build_key(f"{SHAPES_KEY}:{geography}")
    chunks = range(keyspace.store.count_fields(key) - 1)
    return [
        feature for chunk in chunks for feature in orjson.loads(keyspace.store.get(key, str(chunk)) or b"")
    ]


def encode_records(
    summary: CurveSummary,
    table: CurveTable,
    first_index: int,
    areas: np.ndarray,
    columns: Mapping[str, np.ndarray],
) -> list[bytes]:
    """Return a record for each of `areas` of `table`, whose indices count from `first_index`.

    `summary` gives the origin. `columns` maps each of `ROW_FIELDS` to an array of shape (slots, areas).
    """
    import numpy as np

    formats = ["<u4"] * 3 + ["<u2"] * 2 + ["<f4"] * len(AREA_FIELDS)
    header_fields = list(zip(RecordHeader._fields, formats, strict=True))
    records = np.empty(len(areas), [*header_fields, ("rows", ROW_FIELDS, len(columns["expected"]))])
    records["origin_slot"], records["stream_time_s"] = summary["origin_slot"], summary["stream_time_s"]
    records["area_index"] = first_index + np.arange(len(areas))
    records["provisional_count"] = summary["provisional_count"]
    records["uses_markov"] = uses_markov(summary, table)
    for name in RecordHeader._fields[5:]:
        records[name] = areas[name]
    for name, _ in ROW_FIELDS:
        records["rows"][name] = columns[name].T
    return records.view(f"V{records.itemsize}").tolist()


def decode_record(record: bytes, rows: slice) -> StoredCurves:
    """Return the distributions in the `rows` of one area's `record`."""
    import numpy as np

    areas = np.frombuffer(record, AREA_FIELDS, 1, RECORD_HEADER.size - 4 * len(AREA_FIELDS))
    stored_rows = np.frombuffer(record, ROW_FIELDS, offset=RECORD_HEADER.size)[rows, None]
    slots = np.empty(stored_rows.shape, DISTRIBUTION_FIELDS)
    slots["expected"] = stored_rows["expected"] / areas["divisor"]
    slots["dispersion"] = stored_rows["dispersion"]
    return StoredCurves(areas, slots)


def write_summary(keyspace: Keyspace, transaction: Transaction, summary: CurveSummary) -> None:
    """Write `summary` to `keyspace` in `transaction`."""
    transaction.set_fields(keyspace.build_key(GEOGRAPHIES_KEY), {"summary": orjson.dumps(summary)})


def replace_geographies(
    keyspace: Keyspace, transaction: Transaction, area_names: Mapping[str, list[str]], metrics: list[str]
) -> None:
    """Store the `area_names` of each geography, and delete the summary and what the tables had stored.

    The track records of those geographies with each of `metrics` remain in `keyspace` after `transaction`.
    """
    series_tables = [CurveTable(SERIES, metric) for metric in METRICS]
    for table in list_tables(find_summary(keyspace)) + series_tables:
        for name in (RECORDS_KEY, DAY_KEY, WEEK_KEY, ACTUALS_KEY, WEIGHTS_KEY):
            transaction.delete_key(table.build_key(keyspace, name))
        if table.geography not in area_names or table.metric not in metrics:
            transaction.delete_key(table.build_key(keyspace, TRACK_RECORD_KEY))
        if table.geography not in area_names:
            transaction.delete_key(keyspace.build_key(f"{SHAPES_KEY}:{table.geography}"))
    fields = {f"names:{geography}": orjson.dumps(names) for geography, names in area_names.items()}
    transaction.replace_key(keyspace.build_key(GEOGRAPHIES_KEY), fields)


def replace_shapes(
    keyspace: Keyspace,
    transaction: Transaction,
    geography: str,
    version: bytes,
    features: list[dict[str, Any]],
) -> None:
    """Replace the GeoJSON `features` of `geography` in `keyspace`, and their `version`, in `transaction`."""
    fields = {
        str(chunk): orjson.dumps(features[chunk * AREAS_PER_CHUNK : (chunk + 1) * AREAS_PER_CHUNK])
        for chunk in list_chunks(len(features))
    }
    transaction.replace_key(keyspace.build_key(f"{SHAPES_KEY}:{geography}"), fields | {"version": version})


def replace_hash(
    keyspace: Keyspace, transaction: Transaction, table: CurveTable, name: str, fields: Mapping[str, bytes]
) -> None:
    """Make `fields` the whole hash `name` of `table` in `keyspace`, when `transaction` commits."""
    transaction.replace_key(table.build_key(keyspace, name), fields)


def write_actuals(
    keyspace: Keyspace,
    transaction: Transaction,
    table: CurveTable,
    fields: Mapping[str, bytes],
    replace: bool,
) -> None:
    """Add `fields` from `encode_rows` to the past week of `table`, and expire the slots a week before them.

    With `replace`, they become the whole of it in `keyspace` when `transaction` commits.
    """
    key = table.build_key(keyspace, ACTUALS_KEY)
    if replace:
        transaction.replace_key(key, fields)
    else:
        transaction.set_fields(key, fields)
        pairs = (field.split(":") for field in fields)
        expired_names = [f"{int(slot) - SLOTS_PER_WEEK}:{chunk}" for slot, chunk in pairs]
        transaction.delete_fields(key, append_release_names(expired_names))
