// Calls the page's routes, and distinguishes their responses from those of a proxy.

const FETCH_TIMEOUT_MS = 20000;

export class SignInError extends Error {
  message = "You are signed out.";
}

/** The name of the signed-in user, once a response has reported it. */
export let person = null;

/** Returns the body of a response from the app, with `status` and `startedAt`. Throws for any other result. */
export async function fetchJson(path, options) {
  // Resolve against the origin, because fetch rejects a URL that contains credentials.
  const url = new URL(path, location.origin + location.pathname);
  const signal = AbortSignal.timeout(FETCH_TIMEOUT_MS);
  const startedAt = performance.now();
  let response;
  let text;
  try {
    response = await fetch(url, { ...options, redirect: "manual", signal });
    text = await response.text();
  } catch {
    throw new Error("The server did not respond.");
  }
  const { status, headers } = response;
  const body = parseJson(text);
  if (typeof body?.person === "string") {
    person ??= body.person;
    if (body.person === person) return { ...body, status, startedAt };
    location.reload(); // the page holds the previous user's requests
    throw new SignInError();
  }

  // A login proxy may respond with a redirect, or with its own page and status 200.
  const isSignedOut = response.type === "opaqueredirect" || [200, 401, 403].includes(status);
  const error = isSignedOut ? new SignInError() : new Error(body?.message ?? `The server returned status ${status}.`);
  error.isPasswordRejected = status === 429 || /^Basic/i.test(headers.get("WWW-Authenticate"));
  throw error;
}

export function postJson(path, content) {
  const body = JSON.stringify(content, (key, value) => (typeof value === "string" ? value.toWellFormed() : value));
  return fetchJson(path, { method: "POST", headers: { "Content-Type": "application/json" }, body });
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
