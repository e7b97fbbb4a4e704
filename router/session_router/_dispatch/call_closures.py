"""Reports each closed call to the `on_call_closed` handlers, from whichever process sees it close.

A call's progress is saved in a scope of its own, and erased once the handlers have returned. A claim keeps two
processes from both reporting the call.
"""

import contextlib
import json
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from attrs import asdict, define, field

from .._core.calls import Call, copy_call
from .._core.threads import Thread
from .._handler_api.reports import CallClosed, CallStatus
from .._handler_api.routes import HandlerSkipped
from .._logging import describe_error
from .._store.databases import Database
from .._store.records import RecordKey, read_values
from .._store.store import get_backend
from ..errors import StoreError
from . import answers
from .answers import SavedAnswer
from .call_job import CallJob
from .runtime import Runtime

_START_PREFIX = "start "
_MAX_APPROVAL_DELAY = 1.0
"""Seconds after a call closes for which approvers wait for its handlers, which may release a reservation."""

type StatusReader = Callable[[CallStatus | None], Awaitable[CallStatus]]
"""Returns a call's status as far as the history shows it. The argument is the router's own decision, if it made one."""


def get_progress_scope(record_scope: str) -> str:
    return f"{record_scope} progress"


@define(eq=False)
class _WatchedCall:
    progress: dict[str, Any] = field(factory=dict)
    """What this process has recorded: `call`, `updated_input`, `decision`, `deferral` and `status`."""
    jobs_by_start: dict[str, CallJob] = field(factory=dict)
    """The job that saved each start record. Only it knows whether the tool then started."""


@define(eq=False)
class _PendingReport:
    call_id: str
    watched: _WatchedCall
    thread: Thread
    read_status: StatusReader | None
    finished: anyio.Event = field(factory=anyio.Event)


