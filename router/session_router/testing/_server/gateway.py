"""The entry point of every request: records it, injects faults, checks headers and routes it."""

import re
from collections.abc import Callable

import anyio
import attrs

from .._state.calls import ANSWER_TYPES
from .._state.failures import find_failed_assertion
from .._state.protocol import HttpError, JsonObject, Request, Unreachable, encode_json, require
from .._state.streams import Stream
from .._state.validation import Schema, validate_json
from . import schemas
from .endpoints import ENVIRONMENT_KEY, Endpoints
from .file_endpoints import FileEndpoints

BETA = "managed-agents-2026-04-01"
VERSIONS = ("2026-10-21", "2023-06-01")
_MAX_BODY_BYTES = 32 * 1024 * 1024


@attrs.frozen
class Route:
    handler: Callable[..., JsonObject | Stream | bytes]
    body: Schema = attrs.Factory(dict)
    query: tuple[str, ...] = ()

    def validate_request(self, request: Request) -> None:
        unknown_names = request.query.keys() - {*self.query, "beta"}  # the SDK adds beta=true to every URL
        require(not unknown_names, f"this route has no query parameter {', '.join(sorted(unknown_names))}")
        validate_json(request.body, self.body)


def _build_file_route(handler: Callable[..., JsonObject | bytes], query: tuple[str, ...] = ()) -> Route:
    return Route(lambda endpoints, *arguments: handler(endpoints.files, *arguments), query=query)


ROUTES = {
    "POST /v1/sessions/*/events": Route(Endpoints.send_events, schemas.SEND_EVENTS),
    "GET /v1/sessions/*/events": Route(Endpoints.list_events, query=schemas.LIST_EVENTS_QUERY),
    "GET /v1/sessions/*/events/stream": Route(Endpoints.stream_events, query=schemas.STREAM_QUERY),
    "POST /v1/sessions": Route(Endpoints.create_session, schemas.CREATE_SESSION),
    "GET /v1/sessions": Route(Endpoints.list_sessions, query=schemas.LIST_SESSIONS_QUERY),
    "GET /v1/sessions/*": Route(Endpoints.get_session),
    "POST /v1/sessions/*": Route(Endpoints.update_session, schemas.UPDATE_SESSION),
    "DELETE /v1/sessions/*": Route(Endpoints.delete_session),
    "POST /v1/sessions/*/archive": Route(Endpoints.archive_session),
    "GET /v1/sessions/*/threads": Route(Endpoints.list_threads, query=schemas.LIST_THREADS_QUERY),
    "GET /v1/sessions/*/threads/*": Route(Endpoints.get_thread),
    "POST /v1/sessions/*/threads/*/archive": Route(Endpoints.archive_thread),
    "GET /v1/sessions/*/threads/*/events": Route(Endpoints.list_thread_events, query=schemas.PAGE_QUERY),
    "GET /v1/sessions/*/threads/*/stream": Route(Endpoints.stream_thread, query=schemas.STREAM_QUERY),
    "POST /v1/agents": Route(Endpoints.create_agent, schemas.CREATE_AGENT),
    "GET /v1/agents/*": Route(Endpoints.get_agent, query=schemas.GET_AGENT_QUERY),
    "POST /v1/agents/*": Route(Endpoints.update_agent, schemas.UPDATE_AGENT),
    "POST /v1/messages": Route(
        lambda endpoints, request: endpoints.messages.create_message(request), schemas.CREATE_MESSAGE
    ),
    "POST /v1/files": _build_file_route(FileEndpoints.upload_file),
    "GET /v1/files": _build_file_route(FileEndpoints.list_files, schemas.LIST_FILES_QUERY),
    "GET /v1/files/*": _build_file_route(FileEndpoints.get_file),
    "GET /v1/files/*/content": _build_file_route(FileEndpoints.download_file),
    "DELETE /v1/files/*": _build_file_route(FileEndpoints.delete_file),
    "POST /v1/environments": Route(Endpoints.create_environment, schemas.CREATE_ENVIRONMENT),
}


@attrs.frozen
class HttpResponse:
    status: int
    headers: dict[str, str]
    body: bytes | Stream


