"""Saves what a tool's run produced, in the records that the run has claimed."""

from .._core.calls import copy_call
from .._handler_api.content import JsonObject
from .._handler_api.deferrals import Defer
from .._handler_api.reports import AuditRecord
from .._store.store import get_backend
from ..errors import StoreError
from . import answers
from .answers import SavedAnswer
from .audit_queue import AuditQueue
from .call_records import CallRecordStore, compute_fingerprint
from .deferral_waiter import DeferralWaiter
from .runtime import Runtime
from .tool_run import ToolRun


class ResultSaver:
    def __init__(
        self, runtime: Runtime, records: CallRecordStore, audit: AuditQueue, deferrals: DeferralWaiter
    ) -> None:
        self._runtime = runtime
        self._records = records
        self._backend = get_backend(records.store)
        self._audit = audit
        self._deferrals = deferrals

    async def save_result(self, run: ToolRun, event: JsonObject) -> SavedAnswer:
        assert run.claim
        return SavedAnswer(*await self._backend.resolve_claim(run.claim, answers.encode_answer(event)))

    async def try_save_result(self, run: ToolRun, event: JsonObject) -> SavedAnswer:
        """Save the result of a tool that has run. If the store fails, return it unsaved so that it is not lost."""
        try:
            return await self.save_result(run, event)
        except StoreError as error:
            self._runtime.log.error("could not save a result; sending it anyway", call=run.call.id, reason=str(error))
            return SavedAnswer(answers.encode_answer(event), is_new=True)

    async def save_deferral(self, run: ToolRun, defer: Defer) -> SavedAnswer | None:
        """Return None once the deferral is saved. If the store fails, return an error result."""
        try:
            await self._deferrals.save_deferral(run.job, run.call, defer, run.claims)
        except StoreError as error:
            self._runtime.log.error("could not save a deferral", call=run.call.id, reason=str(error))
            event = answers.build_error_result(run.call, answers.UNKNOWN_OUTCOME_TEXT)
            return SavedAnswer(answers.encode_answer(event), is_new=True)
        run.is_deferred = True
        if self._audit.is_enabled:
            record = AuditRecord(call=copy_call(run.job.call), decision="defer", by="tool")
            self._audit.submit_record(record, run.ctx.thread)
        return None

    async def save_business_result(self, run: ToolRun, event: JsonObject) -> None:
        if run.business_claim is None or not run.business_claim.may_have_side_effects:
            return
        try:
            record = answers.build_business_record(
                event, compute_fingerprint(run.call), self._records.get_workspace_id()
            )
            await self._backend.resolve_claim(run.business_claim, answers.encode_answer(record))
        except StoreError as error:  # a retry finds the claim lost, and so does not run either
            self._runtime.log.error("could not save a business key's result", call=run.call.id, reason=str(error))
