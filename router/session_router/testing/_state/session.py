"""A session's state, derived from the events that scripts, recordings and tests emit on it."""

from collections.abc import Sequence
from functools import partial

from .calls import ANSWER_TYPES, BUILTIN_TOOL_USE, CONFIRMATION_TYPE, CUSTOM_TOOL_USE, MCP_TOOL_USE, get_call_id
from .catalog import build_inline_agent, build_thread_agent
from .files import FileStore, SessionFiles
from .paginator import Paginator, parse_timestamp
from .protocol import JsonObject
from .runtime import SimRuntime
from .threads import SimCall, SimThread, SimUsage

_STATUSES = {"running": "running", "idle": "idle", "rescheduled": "rescheduling", "terminated": "terminated"}
_SESSION_STATUSES = {f"session.status_{event}": status for event, status in _STATUSES.items()}
THREAD_STATUSES = {f"session.thread_status_{event}": status for event, status in _STATUSES.items()}
_UNFINISHED_RESULTS = ("pending", "running", "evaluating")


class Driver:
    """Reacts to client requests. This base class, used by sessions without a script, only echoes events."""

    def __init__(self, session: SimSession) -> None:
        self.session = session

    def generate_event_id(self, event: JsonObject) -> str:
        """Return the id for an accepted event."""
        runtime = self.session.runtime
        has_empty_id = event["type"] == "user.interrupt" and runtime.quirks.empty_interrupt_ids
        return "" if has_empty_id else runtime.generate_id("sevt")

    def process_events(self, events: list[JsonObject]) -> None:
        """Process the events of one request."""
        for event in events if self.session.auto_echo else ():
            self.session.echo(event)

    def handle_budget_change(self) -> None:
        """Resume the work that the previous budget paused."""

    def terminate_thread(self, thread: SimThread) -> None:
        """End a thread that is being archived."""
        self.session.announce(thread, "terminated")

    def shut_down(self) -> None:
        """Stop all work because the session has terminated."""


