"""The state of the work on one open call of a session, up to its next answer."""

from collections.abc import Callable

from attrs import Factory, define, field

from .._core.call_tracker import OpenCall, RequiredAction
from .._core.calls import Call
from .._core.ordering import SortKey
from .._core.threads import Thread
from .._dispatch.call_job import CallJob


@define(eq=False)
class SessionCallJob(CallJob):
    open_call: OpenCall
    required_action: RequiredAction
    call: Call = field(init=False, default=Factory(lambda job: job.open_call.call, takes_self=True))
    thread: Thread = field(init=False, default=Factory(lambda job: job.open_call.thread, takes_self=True))
    may_be_deferred: bool = False
    """Whether an earlier attachment may have deferred the call. False once that is ruled out or has ended."""
    is_posted: bool = False
    is_accepted: bool = False
    has_ended: bool = False
    """Whether the job was cancelled or its task has ended."""
    has_task_exited: bool = False
    """Whether the job's task has ended and released its claims."""
    manual_answer_error: Exception | None = None
    """The reason that the answer passed to `Session.answer` was not delivered as given."""
    end_wait: Callable[[], None] | None = None
    """Set while the job waits for a POST or for its echo."""

    def end_task(self) -> None:
        self.has_ended = True
        if self.end_wait:
            self.end_wait()  # the usual end of a job, at a fraction of the cost of a cancellation
        else:
            self.cancel_scope.cancel()

    @property
    def requires_confirmation(self) -> bool:
        return self.required_action is RequiredAction.CONFIRMATION

    @property
    def sort_key(self) -> SortKey:
        return self.open_call.sort_key
