// Selects the requests of the list, and their order. While the user points at the list or has the focus in it, new
// rows are only appended. They join their session's group afterwards.

import { addFilterOptions, buildPredicate, getFilters, restoreFilters, saveFilters, showStateOptions } from "./filters.js";
import { clearResolved, fetchListing, isListing, queue, requestsById } from "./requests.js";
import { findRow, renderRows } from "./rows.js";
import { SEARCH_DELAY_MS, isSearching, updateSearch } from "./search.js";
import { findElement, setText } from "./text.js";

const ROWS_PER_PAGE = 100;
const TOUCH_HOLD_MS = 3000;
const EMPTY_TEXTS = {
  pending: "Nothing is waiting for you.",
  history: "No requests were resolved in the last 30 days.",
  grants: "No calls are allowed for the rest of a session.",
};

const list = findElement("#list");
const tabs = [...document.querySelectorAll("[role=tab]")];
let view = null;
let requests = [];
let rowLimit = ROWS_PER_PAGE;
let selectedId = "";
let hasMoreOnServer = false;
let loadingText = "";
let loadCount = 0;
let searchTimer;
let lastTouchTime = -Infinity;

export function startList() {
  showView(restoreFilters());
}

export function selectRow(id) {
  selectedId = id;
  renderList();
}

/** Returns the pending request that follows the one with `id`, or else the first. */
export function findNextRequest(id) {
  const index = requests.findIndex((request) => request.id === id);
  const candidates = [...requests.slice(index + 1), ...requests.slice(0, Math.max(index, 0))];
  return candidates.find((request) => view !== "pending" || request.state === "pending");
}

export function focusRow(id) {
  (findRow(id) ?? tabs.find((tab) => tab.value === view)).focus();
}

/** Adds the new requests that match the filters. */
export function updateList() {
  if (view === "pending") {
    updateSearch(getFilters().search);
    const newRequests = [...queue.difference(new Set(requests))].filter(buildPredicate());
    requests = requests.concat(groupBySession(newRequests.sort((first, second) => first.createdAt - second.createdAt)));
  }
  addFilterOptions([...requestsById.values()]);
  const pendingCount = [...queue].filter(({ state }) => state === "pending").length;
  const countSuffix = isListing() ? "+" : "";
  setText(findElement("#count"), pendingCount.toLocaleString("en") + countSuffix);
  document.title = pendingCount ? `(${pendingCount}${countSuffix}) Approvals` : "Approvals";
  renderList();
}

export function renderList() {
  if (!view) return;
  const isInUse = list.matches(":hover, :focus-within") || performance.now() < lastTouchTime + TOUCH_HOLD_MS;
  if (view === "pending" && !isInUse) requests = groupBySession(requests);
  renderRows(requests.slice(0, rowLimit), selectedId);
  let emptyText = Object.values(getFilters()).some(Boolean) ? "No requests match." : EMPTY_TEXTS[view];
  if (view === "pending" && (isListing() || isSearching())) emptyText = "Loading…";
  setText(findElement("#empty"), loadingText || (requests.length ? "" : emptyText));
  findElement("#more").hidden = requests.length <= rowLimit && !hasMoreOnServer;
}

function groupBySession(items) {
  return [...Map.groupBy(items, ({ session }) => session).values()].flat();
}

function showView(name) {
  view = name;
  for (const tab of tabs) tab.ariaSelected = String(tab.value === view);
  findElement("#panel").setAttribute("aria-labelledby", `${view}-tab`);
  setText(findElement("#refresh"), view === "pending" ? "Clear resolved" : "Refresh");
  reloadList();
}

function reloadList(delay = 0) {
  if (!view) return;
  saveFilters(view);
  clearTimeout(searchTimer);
  loadCount += 1;
  requests = [];
  rowLimit = ROWS_PER_PAGE;
  hasMoreOnServer = false;
  loadingText = view === "pending" ? "" : "Loading…";
  list.scrollTop = 0;
  updateList();
  if (view !== "pending") searchTimer = setTimeout(loadPage, delay);
}

async function loadPage() {
  const loadNumber = ++loadCount;
  try {
    const page = await fetchListing(view, { ...getFilters(), ...(requests.length && { after: requests.at(-1).id }) });
    if (loadNumber !== loadCount) return;
    requests = [...new Set([...requests, ...page.requests])];
    if (view === "grants") requests = groupBySession(requests);
    hasMoreOnServer = page.hasMore;
    loadingText = "";
  } catch (error) {
    if (loadNumber !== loadCount) return;
    loadingText = `This list could not be loaded. ${error.message}`;
  }
  updateList();
}

for (const [index, tab] of tabs.entries()) {
  tab.addEventListener("click", () => {
    if (!view) return;
    if (tab.value !== view) showStateOptions(tab.value);
    showView(tab.value);
  });
  tab.addEventListener("keydown", ({ key }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (offset) tabs.at((index + offset) % tabs.length).focus();
  });
}
findElement("#filters input").addEventListener("input", () => reloadList(SEARCH_DELAY_MS));
for (const menu of document.querySelectorAll("#filters select")) menu.addEventListener("change", () => reloadList());
findElement("#refresh").addEventListener("click", () => {
  if (view === "pending") clearResolved();
  reloadList();
});
findElement("#more").addEventListener("click", async () => {
  const firstIndex = Math.min(rowLimit, requests.length);
  rowLimit = firstIndex + ROWS_PER_PAGE;
  if (hasMoreOnServer) await loadPage();
  renderList();
  findRow(requests[firstIndex]?.id)?.focus();
});
for (const type of ["touchstart", "scroll"]) {
  list.addEventListener(type, () => (lastTouchTime = performance.now()), { passive: true });
}
