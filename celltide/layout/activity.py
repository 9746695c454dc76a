"""The grid's areas and their forecasts at nine fixed horizons. None of it needs the secret key.

- ``forecasts``, ``zone_forecasts``: an area's or a zone's name -> its JSON forecast (see `read_forecast`)
- ``activity``: the JSON ``summary``, ``names`` (the areas, in the order of every array), ``listed_count`` and
  ``geojson``, and the packed arrays ``bounds`` and ``outlook`` (every area's forecasts, for a map)

The modules `alerts`, `zones`, `activity_history` and `nowcasts` describe the other `KEYS`. ``subscribers`` is
a lower bound on the distinct subscribers in a value. It is null (in arrays, NaN) for grid totals, which
arrive already aggregated.
"""

import json
from collections.abc import Container, Mapping, Sequence
from datetime import datetime
from itertools import batched
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

import orjson

from celltide.errors import NoDataYet, UnknownArea
from celltide.layout import job_errors, model_summaries
from celltide.layout.keyspace import Keyspace
from celltide.records import SLOT_S
from celltide.store import Transaction

if TYPE_CHECKING:
    import numpy as np

FORECASTS_KEY, ZONE_FORECASTS_KEY, ZONES_KEY, ALERTS_KEY = "forecasts", "zone_forecasts", "zones", "alerts"
ACTIVITY_KEY, SLOTS_KEY, CHAINS_KEY = "activity", "activity_slots", "activity_chains"
RELEASED_CHAINS_KEY = "released_chains"
NOWCASTS_KEY = "nowcasts"  # see `celltide.layout.nowcasts`
KEYS = (
    *(FORECASTS_KEY, ZONE_FORECASTS_KEY, ZONES_KEY, ALERTS_KEY),
    *(ACTIVITY_KEY, SLOTS_KEY, CHAINS_KEY, RELEASED_CHAINS_KEY, NOWCASTS_KEY),
)

LEVELS = ("low", "medium", "high")
RETAINED_SLOT_COUNT = 288
MAX_DOCUMENTS_PER_READ = 2000


def find_forecast_json(namespace: Keyspace, area: str) -> bytes | None:
    """Return the stored forecast of the grid's `area` or of a zone of that name in `namespace`, or None."""
    return namespace.store.get(namespace.build_key(FORECASTS_KEY), area) or namespace.store.get(
        namespace.build_key(ZONE_FORECASTS_KEY), area
    )


def read_forecast(namespace: Keyspace, area: str) -> dict[str, Any]:
    """Return the decoded forecast of `area` in `namespace`.

    Its keys are ``area``, ``origin``, ``stream_time``, ``model``, ``channels``, ``thresholds`` (``low``,
    ``high``); the origin's ``activity``, ``level`` and ``subscribers``; the Markov chain's predictions
    (``next_level``, ``next_level_minutes``, ``within_window``, ``next_window``); and ``forecasts``, one for
    each horizon: ``horizon_minutes``, ``time``, ``level``, ``p_low``, ``p_medium``, ``p_high``, ``expected``,
    and the 80% interval's ``lower`` and ``upper``.
    """
    if (document := find_forecast_json(namespace, area)) is None:
        raise build_unknown_area_error(namespace, area)
    return json.loads(document)


def read_summary(namespace: Keyspace) -> dict[str, Any]:
    """Return the summary of the forecasts last published in `namespace`.

    Its keys are ``origin`` (and ``origin_slot``, in epoch seconds // 600), ``first_slot`` (the oldest
    retained), ``stream_time``, ``model``, ``levels``, ``channels``, ``horizon_minutes``, ``windows``, the
    number of ``areas``, ``mapped`` (whether they have shapes), ``unknown_cells`` and ``accuracy``: for each
    horizon, the past day's ``forecasts`` count and the ``success`` of those and of ``persistence``.
    """
    return json.loads(read_field(namespace, "summary"))


def read_area_names(namespace: Keyspace) -> list[str]:
    """Return the area names of `namespace`, in the order of every array."""
    return json.loads(read_field(namespace, "names"))


def read_areas_geojson(namespace: Keyspace) -> bytes:
    """Return GeoJSON of the areas in `namespace` that have a shape, each with ``area`` and ``index``."""
    return read_field(namespace, "geojson")


