"""The small-count rule across revisions, which gives the aggregate scope's past activity, chains and zones.

An erasure or a late record changes one subscriber's cell-slots, and the difference between two answers would
list them. As in `mobility_release`, a figure therefore keeps its released value until it has moved enough.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from celltide.layout.zones import ZoneRelease
from celltide.privacy.disclosure import SUPPRESSION_THRESHOLD

# The shares of a slot's subscribers, of all chains' transitions, and of a zone's or a flow's value.
MIN_SLOT_CHANGE, MIN_CHAIN_CHANGE, MIN_ZONE_CHANGE = 0.1, 0.01, 0.1
RELEASED_ZONE_PROPERTIES = ("areas", "between", "activity", "subscribers", "latitude", "longitude")


def compute_retention_mask(
    released: Mapping[str, np.ndarray], current: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Return which cell-slots keep their `released` values although the `current` ones differ.

    Both map ``subscribers`` and each metric to an array (slots, cells), which is NaN in a feed gap.
    A cell is revised when over the threshold of subscribers has come or gone, or when it has gained the
    events or bytes of that many. A whole slot is revised when that many subscribers and a share of its own
    have changed, since a delayed topic that adds little to each cell adds much to their sums.
    """
    differs = np.any([released[name] != current[name] for name in released], axis=0)
    subscribers = released["subscribers"]
    subscriber_changes = np.abs(current["subscribers"] - subscribers)
    is_small = subscriber_changes <= SUPPRESSION_THRESHOLD
    for metric in released.keys() - {"subscribers"}:
        means = np.maximum(released[metric] / np.maximum(subscribers, 1), 1)
        is_small &= current[metric] - released[metric] <= SUPPRESSION_THRESHOLD * means
    max_slot_changes = np.maximum(MIN_SLOT_CHANGE * subscribers.sum(axis=1), SUPPRESSION_THRESHOLD)
    is_slot_retained = np.maximum(subscriber_changes, differs).sum(axis=1) <= max_slot_changes
    return differs & is_small & is_slot_retained[:, None]


def should_revise_chains(released: np.ndarray, current: np.ndarray) -> bool:
    """Return whether the `current` transition counts replace the `released` ones, which have their shape."""
    change = np.abs(current.astype(np.int64) - released).sum()
    return bool(change > max(MIN_CHAIN_CHANGE * released.sum(), SUPPRESSION_THRESHOLD))


def revise_zone_release(
    release: ZoneRelease | None, features: list[dict[str, Any]], flows: list[dict[str, Any]]
) -> ZoneRelease:
    """Return the release that follows `release`, for the current zones' GeoJSON `features` and `flows`."""
    release, properties = release or ZoneRelease(properties={}, flows=[]), {}
    for feature in features:
        current = {name: feature["properties"][name] for name in RELEASED_ZONE_PROPERTIES}
        released = release["properties"].get(feature["id"], current)
        has_same_areas = all(set(released[name]) == set(current[name]) for name in ("areas", "between"))
        properties[feature["id"]] = _revise_row(released, current, "activity") if has_same_areas else current
    released_flows = {(flow["from"], flow["to"]): flow for flow in release["flows"]}
    flows = [
        _revise_row(released_flows.get((flow["from"], flow["to"]), flow), flow, "strength") for flow in flows
    ]
    flows.sort(key=lambda flow: (-flow["strength"], flow["from"], flow["to"]))
    return ZoneRelease(properties=properties, flows=flows)


def _revise_row(released: dict[str, Any], current: dict[str, Any], value_name: str) -> dict[str, Any]:
    if released["subscribers"] is None or current["subscribers"] is None:  # grid totals are exempt
        return current
    has_moved = (
        abs(current["subscribers"] - released["subscribers"]) > SUPPRESSION_THRESHOLD
        or abs(current[value_name] - released[value_name]) > MIN_ZONE_CHANGE * released[value_name]
    )
    return current if has_moved else released
