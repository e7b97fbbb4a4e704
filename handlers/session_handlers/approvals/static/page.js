// Polls the server, and opens the request that the URL's fragment names.

import { SignInError, person } from "./api.js";
import { Card } from "./card.js";
import { deleteOtherUsersDrafts } from "./drafts.js";
import { fitTextBoxes } from "./input.js";
import { findNextRequest, focusRow, renderList, selectRow, startList, updateList } from "./list.js";
import { fetchDetails, isListing, pollChanges, updates } from "./requests.js";
import { findElement, setText } from "./text.js";

const POLL_INTERVAL_MS = 1000;
const PASSWORD_RETRY_INTERVAL_MS = 10000; // polls with an outdated password must stay under the rate limit

const placeholder = findElement("#placeholder");
const wideScreen = matchMedia("(min-width: 56rem)");
let selectedId = "";
let card = null;
let loadCount = 0;
let hasLoadFailed = false;
let canSelectFirst = true;

async function showRequest(id, { takesFocus = true } = {}) {
  const loadNumber = ++loadCount;
  const previousId = selectedId;
  selectedId = id;
  card = null;
  hasLoadFailed = false;
  canSelectFirst = false;
  document.body.classList.toggle("has-selection", Boolean(id));
  findElement("#card").replaceChildren();
  setText(placeholder, id ? "Loading…" : "Select a request to see its details.");
  selectRow(id);
  if (!id) return focusRow(previousId);
  const focusedElement = document.activeElement;
  try {
    const details = await fetchDetails(id);
    if (loadNumber !== loadCount) return;
    setText(placeholder, details ? "" : "This request does not exist, or is not available to you.");
    if (details) card = new Card(details, findElement("#card"));
    if (takesFocus && [focusedElement, document.body].includes(document.activeElement)) card?.content.focus();
  } catch (error) {
    if (loadNumber !== loadCount) return;
    hasLoadFailed = true;
    setText(placeholder, `This request could not be loaded. ${error.message}`);
  }
}

function openRequest(id) {
  if (id === selectedId && card && card.details.state === card.request.state) return card.content.focus();
  location.hash = id;
  showRequest(id);
}

/** Fills the empty pane beside the list, once. After that, only the user changes the selection. */
function selectFirstRequest() {
  const request = canSelectFirst && wideScreen.matches && findNextRequest("");
  if (!request) return;
  location.replace(`#${request.id}`);
  showRequest(request.id, { takesFocus: false });
}

function showNotice(error) {
  const isSignedOut = error instanceof SignInError;
  let text = "";
  if (isSignedOut) text = `${error.message} Sign in again to answer.`;
  else if (error) text = `This list may be out of date. ${error.message}`;
  setText(findElement("#notice"), text);
  setText(findElement("#person"), error ? "" : `Signed in as ${person}`);
  findElement("#sign-in").hidden = !isSignedOut;
  document.body.classList.toggle("has-notice", Boolean(error));
}

function startPage() {
  deleteOtherUsersDrafts();
  updates.addEventListener("change", () => {
    updateList();
    card?.renderState();
  });
  startList();
  if (location.hash.length > 1) showRequest(location.hash.slice(1), { takesFocus: false });
}

findElement("#rows").addEventListener("click", ({ target }) => {
  const row = target.closest(".row");
  if (row) openRequest(row.value);
});
findElement("#back").addEventListener("click", () => openRequest(""));
findElement("#next").addEventListener("click", () => openRequest(findNextRequest(selectedId)?.id ?? ""));
findElement("#detail").addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  if (wideScreen.matches) focusRow(selectedId);
  else openRequest("");
});
addEventListener("hashchange", () => {
  if (location.hash.slice(1) !== selectedId) showRequest(location.hash.slice(1));
});
addEventListener("focus", () => card?.delayInput());
addEventListener("resize", () => card && fitTextBoxes(card.content));
// A separate timer, so that the countdown continues while a poll stalls.
setInterval(() => {
  renderList();
  card?.renderState();
}, 1000);

for (let isStarted = false; ; ) {
  let interval = POLL_INTERVAL_MS;
  try {
    await pollChanges(selectedId);
    if (!isStarted) startPage();
    isStarted = true;
    showNotice(null);
    selectFirstRequest();
    if (hasLoadFailed) showRequest(selectedId, { takesFocus: false });
    if (isListing()) continue;
  } catch (error) {
    showNotice(error);
    if (error.isPasswordRejected) interval = PASSWORD_RETRY_INTERVAL_MS;
  }
  await new Promise((resolve) => setTimeout(resolve, interval));
}
