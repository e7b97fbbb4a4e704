"""The httpx clients behind one `Client`, pooled so that open streams cannot starve requests."""

import contextlib
import functools
import math
import os
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import anyio
import httpx

from ..errors import ConfigurationError
from .connection_errors import CONNECTION_LIMIT_HINT
from .cookieless import CookielessClient
from .network import create_ssl_context, parse_proxy, validate_proxy_variables
lazy from .aiohttp_client import AiohttpClient

type Transport = httpx.AsyncBaseTransport | Callable[[], httpx.AsyncBaseTransport]

_MAX_IDLE_CLIENTS = 64
_KEEP_ALIVE_TIMEOUT = 5.0  # httpx does not reuse a connection that has been idle for longer


class ConnectionPool:
    """Each request and stream acquires its own httpx client, so each client holds one connection.

    httpx's pool is not used: it blocks at its connection limit, and scans all connections twice for every request.
    """

    def __init__(
        self,
        *,
        auth: httpx.Auth | None,
        transport: Transport | None,
        proxy: str | httpx.Proxy | None,
        trust_env: bool,
        verify: ssl.SSLContext | None,
        aiohttp: bool,
    ) -> None:
        if transport is not None and (proxy or verify):
            raise ConfigurationError("proxy= and verify= do not apply to your own transport. Set them on it instead.")
        if transport is not None and aiohttp:
            raise ConfigurationError("aiohttp=True selects the transport. Pass it or transport=, but not both.")
        if not isinstance(verify, ssl.SSLContext | None):
            raise ConfigurationError(
                "verify must be an ssl.SSLContext, such as ssl.create_default_context(cafile=path)."
            )
        self._client_class = _import_aiohttp_client() if aiohttp else CookielessClient
        self._auth = auth
        self._transport = transport
        self._shared_transport = transport if isinstance(transport, httpx.AsyncBaseTransport) else None
        self._proxy = parse_proxy(proxy, "proxy=", aiohttp=aiohttp) if isinstance(proxy, str) else proxy
        self._trust_env = trust_env
        self._get_ssl_context = functools.cache(lambda: verify or create_ssl_context(trust_env=trust_env))
        if trust_env and transport is None:
            if proxy is None:
                validate_proxy_variables(aiohttp=aiohttp)
            if os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
                self._get_ssl_context()  # otherwise deferred to the first request, as loading certificates is slow
        # Separate limits, so that listings cannot delay an answer.
        self.send_slots = anyio.Semaphore(90, fast_acquire=True)
        self.read_slots = anyio.Semaphore(40, fast_acquire=True)
        self._idle_clients: deque[tuple[httpx.AsyncClient, float]] = deque()
        """Pairs of client and expiry time, in order of release."""
        self._stream_count = 0
        self._is_closed = False
        self._retained_resources: list[contextlib.AbstractAsyncContextManager[object]] = []
        # httpx's read and write timeouts apply to each chunk, so `Deadline` times whole requests. Streams may
        # exhaust a shared transport, and its pool timeout must report that before an answer's own timeout expires.
        self.timeouts = {"connect": 5.0, "pool": 5.0 if self._shared_transport else 30.0}

    @property
    def has_auth(self) -> bool:
        return self._auth is not None

    def is_unsent(self, error: Exception) -> bool:
        """Whether `error` proves that the request did not reach the server."""
        if isinstance(error, httpx.ConnectError | httpx.ProxyError):
            return self._transport is None  # a custom transport may raise these after it has sent the request
        return isinstance(error, httpx.ConnectTimeout | httpx.PoolTimeout)

    def acquire_client(self) -> httpx.AsyncClient:
        client = self._idle_clients.pop()[0] if self._idle_clients else self._create_client()
        client.auth = self._auth  # type: ignore[assignment]
        return client

    async def release_client(self, client: httpx.AsyncClient) -> None:
        self._idle_clients.append((client, anyio.current_time() + _KEEP_ALIVE_TIMEOUT))
        await self.prune_idle_clients()

    async def prune_idle_clients(self) -> None:
        """Close the idle clients that are expired or over the limit. The pool has no task to do this on a timer."""
        idle_clients = self._idle_clients
        now = anyio.current_time()
        while idle_clients and (self._is_closed or len(idle_clients) > _MAX_IDLE_CLIENTS or idle_clients[0][1] < now):
            await _close_shielded(idle_clients.popleft()[0])

    @contextlib.asynccontextmanager
    async def open_stream_client(self, *, should_reuse: bool = False) -> AsyncIterator[httpx.AsyncClient]:
        """Yield a client for one stream. It returns to the pool if `should_reuse`, and is closed otherwise."""
        # httpx has no public accessor for the limit. 10% of it is reserved for requests.
        max_connections = getattr(getattr(self._shared_transport, "_pool", None), "_max_connections", math.inf)
        if self._stream_count + 1 > 0.9 * max_connections:
            raise ConfigurationError(
                f"Streams hold {self._stream_count} of the transport's {max_connections} connections, "
                f"and answers need the rest. {CONNECTION_LIMIT_HINT}"
            )
        client = self.acquire_client()
        if self._auth:
            client.auth = _StreamAuth(self._auth)
        self._stream_count += 1
        try:
            yield client
        finally:
            self._stream_count -= 1
            await (self.release_client(client) if should_reuse else _close_shielded(client))

    async def retain_resource(self, resource: contextlib.AbstractAsyncContextManager[object]) -> None:
        """Enter `resource`, and exit it when another replaces it or the pool closes."""
        if not self._is_closed:
            await resource.__aenter__()
            previous_resources, self._retained_resources = self._retained_resources, [resource]
            await _exit_resources(previous_resources)

    async def aclose(self) -> None:
        self._is_closed = True
        await _exit_resources(self._retained_resources)
        await self.prune_idle_clients()
        if self._shared_transport:
            await _close_shielded(self._shared_transport)

    def _create_client(self) -> httpx.AsyncClient:
        if self._is_closed:
            raise RuntimeError("The client is closed. Use it inside its `async with` block.")
        if self._transport is None:
            try:
                return self._client_class(proxy=self._proxy, trust_env=self._trust_env, verify=self._get_ssl_context())
            except httpx.InvalidURL:  # the other proxy variables are already validated
                raise ConfigurationError("NO_PROXY must be a comma-separated list of hosts and addresses.") from None
        if isinstance(self._transport, httpx.AsyncBaseTransport):
            return CookielessClient(transport=_SharedTransport(self._transport))
        return CookielessClient(transport=self._transport())


