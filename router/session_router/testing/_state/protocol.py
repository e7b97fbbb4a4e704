"""HTTP requests, error responses and JSON helpers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

type JsonObject = dict[str, Any]

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@attrs.define(eq=False)
class Request:
    """A request that the simulator received.

    Attributes:
        method: The HTTP method.
        path: The URL path.
        query: The values of each query parameter.
        headers: The headers, by lowercase name.
        content: The raw body.
    """

    method: str
    path: str
    query: dict[str, list[str]]
    headers: dict[str, str] = attrs.field(repr=False)
    content: bytes = attrs.field(repr=False)
    time: float = 0.0
    """Seconds since the simulator started."""
    status: int | None = None
    """The response status. None before the response, or if the connection was lost."""
    error: str | None = None
    """The message of an error response."""
    accepted: bool = False
    """Whether the server processed the request, regardless of the response."""
    injected: bool = False
    """Whether an injected fault determined the response."""
    body: JsonObject = attrs.field(init=False)
    """The decoded body, or an empty dict if it is not a JSON object."""

    @body.default
    def _decode_body(self) -> JsonObject:
        try:
            body = json.loads(self.content)
        except ValueError, RecursionError:
            return {}
        return body if isinstance(body, dict) else {}

    @property
    def events(self) -> list[JsonObject]:
        """The objects in the body's `events` array."""
        events = self.body.get("events")
        return [event for event in events if isinstance(event, dict)] if isinstance(events, list) else []

    @property
    def credential(self) -> str:
        """The bearer token or API key."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token if scheme == "Bearer" else self.headers.get("x-api-key", "")

    @property
    def betas(self) -> list[str]:
        """The values of the `anthropic-beta` header."""
        return [beta.strip() for beta in self.headers.get("anthropic-beta", "").split(",")]

    def get_param(self, name: str) -> str | None:
        """Return the last value of a query parameter, or None if it is absent.

        Args:
            name: The parameter's name.
        """
        return self.query[name][-1] if name in self.query else None


class HttpError(Exception):
    """An exception that the gateway converts to an error response."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.details: JsonObject = {"error_code": code} if code else {}
        self.headers = headers or {}

    def build_body(self, request_id: str | None = None) -> JsonObject:
        default_type = "api_error" if self.status >= 500 else "invalid_request_error"
        error: JsonObject = {"type": _ERROR_TYPES.get(self.status, default_type), "message": str(self)}
        if self.details:
            error["details"] = self.details
        return {"type": "error", "error": error, "request_id": request_id}


class ConnectionLost(Exception):
    """The server dropped the connection."""


class Unreachable(ConnectionLost):
    """The connection could not be established."""


def require(condition: object, message: str, status: int = 400, code: str | None = None) -> None:
    """Raise `HttpError` with this message, status and error code unless `condition` is truthy."""
    if not condition:
        raise HttpError(message, status, code)


@contextmanager
def reject_malformed_input() -> Iterator[None]:
    """Convert the exceptions that malformed input causes to a 400 response."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise HttpError(f"the request is malformed: {error!r}") from error


def encode_json(value: object) -> bytes:
    # backslashreplace turns a lone surrogate into its JSON escape.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def build_text_blocks(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}]


def get_text(event: JsonObject) -> str:
    content = event.get("content") or ()
    return "".join(block["text"] for block in content if block["type"] == "text")
