"""Zone detection on a namespace's map, the zones' names, and the flows between them."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import shapely
from scipy import sparse

from models.activity import flows
from models.activity.hourly_profile import HourlyProfile
from models.activity.zones import DetectedZone, find_zones, inherit_anchors
from streams.jobs.activity.hierarchy import compute_subscriber_lower_bound
from streams.jobs.activity.recent_movement import RecentMovement, read_recent_movement
from streams.jobs.activity.series import ActivitySeries
from streams.storage import reference_tables
from streams.views.area_map import AreaMap
from streams.views.indexing import build_selection_matrix, find_name_indices

# A cell's callers count as a zone's when this much of the cell lies in it.
MIN_CELL_ZONE_SHARE = 0.25


@dataclass(frozen=True)
class Zoning:
    """GeoJSON `features`, the `membership` matrix (series areas, zones), and the `flows` between zones."""

    features: list[dict[str, Any]]
    membership: sparse.csr_array
    flows: list[dict[str, Any]]

    @property
    def zone_names(self) -> list[str]:
        return [feature["id"] for feature in self.features]

    @property
    def averaging_matrix(self) -> sparse.csr_array:
        """A zone's activity is the mean of its areas', so that the same thresholds suit both."""
        return (self.membership / self.membership.sum(axis=0)).tocsr().astype(np.float32)


def build_zoning(
    series: ActivitySeries,
    area_map: AreaMap,
    hourly_profile: HourlyProfile,
    previous_features: list[dict[str, Any]],
) -> Zoning:
    """Detect the zones of `series` on `area_map`, from its `hourly_profile`.

    A zone that overlaps one of `previous_features` keeps that feature's name.
    """
    series_to_map = build_selection_matrix(series.areas.map_indices, len(area_map.area_names))
    mean, fluctuation, movement = (
        hourly_profile.compute_mean() @ series_to_map,
        hourly_profile.compute_fluctuation(),
        read_recent_movement(series),
    )
    moves = sum(
        (_share_moves(series, day, counts) for day, counts in movement.moves_by_day.items()),
        np.zeros((2, len(series.area_names))),
    )
    zones = find_zones(
        mean / shapely.area(area_map.shapes_m),
        area_map.centres_m,
        area_map.neighbours,
        fluctuation=None if fluctuation is None else fluctuation @ series_to_map,
        speed=_read_mean_speeds(series, area_map),
        moving_share=flows.compute_moving_share(moves @ series_to_map),
    )
    zones = inherit_anchors(zones, _parse_zone_features(previous_features, area_map))

    zone_by_area = np.full(len(area_map.area_names), -1)
    for zone_index, zone in enumerate(zones):
        zone_by_area[zone.areas] = zone_index
    membership = series_to_map @ build_selection_matrix(zone_by_area, len(zones))
    subscriber_counts = count_recent_subscribers(series, movement, membership)
    features = [
        _build_geojson_feature(zone, area_map, mean, count)
        for zone, count in zip(zones, subscriber_counts, strict=True)
    ]
    names = [feature["id"] for feature, zone in zip(features, zones, strict=True) if not zone.is_transit]
    links = _read_reference_flows(series, area_map, zone_by_area, len(names)) or _compute_call_flows(
        series, movement.calls_by_day, membership[:, : len(names)]
    )
    strength, callers = links
    zone_flows = [
        {"from": names[source], "to": names[target], "strength": float(f"{strength[source, target]:.6g}")}
        | {"subscribers": None if callers is None else int(callers[source, target])}
        for source, target in np.argwhere(strength > 0)
    ]
    return Zoning(features, membership, sorted(zone_flows, key=lambda flow: -flow["strength"]))


def restore_zoning(series: ActivitySeries, features: list[dict[str, Any]]) -> Zoning:
    """Return the zoning that `build_zoning` found for `series`, from its `features`, without the flows."""
    zone_by_area = np.full(len(series.area_names) + 1, -1)  # the last entry takes the areas that it lacks
    for zone_index, feature in enumerate(features):
        zone_by_area[find_name_indices(feature["properties"]["areas"], series.area_names)] = zone_index
    return Zoning(features, build_selection_matrix(zone_by_area[:-1], len(features)), [])


def _format_zone_name(area_map: AreaMap, anchor: int, is_transit: bool = False) -> str:
    return f"{'transit' if is_transit else 'zone'}-{area_map.area_names[anchor]}"


def _build_geojson_feature(
    zone: DetectedZone, area_map: AreaMap, mean: np.ndarray, subscribers: float
) -> dict[str, Any]:
    # Dilating and eroding by a metre closes the gaps between a rounded grid's squares.
    dilated = shapely.union_all(shapely.buffer(area_map.shapes_m[zone.areas], 1, join_style="mitre"))
    border = shapely.simplify(shapely.buffer(dilated, -1, join_style="mitre"), 1)
    outline = shapely.set_precision(shapely.transform(border, area_map.projection.to_degrees), 1e-6)
    longitude, latitude = area_map.projection.to_degrees(zone.centroid_m).tolist()
    name = _format_zone_name(area_map, zone.anchor, zone.is_transit)
    properties = {
        "zone": name,
        "kind": "transit" if zone.is_transit else "activity",
        "latitude": latitude,
        "longitude": longitude,
        "area_km2": round(border.area / 1e6, 3),
        "activity": float(f"{mean[zone.areas].sum():.6g}"),
        "subscribers": None if np.isnan(subscribers) else int(subscribers),
        "areas": [area_map.area_names[area] for area in zone.areas],
        "between": [_format_zone_name(area_map, end) for end in zone.endpoint_anchors],
    }
    geometry = json.loads(shapely.to_geojson(shapely.orient_polygons(outline)))
    return {"type": "Feature", "id": name, "properties": properties, "geometry": geometry}


def _parse_zone_features(features: list[dict[str, Any]], area_map: AreaMap) -> list[DetectedZone]:
    index_by_name = {name: index for index, name in enumerate(area_map.area_names)}
    zones = []
    for feature in features:
        anchor, properties = feature["id"].partition("-")[2], feature["properties"]
        if anchor in index_by_name:
            areas = np.array([index_by_name[name] for name in properties["areas"] if name in index_by_name])
            zones.append(
                DetectedZone(index_by_name[anchor], areas, np.zeros(2), (0,) * len(properties["between"]))
            )
    return zones


def count_recent_subscribers(
    series: ActivitySeries, movement: RecentMovement, groups: sparse.csr_array
) -> np.ndarray:
    """Return a lower bound on the distinct subscribers in `movement`, with shape (groups,).

    `groups` is a membership matrix of shape (areas of `series`, groups).
    """
    distinct = movement.subscriber_counts
    shares = (
        series.areas.get_cell_shares(max(movement.moves_by_day)) @ groups
        if movement.moves_by_day
        else sparse.csr_array((len(distinct), groups.shape[1]))
    )
    return compute_subscriber_lower_bound(
        distinct @ shares, distinct**2 @ shares, series.areas.grid_totals_mask @ groups
    )


def _read_mean_speeds(series: ActivitySeries, area_map: AreaMap) -> np.ndarray | None:
    table = reference_tables.read_table(series.namespace, "speeds")
    if table is None:
        return None
    readings = build_selection_matrix(area_map.locate_areas(table), len(area_map.area_names))
    counts = readings.sum(axis=0)
    return table["speed"].to_numpy() @ readings / np.where(counts > 0, counts, np.nan)


def _share_moves(series: ActivitySeries, day: int, cell_moves: np.ndarray) -> np.ndarray:
    shares = series.areas.get_cell_shares(day)
    # Normalise by area, so that a small share of a cell provides the cell's full counts as evidence.
    return cell_moves @ (shares / np.maximum(shares.sum(axis=0), 1e-30))


def _read_reference_flows(
    series: ActivitySeries, area_map: AreaMap, zone_by_area: np.ndarray, zone_count: int
) -> tuple[np.ndarray, None] | None:
    table = reference_tables.read_table(series.namespace, "interactions")
    if table is None:
        return None
    start, end = (find_name_indices(table[name], area_map.area_names) for name in ("from_area", "to_area"))
    is_known = (start >= 0) & (end >= 0)
    area_flows = sparse.coo_array(
        (table["strength"].to_numpy()[is_known], (start[is_known], end[is_known])), (len(zone_by_area),) * 2
    )
    return flows.aggregate_zone_flows(
        area_flows, build_selection_matrix(np.where(zone_by_area < zone_count, zone_by_area, -1), zone_count)
    ), None


def _find_cell_zones(shares: sparse.coo_array) -> np.ndarray:
    """Return each cell's first zone of the largest of `shares` (cells, zones), or -1 if that is too small."""
    order = np.lexsort((shares.col, -shares.data))
    order = order[shares.data[order] >= MIN_CELL_ZONE_SHARE]
    cells, first_indices = np.unique(shares.row[order], return_index=True)
    zones = np.full(shares.shape[0], -1)
    zones[cells] = shares.col[order[first_indices]]
    return zones


def _compute_call_flows(
    series: ActivitySeries, calls_by_day: dict[int, pl.DataFrame], membership: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Return the calls and texts between zones, and the daily maximum of their distinct callers."""
    strength, callers = np.zeros((2, membership.shape[1], membership.shape[1]))
    for day, calls in calls_by_day.items() if membership.shape[1] else ():
        start, end = calls["cell"].to_numpy(), calls["far_cell"].to_numpy()
        shares = series.areas.get_cell_shares(day) @ membership
        strength += flows.aggregate_zone_flows(
            sparse.coo_array((np.ones(len(calls)), (start, end)), (shares.shape[0],) * 2), shares
        )
        zone = _find_cell_zones(shares.tocoo())
        pairs = calls.select("subscriber", a=zone[start], b=zone[end]).filter(
            pl.min_horizontal("a", "b") >= 0
        )
        a, b, distinct = pairs.unique().group_by("a", "b").len().to_numpy().T
        np.maximum.at(callers, (a, b), distinct)
    return strength, callers
