"""Tracks the open calls and the action that each requires from a client."""

from collections import deque
from collections.abc import Container, Iterable
from datetime import datetime
from enum import Enum
from itertools import islice

import msgspec
from attrs import asdict, define, evolve, field

from .. import events
from .calls import Call
from .checkpoint_types import CallCheckpoint, CallTrackerCheckpoint
from .ordering import MIN_SORT_KEY, ReadPass, SortKey
from .threads import Thread, ThreadState, ThreadTracker

RECENT_CALL_COUNT = 100
"""The number of calls, apart from the open ones, that a checkpoint retains and that data loss detection samples."""


class RequiredAction(Enum):
    CONFIRMATION = "a confirmation"
    RESULT = "a result"
    # call.permission is None: the server may have denied the call, so wait until stop_reason.event_ids has its id.
    WAIT_FOR_IDLE = "an idle that lists it"


@define(eq=False)
class OpenCall:
    call: Call
    thread: Thread
    sort_key: SortKey
    is_from_history: bool
    """Whether it came from a listing, in which case another process may already have answered it."""
    is_unverified: bool
    """Whether it is a child's call whose answer may appear only in the child's own history."""
    answer_types: set[str] = field(factory=set)
    """The event types of the client answers that the server has echoed for it."""
    idle_count: int = 0
    """The number of idle events that have listed its id since it arrived."""


class KnownCall(msgspec.Struct, frozen=True, gc=False):
    """The data retained for every call, open or closed. A Struct for speed: one is built per tool use."""

    name: str
    full_name: str
    thread_id: str


