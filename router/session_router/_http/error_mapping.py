"""Maps failed responses and transport exceptions to subclasses of `APIError`."""

import contextlib
import email.utils
import math
import time
from typing import Any

import httpx

from .. import errors
from ..events import _json_fallback
from .connection_errors import describe_cause
from .settings import CREDENTIAL_HEADERS

_ERRORS_BY_STATUS: dict[int, tuple[str, type[errors.APIError]]] = {
    400: ("invalid_request_error", errors.BadRequestError),
    401: ("authentication_error", errors.AuthenticationError),
    402: ("billing_error", errors.BillingError),
    403: ("permission_error", errors.PermissionDeniedError),
    404: ("not_found_error", errors.NotFoundError),
    409: ("conflict_error", errors.ConflictError),
    413: ("request_too_large", errors.RequestTooLargeError),
    429: ("rate_limit_error", errors.RateLimitError),
}
_STATUS_BY_ERROR_TYPE = {name: status for status, (name, _) in _ERRORS_BY_STATUS.items()} | {"overloaded_error": 529}
MAX_RETRY_AFTER = 300.0
"""Seconds. A longer `retry-after` is not retried, and is clamped to this because callers sleep for `retry_after`."""
_SPEND_LIMIT_CODES = ("enforced_spend_limit_reached", "contract_spend_limit_reached")


def create_response_error(response: httpx.Response, body: bytes, *, is_event_stream: bool = False) -> errors.APIError:
    """Return the error for a failed response, or for an `error` frame within a successful one."""
    body = _redact_credentials(body, response.request)
    parsed = None
    with contextlib.suppress(ValueError):
        parsed = _json_fallback.parse_json(body)
    error_type = _get_nested_string(parsed, "error", "type")
    code = _get_nested_string(parsed, "error", "details", "error_code")
    status = _STATUS_BY_ERROR_TYPE.get(error_type or "", 500) if response.is_success else response.status_code
    error_class = errors.ServerError if status >= 500 else _ERRORS_BY_STATUS.get(status, ("", errors.APIError))[1]
    # Reopening an event stream shows whether its error is permanent. Repeating a Messages request is billed.
    is_transient = is_event_stream or status in (408, 409, 429) or status >= 500
    retry_header = response.headers.get("x-should-retry")
    if retry_header == "false":
        is_transient = False
    elif retry_header == "true" and not response.is_success:  # the headers of a 200 predate its error frame
        is_transient = True
    if status == 429 and code in _SPEND_LIMIT_CODES:
        error_class = errors.SpendLimitError
        is_transient = False
    message = _get_nested_string(parsed, "error", "message") or f"The server replied {body[:200]!r}"
    retry_after = _parse_retry_after(response.headers)
    if retry_after and retry_after > MAX_RETRY_AFTER:
        message += f" [retry-after is {retry_after:.0f} s, over the limit of {MAX_RETRY_AFTER:.0f} s]"
    return error_class(
        message,
        status=status,
        type=error_type,
        code=code,
        request_id=response.headers.get("request-id") or _get_nested_string(parsed, "request_id"),
        retry_after=retry_after and min(retry_after, MAX_RETRY_AFTER),
        transient=is_transient,
        refused=status < 500 and status != 408,
    )


def is_retry_forbidden(response: httpx.Response) -> bool:
    """Whether the headers forbid an automatic retry, regardless of the body."""
    headers = response.headers
    return headers.get("x-should-retry") == "false" or (_parse_retry_after(headers) or 0) > MAX_RETRY_AFTER


def create_connection_error(error: Exception, *, is_unsent: bool = False) -> errors.APIConnectionError:
    return errors.APIConnectionError(
        f"The connection to the API failed with {type(error).__name__}: {describe_cause(error)}",
        transient=True,
        refused=is_unsent,
    )


def create_invalid_request_error() -> errors.APIConnectionError:
    return errors.APIConnectionError(
        "The request is not valid HTTP. Check the headers that `auth` sets for line breaks and extra spaces.",
        transient=True,  # the next token may be valid
    )


def create_malformed_response_error(response: httpx.Response) -> errors.APIConnectionError:
    return errors.APIConnectionError(
        "The response is not the API's JSON. It was truncated, or came from a proxy or a wrong base_url.",
        request_id=response.headers.get("request-id"),
        transient=True,
    )


def _redact_credentials(body: bytes, request: httpx.Request) -> bytes:
    """Remove the credentials of `request` from `body`, because a proxy's error page may quote the request."""
    for name in CREDENTIAL_HEADERS:
        secret = request.headers.get(name, "").rpartition(" ")[2]
        if len(secret) >= 8:  # a short placeholder such as "key" would match ordinary words
            body = body.replace(secret.encode(), b"[redacted]")
    return body


def _get_nested_string(value: Any, *path: str) -> str | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None


def _parse_retry_after(headers: httpx.Headers) -> float | None:
    header_value = headers.get("retry-after", "")
    for parse_seconds in (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(header_value),
        lambda: email.utils.parsedate_to_datetime(header_value).timestamp() - time.time(),
    ):
        with contextlib.suppress(ValueError, OverflowError):
            seconds: float = parse_seconds()  # type: ignore[no-untyped-call]
            if 0 < seconds < math.inf:
                return seconds
    return None
