"""The base class of events, and the base classes of the event families that a handler can subscribe to."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, ClassVar, Self

import msgspec

from . import _json_fallback
from ._record import Record, TaggedRecordMeta
from .parts import Block


class HasJson:
    """Holds a decoded event's JSON. It is not a field, so it is not compared, printed or kept by `copy.replace`."""

    __slots__ = ("_json",)


class Event(HasJson, Record, metaclass=TaggedRecordMeta):
    """An event in a session's stream or history.

    Attributes:
        id: The event's id.
        processed_at: When the session processed the event, or None if it is queued or the server omitted the time.
    """

    type: ClassVar[str]
    id: str = ""
    processed_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None

    @property
    def raw(self) -> dict[str, Any]:
        """The event as the server sent it, including unknown fields. Each access returns a new copy."""
        text = getattr(self, "_json", b"")
        raw: dict[str, Any] = _json_fallback.parse_json(text) if text else msgspec.to_builtins(self)
        return raw

    @property
    def size(self) -> int:
        """The length of the event's JSON in bytes."""
        return len(getattr(self, "_json", b""))

    @property
    def queued(self) -> bool:
        """Whether a client sent this and the session has not processed it yet."""
        return False

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_event, (type(self), msgspec.structs.asdict(self), getattr(self, "_json", b""))


set_json: Callable[[Event, bytes], None] = vars(HasJson)["_json"].__set__


def _restore_event(event_class: type[Event], fields: dict[str, Any], text: bytes) -> Event:
    event = event_class(**fields)
    set_json(event, text)
    return event


class Unknown(Event):
    """An event of an unknown type, or of a known type with a structure that cannot be decoded.

    Attributes:
        type: The event's `type` as the server sent it.
    """

    type: str = ""  # type: ignore[misc]


class HasText:
    """Adds `text` to an event that has `content`."""

    __slots__ = ()
    content: tuple[Block, ...] | None

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return "".join([block.text for block in self.content or () if block.text])


class ClientEvent(Event):
    """The server's echo of an event that a client sent."""

    @property
    def queued(self) -> bool:
        return self.processed_at is None


class ToolUse(Event):
    """A call to a built-in, MCP or custom tool.

    Attributes:
        name: The tool's name.
        input: The tool's arguments.
        evaluated_permission: The server's permission for the call: `allow`, `ask` or `deny`, or None if it is omitted.
        evaluation: The details of the server's permission evaluation.
        session_thread_id: The id of the child thread that made the call, if the event was cross-posted.
    """

    name: str
    input: dict[str, Any]
    evaluated_permission: str | None = None
    evaluation: dict[str, Any] | None = None
    session_thread_id: str | None = None


class Answer(Event):
    """A confirmation or a result for a call.

    Attributes:
        session_thread_id: The id of the child thread that made the call, if the event names one.
    """

    session_thread_id: str | None = None

    @property
    def call_id(self) -> str:
        """The id of the call that this event answers. Each event type has its own field for it."""
        raise NotImplementedError


class ToolResult(HasText, Answer):
    """The result of a call, from the server or from a client.

    Attributes:
        content: The content blocks.
        is_error: Whether the call failed.
    """

    content: tuple[Block, ...] | None = None
    is_error: bool | None = None


class ThreadStatus(Event):
    """A thread changed its status.

    Attributes:
        session_thread_id: The thread's id.
        agent_name: The name of the thread's agent.
    """

    session_thread_id: str
    agent_name: str | None = None


class RunEvent(Event):
    """A step in the life of a workflow run.

    Attributes:
        workflow_run_id: The workflow run's id.
    """

    workflow_run_id: str


class PreviewEvent(Event):
    """Partial output. It is never stored, and only handlers that subscribe to it explicitly receive it."""
