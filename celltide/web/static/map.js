// The map page: every area at the slider's time, the alerts, and a panel for the selected area.

import { filterAreaAlerts, listMarkers, renderAlertIcon, renderAlertList } from "./alerts.js";
import { buildPath, createCachedFetch, settleRequest } from "./api.js";
import { AreaPanel } from "./area.js";
import { renderLevelLegend } from "./charts.js";
import { LEVELS, LEVEL_RGB } from "./colours.js";
import { createSelect, html, renderError, renderLoading, renderNote, svg, updateChildren } from "./dom.js";
import { feed } from "./feed.js";
import { DAY_MS, formatDate, formatDuration, formatInterval, formatLabel, formatMetric, formatPercent, formatTime, formatUtc, formatValue } from "./format.js";
import { MapView, getRampColour, renderRampLegend } from "./map_view.js";
import { listZoneArcs } from "./overlay.js";
import { AreaSearch } from "./search.js";
import { getPlaceholderLayer, listGeographyOptions, loadContextLayers, loadLayer } from "./shapes.js";
import { state, updateState } from "./state.js";
import { Timeline, getSelectedTime } from "./timeline.js";

const OVERLAYS = ["zones", "flows", "borders"];
const SCALE_QUANTILE = 0.998;

const getGeography = () => state.geography ?? "grid";
const isShown = (overlay) => !state.hide?.split(",").includes(overlay);

function renderTimeLabel({ time, basis, stale }) {
  const offsetS = (Date.parse(time) - Date.parse(feed.geographies.now)) / 1000, duration = formatDuration(Math.abs(offsetS));
  // On an archive, the API's `now` is the newest record's slot, so "ago" would be untrue.
  const relative = stale ? null : offsetS ? `${duration} ${offsetS > 0 ? "ahead" : "ago"}` : "now";
  return [html("span", { class: basis }, formatLabel(basis), relative && `, ${relative}`), html("strong", {}, formatTime(time)), html("span", {}, formatDate(time))];
}

/** Describes the area at `row` of the map's answer `values`. The row of a withheld or unknown area is undefined. */
function describeValue(values, row) {
  if (row === undefined) return values.withheld ? "withheld, or no figure" : "no figure";
  const { value, lower, upper, p_over_capacity, metric, basis } = values;
  if (value[row] == null) return "a gap in the feed";
  if (basis === "measured") return `${formatValue(value[row], metric)} measured`;
  const congestion = p_over_capacity[row] == null ? "" : `, ${formatPercent(p_over_capacity[row])} chance over capacity`;
  const interval = lower[row] == null ? "" : ` (${formatInterval(lower[row], upper[row], metric)})`;
  return `${formatValue(value[row], metric)} expected${interval}${congestion}`;
}

function listNotes(values, layer) {
  const unknownCells = feed.status.unknown_cells, isBeforeAlerts = Date.parse(values.time) <= Date.parse(feed.geographies.origin) - DAY_MS;
  return [
    values.withheld > 0 && "Grey areas rest on too few subscribers to show.",
    values.value.includes(null) && "Grey is a gap in the feed.",
    !layer.hasGeometry && "Squares are in name order. Load cells or a grid to see a map.",
    layer.hasGeometry && unknownCells?.length > 0 && ["Traffic from ", html("a", { href: "#health" }, "unknown cells"), " is left off the map."],
    layer.hasGeometry && unknownCells === null && "Any traffic from unknown cells is left off the map.",
    isBeforeAlerts && "Alerts are not retained this far back.",
  ].filter(Boolean);
}

export class MapPage {
  fetchValues = createCachedFetch();
  fetchZones = createCachedFetch();
  fetchAlerts = createCachedFetch();
  // By geography and metric. A scale only widens, so that a colour means the same at night as by day.
  scaleMaxima = new Map();

  constructor() {
    [this.panel, this.timeline] = [new AreaPanel(), new Timeline()];
    this.view = new MapView((area) => updateState({ area, geography: getGeography() }));
    this.geographySelect = createSelect("Geography", (geography) => updateState({ geography, area: null }));
    this.metricSelect = createSelect("Metric", (metric) => updateState({ metric }));
    this.colourSelect = createSelect("Colour", (colour) => updateState({ colour }));
    const saveOverlays = () => updateState({ hide: OVERLAYS.filter((_, index) => !this.checkboxes[index].checked).join() || null });
    this.checkboxes = OVERLAYS.map(() => html("input", { type: "checkbox", onchange: saveOverlays }));
    this.stateOverlay = html("div", { class: "state-overlay" }, renderLoading());
    [this.timeLabel, this.alertList, this.legend] = ["time-label", "alert-list", "map-legend"].map((name) => html("div", { class: name }));
    this.element = html("div", { class: "map-page" },
      html("section", { class: "card map-card" },
        html("div", { class: "toolbar" }, this.geographySelect.element, this.metricSelect.element, this.colourSelect.element, new AreaSearch().element),
        this.timeLabel, this.alertList, html("div", { class: "map-area" }, this.view.element, this.stateOverlay),
        html("div", { class: "map-key" }, html("div", { class: "layers" }, OVERLAYS.map((name, index) => html("label", {}, this.checkboxes[index], formatLabel(name)))), this.legend),
        this.timeline.element),
      this.panel.element);
  }

