// The congestion page: cells ranked by their chance of exceeding capacity in a chosen range.

import { buildPath, createCachedFetch } from "./api.js";
import { renderMeters } from "./charts.js";
import { SERIES_COLOURS } from "./colours.js";
import { createSelect, html, renderCard, renderError, renderLoading, renderNote, renderTable, updateChildren } from "./dom.js";
import { feed } from "./feed.js";
import { formatCount, formatDayTime, formatMetric, formatPercent, formatPlural, formatUtc, formatValue } from "./format.js";
import { buildFragment, state, updateState } from "./state.js";

const MAX_ROWS = 100;
const PRESETS = { "+2h": "Next 2 hours", "+24h": "Next 24 hours", "+6d": "Next 6 days" };
const DEFAULT_END = "+2h";

function renderCells({ cells, metric, note, start, end, withheld }) {
  const rows = cells.slice(0, MAX_ROWS).map((cell) => [
    html("a", { id: `cell-${cell.area}`, href: buildFragment({ page: "map", geography: "cell", metric, area: cell.area, time: formatUtc(cell.time), view: null }) }, cell.area),
    renderMeters([[null, cell.p_over_capacity, formatPercent(cell.p_over_capacity)]], SERIES_COLOURS[1]),
    formatDayTime(cell.time), formatValue(cell.expected, metric), formatValue(cell.capacity, metric), formatPercent(cell.utilisation),
  ]);
  const likelyCount = cells.filter((cell) => cell.p_over_capacity >= 0.5).length;
  return renderCard(`${formatCount(likelyCount)} of ${formatPlural(cells.length, "cell")} likely to exceed capacity`,
    `${formatMetric(metric)} in any ten minutes, ${formatDayTime(start)} to ${formatDayTime(end)}`,
    renderTable(["Cell", "Chance over capacity", "Busiest slot", "Expected then", "Capacity", "Expected use"], rows),
    cells.length > MAX_ROWS && renderNote(`These are the first ${MAX_ROWS}.`),
    note && renderNote(note),
    withheld > 0 && renderNote(`Withheld for too few subscribers: ${formatPlural(withheld, "cell")}.`));
}

export class CongestionPage {
  fetchCongestion = createCachedFetch();

  constructor() {
    // The inputs hold the network's local time, as the API reads a time without an offset.
    this.inputs = [0, 1].map(() => html("input", { type: "datetime-local", step: 600, required: true, oninput: () => (this.isEditing = true) }));
    this.presets = Object.entries(PRESETS).map(([to, text]) => html("button", { type: "button", value: to, onclick: () => this.setRange(null, to) }, text));
    this.metricSelect = createSelect("Capacity limits", (capacity) => updateState({ capacity }));
    this.result = html("div", { class: "congestion" }, renderLoading());
    this.element = html("div", { class: "page" },
      html("form", { class: "toolbar", onsubmit: (event) => (event.preventDefault(), this.setRange(...this.inputs.map((input) => input.value))) },
        ["From", "To"].map((label, index) => html("label", { class: "field" }, html("span", {}, label), this.inputs[index])),
        html("button", { class: "primary" }, "Show"), this.presets, this.metricSelect.element),
      this.result);
  }

  setRange(from, to) {
    this.isEditing = false;
    updateState({ from, to });
  }

  showError(error) {
    updateChildren(this.result, renderError(error));
  }

  async update() {
    if (!feed.geographies) throw feed.forecastError;
    const metrics = feed.geographies.capacity_metrics, metric = metrics.find((name) => name === state.capacity) ?? metrics[0];
    this.metricSelect.update(metrics.map((name) => [name, formatMetric(name)]), metric);
    const from = state.from ?? "now", to = state.to ?? DEFAULT_END;
    for (const button of this.presets) button.ariaPressed = String(from === "now" && to === button.value);
    const answer = await this.fetchCongestion(buildPath("congestion", { from, to, metric }), `${feed.version} ${feed.geographies.now}`);
    if (!this.isEditing) [answer.start, answer.end].forEach((time, index) => this.inputs[index] === document.activeElement || (this.inputs[index].value = time.slice(0, 16)));
    updateChildren(this.result, renderCells(answer));
  }
}
