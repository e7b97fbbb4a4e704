"""`Client`, with one method for each route of the Managed Agents API, and the runtime's accessors for it."""

import os
import ssl
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack

import anyio
import httpx
from attrs import evolve

from .._backoff import compute_backoff
from ..errors import BadRequestError, ConfigurationError, NotFoundError
from ..events import Event
from . import endpoints
from .bodies import ResponseTooLargeError, parse_event_page, parse_object, parse_object_page
from .connections import ConnectionPool, Transport
from .listing import Listing, Page
from .options import (
    CREATED_AT_FILTERS,
    RequestKeywords,
    RequestOptions,
    convert_to_builtins,
    convert_to_list,
    parse_keywords,
)
from .rate_limiter import PriorityLevel, RateLimiter
from .requester import HttpRequester, build_path
from .settings import build_default_headers, resolve_base_url
from .stream import EventStream
lazy from .sdk_settings import read_sdk_settings

type JsonObject = dict[str, Any]

_STATUS_LAG_TIMEOUT = 5.0
_PAGE_SIZE = 1000
_PAGE_FILTERS = frozenset({"limit", "page"})
_THREAD_FILTERS = _PAGE_FILTERS | {"statuses"}
_EVENT_FILTERS = _PAGE_FILTERS | CREATED_AT_FILTERS | {"order", "types"}
_SESSION_FILTERS = (
    _THREAD_FILTERS
    | CREATED_AT_FILTERS
    | {"agent_id", "agent_version", "deployment_id", "include_archived", "memory_store_id", "order"}
)


