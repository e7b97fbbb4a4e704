"""The public `Conversation` class."""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import Any, Concatenate

import anyio
from attrs import field, frozen, validators

from .._core.threads import Thread
from .._handler_api.content import Content, JsonObject, build_blocks, sanitize_text
from .._handler_api.registry import Registry, get_routes
from .._http.client import Client, get_connection_pool
from .._logging import Log
from .._store.store import Store, get_backend
from ..errors import ConfigurationError, SessionError
from .event_emitter import Listener
from .fields import validate_fields
from .history_store import HistoryStore, delete_call_records
from .identity import compute_identity
from .message_cache import MessageCache
from .message_history import MessageHistory
from .message_rules import wait_for_deferrals
from .model_requester import ModelRequester, Traffic
from .reply import Reply
from .reply_calls import UndeliveredResults, build_open_calls
from .request_settings import RequestSettings
from .streaming import ReplyStream, open_reply_stream
from .turn_runner import TurnRunner
from .turn_runtime import TurnRuntime, run_in_child_task

type Messages = Iterable[Mapping[str, Any]]
type _Method[C, **P, T] = Callable[Concatenate[C, P], Coroutine[Any, Any, T]]


def _shield_stored_lock[C: Conversation, **P, T](method: _Method[C, P, T]) -> _Method[C, P, T]:
    """Decorate a method that takes the stored lock. If cancelled during a commit, it would leak it for a lease."""

    @wraps(method)
    async def call_method(self: C, /, *args: P.args, **kwargs: P.kwargs) -> T:
        invoke = partial(method, self, *args, **kwargs)
        return await (run_in_child_task(invoke) if self._history_store else invoke())

    return call_method


@frozen(kw_only=True)
class ConversationOptions:
    """The options of `Router.conversation` that are not request fields."""

    threads: bool
    max_turns: int = field(validator=[validators.instance_of(int), validators.gt(0)])
    grace: float = field(validator=validators.ge(0))
    provided: tuple[object, ...] = field(repr=False)
    max_client_changes: int
    """How many of the endpoint and the credential may differ from those stored with the history."""


