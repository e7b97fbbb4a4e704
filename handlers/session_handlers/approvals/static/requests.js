// The latest snapshot of each request, and the operations that update it. Only the server's responses change a state.

import { fetchJson, person, postJson } from "./api.js";
import { loadDraft, saveDraft } from "./drafts.js";

// The feed does not report a change in what `authorize=` returns, so the pending ids are compared at this interval.
const ID_CHECK_INTERVAL_MS = 600000;
const MAX_CHECKS_PER_POLL = 20;
const MAX_CHECKS_BEFORE_RESET = 100;
const SEARCH_FIELDS = ["id", "session", "title", "externalId", "agent", "tool", "preview", "keywords", "result"];
const UNAVAILABLE = { state: "unavailable", result: "no longer available to you", isGrant: false };

export const requestsById = new Map();
/** The requests of the Pending tab. A resolved one stays until the user clears it, so that no row moves. */
export const queue = new Set();
/** Dispatches `change` after any update. */
export const updates = new EventTarget();

const idsToCheck = new Set();
let cursor = "";
let idCheckTime = Infinity;
/** The ids received so far while the pending requests arrive in pages, otherwise null. */
let listedIds = null;

export const isListing = () => listedIds !== null;

const notifyChange = () => updates.dispatchEvent(new Event("change"));

function applySnapshot(snapshot, startedAt) {
  const request = requestsById.get(snapshot.id) ?? {};
  const isDifferent = request.result !== snapshot.result || request.inputVersion !== snapshot.inputVersion;
  if (isDifferent && request.receivedAt > startedAt) {
    idsToCheck.add(request.id); // the two responses overlapped, so either may be the newer
    return request;
  }
  if (isDifferent) request.refusal = "";
  Object.assign(request, snapshot, {
    receivedAt: performance.now(),
    deadline: Date.now() + snapshot.secondsLeft * 1000,
    searchText: SEARCH_FIELDS.map((name) => snapshot[name]).join("\n").toLowerCase(),
  });
  requestsById.set(request.id, request);
  if (request.state === "pending") queue.add(request);
  return request;
}

function applyResponse(id, response) {
  if (response.id) applySnapshot(response, response.startedAt);
  else if (response.status === 404 && requestsById.has(id)) Object.assign(requestsById.get(id), UNAVAILABLE);
}

/** Applies one response of the change feed. `openId` is the id of the open request. */
export async function pollChanges(openId) {
  const response = await fetchJson(`changes?${new URLSearchParams({ cursor, open: openId })}`);
  cursor = response.cursor;
  if (response.isReset) {
    listedIds = new Set();
    idCheckTime = response.isRestricted ? Date.now() + ID_CHECK_INTERVAL_MS : Infinity;
  }
  const hasChanged = isListing() || response.requests.length > 0;
  for (const snapshot of response.requests) {
    listedIds?.add(snapshot.id);
    if (snapshot.state === "pending" || requestsById.has(snapshot.id)) applySnapshot(snapshot, response.startedAt);
  }
  if (isListing() && !response.hasMore) {
    for (const id of findQueuedIds("pending", "allowed").difference(listedIds)) idsToCheck.add(id);
    listedIds = null;
  }
  if (requestsById.get(response.unavailableId)?.state === "pending") idsToCheck.add(response.unavailableId);
  if (hasChanged) notifyChange();
  if (Date.now() > idCheckTime && !isListing() && !document.hidden) await comparePendingIds();
  await Promise.all([...idsToCheck].slice(0, MAX_CHECKS_PER_POLL).map(fetchDetails));
}

function findQueuedIds(...states) {
  return new Set([...queue].filter(({ state }) => states.includes(state)).map(({ id }) => id));
}

async function comparePendingIds() {
  idCheckTime = Date.now() + ID_CHECK_INTERVAL_MS;
  const differentIds = (await fetchPendingIds()).symmetricDifference(findQueuedIds("pending"));
  if (differentIds.size > MAX_CHECKS_BEFORE_RESET) cursor = "";
  else for (const id of differentIds) idsToCheck.add(id);
}

export async function fetchPendingIds(search = "") {
  const { pending } = await fetchJson(`requests?${new URLSearchParams({ search })}`);
  return new Set(pending.map(([id]) => id));
}

/** Returns one page of `history` or `grants`. */
export async function fetchListing(view, parameters) {
  const response = await fetchJson(`${view}?${new URLSearchParams(parameters)}`);
  if (response.status !== 200) throw new Error(response.message);
  const requests = response.requests.map((snapshot) => applySnapshot(snapshot, response.startedAt));
  return { requests, hasMore: Boolean(response.hasMore) };
}

/** Returns a request's input and context, or null if it is not available. */
export async function fetchDetails(id) {
  // Read before the fetch, because a response that started before an answer failed says nothing about that answer.
  const answer = requestsById.get(id)?.unconfirmedAnswer;
  const response = await fetchJson(`requests/${encodeURIComponent(id)}`);
  const request = requestsById.get(id);
  const isCurrent = answer === request?.unconfirmedAnswer;
  if (isCurrent) idsToCheck.delete(id);
  applyResponse(id, response);
  if (answer && isCurrent && !idsToCheck.has(id)) {
    request.unconfirmedAnswer = null;
    if (isUnrecorded(answer, request)) request.refusal = "Your answer has not been recorded. Send it again.";
  }
  notifyChange();
  return response.id ? response : null;
}

function isUnrecorded({ answer, changes, input_version: inputVersion }, request) {
  if (answer === "revoke") return request.isGrant;
  if (request.state !== "pending") return false; // the result says who resolved it
  if (answer !== "allow") return true;
  const isChangeMissing = Object.keys(changes).length > 0 && request.inputVersion === inputVersion;
  return !request.isUnchecked && (!request.hasApproved || isChangeMissing);
}

export async function sendAnswer(request, body) {
  Object.assign(request, { isSending: true, unconfirmedAnswer: null, refusal: "" });
  notifyChange();
  try {
    const response = await postJson(`requests/${request.id}`, { ...body, person });
    applyResponse(request.id, response);
    if (response.status !== 200) {
      const isTooLate = response.status === 409 && response.state !== "pending";
      request.refusal = `Your answer was not recorded. ${isTooLate ? "Too late:" : response.message}`;
    } else if (request.state !== "pending" && loadDraft(request.id)) {
      saveDraft(request.id, null);
    }
  } catch (error) {
    request.unconfirmedAnswer = { ...structuredClone(body), cause: error.message };
    idsToCheck.add(request.id);
  }
  request.isSending = false;
  notifyChange();
}

export function clearResolved() {
  for (const request of queue) {
    if (request.state !== "pending" && !request.isSending) queue.delete(request);
  }
}

/** Returns what the user must know about a request's state, and whether it is an error. */
export function describeStatus(request) {
  if (request.isSending) return { text: "Sending…" };
  if (request.unconfirmedAnswer) {
    const text = `Unknown: your answer may not have been recorded. ${request.unconfirmedAnswer.cause}`;
    return { text, isError: true };
  }
  const result = request.result === "pending" ? "" : request.result;
  if (request.refusal) return { text: `${request.refusal} ${result}`.trim(), isError: true };
  if (!request.rejection) return { text: result };
  const text = `${request.result}. An earlier allow was not recorded. ${request.rejection}`;
  return { text, isError: !request.hasApproved };
}
