"""The state machine of each thread."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from types import MappingProxyType
from typing import Any

import msgspec
from attrs import define, field, frozen

from .. import events
from ..events._decoding import convert_object
from .calls import Call
from .checkpoint_types import ThreadCheckpoint
from .ordering import MIN_SORT_KEY, SortKey
from .usage import Usage, UsageMeter

_ADVISOR_AGENT_NAME = "anthropic.advisor"


class ThreadState(StrEnum):
    """The state of a thread. `REQUIRES_ACTION` means that it is idle until a client answers its calls."""

    RUNNING = "running"
    RESCHEDULING = "rescheduling"
    IDLE = "idle"
    REQUIRES_ACTION = "requires_action"
    TERMINATED = "terminated"
    ARCHIVED = "archived"


TRANSITIONS: Mapping[ThreadState, set[ThreadState]] = {
    ThreadState.IDLE: {ThreadState.RUNNING, ThreadState.TERMINATED, ThreadState.ARCHIVED},
    ThreadState.RUNNING: {
        ThreadState.RESCHEDULING,
        ThreadState.IDLE,
        ThreadState.REQUIRES_ACTION,
        ThreadState.TERMINATED,
        ThreadState.ARCHIVED,
    },
    ThreadState.RESCHEDULING: {ThreadState.RUNNING, ThreadState.IDLE, ThreadState.TERMINATED, ThreadState.ARCHIVED},
    ThreadState.REQUIRES_ACTION: {ThreadState.RUNNING, ThreadState.IDLE, ThreadState.TERMINATED, ThreadState.ARCHIVED},
    ThreadState.TERMINATED: {ThreadState.ARCHIVED},
    ThreadState.ARCHIVED: set(),
}
_WORKING_STATES = (ThreadState.RUNNING, ThreadState.RESCHEDULING)
_ENDED_STATES = (ThreadState.TERMINATED, ThreadState.ARCHIVED)
_STATE_BY_EVENT_TYPE = {
    events.SessionThreadStatusRunning.type: ThreadState.RUNNING,
    events.SessionThreadStatusRescheduled.type: ThreadState.RESCHEDULING,
    events.SessionThreadStatusIdle.type: ThreadState.IDLE,
    events.SessionThreadStatusTerminated.type: ThreadState.TERMINATED,
}


@define(eq=False)
class Thread:
    """A live, read-only view of one thread. Only the router updates it."""

    id: str
    """The thread's id. Empty for the primary thread until an event or a listing identifies it."""
    is_primary: bool = False
    """Whether it is the session's primary thread."""
    agent_name: str | None = None
    """The name of its agent, if known. Names are not unique."""
    parent_id: str | None = None
    """The id of its parent thread, or None for the primary thread."""
    run_id: str | None = None
    """The id of its workflow run, if any."""
    state: ThreadState = ThreadState.IDLE
    """Its current state."""
    stop_reason: str | None = None
    """The stop reason of its last idle event, or None while it is working."""
    calls: dict[str, Call] = field(factory=dict, repr=False)
    """Its open calls that require a client's answer, by id."""
    last_message: events.AgentMessage | None = field(default=None, repr=False)
    meter: UsageMeter = field(factory=UsageMeter, repr=False)
    sort_key: SortKey = field(default=MIN_SORT_KEY, repr=False)
    # Its status events appear on both the primary stream and its own, so the counts show whether its own is behind.
    primary_stream_status_count: int = field(default=0, repr=False)
    own_stream_status_count: int = field(default=0, repr=False)
    has_ended_on_own_stream: bool = field(default=False, repr=False)
    announced: bool = field(default=False, repr=False)
    """Whether its agent and run are known. A grader's thread is never announced."""

    @property
    def open_calls(self) -> tuple[Call, ...]:
        """Its calls that still wait for a client, oldest first."""
        return tuple(self.calls.values())

    @property
    def usage(self) -> Usage:
        """Its usage: live for the primary and followed threads, otherwise as of the last outcome or `refresh()`."""
        return self.meter.get_usage()

    @property
    def since(self) -> datetime:
        """The server time at which it entered its current state."""
        return self.sort_key[0]

    @property
    def is_advisor(self) -> bool:
        """Whether it is a consultation of the advisor."""
        return self.agent_name == _ADVISOR_AGENT_NAME

    @property
    def working(self) -> bool:
        """Whether it is running or rescheduling."""
        return self.state in _WORKING_STATES

    @property
    def ended(self) -> bool:
        """Whether it is terminated or archived."""
        return self.state in _ENDED_STATES


@frozen
class ThreadChange:
    """A thread's transition from one state to another."""

    thread_id: str
    """The thread's id."""
    old: ThreadState
    """The state before the transition."""
    new: ThreadState
    """The state after the transition."""
    stop_reason: str | None = None
    """The stop reason, if the thread became idle."""

    @property
    def expected(self) -> bool:
        """Whether the state diagram includes this transition. An unexpected transition is still applied."""
        return self.new in TRANSITIONS[self.old]


class ThreadTransition(msgspec.Struct, frozen=True):
    thread: Thread
    old_state: ThreadState
    new_state: ThreadState
    stop_reason: str | None


