"""Computes outcomes, and dispatches each after observers have handled the events that precede it."""

from collections.abc import Awaitable, Callable

import anyio
from attrs import define

from .._core.calls import Call
from .._core.ordering import MIN_SORT_KEY, SortKey
from .._core.outcome_keys import compute_local_key
from .._core.outcome_rules import (
    MissingOutputError,
    build_question_outcome,
    compute_blocked_outcome,
    compute_outcome,
    describe_wait_reason,
)
from .._core.outcomes import Blocked, Outcome, Terminated
from .._dispatch.observers import Observers
from .._logging import describe_error
from .consumer.primary_reader import PrimaryReader
from .failure_causes import add_failure_causes
from .output_reminder import OutputReminder
from .protocols import ProgressTracker
from .responder.call_reconciler import CallReconciler
from .runtime import SessionRuntime
from .scheduler import Routine

_IDLE_TIMEOUT = 30.0
_UNHANDLED_CALL_TIMEOUT = 60.0
_LOG_INTERVAL = 60.0
_MAX_LOG_INTERVAL = 3600.0

type OutcomeOrError = Outcome | Exception


@define(eq=False)
class OutcomeFuture:
    """A future for one outcome. Callers get it before the turn ends, so they cannot miss a short turn's outcome."""

    result: OutcomeOrError | None = None
    is_resolved: bool = False
    is_superseded: bool = False
    """Whether a `Blocked` result became obsolete before it was dispatched. `next_future` then replaces it."""
    next_future: OutcomeFuture | None = None

    @property
    def effective_future(self) -> OutcomeFuture:
        """The first future, starting at this one, that is not superseded."""
        future = self
        while future.is_superseded and future.next_future:
            future = future.next_future
        return future


