"""The endpoint for the API's webhooks. Requires the `webhooks` extra."""

import base64
import fnmatch
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio
import msgspec
from attrs import field, frozen

from .._dispatch.isolation import run_isolated
from .._handler_api.signature_checks import check_handler, get_function_name
from .._logging import Log, describe_error
from ..errors import ConfigurationError, SessionError, StoreError, WiringError
from ._replica.service import Service

try:
    import standardwebhooks
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response
    from starlette.types import Receive, Scope, Send
except ImportError as error:
    raise ImportError("Webhooks need an extra: pip install 'session-router[webhooks]'") from error

_MAX_BODY_BYTES = 64 * 1024
_BODY_TIMEOUT = 10.0
_HANDLER_TIMEOUT = 20.0
_CLEANUP_TIMEOUT = 5.0


@frozen(kw_only=True)
class Webhook:
    """A verified change notification. It carries no resource state, and may be delayed, duplicated or lost."""

    id: str
    """The webhook's id, which is the same in each delivery attempt."""
    type: str
    """The webhook's type, such as `session.status_idled`."""
    session_id: str | None
    """The session's id for a `session.*` webhook, otherwise None."""
    data: dict[str, Any] = field(repr=False)
    """The `data` object of the request body."""


type WebhookFunction = Callable[[Webhook], Awaitable[object]]


class _WebhookBody(msgspec.Struct):
    id: str
    data: dict[str, Any]


class Webhooks:
    """An ASGI app that verifies webhooks, wakes the sessions that they name, and runs their handlers.

    Serve it with `app.add_route("/webhooks", webhooks, methods=["POST"])`. Do not use `app.mount`: that answers
    the path without a trailing slash with a 307, and a single 3xx makes Anthropic disable the endpoint.

    Args:
        service: The service whose sessions are woken.
        secret: The endpoint's `whsec_` secret, or several during a rotation.

    Raises:
        ConfigurationError: `secret` is empty or is not base64.
    """

    def __init__(self, service: Service, *, secret: str | Sequence[str]) -> None:
        secrets = [secret] if isinstance(secret, str) else secret
        if not (secrets and all(map(_is_valid_secret, secrets))):
            raise ConfigurationError("secret must be the endpoint's signing secret from the Console (whsec_<base64>).")
        self._service = service
        self._verifiers = [standardwebhooks.Webhook(secret) for secret in secrets]
        self._handlers: list[tuple[tuple[str, ...], WebhookFunction]] = []

    def on[F: WebhookFunction](self, *types: str) -> Callable[[F], F]:
        """Return a decorator that registers a handler: `async def handler(webhook)`.

        Args:
            *types: Webhook types or glob patterns, such as `"session.*"`.

        Raises:
            WiringError: `types` is empty or contains a non-string, or the handler's signature is invalid.
        """
        if not (types and all(isinstance(type, str) for type in types)):
            raise WiringError('types must be one or more strings. Use @webhooks.on("*") for all.')

        def register_handler(function: F) -> F:
            check_handler(function, "webhook handler", {"webhook": [Webhook]})
            self._handlers.append((types, function))
            return function

        return register_handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            status = await self._handle_request(Request(scope, receive))
            await Response(status_code=status, headers={"Allow": "POST"})(scope, receive, send)

    async def _handle_request(self, request: Request) -> int:
        if request.method != "POST":
            return 405
        try:
            with anyio.fail_after(_BODY_TIMEOUT):
                body = await _read_bounded_body(request)
        except TimeoutError, ClientDisconnect:
            return 408
        if body is None:
            return 413
        if not any(_has_valid_signature(verifier, body, request.headers) for verifier in self._verifiers):
            Log().warning("rejected a webhook with an invalid signature or timestamp")
            return 401
        try:
            webhook = _parse_webhook(body)
            if webhook.session_id:
                await self._service.wake(webhook.session_id)
        except SessionError, StoreError:
            return 503
        except ValueError, RecursionError:
            return 400
        return 204 if await self._run_handlers(webhook) else 500

    async def _run_handlers(self, webhook: Webhook) -> bool:
        """Run every matching handler. Return False if one failed, so that the API retries the delivery."""
        succeeded = True
        for patterns, handler in self._handlers:
            if any(fnmatch.fnmatchcase(webhook.type, pattern) for pattern in patterns):
                try:
                    with anyio.fail_after(_HANDLER_TIMEOUT):
                        await run_isolated(partial(handler, webhook), lambda: False, _CLEANUP_TIMEOUT)
                except Exception as error:
                    log = Log(session=webhook.session_id, webhook=webhook.id)
                    log.error("a webhook handler failed", handler=get_function_name(handler), **describe_error(error))
                    succeeded = False
        return succeeded


def _is_valid_secret(secret: object) -> bool:
    if not isinstance(secret, str):
        return False
    key = secret.removeprefix("whsec_").rstrip("=")
    try:
        return bool(base64.b64decode(key + "=" * (-len(key) % 4), validate=True))
    except ValueError:
        return False


def _has_valid_signature(verifier: standardwebhooks.Webhook, body: bytes, headers: Mapping[str, str]) -> bool:
    try:
        verifier.verify(body, dict(headers), json_parse=False)
    except standardwebhooks.WebhookVerificationError, ValueError:
        return False
    return True


async def _read_bounded_body(request: Request) -> bytes | None:
    body = b""
    async with aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                return None
    return body


def _parse_webhook(body: bytes) -> Webhook:
    parsed = msgspec.json.decode(body, type=_WebhookBody)
    webhook_type = msgspec.convert(parsed.data.get("type"), str)
    session_id = None
    if webhook_type.startswith("session."):
        session_id = parsed.data.get("session_id") or parsed.data.get("id")
    return Webhook(id=parsed.id, type=webhook_type, session_id=session_id, data=parsed.data)
