"""Passes records to `auditor` handlers in order. The queue is separate from the observers', which may be slow."""

from collections import deque
from functools import partial

import anyio
from attrs import define, field

from .._core.calls import copy_call
from .._core.threads import Thread
from .._handler_api.reports import AuditDecision, AuditRecord
from .._logging import describe_error
from .call_job import CallJob
from .runtime import Runtime

AUDIT_FAILURE_TEXT = "The call could not be written to the audit log."
_AUDITOR_TIMEOUT = 30.0


@define(eq=False)
class _PendingRecord:
    record: AuditRecord
    thread: Thread
    is_written: bool = True
    finished: anyio.Event = field(factory=anyio.Event)


class AuditQueue:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pending: deque[_PendingRecord] = deque()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    @property
    def is_enabled(self) -> bool:
        return bool(self._runtime.routes.auditors)

    def submit_record(self, record: AuditRecord, thread: Thread) -> _PendingRecord:
        pending = _PendingRecord(record, thread)
        self._pending.append(pending)
        if len(self._pending) == 1:
            self._runtime.spawn_task(self._write_records)
        return pending

    def record_unanswered(self, job: CallJob) -> None:
        """Record the end of a job whose approver or tool gave no answer."""
        if self.is_enabled and job.is_unanswered:
            job.is_unanswered = False
            decision: AuditDecision = "unknown" if job.is_tool_started and not job.deferred_key else "cancelled"
            record = AuditRecord(
                call=copy_call(job.call), decision=decision, by="router", updated_input=job.updated_input
            )
            self.submit_record(record, job.thread)

    async def write_record(self, record: AuditRecord, thread: Thread) -> bool:
        """Wait until every auditor has handled `record`. Return False if one failed."""
        pending = self.submit_record(record, thread)
        await pending.finished.wait()
        return pending.is_written

    async def wait_until_drained(self) -> None:
        if self._pending:
            await self._pending[-1].finished.wait()

    async def _write_records(self) -> None:
        runtime = self._runtime
        runtime.enter_handlers()
        while self._pending:
            pending = self._pending[0]
            ctx = runtime.create_context(pending.thread)
            for auditor in runtime.routes.auditors:
                try:
                    with anyio.fail_after(_AUDITOR_TIMEOUT):
                        await runtime.run_handler(partial(auditor.function, pending.record, ctx))
                except Exception as error:
                    pending.is_written = False
                    runtime.log.error("an auditor failed", handler=auditor.name, **describe_error(error))
                    runtime.spawn_task(runtime.report_error, error, ctx)
            self._pending.popleft().finished.set()
