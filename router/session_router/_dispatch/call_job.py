"""The state of the work on one open call, and the queue that orders a thread's tools."""

import bisect
import copy
from operator import attrgetter
from typing import Any

import anyio
from attrs import define, field

from .._core.calls import Call
from .._core.threads import Thread
from .._handler_api.deferrals import DeferralStatus
from .._handler_api.reports import Answered
from .._handler_api.suspension import Suspension
from .._store.records import RecordKey
from .input_change import InputChange
from .saved_escalation import SavedEscalation


@define(eq=False, kw_only=True)
class CallJob:
    """The work on one open call of a session or a conversation, up to its next answer."""

    call: Call
    thread: Thread
    tool_queue: ToolQueue | None = None
    cancel_scope: anyio.CancelScope = field(factory=anyio.CancelScope)
    wait_reason: str = "its turn"
    is_committed: bool = False
    """Whether the tool has started or the answer is known, so that a shutdown lets the job finish."""
    is_unanswered: bool = False
    """Whether an approver or tool of this router has received the call, and no answer has been reported."""
    is_tool_started: bool = False
    decided_by: str = "tool"
    report: Answered | None = None
    """The report of the answer, until its delivery status is reported."""
    escalation: SavedEscalation | None = None
    """The call's escalation, from this job or from before the session was parked."""
    suspension: Suspension | None = None
    """The wake keys of the escalation handler while it runs, or of the deferral."""
    deferred_key: RecordKey | None = None
    """The record of the call's deferral, once it is known to have one."""
    deferral_status: DeferralStatus | None = None
    message_index: int = 0
    """The index of the last message in a service's queue when the job started."""
    change: InputChange | None = None
    """The change to the call's input, once this job has saved or read it."""

    @property
    def effective_call(self) -> Call:
        """The call with the input that its tool receives."""
        return self.change.apply_to_call(self.call) if self.change else self.call

    @property
    def updated_input(self) -> dict[str, Any] | None:
        """A copy of the changed input, for a handler."""
        return copy.deepcopy(self.change.input) if self.change else None

    @property
    def requires_confirmation(self) -> bool:
        """Whether the job's decision is sent to the server, where it outlives the store."""
        return False

    @property
    def sort_key(self) -> Any:
        """The key that orders the job in its `ToolQueue`."""
        raise NotImplementedError

    def cancel_unless_committed(self) -> None:
        if not self.is_committed:
            self.cancel_scope.cancel()

    def leave_tool_queue(self) -> None:
        if self.tool_queue:
            self.tool_queue.remove_job(self)


class ToolQueue:
    """Runs the tools of one thread or reply one at a time, in the order of their calls, as the SDK does."""

    def __init__(self, scope_name: str = "thread") -> None:
        self.scope_name = scope_name
        """What the queued calls belong to, for logs."""
        self._waiting_jobs: list[CallJob] = []
        self._wakeup_events: dict[CallJob, anyio.Event] = {}
        self._running_job: CallJob | None = None

    def add_job(self, job: CallJob) -> None:
        if job not in self._waiting_jobs:
            bisect.insort(self._waiting_jobs, job, key=attrgetter("sort_key"))

    async def wait_until_first(self, job: CallJob) -> None:
        self.add_job(job)
        while self._running_job or self._waiting_jobs[0] is not job:
            self._wakeup_events[job] = anyio.Event()
            await self._wakeup_events[job].wait()
        self._running_job = self._waiting_jobs.pop(0)

    def remove_job(self, job: CallJob) -> None:
        self._wakeup_events.pop(job, None)
        if self._running_job is job:
            self._running_job = None
        elif job in self._waiting_jobs:
            self._waiting_jobs.remove(job)
        if self._waiting_jobs and (wakeup_event := self._wakeup_events.get(self._waiting_jobs[0])):
            wakeup_event.set()