class Gateway:
    def __init__(self, endpoints: Endpoints, api_key: str | None, latency: float) -> None:
        self.requests: list[Request] = []
        self.api_key = api_key
        self.latency = latency
        self._endpoints = endpoints
        self._runtime = endpoints.runtime
        self._routes = [
            (re.compile(request_line.replace("*", "([^/]+)")), route) for request_line, route in ROUTES.items()
        ]
        self._answers_in_flight: dict[str, Request] = {}

    async def handle_request(self, request: Request) -> HttpResponse:
        if not self.latency:
            return await self._process_request(request)
        await anyio.sleep(self.latency / 2)
        response = await self._process_request(request)
        try:
            await anyio.sleep(self.latency / 2)
        except BaseException:
            if isinstance(response.body, Stream):
                response.body.close()
            raise
        return response

    async def _process_request(self, request: Request) -> HttpResponse:
        if not self._runtime.is_running:
            raise Unreachable
        request.time = self._runtime.get_time()
        self.requests.append(request)
        self._runtime.changed.notify_waiters()
        request_id = self._runtime.generate_id("req")
        headers = {"request-id": request_id, "content-type": "application/json"}
        try:
            body = await self._run_through_faults(request)
            request.status = 200
        except HttpError as http_error:
            request.status = http_error.status
            request.error = str(http_error)
            body = http_error.build_body(request_id)
            headers |= http_error.headers
        except BaseException as error:
            # From the test's `messages.model` or fault matcher. The client could retry, or catch the error.
            if failure := find_failed_assertion(error):
                self._runtime.failure_collector.record_failure(failure)
            raise
        finally:
            self._runtime.changed.notify_waiters()
        if isinstance(body, Stream):
            return HttpResponse(200, headers | {"content-type": "text/event-stream"}, body)
        if isinstance(body, bytes):
            return HttpResponse(200, headers | {"content-type": "application/octet-stream"}, body)
        return HttpResponse(request.status, headers, encode_json(body))

    async def _run_through_faults(self, request: Request) -> JsonObject | Stream | bytes:
        fault = self._endpoints.faults.select_fault(request)
        if fault and not fault.accepted:
            request.injected = True
            await fault.inject()
            request.injected = False
        await self._simulate_latency(request)
        body = self._dispatch_request(request)
        request.accepted = True
        if fault and fault.accepted:
            request.injected = True
            self._runtime.changed.notify_waiters()
            try:
                await fault.inject()
            except BaseException:
                if isinstance(body, Stream):
                    body.close()
                raise
        return body

    async def _simulate_latency(self, request: Request) -> None:
        quirks = self._runtime.quirks
        has_answers = any(event.get("type") in ANSWER_TYPES for event in request.events)
        first_request = self._answers_in_flight.setdefault(request.path, request) if has_answers else None
        try:
            await anyio.sleep(quirks.request_time)
        finally:
            if first_request is request:
                del self._answers_in_flight[request.path]
        if not self._runtime.is_running:
            raise Unreachable
        is_concurrent = has_answers and first_request is not request
        require(not (is_concurrent and quirks.refuse_parallel_answers), "no thread is waiting on that id")

    def _dispatch_request(self, request: Request) -> JsonObject | Stream | bytes:
        self._check_headers(request)
        request_line = f"{request.method} {request.path}"
        for pattern, route in self._routes:
            if match := pattern.fullmatch(request_line):
                route.validate_request(request)
                return route.handler(self._endpoints, request, *match.groups())
        raise HttpError(f"no route for {request_line}", 404)

    def _check_headers(self, request: Request) -> None:
        headers = request.headers
        credential = request.credential
        require(
            credential and (self.api_key in (None, credential) or credential == ENVIRONMENT_KEY),
            "invalid credentials",
            401,
        )
        require(headers.get("anthropic-version") in VERSIONS, "anthropic-version is missing or unknown")
        if request.path.startswith("/v1/files") and "scope_id" not in request.query:
            return  # these routes need no beta, and an upload has its own format and size limit
        if request.path != "/v1/messages":
            status = 404 if "/threads" in request.path else 400
            require(BETA in request.betas, f"this route needs the beta {BETA}", status)
        require(len(request.content) <= _MAX_BODY_BYTES, "the request is too large", 413)
        if request.content:
            require(headers.get("content-type", "").startswith("application/json"), "the body must be JSON")
            require(request.body or request.content.strip() == b"{}", "the body must be a JSON object")
