// The search box and the filters.

import { loadDraft, saveDraft } from "./drafts.js";
import { matchesSearch } from "./search.js";
import { findElement } from "./text.js";

const EXPIRING_SOON_MS = 300000;
const ANY_STATUS = ["", "Any status"];
const STATE_OPTIONS = {
  pending: [
    ANY_STATUS,
    ["mine", "Needs my answer"],
    ["approval", "Approvals"],
    ["question", "Questions"],
    ["expiring", "Under 5 min left"],
  ],
  history: [
    ANY_STATUS,
    ["allowed", "Allowed"],
    ["denied", "Denied"],
    ["answered", "Answered"],
    ["expired", "Expired"],
    ["withdrawn", "Withdrawn"],
  ],
  grants: [ANY_STATUS],
};
const PENDING_PREDICATES = {
  mine: (request) => request.state === "pending" && request.canAnswer && !request.hasApproved,
  approval: (request) => request.kind === "approval",
  question: (request) => request.kind === "question",
  expiring: (request) => request.deadline - Date.now() < EXPIRING_SOON_MS,
};

const controls = Object.fromEntries(
  ["search", "state", "tool", "agent"].map((name) => [name, findElement(`#filters [name=${name}]`)]),
);

export function getFilters() {
  return Object.fromEntries(Object.entries(controls).map(([name, control]) => [name, control.value]));
}

export function saveFilters(view) {
  saveDraft("filters", { view, ...getFilters() });
}

/** Restores the controls after a reload, and returns the view. */
export function restoreFilters() {
  const { view = "pending", search = "", state = "", ...values } = loadDraft("filters") ?? {};
  showStateOptions(view);
  controls.search.value ||= search;
  controls.state.value = state;
  for (const [name, value] of Object.entries(values)) {
    if (value) controls[name].add(new Option(value, value, false, true));
  }
  return view;
}

export function showStateOptions(view) {
  controls.state.replaceChildren(...STATE_OPTIONS[view].map(([value, label]) => new Option(label, value)));
}

/** Adds the tools and agents of `requests` at the end of their menus, so that no option moves. */
export function addFilterOptions(requests) {
  for (const name of ["tool", "agent"]) {
    const values = new Set(requests.map((request) => request[name]));
    for (const option of controls[name].options) values.delete(option.value);
    for (const value of [...values].sort()) controls[name].add(new Option(value, value));
  }
}

/** Returns the test for the Pending tab. The server filters the other tabs. */
export function buildPredicate() {
  const { state, tool, agent } = getFilters();
  return (request) =>
    (!tool || request.tool === tool) &&
    (!agent || request.agent === agent) &&
    (!state || PENDING_PREDICATES[state](request)) &&
    matchesSearch(request);
}
