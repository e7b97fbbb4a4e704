"""Business keys: the model's retry, under a new call id, does not run the tool again."""

import threading
from decimal import Decimal

import anyio
import pytest

from session_router import Call, Router, ToolError

from ..clocks import wait_until
from ..session.support import build_custom_call
from .support import UNKNOWN_OUTCOME_TEXT

pytestmark = pytest.mark.anyio


async def test_retry_gets_the_first_result_even_after_a_restart(harness):
    async with harness.attach(harness.create_router(key="order")):
        assert [await harness.call_charge(order) for order in "AAB"] == ["receipt 1", "receipt 1", "receipt 2"]
    async with harness.attach(harness.create_router(key="order")):
        assert await harness.call_charge("A") == "receipt 1"
        changed = await harness.call_charge("A", cents=5)
    assert changed.startswith("receipt 1")
    assert "other input" in changed


@pytest.mark.parametrize("options", [{}, {"key_scope": "store", "key_lifetime": 60}], ids=["session", "store"])
async def test_key_applies_across_sessions_only_with_store_scope(harness, options):
    router = harness.create_router(key="order", **options)
    other = harness.create_sibling()
    async with harness.attach(router), other.attach(router):
        await harness.call_charge()
        assert await other.call_charge() == ("receipt 1" if options else "receipt 2")


@pytest.mark.slow
async def test_key_expires_one_lifetime_after_its_result(harness):
    finish_event = anyio.Event()
    other = harness.create_sibling()
    router = harness.create_router(finish_event.wait, key="order", key_scope="store", key_lifetime=0.5)
    async with harness.attach(router), other.attach(router):
        harness.emit_call()
        await harness.wait_for_starts()
        await anyio.sleep(0.5)  # real time, because expiry uses the database's clock
        retry = other.emit_call()
        await anyio.sleep(0.02)
        finish_event.set()
        assert await other.wait_for_result(retry) == "receipt 1"
        await anyio.sleep(0.5)
        assert await harness.call_charge() == "receipt 2"


async def test_concurrent_retries_share_one_run(harness):
    threads = [harness.sim_session.add_thread(f"child {number}") for number in range(5)]
    async with harness.attach(harness.create_router(key="order")), harness.attach(harness.create_router(key="order")):
        calls = [harness.emit_call(thread=thread) for thread in threads]
        assert {await harness.wait_for_result(call) for call in calls} == {"receipt 1"}
    assert len(harness.starts) == 1


async def test_tool_error_frees_the_key_and_keeps_the_idempotency_key(harness):
    async with harness.attach(harness.create_router(ToolError("Declined"), key="order")):
        assert [await harness.call_charge(order) for order in "AAAB"] == [
            "Declined",
            "receipt 2",
            "receipt 2",
            "receipt 3",
        ]
    first, retry, other = (start.idempotency_key for start in harness.starts)
    assert first == retry != other


@pytest.mark.parametrize("stop_cause", ["exception", "timeout", "interrupt"])
async def test_retry_does_not_run_after_an_unknown_outcome(harness, stop_cause):
    step = OSError() if stop_cause == "exception" else anyio.sleep_forever
    async with harness.attach(
        harness.create_router(step, key="order", timeout=0.05 if stop_cause == "timeout" else 60)
    ):
        first = harness.emit_call()
        await harness.wait_for_starts()
        if stop_cause == "interrupt":
            harness.interrupt_call(first)
        for _ in range(2):
            assert UNKNOWN_OUTCOME_TEXT in await harness.call_charge()
    assert len(harness.starts) == 1


@pytest.mark.parametrize("stop_cause", ["timeout", "interrupt"])
async def test_retry_gets_the_result_of_an_abandoned_worker_thread(harness, stop_cause):
    finish_event = threading.Event()
    async with harness.attach(
        harness.create_sync_router(finish_event, key="order", timeout=0.05 if stop_cause == "timeout" else 60)
    ):
        first = harness.emit_call()
        await harness.wait_for_starts()
        if stop_cause == "interrupt":
            harness.interrupt_call(first)
        await wait_until(lambda: not first.open)
        retry = harness.emit_call()
        finish_event.set()
        assert await harness.wait_for_result(retry) == "late receipt"
    assert len(harness.starts) == 1


async def test_recovered_result_serves_later_retries(harness):
    recovered_keys = []

    async def recover_result(call, ctx):
        recovered_keys.append(call.idempotency_key)
        return "found it"

    async with harness.attach(harness.create_router(OSError(), key="order", recover=recover_result)):
        await harness.call_charge()
        assert await harness.call_charge() == await harness.call_charge() == "found it"
    assert recovered_keys == [start.idempotency_key for start in harness.starts]


async def test_recover_hook_that_finds_no_effect_frees_the_key(harness):
    async def recover_result(call, ctx):
        raise ToolError("Not charged")

    async with harness.attach(harness.create_router(OSError(), key="order", recover=recover_result)):
        await harness.call_charge()
        assert [await harness.call_charge(), await harness.call_charge()] == ["Not charged", "receipt 2"]


async def test_key_outcome_stays_unknown_if_recovery_is_cancelled(harness):
    recovery_started = anyio.Event()

    async def recover_result(call, ctx):
        recovery_started.set()
        await anyio.sleep_forever()

    call = await harness.abandon_call(key="order")
    async with harness.attach(harness.create_router(key="order", recover=recover_result)):
        await recovery_started.wait()
    async with harness.attach(harness.create_router(key="order")):
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)
        assert UNKNOWN_OUTCOME_TEXT in await harness.call_charge()


@pytest.mark.parametrize("error", [ToolError("The audit log is full"), OSError()], ids=repr)
async def test_middleware_that_fails_afterwards_neither_hides_the_result_nor_frees_the_key(harness, error):
    router = harness.create_router(key="order")

    @router.middleware
    async def audit_call(item, ctx, call_next):
        await call_next()
        raise error

    async with harness.attach(router):
        assert await harness.call_charge() == await harness.call_charge() == "receipt 1"


async def test_tool_error_from_middleware_does_not_free_the_key(harness):
    router = harness.create_router(OSError(), key="order")

    @router.middleware
    async def convert_error(item, ctx, call_next):
        try:
            await call_next()
        except OSError:
            raise ToolError("Try again") from None

    async with harness.attach(router):
        assert await harness.call_charge() == "Try again"
        assert UNKNOWN_OUTCOME_TEXT in await harness.call_charge()


async def test_equal_numbers_in_different_formats_have_one_key(sim, client):
    router = Router()
    sim_session = sim.session()
    charges = []

    @router.tool(key=lambda amount, order: (amount, order))
    async def work(call: Call, amount: Decimal | None = None, order: str | None = None):
        charges.append(amount)

    async with router.attach(client, sim_session.id):
        for amount in ["50.00", "50.0", 50, "5", None, None]:
            sim_session.emit(build_custom_call(input={"amount": amount}))
        await sim.until(lambda: not sim_session.open_calls)
    assert charges == [50, 5, None, None]
