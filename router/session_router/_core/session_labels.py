"""A session's title, metadata and external id, from its session object and its `session.updated` events."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ..events import SessionUpdated
from ..events._decoding import convert_object
from .ordering import MIN_SORT_KEY, Latest, SortKey

MARK_KEY = "session_router"
"""The metadata key that identifies a create request, because the API has no idempotency key."""


def format_mark(token: str, external_id: str = "") -> str:
    """Return the value of `MARK_KEY`. `token` is unique to one session, and contains no space."""
    return f"{token} {external_id}" if external_id else token


class SessionLabels:
    def __init__(self) -> None:
        self._title: Latest[str | None] = Latest()
        self._metadata: Latest[dict[str, str | None]] = Latest()

    @property
    def title(self) -> str | None:
        return self._title.value

    @property
    def metadata(self) -> dict[str, str]:
        items = (self._metadata.value or {}).items()
        return {key: value for key, value in items if key != MARK_KEY and value is not None}

    @property
    def external_id(self) -> str | None:
        mark = (self._metadata.value or {}).get(MARK_KEY) or ""
        return mark.partition(" ")[2] or None

    def record_session(self, session: Mapping[str, Any]) -> None:
        # The object includes the updates up to `updated_at`. No event reports metadata that was cleared.
        updated_at = convert_object(session.get("updated_at"), datetime)
        sort_key = (updated_at.replace(tzinfo=updated_at.tzinfo or UTC), 0) if updated_at else MIN_SORT_KEY
        self._title.set_if_newer(session.get("title"), sort_key)
        self._metadata.set_if_newer(session.get("metadata") or {}, sort_key)

    def record_update(self, event: SessionUpdated, sort_key: SortKey) -> None:
        if "title" in event.raw:
            self._title.set_if_newer(event.title, sort_key)
        if event.metadata is not None:
            self._metadata.set_if_newer(event.metadata, sort_key)
