"""The inbox through its Python API."""

import contextlib
from pathlib import Path

import pytest
import structlog

from session_handlers import Inbox
from session_handlers.approvals import NotPendingError
from session_router import Allow, ConfigurationError, Deny, Router, Store, StoreError

from ..clocks import wait_until
from ..session.support import (
    RUNNING,
    build_builtin_call,
    build_custom_call,
    build_idle_event,
    build_user_message,
    cross_post,
    get_content_text,
    register_work_tool,
)
from ..store.support import execute_sql, run_concurrently
from .support import (
    POLL_INTERVAL,
    REQUESTS_TABLE,
    UNSAFE_TEXT,
    asyncio_only,
    create_escalating_router,
    on_each_database,
    wait_for_result,
)

pytestmark = pytest.mark.anyio

ALLOWED = ("allow", None)
EXPIRED = ("deny", "Nobody approved this call before its deadline.")


@on_each_database
async def test_out_of_order_answers_apply_to_the_correct_calls(approval_harness):
    router = approval_harness.create_router()
    deciders = {}

    @router.on_answer
    async def record_decider(answered, ctx):
        deciders[answered.call.id] = answered.by

    async with approval_harness.attach_router(router):
        child = approval_harness.sim_session.add_thread("reviewer")
        event = cross_post(approval_harness.sim_session, child, build_builtin_call(input={"command": UNSAFE_TEXT}))
        first_call = approval_harness.sim_session.calls[event["id"]]
        request = await approval_harness.wait_for_request(first_call)
        assert (request.origin, request.thread_id, request.agent) == (
            approval_harness.sim_session.id,
            child.id,
            "reviewer",
        )
        assert (request.tool, request.input, request.rule) == ("bash", {"command": UNSAFE_TEXT}, "escalate bash")

        second_call, second_request = await approval_harness.create_request()
        await approval_harness.inbox.deny(second_request.id, "Not\x00 today", by="bo")
        assert await approval_harness.wait_for_decision(second_call) == ("deny", "Not\x00 today")
        assert not first_call.confirmation
        assert (await approval_harness.inbox.allow(request.id, by="ana")).status == "allowed by ana"
        assert await approval_harness.wait_for_decision(first_call) == ALLOWED
    assert deciders == {first_call.id: "ana", second_call.id: "bo"}


@on_each_database
async def test_two_routers_create_one_request_and_only_the_first_answer_is_recorded(approval_harness):
    winners = []

    async def submit_answer(method, name):
        with contextlib.suppress(NotPendingError):
            winners.append(await getattr(Inbox(Store(approval_harness.location)), method)(request.id, by=name))

    second_attach = approval_harness.create_router().attach(
        approval_harness.client, approval_harness.sim_session.id, store=Store(approval_harness.location)
    )
    async with approval_harness.attach_router(), second_attach:
        call, request = await approval_harness.create_request()
        await run_concurrently(
            *(submit_answer(method, name) for name in ("ana", "ana") for method in ("allow", "deny"))
        )
        (winner,) = winners
        assert (await approval_harness.wait_for_decision(call))[0] == {"allowed": "allow", "denied": "deny"}[
            winner.state
        ]
    assert execute_sql(approval_harness.location, f"SELECT state FROM {REQUESTS_TABLE}") == [(winner.state,)]


@on_each_database
async def test_allow_for_session_covers_only_the_same_tool_input_and_session(approval_harness):
    other_session = approval_harness.sim.session()
    async with approval_harness.attach_router(), approval_harness.attach_router(sim_session=other_session):
        _, single_request = await approval_harness.create_request(cents=1, to="A")
        await approval_harness.inbox.allow(single_request.id, by="ana")
        _, request = await approval_harness.create_request(cents=1, to="A")
        _, duplicate_request = await approval_harness.create_request(cents=1, to="A")
        await approval_harness.inbox.allow(request.id, by="ana", for_session=True)
        assert await approval_harness.wait_for_decision(approval_harness.emit_call(to="A", cents=1)) == ALLOWED

        await approval_harness.create_request(cents=True, to="A")
        await approval_harness.create_request(build_builtin_call("write", input=request.input))
        await approval_harness.create_request(build_custom_call("bash", "ask", input=request.input))
        await approval_harness.create_request(sim_session=other_session, cents=1, to="A")
        assert await approval_harness.get_state(duplicate_request) == "pending"


@on_each_database
async def test_expired_request_denies_the_call_and_rejects_a_late_allow(approval_harness):
    async with approval_harness.attach_router(approval_harness.create_router(timeout=0.3)):
        assert (await approval_harness.wait_for_decision(approval_harness.emit_call()))[0] == "deny"
        ((id,),) = execute_sql(approval_harness.location, f"SELECT id FROM {REQUESTS_TABLE}")
        with pytest.raises(NotPendingError, match="Too late"):
            await approval_harness.inbox.allow(id, by="ana")


