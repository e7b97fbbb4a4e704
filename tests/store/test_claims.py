"""The guarantees for a call, on each kind of store."""

import threading

import anyio
import pytest

from session_router import Allow, Deny, Router, SessionError, Store, ToolError
from session_router._session.responder import answer_sender

from ..session.support import build_custom_call, build_idle_event
from .support import UNKNOWN_OUTCOME_TEXT, in_memory

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_listing_lag(monkeypatch):
    """The simulator's listings have no lag, so a saved answer can be resent without the production delay."""
    monkeypatch.setattr(answer_sender, "LISTING_LAG", 0.05)


async def assert_still_waiting(session):
    with pytest.raises(TimeoutError):
        await session.wait(timeout=0.15, on_timeout="detach")


async def test_two_attaches_run_each_call_once(harness):
    async with harness.attach(), harness.attach():
        results = [await harness.call_charge(str(order)) for order in range(5)]
    assert results == [f"receipt {number}" for number in range(1, 6)]
    assert len(harness.starts) == 5


async def test_claimed_call_is_neither_run_nor_answered_by_other_attaches(harness):
    finish_event = anyio.Event()
    strict_router = Router()
    gated_router = harness.create_router()

    @strict_router.tool
    async def charge(order: int):
        raise AssertionError

    @gated_router.approver(gate=True)
    async def deny_call(call, ctx):
        return Deny()

    async with harness.attach(harness.create_router(finish_event.wait)):
        call = harness.emit_call()
        harness.sim_session.emit(build_idle_event("requires_action", call.event))
        await harness.wait_for_starts()
        async with (
            harness.attach(),
            harness.attach(strict_router),
            harness.attach(gated_router),
            harness.attach(Router()) as observer_session,
        ):
            await assert_still_waiting(observer_session)
            with pytest.raises(SessionError, match="Another process"):
                await observer_session.answer(call.id, "manual")
            assert not call.answers
            finish_event.set()
            assert await harness.wait_for_result(call) == "receipt 1"
    assert len(harness.starts) == 1


@pytest.mark.parametrize("stop_cause", ["timeout", "detach"])
async def test_worker_thread_keeps_its_claims_until_it_returns(harness, stop_cause):
    finish_event = threading.Event()
    async with harness.attach(
        harness.create_sync_router(finish_event, key="order", timeout=0.05 if stop_cause == "timeout" else 60)
    ):
        first = harness.emit_call()
        await harness.wait_for_starts()
        if stop_cause == "timeout":
            assert "outcome is unknown" in await harness.wait_for_result(first)
    async with harness.attach(harness.create_router(key="order", idempotent=True)) as session:
        call = harness.emit_call() if stop_cause == "timeout" else first
        await assert_still_waiting(session)
        assert len(harness.starts) == 1
        finish_event.set()
        with anyio.fail_after(5):  # shorter than a lease
            assert await harness.wait_for_result(call) == "receipt 2"


async def test_saved_result_is_resent_without_running_the_tool(harness):
    fault = harness.fail_posts()
    async with harness.attach():
        call = harness.emit_call()
        await harness.sim.until(lambda: harness.sim.posts)
    fault.remaining = 0
    async with harness.attach(harness.create_router(idempotent=True)):
        assert await harness.wait_for_result(call) == "receipt 1"


async def test_abandoned_call_has_an_unknown_outcome(harness):
    call = await harness.abandon_call()
    async with harness.attach():
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)
    assert call.result["is_error"]
    assert len(harness.starts) == 1


async def test_abandoned_call_has_an_unknown_outcome_even_if_its_input_is_now_invalid(harness):
    call = await harness.abandon_call()
    strict_router = Router()

    @strict_router.tool
    async def charge(order: int):
        raise AssertionError

    async with harness.attach(strict_router):
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)


async def test_idempotent_tool_is_run_again_with_the_same_idempotency_key(harness):
    call = await harness.abandon_call()
    async with harness.attach(harness.create_router(idempotent=True)):
        assert await harness.wait_for_result(call) == "receipt 2"
        await harness.call_charge()
    first, again, other = (start.idempotency_key for start in harness.starts)
    assert first == again != other


async def test_recover_hook_determines_the_result_of_an_abandoned_call(harness):
    for recovery, expected in [
        ("found it", "found it"),
        (None, UNKNOWN_OUTCOME_TEXT),
        (ToolError("never charged"), "never charged"),
        (KeyError("secret"), UNKNOWN_OUTCOME_TEXT),
        (anyio.sleep_forever, UNKNOWN_OUTCOME_TEXT),
    ]:

        async def recover_result(call, ctx, recovery=recovery):
            if isinstance(recovery, Exception):
                raise recovery
            return await recovery() if callable(recovery) else recovery

        call = await harness.abandon_call()
        async with harness.attach(harness.create_router(recover=recover_result, timeout=0.05)):
            assert expected in await harness.wait_for_result(call)
    assert len(harness.starts) == 5


