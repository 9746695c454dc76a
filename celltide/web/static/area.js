// The panel for one area: its value at the selected time, its alerts, its forecasts and their track record.

import { renderAlert } from "./alerts.js";
import { buildPath, coalesceCalls, createCachedFetch, settleRequest } from "./api.js";
import { formatHorizon, renderLegend, renderLevelLegend, renderProbabilityChart, renderTransitionGraph } from "./charts.js";
import { getLevelColour } from "./colours.js";
import { createSelect, html, renderError, renderNote, updateChildren } from "./dom.js";
import { feed } from "./feed.js";
import { renderForecastTable } from "./forecast_table.js";
import { DAY_MS, SLOT_MS, formatDayTime, formatLabel, formatPercent, formatPlural, formatUtc } from "./format.js";
import { CAPACITY_COLOUR, EARLIER_FORECAST_COLOUR, FORECAST_COLOUR, MEASURED_COLOUR, createPlot, drawForecastPlot } from "./plots.js";
import { formatAreaName } from "./shapes.js";
import { state, updateState } from "./state.js";

const LEAD_MINUTES = [10, 60, 1440, 10080];
const HORIZON_MINUTES = [10, 20, 30, 60, 120, 180, 360, 720, 1440];

const renderSection = (title, aside, ...children) => html("section", {}, html("header", {}, html("h3", {}, title), aside), children);
const addTimeMs = (rows = []) => rows.map((row) => ({ ...row, timeMs: Date.parse(row.time) }));
const renderLevelBadge = (level) => html("span", { class: `badge ${level}`, style: { background: getLevelColour(level) } }, formatLabel(level));

function describeScore(score, lead) {
  if (!score) return `No forecast from ${formatHorizon(lead)} earlier has come due yet.`;
  return `${formatPlural(score.forecast_count, "forecast")} from ${formatHorizon(lead)} earlier: mean error ${formatPercent(score.relative_error)}, and ${formatPercent(score.coverage)} within the interval.`;
}

/** Its controls are never replaced, so every update applies whichever of them has the focus. */
export class AreaPanel {
  fetchForecast = createCachedFetch();
  fetchTrackRecord = createCachedFetch();
  fetchHistory = createCachedFetch();
  updateDetails = coalesceCalls(() => this.loadDetails());
  chainWindow = "";

  constructor() {
    this.heading = html("h2", { "aria-live": "polite" });
    [this.summary, this.notice, this.legend, this.values, this.probabilities, this.graph] = Array.from({ length: 6 }, () => html("div"));
    this.plot = createPlot("Measured values and forecasts around the selected time. The table below gives the values.", 170);
    this.leadSelect = createSelect("Earlier by", (lead) => updateState({ lead }));
    this.windowSelect = createSelect("Part of the week", (name) => ((this.chainWindow = name), this.updateDetails()));
    this.transitions = renderSection("Transitions", this.windowSelect.element, this.graph);
    this.details = html("div", { class: "details", hidden: true },
      renderSection("Forecast", this.leadSelect.element, this.legend, this.plot, this.values), this.probabilities, this.transitions);
    this.element = html("aside", { class: "card panel" }, this.heading, this.summary, this.notice, this.details);
  }

  /** `selection` has the `area`, `geography`, `metric` and `time`, the map's `level` and `description`, and `alerts`. */
  update(selection) {
    const { area, geography, time, level, description, alerts } = (this.selection = selection);
    updateChildren(this.heading, formatAreaName(area, geography));
    updateChildren(this.summary,
      html("p", { class: "lead" }, level && renderLevelBadge(level), ` ${formatDayTime(time)}: ${description}`),
      alerts.map((alert) => html("p", { class: "alert" }, renderAlert(alert))));
    this.details.classList.toggle("pending", this.getSelectionKey() !== this.loadedKey);
    this.updateDetails();
  }

  getSelectionKey() {
    return JSON.stringify(["area", "geography", "metric"].map((name) => this.selection[name]));
  }