class Client:
    """An async client for sessions, threads, agents and environments. Objects are plain dicts.

    Every method accepts the official SDK's `betas`, `workspace_id`, `extra_headers`, `extra_query`, `extra_body` and
    `timeout`, and drops a keyword whose value is `omit` or `NOT_GIVEN`. Every method raises `ValueError` for an
    invalid id or `timeout`, and `TypeError` for an unsupported keyword.

    Args:
        api_key: Defaults to ANTHROPIC_API_KEY, then ANTHROPIC_AUTH_TOKEN.
        auth_token: An access token, used if `api_key` is None.
        base_url: Defaults to ANTHROPIC_BASE_URL, then the public API.
        workspace_id: Required if the key is not tied to one workspace.
        headers: Added to each request. An `anthropic-beta` value is joined with the client's own.
        auth: Signs each request and reconnect, for AWS, Google Cloud and tokens that expire.
        transport: A factory that is called for each connection, or one transport for all of them. Streams may use
            at most 90% of a single transport's connections.
        aiohttp: Use aiohttp's connections, which need less CPU. Requires asyncio and the `aiohttp` extra.
        proxy: Overrides HTTPS_PROXY and the other proxy variables.
        trust_env: If False, no ANTHROPIC_*, proxy or certificate variable is read.
        verify: An SSL context, for a private certificate authority.
        timeout: Seconds for a request, extended while a large body makes progress. An open stream has no timeout.
        max_retries: The retry limit of each request that is safe to repeat.
        reads_per_minute: This client's share of the organization's read limit. None disables both rate limits.
        creates_per_minute: Its share of the limit on creating sessions, agents and environments. None disables it.

    Attributes:
        base_url: The resolved base URL, without a trailing slash.

    Raises:
        ConfigurationError: There is no credential, or an argument or environment variable is invalid.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        auth_token: str | None = None,
        base_url: str | None = None,
        workspace_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx.Auth | None = None,
        transport: Transport | None = None,
        aiohttp: bool = False,
        proxy: str | httpx.Proxy | None = None,
        trust_env: bool = True,
        verify: ssl.SSLContext | None = None,
        timeout: float = 60,
        max_retries: int = 2,
        reads_per_minute: float | None = 1200,
        creates_per_minute: float | None = 300,
    ) -> None:
        if not (timeout > 0 and max_retries >= 0):
            raise ConfigurationError(
                f"timeout must be above zero and max_retries zero or more, got {timeout} and {max_retries}."
            )
        env = os.environ if trust_env else {}
        self.base_url = resolve_base_url(base_url, env)
        self._connection_pool = ConnectionPool(
            auth=auth, transport=transport, proxy=proxy, trust_env=trust_env, verify=verify, aiohttp=aiohttp
        )
        secret = auth_token if api_key is None else api_key
        self._rate_limiter = RateLimiter(reads_per_minute, reads_per_minute and creates_per_minute)
        self._requester = HttpRequester(
            self.base_url,
            build_default_headers(secret, workspace_id, headers or {}, env, has_auth=auth is not None),
            self._connection_pool,
            self._rate_limiter,
            timeout=timeout,
            max_retries=max_retries,
        )
        self._read_priority = PriorityLevel.READ
        self._read_timeout: float | None = None

    @classmethod
    def from_sdk(cls, sdk_client: object, **options: Any) -> Self:
        """Return a client with the address, headers, credentials, proxy and TLS settings of an official SDK client.

        The SDK client renews tokens and signs requests, so keep it open. Closing this client does not close it.

        Args:
            sdk_client: A sync or async client, such as `anthropic.AsyncAnthropic()` or `anthropic.AnthropicAWS()`.
            **options: Other arguments of `Client`, such as `timeout`, `max_retries` and `reads_per_minute`.

        Raises:
            ConfigurationError: `sdk_client` has no credentials, has middleware, or is for Vertex AI.
        """
        if "anthropic" not in sys.modules:
            raise ConfigurationError("from_sdk takes a client such as anthropic.AsyncAnthropic().")
        return cls(**read_sdk_settings(sdk_client, options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections, and the transport if one was passed."""
        await self._connection_pool.aclose()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        json: Any = None,
        headers: Mapping[str, str | None] | None = None,
        betas: Iterable[str] = (),
        workspace_id: str | None = None,
        timeout: float | None = None,
        idempotent: bool | None = None,
    ) -> Any:
        """Call any endpoint with this client's credentials, retries, errors and rate limits.

        Args:
            method: GET, HEAD, POST, PUT, PATCH or DELETE.
            path: A path below the base URL, such as `/v1/vaults`.
            params: Query parameters, encoded as the SDK encodes them. None values are omitted.
            json: The request body.
            headers: Added to the client's headers. None removes one, and `anthropic-beta` values are joined.
            betas: Added to `anthropic-beta`.
            workspace_id: Overrides the client's.
            timeout: Overrides the client's.
            idempotent: Whether to retry a request that may have had an effect. Defaults to False for POST and PATCH.

        Returns:
            The decoded JSON, None for an empty body, or `bytes` for another content type.

        Raises:
            ValueError: `method` or `path` is invalid, or a GET or HEAD has a body.
            APIError: The request failed. Unless `refused` is True, it may have had an effect.
        """
        method = endpoints.validate_method(method)
        path = endpoints.validate_path(path)
        is_read = method in ("GET", "HEAD")
        if is_read and json is not None:
            raise ValueError(f"A {method} request has no body. Pass params= instead of json=.")
        keywords = {"betas": betas, "workspace_id": workspace_id, "timeout": timeout}
        options = evolve(parse_keywords(keywords | {"extra_query": params, "extra_headers": headers}), body=json)
        if is_read:
            priority = self._read_priority
        elif method == "POST" and endpoints.is_collection(path):
            priority = PriorityLevel.CREATE
        else:
            priority = PriorityLevel.UNMETERED
        is_idempotent = method in endpoints.IDEMPOTENT_METHODS if idempotent is None else idempotent
        return await self._requester.fetch_response(
            method, path, priority, endpoints.parse_response, options, is_idempotent=is_idempotent
        )

    async def create_session(self, agent: str | JsonObject, environment_id: str, **fields: Any) -> JsonObject:
        """Create a session and return it.

        Args:
            agent: An agent's id, or an agent reference object.
            environment_id: The environment that the session runs in.
            **fields: Other body fields, such as `title`, `budget`, `async_tools` and `initial_events`.

        Raises:
            APIError: The request failed. It is retried only if it had no effect.
        """
        return await self._create_resource("sessions", {"agent": agent, "environment_id": environment_id, **fields})

    async def get_session(self, session_id: str, **options: Unpack[RequestKeywords]) -> JsonObject:
        """Return a session.

        Args:
            session_id: The session's id.
            **options: The request keywords listed on `Client`.

        Raises:
            APIError: The request failed.
        """
        return await self._get_resource(build_path("sessions", session_id), parse_object, parse_keywords(options))

    async def update_session(self, session_id: str, **fields: Any) -> JsonObject:
        """Update a session and return it.

        Args:
            session_id: The session's id.
            **fields: `title`, `metadata`, `budget` or `agent`. None is sent as null.

        Raises:
            APIError: The request failed.
        """
        return await self._modify_resource(
            "POST", build_path("sessions", session_id), parse_keywords(fields, accepts_fields=True)
        )

    def list_sessions(self, **filters: Any) -> Listing[JsonObject]:
        """List sessions, newest first. Requests are made when the listing is read.

        Args:
            **filters: `statuses`, `agent_id`, `agent_version`, `deployment_id`, `memory_store_id`,
                `include_archived`, `order`, `limit`, `page`, and `created_at_gt`, `_gte`, `_lt` or `_lte`.
        """
        return self._create_listing(
            build_path("sessions"), parse_object_page, filters, _SESSION_FILTERS, page_size=None
        )

    async def archive_session(self, session_id: str, **options: Unpack[RequestKeywords]) -> JsonObject:
        """Archive an idle session, which ends it and keeps its history, and return it.

        Args:
            session_id: The session's id.
            **options: The request keywords listed on `Client`.

        Raises:
            BadRequestError: The session is still not idle after 5 seconds, or has an open workflow run.
            APIError: The request failed for another reason.
        """
        return await self._archive_resource(build_path("sessions", session_id), parse_keywords(options))

    async def delete_session(self, session_id: str, **options: Unpack[RequestKeywords]) -> JsonObject:
        """Delete an idle session with its history and files.

        Args:
            session_id: The session's id.
            **options: The request keywords listed on `Client`.

        Raises:
            BadRequestError: The session is still not idle after 5 seconds, or has an open workflow run.
            APIError: The request failed for another reason.
        """
        try:
            return await self._modify_when_idle("DELETE", build_path("sessions", session_id), parse_keywords(options))
        except NotFoundError as error:
            if error.refused:
                raise
            return {"id": session_id, "type": "session_deleted"}  # deleted by an attempt whose response was lost

    async def send_events(
        self,
        session_id: str,
        events: Iterable[Mapping[str, Any]],
        *,
        retry: bool = True,
        **options: Unpack[RequestKeywords],
    ) -> list[Event]:
        """Send events atomically, and return the events that the server accepted.

        Args:
            session_id: The session's id.
            events: The events, in the API's JSON format.
            retry: Whether to retry a request that had no effect. One that may have been accepted is never repeated.
            **options: The request keywords listed on `Client`.

        Raises:
            APIError: The request failed. Unless `refused` is True, the server may have accepted the events.
        """
        route = build_path("sessions", session_id, "events")
        body = {"events": [event if type(event) is dict else convert_to_builtins(event) for event in events]}
        accepted, _ = await self._requester.send_request(
            "POST",
            route,
            PriorityLevel.UNMETERED,
            parse_event_page,
            parse_keywords(options, body=body),
            is_idempotent=False,
            should_retry=retry,
        )
        return accepted

    def list_events(self, session_id: str, *, thread_id: str | None = None, **filters: Any) -> Listing[Event]:
        """List the events of the primary thread or of one child. Requests are made when the listing is read.

        Args:
            session_id: The session's id.
            thread_id: The thread's id, or None for the primary thread.
            **filters: `limit` and `page`. Without `thread_id`, also `types`, `order`, and `created_at_gt`, `_gte`,
                `_lt` or `_lte`.

        Raises:
            TypeError: A filter is not supported together with `thread_id`.
        """
        if thread_id is None:
            return self._create_listing(
                build_path("sessions", session_id, "events"), parse_event_page, filters, _EVENT_FILTERS
            )
        if unsupported_filters := filters.keys() & (_EVENT_FILTERS - _PAGE_FILTERS):
            raise TypeError(
                f"A thread's events take no {' or '.join(sorted(unsupported_filters))}. Filter the list yourself."
            )
        return self._create_listing(
            build_path("sessions", session_id, "threads", thread_id, "events"), parse_event_page, filters, _PAGE_FILTERS
        )

    def stream_events(
        self,
        session_id: str,
        *,
        thread_id: str | None = None,
        previews: Sequence[str] = (),
        event_deltas: Sequence[str] = (),
        **options: Unpack[RequestKeywords],
    ) -> AbstractAsyncContextManager[EventStream]:
        """Return a context manager that opens the event stream of the primary thread or of one child.

        Args:
            session_id: The session's id.
            thread_id: The thread's id, or None for the primary thread.
            previews: The event types to receive previews of.
            event_deltas: The SDK's name for `previews`.
            **options: The request keywords listed on `Client`. `timeout` applies to opening the stream.

        Raises:
            APIError: The stream could not be opened.
            ConfigurationError: Streams already use 90% of the connections of a single `transport`.
        """
        source = ("events",) if thread_id is None else ("threads", thread_id)
        keywords = {"event_deltas": convert_to_list(previews) + convert_to_list(event_deltas), **options}
        request = parse_keywords(keywords, filters={"event_deltas"})
        return self._requester.open_event_stream(
            build_path("sessions", session_id, *source, "stream"), self._read_priority, request
        )

    def list_threads(self, session_id: str, **filters: Any) -> Listing[JsonObject]:
        """List a session's threads, including the primary and archived ones.

        Args:
            session_id: The session's id.
            **filters: `statuses`, `limit` and `page`.
        """
        return self._create_listing(
            build_path("sessions", session_id, "threads"), parse_object_page, filters, _THREAD_FILTERS
        )

    async def get_thread(self, session_id: str, thread_id: str, **options: Unpack[RequestKeywords]) -> JsonObject:
        """Return a thread.

        Args:
            session_id: The session's id.
            thread_id: The thread's id.
            **options: The request keywords listed on `Client`.

        Raises:
            APIError: The request failed.
        """
        return await self._get_resource(
            build_path("sessions", session_id, "threads", thread_id), parse_object, parse_keywords(options)
        )

    async def archive_thread(self, session_id: str, thread_id: str, **options: Unpack[RequestKeywords]) -> JsonObject:
        """Archive an idle child thread, which frees its slot in the session, and return it.

        Args:
            session_id: The session's id.
            thread_id: The thread's id.
            **options: The request keywords listed on `Client`.

        Raises:
            BadRequestError: The thread is still not idle after 5 seconds.
            APIError: The request failed for another reason.
        """
        return await self._archive_resource(
            build_path("sessions", session_id, "threads", thread_id), parse_keywords(options)
        )

    async def create_agent(self, *, name: str, model: str | JsonObject, **fields: Any) -> JsonObject:
        """Create an agent and return it.

        Args:
            name: The agent's name.
            model: A model id, or a model configuration object.
            **fields: Other body fields, such as `system`, `tools` and `multiagent`.

        Raises:
            APIError: The request failed. It is retried only if it had no effect.
        """
        return await self._create_resource("agents", {"name": name, "model": model, **fields})

    async def get_agent(
        self, agent_id: str, *, version: int | None = None, **options: Unpack[RequestKeywords]
    ) -> JsonObject:
        """Return an agent.

        Args:
            agent_id: The agent's id.
            version: The version to return. Defaults to the latest.
            **options: The request keywords listed on `Client`.

        Raises:
            APIError: The request failed.
        """
        request = parse_keywords({"version": version, **options}, filters={"version"})
        return await self._get_resource(build_path("agents", agent_id), parse_object, request)

    async def update_agent(self, agent_id: str, **fields: Any) -> JsonObject:
        """Create a new version of an agent and return it.

        Args:
            agent_id: The agent's id.
            **fields: The fields to change, and optionally the `version` that is expected to be the latest.

        Raises:
            ConflictError: `version` is not the latest.
            APIError: The request failed for another reason. It is retried only if it had no effect.
        """
        request = parse_keywords(fields, accepts_fields=True)
        has_version = (request.body or {}).get("version") is not None
        return await self._requester.send_request(
            "POST",
            build_path("agents", agent_id),
            PriorityLevel.UNMETERED,
            parse_object,
            request,
            is_idempotent=False,
            is_conditional=has_version,
        )

    async def create_environment(self, *, name: str, **fields: Any) -> JsonObject:
        """Create an environment, the sandbox that sessions run in, and return it.

        Args:
            name: The environment's name.
            **fields: Other body fields, such as `config`.

        Raises:
            APIError: The request failed. It is retried only if it had no effect.
        """
        return await self._create_resource("environments", {"name": name, **fields})

    async def _get_resource[T](self, route: str, parse_body: Callable[[bytes], T], options: RequestOptions) -> T:
        if options.timeout is None and self._read_timeout:
            options = evolve(options, timeout=self._read_timeout)
        return await self._requester.send_request("GET", route, self._read_priority, parse_body, options)

    async def _create_resource(self, kind: str, fields: JsonObject) -> JsonObject:
        options = parse_keywords(fields, accepts_fields=True)
        return await self._requester.send_request(
            "POST", build_path(kind), PriorityLevel.CREATE, parse_object, options, is_idempotent=False
        )

    async def _modify_resource(self, method: str, route: str, options: RequestOptions) -> JsonObject:
        return await self._requester.send_request(method, route, PriorityLevel.UNMETERED, parse_object, options)

    async def _archive_resource(self, route: str, options: RequestOptions) -> JsonObject:
        try:
            return await self._modify_when_idle("POST", f"{route}/archive", options)
        except BadRequestError as error:
            # The server may reject the retry of an archive whose response was lost.
            if not error.refused and (resource := await self._get_resource(route, parse_object, options)).get(
                "archived_at"
            ):
                return resource
            raise

    async def _modify_when_idle(self, method: str, route: str, options: RequestOptions) -> JsonObject:
        """Retry a 400 for a few seconds, because the idle event can precede the server's stored status."""
        deadline = anyio.current_time() + _STATUS_LAG_TIMEOUT
        failure_count = 0
        were_all_refused = True
        while True:
            try:
                return await self._modify_resource(method, route, options)
            except BadRequestError as error:
                were_all_refused = were_all_refused and error.refused
                error.refused = were_all_refused
                if error.code == "workflow_run_open" or anyio.current_time() >= deadline:
                    raise
            await anyio.sleep(compute_backoff(failure_count, initial_delay=0.2, max_delay=2))
            failure_count += 1

    def _create_listing[T](
        self,
        route: str,
        parse_body: Callable[[bytes], tuple[list[T], str | None]],
        keywords: JsonObject,
        filters: Set[str],
        *,
        page_size: int | None = _PAGE_SIZE,
    ) -> Listing[T]:
        options = parse_keywords(keywords, filters=filters)
        query: JsonObject = {"limit": page_size, **options.query}

        def parse_page(body: bytes) -> Page[T]:
            return Page(*parse_body(body), len(body), int(query["limit"] or 0))

        async def fetch_page(cursor: str | None) -> Page[T]:
            while True:
                try:
                    page_query = query | {"page": cursor} if cursor else query
                    return await self._get_resource(route, parse_page, evolve(options, query=page_query))
                except ResponseTooLargeError:  # a few large events must not make the history unreadable
                    if query["limit"] == 1:
                        raise
                    query["limit"] = max((query["limit"] or _PAGE_SIZE) // 10, 1)

        return Listing(fetch_page)


def create_priority_view(client: Client, priority: PriorityLevel, timeout: float | None = None) -> Client:
    """Return a client that shares the connections and limits of `client`, and reads with `priority` and `timeout`."""
    view = object.__new__(type(client))
    view.__dict__ = client.__dict__ | {"_read_priority": priority, "_read_timeout": timeout}
    return view


def get_requester(client: Client) -> HttpRequester:
    return client._requester


def get_rate_limiter(client: Client) -> RateLimiter:
    return client._rate_limiter


def get_connection_pool(client: Client) -> ConnectionPool:
    return client._connection_pool