class SimSession:
    """The server's state of a session, with methods to emit exact events. `Simulator.session` creates it.

    Attributes:
        id: The session id.
        status: The status according to the latest status event.
        stop_reason: The `stop_reason` of the latest status event.
        primary: The primary thread.
        threads: Every thread, by id.
        calls: Every tool call, by id.
        open_calls: The calls that wait for a confirmation or a result, by id.
        deleted: Whether the session was deleted.
    """

    def __init__(
        self,
        runtime: SimRuntime,
        fields: JsonObject,
        file_store: FileStore,
        *,
        self_hosted: bool,
        primary_id: str | None,
        id: str | None,
    ) -> None:
        self.id = id or runtime.generate_id("sesn")
        self.runtime = runtime
        self.fields = fields
        self.self_hosted = self_hosted
        self.unspecified_fields: dict[str, set[str]] = {}
        """By agent id, which of `tools` and `multiagent` the test did not define. Those do not restrict scripts."""
        self.driver = Driver(self)
        self.auto_echo = True
        """Whether a session with no script echoes what it is sent. If not, call `echo`."""
        self.status = "idle"
        self.stored_status = "idle"
        self.stop_reason: JsonObject | None = None
        self.deleted = False
        self.played = False
        """Whether the session's recording has been played to its end."""
        self.usage = SimUsage()
        self.threads: dict[str, SimThread] = {}
        self.calls: dict[str, SimCall] = {}
        self.open_calls: dict[str, SimCall] = {}
        self.open_runs: dict[str, None] = {}
        self.outcomes: list[JsonObject] = []
        self.received: list[JsonObject] = []
        """Every event accepted from a client, in order."""
        self.thread_paginator: Paginator[SimThread] = Paginator(runtime)
        self.primary = self.create_thread(build_thread_agent(fields["agent"]), id=primary_id)
        self._publish_thread(self.primary)
        self._files = SessionFiles(file_store, runtime, self.id)
        for resource in fields["resources"]:
            if resource["type"] == "file":
                self._files.mount_file(resource)

    def __repr__(self) -> str:
        return f"<SimSession {self.id} {self.status}>"

    @property
    def history(self) -> list[JsonObject]:
        """The stored events of the primary thread."""
        return self.primary.history

    @property
    def uploads(self) -> dict[str, bytes]:
        """The content of each mounted file, by its path below `/mnt/session/uploads`."""
        return self._files.uploads

    @property
    def async_tools(self) -> bool:
        """Whether agents can continue while their calls are open."""
        return bool(self.fields["async_tools"]["type"] == "enabled")

    @property
    def is_over_budget(self) -> bool:
        """Whether the cost has reached the budget."""
        budget = self.fields["budget"]
        return bool(budget) and self.usage.cents >= int(budget["max_list_cost"]["amount"])

    @property
    def unfinished_outcome(self) -> JsonObject | None:
        """The outcome that has no final result yet, if any."""
        return self.outcomes[-1] if self.outcomes and self.outcomes[-1]["result"] in _UNFINISHED_RESULTS else None

    def set_driver(self, driver: Driver) -> None:
        """Replace the driver that reacts to client requests."""
        self.driver = driver

    def is_specified(self, agent: JsonObject, field: str) -> bool:
        """Whether this field of one of the session's agents restricts its script."""
        return field not in self.unspecified_fields.get(agent["id"], ())

    def emit(
        self,
        event: JsonObject,
        *,
        to: SimThread | Sequence[SimThread] | None = None,
        streamed: bool = True,
        listed: bool = True,
        listed_after: float | None = None,
    ) -> JsonObject:
        """Emit an event and return it.

        Calls, statuses and workflow runs are tracked from emitted events, so the server's rules apply to them.

        Args:
            event: The event. A missing `id` or `processed_at` is generated.
            to: The thread or threads to emit it on. Defaults to the primary thread.
            streamed: Whether to send it on open streams.
            listed: Whether to store it in the history.
            listed_after: Seconds until list requests return it. Overrides `Quirks.list_lag`.
        """
        runtime = self.runtime
        threads = [to] if isinstance(to, SimThread) else to or [self.primary]
        if event.get("type") in ("event_start", "event_delta"):
            for thread in threads:
                for stream in [stream for stream in thread.streams if stream.previews]:
                    stream.send(event)
            return event
        event = {"id": runtime.generate_id("sevt"), "processed_at": runtime.generate_timestamp(), **event}
        for thread in threads:
            if streamed:
                thread.broadcast_event(event)
            if listed:
                lag = runtime.quirks.list_lag and runtime.random.uniform(0, runtime.quirks.list_lag)
                thread.store_event(event, lag if listed_after is None else listed_after)
            self._track_event(event, thread)
        runtime.changed.notify_waiters()
        return event

    def add_output(self, name: str, content: str | bytes) -> None:
        """Write a file to the output directory. It is listed `Quirks.output_lag` after the session is idle.

        Args:
            name: The file's name. It is not validated, and need not be unique.
            content: The content. Text is encoded as UTF-8.
        """
        self._files.add_output(name, content.encode() if isinstance(content, str) else content)
        if self.status in ("idle", "terminated"):
            self._files.publish_outputs()

    def add_thread(self, name: str, *, run_id: str | None = None) -> SimThread:
        """Create a child thread and emit its `session.thread_created` on the primary thread.

        Args:
            name: The name of the thread's agent.
            run_id: The id of the workflow run that owns the thread.
        """
        return self.announce_thread(self.create_thread(build_inline_agent(name), run_id=run_id))

    def announce(self, thread: SimThread, status: str, **fields: object) -> None:
        """Emit `session.thread_status_<status>` on a thread and on the primary thread.

        Args:
            thread: The thread whose status changes.
            status: "running", "idle", "rescheduled" or "terminated".
            **fields: Other fields of the event, such as `stop_reason`.
        """
        thread_fields = {"session_thread_id": thread.id, "agent_name": thread.name}
        event = {"type": f"session.thread_status_{status}", **thread_fields, **fields}
        thread_event = self.emit(event, to=thread)
        if thread is not self.primary:
            self.emit(thread_event if self.runtime.quirks.status_copies_share_id else event)

    def echo(self, event: JsonObject) -> None:
        """Emit a client's event as processed.

        Args:
            event: An item of `received`.
        """
        quirks = self.runtime.quirks
        self.primary.dequeue_event(event)
        echo = {key: value for key, value in event.items() if key != "processed_at" or value}
        child = self.threads.get(event.get("session_thread_id") or "", self.primary)
        if child is self.primary:
            destination = "primary"
        elif event["type"] in ANSWER_TYPES:
            destination = quirks.child_answers_on
        else:
            destination = "both" if quirks.copy_interrupts else "primary"
        self.emit(echo, to=child if destination == "child" else self.primary)
        if destination == "both":
            self.emit(echo | {"id": echo["id"] and self.runtime.generate_id("sevt")}, to=child)

    def archive(self, *, silently: bool = False) -> None:
        """Archive the session regardless of its status.

        Args:
            silently: If true, `session.status_terminated` is neither streamed nor stored.
        """
        visibility = "none" if silently else self.runtime.quirks.archive_event
        self.fields["archived_at"] = self.fields["archived_at"] or self.runtime.generate_timestamp()
        self.driver.shut_down()
        event = {"type": "session.status_terminated"}
        self.emit(event, streamed=visibility != "none", listed=visibility == "stored")
        self.stored_status = "terminated"

    def delete(self, *, silently: bool = False) -> None:
        """Delete the session regardless of its status.

        Args:
            silently: If true, its streams stay open and receive no `session.deleted`.
        """
        self.deleted = True
        self._files.delete_files()
        self.driver.shut_down()
        self._set_status("terminated", None)
        for thread in () if silently else self.threads.values():
            self.emit({"type": "session.deleted"}, to=thread, listed=False)
            thread.end_streams()
        self.runtime.changed.notify_waiters()

    def serialize_object(self) -> JsonObject:
        """The session object, as the API returns it."""
        state = {"status": self.stored_status, "usage": self.usage.serialize_object(self.runtime), "stats": {}}
        return {
            "type": "session",
            "id": self.id,
            **self.fields,
            **state,
            "outcome_evaluations": self.outcomes,
        }

    def create_thread(self, agent: JsonObject, *, id: str | None = None, run_id: str | None = None) -> SimThread:
        """Create a thread without announcing or listing it.

        Args:
            agent: The thread's agent object.
            id: The thread id. Generated if None.
            run_id: The id of the workflow run that owns the thread.
        """
        parent_id = self.primary.id if self.threads else None
        thread = SimThread(self.runtime, self.id, id or self.runtime.generate_id("sthr"), agent, parent_id, run_id)
        self.threads[thread.id] = thread
        return thread

    def announce_thread(self, thread: SimThread) -> SimThread:
        """Emit a thread's `session.thread_created`."""
        thread_fields = {"session_thread_id": thread.id, "agent_name": thread.name}
        self.emit({"type": "session.thread_created", **thread_fields, "workflow_run_id": thread.run_id})
        return thread

    def abandon_call(self, call: SimCall) -> None:
        """Stop waiting for a call."""
        call.abandoned = True
        self._update_open_calls(call)

    def _publish_thread(self, thread: SimThread) -> None:
        if not thread.is_announced:
            thread.is_announced = True
            self.thread_paginator.add_item(parse_timestamp(thread.created_at), thread)

    def _resolve_subject_thread(self, event: JsonObject, emitting_thread: SimThread) -> SimThread:
        """Return the thread that the event's `session_thread_id` names, and create it if it is unknown."""
        thread_id = event.get("session_thread_id")
        if not thread_id or not isinstance(thread_id, str):
            return emitting_thread
        if thread_id in self.threads:
            return self.threads[thread_id]
        agent = build_inline_agent(str(event.get("agent_name", "unannounced")))
        return self.create_thread(agent, id=thread_id, run_id=event.get("workflow_run_id"))

    def _track_event(self, event: JsonObject, emitting_thread: SimThread) -> None:
        event_type = str(event.get("type"))
        if event_type in (BUILTIN_TOOL_USE, MCP_TOOL_USE, CUSTOM_TOOL_USE):
            self._track_call(event, emitting_thread)
        elif (call := self.calls.get(get_call_id(event) or "")) and event["processed_at"]:
            if event_type == CONFIRMATION_TYPE:
                call.confirmation = call.confirmation or event
            else:
                call.result = call.result or event
            self._update_open_calls(call)
        elif event_type in _SESSION_STATUSES:
            self._set_status(_SESSION_STATUSES[event_type], event.get("stop_reason"))
        elif event_type in THREAD_STATUSES:
            thread = self._resolve_subject_thread(event, emitting_thread)
            thread.status = THREAD_STATUSES[event_type]
            thread.stop_reason = event.get("stop_reason")
            thread.updated_at = self.runtime.generate_timestamp()
            self._abandon_calls_if_stopped(thread)
        elif event_type == "session.thread_created":
            self._publish_thread(self._resolve_subject_thread(event, emitting_thread))
        elif event_type == "workflow_run.created":
            self.open_runs[str(event.get("workflow_run_id"))] = None
        elif event_type == "workflow_run.status_ended":
            self.open_runs.pop(str(event.get("workflow_run_id")), None)
        elif event_type == "span.outcome_evaluation_end" and (outcome := self.unfinished_outcome):
            outcome |= {"iteration": event.get("iteration", 0), "explanation": event.get("explanation")}
            if event.get("result") == "needs_revision":
                outcome |= {"result": "running", "iteration": outcome["iteration"] + 1}
            else:
                outcome |= {"result": event.get("result"), "completed_at": event["processed_at"]}

    def _track_call(self, event: JsonObject, emitting_thread: SimThread) -> None:
        is_client_executed = event["type"] == CUSTOM_TOOL_USE or (
            event["type"] == BUILTIN_TOOL_USE and self.self_hosted
        )
        call = self.calls.setdefault(
            str(event["id"]), SimCall(event, self._resolve_subject_thread(event, emitting_thread), is_client_executed)
        )
        if emitting_thread is self.primary and call.reached_primary_at is None:
            call.reached_primary_at = self.runtime.get_time()
        self._update_open_calls(call)

    def _update_open_calls(self, call: SimCall) -> None:
        for open_calls in (self.open_calls, call.thread.open_calls):
            if call.open:
                open_calls[call.id] = call
            else:
                open_calls.pop(call.id, None)

    def _abandon_calls_if_stopped(self, owner: SimThread | SimSession) -> None:
        reason = owner.stop_reason.get("type") if isinstance(owner.stop_reason, dict) else None
        if owner.status == "terminated" or reason in ("end_turn", "refusal"):
            for call in list(owner.open_calls.values()):
                self.abandon_call(call)

    def _set_status(self, status: str, stop_reason: JsonObject | None) -> None:
        self.status = status
        self.stop_reason = stop_reason
        self._abandon_calls_if_stopped(self)
        if status in ("idle", "terminated"):
            self._files.publish_outputs()
        self.runtime.call_later(self.runtime.quirks.status_lag, partial(self._store_status, status))
        if status == "terminated":
            for thread in self.threads.values():
                thread.status = status
        elif status == "idle" and self.runtime.quirks.idle_ends_streams:
            self.primary.end_streams()

    def _store_status(self, status: str) -> None:
        if not self.fields["archived_at"]:
            self.stored_status = status
            self.fields["updated_at"] = self.runtime.generate_timestamp()
