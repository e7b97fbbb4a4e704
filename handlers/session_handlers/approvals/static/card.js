// The selected request, with the controls that answer it. An update from the server changes only the status and what
// is enabled. Another person's change to the input is drawn when the user asks for it, so an allow never covers
// input that the user has not seen.

import { loadDraft, saveDraft } from "./drafts.js";
import { createInput, fitTextBoxes } from "./input.js";
import { describeStatus, fetchDetails, requestsById, sendAnswer } from "./requests.js";
import { cloneTemplate, fillList, findElement, renderTime, setText } from "./text.js";

const INPUT_DELAY_MS = 700;

function describeChanges(form) {
  const changes = form.filter(({ change }) => change).map(({ label, change }) => `${label} ${change}`);
  return changes.length ? `The input was changed: ${changes.join(", ")}.` : "The input was changed.";
}

export class Card {
  element = cloneTemplate("#card-template");
  content = findElement(".content", this.element);
  reasonBox = findElement(".denial textarea", this.element);
  reviewButton = findElement(".review", this.element);
  buttons = Object.fromEntries([...this.element.querySelectorAll("button[value]")].map((item) => [item.value, item]));
  delayTimer = null;
  newerDetails = null;
  isFetching = false;

  constructor(details, parent) {
    this.request = requestsById.get(details.id);
    this.draft = loadDraft(details.id) ?? { reason: "", text: "", changes: {} };
    this.reasonBox.value = this.draft.reason;
    for (const button of Object.values(this.buttons)) {
      button.addEventListener("click", () => this.submitAnswer(button.value));
    }
    for (const type of ["input", "change"]) this.element.addEventListener(type, () => this.handleInput());
    this.reasonBox.addEventListener("keydown", (event) => this.handleReasonKey(event));
    this.content.addEventListener("scroll", () => this.renderOverflowHint());
    this.reviewButton.addEventListener("click", () => {
      this.showDetails(this.newerDetails);
      this.content.focus();
    });
    parent.replaceChildren(this.element);
    this.showDetails(details);
  }

  get hasChanges() {
    return Object.keys(this.draft.changes).length > 0;
  }

  /** Whether the drawn input is not the one that an allow would approve. */
  get isStale() {
    const { state, inputVersion } = this.request;
    return state === "pending" && (inputVersion !== this.details.inputVersion || this.details.state !== "pending");
  }

  /** Whether the form has edits that could be mistaken for the input that was allowed. */
  get showsUnappliedChanges() {
    const isApplied = this.request.hasApproved && this.draft.sentChanges === JSON.stringify(this.draft.changes);
    return this.request.state === "allowed" && this.details.state === "pending" && this.hasChanges && !isApplied;
  }

  showDetails(details) {
    this.details = details;
    this.newerDetails = null;
    const isPending = details.state === "pending";
    const isQuestion = details.kind === "question";
    const findPart = (selector) => findElement(selector, this.element);
    setText(findPart("h2"), details.title || details.session);
    setText(findPart(".subtitle"), details.externalId);
    setText(findPart("h3"), isQuestion ? "Question" : details.tool);
    for (const name of ["messages", "facts", "origin"]) fillList(findPart(`.${name}`), details[name]);
    findPart(".input").replaceChildren(...createInput(details, isPending ? this.draft : { changes: {} }));
    findPart(".denial").hidden = !isPending;
    this.buttons.allow.hidden = !isPending || isQuestion;
    this.buttons.allow_for_session.hidden = !isPending || !details.canAllowForSession;
    this.buttons.reply.hidden = !isPending || !isQuestion;
    this.buttons.revoke.hidden = !details.isGrant;
    setText(this.buttons.deny, isQuestion ? "Decline" : "Deny");
    this.reasonBox.ariaLabel = isQuestion ? "Reason for declining" : "Reason for denying";
    for (const text of this.element.querySelectorAll(".heading .untrusted, .messages dd")) {
      if (text.scrollHeight > text.clientHeight) text.tabIndex = 0; // so that the keyboard can scroll it
    }
    fitTextBoxes(this.content);
    this.delayInput();
  }

  handleInput() {
    this.draft.reason = this.reasonBox.value;
    saveDraft(this.request.id, this.draft);
    fitTextBoxes(this.content);
    this.renderState();
  }

  handleReasonKey(event) {
    // Safari reports the Enter that ends a composition only by its keyCode. A touch keyboard has no Shift+Enter.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    if (!event.repeat && !this.reasonBox.readOnly) this.submitAnswer("deny", { ignoresDelay: true });
  }

