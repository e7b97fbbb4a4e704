"""The outcomes of a turn. Their class names and field names are stored."""

from typing import Any, Literal, cast

from attrs import field, fields, frozen

from ..events import AgentMessage, ErrorDetail
from .calls import Call
from .failed_thread import FailedThread
from .usage import Usage

type EndReason = Literal["terminated", "archived", "deleted"]


@frozen(kw_only=True)
class Outcome[T = Any]:
    """The base class of all outcomes. `T` is the router's `output_type`."""

    text: str = ""
    """The primary agent's last message of the turn."""
    usage: Usage = field(factory=Usage)
    """The session's total usage."""
    output: T | None = field(default=None, hash=False)
    """The typed output if the outcome is `Done` and the router has an `output_type`, otherwise None."""
    messages: tuple[AgentMessage, ...] = field(default=(), repr=False, eq=False)
    """Every message of the primary agent since the previous outcome, up to 10,000 or, by default, 16 MiB."""
    omitted_message_count: int = field(default=0, repr=False, eq=False)
    """The number of older messages that `messages` omits, because of those limits."""
    failed_threads: tuple[FailedThread, ...] = ()
    """The subagents that failed or refused since the previous outcome."""
    _key: str = field(default="", repr=False, eq=False)
    """In a session, identifies the outcome on all replicas."""


@frozen(kw_only=True)
class Done[T = Any](Outcome[T]):
    """All runs ended, no call is open, the turn is over, and any graded outcome was satisfied."""

    output: T = field(default=cast(Any, None), hash=False)
    """The typed output, or None if the router has no `output_type`."""
    _output_input: dict[str, Any] | None = field(default=None, repr=False, eq=False)
    """The JSON from which `output` was parsed. It is stored instead of `output`."""


@frozen(kw_only=True)
class Unsatisfied(Outcome[None]):
    """A graded outcome ended without being satisfied, or the agent submitted no typed output."""

    result: str
    """The grader's `failed` or `max_iterations_reached`, or `no_output`."""
    explanation: str
    """The explanation of `result`."""


@frozen(kw_only=True)
class Interrupted(Outcome[None]):
    """A client interrupted the session or its primary thread after the last message."""


@frozen(kw_only=True)
class BudgetReached(Outcome[None]):
    """The session is paused at its cost cap. `Session.set_budget` resumes it."""


@frozen(kw_only=True)
class Refused(Outcome[None]):
    """The model refused to respond."""

    category: str | None = None
    """The refusal's category, if the server reported one."""
    explanation: str | None = None
    """The refusal's explanation, if the server reported one."""


@frozen(kw_only=True)
class Failed(Outcome[None]):
    """The turn failed. The session still accepts messages."""

    error: ErrorDetail | None = None
    """The last error of the turn, if any."""
    stop_reason: str = "retries_exhausted"
    """`retries_exhausted`, or a stop reason that this library does not recognize."""


@frozen(kw_only=True)
class Terminated(Outcome[None]):
    """The session has ended permanently."""

    reason: EndReason = "terminated"
    """`terminated`, `archived` or `deleted`."""
    error: ErrorDetail | None = None
    """The last error of the turn, if any."""


@frozen(kw_only=True)
class Blocked(Outcome[None]):
    """The turn waits on calls that have no handler, or on the user's reply. Answer them, then wait again."""

    calls: tuple[Call, ...]
    """The unhandled calls, or the deferred calls that wait for the reply."""
    awaits_message: bool = False
    """Whether the calls were deferred with `on_message="answer"`, so that the next message answers the first."""


def awaits_message(result: object) -> bool:
    return isinstance(result, Blocked) and result.awaits_message


# mypy narrows a union to `Done[T]`, but `Outcome[T]` only to `Done[Any]`.
type AnyOutcome[T = Any] = Done[T] | Unsatisfied | Interrupted | BudgetReached | Refused | Failed | Terminated | Blocked
"""The union of the outcome classes, which `run` and `wait` return."""


def get_base_fields(outcome: Outcome) -> dict[str, Any]:
    """Return the arguments that give an outcome of another class the same `Outcome` fields, without an output."""
    return {item.alias: getattr(outcome, item.name) for item in fields(Outcome) if item.name != "output"}
