"""`Router` connects a registry of handlers to sessions and conversations."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeForm, overload

from ._dispatch.spool import MAX_BACKLOG_BYTES, MAX_QUEUE_BYTES
from ._handler_api.call_decorators import CallDecorators
from ._handler_api.session_decorators import SessionDecorators
from ._http.client import Client
lazy from ._conversation.conversation import Conversation, ConversationOptions
lazy from ._conversation.identity import get_max_client_changes
lazy from ._conversation.message_cache import MessageCache
lazy from ._conversation.message_history import MessageHistory
lazy from ._handler_api.output_tool import OutputTool
lazy from ._handler_api.routes import ToolHandler
lazy from ._handler_api.session import Session
lazy from ._provisioning.request import build_create_request
lazy from ._provisioning.start import route_new_session
lazy from ._provisioning.uploads import Files
lazy from ._session.attachment import Attachment, AttachmentOptions, StoreLocation
lazy from ._store.store import Store


class Router[T = Any](SessionDecorators, CallDecorators):
    """A set of observers, approvers and tools. One router can serve any number of sessions at once.

    Args:
        output_type: The type of `outcome.output`: any that a tool's parameter can have, or a union of them. It adds
            the tool `submit_output`, and also applies to a router that includes this one.

    Raises:
        WiringError: `output_type` has no JSON schema.
    """

    # Overloads, because mypy does not read an argument as a type if the parameter is `TypeForm[T] | None`.
    @overload
    def __init__(self, *, output_type: None = None) -> None: ...
    @overload
    def __init__(self, *, output_type: TypeForm[T]) -> None: ...
    def __init__(self, *, output_type: object = None) -> None:
        super().__init__()
        if output_type is not None:
            tool = OutputTool(output_type)
            self._add_entry(ToolHandler(tool.function, tool=tool))

    @contextlib.asynccontextmanager
    async def attach(
        self,
        client: Client,
        session_id: str,
        *,
        store: StoreLocation = None,
        replay: bool = False,
        follow: bool | None = None,
        shared: bool = False,
        previews: bool = False,
        grace: float = 10,
        max_queue_bytes: int = MAX_QUEUE_BYTES,
        max_backlog_bytes: int = MAX_BACKLOG_BYTES,
        provide: Iterable[object] = (),
    ) -> AsyncIterator[Session[T]]:
        """Route a session's events for the duration of an `async with` block.

        The block is entered once the history has been read. Leaving it neither interrupts the session nor denies
        pending calls.

        Args:
            client: The API client.
            session_id: The id of an existing session.
            store: A `Store`, a path, a URL or `:memory:`. Defaults to `SESSION_ROUTER_STORE`, then to a file in the
                user's state directory.
            replay: Whether observers also receive the history from before the attach.
            follow: True opens the stream of every child thread, and False of none. None opens those that an
                observer's filter selects.
            shared: Whether other clients also answer calls. If True, `wait` never returns `Blocked`.
            previews: Whether to request previews even if no observer selects them, for `Session.events`.
            grace: Seconds to wait on exit for running tools and unsent answers, and again for observers.
            max_queue_bytes: The memory limit for events that observers have not received. The excess goes to a file.
            max_backlog_bytes: The size limit of that file.
            provide: Objects that handlers retrieve by class with `Context.get`.

        Yields:
            The attached session.

        Raises:
            APIError: The API rejected a request, for example because `session_id` does not exist.
            LimitError: The backlog exceeded `max_backlog_bytes`.
            StoreError: The store could not be opened, read or written.
            WiringError: The handlers do not match the session's agent.
        """
        options = AttachmentOptions(
            replay=replay,
            follow=follow,
            shared=shared,
            previews=previews,
            grace=grace,
            max_queue_bytes=max_queue_bytes,
            max_backlog_bytes=max_backlog_bytes,
            provided=tuple(provide),
        )
        store = store if isinstance(store, Store) else Store.get_shared_store(store)
        async with Attachment(self, client, session_id, store, options).route_session() as session:
            yield session

    @contextlib.asynccontextmanager
    async def start_session(
        self,
        client: Client,
        *,
        agent: str | Mapping[str, Any],
        environment_id: str,
        files: Files = (),
        store: StoreLocation = None,
        replay: bool = False,
        follow: bool | None = None,
        shared: bool = False,
        previews: bool = False,
        grace: float = 10,
        max_queue_bytes: int = MAX_QUEUE_BYTES,
        max_backlog_bytes: int = MAX_BACKLOG_BYTES,
        provide: Iterable[object] = (),
        **fields: Any,
    ) -> AsyncIterator[Session[T]]:
        """Create a session, and route its events for the duration of an `async with` block.

        The session gets this router's tools, and the permissions that its policies and approvers need, in addition to
        the agent's own. The stored agent does not change. Leaving the block by an exception or a cancellation
        interrupts the session. Invalid arguments are rejected before anything is uploaded or created.

        Args:
            client: The API client.
            agent: An agent's id, or a reference with a `version` or with overrides.
            environment_id: The environment that the session runs in.
            files: Paths of files to mount in `/mnt/session/uploads` under their own names, or a mapping from the name
                there to a path or to bytes.
            store: As for `attach`.
            replay: As for `attach`. It is implied by `initial_events`.
            follow: As for `attach`.
            shared: As for `attach`.
            previews: As for `attach`.
            grace: As for `attach`.
            max_queue_bytes: As for `attach`.
            max_backlog_bytes: As for `attach`.
            provide: As for `attach`.
            **fields: The API's `title`, `metadata`, `budget`, `resources`, `vault_ids`, `async_tools` and
                `initial_events`, and the request keywords listed on `Client`, except `workspace_id`.

        Yields:
            The attached session.

        Raises:
            APIError: The API rejected a request, for example because the agent does not exist.
            OSError: One of `files` cannot be read.
            StoreError: The store could not be opened, read or written.
            TypeError: A field is unknown or has the wrong type.
            ValueError: A field or a file exceeds one of the API's limits.
            WiringError: A tool's name clashes with one of the agent's, there are too many tools, or a predefined
                subagent would run a guarded tool without asking.
        """
        options = AttachmentOptions(
            replay=replay,
            follow=follow,
            shared=shared,
            previews=previews,
            grace=grace,
            max_queue_bytes=max_queue_bytes,
            max_backlog_bytes=max_backlog_bytes,
            provided=tuple(provide),
        )
        store = store if isinstance(store, Store) else Store.get_shared_store(store)
        request = await build_create_request(
            self,
            client,
            agent=agent,
            environment_id=environment_id,
            files=files,
            fields=fields,
            store=store,
            provided=options.provided,
        )
        async with route_new_session(self, client, request, store, options) as session:
            yield session

    def join_service(self, name: str, store: Store) -> None:
        """Receive a `Service`'s settings. It calls this on its router and each included one. Override it to use them.

        Args:
            name: The service's name.
            store: The service's store.
        """

    async def handle_missing_session(self, session_id: str) -> None:
        """Release what is held for a session that a `Service` cannot attach, because the API returns 404 for it.

        The service calls this on its router and each included one, since no handler runs. Override it to use it. It
        can be called repeatedly, and the session can return, for example after a wrong API key is corrected.

        Args:
            session_id: The id of the session.
        """

    def conversation(
        self,
        client: Client,
        *,
        model: str,
        max_tokens: int,
        id: str | None = None,
        store: StoreLocation = None,
        messages: Iterable[Mapping[str, Any]] = (),
        exported: str | bytes | None = None,
        threads: bool = True,
        max_turns: int = 50,
        grace: float = 10,
        provide: Iterable[object] = (),
        allow_client_change: bool = False,
        **fields: Any,
    ) -> Conversation[T]:
        """Create an agent loop on the Messages API that uses this router's tools, approvers and observers.

        Args:
            client: The API client.
            model: The model id for each request.
            max_tokens: The maximum number of output tokens per request.
            id: If given, the history is stored under this id, and any history already stored there is resumed.
            store: As for `attach`. Calls are claimed in it with or without an `id`.
            messages: The initial history.
            exported: A result of `Conversation.export`, as an alternative to `messages`.
            threads: Whether to keep the history in a server-side thread. If False, each request includes all of it.
            max_turns: The maximum number of replies that one `send` requests before it raises `LimitError`.
            grace: Seconds to wait for running tools, and again for observers, when a turn is cancelled or fails.
            provide: Objects that handlers retrieve by class with `Context.get`.
            allow_client_change: Whether to open a conversation that was stored with another base URL or API key.
            **fields: Other request fields, such as `system`, `thinking`, `betas` and the API's server `tools`.

        Raises:
            TypeError: Both `messages` and `exported` were given.
            ValueError: `messages` or `exported` is malformed.
            ConfigurationError: `id` is empty or contains unprintable characters.
        """
        if exported is not None and messages:
            raise TypeError("Pass messages= or exported=, not both.")
        history = MessageHistory.from_messages(messages) if exported is None else MessageHistory.from_export(exported)
        limits = ConversationOptions(
            threads=threads,
            max_turns=max_turns,
            grace=grace,
            provided=tuple(provide),
            max_client_changes=get_max_client_changes(allow_client_change, is_default_store=store is None),
        )
        fields |= {"model": model, "max_tokens": max_tokens}
        return Conversation(self, client, fields, history, id, store, limits, self._message_cache)

    @cached_property
    def _message_cache(self) -> MessageCache:
        return MessageCache()
