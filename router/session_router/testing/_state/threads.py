"""The server's state of a thread and of its tool calls."""

import math
from contextlib import suppress
from typing import Literal

import attrs

from .paginator import Paginator, SortKey, parse_time_window, parse_timestamp
from .protocol import JsonObject, Request
from .runtime import SimRuntime
from .streams import Stream


@attrs.define
class SimUsage:
    input_tokens: int = 0
    output_tokens: int = 0
    cents: int = 0

    def serialize_object(self, runtime: SimRuntime) -> JsonObject:
        amount = f"{self.cents / 100:.2f}" if runtime.quirks.cost_in_dollars else str(self.cents)
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cache_read_input_tokens": 0,
            "list_cost": {"amount": amount, "currency": "USD"},
        }


class SimThread:
    """The server's state of a thread.

    Attributes:
        id: The thread id.
        name: The name of its agent.
        parent_id: The primary thread's id, or None for the primary thread.
        run_id: The id of the workflow run that owns it, if any.
        status: The status according to its latest status event.
        stop_reason: The `stop_reason` of its latest status event.
        open_calls: Its calls that wait for an answer, by id.
    """

    def __init__(
        self,
        runtime: SimRuntime,
        session_id: str,
        id: str,
        agent: JsonObject,
        parent_id: str | None,
        run_id: str | None,
    ) -> None:
        self.id = id
        self.session_id = session_id
        self.agent = agent
        self.name: str = agent.get("name", "anthropic.advisor")
        self.parent_id = parent_id
        self.run_id = run_id
        self.status = "idle"
        self.stop_reason: JsonObject | None = None
        self.is_announced = False
        self.archived_at: str | None = None
        self.usage = SimUsage()
        self.open_calls: dict[str, SimCall] = {}
        self.streams: dict[Stream, None] = {}
        self.reachable_at = runtime.get_time() + (runtime.quirks.child_stream_delay if parent_id else 0)
        self.created_at = runtime.generate_timestamp()
        self.updated_at = self.created_at
        self._runtime = runtime
        self._stored_events: Paginator[tuple[JsonObject, float]] = Paginator(runtime)
        self._queued_keys: dict[int, SortKey] = {}

    def __repr__(self) -> str:
        return f"<SimThread {self.name} {self.id} {self.status}>"

    @property
    def history(self) -> list[JsonObject]:
        """Every stored event in list order, even those that cannot be listed yet."""
        return [event for event, _ in self._stored_events.items]

    def broadcast_event(self, event: JsonObject) -> None:
        """Send an event on each of its open streams."""
        for stream in list(self.streams):
            stream.send(event)

    def end_streams(self) -> None:
        """Close each of its open streams normally."""
        for stream in list(self.streams):
            stream.cut()

    def store_event(self, event: JsonObject, delay: float) -> None:
        """Add `event` to the history. List requests return it after `delay` seconds."""
        time = None
        with suppress(KeyError, TypeError, ValueError):  # a test may emit a malformed event
            time = parse_timestamp(event["processed_at"])
        self._stored_events.add_item(
            time or parse_timestamp(self._runtime.generate_timestamp()), (event, self._runtime.get_time() + delay)
        )

    def enqueue_event(self, event: JsonObject) -> None:
        """List a client's event as queued."""
        position = self._runtime.quirks.queued_in_lists
        if position != "hidden":
            self._queued_keys[id(event)] = self._stored_events.add_item(
                math.inf if position == "last" else -math.inf, (event, 0)
            )

    def dequeue_event(self, event: JsonObject) -> None:
        """Stop listing an event as queued."""
        if key := self._queued_keys.pop(id(event), None):
            self._stored_events.remove_item(key)

    def list_events(self, request: Request) -> JsonObject:
        """Return the page of events that `request` selects."""
        event_types = request.query.get("types[]")
        start_time, end_time = parse_time_window(request)
        include_queued = self._runtime.quirks.queued_pass_time_filters or (start_time, end_time) == (
            -math.inf,
            math.inf,
        )
        now = self._runtime.get_time()

        def is_listed(time: float, item: tuple[JsonObject, float]) -> bool:
            event, listable_at = item
            is_in_window = include_queued if math.isinf(time) else start_time < time < end_time
            return is_in_window and listable_at <= now and (not event_types or event.get("type") in event_types)

        return self._stored_events.get_page(request, is_listed, lambda item: item[0])

    def serialize_object(self) -> JsonObject:
        """The thread object, as the API returns it."""
        return {
            "type": "session_thread",
            "id": self.id,
            "session_id": self.session_id,
            "parent_thread_id": self.parent_id,
            "workflow_run_id": self.run_id,
            "agent": self.agent,
            "status": self.status,
            "usage": self.usage.serialize_object(self._runtime),
            "stats": {},
            "archived_at": self.archived_at,
            "created_at": self.created_at,
            "updated_at": self.updated_at,
        }


@attrs.define(eq=False)
class SimCall:
    """The server's state of a tool call.

    Attributes:
        event: The tool use event.
        thread: The thread that made the call.
    """

    event: JsonObject
    thread: SimThread = attrs.field(repr=False)
    is_client_executed: bool
    """Whether the client must send the result."""
    reached_primary_at: float | None = None
    """When its event was emitted on the primary thread, in seconds since the simulator started."""
    answers: list[JsonObject] = attrs.Factory(list)
    """Every accepted confirmation and result, including duplicates."""
    answered_at: float | None = None
    """When the first answer was accepted."""
    confirmation: JsonObject | None = None
    """The confirmation that took effect."""
    result: JsonObject | None = None
    """The result that took effect, from the client or the server."""
    abandoned: bool = False
    """Whether the server stopped waiting for it, as on an interrupt."""

    @property
    def id(self) -> str:
        """The id of its event."""
        return str(self.event["id"])

    @property
    def name(self) -> str:
        """The tool's name."""
        return str(self.event.get("name"))

    @property
    def asks(self) -> bool:
        """Whether the call requires a confirmation."""
        return self.event.get("evaluated_permission") not in ("allow", "deny", None)

    @property
    def denied(self) -> bool:
        """Whether the server's policy or the client denied it."""
        decision = self.confirmation or {"result": self.event.get("evaluated_permission")}
        return decision.get("result") == "deny"

    @property
    def needs(self) -> Literal["confirmation", "result"] | None:
        """The type of answer that the server waits for, if any."""
        if self.result or self.abandoned or self.denied:
            return None
        if self.asks and not self.confirmation:
            return "confirmation"
        return "result" if self.is_client_executed else None

    @property
    def open(self) -> bool:
        """Whether the server waits for an answer."""
        return self.needs is not None
