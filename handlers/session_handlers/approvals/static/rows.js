// Draws the rows of the list, with a heading wherever the session changes. All rows have the same height.

import { describeStatus } from "./requests.js";
import { cloneTemplate, createElement, createTextElement, findElement, renderTime, setText } from "./text.js";

const container = findElement("#rows");
let rowsByRequest = new Map();

export const findRow = (id) => [...rowsByRequest.values()].find((row) => row.value === id);

/** Only appends if `requests` starts with the rows that are drawn, which keeps their focus. */
export function renderRows(requests, selectedId) {
  if (![...rowsByRequest.keys()].every((request, index) => request === requests[index])) {
    container.replaceChildren();
    rowsByRequest = new Map();
  }
  requests.forEach((request, index) => {
    if (!rowsByRequest.has(request)) {
      if (request.session !== requests[index - 1]?.session) container.append(createGroup(request));
      const row = Object.assign(cloneTemplate("#row-template"), { value: request.id });
      row.setAttribute("aria-describedby", container.lastChild.firstChild.id);
      container.lastChild.append(row);
      rowsByRequest.set(request, row);
    }
    updateRow(rowsByRequest.get(request), request, request.id === selectedId);
  });
}

function createGroup({ id, title, session, externalId }) {
  const texts = [createTextElement("span", title || session), " ", createTextElement("span", externalId, "external-id")];
  return createElement("div", { className: "group" }, createElement("h2", { id: `group-${id}` }, ...texts));
}

function updateRow(row, request, isSelected) {
  const { text, isError } = describeStatus(request);
  const [tool, preview, time, note] = row.children;
  row.dataset.state = request.state;
  row.ariaCurrent = String(isSelected);
  setText(tool, request.kind === "question" ? "question" : request.tool);
  // The input is erased on resolution, but the row must remain recognizable.
  if (request.state === "pending" || !preview.textContent) setText(preview, request.preview);
  renderTime(time, request);
  setText(note, text || [request.agent, request.context].filter(Boolean).join(" · "));
  note.classList.toggle("error", Boolean(isError));
  note.classList.toggle("has-status", Boolean(text));
}

container.addEventListener("keydown", (event) => {
  const rows = [...rowsByRequest.values()];
  const index = rows.indexOf(event.target);
  const row = rows[{ ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: rows.length - 1 }[event.key]];
  if (!row) return;
  event.preventDefault();
  row.focus();
});
