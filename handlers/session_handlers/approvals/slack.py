"""A Slack app that answers approval requests and questions with buttons."""

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any
from urllib.parse import parse_qs

import anyio
import msgspec

from session_router import ConfigurationError, Log, StoreError

from . import _slack_blocks as blocks
from ._errors import AnswerError, NotPendingError
from ._inbox import Inbox
from ._names import SLACK_PREFIX, normalize_name

try:
    from slack_sdk import WebClient
    from slack_sdk.signature import SignatureVerifier
    from starlette.background import BackgroundTask
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import Receive, Scope, Send
except ImportError as error:
    raise ImportError("Slack approvals need an extra: pip install 'session-router[slack]'") from error

from ._bodies import read_bounded_body
from ._slack_api import SlackApi, SlackCallError
from ._slack_publisher import POST, UPDATE, Publisher

_RECORD_TIMEOUT = 60.0
"""Seconds after a click during which a failed store write is retried."""
_MAX_REPLY_ATTEMPTS = 3
_BUTTON_ACTIONS = (blocks.ALLOW, blocks.ALLOW_FOR_SESSION, blocks.DENY, blocks.ANSWER)


class _IdObject(msgspec.Struct):
    id: str


class _Action(msgspec.Struct):
    action_id: str
    value: str = ""


class _Click(msgspec.Struct):
    user: _IdObject
    channel: _IdObject
    actions: tuple[_Action]
    state: dict[str, Any] = {}

    @property
    def text(self) -> str:
        return self.state.get("values", {}).get(blocks.REASON, {}).get(blocks.REASON, {}).get("value") or ""


class SlackApprovals:
    """Posts an inbox's requests to a channel inside `running()`, and is the ASGI app that receives the clicks.

    Args:
        inbox: The inbox whose requests to answer.
        token: A bot token with the `chat:write` scope.
        signing_secret: The Slack app's signing secret, which verifies each click.
        channel: The channel to post to. All its members can read the inputs.
        approvers: The member ids, such as `U012AB3CD`, of the users who may answer. In a mapping, each id has the name
            by which `Escalate(approvers=)` and the other front ends know that person. Otherwise it is `slack:ID`.
        base_url: The base URL of Slack's Web API.

    Raises:
        ConfigurationError: If `token`, `signing_secret`, `channel` or `approvers` is empty, or `approvers` is a string
            or has a blank name.
    """

    def __init__(
        self,
        inbox: Inbox,
        *,
        token: str,
        signing_secret: str,
        channel: str,
        approvers: Collection[str] | Mapping[str, str],
        base_url: str = WebClient.BASE_URL,
    ) -> None:
        if not (token and channel and signing_secret and signing_secret.strip()):
            raise ConfigurationError("token=, signing_secret= and channel= must not be empty.")
        if isinstance(approvers, str) or not approvers:
            raise ConfigurationError('approvers= must be a non-empty list of Slack member ids, such as ["U012AB3CD"].')
        names = dict(approvers) if isinstance(approvers, Mapping) else {id: SLACK_PREFIX + id for id in approvers}
        if not all(isinstance(name, str) and normalize_name(name) for name in names.values()):
            raise ConfigurationError('approvers= must map each member id to a name, as in {"U012AB3CD": "ana"}.')
        self._inbox = inbox
        self._channel = channel
        self._names_by_member_id = names
        self._verifier = SignatureVerifier(signing_secret)
        self._api = SlackApi(token, base_url)
        self._click_lock = anyio.Lock()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Post new requests and update changed ones until the block exits. Any number of replicas may run this."""
        try:
            async with self._inbox.store, anyio.create_task_group() as tasks:
                for method in (POST, UPDATE):
                    tasks.start_soon(Publisher(self._inbox, self._api, self._channel, method).publish_forever)
                yield
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            error = group.exceptions[0] if len(group.exceptions) == 1 else group
        else:
            return
        raise error  # outside `except`, so that the group does not replace the error's `__context__`

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection from Slack."""
        if scope["type"] == "http":
            response = await self._handle_request(Request(scope, receive))
            await response(scope, receive, send)

    async def _handle_request(self, request: Request) -> Response:
        body = await read_bounded_body(request)
        if body is None:
            return Response(status_code=413)
        if not self._verifier.is_valid_request(body, dict(request.headers)):
            return Response(status_code=401)
        try:
            click = msgspec.json.decode(parse_qs(body.decode())["payload"][0], type=_Click)
        except KeyError, msgspec.DecodeError:
            return Response()  # a signed request that is not a click
        # Slack waits 3 s for the acknowledgement, and a store write can take longer.
        return Response(background=BackgroundTask(self._process_click, click))

    async def _process_click(self, click: _Click) -> None:
        rejection = await self._try_record_click(click)
        if rejection:
            await self._send_rejection(click, rejection)

    async def _try_record_click(self, click: _Click) -> str | None:
        """Record a click, retrying store errors. If it is rejected, return the explanation for the user."""
        (action,) = click.actions
        if action.action_id not in _BUTTON_ACTIONS and not action.action_id.startswith(blocks.CHOICE_PREFIX):
            return None
        if click.user.id not in self._names_by_member_id:
            return "You are not in the list of approvers."
        deadline = anyio.current_time() + _RECORD_TIMEOUT
        async with self._click_lock:  # in arrival order, so that an allow cannot precede a deny that is being retried
            while True:
                try:
                    await self._record_click(click)
                    return None
                except AnswerError as error:
                    return str(error)
                except StoreError as error:
                    Log().warning("could not record a Slack click", request=action.value, reason=str(error))
                if anyio.current_time() >= deadline:
                    return "The approval store is unavailable. If the request is still pending, click again."
                await anyio.sleep(self._inbox.poll)

    async def _record_click(self, click: _Click) -> None:
        (action,) = click.actions
        by = self._names_by_member_id[click.user.id]
        id, input_version = blocks.parse_button_value(action.value)
        match action.action_id:
            case blocks.DENY:
                await self._inbox.deny(id, click.text, by=by)
            case blocks.ANSWER:
                await self._inbox.answer(id, click.text, by=by)
            case blocks.ALLOW | blocks.ALLOW_FOR_SESSION:
                for_session = action.action_id == blocks.ALLOW_FOR_SESSION
                await self._inbox.allow(id, by=by, for_session=for_session, input_version=input_version)
            case _:
                request = await self._inbox.get(id)
                if request is None:
                    raise NotPendingError(None)
                choices = {f"{blocks.CHOICE_PREFIX}{index}": text for index, text in enumerate(request.choices)}
                await self._inbox.answer(id, choices.get(action.action_id, ""), by=by)

    async def _send_rejection(self, click: _Click, text: str) -> None:
        arguments = {"channel": click.channel.id, "user": click.user.id, **blocks.build_rejection_message(text)}
        for attempt in range(1, _MAX_REPLY_ATTEMPTS + 1):
            try:
                await self._api.call_method("chat.postEphemeral", **arguments)
                return
            except SlackCallError as error:
                if not error.is_transient or attempt == _MAX_REPLY_ATTEMPTS:
                    Log().warning("could not reply in Slack", reason=error.code)
                    return
                await anyio.sleep(error.retry_after or attempt)
