"""Messages and answers are sent once on a slow uplink, and an unsent message is reported."""

import contextlib
from functools import partial
from urllib.parse import urlsplit

import anyio
import pytest

from session_router import BadRequestError, Done, SessionError
from session_router.testing import Quirks

from .proxies import SlowUplinkTransport
from .support import create_blocked_session, get_content_text, real_clock, register_work_tool

pytestmark = pytest.mark.anyio


async def call_work(agent):
    if agent.message == "Go":
        await agent.call("work", {}, permission="allow")


def get_message_texts(sim_session):
    return [get_content_text(event) for event in sim_session.received if event["type"] == "user.message"]


@pytest.mark.parametrize(("size", "bytes_per_second"), [(4_000_000, 185_000), (500_000, 9_000)])
async def test_large_message_is_sent_once_on_a_slow_uplink(sim, router, size, bytes_per_second):
    sim_session = sim.session(call_work)
    async with anyio.create_task_group() as task_group:
        transport = SlowUplinkTransport(sim, task_group, bytes_per_second)
        async with sim.client(transport=transport) as client, router.attach(client, sim_session.id) as session:
            assert isinstance(await session.run("x" * size), Done)
    assert len(sim_session.received) == 1


async def test_large_result_is_uploaded_once_on_a_slow_uplink(sim, router):
    register_work_tool(router, result="語" * 200_000)
    async with anyio.create_task_group() as task_group:
        transport = SlowUplinkTransport(sim, task_group, 20_000)
        async with (
            sim.client(transport=transport) as client,
            router.attach(client, sim.session(call_work).id) as session,
        ):
            assert isinstance(await session.run("Go"), Done)
    assert transport.upload_count == 2


@pytest.mark.parametrize("event_type", ["user.message", "user.custom_tool_result"])
async def test_echo_ends_a_large_request_whose_reply_is_lost(sim, client, router, event_type):
    register_work_tool(router, result="x" * 800_000)

    async def call_twice(agent):
        for _ in range(2):
            await agent.call("work", {}, permission="allow")

    sim.faults.hang(lambda request: any(event["type"] == event_type for event in request.events), accepted=True)
    async with router.attach(client, sim.session(call_twice).id) as session:
        assert isinstance(await session.run("x" * 800_000, timeout=20), Done)


@pytest.mark.parametrize("accepted", [True, False])
async def test_message_hidden_in_the_queue_is_not_sent_again(sim, client, router, accepted):
    sim.quirks = Quirks(queued_in_lists="hidden")

    async def think_slowly(agent):
        await agent.think(400)

    sim_session = sim.session(think_slowly)
    async with router.attach(client, sim_session.id) as session:
        await session.send("first")
        await anyio.sleep(1)
        sim.faults.drop("POST */events", accepted=accepted)
        assert isinstance(await session.run("second"), Done)
    assert get_message_texts(sim_session) == ["first", "second"]


async def test_held_message_is_sent_within_the_grace_period(sim, client, router):
    sim.quirks = Quirks(echo_delay=1)
    register_work_tool(router, seconds=5)
    sim_session = sim.session(call_work)
    async with router.attach(client, sim_session.id) as session:
        await session.send("Go")
        await anyio.sleep(2)
        await session.send("Held")
    assert get_message_texts(sim_session) == ["Go", "Held"]


async def test_leaving_with_held_messages_raises(sim, client, router):
    with pytest.raises(SessionError, match=r"last 2 message\(s\) were not sent"):
        async with router.attach(client, create_blocked_session(sim).id) as session:
            await session.send("a")
            await session.define_outcome("Write", "Well")
    assert sim.now < 1


async def test_exception_from_the_block_gets_a_note_about_held_messages(sim, client, router):
    with pytest.raises(KeyError, match="not sent"):
        async with router.attach(client, create_blocked_session(sim).id) as session:
            await session.send("a")
            raise KeyError("application error")


async def test_leaving_raises_the_failure_of_a_held_message(sim, client, router):
    register_work_tool(router, seconds=5)
    with pytest.raises(BadRequestError):
        async with router.attach(client, sim.session(call_work).id) as session:
            await session.send("Go")
            await anyio.sleep(1)
            await session.send({"type": "redacted"})
            await anyio.sleep(60)


async def test_wait_raises_the_failure_of_a_cancelled_send(sim, client, router):
    sim.quirks = Quirks(request_time=1)
    async with router.attach(client, sim.session(call_work).id) as session:
        with anyio.move_on_after(0.5):
            await session.send({"type": "redacted"})
        with pytest.raises(BadRequestError):
            await session.wait(timeout=60)


async def test_timeout_error_counts_the_messages_that_it_drops(sim, client, router):
    async with router.attach(client, create_blocked_session(sim).id, shared=True) as session:
        await session.send("a")
        with pytest.raises(TimeoutError, match=r"1 unsent message\(s\) were dropped"):
            await session.wait(timeout=5, on_timeout="interrupt")


async def copy_bytes(source, destination, bytes_per_second):
    with contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError):
        while True:
            chunk = await source.receive(16_384)
            await anyio.sleep(len(chunk) / bytes_per_second)
            await destination.send(chunk)


async def proxy_connection(port, client_stream):
    async with (
        client_stream,
        await anyio.connect_tcp("127.0.0.1", port) as server_stream,
        anyio.create_task_group() as task_group,
    ):
        task_group.start_soon(copy_bytes, server_stream, client_stream, 1e12)
        await copy_bytes(client_stream, server_stream, 185_000)
        task_group.cancel_scope.cancel()


@pytest.mark.slow
@real_clock
@pytest.mark.parametrize("payload", ["message", "result"])
async def test_large_request_is_sent_once_through_a_throttled_socket(sim, router, payload):
    text = "x" * 4_000_000
    register_work_tool(router, result=text)
    sim_session = sim.session(call_work)
    async with (
        sim.serve() as base_url,
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as task_group,
    ):
        task_group.start_soon(listener.serve, partial(proxy_connection, urlsplit(base_url).port))
        proxy_url = f"http://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
        async with (
            sim.client(base_url=proxy_url, transport=None) as client,
            router.attach(client, sim_session.id, store=":memory:") as session,
        ):
            assert isinstance(await session.run(text if payload == "message" else "Go", timeout=120), Done)
        task_group.cancel_scope.cancel()
    assert len(sim_session.received) == (1 if payload == "message" else 2)
