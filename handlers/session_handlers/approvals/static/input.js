// Draws a request's input: as text, a diff, a form or a question. The controls write to `draft`.

import { createElement, createText, createTextElement, hasSpecialText } from "./text.js";

const DIFF_TAGS = { "-": "del", "+": "ins", " ": "span" };

export function createInput(details, draft) {
  if (details.kind === "question" && details.hasInput) return createQuestion(details, draft);
  const parts = [];
  if (details.input.length) parts.push(createValues(details));
  if (details.diff.length) parts.push(createDiff(details.diff));
  if (details.form.length) parts.push(createForm(details, draft));
  const emptyText = details.hasInput ? "No input" : "The input was erased when the request was resolved.";
  return parts.length ? parts : [createElement("p", { className: "hint" }, emptyText)];
}

function createValues({ input, part }) {
  const list = createElement("dl", { className: "code" });
  for (const [name, value] of input) {
    const definition = createTextElement("dd", "");
    (part ? value.split(part) : [value]).forEach((text, index) => {
      if (index) definition.append(createElement("mark", { title: "Escalated part" }, createText(part)));
      definition.append(createText(text));
    });
    list.append(createTextElement("dt", name), definition);
  }
  return list;
}

function createDiff(lines) {
  const diff = createElement("div", { className: "code diff", role: "group", ariaLabel: "Diff" });
  for (const [sign, start, changed, end] of lines) {
    const text = createTextElement("span", start);
    if (changed) text.append(createElement("strong", {}, createText(changed)));
    text.append(createText(end));
    diff.append(createElement(DIFF_TAGS[sign], {}, createElement("span", { className: "sign" }, sign), text));
  }
  return diff;
}

function createForm({ form, state }, draft) {
  const element = createElement("div", { className: "form" });
  const controls = form.map((field, index) => {
    const control = createControl(field);
    const label = Object.assign(createTextElement("label", field.label), { htmlFor: `field-${index}` });
    const notes = createElement("div", { id: `field-notes-${index}` });
    // A text box neither highlights an escape nor keeps operators in order within right-to-left text.
    if (hasSpecialText(field.value)) notes.append(createTextElement("p", field.value, "code"));
    if (field.change) notes.append(createTextElement("p", `Changed by an approver: ${field.change}`, "change"));
    if (field.description) notes.append(createTextElement("p", field.description, "hint"));
    control.id = label.htmlFor;
    control.setAttribute("aria-describedby", notes.id);
    control.value = draft.changes[field.key] ?? field.value;
    const recordChange = () => {
      if (control.value === field.value) delete draft.changes[field.key];
      else draft.changes[field.key] = control.value;
      control.classList.toggle("edited", field.key in draft.changes);
    };
    control.addEventListener("input", recordChange);
    control.addEventListener("change", recordChange);
    recordChange();
    element.append(label, createElement("div", {}, control, notes));
    return control;
  });
  // An edit to a field that the form no longer has would be sent unseen.
  for (const key of Object.keys(draft.changes)) {
    if (!form.some((field) => field.key === key)) delete draft.changes[key];
  }
  const undoButton = createElement("button", { className: "undo" }, "Undo changes");
  undoButton.addEventListener("click", () => {
    if (undoButton.ariaDisabled === "true") return;
    controls.forEach((control, index) => {
      control.value = form[index].value;
      control.dispatchEvent(new Event("input", { bubbles: true }));
    });
  });
  if (state === "pending") element.append(undoButton);
  return element;
}

function createControl({ control, options, placeholder }) {
  if (control === "select") return createElement("select", {}, ...options.map(([value, text]) => new Option(text, value)));
  // Not type="number", whose value the mouse wheel changes and the browser may round.
  const properties = { placeholder, autocomplete: "off", autocapitalize: "off", spellcheck: false };
  return control === "number" ? createElement("input", properties) : createElement("textarea", { ...properties, rows: 1 });
}

function createQuestion({ question, choices, state }, draft) {
  const text = createTextElement("p", question, "question");
  if (state !== "pending") return [text];
  const recordAnswer = (event) => (draft.text = event.target.value);
  if (!choices.length) {
    const properties = { ariaLabel: "Your answer", placeholder: "Your answer", dir: "auto", rows: 3 };
    return [text, createElement("textarea", { ...properties, value: draft.text, oninput: recordAnswer })];
  }
  const labels = choices.map((value) => {
    const properties = { type: "radio", name: "choice", value, checked: value === draft.text };
    const radio = createElement("input", { ...properties, onchange: recordAnswer });
    return createElement("label", {}, radio, createTextElement("span", value));
  });
  return [text, createElement("div", { className: "choices", role: "radiogroup", ariaLabel: "Your answer" }, ...labels)];
}

/** Makes each text box as tall as its text, so that no part of a value is hidden. */
export function fitTextBoxes(parent) {
  for (const box of parent.querySelectorAll("textarea")) {
    const overflow = box.scrollHeight - box.clientHeight;
    if (overflow > 0) box.style.height = `${box.offsetHeight + overflow}px`;
  }
}