class ThreadTracker:
    """All threads of a session."""

    def __init__(self) -> None:
        self.primary = Thread("", is_primary=True, announced=True)  # the session object omits its id
        self._by_id: dict[str, Thread] = {}
        self.by_id: Mapping[str, Thread] = MappingProxyType(self._by_id)
        self.by_run_id: dict[str, dict[Thread, None]] = {}
        self._transitions: list[ThreadTransition] = []
        self._updated: list[Thread] = []

    @property
    def has_updates(self) -> bool:
        return bool(self._updated)

    def take_transitions(self) -> list[ThreadTransition]:
        """Return the state transitions since the last call, in order."""
        transitions = self._transitions
        self._transitions = []
        return transitions

    def take_updated_threads(self) -> list[Thread]:
        """Return the threads that were created or received a status since the last call."""
        updated = self._updated
        self._updated = []
        return updated

    def get_thread(self, thread_id: str | None) -> Thread:
        """Return the thread with `thread_id`, or the primary if empty. Unknown ids, such as a grader's, are added."""
        if not thread_id:
            return self.primary
        thread = self._by_id.get(thread_id)
        if thread is None:
            thread = Thread(thread_id, parent_id=self.primary.id or None)
            self._by_id[thread_id] = thread
            self._updated.append(thread)
        return thread

    def get_status_thread(self, event: events.ThreadStatus) -> Thread:
        """Return the thread of `event`. The first thread status in a complete history is the primary's."""
        if not self._by_id:
            self._set_primary_id(event.session_thread_id)
        return self.get_thread(event.session_thread_id)

    def record_creation(self, event: events.SessionThreadCreated) -> None:
        thread = self.get_thread(event.session_thread_id)
        thread.agent_name = event.agent_name or thread.agent_name
        self._assign_run(thread, event.workflow_run_id)
        thread.announced = True
        self._updated.append(thread)

    def record_status(self, thread: Thread, event: events.ThreadStatus, sort_key: SortKey) -> None:
        thread.agent_name = event.agent_name or thread.agent_name
        stop_reason = event.stop_reason.type if isinstance(event, events.SessionThreadStatusIdle) else None
        self.set_state(thread, _STATE_BY_EVENT_TYPE[event.type], sort_key, stop_reason)

    def record_listing(self, thread_objects: Iterable[dict[str, Any]]) -> list[Thread]:
        """Record the fields that only a thread listing provides, and return the archived threads."""
        archived = []
        for thread_object in sorted(
            thread_objects, key=lambda thread_object: bool(thread_object.get("parent_thread_id"))
        ):
            if not thread_object.get("parent_thread_id") and not self.primary.id:
                self._set_primary_id(thread_object["id"])
            thread = self.get_thread(thread_object["id"])
            agent = thread_object.get("agent") or {}
            name = _ADVISOR_AGENT_NAME if agent.get("type") == "advisor" else agent.get("name")
            thread.agent_name = thread.agent_name or name
            thread.parent_id = thread_object.get("parent_thread_id") or thread.parent_id
            self._assign_run(thread, thread_object.get("workflow_run_id"))
            thread.announced = True
            thread.meter.record_totals(convert_object(thread_object.get("usage"), events.UsageSnapshot))
            if thread_object.get("archived_at"):
                archived.append(thread)
        return archived

    def set_state(self, thread: Thread, state: ThreadState, sort_key: SortKey, stop_reason: str | None = None) -> None:
        """Apply the latest status. Only `ARCHIVED` is final: late input can restart a terminated thread."""
        self._updated.append(thread)
        if thread.state is ThreadState.ARCHIVED or sort_key < thread.sort_key:
            return
        if stop_reason == "requires_action":
            state = ThreadState.REQUIRES_ACTION
        old_state = thread.state
        thread.state = state
        thread.sort_key = sort_key
        if state not in _ENDED_STATES:
            thread.stop_reason = stop_reason
        if state is not old_state:
            self._transitions.append(ThreadTransition(thread, old_state, state, stop_reason))

    def export_checkpoint(self) -> list[ThreadCheckpoint]:
        return [
            ThreadCheckpoint(
                thread.id,
                thread.is_primary,
                thread.agent_name,
                thread.parent_id,
                thread.run_id,
                thread.state.value,
                thread.stop_reason,
                thread.meter.export_checkpoint(),
                thread.sort_key,
                thread.primary_stream_status_count,
                thread.own_stream_status_count,
                thread.has_ended_on_own_stream,
                thread.announced,
            )
            for thread in dict.fromkeys([*self._by_id.values(), self.primary])
        ]

    def restore_checkpoint(self, checkpoints: list[ThreadCheckpoint]) -> None:
        for checkpoint in checkpoints:
            thread = self.primary if checkpoint.is_primary else Thread(checkpoint.id)
            thread.id = checkpoint.id
            thread.agent_name = checkpoint.agent_name
            thread.parent_id = checkpoint.parent_id
            thread.state = ThreadState(checkpoint.state)
            thread.stop_reason = checkpoint.stop_reason
            thread.meter = UsageMeter.from_checkpoint(checkpoint.usage)
            thread.sort_key = checkpoint.sort_key
            thread.primary_stream_status_count = checkpoint.primary_stream_status_count
            thread.own_stream_status_count = checkpoint.own_stream_status_count
            thread.has_ended_on_own_stream = checkpoint.has_ended_on_own_stream
            thread.announced = checkpoint.is_announced
            self._assign_run(thread, checkpoint.run_id)
            if thread.id:
                self._by_id[thread.id] = thread

    def _assign_run(self, thread: Thread, run_id: str | None) -> None:
        if run_id:
            thread.run_id = run_id
            self.by_run_id.setdefault(run_id, {})[thread] = None

    def _set_primary_id(self, thread_id: str) -> None:
        # Status events that arrived before the primary's id was known were applied to a placeholder thread.
        if placeholder := self._by_id.get(thread_id):
            self.primary.agent_name = placeholder.agent_name
            self.primary.state = placeholder.state
            self.primary.sort_key = placeholder.sort_key
            self.primary.stop_reason = placeholder.stop_reason
        self.primary.id = thread_id
        self._by_id[thread_id] = self.primary
