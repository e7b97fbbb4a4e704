"""Answers the tool calls of one reply. A conversation has no other clients, so every call gets a result."""

from collections.abc import Awaitable, Callable, Collection

import anyio
from attrs import define

from .. import events
from .._core.calls import Call
from .._core.outcomes import Blocked
from .._core.threads import Thread
from .._dispatch import answers
from .._dispatch.answers import SavedAnswer
from .._dispatch.call_job import CallJob, ToolQueue
from .._dispatch.call_pipeline import CallPipeline
from .._dispatch.call_records import CallRecordStore, compute_fingerprint
from .._dispatch.observers import Observers
from .._handler_api.content import JsonObject
from .._handler_api.routes import Routes
from .event_emitter import EventEmitter
from .message_history import MessageHistory
from .turn_runtime import TurnRuntime

_LOG_INTERVAL = 60.0

type UndeliveredResults = dict[tuple[str, str], JsonObject]
"""By call id and fingerprint, the results that are not in the history. The store may have failed to save them."""


def build_open_calls(history: MessageHistory, routes: Routes, thread_id: str) -> dict[str, Call]:
    calls = {}
    for tool_use in history.open_tool_uses:
        # A member of one of the API's toolsets must not match a registered tool of the same name.
        name = ".".join(filter(None, [tool_use.get("toolset_name"), tool_use["name"]]))
        handler = routes.tools.get(name)
        calls[tool_use["id"]] = Call(
            id=tool_use["id"],
            name=name,
            input=tool_use["input"],
            permission="ask" if handler and handler.tool.permission != "allow" else "allow",
            thread_id=thread_id,
            malformed=tool_use["id"] in history.metadata.malformed_call_ids,
        )
    return calls


@define(eq=False, kw_only=True)
class ReplyCallJob(CallJob):
    tool_queue: ToolQueue
    index: int
    answer: JsonObject | None = None

    @property
    def sort_key(self) -> int:
        return self.index


