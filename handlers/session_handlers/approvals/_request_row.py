"""A stored request, and its encoding as columns."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any, Self, TypedDict

from attrs import define, field

from ._request import Approval, Request, RequestKind, RequestState

type JsonObject = dict[str, Any]

COLUMNS = (
    "id, origin, call_id, fingerprint, asked_at, deadline, state, settled_at, for_session, keeps_input, change_count, "
    "about, private, answer, details, private_details, {now}"
)
_CHANGED_INPUT_REASON = "This call was allowed with changed input, which this replica is too old to run. Call it again."


class Vote(TypedDict):
    """One person's allow, before it is counted."""

    nonce: str
    by: str
    for_session: bool
    updated_input: JsonObject | None
    input_version: int | None


@define(slots=False)
class Details:
    """The stored fields that outlive the resolution."""

    kind: RequestKind = "approval"
    title: str | None = None
    external_id: str | None = None
    metadata: dict[str, str] = field(factory=dict)
    approvers: list[str] = field(factory=list)
    required_approvals: int = 1
    approvals: dict[str, float] = field(factory=dict)
    """The time of each allow of the current input, by name."""
    input_version: int = 0
    changed_fields: list[str] = field(factory=list)
    answer: str = ""
    revoked_by: str = ""
    nonces: list[str] = field(factory=list)
    """The writes that were applied, so that one whose commit is retried is recognized."""
    has_unfinished_hooks: bool = False
    """Whether the next attach must call the request hooks, because their process may have stopped first."""
    actual_state: RequestState | None = None
    """Overrides the `state` column, which says `denied` where an earlier release would act wrongly on the truth."""


@define(slots=False)
class PrivateDetails:
    """The stored fields that are erased with the input."""

    schema: JsonObject | None = None
    part: str = ""
    user_message: str = ""
    agent_message: str = ""
    updated_input: JsonObject | None = None
    unchecked_votes: list[Vote] = field(factory=list)
    """Starts with a vote that changes the input. Later votes wait behind it, so that the first answer wins."""
    rejections: dict[str, str] = field(factory=dict)
    """Why an unchecked vote was not counted, by nonce."""
    kept: JsonObject | None = None
    """A copy of the `private` column, which earlier releases expect to be null once the request is resolved."""