  async loadDetails() {
    const { area, geography, metric } = this.selection, name = encodeURIComponent(area), key = this.getSelectionKey();
    if (!feed.geographies) return;
    const range = { from: formatUtc(Date.parse(feed.geographies.origin) + SLOT_MS), to: feed.geographies.end };
    const [forecast, trackRecord, history] = await Promise.all([
      settleRequest(this.fetchForecast(buildPath(`forecasts/${name}`, { geography, metric, ...range }), feed.version)),
      settleRequest(this.fetchTrackRecord(buildPath(`track-record/${name}`, { geography, metric }), feed.version)),
      geography === "grid" && metric === "activity" && settleRequest(this.fetchHistory(`activity/${name}`, feed.version)),
    ]);
    if (key !== this.getSelectionKey()) return;
    const error = trackRecord.error ?? forecast.error;
    this.loadedKey = key;
    this.details.classList.remove("pending");
    this.details.hidden = Boolean(trackRecord.error);
    updateChildren(this.notice, error && renderError(error));
    if (trackRecord.error) return;
    this.showTransitions(history.answer);
    await this.showForecasts(forecast.answer, trackRecord.answer);
  }

  async showForecasts(forecast, trackRecord) {
    const { metric, time } = this.selection;
    const lead = LEAD_MINUTES.find((minutes) => minutes === +state.lead) ?? trackRecord.scores.findLast((score) => score.forecast_count && score.lead_minutes <= 1440)?.lead_minutes ?? 60;
    const capacity = forecast?.capacity;
    const renderInputs = [forecast, trackRecord, time, lead, capacity, this.plot.clientWidth];
    if (renderInputs.every((input, index) => input === this.renderedInputs?.[index])) return;
    const series = {
      measured: addTimeMs(trackRecord.slots), forecasts: addTimeMs(forecast?.forecasts), cursor: time,
      earlier: addTimeMs(trackRecord.forecasts.filter((row) => row.lead_minutes === lead)),
    };
    const horizons = series.forecasts.filter((row) => HORIZON_MINUTES.includes(row.horizon_minutes));
    const legend = [["Measured", MEASURED_COLOUR], ["Forecast, 80% band", FORECAST_COLOUR], ["Earlier forecast", EARLIER_FORECAST_COLOUR]];
    this.leadSelect.update(LEAD_MINUTES.map((minutes) => [minutes, formatHorizon(minutes)]), String(lead));
    updateChildren(this.legend, renderLegend(capacity ? [...legend, ["Capacity", CAPACITY_COLOUR]] : legend));
    updateChildren(this.values, renderForecastTable(series, metric),
      renderNote(describeScore(trackRecord.scores.find((score) => score.lead_minutes === lead && score.forecast_count), lead)),
      trackRecord.withheld > 0 && renderNote(`Withheld for too few subscribers: ${formatPlural(trackRecord.withheld, "slot")}.`));
    updateChildren(this.probabilities, horizons.length > 0 &&
      renderSection(`Level, from ${formatDayTime(forecast.origin)}`, renderLevelLegend(), renderProbabilityChart(horizons)));
    await drawForecastPlot(this.plot, {
      ...series, start: time - DAY_MS, end: time + DAY_MS, capacity, unit: metric === "bytes" ? "Bytes in 10 min" : "Activity in 10 min",
    });
    this.renderedInputs = renderInputs;
  }

  showTransitions(history) {
    this.transitions.hidden = !history?.chain.length;
    if (this.transitions.hidden) return;
    const options = history.chain.map(({ window }) => [window, `${formatLabel(window)}${window === history.window ? " (now)" : ""}`]);
    this.windowSelect.update([["", "Whole week"], ...options], this.chainWindow);
    const windows = history.chain.filter((entry) => !this.chainWindow || entry.window === this.chainWindow);
    updateChildren(this.graph, renderTransitionGraph([0, 1, 2].map((from) => [0, 1, 2].map((to) => windows.reduce((sum, entry) => sum + entry.counts[from][to], 0)))));
  }
}
