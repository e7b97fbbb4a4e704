"""Maintains exactly one job for each open call that requires an answer."""

import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from ..._core.call_tracker import RequiredAction
from ..._core.threads import Thread
from ..._dispatch.call_job import ToolQueue
from ..._dispatch.call_pipeline import CallPipeline
from ..._dispatch.call_records import CallRecordStore
from ..._dispatch.observers import Observers
from ..._tracing import use_context
from ..consumer.primary_reader import PrimaryReader
from ..protocols import SessionOwner
from ..runtime import SessionRuntime
from ..session_call_job import SessionCallJob
from .call_responder import CallResponder
from .call_verifier import CallVerifier
from .closed_calls import ClosedCallDetector


class CallReconciler:
    def __init__(
        self,
        runtime: SessionRuntime,
        call_records: CallRecordStore,
        observers: Observers,
        reader: PrimaryReader,
        owner: SessionOwner | None,
    ) -> None:
        self._observers = observers
        self._runtime = runtime
        self._call_tracker = runtime.state.calls
        self._call_records = call_records
        self._owner = owner
        self.verifier = CallVerifier(runtime, reader.relist_since, self.reconcile_calls)
        self._pipeline = CallPipeline(
            runtime, call_records, observers, verify_thread=self.verifier.verify_calls, deny_unhandled=False
        )
        self.responder = CallResponder(runtime, call_records, self._pipeline, self.verifier, reader, owner)
        self.unhandled_calls = self.responder.unhandled_calls
        self.executor = self._pipeline.executor
        self.deferrals = self._pipeline.deferrals
        self.closed_calls = ClosedCallDetector(runtime, observers.closures)
        self._tool_queues: dict[Thread, ToolQueue] = defaultdict(ToolQueue)
        self._postponed_ids: dict[str, None] = {}
        self.jobs: dict[str, SessionCallJob] = {}

    def start_routing(self) -> None:
        """Start jobs for the open calls. The history must have been listed."""
        self.responder.start_routing()
        self.reconcile_calls()

    def stop_routing(self) -> None:
        """Start no new job, and cancel the uncommitted ones. No pending call is denied."""
        self.responder.is_active = False
        for job in self.jobs.values():
            job.cancel_unless_committed()

    @property
    def is_flushed(self) -> bool:
        """Whether the server has accepted every committed answer, and no business key is claimed."""
        has_unsent_answers = any(
            job.is_committed and not (job.is_accepted or job.has_ended) for job in self.jobs.values()
        )
        return not (has_unsent_answers or self.executor.has_business_claims)

    @property
    def has_running_tools(self) -> bool:
        """Whether a tool is running or saving its result, and its call still requires that result."""
        return self.executor.is_busy and not self.is_flushed

    def get_wake_times(self) -> dict[str, float]:
        """Return the time at which each wake key is due. Empty unless every open call's handler is suspended."""
        wake_times: dict[str, float] = {}
        for call_id in reversed(self._call_tracker.open_calls):  # the newest is the least likely to be suspended
            job = self.jobs.get(call_id)
            if not (job and job.suspension and (job_wake_times := job.suspension.wake_times)):
                return {}
            for key, wake_time in job_wake_times.items():
                wake_times[key] = min(wake_time, wake_times.get(key, wake_time))
        return wake_times

    async def save_escalations(self) -> None:
        for job in list(self.jobs.values()):
            await self._pipeline.save_escalation(job)

    def report_pending_answers(self) -> None:
        """Report the delivery status of in-flight answers to observers, before the attachment closes."""
        for job in self.jobs.values():
            self.responder.report_delivery(job)
            if job.is_tool_started and not job.deferred_key:  # any other call stays open for the next attach
                self._observers.audit.record_unanswered(job)

    def report_accepted_answers(self) -> None:
        """Report the delivery of the answers that the server has accepted, without waiting for their echoes."""
        for job in self.jobs.values():
            if job.is_accepted:
                self.responder.report_delivery(job)

    def abandon_tool_threads(self) -> None:
        self.executor.abandon_threads()

    def reconcile_calls(self) -> None:
        """Start, replace or cancel the job of each call that changed."""
        call_tracker = self._call_tracker
        changed_ids = call_tracker.take_changed_ids()
        is_listing_partial = self._runtime.state.deduplicator.has_unfinished_listing
        if self._postponed_ids and self.responder.is_active and not is_listing_partial:
            changed_ids = self._postponed_ids | changed_ids
            self._postponed_ids = {}
        for call_id in changed_ids:
            entry = call_tracker.open_calls.get(call_id)
            job = self.jobs.get(call_id)
            required_action = call_tracker.get_required_action(entry) if entry else None
            if required_action is RequiredAction.WAIT_FOR_IDLE or (job and job.required_action is required_action):
                continue
            if job:
                self.cancel_job(job)
                self._observers.audit.record_unanswered(job)
            if entry is None or required_action is None:
                self._postponed_ids.pop(call_id, None)
                # A late answer to a deferred call must be refused, so its deferral is cancelled without delay.
                self._call_records.mark_closed(call_id, is_urgent=bool(job and job.deferral_status == "pending"))
                self.closed_calls.close_call(call_id)
            elif not self.responder.is_active or (
                is_listing_partial and (entry.is_from_history or call_tracker.was_allowed(call_id))
            ):
                self._postponed_ids[call_id] = None  # the next page of the listing may contain its answer
            else:
                job = SessionCallJob(
                    entry, required_action, cancel_scope=self._runtime.loop_backend.create_cancel_scope()
                )
                job.may_be_deferred = entry.is_from_history and required_action is RequiredAction.RESULT
                job.message_index = self._owner.last_message_index if self._owner else 0
                self.start_job(job, self.responder.answer_with_handlers)
        self._runtime.on_progress()

    def start_job(self, job: SessionCallJob, answer_call: Callable[[SessionCallJob], Awaitable[None]]) -> None:
        entry = job.open_call
        self.jobs[entry.call.id] = job
        if job.required_action is RequiredAction.RESULT and not self._call_tracker.has_async_tools:
            job.tool_queue = self._tool_queues[entry.thread]
            job.tool_queue.add_job(job)  # before spawning, because tasks may start in any order
        self._runtime.spawn_scoped_task(partial(self._run_job, job, answer_call), job.cancel_scope)

    def cancel_job(self, job: SessionCallJob) -> None:
        job.end_task()
        self.deferrals.discard_job(job)
        self.responder.report_delivery(job)
        del self.jobs[job.call.id]
        self.unhandled_calls.pop(job.call.id, None)

    def postpone_job(self, job: SessionCallJob) -> None:
        """Cancel `job`. Its call gets a new one when routing starts."""
        self.cancel_job(job)
        self._postponed_ids[job.call.id] = None

    async def _run_job(self, job: SessionCallJob, answer_call: Callable[[SessionCallJob], Awaitable[None]]) -> None:
        self._runtime.enter_handlers()
        instrumentation = self._runtime.instrumentation
        try:
            with (
                use_context(self._runtime.trace_parent),
                instrumentation.trace_job(job) if instrumentation else contextlib.nullcontext(),
                job.cancel_scope,
            ):
                if job.open_call.is_unverified:
                    job.wait_reason = "its thread's history"
                    await self.verifier.verify_child_call(job.open_call)
                if not job.cancel_scope.cancel_called:
                    await answer_call(job)
        finally:
            job.leave_tool_queue()
            job.has_ended = True
            job.has_task_exited = True
            self._runtime.notifier.notify_waiters()
