// Keeps typed text across a reload. It is stored for one user, until the tab is closed or another user signs in.

import { person } from "./api.js";

const drafts = new Map();
const KEY_PREFIX = `approvals ${location.pathname} `;
const buildKey = (name) => `${KEY_PREFIX}${JSON.stringify(person)} ${name}`;

export function deleteOtherUsersDrafts() {
  try {
    for (const key of Object.keys(sessionStorage)) {
      if (key.startsWith(KEY_PREFIX) && !key.startsWith(buildKey(""))) sessionStorage.removeItem(key);
    }
  } catch {
    // The browser blocks storage.
  }
}

export function loadDraft(name) {
  if (drafts.has(name)) return drafts.get(name);
  try {
    return JSON.parse(sessionStorage.getItem(buildKey(name)));
  } catch {
    return null; // the browser blocks storage
  }
}

/** Stores `draft`, or deletes the stored one if it is null. */
export function saveDraft(name, draft) {
  drafts.set(name, draft);
  try {
    if (draft) sessionStorage.setItem(buildKey(name), JSON.stringify(draft));
    else sessionStorage.removeItem(buildKey(name));
  } catch {
    // Storage is blocked or full, so the draft lasts only until a reload.
  }
}
