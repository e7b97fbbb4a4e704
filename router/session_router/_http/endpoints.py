"""Validates the arguments of `Client.request`, and parses the response of an arbitrary endpoint."""

import re
from typing import Any
from urllib.parse import unquote

import httpx

from ..events import _json_fallback

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "PUT", "DELETE"})
_METHODS = IDEMPOTENT_METHODS | {"POST", "PATCH"}
_PATH = re.compile(r"/(?!/)[^\x00-\x20\x7f\\#]{0,8191}")


def validate_method(method: str) -> str:
    """Return `method` in upper case."""
    if not isinstance(method, str) or method.upper() not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(sorted(_METHODS))}.")
    return method.upper()


def validate_path(path: str) -> str:
    """Return `path` if appending it to the base URL changes neither the host nor the path prefix."""
    is_valid = isinstance(path, str) and _PATH.fullmatch(path)
    if not is_valid or {".", ".."} & {*re.split(r"[/\\]", unquote(path.partition("?")[0]))}:
        raise ValueError(  # the path is not quoted, because a URL can hold credentials
            'path must start with one "/", as in "/v1/vaults", and have at most 8192 characters. It cannot contain a '
            'host, a "." or ".." segment, "#", a backslash or whitespace. Encode ids with urllib.parse.quote.'
        )
    return path


def is_collection(path: str) -> bool:
    """Whether a POST to `path` creates a top-level resource. The Messages API has its own rate limits."""
    segments = path.partition("?")[0].strip("/").split("/")
    return len(segments) == 2 and segments[1] != "messages"


def parse_response(response: httpx.Response, body: bytes) -> Any:
    """Return None for an empty body, the value of a JSON body, and the bytes of any other."""
    if not body:
        return None
    media_type = response.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type == "application/json" or media_type.endswith("+json"):
        return _json_fallback.parse_json(body)
    if media_type == "text/html" and "request-id" not in response.headers:
        raise ValueError("The body is a proxy's page.")
    return body
