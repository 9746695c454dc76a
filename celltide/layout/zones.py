"""The activity zones and the flows between them.

The hash ``zones`` maps a zone's name to a GeoJSON feature. The field ``flows`` of ``activity`` is JSON.
Its field ``released_zones`` is a JSON `ZoneRelease`, which `is_released` selects for the aggregate scope.
"""

import json
from collections.abc import Sequence
from typing import Any, TypedDict

import orjson

from celltide.errors import NoDataYet
from celltide.layout.activity import (
    ACTIVITY_KEY,
    ZONE_FORECASTS_KEY,
    ZONES_KEY,
    delete_results,
    read_field,
    read_summary,
)
from celltide.layout.keyspace import Keyspace
from celltide.store import Transaction


class ZoneRelease(TypedDict):
    """The released `flows`, and by zone name the `properties` that replace the current ones."""

    properties: dict[str, dict[str, Any]]
    flows: list[dict[str, Any]]


def read_zones(namespace: Keyspace, is_released: bool = False) -> dict[str, Any]:
    """Return a GeoJSON collection of the activity zones in `namespace`, busiest first, then transit zones.

    Properties: ``zone``, ``kind`` (``activity`` or ``transit``), ``latitude`` and ``longitude``,
    ``area_km2``, ``activity`` (the sum over its areas in a mean slot), ``subscribers`` (over the
    latest days), ``areas``, and for a transit zone the two zones that it lies ``between``.
    """
    features = read_zone_features(namespace, is_released=is_released)
    if not features and not read_summary(namespace)["mapped"]:
        raise NoDataYet(
            "Zones need a map. Run `celltide load cells` or `load grid`, then `celltide refresh`."
        )
    features.sort(
        key=lambda feature: (feature["properties"]["kind"], -feature["properties"]["activity"], feature["id"])
    )
    return {"type": "FeatureCollection", "features": features}


def read_flows(namespace: Keyspace, is_released: bool = False) -> list[dict[str, Any]]:
    """Return the flows between the zones of `namespace`: ``from``, ``to``, ``strength``, ``subscribers``."""
    if is_released and (release := read_zone_release(namespace)):
        return release["flows"]
    return json.loads(read_field(namespace, "flows"))


def read_zone_release(namespace: Keyspace) -> ZoneRelease | None:
    """Return the zones' release in `namespace`, or None if none is stored."""
    return orjson.loads(namespace.store.get(namespace.build_key(ACTIVITY_KEY), "released_zones") or b"null")


def write_zone_release(namespace: Keyspace, transaction: Transaction, release: ZoneRelease) -> None:
    """Write the zones' `release` to `namespace` in `transaction`."""
    transaction.set_fields(namespace.build_key(ACTIVITY_KEY), {"released_zones": orjson.dumps(release)})


def read_zone_features(
    namespace: Keyspace, names: Sequence[str] | None = None, is_released: bool = False
) -> list[dict[str, Any]]:
    """Return the GeoJSON features of the zones among `names`, or of all zones in `namespace` by name."""
    key = namespace.build_key(ZONES_KEY)
    if names is None:
        features = [orjson.loads(feature) for _, feature in sorted(namespace.store.get_all(key).items())]
    else:
        features = [orjson.loads(feature) for feature in namespace.store.get_many(key, names) if feature]
    if is_released and (release := read_zone_release(namespace)):
        for feature in features:
            feature["properties"] |= release["properties"].get(feature["id"], {})
    return features


def replace_zones(namespace: Keyspace, transaction: Transaction, features: list[dict[str, Any]]) -> None:
    """Replace the zones of `namespace` with GeoJSON `features` in `transaction`; delete their forecasts."""
    delete_results(namespace, transaction, (ZONES_KEY, ZONE_FORECASTS_KEY))
    transaction.set_fields(
        namespace.build_key(ZONES_KEY), {zone["id"]: orjson.dumps(zone) for zone in features}
    )


def write_flows(namespace: Keyspace, transaction: Transaction, flows: list[dict[str, Any]]) -> None:
    """Write the `flows` of `namespace` in `transaction`, in the form that `read_flows` returns."""
    transaction.set_fields(namespace.build_key(ACTIVITY_KEY), {"flows": orjson.dumps(flows)})