@define(kw_only=True)
class RequestRow:
    id: str
    origin: str
    call_id: str
    fingerprint: str
    created_at: float
    deadline: float
    read_at: float
    """The database's clock when the row was read."""
    about: dict[str, str]
    """The thread id, agent, tool and rule."""
    private: JsonObject | None
    """The agent's input and the reason for the escalation."""
    details: Details
    private_details: PrivateDetails
    keeps_input: bool
    state: RequestState = RequestState.PENDING
    resolved_at: float | None = None
    by: str = ""
    reason: str = ""
    for_session: bool = False
    change_count: int = 0

    @classmethod
    def decode_columns(cls, values: tuple[Any, ...]) -> Self:
        """Build a row from the values of `COLUMNS`."""
        id, origin, call_id, fingerprint, created_at, deadline, state, resolved_at, *others = values
        for_session, keeps_input, change_count, *documents, read_at = others
        about, private, answer, details, private_details = json.loads(
            f"[{','.join(text or '{}' for text in documents)}]"
        )
        row = cls(
            id=id,
            origin=origin,
            call_id=call_id,
            fingerprint=fingerprint,
            created_at=created_at,
            deadline=deadline,
            read_at=read_at,
            about=about,
            private=private or private_details.get("kept"),
            details=Details(**details),
            private_details=PrivateDetails(**private_details),
            keeps_input=bool(keeps_input),
            state=RequestState(details.get("actual_state") or state),
            resolved_at=resolved_at,
            by=answer.get("by", ""),
            reason="" if details.get("actual_state") else answer.get("reason", ""),
            for_session=bool(for_session),
            change_count=change_count,
        )
        if row.is_pending:  # an earlier release may have reopened it
            row.discard_erased_change()
        return row

    def encode_columns(self) -> JsonObject:
        """Return the values of the columns that can change."""
        details = self.details
        private_details = self.private_details
        is_changed_allow = self.state is RequestState.ALLOWED and bool(details.changed_fields)
        details.actual_state = self.state if is_changed_allow or self.state is RequestState.ANSWERED else None
        private_details.kept = self.private if self.keeps_input else None
        has_private_details = self.is_pending or self.keeps_input or private_details.updated_input is not None
        has_new_rules = self.is_restricted or details.kind == "question" or details.input_version
        is_answered = self.state in (RequestState.ALLOWED, RequestState.DENIED, RequestState.ANSWERED)
        answer = {"by": self.by, "reason": _CHANGED_INPUT_REASON if is_changed_allow else self.reason}
        return {
            "deadline": self.deadline,
            "state": self.stored_state,
            "settled_at": self.resolved_at,
            "for_session": int(self.for_session),
            "change_count": self.change_count,
            "published_state": "",
            "unchecked_count": len(private_details.unchecked_votes),
            "is_guarded": int(bool(has_new_rules or private_details.unchecked_votes) and not is_answered),
            "private": json.dumps(self.private) if self.is_pending else None,
            "answer": None if self.is_pending else json.dumps(answer),
            "details": json.dumps(vars(details)),
            "private_details": json.dumps(vars(private_details)) if has_private_details else None,
        }

    @property
    def stored_state(self) -> str:
        return "denied" if self.details.actual_state else self.state.value

    @property
    def is_pending(self) -> bool:
        return self.state is RequestState.PENDING

    @property
    def is_restricted(self) -> bool:
        return bool(self.details.approvers) or self.details.required_approvals > 1

    @property
    def has_quorum(self) -> bool:
        return len(self.details.approvals) >= self.details.required_approvals

    @property
    def has_erased_change(self) -> bool:
        return bool(self.details.changed_fields) and self.private_details.updated_input is None

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - self.read_at, 0.0)

    @property
    def current_input(self) -> JsonObject | None:
        updated_input = self.private_details.updated_input
        return self.private and (self.private["input"] if updated_input is None else updated_input)

    def resolve_request(self, state: RequestState, by: str = "", reason: str = "") -> None:
        self.state = state
        self.resolved_at = self.read_at
        self.by = by
        self.reason = reason
        self.for_session = False
        self.private_details.unchecked_votes = []
        self.private_details.rejections = {}
        if not self.keeps_input:
            # The router still needs an allowed change, and erases it when it has decided the call.
            updated_input = self.private_details.updated_input if state is RequestState.ALLOWED else None
            self.private = None
            self.private_details = PrivateDetails(updated_input=updated_input)

    def restore_pending_state(self, private: JsonObject | None) -> None:
        self.state = RequestState.PENDING
        self.resolved_at = None
        self.by = ""
        self.for_session = False
        self.private = private
        self.discard_erased_change()

    def replace_input(self, updated_input: JsonObject | None) -> None:
        """Replace the input, or restore the agent's if `updated_input` is None. The count of approvals restarts."""
        assert self.private
        changed_fields = [] if updated_input is None else _list_changed_fields(self.private["input"], updated_input)
        self.private_details.updated_input = updated_input if changed_fields else None
        self.details.changed_fields = changed_fields
        self.details.input_version += 1
        self.details.approvals = {}

    def discard_erased_change(self) -> None:
        """Restore the agent's input if a change was erased, so that the change's approvals do not count for it."""
        if self.has_erased_change:
            self.replace_input(None)

    def build_request(self) -> Request:
        details = self.details
        private = self.private or {}
        private_details = self.private_details if self.private else PrivateDetails()
        unchecked_votes = private_details.unchecked_votes if self.is_pending else ()
        return Request(
            id=self.id,
            kind=details.kind,
            origin=self.origin,
            title=details.title,
            external_id=details.external_id,
            metadata=details.metadata,
            call_id=self.call_id,
            thread_id=self.about["thread_id"],
            agent=self.about["agent"],
            tool=self.about["tool"],
            rule=self.about["rule"],
            input=self.current_input,
            original_input=private.get("input") if details.changed_fields else None,
            input_version=details.input_version,
            changed_fields=tuple(details.changed_fields),
            schema=private_details.schema,
            why=private.get("why", ""),
            part=private_details.part,
            user_message=private_details.user_message,
            agent_message=private_details.agent_message,
            approvers=tuple(details.approvers),
            required_approvals=details.required_approvals,
            approvals=tuple(Approval(by, datetime.fromtimestamp(at, UTC)) for by, at in details.approvals.items()),
            unchecked_by=tuple(dict.fromkeys(vote["by"] for vote in unchecked_votes)),
            rejection=next(reversed(private_details.rejections.values()), ""),
            created_at=datetime.fromtimestamp(self.created_at, UTC),
            deadline=datetime.fromtimestamp(self.deadline, UTC),
            seconds_left=self.seconds_left,
            state=self.state,
            resolved_at=None if self.resolved_at is None else datetime.fromtimestamp(self.resolved_at, UTC),
            by=self.by,
            reason=self.reason,
            answer=details.answer,
            for_session=self.for_session,
            revoked_by=details.revoked_by,
        )


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _list_changed_fields(old: JsonObject, new: JsonObject) -> list[str]:
    # Digests are compared because `==` considers True equal to 1.
    return [
        name
        for name in old | new
        if name not in old or name not in new or compute_digest(old[name]) != compute_digest(new[name])
    ]