  deactivate() {
    this.timeline.setPlaying(false);
  }

  showError(error) {
    updateChildren(this.stateOverlay, renderError(error));
    for (const element of [this.timeLabel, this.legend]) updateChildren(element);
    if (!feed.geographies) updateChildren(this.alertList);
    this.element.classList.add("failed");
  }

  async update() {
    if (!feed.geographies) throw feed.forecastError;
    const [geography, metric, time] = [getGeography(), state.metric ?? "activity", getSelectedTime()];
    this.updateControls(geography, metric);
    const alertsRequest = settleRequest(this.fetchAlerts("alerts", feed.version));
    alertsRequest.then((alerts) => updateChildren(this.alertList, renderAlertList(alerts)));
    const [values, shapes, context, zones, alerts] = await Promise.all([
      this.fetchValues(buildPath("map", { geography, metric, time: formatUtc(time) }), feed.version),
      loadLayer(geography), loadContextLayers(geography), settleRequest(this.fetchZones("zones", feed.version)), alertsRequest,
    ]);
    const alertRows = alerts.answer?.alerts ?? [], needsCells = alertRows.some((alert) => alert.cell) && feed.geographies.geographies.includes("cell");
    const layer = shapes.hasGeometry ? shapes : getPlaceholderLayer(values.areas);
    const layers = { ...context, layer, grid: context.grid.hasGeometry ? context.grid : layer, cells: needsCells && geography !== "grid" ? await loadLayer("cell") : null };
    if (!layer.names.length) throw Object.assign(new Error("Every area rests on too few subscribers at this time."), { code: "withheld", status: 403 });
    updateChildren(this.stateOverlay);
    this.element.classList.remove("failed");
    this.showValues(values, layers, zones.answer, alertRows);
  }

  updateControls(geography, metric) {
    this.geographySelect.update(listGeographyOptions(), geography);
    this.metricSelect.update(feed.geographies.metrics.map((name) => [name, formatMetric(name)]), metric);
    this.colourSelect.update([["value", "Value"], ["level", "Level"]], state.colour ?? "value");
    OVERLAYS.forEach((name, index) => (this.checkboxes[index].checked = isShown(name)));
    this.timeline.update();
  }

  showValues(values, layers, zones, alerts) {
    const { layer } = layers, [geography, time] = [values.geography, Date.parse(values.time)];
    const rows = new Map(values.areas.map((name, row) => [name, row])), getValue = (name) => values.value[rows.get(name)];
    if (layer !== this.view.layer) this.busiestArea = layer.names.reduce((best, name) => ((getValue(name) ?? -1) > (getValue(best) ?? -1) ? name : best));
    const area = state.area ?? this.busiestArea, scaleMax = this.widenScale(values), byLevel = state.colour === "level";
    const hasZones = zones?.features.length > 0;
    this.view.update({
      layer,
      getColour: (name) => (byLevel ? LEVEL_RGB[LEVELS.indexOf(values.level[rows.get(name)])] : getRampColour(getValue(name), scaleMax)),
      describeArea: (name) => describeValue(values, rows.get(name)),
      overlay: {
        grid: layers.grid, borders: isShown("borders") ? layers.borders : null, selected: area, markers: listMarkers(alerts, time, layers),
        zones: hasZones && isShown("zones") ? zones.features : [], arcs: hasZones && isShown("flows") ? listZoneArcs(zones) : [],
      },
    });
    const renderStroke = (className, name) => html("span", {}, svg("svg", { width: 18, height: 8 }, svg("path", { d: "M0 4h18", class: className })), name);
    updateChildren(this.timeLabel, renderTimeLabel(values));
    updateChildren(this.legend,
      html("div", { class: "symbols" }, ["surge", "outage"].map((kind) => html("span", {}, renderAlertIcon(kind), formatLabel(kind))),
        hasZones && [renderStroke("zone", "Zone"), renderStroke("zone transit", "Transit zone"), renderStroke("flow", "Flow")], layers.borders && renderStroke("border", "Border")),
      byLevel ? renderLevelLegend() : renderRampLegend(`${formatMetric(values.metric)} in ten minutes`, scaleMax, (value) => formatValue(value, values.metric)),
      listNotes(values, layer).map((note) => renderNote(note)));
    this.panel.update({
      area, geography, time, metric: values.metric, level: values.level[rows.get(area)],
      description: describeValue(values, rows.get(area)), alerts: filterAreaAlerts(alerts, area, geography, layers),
    });
  }

  widenScale({ geography, metric, value }) {
    const key = `${geography} ${metric} ${feed.shapesVersion}`, sorted = Float64Array.from(value.filter((entry) => entry != null)).sort();
    this.scaleMaxima.set(key, Math.max(this.scaleMaxima.get(key) ?? 0, sorted[Math.floor(SCALE_QUANTILE * sorted.length)] ?? 0));
    return this.scaleMaxima.get(key);
  }
}
