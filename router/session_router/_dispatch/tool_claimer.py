"""Claims a call and its business key, and determines from their records whether the tool may start."""

from collections.abc import Awaitable, Callable

import anyio
from attrs import evolve

from .._core.digest import compute_sha256
from .._core.threads import Thread
from .._store.backend import Claim
from .._store.records import ClaimState, RecordKey
from .._store.store import get_backend
from . import answers
from .answers import SavedAnswer
from .call_job import CallJob
from .call_records import CallRecordStore, compute_fingerprint
from .deferral_waiter import DeferralWaiter
from .isolation import convert_to_exception
from .result_saver import ResultSaver
from .runtime import Runtime
from .tool_invoker import ToolInvoker
from .tool_run import ToolRun

_KEY_RETRY_DELAY = 0.1


class ToolClaimer:
    def __init__(
        self,
        runtime: Runtime,
        records: CallRecordStore,
        deferrals: DeferralWaiter,
        invoker: ToolInvoker,
        saver: ResultSaver,
        verify_thread: Callable[[Thread], Awaitable[None]],
    ) -> None:
        self._runtime = runtime
        self._records = records
        self._backend = get_backend(records.store)
        self._deferrals = deferrals
        self._invoker = invoker
        self._saver = saver
        self._verify_thread = verify_thread

    async def claim_call(self, run: ToolRun, *, may_have_started: bool) -> SavedAnswer | None:
        """Claim the call and its business key. Return its result, or None if the tool may start or is deferred.

        `may_have_started` is whether a process whose store is lost may have started the tool.
        """
        job = run.job
        tool = run.handler.tool
        run.claim = await self._acquire_claim(job, self._records.register_result_key(run.call), None)
        if run.claim.state is ClaimState.DEFERRED:
            run.is_deferred = True
            return None
        if run.claim.value is not None:
            return SavedAnswer(run.claim.value, is_new=False)
        if run.claim.state is ClaimState.LOST:
            # The claim also looks lost if another process has finished the call and erased its record.
            await self._verify_thread(job.thread)
        may_have_started |= run.claim.state is ClaimState.LOST
        try:
            run.arguments = tool.parse_arguments(run.call)
            key_forms = tool.compute_key_forms(run.arguments, run.call, run.ctx)
        except BaseException as raised:
            # Another release of the tool may have accepted this input and run.
            refusal = self._invoker.handle_failure(run, convert_to_exception(raised))
            return await self._saver.save_result(
                run, answers.build_error_result(run.call, answers.UNKNOWN_OUTCOME_TEXT) if may_have_started else refusal
            )
        if key_forms:
            key = await self._records.resolve_business_key(tool, key_forms)
            run.business_claim = await self._claim_business_key(job, run, key)
            while run.business_claim.state is ClaimState.DEFERRED:
                run.is_deferred = await self._deferrals.save_duplicate(job, run.call, run.claims)
                if run.is_deferred:
                    return None
                await anyio.sleep(_KEY_RETRY_DELAY)
                run.business_claim = await self._claim_business_key(job, run, key)
            run.call = evolve(
                run.call, idempotency_key=compute_sha256(run.business_claim.key.scope, run.business_claim.key.name)
            )
            if run.business_claim.value is not None:
                record = answers.decode_answer(run.business_claim.value)
                return await self._saver.save_result(
                    run, answers.build_repeated_result(run.call.id, compute_fingerprint(run.call), record)
                )
            may_have_started |= run.business_claim.state is ClaimState.LOST
        if tool.idempotent or not may_have_started:
            return None
        run.mark_claims_spent()
        self._runtime.log.warning(
            "an earlier run of the tool saved no result; not running it again", call=run.call.id, tool=tool.name
        )
        job.wait_reason = "its recover hook"
        if recovered := await self._invoker.run_recover_hook(run):
            await self._saver.save_business_result(run, recovered)
        elif run.defer:
            return await self._saver.save_deferral(run, run.defer)
        return await self._saver.save_result(
            run, recovered or answers.build_error_result(run.call, answers.UNKNOWN_OUTCOME_TEXT)
        )

    async def _claim_business_key(self, job: CallJob, run: ToolRun, key: RecordKey) -> Claim:
        """Claim `key`, or this workspace's own copy of it if `key` holds the result of another workspace.

        `key` has no workspace in it, so that clients that name none, and earlier releases, still find its result.
        """
        lifetime = run.handler.tool.key_lifetime
        if lifetime is None or (workspace_id := self._records.get_workspace_id()) is None:
            return await self._acquire_claim(job, key, lifetime)
        # The copy is claimed first, because it can outlive the other workspace's result.
        workspace_key = key._replace(scope=f"{key.scope} {workspace_id}")
        workspace_claim = await self._acquire_claim(job, workspace_key, lifetime)
        run.business_claim = workspace_claim  # so that it is released if the next claim raises
        if workspace_claim.state is not ClaimState.FRESH:
            return workspace_claim
        shared_claim = await self._acquire_claim(job, key, lifetime)
        key_workspace_id = answers.decode_answer(shared_claim.value).get("workspace") if shared_claim.value else None
        if shared_claim.state is ClaimState.DEFERRED:
            key_workspace_id = await self._deferrals.read_key_workspace(key)
        if key_workspace_id not in (None, workspace_id):
            return workspace_claim
        run.business_claim = shared_claim
        await self._backend.release_claims([workspace_claim])
        return shared_claim

    async def _acquire_claim(self, job: CallJob, key: RecordKey, lifetime: float | None) -> Claim:
        def record_wait() -> None:
            job.wait_reason = "another owner that is running it"

        job.wait_reason = "the store"
        return await self._backend.acquire_claim(key, lifetime, record_wait, accepts_deferred=True)
