"""Reads the error of each failed subagent, which only its own history reliably has."""

import contextlib
from functools import partial

import anyio
from attrs import evolve

from .._core.failed_thread import FailedThread
from .._core.outcomes import Outcome
from .._timing import BEST_EFFORT_TIMEOUT, LISTING_LAG
from ..errors import APIError
from ..events import SessionError
from .runtime import SessionRuntime

_MAX_LISTED_THREADS = 25
"""A workflow run can have hundreds of failed threads, whose listings would spend the rate limit."""


async def add_failure_causes(runtime: SessionRuntime, outcome: Outcome) -> Outcome:
    """Return `outcome` with the errors that can be read in time. It lists one history for each unknown error."""
    failures = {failure.id: failure for failure in outcome.failed_threads}
    if not failures:
        return outcome

    async def read_error(failure: FailedThread) -> None:
        async for event in runtime.client.list_events(runtime.session_id, thread_id=failure.id):
            if isinstance(event, SessionError):
                failure = evolve(failure, error=event.error)
        failures[failure.id] = failure

    async def try_read_error(failure: FailedThread) -> None:
        read = partial(runtime.retry_read, "read a failed thread's error", partial(read_error, failure))
        with contextlib.suppress(APIError):
            await read()
            if failures[failure.id].error is None:  # it may be listed late
                await anyio.sleep(LISTING_LAG)
                await read()

    with anyio.move_on_after(BEST_EFFORT_TIMEOUT):
        async with anyio.create_task_group() as tasks:
            for failure in outcome.failed_threads[:_MAX_LISTED_THREADS]:
                if failure.error is None and failure.stop_reason != "refusal":
                    tasks.start_soon(try_read_error, failure)
    reports = runtime.state.turn.reports
    if reports.reported_key == outcome._key:  # so that the errors are in the checkpoint, and are not read again
        reports.reported.failed_threads |= failures
    return evolve(outcome, failed_threads=tuple(failures.values()))
