// The subscriber page. A number goes to the server in a request's body, and only the pseudonym into the URL.

import { fetchJson, settleRequest } from "./api.js";
import { LOCATIONS, getLocationColour, renderEgoGraph, renderLegend, renderMeters, renderWeekChart } from "./charts.js";
import { SERIES_COLOURS } from "./colours.js";
import { html, renderCard, renderEmptyState, renderError, renderLoading, renderNote, renderStat, renderTable, setChildren, updateChildren } from "./dom.js";
import { feed } from "./feed.js";
import { formatCount, formatDuration, formatLabel, formatPercent } from "./format.js";
import { buildFragment, state, updateState } from "./state.js";

const BASIS_LABELS = { label: "Given in the labels", graph: "Inferred from contacts", features: "Inferred from calling habits" };
const ABSENCE_DESCRIPTIONS = {
  opted_out: "This customer has opted out.",
  not_client: "This number is not a client's. Only clients are modelled.",
  not_client_or_pending: "This number is not a client's, or was first seen after the models last ran.",
  pending: "The model has not run for this subscriber yet.",
  no_labels: "No labels for this are loaded. Run celltide load labels FILE.",
  no_labelled_subscriber: "The model needs labelled subscribers with records in the window.",
  too_few_records: "Too few of their records name a cell.",
  no_workplace: "No regular location but the home.",
  no_contacts: "They have no eligible contact in the window.",
};
const PSEUDONYM_PATTERN = /^[0-9a-f]{16}$/;

const openContact = (pseudonym) => updateState({ pseudonym });

function renderAttribute(title, demographics, name, prediction, reason) {
  const probabilities = demographics?.[`${name}_probabilities`];
  if (!probabilities) return renderCard(title, null, renderEmptyState("No estimate", ABSENCE_DESCRIPTIONS[reason]));
  const rows = Object.entries(probabilities).map(([category, p]) => [formatLabel(category), p, formatPercent(p), category === prediction ? SERIES_COLOURS[0] : "#4a5674"]);
  return renderCard(title, BASIS_LABELS[demographics[`${name}_basis`]],
    html("p", { class: "headline" }, formatLabel(prediction), html("small", {}, ` ${formatPercent(probabilities[prediction])} confident`)), renderMeters(rows));
}

function renderContacts({ answer, error }) {
  const friends = answer?.friends ?? [];
  if (!friends.length) return renderCard("Closest contacts", null, error ? renderError(error) : renderEmptyState("No suggestions", ABSENCE_DESCRIPTIONS[answer.absent]));
  const renderLink = ({ rank, contact }) => [`${rank}  `, html("a", { href: buildFragment({ pseudonym: contact }) }, contact.slice(0, 8))];
  const getRowAttributes = (index) => ({ class: "contact", onclick: (event) => event.target.href || openContact(friends[index].contact) });
  const getTopReasons = ({ parts }) => Object.entries(parts).filter(([, value]) => value > 0).sort((a, b) => b[1] - a[1]).slice(0, 2).map(([name]) => name.replaceAll("_", " "));
  return renderCard("Closest contacts", "Nearer is closer. Choose one to open it.", renderEgoGraph(friends, openContact),
    renderTable(["Contact", "Mostly from", "Score"], friends.map((friend) => [renderLink(friend), getTopReasons(friend).join(", "), friend.score.toFixed(2)]), getRowAttributes));
}

function renderRoutine(routine, reason) {
  if (!routine?.presence) return renderCard("Weekly routine", null, renderEmptyState("No routine", ABSENCE_DESCRIPTIONS[reason]));
  return renderCard("Weekly routine", "The chance of being in each place, hour by hour",
    renderLegend(LOCATIONS.map((location, k) => [formatLabel(location), getLocationColour(k)])), html("div", { class: "wide-chart" }, renderWeekChart(routine.presence, feed.status.weekend)));
}

