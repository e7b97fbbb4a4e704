"""Reports a turn to observers, as the events that a session would send."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from attrs import asdict, evolve

from .. import events
from .._core.outcomes import Done, Failed, Outcome, Refused
from .._core.output_tracker import NO_OUTPUT_TEXT, Output, add_output, build_unsatisfied
from .._core.previews import PreviewTracker
from .._core.threads import Thread, ThreadChange, ThreadState
from .._dispatch.observers import Observers
from .._dispatch.runtime import Runtime
from .._handler_api.content import JsonObject
from .._http.bodies import encode_body
from .reply import DISCARDED_STOP_REASONS, FINAL_STOP_REASONS, TOKEN_COUNT_FIELDS, Reply

type Listener = Callable[[events.Event], None]

_SERVER_CALL_EVENTS: dict[str, type[events.Event]] = {
    "server_tool_use": events.AgentToolUse,
    "mcp_tool_use": events.AgentMCPToolUse,
}


class EventEmitter:
    def __init__(self, runtime: Runtime, observers: Observers, thread: Thread, listener: Listener | None) -> None:
        self._runtime = runtime
        self._observers = observers
        self._thread = thread
        self._listener = listener
        self._previews = PreviewTracker(lambda event_id: False)
        self._is_previewing = bool(listener or runtime.routes.preview_filters)
        self._previewed_message_id = ""
        self._request_event_id = ""
        self._messages: list[JsonObject] = []
        """The fields of each `AgentMessage` since the last outcome."""
        self.pending_user_content: list[JsonObject] | None = None
        """The caller's message, until the model begins to reply to it."""

    def emit_event(self, event_class: type[events.Event], fields: JsonObject) -> None:
        if self._listener or event_class in self._runtime.routes.observers:
            envelope = {
                "type": event_class.type,
                "id": f"evt_{secrets.token_hex(12)}",
                "processed_at": datetime.now(UTC),
            }
            self._dispatch_events(events.decode(encode_body(envelope | fields)))

    def set_thread_state(self, state: ThreadState, stop_reason: str | None = None) -> None:
        thread = self._thread
        previous_state = thread.state
        thread.state = state
        thread.stop_reason = stop_reason
        if state is not previous_state:
            thread.sort_key = (datetime.now(UTC), *thread.sort_key[1:])
            self._observers.enqueue_if_observed(ThreadChange(thread.id, previous_state, state, stop_reason), thread)

    def emit_request_start(self, message_id: str) -> None:
        if self.pending_user_content:
            self.emit_event(events.UserMessage, {"content": self.pending_user_content})
        self.pending_user_content = None
        self._request_event_id = f"request_{message_id}"
        self.emit_event(events.SpanModelRequestStart, {"id": self._request_event_id})

    def emit_text_delta(self, message_id: str, index: int, text: str) -> None:
        if not self._is_previewing:
            return
        if self._previewed_message_id != message_id:
            self._previewed_message_id = message_id
            self._dispatch_preview_frame(
                events.EventStart(event=events.Previewed(type=events.AgentMessage.type, id=message_id))
            )
        delta = events.Delta(index=index, content=events.Block(type="text", text=text))
        self._dispatch_preview_frame(events.EventDelta(event_id=message_id, delta=delta))

    def abandon_request(self) -> None:
        """End the last request with an error, and mark its previews as abandoned."""
        self._end_request({"is_error": True})

    def emit_reply(self, reply: Reply) -> None:
        if reply.stop_reason not in DISCARDED_STOP_REASONS:
            for block in reply.content:
                if block["type"] == "thinking":
                    self.emit_event(events.AgentThinking, {})
                elif event_class := _SERVER_CALL_EVENTS.get(block["type"]):
                    server_fields = {"mcp_server_name": block["server_name"]} if "server_name" in block else {}
                    self.emit_event(
                        event_class, block | server_fields | {"type": event_class.type, "evaluated_permission": "allow"}
                    )
            if text := reply.text:
                if self._is_previewing:
                    message = events.AgentMessage(id=reply.id, content=(events.Block(type="text", text=text),))
                    self._dispatch_events(*self._previews.apply_event(message))
                self.record_message(reply.id, reply.content)
                self.emit_event(events.AgentMessage, self._messages[-1])
        usage = {name: count for name, count in asdict(reply.usage).items() if name in TOKEN_COUNT_FIELDS}
        self._thread.meter.add_request(events.ModelUsage(**usage))
        self._end_request({"model_usage": usage, "is_error": False})

    def record_message(self, message_id: str, content: list[JsonObject]) -> None:
        """Add the text blocks of `content` to the next outcome's messages."""
        text_blocks = [block for block in content if block["type"] == "text"]
        self._messages.append({"id": message_id, "processed_at": datetime.now(UTC), "content": text_blocks})

    def finish_turn(self, reply: Reply, output: Output | None) -> None:
        usage = self._thread.usage
        details = reply.raw.get("stop_details") or {}
        outcome: Outcome
        if reply.stop_reason in FINAL_STOP_REASONS:
            outcome = Done(text=reply.text, usage=usage)
            if self._runtime.routes.output_tool:
                outcome = add_output(outcome, output) if output else build_unsatisfied(outcome, NO_OUTPUT_TEXT)
        elif reply.stop_reason == "refusal":
            outcome = Refused(usage=usage, category=details.get("category"), explanation=details.get("explanation"))
        else:
            outcome = Failed(text=reply.text, usage=usage, stop_reason=reply.stop_reason)
        self.emit_outcome(outcome, reply.stop_reason)

    def emit_outcome(self, outcome: Outcome, stop_reason: str) -> None:
        self.set_thread_state(ThreadState.REQUIRES_ACTION if self._thread.calls else ThreadState.IDLE, stop_reason)
        if type(outcome) in self._runtime.routes.observers:
            envelope = {"type": events.AgentMessage.type}
            messages: list[Any] = [events.decode(encode_body(envelope | fields)) for fields in self._messages]
            self._observers.enqueue_item(evolve(outcome, messages=tuple(messages)), self._thread)
        self._messages.clear()

    def _end_request(self, fields: JsonObject) -> None:
        self._dispatch_events(*self._previews.abandon_previews())
        if self._request_event_id:
            self.emit_event(events.SpanModelRequestEnd, {"model_request_start_id": self._request_event_id, **fields})
        self._previewed_message_id = ""
        self._request_event_id = ""

    def _dispatch_preview_frame(self, frame: events.Event) -> None:
        self._dispatch_events(*self._previews.apply_event(frame))
        self._observers.enqueue_if_observed(frame, self._thread)

    def _dispatch_events(self, *new_events: events.Event) -> None:
        for event in new_events:
            self._observers.enqueue_if_observed(event, self._thread)
            if self._listener:
                self._listener(event)
