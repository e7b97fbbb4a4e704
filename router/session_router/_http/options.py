"""Splits a method's keywords into query, body, headers and timeout, as the official SDK does."""

import datetime
import enum
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypedDict
from urllib.parse import urlencode

from attrs import Factory, frozen

CREATED_AT_FILTERS = frozenset({"created_at", "created_at_gt", "created_at_gte", "created_at_lt", "created_at_lte"})

# The API has no such fields, and their values can hold credentials.
_LOCAL_KEYWORDS = frozenset(
    {"api_key", "auth", "auth_token", "base_url", "client", "default_headers", "default_query", "headers"}
    | {"max_retries", "params", "provide", "proxy", "retry", "store", "verify"}
)


class RequestKeywords(TypedDict, total=False):
    """The keywords that every method of `Client` accepts."""

    betas: Iterable[str]
    workspace_id: str | None
    extra_headers: Mapping[str, Any] | None
    extra_query: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    timeout: float | None


_REQUEST_KEYWORDS = RequestKeywords.__optional_keys__


@frozen
class RequestOptions:
    query: dict[str, Any] = Factory(dict)
    body: Any = None
    headers: dict[str, str | None] = Factory(dict)
    """None removes one of the client's headers."""
    timeout: float | None = None


def parse_keywords(
    keywords: Mapping[str, Any],
    *,
    filters: Set[str] = frozenset(),
    body: dict[str, Any] | None = None,
    accepts_fields: bool = False,
) -> RequestOptions:
    """`filters` names the query parameters. If `accepts_fields`, keywords are added to `body` instead."""
    provided = {name: value for name, value in keywords.items() if not is_omitted(value)}
    fields = {name: value for name, value in provided.items() if name not in _REQUEST_KEYWORDS}
    query: dict[str, Any] = {}
    if accepts_fields:
        if local_keywords := fields.keys() & _LOCAL_KEYWORDS:
            raise TypeError(f"{min(local_keywords)}= is not a field of the API. Pass it to Client() or attach().")
        body = {**(body or {}), **fields}
    elif unknown_keywords := fields.keys() - filters:  # a server that ignores a misspelt filter returns everything
        expected = ", ".join(sorted(filters | _REQUEST_KEYWORDS))
        raise TypeError(f"Unexpected keyword {min(unknown_keywords)}=. Expected one of {expected}.")
    else:
        query = _build_query(fields)
    query.update(provided.get("extra_query") or {})
    if extra_body := provided.get("extra_body"):
        body = {**(body or {}), **extra_body}
    return RequestOptions(query, body, _build_headers(provided), _validate_timeout(provided.get("timeout")))


def is_omitted(value: object) -> bool:
    """Whether `value` is the SDK's `omit` or `NOT_GIVEN`. Neither can exist unless the SDK is loaded."""
    sdk = sys.modules.get("anthropic")
    return sdk is not None and isinstance(value, (sdk.Omit, sdk.NotGiven))


def convert_to_builtins(value: Any) -> Any:
    """Convert what the SDK accepts in a body and msgspec does not: sentinels, models, mappings and iterables."""
    if isinstance(value, Mapping):
        return {key: convert_to_builtins(item) for key, item in value.items() if not is_omitted(item)}
    if hasattr(value, "model_dump"):
        exclude = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude=exclude)
    if isinstance(value, str):
        return str.__str__(value)  # msgspec rejects subclasses
    if _is_collection(value):
        return [convert_to_builtins(item) for item in value]
    return value


def encode_query(query: Mapping[str, Any], separator: str = "?") -> str:
    pairs = [pair for name, value in query.items() for pair in _flatten_parameter(name, value)]
    return separator + urlencode(pairs) if pairs else ""


def convert_to_list(values: Iterable[str] | None) -> list[str]:
    if values is None or is_omitted(values):
        return []
    return [values] if isinstance(values, str) else list(values)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | memoryview)


def _flatten_parameter(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if value is None or is_omitted(value):
        return
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_parameter(f"{name}[{key}]", item)
    elif _is_collection(value):
        for item in value:
            yield from _flatten_parameter(f"{name}[]", item)
    elif isinstance(value, enum.Enum):
        yield from _flatten_parameter(name, value.value)
    elif isinstance(value, datetime.date):
        yield name, value.isoformat()
    elif isinstance(value, bool):
        yield name, str(value).lower()
    else:
        yield name, str(value)


def _build_query(filters: dict[str, Any]) -> dict[str, Any]:
    query = {}
    for name, value in filters.items():
        if name in ("types", "statuses"):
            query[name] = convert_to_list(value)  # an iterator would be empty on the second page
        elif name == "created_at":
            if not isinstance(value, Mapping | None):
                raise TypeError('created_at must be a mapping such as {"gte": time}. Or use created_at_gte=time.')
            query |= {f"created_at[{bound}]": time for bound, time in (value or {}).items()}
        elif name not in CREATED_AT_FILTERS:
            query[name] = value
        elif value is not None:
            query[f"created_at[{name.removeprefix('created_at_')}]"] = value
    return query


def _build_headers(keywords: dict[str, Any]) -> dict[str, str | None]:
    headers: dict[str, str | None] = {}
    if workspace_id := keywords.get("workspace_id"):
        headers["anthropic-workspace-id"] = workspace_id
    for name, value in (keywords.get("extra_headers") or {}).items():
        headers[name.strip().lower()] = None if is_omitted(value) else value
    if betas := convert_to_list(keywords.get("betas")):
        headers["anthropic-beta"] = ",".join([*betas, headers.get("anthropic-beta") or ""])
    return headers


def _validate_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, got {type(timeout).__name__}.")
    if not timeout > 0:
        raise ValueError(f"timeout must be above zero, got {timeout}.")
    return timeout
