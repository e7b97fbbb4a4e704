"""Decides when a session is parked: its stream is closed until a message, a wake, a wake key or the sweep."""

from functools import partial
from typing import Protocol

import anyio
from attrs import frozen

from ..._core.outcomes import BudgetReached
from ..._handler_api.registry import list_routers
from ..._http.client import Client
from ..._logging import Log, describe_error
from ..._router import Router
from ..._session.attachment import Attachment
from ..._timing import BEST_EFFORT_TIMEOUT, LISTING_LAG
from ...errors import NotFoundError
from .._storage.session_table import NOT_FOUND_MARKER, SUSPENDED_MARKER_PREFIX, RoutingState
from .._storage.stored_progress import StoredProgress
from .supervision import run_supervised
from .sweep import compute_marker

_MIN_SUSPENSION_SECONDS = 5.0
"""A session whose handler resumes within this time stays live, because the next attach would cost more reads."""
_MAX_SUSPENSION_SECONDS = 300 * 86400.0
"""Replaces a longer or infinite timeout in the store."""
_RETRY_DELAY = 60.0


class WakeKeyRegistry(Protocol):
    @property
    def supports_wake_keys(self) -> bool:
        """Whether a session with suspended handlers may be parked."""

    async def register_wake_keys(self, timeouts: dict[str, float]) -> None:
        """Store the session's wake keys, each with the seconds after which it wakes the session without a firing."""


@frozen
class Release:
    """A decision to stop routing a session."""

    state: RoutingState
    marker: str = ""
    """For a parked session, the digest of the session object. The sweep wakes the session when that differs."""


async def wait_for_release(
    attachment: Attachment, progress: StoredProgress, park_after: float, registry: WakeKeyRegistry
) -> Release | None:
    """Wait until the session has ended, or has been idle for `park_after` seconds. None if it became active again."""
    await attachment.wait_until(partial(_is_idle, attachment))
    if attachment.state.turn.end_reason:
        await attachment.wait_until(lambda: attachment.has_dispatched_termination and not attachment.has_finish_retries)
        return Release(RoutingState.ENDED)
    if attachment.state.calls.open_calls and not registry.supports_wake_keys:
        await anyio.sleep(LISTING_LAG)
        return None
    return await _confirm_idle(attachment, progress, park_after, registry)


async def check_missing_session(client: Client, session_id: str, error: Exception) -> Release | None:
    """Park the session if `error` means that it does not exist. A handler's request can also raise a 404."""
    if isinstance(error, NotFoundError):
        try:
            await run_supervised(partial(client.get_session, session_id))
        except Exception as read_error:
            if isinstance(read_error, NotFoundError):
                return Release(RoutingState.PARKED, NOT_FOUND_MARKER)
    return None


async def report_missing_session(router: Router, session_id: str) -> None:
    """Call `handle_missing_session` on `router` and each included router. Errors are logged."""
    for included_router in list_routers(router):
        if isinstance(included_router, Router):
            try:
                with anyio.fail_after(BEST_EFFORT_TIMEOUT):
                    await run_supervised(partial(included_router.handle_missing_session, session_id))
            except Exception as error:
                Log(session=session_id).error("handle_missing_session failed", **describe_error(error))


async def _confirm_idle(
    attachment: Attachment, progress: StoredProgress, park_after: float, registry: WakeKeyRegistry
) -> Release | None:
    """Return None if the session shows activity within `park_after` seconds, or in a listing after that."""
    last_event_key = progress.last_event_key
    wake_times = attachment.get_wake_times()

    def has_activity() -> bool:
        return (
            progress.last_event_key != last_event_key
            or bool(attachment.state.turn.end_reason)
            or attachment.get_wake_times() != wake_times
            or not _is_idle(attachment)
        )

    with anyio.move_on_after(park_after):
        await attachment.wait_until(has_activity)
        return None
    # Activity after this read changes the marker, and activity before it is in the listing.
    try:
        session = await attachment.fetch_session()
    except NotFoundError:
        session = {}  # the listing also detects the deletion, and dispatches it
    await anyio.sleep(LISTING_LAG)
    await attachment.relist_events()
    await attachment.drain_observers()
    if has_activity():
        return None
    # If the session object is ahead of the events, as after an archive, an empty marker makes the next sweep wake it.
    is_consistent = session.get("status") == "idle" and not session.get("archived_at")
    marker = compute_marker(session) if is_consistent else ""
    if wake_times and not (is_consistent and registry.supports_wake_keys):
        # Parked, the session would be woken by each sweep, which runs its approvers again.
        with anyio.move_on_after(_RETRY_DELAY):
            await attachment.wait_until(has_activity)
        return None
    await attachment.save_escalations()
    now = anyio.current_time()
    await registry.register_wake_keys(
        {key: min(wake_time - now, _MAX_SUSPENSION_SECONDS) for key, wake_time in wake_times.items()}
    )
    if has_activity():
        return None
    return Release(RoutingState.PARKED, SUSPENDED_MARKER_PREFIX + marker if wake_times else marker)


def _is_idle(attachment: Attachment) -> bool:
    """Whether the session emits no more events until a client sends one."""
    state = attachment.state
    if state.turn.end_reason:
        return True
    if (
        state.turn.is_running
        or attachment.has_unsent_messages
        or attachment.has_handler_tasks
        or attachment.has_finish_retries
    ):
        return False
    if state.calls.open_calls:
        return _is_suspended(attachment)
    future = attachment.get_next_outcome()
    if state.runs.open_runs:
        return future.is_resolved and isinstance(future.result, BudgetReached)
    return future.is_resolved or not state.turn.has_started


def _is_suspended(attachment: Attachment) -> bool:
    """Whether the session waits only on calls whose handlers are suspended."""
    state = attachment.state
    turn = state.turn
    wake_times = attachment.get_wake_times()
    if not (wake_times and turn.idle_event and turn.stop_reason == "requires_action"):
        return False
    expects_events = (
        turn.sent_events
        or turn.pending_interrupt
        or state.runs.open_runs
        or state.missing_call_ids
        or state.calls.is_waiting_on_worker(turn.idle_event.stop_reason.event_ids)
        or any(thread.working for thread in state.threads.by_id.values())
    )
    return not expects_events and min(wake_times.values()) > anyio.current_time() + _MIN_SUSPENSION_SECONDS
