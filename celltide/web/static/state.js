// The view state: one object, mirrored in the URL's fragment as `#page?key=value&...`. Null means the default.

const KEYS_BY_PAGE = {
  map: ["time", "metric", "geography", "area", "view", "colour", "hide", "lead"],
  congestion: ["from", "to", "capacity"],
  mobility: ["day", "geography", "area", "view"],
  subscriber: ["pseudonym"],
  health: [],
};
// Dragging changes these continuously, so they reach the history only after `DEBOUNCE_MS` without a change.
const CONTINUOUS_KEYS = ["time", "view"];
const DEBOUNCE_MS = 250;

export const state = { page: "map" };
export const stateEvents = new EventTarget();
let debounceTimer, isPendingReplace;

/** Returns the fragment for the current state with `changes` applied. */
export function buildFragment(changes = {}) {
  const target = { ...state, ...changes };
  const query = new URLSearchParams(KEYS_BY_PAGE[target.page].filter((key) => target[key] != null).map((key) => [key, target[key]]));
  return `#${target.page}${query.size ? `?${query}` : ""}`.replaceAll("%3A", ":").replaceAll("%2C", ",");
}

function writeHistory(replace) {
  clearTimeout(debounceTimer);
  debounceTimer = null;
  if (buildFragment() !== (location.hash || "#map")) history[replace ? "replaceState" : "pushState"](null, "", buildFragment());
}

/** Applies `changes` to the state. They become a new history entry, unless `replace` is set. */
export function updateState(changes, { replace = false } = {}) {
  const changedKeys = Object.keys(changes).filter((key) => (state[key] ?? null) !== changes[key]);
  if (!changedKeys.length) return;
  const isContinuous = changedKeys.every((key) => CONTINUOUS_KEYS.includes(key));
  if (debounceTimer && !isContinuous) writeHistory(isPendingReplace);
  Object.assign(state, changes);
  clearTimeout(debounceTimer);
  isPendingReplace = replace;
  if (isContinuous) debounceTimer = setTimeout(writeHistory, DEBOUNCE_MS, replace);
  else writeHistory(replace);
  stateEvents.dispatchEvent(new Event("change"));
}

/** Sets the state of the page that the URL names. Other pages keep theirs. */
export function readStateFromUrl() {
  clearTimeout(debounceTimer);
  debounceTimer = null;
  const [, page, queryText] = /^#?([^?]*)\??(.*)$/s.exec(location.hash), query = new URLSearchParams(queryText);
  state.page = Object.hasOwn(KEYS_BY_PAGE, page) ? page : "map";
  for (const key of KEYS_BY_PAGE[state.page]) state[key] = query.get(key) || null;
  stateEvents.dispatchEvent(new Event("change"));
}