@on_each_database
async def test_request_expires_while_detached(approval_harness):
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request()
    assert await approval_harness.inbox.pending() == [request]
    execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET deadline = deadline - 900")
    with pytest.raises(NotPendingError, match="expired"):
        await approval_harness.inbox.allow(request.id, by="ana")
    async with approval_harness.attach_router():
        assert await approval_harness.wait_for_decision(call) == EXPIRED


@pytest.mark.slow
@asyncio_only
async def test_answer_stored_after_the_last_poll_applies_at_the_deadline(approval_harness):
    async with approval_harness.attach_router(approval_harness.create_router(timeout=4, poll=600)):
        call, request = await approval_harness.create_request()
        await approval_harness.inbox.allow(request.id, by="ana")
        assert await approval_harness.wait_for_decision(call) == ALLOWED


async def test_restart_with_a_shorter_timeout_shortens_the_deadline(approval_harness):
    async with approval_harness.attach_router():
        _, request = await approval_harness.create_request()

    async def is_deadline_earlier():
        return (await approval_harness.inbox.get(request.id)).deadline < request.deadline

    async with approval_harness.attach_router(approval_harness.create_router(timeout=60)):
        await wait_for_result(is_deadline_earlier)


@on_each_database
async def test_request_is_withdrawn_when_its_call_closes_while_attached_or_detached(approval_harness):
    async with approval_harness.attach_router():
        first_call, first_request = await approval_harness.create_request()
        second_call, second_request = await approval_harness.create_request()
        third_call, third_request = await approval_harness.create_request()
        approval_harness.close_call(first_call)
        assert (await approval_harness.inbox.wait(first_request.id)).state == "withdrawn"
    approval_harness.close_call(second_call)
    async with approval_harness.attach_router():
        assert await approval_harness.get_state(second_request) == "withdrawn"
        await approval_harness.inbox.allow(third_request.id, by="ana")
        assert await approval_harness.wait_for_decision(third_call) == ALLOWED


async def test_withdrawn_request_of_an_open_call_reopens_with_its_deadline(approval_harness):
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request()
        execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET state = 'withdrawn', private = NULL")
        assert await approval_harness.wait_for_request(call) == request


@pytest.mark.slow
@asyncio_only
async def test_outcome_withdraws_requests_that_have_no_waiter(approval_harness):
    for event in (build_user_message("Go"), RUNNING):
        approval_harness.sim_session.emit(event)
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request()
    async with approval_harness.attach_router(Inbox(approval_harness.location)):  # no approver escalates the call
        approval_harness.close_call(call)
        approval_harness.sim_session.emit(build_idle_event())
        assert (await approval_harness.inbox.wait(request.id)).state == "withdrawn"


@pytest.mark.parametrize(("answer", "expected_status"), [(Deny("No"), "denied by hand"), (Allow(), "withdrawn")])
async def test_manual_answer_resolves_the_request(approval_harness, answer, expected_status):
    async with approval_harness.attach_router() as session:
        _, request = await approval_harness.create_request()
        await session.answer(session.open_calls[0], answer)
        assert (await approval_harness.inbox.wait(request.id)).status == expected_status


async def test_allow_of_a_custom_call_by_another_client_withdraws_the_request(approval_harness):
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request(build_custom_call(permission="ask"))
        approval_harness.sim_session.emit({"type": "user.tool_confirmation", "tool_use_id": call.id, "result": "allow"})
        assert (await approval_harness.inbox.wait(request.id)).state == "withdrawn"


@on_each_database
async def test_router_denial_replaces_an_allow_and_revokes_its_session_grant(approval_harness):
    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request()
    await approval_harness.inbox.allow(request.id, by="ana", for_session=True)
    stricter_router = approval_harness.create_router()

    @stricter_router.approver
    async def deny_call(call, ctx):
        return Deny("No longer", by="new rule")

    async with approval_harness.attach_router(stricter_router):
        assert await approval_harness.wait_for_decision(call) == ("deny", "No longer")
    assert (await approval_harness.inbox.get(request.id)).status == "denied by new rule"
    async with approval_harness.attach_router():
        await approval_harness.create_request()