def read_unlisted_area_names(namespace: Keyspace) -> set[str]:
    """Return the areas of `namespace` that exist only because a record names them as its cell."""
    listed_count = namespace.store.get(namespace.build_key(ACTIVITY_KEY), "listed_count")
    return set(read_area_names(namespace)[int(listed_count) :]) if listed_count else set()


def find_areas_in_bbox(
    namespace: Keyspace, west: float, south: float, east: float, north: float
) -> list[str]:
    """Return the areas of `namespace` whose bounding boxes intersect `west`, `south`, `east`, `north`."""
    left, bottom, right, top = read_arrays(namespace, "bounds")["bounds"].T
    intersects = (left <= east) & (right >= west) & (bottom <= north) & (top >= south)
    return [
        name
        for name, is_selected in zip(read_area_names(namespace), intersects.tolist(), strict=True)
        if is_selected
    ]


def find_area_at(
    namespace: Keyspace, latitude: float, longitude: float, excluded: Container[str] = ()
) -> str:
    """Return the area of `namespace` that covers `latitude` and `longitude`, or raise `UnknownArea`.

    The areas in `excluded` are ignored.
    """
    candidates = find_areas_in_bbox(namespace, longitude, latitude, longitude, latitude)
    candidates = [name for name in candidates if name not in excluded]
    if candidates:
        import shapely

        shapes = namespace.store.get_many(
            namespace.build_key(ACTIVITY_KEY), [f"shape:{name}" for name in candidates]
        )
        for name, shape in zip(candidates, shapes, strict=True):
            if shape and shapely.intersects_xy(shapely.from_wkb(shape), longitude, latitude):
                return name
    raise UnknownArea(f"No area covers latitude {latitude}, longitude {longitude}.")


def read_origin(namespace: Keyspace) -> str | None:
    """Return the ISO time of the published forecasts' origin in `namespace`, or None if there are none."""
    summary = namespace.store.get(namespace.build_key(ACTIVITY_KEY), "summary")
    return json.loads(summary)["origin"] if summary else None


def count_forecasts(namespace: Keyspace) -> int:
    """Return the number of areas in `namespace` that have a forecast."""
    return namespace.store.count_fields(namespace.build_key(FORECASTS_KEY))


def read_area_forecasts_json(namespace: Keyspace, areas: Sequence[str]) -> list[bytes | None]:
    """Return the stored forecast of each of `areas` in `namespace`, or None for a zone or an unknown name."""
    key, batches = namespace.build_key(FORECASTS_KEY), batched(areas, MAX_DOCUMENTS_PER_READ, strict=False)
    return [document for batch in batches for document in namespace.store.get_many(key, batch)]


def read_all_forecasts_json(namespace: Keyspace) -> dict[bytes, bytes]:
    """Return the stored forecast of every area in `namespace`, by area name."""
    return _scan_one_refresh(namespace, [FORECASTS_KEY])[0]


def read_forecasts_and_zones(namespace: Keyspace) -> list[dict[str, Any]]:
    """Return the area forecasts, zone forecasts and zone features of `namespace`, by name, of one refresh."""
    return [
        {name.decode(): json.loads(document) for name, document in fields.items()}
        for fields in _scan_one_refresh(namespace, [FORECASTS_KEY, ZONE_FORECASTS_KEY, ZONES_KEY])
    ]


def delete_results(namespace: Keyspace, transaction: Transaction, keys: Sequence[str] = KEYS) -> None:
    """Add to `transaction` the deletion of the hashes `keys` of `namespace`: by default, the whole layout."""
    for key in keys:
        transaction.delete_key(namespace.build_key(key))


