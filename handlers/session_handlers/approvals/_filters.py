"""The filters of the inbox's listings."""

import json
from collections.abc import Callable, Mapping
from typing import TypedDict

from ._request import Request, RequestKind, RequestState

_EQUALITY_FILTERS = ("external_id", "tool", "agent", "rule", "kind", "state")


class RequestFilters(TypedDict, total=False):
    """The keyword filters of `Inbox.pending`, `list_resolved` and `list_grants`. All must match; None matches all."""

    session_id: str | None
    """The id of the session or conversation."""
    external_id: str | None
    """The application's id for the session."""
    tool: str | None
    """The full name of the tool."""
    agent: str | None
    """The name of the agent."""
    rule: str | None
    """The rule or approver that escalated the call."""
    kind: RequestKind | None
    """`approval` or `question`."""
    state: RequestState | str | None
    """The state, such as `denied`."""
    metadata: Mapping[str, str] | None
    """Entries that the session's metadata must have."""
    approver: str | None
    """The name of a person who may answer."""
    search: str | None
    """Words that must all appear in the request's text, in any case."""
    when: Callable[[Request], object] | None
    """A plain function that returns True for the requests to list."""


def build_predicate(filters: RequestFilters) -> Callable[[Request], bool]:
    """Return a test of all the filters except `session_id`, which the query applies."""
    if unknown_names := filters.keys() - RequestFilters.__optional_keys__:
        known_names = ", ".join(sorted(RequestFilters.__optional_keys__))
        raise TypeError(f"Unknown filter {min(unknown_names)}=. The filters are {known_names}.")
    if filters.get("kind") not in (None, "approval", "question"):
        raise ValueError(f"kind must be 'approval' or 'question', got {filters.get('kind')!r}.")
    if filters.get("state") not in (None, *RequestState):
        raise ValueError(f"state must be one of {', '.join(RequestState)}, got {filters.get('state')!r}.")
    expected_values = {name: filters.get(name) for name in _EQUALITY_FILTERS if filters.get(name) is not None}
    metadata = filters.get("metadata") or {}
    approver = filters.get("approver")
    words = (filters.get("search") or "").casefold().split()
    when = filters.get("when")

    def matches_request(request: Request) -> bool:
        return (
            all(getattr(request, name) == value for name, value in expected_values.items())
            and metadata.items() <= request.metadata.items()
            and (approver is None or request.can_answer(approver))
            and (not words or all(map(_build_search_text(request).__contains__, words)))
            and (when is None or _require_sync_result(when(request)))
        )

    return matches_request


def _require_sync_result(result: object) -> bool:
    if hasattr(result, "__await__"):  # a coroutine is truthy, so every request would match
        raise TypeError("when= must be a plain function, not an async one.")
    return bool(result)


def _build_search_text(request: Request) -> str:
    texts = [request.id, request.tool, request.by, request.reason, request.answer, *request.metadata.values()]
    texts += [value for _, value in request.facts]
    pending_values: list[object] = [request.input or {}]
    while pending_values:
        match pending_values.pop():
            case dict() as mapping:
                pending_values += [*mapping, *mapping.values()]
            case list() as items:
                pending_values += items
            case value:
                texts.append(value if isinstance(value, str) else json.dumps(value))
    return "\n".join(texts).casefold()