async def _close_shielded(closable: httpx.AsyncClient | httpx.AsyncBaseTransport) -> None:
    with anyio.CancelScope(shield=True):
        await closable.aclose()


async def _exit_resources(resources: list[contextlib.AbstractAsyncContextManager[object]]) -> None:
    while resources:
        await resources.pop().__aexit__(None, None, None)


def _import_aiohttp_client() -> type[httpx.AsyncClient]:
    try:
        return AiohttpClient  # resolves the lazy import
    except ImportError as error:
        raise ConfigurationError('aiohttp=True needs an extra: pip install "session-router[aiohttp]"') from error


class _SharedTransport(httpx.AsyncBaseTransport):
    """Wraps a transport that several httpx clients share, so that closing a client does not close it."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._transport.handle_async_request(request)


class _StreamAuth(httpx.Auth):
    """Hides a stream's body from an auth with `requires_response_body`, which would read it indefinitely."""

    def __init__(self, auth: httpx.Auth) -> None:
        self._auth = auth

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        route = request.url.path
        async with contextlib.aclosing(self._auth.async_auth_flow(request)) as flow:
            with contextlib.suppress(StopAsyncIteration):
                request = await anext(flow)
                while True:
                    response = yield request
                    if response.is_success and request.url.path == route:
                        response = httpx.Response(response.status_code, headers=response.headers, request=request)
                    request = await flow.asend(response)
