"""A `Session` without a connection, for a session that is recorded or is not created yet."""

from typing import NoReturn, cast

from .._core.session_state import SessionState
from ..errors import SessionError
from .session import Session, SessionController


class _DetachedController:
    def __init__(self, session_id: str, state: SessionState) -> None:
        self.session_id = session_id
        self.state = state

    def __getattr__(self, name: str) -> NoReturn:
        raise SessionError("This session is recorded or not created yet, so only its properties can be read.")


def create_detached_session(session_id: str, state: SessionState) -> Session:
    """Return a view of `state` whose methods raise `SessionError`."""
    return Session(cast(SessionController, _DetachedController(session_id, state)))
