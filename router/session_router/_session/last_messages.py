"""Provides the last messages of a session's user and agents, from memory unless a checkpoint has omitted them."""

import contextlib

import anyio

from .. import events
from .._core.ordering import MIN_SORT_KEY
from .._core.threads import Thread
from .._core.turn_state import TurnState, get_input_text
from .._http.client import Client
from ..errors import APIError

_READ_TIMEOUT = 2.0
_PAGE_SIZE = 10
"""More than one, because queued messages may be listed first."""


class LastMessageReader:
    def __init__(self, client: Client, session_id: str, turn: TurnState) -> None:
        self._client = client
        self._session_id = session_id
        self._turn = turn
        self._lock = anyio.Lock(fast_acquire=True)

    async def read_last_messages(self, thread: Thread) -> tuple[str, str]:
        turn = self._turn
        if turn.last_input_text is None and turn.last_input_key > MIN_SORT_KEY:
            async with self._lock:
                if turn.last_input_text is None:
                    text = await self._fetch_input_text()
                    turn.last_input_text = turn.last_input_text or text
        message = turn.message.value if thread.is_primary else thread.last_message
        return turn.last_input_text or "", message.text if message else ""

    async def _fetch_input_text(self) -> str:
        types = [events.UserMessage.type, events.UserDefineOutcome.type]
        listing = self._client.list_events(self._session_id, types=types, order="desc", limit=_PAGE_SIZE)
        with anyio.move_on_after(_READ_TIMEOUT), contextlib.suppress(APIError):  # no call must fail for want of it
            for event in await listing.next_page() or ():
                if isinstance(event, events.UserMessage | events.UserDefineOutcome) and not event.queued:
                    return get_input_text(event)
        return ""
