"""The work of one job: obtains a call's answer from the approvers or the tool, and delivers it."""

import contextlib
import math
from functools import partial

import anyio
from attrs import evolve

from ..._core.call_tracker import RequiredAction
from ..._core.calls import Call
from ..._core.threads import Thread
from ..._dispatch import answers
from ..._dispatch.answers import SavedAnswer
from ..._dispatch.call_pipeline import CallPipeline
from ..._dispatch.call_records import CallRecordStore
from ..._handler_api.decisions import Allow, Deny
from ..._handler_api.routes import Routes
from ..._timing import LISTING_LAG
from ...errors import StoreError
from ...events import UserCustomToolResult, UserToolConfirmation
from ..consumer.primary_reader import PrimaryReader
from ..protocols import SessionOwner
from ..runtime import SessionRuntime
from ..session_call_job import SessionCallJob
from .answer_sender import AnswerSender
from .call_verifier import CallVerifier
from .data_loss_detector import DataLossDetector

_ANSWER_TYPES = {
    RequiredAction.CONFIRMATION: UserToolConfirmation.type,
    RequiredAction.RESULT: UserCustomToolResult.type,
}
_UNHANDLED_POLL_INTERVAL = 2.0
_INTERRUPT_TIMEOUT = 30.0
# The events that close calls may follow the echo of the interrupt.
_CALL_CLOSE_DELAY = 1.0