class CallTracker:
    """Keys its data by call id, because an event that refers to a call can arrive before the call."""

    def __init__(self) -> None:
        self.open_calls: dict[str, OpenCall] = {}
        self._changed_ids: dict[str, None] = {}
        self.known_calls: dict[str, KnownCall] = {}
        self.is_error_by_id: dict[str, bool] = {}
        """Maps the id of each custom call that has a result and was not denied to the result's `is_error`."""
        self.awaited_ids: dict[Thread | None, tuple[str, ...]] = {}
        """The call ids in the latest status of each waiting thread. The key None is the session."""
        self.has_async_tools = False
        self._closed_ids: set[str] = set()
        self._allowed_at: dict[str, datetime | None] = {}
        self._denied_ids: set[str] = set()
        self._listed_ids: set[str] = set()
        self._external_ids: set[str] = set()
        self._unevaluated_calls: dict[str, tuple[Call, Thread, SortKey]] = {}
        """Built-in and MCP calls without a permission. Each requires a confirmation once an idle event lists it."""
        self._closed_before: dict[Thread, SortKey] = {}
        self._early_answer_ids: deque[str] = deque(maxlen=RECENT_CALL_COUNT)
        """The ids of the latest calls whose answer arrived before the call."""

    @property
    def has_changes(self) -> bool:
        return bool(self._changed_ids)

    def take_changed_ids(self) -> dict[str, None]:
        """Return the call_ids of the calls whose required action may have changed since the last call, in order."""
        changed_ids = self._changed_ids
        self._changed_ids = {}
        return changed_ids

    def get_required_action(self, open_call: OpenCall) -> RequiredAction:
        call = open_call.call
        if call.asks and call.id not in self._allowed_at:
            return RequiredAction.CONFIRMATION
        if call.permission is None and open_call.thread.is_primary and call.id not in self._listed_ids:
            return RequiredAction.WAIT_FOR_IDLE
        return RequiredAction.RESULT

    def is_closed(self, call_id: str) -> bool:
        return call_id in self._closed_ids

    def was_allowed(self, call_id: str) -> bool:
        return call_id in self._allowed_at

    def was_denied(self, call_id: str) -> bool:
        return call_id in self._denied_ids

    def is_referenced(self, call_id: str) -> bool:
        """Whether any event has referred to `call_id`, even if the call is not on the primary stream yet."""
        return call_id in self._listed_ids or call_id in self.known_calls

    def find_missing_ids(self, call_ids: Iterable[str]) -> list[str]:
        """Return the `call_ids` for which no call has arrived on the primary stream."""
        return [
            call_id
            for call_id in call_ids
            if not (call_id in self.open_calls or call_id in self._closed_ids or call_id in self._external_ids)
        ]

    def is_waiting_on_worker(self, call_ids: Iterable[str]) -> bool:
        """Whether an idle event's `call_ids` include an allowed built-in call, which a self-hosted worker runs."""
        return not self._external_ids.isdisjoint(call_ids)

    def record_call(self, call: Call, thread: Thread, sort_key: SortKey, *, is_live: bool) -> None:
        """Record a call from the primary stream. The server can reject an answer that is sent before that event."""
        if call.id in self._closed_ids or not call.id:
            return
        if call.kind != "custom" and call.permission is None:
            if call.id in self._listed_ids:
                call = evolve(call, permission="ask")
            else:
                self._unevaluated_calls[call.id] = call, thread, sort_key
        if self._is_turn_over(thread, sort_key) or call.permission == "deny":
            self.close_call(call.id)
        elif call.kind != "custom" and (not call.asks or call.id in self._allowed_at):
            self.mark_external(call.id)
        else:
            # The primary stream's copy of a child's call can arrive after the event that ended the child's turn.
            is_trailing = thread in self._closed_before and self._closed_before[thread] >= thread.sort_key
            is_unverified = not thread.is_primary and (is_trailing or not is_live)
            self._add_open_call(OpenCall(call, thread, sort_key, not is_live, is_unverified))

    def record_denial(self, call_id: str) -> None:
        """Record a denial. Any result of a denied call is written by the server, whatever its event type."""
        self._denied_ids.add(call_id)
        self.is_error_by_id.pop(call_id, None)

    def record_answer(self, event: events.Answer) -> None:
        call_id = event.call_id
        if call_id not in self.known_calls and call_id not in self._early_answer_ids:
            self._early_answer_ids.append(call_id)
        if call_id in self.open_calls and isinstance(event, events.ClientEvent):
            self.open_calls[call_id].answer_types.add(event.type)
        if type(event) is not events.UserToolConfirmation:
            if type(event) is events.UserCustomToolResult and call_id not in self._denied_ids:
                self.is_error_by_id.setdefault(call_id, bool(event.is_error))
            self.close_call(call_id)
        elif call_id in self._closed_ids or (call_id in self._allowed_at and not self._is_earlier_denial(event)):
            pass  # only the earliest confirmation applies
        elif event.result != "allow":
            self.record_denial(call_id)
            self.close_call(call_id)
        else:
            self._allowed_at[call_id] = event.processed_at
            if open_call := self.open_calls.get(call_id):
                self._changed_ids[call_id] = None
                if open_call.call.kind != "custom":
                    self.mark_external(call_id)

    def record_awaited_ids(self, thread: Thread | None, call_ids: tuple[str, ...], *, is_latest: bool) -> None:
        """Record the `call_ids` of a status event of `thread`, or of the session if None. Only an idle has any."""
        if is_latest and call_ids:
            self.awaited_ids[thread] = call_ids
        elif is_latest:
            self.awaited_ids.pop(thread, None)
        for call_id in call_ids:
            if open_call := self.open_calls.get(call_id):
                open_call.idle_count += 1
                self._changed_ids[call_id] = None
            if call_id not in self._closed_ids:
                self._listed_ids.add(call_id)
            if unevaluated := self._unevaluated_calls.pop(call_id, None):
                self._external_ids.discard(call_id)
                self.record_call(*unevaluated, is_live=False)  # another process may have received this idle event first

    def should_close_calls(self, stop_reason: str) -> bool:
        """Whether an idle event with `stop_reason` closes the thread's open calls."""
        if self.has_async_tools and stop_reason in ("budget_reached", "refusal"):
            return False  # with async tools, the scripts that made the calls keep running
        return stop_reason not in ("requires_action", "retries_exhausted")

    def close_thread_calls(self, thread: Thread, sort_key: SortKey, read_pass: ReadPass | None = None) -> None:
        """Close the calls that `thread` made before `sort_key`, including those that arrive later."""
        if read_pass and read_pass.is_reordering:
            return
        self._closed_before[thread] = max(sort_key, self._closed_before.get(thread, MIN_SORT_KEY))
        if thread.ended:
            self.awaited_ids.pop(thread, None)
        for call_id in list(thread.calls):
            call_sort_key = self.open_calls[call_id].sort_key
            # If the timestamps are equal, only the order within the listing shows which event came first.
            is_order_unknown = (
                call_sort_key[0] == sort_key[0]
                and read_pass
                and not (read_pass.is_live or call_id in read_pass.seen_open_call_ids)
            )
            if call_sort_key < sort_key and not is_order_unknown:
                self.close_call(call_id)

    def verify_calls(self, thread: Thread, history: Iterable[events.Event], call_ids: Iterable[str]) -> None:
        """Verify a child's calls against its own `history`, which was requested while `call_ids` were open."""
        turn_call_ids: list[str] = []
        found_ids = set()
        for event in history:
            if isinstance(event, events.ToolUse):
                turn_call_ids.append(event.id)
                found_ids.add(event.id)
            elif isinstance(event, events.Answer):
                self.record_answer(event)
            elif isinstance(event, events.SessionThreadStatusTerminated) or (
                isinstance(event, events.SessionThreadStatusIdle) and self.should_close_calls(event.stop_reason.type)
            ):
                while turn_call_ids:
                    self.close_call(turn_call_ids.pop())
        for call_id in call_ids:
            if thread.ended and call_id not in found_ids:
                self.close_call(call_id)
            elif open_call := self.open_calls.get(call_id):
                open_call.is_unverified = False

    def close_call(self, call_id: str) -> None:
        self._closed_ids.add(call_id)
        self._listed_ids.discard(call_id)
        self._unevaluated_calls.pop(call_id, None)
        self._external_ids.discard(call_id)
        self._remove_open_call(call_id)

    def mark_external(self, call_id: str) -> None:
        """Record that the server or a self-hosted worker runs the call, so it requires no client action."""
        if call_id not in self._closed_ids:
            self._external_ids.add(call_id)
            self._remove_open_call(call_id)

    def evict_calls(self, retained_event_ids: Container[str]) -> None:
        """Forget the calls whose events the deduplicator has evicted, unless they are open or awaited."""
        awaited_ids = {call_id for call_ids in self.awaited_ids.values() for call_id in call_ids}
        evicted_ids = {
            call_id
            for call_id in self.known_calls
            if not (call_id in retained_event_ids or call_id in self.open_calls or call_id in awaited_ids)
        }
        for id_set in (self._closed_ids, self._denied_ids, self._listed_ids, self._external_ids):
            id_set -= evicted_ids
        for mapping in (self.known_calls, self.is_error_by_id, self._allowed_at, self._unevaluated_calls):
            for call_id in evicted_ids:
                mapping.pop(call_id, None)

    def export_checkpoint(self, tool_names: Container[str]) -> CallTrackerCheckpoint:
        """Export the open and awaited calls, the most recent calls, and the most recent calls to `tool_names`."""
        unevaluated_calls = [
            (call, thread, sort_key)
            for call, thread, sort_key in self._unevaluated_calls.values()
            if not self._is_turn_over(thread, sort_key)
        ]
        retained_ids = self._select_retained_ids(tool_names) | {call.id for call, _, _ in unevaluated_calls}
        return CallTrackerCheckpoint(
            open_calls=[_export_call(entry.call, entry.thread, entry.sort_key) for entry in self.open_calls.values()],
            unevaluated_calls=[_export_call(*unevaluated) for unevaluated in unevaluated_calls],
            known_calls={
                call_id: (call.name, call.full_name, call.thread_id)
                for call_id, call in self.known_calls.items()
                if call_id in retained_ids
            },
            is_error_by_id=_select_entries(self.is_error_by_id, retained_ids),
            awaited_ids=[
                (_export_thread_id(thread) if thread else None, ids) for thread, ids in self.awaited_ids.items()
            ],
            early_answer_ids=list(self._early_answer_ids),
            has_async_tools=self.has_async_tools,
            closed_ids=self._closed_ids & retained_ids,
            allowed_at=_select_entries(self._allowed_at, retained_ids),
            denied_ids=self._denied_ids & retained_ids,
            listed_ids=self._listed_ids & retained_ids,
            external_ids=self._external_ids & retained_ids,
            closed_before={_export_thread_id(thread): key for thread, key in self._closed_before.items()},
        )

    def restore_checkpoint(self, checkpoint: CallTrackerCheckpoint, threads: ThreadTracker) -> None:
        """Restore the calls. Open calls count as found in the history: another process may have answered them."""
        self.known_calls = {call_id: KnownCall(*fields) for call_id, fields in checkpoint.known_calls.items()}
        self.is_error_by_id = dict(checkpoint.is_error_by_id)
        self.awaited_ids = {
            None if thread_id is None else threads.get_thread(thread_id): ids
            for thread_id, ids in checkpoint.awaited_ids
        }
        self._early_answer_ids += checkpoint.early_answer_ids
        self.has_async_tools = checkpoint.has_async_tools
        self._closed_ids = set(checkpoint.closed_ids)
        self._allowed_at = dict(checkpoint.allowed_at)
        self._denied_ids = set(checkpoint.denied_ids)
        self._listed_ids = set(checkpoint.listed_ids)
        self._external_ids = set(checkpoint.external_ids)
        self._closed_before = {
            threads.get_thread(thread_id): key for thread_id, key in checkpoint.closed_before.items()
        }
        for entry in checkpoint.unevaluated_calls:
            call = Call(**entry.call_fields)
            self._unevaluated_calls[call.id] = call, threads.get_thread(entry.thread_id), entry.sort_key
        for entry in checkpoint.open_calls:
            call = Call(**entry.call_fields)
            thread = threads.get_thread(entry.thread_id)
            self._add_open_call(
                OpenCall(call, thread, entry.sort_key, is_from_history=True, is_unverified=not thread.is_primary)
            )

    def _select_retained_ids(self, tool_names: Container[str]) -> set[str]:
        count = RECENT_CALL_COUNT + len(self.open_calls)
        tool_call_ids = (call_id for call_id, call in reversed(self.known_calls.items()) if call.name in tool_names)
        external_ids = (call_id for call_id in reversed(self.known_calls) if call_id in self._external_ids)
        return {
            *self.open_calls,
            *self._early_answer_ids,
            *(call_id for call_ids in self.awaited_ids.values() for call_id in call_ids),
            *islice(reversed(self.known_calls), count),
            *islice(tool_call_ids, count),
            *islice(external_ids, min(count, len(self._external_ids))),
        }

    def _is_turn_over(self, thread: Thread, sort_key: SortKey) -> bool:
        return thread.state is ThreadState.ARCHIVED or sort_key < self._closed_before.get(thread, MIN_SORT_KEY)

    def _add_open_call(self, open_call: OpenCall) -> None:
        call = open_call.call
        self.open_calls[call.id] = open_call
        open_call.thread.calls[call.id] = call
        self._changed_ids[call.id] = None

    def _is_earlier_denial(self, event: events.UserToolConfirmation) -> bool:
        allowed_at = self._allowed_at[event.call_id]
        return (
            event.result != "allow"
            and event.processed_at is not None
            and (not allowed_at or event.processed_at < allowed_at)
        )

    def _remove_open_call(self, call_id: str) -> None:
        if open_call := self.open_calls.pop(call_id, None):
            del open_call.thread.calls[call_id]
            self._changed_ids[call_id] = None


def _export_thread_id(thread: Thread) -> str:
    return "" if thread.is_primary else thread.id


def _export_call(call: Call, thread: Thread, sort_key: SortKey) -> CallCheckpoint:
    return CallCheckpoint(asdict(call, recurse=False), _export_thread_id(thread), sort_key)


def _select_entries[T](values_by_id: dict[str, T], call_ids: set[str]) -> dict[str, T]:
    return {call_id: values_by_id[call_id] for call_id in call_ids if call_id in values_by_id}
