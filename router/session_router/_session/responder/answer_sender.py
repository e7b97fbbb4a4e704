"""Delivers answers. A 200 response does not prove delivery, so an answer is resent until its call closes."""

from collections.abc import Awaitable, Callable

import anyio
from attrs import define

from ..._backoff import compute_backoff
from ..._core.threads import Thread
from ..._dispatch import answers
from ..._dispatch.answers import SavedAnswer
from ..._handler_api.content import JsonObject
from ..._logging import describe_error
from ..._timing import LISTING_LAG
from ...errors import APIError
from ..runtime import SessionRuntime
from ..session_call_job import SessionCallJob
from .answer_batcher import REJECTION_STATUSES, AnswerBatcher, PendingAnswer

_REJECTION_TIMEOUT = 20.0
_MAX_ECHO_TIMEOUT = 60.0
_CHILD_ECHO_TIMEOUT = 0.25
_VERIFY_TIMEOUT = 3.0
_ECHO_SECONDS_PER_OPEN_CALL = 0.002
_MAX_RESENDS_BEFORE_BLOCKED = 5


@define
class _DeliveryState:
    """The state that is shared by all attempts to deliver one answer."""

    event: JsonObject
    size_bytes: int
    attempt_count: int = 0
    failure_count: int = 0
    resend_count: int = 0
    send_unbatched: bool = False
    is_fallback_answer: bool = False
    first_rejection_time: float | None = None


