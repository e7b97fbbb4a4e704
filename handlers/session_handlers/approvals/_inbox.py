"""The inbox, which stores escalated calls and questions until a person answers them."""

import annotationlib
import inspect
import os
import secrets
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Unpack

import anyio

from session_router import ConfigurationError, Router, Store, Transaction, WiringError, events

from ..inert import visible
from . import _answer_rules as rules
from ._change_feed import Changes
from ._change_reader import read_changes
from ._errors import InvalidAnswerError, NotPendingError
from ._filters import RequestFilters
from ._input_check import copy_updated_input
from ._names import validate_name
from ._question_delivery import deliver_answer
from ._request import Request
from ._request_handlers import RequestHandlers
from ._request_hooks import RequestHook
from ._request_row import RequestRow, Vote
from ._request_schema import SCHEMA
from ._request_store import RequestStore
from ._request_table import RequestTable

_CHECK_TIMEOUT = 5.0
"""Seconds for which an allow with changed input waits for a router to check it."""


class Inbox(Router):
    """Stores an approval request for each escalated call, and waits for a person to answer it.

    Include it in a router, and answer from any process that uses the same store. Each method that reads or writes
    requests raises `StoreError` if the store is unavailable.

    Args:
        store: The store that is passed to `attach`, with the same default. In a `Service`, the default is the
            service's store.
        name: Separates this application's requests from others in the same store. In a `Service`, the default is
            the service's name.
        poll: The seconds between polls of the store for changes by other processes.
        keep_inputs: Whether a request keeps its input and messages for the 30 days after it is resolved.

    Raises:
        ConfigurationError: If `poll` is not positive.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        name: str = "",
        poll: float = 0.5,
        keep_inputs: bool = False,
    ) -> None:
        super().__init__()
        if not poll > 0:
            raise ConfigurationError(f"poll= must be a positive number of seconds, got {poll!r}.")
        self.name = name
        self.poll = poll
        self._configured_name = name
        self._configured_store = store
        self._service_name: str | None = None
        self._requests = RequestStore(store, name, poll)
        self._handlers = RequestHandlers(self._requests, keep_inputs=keep_inputs)
        self.escalation(self._handlers.request_approval)
        self.on_attach(self._handlers.handle_attach)
        self.on_finish(self._handlers.handle_outcome)
        self.on_answer(self._handlers.handle_router_answer)
        self.on(events.UserToolConfirmation)(self._handlers.handle_confirmation)

    def join_service(self, name: str, store: Store) -> None:
        """Adopt a service's name and store, except where the inbox was given its own. `Service` calls this.

        Args:
            name: The service's name.
            store: The service's store.

        Raises:
            ConfigurationError: If the inbox has no name of its own and has joined a service with another name.
        """
        if not self._configured_name:
            if self._service_name not in (None, name):
                raise ConfigurationError(
                    f"This inbox is in two services, {self._service_name!r} and {name!r}. "
                    "Create an Inbox for each, or pass name=."
                )
            self.name = name
            self._service_name = name
            self._requests.table = RequestTable(name)
        self._requests.location = self._configured_store or store

    async def handle_missing_session(self, session_id: str) -> None:
        """Withdraw the session's pending requests. They reopen if the session returns. `Service` calls this.

        Args:
            session_id: The id of a session for which the API returns 404.
        """
        await self.store.transact(SCHEMA, lambda tx: self._requests.table.withdraw_pending(tx, session_id))

    @property
    def store(self) -> Store:
        """The inbox's store. Enter it with `async with` to keep one connection open while nothing is attached."""
        return self._requests.store

    def on_request[F: RequestHook](self, function: F) -> F:
        """Register a hook that is called for each new pending request: `async def hook(request)`.

        It runs in its own task in the process that routes the call, for at most 30 seconds. Its exceptions go to
        `on_error`, and do not affect the request. If the process stops before the hooks finish, the next attach
        calls them again.

        Args:
            function: The hook.

        Raises:
            WiringError: If `function` is not async, or does not take one argument.
        """
        if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)):
            raise WiringError("A request hook must be async. Write it as `async def hook(request)`.")
        try:
            inspect.signature(function, annotation_format=annotationlib.Format.STRING).bind(None)
        except TypeError:
            raise WiringError("A request hook takes one argument. Write it as `async def hook(request)`.") from None
        self._handlers.hooks.functions.append(function)
        return function

    async def pending(
        self, *, limit: int | None = None, after: str | None = None, **filters: Unpack[RequestFilters]
    ) -> list[Request]:
        """Return the pending requests, oldest first.

        Args:
            limit: The maximum number of requests.
            after: The id of the last request of the previous page.
            **filters: See `RequestFilters`.
        """
        return await self._requests.list_requests("pending", limit, after, filters)

    async def list_resolved(
        self, *, limit: int | None = 100, after: str | None = None, **filters: Unpack[RequestFilters]
    ) -> list[Request]:
        """Return the requests that were resolved in the last 30 days, most recent first.

        Args:
            limit: The maximum number of requests.
            after: The id of the last request of the previous page.
            **filters: See `RequestFilters`.
        """
        return await self._requests.list_requests("resolved", limit, after, filters)

    async def list_grants(
        self, *, limit: int | None = None, after: str | None = None, **filters: Unpack[RequestFilters]
    ) -> list[Request]:
        """Return the requests that were allowed with `for_session=True` and not revoked, oldest first.

        Args:
            limit: The maximum number of requests.
            after: The id of the last request of the previous page.
            **filters: See `RequestFilters`.
        """
        return await self._requests.list_requests("grants", limit, after, filters)

    async def read_changes(self, cursor: str | None = None, *, limit: int = 1000) -> Changes:
        """Return the requests that have changed since `cursor`, at a cost that depends only on their number.

        Args:
            cursor: The `cursor` of the previous result, from any process. Without it, the pending requests are listed.
            limit: The maximum number of requests.
        """
        return await read_changes(self._requests, cursor, limit)

    async def seconds_left(self, sessions: Collection[str] | None = None) -> dict[str, float]:
        """Return the seconds until each pending request expires, by request id and oldest first. It reads no inputs.

        Args:
            sessions: If given, only the requests of the sessions or conversations with these ids are returned.
        """
        return await self.store.transact(SCHEMA, lambda tx: self._requests.table.get_seconds_left(tx, sessions))

    async def get(self, id: str) -> Request | None:
        """Return a pending or resolved request, or None if it does not exist.

        Args:
            id: The request's id.
        """
        row = await self.store.transact(SCHEMA, lambda tx: self._requests.table.get_row(tx, visible(id)))
        return row.build_request() if row else None

    async def wait(self, id: str) -> Request | None:
        """Wait until a request is resolved, and return it, or None if it does not exist.

        Args:
            id: The request's id.
        """
        async with self.store as store:
            row = await self._requests.wait_for_change(store, visible(id), 0)
            while row and row.is_pending:
                row = await self._requests.wait_for_change(store, row.id, row.change_count)
        return row.build_request() if row else None

    async def allow(
        self,
        id: str,
        *,
        by: str,
        for_session: bool = False,
        updated_input: Mapping[str, Any] | None = None,
        input_version: int | None = None,
    ) -> Request:
        """Allow a request's call, and return the request. It stays pending until enough people have allowed it.

        Args:
            id: The request's id.
            by: The name of the person who answers. A second allow by one person has no effect.
            for_session: Whether to also allow the session's later calls to the tool with identical input.
            updated_input: The whole input to run instead. It restarts the count of approvals, once the session's
                router has checked it. If none does within 5 seconds, the returned request has `unchecked_by`.
            input_version: The `input_version` of the request that the person saw. Defaults to the current one.

        Raises:
            NotPendingError: If the request is already resolved, has expired or does not exist.
            NotEligibleError: If `by` is not one of the request's approvers.
            InputChangedError: If `input_version` is out of date.
            InvalidAnswerError: If `updated_input` or `for_session` is refused, or the request is a question.
            ValueError: If `by` is blank, or `updated_input` is not JSON or exceeds 4 MiB or 64 levels.
        """
        vote = Vote(
            nonce=secrets.token_hex(8),
            by=validate_name(by),
            for_session=bool(for_session),
            updated_input=copy_updated_input(updated_input),
            input_version=input_version,
        )
        nonce = vote["nonce"]
        async with self.store as store:
            row: RequestRow | None = await self._record_answer(store, id, partial(rules.apply_vote, vote=vote), nonce)
            with anyio.move_on_after(_CHECK_TIMEOUT):
                while row and rules.is_vote_queued(row, nonce):
                    row = await self._requests.wait_for_change(store, row.id, row.change_count)
        return rules.check_vote_outcome(row, nonce)

    async def deny(self, id: str, reason: str = "", *, by: str) -> Request:
        """Deny a request's call, whatever approvals it has, or decline a question. Return the resolved request.

        Args:
            id: The request's id.
            reason: The explanation that is sent to the agent.
            by: The name of the person who answers.

        Raises:
            NotPendingError: If the request is already resolved, has expired or does not exist.
            NotEligibleError: If `by` is not one of the request's approvers.
            ValueError: If `by` is blank.
        """
        denial = partial(rules.apply_denial, by=validate_name(by), reason=_validate_text("reason", reason))
        return (await self._record_answer(self.store, id, denial, secrets.token_hex(8))).build_request()

    async def answer(self, id: str, text: str, *, by: str) -> Request:
        """Answer a question, and return the resolved request.

        Args:
            id: The request's id.
            text: The answer, which must be one of the question's choices if it has any.
            by: The name of the person who answers.

        Raises:
            NotPendingError: If the request is already resolved, has expired or does not exist.
            NotEligibleError: If `by` is not one of the request's approvers.
            InvalidAnswerError: If `text` is blank or not a choice, or the request is not a question.
            ValueError: If `by` is blank.
        """
        answer = partial(rules.apply_text_answer, by=validate_name(by), text=_validate_text("text", text))
        return (await self._record_answer(self.store, id, answer, secrets.token_hex(8))).build_request()

    async def revoke_grant(self, id: str, *, by: str) -> Request:
        """Revoke a session grant, so that later calls are escalated again. Return its request.

        Args:
            id: The id of a request from `list_grants`. Other grants of the same calls are revoked too.
            by: The name of the person who revokes it.

        Raises:
            InvalidAnswerError: If the request does not exist, or was not allowed with `for_session=True`.
            ValueError: If `by` is blank.
        """
        by = validate_name(by)
        table = self._requests.table

        def revoke_grants(tx: Transaction) -> RequestRow | None:
            row = table.get_row(tx, visible(id))
            if row and row.for_session:
                table.revoke_grants(tx, row, by)
            return table.get_row(tx, visible(id))

        row = await self.store.transact(SCHEMA, revoke_grants, durable=True)
        if not (row and row.details.revoked_by):
            message = "That request is not a session grant." if row else "No such request."
            raise InvalidAnswerError(row.build_request() if row else None, message)
        return row.build_request()

    async def _record_answer(
        self, store: Store, id: str, apply_answer: Callable[[RequestRow], None], nonce: str
    ) -> RequestRow:
        def apply_once(tx: Transaction, row: RequestRow) -> bool:
            if nonce in row.details.nonces:  # the commit succeeded, but its response was lost
                return False
            apply_answer(row)
            if row.details.kind == "approval" or deliver_answer(tx, row):
                row.details.nonces.append(nonce)
            return True

        table = self._requests.table
        row = await self._requests.write_row(
            store, lambda tx: table.update_row(tx, visible(id), partial(apply_once, tx)), durable=True
        )
        if not (row and nonce in row.details.nonces):
            raise NotPendingError(row.build_request() if row else None)
        return row


def _validate_text(parameter: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{parameter} must be a string, got {type(text).__name__}.")
    return text