async def test_claim_of_an_unstarted_tool_is_released_for_the_next_holder(harness):
    router = harness.create_router(key="order")
    middleware_entered = anyio.Event()

    @router.middleware
    async def block_forever(item, ctx, call_next):
        middleware_entered.set()
        await anyio.sleep_forever()

    async with harness.attach(router):
        call = harness.emit_call()
        await middleware_entered.wait()
    async with harness.attach(harness.create_router(key="order")):
        assert await harness.wait_for_result(call) == "receipt 1"


@pytest.mark.parametrize("first", [pytest.param(Allow(), marks=pytest.mark.slow), Deny("No")], ids=["allow", "deny"])
async def test_first_saved_decision_is_the_only_one_sent(harness, first):
    def create_deciding_router(decision, after=None):
        router = harness.create_router()

        @router.approver
        async def decide_call(call, ctx):
            decisions.append(decision)
            await (after or anyio.lowlevel.checkpoint)()
            return decision

        return router

    decisions = []
    opposite = Allow() if isinstance(first, Deny) else Deny("No")
    fault = harness.fail_posts()
    competing_router = create_deciding_router(opposite, after=lambda: harness.sim.until(lambda: harness.sim.posts))
    async with harness.attach(create_deciding_router(first)), harness.attach(competing_router):
        call = harness.emit_call(permission="ask")
        await harness.sim.until(lambda: len(harness.sim.posts) >= 2)
    fault.remaining = 0
    async with harness.attach(create_deciding_router(opposite)):
        await harness.sim.until(lambda: not call.open)
    sent = {event["result"] for post in harness.sim.posts for event in post if "result" in event}
    assert sent == {"allow" if isinstance(first, Allow) else "deny"}
    assert len(decisions) == 2
    assert len(harness.starts) == isinstance(first, Allow)


async def test_record_is_reused_only_for_the_same_server_session_id_name_and_input(sim, harness):
    def create_session():
        sibling = harness.create_sibling()
        event = build_custom_call("charge", id="sevt_same", input={"order": "A"})
        return sibling, sibling.sim_session.calls[sibling.sim_session.emit(event)["id"]]

    (first, call) = create_session()
    (second, duplicate_call) = create_session()
    first.fail_posts()

    async def count_starts_after_attach(router=None):
        post_count = len(sim.posts)
        async with first.attach(router):
            await sim.until(lambda: len(sim.posts) > post_count)
        return len(harness.starts)

    assert await count_starts_after_attach() == await count_starts_after_attach() == 1
    async with second.attach():
        assert await second.wait_for_result(duplicate_call) == "receipt 2"
    call.event["input"] = {"order": "B"}
    assert await count_starts_after_attach() == 3
    call.event["name"] = "refund"
    assert await count_starts_after_attach(harness.create_router(name="refund")) == 4
    call.event["id"] = "sevt_other"
    assert await count_starts_after_attach(harness.create_router(name="refund")) == 5
    async with sim.client(base_url="http://other.invalid") as first.client:
        assert await count_starts_after_attach(harness.create_router(name="refund")) == 6


async def charge_with_another_store(harness, **arguments):
    async with Store(":memory:") as other_store, harness.attach(store=other_store):
        await harness.call_charge(**arguments)


async def test_data_loss_makes_only_already_open_calls_unknown(harness):
    await charge_with_another_store(harness)
    call = harness.emit_call()
    async with harness.attach():
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)
        assert await harness.call_charge() == "receipt 2"


async def test_idempotent_tool_runs_after_data_loss(harness):
    await charge_with_another_store(harness)
    call = harness.emit_call()
    async with harness.attach(harness.create_router(idempotent=True)):
        assert await harness.wait_for_result(call) == "receipt 2"


async def test_intact_store_is_not_detected_as_data_loss(harness):
    unrouted_call = harness.sim_session.emit(build_custom_call("unrouted_tool"))
    harness.sim_session.emit({"type": "user.custom_tool_result", "custom_tool_use_id": unrouted_call["id"]})
    async with harness.attach():
        await harness.call_charge()
        assert "Invalid input" in await harness.call_charge(cents="many")
    call = harness.emit_call()
    async with harness.attach():
        assert await harness.wait_for_result(call) == "receipt 2"


async def test_data_loss_is_detected_from_results_listed_only_on_a_child_thread(harness):
    child = harness.sim_session.add_thread("child")
    answer_on_child(harness, child)
    call = harness.emit_call(thread=child)
    async with harness.attach():
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)


@in_memory
@pytest.mark.parametrize(("turn_ended", "same_thread"), [(False, False), (True, False), (True, True)])
async def test_data_loss_is_detected_across_threads_and_turns(harness, turn_ended, same_thread):
    child = harness.sim_session.add_thread("child")
    answer_on_child(harness, child)
    if turn_ended:
        harness.sim_session.announce(child, "idle", stop_reason={"type": "end_turn"})
        harness.sim_session.announce(child, "running")
    harness.sim.faults.hang(f"GET */{child.id}/events", seconds=0.3)
    call = harness.emit_call(thread=child if same_thread else None)
    async with harness.attach():
        assert UNKNOWN_OUTCOME_TEXT in await harness.wait_for_result(call)


def answer_on_child(harness, child):
    call = harness.emit_call(thread=child)
    harness.sim_session.emit({"type": "user.custom_tool_result", "custom_tool_use_id": call.id}, to=child)