class AnswerSender:
    def __init__(
        self,
        runtime: SessionRuntime,
        verify_calls: Callable[[Thread], Awaitable[None]],
        mark_unhandled: Callable[[SessionCallJob], None],
    ) -> None:
        self._runtime = runtime
        self._batcher = AnswerBatcher(runtime)
        self._verify_calls = verify_calls
        self._mark_unhandled = mark_unhandled

    async def deliver_answer(self, job: SessionCallJob, saved: SavedAnswer) -> None:
        """Send `saved` until the job ends. An answer that is not new may have been sent already."""
        job.is_committed = saved.is_new
        delivery = _DeliveryState(saved.decode_event(), len(saved.event_json))
        if not saved.is_new:
            job.wait_reason = "the echo of an answer that was saved earlier"
            await anyio.sleep(LISTING_LAG)
            await self._verify_with_timeout(job.thread)
        # A save defers cancellation, which would then reach this task only after the batcher had taken its answer.
        while not job.cancel_scope.cancel_called:
            listing_count = job.open_call.idle_count
            allows_custom_tool = delivery.event.get("result") == "allow" and job.call.kind == "custom"
            error = await self._post_answer(job, delivery, allows_custom_tool=allows_custom_tool)
            if job.has_ended:
                return
            if error:
                await self._handle_send_error(job, delivery, error)
                continue
            await self._wait_for_echo(job, listing_count, delivery.resend_count, allows_custom_tool=allows_custom_tool)
            if job.has_ended:
                return
            self._runtime.log.warning("an accepted answer had no effect; sending it again", call=job.call.id)
            delivery.resend_count += 1
            if delivery.resend_count >= _MAX_RESENDS_BEFORE_BLOCKED:
                await self._mark_unhandled_if_open(job)

    async def _post_answer(
        self, job: SessionCallJob, delivery: _DeliveryState, *, allows_custom_tool: bool
    ) -> APIError | None:
        """Post the answer once. Return the error, or None if the server accepted it or the job has ended."""
        runtime = self._runtime
        job.wait_reason = "the server to accept its answer"
        job.is_committed = True
        job.is_posted = True
        delivery.attempt_count += 1
        if not allows_custom_tool:  # after such an allow the session stays idle, and may not report that again
            runtime.state.turn.mark_status_stale(runtime.state.turn.status.sort_key)
        answer = PendingAnswer(
            delivery.event,
            delivery.size_bytes,
            job.sort_key,
            delivery.failure_count,
            delivery.send_unbatched,
            runtime.loop_backend.create_event(),
        )
        job.end_wait = answer.withdraw
        try:
            await self._batcher.post_answer(answer)
        finally:
            job.end_wait = None
        if answer.is_accepted:
            job.wait_reason = "the echo of its answer"
            job.is_accepted = True
            delivery.first_rejection_time = None
            runtime.notifier.notify_waiters()
        return answer.post_error

    async def _handle_send_error(self, job: SessionCallJob, delivery: _DeliveryState, error: APIError) -> None:
        """Wait and update `delivery` for the next attempt, or raise `error` if no attempt can succeed."""
        if not (error.transient or error.status in REJECTION_STATUSES):
            raise error
        if delivery.attempt_count > 1:
            self._runtime.log.warning("an answer was not accepted; retrying", call=job.call.id, **describe_error(error))
        if error.transient:
            delivery.failure_count += 1
            await anyio.sleep(
                error.retry_after or compute_backoff(delivery.failure_count, initial_delay=0.5, max_delay=30)
            )
            if not error.refused:
                await self._verify_with_timeout(job.thread)
            return

        # The API returns the same error for an early answer, a late answer and invalid content. If the answer is
        # late, the history check closes the call.
        delivery.send_unbatched = True
        now = anyio.current_time()
        if delivery.first_rejection_time is None:
            delivery.first_rejection_time = now
        rejected_seconds = now - delivery.first_rejection_time
        if error.status == 413 or rejected_seconds >= _REJECTION_TIMEOUT:
            job.manual_answer_error = error
            if not delivery.is_fallback_answer:
                delivery.event = _build_fallback_answer(job, delivery.event, error)
                delivery.size_bytes = 0
                delivery.is_fallback_answer = True
                delivery.first_rejection_time = None
                return
            await self._mark_unhandled_if_open(job)
        await anyio.sleep(_compute_rejection_delay(rejected_seconds))
        await self._verify_with_timeout(job.thread)

    async def _verify_with_timeout(self, thread: Thread) -> None:
        """Verify the calls of `thread`, with a timeout: reads may be throttled, and a duplicate answer is harmless."""
        with anyio.move_on_after(_VERIFY_TIMEOUT):
            await self._verify_calls(thread)

    async def _mark_unhandled_if_open(self, job: SessionCallJob) -> None:
        await self._verify_calls(job.thread)  # no timeout, because the result must be certain
        self._mark_unhandled(job)

    async def _wait_for_echo(
        self, job: SessionCallJob, listing_count: int, resend_count: int, *, allows_custom_tool: bool
    ) -> None:
        """Return if the history has no echo of the accepted answer, or if an echo has ended the job."""
        entry = job.open_call
        accept_time = anyio.current_time()
        if allows_custom_tool and not entry.thread.is_primary:
            # The tool starts on the echo of its allow, which may appear only in the child's history.
            await anyio.sleep(_CHILD_ECHO_TIMEOUT)
            await self._verify_with_timeout(entry.thread)
        await self._wait_for_job_end(job, min(LISTING_LAG * 2 ** min(resend_count, 5), _MAX_ECHO_TIMEOUT))
        if job.has_ended:
            return
        # The echoes of a large burst take a while to read, and each check costs a listing of its thread. The burst is
        # measured now, because its first answers are accepted before its last calls are read.
        burst_seconds = len(self._runtime.state.calls.open_calls) * _ECHO_SECONDS_PER_OPEN_CALL
        await anyio.sleep_until(accept_time + min(burst_seconds, _MAX_ECHO_TIMEOUT))
        # A running thread has probably received its answer, so avoid a rate-limited read.
        while entry.thread.working and entry.idle_count == listing_count and not allows_custom_tool:
            if anyio.current_time() - accept_time >= _MAX_ECHO_TIMEOUT:
                break
            await anyio.sleep(LISTING_LAG)
        await self._verify_with_timeout(entry.thread)

    async def _wait_for_job_end(self, job: SessionCallJob, timeout: float) -> None:
        loop_backend = self._runtime.loop_backend
        ended = loop_backend.create_event()
        job.end_wait = ended.set
        try:
            with loop_backend.create_cancel_scope(deadline=loop_backend.current_time() + timeout):
                await ended.wait()
        finally:
            job.end_wait = None


def _compute_rejection_delay(rejected_seconds: float) -> float:
    if rejected_seconds < _REJECTION_TIMEOUT:
        return min(max(rejected_seconds, 0.25), _REJECTION_TIMEOUT - rejected_seconds + 0.01)
    return min(rejected_seconds, 60)


def _build_fallback_answer(job: SessionCallJob, event: JsonObject, error: APIError) -> JsonObject:
    """Return an equivalent answer without the content that the server may have rejected."""
    if event["type"] == "user.tool_confirmation":
        return {name: value for name, value in event.items() if name != "deny_message"}
    if event.get("is_error"):
        return answers.build_error_result(
            job.open_call.call, "The call ended in an error whose text could not be delivered."
        )
    reason = "it is too large" if error.status == 413 else "the server refused it"
    return answers.build_error_result(
        job.open_call.call, f"The tool ran, but its result could not be delivered: {reason}."
    )
