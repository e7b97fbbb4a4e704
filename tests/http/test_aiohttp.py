"""`Client(aiohttp=True)` has the same guarantees as the default transport."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import anyio
import httpx
import pytest

from session_router import APIConnectionError, Client, ConfigurationError

from .support import KEY, MESSAGE, build_agent_message, encode_frame

pytestmark = pytest.mark.anyio

MESSAGE_FRAME = encode_frame(build_agent_message("Hi"))
ACCEPTED_RESPONSE = b'HTTP/1.1 200 OK\r\ncontent-length: 11\r\n\r\n{"data":[]}'
STREAM_RESPONSE = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (
    len(MESSAGE_FRAME),
    MESSAGE_FRAME,
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextlib.asynccontextmanager
async def run_server(post_response=ACCEPTED_RESPONSE):
    """Yield the URL and the request lines received. A GET opens a stream, and a POST closes its connection."""
    requests = []
    connections = []

    async def serve_connection(reader, writer):
        connections.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            head = await reader.readuntil(b"\r\n\r\n")
            requests.append(head.partition(b"\r\n")[0].decode())
            if head.startswith(b"POST"):
                await reader.readuntil(b"]}]}")
                writer.write(post_response)
            else:
                writer.write(STREAM_RESPONSE)
                await reader.read()

    async with await asyncio.start_server(serve_connection, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", requests
        with anyio.fail_after(10):
            await asyncio.gather(*connections)


@pytest.fixture
def closed_port_url():
    """The URL of a port that is bound and not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def create_client(url, **options):
    return Client(KEY, base_url=url, aiohttp=True, reads_per_minute=None, **options)


async def test_open_streams_do_not_starve_a_send():
    async with run_server() as (url, _), create_client(url) as client, contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(client.stream_events("s")) for _ in range(120)]
        assert await client.send_events("s", [MESSAGE], timeout=3) == []
        assert {(await anext(stream)).text for stream in streams} == {"Hi"}


@pytest.mark.parametrize(
    "response", [b"", b"not HTTP\r\n\r\n", ACCEPTED_RESPONSE[:-3]], ids=["empty", "invalid", "truncated"]
)
async def test_send_with_unknown_effect_is_not_retried(response):
    async with run_server(response) as (url, requests), create_client(url) as client:
        with pytest.raises(APIConnectionError) as raised:
            await client.send_events("s", [MESSAGE])
    assert not raised.value.refused
    assert len(requests) == 1


async def test_send_to_a_closed_port_is_marked_refused(closed_port_url):
    async with create_client(closed_port_url, max_retries=0) as client:
        with pytest.raises(APIConnectionError) as raised:
            await client.send_events("s", [MESSAGE])
    assert raised.value.refused


@pytest.mark.parametrize("uses_variable", [False, True])
async def test_sends_and_streams_go_through_the_proxy(closed_port_url, monkeypatch, uses_variable):
    async with run_server() as (proxy, requests):
        if uses_variable:
            monkeypatch.setenv("HTTP_PROXY", proxy)
        async with (
            create_client(closed_port_url, proxy=None if uses_variable else proxy) as client,
            client.stream_events("s"),
        ):
            await client.send_events("s", [MESSAGE])
    route = f"{closed_port_url}/v1/sessions/s/events"
    assert requests == [f"GET {route}/stream HTTP/1.1", f"POST {route} HTTP/1.1"]


async def test_no_proxy_variable_bypasses_the_proxy(closed_port_url, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", closed_port_url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with run_server() as (url, _), create_client(url) as client:
        assert await client.send_events("s", [MESSAGE]) == []


async def test_invalid_auth_header_raises_connection_error():
    class NewlineAuth(httpx.Auth):
        def auth_flow(self, request):
            request.headers["authorization"] = "Bearer secret\n"
            yield request

    async with run_server() as (url, _), create_client(url, auth=NewlineAuth(), max_retries=0) as client:
        with pytest.raises(APIConnectionError, match="not valid HTTP"):
            await client.send_events("s", [MESSAGE])


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_raises_configuration_error(closed_port_url):
    async with create_client(closed_port_url) as client:
        with pytest.raises(ConfigurationError, match="asyncio"):
            await client.get_session("s")


def test_transport_argument_raises_configuration_error(closed_port_url):
    with pytest.raises(ConfigurationError, match="not both"):
        create_client(closed_port_url, transport=httpx.AsyncHTTPTransport)


@pytest.mark.slow
def test_missing_extra_is_named_in_the_error():
    code = "import sys, session_router; sys.modules['aiohttp'] = None; session_router.Client('key', aiohttp=True)"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'ConfigurationError: aiohttp=True needs an extra: pip install "session-router[aiohttp]"' in stderr


def test_aiohttp_is_not_imported_by_default():
    code = "import sys, session_router; session_router.Client('key'); sys.exit('aiohttp' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
