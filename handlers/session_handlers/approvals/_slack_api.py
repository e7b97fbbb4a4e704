"""Calls Slack's Web API, and classifies its errors."""

import logging
import re
from functools import partial
from http.client import HTTPException
from typing import Any

import anyio
from slack_sdk import WebClient
from slack_sdk.errors import SlackApiError, SlackClientError
from slack_sdk.web import SlackResponse

_HTTP_TIMEOUT = 10
_MAX_RETRY_AFTER_SECONDS = 300
_RATE_LIMIT_CODES = {"ratelimited", "rate_limited"}
_TRANSIENT_CODES = {"internal_error", "fatal_error", "service_unavailable", "request_timeout", "team_added_to_org"}


class SlackCallError(Exception):
    """A failed call. It keeps only Slack's error code, because the response can quote the message."""

    def __init__(self, code: str, *, is_transient: bool = True, retry_after: int | None = None) -> None:
        super().__init__(code)
        self.code = code
        self.is_transient = is_transient
        self.retry_after = retry_after


class SlackApi:
    """An async wrapper of the Slack SDK's client, without its retries and logging."""

    def __init__(self, token: str, base_url: str) -> None:
        logger = logging.Logger(__name__, logging.CRITICAL)  # the SDK would log messages, including tool inputs
        # The blocking client runs in a worker thread, because the async client needs aiohttp and so excludes trio.
        self._client = WebClient(token, base_url, _HTTP_TIMEOUT, logger=logger, retry_handlers=[])

    async def call_method(self, method: str, **arguments: Any) -> SlackResponse:
        """Make one attempt. Raises SlackCallError."""
        call = partial(self._client.api_call, method, json=arguments)
        try:
            # A separate limiter, so that busy sync tools cannot delay an approval request.
            return await anyio.to_thread.run_sync(call, limiter=anyio.CapacityLimiter(1))
        except SlackApiError as error:
            raise _classify_response(error.response) from None
        except (SlackClientError, OSError, HTTPException, ValueError) as error:
            raise SlackCallError(type(error).__name__) from None


def _classify_response(response: SlackResponse) -> SlackCallError:
    status = response.status_code
    code = str(response.data.get("error") or "") if isinstance(response.data, dict) else ""
    has_code = re.fullmatch(r"[a-z0-9_]{1,60}", code)  # otherwise the response is from a proxy
    if not has_code:
        code = f"HTTP {status}"
    header = next((str(value) for name, value in response.headers.items() if name.lower() == "retry-after"), "")
    if header.isdecimal():
        return SlackCallError(code, retry_after=min(int(header), _MAX_RETRY_AFTER_SECONDS))
    if status == 429 or code in _RATE_LIMIT_CODES:
        return SlackCallError(code, retry_after=1)
    return SlackCallError(code, is_transient=not has_code or status >= 500 or code in _TRANSIENT_CODES)
