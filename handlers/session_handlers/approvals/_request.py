"""A request in the inbox, and its states."""

import json
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from attrs import field, frozen

from ..inert import shortened, visible
from ._names import find_name

type RequestKind = Literal["approval", "question"]

_MAX_OLD_VALUE_LENGTH = 100


class RequestState(StrEnum):
    """The state of a request.

    `ANSWERED` applies only to a question. `WITHDRAWN` means that the call closed, was answered without the inbox, or
    has a new request with other input.
    """

    PENDING = "pending"
    ALLOWED = "allowed"
    DENIED = "denied"
    ANSWERED = "answered"
    EXPIRED = "expired"
    WITHDRAWN = "withdrawn"


@frozen
class Approval:
    """One person's allow."""

    by: str
    """The person's name."""
    at: datetime
    """The time of the allow."""


@frozen(kw_only=True)
class Request:
    """A snapshot of an approval request or a question.

    An agent or a user wrote some of the fields. Escape them with `session_handlers.inert` before displaying them.
    """

    id: str
    """Identifies one call with the agent's input, so an answer cannot apply to any other."""
    kind: RequestKind = "approval"
    """`approval` for an escalated call, or `question`."""
    origin: str
    """The id of the session or conversation."""
    title: str | None = field(default=None, repr=False)
    """The session's title."""
    external_id: str | None = None
    """The application's id for the session."""
    metadata: dict[str, str] = field(factory=dict, repr=False, hash=False)
    """The session's metadata. Empty for a conversation."""
    call_id: str
    """The id of the call."""
    thread_id: str
    """The id of the thread that made the call."""
    agent: str
    """The name of that thread's agent."""
    tool: str
    """The full name of the tool."""
    rule: str
    """The rule or approver that escalated the call."""
    input: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """The input that an allow approves: the agent's with the tool's defaults, or a person's change to it.

    When an approval request is resolved, it is erased unless the inbox has `keep_inputs=True`.
    """
    original_input: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """The agent's input if a person has changed it, otherwise None. Erased with `input`."""
    input_version: int = 0
    """Starts at 0, and increases whenever `input` changes."""
    changed_fields: tuple[str, ...] = ()
    """The names of the input's fields that a person has changed."""
    schema: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """The JSON schema of the input, if the router runs the tool. Erased with `input`."""
    why: str = field(default="", repr=False)
    """The reason for the escalation. Erased with `input`, which it may quote."""
    part: str = field(default="", repr=False)
    """The command, path or URL within the agent's input that caused the escalation. Erased with `input`."""
    user_message: str = field(default="", repr=False)
    """The user's last message before the call, shortened to 2,000 characters. Erased with `input`."""
    agent_message: str = field(default="", repr=False)
    """The agent's last message before the call, shortened to 2,000 characters. Erased with `input`."""
    approvers: tuple[str, ...] = ()
    """The people who may answer. Empty if anyone may."""
    required_approvals: int = 1
    """How many different people must allow the call."""
    approvals: tuple[Approval, ...] = ()
    """The allows of the current input, oldest first."""
    unchecked_by: tuple[str, ...] = ()
    """The people whose allows are stored, but do not count until a router has checked a change to the input."""
    rejection: str = field(default="", repr=False)
    """Why the last allow that a router checked was not recorded, or empty."""
    created_at: datetime
    """The time at which the request was first stored."""
    deadline: datetime
    """The time at which the request expires."""
    seconds_left: float = field(eq=False)
    """The seconds until `deadline` when the snapshot was read."""
    state: RequestState
    """Whether the request is pending, or how it was resolved."""
    resolved_at: datetime | None = None
    """The time at which the request was resolved."""
    by: str = ""
    """The name of the person or rule that resolved it. Several approvers are separated by commas."""
    reason: str = field(default="", repr=False)
    """The reason for a denial, which is sent to the agent."""
    answer: str = field(default="", repr=False)
    """The answer to a question."""
    for_session: bool = False
    """Whether the allow also covers the session's later calls to the tool with identical input."""
    revoked_by: str = ""
    """The name of the person who revoked the session grant."""

    @property
    def session_id(self) -> str:
        """The same as `origin`."""
        return self.origin

    @property
    def question(self) -> str:
        """The agent's question. Empty for an approval request."""
        return str(self.input["question"]) if self.kind == "question" and self.input else ""

    @property
    def choices(self) -> tuple[str, ...]:
        """The answers that a question accepts. Empty if it accepts any text."""
        return tuple(self.input["choices"]) if self.kind == "question" and self.input else ()

    @property
    def can_update_input(self) -> bool:
        """Whether `Inbox.allow` accepts `updated_input`."""
        return self.schema is not None

    @property
    def can_allow_for_session(self) -> bool:
        """Whether `Inbox.allow` accepts `for_session=True`."""
        is_restricted = self.approvers or self.required_approvals > 1
        return self.kind == "approval" and not (is_restricted or self.changed_fields)

    def can_answer(self, name: str) -> bool:
        """Return whether `approvers` lets a person answer.

        Args:
            name: The person's name.
        """
        return not self.approvers or find_name(name, self.approvers) is not None

    def has_approved(self, name: str) -> bool:
        """Return whether a person has allowed the current input.

        Args:
            name: The person's name.
        """
        return find_name(name, (approval.by for approval in self.approvals)) is not None

    @property
    def facts(self) -> list[tuple[str, str]]:
        """The request's context as escaped `(label, value)` pairs, without empty values."""
        facts = {
            "Title": self.title,
            "External id": self.external_id,
            "Agent": self.agent,
            "Thread": self.thread_id,
            "Rule": self.rule,
            "Session": self.origin,
            "Why": self.why,
            "Part": self.part,
            "User said": " ".join(self.user_message.split()),
            "Agent said": " ".join(self.agent_message.split()),
            "Approvers": ", ".join(self.approvers),
            "Approvals": self._approval_progress if self.required_approvals > 1 else "",
            "Changed": ", ".join(map(self._describe_change, self.changed_fields)),
            "Not recorded": self.rejection,
        }
        return [(label, visible(value)) for label, value in facts.items() if value]

    @property
    def status(self) -> str:
        """The state as display text, such as `allowed by ana` or `pending (1 of 2 approvals: ana)`."""
        text = f"{self.state} by {self.by}" if self.by else str(self.state)
        if self.state is RequestState.PENDING and self.required_approvals > 1:
            text += f" ({self._approval_progress})"
        if self.unchecked_by:
            text += f" until a router checks the changed input for {', '.join(self.unchecked_by)}"
        if self.state is RequestState.ALLOWED and self.changed_fields:
            text += " with changed input"
        if self.for_session:
            text += " for the rest of the session"
        if self.revoked_by:
            text += f" (session grant revoked by {self.revoked_by})"
        return visible(text)

    def _describe_change(self, name: str) -> str:
        if self.original_input is None:
            return name
        if name not in self.original_input:
            return f"{name} (added)"
        old_value = json.dumps(self.original_input[name], ensure_ascii=False)
        return f"{name} (was {shortened(old_value, _MAX_OLD_VALUE_LENGTH)})"

    @property
    def _approval_progress(self) -> str:
        names = ", ".join(approval.by for approval in self.approvals)
        return f"{len(self.approvals)} of {self.required_approvals} approvals{names and ': '}{names}"
