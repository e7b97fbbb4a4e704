"""Sends requests and opens streams, with retries and rate limiting."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from urllib.parse import quote

import anyio
import httpx

from .._backoff import compute_backoff
from ..errors import APIError, AuthenticationError, ConflictError, RateLimitError
from . import bodies, error_mapping, message_stream
from .bodies import MessagesBody
from .connections import ConnectionPool
from .deadline import FILE_CHUNK_BYTES, UPLOAD_CHUNK_BYTES, ChunkedBytes, Deadline, UploadStream
from .message_stream import FrameHandler
from .options import RequestOptions, encode_query
from .rate_limiter import PriorityLevel, RateLimiter
from .settings import build_messages_headers, merge_headers
from .stream import EventStream

_OPEN_TIMEOUT = 30.0


def build_path(*segments: str) -> str:
    """Return a path under /v1. Each segment is percent-encoded, so an id cannot add segments."""
    for segment in segments:
        if not isinstance(segment, str) or segment in ("", ".", ".."):
            raise ValueError(f"{segment!r} is not an id. Pass the `id` of the session, thread or agent.")
    return "/v1/" + "/".join([quote(segment, safe="") for segment in segments])


class _Attempt:
    """One attempt at a request. It keeps the response, whose headers still apply if reading the body fails."""

    response: httpx.Response | None = None

    async def send_request(self, client: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """Return a successful response with its body unread, or raise the `APIError` for a failed one."""
        response = await client.send(request, stream=True)
        self.response = response
        if not response.is_success:
            raise error_mapping.create_response_error(response, await bodies.receive_body(response))
        return response

    @property
    def is_retry_forbidden(self) -> bool:
        return self.response is not None and error_mapping.is_retry_forbidden(self.response)


class HttpRequester:
    def __init__(
        self,
        base_url: str,
        headers: httpx.Headers,
        connection_pool: ConnectionPool,
        rate_limiter: RateLimiter,
        *,
        timeout: float,
        max_retries: int,
    ) -> None:
        self._base_url = base_url
        self.default_headers = headers.copy()
        self.default_headers.setdefault("host", _parse_url(base_url).netloc.decode())
        self._message_headers: dict[tuple[str, ...], httpx.Headers] = {}
        self._connection_pool = connection_pool
        self._rate_limiter = rate_limiter
        self._timeout = timeout
        self._max_retries = max_retries

    def send_request[T](
        self,
        method: str,
        route: str,
        priority: PriorityLevel,
        parse_body: Callable[[bytes], T],
        options: RequestOptions,
        **retry_options: bool,
    ) -> Awaitable[T]:
        """`fetch_response` for a parser that needs only the body."""
        return self.fetch_response(method, route, priority, lambda _, body: parse_body(body), options, **retry_options)

    async def fetch_response[T](
        self,
        method: str,
        route: str,
        priority: PriorityLevel,
        parse_response: Callable[[httpx.Response, bytes], T],
        options: RequestOptions,
        *,
        is_idempotent: bool = True,
        should_retry: bool = True,
        is_conditional: bool = False,
    ) -> T:
        """Send a request and parse its body. Unless it `is_idempotent`, it is retried only if it had no effect.

        A request that `is_conditional` names the version that it expects, so retrying it cannot resolve a 409.
        """
        content = None if options.body is None or method == "GET" else bodies.encode_body(options.body)
        timeout_seconds = options.timeout or self._timeout

        async def run_attempt(attempt: _Attempt) -> T:
            is_send = priority is PriorityLevel.UNMETERED
            request = self._build_request(method, route, options, content)
            # A send's timeout includes the wait for a slot: after it, another process may send the same answer.
            with anyio.fail_after(timeout_seconds if is_send else None) as scope:
                deadline = Deadline(scope, timeout_seconds)
                async with self._connection_pool.send_slots if is_send else self._connection_pool.read_slots:
                    if not is_send:
                        deadline.reset_timeout()
                    if content and len(content) > UPLOAD_CHUNK_BYTES:
                        # request.content keeps its value, for an auth that signs it.
                        request.stream = UploadStream(ChunkedBytes(content), len(content), deadline)
                    client = self._connection_pool.acquire_client()
                    try:
                        response = await attempt.send_request(client, request)
                        body = await bodies.receive_body(response, deadline)
                    except ConflictError as error:
                        error.transient = error.transient and not is_conditional
                        raise
                    finally:
                        await self._connection_pool.release_client(client)
            try:
                return parse_response(response, body)
            except ValueError:
                raise error_mapping.create_malformed_response_error(response) from None

        return await self._run_with_retries(
            run_attempt, priority, is_idempotent=is_idempotent, should_retry=should_retry
        )

    @contextlib.asynccontextmanager
    async def open_event_stream(
        self, route: str, priority: PriorityLevel, options: RequestOptions
    ) -> AsyncIterator[EventStream]:
        async def run_attempt(attempt: _Attempt) -> EventStream:
            with anyio.fail_after(options.timeout or _OPEN_TIMEOUT):
                response = await attempt.send_request(client, self._build_request("GET", route, options, None))
                if response.headers.get("content-type", "").startswith("text/html"):  # a proxy's error page
                    await response.aclose()
                    raise error_mapping.create_malformed_response_error(response)
            return EventStream(response)

        async with (
            self._connection_pool.open_stream_client() as client,
            contextlib.aclosing(await self._run_with_retries(run_attempt, priority)) as stream,
        ):
            yield stream

    async def transfer_file[T](
        self,
        method: str,
        route: str,
        options: RequestOptions,
        receive_response: Callable[[httpx.Response, Deadline], Awaitable[T]],
        body: Iterable[bytes] | None = None,
    ) -> T:
        """Stream `body`, whose content-length is in `options`, and the response. It holds no slot of other requests."""

        async def run_attempt(attempt: _Attempt) -> T:
            request = self._build_request(method, route, options, None)
            with anyio.fail_after(self._timeout) as scope:
                deadline = Deadline(scope, self._timeout)
                if body is not None:
                    size = int(request.headers["content-length"])
                    stream = UploadStream(body, size, deadline, is_blocking=size > FILE_CHUNK_BYTES)
                    request = httpx.Request(
                        method, request.url, headers=request.headers, stream=stream, extensions=request.extensions
                    )
                async with self._connection_pool.open_stream_client(should_reuse=True) as client:
                    return await receive_response(await attempt.send_request(client, request), deadline)

        return await self._run_with_retries(run_attempt, PriorityLevel.FILE)

    async def stream_reply[T](
        self, body: MessagesBody, betas: tuple[str, ...], create_frame_handler: Callable[[], FrameHandler[T]]
    ) -> T:
        """Stream a Messages API reply. A failed stream is retried, with a new frame handler for each attempt."""

        async def run_attempt(attempt: _Attempt) -> T:
            handle_frame = create_frame_handler()
            with anyio.fail_after(message_stream.IDLE_TIMEOUT) as scope:
                upload = UploadStream(body, body.size, Deadline(scope, message_stream.IDLE_TIMEOUT))
                response = await attempt.send_request(client, self._build_messages_request(upload, body.size, betas))
            return await message_stream.receive_reply(response, handle_frame)

        async with self._connection_pool.open_stream_client(should_reuse=True) as client:
            return await self._run_with_retries(run_attempt, None)

    def _build_messages_request(self, body: UploadStream, size: int, betas: tuple[str, ...]) -> httpx.Request:
        if betas not in self._message_headers:
            self._message_headers[betas] = build_messages_headers(self.default_headers, betas)
        url = _parse_url(f"{self._base_url}/v1/messages")
        return self._create_request("POST", url, self._message_headers[betas], body, size)

    def _build_request(self, method: str, route: str, options: RequestOptions, content: bytes | None) -> httpx.Request:
        url = _parse_url(self._base_url + route + encode_query(options.query, "&" if "?" in route else "?"))
        headers = merge_headers(self.default_headers, options.headers) if options.headers else self.default_headers
        size = len(content or b"") if content or method in ("POST", "PUT", "PATCH") else None
        request = self._create_request(method, url, headers, httpx.ByteStream(content or b""), size)
        request.read()  # sets request.content
        return request

    def _create_request(
        self, method: str, url: httpx.URL, headers: httpx.Headers, stream: httpx.AsyncByteStream, size: int | None
    ) -> httpx.Request:
        """With `stream=`, httpx adds neither `host` nor `content-length`, and takes half the time of `content=`."""
        extensions = {"timeout": self._connection_pool.timeouts}
        request = httpx.Request(method, url, headers=headers, stream=stream, extensions=extensions)
        if size is not None:
            request.headers.setdefault("content-length", str(size))
        return request

    async def _run_with_retries[T](
        self,
        run_attempt: Callable[[_Attempt], Awaitable[T]],
        priority: PriorityLevel | None,
        *,
        is_idempotent: bool = True,
        should_retry: bool = True,
    ) -> T:
        """`priority` is None for a Messages API request, whose rate limits are separate from the limiter's."""
        can_refresh_token = self._connection_pool.has_auth
        retry_count = 0
        were_all_refused = True
        while True:
            if priority:
                await self._rate_limiter.acquire_permit(priority)
            attempt = _Attempt()
            try:
                return await self._run_with_error_mapping(run_attempt, attempt)
            except APIError as error:
                were_all_refused = were_all_refused and error.refused
                error.refused = were_all_refused
                if isinstance(error, AuthenticationError) and can_refresh_token:
                    can_refresh_token = False
                    continue
                if not error.transient or attempt.is_retry_forbidden:
                    raise
                delay = error.retry_after or compute_backoff(retry_count, initial_delay=0.5, max_delay=8)
                if priority and isinstance(error, RateLimitError):
                    self._rate_limiter.pause_requests(priority, delay)
                if not (should_retry and (is_idempotent or error.refused)) or retry_count >= self._max_retries:
                    raise
            retry_count += 1
            await anyio.sleep(delay)

    async def _run_with_error_mapping[T](self, run_attempt: Callable[[_Attempt], Awaitable[T]], attempt: _Attempt) -> T:
        try:
            return await run_attempt(attempt)
        except httpx.LocalProtocolError:  # its message quotes the header, which may be the token
            raise error_mapping.create_invalid_request_error() from None
        except (httpx.RequestError, OSError) as error:
            raise error_mapping.create_connection_error(
                error, is_unsent=self._connection_pool.is_unsent(error)
            ) from error


_parse_url = functools.lru_cache(maxsize=1024)(httpx.URL)  # parsing a URL takes 10% of a request's CPU time