def replace_areas(
    namespace: Keyspace,
    transaction: Transaction,
    names: list[str],
    listed_count: int,
    features: list[dict[str, Any]],
    wkb_by_area: Mapping[str, bytes],
    bounds: np.ndarray,
) -> None:
    """Replace the area `names` of `namespace` in `transaction`, and delete the previous forecasts and zones.

    The first `listed_count` come from the cells table or from totals, and the others from records.
    GeoJSON `features` and `wkb_by_area` cover the areas that have a shape. `bounds` has shape (areas, 4):
    west, south, east and north in degrees, or NaN.
    """
    fields = {"names": orjson.dumps(names)} | {f"shape:{name}": wkb for name, wkb in wkb_by_area.items()}
    fields["geojson"] = orjson.dumps({"type": "FeatureCollection", "features": features})
    fields["listed_count"] = orjson.dumps(listed_count)
    fields["bounds"] = encode_arrays(bounds=bounds)
    delete_results(namespace, transaction, (ACTIVITY_KEY, FORECASTS_KEY, ZONE_FORECASTS_KEY, ZONES_KEY))
    transaction.set_fields(namespace.build_key(ACTIVITY_KEY), fields)


def write_area_forecasts(namespace: Keyspace, transaction: Transaction, documents: dict[str, bytes]) -> None:
    """Write JSON forecast `documents`, by area name, to `namespace` in `transaction`."""
    transaction.replace_key(namespace.build_key(FORECASTS_KEY), documents)


def write_zone_forecasts(namespace: Keyspace, transaction: Transaction, documents: dict[str, bytes]) -> None:
    """Write JSON forecast `documents`, by zone name, to `namespace` in `transaction`."""
    transaction.set_fields(namespace.build_key(ZONE_FORECASTS_KEY), documents)


def write_summary(
    namespace: Keyspace,
    transaction: Transaction,
    summary: dict[str, Any],
    levels: np.ndarray,
    expected: np.ndarray,
    subscribers: np.ndarray,
) -> None:
    """Write the `summary` of `namespace` in `transaction`, with the arrays that `read_snapshot` reads.

    `levels` and `expected` activity have shape (horizons, areas), and `subscribers` has shape (areas,).
    """
    arrays = encode_arrays(level=levels.astype("i1"), expected=expected, subscribers=subscribers)
    transaction.set_fields(
        namespace.build_key(ACTIVITY_KEY), {"summary": orjson.dumps(summary), "outlook": arrays}
    )


def format_slot_time(namespace: Keyspace, slot: int) -> str:
    """Return the start of the epoch `slot` as an ISO time in the time zone of `namespace`."""
    return datetime.fromtimestamp(slot * SLOT_S, ZoneInfo(namespace.settings.timezone or "UTC")).isoformat()


def _scan_one_refresh(namespace: Keyspace, names: list[str]) -> list[dict[bytes, bytes]]:
    """Read the hashes `names` in short commands, and again if the job published between them."""
    while True:
        version = model_summaries.read_model_summaries(namespace).get("activity")
        hashes = [
            {
                field: value
                for chunk in namespace.store.scan(namespace.build_key(name))
                for field, value in chunk.items()
            }
            for name in names
        ]
        if version == model_summaries.read_model_summaries(namespace).get("activity"):
            return hashes


def read_field(namespace: Keyspace, name: str) -> bytes:
    """Return the field `name` of the hash ``activity`` in `namespace`, or raise `NoDataYet`."""
    value = namespace.store.get(namespace.build_key(ACTIVITY_KEY), name)
    if value is None:
        if errors := job_errors.describe_errors(job_errors.read_errors(namespace), ["activity"]):
            raise NoDataYet(f"There are no forecasts yet. {errors[0]}")
        raise NoDataYet(
            "There are no forecasts yet. They need records with cells, or grid totals, in a closed slot;"
            " after `ingest --no-models`, run `celltide refresh`."
        )
    return value


def read_arrays(namespace: Keyspace, name: str) -> dict[str, np.ndarray]:
    """Return the decoded arrays in the field `name` of the hash ``activity`` in `namespace`."""
    from celltide.store.serialization import deserialize_arrays

    return deserialize_arrays(read_field(namespace, name))


def encode_arrays(**arrays: Any) -> bytes:
    """Return `arrays` in the form that `read_arrays` decodes."""
    from celltide.store.serialization import serialize_arrays

    return serialize_arrays(arrays)


def build_unknown_area_error(namespace: Keyspace, area: str, area_names: Sequence[str] = ()) -> UnknownArea:
    """Return the error for `area`, with examples from `area_names` or else from the grid of `namespace`."""
    examples = ", ".join((area_names or read_area_names(namespace))[:3])
    return UnknownArea(f"There is no area {area!r}. Areas here have names such as {examples}.", area)