class OutcomeTracker:
    def __init__(
        self,
        runtime: SessionRuntime,
        reader: PrimaryReader,
        reconciler: CallReconciler,
        observers: Observers,
        sync_threads: Callable[[], Awaitable[None]],
        *,
        shared: bool,
        progress_tracker: ProgressTracker | None,
        on_ready: Callable[[], None],
        list_questions: Callable[[], list[Call]],
        reminder: OutputReminder,
    ) -> None:
        self._runtime = runtime
        self._state = runtime.state
        self._reader = reader
        self._reconciler = reconciler
        self._observers = observers
        self._sync_threads = sync_threads
        self._is_shared = shared
        self._next_future = OutcomeFuture()
        self._current_future: OutcomeFuture | None = None
        self._current_key: object = None
        self._dispatched_key: object = None
        self._unresolved_futures: list[tuple[OutcomeFuture, object, str]] = []
        """The arguments of each pending `_resolve_future` call, in order."""
        self._send_errors: list[Exception] = []
        self._turn_snapshot: object = None
        self._snapshot_time = 0.0
        self._is_overdue = False
        self._is_recovering = False
        self._recovery_key: SortKey | None = None
        self._progress_tracker = progress_tracker
        self._on_ready = on_ready
        self._list_questions = list_questions
        self._reminder = reminder
        self.has_dispatched_termination = False
        """Whether the `Terminated` outcome has been dispatched."""

    def start_tracking(self, *, replay: bool) -> None:
        result = compute_outcome(self._state)
        self._state.turn.reports.stop_inferring(has_outcome=result is not None)
        self._reminder.record_attach()
        if not replay and result:
            # An outcome from before the attach is not dispatched.
            self._dispatched_key = self._compute_key(result)
        self._runtime.scheduler.start_routine(self._monitor_timeouts())
        self.update_outcome()

    def get_next_outcome(self) -> OutcomeFuture:
        """Return the future for the session's current state, which may already be resolved."""
        return self._current_future or self._next_future

    def record_send_error(self, error: Exception) -> None:
        """Store the error of a held message, for the next `wait()` to raise."""
        self._runtime.log.error("a held message could not be sent", **describe_error(error))
        self._send_errors.append(error)

    def take_send_errors(self) -> list[Exception]:
        """Remove and return the errors of held messages that no `wait()` has raised."""
        errors = self._send_errors.copy()
        self._send_errors.clear()
        return errors

    async def wait_for_outcome(self, future: OutcomeFuture) -> Outcome:
        runtime = self._runtime
        if not (self._state.turn.has_started or self._state.is_busy):
            runtime.log.warning("waiting", waiting_for=describe_wait_reason(self._state))
        self._reminder.record_waiting_caller()
        await runtime.wait_as_caller(lambda: future.effective_future.is_resolved or self._send_errors)
        result = self._send_errors.pop(0) if self._send_errors else future.effective_future.result
        if isinstance(result, Exception):
            raise result
        assert result is not None
        return result

    def describe_wait(self) -> str:
        if self._current_future and not self._current_future.is_resolved:
            return f"followed threads and observers to catch up ({self._observers.pending_count} events behind)"
        if deferred_ids := ", ".join(self._reconciler.deferrals.pending):
            return f"an answer to the deferred call(s) {deferred_ids}"
        return describe_wait_reason(self._state) if self._reader.is_synced else "the stream to reconnect"

    def update_outcome(self) -> None:
        if not self._runtime.has_started:
            return
        turn = self._state.turn
        if turn.is_running and not (
            self._current_key or self._reconciler.unhandled_calls or turn.is_interrupted or turn.end_reason
        ):
            return  # fast path: a running turn has no outcome
        snapshot = (
            turn.status.sort_key,
            turn.stale_status_key,
            turn.last_input_key,
            [(sent, sent.is_accepted) for sent in turn.sent_events[-1:]],
            turn.pending_interrupt,
            turn.budget_change_key,
            self._state.runs.last_end_key,
        )
        if snapshot != self._turn_snapshot:
            self._turn_snapshot = snapshot
            self._is_overdue = False
            self._snapshot_time = anyio.current_time()
        result = self._compute_result()
        if result and turn.events_without_text and self._start_text_recovery():
            result = None
        self._reminder.set_required(isinstance(result, MissingOutputError))
        if isinstance(result, MissingOutputError):
            result = None
        key = result and self._compute_key(result)
        if key == self._current_key:
            return
        self._current_key = key
        self._current_future = None
        if result is not None:
            future = self._next_future
            self._current_future = future
            future.result = result
            self._next_future = OutcomeFuture()
            future.next_future = self._next_future
            tracker = self._progress_tracker
            stored_key = tracker.get_outcome_key(result) if tracker and isinstance(result, Outcome) else ""
            if isinstance(result, Outcome) and not isinstance(result, Blocked):
                turn.reports.mark_reported(result)
            self._unresolved_futures.append((future, key, stored_key))
            if len(self._unresolved_futures) == 1:
                self._runtime.spawn_task(self._resolve_futures)

    def _compute_result(self) -> OutcomeOrError | None:
        state = self._state
        unhandled_calls = self._reconciler.unhandled_calls
        if state.deduplicator.has_unfinished_listing and state.turn.end_reason != "deleted":
            return None
        if result := compute_outcome(state, is_overdue=self._is_overdue):
            return result if self._reader.is_history_complete or isinstance(result, Terminated) else None
        if not self._is_shared and (questions := self._list_questions()):
            return build_question_outcome(state, questions)
        if self._is_shared or not unhandled_calls or state.turn.pending_interrupt:
            return None
        unhandled_seconds = anyio.current_time() - next(iter(unhandled_calls.values()))
        return compute_blocked_outcome(state, unhandled_calls, is_overdue=unhandled_seconds >= _UNHANDLED_CALL_TIMEOUT)

    def _start_text_recovery(self) -> bool:
        """Relist once for each status if an owner's outcome lacks an event that was not listable at the attach.

        Return whether that listing is in progress.
        """
        turn = self._state.turn
        is_missing = turn.reports.max_listing_lag > 0 and any(
            event_id in turn.reports.pending.messages or event_id in turn.output.calls
            for event_id in turn.events_without_text
        )
        if is_missing and not self._is_recovering and self._recovery_key != turn.status.sort_key:
            self._recovery_key = turn.status.sort_key
            self._is_recovering = True
            self._runtime.spawn_task(self._recover_text)
        return self._is_recovering

    async def _recover_text(self) -> None:
        await self._reader.relist()
        self._is_recovering = False
        self.update_outcome()

    def _compute_key(self, result: OutcomeOrError) -> object:
        return compute_local_key(result, self._state.turn, self._reconciler.unhandled_calls)

    def _dispatch_outcome(self, outcome: Outcome, stored_key: str) -> None:
        tracker = self._progress_tracker
        if tracker is None or tracker.should_dispatch_outcome(outcome, stored_key):
            self._observers.enqueue_if_observed(outcome, self._state.threads.primary)

    async def _resolve_futures(self) -> None:
        while self._unresolved_futures:
            await self._resolve_future(*self._unresolved_futures[0])
            del self._unresolved_futures[0]

    async def _resolve_future(self, future: OutcomeFuture, key: object, stored_key: str) -> None:
        result = future.result

        def is_current() -> bool:
            # An observer may manually answer the call that a `Blocked` outcome reports.
            return not isinstance(result, Blocked) or key == self._current_key

        await self._sync_threads()
        if isinstance(result, Outcome):
            result = await add_failure_causes(self._runtime, result)
            future.result = result
        await self._observers.wait_until_drained()
        if isinstance(result, Outcome) and key != self._dispatched_key and is_current():
            self._dispatched_key = key
            self._dispatch_outcome(result, stored_key)
            await self._observers.wait_until_drained()
        future.is_resolved = True
        future.is_superseded = not is_current()
        if isinstance(result, Blocked) and not future.is_superseded:
            self._state.turn.reports.mark_reported(result)
        self.has_dispatched_termination |= isinstance(result, Terminated)
        self._on_ready()

    async def _monitor_timeouts(self) -> Routine:
        """Re-evaluate the outcome when a timeout expires, and log long waits.

        Every deadline is at least `_IDLE_TIMEOUT` ahead when it is set, so waking at that interval misses none.
        """
        runtime = self._runtime
        log_schedule: dict[str, tuple[float, float]] = {}
        next_log_time = anyio.current_time() + _LOG_INTERVAL
        while True:
            now = anyio.current_time()
            deadlines = [
                start_time + _UNHANDLED_CALL_TIMEOUT for start_time in self._reconciler.unhandled_calls.values()
            ]
            deadlines += self._snapshot_time + _IDLE_TIMEOUT, now + _IDLE_TIMEOUT
            yield min(deadline for deadline in deadlines if deadline > now) + 0.001
            await self._check_idle_timeout()
            self.update_outcome()
            log_schedule = self._log_old_calls(log_schedule)
            if not runtime.waiting_caller_count or (self._current_future and self._current_future.is_resolved):
                next_log_time = anyio.current_time() + _LOG_INTERVAL
            elif anyio.current_time() >= next_log_time:
                next_log_time = anyio.current_time() + _LOG_INTERVAL
                is_working = self._state.turn.is_running and self._reader.is_synced and not self._current_future
                log = runtime.log.info if is_working or self._reconciler.deferrals.pending else runtime.log.warning
                log("waiting", waiting_for=self.describe_wait())

    async def _check_idle_timeout(self) -> None:
        state = self._state
        snapshot = self._turn_snapshot
        if self._is_overdue or self._current_future or anyio.current_time() < self._snapshot_time + _IDLE_TIMEOUT:
            return
        if (
            state.turn.is_running
            or state.calls.open_calls
            or state.turn.end_reason
            or compute_outcome(state, is_overdue=True) is None
        ):
            return
        await self._reader.relist_since(MIN_SORT_KEY[0])  # the stream may have missed events
        self._is_overdue = snapshot == self._turn_snapshot
        if self._is_overdue:
            state.turn.mark_unprocessed_lost()

    def _log_old_calls(self, log_schedule: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
        """Log long-open calls at doubling intervals. Return each open call's first-seen time and next log time."""
        now = anyio.current_time()
        call_tracker = self._state.calls
        next_schedule = {}
        for call_id, entry in call_tracker.open_calls.items():
            start_time, log_time = log_schedule.get(call_id, (now, now + _LOG_INTERVAL))
            if now >= log_time:
                job = self._reconciler.jobs.get(call_id)
                log = self._runtime.log
                (log.info if job and job.deferral_status == "pending" else log.warning)(
                    "a call is still open",
                    call=call_id,
                    tool=entry.call.full_name,
                    thread=entry.thread.id,
                    seconds=round(now - start_time),
                    waiting_for=job.wait_reason if job else call_tracker.get_required_action(entry).value,
                )
                log_time = now + min(now - start_time, _MAX_LOG_INTERVAL)
            next_schedule[call_id] = start_time, log_time
        return next_schedule
