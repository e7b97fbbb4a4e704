"""Authenticates each request with the hooks of an official SDK client. The SDK has no public interface for this."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import anthropic
import anyio
import httpx
import httpx2
from anthropic._models import FinalRequestOptions

from ..errors import APIConnectionError, APIError, AuthenticationError, ConfigurationError
from .deadline import UploadStream
from .options import encode_query


class SdkAuth(httpx.Auth):
    """Runs the steps of the SDK's own request, in its order: options, URL, signature, auth flow and request hooks."""

    def __init__(self, sdk: Any, omitted_headers: frozenset[str]) -> None:
        self._sdk = sdk
        self._omitted_headers = omitted_headers
        self._initial_credentials = dict(sdk.auth_headers)
        self._base_path_length = len(sdk.base_url.raw_path.rstrip(b"/"))
        self._is_async = isinstance(sdk._client, httpx2.AsyncClient)
        self._is_bedrock = isinstance(sdk, anthropic.AnthropicBedrock | anthropic.AsyncAnthropicBedrock)

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        is_unsent = True
        try:
            original = await self._prepare_request(request)
            auth = self._sdk.custom_auth or self._sdk._client.auth or httpx2.Auth()
            async with contextlib.aclosing(self._run_auth_flow(auth, original)) as flow:
                current = await anext(flow)
                while True:
                    for hook in self._sdk._client.event_hooks["request"]:
                        await self._call_hook(hook, current)
                    self._sdk._clean_credential_headers(current)
                    is_unsent = False
                    stream = request.stream if current is original else httpx.ByteStream(await current.aread())
                    response = yield httpx.Request(
                        current.method,
                        str(current.url),
                        headers=current.headers.raw,
                        stream=stream,
                        extensions=request.extensions,
                    )
                    body = await response.aread() if auth.requires_response_body else b""
                    sdk_response = httpx2.Response(response.status_code, content=body, request=current)
                    sdk_response.headers = httpx2.Headers(response.headers.raw)
                    current = await flow.asend(sdk_response)
        except StopAsyncIteration:
            return
        except ConfigurationError, httpx.RequestError:
            raise
        except Exception as error:
            raise _convert_credential_error(error, is_unsent=is_unsent) from error

    async def _prepare_request(self, request: httpx.Request) -> httpx2.Request:
        sdk = self._sdk
        route, _, query = request.url.raw_path[self._base_path_length :].decode().partition("?")
        if self._is_bedrock and route.startswith("/v1/messages"):
            raise ConfigurationError("AnthropicBedrock serves only sessions here. Use AnthropicBedrockMantle instead.")
        options = FinalRequestOptions.construct(method=request.method.lower(), url=route)
        options.qualifiers = {"bedrock": "true"} if self._is_bedrock else None  # selects the host that serves sessions
        options = await self._call_hook(sdk._prepare_options, options)
        defaults = dict(sdk._client.params) | sdk.default_query
        defaults = {name: value for name, value in defaults.items() if name not in request.url.params}
        query = "&".join(filter(None, [query, encode_query(defaults, "")])).replace("+", "%20")  # as SigV4 signs it
        url = sdk._prepare_url(options.url).copy_with(query=query.encode() or None)
        headers = httpx2.Headers(request.headers.raw)
        headers["host"] = url.netloc.decode()
        for name, value in self._initial_credentials.items():
            if headers.get(name) == value:  # the application may have assigned another key since
                del headers[name]
        for name, value in {**sdk.auth_headers, **(options.headers or {})}.items():
            if isinstance(value, str) and name.lower() not in self._omitted_headers:
                headers.setdefault(name, value)
        chunks = request.stream.chunks if isinstance(request.stream, UploadStream) else [request.content]
        prepared = httpx2.Request(request.method, url, headers=headers, stream=_LazyBody(chunks))
        await self._call_hook(sdk._prepare_request, prepared)
        return prepared

    async def _run_auth_flow(self, auth: httpx2.Auth, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, Any]:
        flow: Any = auth.async_auth_flow(request) if self._is_async else auth.sync_auth_flow(request)

        def resume_flow(response: httpx2.Response | None) -> Any:
            with contextlib.suppress(StopIteration):
                return flow.send(response)

        response = None
        try:
            while current := await self._call_hook(flow.asend if self._is_async else resume_flow, response):
                response = yield current
        except StopAsyncIteration:
            return
        finally:
            if self._is_async:
                await flow.aclose()

    async def _call_hook(self, hook: Callable[[Any], Any], argument: object) -> Any:
        """A sync client's hook runs in a thread, because it may block while it fetches a token."""
        if not self._is_async:
            return await anyio.to_thread.run_sync(hook, argument, abandon_on_cancel=True)
        result = hook(argument)
        return await result if inspect.isawaitable(result) else result


class _LazyBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A request's body, which is read into memory only if a signature needs it."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk


def _convert_credential_error(error: Exception, *, is_unsent: bool) -> APIError:
    """The cause's message is not quoted, because it may hold a token."""
    status = getattr(error, "status_code", None)
    message = f"The SDK client could not supply credentials: it raised {type(error).__name__}. See this error's cause."
    is_outage = isinstance(error, anthropic.APIConnectionError) or status in (408, 429, *range(500, 600))
    if isinstance(error, anthropic.AnthropicError | ImportError) and not is_outage:
        return AuthenticationError(message, refused=is_unsent)
    return APIConnectionError(message, transient=True, refused=is_unsent)
