"""Applies the `on_message` of a session's deferred calls to the messages that wait to be sent."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio

from ..._core.calls import Call
from ..._dispatch import answers
from ..._dispatch.deferral_waiter import Deferral
from ..._handler_api.content import JsonObject
from ..._store.extensions import Transaction
from ..._timing import LISTING_LAG
from ...errors import BadRequestError, LimitError, StoreError
from ...events import UserMessage
from ..runtime import SessionRuntime
from ..session_call_job import SessionCallJob
from .call_reconciler import CallReconciler

_RUNNING_TOOL_TIMEOUT = 1.0
_REPLY_FOLLOWS_TEXT = "The user replied with a message, which follows."
_MESSAGE_WAITS_TEXT = f"{answers.DEFERRAL_CANCELLED_TEXT} The user sent a message. Do not retry until you have read it."


class MessageRules:
    """A question is a pending deferral with `on_message="answer"`."""

    def __init__(self, runtime: SessionRuntime, reconciler: CallReconciler) -> None:
        self._runtime = runtime
        self._reconciler = reconciler
        self._deferrals = reconciler.deferrals
        self._is_cancelling = False

    @property
    def pending_call_ids(self) -> tuple[str, ...]:
        return tuple(self._deferrals.pending)

    @property
    def requires_interrupt(self) -> bool:
        return bool(self._deferrals.list_pending("interrupt"))

    async def wait_until_loaded(self) -> None:
        """Wait until the deferrals of earlier attachments have been read from the store.

        Also wait briefly for a running tool that may defer its call, because it may have shown its question already.
        """
        jobs = self._reconciler.jobs
        await self._runtime.notifier.wait_until(
            lambda: all(
                not job.may_be_deferred or job.has_ended or call_id in self._deferrals.pending
                for call_id, job in jobs.items()
            )
        )
        with anyio.move_on_after(_RUNNING_TOOL_TIMEOUT):
            await self._runtime.notifier.wait_until(lambda: not any(map(self._may_defer_soon, jobs.values())))

    def list_questions(self) -> list[Deferral]:
        """Omit those that an interrupt is closing, because a message that answered one would be lost."""
        return [deferral for deferral in self._deferrals.list_pending("answer") if not self._is_closing(deferral)]

    def list_blocking_questions(self) -> list[Call]:
        """Return the questions, if the session is idle and no open call can progress without an outside answer."""
        is_idle = self._runtime.state.turn.stop_reason == "requires_action"
        questions = self.list_questions() if is_idle else []
        return [question.job.call for question in questions] if questions and self._reconciler.get_wake_times() else []

    async def answer_question(
        self,
        events: list[JsonObject],
        may_answer: Callable[[Deferral], bool],
        consume_message: Callable[[Transaction], bool] = lambda tx: True,
    ) -> bool:
        """Make the message `events` the result of the oldest question that it `may_answer`. Return whether it did.

        A message that a result cannot hold, such as one with a system message, ends the questions and is sent later.
        """
        for question in filter(may_answer, self.list_questions()):
            if (result := _convert_to_result(question.job.call, events)) is None:
                notice = answers.build_result(question.job.call, _REPLY_FOLLOWS_TEXT)
                await self._deferrals.end_deferral(question, "answered", notice, "message")
            elif await self._deferrals.end_deferral(question, "answered", result, "message", consume_message):
                return True
        return False

    async def interrupt_calls(self, send_interrupt: Callable[[str | None], Awaitable[None]]) -> None:
        """Interrupt the session for a call of the primary thread, and only the thread for that of a subagent."""
        state = self._runtime.state
        for deferral in self._deferrals.list_pending("interrupt"):
            thread = deferral.job.thread
            is_open = deferral.job.call.id in self._deferrals.pending
            # An interrupt does not stop a workflow run's thread, which gets the error result instead.
            if is_open and not (thread.run_id in state.runs.open_runs or self._is_closing(deferral)):
                with contextlib.suppress(BadRequestError):  # the thread has ended
                    await send_interrupt(None if thread.is_primary else thread.id)
            event = answers.build_error_result(deferral.job.call, answers.DEFERRAL_CANCELLED_TEXT)
            await self._deferrals.end_deferral(deferral, "cancelled", event, "message")

    def check_accepted_messages(self) -> None:
        """Apply `"interrupt"` to a message that the server accepted before the call, and has not processed."""
        if self._deferrals.pending and not self._is_cancelling and self._list_blocking_deferrals():
            self._is_cancelling = True
            self._runtime.spawn_task(self._cancel_blocking_deferrals)

    async def _cancel_blocking_deferrals(self) -> None:
        """Use error results, because an interrupt may discard the messages that are queued on the server."""
        await anyio.sleep(LISTING_LAG)  # the event that shows the message as processed may be late
        try:
            for deferral in self._list_blocking_deferrals():
                event = answers.build_error_result(deferral.job.call, _MESSAGE_WAITS_TEXT)
                await self._deferrals.end_deferral(deferral, "cancelled", event, "message")
        except StoreError as error:
            self._runtime.log.warning("could not cancel a deferred call", reason=str(error))
        self._is_cancelling = False
        self.check_accepted_messages()

    def _list_blocking_deferrals(self) -> list[Deferral]:
        """Return the deferrals that an interrupt would close, if the server holds a message behind them."""
        state = self._runtime.state
        turn = state.turn
        # A message from elsewhere that an interrupt has discarded is still listed as queued.
        has_queued_message = (turn.queued_ids and not turn.has_seen_interrupt) or any(
            sent.is_accepted and not (sent.is_interrupt or sent.is_lost) for sent in turn.sent_events
        )
        # Some servers show no message as processed before its turn has ended.
        shows_processing = turn.start_key > turn.last_turn_end_key
        is_blocked = turn.stop_reason == "requires_action" and not state.calls.has_async_tools
        if not (has_queued_message and shows_processing and is_blocked and self._runtime.is_synced):
            return []
        threads = {deferral.job.thread for deferral in self._deferrals.list_pending("interrupt")}
        closes_all = state.threads.primary in threads
        return [
            deferral for deferral in self._deferrals.pending.values() if closes_all or deferral.job.thread in threads
        ]

    def _may_defer_soon(self, job: SessionCallJob) -> bool:
        handler = self._runtime.routes.tools.get(job.call.name)
        is_running = job.is_tool_started and not (job.is_posted or job.call.id in self._deferrals.pending)
        return bool(is_running and handler and handler.tool.declares_defer)

    def _is_closing(self, deferral: Deferral) -> bool:
        state = self._runtime.state
        thread = deferral.job.thread
        if thread.run_id in state.runs.open_runs:
            return False
        interrupt = state.turn.interrupt
        is_interrupted = (
            interrupt.value is not None
            and interrupt.sort_key > deferral.job.sort_key
            and (thread.is_primary or not interrupt.value.session_thread_id)
        )
        return is_interrupted or state.turn.has_pending_interrupt(thread.id)


def _convert_to_result(call: Call, events: list[JsonObject]) -> JsonObject | None:
    if [event["type"] for event in events] == [UserMessage.type]:
        with contextlib.suppress(LimitError):
            return answers.build_result_event(call, events[0]["content"])
    return None
