"""The steps that sessions and conversations share for a tool call: approve, queue, execute and report."""

from collections.abc import Awaitable, Callable

from attrs import evolve

from .._core.calls import Call
from .._core.threads import Thread
from .._handler_api.decisions import Allow, Deny
from .._handler_api.reports import Answered
from .._handler_api.routes import ToolHandler
from . import answers
from .answers import SavedAnswer
from .approval import Approval
from .approver_chain import ApproverChain
from .call_job import CallJob
from .call_records import CallRecordStore, compute_fingerprint
from .deferral_waiter import DeferralWaiter
from .execution import ToolExecutor
from .observers import Observers
from .runtime import Runtime


class _StartDeniedError(Exception):
    """Leaves `execute_call`, which releases its claims. The message is the denial's reason."""


class CallPipeline:
    """Produces the answers to calls. The caller delivers them, to the server or to the message history.

    Args:
        runtime: The runtime of the attachment or the turn.
        records: Where decisions and results are saved.
        observers: Receives the reports and the audit records.
        verify_thread: Awaited when a call's claim is lost, because another process may have closed the call.
        deny_unhandled: Whether to deny a call that needs approval and matches no approver. A session leaves such a
            call to other clients; a conversation has none.
    """

    def __init__(
        self,
        runtime: Runtime,
        records: CallRecordStore,
        observers: Observers,
        *,
        verify_thread: Callable[[Thread], Awaitable[None]],
        deny_unhandled: bool,
    ) -> None:
        self._runtime = runtime
        self._records = records
        self._observers = observers
        self._closures = observers.closures
        self._deny_unhandled = deny_unhandled
        self.deferrals = DeferralWaiter(runtime, records, observers.closures)
        self.executor = ToolExecutor(runtime, records, observers.audit, self.deferrals, verify_thread)

    async def decide_call(
        self,
        job: CallJob,
        call: Call,
        *,
        may_be_saved: bool,
        is_allowed: bool = False,
        prepare_save: Callable[[Allow | Deny], Awaitable[None]] | None = None,
    ) -> SavedAnswer | None:
        """Return the saved confirmation for `call`, or None if this router does not decide on it.

        `call` is `job.call`, possibly with a stricter permission. One that needs no approval passes only the gates.
        A call that `is_allowed` is decided only if its allow may have been for changed input.
        """
        routes = self._runtime.routes
        if not (call.asks or routes.approvers or routes.escalations or job.escalation):
            return None
        approval = Approval(
            self._runtime, self._observers.audit, self._records, call, self._runtime.create_context(job.thread)
        )
        if may_be_saved and routes.escalations:
            job.escalation = await self._records.read_escalation(call)
        if not (approval.has_approvers or job.escalation or (call.asks and self._deny_unhandled)):
            return None
        job.is_unanswered = True
        await self._closures.record_call(job)
        await self._closures.wait_for_recent_reports()
        if is_allowed and not (job.escalation or await approval.may_change_input()):
            return None
        saved = await approval.resolve_decision(job, may_be_saved=may_be_saved, prepare_save=prepare_save)
        await self._closures.record_change(job)
        return saved

    async def save_escalation(self, job: CallJob) -> None:
        """Store the escalation of `job`, so that it still applies when another job resumes the call."""
        if job.escalation:
            may_have_started = job.call.id in self.executor.maybe_started_call_ids
            await self._records.save_escalation(job.call, evolve(job.escalation, may_have_started=may_have_started))

    async def run_tool(
        self, job: CallJob, handler: ToolHandler, before_start: Callable[[], Awaitable[None]]
    ) -> SavedAnswer:
        """Wait for the earlier calls in the job's queue, then run the tool at most once and return its result."""
        job.decided_by = "tool"
        if job.escalation and not job.escalation.may_have_started:
            # The call was waiting for its escalation while the session was parked, so no other store has its claim.
            self.executor.maybe_started_call_ids.discard(job.call.id)
        await self._closures.record_call(job)
        if job.tool_queue:
            job.wait_reason = f"an earlier call of its {job.tool_queue.scope_name}"
            await job.tool_queue.wait_until_first(job)
        saved = await self._execute_call(job, handler, before_start)
        if change := await self._records.read_change_for_result(job.call, saved):
            job.change = change
            await self._closures.record_change(job)
            saved = await self._execute_call(job, handler, before_start)
        return job.change.append_notice(saved) if job.change else saved

    async def _execute_call(
        self, job: CallJob, handler: ToolHandler, before_start: Callable[[], Awaitable[None]]
    ) -> SavedAnswer:
        async def prepare_start() -> None:
            if self._runtime.routes.start_checks:
                job.wait_reason = "its start checks"
                chain = ApproverChain(self._runtime, job.effective_call, self._runtime.create_context(job.thread))
                if denial := await chain.run_start_checks():
                    job.decided_by = chain.decided_by
                    raise _StartDeniedError(denial.reason)
            await before_start()
            await self._closures.record_start(job)

        try:
            return await self.executor.execute_call(job, handler, prepare_start)
        except _StartDeniedError as error:
            return await self.executor.refuse_call(job.effective_call, answers.format_denial(str(error)))

    async def resume_deferral(self, job: CallJob) -> SavedAnswer | None:
        """Wait for the result of a call that was deferred earlier. Return None at once if it was not.

        Its tool has run, so it needs no approval, no position in the queue and no registered tool.
        """
        key = await self._records.find_deferred_key(job.call)
        if key is None:
            return None
        job.is_unanswered = True
        await self._closures.record_call(job)
        if key.fingerprint != compute_fingerprint(job.call):
            job.change = await self._records.read_change(job.call)
        saved = await self.deferrals.wait_for_result(job, key)
        return job.change.append_notice(saved) if job.change else saved

    def report_answer(self, job: CallJob, saved: SavedAnswer) -> Answered | None:
        """Report `saved` to observers and auditors. Return the report, or None if there are neither."""
        self._closures.record_answer(job, saved)
        routes = self._runtime.routes
        if Answered not in routes.observers and not routes.auditors:
            return None
        report = answers.build_report(job.call, saved.decode_event(), job.decided_by if saved.is_new else "store")
        if job.change:
            report = evolve(report, updated_input=job.updated_input)
        self._observers.report_answer(report, job.thread)
        return report

    def report_delivery(self, job: CallJob, *, is_delivered: bool) -> None:
        """Report the delivery status of `job.report`, at most once."""
        if report := job.report:
            job.report = None
            self._observers.report_answer(evolve(report, delivered=is_delivered), job.thread)