class ReplyCallRunner:
    def __init__(
        self,
        runtime: TurnRuntime,
        observers: Observers,
        emitter: EventEmitter,
        thread: Thread,
        undelivered_results: UndeliveredResults,
        check_ownership: Callable[[], Awaitable[None]],
    ) -> None:
        """`check_ownership` raises if another process has taken over the turn, and may have closed these calls."""
        self._check_ownership = check_ownership
        self._runtime = runtime
        self._observers = observers
        self._emitter = emitter
        self._thread = thread
        self._undelivered_results = undelivered_results
        self.records = CallRecordStore(runtime, runtime.store)
        self._pipeline = CallPipeline(
            runtime, self.records, observers, verify_thread=lambda thread: check_ownership(), deny_unhandled=True
        )
        self._executor = self._pipeline.executor
        self._jobs: list[ReplyCallJob] = []
        self._deferred_ids: set[str] = set()

    @property
    def is_answered(self) -> bool:
        return bool(self._jobs) and all(job.answer for job in self._jobs)

    @property
    def is_waiting_on_deferrals(self) -> bool:
        pending = self._pipeline.deferrals.pending
        return bool(pending) and all(job.answer or job.call.id in pending for job in self._jobs)

    @property
    def is_flushed(self) -> bool:
        running = any(job.is_committed and not job.answer for job in self._jobs)
        return not (running or self._executor.has_business_claims)

    async def find_deferred_calls(self) -> bool:
        """Read which of the open calls an earlier turn deferred. Return whether there are any."""
        calls = self._thread.calls.values()
        self._deferred_ids = {call.id for call in calls if await self.records.find_deferred_key(call)}
        return bool(self._deferred_ids)

    def start_jobs(
        self, maybe_started_call_ids: list[str], removed_tools: Collection[str], *, refusal: str | None = None
    ) -> None:
        """Start a job for each open call. If `refusal` is set, it is the error result of each that has not run."""
        runtime = self._runtime
        tool_queue = ToolQueue("reply")
        self._executor.maybe_started_call_ids = set(maybe_started_call_ids)
        self._jobs = [
            ReplyCallJob(call=call, thread=self._thread, tool_queue=tool_queue, index=index)
            for index, call in enumerate(self._thread.calls.values())
        ]
        runtime.record_tool_names({job.call.id: job.call.name for job in self._jobs})
        for job in self._jobs:
            tool_queue.add_job(job)  # here, because tasks may start in any order
            self._observers.closures.watch_call(job.call)  # an earlier turn may have passed it to a handler
            is_removed = job.call.name in removed_tools
            runtime.spawn_task(self._run_job, job, runtime.routes, "This tool was removed." if is_removed else refusal)

    async def wait_until_answered(self) -> None:
        """Wait until every call has a result or is deferred. Log the open calls every `_LOG_INTERVAL` seconds."""
        while True:
            with anyio.move_on_after(_LOG_INTERVAL):
                return await self._runtime.notifier.wait_until(lambda: self.is_answered or self.is_waiting_on_deferrals)
            for job in self._jobs:
                if not job.answer:
                    self._runtime.log.warning(
                        "a call is still open", call=job.call.id, tool=job.call.name, waiting_for=job.wait_reason
                    )

    def cancel_unstarted_jobs(self) -> None:
        """Cancel the jobs whose tools have not started. Their calls stay open and are not denied."""
        for job in self._jobs:
            job.cancel_unless_committed()

    def suspend_jobs(self) -> Blocked:
        """End the jobs, whose calls stay open for a later turn. Return the outcome."""
        deferrals = self._pipeline.deferrals
        outcome = Blocked(
            usage=self._thread.usage,
            calls=tuple(job.call for job in self._jobs if not job.answer),
            awaits_message=bool(deferrals.list_pending("answer")),
        )
        for job in self._jobs:
            job.cancel_scope.cancel()
            job.report = None  # the turn that delivers the result reports it again
        self.close_jobs(is_delivered=False)
        return outcome

    def abandon_threads(self) -> None:
        self._executor.abandon_threads()

    def build_result_blocks(self) -> list[JsonObject]:
        return [answers.convert_to_result_block(job.answer) for job in self._jobs if job.answer]

    def close_jobs(self, *, is_delivered: bool) -> None:
        """Report whether the results were added to the history. If not, keep them for the next turn."""
        jobs = self._jobs
        self._jobs = []
        if is_delivered:
            self._undelivered_results.clear()
        for job in jobs:
            if job.answer and not (is_delivered or job.deferred_key):
                self._undelivered_results[job.call.id, compute_fingerprint(job.call)] = job.answer
            if not job.deferred_key:
                self._observers.audit.record_unanswered(job)
            self._pipeline.report_delivery(job, is_delivered=is_delivered)
            if is_delivered and job.answer:
                self._emitter.emit_event(events.UserCustomToolResult, job.answer)
                self.records.mark_closed(job.call.id)
                self._observers.closures.close_call(job.call.id, self._thread)

    async def _run_job(self, job: ReplyCallJob, routes: Routes, refusal: str | None) -> None:
        call = job.call
        self._runtime.enter_handlers()
        try:
            with job.cancel_scope:
                answer = (
                    self._undelivered_results.get((call.id, compute_fingerprint(call)))
                    if self._undelivered_results
                    else None
                )
                if answer:
                    self.records.register_result_key(
                        call
                    )  # registers the call, so that its record is closed on delivery
                    self._record_result(job, SavedAnswer(answers.encode_answer(answer), is_new=False))
                elif call.id in self._deferred_ids and (saved := await self._pipeline.resume_deferral(job)):
                    self._record_result(job, saved)
                elif refusal:
                    await self._refuse_call(job, refusal)
                else:
                    await self._answer_call(job, routes)
        finally:
            job.is_committed = False
            job.leave_tool_queue()
            self._runtime.notifier.notify_waiters()

    async def _answer_call(self, job: ReplyCallJob, routes: Routes) -> None:
        call = job.call
        job.is_unanswered = True
        handler = routes.tools.get(call.name)
        if handler is None:
            self._runtime.log.warning("no tool for this call", call=call.id, tool=call.name)
            await self._refuse_call(job, f"There is no tool named {call.name!r}.")
        elif (reason := await self._check_approval(job)) is not None:
            await self._refuse_call(job, answers.format_denial(reason), is_reported=call.asks)
        else:
            self._record_result(job, await self._pipeline.run_tool(job, handler, self._check_ownership))

    async def _check_approval(self, job: ReplyCallJob) -> str | None:
        """Run the approvers. Return the reason for a denial, or None if the tool may run."""
        saved = await self._pipeline.decide_call(job, job.call, may_be_saved=True)
        if saved is None:
            return None
        event = saved.decode_event()
        report = self._pipeline.report_answer(job, saved)
        if job.call.asks:
            job.report = report
            self._pipeline.report_delivery(job, is_delivered=True)
            self._emitter.emit_event(events.UserToolConfirmation, event)
        return None if event["result"] == "allow" else event.get("deny_message", "")

    async def _refuse_call(self, job: ReplyCallJob, text: str, *, is_reported: bool = False) -> None:
        job.leave_tool_queue()
        job.wait_reason = "the store, or an earlier run of its tool to end"
        job.decided_by = "router"
        self._record_result(job, await self._executor.refuse_call(job.call, text), is_reported=is_reported)

    def _record_result(self, job: ReplyCallJob, saved: SavedAnswer, *, is_reported: bool = False) -> None:
        job.answer = saved.decode_event()
        job.is_unanswered = False
        if is_reported:
            self._observers.closures.record_answer(job, saved)
        else:
            job.report = self._pipeline.report_answer(job, saved)
