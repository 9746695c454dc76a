"""The report's section on activity: DAZIO's figures, on the user's data."""

import json

import numpy as np
from scipy import sparse

from celltide.errors import NoDataYet
from celltide.layout import activity as layout
from celltide.layout import activity_history
from celltide.layout import zones as zone_layout
from celltide.namespace import Namespace
from celltide.privacy import disclosure
from celltide.records import SLOTS_PER_DAY
from models.activity.backtest import MODEL_NAMES
from models.activity.chain import WINDOW_NAMES
from models.activity.hourly_profile import HourlyProfile
from models.activity.levels import HIGH_SHARE, LOW_SHARE
from models.activity.local_time import HORIZON_MINUTES
from streams.jobs.activity import studies
from streams.jobs.activity.evaluation import ForecastBacktest, select_origins
from streams.jobs.activity.recent_movement import read_recent_movement
from streams.jobs.activity.series import ActivitySeries, load_area_map
from streams.jobs.activity.zoning import count_recent_subscribers
from streams.outputs.report import charts
from streams.outputs.report.maps import render_choropleth
from streams.outputs.report.markup import render_table
from streams.outputs.report.section import Section
from streams.views.activity import ActivityView
from streams.views.indexing import find_name_indices

# The report's backtest takes an even sample of the areas; `celltide evaluate forecast` takes them all.
MAX_BACKTEST_AREAS = 300
MAX_FLOWS, MAX_LISTED_ZONES = 60, 15
CITATION = "“DAZIO: Detecting Activity Zones based on Input/Output call and SMS activity”."
CHANNEL_LABELS = {
    "sms_in": "texts received",
    "sms_out": "texts sent",
    "call_in": "calls received",
    "call_out": "calls made",
    "internet": "data sessions",
}
MODEL_LABELS = {
    "default": "Celltide",
    "markov": "The paper's method",
    "persistence": "Assume no change",
    "last_week": "Same as last week",
}
ACTIVITY_LABEL = "Mean activity per area (events per 10 minutes)"


def build_section(namespace: Namespace, view: ActivityView) -> Section:
    """Build the activity section from `view` and the results published in `namespace`."""
    section = Section(
        "Activity zones and forecasts",
        "Where the network is busy, and how well that can be forecast.",
        citation=CITATION,
    )
    series = ActivitySeries(namespace, view, load_area_map(namespace))
    if not series.slots or not series.area_names:
        section.add_missing_input(
            "Activity needs records with cells, or grid totals.", "celltide ingest FILE"
        )
        return section
    channels, hourly_profile, totals = (
        series.areas.get_channels(),
        HourlyProfile(len(series.area_names), namespace.settings.weekend_days),
        [],
    )
    for slots, activity in series.iter_daily_activity(series.slots, channels):
        hourly_profile.partial_fit(activity, series.get_local_slots(slots.start, slots.stop))
        totals.append(activity.sum(axis=1, dtype=np.float64))
    section.facts = {
        "Areas": f"{len(series.area_names):,}",
        "Days covered": f"{len(series.slots) / SLOTS_PER_DAY:.1f}",
    }
    section.summary += (
        f" Activity counts these events: {', '.join(CHANNEL_LABELS[name] for name in channels)}."
    )
    try:
        _add_zones(section, series, hourly_profile)
        add_levels(
            section,
            activity_history.read_network_transitions(namespace),
            layout.read_summary(namespace)["levels"],
        )
    except NoDataYet:
        section.add_missing_input("Zones and levels need the models' results.", "celltide refresh")
    _add_accuracy(section, series)
    studies.add_external_series(section, series, np.concatenate(totals))
    return section