class CallResponder:
    def __init__(
        self,
        runtime: SessionRuntime,
        call_records: CallRecordStore,
        pipeline: CallPipeline,
        verifier: CallVerifier,
        reader: PrimaryReader,
        owner: SessionOwner | None,
    ) -> None:
        self._runtime = runtime
        self._call_records = call_records
        self._pipeline = pipeline
        self._verifier = verifier
        self._reader = reader
        self._owner = owner
        self._answer_sender = AnswerSender(
            runtime, verifier.verify_calls, partial(self._set_unhandled, is_unhandled=True)
        )
        self._start_time = -math.inf
        self._refreshed_threads: set[Thread] = set()
        self._data_loss_detector: DataLossDetector | None = None
        self.is_active = False
        """Whether approvers and tools may receive new calls."""
        self.unhandled_calls: dict[str, float] = {}
        """The time at which each call was found to have no handler or no deliverable answer, by call id."""

    def start_routing(self) -> None:
        self._get_data_loss_detector()
        self._runtime.routes.check_gates()
        self.is_active = True
        self._start_time = anyio.current_time()

    async def answer_with_handlers(self, job: SessionCallJob) -> None:
        while True:
            routes = self._runtime.routes
            if job.required_action is RequiredAction.CONFIRMATION:
                saved = await self._decide_call(job, job.call)
            else:
                saved = await self._produce_result(job)
            if saved and not (saved.is_new or self.is_active):
                # Another process answered first and may have erased its record, so this answer could differ.
                return
            job.leave_tool_queue()
            if saved:
                await self.deliver_answer(job, saved)
                return
            await self._wait_for_new_routes(job, routes)

    async def deliver_answer(self, job: SessionCallJob, saved: SavedAnswer) -> None:
        job.is_unanswered = False
        job.report = self._pipeline.report_answer(job, saved)
        if job.has_ended:  # closed while the answer was being saved
            self.report_delivery(job)
        await self._answer_sender.deliver_answer(job, saved)

    def report_delivery(self, job: SessionCallJob) -> None:
        is_delivered = job.is_accepted or _ANSWER_TYPES[job.required_action] in job.open_call.answer_types
        self._pipeline.report_delivery(job, is_delivered=is_delivered)

    async def record_if_maybe_started(self, job: SessionCallJob) -> None:
        if await self._get_data_loss_detector().may_have_started(job.open_call):
            self._pipeline.executor.maybe_started_call_ids.add(job.call.id)

    async def _decide_call(self, job: SessionCallJob, call: Call) -> SavedAnswer | None:
        """Return the saved confirmation for `call`, or None if no approver or gate matches it."""
        entry = job.open_call
        if (
            not entry.thread.announced
            and entry.thread not in self._refreshed_threads
            and self._runtime.routes.approvers
        ):
            job.wait_reason = "its thread's agent to be known"  # approvers may depend on it
            await self._reader.refresh_threads()
            self._refreshed_threads.add(entry.thread)

        async def prepare_save(decision: Allow | Deny) -> None:
            if isinstance(decision, Allow):
                await self._wait_for_pending_interrupt(job)
            job.is_committed = job.required_action is RequiredAction.CONFIRMATION

        return await self._pipeline.decide_call(
            job,
            call,
            may_be_saved=entry.is_from_history,
            is_allowed=job.call.asks and not job.requires_confirmation,
            prepare_save=prepare_save,
        )

    async def _produce_result(self, job: SessionCallJob) -> SavedAnswer | None:
        saved = None
        if job.may_be_deferred:
            # A router without the tool needs no store, and leaves the call to another process.
            with contextlib.suppress(*[] if job.call.name in self._runtime.routes.tools else [StoreError]):
                saved = await self._pipeline.resume_deferral(job)
            job.may_be_deferred = False
            self._runtime.notifier.notify_waiters()
        saved = saved or await self._run_tool(job)
        if job.deferral_status == "cancelled":
            await self._wait_for_pending_interrupt(job)
        return saved

    async def _run_tool(self, job: SessionCallJob) -> SavedAnswer | None:
        call = job.call
        handler = self._runtime.routes.tools.get(call.name)
        if handler is None:
            return None
        job.is_unanswered = True
        if self._owner and handler.tool.declares_defer:  # a message that precedes a question must not answer it
            job.message_index = await self._owner.read_last_message_index()
        await self.record_if_maybe_started(job)
        if not call.asks or await self._may_have_lost_change(job):
            # The agent's tool definition may predate the local one, which requires approval.
            must_ask = handler.tool.permission == "ask" and not call.asks
            gate_answer = await self._decide_call(job, evolve(call, permission="ask") if must_ask else call)
            if gate_answer:
                self._pipeline.report_answer(job, gate_answer)
                decision = gate_answer.decode_event()
                if decision["result"] != "allow":
                    return await self._pipeline.executor.refuse_call(
                        call, answers.format_denial(decision.get("deny_message", ""))
                    )
            elif must_ask:
                reason = "It needs approval, and no approver matches it."
                return await self._pipeline.executor.refuse_call(call, answers.format_denial(reason))
        if call.asks and job.open_call.is_from_history:
            # Events can be listed late, and only the first confirmation counts.
            job.wait_reason = "a second listing, in case a denial came before its allow"
            await anyio.sleep(LISTING_LAG)
            await self._verifier.verify_calls(job.thread)
        elif self._may_have_closed_while_parked(job):
            job.wait_reason = "a second listing, in case it closed while the session was parked"
            await anyio.sleep_until(self._start_time + LISTING_LAG)
            await self._verifier.verify_calls(job.thread)
        return await self._pipeline.run_tool(job, handler, partial(self._wait_for_pending_interrupt, job))

    async def _may_have_lost_change(self, job: SessionCallJob) -> bool:
        """Whether the call may have been allowed with changed input that only a lost store had."""
        if not (job.open_call.is_from_history and self._runtime.routes.approvers):
            return False
        return not await self._call_records.has_recorded_allow(job.call)

    def _may_have_closed_while_parked(self, job: SessionCallJob) -> bool:
        """Whether an event that is not listed yet may have closed the call. The server never checks a gate's allow."""
        if not (self._owner and job.escalation and job.open_call.is_from_history):
            return False
        return not self._owner.is_unchanged_since_parking(self._reader.session_object)

    def _get_data_loss_detector(self) -> DataLossDetector:
        """Return the detector. It snapshots the calls on first use, in `start_routing` or in an `on_attach` handler."""
        if self._data_loss_detector is None:
            self._data_loss_detector = DataLossDetector(
                self._runtime, self._call_records, self._verifier.verify_child_calls
            )
        return self._data_loss_detector

    async def _wait_for_pending_interrupt(self, job: SessionCallJob) -> None:
        """Wait while an interrupt is closing the thread's calls, so that no tool starts in the meantime."""
        turn = self._runtime.state.turn
        thread_id = job.thread.id
        if turn.has_pending_interrupt(thread_id):
            job.wait_reason = "an interrupt to take effect"
            with anyio.move_on_after(_INTERRUPT_TIMEOUT):
                await self._runtime.notifier.wait_until(lambda: not turn.has_pending_interrupt(thread_id))
                await anyio.sleep(_CALL_CLOSE_DELAY)

    async def _wait_for_new_routes(self, job: SessionCallJob, routes: Routes) -> None:
        """Wait until `routes` is replaced. Meanwhile the call is unhandled, unless another process has claimed it."""
        call = job.call
        handler_kind = "approver" if job.required_action is RequiredAction.CONFIRMATION else "tool"
        self._runtime.log.warning(f"no {handler_kind} for this call; skipping it", call=call.id, tool=call.full_name)
        job.wait_reason = f"another client to answer, as no {handler_kind} here matches it"
        while self._runtime.routes is routes:
            is_claimed = False
            with contextlib.suppress(StoreError):
                is_claimed = job.required_action is RequiredAction.RESULT and await self._call_records.is_claimed(call)
            self._set_unhandled(job, is_unhandled=not is_claimed)
            await anyio.sleep(_UNHANDLED_POLL_INTERVAL)
        self._set_unhandled(job, is_unhandled=False)

    def _set_unhandled(self, job: SessionCallJob, *, is_unhandled: bool) -> None:
        call_id = job.call.id
        if job.has_ended or is_unhandled == (call_id in self.unhandled_calls):
            return
        if is_unhandled:
            self.unhandled_calls[call_id] = anyio.current_time()
        else:
            del self.unhandled_calls[call_id]
        self._runtime.on_progress()
