// Searches the Pending tab. A summary has only the first keywords of a long request, so the server searches the rest.

import { fetchPendingIds, queue, updates } from "./requests.js";

export const SEARCH_DELAY_MS = 250;
const RETRY_DELAY_MS = 5000;

let search = createSearch("");

function createSearch(text) {
  const words = text.toLowerCase().split(/\s+/);
  return { text, words, matchingIds: new Set(), searchedKeys: new Set(), isRunning: false };
}

const buildKey = ({ id, inputVersion }) => `${id} ${inputVersion}`;

/** Whether the server may still add results. */
export const isSearching = () => search.isRunning;

export function matchesSearch(request) {
  return search.matchingIds.has(request.id) || search.words.every((word) => request.searchText.includes(word));
}

/** Sets the text to search for, and asks the server if a long request has not been searched for it. */
export function updateSearch(text) {
  if (text !== search.text) search = createSearch(text);
  if (search.isRunning || !findUnsearchedKeys().length) return;
  search.isRunning = true;
  setTimeout(searchOnServer, SEARCH_DELAY_MS, search);
}

function findUnsearchedKeys() {
  return [...queue]
    .filter((request) => request.hasMoreKeywords && request.state === "pending" && !matchesSearch(request))
    .map(buildKey)
    .filter((key) => !search.searchedKeys.has(key));
}

async function searchOnServer(startedSearch) {
  if (startedSearch !== search) return;
  const keys = findUnsearchedKeys();
  try {
    startedSearch.matchingIds = await fetchPendingIds(startedSearch.text);
  } catch {
    setTimeout(searchOnServer, RETRY_DELAY_MS, startedSearch); // the poll reports the error
    return;
  }
  for (const key of keys) startedSearch.searchedKeys.add(key);
  startedSearch.isRunning = false;
  updates.dispatchEvent(new Event("change"));
}
