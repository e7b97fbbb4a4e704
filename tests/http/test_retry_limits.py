"""Failures that are not retried, and responses that never end, in virtual time."""

import itertools
import json

import anyio
import httpx
import pytest

from session_router import APIConnectionError, APIError, ConflictError, LimitError, RateLimitError, Router

from ..clocks import virtual_time  # noqa: F401
from .support import MESSAGE, MockServer, build_response, create_endless_body, encode_frame

pytestmark = pytest.mark.anyio

MESSAGE_START = encode_frame(
    {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": [], "usage": {}}}
) + encode_frame({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}})


async def send_message(server):
    async with server.create_client() as client:
        await Router().conversation(client, model="m", max_tokens=10).send("Go")


def create_error_frame(kind):
    return b"event: error\ndata: %b\n\n" % json.dumps({"type": "error", "error": {"type": kind}}).encode()


@pytest.mark.parametrize(
    ("fields", "request_count"), [({"version": 3}, 1), ({"name": "n"}, 3)], ids=["version", "name"]
)
async def test_conflict_is_retried_only_without_a_version(fields, request_count):
    server = MockServer(build_response(status=409))
    with pytest.raises(ConflictError):
        await server.create_client().update_agent("a", **fields)
    assert len(server.requests) == request_count


@pytest.mark.parametrize(
    ("kind", "request_count"), [("invalid_request_error", 1), ("billing_error", 1), ("overloaded_error", 3)]
)
async def test_error_frame_is_retried_only_if_transient(kind, request_count):
    server = MockServer(build_response(MESSAGE_START, create_error_frame(kind)))
    with pytest.raises(APIError, match=kind):
        await send_message(server)
    assert len(server.requests) == request_count


async def test_truncated_response_obeys_x_should_retry():
    server = MockServer(build_response(MESSAGE_START, headers={"x-should-retry": "false"}))
    with pytest.raises(APIConnectionError):
        await send_message(server)
    with pytest.raises(APIConnectionError):
        await server.create_client().get_session("s")
    assert len(server.requests) == 2


async def test_429_on_a_create_pauses_creates_and_not_reads():
    server = MockServer(build_response(status=429, headers={"retry-after": "6"}), {})
    client = server.create_client(max_retries=0)
    with pytest.raises(RateLimitError):
        await client.create_session("a", "e")
    await client.get_session("s")
    await client.create_environment(name="n")
    assert [time - server.times[0] for time in server.times] == pytest.approx([0, 0, 6])


@pytest.mark.parametrize("headers", [{"retry-after": "86400"}, {"retry-after-ms": "86400000"}], ids=["s", "ms"])
async def test_retry_after_over_the_limit_raises_at_once(headers):
    server = MockServer(build_response(status=429, headers=headers), {})
    client = server.create_client()
    with anyio.fail_after(1):
        with pytest.raises(RateLimitError, match="limit of 300 s") as raised:
            await client.get_session("s")
        await client.get_session("s")
    assert raised.value.retry_after == 300


@pytest.mark.parametrize("status", [429, 503])
async def test_attach_raises_at_once_on_retry_after_over_the_limit(status):
    server = MockServer(build_response(status=status, headers={"retry-after": "86400"}))
    with anyio.fail_after(1), pytest.raises(APIError, match="limit of 300 s"):
        async with server.create_client() as client, Router().attach(client, "s"):
            pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", [pytest.param("delta", marks=pytest.mark.slow), "comment"])
async def test_endless_message_stream_raises_limit_error(kind):
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "x" * 2**20}}
    body = create_endless_body(MESSAGE_START, encode_frame(delta) if kind == "delta" else b":" * 2**20 + b"\n")
    with pytest.raises(LimitError, match="128 MiB"):
        await send_message(MockServer(build_response(body=body)))
    assert body.read_bytes < 130 * 2**20


def create_endless_listing(create_items):
    indexes = itertools.count()
    return MockServer(
        lambda: httpx.Response(200, json={"data": create_items(i := next(indexes)), "next_page": f"p{i}"})
    )


@pytest.mark.parametrize(
    ("page_size", "expected_message"),
    [(0, "500 consecutive pages"), pytest.param(2, "after 1,000 pages", marks=pytest.mark.slow)],
    ids=["empty", "new events"],
)
async def test_attach_raises_limit_error_on_endless_pages(page_size, expected_message):
    event = {"type": "agent.thinking", "processed_at": "2026-01-01T00:00:00Z"}
    listing = create_endless_listing(lambda page: [event | {"id": f"e{page}_{index}"} for index in range(page_size)])

    class IdleStream(httpx.AsyncByteStream):
        def __aiter__(self):
            return self

        async def __anext__(self):
            await anyio.sleep_forever()

    async def handle_request(request):
        if request.url.path.endswith("/stream"):
            return httpx.Response(200, stream=IdleStream())
        if request.url.path.endswith("/events"):
            return await listing.handle_async_request(request)
        return httpx.Response(200, json={"id": "s", "status": "idle", "data": []})

    async with listing.create_client(transport=httpx.MockTransport(handle_request)) as client:
        with anyio.fail_after(60), pytest.raises(LimitError, match=expected_message):
            async with Router().attach(client, "s"):
                pass


@pytest.mark.slow
async def test_endless_listing_of_new_items_raises_limit_error(caplog):
    server = create_endless_listing(lambda index: [{"id": index}])
    with pytest.raises(LimitError, match="10,000 pages"):
        await server.create_client().list_sessions()
    assert "has not ended yet" in caplog.text


class ThrottledTransport(httpx.AsyncBaseTransport, httpx.AsyncByteStream):
    """Transfers both bodies at 100 KB/s. The upload stalls after `stall_after` bytes."""

    def __init__(self, response_body=b"{}", stall_after=None):
        self._chunks = itertools.batched(response_body, 50_000, strict=False)
        self._stall_after = stall_after
        self.received_bytes = 0

    async def handle_async_request(self, request):
        async for chunk in request.stream:
            if self._stall_after and self.received_bytes > self._stall_after:
                await anyio.sleep_forever()
            await anyio.sleep(len(chunk) / 100_000)
            self.received_bytes += len(chunk)
        return httpx.Response(200, stream=self)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not (chunk := next(self._chunks, None)):
            raise StopAsyncIteration
        await anyio.sleep(len(chunk) / 100_000)
        return bytes(chunk)


LARGE_MESSAGE = MESSAGE | {"content": [{"type": "text", "text": "x" * 4_000_000}]}


async def test_timeout_is_extended_while_an_upload_progresses():
    transport = ThrottledTransport()
    await MockServer().create_client(transport=transport).send_events("s", [LARGE_MESSAGE], timeout=15)
    assert transport.received_bytes > 4_000_000


async def test_timeout_is_extended_while_a_download_progresses():
    transport = ThrottledTransport(json.dumps({"title": "x" * 500_000}).encode())
    session = await MockServer().create_client(transport=transport, timeout=2, max_retries=0).get_session("s")
    assert len(session["title"]) == 500_000


async def test_stalled_upload_times_out():
    client = MockServer().create_client(transport=ThrottledTransport(stall_after=100_000))
    with anyio.fail_after(60), pytest.raises(APIConnectionError, match="timed out"):
        await client.send_events("s", [LARGE_MESSAGE], timeout=15)
