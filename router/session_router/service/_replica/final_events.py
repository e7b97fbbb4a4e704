"""Resumes a reader of a session that has ended. It needs no attachment, which would list the whole history."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from ..._handler_api.event_selectors import EventType, resolve_event_classes
from ..._http.client import Client
from ...events import Event
from .history_loader import HistoryLoader
from .replay_log import select_events_after


@contextlib.asynccontextmanager
async def open_final_events(
    client: Client, session_id: str, types: Sequence[EventType], after: str
) -> AsyncIterator[AsyncIterator[Event]]:
    """Yield an iterator over the primary thread's events of `types` that follow the id `after`."""
    classes = resolve_event_classes(types or ["*"])
    loader = HistoryLoader(client, session_id, follow=False)
    await loader.load_history(after)

    async def iterate_events() -> AsyncGenerator[Event]:
        for event in select_events_after(loader.entries, after):
            if type(event) in classes:
                yield event

    async with contextlib.aclosing(iterate_events()) as events:
        yield events
