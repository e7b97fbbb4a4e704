"""The implementations that are compared. The table calls each one a side."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from ..trial import Trial


class ClientOperations(NamedTuple):
    open_stream: Callable[[str], AbstractAsyncContextManager[object]]
    """Takes a session id, and keeps that session's stream open until the context exits."""
    post_message: Callable[[], Awaitable[object]]
    """Sends `USER_MESSAGE` to the trial's session."""


class Side(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def import_statement(self) -> str:
        """The statement that the `import` row times."""

    async def process_stream(self, trial: Trial) -> None:
        """Open the stream, send a message, record every event and answer every call."""

    async def read_history(self, trial: Trial) -> None:
        """Open the stream and read the whole history."""

    def open_client(self, trial: Trial) -> AbstractAsyncContextManager[ClientOperations]:
        """Create a client for the `open-streams` row."""
