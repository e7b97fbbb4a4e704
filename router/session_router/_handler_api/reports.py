"""The records that `on_answer` observers, `on_call_closed` handlers and auditors receive."""

from typing import Any, Literal

from attrs import field, frozen

from .._core.calls import Call


@frozen(kw_only=True)
class Answered:
    """An answer of this router. It is reported when it is decided, and again when its delivery status is known.

    Attributes:
        call: The call that was answered.
        verdict: `allow` or `deny` for a decision; `result` or `error` for a tool result.
        reason: The denial reason that is sent to the agent.
        by: The rule, user or handler that decided. Otherwise `hand` for `Session.answer`, `tool` for a tool's
            result, or `store` for an answer that was saved earlier.
        delivered: Whether the server accepted the answer. None in the first report. A gate's decision is not
            sent to the server, so it has no second report.
        updated_input: The input that was allowed instead of `call.input`, if this process has read a change.
        text: The text blocks of a tool result, joined. Empty for a decision.
    """

    call: Call
    verdict: Literal["allow", "deny", "result", "error"]
    reason: str = field(default="", repr=False)
    by: str
    delivered: bool | None = None
    updated_input: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    text: str = field(default="", repr=False)


type CallStatus = Literal["allowed", "completed", "failed", "denied", "cancelled", "unknown"]


@frozen(kw_only=True)
class CallClosed:
    """The end of a call that an approver or tool of this router received, passed to `on_call_closed` handlers.

    Attributes:
        call: The call, with the model's input.
        status: `allowed` if the server or another client runs the tool; `completed` or `failed` for a result or an
            error; `denied`; `cancelled` if it closed before its tool started, or while it was deferred; `unknown` if
            its tool started and gave no result, as after a timeout, an interrupt or a crash.
        has_started: Whether a tool of this router may have started for this call, in any process.
        updated_input: The input that was allowed instead of `call.input`, or None.
    """

    call: Call
    status: CallStatus
    has_started: bool = False
    updated_input: dict[str, Any] | None = field(default=None, repr=False, hash=False)


type AuditDecision = Literal["allow", "deny", "start", "defer", "result", "error", "cancelled", "unknown"]


@frozen(kw_only=True)
class AuditRecord:
    """One step in the handling of a call, passed to `auditor` handlers.

    Attributes:
        call: The call that is being handled.
        decision: An answer's verdict, `start` before a tool runs, or `defer` when it returns `Defer`. For a call that
            closed without an answer from this process, `unknown` if its tool was running, otherwise `cancelled`.
        reason: The denial reason that is sent to the agent.
        by: The source of the decision, as in `Answered`.
        delivered: As in `Answered`. None for `start`, `cancelled` and `unknown`.
        updated_input: The input that was allowed instead of `call.input`, or None.
    """

    call: Call
    decision: AuditDecision
    reason: str = field(default="", repr=False)
    by: str
    delivered: bool | None = None
    updated_input: dict[str, Any] | None = field(default=None, repr=False, hash=False)
