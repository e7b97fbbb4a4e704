"""The simulator's lifecycle: exceptions, loopback, fixtures and scale."""

import logging
import os
import signal
import subprocess
import sys
import threading

import anyio
import httpx
import pytest

from session_router import Client
from session_router.testing import Quirks, Simulator

from .support import (
    SessionClient,
    build_call_script,
    build_delegate_script,
    build_message,
    build_result,
    create_http_client,
    filter_by_type,
    run_with_virtual_clock,
    say_hello,
    start_session,
    think_slowly,
)


async def raise_lookup_error(agent):
    raise LookupError("from the script")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("script", "error", "expected_message"),
    [
        (raise_lookup_error, LookupError, "from the script"),
        (build_delegate_script(raise_lookup_error), LookupError, "from the script"),
        (lambda agent: agent.workflow("w", raise_lookup_error), LookupError, "from the script"),
        (build_delegate_script(build_delegate_script(say_hello)), RuntimeError, "Only the primary"),
        (lambda agent: agent.start(agent.call("lookup")), RuntimeError, "async_tools"),
        (lambda agent: "Hi", TypeError, "<lambda> is not async"),
        (lambda agent: agent.workflow("w", lambda run: None), TypeError, "<lambda> is not async"),
    ],
)
async def test_script_exception_is_raised_unwrapped(script, error, expected_message):
    with pytest.raises(error, match=expected_message):
        async with Simulator() as sim:
            await start_session(sim, script).send(build_message())
            await anyio.sleep_forever()


@pytest.mark.anyio
async def test_block_exception_is_raised_unwrapped():
    with pytest.raises(LookupError):
        async with Simulator() as sim, sim.serve():
            await start_session(sim, think_slowly).send(build_message())
            raise LookupError


@pytest.mark.anyio
async def test_transport_outlives_its_clients_but_not_the_simulator():
    threads = threading.active_count()
    async with Simulator() as sim, Simulator() as other_sim:
        client = start_session(sim, say_hello)
        assert client.session.id != other_sim.session(say_hello).id
        await create_http_client(sim).aclose()
        async with sim.client() as api_client:
            assert isinstance(api_client, Client)
        await client.send(build_message())
        assert await sim.until(lambda: client.session.stop_reason) == {"type": "end_turn"}
        with pytest.raises(TimeoutError):
            await sim.until(lambda: False, timeout=0)
        assert threading.active_count() <= threads
    with pytest.raises(httpx.ConnectError):
        await client.get()


@pytest.mark.anyio
async def test_loopback_streams_and_injects_faults_without_global_side_effects(caplog):
    interrupt_handler = signal.getsignal(signal.SIGINT)
    async with Simulator() as sim, sim.serve() as base_url:
        client = SessionClient(sim, sim.session(say_hello), transport=None, base_url=base_url)
        async with client.http:
            async with client.open_stream() as stream:
                await client.send(build_message())
                while not filter_by_type(await stream.read_events(), "session.status_idle"):
                    pass
                sim.faults.cut_streams("mid_frame")
                with pytest.raises(httpx.RemoteProtocolError):
                    await stream.read_all()
            assert stream.raw.startswith(b": connected") and stream.raw.endswith(b'[{"te')

            sim.faults.drop(accepted=True)
            with pytest.raises(httpx.RemoteProtocolError):
                await client.send(build_message())
            assert len(client.session.received) == 2

            async with client.open_stream():
                assert len(sim.streams) == 1
            await sim.until(lambda: not sim.streams, timeout=10)
        assert signal.getsignal(signal.SIGINT) is interrupt_handler
    assert not logging.getLogger("uvicorn").handlers and not caplog.records


@pytest.mark.anyio
async def test_loopback_reads_a_request_as_the_transport_does():
    large_message = build_message("x" * 2**20)
    async with Simulator() as sim, sim.serve() as base_url:
        headers = [("anthropic-beta", "other"), *sim.headers.items()]
        for options in ({}, {"transport": None, "base_url": base_url}):
            client = SessionClient(sim, sim.session(), headers=headers, **options)
            async with client.http:
                assert await client.send_for_status(large_message) == 200
    assert sim.posts == [[large_message]] * 2
    assert [request.betas for request in sim.requests] == [["other", "managed-agents-2026-04-01"]] * 2


