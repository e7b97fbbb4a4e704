"""Connection pooling and proxies, on loopback sockets."""

import contextlib
import socket

import anyio
import httpx
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from session_router import Allow, APIConnectionError, Client, ConfigurationError, Router

from .support import KEY, MESSAGE, build_agent_message, open_stream

pytestmark = pytest.mark.anyio

ASK_CALL = {"type": "agent.tool_use", "name": "bash", "input": {}, "evaluated_permission": "ask"}


async def test_confirmation_is_sent_with_150_sessions_attached(sim):
    router = Router()

    @router.approver
    async def allow_call(call, ctx):
        return Allow()

    sessions = [sim.session() for _ in range(150)]
    async with (
        sim.serve() as url,
        Client(KEY, base_url=url, reads_per_minute=None) as client,
        contextlib.AsyncExitStack() as attachments,
    ):
        for session in sessions:
            await attachments.enter_async_context(router.attach(client, session.id, store=":memory:"))
        call = sessions[-1].emit(ASK_CALL)
        await sim.until(lambda: sessions[-1].calls[call["id"]].answers)
        assert len(sim.streams) == 150
    assert [event["result"] for event in sessions[-1].received] == ["allow"]


async def test_streams_cannot_exhaust_a_single_transport(sim):
    session = sim.session()
    async with sim.serve() as url, Client(KEY, base_url=url, transport=httpx.AsyncHTTPTransport()) as client:
        async with contextlib.AsyncExitStack() as streams:
            for _ in range(90):
                await streams.enter_async_context(client.stream_events(session.id))
            with pytest.raises(ConfigurationError, match=r"90 of the transport's 100.*function that makes"):
                await open_stream(client, session.id)
            assert await client.send_events(session.id, [MESSAGE])
        await open_stream(client, session.id)


async def test_closing_a_stream_with_unread_events_releases_its_connection(sim):
    session = sim.session()
    async with sim.serve() as url, Client(KEY, base_url=url) as client:
        async with client.stream_events(session.id) as stream:
            for _ in range(1000):
                session.emit(build_agent_message("More"))
            await anext(stream)
        await sim.until(lambda: not sim.streams)


async def test_send_to_a_closed_port_is_marked_refused():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        async with Client(KEY, base_url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}", max_retries=0) as client:
            with pytest.raises(APIConnectionError) as raised:
                await client.send_events("s", [MESSAGE])
    assert raised.value.refused


@contextlib.asynccontextmanager
async def run_proxy(url):
    """Run a proxy for the server at `url` that rejects tunnels. Yield its address and the request heads received."""
    heads = []
    disconnect_errors = anyio.EndOfStream, anyio.BrokenResourceError, anyio.IncompleteRead

    async def forward_requests(client_stream, server_stream):
        reader = BufferedByteReceiveStream(client_stream)
        with contextlib.suppress(*disconnect_errors):
            while True:
                head = (await reader.receive_until(b"\r\n\r\n", 9999)).decode()
                heads.append(head)
                if head.startswith("CONNECT"):
                    await client_stream.send(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
                    continue
                length = head.lower().partition("content-length: ")[2].partition("\r")[0]
                body = await reader.receive_exactly(int(length or 0))
                await server_stream.send(head.replace(url, "", 1).encode() + b"\r\n\r\n" + body)

    async def forward_responses(server_stream, client_stream):
        with contextlib.suppress(*disconnect_errors):
            async for chunk in server_stream:
                await client_stream.send(chunk)

    async def serve_connection(client_stream):
        server_stream = await anyio.connect_tcp("127.0.0.1", httpx.URL(url).port)
        async with client_stream, server_stream, anyio.create_task_group() as tasks:
            tasks.start_soon(forward_responses, server_stream, client_stream)
            await forward_requests(client_stream, server_stream)
            tasks.cancel_scope.cancel()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, serve_connection)
        yield f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}", heads
        tasks.cancel_scope.cancel()


async def test_proxy_is_selected_by_argument_and_variables(sim, monkeypatch):
    async def count_proxied_requests(variables, **options):
        heads.clear()
        session = sim.session()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            async with Client(KEY, base_url=url, **options) as client, client.stream_events(session.id) as stream:
                session.emit(build_agent_message("Through"))
                assert (await anext(stream)).text == "Through"
                await client.send_events(session.id, [MESSAGE])
                await client.get_session(session.id)
        return len(heads)

    async with sim.serve() as url, run_proxy(url) as (address, heads):
        proxy = f"http://{address}"
        assert await count_proxied_requests({"HTTP_PROXY": proxy}) == 3
        assert await count_proxied_requests({"all_proxy": proxy}) == 3
        assert await count_proxied_requests({"HTTP_PROXY": proxy, "NO_PROXY": "127.0.0.1"}) == 0
        assert await count_proxied_requests({"HTTP_PROXY": proxy}, trust_env=False) == 0
        assert await count_proxied_requests({"NO_PROXY": "127.0.0.1"}, proxy=f"http://me:pw@{address}") == 3
        assert all("Proxy-Authorization: Basic bWU6cHc=" in head for head in heads)


async def test_https_tunnel_request_omits_the_api_key(sim, monkeypatch):
    async with sim.serve() as url, run_proxy(url) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
        async with Client(KEY, base_url=url.replace("http", "https"), max_retries=0) as client:
            with pytest.raises(APIConnectionError, match="403") as raised:
                await client.send_events("s", [MESSAGE])
    (head,) = heads
    assert head.startswith(f"CONNECT {url.removeprefix('http://')} ")
    assert KEY not in head
    assert raised.value.refused
