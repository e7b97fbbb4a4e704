"""Runs a tool at most once: claims the call in the store, runs the tool and saves the result."""

import math
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from .._core.calls import Call, copy_call
from .._core.threads import Thread
from .._handler_api.reports import AuditRecord
from .._handler_api.routes import ToolHandler
from .._store.records import ClaimState
from .._store.store import get_backend
from . import answers
from .answers import SavedAnswer
from .audit_queue import AUDIT_FAILURE_TEXT, AuditQueue
from .call_job import CallJob
from .call_records import CallRecordStore
from .deferral_waiter import DeferralWaiter
from .isolation import HandlerAbandoned
from .result_saver import ResultSaver
from .runtime import Runtime
from .tool_claimer import ToolClaimer
from .tool_invoker import ToolInvoker
from .tool_run import ToolRun

_SAVE_TIMEOUT = 2.0


class ToolExecutor:
    """Runs the tools of one session or turn."""

    def __init__(
        self,
        runtime: Runtime,
        records: CallRecordStore,
        audit: AuditQueue,
        deferrals: DeferralWaiter,
        verify_thread: Callable[[Thread], Awaitable[None]],
    ) -> None:
        self._audit = audit
        self._runtime = runtime
        self._loop_backend = runtime.loop_backend
        self._records = records
        self._backend = get_backend(records.store)
        self._invoker = ToolInvoker(runtime, audit)
        self._saver = ResultSaver(runtime, records, audit, deferrals)
        self._claimer = ToolClaimer(runtime, records, deferrals, self._invoker, self._saver, verify_thread)
        self._runs: set[ToolRun] = set()
        self._deferrals = deferrals
        self.maybe_started_call_ids: set[str] = set()
        """Calls that may have been started by a process whose store is lost."""

    @property
    def is_busy(self) -> bool:
        return bool(self._runs)

    @property
    def has_business_claims(self) -> bool:
        return any(run.business_claim for run in self._runs)

    def abandon_threads(self) -> None:
        for run in self._runs:
            if run.shield_scope:
                run.shield_scope.cancel()

    async def refuse_call(self, call: Call, text: str) -> SavedAnswer:
        """Save `text` as the error result of `call`, or the unknown-outcome error if its tool may have started."""
        unknown_result = answers.encode_answer(answers.build_error_result(call, answers.UNKNOWN_OUTCOME_TEXT))
        refusal = (
            unknown_result
            if call.id in self.maybe_started_call_ids
            else answers.encode_answer(answers.build_error_result(call, text))
        )
        key = self._records.register_result_key(call)
        saved = SavedAnswer(*await self._backend.save_value(key, refusal, if_lost=unknown_result))
        if change := await self._records.read_change_for_result(call, saved):
            return change.append_notice(await self.refuse_call(change.apply_to_call(call), text))
        return saved

    async def execute_call(
        self, job: CallJob, handler: ToolHandler, before_start: Callable[[], Awaitable[None]]
    ) -> SavedAnswer:
        """Return the saved result of `job.call`, and run its tool first if no process has started it."""
        run = ToolRun(
            job,
            handler,
            job.effective_call,
            self._runtime.create_context(job.thread),
            scope=self._loop_backend.create_cancel_scope(),
            timeout_scope=self._loop_backend.create_cancel_scope(),
            finished=self._loop_backend.create_event(),
        )
        if saved := await self._produce_result(run, before_start):
            return saved
        assert run.claim
        return await self._deferrals.wait_for_result(job, run.claim.key)

    async def _produce_result(self, run: ToolRun, before_start: Callable[[], Awaitable[None]]) -> SavedAnswer | None:
        """Return the result of the call, or None if it is deferred."""
        job = run.job
        call = run.call
        tool = run.handler.tool
        try:
            saved = await self._claimer.claim_call(run, may_have_started=call.id in self.maybe_started_call_ids)
            if not (saved or run.is_deferred):
                await before_start()
                if self._audit.is_enabled:
                    saved = await self._write_start_record(job, run)
            await self._loop_backend.checkpoint_if_cancelled()
        except BaseException:
            await self._backend.release_claims(run.claims)
            raise
        if saved or run.is_deferred:
            await self._backend.release_claims(run.claims)
            return saved

        # A separate task, so that a tool that is slow to cancel keeps its claims without delaying the answer.
        job.wait_reason = "its tool"
        job.is_committed = True
        job.is_tool_started = True
        self._runs.add(run)
        run.timeout_scope.deadline = self._loop_backend.current_time() + tool.timeout
        self._runtime.spawn_scoped_task(partial(self._run_and_save, run), run.scope, is_eager=True)
        try:
            with run.timeout_scope:
                await run.finished.wait()
        finally:
            if not run.finished.is_set():
                run.cancel()
        if run.defer:  # the deferral must be saved, however long that takes
            await run.finished.wait()
            return run.saved
        if run.event:  # the tool itself ended in time, though its middleware may not have
            if not run.finished.is_set():
                with anyio.move_on_at(run.save_deadline or self._loop_backend.current_time() + _SAVE_TIMEOUT):
                    await run.finished.wait()
            # If the save is slow, send the result unsaved while the save continues.
            return run.saved or SavedAnswer(answers.encode_answer(run.event), is_new=True)
        self._runtime.log.warning("a tool timed out", call=call.id, tool=tool.name)
        text = f"The tool timed out after {tool.timeout:g} seconds."
        if not tool.idempotent:
            text += f" {answers.TIMEOUT_UNKNOWN_TEXT}"
        return await self._saver.try_save_result(run, answers.build_error_result(call, text))

    async def _write_start_record(self, job: CallJob, run: ToolRun) -> SavedAnswer | None:
        """Write the start record. Return the error result that replaces the run if an auditor fails."""
        job.wait_reason = "its audit record"
        record = AuditRecord(call=copy_call(job.call), decision="start", by="tool", updated_input=job.updated_input)
        if await self._audit.write_record(record, job.thread):
            return None
        assert run.claim
        is_retry = run.claim.state is ClaimState.LOST or run.call.id in self.maybe_started_call_ids
        text = answers.UNKNOWN_OUTCOME_TEXT if is_retry else answers.format_denial(AUDIT_FAILURE_TEXT)
        return await self._saver.save_result(run, answers.build_error_result(run.call, text))

    async def _run_and_save(self, run: ToolRun) -> None:
        self._runtime.enter_handlers()
        try:
            try:
                invoke = partial(
                    run.handler.run_with_middleware, run.call, run.ctx, partial(self._invoker.trace_tool, run)
                )
                # No cleanup timeout: the claims are held for as long as the tool runs.
                handler_run = self._runtime.start_handler(invoke, cleanup_timeout=math.inf)
                if handler_run.is_finished:
                    handler_run.get_result()
                else:
                    with run.scope:
                        await handler_run.wait_for_result()
            except HandlerAbandoned:
                return
            except Exception as error:
                failure = self._invoker.handle_failure(run, error)
                run.event = run.event or failure
            if run.defer:
                with self._loop_backend.create_cancel_scope(shield=True) as run.shield_scope:
                    run.saved = await self._saver.save_deferral(run, run.defer)
                    run.finished.set()
            elif run.event:
                run.save_deadline = self._loop_backend.current_time() + _SAVE_TIMEOUT
                run.timeout_scope.deadline = run.save_deadline
                with self._loop_backend.create_cancel_scope(shield=True) as run.shield_scope:
                    if run.has_succeeded:
                        await self._saver.save_business_result(run, run.event)
                    run.saved = await self._saver.try_save_result(run, run.event)
                    run.finished.set()
        finally:
            await self._backend.release_claims(run.claims)
            self._runs.discard(run)
            self._runtime.notifier.notify_waiters()