def _add_zones(section: Section, series: ActivitySeries, hourly_profile: HourlyProfile) -> None:
    if not series.area_map or not (series.areas.map_indices >= 0).any():
        section.add_missing_input(
            "Zones need the cells' positions, or the grid's.", "celltide load cells FILE"
        )
        return
    zones = [
        zone
        for zone in zone_layout.read_zones(series.namespace)["features"]
        if disclosure.is_disclosable(zone["properties"]["subscribers"])
    ]
    activity_zones = [zone for zone in zones if zone["properties"]["kind"] == "activity"]
    transit_zones = zones[len(activity_zones) :]
    section.facts |= {"Activity zones": str(len(activity_zones)), "Transit zones": str(len(transit_zones))}
    features = json.loads(layout.read_areas_geojson(series.namespace))["features"]
    shapes = [feature["geometry"] for feature in features]
    area_indices = find_name_indices(
        [feature["properties"]["area"] for feature in features], series.area_names
    )
    subscriber_counts = count_recent_subscribers(
        series, read_recent_movement(series), sparse.eye_array(len(series.area_names), format="csr")
    )
    values = np.where(
        disclosure.compute_disclosure_mask(subscriber_counts), hourly_profile.compute_mean(), np.nan
    )
    values = np.where(area_indices >= 0, values[area_indices], np.nan)
    zone_properties = [zone["properties"] for zone in activity_zones]
    outlines = [zone["geometry"] for zone in activity_zones]
    dashed = [zone["geometry"] for zone in transit_zones]
    section.add_figure(
        "Activity and transit zones",
        "Activity zones (orange) are the busiest places, numbered from the top. Transit zones (dashed) are"
        " the"
        " corridors between them. Grey areas rest on too few subscribers to show.",
        render_choropleth(
            shapes,
            values,
            value_label=ACTIVITY_LABEL,
            outlines=outlines,
            dashed=dashed,
            points=_list_zone_markers(zone_properties),
        ),
    )
    if not activity_zones:
        return
    _add_flows(section, series.namespace, zone_properties, shapes, values)
    rows = [
        (
            rank,
            f"{zone['latitude']:.3f}, {zone['longitude']:.3f}",
            zone["area_km2"],
            zone["activity"],
        )
        for rank, zone in enumerate(zone_properties, 1)
    ]
    header = ("Zone", "Latitude, longitude", "Size (km²)", "Events per 10 minutes")
    share = sum(zone["activity"] for zone in zone_properties) / hourly_profile.compute_mean().sum()
    size_km2 = sum(zone["area_km2"] for zone in zone_properties)
    busy_zones = f"{len(rows)} busy zones" if len(rows) > 1 else "one busy zone"
    section.findings.append(f"{share:.0%} of all activity is in {busy_zones}, covering {size_km2:,.1f} km².")
    section.add_figure(
        "The busiest zones",
        f"All activity zones together hold {share:.0%} of the activity.",
        render_table(header, rows[:MAX_LISTED_ZONES]),
    )
    _add_zone_hourly_profiles(
        section, series, hourly_profile, {"Activity zones": activity_zones, "Transit zones": transit_zones}
    )
    studies.add_external_points(section, series.namespace, series.area_map, zone_properties)


def _list_zone_markers(zones: list[dict]) -> list[tuple[str, tuple[float, float]]]:
    ranked_zones = enumerate(zones[:MAX_LISTED_ZONES], 1)
    return [(str(rank), (zone["longitude"], zone["latitude"])) for rank, zone in ranked_zones]


def _add_zone_hourly_profiles(
    section: Section, series: ActivitySeries, hourly_profile: HourlyProfile, kinds: dict[str, list[dict]]
) -> None:
    hourly, curves = hourly_profile.predict(np.arange(48)), {}
    day_type, hourly = (
        ("working", hourly[:24]) if np.isfinite(hourly[:24]).any() else ("weekend", hourly[24:])
    )
    for name, zones in kinds.items():
        area_indices = find_name_indices(
            [area for zone in zones for area in zone["properties"]["areas"]], series.area_names
        )
        if (area_indices >= 0).any():
            curves[name] = hourly[:, area_indices[area_indices >= 0]].mean(axis=1)
    if np.isfinite(hourly[:, 0]).sum() > 1 and curves:
        peaks = "; ".join(
            f"{name.lower()} peak at {np.nanargmax(curve)}:00" for name, curve in curves.items()
        )
        chart = charts.render_line_chart(
            np.arange(24),
            curves,
            x_label="Hour of the day",
            y_label="Events per area per 10 minutes",
            from_zero=True,
        )
        section.add_figure(f"A {day_type} day in the zones", f"{peaks.capitalize()}.", chart)