async def test_gated_tool_runs_only_after_an_allow(approval_harness):
    router = approval_harness.create_router()
    starts = register_work_tool(router)
    async with approval_harness.attach_router(router):
        denied_call, first_request = await approval_harness.create_request(build_custom_call())
        allowed_call, second_request = await approval_harness.create_request(build_custom_call())
        await approval_harness.inbox.allow(second_request.id, by="ana")
        assert get_content_text(await approval_harness.sim.until(lambda: allowed_call.result)) == "worked"
        await approval_harness.inbox.deny(first_request.id, "Once is expected_count", by="ana")
        assert "Once is expected_count" in get_content_text(
            await approval_harness.sim.until(lambda: denied_call.result)
        )
    assert starts == [allowed_call.id]


class InstrumentedStore(Store):
    """Counts transactions, and fails them while `is_failing` is set."""

    transaction_count = 0
    active_count = 0
    max_active_count = 0
    is_failing = False

    async def transact(self, *arguments, **options):
        self.transaction_count += 1
        if self.is_failing:
            raise StoreError("The store is unavailable.")
        self.active_count += 1
        self.max_active_count = max(self.max_active_count, self.active_count)
        try:
            return await super().transact(*arguments, **options)
        finally:
            self.active_count -= 1


async def test_waiters_share_one_poll_that_survives_an_outage_and_a_waiter_exit(approval_harness):
    store = InstrumentedStore(approval_harness.location)
    async with create_escalating_router(Inbox(store, poll=POLL_INTERVAL)).attach(
        approval_harness.client, approval_harness.sim_session.id, store=store
    ):
        calls = [approval_harness.emit_call() for _ in range(20)]
        requests = [await approval_harness.wait_for_request(call) for call in calls]
        await wait_until(lambda: not store.active_count)
        store.max_active_count = 0
        expected_count = store.transaction_count + 5
        await wait_until(lambda: store.transaction_count >= expected_count)
        assert store.max_active_count == 1

        with structlog.testing.capture_logs() as logs:
            store.is_failing = True
            await wait_until(lambda: logs)
            store.is_failing = False
        for request in requests:
            await approval_harness.inbox.allow(request.id, by="ana")
        assert [await approval_harness.wait_for_decision(call) for call in calls] == [ALLOWED] * 20


async def test_resolved_requests_have_their_input_erased_and_are_pruned(approval_harness):
    def read_database_files():
        return b"".join(path.read_bytes() for path in Path(approval_harness.location).parent.glob("store.db*"))

    async with approval_harness.attach_router():
        call, request = await approval_harness.create_request(command="hunter2")
        _, pending_request = await approval_harness.create_request()
        assert b"hunter2" in read_database_files()
        assert "hunter2" not in repr(request)
        assert (await approval_harness.inbox.allow(request.id, by="ana")).input is None
        await approval_harness.wait_for_decision(call)
    execute_sql(approval_harness.location, f"UPDATE {REQUESTS_TABLE} SET settled_at = settled_at - 31 * 86400")
    assert b"hunter2" not in read_database_files()
    async with approval_harness.attach_router():
        assert execute_sql(approval_harness.location, f"SELECT id FROM {REQUESTS_TABLE}") == [(pending_request.id,)]


@on_each_database
async def test_answers_with_a_wrong_inbox_unknown_id_or_blank_name_are_rejected(approval_harness):
    other_inbox = Inbox(approval_harness.location, name="billing")
    async with approval_harness.attach_router():
        _, request = await approval_harness.create_request()
        assert await other_inbox.pending() == []
        for inbox, id in [(other_inbox, request.id), (approval_harness.inbox, "no\x00such")]:
            with pytest.raises(NotPendingError, match="No such request"):
                await inbox.allow(id, by="ana")
        with pytest.raises(ValueError, match="who answers"):
            await approval_harness.inbox.allow(request.id, by=" ")
        assert await approval_harness.get_state(request) == "pending"


async def test_inbox_with_a_different_store_fails_the_attach(approval_harness):
    router = Router()
    router.include(Inbox())
    with pytest.raises(ConfigurationError, match=r"default-store\.db.*Inbox\(store=\)"):
        async with approval_harness.attach_router(router):
            pytest.fail("attached")


async def test_request_of_a_followed_child_has_that_childs_last_message(approval_harness):
    sim_session = approval_harness.sim_session
    child = sim_session.add_thread("reviewer")
    router = approval_harness.create_router()
    observed = []

    @router.on("agent.message", agent="reviewer")
    async def record_message(event, ctx):
        observed.append(event)

    async with approval_harness.attach_router(router):
        sim_session.emit({"type": "agent.message", "content": [{"type": "text", "text": "From the lead"}]})
        sim_session.emit({"type": "agent.message", "content": [{"type": "text", "text": "From the child"}]}, to=child)
        await wait_until(lambda: observed)
        event = cross_post(sim_session, child, build_builtin_call())
        request = await approval_harness.wait_for_request(sim_session.calls[event["id"]])
    assert request.agent_message == "From the child"
