"""Describes requests for the page's script. All text is escaped here."""

import json

from ..inert import fields, visible
from ._names import find_name
from ._page_diff import compute_diff, find_edit_fields
from ._page_form import list_form_fields
from ._request import Request, RequestState
from ._request_row import JsonObject

_MAX_PREVIEW_LENGTH = 160
_MAX_KEYWORDS_LENGTH = 1000
"""The page asks the server to search a request that has more."""
_PREVIEW_FIELDS = ("command", "file_path", "url", "question")
_STATE_DETAILS = {
    RequestState.EXPIRED: "no answer before the deadline",
    RequestState.WITHDRAWN: "the call closed, was answered elsewhere, or has a new request",
}


def summarize_request(request: Request, user_name: str) -> JsonObject:
    """Return what a row of the list needs. Its size does not depend on the size of the input."""
    detail = _shorten_line(_STATE_DETAILS.get(request.state) or request.reason or request.answer)
    keywords = _build_keywords(request)
    return {
        "id": request.id,
        "kind": request.kind,
        "session": visible(request.session_id),
        "title": visible(request.title or ""),
        "externalId": visible(request.external_id or ""),
        "agent": visible(request.agent),
        "tool": visible(request.tool),
        "preview": _shorten_line(_build_preview(request)),
        "context": _shorten_line(request.user_message or request.why),
        "keywords": visible(keywords[:_MAX_KEYWORDS_LENGTH]),
        "hasMoreKeywords": len(keywords) > _MAX_KEYWORDS_LENGTH,
        "state": request.state,
        "result": f"{request.status} ({detail})" if detail else request.status,
        "rejection": visible(request.rejection),
        "createdAt": request.created_at.timestamp(),
        "resolvedAt": request.resolved_at and request.resolved_at.timestamp(),
        "secondsLeft": round(request.seconds_left, 1),
        "inputVersion": request.input_version,
        "canAnswer": request.can_answer(user_name),
        "hasApproved": request.has_approved(user_name),
        "isUnchecked": find_name(user_name, request.unchecked_by) is not None,
        "isGrant": request.for_session,
    }


def describe_request(request: Request, user_name: str) -> JsonObject:
    """Return the summary, with the whole input and its context."""
    input = request.input or {}
    form = list_form_fields(request)
    edit_fields = find_edit_fields(input)
    plain_input = {} if form or request.question else {name: input[name] for name in input if name not in edit_fields}
    input_fields = fields(plain_input)
    part = visible(request.part, multiline=True)
    facts = {
        "Why": request.why,
        "Rule": request.rule,
        "Escalated part": "" if any(part in value for _, value in input_fields) else request.part,
        "Approvers": ", ".join(request.approvers),
        "Approvals needed": str(request.required_approvals) if request.required_approvals > 1 else "",
        "Changed fields": ", ".join(request.changed_fields),
        "Reason": request.reason,
        "Answer": request.answer,
    }
    messages = {"User's last message": request.user_message, "Agent's last message": request.agent_message}
    origin = {"Agent": request.agent, "Session": request.session_id, "Thread": request.thread_id}
    return summarize_request(request, user_name) | {
        "facts": _escape_pairs(facts),
        "messages": _escape_pairs(messages),
        "origin": _escape_pairs(origin),
        "hasInput": request.input is not None,
        "input": input_fields,
        "part": part,
        "diff": compute_diff(*(input[name] for name in edit_fields)) if edit_fields else [],
        "form": [field.describe_control() for field in form],
        "question": visible(request.question, multiline=True),
        "choices": list(map(visible, request.choices)),
        "canAllowForSession": request.can_allow_for_session,
    }


def _escape_pairs(values: dict[str, str]) -> list[tuple[str, str]]:
    return [(label, visible(value, multiline=True)) for label, value in values.items() if value]


def _shorten_line(text: str) -> str:
    line = visible(text[:_MAX_PREVIEW_LENGTH].replace("\n", " "))
    return f"{line}…" if len(text) > _MAX_PREVIEW_LENGTH else line


def _build_preview(request: Request) -> str:
    if request.input is None:
        return request.rule
    texts = {name: _format_value(value) for name, value in request.input.items()}
    if request.schema is None and (name := next((name for name in _PREVIEW_FIELDS if name in texts), None)):
        return texts[name]
    return ", ".join(f"{name}: {text}" for name, text in texts.items())


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _build_keywords(request: Request) -> str:
    """Return the distinct words that the page's search matches, in addition to the text of the row."""
    texts = [request.rule, request.why, *request.approvers, request.user_message, request.agent_message]
    texts += map(_format_value, (request.input or {}).values())
    return " ".join(dict.fromkeys(" ".join(texts).lower().split()))