def _add_flows(
    section: Section, namespace: Namespace, zones: list[dict], shapes: list[dict], values: np.ndarray
) -> None:
    location_by_zone = {zone["zone"]: (zone["longitude"], zone["latitude"]) for zone in zones}
    flows = [
        flow
        for flow in zone_layout.read_flows(namespace)
        if flow["from"] != flow["to"]
        and {flow["from"], flow["to"]} <= location_by_zone.keys()
        and disclosure.is_disclosable(flow["subscribers"])
    ]
    if not flows:
        section.add_missing_input(
            "Calls between zones need both parties' cells, or MI-to-MI files.",
            "celltide load interactions FILE",
        )
        return
    hub = zones[0]["zone"]
    share = sum(flow["strength"] for flow in flows if hub in (flow["from"], flow["to"])) / sum(
        flow["strength"] for flow in flows
    )
    strongest = flows[:MAX_FLOWS]
    lines = [
        (
            location_by_zone[flow["from"]],
            location_by_zone[flow["to"]],
            np.log1p(flow["strength"] / strongest[-1]["strength"]),
        )
        for flow in strongest
    ]
    section.add_figure(
        "Calls between zones",
        f"Zone 1 is at one end of {share:.0%} of the traffic between zones. Thicker lines carry more.",
        render_choropleth(
            shapes, values, value_label=ACTIVITY_LABEL, flows=lines, points=_list_zone_markers(zones)
        ),
    )


def add_levels(section: Section, transitions: np.ndarray, threshold_rule: str) -> None:
    """Add to `section` how often each level occurs under `threshold_rule`, the setting `levels`.

    `transitions` (windows, kinds of step, levels, levels) holds the network's transition counts.
    """
    visits = transitions.sum(axis=(1, 3))
    if not visits.any():
        return
    if threshold_rule == "auto":
        explanation = (
            f"The thresholds are chosen to make about {LOW_SHARE:.0%} of all readings low and"
            f" {HIGH_SHARE:.0%}"
            " high, as in the paper, so the overall shares are not a finding."
        )
    elif threshold_rule == "per-area":
        explanation = (
            "Each area's thresholds are chosen to split its readings into thirds, so the overall shares are"
            " not a finding."
        )
    else:
        low, _, high = visits.sum(axis=0) / visits.sum()
        explanation = (
            f"With thresholds of {threshold_rule.replace(',', ' and ')} events per 10 minutes, areas are low"
            f" {low:.0%} of the time and high {high:.0%}. The paper found {LOW_SHARE:.0%} and"
            f" {HIGH_SHARE:.0%} in Milan."
        )
    totals = visits.sum(axis=1, keepdims=True)
    shares, windows = visits / np.where(totals, totals, np.nan), [name.capitalize() for name in WINDOW_NAMES]
    peak = int(np.nanargmax(shares[:, -1]))
    section.add_figure(
        "When activity is low, medium or high",
        f"High activity peaks at {shares[peak, -1]:.0%} of readings ({WINDOW_NAMES[peak]} h). {explanation}",
        charts.render_heatmap(
            shares,
            windows,
            [level.capitalize() for level in layout.LEVELS],
            x_label="Activity level",
            y_label="Hours of the week",
            value_label="Share of ten-minute readings",
            percent=True,
        ),
    )


def _add_accuracy(section: Section, series: ActivitySeries) -> None:
    sample = slice(None, None, -(-len(series.area_names) // MAX_BACKTEST_AREAS))
    backtest = ForecastBacktest(series, select_origins(series, None, None), sample)
    for _ in backtest.iter_predictions():
        pass
    scores = backtest.scores
    if not scores.forecast_counts[0, 3]:
        section.add_missing_input(
            "Scoring forecasts needs several hours of activity.", "celltide ingest FILE"
        )
        return
    horizons = [f"{minutes}\nmin" if minutes < 60 else f"{minutes // 60}\nh" for minutes in HORIZON_MINUTES]
    for subset, title in enumerate(("Forecasts that were right", "Right where the level changed")):
        default, markov, persistence, _ = scores.accuracy[subset, :, 3]
        if not scores.forecast_counts[subset, 3]:
            continue
        finding = (
            f"An hour ahead, Celltide forecasts an area's level (low, medium or high) correctly"
            f" {default:.0%} of"
            f" the time. Assuming no change is right {persistence:.0%} of the time."
        )
        if subset == 0:
            section.findings.append(finding)
            caption = (
                f"{finding} The paper's method is right {markov:.0%} of the time. Tested at"
                f" {len(backtest.origins):,} past moments in {len(backtest.area_names):,} areas."
            )
        else:
            caption = (
                f"Where the level did change within the hour, Celltide is right {default:.0%} of the time and"
                f" the paper's method {markov:.0%}. Assuming no change is always wrong here."
            )
        section.add_figure(
            title,
            caption,
            charts.render_line_chart(
                horizons,
                {
                    MODEL_LABELS[name]: row
                    for name, row in zip(MODEL_NAMES, scores.accuracy[subset], strict=True)
                    if np.isfinite(row).any()
                },
                x_label="Time ahead (not to scale)",
                y_label="Share of forecasts right",
                percent=True,
            ),
        )
