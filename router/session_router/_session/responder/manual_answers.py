"""Sends the answers that are passed to `Session.answer`."""

from functools import partial

import anyio

from ..._core.call_tracker import OpenCall, RequiredAction
from ..._core.calls import copy_call
from ..._dispatch import answers
from ..._dispatch.answers import SavedAnswer
from ..._dispatch.audit_queue import AuditQueue
from ..._dispatch.call_records import CallRecordStore
from ..._dispatch.deferred_calls import save_answer_once
from ..._handler_api.content import JsonObject
from ..._handler_api.decisions import Allow, Deny
from ..._handler_api.reports import AuditRecord
from ..._store.store import get_backend
from ...errors import SessionError, UnknownCallError
from ..runtime import SessionRuntime
from ..session_call_job import SessionCallJob
from .call_reconciler import CallReconciler

_CROSS_POST_TIMEOUT = 30.0


class ManualAnswers:
    def __init__(
        self, runtime: SessionRuntime, call_records: CallRecordStore, audit: AuditQueue, reconciler: CallReconciler
    ) -> None:
        self._runtime = runtime
        self._call_tracker = runtime.state.calls
        self._call_records = call_records
        self._audit = audit
        self._reconciler = reconciler

    async def answer_manually(self, call_id: str, answer: object) -> None:
        """Send `answer` for `call_id`, replacing the job that runs its approvers or tool."""
        runtime = self._runtime
        call_tracker = self._call_tracker
        # A child's stream can be ahead of the primary stream, and the server rejects answers until that has the call.
        if call_tracker.is_referenced(call_id):
            with anyio.move_on_after(_CROSS_POST_TIMEOUT):
                await runtime.wait_as_caller(
                    lambda: (
                        runtime.is_synced
                        and not runtime.state.deduplicator.has_unfinished_listing
                        and not call_tracker.find_missing_ids([call_id])
                    )
                )
        if isinstance(answer, Allow) and call_id in call_tracker.open_calls:
            await self._audit_manual_allow(call_tracker.open_calls[call_id], answer)
        if await _save_deferred_answer(runtime, self._call_records, call_id, answer):
            if (deferred_job := self._reconciler.jobs.get(call_id)) and deferred_job.deferred_key:
                await self._reconciler.deferrals.refresh_pending()
                await runtime.wait_as_caller(lambda: deferred_job.has_ended or deferred_job.is_accepted)
            return
        entry = call_tracker.open_calls.get(call_id)
        previous_job = self._reconciler.jobs.get(call_id)
        if entry is None:
            raise SessionError(f"The call {call_id} is not open: it was answered or closed, or needs no answer.")
        if previous_job and previous_job.is_committed and call_id not in self._reconciler.unhandled_calls:
            raise SessionError(
                f"The call {call_id} is already being answered; it waits for {previous_job.wait_reason}."
            )
        required_action = (
            RequiredAction.CONFIRMATION
            if call_tracker.get_required_action(entry) is RequiredAction.CONFIRMATION
            else RequiredAction.RESULT
        )
        event = answers.build_manual_answer(entry.call, required_action, answer)
        if previous_job:
            self._reconciler.cancel_job(previous_job)
        job = SessionCallJob(entry, required_action, is_committed=True, decided_by=getattr(answer, "by", "") or "hand")
        self._reconciler.start_job(
            job, partial(self._send_manual_answer, answer=answer, event=event, previous_job=previous_job)
        )
        runtime.on_progress()
        # The server accepts a result only after the allow, so wait for the echo of the allow.
        allows_custom_tool = entry.call.kind == "custom" and isinstance(answer, Allow)
        await runtime.wait_as_caller(
            lambda: job.has_ended or job.manual_answer_error or (job.is_accepted and not allows_custom_tool)
        )
        if job.manual_answer_error:
            raise job.manual_answer_error
        if not job.is_posted:
            raise SessionError(f"The call {call_id} was answered or closed elsewhere first.")

    async def _audit_manual_allow(self, entry: OpenCall, allow: Allow) -> None:
        audit = self._audit
        if not audit.is_enabled or self._call_tracker.get_required_action(entry) is not RequiredAction.CONFIRMATION:
            return
        record = AuditRecord(call=copy_call(entry.call), decision="allow", by=allow.by or "hand")
        if not await audit.write_record(record, entry.thread):
            raise SessionError(f"The allow for {entry.call.id} was not sent, because an auditor failed. See the log.")

    async def _send_manual_answer(
        self, job: SessionCallJob, answer: object, event: JsonObject, previous_job: SessionCallJob | None
    ) -> None:
        call = job.call
        call_records = self._call_records
        job.leave_tool_queue()
        await self._runtime.notifier.wait_until(lambda: previous_job is None or previous_job.has_task_exited)
        if job.required_action is RequiredAction.RESULT and (change := await call_records.read_change(call)):
            call = change.apply_to_call(call)
        if job.required_action is RequiredAction.RESULT and await call_records.is_claimed(call):
            job.manual_answer_error = SessionError(f"Another process is running the call {call.id}.")
            job.is_committed = False
            self._runtime.notifier.notify_waiters()
            if self._reconciler.responder.is_active:
                await self._reconciler.responder.answer_with_handlers(job)
            else:
                self._reconciler.postpone_job(job)
            return
        key = (
            call_records.register_decision_key(call)
            if job.required_action is RequiredAction.CONFIRMATION
            else call_records.register_result_key(call)
        )
        if job.required_action is RequiredAction.RESULT and isinstance(answer, Deny):
            await self._reconciler.responder.record_if_maybe_started(job)
            saved = await self._reconciler.executor.refuse_call(call, answers.format_denial(answer.reason))
        else:
            saved = SavedAnswer(*await get_backend(call_records.store).save_value(key, answers.encode_answer(event)))
        saved_event = saved.decode_event()
        if saved_event != event and saved_event.get("result", "") != event.get("result"):
            job.manual_answer_error = SessionError(
                f"The call {call.id} already has another answer, which takes precedence."
            )
            self._runtime.notifier.notify_waiters()
        job.is_posted = True
        await self._reconciler.responder.deliver_answer(job, saved)


async def _save_deferred_answer(
    runtime: SessionRuntime, records: CallRecordStore, call_id: str, answer: object
) -> bool:
    """Save `answer` if the call is deferred, or if its running tool may defer it. Return whether it was saved.

    The answer goes through the store, like that of any other process.
    """
    entry = runtime.state.calls.open_calls.get(call_id)
    if entry is None or runtime.state.calls.get_required_action(entry) is not RequiredAction.RESULT:
        return False
    handler = runtime.routes.tools.get(entry.call.name)
    may_defer = handler and handler.tool.declares_defer
    if not (may_defer or await records.find_deferred_key(entry.call)):
        return False
    event = answers.build_manual_answer(entry.call, RequiredAction.RESULT, answer)
    try:
        await save_answer_once(runtime.store, runtime.session_id, event, getattr(answer, "by", "") or "hand")
    except UnknownCallError:  # its tool has not started
        return False
    return True
