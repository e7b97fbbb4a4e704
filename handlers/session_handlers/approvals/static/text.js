// Builds elements. Text from the server is only inserted as text nodes, never as HTML.

const EXPIRY_WARNING_MS = 60000;
const DATE_FORMAT = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "numeric", minute: "numeric" });

// Captures an escaped character, or a right-to-left phrase. Operators, quotes and slashes end a phrase, so they
// are never mirrored or reordered.
const RTL_CHARACTER = String.raw`[\u0590-\u08FF\uFB1D-\uFDFF\uFE70-\uFEFC\u{10800}-\u{10FFF}\u{1E800}-\u{1EFFF}]`;
const SPECIAL_TEXT = new RegExp(
  String.raw`(⟨U\+[0-9A-F]+⟩|${RTL_CHARACTER}(?:[ ,.:?!\d\u200C\-]*${RTL_CHARACTER})*)`,
  "u",
);
const textsByElement = new WeakMap();

export const findElement = (selector, parent = document) => parent.querySelector(selector);
export const hasSpecialText = (text) => SPECIAL_TEXT.test(text);
export const cloneTemplate = (selector) => findElement(selector).content.firstElementChild.cloneNode(true);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createText(text) {
  const fragment = new DocumentFragment();
  text.split(SPECIAL_TEXT).forEach((part, index) => {
    if (index % 2 === 0) fragment.append(part);
    else if (part.startsWith("⟨")) fragment.append(createElement("span", { className: "escape" }, part));
    else fragment.append(createElement("bdi", {}, part));
  });
  return fragment;
}

export function createTextElement(tag, text, className = "") {
  return createElement(tag, { className: `untrusted ${className}` }, createText(text));
}

/** Skips unchanged text, which would clear the selection, and which a screen reader would announce again. */
export function setText(element, text) {
  if (textsByElement.get(element) === text) return;
  textsByElement.set(element, text);
  element.replaceChildren(createText(text));
}

export function fillList(list, pairs) {
  list.replaceChildren();
  for (const [name, value] of pairs) list.append(createTextElement("dt", name), createTextElement("dd", value));
}

export function renderTime(element, { state, deadline, resolvedAt }) {
  const isPending = state === "pending";
  const timeLeft = deadline - Date.now();
  const resolutionTime = resolvedAt ? DATE_FORMAT.format(resolvedAt * 1000) : "";
  setText(element, isPending ? formatTimeLeft(timeLeft) : resolutionTime);
  element.classList.toggle("expiring", isPending && timeLeft < EXPIRY_WARNING_MS);
}

function formatTimeLeft(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  const hours = Math.floor(seconds / 3600);
  const minutes = Math.floor(seconds / 60) % 60;
  if (hours >= 48) return `${Math.floor(hours / 24)} days left`;
  return hours ? `${hours} h ${minutes} min left` : `${minutes}:${String(seconds % 60).padStart(2, "0")} left`;
}