@pytest.mark.anyio
async def test_loopback_cancels_a_request_when_its_client_disconnects(caplog):
    async with Simulator() as sim, sim.serve() as base_url:
        address = "127.0.0.1", httpx.URL(base_url).port
        is_held = anyio.Event()
        is_cancelled = anyio.Event()

        async def hold_request():
            is_held.set()
            try:
                await anyio.sleep_forever()
            finally:
                is_cancelled.set()

        sim.faults.hang().inject = hold_request
        async with await anyio.connect_tcp(*address) as connection:
            await connection.send(b"POST /unfinished HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
        with anyio.fail_after(10):
            async with await anyio.connect_tcp(*address) as connection:
                await connection.send(b"GET /held HTTP/1.1\r\nhost: x\r\n\r\n")
                await is_held.wait()
            await is_cancelled.wait()
    assert [(request.path, request.status) for request in sim.requests] == [("/held", None)]
    assert not caplog.records


@pytest.mark.anyio
async def test_exiting_serve_drops_open_connections():
    async with Simulator() as sim, httpx.AsyncClient(headers=sim.headers) as http:
        async with sim.serve() as base_url:
            request = http.build_request("GET", f"{base_url}/v1/sessions/{sim.session().id}/events/stream")
            response = await http.send(request, stream=True)
        with pytest.raises(httpx.TransportError):
            await response.aread()
        assert not sim.streams


@pytest.mark.anyio
async def test_serve_without_the_extra_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "session_router.testing._server.loopback", raising=False)
    with pytest.raises(ImportError, match=r"session-router\[server\]"):
        async with Simulator() as sim, sim.serve():
            pass


USER_TEST_SOURCE = """
import os, sys
import httpx, pytest

def test_plugin_has_no_side_effects():
    assert "SESSION_ROUTER_STORE" not in os.environ and "uvicorn" not in sys.modules

@pytest.mark.anyio
async def test_fixtures(simulator, simulator_url, tmp_path):
    assert os.environ["SESSION_ROUTER_STORE"].startswith(str(tmp_path))
    async with httpx.AsyncClient(headers=simulator.headers) as http:
        assert (await http.get(simulator_url + "/v1/sessions")).json()["data"] == []

@pytest.mark.anyio
async def test_script_exception_terminates_the_session(simulator):
    async def raise_lookup_error(agent):
        raise LookupError("from the script")

    session = simulator.session(raise_lookup_error)
    message = {"type": "user.message", "content": [{"type": "text", "text": "Go"}]}
    async with httpx.AsyncClient(transport=simulator.transport, headers=simulator.headers) as http:
        await http.post(f"{simulator.base_url}/v1/sessions/{session.id}/events", json={"events": [message]})
    await simulator.until(lambda: session.status == "terminated")
"""


@pytest.mark.slow
@pytest.mark.slow
def test_fixtures_work_in_another_project(tmp_path):
    (tmp_path / "test_user.py").write_text(USER_TEST_SOURCE)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    del environment["SESSION_ROUTER_STORE"]
    plugins = ["-p", "anyio.pytest_plugin", "-p", "session_router.testing.plugin"]
    command = [sys.executable, "-m", "pytest", *plugins, f"--basetemp={tmp_path / 'temp'}"]
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "5 passed, 2 errors" in report and "LookupError: from the script" in report, report


async def run_many_threads(sim, count):
    client = start_session(
        sim, lambda agent: agent.workflow("w", lambda run: run.agents(build_call_script("lookup"), *"x" * count))
    )
    await client.send_and_collect(build_message())
    for call_id in list(client.session.open_calls):
        await client.send(build_result(call_id))
    await sim.until(lambda: client.session.stop_reason)
    assert len(await client.list_all("/threads")) == count + 1


async def run_many_sessions(sim, count):
    http = create_http_client(sim)
    sessions = [sim.session(say_hello) for _ in range(count)]
    for session in sessions:
        await http.post(f"/v1/sessions/{session.id}/events", json={"events": [build_message()]})
    await anyio.sleep(1)
    assert all(session.stop_reason for session in sessions)


async def emit_many_events(sim, count):
    client = start_session(sim)
    async with client.open_stream() as stream:
        for _ in range(count):
            client.session.emit({"type": "agent.thinking"})
        assert len(await stream.read_all()) == len(await client.list_all()) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "count"), [(run_many_threads, 1000), (run_many_sessions, 1000), (emit_many_events, 100_000)]
)
def test_simulator_handles_a_large_load(load, count):
    async def run_load():
        async with Simulator(quirks=Quirks(max_stream_age=None)) as sim:
            await load(sim, count)

    run_with_virtual_clock(run_load)
