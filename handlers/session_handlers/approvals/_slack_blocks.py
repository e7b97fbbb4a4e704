"""Builds Slack messages. An agent's text goes only in elements where Slack parses no markup or mentions."""

from typing import Any

from attrs import evolve

from ..inert import fields, shortened, visible
from ._request import Request, RequestState

type Block = dict[str, Any]

ALLOW = "allow"
ALLOW_FOR_SESSION = "allow_for_session"
DENY = "deny"
ANSWER = "answer"
CHOICE_PREFIX = "choice_"
REASON = "reason"
_MAX_INPUT_LENGTH = 2800
_MAX_FACT_LENGTH = 300
_MAX_LABEL_LENGTH = 75


def build_request_message(request: Request) -> dict[str, Any]:
    """Return the API arguments that post a request, or update its message."""
    if request.state is not RequestState.PENDING:
        return _build_resolved_message(request)
    if request.kind == "question":
        return _build_question_message(request)
    # The line prefix prevents one value from imitating several fields.
    input_text = "\n".join(f"{name}:\n{value}".replace("\n", "\n| ") for name, value in fields(request.input or {}))
    footer = f"Request `{request.id}` is denied unless answered by {_format_deadline(request)}."
    buttons = []
    if len(input_text) <= _MAX_INPUT_LENGTH:
        buttons.append(_build_button(request, ALLOW, "Allow once") | {"style": "primary"})
        if request.can_allow_for_session:
            buttons.append(_build_button(request, ALLOW_FOR_SESSION, "Allow for session"))
    else:
        footer += " *Its input is too long to show, so it cannot be allowed here.*"
        footer += " Use the approvals page or a terminal."
    buttons.append(_build_button(request, DENY, "Deny") | {"style": "danger"})
    return {
        "text": "A tool call needs approval",
        "blocks": _build_pending_blocks(request, input_text or "{}", footer, "Reason, if you deny", buttons),
    }


def parse_button_value(value: str) -> tuple[str, int]:
    """Return the request id, and the version of the input that the button's message showed."""
    request_id, _, version = value.partition(":")
    return request_id, int(version) if version.isdecimal() else 0


def build_rejection_message(text: str) -> dict[str, Any]:
    """Return the API arguments of an ephemeral message that explains why a click was not recorded."""
    return {"text": "Your answer was not recorded", "blocks": [_build_facts_block([("Not recorded", text)])]}


def _build_resolved_message(request: Request) -> dict[str, Any]:
    # The channel keeps the message for good, so it omits the fields that the store erases.
    public_facts = evolve(request, original_input=None, why="", part="", user_message="", agent_message="").facts
    facts = [("Status", request.status), ("Tool", visible(request.tool)), *public_facts]
    facts += [("Question", visible(request.question)), ("Answer", visible(request.answer))]
    return {
        "text": f"{'Question' if request.kind == 'question' else 'Approval request'} {request.state}",
        "blocks": [_build_facts_block([(label, value) for label, value in facts if value])],
    }


def _build_question_message(request: Request) -> dict[str, Any]:
    choices = [f"{number}. {visible(choice)}" for number, choice in enumerate(request.choices, 1)]
    buttons = [
        _build_button(request, f"{CHOICE_PREFIX}{index}", choice[:_MAX_LABEL_LENGTH])
        for index, choice in enumerate(choices)
    ] or [_build_button(request, ANSWER, "Answer") | {"style": "primary"}]
    buttons.append(_build_button(request, DENY, "Decline") | {"style": "danger"})
    # The line prefix prevents the question from imitating a choice.
    question = f"| {visible(request.question, multiline=True)}".replace("\n", "\n| ")
    footer = f"Request `{request.id}` expires at {_format_deadline(request)}."
    label = "Reason, if you decline" if choices else "Your answer"
    blocks = _build_pending_blocks(request, question, footer, label, buttons)
    if choices:
        blocks.insert(2, _build_preformatted_block("\n".join(choices)))
    return {"text": "An agent has a question", "blocks": blocks}


def _build_pending_blocks(request: Request, text: str, footer: str, label: str, buttons: list[Block]) -> list[Block]:
    text_input = {
        "type": "input",
        "block_id": REASON,
        "optional": True,
        "label": {"type": "plain_text", "text": label},
        "element": {"type": "plain_text_input", "action_id": REASON},
    }
    status_facts = [("Status", request.status)] if request.unchecked_by else []
    return [
        _build_facts_block([*status_facts, ("Tool", visible(request.tool)), *request.facts]),
        _build_preformatted_block(text),
        {"type": "context", "elements": [{"type": "mrkdwn", "text": footer}]},
        text_input,
        {"type": "actions", "elements": buttons},
    ]


def _format_deadline(request: Request) -> str:
    return f"<!date^{int(request.deadline.timestamp())}^{{date_short_pretty}} {{time}}|{request.deadline:%H:%M} UTC>"


def _build_preformatted_block(text: str) -> Block:
    element = {"type": "rich_text_preformatted", "elements": [_build_text_element(shortened(text, _MAX_INPUT_LENGTH))]}
    return {"type": "rich_text", "elements": [element]}


def _build_facts_block(facts: list[tuple[str, str]]) -> Block:
    lines = [
        {
            "type": "rich_text_section",
            "elements": [
                _build_text_element(f"{label}: ") | {"style": {"bold": True}},
                _build_text_element(shortened(value, _MAX_FACT_LENGTH)),
            ],
        }
        for label, value in facts
    ]
    return {"type": "rich_text", "elements": lines}


def _build_text_element(text: str) -> Block:
    return {"type": "text", "text": text}


def _build_button(request: Request, action: str, label: str) -> Block:
    value = f"{request.id}:{request.input_version}" if request.input_version else request.id
    text = {"type": "plain_text", "text": label, "emoji": False}
    return {"type": "button", "action_id": action, "value": value, "text": text}