class CallClosures:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._backend = get_backend(runtime.store)
        self._scope = get_progress_scope(runtime.record_scope)
        self._watched_calls: dict[str, _WatchedCall] = {}
        self._pending: deque[_PendingReport] = deque()
        self._last_close_time = -math.inf

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    def is_watched(self, call_id: str) -> bool:
        return call_id in self._watched_calls

    def watch_call(self, call: Call) -> bool:
        """Report `call` when it closes, if any process has recorded it. Return whether a handler may match it."""
        handlers = self._runtime.routes.close_handlers
        if not (handlers and any(handler.filter.matches_tool(call.name, call.full_name) for handler in handlers)):
            return False
        self._watched_calls.setdefault(call.id, _WatchedCall())
        return True

    async def watch_recorded_calls(self) -> list[str]:
        """Watch the calls that earlier processes recorded and did not report. Return their ids."""
        if not self._runtime.routes.close_handlers:
            return []
        call_ids = await self._backend.list_open_names(self._scope)
        for call_id in call_ids:
            self._watched_calls.setdefault(call_id, _WatchedCall())
        return call_ids

    async def record_call(self, job: CallJob) -> None:
        """Record that an approver or a tool is about to receive the call."""
        if not self._runtime.routes.close_handlers:
            return
        await anyio.lowlevel.checkpoint_if_cancelled()  # the call may have closed
        if self.watch_call(job.call):
            await self._save_progress(job.call.id, "call", asdict(job.call, recurse=False))

    async def record_change(self, job: CallJob) -> None:
        if job.change:
            await self._save_progress(job.call.id, "updated_input", job.change.input)

    async def record_start(self, job: CallJob) -> None:
        if watched := self._watched_calls.get(job.call.id):
            name = _START_PREFIX + secrets.token_hex(8)
            watched.jobs_by_start[name] = job
            await self._write_progress(job.call.id, name, True)

    def record_deferral(self, job: CallJob) -> None:
        self._record_without_waiting(job.call.id, "deferral", True)

    def record_answer(self, job: CallJob, saved: SavedAnswer) -> None:
        if not self.is_watched(job.call.id):
            return
        event = saved.decode_event()
        status = answers.classify_result(event)
        if job.deferral_status:
            error_status: CallStatus = "cancelled" if job.deferral_status == "cancelled" else "failed"
            status = error_status if event.get("is_error") else "completed"
        if status:
            self._record_without_waiting(job.call.id, "status", status)
        else:
            self._record_without_waiting(job.call.id, "decision", "allowed" if event["result"] == "allow" else "denied")

    def close_call(self, call_id: str, thread: Thread, read_status: StatusReader | None = None) -> None:
        """Report a watched call. Without `read_status`, only a recorded result determines its status."""
        if watched := self._watched_calls.pop(call_id, None):
            self._last_close_time = anyio.current_time()
            self._pending.append(_PendingReport(call_id, watched, thread, read_status))
            if len(self._pending) == 1:
                self._runtime.spawn_task(self._report_calls)

    async def wait_until_drained(self) -> None:
        if self._pending:
            await self._pending[-1].finished.wait()

    async def wait_for_recent_reports(self) -> None:
        if self._pending:
            with anyio.move_on_at(self._last_close_time + _MAX_APPROVAL_DELAY):
                await self.wait_until_drained()

    async def _save_progress(self, call_id: str, name: str, value: object) -> None:
        if (watched := self._watched_calls.get(call_id)) and name not in watched.progress:
            await self._write_progress(call_id, name, value)
            watched.progress[name] = value

    def _record_without_waiting(self, call_id: str, name: str, value: object) -> None:
        """A slow or failed store must not delay a result. Only another process needs the saved value."""

        async def write_progress() -> None:
            with contextlib.suppress(StoreError):
                await self._write_progress(call_id, name, value)

        if (watched := self._watched_calls.get(call_id)) and name not in watched.progress:
            watched.progress[name] = value
            self._runtime.spawn_task(write_progress)

    async def _write_progress(self, call_id: str, name: str, value: object) -> None:
        await self._backend.save_value(RecordKey(self._scope, call_id, "progress", name), json.dumps(value))

    async def _report_calls(self) -> None:
        self._runtime.enter_handlers()
        while self._pending:
            report = self._pending[0]
            try:
                await self._report_call(report)
            except StoreError as error:
                self._runtime.log.error(
                    "could not record on_call_closed; the next attach calls it", call=report.call_id, reason=str(error)
                )
            self._pending.popleft().finished.set()

    async def _report_call(self, report: _PendingReport) -> None:
        def read_progress(db: Database, holder: str) -> dict[str, str]:
            return read_values(db, self._scope, report.call_id, "progress")

        key = RecordKey(self._scope, report.call_id, "result")
        async with self._backend.hold_lock(key, read_progress) as saved_values:
            if "call" in saved_values:  # otherwise it was reported, or no handler received it
                progress = {name: json.loads(value) for name, value in saved_values.items()} | report.watched.progress
                await self._run_handlers(await self._build_report(report, progress), report.thread)
            await self._backend.close_records(self._scope, [report.call_id])

    async def _build_report(self, report: _PendingReport, progress: dict[str, Any]) -> CallClosed:
        call = Call(**progress["call"])
        jobs = report.watched.jobs_by_start
        has_started_here = any(job.is_tool_started for job in jobs.values())
        has_started = has_started_here or any(name.startswith(_START_PREFIX) and name not in jobs for name in progress)
        status: CallStatus = progress.get("status", "unknown")
        if report.read_status and "status" not in progress:
            status = await report.read_status(progress.get("decision"))
        if "status" in progress:
            if has_started and status in ("denied", "cancelled") and "deferral" not in progress:
                status = "failed"  # the text came from the tool or its middleware
        elif has_started:
            if "deferral" in progress:
                status = status if status in ("completed", "failed") else "cancelled"
            elif has_started_here or status != "completed":
                status = "unknown"
        elif status in ("allowed", "unknown") and self._runtime.routes.has_tool(call):
            status = "cancelled"
        return CallClosed(
            call=call, status=status, has_started=has_started, updated_input=progress.get("updated_input")
        )

    async def _run_handlers(self, closed: CallClosed, thread: Thread) -> None:
        runtime = self._runtime
        ctx = runtime.create_context(thread)
        for handler in runtime.routes.close_handlers:
            try:
                if handler.filter.matches_call(copy_call(closed.call), ctx):
                    invoke = partial(handler.function, closed, ctx)
                    await runtime.run_handler(partial(handler.run_with_middleware, closed, ctx, invoke))
            except HandlerSkipped:
                pass
            except Exception as error:
                runtime.log.error("an observer failed", handler=handler.name, thread=thread.id, **describe_error(error))
                await runtime.report_error(error, ctx)