function renderProfile({ subscriber, features, demographics, routine, absent = {}, stale_reason }, contacts) {
  return [
    stale_reason && renderNote(`Stale. ${stale_reason}`),
    html("div", { class: "stats" },
      renderStat("Pseudonym", subscriber.slice(0, 8), subscriber),
      renderStat("Calls", formatCount(features.calls_all_total), `${formatDuration(features.seconds_all_total)} of talk`),
      renderStat("Texts", formatCount(features.sms_all_total), `${formatCount(features.sms_out_total)} sent`),
      renderStat("Contacts", formatCount(features.degree_all), `${formatCount(features.degree_out)} reached out to`),
      renderStat("Home cell", routine?.home ?? "–", routine?.group && formatLabel(routine.group)),
      renderStat("Work cell", routine?.work ?? "–", absent.work === "no_workplace" && ABSENCE_DESCRIPTIONS.no_workplace)),
    html("div", { class: "profile" },
      renderContacts(contacts),
      renderAttribute("Age group", demographics, "age", demographics?.age_group, absent.age),
      renderAttribute("Gender", demographics, "gender", demographics?.gender, absent.gender),
      renderRoutine(routine, absent.home ?? "too_few_records")),
  ];
}

export class SubscriberPage {
  constructor() {
    this.input = html("input", { required: true, autocomplete: "off", placeholder: "Number or pseudonym", "aria-label": "Number or pseudonym" });
    this.examples = html("span", { class: "examples" });
    this.result = html("div", { "aria-live": "polite" });
    this.pseudonymsByPrefix = new Map(); // the store has no index of prefixes, so the page expands those that it has shown
    this.element = html("div", { class: "page" },
      html("form", { class: "lookup", onsubmit: (event) => (event.preventDefault(), this.lookUpSubscriber(this.pseudonymsByPrefix.get(this.input.value.trim().toLowerCase()) ?? this.input.value)) },
        this.input, html("button", { class: "primary" }, "Look up"), this.examples),
      this.result);
  }

  /** A look-up is audited, so it runs only when the state's pseudonym differs from `shownPseudonym`. */
  update() {
    const { examples } = feed.status, pseudonym = PSEUDONYM_PATTERN.test(state.pseudonym) ? state.pseudonym : null;
    updateChildren(this.examples, examples?.length > 0 && [
      "Simulated subscribers:", examples.map((number) => html("button", { type: "button", onclick: () => this.lookUpSubscriber(number) }, number)),
    ]);
    if (pseudonym === this.shownPseudonym) return;
    [this.shownPseudonym, this.currentLookup, this.input.value] = [pseudonym, null, pseudonym ?? ""];
    if (pseudonym) this.lookUpSubscriber(pseudonym);
    else setChildren(this.result, renderEmptyState("Look up a subscriber", "Every look-up is written to the audit log, by pseudonym."));
  }

  showError(error) {
    this.shownPseudonym = undefined;
    setChildren(this.result, renderError(error));
  }

  async lookUpSubscriber(subscriber) {
    const lookup = (this.currentLookup = Symbol());
    this.input.value = subscriber;
    setChildren(this.result, renderLoading());
    const { answer: profile, error } = await settleRequest(fetchJson("subscribers/profile", { subscriber }));
    const contacts = profile && await settleRequest(fetchJson("subscribers/friends", { subscriber: profile.subscriber }));
    if (lookup !== this.currentLookup) return;
    for (const pseudonym of profile ? [profile.subscriber, ...(contacts.answer?.friends ?? []).map((friend) => friend.contact)] : []) {
      this.pseudonymsByPrefix.set(pseudonym.slice(0, 8), pseudonym);
    }
    setChildren(this.result, error ? renderError(error) : renderProfile(profile, contacts));
    // A failed look-up of the URL's own pseudonym leaves the URL alone, so that Back and reload still work.
    this.shownPseudonym = profile?.subscriber ?? (subscriber === state.pseudonym ? subscriber : null);
    updateState({ pseudonym: this.shownPseudonym });
  }
}