  /** Disables the buttons briefly, to ignore a click or key press that was meant for another element. */
  delayInput() {
    clearTimeout(this.delayTimer);
    this.delayTimer = setTimeout(() => {
      this.delayTimer = null;
      this.renderState();
    }, INPUT_DELAY_MS);
    this.renderState();
  }

  submitAnswer(answer, { ignoresDelay = false } = {}) {
    if (!ignoresDelay && this.buttons[answer].ariaDisabled === "true") return;
    const { reason, text, changes } = this.draft;
    const fieldsByAnswer = { deny: { reason }, reply: { text }, allow: { changes } };
    if (answer === "allow" && this.hasChanges) {
      this.draft.sentChanges = JSON.stringify(changes);
      saveDraft(this.request.id, this.draft);
    }
    sendAnswer(this.request, { answer, input_version: this.details.inputVersion, ...fieldsByAnswer[answer] });
    this.delayInput();
  }

  async fetchNewerDetails() {
    this.isFetching = true;
    this.newerDetails = await fetchDetails(this.request.id).catch(() => null); // the next update tries again
    this.isFetching = false;
    if (!this.newerDetails) return;
    if (this.newerDetails.hasApproved && this.newerDetails.state === "pending") {
      this.draft.changes = {}; // the user's own change is now the input
      saveDraft(this.request.id, this.draft);
      this.showDetails(this.newerDetails);
    }
    this.renderState();
  }

  renderState() {
    const { request, isStale, hasChanges } = this;
    const canReview = isStale && this.newerDetails?.inputVersion === request.inputVersion;
    if (isStale && !canReview && !this.isFetching) this.fetchNewerDetails();
    const isAnswerable = request.state === "pending" && request.canAnswer && !request.isSending;
    const isAllowable = isAnswerable && !isStale && !request.isUnchecked;
    const enabledByAnswer = {
      allow: isAllowable && (hasChanges || !request.hasApproved),
      allow_for_session: isAllowable && !hasChanges,
      reply: isAnswerable && this.draft.text.trim() !== "",
      deny: isAnswerable,
      revoke: request.isGrant && !request.isSending,
    };
    // Not `disabled`, which would drop the focus.
    for (const [answer, button] of Object.entries(this.buttons)) {
      button.ariaDisabled = String(!enabledByAnswer[answer] || this.delayTimer !== null);
    }
    for (const control of this.element.querySelectorAll("textarea, input, select, .undo")) {
      if (control.matches(".undo")) control.ariaDisabled = String(!isAnswerable || !hasChanges);
      else if (control.matches("select, [type=radio]")) control.disabled = !isAnswerable && !control.matches(":focus");
      else control.readOnly = !isAnswerable;
    }
    setText(this.buttons.allow, hasChanges ? "Allow with changes" : "Allow once");
    this.reviewButton.hidden = !canReview;
    this.element.dataset.state = request.state;
    renderTime(findElement("time", this.element), request);
    this.renderStatus();
    this.renderOverflowHint();
  }

  /** The buttons are always in view, so blank lines could otherwise hide the end of a command. */
  renderOverflowHint() {
    const lastPart = findElement(".form > div:last-of-type", this.element) ?? findElement(".input", this.element);
    const isHidden = lastPart.getBoundingClientRect().bottom > this.content.getBoundingClientRect().bottom + 1;
    findElement(".overflow-hint", this.element).hidden = !isHidden;
  }

  renderStatus() {
    const { text, isError } = describeStatus(this.request);
    const sentences = [text];
    if (this.isStale && this.details.state !== "pending") {
      sentences.unshift("This request is pending again.");
    } else if (this.isStale) {
      sentences.unshift(describeChanges(this.newerDetails?.form ?? []));
    } else if (this.request.state !== "pending") {
      if (this.showsUnappliedChanges) sentences.unshift("Your edits were not applied.");
    } else if (!this.request.canAnswer) {
      sentences.unshift("You are not one of this request's approvers.");
    } else if (!this.request.hasApproved && !isError && this.details.form.some(({ change }) => change)) {
      sentences.unshift(describeChanges(this.details.form)); // the changed fields may be scrolled out of view
    }
    const status = findElement(".status", this.element);
    setText(status, sentences.join(" ").trim());
    status.classList.toggle("error", Boolean(isError) || this.isStale);
  }
}