class Conversation[T = Any]:
    """An agent loop on the Messages API, created by `Router.conversation`. It does not need to be closed."""

    def __init__(
        self,
        router: Registry,
        client: Client,
        fields: Mapping[str, Any],
        history: MessageHistory,
        id: str | None,
        store: str | os.PathLike[str] | Store | None,
        options: ConversationOptions,
        message_cache: MessageCache,
    ) -> None:
        if id is not None and not (isinstance(id, str) and id and id.isprintable()):
            raise ConfigurationError("A conversation's id= must be a non-empty string of printable characters.")
        self.id = id or f"conv_{secrets.token_hex(12)}"
        """The id of the conversation, which handlers receive as `ctx.origin`."""
        self.thread = Thread(self.id, is_primary=True, announced=True)
        """The state, open calls and usage, which handlers receive as `ctx.thread`."""
        self._router = router
        self._client = client
        self._options = options
        self._fields = validate_fields(fields)
        self._store_location = store
        self._is_store_retained = False
        self._log = Log(conversation=self.id)
        self._requester = ModelRequester(client, self._log, threads=options.threads)
        self._message_cache = message_cache
        self._history_store = (
            HistoryStore(id, self._log, compute_identity(client, id), options.max_client_changes, message_cache)
            if id
            else None
        )
        self._lock = anyio.Lock(fast_acquire=True)
        self._runtime: TurnRuntime | None = None
        self._settings: RequestSettings | None = None
        self._undelivered: UndeliveredResults = {}
        self._is_loaded = False
        self._is_attached = False
        """Whether the attach handlers have seen this history."""
        self._history = history
        self._update_open_calls()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, in the API's form. To change it, use `edit`."""
        return self._history.decode_messages()

    @property
    def traffic(self) -> Traffic:
        """The requests and bytes sent, and the replays with their reasons."""
        return self._requester.traffic

    async def send(self, *content: Content | Sequence[Content]) -> Reply[T]:
        """Send a message, run the tools that the model calls, and return its last reply.

        Calls that an earlier turn left open are cancelled; to run them, call `resume` first. If this raises or is
        cancelled before the first reply is complete, the message is not in the history. After that point, `resume`
        continues the turn.

        If tools return `Defer`, this returns the reply that called them, with `deferred_calls`. While a call is
        deferred, its `on_message` applies to the message.

        Args:
            *content: The strings and blocks of one user message, or sequences of them.

        Raises:
            ValueError: `content` is empty or blank.
            APIError: A request failed, and retries did not fix it.
            LimitError: The model has not finished after `max_turns` replies.
            SessionError: A handler of this conversation called it, or another process took over the turn.
            StoreError: The store could not be read or written.
            ConfigurationError: The history was stored by a client with another endpoint or credential.
            WiringError: A gate names a tool that is not registered.
        """
        return await self._send_message(_build_message_content(content), None)

    def stream(self, *content: Content | Sequence[Content]) -> AbstractAsyncContextManager[ReplyStream[T]]:
        """Like `send`, but return a context manager that yields the turn's `ReplyStream`.

        Leaving the block early cancels the turn. The errors of `send` are raised by the stream, or on exit.

        Args:
            *content: The strings and blocks of one user message, or sequences of them.

        Raises:
            ValueError: `content` is empty or blank.
        """
        return open_reply_stream(partial(self._send_message, _build_message_content(content)))

    @_shield_stored_lock
    async def resume(self) -> Reply[T] | None:
        """Finish a turn that was interrupted, in this or another process.

        Returns:
            The last reply of the turn, or None if no turn is unfinished. It has `deferred_calls` if some still wait.

        Raises:
            RouterError: The same subclasses as `send`.
        """
        async with self._open_turn() as turn:
            return await self._run_turn(turn, None) if self._history.is_unfinished else None

    @_shield_stored_lock
    async def cancel_calls(self) -> None:
        """Close the open calls of an unfinished turn without running them.

        The model receives their error results with the next message.

        Raises:
            SessionError: A handler of this conversation called it, or another process took over the turn.
            StoreError: The store could not be read or written.
        """
        async with self._open_turn() as turn:
            await turn.cancel_calls()

    def update(self, **fields: Any) -> None:
        """Change request fields, starting with the next request.

        Args:
            **fields: Fields of the Messages API. A value of None removes the field.

        Raises:
            ConfigurationError: A keyword is not a request field, a value is not JSON, or a required field is removed.
        """
        self._fields = validate_fields(self._fields | fields)
        if "container" in fields:
            self._history.metadata.container_id = None

    @_shield_stored_lock
    async def edit(self, messages: Messages | Callable[[list[dict[str, Any]]], Messages]) -> None:
        """Replace the history, after any running turn has ended.

        Args:
            messages: The new messages, or a function that receives the latest messages and returns the new ones.

        Raises:
            ValueError: A message is malformed, or tool calls and results do not match.
            SessionError: A handler of this conversation called it, or another process took over the lock.
            StoreError: The store could not be read or written.
        """
        async with self._lock_history() as store:
            self._set_history(
                self._history.copy_with_messages(messages(self.messages) if callable(messages) else messages)
            )
            self._requester.enable_threads()
            if self._history_store:
                await self._history_store.save_history(store, self._history)

    def fork(self, *, id: str | None = None, **fields: Any) -> Conversation[T]:
        """Return an independent conversation with a copy of the history.

        Args:
            id: The id to store the new conversation under. With None, its history is not stored.
            **fields: Request fields to change, as for `update`.

        Raises:
            ConfigurationError: `id` or a field is invalid.
            SessionError: The stored history has not been loaded. Await `load` first.
        """
        history = MessageHistory.from_export(self.export())
        return Conversation(
            self._router,
            self._client,
            self._fields | fields,
            history,
            id,
            self._store_location,
            self._options,
            self._message_cache,
        )

    def export(self) -> str:
        """Return the history as JSON, without request fields, for `Router.conversation(exported=...)`.

        Raises:
            SessionError: The stored history has not been loaded. Await `load` first.
        """
        if self._history_store and not (self._is_loaded or self._history.messages):
            raise SessionError("This conversation has not read its store yet. Await load() before export() or fork().")
        return self._history.export_json()

    async def load(self) -> None:
        """Update `messages` from the store, even while another process is running a turn.

        Raises:
            ConfigurationError: The history was stored by a client with another endpoint or credential.
            SessionError: A handler of this conversation called it.
            StoreError: The store could not be read.
        """
        self._check_not_in_handler()
        async with self._lock:
            store = self._resolve_store()
            self._apply_stored_history(await self._history_store.load_history(store) if self._history_store else None)

    @_shield_stored_lock
    async def delete(self) -> None:
        """Delete the history, saved results and business keys. Approvals do not apply to the id's next use.

        Raises:
            SessionError: A handler of this conversation called it, or another process took over the lock.
            StoreError: The store could not be read or written.
        """
        await self.cancel_calls()
        async with self._lock_history() as store:
            if self._history_store:
                await self._history_store.delete_history(store)
            elif get_backend(store).has_database():
                await delete_call_records(store, self.id)
            self._set_history(MessageHistory())

    @_shield_stored_lock
    async def _send_message(self, content: str | list[JsonObject], listener: Listener | None) -> Reply:
        send_time = anyio.current_time()
        while True:
            async with self._open_turn(listener) as turn:
                action = await turn.apply_message(content, send_time)
                if action != "wait":
                    return await self._run_turn(turn, content if action == "send" else None)
            # Without the lock, so that another caller can still resume the turn or cancel its calls.
            self._log.info("waiting", waiting_for="the deferred calls to end, before sending a message")
            await wait_for_deferrals(self._resolve_store(), self.id)

    async def _run_turn(self, turn: TurnRunner, content: str | list[JsonObject] | None) -> Reply:
        return await turn.run_turn(content, self._requester, self._get_validated_settings, self._options.max_turns)

    @contextlib.asynccontextmanager
    async def _open_turn(self, listener: Listener | None = None) -> AsyncIterator[TurnRunner]:
        async with self._lock_history() as store:
            self._runtime = TurnRuntime(
                self._router,
                self._client,
                store,
                self.id,
                self._log,
                history=self._history,
                provided=self._options.provided,
            )
            turn = TurnRunner(
                self._runtime, self.thread, self._history, self._history_store, self._undelivered, listener
            )
            try:
                async with turn.open_turn(self._options.grace):
                    if not self._is_attached:
                        await turn.run_attach_handlers()
                        self._is_attached = True
                    yield turn
            finally:
                self._runtime = None

    @contextlib.asynccontextmanager
    async def _lock_history(self) -> AsyncIterator[Store]:
        """Lock the conversation against other tasks and processes, and load its latest history."""
        self._check_not_in_handler()
        async with self._lock:
            store = self._resolve_store()
            if not get_backend(store).is_referenced:  # opening and closing it would cost more than the rest of a turn
                await get_connection_pool(self._client).retain_resource(store)
            if self._history_store:
                async with store, self._history_store.hold_lock(store) as stored_history:
                    self._apply_stored_history(stored_history)
                    yield store
            else:
                yield store

    def _apply_stored_history(self, stored_history: MessageHistory | None) -> None:
        if stored_history:
            self._set_history(stored_history)
        self._is_loaded = True
        self._update_open_calls()

    def _set_history(self, history: MessageHistory) -> None:
        if history.generation != self._history.generation:
            self._undelivered.clear()
        self._history = history
        self._is_attached = False
        self._update_open_calls()

    def _update_open_calls(self) -> None:
        self.thread.calls = build_open_calls(self._history, get_routes(self._router), self.id)

    def _resolve_store(self) -> Store:
        store = (
            self._store_location
            if isinstance(self._store_location, Store)
            else Store.get_shared_store(self._store_location)
        )
        if not self._is_store_retained and get_backend(store).retain_for_owner(
            self
        ):  # otherwise claims would be lost between turns
            self._store_location = store
            self._is_store_retained = True
        return store

    def _get_validated_settings(self) -> RequestSettings:
        """Return the request settings. Rebuild and validate them if the fields or the routes have changed."""
        routes = get_routes(self._router)
        settings = self._settings
        if settings is None or settings.fields is not self._fields or settings.routes is not routes:
            settings = RequestSettings(self._fields, routes)
            routes.check_gates()
            for check in routes.agent_checks:
                check.function(settings.agent_definition)
            self._settings = settings
        return settings

    def _check_not_in_handler(self) -> None:
        if self._runtime and self._runtime.is_in_handler:
            raise SessionError("A handler cannot wait for its own conversation, whose turn is waiting for the handler.")


def _build_message_content(arguments: tuple[Content | Sequence[Content], ...]) -> str | list[JsonObject]:
    content: list[Any] = []
    for argument in arguments:
        content += argument if isinstance(argument, list | tuple) else [argument]
    content_blocks = build_blocks(content)
    if not content_blocks:
        raise ValueError("content must have at least one block or string that is not blank.")
    return sanitize_text(content[0]) if len(content) == 1 and isinstance(content[0], str) else content_blocks
