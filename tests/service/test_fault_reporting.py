"""A replica survives faults in user code, and reports the cause of other failures."""

import asyncio
import ssl
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
from structlog.testing import capture_logs

from session_router import Schema, Service, SessionError, StoreError
from session_router._store.store import get_backend
from session_router.service.web import EventFeed
from session_router.service.webhooks import Webhooks

from ..clocks import (
    virtual_time,  # noqa: F401
    wait_until,
)
from ..session.support import register_work_tool
from .support import call_work_tool, echo_message
from .test_web import SECRET, build_webhook_body, post_webhook, read_feed

pytestmark = pytest.mark.anyio


class Panic(BaseException):
    pass


async def raise_panic():
    raise Panic


async def raise_system_exit():
    raise SystemExit


async def cancel_own_task():
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        raise asyncio.CancelledError  # a trio task cannot be cancelled by itself
    asyncio.current_task().cancel()
    await anyio.sleep(1)


with_each_fault = pytest.mark.parametrize("inject_fault", [raise_panic, raise_system_exit, cancel_own_task])


def call_in_thread(function, *args):
    with ThreadPoolExecutor() as executor:
        return executor.submit(function, *args).result(10)


async def test_health_works_in_a_worker_thread(cluster):
    service = await cluster.start()
    assert call_in_thread(service.health) == service.health()
    assert service.health().ok
    assert service.health().error is None


async def test_call_from_another_event_loop_is_rejected(sim, cluster):
    service = await cluster.start()
    with pytest.raises(SessionError, match="another event loop"):
        call_in_thread(anyio.run, service.add, sim.session(echo_message).id)


async def test_untrusted_certificate_is_reported_on_every_replica(sim, router, cluster):
    def reject_certificate(request):
        cause = ssl.SSLCertVerificationError(1, "[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed")
        cause.verify_message = "self-signed certificate"
        raise httpx.ConnectError(str(cause)) from cause

    async with (
        sim.client(transport=httpx.MockTransport(reject_certificate)) as client,
        Service(router, client, store=cluster.store) as owner,
    ):
        with capture_logs() as logs:
            await owner.add("sesn_1")
            await wait_until(lambda: owner.health().failing)
        assert "certificate" in str(logs)
        assert not owner.health().ok
        assert "certificate" in owner.health().error
        with pytest.raises(TimeoutError, match=r"certificate.*Do not send it again"):
            await owner.run("sesn_1", "Go", timeout=5)
        with pytest.raises(TimeoutError, match="certificate"):
            await (await cluster.start()).wait("sesn_1", 20)


async def test_claim_failure_is_reported_until_the_store_recovers(sim, router, cluster, monkeypatch):
    async def reject_claim(*args, **options):
        raise StoreError("database or disk is full")

    tool_runs = register_work_tool(router)
    service = await cluster.start()
    sim_session = sim.session(call_work_tool)
    await service.add(sim_session.id)
    with monkeypatch.context() as patch, capture_logs() as logs:
        patch.setattr(get_backend(cluster.store), "acquire_claim", reject_claim)
        with pytest.raises(TimeoutError, match="disk is full"):
            await service.run(sim_session.id, "Go", timeout=10)
        assert not service.health().ok
        assert "disk is full" in service.health().error
        assert "disk is full" in str(logs)
    assert (await service.wait(sim_session.id, 60)).text == "worked"
    assert service.health().ok
    assert len(tool_runs) == 1


async def test_heartbeat_failure_is_reported(sim, cluster, monkeypatch):
    async def reject_transaction(*args, **options):
        raise StoreError("database or disk is full")

    service = await cluster.start()
    with monkeypatch.context() as patch:
        patch.setattr(cluster.store, "transact", reject_transaction)
        with pytest.raises(TimeoutError, match="disk is full"):
            await service.wait("sesn_1", 10)
        assert "disk is full" in service.health().error
    await wait_until(lambda: service.health().ok)


@with_each_fault
async def test_fault_in_a_webhook_handler_returns_500(cluster, inject_fault):
    webhooks = Webhooks(await cluster.start(), secret=SECRET)
    received = []

    @webhooks.on("*")
    async def raise_fault(webhook):
        await inject_fault()

    @webhooks.on("*")
    async def record_webhook(webhook):
        received.append(webhook)

    assert await post_webhook(webhooks, build_webhook_body("sesn_1")) == 500
    assert len(received) == 1


@with_each_fault
async def test_fault_in_on_attach_is_retried(sim, router, cluster, inject_fault):
    faults = [inject_fault]

    @router.on_attach
    async def fail_once(ctx):
        if faults:
            await faults.pop()()

    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    await anyio.sleep(2)
    assert (await service.run(sim_session.id, "Go", timeout=60)).text == "Echo Go"


@with_each_fault
async def test_fault_in_auth_does_not_stop_the_sweep(sim, router, inject_fault):
    faults = []

    class FailingAuth(httpx.Auth):
        async def async_auth_flow(self, request):
            if faults:
                await faults.pop()()
            yield request

    async with (
        sim.client(auth=FailingAuth()) as client,
        Service(router, client, name="shop", park_after=0, sweep_every=5, poll=1) as service,
    ):
        await service.add(sim.session(echo_message).id)
        await anyio.sleep(12)
        faults.append(inject_fault)
        await wait_until(lambda: not faults)
        request_count = len(sim.requests)
        await wait_until(lambda: len(sim.requests) > request_count)


async def test_system_exit_in_a_transaction_preserves_stored_data(sim, cluster):
    def exit_process(tx):
        raise SystemExit

    service = await cluster.start()
    await service.add(sim.session(echo_message).id)
    with pytest.raises(SystemExit):
        await cluster.store.transact(Schema("empty", []), exit_process)
    assert (await service.counts())["live"] == 1


@pytest.mark.parametrize("cause", ["stopped", "unreachable", "unauthenticated"])
async def test_feed_that_cannot_start_lets_the_browser_reconnect(sim, cluster, cause):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    if cause == "stopped":
        await cluster.stop(service)
    elif cause == "unreachable":
        sim.faults.refuse_connection(times=1000)
    else:
        sim.faults.fail("*", 401, times=1000)
    assert await read_feed(EventFeed(service, sim_session.id, "*"), 60) == (200, "")


async def test_reconnect_after_the_end_event_returns_204_without_a_request(sim, cluster):
    service = await cluster.start()
    sim_session = sim.session(echo_message)
    await service.add(sim_session.id)
    sim_session.archive()
    _, text = await read_feed(EventFeed(service, sim_session.id, "agent.message"), 40)
    last_id = [line.removeprefix("id: ") for line in text.splitlines() if line.startswith("id: ")][-1]
    await anyio.sleep(10)
    request_count = len(sim.requests)
    assert await read_feed(EventFeed(service, sim_session.id, "agent.message"), 40, last_id) == (204, "")
    assert len(sim.requests) == request_count
