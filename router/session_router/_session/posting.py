"""Sends one POST of events, and computes its timeouts."""

from collections.abc import Callable

import anyio

from .._handler_api.content import JsonObject
from .._http.deadline import MIN_UPLOAD_BYTES_PER_SECOND
from .._logging import describe_error
from .._tasks import open_task_group
from .._timing import LISTING_LAG
from ..errors import APIError
from ..events import Event
from .runtime import SessionRuntime

_MAX_SMALL_BODY_BYTES = 2**14


def compute_send_timeout(failure_count: int) -> float:
    """Return the inactivity timeout in seconds. The client extends it while a large body is uploaded."""
    return 15.0 * 2.0 ** min(failure_count, 4)


def estimate_upload_seconds(size_bytes: int) -> float:
    """Return the time to upload `size_bytes` on a slow uplink."""
    return size_bytes / MIN_UPLOAD_BYTES_PER_SECOND if size_bytes > _MAX_SMALL_BODY_BYTES else 0.0


async def post_events(
    runtime: SessionRuntime,
    events: list[JsonObject],
    *,
    size_bytes: int,
    failure_count: int,
    is_resolved: Callable[[], object],
) -> list[Event]:
    """Return the echoes in the response, or none if `is_resolved()` made the response unnecessary."""
    try:
        echoes = await _send_events(runtime, events, size_bytes, compute_send_timeout(failure_count), is_resolved)
    except APIError as error:
        if error.transient and (failure_count or error.retry_after):
            runtime.log.warning("could not send events", **describe_error(error))
            runtime.set_send_error(error)
            runtime.on_progress()
        raise
    runtime.set_send_error(None)
    return echoes


async def _send_events(
    runtime: SessionRuntime,
    events: list[JsonObject],
    size_bytes: int,
    timeout: float,
    is_resolved: Callable[[], object],
) -> list[Event]:
    if size_bytes <= _MAX_SMALL_BODY_BYTES:
        return await runtime.client.send_events(runtime.session_id, events, retry=False, timeout=timeout)

    # The timeout of a large request is minutes, for which a lost response would block all later requests.
    async def cancel_when_resolved() -> None:
        await runtime.notifier.wait_until(is_resolved)
        await anyio.sleep(LISTING_LAG)  # the response normally follows, and cancelling closes the connection
        tasks.cancel_scope.cancel()

    echoes: list[Event] = []
    async with open_task_group() as tasks:
        tasks.start_soon(cancel_when_resolved)
        try:
            echoes = await runtime.client.send_events(runtime.session_id, events, retry=False, timeout=timeout)
        finally:
            tasks.cancel_scope.cancel()
    return echoes
